"""Splitting, fusing and reordering loops."""

from __future__ import annotations

import itertools
from collections.abc import Sequence, Set

from loopwright.ir.analysis.dependence import find_reversed_dependence
from loopwright.ir.arith.conditions import compare
from loopwright.ir.arith.index import Index, constant, extreme, of_atom, product, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.expr import TRUE, Expr, Var, find_constant
from loopwright.ir.limits import MAX_SCHEDULED_DEPTH
from loopwright.ir.outline.contents import table_of
from loopwright.ir.stmt import Block, For, ForKind, IterKind, Stmt
from loopwright.ir.visit import free_variables, loads_in
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import BadArgumentError, CarriedDependenceError, StructureError
from loopwright.schedule.handles import IntLike, LoopRV
from loopwright.schedule.legality.concurrency import check_changed_loops, check_loops
from loopwright.schedule.rewrite.bounding import bound_nest
from loopwright.schedule.rewrite.rebinding import Rebinding, nest, new_loop, ranges_inside
from loopwright.schedule.rewrite.wrapping import blocks_in, reducing_variables, spatial_variables
from loopwright.schedule.state.sref import SRef, make_sref
from loopwright.schedule.state.state import ScheduleState

MAX_EXTENT = 2**62


def check_plain(loop: For) -> None:
    """Refuse a loop whose thread, annotations or bounds could not be carried over to new loops."""
    name = loop.var.name
    if loop.kind is ForKind.THREAD_BINDING:
        raise StructureError(f"loop {name} is bound to {loop.thread}", "reshape loops before binding them")
    if loop.annotations:
        raise StructureError(f"loop {name} is annotated with {', '.join(loop.annotations)}", "unannotate it first")
    if loads_in(loop.start, loop.extent):
        raise StructureError(f"the bounds of loop {name} are read from data", "choose a loop whose bounds are indices")


def check_nesting(depth: int) -> None:
    if depth > MAX_SCHEDULED_DEPTH:
        raise StructureError(
            f"loops would nest {depth} deep, and the limit is {MAX_SCHEDULED_DEPTH}", "fuse some loops first"
        )


def height(stmt: Stmt) -> int:
    chain = 0
    while isinstance(stmt, For):
        chain, stmt = chain + 1, stmt.body
    return chain + isinstance(stmt, Block) + max(map(height, stmt.children), default=0)


def _replace_nest(state: ScheduleState, sref: SRef[For], loops: Sequence[For], body: Stmt) -> None:
    outermost = nest(loops, body)
    assert isinstance(outermost, For)
    before = state.function(sref)
    state.replace(sref, outermost)
    if _blocks_with_init(outermost):  # A vector loop may fold terms only while the init is known to come first.
        check_changed_loops(state, sref.function, before, only_vectorized=True)


def _blocks_with_init(loop: For) -> list[Block]:
    return [stmt for stmt, _ in table_of(loop).entries.values() if isinstance(stmt, Block) and stmt.init is not None]


def _is_spatial_for_inits(loop: For) -> bool:
    """Whether every block with an init under `loop` stands in its scope, and binds only spatial iterators to it."""
    own = blocks_in(loop)
    return all(
        block in own and loop.var in free_variables(*block.bindings) - reducing_variables(block)
        for block in _blocks_with_init(loop)
    )


@primitive("Split", inputs=("loop", "*factors"), attrs=("preserve_unit_iters", "disable_predication"))
def split(
    sch: ScheduleCore,
    loop: LoopRV,
    factors: Sequence[IntLike | None],
    preserve_unit_iters: bool = True,
    disable_predication: bool = False,
) -> list[LoopRV]:
    """Turn `loop` into nested serial loops with the extents `factors`, of which one may be None and is inferred.

    Where the factors overshoot the extent, the blocks get a predicate; `disable_predication` refuses that instead.
    Without `preserve_unit_iters`, loops of one iteration are left out of the bindings.

    Before:                        After sch.split(i, [None, 4]):
        for i in range(10):            for i_0, i_1 in T.grid(3, 4):
            y[i] = x[i]                    if i_0 * 4 + i_1 < 10:
                                               y[i_0 * 4 + i_1] = x[i_0 * 4 + i_1]
    """
    state, sref = sch.state, sch.loop_sref(loop)
    old, outer = state.stmt(sref), state.loops_around(sref)
    check_plain(old)
    check_nesting(sum(1 for _ in state.ancestors(sref)) + len(factors) - 1 + height(old))
    entry, extent = state.ranges_in(sref), to_index(old.extent)
    ranges = ranges_inside(entry, outer) if extent.terms else entry
    extents = _infer_extents(old, [sch.int_value(factor) for factor in factors], ranges)
    if dropped := (extent.variables & {each.var for each in outer}).difference(*(each.variables for each in extents)):
        _check_no_init_appears(old, dropped, entry)
    loops = [new_loop(f"{old.var.name}_{number}", each, old.var.dtype) for number, each in enumerate(extents)]
    position = constant(0)
    for each, count in zip(loops, extents, strict=True):
        position = position * count + of_atom(each.var)
    is_exact = ranges.is_nonnegative(extent - product(extents))
    if disable_predication and not is_exact and state.enable_check:
        cause = f"the factors overshoot the extent {old.extent} of loop {old.var.name}, which takes a predicate"
        raise StructureError(cause, "leave disable_predication off, or choose factors that divide the extent")
    guard = TRUE if is_exact or disable_predication else compare("<", position, extent)
    rebinding = Rebinding({old.var: position + to_index(old.start)}, entry, not preserve_unit_iters)
    _replace_nest(state, sref, loops, rebinding.apply(old.body, (*outer, *loops), guard))
    return [sch.new_loop(make_sref(sref.function, each)) for each in loops]


