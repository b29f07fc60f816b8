"""Scans and recurrences: the carried axes run in order, and vectors, unrolling and threads take a free one."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import attrs

from loopwright.schedule.handles import BlockRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.choices import ceildiv
from loopwright.tuning.auto.cpu.plans import (
    Offer,
    Plan,
    number_of,
    reorder,
    share_among_threads,
    with_and_without_threads,
)
from loopwright.tuning.auto.cpu.pricing import LATENCY, Context, Cost, eviction_factor, lanes_of, step_cycles
from loopwright.tuning.auto.operands import Axis, points
from loopwright.tuning.auto.plain_block import PlainBlock, plain_loops


@attrs.frozen
class Recurrence(Plan):
    """`width` chains along the free axis `along` advance together, in vectors or side by side, `steps` at a time."""

    number = 4

    along: int
    vectorized: int
    width: int
    steps: int
    threaded: int

    @property
    def structure(self) -> Hashable:
        return self.number, self.along, self.vectorized

    def apply(self, sch: Schedule, stage: PlainBlock, context: Context) -> Sequence[BlockRV]:
        along, loops = stage.axes[self.along], plain_loops(sch, stage)
        tiles, chains = sch.split(loops[along], [None, self.width])
        outer = [*(loops[axis] for axis in _free_axes(stage) if axis is not along), tiles]
        ordered = [loops[axis] for axis in stage.axes if axis not in _free_axes(stage)]
        if self.steps > 1:
            ordered[-1:] = sch.split(ordered[-1], [None, self.steps])
        reorder(sch, stage, [*outer, *ordered, chains])
        if self.steps > 1:
            sch.unroll(ordered[-1])
        if self.vectorized:
            sch.vectorize(chains)
        else:
            sch.unroll(chains)
        if self.threaded:
            share_among_threads(sch, outer, context.threads, stage.values)
        return ()


def _free_axes(stage: PlainBlock) -> list[Axis]:
    return [axis for axis in stage.spatial if not axis.is_carried]


def offer_recurrences(stage: PlainBlock, context: Context) -> Iterator[Offer]:
    free = _free_axes(stage)
    if stage.is_regular or stage.is_scatter or not points(stage.axes):
        return
    last = [axis for axis in stage.axes if axis not in free][-1]
    lanes = lanes_of(stage, context)
    for along in reversed([axis for axis in free if axis.extent > 1]):
        if stage.outputs[0].stride(along) == 1:
            share = ceildiv(along.extent, context.threads * 2 * lanes) * 2 * lanes
            shapes = [(1, width, 1) for width in dict.fromkeys([min(share, 256 * lanes), 32 * lanes, 4 * lanes])]
        else:
            # Tiles are transposed in registers only if what a step reads back lies at a fixed distance.
            is_steady = all(each.stride(last) == stage.outputs[0].stride(last) for each in stage.feedback)
            shapes = [*[(1, lanes, lanes), (1, 2 * lanes, 4)] * is_steady, (0, 8, 1), (0, 4, 1)]
        for vectorized, width, steps in shapes:
            chains = min(width, along.extent)
            copies = {along: ceildiv(chains, lanes) if vectorized else chains, last: steps}
            step = step_cycles(stage, copies, along if vectorized else None, lanes, {last, along})
            step = max(step, steps * LATENCY * 1.5) * eviction_factor(stage, context, along, chains)
            count = points(stage.axes) / along.extent / steps * ceildiv(along.extent, width)
            # Short pieces of far rows are not prefetched.
            scattering = 1 + (stage.outputs[0].stride(along) == 1) * 16 * lanes / width
            cost = Cost(count * step, context.pass_cycles(stage) * scattering)
            tasks = points(free) // along.extent * ceildiv(along.extent, width)
            for threaded, shared in with_and_without_threads(cost, context.speedup(tasks)):
                yield Offer(Recurrence(number_of(stage, along), vectorized, width, steps, threaded), shared)
