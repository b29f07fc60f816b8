"""Reductions with vectors along their terms: sums of rows, matrix-vector products, and matmuls of few rows."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import attrs

from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.choices import ceildiv
from loopwright.tuning.auto.cpu.contraction.packing import copy_operand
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
from loopwright.tuning.auto.cpu.pricing import (
    LATENCY,
    LOOP_CYCLES,
    SHORT_STRIDE,
    Context,
    Cost,
    lanes_of,
    pieces,
    selection_cycles,
    step_cycles,
    vector_count,
)
from loopwright.tuning.auto.cpu.templates.dot_products import dot_depth, is_narrow_product
from loopwright.tuning.auto.operands import Axis, Operand, points
from loopwright.tuning.auto.plain_block import PlainBlock, plain_loops

#: Adding up the lanes of one vector, among others that are added at the same time, and alone.
_SUM_CYCLES, _LONE_SUM_CYCLES = 4, 10
#: The vectors of partial results that lowering gives to a plain vector loop.
_PARTIAL_VECTORS = 4
#: How much slower memory is when a core reads only one stream of it.
_ONE_STREAM = 1.2
#: What is left of a lone sum's arithmetic when one factor is int16 already, and the uses that pay for that copy.
_WIDENED, _LEAST_USES = 0.6, 32


@attrs.frozen
class InnerProducts(Plan):
    """`rows` along `across` by `columns` along `beside` are summed together, so that they share their loads.

    The tiles along `beside` follow each other, so the operand that moves along `across` is read only once. If
    `widened`, the bytes that every sum reads are first copied to int16.
    """

    number = 2

    along: int
    across: int
    beside: int
    rows: int
    columns: int
    threaded: int
    widened: int = 0

    @property
    def structure(self) -> Hashable:
        return self.number, self.along, self.rows * self.columns > 1

    def apply(self, sch: Schedule, stage: PlainBlock, context: Context) -> Sequence[BlockRV]:
        stage = coalesce(stage)
        copies = [copy_operand(sch, stage, each) for each in _shared_bytes(stage, context) if self.widened]
        for copy in copies:
            sch.unsafe_set_dtype(copy, 0, "int16")  # It holds every byte, so this changes no result.
        along, loops = stage.axes[self.along], plain_loops(sch, stage)
        tiled = [(axis_at(stage, self.across), self.rows), (axis_at(stage, self.beside), self.columns)]
        outer = [loops[axis] for axis in stage.spatial if axis not in dict(tiled)]
        unrolled: list[LoopRV] = []
        for axis, count in tiled:
            if axis is not None:
                tiles, *inside = sch.split(loops[axis], [None, count]) if count > 1 else [loops[axis]]
                outer, unrolled = [*outer, tiles], [*unrolled, *inside]
        short = _short_terms(stage, along)
        terms = [loops[axis] for axis in stage.reduce if axis not in (along, *short)]
        unrolled = [*(loops[axis] for axis in short), *unrolled]
        reorder(sch, stage, [*outer, *terms, loops[along], *unrolled])
        for loop in unrolled:
            sch.unroll(loop)
        sch.vectorize(loops[along])
        if self.threaded:
            share_among_threads(sch, outer, context.threads, stage.values)
        return copies


def _shared_bytes(stage: PlainBlock, context: Context) -> list[Operand]:
    """The vector of a product of bytes, where the CPU multiplies only int16 and would widen it again for each sum."""
    if context.runs > 1 or not is_narrow_product(stage) or dot_depth(stage, context) > 2:
        return []
    return [
        each
        for each in stage.inputs
        if each.element_bytes == 1 and not each.curved
        if _LEAST_USES * points(each.strides) <= points(stage.axes) and 4 * each.bytes <= context.target.l1_bytes
    ]


def _short_terms(stage: PlainBlock, along: Axis) -> list[Axis]:
    """The short reduce axes that lie between the lanes in memory."""
    short = [axis for axis in stage.reduce if axis is not along and 1 < axis.extent <= SHORT_STRIDE]
    return [x for x in short if not x.is_symbolic and any(0 < y.stride(x) < y.stride(along) for y in stage.inputs)]


def offer_inner_products(stage: PlainBlock, context: Context) -> Iterator[Offer]:
    if not stage.reduce or stage.is_scatter or stage.is_ordered_selection or not points(stage.axes):
        return
    if any(axis.is_carried for axis in stage.spatial):
        return
    stage = coalesce(stage)
    for along in reversed([axis for axis in stage.reduce if axis.extent > 1]):
        for across, beside, rows, columns in _tiles(stage, along, context):
            cost = _cost(stage, context, along, across, beside, rows, columns)
            tasks = points(axis for axis in stage.spatial if axis not in (across, beside))
            tasks *= ceildiv(across.extent if across else 1, rows) * ceildiv(beside.extent if beside else 1, columns)
            numbers = number_of(stage, along), number_of(stage, across), number_of(stage, beside)
            for threaded, shared in with_and_without_threads(cost, context.speedup(tasks)):
                yield Offer(InnerProducts(*numbers, rows, columns, threaded), shared)
                if rows * columns == 1 and _shared_bytes(stage, context):
                    lighter = attrs.evolve(shared, compute=shared.compute * _WIDENED)
                    yield Offer(InnerProducts(*numbers, rows, columns, threaded, widened=1), lighter)


def _tiles(stage: PlainBlock, along: Axis, context: Context) -> Iterator[tuple[Axis | None, Axis | None, int, int]]:
    yield None, None, 1, 1
    reduction, registers = stage.reduction, context.target.vector_registers
    if reduction is None or any(part.op == "select" for part in reduction.components) or stage.feedback:
        return
    if along.extent < 2 * lanes_of(stage, context) or any(each.stride(along) > SHORT_STRIDE for each in stage.inputs):
        return
    largest = max(stage.inputs, key=lambda each: stage.touched[each.buffer], default=None)
    spatial = [axis for axis in reversed(stage.spatial) if axis.extent > 1]
    across = next((axis for axis in spatial if largest and largest.uses(axis)), None)
    beside = next((axis for axis in spatial if largest and not largest.uses(axis)), None)
    spare, is_narrow = 1 + min(sum(stage.arithmetic.values()) // 3, 4), is_narrow_product(stage)
    # At a symbolic edge each row has a guard, and code of its own.
    most = 1 if across is None else min(across.extent, 4 if across.is_symbolic else 8)
    for rows in (rows for rows in (1, 2, 3, 4, 6, 8) if rows <= most):
        for columns in range(1, min(beside.extent if beside else 1, 6) + 1):
            used = rows * columns * len(stage.outputs) + min(rows, columns) + spare
            # The dot-product instructions need whole registers of narrow integers, which only two sums get.
            if rows * columns > 1 and used <= registers and not (is_narrow and rows * columns > 2):
                yield across, beside, rows, columns


def _cost(
    stage: PlainBlock, context: Context, along: Axis, across: Axis | None, beside: Axis | None, rows: int, columns: int
) -> Cost:
    lanes, short = lanes_of(stage, context), _short_terms(stage, along)
    lanes *= 2 if is_narrow_product(stage) and all(each.stride(along) == 1 for each in stage.inputs) else 1
    passes = points(axis for axis in stage.reduce if axis not in (along, *short))
    compute = 0.0
    for row_count, height in pieces(across.extent if across else 1, rows):
        for count, width in pieces(beside.extent if beside else 1, columns):
            copies = {axis: n for axis, n in ((across, height), (beside, width)) if axis} | {x: x.extent for x in short}
            chains = max(_PARTIAL_VECTORS // (height * width), 1)
            step = max(step_cycles(stage, copies, along, lanes, {along}), LATENCY * points(short) / chains)
            sums = height * width * len(stage.outputs) * _SUM_CYCLES + _LONE_SUM_CYCLES + selection_cycles(stage)
            compute += row_count * count * (passes * (step * vector_count(along, lanes) + LOOP_CYCLES) + sums)
    others = points(axis for axis in stage.spatial if axis not in (across, beside))
    traffic = context.pass_cycles(stage) * (_ONE_STREAM if rows == 1 else 1 + 0.2 / rows)
    tiles = {axis: axis.extent for axis in stage.spatial}
    tiles |= {axis: ceildiv(axis.extent, n) for axis, n in ((across, rows), (beside, columns)) if axis}
    for each in stage.inputs:
        # What is read again comes from wherever all that was read in between fits.
        size, strip = stage.touched[each.buffer], (rows + columns) * points(stage.reduce) * each.element_bytes
        for axis in (axis for axis in stage.spatial if not each.uses(axis)):
            traffic += context.stream_cycles(size * (tiles[axis] - 1), strip + size * (axis is not beside))
    return Cost(compute * others * (1 + 0.002 * rows * columns), traffic)
