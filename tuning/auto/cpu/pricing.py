"""The cost model: the cycles that a nest takes, from its arithmetic, its traffic and the threads that get work."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import attrs

from loopwright.backends.targets.cpu import Target
from loopwright.ir.dtypes import is_float
from loopwright.ir.expr import Buffer
from loopwright.ir.stmt import ForKind
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.choices import ceildiv
from loopwright.tuning.auto.operands import IRREGULAR, Axis, Operand, Values, estimate, points
from loopwright.tuning.auto.plain_block import PlainBlock, by_buffer, middle_values

#: Starting a parallel loop and waiting for its end.
LAUNCH_CYCLES = 3000
#: From the start of a floating-point operation to its result.
LATENCY = 4
#: Entering and leaving an inner loop.
LOOP_CYCLES = 5
#: Combining the lanes of a selection such as argmax, and running its update at the term that was found.
SELECTION_CYCLES = 100
#: The vector operations, and the vector loads, that a core starts in one cycle.
_PORTS = 2
#: More of a core's ports add and compare integers.
_INTEGER_PORTS = 3
#: The bytes that one core streams in a cycle from the second and third caches, and from memory.
_L2_BANDWIDTH, _L3_BANDWIDTH, _MEMORY_BANDWIDTH = 32, 18, 8
#: The share of the smaller of compute and traffic that the larger does not hide.
_EXPOSED = 0.25
#: Cycles for each vector that is shuffled together from a short stride, or transposed, and for each gathered lane.
_SHUFFLE_CYCLES, _TRANSPOSE_CYCLES, _GATHER_CYCLES = 1.0, 1.5, 1.0
#: What is felt of a cache line's move from one core to another, when several are under way.
HANDOVER_CYCLES = 20
#: The bytes that pass before the prefetcher has caught on to a new stream.
RAMP_BYTES = 768
_PAGE_BYTES = 4096
#: How much slower an array is read down its columns, a cache line from each row.
_COLUMN_WALK = 6
#: How much slower a step is whose lines have to come back from the second cache for each few elements.
_EVICTED = 3
#: Tasks keep the threads busy if they gain this share of the number of threads.
_EVEN = 0.85
#: Clearing one vector of partial results, and combining it with the others.
_MERGE_CYCLES = 3
#: A reduction of at most this many terms is a window, and is unrolled whole.
WINDOW = 49
#: The longest stride that is loaded as whole vectors.
SHORT_STRIDE = 4


@attrs.frozen(eq=False)
class Context:
    """Where a nest runs. It may start `threads` threads, and the loops around it make it run `runs` times.

    `sizes` are what symbolic sizes are taken to be, `constants` the buffers that are known before a call, and `results`
    those that the function writes and never reads.
    """

    target: Target
    threads: int
    sizes: Values = attrs.field(factory=dict)
    constants: frozenset[Buffer] = frozenset()
    results: frozenset[Buffer] = frozenset()
    runs: int = 1

    def at(self, sch: Schedule, block: BlockRV, own: int) -> Context:
        """The context of a block in this scope, outside the innermost `own` of the loops around it."""
        loops = sch.state.loops_around(sch.block_sref(block))
        if not (around := loops[: len(loops) - own]):
            return self
        values = middle_values(sch, block, self.sizes)
        runs = self.runs * math.prod(max(estimate(loop.extent, values), 1) for loop in around)
        is_shared = any(loop.kind is ForKind.PARALLEL for loop in around)
        return attrs.evolve(self, runs=runs, threads=1 if is_shared else self.threads)

    @property
    def outer_speedup(self) -> float:
        """What the parallel loop around the nest gains, if there is one."""
        return self.target.cores / self.threads

    @property
    def l2_room(self) -> float:
        """The bytes that a working set may have, and still stay in a core's second cache."""
        return self.target.l2_bytes * 0.75

    def alone(self) -> Context:
        """The context inside a parallel loop."""
        return attrs.evolve(self, threads=1)

    def stream_cycles(self, size: float, resident: float) -> float:
        """The time for one core to stream `size` bytes out of a working set of `resident` bytes."""
        target = self.target
        if size <= 0 or resident <= target.l1_bytes * 0.75:  # An empty nest has -1 passes after its first.
            return 0.0
        if resident <= self.l2_room:
            return size / _L2_BANDWIDTH
        # The last cache is shared with other cores and programs, so hits in it grow fewer long before it is full.
        misses = min(resident / (2 * target.l3_bytes), 1)
        return size * ((1 - misses) / _L3_BANDWIDTH + misses / _MEMORY_BANDWIDTH)

    def fetch_cycles(self, size: float, footprint: float) -> float:
        """The same for data that the threads divide among them. Each has its own caches, but for the last."""
        share = footprint / self.threads
        return self.stream_cycles(size, share if share <= self.target.l2_bytes else footprint)

    def pass_cycles(self, stage: PlainBlock) -> float:
        """The traffic of touching each of a block's elements once. A store has to fetch its line first."""
        written = sum(stage.touched[buffer] for buffer in by_buffer(stage.outputs))
        return self.fetch_cycles(stage.footprint + written / 2, stage.footprint)

    def storage_cycles(self, size: float) -> float:
        """What a temporary costs beyond its traffic. One that fills the last cache evicts all else, and needs pages."""
        return size / _MEMORY_BANDWIDTH if size > self.target.l3_bytes else 0.0

    def speedup(self, tasks: int, fullness: float = 1.0) -> float:
        """What threads gain on `tasks` equal tasks, of whose room the share `fullness` is used."""
        if self.threads == 1 or tasks <= 1:
            return 1.0
        work = tasks * fullness
        rounds = min(ceildiv(tasks, self.threads), work / self.threads + 1 - 1 / self.threads)
        # With few tasks, a core that is held up cannot leave its share to the others.
        return max(work / rounds * (1 - 0.02 / rounds), 1.0)

    def shares_evenly(self, tasks: int) -> bool:
        return self.speedup(tasks) > _EVEN * self.threads

    def merging_cycles(self, size: float) -> float:
        """The stall of combining `size` bytes of partial results, which one thread does while the others wait."""
        return self.threads * size / self.target.vector_bytes * _MERGE_CYCLES


