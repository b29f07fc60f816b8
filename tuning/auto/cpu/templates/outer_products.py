"""Reductions with vectors along their results, in a tile of accumulators: matmuls, convolutions and column sums."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import cache, partial

import attrs

from loopwright.ir.analysis.declared_regions import touched_buffers
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.choices import ceildiv
from loopwright.tuning.auto.cpu.contraction.blocking import Packing, blocked_cost, propose_blockings, shares_rows_evenly
from loopwright.tuning.auto.cpu.contraction.masked_tiles import skip_masked_tiles
from loopwright.tuning.auto.cpu.contraction.packing import find_epilogue, pack_panels, pad_to_panels, write_back
from loopwright.tuning.auto.cpu.contraction.register_tiles import RegisterTile, rank_tiles
from loopwright.tuning.auto.cpu.plans import (
    Offer,
    Plan,
    axis_at,
    coalesce,
    number_of,
    reorder,
    share_among_threads,
    with_and_without_threads,
)
from loopwright.tuning.auto.cpu.pricing import Context, lanes_of
from loopwright.tuning.auto.operands import Axis, points
from loopwright.tuning.auto.plain_block import PlainBlock, extent_of, plain_loops

#: The tiles along each axis that are blocked and priced, of those that their own cycles rank.
_TILES = 3
#: The terms that may be unrolled in one tile.
_UNROLLED_TERMS = 9
#: A loop of more terms than this is not unrolled. It may prefetch its panel instead, this many terms ahead.
_LONG_LOOP, _PREFETCH_DISTANCE = 128, 16
#: Rows of fewer results than this end in a ragged tile so often that it may pay to fuse them.
_SHORT_ROW = 32
#: Loops around a nest copy its code for their own edges. There, each further shape of tile has to gain this share.
_SHAPE_CAUTION = 0.02


@attrs.frozen
class OuterProducts(Plan):
    """A `RegisterTile` under a `Blocking`. A `group` of 0 is all panels, however many a call has.

    If `fused`, the axes are numbered as in `_with_fused_rows`. The packed panels are read `prefetch` terms ahead.
    """

    number = 1

    fused: int
    along: int
    across: int
    vectors: int
    rows: int
    packing: int
    depth: int
    group: int
    chunks: int
    threaded: int
    gathered: int
    prefetch: int = 0

    @property
    def structure(self) -> Hashable:
        return self.number, self.along, self.fused

    @property
    def strategy(self) -> Hashable:
        return self.packing, self.vectors == 1, self.rows == 1, self.group == 0, self.chunks > 1

    def apply(self, sch: Schedule, stage: PlainBlock, context: Context) -> Sequence[BlockRV]:
        epilogue = find_epilogue(sch, stage, context)
        finisher = epilogue.handle if epilogue else None
        pads: list[BlockRV] = []
        stage = _with_fused_rows(stage) if self.fused else stage
        if self.packing and stage.axes[self.along].is_symbolic:
            stage, finisher, pads = pad_to_panels(sch, self._tile(stage, context), finisher, context)
        tile, loops = self._tile(stage, context), plain_loops(sch, stage)
        # Two splits give the panels a bound of their own, so that none runs that lies wholly past the end.
        panels, lane = sch.split(loops[tile.along], [None, tile.width])
        *groups, panels = sch.split(panels, [None, self.group]) if self.group else [panels]
        blocks: list[LoopRV] = []
        if self.depth:
            *blocks, loops[stage.reduce[0]] = sch.split(loops[stage.reduce[0]], [None, self.depth])
        terms = [loops[axis] for axis in tile.terms]
        chunks, strips, unrolled = self._split_rows(sch, tile, loops, context)
        tasks = [*chunks, *groups] if shares_rows_evenly(tile, self.chunks, context) else [*groups, *chunks]
        outer = [*(loops[axis] for axis in tile.batch_axes), *tasks]
        reorder(sch, stage, [*outer, *blocks, *strips, panels, *terms, *unrolled, lane])
        copies = []
        for operand in tile.packable if self.packing else ():
            is_whole = self.packing == Packing.WHOLE or operand.buffer in context.constants
            copies.append(pack_panels(sch, tile, operand, None if is_whole else [*outer, *blocks][-1]))
        if self.prefetch:
            _prefetch(sch, tile, terms, copies, self.prefetch)
        for operand in tile.gatherable if self.gathered else ():
            is_whole = operand.buffer in context.constants
            copies.append(pack_panels(sch, tile, operand, None if is_whole else [*outer, *blocks][-1]))
        for pad in pads:
            if not sch.attempt(partial(sch.compute_inline, pad)):
                copies.append(pad)
        # A tile of fused rows is no rectangle of the results, but a group of panels is.
        copies += write_back(sch, tile, finisher, outer[-1] if self.depth or self.fused else panels)
        for loop in unrolled:
            sch.unroll(loop)
        _unroll_terms(sch, tile, terms)
        sch.vectorize(lane)
        if self.threaded:
            share_among_threads(sch, outer, context.threads, stage.values)
        skip_masked_tiles(sch, stage, panels)
        return copies

    def _tile(self, stage: PlainBlock, context: Context) -> RegisterTile:
        along, across = stage.axes[self.along], axis_at(stage, self.across)
        return RegisterTile(stage, along, across, self.rows, self.vectors, lanes_of(stage, context))

    def _split_rows(
        self, sch: Schedule, tile: RegisterTile, loops: dict[Axis, LoopRV], context: Context
    ) -> tuple[list[LoopRV], list[LoopRV], list[LoopRV]]:
        """The loops over chunks of rows, over the tiles within one, and over a tile's rows."""
        strips, unrolled = [loops[axis] for axis in tile.row_axes], []
        if tile.across is not None:
            tiles, row = sch.split(loops[tile.across], [None, self.rows])
            strips, unrolled = [*strips, tiles], [row]
        if self.chunks == 1:
            return [], strips, unrolled
        cut, height = tile.cut, ceildiv(tile.cut_rows, self.chunks)
        is_even = shares_rows_evenly(tile, self.chunks, context)
        chunks, strips[cut] = sch.split(strips[cut], [self.chunks, None] if is_even else [None, height])
        return [chunks], strips, unrolled


