"""Moving a producer under its consumers' loop, or a consumer under its producers'."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import attrs

from loopwright.ir.analysis.accesses import Access, group_by_buffer
from loopwright.ir.analysis.block_properties import Profile, profile_of
from loopwright.ir.analysis.boxes import Span, bound_accesses, find_exact_box
from loopwright.ir.analysis.cover import is_covered
from loopwright.ir.analysis.dependence import distinct
from loopwright.ir.arith.index import Digit, Index, combine, of_atom
from loopwright.ir.expr import Buffer, Expr, Var
from loopwright.ir.outline.sequences import with_inserted
from loopwright.ir.stmt import For, IterKind, statements
from loopwright.ir.visit import conjunction
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import BadArgumentError, DataflowError, StructureError
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.legality.dataflow import Stretch, check_same_values, describe, is_by
from loopwright.schedule.legality.instances import (
    Conditions,
    check_inits_stay_inside,
    find_instance_conditions,
    folds_properly,
    has_whole_folds,
    runs_each_once,
    runs_same_instances,
    stays_in_domain,
    uses_its_surroundings,
)
from loopwright.schedule.primitives.inline import inline_producer
from loopwright.schedule.primitives.loops import check_nesting
from loopwright.schedule.rewrite.placement import (
    Placement,
    fixed_loops,
    place,
    solve_iterators,
    solve_joined_digits,
    unite_solutions,
    without_conditions,
)
from loopwright.schedule.rewrite.rebinding import nest
from loopwright.schedule.rewrite.scoped_block import ScopedBlock, child_position, edit
from loopwright.schedule.state.sref import SRef

Solver = Callable[["_Move", list[Access]], dict[Var, Span]]


class _Move:
    """A block on its way to a loop."""

    def __init__(self, stage: ScopedBlock, loop: SRef[For], keeps_units: bool, index: int) -> None:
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

    def place(self, uses: list[Access], solve: Solver) -> Placement:
        """Loops for the instances that `solve` finds for `uses`, which are other blocks' accesses under the loop.

        As in TVM, the extents follow from the loops around `uses` alone. Their conditions only add to the predicate.
        """
        placed = self.stage.placed
        exact = solve(self, uses)
        loose = solve(self, without_conditions(uses)) if any(use.site.constraints for use in uses) else exact
        domain = [Span(start, start + extent - 1) for start, extent in zip(placed.starts, placed.extents, strict=True)]
        placement = place(self.site, [loose.get(it.var) for it in placed.block.iters], domain, self.keeps_units)
        for it, value in zip(placed.block.iters, placement.point, strict=True):
            if (span := exact.get(it.var)) is not None and span != loose.get(it.var):
                placement.constraints.extend((value - span.low, span.high - value))
        return placement

    def finish(self, placement: Placement, constraints: Iterable[Index], guards: Iterable[Expr]) -> ScopedBlock:
        """Make the move, and check that the block's own loads keep their values."""
        stage = self.stage
        predicate = placement.predicate(constraints, may_be_empty=stage.placed.may_be_empty)
        block = attrs.evolve(stage.block, bindings=placement.bindings, predicate=conjunction([predicate, *guards]))
        loop = self.loop.with_body(with_inserted(self.loop.body, self._position(), nest(placement.loops, block)))
        stage.commit(edit(stage.root.body, [(self.site.path, loop), (stage.site.path, None)]))
        moved = ScopedBlock(stage.state, stage.sref)
        if self.is_checked:
            way_out = "choose a loop further out, or leave the block where it is"
            check_same_values(self.before, self.before.after(moved.accesses), self.profile.inputs, self.is_own, way_out)
        return moved

    def _position(self) -> int:
        accesses, body = self.stage.accesses, self.loop.body
        writes = [use for buffer in self.profile.inputs for use in accesses.writes(buffer)]
        if own := accesses.under(self.stage.block):
            writes = [use for use in writes if accesses.precedes(use, own[0])]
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


def check_movable(stage: ScopedBlock) -> None:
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


def move_producer(stage: ScopedBlock, loop: SRef[For], keeps_units: bool, index: int) -> None:
    """A move that `sample_compute_location` has just tried is not worked out again."""
    func = stage.state.function(stage.sref)
    key = (func, stage.sref, loop, keeps_units, index, stage.state.enable_check)
    tried = stage.root.memo.get("last move")
    if tried is not None and tried[0] == key:
        stage.state.replace(stage.scope, tried[1])
        return
    _move_producer(stage, loop, keeps_units, index)
    stage.root.memo["last move"] = (key, stage.state.stmt(stage.scope))


