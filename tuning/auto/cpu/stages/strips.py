"""Pricing a group: a root stage cut into tiles, with the producers that each tile needs computed inside it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import attrs

from loopwright.ir.expr import Buffer, Var
from loopwright.tuning.auto.choices import ceildiv
from loopwright.tuning.auto.cpu.catalog import Catalog
from loopwright.tuning.auto.cpu.plans import find_period
from loopwright.tuning.auto.cpu.pricing import LOOP_CYCLES, RAMP_BYTES, Context, Cost, lanes_of, overlap
from loopwright.tuning.auto.operands import Axis, Operand, Region, points, ranges_of, unite, volume
from loopwright.tuning.auto.plain_block import PlainBlock, by_buffer

_HEIGHTS = (1, 2, 4, 8, 12, 24, 48, 96)
#: In vectors, for tiles along the axis that the vectors take.
_WIDTHS = (4, 16, 64, 256)
#: Starting one stage in one tile.
_STAGE_CYCLES = 20
#: Windows slide down at least this many rows, so that filling them at the top costs little.
_SLIDING_ROWS = 64

Spans = dict[Axis, tuple[int, int]]


@attrs.frozen
class Strips:
    """Tiles of `height` along `axis`, or no tiles if that is -1. A `width` other than 0 also cuts the longest row.

    With `leading`, each point of the spatial axes before `axis` has tiles of its own. With `sliding`, tiles follow
    each other down `axis`, and each stage computes only the rows that the tile before did not.
    """

    axis: int
    leading: int = 0
    height: int = 0
    width: int = 0
    sliding: int = 0

    def sizes(self, root: PlainBlock) -> dict[Axis, int]:
        """The extent of a tile along each axis that is cut."""
        axis = root.axes[self.axis]
        sizes = {each: 1 for each in root.spatial[: root.spatial.index(axis)] if self.leading and each.extent > 1}
        row = _row_axis(root)
        return sizes | {axis: self.height} | ({row: self.width} if self.width else {})


def propose_strips(root: PlainBlock, context: Context, may_slide: bool, may_cut_rows: bool) -> Iterator[Strips]:
    lanes, row = lanes_of(root, context), _row_axis(root)
    free = [axis for axis in root.spatial if axis.extent > 1]
    for axis in free[: free.index(row) + may_cut_rows]:
        period = find_period(root, axis) or 1
        sizes = {lanes * count for count in _WIDTHS} if axis is row else set(_HEIGHTS)
        sizes |= set() if axis.is_symbolic else {ceildiv(axis.extent, context.threads * n) for n in (1, 2)}
        sizes = {ceildiv(size, period) * period for size in sizes}
        widths = [0]
        if may_cut_rows and free.index(row) == free.index(axis) + 1:
            widths += [
                size for size in (64 * lanes, find_period(root, row) or 0) if 4 * lanes <= size <= row.extent // 2
            ]
        for leading in (1, 0) if axis is not free[0] else (0,):
            for height in sorted(size for size in sizes if size < axis.extent):
                yield from (Strips(root.axes.index(axis), leading, height, width) for width in widths)
            if may_slide and axis is not row and axis.extent >= _SLIDING_ROWS * context.threads:
                yield from (Strips(root.axes.index(axis), leading, height, 0, 1) for height in (1, 2, 4))


def _row_axis(root: PlainBlock) -> Axis:
    """The last spatial axis that is long enough for vectors."""
    return max(reversed(root.spatial), key=lambda axis: min(axis.extent, 8))


@attrs.frozen(eq=False)
class Member:
    """A stage in a tile from the middle: the `extents` of its axes there, its cycles, and the bytes it keeps there."""

    stage: PlainBlock
    extents: Mapping[Axis, int]
    compute: float
    kept: int


@attrs.frozen(eq=False)
class _Outside:
    """A buffer from outside a group: what a tile touches of it, what all do, and the member that touches it first."""

    operand: Operand
    region: Region
    whole: int
    member: int
    is_written: bool = False
    readers: int = 1


@attrs.frozen(eq=False)
class Group:
    """The `members` so far, consumers first. If its windows slide, `slid` is the root's axis and the rows in a step."""

    context: Context
    tiles: float
    speedup: float
    slid: tuple[Axis, int] | None
    members: tuple[Member, ...] = ()
    outside: Mapping[Buffer, _Outside] = attrs.field(factory=dict)
    #: The bytes of temporaries that a tile keeps.
    inner_bytes: int = 0

    @classmethod
    def of(cls, root: PlainBlock, strips: Strips, context: Context, alone: Cost) -> Group:
        sizes = strips.sizes(root)
        spans = {axis: (0, axis.extent - 1) for axis in root.axes}
        for axis, size in sizes.items():
            start = axis.extent // size // 2 * size
            spans[axis] = (start, start + size - 1)
        count = math.prod(ceildiv(axis.extent, size) for axis, size in sizes.items())
        tiles = math.prod(axis.extent / size for axis, size in sizes.items())
        slid = (root.axes[strips.axis], strips.height) if strips.sliding else None
        ranges = ranges_of({axis.var: span for axis, span in spans.items()}, root.values)
        results = {x.buffer: _Outside(x, x.region(ranges), root.touched[x.buffer], 0, True) for x in root.outputs}
        speedup = context.speedup(2 * context.threads) if slid else context.speedup(count, tiles / count)
        return cls(context, tiles, speedup, slid, outside=results)._with(root, spans, alone, 0)

    def joined_by(self, stage: PlainBlock, alone: Cost, is_stored: bool) -> Group:
        """The group with a producer, all of whose consumers are in it. `alone` is its cost by itself.

        A contraction whose epilogue takes its results from the registers has none that `is_stored`.
        """
        spans = {axis: (0, axis.extent - 1) for axis in stage.axes}
        outside, by_var = dict(self.outside), {axis.var: axis for axis in stage.spatial}
        region = unite(outside.pop(x.buffer).region for x in stage.outputs if x.buffer in outside)
        for index, (low, high) in zip(stage.outputs[0].indices, region, strict=False):
            for var, scale in index.terms.items():
                if scale == 1 and isinstance(var, Var) and var in by_var:
                    spans[by_var[var]] = (low - index.constant, high - index.constant)
        kept = is_stored * volume(region) * sum(output.element_bytes for output in stage.outputs)
        return attrs.evolve(self, outside=outside)._with(stage, self._new_rows(stage, spans), alone, kept)

    def _new_rows(self, stage: PlainBlock, spans: Spans) -> Spans:
        """Under a sliding window, a stage advances by the root's step, scaled to its own size."""
        if self.slid is None:
            return spans
        along, height = self.slid
        partial = [axis for axis in stage.spatial if 1 < spans[axis][1] - spans[axis][0] + 1 < axis.extent]
        for axis in partial[:1]:
            low, high = spans[axis]
            return spans | {axis: (max(high + 1 - max(round(height * axis.extent / along.extent), 1), low), high)}
        return spans

    def _with(self, stage: PlainBlock, spans: Spans, alone: Cost, kept: int) -> Group:
        ranges = ranges_of({axis.var: span for axis, span in spans.items()}, stage.values)
        outside = dict(self.outside)
        for buffer, taps in by_buffer(stage.inputs).items():
            regions, whole = [tap.region(ranges) for tap in taps], stage.touched[buffer]
            if (known := outside.get(buffer)) is not None:
                regions, whole = [*regions, known.region], max(whole, known.whole)
            readers = known.readers + 1 if known else 1
            outside[buffer] = _Outside(taps[0], unite(regions), whole, len(self.members), readers=readers)
        extents = {axis: max(high - low + 1, 1) for axis, (low, high) in spans.items()}
        member = Member(stage, extents, _tile_cycles(stage, extents, alone, self.context), kept)
        return attrs.evolve(self, members=(*self.members, member), outside=outside, inner_bytes=self.inner_bytes + kept)

    def rough_cost(self) -> Cost:
        """From what the members cost by themselves. They take turns, so each hides only its own traffic."""
        pairs = zip(self.members, self._traffic(), strict=True)
        return self._shared(sum(overlap(member.compute, traffic) for member, traffic in pairs))

    def cost(self, catalog: Catalog) -> Cost:
        """From the members' best plans for a tile."""
        inside, cycles = attrs.evolve(self.context.alone(), runs=round(self.tiles)), 0.0
        for member, traffic in zip(self.members, self._traffic(), strict=True):
            own = catalog.cheapest(member.stage.with_extents(member.extents), inside)
            traffic = max(traffic, own.traffic) if member.stage.is_contraction else traffic
            cycles += overlap(own.compute, traffic) + own.stall + _STAGE_CYCLES
        return self._shared(cycles)

    def _shared(self, tile_cycles: float) -> Cost:
        storage = self.context.storage_cycles(self.inner_bytes * self.context.threads)
        cost = Cost((tile_cycles + storage) * self.tiles)
        return min(cost, cost.shared(self.speedup), key=lambda each: each.cycles)

    def _traffic(self) -> list[float]:
        """Each member's cycles in one tile, for the temporaries and for the buffers that it is first to touch."""
        context, footprint = self.context, sum(each.whole for each in self.outside.values())
        passing = sum(min(volume(x.region) * x.operand.element_bytes, x.whole) for x in self.outside.values())
        resident = self.inner_bytes + passing * 0.75
        # Temporaries that leave a core's own caches are fetched, written back, and fetched again.
        rate = context.stream_cycles(1.5 if resident > context.target.l2_bytes else 1, resident)
        cycles = [(member.kept + self.members[number - 1].kept) * rate for number, member in enumerate(self.members)]
        for each in self.outside.values():
            moved = min(volume(each.region) * each.operand.element_bytes, each.whole)
            new = min(moved, each.whole / self.tiles)
            # Short pieces of rows are prefetched badly, and a store has to fetch its line first.
            run = each.whole if self.slid or moved > each.whole / 2 else _run_bytes(each.region, each.operand)
            weight = (1.5 if each.is_written else 1) * (1 + min(RAMP_BYTES / max(run, 1), 4))
            again = context.stream_cycles(moved - new, resident + (0 if self.slid else min(each.whole, 4 * moved)))
            cycles[each.member] += context.fetch_cycles(new * weight, footprint) + again
            cycles[0] += (each.readers - 1) * moved * rate
        return cycles


