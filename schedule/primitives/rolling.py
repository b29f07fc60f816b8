"""Keeping only a moving window of a producer's output, and computing each element of it once."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from loopwright.ir.analysis.accesses import Access, Accesses
from loopwright.ir.analysis.block_properties import profile_of
from loopwright.ir.analysis.boxes import bound_accesses
from loopwright.ir.analysis.cover import is_covered
from loopwright.ir.analysis.dependence import Conflict, distinct
from loopwright.ir.analysis.iterations.sites import Loop, shared_depth
from loopwright.ir.arith.conditions import compare
from loopwright.ir.arith.index import to_index
from loopwright.ir.arith.symbolic_bounds import varies
from loopwright.ir.expr import Binary, Buffer, Expr, Load, integer
from loopwright.ir.stmt import Stmt
from loopwright.ir.transform.map_accesses import map_accesses
from loopwright.ir.visit import conjunction
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import DataflowError, StructureError
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.legality.dataflow import Stretch, describe, is_by
from loopwright.schedule.legality.instances import has_whole_folds, stays_in_bounds
from loopwright.schedule.legality.windows import find_slope, find_width, without_windows
from loopwright.schedule.primitives.compute_at import check_movable
from loopwright.schedule.rewrite.mapping import buffer_position, relist
from loopwright.schedule.rewrite.scoped_block import ScopedBlock, edit
from loopwright.trace.map_types import BufferIndex

_ATTACH_FIRST = "compute_at the block under a loop of its consumer whose tiles overlap, then roll it"


@attrs.frozen
class _Overlap:
    """Along `axis`, an iteration of `loop` needs some of what the one before it did. The rest is where `is_new`."""

    loop: Loop
    depth: int
    axis: int
    is_new: Expr


@primitive("RollingBuffer", inputs=("block",), attrs=("write_buffer_index",))
def rolling_buffer(sch: ScheduleCore, block: BlockRV | str, write_buffer_index: BufferIndex) -> None:
    """Shrink the output of a producer that recomputes overlapping tiles to a circular window, and skip the recomputing.

    Along a chain of stages these windows grow, and `lw.build` shrinks them again on a CPU. `slide` makes them small
    from the start, and also follows clamped and strided subscripts.

    Before:                               After sch.rolling_buffer("t", 0):
        for i in range(6):                    for i in range(6):
            for a in range(2):                    for a in range(2):
                t[i + a] = 2 * x[i + a]               if i < 1 or 1 <= a:
            y[i] = t[i] + t[i + 1]                        t[(i + a) % 2] = 2 * x[i + a]
                                                  y[i] = t[i % 2] + t[(i + 1) % 2]
    """
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    write_buffer_index = buffer_position(sch, stage, "write_buffer_index", write_buffer_index, is_write=True)
    buffer = stage.buffer(write_buffer_index, is_write=True)
    uses = stage.accesses.of(buffer)
    readers = [use for use in uses if not use.is_under(stage.block)]
    if not stage.owns(buffer) or not readers or not stage.accesses.writes(buffer):
        raise StructureError(f"{buffer.name} is not a temporary that {stage} writes for others", _ATTACH_FIRST)
    overlaps = _find_overlaps(stage, buffer, min(shared_depth(stage.site, use.site) for use in readers))
    if not overlaps:
        raise StructureError(f"no loop around {stage} and its consumers has tiles that overlap", _ATTACH_FIRST)
    if sch.state.enable_check:
        _check_is_function(stage, buffer, readers)
    axis, name = overlaps[0].axis, overlaps[0].loop.var.name
    if (width := find_width(uses, axis, overlaps[0].depth)) is None:
        cause = f"the window of {buffer.name} does not have a constant size and move steadily with {name}"
        raise StructureError(cause, _ATTACH_FIRST)
    bodies = (_skipping(stage, buffer, overlaps[:count]) for count in range(len(overlaps), 0, -1))
    if (body := next(filter(None, bodies), None)) is None:
        cause = f"a consumer reads elements of {buffer.name} that no earlier iteration of the window computes"
        raise DataflowError(cause, _ATTACH_FIRST)
    rolled = Buffer(buffer.name, _with(buffer.shape, axis, integer(width)), buffer.dtype, buffer.scope)

    def wrap(load: Load) -> Load:
        if load.buffer is not buffer:
            return load
        return Load(rolled, _with(load.indices, axis, (to_index(load.indices[axis]) % width).compact()))

    stage.commit(relist(map_accesses(body, wrap), {buffer: [rolled]}), allocate=[rolled], release=[buffer])


def _with(items: tuple[Expr, ...], position: int, item: Expr) -> tuple[Expr, ...]:
    return (*items[:position], item, *items[position + 1 :])


def _find_overlaps(stage: ScopedBlock, buffer: Buffer, depth: int) -> list[_Overlap]:
    """For each axis, the innermost of `depth` loops that moves the tile along it, if by less than its extent.

    Loops that move it by uneven steps, as above an upsampling, count only if there are no others.
    """
    writes = stage.accesses.writes(buffer)
    fixed, point = stage.site.variables[:depth], writes[0].indices
    if any(write.indices != point or write.site.variables != stage.site.variables for write in writes):
        raise StructureError(f"{buffer.name} is not written one element at a time by {stage} alone", _ATTACH_FIRST)
    unguarded = attrs.evolve(writes[0], site=attrs.evolve(stage.site, constraints=()))
    overlaps, uneven = list[_Overlap](), list[_Overlap]()
    for axis, span in enumerate(bound_accesses([unguarded], fixed)):
        if span is None or span.extent.terms or not (moving := stage.site.loops_in([span.low])):
            continue
        loop, extent = moving[-1], span.extent.constant
        step = span.low - span.low.substitute({loop.var: to_index(loop.var) - 1})
        if (slope := find_slope(span.low, loop.var)) and abs(slope) < extent:
            offset = point[axis] - span.low
            is_beyond = compare("<=", extent - step, offset) if slope > 0 else compare("<", offset, -step)
            is_new = Binary("or", compare("<", to_index(loop.var), loop.start + 1), is_beyond, "bool")
            (uneven if varies(span.low.without(loop.var), {loop.var}) else overlaps).append(
                _Overlap(loop, stage.site.loops.index(loop), axis, is_new)
            )
    return sorted(overlaps or uneven, key=lambda overlap: overlap.depth)


def _skipping(stage: ScopedBlock, buffer: Buffer, overlaps: Sequence[_Overlap]) -> Stmt | None:
    """The scope's body with the block kept to what is new, if every load then still finds its element."""
    predicate = conjunction((stage.block.predicate, *(overlap.is_new for overlap in overlaps)))
    body = edit(stage.root.body, [(stage.site.path, attrs.evolve(stage.block, predicate=predicate))])
    accesses = Accesses(body, stage.accesses.entry)
    reads = distinct(accesses.reads(buffer)) if stage.state.enable_check else []
    return body if all(is_covered(accesses, read, overlaps[0].depth) for read in reads) else None


