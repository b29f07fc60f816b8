"""Making one block out of a loop nest, or out of neighbouring blocks. Only an init ever changes its place."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from loopwright.ir.analysis.iterations.init_site import find_init_site
from loopwright.ir.arith.conditions import as_condition, compare, split_condition
from loopwright.ir.arith.index import Index, constant, of_atom, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.arith.symbolic_bounds import varies
from loopwright.ir.expr import TRUE, Expr, Var, find_constant
from loopwright.ir.outline.sequences import statement_at, with_replaced
from loopwright.ir.stmt import Block, BlockIter, For, IterKind, Stmt, sequence
from loopwright.ir.transform.decompose_init import find_overtaken_access
from loopwright.ir.transform.rename import fresh_copy, variables_used_inside
from loopwright.ir.visit import (
    conjunction,
    conjuncts,
    free_variables,
    loads_in,
    own_expressions,
    substitute,
    substitute_stmt,
)
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import BadArgumentError, DataflowError, StructureError
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.primitives.loops import check_nesting, height
from loopwright.schedule.rewrite.copies import Level
from loopwright.schedule.rewrite.rebinding import nest, ranges_inside
from loopwright.schedule.rewrite.scoped_block import ScopedBlock, child_position, edit, path_to
from loopwright.schedule.rewrite.wrapping import blocks_in, check_inits_survive, enclose, find_domain
from loopwright.schedule.state.sref import SRef, make_sref
from loopwright.schedule.state.state import ScheduleState

_DECOMPOSE = "call decompose_reduction first"


@primitive("Blockize", inputs=("target",), attrs=("preserve_unit_iters",))
def blockize(sch: ScheduleCore, target: LoopRV | Sequence[BlockRV | str], preserve_unit_iters: bool = True) -> BlockRV:
    """Put a loop and the one block in it into a new block, `<block>_o`, and return that.

    Each iterator is divided into an outer one, `<iterator>_o`, and an inner one, `<iterator>_i`. A reduction's init
    moves to the new block, as the nested block `<block>_init`. A list of neighbouring blocks is put, with their loops,
    into one block `outer_<first>_<second>_`.

    Before:                        After sch.blockize(i_1):
        for i_0, i_1 in T.grid(2, 4):  for i_0 in range(2):
            y[i_0 * 4 + i_1] = 0           with T.block("y_o"):
                                               for i_1 in range(4):
                                                   y[i_0 * 4 + i_1] = 0
    """
    if isinstance(target, LoopRV):
        return sch.new_block(blockize_loop(sch.state, sch.loop_sref(target), preserve_unit_iters))
    return sch.new_block(_blockize_blocks([ScopedBlock(sch.state, sch.block_sref(block)) for block in target]))


def _blockize_blocks(stages: list[ScopedBlock]) -> SRef[Block]:
    if not stages or len({stage.sref for stage in stages}) < len(stages):
        raise BadArgumentError("the list of blocks is empty, or names one twice", "name each block once")
    first = stages[0]
    if stray := next((stage for stage in stages if stage.scope != first.scope), None):
        raise StructureError(f"{first} and {stray} are not directly in the same block", "pass blocks of one scope")
    level = Level.around(first, [stage.site for stage in stages])
    positions = [child_position(level.body, stage.site) for stage in stages]
    children = [statement_at(level.body, position) for position in range(min(positions), max(positions) + 1)]
    body, listed = sequence(children), [stage.block for stage in stages]
    if other := next((block for block in blocks_in(body) if block not in listed), None):
        raise StructureError(f'block "{other.name}" stands among the listed blocks', "list it too")
    loops = [loop.stmt for loop in level.site.loops]
    check_nesting(sum(1 for _ in first.state.ancestors(first.scope)) + len(loops) + 2 + height(body))
    check_inits_survive(first.accesses, body, loops)
    name = f"outer_{'_'.join(block.name for block in listed)[:200]}_"
    outer = enclose(name, body, loops, first.accesses.entry, [f"v{loop.var.name}_o" for loop in loops])
    new = with_replaced(level.body, {**dict.fromkeys(children), children[0]: outer})
    if level.loop is not None:
        new = edit(first.root.body, [(path_to(level.site, level.loop), level.loop.with_body(new))])
    first.commit(new)
    return first.sref_of(outer)


@attrs.frozen
class _Axis:
    """An iterator as `offset + outer * scale + inner`. There is no inner one if no inner loop moves it."""

    old: BlockIter
    offset: Index
    scale: int
    outer: BlockIter
    outer_binding: Index
    inner: BlockIter | None
    inner_binding: Index

    @property
    def value(self) -> Index:
        outer = of_atom(self.outer.var) * self.scale if self.outer_binding != 0 else constant(0)
        return self.offset + outer + (of_atom(self.inner.var) if self.inner else 0)


def blockize_loop(state: ScheduleState, sref: SRef[For], keeps_units: bool) -> SRef[Block]:
    loops = [state.stmt(sref)]
    while isinstance(loops[-1].body, For):
        loops.append(loops[-1].body)
    if not isinstance(block := loops[-1].body, Block):
        cause = f"loop {loops[-1].var.name} holds something other than one loop or one block"
        raise StructureError(cause, "choose a loop around a single block, or pass a list of blocks")
    check_nesting(sum(1 for _ in state.ancestors(sref)) + 1 + height(loops[0]))
    division = _Division(ScopedBlock(state, make_sref(sref.function, block)), loops, keeps_units)
    stage, outer = division.stage, division.build()
    stage.commit(edit(stage.root.body, [(path_to(stage.site, loops[0]), outer)]))
    return stage.sref_of(outer)


class _Division:
    """A block's iterators and predicate, divided between the inner `loops` and those around them."""

    def __init__(self, stage: ScopedBlock, loops: list[For], keeps_units: bool) -> None:
        self.stage, self.loops = stage, loops
        block, around = stage.block, [loop.stmt for loop in stage.site.loops]
        if any(loads_in(*own_expressions(loop)) for loop in around) or loads_in(*block.bindings):
            raise StructureError(f"the iterators of {stage} depend on data", "pass the block in a list instead")
        self.inner = {loop.var for loop in loops}
        self.variables = [loop.var for loop in around]
        conditions = conjuncts(block.predicate)
        self.outer_conditions = [c for c in conditions if not free_variables(c) & self.inner and not loads_in(c)]
        self.inner_conditions = [c for c in conditions if c not in self.outer_conditions]
        self.ranges: Ranges = ranges_inside(stage.accesses.entry, around).assuming(conjunction(self.outer_conditions))
        units = (
            {}
            if keeps_units
            else {loop.var: to_index(loop.start) for loop in around if find_constant(loop.extent) == 1}
        )
        bindings = [to_index(binding).substitute(units) for binding in block.bindings]
        self.axes = [self._divide(it, binding) for it, binding in zip(block.iters, bindings, strict=True)]

    def _domain(self, index: Index, old: BlockIter) -> tuple[Index, Index]:
        if (domain := find_domain(index, self.variables, self.ranges)) is None:
            raise StructureError(f"{old.var.name} of {self.stage} has no bounds", "pass the block in a list instead")
        return domain

    def _divide(self, old: BlockIter, binding: Index) -> _Axis:
        if any(type(atom) is not Var for atom in binding.terms):
            binding = self.ranges.simplify(binding)
        inside = Index({atom: scale for atom, scale in binding.terms.items() if varies(of_atom(atom), self.inner)})
        if mixed := [var for var in self.variables if var in inside.variables - self.inner]:
            cause = f"{old.var.name} = {binding} does not separate loop {mixed[0].name} from the inner loops"
            raise StructureError(cause, "split the loops one by one, before fusing any")
        low, extent = self._domain(inside, old)
        start, name = to_index(old.start), old.var.name[:200]
        outside = binding - inside + low - start
        scale = extent.constant if not extent.terms and extent.constant > 0 else 1
        scale = scale if math.gcd(*outside.terms.values(), outside.constant) % scale == 0 else 1
        outside //= scale
        first, count = self._domain(outside, old)
        if old.kind is IterKind.REDUCE and self.stage.block.init is not None:
            if not self.ranges.is_nonnegative(outside):
                raise StructureError(f"{old.var.name} of {self.stage} may lie before its start", _DECOMPOSE)
            first, count = constant(0), constant(1) if outside == 0 else to_index(old.extent).ceildiv(scale)
        outer = BlockIter(Var(f"{name}_o", old.var.dtype), count.compact(), old.kind, first.compact())
        inner = BlockIter(Var(f"{name}_i", old.var.dtype), extent.compact(), old.kind) if inside.terms else None
        return _Axis(old, start, scale, outer, outside, inner, inside - low)

    def _in_outer_terms(self, condition: Expr) -> Expr:
        """A ragged tile's guard, in terms of an outer iterator. What cannot be put so keeps its loop variables."""
        constraints, others = split_condition(condition)
        if not others and len(constraints) == 1:
            for axis in (axis for axis in self.axes if axis.outer_binding.terms):
                atom, scale = next(iter(axis.outer_binding.terms.items()))
                times = constraints[0].terms.get(atom, 0) // scale
                rest = constraints[0] - axis.outer_binding * times
                if times and rest.variables.intersection(self.variables) <= self.inner:
                    return as_condition(rest + of_atom(axis.outer.var) * times)
        return condition

    def _inner_block(self, axes: list[_Axis], body: Stmt, conditions: list[Expr]) -> Block:
        """The old block with `body` and the inner iterators of `axes`."""
        kept = [(axis.inner, axis.inner_binding.compact()) for axis in axes if axis.inner is not None]
        block = attrs.evolve(
            self.stage.block, body=body, iters=(), bindings=(), predicate=TRUE, reads=None, writes=None
        )
        if any(axis.old.kind is IterKind.REDUCE for axis in self.axes):
            block = attrs.evolve(block, init=None)
        new = substitute_stmt(block, {axis.old.var: axis.value for axis in self.axes})
        assert isinstance(new, Block)
        predicate = conjunction(map(self._in_outer_terms, conditions))
        return attrs.evolve(
            new, iters=tuple(it for it, _ in kept), bindings=tuple(binding for _, binding in kept), predicate=predicate
        )

    def build(self) -> Block:
        block = self.stage.block
        inner = self._inner_block(self.axes, block.body, self.inner_conditions)
        return Block(
            f"{block.name}_o",
            tuple(axis.outer for axis in self.axes),
            tuple(axis.outer_binding.compact() for axis in self.axes),
            nest(self.loops, inner),
            conjunction(self.outer_conditions),
            self._init_nest(block.init) if block.init is not None and inner.init is None else None,
        )

    def _init_nest(self, init: Stmt) -> Stmt:
        """What the init does in one iteration of the outer loops, where the outer reduce iterators are at 0."""
        stage, pinned = self.stage, self._check_init_can_move()
        spatial = [axis for axis in self.axes if axis.old.kind is not IterKind.REDUCE]
        reduce = [axis for axis in self.axes if axis.old.kind is IterKind.REDUCE]
        needed = free_variables(*(axis.inner_binding for axis in spatial)) | variables_used_inside(stage.block)
        needed |= free_variables(*(end for loop in self.loops for end in own_expressions(loop)))
        first: dict[Var, Expr] = {
            loop.var: loop.stmt.start
            for loop in stage.site.loops
            if loop.var in pinned or (find_constant(loop.stmt.extent) == 1 and loop.var in self.inner - needed)
        }
        conditions = []
        for condition in (*self.inner_conditions, *(compare("==", axis.inner_binding, 0) for axis in reduce)):
            is_fixed = free_variables(condition) & first.keys() or not free_variables(condition)
            condition = substitute(condition, first)
            conditions += conjuncts(stage.site.loop_ranges.simplify_condition(condition) if is_fixed else condition)
        body = substitute_stmt(init, {**first, **{axis.old.var: axis.old.start for axis in reduce}})
        block = attrs.evolve(self._inner_block(spatial, body, conditions), name=f"{stage.block.name}_init")
        result: Stmt = block
        for loop in reversed(self.loops):  # The bounds of a loop that stays may use one that goes.
            result = substitute_stmt(result, {loop.var: loop.start}) if loop.var in first else nest([loop], result)
        return fresh_copy(result)

    def _check_init_can_move(self) -> frozenset[Var]:
        """Refuse unless the init may run before the inner loops. Gives the loops whose first iteration it runs in."""
        stage = self.stage
        placed, entry = stage.placed, stage.accesses.entry
        if stage.block.allocations or loads_in(stage.block.predicate):
            raise StructureError(f"the init of {stage} depends on the block's own buffers or on data", _DECOMPOSE)
        pinned = find_init_site(placed).pinned
        if not pinned and not all(entry.is_nonnegative(extent - 1) for extent in placed.reduce_extents):
            cause = f"the reduction of {stage} may be empty, and its loops are not separate from the spatial ones"
            raise StructureError(cause, _DECOMPOSE)
        if stage.state.enable_check and (conflict := find_overtaken_access(stage.accesses, stage.block, self.loops[0])):
            raise DataflowError(lambda: f"the init would overtake an earlier access: {conflict}", _DECOMPOSE)
        return pinned