@attrs.frozen
class Cost:
    """Cycles on one core. `compute` and `traffic` overlap, and a `stall` overlaps with nothing.

    Threads share all three with a gain of `speedup`, and are started `launches` times.
    """

    compute: float
    traffic: float = 0.0
    stall: float = 0.0
    speedup: float = 1.0
    launches: float = 0

    @property
    def cycles(self) -> float:
        return (overlap(self.compute, self.traffic) + self.stall) / self.speedup + self.launches * LAUNCH_CYCLES

    def shared(self, speedup: float) -> Cost:
        return Cost(self.compute, self.traffic, self.stall, speedup, self.launches + 1)

    def stalled(self, cycles: float) -> Cost:
        return attrs.evolve(self, stall=self.stall + cycles)

    def times(self, count: float) -> Cost:
        return Cost(self.compute * count, self.traffic * count, self.stall * count, self.speedup, self.launches * count)


def overlap(compute: float, traffic: float) -> float:
    return max(compute, traffic) + _EXPOSED * min(compute, traffic)


def lanes_of(stage: PlainBlock, context: Context) -> int:
    return context.target.lanes(stage.dtype)


def step_cycles(
    stage: PlainBlock,
    copies: Mapping[Axis, int],
    along: Axis | None,
    lanes: int,
    moving: Collection[Axis],
    packed: Collection[Operand] = (),
) -> float:
    """One iteration of an innermost loop, with its data in the first cache.

    Its body holds `copies` along each unrolled axis, and for `along` that many vectors. What depends on none of the
    `moving` axes stays outside the loop. The `packed` operands are read from copies that lie along the vectors.
    """
    arithmetic = sum(
        count * _copies(axes, copies) for axes, count in stage.arithmetic.items() if not axes.isdisjoint(moving)
    )
    loads = stores = shuffles = 0.0
    for operands in (*by_buffer([*stage.inputs, *stage.feedback]).values(), *([each] for each in stage.outputs)):
        live = [each for each in operands if not each.strides.keys().isdisjoint(moving)]
        for taps in _by_strides(live):
            count = _distinct_vectors(taps, copies, along, lanes)
            if along is not None and taps[0] not in packed:
                shuffles += count * rearranging_cycles(taps[0], copies, along, lanes)
            if taps[0] in stage.outputs:
                stores += count
            else:
                loads += count * (1 + _straddling_share(taps, along, lanes))
    ports = _PORTS if is_float(stage.dtype) or stage.is_contraction else _INTEGER_PORTS
    # The last term breaks ties towards bodies that leave the ports some slack.
    return max(arithmetic / ports + shuffles, loads / _PORTS, stores) + 0.04 * (loads + stores) + 0.1


