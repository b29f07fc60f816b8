"""Caches that are indexed by a block's iterators, or by a map of them, and not by the buffer's own subscripts."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from loopwright.ir.analysis.accesses import collect_accesses
from loopwright.ir.analysis.boxes import Span, bound_indices
from loopwright.ir.analysis.cover import is_covered
from loopwright.ir.analysis.dependence import distinct
from loopwright.ir.analysis.iterations.sites import Loop, shared_depth
from loopwright.ir.arith.index import Extreme, Index, to_index
from loopwright.ir.expr import Buffer, Load, Var
from loopwright.ir.maps.inverse import Axis, BoundMap
from loopwright.ir.stmt import Block, BlockIter, For, IterKind, Let, Seq, Stmt, Store
from loopwright.ir.transform.map_accesses import map_accesses
from loopwright.ir.transform.rename import defined_variables
from loopwright.ir.visit import free_variables, loads_in, own_expressions, substitute_index, walk
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import DataflowError, StructureError
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.legality.dataflow import describe, is_by
from loopwright.schedule.legality.instances import stays_in_bounds, stays_in_domain, uses_its_surroundings
from loopwright.schedule.rewrite.copies import Level, find_block, in_scope
from loopwright.schedule.rewrite.mapping import (
    bind_map,
    buffer_position,
    choose_buffer,
    fit_map,
    iterator_axes,
    new_buffer,
    relist,
    results_at,
)
from loopwright.schedule.rewrite.placement import Placement, place
from loopwright.schedule.rewrite.rebinding import nest
from loopwright.schedule.rewrite.scoped_block import ScopedBlock
from loopwright.trace.map_types import BufferArgument, BufferIndex, MapInput


class _Reindexing:
    """A block that touches `buffer` at one `element` for each instance, and the level at which its copy will stand."""

    def __init__(self, stage: ScopedBlock, buffer: Buffer, is_write: bool) -> None:
        self.stage, self.buffer, self.is_write = stage, buffer, is_write
        self.way_out = f"use cache_{'write' if is_write else 'read'} and transform_layout"
        uses = stage.accesses.of(buffer)
        self.own = [use for use in uses if is_by(stage.block)(use)]
        if any(use.is_write for use in self.own) != is_write:
            cause = f"{stage} {'never' if is_write else 'also'} writes {buffer.name}"
            raise DataflowError(cause, "choose another buffer" if is_write else "reindex the write instead")
        self.element = self._find_element()
        self.rivals = [use for use in uses if use not in self.own and (is_write or use.is_write)]
        depth = max((shared_depth(stage.site, use.site) for use in self.rivals), default=0)
        self.level = Level.of(stage, stage.site, depth)
        self.position = self.level.positions(self.own)[0]
        if stage.state.enable_check:
            self._check_block()

    def _find_element(self) -> tuple[Index, ...]:
        block, name = self.stage.block, self.buffer.name
        inside = [stmt for child in block.children for stmt in walk(child)]
        nodes: list[Load | Store] = [load for stmt in inside for load in loads_in(*own_expressions(stmt))]
        nodes += [stmt for stmt in inside if isinstance(stmt, Store)]
        elements = {tuple(map(to_index, node.indices)) for node in nodes if node.buffer is self.buffer}
        if len(elements) != 1:
            raise StructureError(
                f"{self.stage} uses {len(elements)} elements of {name} at a time, not one", self.way_out
            )
        element = elements.pop()
        local = {var for stmt in inside for var in defined_variables(stmt)}
        if any(index.has_data or index.variables & local for index in element) or uses_its_surroundings(
            self.stage.placed
        ):
            raise StructureError(
                f"the element of {name} that {self.stage} uses depends on more than its iterators", self.way_out
            )
        return element

    def _check_block(self) -> None:
        stage, name = self.stage, self.buffer.name
        if not stays_in_domain(stage.placed):
            raise StructureError(f"the bindings of {stage} may leave its domain", "declare the iterators' real ranges")
        whole = collect_accesses(stage.state.function(stage.sref)).under(stage.block)
        if not all(stays_in_bounds(use) for use in distinct(whole) if use.buffer is self.buffer):
            raise StructureError(f"{stage} is not proved to stay inside {name}", self.way_out)
        if rival := next((x for x in self.rivals if self.level.positions([x]) == [self.position]), None):
            raise DataflowError(f"{describe(rival)} uses {name} under the same condition as {stage}", self.way_out)

    def simplified_element(self) -> tuple[Index, ...]:
        """The element without the iterators that cannot move it.

        As in TVM, one that is a whole subscript stays, and beside a clamp they all do.
        """
        axes = iterator_axes(self.stage.block)
        domain = self.stage.accesses.entry.with_loops(axes)
        if any(isinstance(atom, Extreme) for index in self.element for atom in index.terms):
            return self.element
        units = {var: start for var, start, extent in axes if extent == 1}
        short = (x if isinstance(x.atom, Var) else domain.simplify(x.substitute(units)) for x in self.element)
        return tuple(
            new if new.variables < old.variables else old for new, old in zip(short, self.element, strict=True)
        )

    def axes(self, results: Sequence[Index] = ()) -> list[Axis]:
        """The iterators that the element or `results` use."""
        used = free_variables(*self.element, *results)
        return [axis for axis in iterator_axes(self.stage.block) if axis[0] in used]

    def values(self, axes: Sequence[Axis]) -> list[Index]:
        placed = self.stage.placed
        by_var = {it.var: value for it, value in zip(placed.block.iters, placed.values, strict=True)}
        return [by_var[var] for var, _, _ in axes]

    def in_new_loops(self, axes: Sequence[Axis]) -> Placement:
        """One loop for each iterator, over the values that it takes in one iteration of the level."""
        site = self.level.site
        domain = [Span(start, start + extent - 1) for _, start, extent in axes]
        return place(site, bound_indices(self.stage.site, self.values(axes), site.variables), domain, keeps_units=True)

    def in_own_loops(self, axes: Sequence[Axis]) -> Placement:
        """Copies of those of the block's loops that move the iterators, with the conditions on them alone."""
        stage, outer = self.stage, self.level.site
        if any(guard.condition is None for guard in stage.site.guards):
            raise StructureError(f"a loop around {stage} has an extent that is data", self.way_out)
        bindings = {it.var: binding for it, binding in zip(stage.block.iters, stage.block.bindings, strict=True)}
        point = [to_index(bindings[var]) for var, _, _ in axes]
        if free_variables(*point) & {stmt.var for stmt in stage.site.path if isinstance(stmt, Let)}:
            point = self.values(axes)
        needed = free_variables(*point)
        kept: list[Loop] = []
        for loop in reversed(stage.site.loops[len(outer.loops) :]):
            if loop.var in needed:
                kept.insert(0, loop)
                needed |= free_variables(loop.start, loop.extent)
        fresh = {loop.var: Var(loop.var.name, loop.var.dtype) for loop in kept}
        names = {var: to_index(new) for var, new in fresh.items()}
        dropped = set(stage.site.variables[len(outer.loops) :]) - names.keys()
        constraints = [c.substitute(names) for c in stage.site.constraints if not c.variables & dropped]
        point = [index.substitute(names) for index in point]
        for index, (_, start, extent) in zip(point, axes, strict=True):
            constraints += [index - start, start + extent - 1 - index]
        loops = [
            For(fresh[x.var], x.extent.substitute(names).compact(), Seq(()), start=x.start.substitute(names).compact())
            for x in kept
        ]
        return Placement(loops, point, constraints, outer.loop_ranges)

    def finish(self, cache: Buffer, bound: BoundMap, copy: Stmt, is_adjacent: bool) -> Block:
        """Send the block's accesses to the cache, and add the copy."""
        stage, level = self.stage, self.level
        cell = Load(cache, tuple(index.compact() for index in bound.results))
        block = map_accesses(stage.block, lambda load: cell if load.buffer is self.buffer else load)
        position = self.position + self.is_write
        if not is_adjacent and self.is_write:
            position = min((each for each in level.positions(self.rivals) if each >= position), default=level.end)
        elif not is_adjacent and not self.rivals:
            position = 0
        level.commit(position, copy, {stage.block: relist(block, {self.buffer: [cache]})}, [cache])
        if self.is_write and stage.state.enable_check:
            self._check_written(cache, bound)
        return find_block(copy)

    def _check_written(self, cache: Buffer, bound: BoundMap) -> None:
        stage, name = self.stage, self.buffer.name
        if collision := BoundMap(bound.axes, self.element, bound.entry).find_collision():
            raise DataflowError(f"instances of {stage} may share an element of {name}: {collision}", self.way_out)
        folded = {it.var for it in stage.block.iters if it.kind is IterKind.REDUCE and stage.block.init is not None}
        if any(var in folded and not bound.entry.is_nonnegative(extent - 1) for var, _, extent in bound.axes):
            cause = f"the cache would have no element for the init of {stage} where its reduce domain is empty"
            raise DataflowError(cause, "index the cache by the spatial iterators only")
        accesses = stage.state.accesses(stage.scope)
        for read in distinct(accesses.reads(cache)):
            if not is_covered(accesses, read, len(self.level.site.loops)):
                verb = "reads" if is_by(stage.block)(read) else "skips"
                raise DataflowError(f"{stage} {verb} elements of {name} that the cache would lack", "use cache_inplace")

    def copy(self, name: str, cache: Buffer, bound: BoundMap, placement: Placement, names: Sequence[str]) -> Stmt:
        """The nest that copies between the buffer and its cache. Its block's iterators have these `names`."""
        fresh = {var: Var(new, var.dtype) for var, new in zip(bound.variables, names, strict=True)}
        iters = tuple(
            BlockIter(fresh[var], extent.compact(), start=start.compact()) for var, start, extent in bound.axes
        )
        cell, element = (
            tuple(substitute_index(x.compact(), fresh) for x in xs) for xs in (bound.results, self.element)
        )
        body = (
            Store(self.buffer, element, Load(cache, cell))
            if self.is_write
            else Store(cache, cell, Load(self.buffer, element))
        )
        at_point = [
            index.substitute(dict(zip(bound.variables, placement.point, strict=True))) for index in self.element
        ]
        inside = [c for x, size in zip(at_point, self.buffer.shape, strict=True) for c in (x, to_index(size) - 1 - x)]
        placement = attrs.evolve(placement, constraints=[*placement.constraints, *inside])
        return nest(placement.loops, Block(name, iters, placement.bindings, body, placement.predicate()))


