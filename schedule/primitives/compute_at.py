"""Moving a producer under its consumers' loop, or a consumer under its producers'."""

from __future__ import annotations

from collections.abc import Iterable

import attrs

from loopwright.ir.analysis.accesses import Access
from loopwright.ir.analysis.boxes import Span, bound_accesses, find_exact_box
from loopwright.ir.analysis.cover import is_covered
from loopwright.ir.analysis.dependence import distinct
from loopwright.ir.analysis.profile import Profile, profile_of
from loopwright.ir.expr import Expr, Var
from loopwright.ir.index import Index, of_atom
from loopwright.ir.stmt import For, IterKind, statements
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.dataflow import Stretch, check_same_values, describe, is_by
from loopwright.schedule.errors import BadArgumentError
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.instances import (
    folds_properly,
    has_whole_folds,
    runs_each_once,
    runs_same_instances,
    stays_in_domain,
    uses_its_surroundings,
)
from loopwright.schedule.placement import Placement, fixed_loops, place, solve_iterators, unite_solutions
from loopwright.schedule.primitive import primitive
from loopwright.schedule.primitives.inline import inline_producer
from loopwright.schedule.primitives.loops import check_nesting
from loopwright.schedule.rebinding import nest
from loopwright.schedule.refusals import DataflowError, StructureError
from loopwright.schedule.sref import SRef
from loopwright.schedule.stage import Stage, child_position, edit, insert


class _Move:
    """A block on its way to a loop."""

    def __init__(self, stage: Stage, loop: SRef[For], keeps_units: bool, index: int) -> None:
        self.stage, self.keeps_units, self.index = stage, keeps_units, index
        self.loop = stage.loop_in_scope(loop)
        if self.loop in stage.site.path:
            raise StructureError(
                f"{stage} is already inside loop {self.loop.var.name}", "choose a loop of another block"
            )
        self.site = stage.accesses.loops[self.loop]
        self.profile: Profile = profile_of(stage.block, stage.accesses.entry)
        self.before = Stretch.between(stage.accesses, (stage.site, self.site))
        self.is_checked = stage.state.enable_check
        self.is_own = is_by(stage.block)
        check_nesting(len(self.site.loops) + len(stage.block.iters))
        if self.is_checked:
            check_movable(stage)

    def readers(self) -> list[Access]:
        """The other blocks' loads of what this one writes."""
        return [use for b in self.profile.outputs for use in self.stage.accesses.reads(b) if not self.is_own(use)]

    def place(self, solved: dict[Var, Span]) -> Placement:
        placed = self.stage.placed
        domain = [Span(start, start + extent - 1) for start, extent in zip(placed.starts, placed.extents, strict=True)]
        return place(self.site, [solved.get(it.var) for it in placed.block.iters], domain, self.keeps_units)

    def finish(self, placement: Placement, predicate: Expr) -> Stage:
        """Make the move, and check that the block's own loads keep their values."""
        stage = self.stage
        block = attrs.evolve(stage.block, bindings=placement.bindings, predicate=predicate)
        loop = self.loop.with_body(insert(self.loop.body, self._position(), nest(placement.loops, block)))
        stage.commit(edit(stage.root.body, [(self.site.path, loop), (stage.site.path, None)]))
        moved = Stage(stage.state, stage.sref)
        if self.is_checked:
            way_out = "choose a loop further out, or leave the block where it is"
            check_same_values(self.before, self.before.after(moved.accesses), self.profile.inputs, self.is_own, way_out)
        return moved

    def _position(self) -> int:
        accesses, body = self.stage.accesses, self.loop.body
        writes = (use for buffer in self.profile.inputs for use in accesses.writes(buffer))
        earliest = max((child_position(body, use.site) + 1 for use in _inside(writes, self.loop)), default=0)
        latest = min(
            (child_position(body, use.site) for use in _inside(self.readers(), self.loop)),
            default=len(statements(body)),
        )
        if earliest > latest:
            cause = f"loop {self.loop.var.name} has no place after the producers of {self.stage} and before its readers"
            raise DataflowError(cause, "choose a loop further in")
        position = {-1: latest, -2: earliest}.get(self.index, self.index)
        if not earliest <= position <= latest:
            cause = f"index {self.index} is not after the block's producers and before its consumers"
            raise BadArgumentError(cause, f"pass -1, -2, or a position from {earliest} to {latest}")
        return position


