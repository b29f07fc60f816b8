"""Reductions and histograms with too few results for the cores: each thread reduces a part of the terms."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import attrs

from loopwright.schedule.handles import BlockRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.choices import ceildiv
from loopwright.tuning.auto.cpu.plans import TASKS_A_CORE, Offer, Plan, number_of, reorder
from loopwright.tuning.auto.cpu.pricing import LAUNCH_CYCLES, Context, Cost, lanes_of
from loopwright.tuning.auto.operands import points
from loopwright.tuning.auto.plain_block import PlainBlock, by_buffer, plain_loops


@attrs.frozen
class PartialResults(Plan):
    """Each `size` terms along `along` have results of their own, which are combined at the end."""

    number = 3

    along: int
    size: int

    def apply(self, sch: Schedule, stage: PlainBlock, context: Context) -> Sequence[BlockRV]:
        along, loops = stage.axes[self.along], plain_loops(sch, stage)
        parts, loops[along] = sch.split(loops[along], [None, self.size])
        reorder(sch, stage, [parts, *loops.values()])
        partial = sch.rfactor(parts, 0)
        sch.parallel(sch.get_loops(partial)[-1 - len(loops)])
        return partial, stage.handle


def offer_partial_results(
    stage: PlainBlock, context: Context, cheapest: Callable[[PlainBlock, Context], Cost]
) -> Iterator[Offer]:
    """`cheapest` prices one part."""
    results = sum(stage.touched[buffer] for buffer in by_buffer(stage.outputs))
    # rfactor copies every loop around its block, so the block must stand alone.
    if context.threads == 1 or context.runs > 1 or points(stage.axes) * stage.cost < 8 * LAUNCH_CYCLES:
        return
    if not stage.reduce or any(axis.is_carried for axis in stage.spatial) or results > context.target.l2_bytes // 4:
        return
    if not stage.is_scatter and (stage.reduction is None or points(stage.reduce) ** 2 < 64 * points(stage.spatial)):
        return
    enough = TASKS_A_CORE * context.threads
    along = next(
        (axis for axis in stage.reduce if axis.extent >= 4 * enough), max(stage.reduce, key=lambda x: x.extent)
    )
    unit = 4 * lanes_of(stage, context) if any(each.stride(along) == 1 for each in stage.inputs) else 1
    sizes = {ceildiv(along.extent, count * unit) * unit for count in (context.threads, 2 * enough)}
    for size in sorted({256 * unit} if along.is_symbolic else sizes):
        if (count := ceildiv(along.extent, size)) > 1:
            inside = attrs.evolve(context.alone(), runs=count)
            part = cheapest(stage.with_extents({along: size}), inside).times(along.extent / size)
            merging = context.merging_cycles(count * results)
            cost = Cost(part.compute * 1.05, max(part.traffic, context.pass_cycles(stage) * 1.2), part.stall + merging)
            yield Offer(PartialResults(number_of(stage, along), size), cost.shared(context.speedup(count)))