def _unroll_terms(sch: Schedule, tile: RegisterTile, terms: list[LoopRV]) -> None:
    """Short inner loops of terms go whole. A short last one pays for its start and its end, so it goes in part."""
    count = 1
    for axis, loop in zip(reversed(tile.terms), reversed(terms), strict=True):
        extent = extent_of(sch, loop, tile.stage.values)
        if axis in tile.overlapping:
            return
        if axis.is_symbolic or count * extent > _UNROLLED_TERMS:
            factor = next(n for n in (4, 2, 1) if extent % n == 0)
            if count == 1 and factor > 1 and not axis.is_symbolic and extent <= _LONG_LOOP:
                sch.unroll(sch.split(loop, [None, factor])[1])
            return
        if extent > 1:
            sch.unroll(loop)
        count *= extent


def _prefetch(sch: Schedule, tile: RegisterTile, terms: list[LoopRV], copies: list[BlockRV], distance: int) -> None:
    loop = next(loop for axis, loop in zip(tile.terms, terms, strict=True) if axis.extent > 1)
    sch.annotate(loop, "prefetch", {touched_buffers(sch.get(copy))[1][0].name: distance for copy in copies})


def _with_fused_rows(stage: PlainBlock) -> PlainBlock:
    """The block with short spatial axes fused where memory allows, as the pixels of a 1x1 convolution are."""
    return coalesce(stage, lambda axis: not (axis.is_reduce or axis.is_symbolic) and axis.extent < _SHORT_ROW)


def offer_outer_products(stage: PlainBlock, context: Context) -> Iterator[Offer]:
    if not stage.reduce or not stage.is_regular or not points(stage.axes):
        return
    tiles = _best_tiles(stage, stage.spatial, context)
    fused = _with_fused_rows(stage) if stage.is_contraction else stage
    if fused is not stage and not any(axis.is_symbolic for axis in stage.axes):
        # No panel is packed along a fused axis. A panel's results wait in the second cache until all its rows are done.
        longer = _best_tiles(fused, [axis for axis in fused.spatial if len(axis.loops) == 1], context)
        room = context.target.l2_bytes // 8 // stage.outputs[0].element_bytes
        tiles += [x for x in longer if x.across and len(x.across.loops) > 1 and x.row_tiles * x.rows * x.width <= room]
    least = min((tile.cycles(True) for tile in tiles), default=0) + context.pass_cycles(stage)
    for tile in (tile for tile in tiles if tile.cycles(True) <= 2.5 * least):
        yield from _offer_blockings(tile, context, tile.stage is not stage)


def _best_tiles(stage: PlainBlock, axes: list[Axis], context: Context) -> list[RegisterTile]:
    return [tile for axis in reversed(axes) if axis.extent > 1 for tile in rank_tiles(stage, axis, context)[:_TILES]]


def _offer_blockings(tile: RegisterTile, context: Context, is_fused: bool) -> Iterator[Offer]:
    stage, cycles = tile.stage, cache(tile.cycles)
    numbers = int(is_fused), number_of(stage, tile.along), number_of(stage, tile.across), tile.vectors, tile.rows
    extents = [axis.extent for axis in stage.reduce if axis.extent > 1]
    is_streamed = len(extents) == 1 and extents[0] > _LONG_LOOP and stage.footprint > context.target.l2_bytes
    caution = 1 + _SHAPE_CAUTION * (tile.shapes - 1) * (context.runs > 1)
    for each in propose_blockings(tile, context):
        if is_fused and each.chunks > 1:
            continue
        blocks = ceildiv(stage.reduce[0].extent, each.depth or stage.reduce[0].extent)
        cost, speedup = blocked_cost(tile, each, context, caution * cycles(each.packing != Packing.NONE, blocks))
        group = 0 if tile.along.is_symbolic and each.group >= tile.panels and each.chunks > 1 else each.group
        for threaded, shared in with_and_without_threads(cost, speedup):
            if threaded or each.chunks == 1:
                fields = *numbers, int(each.packing), each.depth, group, each.chunks, threaded, int(each.is_gathered)
                yield Offer(OuterProducts(*fields), shared)
                if is_streamed and each.packing != Packing.NONE and not each.depth:  # Only a timing can tell.
                    yield Offer(OuterProducts(*fields, _PREFETCH_DISTANCE), shared)
