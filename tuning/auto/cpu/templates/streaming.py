"""Elementwise stages and stencils: vectors along one axis, with short windows and a few rows unrolled inside."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence

import attrs

from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.choices import ceildiv
from loopwright.tuning.auto.cpu.plans import (
    TASKS_A_CORE,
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
    WINDOW,
    Context,
    Cost,
    column_walk_factor,
    interleaving_factor,
    lanes_of,
    pieces,
    rereading_cycles,
    step_cycles,
    vector_count,
)
from loopwright.tuning.auto.operands import IRREGULAR, Axis, points
from loopwright.tuning.auto.plain_block import PlainBlock, by_buffer, plain_loops

#: The instructions that unrolling may put into one loop body.
_BODY_LIMIT = 400
#: The dependent operations that a core holds while they wait.
_IN_FLIGHT = 96
#: The vectors in one task, where a long row is cut up for the threads.
_PIECE = 256


@attrs.frozen
class Streaming(Plan):
    """`rows` along `across` are unrolled, in tiles `vectors` wide. With 0 vectors the whole row is one vector loop.

    `stack` tiles along `across` follow each other before the next ones along the row. Loads `prefetch` that many
    tiles ahead.
    """

    number = 0

    along: int
    across: int
    rows: int
    vectors: int
    stack: int
    threaded: int
    nontemporal: int
    prefetch: int

    @property
    def structure(self) -> Hashable:
        return self.number, self.along, self.across

    def apply(self, sch: Schedule, stage: PlainBlock, context: Context) -> Sequence[BlockRV]:
        stage = coalesce(stage)
        along, across = stage.axes[self.along], axis_at(stage, self.across)
        inside = [axis for axis in _unrolled_axes(stage, along) if axis is not across]
        others = _in_memory_order(stage, [axis for axis in stage.axes if axis not in (along, across, *inside)])
        loops, lanes = plain_loops(sch, stage), lanes_of(stage, context)
        outer, lane = [loops[axis] for axis in others], loops[along]
        stacked: list[LoopRV] = []
        unrolled = [loops[axis] for axis in inside]
        if across is not None:
            tiles, *stacked, row = sch.split(loops[across], [None, *[self.stack] * (self.stack > 1), self.rows])
            # The rows take turns within a window, so that their chains overlap.
            outer, unrolled = [*outer, tiles], [*unrolled, row] if inside == stage.reduce else [row, *unrolled]
        if self.vectors:
            steps, lane = sch.split(lane, [None, self.vectors * lanes])
            outer.append(steps)
        elif self.threaded and _is_short_of_rows(stage, along, context):
            steps, lane = sch.split(lane, [None, _piece(along, lanes, context)])
            outer.append(steps)
        reorder(sch, stage, [*outer, *stacked, *((*unrolled, lane) if self.vectors else (lane, *unrolled))])
        for loop in unrolled:
            sch.unroll(loop)
        sch.vectorize(lane)
        if self.prefetch:
            sch.annotate(outer[-1], "prefetch", self.prefetch)
        if self.nontemporal:
            sch.annotate(stage.handle, "nontemporal", 1)
        if self.threaded:
            share_among_threads(sch, outer, context.threads, stage.values)
        return ()


def offer_streaming(stage: PlainBlock, context: Context) -> Iterator[Offer]:
    if not stage.is_regular or points(stage.reduce) > WINDOW or any(axis.is_symbolic for axis in stage.reduce):
        return
    stage = coalesce(stage)
    lanes = lanes_of(stage, context)
    for along in reversed([axis for axis in stage.spatial if axis.extent > 1]):
        for across, rows, vectors, stack in _tiles(stage, along, context):
            cost = _cost(stage, context, along, across, rows, vectors)
            inside = _unrolled_axes(stage, along)
            others = [axis for axis in stage.axes if axis not in (along, across, *inside)]
            tasks = points(others) * (ceildiv(across.extent, rows * stack) if across else 1)
            if vectors or _is_short_of_rows(stage, along, context):
                tasks *= ceildiv(along.extent, vectors * lanes or _piece(along, lanes, context))
            for threaded, shared in with_and_without_threads(cost, context.speedup(tasks)):
                for nontemporal, gain in _store_kinds(stage, context, along, across, vectors):
                    numbers = number_of(stage, along), number_of(stage, across)
                    # The hardware does not prefetch the lines of a transposed operand, which lie far apart.
                    for prefetch in (2, 0) if vectors and stage.footprint > context.target.l3_bytes / 2 else (0,):
                        plan = Streaming(*numbers, rows, vectors, stack, threaded, nontemporal, prefetch)
                        yield Offer(plan, attrs.evolve(shared, traffic=shared.traffic * gain))


def _unrolled_axes(stage: PlainBlock, along: Axis) -> list[Axis]:
    """The window, and the short axes that lie between the lanes in memory, such as a pixel's channels."""

    def is_interleaved(axis: Axis) -> bool:
        return any(axis in each.curved or 0 < each.stride(axis) < each.stride(along) for each in stage.operands)

    found = list(stage.reduce)
    for axis in reversed(stage.spatial):
        is_short = 1 < axis.extent <= 2 * SHORT_STRIDE and not axis.is_symbolic and axis is not along
        if is_short and is_interleaved(axis) and points(found) * axis.extent * stage.cost <= 4 * _BODY_LIMIT:
            found.insert(0, axis)
    return found


