"""Tiles and loop orders for the generic template. They are priced only once a block has taken that template."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import attrs

from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.choices import ceildiv
from loopwright.tuning.auto.cpu.contraction.packing import copy_operand
from loopwright.tuning.auto.cpu.plans import Offer, Plan, axis_at, number_of, reorder, share_among_threads
from loopwright.tuning.auto.cpu.pricing import LATENCY, LOOP_CYCLES, Context, Cost, lanes_of, step_cycles
from loopwright.tuning.auto.operands import Axis, Operand, points
from loopwright.tuning.auto.plain_block import PlainBlock, plain_loops

_ROWS, _VECTORS = (2, 4, 6, 8), (1, 2, 4)


@attrs.frozen
class GenericTiles(Plan):
    """A tile of `rows` along `across` by `vectors` along `along`, inside the loops that must keep their order.

    With `order` 0 the tiles go row by row, and with 1 column by column. With 2, each column also copies what it reads.
    """

    number = 11

    along: int
    across: int
    rows: int
    vectors: int
    order: int
    threaded: int

    def apply(self, sch: Schedule, stage: PlainBlock, context: Context) -> Sequence[BlockRV]:
        along, across, loops = stage.axes[self.along], axis_at(stage, self.across), plain_loops(sch, stage)
        column, lane = sch.split(loops.pop(along), [None, self.vectors * lanes_of(stage, context)])
        unrolled: list[LoopRV] = []
        if across is not None:
            loops[across], *unrolled = sch.split(loops[across], [None, self.rows])
        free = [loop for axis, loop in loops.items() if _is_free(axis)]
        outer = [column, *free] if self.order else [*free, column]
        reorder(sch, stage, [*outer, *(loop for axis, loop in loops.items() if not _is_free(axis)), *unrolled, lane])
        copies = [copy_operand(sch, stage, each) for each in _shared(stage, along, across) if self.order == 2]
        for copy in copies:
            sch.compute_at(copy, column)
        for loop in unrolled:
            sch.unroll(loop)
        sch.vectorize(lane)
        if self.threaded:
            share_among_threads(sch, outer[:1] if copies else outer, context.threads, stage.values)
        return copies


def offer_tiles(stage: PlainBlock, context: Context, along: Axis, threaded: bool) -> Iterator[Offer]:
    lanes, free = lanes_of(stage, context), [axis for axis in stage.axes if _is_free(axis) and axis.extent > 1]
    if along not in free or along is stage.batch or len(free) == len(stage.axes) == 1:
        return
    shapes: list[tuple[Axis | None, int]] = [(None, 1)]
    shapes += [(x, rows) for x in free for rows in _ROWS if x not in (along, stage.batch) and rows <= x.extent]
    for (across, rows), vectors in itertools.product(shapes, _VECTORS):
        if (vectors - 1) * lanes >= along.extent or (rows + 1) * vectors >= context.target.vector_registers:
            continue
        columns = ceildiv(along.extent, vectors * lanes)
        tiles = points(axis for axis in free if axis not in (along, across)) * ceildiv(
            across.extent if across else 1, rows
        )
        compute = columns * tiles * _tile_cycles(stage, {along: vectors} | ({across: rows} if across else {}), lanes)
        shared = _shared(stage, along, across)
        size = sum(map(stage.bytes_of, shared))
        for order in range(3 if shared else 2):
            # What a column of tiles shares stays cached only if they follow each other, and best in a compact copy.
            again = context.stream_cycles(size * (tiles - 1), size * (1, 4 / columns, 1 / columns)[order])
            cost = Cost(compute, context.pass_cycles(stage) * (1 + min(order, 1)) + again)
            speedup = context.speedup(columns if order == 2 else columns * tiles)
            plan = GenericTiles(number_of(stage, along), number_of(stage, across), rows, vectors, order, int(threaded))
            yield Offer(plan, cost.shared(speedup) if threaded else cost)


def _tile_cycles(stage: PlainBlock, copies: dict[Axis, int], lanes: int) -> float:
    ordered = [axis for axis in stage.axes if not _is_free(axis)]
    step = step_cycles(stage, copies, next(iter(copies)), lanes, ordered or stage.axes)
    return points(ordered) * max(step, LATENCY * bool(ordered)) + LOOP_CYCLES


def _is_free(axis: Axis) -> bool:
    return not (axis.is_reduce or axis.is_carried)


def _shared(stage: PlainBlock, along: Axis, across: Axis | None) -> list[Operand]:
    """The inputs that all tiles of a column read alike."""
    return [each for each in stage.inputs if each.uses(along) and across is not None and not each.uses(across)]
