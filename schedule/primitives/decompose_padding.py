"""Separating a block that pads into one that stores the pad value everywhere and one that fills the interior."""

from __future__ import annotations

import attrs

from loopwright.ir.analysis.block_properties import profile_of
from loopwright.ir.analysis.cover import is_covered
from loopwright.ir.arith.conditions import negate, split_condition
from loopwright.ir.arith.index import Index, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.expr import ZERO, Expr, Select, Var
from loopwright.ir.stmt import Block, BlockIter, For, Seq, Stmt, Store, sequence
from loopwright.ir.transform.rename import fresh_copy
from loopwright.ir.visit import conjunction, free_variables, loads_in, substitute, substitute_index, substitute_stmt
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import DataflowError, StructureError
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.legality.dataflow import describe
from loopwright.schedule.legality.instances import stays_in_domain, uses_its_surroundings
from loopwright.schedule.rewrite.copies import find_block
from loopwright.schedule.rewrite.mapping import as_block, own_loops
from loopwright.schedule.rewrite.rebinding import nest, ranges_inside
from loopwright.schedule.rewrite.scoped_block import ScopedBlock, edit, path_to


@primitive("DecomposePadding", inputs=("block", "loop"))
def decompose_padding(sch: ScheduleCore, block: BlockRV | str, loop: LoopRV) -> BlockRV:
    """Store the pad value of `block` everywhere in a new block, `<block>_pad_const`, before `loop`, and return that.

    `block` must store a choice, on a condition of its iterators, between a value and one that loads nothing. It shrinks
    to the interior.

    Before:                                           After sch.decompose_padding("y", i):
        for i in range(8):                                for i in range(8):
            y[i] = x[i - 1] if 1 <= i < 7 else 0              y[i] = 0
                                                          for i in range(6):
                                                              y[i + 1] = x[i]
    """
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    target = stage.loop_in_scope(sch.loop_sref(loop))
    if target not in stage.site.path:
        raise StructureError(f"loop {target.var.name} is not around {stage}", "pass one of get_loops(block)")
    store, condition, value, pad = _find_padding(stage)
    between = stage.site.path[stage.site.path.index(target) : -1]
    loops = [stmt for stmt in between if isinstance(stmt, For)]
    if not all(isinstance(stmt, For | Seq) for stmt in between) or any(loads_in(x.start, x.extent) for x in loops):
        raise StructureError(f"a condition or data decides where {stage} runs in the loop", "choose a loop further in")
    if sch.state.enable_check:
        _check_stores_are_unseen(stage, target, store)
    filler = attrs.evolve(stage.block, name=f"{stage.block.name}_pad_const", reads=None, writes=None)
    fill = fresh_copy(nest(loops, attrs.evolve(filler, body=attrs.evolve(store, value=pad))))
    own = [each for each in own_loops(stage.site) if each in loops]
    interior = _shrink(stage, own, attrs.evolve(stage.block, body=attrs.evolve(store, value=value)), condition)
    rest = edit(target, [(path_to(stage.site, (*own, stage.block)[0]), interior)])
    stage.commit(edit(stage.root.body, [(path_to(stage.site, target), sequence([fill, rest]))]))
    return sch.new_block(stage.sref_of(find_block(fill)))


def can_decompose_padding(sch: ScheduleCore, block: BlockRV | str, loop: LoopRV) -> bool:
    """Whether `decompose_padding` would be accepted. The schedule and its trace stay as they are."""
    sch.block_sref(block), sch.loop_sref(loop)  # A handle that stands for nothing is an error, and no answer.
    with sch.trial():
        return sch.attempt(lambda: decompose_padding(sch, block, loop))