def _inside(uses: Iterable[Access], loop: For) -> list[Access]:
    return [use for use in uses if loop.var in use.site.variables]


def check_movable(stage: Stage) -> None:
    """Refuse a block whose instances cannot be run in another order, or in other loops."""
    way_out = "leave this block in its own loops"
    if uses_its_surroundings(stage.placed):
        raise StructureError(f"{stage} depends on data or variables around it, not only on its iterators", way_out)
    if not stays_in_domain(stage.placed):
        raise StructureError(
            f"the bindings of {stage} may leave its declared domain", "declare the iterators' real ranges"
        )
    if not profile_of(stage.block, stage.accesses.entry).is_independent:
        raise DataflowError(f"instances of {stage} at different spatial points touch the same output elements", way_out)
    if not folds_properly(stage.placed):
        raise DataflowError(
            f"{stage} does not fold each term once, after its init, in an order that can be kept", way_out
        )


def move_producer(stage: Stage, loop: SRef[For], keeps_units: bool, index: int) -> None:
    move = _Move(stage, loop, keeps_units, index)
    profile, readers = move.profile, move.readers()
    if move.is_checked:
        _check_producer(move, readers)
    solutions = []
    for buffer in profile.outputs:
        if reads := [read for read in _inside(readers, move.loop) if read.buffer is buffer]:
            needed = bound_accesses(reads, fixed_loops(move.site, buffer), guarded=False)
            writes = [use for use in profile.uses[buffer] if use.is_write]
            solutions.append(solve_iterators(profile, writes, needed, whole=False))
    if not solutions:
        cause = f"nothing in loop {move.loop.var.name} reads what {stage} writes"
        raise DataflowError(cause, "pass a loop of a consumer, or use reverse_compute_at to move a consumer")
    spatial = {it.var for it in profile.spatial}
    solved = {var: span for var, span in unite_solutions(solutions, move.site.loop_ranges).items() if var in spatial}
    placement = move.place(solved)
    moved = move.finish(placement, placement.predicate(_producer_constraints(move, readers, placement.point)))
    if move.is_checked:
        _check_starts_afresh(moved, len(move.site.loops))


def _check_producer(move: _Move, readers: list[Access]) -> None:
    stage, name = move.stage, move.loop.var.name
    for buffer in move.profile.outputs:
        if not stage.owns(buffer):
            cause = f"{stage} writes the result {buffer.name}, and would then compute only what loop {name} reads"
            raise DataflowError(cause, "cache_write it first, or use reverse_compute_at on its consumer")
        if other := next((use for use in stage.accesses.writes(buffer) if not move.is_own(use)), None):
            raise DataflowError(f"{describe(other)} also writes {buffer.name}", "move the block before decomposing it")
    if stray := next((read for read in readers if move.loop.var not in read.site.variables), None):
        cause = f"{describe(stray)} reads {stray.buffer.name} outside loop {name}"
        raise DataflowError(cause, "choose a loop around every consumer, or give that one its own copy with cache_read")
    if not move.profile.is_repeatable:
        raise DataflowError(
            f"{stage} reads what its output held before, so it cannot be recomputed", "leave it where it is"
        )
    _check_starts_afresh(stage, 0 if runs_each_once(stage.placed) else stage.placed.reduce_depth)
    for read in distinct(readers):
        if conflict := move.before.find_later_write(read):
            cause = f"{describe(read)} reads {read.buffer.name} before it is complete: {conflict} later"
            raise DataflowError(cause, "leave the producer where it is")