def _reindex_cache(
    sch: ScheduleCore, stage: ScopedBlock, index: int, is_write: bool, scope: str, given: MapInput
) -> BlockRV:
    buffer, iters = stage.buffer(index, is_write), stage.block.iters
    name = in_scope(buffer, scope).name
    index_map = fit_map(sch, stage, given, len(iters), f"iterator of {stage}")
    reindexing, results = _Reindexing(stage, buffer, is_write), results_at(index_map, [it.var for it in iters])
    bound, shape = bind_map(stage, reindexing.axes(results), results)
    cache = new_buffer(stage, name, shape, buffer.dtype, scope)
    copy = reindexing.copy(name, cache, bound, reindexing.in_own_loops(bound.axes), [v.name for v in bound.variables])
    return sch.new_block(stage.sref_of(reindexing.finish(cache, bound, copy, is_adjacent=False)))


@primitive("ReindexCacheRead", inputs=("block", "index_map"), attrs=("read_buffer_index", "storage_scope"))
def reindex_cache_read(
    sch: ScheduleCore, block: BlockRV | str, read_buffer_index: BufferIndex, storage_scope: str, index_map: MapInput
) -> BlockRV:
    """Copy what `block` reads of a buffer to `<buffer>_<scope>[index_map(*iterators)]`. Return the copy's block.

    Before:                        After sch.reindex_cache_read("y", 0, "local", lambda i, j: (i, j)):
        for i, j in T.grid(4, 6):      for i, j in T.grid(4, 6):
            y[i, j] = 2 * x[j, i]          x_local[i, j] = x[j, i]
                                       for i, j in T.grid(4, 6):
                                           y[i, j] = 2 * x_local[i, j]
    """
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    read_buffer_index = buffer_position(sch, stage, "read_buffer_index", read_buffer_index, is_write=False)
    return _reindex_cache(sch, stage, read_buffer_index, False, storage_scope, index_map)