def _check_is_function(stage: ScopedBlock, buffer: Buffer, readers: Sequence[Access]) -> None:
    """Refuse unless the block gives an element the same finished value each time that it computes it."""
    check_movable(stage)
    accesses, placed = stage.accesses, stage.placed
    profile, way_out = profile_of(stage.block, accesses.entry), "leave the buffer whole"
    if other := next((use for use in readers if use.is_write), None):
        raise DataflowError(f"{describe(other)} also writes {buffer.name}", "roll the buffer before decomposing")
    if profile.outputs != [buffer] or not profile.is_repeatable:
        raise DataflowError(f"{stage} has another output, or reads what {buffer.name} held before", way_out)
    deepest = max(shared_depth(stage.site, use.site) for use in readers)
    if placed.reduce_offsets and (placed.reduce_depth < deepest or not has_whole_folds(placed)):
        raise DataflowError(f"the consumers of {stage} see unfinished results", way_out)
    if not all(stays_in_bounds(use) for use in distinct(accesses.of(buffer))):
        raise StructureError(f"an access is not proved to stay inside {buffer.name}", way_out)
    if (conflict := _find_changing_input(stage, accesses)) and _find_changing_input(stage, without_windows(stage)):
        cause = f"{stage} may see other values of {conflict.first.buffer.name} each time: {conflict} later"
        raise DataflowError(cause, "roll the consumers' buffers before their producers'")


def _find_changing_input(stage: ScopedBlock, accesses: Accesses) -> Conflict | None:
    inputs, is_own = profile_of(stage.block, accesses.entry).inputs, is_by(stage.block)
    reads = distinct(use for buffer in inputs for use in accesses.reads(buffer) if is_own(use))
    stretch = Stretch.between(accesses, [read.site for read in reads]) if reads else None
    return next(filter(None, map(stretch.find_later_write, reads)), None) if stretch else None