def _straddling_share(taps: Sequence[Operand], along: Axis | None, lanes: int) -> float:
    """About half the vectors of a stencil's unaligned taps lie in two cache lines, and are loaded twice."""
    if len(taps) < 2 or along is None or taps[0].stride(along) != 1:
        return 0.0
    return sum((tap.offset - taps[0].offset) % lanes > 0 for tap in taps) / len(taps) / 2


def rearranging_cycles(operand: Operand, copies: Mapping[Axis, int], along: Axis, lanes: int) -> float:
    """What one vector of `operand` costs on top of a plain access."""
    stride = operand.stride(along)
    if stride <= 1:
        return 0.0
    if stride <= SHORT_STRIDE:
        return _SHUFFLE_CYCLES
    neighbours = math.prod(n for axis, n in copies.items() if axis is not along and 0 < operand.stride(axis) < lanes)
    if neighbours % 4 or stride >= IRREGULAR:
        return _GATHER_CYCLES * lanes
    # Rows are loaded 16 bytes at a time, and narrow elements take more rounds of shuffles.
    return _TRANSPOSE_CYCLES * (1 + (operand.element_bytes < 4) + (neighbours * operand.element_bytes < 16))


def _copies(axes: Iterable[Axis], copies: Mapping[Axis, int]) -> int:
    count = 1
    for axis in axes:
        count *= copies.get(axis, 1)
    return count


def _by_strides(operands: Sequence[Operand]) -> Iterable[Sequence[Operand]]:
    if len(operands) < 2:
        return [operands] if operands else []
    groups: dict[object, list[Operand]] = {}
    for operand in operands:
        is_known = IRREGULAR not in operand.strides.values()
        groups.setdefault(tuple(operand.strides.items()) if is_known else operand, []).append(operand)
    return groups.values()


def _distinct_vectors(taps: Sequence[Operand], copies: Mapping[Axis, int], along: Axis | None, lanes: int) -> int:
    """Unrolled copies of a stencil or a window read some of the same vectors."""
    strides = taps[0].strides
    steps = [
        (step * (lanes if axis is along else 1), n) for axis, step in strides.items() if (n := copies.get(axis, 1)) > 1
    ]
    if IRREGULAR in strides.values() or (len(taps) == 1 and len({abs(step) for step, _ in steps}) == len(steps)):
        return len(taps) * _copies(strides, copies)
    places = {tap.offset for tap in taps}
    for step, count in steps:
        places = {place + step * copy for place in places for copy in range(count)}
    return len(places)