def _run_bytes(region: Region, operand: Operand) -> int:
    """The length of the pieces of a region that are contiguous in memory."""
    run = operand.element_bytes
    for (low, high), size in zip(reversed(region), reversed(operand.shape), strict=True):
        run *= max(high - low + 1, 1)
        if 10 * (high - low + 1) < 9 * size:
            break
    return run


def _tile_cycles(stage: PlainBlock, extents: Mapping[Axis, int], alone: Cost, context: Context) -> float:
    """A stage's arithmetic in one tile. It is less efficient there than in its whole loops."""
    lanes, instances = lanes_of(stage, context), math.prod(extents.values())
    cycles = alone.compute * instances / max(points(stage.axes), 1)
    for axis, extent in extents.items():
        if extent < axis.extent and stage.outputs[0].stride(axis) == 1 and (stage.is_contraction or not stage.reduce):
            cycles = cycles * ceildiv(extent, lanes) * lanes / extent + instances / extent * LOOP_CYCLES
    if stage.is_contraction:
        # A tile of accumulators needs each operand to serve several of them.
        for operand in stage.inputs:
            served = math.prod(extent for axis, extent in extents.items() if not operand.uses(axis))
            whole = points(axis for axis in stage.axes if not operand.uses(axis))
            cycles *= (1 + 1 / min(served, 12)) / (1 + 1 / min(max(whole, 1), 12))
    return cycles + _STAGE_CYCLES