def _in_memory_order(stage: PlainBlock, axes: list[Axis]) -> list[Axis]:
    """Outermost first: an axis goes inward if the largest operands are close together along it."""
    leaders = sorted(
        stage.operands, key=lambda each: -stage.touched[each.buffer] * (1.2 if each in stage.inputs else 1)
    )
    return sorted(axes, key=lambda axis: [-(each.stride(axis) % IRREGULAR or IRREGULAR) for each in leaders])


def _tiles(stage: PlainBlock, along: Axis, context: Context) -> Iterator[tuple[Axis | None, int, int, int]]:
    """The axis across, and the rows, vectors and stack of each tile that could pay. The plainest comes first."""
    yield None, 1, 0, 1
    inside, lanes = _unrolled_axes(stage, along), lanes_of(stage, context)
    size = stage.cost * points(inside)
    line = max(context.target.cache_line_bytes * lanes // context.target.vector_bytes, lanes)
    turned = [each for each in stage.operands if SHORT_STRIDE < each.stride(along) < IRREGULAR]
    # Of two axes that share loads equally well, the inner one comes first and so wins: its rows are neighbours.
    for across in (axis for axis in reversed(stage.spatial) if axis.extent > 1 and axis not in (along, *inside)):
        if any(each.stride(across) == 1 for each in turned):
            # Rows a power of two apart evict each other, so each cache line of them must be used up at once.
            is_aliased = any(each.stride(along) * each.element_bytes % 1024 == 0 for each in turned)
            for rows in (rows for rows in (8, 4, 16) if rows <= across.extent and rows * size <= 4 * _BODY_LIMIT):
                stacks = sorted({1, max(line // rows, 1)}, reverse=is_aliased)
                for vectors in sorted({1, min(line // lanes, ceildiv(along.extent, lanes))}, reverse=True):
                    yield from ((across, rows, vectors, stack) for stack in stacks)
        elif _shares_loads(stage, along, across):
            for rows in (rows for rows in (2, 4) if rows <= across.extent and rows * size <= _BODY_LIMIT):
                yield across, rows, 0, 1


def _shares_loads(stage: PlainBlock, along: Axis, across: Axis) -> bool:
    """Whether neighbouring rows read some of the same vectors."""
    for taps in by_buffer(each for each in stage.inputs if each.uses(along)).values():
        step = taps[0].stride(across)
        places = {tap.offset for tap in taps}
        if step == 0 or any(place + step in places for place in places):
            return step < IRREGULAR and points([along]) * stage.cost > 64
        if any(taps[0].stride(axis) == step for axis in stage.reduce):
            return True
    return False


def _cost(stage: PlainBlock, context: Context, along: Axis, across: Axis | None, rows: int, vectors: int) -> Cost:
    lanes, inside = lanes_of(stage, context), _unrolled_axes(stage, along)
    others = [axis for axis in stage.axes if axis not in (along, across, *inside)]
    compute = 0.0
    for count, height in pieces(across.extent if across else 1, rows):
        copies = {axis: axis.extent for axis in inside} | ({across: height} if across else {})
        step = step_cycles(stage, copies, along, lanes, {along})
        # Several vectors' windows are in flight at once, which hides most of each one's chain.
        chains = min(max(_IN_FLIGHT / max(points(stage.reduce), 1), height), 8)
        step = max(step, points(stage.reduce) * height * LATENCY / chains)
        # A row of a few vectors needs no loop of its own.
        start = 1 if along.extent <= 4 * lanes and not along.is_symbolic else LOOP_CYCLES
        compute += count * (step * vector_count(along, lanes) + start)
    turns = {axis: axis.extent for axis in others} | ({across: ceildiv(across.extent, rows)} if across else {})
    traffic = context.pass_cycles(stage) + rereading_cycles(stage, context, along, turns)
    if across is None:
        traffic += _wasted_lines(stage, context, along)
    elif vectors:  # A tile should use whole cache lines of every operand.
        line, size = context.target.cache_line_bytes, stage.outputs[0].element_bytes
        traffic *= 1 + 0.1 * (2 * rows * size < line) + 0.1 * (vectors * lanes * size < line)
        traffic *= column_walk_factor(stage, along)
    else:
        traffic *= interleaving_factor(along.extent * stage.outputs[0].element_bytes, rows)
    # Unrolling costs registers and compile time, so it has to gain something.
    return Cost(compute * points(others) * (1 + 0.04 * math.log2(rows)), traffic)


def _wasted_lines(stage: PlainBlock, context: Context, along: Axis) -> float:
    """The traffic of operands that use one element of each cache line along the row."""
    line, inside, cycles = context.target.cache_line_bytes, _unrolled_axes(stage, along), 0.0
    for each in stage.operands:
        if line <= each.stride(along) * each.element_bytes and each.stride(along) < IRREGULAR:
            lines = points(axis for axis in stage.axes if axis not in inside)
            cycles += context.stream_cycles(lines * line, 4 * along.extent * line)
    return cycles


def _piece(along: Axis, lanes: int, context: Context) -> int:
    if along.is_symbolic:
        return _PIECE * lanes
    return min(ceildiv(along.extent, 4 * lanes * TASKS_A_CORE * context.threads) * 4, _PIECE) * lanes


def _is_short_of_rows(stage: PlainBlock, along: Axis, context: Context) -> bool:
    is_long = along.extent >= 8 * lanes_of(stage, context)
    rows = points(axis for axis in stage.spatial if axis is not along and axis not in _unrolled_axes(stage, along))
    return is_long and rows < 2 * TASKS_A_CORE * context.threads


def _store_kinds(
    stage: PlainBlock, context: Context, along: Axis, across: Axis | None, vectors: int
) -> Iterator[tuple[int, float]]:
    """Ordinary stores, and those that bypass the caches, each with its factor on the traffic."""
    yield 0, 1.0
    target, output = context.target, stage.outputs[0]
    written = stage.touched[output.buffer]
    # A tile that writes part of a cache line past the caches is slower than one that does not.
    is_aligned = along.extent * output.element_bytes % target.cache_line_bytes == 0
    fills_lines = across is None or (vectors > 0 and is_aligned)
    if written > target.l3_bytes // 8 and output.stride(along) == 1 and fills_lines and not stage.reduce:
        is_result = output.buffer in context.results
        yield 1, 0.8 if stage.footprint > target.l3_bytes and is_result else 1.2