def _move_producer(stage: ScopedBlock, loop: SRef[For], keeps_units: bool, index: int) -> None:
    move = _Move(stage, loop, keeps_units, index)
    readers = move.readers()
    if move.is_checked:
        if not stage.placed.reduce_offsets:
            move.before = Stretch.of_producer(stage.accesses, stage.site, [move.site], readers)
        _check_producer(move, readers)
    if not (reads := _inside(readers, move.loop)):
        cause = f"nothing in loop {move.loop.var.name} reads what {stage} writes"
        raise DataflowError(cause, "pass a loop of a consumer, or use reverse_compute_at to move a consumer")
    placement = move.place(reads, _solve_producer)
    moved = move.finish(placement, *_producer_constraints(move, readers, placement.point))
    if move.is_checked:
        _check_starts_afresh(moved, len(move.site.loops))


def _solve_producer(move: _Move, reads: list[Access]) -> dict[Var, Span]:
    """The spatial points that write what `reads` load in one iteration."""
    profile, ranges, solutions = move.profile, move.site.loop_ranges, []
    for buffer, group in group_by_buffer(reads).items():
        needed = bound_accesses(group, fixed_loops(move.site, buffer), guarded=False)
        writes = [use for use in profile.uses[buffer] if use.is_write]
        solutions.append(solve_iterators(profile, writes, needed, ranges, whole=False))
    spatial = {it.var for it in profile.spatial}
    return {var: span for var, span in unite_solutions(solutions, ranges).items() if var in spatial}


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
    check_inits_stay_inside(stage.accesses, readers, move.site)
    if not move.profile.is_repeatable:
        raise DataflowError(
            f"{stage} reads what its output held before, so it cannot be recomputed", "leave it where it is"
        )
    _check_starts_afresh(stage, 0 if runs_each_once(stage.placed) else stage.placed.reduce_depth)
    for read in distinct(readers):
        if conflict := move.before.find_later_write(read):
            cause = f"{describe(read)} reads {read.buffer.name} before it is complete: {conflict} later"
            raise DataflowError(cause, "leave the producer where it is")


def _check_starts_afresh(stage: ScopedBlock, depth: int) -> None:
    """Refuse a reduction that a predicate keeps from its init, as computing it again would add to the old sum."""
    outputs = profile_of(stage.block, stage.accesses.entry).outputs
    for read in distinct(
        use for use in stage.accesses.under(stage.block) if not use.is_write and use.buffer in outputs
    ):
        if not is_covered(stage.accesses, read, depth):
            raise DataflowError(
                f"{stage} may update {read.buffer.name} without running its init", "leave it where it is"
            )


def _producer_constraints(move: _Move, readers: list[Access], point: list[Index]) -> Conditions:
    """What keeps the moved block to instances that it runs now, or to ones that are harmless."""
    stage = move.stage
    if (conditions := find_instance_conditions(stage.placed, point)) is not None:
        return conditions
    if not move.is_checked:
        return [], []
    has_whole_sums = not stage.placed.reduce_offsets or has_whole_folds(stage.placed)
    if (
        has_whole_sums
        and move.profile.is_in_bounds
        and all(is_covered(stage.accesses, read) for read in distinct(readers))
    ):
        return [], []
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
        move_producer(ScopedBlock(sch.state, sref), sch.loop_sref(loop), preserve_unit_loops, index)
    elif location == -2:
        inline_producer(ScopedBlock(sch.state, sref))


@primitive("ReverseComputeAt", inputs=("block", "loop"), attrs=("preserve_unit_loops", "index", "legacy"))
def reverse_compute_at(
    sch: ScheduleCore,
    block: BlockRV | str,
    loop: LoopRV,
    preserve_unit_loops: bool = False,
    index: int = -1,
    *,
    legacy: bool = False,
) -> None:
    """Move a consumer under `loop`, to consume there what one iteration's producers write.

    It gets one new loop for each iterator; those of one iteration only with `preserve_unit_loops`. `index` is its
    position in the loop's body: -1 is the latest possible, and -2 the earliest. Under a thread's loop, it takes what
    that thread wrote. With `legacy`, it takes what all threads wrote to a shared buffer, and a reshape's iterators get
    looser ranges.

    Before:                        After sch.reverse_compute_at("y", i):
        for i in range(6):             for i in range(6):
            t[i] = 2 * x[i]                t[i] = 2 * x[i]
        for j in range(6):                 y[i] = t[i] + 1
            y[j] = t[j] + 1
    """
    sref = sch.block_sref(block)
    if sch.find_pseudo_loop(loop) is not None:
        raise BadArgumentError("a sampled compute location is a place for a producer", "pass it to compute_at")
    stage = ScopedBlock(sch.state, sref)
    move = _Move(stage, sch.loop_sref(loop), preserve_unit_loops, index)
    placement, constraints = _place_consumer(sch, move, legacy)
    own, guards = find_instance_conditions(stage.placed, placement.point) or ([], [])
    moved = move.finish(placement, [*own, *constraints], guards)
    if move.is_checked:
        check_consumer_moved(stage, moved, move.before)