def _check_starts_afresh(stage: Stage, depth: int) -> None:
    """Refuse a reduction that a predicate keeps from its init, as computing it again would add to the old sum."""
    outputs = profile_of(stage.block, stage.accesses.entry).outputs
    for read in distinct(
        use for use in stage.accesses.under(stage.block) if not use.is_write and use.buffer in outputs
    ):
        if not is_covered(stage.accesses, read, depth):
            raise DataflowError(
                f"{stage} may update {read.buffer.name} without running its init", "leave it where it is"
            )


def _producer_constraints(move: _Move, readers: list[Access], point: list[Index]) -> list[Index]:
    """What keeps the moved block to instances that it runs now, or to ones that are harmless."""
    stage = move.stage
    if not stage.site.guards and (box := find_exact_box(stage.site, stage.placed.values, ())):
        return box.constraints_on(point)
    if not move.is_checked:
        return []
    has_whole_sums = not stage.placed.reduce_offsets or has_whole_folds(stage.placed)
    if (
        has_whole_sums
        and move.profile.is_in_bounds
        and all(is_covered(stage.accesses, read) for read in distinct(readers))
    ):
        return []
    raise StructureError(
        f"the instances of {stage} that run now cannot be described in new loops", "move it before reshaping it"
    )


@primitive("ComputeAt", inputs=("block", "loop"), attrs=("preserve_unit_loops", "index"))
def compute_at(
    sch: ScheduleCore, block: BlockRV | str, loop: LoopRV, preserve_unit_loops: bool = False, index: int = -1
) -> None:
    """Move a producer under `loop`, to compute there what one iteration's consumers read.

    It gets one new loop for each iterator; those of one iteration only with `preserve_unit_loops`. `index` is its
    position in the loop's body: -1 is the latest possible, and -2 the earliest.

    Before:                        After sch.compute_at("t", j):
        for i in range(6):             for j in range(6):
            t[i] = 2 * x[i]                t[j] = 2 * x[j]
        for j in range(6):                 y[j] = t[j] + 1
            y[j] = t[j] + 1
    """
    sref, location = sch.block_sref(block), sch.find_pseudo_loop(loop)
    if location is None:
        move_producer(Stage(sch.state, sref), sch.loop_sref(loop), preserve_unit_loops, index)
    elif location == -2:
        inline_producer(Stage(sch.state, sref))


@primitive("ReverseComputeAt", inputs=("block", "loop"), attrs=("preserve_unit_loops", "index"))
def reverse_compute_at(
    sch: ScheduleCore, block: BlockRV | str, loop: LoopRV, preserve_unit_loops: bool = False, index: int = -1
) -> None:
    """Move a consumer under `loop`, to consume there what one iteration's producers write.

    It gets one new loop for each iterator; those of one iteration only with `preserve_unit_loops`. `index` is its
    position in the loop's body: -1 is the latest possible, and -2 the earliest.

    Before:                        After sch.reverse_compute_at("y", i):
        for i in range(6):             for i in range(6):
            t[i] = 2 * x[i]                t[i] = 2 * x[i]
        for j in range(6):                 y[i] = t[i] + 1
            y[j] = t[j] + 1
    """
    sref = sch.block_sref(block)
    if sch.find_pseudo_loop(loop) is not None:
        raise BadArgumentError("a sampled compute location is a place for a producer", "pass it to compute_at")
    stage = Stage(sch.state, sref)
    move = _Move(stage, sch.loop_sref(loop), preserve_unit_loops, index)
    placement, constraints = _place_consumer(move)
    box = None if stage.site.guards else find_exact_box(stage.site, stage.placed.values, ())
    moved = move.finish(
        placement, placement.predicate([*(box.constraints_on(placement.point) if box else ()), *constraints])
    )
    if move.is_checked:
        check_consumer_moved(stage, moved, move.before)