def _check_no_init_appears(loop: For, dropped: Set[Var], entry: Ranges) -> None:
    """With no terms, a loop whose extent uses a reduction loop has no points. New extents would give it some."""
    bare = entry.without_facts()
    for block in _blocks_with_init(loop):
        spatial = spatial_variables(block)
        has_terms = all(bare.is_nonnegative(to_index(x.extent) - 1) for x in block.iters if x.kind is IterKind.REDUCE)
        if not has_terms and loop.var in spatial and dropped - spatial:
            cause = f'the reduction of block "{block.name}" may be empty, and the new loops would then run its init'
            raise StructureError(cause, "choose smaller factors and make one None, or fix the sizes first")


def _infer_extents(loop: For, factors: list[int | None], ranges: Ranges) -> list[Index]:
    known = [factor for factor in factors if factor is not None]
    if not factors or len(known) < len(factors) - 1:
        raise BadArgumentError(f"the factors are {factors}", "give at least one factor, and at most one None")
    if any(factor < 1 for factor in known):
        raise BadArgumentError(f"the factors {factors} are not all positive", "use None for a factor to be inferred")
    extent, total = to_index(loop.extent), product(map(constant, known))
    if total.constant > MAX_EXTENT:
        raise BadArgumentError(f"the factors multiply to more than the limit of {MAX_EXTENT}", "choose smaller factors")
    if len(known) < len(factors):
        rest = ranges.simplify(extent.ceildiv(total))
        return [rest if factor is None else constant(factor) for factor in factors]
    if extent.terms and ranges.bounds(extent)[1] > min(total.constant, 2**31 - 2):
        cause = f"the extent {loop.extent} of loop {loop.var.name} is symbolic, and may be above {total}"
        raise BadArgumentError(cause, "make one factor None")
    if not ranges.is_nonnegative(total - extent):
        cause = f"the factors multiply to {total}, which is below the extent {loop.extent} of loop {loop.var.name}"
        raise BadArgumentError(cause, "make one factor None, or choose larger ones")
    if not ranges.without_facts().is_nonnegative(extent - 1) and not _is_spatial_for_inits(loop):
        raise StructureError(
            f"loop {loop.var.name} may be empty, which its reduction must still see", "make one factor None"
        )
    return list(map(constant, known))


@primitive("Fuse", inputs=("*loops",), attrs=("preserve_unit_iters",))
def fuse(sch: ScheduleCore, *loops: LoopRV, preserve_unit_iters: bool = True) -> LoopRV:
    """Turn directly nested `loops`, given outermost first, into one serial loop.

    Without `preserve_unit_iters`, loops of one iteration are left out of the bindings.

    Before:                        After sch.fuse(i, j):
        for i, j in T.grid(3, 4):      for f in range(12):
            y[i, j] = x[i, j]              y[f // 4, f % 4] = x[f // 4, f % 4]
    """
    if not loops:
        raise BadArgumentError("there is no loop to fuse", "pass one or more loops")
    state, srefs = sch.state, [sch.loop_sref(loop) for loop in loops]
    old, outer = [state.stmt(sref) for sref in srefs], state.loops_around(srefs[0])
    entry = state.ranges_in(srefs[0])
    extents = _fusable_extents(old, ranges_inside(entry, outer))
    dtype = "int64" if any(each.var.dtype == "int64" for each in old) else "int32"
    fused = new_loop("_".join(each.var.name for each in old)[:200] + "_fused", product(extents), dtype)
    values: dict[Var, Expr] = {}
    rest = constant(0) if find_constant(fused.extent) == 1 else of_atom(fused.var)
    for each, extent in zip(old[:0:-1], extents[:0:-1], strict=True):
        values[each.var], rest = rest % extent + to_index(each.start), rest // extent
    values[old[0].var] = (constant(0) if extents[0] == 1 else rest) + to_index(old[0].start)
    body = Rebinding(values, entry, not preserve_unit_iters).apply(old[-1].body, (*outer, fused))
    _replace_nest(state, srefs[0], [fused], body)
    return sch.new_loop(make_sref(srefs[0].function, fused))


