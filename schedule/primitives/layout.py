"""Changing where a buffer keeps its elements, and the order in which a block's iterators run through its instances."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from loopwright.ir import operators
from loopwright.ir.analysis.boxes import find_exact_box
from loopwright.ir.analysis.reductions import find_reduction
from loopwright.ir.arith.conditions import as_condition
from loopwright.ir.arith.index import Index, constant, to_index
from loopwright.ir.dtypes import is_float
from loopwright.ir.errors import ParseError
from loopwright.ir.expr import TRUE, Buffer, Const, Load, Var, find_constant
from loopwright.ir.maps.index_map import IndexMap
from loopwright.ir.maps.inverse import BoundMap
from loopwright.ir.maps.parameter_layouts import with_layout
from loopwright.ir.stmt import Block, BlockIter, For, IterKind, PrimFunc
from loopwright.ir.transform.map_accesses import map_accesses
from loopwright.ir.visit import (
    conjunction,
    free_variables,
    own_expressions,
    size_variables,
    substitute_stmt,
    walk,
)
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import BadArgumentError, DataflowError, StructureError, refusing
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.legality.concurrency import check_changed_loops
from loopwright.schedule.legality.instances import runs_each_once
from loopwright.schedule.primitives.compute_at import check_movable
from loopwright.schedule.primitives.loops import check_nesting
from loopwright.schedule.rewrite.mapping import (
    as_block,
    bind_map,
    check_has_inverse,
    choose_buffer,
    fit_map,
    in_program,
    iterator_axes,
    own_loops,
    relist,
    results_at,
    simplify_subscripts,
    with_arity,
)
from loopwright.schedule.rewrite.pad_values import Padding
from loopwright.schedule.rewrite.rebinding import nest, new_loop, ranges_inside
from loopwright.schedule.rewrite.scoped_block import ScopedBlock, edit, path_to, rewrite_users
from loopwright.trace.map_types import BufferArgument, MapAttribute, MapInput, PadValue


@primitive(
    "TransformLayout", inputs=("block", "index_map"), attrs=("buffer", "pad_value", "assume_injective_transform")
)
def transform_layout(
    sch: ScheduleCore,
    block: BlockRV | str,
    buffer: BufferArgument,
    index_map: MapInput,
    pad_value: PadValue = None,
    assume_injective_transform: bool = False,
) -> None:
    """Keep the element at `indices` of a buffer that `block` uses at `index_map(*indices)`, throughout the function.

    `buffer` is ("read", index), ("write", index) or a name. A parameter changes the kernel's signature: see
    `lw.to_layout`. Where the new shape has padding, a buffer that is written gets `pad_value` there, which is a number
    or a function of the new indices. The map is always checked to be one-to-one, whatever the last argument says.

    Before:                        After sch.transform_layout("t", "t", lambda i: (i // 2, i % 2)):
        for i in range(6):             for i in range(6):
            t[i] = 2 * x[i]                t[i // 2, i % 2] = 2 * x[i]
        for j in range(6):             for j in range(6):
            y[j] = t[j] + 1                y[j] = t[j // 2, j % 2] + 1
    """
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    old, _ = choose_buffer(sch, stage, buffer)
    fitted = fit_map(sch, stage, index_map, len(old.shape), f"axis of {old.name}")
    variables = [Var(var.name, "int64") for var in fitted.initial_indices]
    axes = [(var, constant(0), to_index(size)) for var, size in zip(variables, old.shape, strict=True)]
    blocks = [stage.block, *(stmt for stmt in sch.state.ancestors(stage.sref) if isinstance(stmt, Block))]
    depth = next((n for n, each in enumerate(blocks) if n and old in each.allocations), len(blocks) - 1)
    bound, shape = bind_map(stage, axes, results_at(fitted, variables), blocks[depth])
    new = Buffer(old.name, tuple(extent.compact() for extent in shape), old.dtype, old.scope)
    pad = _fit_pad_value(sch, stage, pad_value, new)
    before = sch.state.function(stage.sref)
    sch.state.replace(stage.sref_of(blocks[depth]), _rewrite(blocks[depth], old, new, bound))
    if old in before.params:
        params = tuple(new if param is old else param for param in before.params)
        _check_signature(before, attrs.evolve(before, params=params), old)
        sch.state.set_signature(stage.sref.function, params, with_layout(before, old, fitted, pad))
    if pad is not None and not bound.is_onto:
        check_has_inverse(bound, "leave pad_value out")
        if _has_padding(bound):
            Padding(new, bound, pad).fill(ScopedBlock(sch.state, stage.sref_of(blocks[depth - 1])))
    check_changed_loops(sch.state, stage.sref.function, before)


def _has_padding(bound: BoundMap) -> bool:
    ranges = bound.entry.with_loops((v, constant(0), n) for v, n in zip(bound.mapped, bound.shape or (), strict=True))
    return bound.is_mapped(list(map(to_index, bound.mapped)), ranges) != TRUE


def _fit_pad_value(sch: ScheduleCore, stage: ScopedBlock, given: PadValue, buffer: Buffer) -> IndexMap | None:
    """The pad value as a function of the new indices, with the buffer's type, which is how the step records it."""
    if given is None:
        return None
    assert not isinstance(given, int | float)
    if isinstance(given, IndexMap) and not given.initial_indices:
        given = IndexMap(tuple(Var(f"indices_{n}") for n in range(len(buffer.shape))), given.final_indices)
    pad = with_arity(given, len(buffer.shape), f"new axis of {buffer.name}")
    if len(pad.final_indices) != 1 or pad.symbols:
        raise BadArgumentError("the pad value must be one value, with no sampled integer", "pass a number")
    value = pad.final_indices[0]
    try:
        if isinstance(value, Const):
            is_whole = is_float(value.dtype) and not is_float(buffer.dtype) and value.value % 1 == 0
            value = operators.const(int(value.value) if is_whole else value.value, buffer.dtype)
    except ParseError as error:
        raise BadArgumentError(f"the pad value does not fit: {error}", f"pass a {buffer.dtype} value") from None
    with refusing(BadArgumentError, "pass a simpler pad value"):
        pad = IndexMap(pad.initial_indices, (operators.cast(buffer.dtype, value),))
    sch.record_argument("pad_value", pad)
    return in_program(sch, stage, pad)


def _rewrite(owner: Block, old: Buffer, new: Buffer, bound: BoundMap) -> Block:
    def move(load: Load) -> Load:
        if load.buffer is not old:
            return load
        return Load(new, tuple(index.compact() for index in bound.apply(list(map(to_index, load.indices)))))

    return rewrite_users(owner, old, new, lambda stmt: relist(map_accesses(stmt, move), {old: [new]}))


def _determined_sizes(func: PrimFunc) -> set[Var]:
    """The variables whose values a call can work out, one at a time, from its arguments."""
    known = {param for param in func.params if isinstance(param, Var)}
    buffers = [param for param in func.params if isinstance(param, Buffer)]
    equations = [to_index(extent) for buffer in buffers for extent in buffer.shape_and_strides]
    for _ in equations:
        for equation in equations:
            if len(unknown := equation.variables - known) == 1:
                known |= {var for var in unknown if var not in equation.without(var).variables}
    return known


def _check_signature(before: PrimFunc, after: PrimFunc, param: Buffer) -> None:
    if sum(each.name == param.name for each in before.params) > 1:
        raise StructureError(f"several parameters are named {param.name}", "give each a name of its own")
    used = free_variables(*(expr for stmt in walk(before.body) for expr in own_expressions(stmt)))
    needed = used.union(free_variables(*param.shape), size_variables(after)).intersection(size_variables(before))
    if lost := needed - _determined_sizes(after):
        names = ", ".join(sorted(var.name for var in lost))
        raise StructureError(
            f"in the new layout of {param.name}, no argument would give the value of {names}",
            "specialize the function first, or change the layout of a copy made with cache_read or cache_write",
        )


@primitive("TransformBlockLayout", inputs=("block",), attrs=("index_map", "legacy"))
def transform_block_layout(
    sch: ScheduleCore, block: BlockRV | str, index_map: MapAttribute, *, legacy: bool = False
) -> None:
    """Give `block` the iterators `v0, v1, ... = index_map(*old iterators)`, and one new loop for each.

    Each has the kind of the old ones in it. Those of extent 1 do not count, as in TVM, unless `legacy` is set.

    Before:                        After sch.transform_block_layout("y", lambda i, j: (j * 4 + i,)):
        for i, j in T.grid(4, 6):      for ax0 in range(24):
            y[i, j] = 2 * x[i, j]          y[ax0 % 4, ax0 // 4] = 2 * x[ax0 % 4, ax0 // 4]
    """
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    old, old_loops = stage.block, own_loops(stage.site)
    fitted = fit_map(sch, stage, index_map, len(old.iters), f"iterator of {stage}", is_constant=True)
    bound, shape = bind_map(stage, iterator_axes(old), results_at(fitted, [it.var for it in old.iters]))
    check_has_inverse(bound, "use split, fuse and reorder")
    depth = len(stage.site.loops) - len(old_loops)
    check_nesting(depth + len(shape))
    loops = [new_loop(f"ax{number}", extent) for number, extent in enumerate(shape)]
    counted = [it for it in old.iters if find_constant(it.extent) != 1]
    if all(it.kind is not IterKind.REDUCE for it in counted):
        counted = list(old.iters)  # A reduction of one term stays a reduction.
    kinds = sch.choose_legacy(legacy, lambda: _kinds_of(old.iters, bound), _kinds_of(counted, bound))
    iters = [BlockIter(Var(f"v{n}", x.var.dtype), x.extent, kinds[n]) for n, x in enumerate(loops)]
    if sch.state.enable_check:
        _check_order_is_free(stage, bound, iters, depth)
    box = find_exact_box(stage.site, stage.placed.values, stage.site.variables[:depth])
    if (
        box is None
        or stage.site.guards
        or any(x.var in stage.site.variables[:depth] for x in stage.placed.reduce_loops)
    ):
        raise StructureError(f"the instances of {stage} cannot be described in new loops", "transform it first")
    inside, point = ranges_inside(stage.site.outer_ranges(stage.site.variables[:depth]), loops), _point(loops)
    ranges = inside.assuming(is_mapped := bound.is_mapped(point, inside))
    wanted = (ranges.simplify(constraint) for constraint in box.constraints_on(bound.invert(point)))
    predicate = conjunction([is_mapped, *(as_condition(c) for c in wanted if not ranges.is_nonnegative(c))])
    domain = bound.entry.with_loops((it.var, constant(0), to_index(it.extent)) for it in iters)
    values = zip(bound.variables, bound.invert(_point(iters)), strict=True)
    new = simplify_subscripts(substitute_stmt(old, {var: domain.simplify(x).compact() for var, x in values}), domain)
    new = attrs.evolve(as_block(new), iters=tuple(iters), bindings=tuple(x.var for x in loops), predicate=predicate)
    stage.commit(edit(stage.root.body, [(path_to(stage.site, (*old_loops, old)[0]), nest(loops, new))]))


def _point(parts: list[BlockIter] | list[For]) -> list[Index]:
    return [to_index(part.var) for part in parts]


def _kinds_of(iters: Sequence[BlockIter], bound: BoundMap) -> list[IterKind]:
    return [_kind_of(iters, result) for result in bound.results]


def _kind_of(iters: Sequence[BlockIter], result: Index) -> IterKind:
    kinds = {it.kind for it in iters if it.var in result.variables}
    if len(kinds) > 1:
        raise BadArgumentError(
            f"the index {result} mixes iterators of different kinds", "map the spatial and the reduce iterators apart"
        )
    return kinds.pop() if kinds else IterKind.SPATIAL


def _position(axes: list[tuple[Index, Index]]) -> Index:
    """How many points come before the one with these offsets and extents."""
    position = constant(0)
    for offset, extent in axes:
        position = position * extent + offset
    return position


def _check_order_is_free(stage: ScopedBlock, bound: BoundMap, iters: list[BlockIter], depth: int) -> None:
    """Refuse unless the new order gives each output element its init first, and then its terms in a good order."""
    check_movable(stage)
    if not runs_each_once(stage.placed, depth):
        raise StructureError(f"the loops of {stage} run some of its instances twice", "transform it first")
    old = [axis for axis, it in zip(bound.axes, stage.block.iters, strict=True) if it.kind is IterKind.REDUCE]
    new = [(x, to_index(it.extent)) for x, it in zip(bound.results, iters, strict=True) if it.kind is IterKind.REDUCE]
    first = {var: start for var, start, _ in old}
    if stage.block.init is not None:
        may_be_empty = [extent for _, _, extent in old if not bound.entry.is_nonnegative(extent - 1)]
        if any(extent.is_constant for extent in may_be_empty):
            raise StructureError(f"the reduction of {stage} has no terms, so only its init runs", "decompose it first")
        stays_empty = all(any(_is_empty_with(extent, size) for _, size in new) for extent in may_be_empty)
        if any(bound.entry.simplify(result.substitute(first)) != 0 for result, _ in new) or not stays_empty:
            raise DataflowError(
                f"the init of {stage} would not come first",
                "map the first reduce point to zeros, or decompose it first",
            )
    if old and find_reduction(stage.block) is None:
        before = _position([(to_index(var) - start, extent) for var, start, extent in old])
        if bound.ranges.simplify(_position(new) - before) != 0:
            raise DataflowError(
                f"the result of {stage} depends on the order of its terms", "keep the reduce iterators in their order"
            )


def _is_empty_with(old_extent: Index, new_extent: Index) -> bool:
    """Whether the new extent is 0 wherever the old one, a size, is."""
    size = old_extent.atom
    return new_extent == old_extent or (isinstance(size, Var) and new_extent.substitute({size: constant(0)}) == 0)