def _place_consumer(move: _Move) -> tuple[Placement, list[Index]]:
    """The instances whose inputs one iteration produces, and the constraints that skip what it leaves out."""
    solved: dict[Var, Span] = {}
    sources = []
    for buffer in move.profile.inputs:
        if writes := _inside(move.stage.accesses.writes(buffer), move.loop):
            fixed = fixed_loops(move.site, buffer)
            produced = bound_accesses(writes, fixed)
            for var, span in solve_iterators(move.profile, move.profile.uses[buffer], produced, whole=True).items():
                if var not in solved or move.site.loop_ranges.is_less(span.extent, solved[var].extent):
                    solved[var] = span
            sources.append((writes, fixed, distinct(move.profile.uses[buffer])))
    if not sources:
        cause = f"nothing in loop {move.loop.var.name} writes what {move.stage} reads"
        raise DataflowError(cause, "pass a loop of a producer, or use compute_at to move a producer")
    placement = move.place(solved)
    values = {it.var: value for it, value in zip(move.stage.block.iters, placement.point, strict=True)}
    constraints = []
    for writes, fixed, reads in sources:
        # The first store to an element, such as a reduction's init, is made whether or not any term follows.
        write = writes[0] if _is_folding(writes[-1]) and not writes[0].site.pinned.intersection(fixed) else writes[-1]
        box = find_exact_box(write.site, write.indices, fixed)
        # A load that is guarded, or that moves with the block's own loops, says nothing about which instances can run.
        plain = [r for r in reads if not r.site.constraints and not r.site.guards and len(r.site.loops) == len(values)]
        for read in plain if box else ():
            assert box is not None
            constraints += box.constraints_on([index.substitute(values) for index in read.indices])
    constraints += _wait_for_sums(move, [writes[-1] for writes, _, _ in sources], placement.point)
    return placement, [constraint for constraint in constraints if not constraint.has_data]


def _is_folding(write: Access) -> bool:
    return write.block is not None and any(it.kind is IterKind.REDUCE for it in write.block.iters)


def _wait_for_sums(move: _Move, writes: list[Access], point: list[Index]) -> list[Index]:
    """Under a producer's reduction loop, only the last iteration has the sums that the consumer needs."""
    producers = [move.stage.accesses.blocks[write.block] for write in writes if write.block is not None]
    reducing = {loop.var for placed in producers for loop in placed.reduce_loops}
    unused = [x for x in move.site.loops if x.var in reducing and x not in move.site.loops_in(point)]
    return [of_atom(x.var) - (x.start + x.extent - 1) for x in unused]


def check_consumer_moved(stage: Stage, moved: Stage, before: Stretch) -> None:
    """Refuse unless the block leaves the same values in its outputs, and their readers see the same ones."""
    profile, is_own = profile_of(stage.block, stage.accesses.entry), is_by(stage.block)
    way_out = "choose a loop further out, or leave the block where it is"
    if not runs_same_instances(stage.placed, moved.placed):
        raise DataflowError(f"{stage} would not run exactly the instances that it runs now", way_out)
    if not folds_properly(moved.placed):
        raise DataflowError(
            f"{stage} would not fold each term once, after its init, in an order that keeps the result", way_out
        )
    if not (runs_each_once(stage.placed) and runs_each_once(moved.placed)):
        if not profile.is_repeatable:
            raise DataflowError(
                f"{stage} updates its output in place, and some instances would run a different number of times",
                way_out,
            )
        for version in (stage, moved):
            _check_starts_afresh(version, version.placed.reduce_depth)
    for buffer in profile.outputs:
        if other := next((use for use in before.uses(buffer, True) if not is_own(use)), None):
            raise DataflowError(f"{stage} would overtake {describe(other)}, which also writes {buffer.name}", way_out)
    check_same_values(before, before.after(moved.accesses), profile.outputs, lambda use: not is_own(use), way_out)