def _fusable_extents(loops: list[For], ranges: Ranges) -> list[Index]:
    for above, below in itertools.pairwise(loops):
        if above.body is not below:
            cause = f"loop {below.var.name} is not the one statement in loop {above.var.name}"
            raise StructureError(cause, "pass directly nested loops, outermost first; reorder can make them so")
    extents = []
    for loop in loops:
        check_plain(loop)
        if used := free_variables(loop.start, loop.extent) & {other.var for other in loops}:
            cause = f"the bounds of loop {loop.var.name} depend on loop {used.pop().name}"
            raise StructureError(cause, "fuse only loops that form a rectangle")
        extent = to_index(loop.extent)
        extents.append(extent if ranges.is_nonnegative(extent) else extreme("max", extent, constant(0)))
    if len(loops) > 1 and (0 in extents or product(extents).constant > MAX_EXTENT):
        raise StructureError("the fused loop would be empty, or too long to count", "leave these loops as they are")
    bare = ranges.without_facts()  # An init runs even where a loop further out is empty.
    maybe_empty = {loop.var for loop, extent in zip(loops, extents, strict=True) if not bare.is_nonnegative(extent - 1)}
    for block in _blocks_with_init(loops[-1]) if maybe_empty else ():
        spatial = spatial_variables(block)
        if maybe_empty - spatial and any(loop.var in spatial for loop in loops):
            cause = f'the reduction of block "{block.name}" may be empty, and the fused loop would then skip its init'
            raise StructureError(cause, "call decompose_reduction first, or fuse spatial and reduction loops apart")
    return extents


@primitive("Reorder", inputs=("*ordered_loops",))
def reorder(sch: ScheduleCore, *ordered_loops: LoopRV) -> None:
    """Permute `ordered_loops` among their own positions in one nest. Refused if that reverses a dependence.

    A loop whose bounds use one that moves inside it, as in a triangle, gets their widest range and a predicate.

    Before:                        After sch.reorder(j, i):
        for i, j in T.grid(3, 4):      for j, i in T.grid(4, 3):
            y[i, j] = x[i, j]              y[i, j] = x[i, j]
    """
    state, srefs = sch.state, [sch.loop_sref(loop) for loop in ordered_loops]
    if len(set(srefs)) < len(srefs):
        raise BadArgumentError("a loop is named twice", "name each loop once")
    if len(srefs) < 2:
        return
    chain, function = _find_chain(state, srefs), srefs[0].function
    named = [state.stmt(sref) for sref in srefs]
    replacements = iter(named)
    order = [next(replacements) if loop in named else loop for loop in chain]
    for loop in order:
        if loads_in(loop.start, loop.extent):
            raise StructureError(f"the bounds of loop {loop.var.name} are read from data", "leave that loop out")
    if order == chain:
        return
    if state.enable_check and (conflict := find_reversed_dependence(state.mod[function], chain, order)):
        raise CarriedDependenceError(
            lambda: f"the new order would swap two accesses: {conflict}",
            "keep the loops that differ there in their order",
        )
    outermost = make_sref(function, chain[0])
    loops, body = bound_nest(chain, order, state.loops_around(outermost), Ranges.of(state.mod[function]))
    _replace_nest(state, outermost, loops, body)
    moved = [state.stmt(make_sref(function, loop)) for loop in order]
    check_loops(state, function, moved, "keep that loop inside the others, or keep it serial")


def _find_chain(state: ScheduleState, srefs: list[SRef[For]]) -> list[For]:
    """The loops from the outermost of `srefs` to the innermost."""
    named = [state.stmt(sref) for sref in srefs]
    innermost, around = srefs[0], state.loops_around(srefs[0])
    for sref, loop in zip(srefs[:0:-1], named[:0:-1], strict=True):
        if loop not in around and len(others := state.loops_around(sref)) > len(around):
            innermost, around = sref, others
    line = [*around, state.stmt(innermost)]
    if stray := [loop for loop in named if loop not in line]:
        cause = f"loop {stray[0].var.name} and loop {line[-1].var.name} are not in one nest within one block"
        raise StructureError(cause, "pass loops from one call of get_loops")
    chain = line[min(map(line.index, named)) :]
    for above, below in itertools.pairwise(chain):
        if above.body is not below:
            cause = f"loop {above.var.name} holds more than loop {below.var.name}"
            raise StructureError(cause, "reorder before placing other blocks in these loops")
    return chain