@primitive("ReindexCacheWrite", inputs=("block", "index_map"), attrs=("write_buffer_index", "storage_scope"))
def reindex_cache_write(
    sch: ScheduleCore, block: BlockRV | str, write_buffer_index: BufferIndex, storage_scope: str, index_map: MapInput
) -> BlockRV:
    """Make `block` write `<buffer>_<scope>[index_map(*iterators)]`, and return a block that copies that to the buffer.

    Before:                        After sch.reindex_cache_write("y", 0, "local", lambda i, j: (j, i)):
        for i, j in T.grid(4, 6):      for i, j in T.grid(4, 6):
            y[i, j] = 2 * x[j, i]          y_local[j, i] = 2 * x[j, i]
                                       for i, j in T.grid(4, 6):
                                           y[i, j] = y_local[j, i]
    """
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    write_buffer_index = buffer_position(sch, stage, "write_buffer_index", write_buffer_index, is_write=True)
    return _reindex_cache(sch, stage, write_buffer_index, True, storage_scope, index_map)


@primitive("ReIndex", inputs=("block",), attrs=("buffer", "legacy"))
def reindex(sch: ScheduleCore, block: BlockRV | str, buffer: BufferArgument, *, legacy: bool = False) -> BlockRV:
    """Give `block` a cache, `<buffer>_reindex`, with one axis for each iterator in its access. Return the copy's block.

    `buffer` is ("read", index), ("write", index) or a name. The block is `<buffer>_reindex` for a write, and
    `<buffer>_reindex_reindex` for a read. An iterator that cannot change its subscript, as in `f // 6` with `f < 6`,
    gets no axis, unless `legacy` is set.

    Before:                        After sch.reindex("y", ("read", 0)):
        for i, k in T.grid(4, 3):      for ax0, ax1 in T.grid(4, 3):
            y[i, k] = x[i + k]             x_reindex[ax0, ax1] = x[ax0 + ax1]
                                       for i, k in T.grid(4, 3):
                                           y[i, k] = x_reindex[i, k]
    """
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    old, is_write = choose_buffer(sch, stage, buffer)
    reindexing = _Reindexing(stage, old, is_write)
    reindexing.element = sch.choose_legacy(legacy, lambda: reindexing.element, reindexing.simplified_element())
    axes = reindexing.axes()
    bound, shape = bind_map(stage, axes, [to_index(var) - start for var, start, _ in axes])
    cache = new_buffer(stage, f"{old.name[:200]}_reindex", shape, old.dtype, old.scope)
    name, names = cache.name + "_reindex" * (not is_write), [f"v{number}" for number in range(len(axes))]
    copy = reindexing.copy(name, cache, bound, reindexing.in_new_loops(axes), names)
    return sch.new_block(stage.sref_of(reindexing.finish(cache, bound, copy, is_adjacent=True)))