def _find_padding(stage: ScopedBlock) -> tuple[Store, Expr, Expr, Expr]:
    """The block's store, the condition for the interior, the value there, and the pad value."""
    store = stage.block.body
    is_plain = stage.block.init is None and not uses_its_surroundings(stage.placed)
    if is_plain and isinstance(store, Store) and isinstance(choice := store.value, Select):
        sides = [(choice.condition, choice.if_true, choice.if_false)]
        for condition, value, pad in (*sides, (negate(choice.condition), choice.if_false, choice.if_true)):
            if not loads_in(condition, pad, *store.indices):
                return store, condition, value, pad
    raise StructureError(
        f"{stage} does not store T.if_then_else(condition on its iterators, value, pad value)",
        "choose a block that pads",
    )


def _check_stores_are_unseen(stage: ScopedBlock, target: For, store: Store) -> None:
    """The pad value lands early, and where it does not belong, so the loop may load only what the block has stored."""
    name, profile = store.buffer.name, profile_of(stage.block, stage.accesses.entry)
    uses = stage.accesses.under(target, [store.buffer])
    own = [use for use in uses if use.is_write and use.block is stage.block]
    for use in (use for use in uses if use not in own):
        is_load = not use.is_write and use.block is not stage.block
        if not (is_load and is_covered(stage.accesses, use, stage.site.depth_of(target), own)):
            early = f", also where {stage} has not written it" if is_load else ""
            cause = f"{describe(use)} uses {name} inside loop {target.var.name}{early}"
            raise DataflowError(cause, "choose a loop further in")
    if profile.reduce or not profile.is_independent or not stays_in_domain(stage.placed):
        raise DataflowError(f"several instances of {stage} may store one element of {name}", "leave the block whole")


def _interior(it: BlockIter, constraints: list[Index], entry: Ranges) -> tuple[Index, Index]:
    """The start and the extent that constraints on this iterator alone leave it."""
    low, high = to_index(it.start), to_index(it.start) + to_index(it.extent) - 1
    for constraint in constraints:
        scale, rest = constraint.terms.get(it.var), constraint.without(it.var)
        if rest.variables <= entry.limits.keys():
            if scale == 1 and entry.is_nonnegative(-rest - low) and entry.is_nonnegative(high + 1 + rest):
                low = -rest
            elif scale == -1 and entry.is_nonnegative(high - rest) and entry.is_nonnegative(rest + 1 - low):
                high = rest
    return low, high - low + 1


def _shrink(stage: ScopedBlock, loops: list[For], block: Block, condition: Expr) -> Stmt:
    """`block` in `loops`, with iterators that run from 0 through the interior, and plain loops cut to match."""
    constraints, entry = split_condition(condition)[0], stage.accesses.entry
    bound = {it.var: binding for it, binding in zip(block.iters, block.bindings, strict=True)}
    boxes = {it.var: _interior(it, constraints, entry) for it in block.iters}
    in_bounds = free_variables(*(end for loop in loops for end in (loop.start, loop.extent)))
    shifts: dict[Var, Expr] = {}
    loops = list(loops)
    for it in block.iters:
        for position, loop in enumerate(loops):
            ends = [to_index(end) for end in (loop.start, loop.extent, it.start, it.extent)]
            if bound[it.var] is loop.var and ends[:2] == ends[2:] and loop.var not in {*in_bounds, *shifts}:
                shifts[loop.var] = to_index(loop.var) + boxes[it.var][0]
                loops[position] = attrs.evolve(loop, start=ZERO, extent=boxes[it.var][1].compact())
    outer = stage.site.outer_ranges(stage.site.variables[: len(stage.site.loops) - len(loops)])
    predicate = substitute(conjunction((block.predicate, substitute(condition, bound))), shifts)
    inside = as_block(substitute_stmt(block, {var: (to_index(var) + low).compact() for var, (low, _) in boxes.items()}))
    shrunk = attrs.evolve(
        inside,
        iters=tuple(BlockIter(it.var, boxes[it.var][1].compact(), it.kind) for it in block.iters),
        bindings=tuple((to_index(substitute_index(bound[v], shifts)) - low).compact() for v, (low, _) in boxes.items()),
        predicate=ranges_inside(outer, loops).simplify_condition(predicate),
    )
    return nest(loops, shrunk)