def _place_consumer(sch: ScheduleCore, move: _Move, legacy: bool) -> tuple[Placement, list[Index]]:
    """The instances whose inputs one iteration produces, and the constraints that skip what it leaves out."""
    profile, accesses = move.profile, move.stage.accesses
    stores = _inside((write for buffer in profile.inputs for write in accesses.writes(buffer)), move.loop)
    if not stores:
        cause = f"nothing in loop {move.loop.var.name} writes what {move.stage} reads"
        raise DataflowError(cause, "pass a loop of a producer, or use compute_at to move a producer")
    sources = group_by_buffer(stores)
    still = sch.choose_legacy(
        legacy, lambda: {b: fixed_loops(move.site, b) for b in sources}, {b: list(move.site.variables) for b in sources}
    )

    def solve(move: _Move, writes: list[Access]) -> dict[Var, Span]:
        joined = _solve_consumer(move, writes, still, joins_digits=True)
        return sch.choose_legacy(legacy, lambda: _solve_consumer(move, writes, still, joins_digits=False), joined)

    placement = move.place(stores, solve)
    values = {it.var: value for it, value in zip(move.stage.block.iters, placement.point, strict=True)}
    constraints = []
    for buffer, writes in sources.items():
        fixed, reads = still[buffer], distinct(profile.uses[buffer])
        # The first store to an element, such as a reduction's init, is made whether or not any term follows.
        pinned = writes[0].site.pinned
        is_first_whole = pinned.isdisjoint(fixed) and (pinned or not writes[0].in_init)
        write = writes[0] if _is_folding(writes[-1]) and is_first_whole else writes[-1]
        # A load that is guarded, or that moves with the block's own loops, says nothing about which instances can run.
        plain = [r for r in reads if not r.site.constraints and not r.site.guards and len(r.site.loops) == len(values)]
        constraints += _among_stores(write, fixed, [[index.substitute(values) for index in r.indices] for r in plain])
    constraints = _wait_for_sums(move, [writes[-1] for writes in sources.values()], placement.point, constraints)
    return placement, [constraint for constraint in constraints if not constraint.has_data]


def _among_stores(write: Access, fixed: list[Var], elements: list[list[Index]]) -> list[Index]:
    """What must be at least 0 for `write` to store each of `elements` while the `fixed` loops stand still."""
    if box := find_exact_box(write.site, write.indices, fixed):
        return [constraint for element in elements for constraint in box.constraints_on(element)]
    # A tile of a fused loop is no box, until the axes that are its digits are joined again.
    digits = {axis: atom.divisor for axis, index in enumerate(write.indices) if isinstance(atom := index.atom, Digit)}

    def joined(indices: Sequence[Index]) -> list[Index]:
        others = (index for axis, index in enumerate(indices) if axis not in digits)
        return [write.site.ranges.simplify(combine((indices[axis], step) for axis, step in digits.items())), *others]

    box = find_exact_box(write.site, joined(write.indices), fixed) if len(digits) > 1 else None
    return [constraint for element in elements for constraint in box.constraints_on(joined(element))] if box else []


def _solve_consumer(
    move: _Move, writes: list[Access], still: dict[Buffer, list[Var]], joins_digits: bool
) -> dict[Var, Span]:
    """The instances that load only what `writes` store while the loops in `still` stand still."""
    profile, ranges = move.profile, move.site.loop_ranges
    solved: dict[Var, Span] = {}
    for buffer, group in group_by_buffer(writes).items():
        produced = bound_accesses(group, still[buffer])
        found = solve_iterators(profile, profile.uses[buffer], produced, ranges, whole=True)
        if joins_digits:
            found |= solve_joined_digits(profile, profile.uses[buffer], produced, ranges, found)
        for var, span in found.items():
            if var not in solved or ranges.is_less(span.extent, solved[var].extent):
                solved[var] = span
    return solved


def _is_folding(write: Access) -> bool:
    return write.block is not None and any(it.kind is IterKind.REDUCE for it in write.block.iters)


def _wait_for_sums(move: _Move, writes: list[Access], point: list[Index], constraints: list[Index]) -> list[Index]:
    """`constraints`, and that a producer's reduction loops are in their last iteration, which alone has the sums."""
    producers = [move.stage.accesses.blocks[write.block] for write in writes if write.block is not None]
    reducing = {loop.var for placed in producers for loop in placed.reduce_loops}
    used = move.site.loops_in(point)
    unused = [x for x in move.site.loops if x.var in reducing and x not in used]
    # A ragged last iteration may add no term, so the first one tells which sums there are.
    waits = [constraint.substitute({x.var: x.start for x in unused}) for constraint in constraints]
    waits += [of_atom(x.var) - (x.start + x.extent - 1) for x in unused]
    for placed in producers:  # A loop that is both spatial and reducing ends a sum each time that its digit is last.
        mixed = set(placed.site.loops_in(placed.spatial_values))
        for offset, extent in zip(placed.reduce_offsets, placed.reduce_extents, strict=True):
            loops = placed.site.loops_in([offset])
            if mixed.intersection(loops) and all(x.var in move.site.variables for x in loops):
                waits.append(offset - (extent - 1))
    return waits


def check_consumer_moved(stage: ScopedBlock, moved: ScopedBlock, before: Stretch) -> None:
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
