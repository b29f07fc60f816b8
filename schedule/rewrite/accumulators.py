"""`privatize`, and `rfactor` of updates with no one accumulator for each spatial point or no rectangle of terms.

These are histograms and other scatters, in-place reductions, and reductions over triangles. The update stays in its
loops, and goes to private copies of the accumulators. One nest before it clears them, and one after it combines them.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from loopwright.ir.analysis.dependence import find_inplace_updates, find_meeting_operand
from loopwright.ir.analysis.reductions import Component, Reduction, find_inplace_reduction, find_reduction
from loopwright.ir.arith.conditions import as_condition
from loopwright.ir.arith.index import Index, constant, extreme, of_atom, to_index
from loopwright.ir.arith.symbolic_bounds import relax, varies
from loopwright.ir.expr import Buffer, Expr, Load, Var
from loopwright.ir.stmt import Block, BlockIter, For, If, IterKind, Let, Stmt, Store, sequence
from loopwright.ir.transform.decompose_init import find_init_obstacle, hoist_init
from loopwright.ir.visit import conjunction, free_variables, loads_in, own_expressions, replace_statements
from loopwright.schedule.errors import BadArgumentError, DataflowError, StructureError
from loopwright.schedule.rewrite.mapping import own_loops
from loopwright.schedule.rewrite.rebinding import nest, new_loop
from loopwright.schedule.rewrite.scoped_block import ScopedBlock, edit, path_to
from loopwright.schedule.rewrite.wrapping import reducing_variables

_LEAVE_IT = "leave the reduction as it is"


def store_all(targets: Sequence[Load], values: Sequence[Expr]) -> Stmt:
    """Store each value, all computed before the first store."""
    if len(targets) == 1:
        return Store(targets[0].buffer, targets[0].indices, values[0])
    names = [Var(f"v_{target.buffer.name}", target.dtype) for target in targets]
    body = sequence(Store(target.buffer, target.indices, name) for target, name in zip(targets, names, strict=True))
    for name, value in zip(reversed(names), reversed(values), strict=True):
        body = Let(name, value, body)
    return body


def partial_element(accumulator: Load, axis: int, lane: Expr, lanes: Expr) -> Load:
    """The element of a new buffer, which has one more axis of extent `lanes`, that stands in for `accumulator`."""
    old, rank = accumulator.buffer, len(accumulator.indices)
    if not -rank - 1 <= axis <= rank:
        raise BadArgumentError(f"factor_axis is {axis}", f"pass a number from {-rank - 1} to {rank}")
    axis %= rank + 1
    buffer = Buffer(f"{old.name[:200]}.rf", (*old.shape[:axis], lanes, *old.shape[axis:]), old.dtype, old.scope)
    return Load(buffer, (*accumulator.indices[:axis], lane, *accumulator.indices[axis:]))


def find_update(block: Block) -> tuple[Stmt, Reduction | None]:
    """The body of `block` inside any conditions, and the reduction that it performs."""
    update = block.body
    while isinstance(update, If) and update.otherwise is None:
        update = update.then
    return update, find_reduction(attrs.evolve(block, body=update)) or find_inplace_reduction(update)


def needs_private_copies(stage: ScopedBlock, loop: For) -> bool:
    """Whether the block is a reduction that `rfactor` cannot turn into two reductions over rectangles."""
    update, reduction = find_update(stage.block)
    if reduction is None:
        return False
    accumulators = [component.accumulator for component in reduction.components]
    reducing = reducing_variables(stage.block)
    if loop.var not in reducing:
        return any(to_index(index).has_data for load in accumulators for index in load.indices)
    reduce_iterators = {it.var for it in stage.block.iters if it.kind is IterKind.REDUCE}
    bounds = [end for x in stage.site.loops if x.var in reducing for end in own_expressions(x.stmt)]
    return (
        update is not stage.block.body
        or bool(reduction.components[0].operands)
        or not reduce_iterators.isdisjoint(free_variables(*accumulators))
        or not free_variables(*bounds).isdisjoint(stage.site.variables)
    )


def find_private_loops(stage: ScopedBlock, loop: For) -> list[For]:
    """The block's own loops, from the first that is `loop` or does not just pick an accumulator."""
    loops, reduction = own_loops(stage.site), find_update(stage.block)[1]
    assert reduction is not None
    if loop not in loops:
        raise StructureError(f"loop {loop.var.name} holds more than {stage}", "rfactor before placing blocks there")
    indices = [to_index(i) for component in reduction.components for i in component.accumulator.indices]
    used = {var for index in indices if not index.has_data for var in index.variables}
    rows = zip(stage.block.iters, stage.block.bindings, strict=True)
    picking = free_variables(*(binding for it, binding in rows if it.var in used and it.kind is IterKind.SPATIAL))
    return loops[next(n for n, x in enumerate(loops) if x is loop or x.var not in picking) :]