def pieces(extent: int, size: int) -> list[tuple[int, int]]:
    """How many tiles there are of each size, when `extent` is cut into tiles of `size`."""
    return [(count, length) for count, length in ((extent // size, size), (1, extent % size)) if count and length]


def vector_count(axis: Axis, lanes: int) -> float:
    """The vectors along an axis. A ragged last one takes a mask or several narrow accesses."""
    return axis.extent // lanes + (1.25 if axis.extent % lanes else 0)


def rereading_cycles(stage: PlainBlock, context: Context, along: Axis, turns: Mapping[Axis, int]) -> float:
    """The traffic of inputs that run along a row, and are read again in the `turns` of outer loops that they ignore."""
    cycles = 0.0
    for each in (each for each in stage.inputs if each.uses(along)):
        times = math.prod(count for axis, count in turns.items() if not each.uses(axis))
        row = points(axis for axis in (along, *stage.reduce) if each.uses(axis)) * each.element_bytes
        size = stage.bytes_of(each)
        cycles += context.stream_cycles(size * (times - 1), 1.25 * min(row, size))
    stencils = (taps for each in by_buffer(stage.inputs).values() for taps in _by_strides(each))
    return cycles + sum(_window_cycles(stage, context, taps, along, turns) for taps in stencils)


def _window_cycles(
    stage: PlainBlock, context: Context, taps: Sequence[Operand], along: Axis, turns: Mapping[Axis, int]
) -> float:
    """A stencil reads each row again for the rows below it. Long rows have left the first cache by then."""
    first = taps[0]
    if first.stride(along) != 1 or IRREGULAR in first.strides.values() or points(stage.reduce) > WINDOW:
        return 0.0
    pitch = max(first.shape[-1], 1)
    rows, count = {tap.offset // pitch for tap in taps}, 1
    for axis in (axis for axis in first.strides if axis is not along and first.stride(axis) >= pitch):
        count *= turns.get(axis, 1)
        together = ceildiv(axis.extent, max(turns.get(axis, 1), 1))
        rows = {row + first.strides[axis] // pitch * copy for row in rows for copy in range(together)}
    window = len(rows) * along.extent * first.element_bytes
    return context.stream_cycles(max(window * count - stage.touched[first.buffer], 0), window)


def interleaving_factor(row_bytes: int, rows: int) -> float:
    """What happens to the traffic when `rows` rows advance together."""
    if 2 * row_bytes > _PAGE_BYTES:  # They keep more lines on their way from memory.
        return 1 - 0.05 * math.log2(rows)
    # The prefetcher follows one stream in a page. Rows that share a page make it start again at each of them.
    return 1 + min(RAMP_BYTES / row_bytes, 1)


def column_walk_factor(stage: PlainBlock, along: Axis) -> float:
    """What happens to the traffic when tiles follow each other along an axis that leads down most operands' columns.

    Nothing prefetches those. A transpose cannot avoid that for half of its bytes, and hides it behind the other half.
    """
    turned = {x.buffer for x in stage.operands if x.stride(along) % IRREGULAR * x.element_bytes >= RAMP_BYTES}
    share = sum(stage.touched[buffer] for buffer in turned) / max(stage.footprint, 1)
    return 1 + (_COLUMN_WALK - 1) * max(2 * share - 1, 0)


def eviction_factor(stage: PlainBlock, context: Context, along: Axis, rows: int) -> float:
    """What happens to a step that keeps a line of each of `rows` rows, if they crowd a few sets of the first cache."""
    pitches = (x.stride(along) * x.element_bytes for x in stage.operands if 0 < x.stride(along) < IRREGULAR)
    line, ways = context.target.cache_line_bytes, context.target.l1_bytes / _PAGE_BYTES
    sets = min((_PAGE_BYTES // math.gcd(pitch, _PAGE_BYTES) for pitch in pitches if pitch >= line), default=rows)
    return _EVICTED if rows / sets > ways else 1.0


def handover_cycles(stage: PlainBlock, context: Context) -> float:
    """What threads add to a block that updates one column in each run: other cores hold its lines."""
    output, line = stage.outputs[0], context.target.cache_line_bytes
    if context.runs == 1 or not any(each.buffer is output.buffer for each in stage.inputs):
        return 0.0
    axes = [axis for axis in stage.axes if output.uses(axis) and axis.extent > 1]
    return HANDOVER_CYCLES * points(axes) * all(output.stride(axis) * output.element_bytes >= line for axis in axes)


def selection_cycles(stage: PlainBlock) -> int:
    """What each result costs on top, if the vectors run along the terms."""
    return SELECTION_CYCLES * any(
        part.op == "select" for part in (stage.reduction.components if stage.reduction else ())
    )


def scalar_cycles(stage: PlainBlock) -> float:
    """The block in its loops as they are, one instance at a time."""
    inner = next((axis for axis in reversed(stage.axes) if axis.extent > 1), None)
    if inner is None:
        return stage.cost
    chain = LATENCY if inner.is_reduce or inner.is_carried else 0
    step = max(step_cycles(stage, {}, None, 1, {inner}), chain)
    return points(stage.axes) * (step + LOOP_CYCLES / inner.extent)