class Privatizing:
    """The factoring of `loop`. The copies live across `loops`, which are those around the block from `depth` inward."""

    def __init__(self, stage: ScopedBlock, loop: For, axis: int, loops: Sequence[For]) -> None:
        self.stage, self.loop, self.block, self.axis, self.loops = stage, loop, stage.block, axis, loops
        self.update, reduction = find_update(self.block)
        assert reduction is not None
        self.reduction = reduction
        if self.block.allocations:
            raise StructureError(f"{stage} allocates a buffer for each instance", _LEAVE_IT)
        if any(component.find_identity() is None for component in reduction.components):
            raise DataflowError(
                f"the selection in {stage} has no identity to start each partial result from", _LEAVE_IT
            )
        self.values = {it.var: value for it, value in zip(self.block.iters, stage.placed.values, strict=True)}
        self.depth = len(stage.site.loops) - len(self.loops)
        self.lanes = self._count_lanes()
        if stage.state.enable_check:
            self._check_unobserved()

    def _count_lanes(self) -> Index:
        site, name = self.stage.site, self.loop.var.name
        most = relax(to_index(self.loop.extent), site.variables, site.loop_ranges.without_facts(), upward=True)
        if most is None or loads_in(*own_expressions(self.loop)) or not most.variables <= site.entry.limits.keys():
            raise StructureError(f"the extent of loop {name} has no bound in terms of sizes", "split it first")
        return site.entry.simplify(extreme("max", most, constant(0)))

    def _check_unobserved(self) -> None:
        """Refuse if anything in the loops, but the update itself, may see an accumulator."""
        for component in self.reduction.components:
            buffer = component.accumulator.buffer
            inside = self.stage.accesses.under(self.loops[0], [buffer])
            uses = [use for use in inside if not (use.in_init and use.is_under(self.block))]  # Its own init is hoisted.
            updates = find_inplace_updates(uses) if component.operands else [u for u in uses if u.is_under(self.update)]
            conflict = find_meeting_operand([use for use in uses if use not in updates], updates, self.depth)
            if conflict or not updates:
                cause = f"{self.stage} may read an element of {buffer.name} that it is still accumulating"
                raise DataflowError(f"{cause}: {conflict}" if conflict else cause, _LEAVE_IT)

    def apply(self) -> Block:
        """Change the schedule's state, and return the block that accumulates the partial results."""
        stage, components, name = self.stage, self.reduction.components, self.block.name
        lane = BlockIter(Var(f"v{self.loop.var.name}", self.loop.var.dtype), self.lanes.compact())
        partials = [partial_element(each.accumulator, self.axis, lane.var, lane.extent) for each in components]
        update = store_all(partials, self.reduction.combine(partials, [each.term for each in components]))
        partial = Block(
            f"{name}_rf",
            (lane, *self.block.iters),
            ((of_atom(self.loop.var) - to_index(self.loop.start)).compact(), *self.block.bindings),
            replace_statements(self.block.body, {self.update: update}),
            self.block.predicate,
            annotations=self.block.annotations,
        )
        before, after = self._hoisted_init(), []
        for number, (component, element) in enumerate(zip(components, partials, strict=True)):
            before.append(self._sweep(component, element.buffer, f"{name}_rf_init{number or ''}", combines=False))
            after.append(self._sweep(component, element.buffer, f"{name}{number or ''}", combines=True))
        body = sequence([*before, replace_statements(self.loops[0], {self.block: partial}), *after])
        changed = edit(stage.root.body, [(path_to(stage.site, self.loops[0]), body)])
        stage.commit(changed, [element.buffer for element in partials])
        return partial

    def _hoisted_init(self) -> list[Stmt]:
        if self.block.init is None:
            return []
        if obstacle := find_init_obstacle(self.stage.accesses, self.block, self.loops[0]):
            raise DataflowError(f"the init of {self.stage} cannot run first: {obstacle}", _LEAVE_IT)
        return [hoist_init(self.stage.accesses, self.block, self.loops[0])[0]]

    def _sweep(self, component: Component, copies: Buffer, name: str, combines: bool) -> Stmt:
        """A nest over the accumulators that the loops may touch, which clears their copies or else `combines` them."""
        site, buffer = self.stage.site, component.accumulator.buffer
        loops, iters, bindings, bounds = list[For](), list[BlockIter](), list[Expr](), list[Index]()
        for number, (index, size) in enumerate(zip(component.accumulator.indices, buffer.shape, strict=True)):
            value = to_index(index).substitute(self.values)
            if varies(value, site.variables[self.depth :]):
                loops.append(new_loop(f"ax{len(loops)}", to_index(size)))
                value = of_atom(loops[-1].var)
            else:  # Where the block never runs, its subscript may lie outside the buffer.
                bounds += [value, to_index(size) - 1 - value]
            iters.append(BlockIter(Var(f"v{number}", "int32" if size.dtype == "int32" else "int64"), size))
            bindings.append(value.compact())
        loops.append(new_loop(self.loop.var.name, self.lanes, self.loop.var.dtype))
        kind = IterKind.REDUCE if combines else IterKind.SPATIAL
        lane = BlockIter(Var(f"v{self.loop.var.name}", loops[-1].var.dtype), self.lanes.compact(), kind)
        target = Load(buffer, tuple(it.var for it in iters))
        copy = Load(copies, partial_element(target, self.axis, lane.var, lane.extent).indices)
        identity = component.find_identity()
        assert identity is not None
        ranges = site.outer_ranges(site.variables[: self.depth])
        block = Block(
            name,
            (*iters, lane),
            (*bindings, loops[-1].var),
            store_all([target], Reduction((component,)).combine([target], [copy]))
            if combines
            else store_all([copy], [identity]),
            conjunction(as_condition(bound) for bound in bounds if not ranges.is_nonnegative(bound)),
        )
        is_heir = combines and component is self.reduction.components[0]
        return nest(loops, attrs.evolve(block, identity=self.block.identity) if is_heir else block)
