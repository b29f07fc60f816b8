"""The GPU's rule for a contraction: each block stages its operands' tiles in shared memory, and each thread keeps a
tile of results in registers.

From the outside in, the loops are: blocks, virtual threads, threads, chunks of terms, terms, and the register tile.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import attrs

from loopwright.backends.targets.gpu import SHARED_BYTES, VECTOR_BYTES, WARP_THREADS, GpuTarget
from loopwright.ir.analysis.declared_regions import block_reads
from loopwright.ir.arith.index import to_index
from loopwright.ir.dtypes import size_in_bytes
from loopwright.ir.expr import Buffer
from loopwright.ir.maps.index_map import IndexMap
from loopwright.schedule.errors import Refusal
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.choices import ceildiv, choose, choose_flag
from loopwright.tuning.auto.operands import Axis, Operand, points
from loopwright.tuning.auto.plain_block import PlainBlock, extent_of, find_stage, find_stages, plain_loops

#: About the number of multiprocessors of a large GPU. Fewer blocks leave some of them idle.
ENOUGH_BLOCKS = 128
#: A block's tile along one axis, and the threads that share it. The odd ones serve extents that they divide.
_THREADS_BY_SIDE = {8: 8, 16: 8, 32: 8, 64: 16, 128: 16, 256: 16}
_ODD_SIDES = {12: 6, 14: 14, 24: 6, 28: 14, 40: 10, 48: 12, 56: 14, 80: 10, 96: 12, 112: 14}
_THREADS_BY_SIDE |= _ODD_SIDES
_SMALLEST_SIDE = min(_THREADS_BY_SIDE)
#: Only a search takes a longer side, with which a multiprocessor has registers for just one block.
_USUAL_SIDE = 128
#: What conditions in the inner loop cost, where padding cannot remove them.
_RAGGED_COST = 1.5
#: The most updates of a thread's results in one unrolled step.
_UNROLLED_UPDATES = 2048
#: The most results that a thread keeps in registers.
_MOST_RESULTS = 128
#: The instructions of an elementwise producer that are worth repeating in each block's fetch.
_FETCHED_COST = 24


@attrs.frozen
class _Tile:
    """A block's tile across, along and in terms, and the threads that share it across and along."""

    axes: tuple[Axis, ...]
    steps: tuple[int, ...]
    threads: tuple[int, ...]

    @property
    def results(self) -> int:
        """Those of one thread."""
        return self.steps[0] * self.steps[1] // math.prod(self.threads)


def is_symbolic(sch: Schedule, loop: LoopRV) -> bool:
    return bool(to_index(sch.get(loop).extent).terms)


def fused(sch: Schedule, loops: Sequence[LoopRV]) -> LoopRV:
    return sch.fuse(*loops) if len(loops) > 1 else loops[0]


def bind_blocks(sch: Schedule, loops: Sequence[LoopRV]) -> LoopRV:
    """Bind directly nested loops to the grid, and give the innermost. Symbolic ones stay apart where there is room."""
    if len(loops) < 2 or not any(is_symbolic(sch, loop) for loop in loops[1:]):
        sch.bind(loop := fused(sch, loops), "blockIdx.x")
        return loop
    parts = [fused(sch, loops[:-2]), *loops[-2:]] if len(loops) > 2 else list(loops)
    for loop, axis in zip(parts, "xyz", strict=False):
        sch.bind(loop, f"blockIdx.{axis}")
    return parts[-1]


def fetch(sch: Schedule, reader: BlockRV, buffer: Buffer, loop: LoopRV, threads: int, width: int) -> BlockRV:
    """Have all `threads` copy to shared memory what one iteration of `loop` reads of `buffer`, in vectors."""
    listed = [region.buffer for region in block_reads(sch.get(reader))]
    if buffer not in listed:
        raise Refusal(f"the block does not declare that it reads {buffer.name}")
    copy = sch.cache_read(reader, listed.index(buffer), "shared", [reader])
    sch.compute_at(copy, loop, preserve_unit_loops=True)
    own = sch.get_loops(copy)[-len(buffer.shape) :]
    if any(is_symbolic(sch, each) for each in own):
        raise Refusal(f"the tile of {buffer.name} has no constant size")
    run, whole = extent_of(sch, own[-1]), fused(sch, own)
    if extent_of(sch, whole) * size_in_bytes(buffer.dtype) > SHARED_BYTES // 2.5:
        raise Refusal(f"the tile of {buffer.name} takes too much shared memory")
    while width > 1 and (run % width or extent_of(sch, whole) < threads * width):
        width //= 2
    steps, thread, lane = sch.split(whole, [None, threads, width])
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(lane)
    if extent_of(sch, steps) <= 8:
        sch.unroll(steps)
    return copy


def find_tile_axes(stage: PlainBlock) -> tuple[Axis, Axis] | None:
    """Two spatial axes, each of which some operand lacks while it has the other. The output runs along the second."""
    if stage.reduction is None or len(stage.outputs) > 1 or points(stage.reduce) < _SMALLEST_SIDE:
        return None

    def is_reused(used: Axis, lacking: Axis) -> bool:
        return any(operand.uses(used) and not operand.uses(lacking) for operand in stage.inputs)

    output, wide = stage.outputs[0], [axis for axis in stage.spatial if axis.extent >= _SMALLEST_SIDE]
    pairs = [(a, b) for a, b in itertools.permutations(wide, 2) if is_reused(a, b) and is_reused(b, a)]
    return min(pairs, key=lambda pair: (output.stride(pair[1]), -pair[0].extent, output.stride(pair[0])), default=None)


def tile_contraction(sch: Schedule, block: BlockRV, target: GpuTarget) -> None:
    stage = find_stage(sch, block)
    if stage is None or (axes := find_tile_axes(stage)) is None or not points(stage.axes):
        return
    candidates = list(map(_sides, axes))
    usual = (sides for sides in itertools.product(*candidates) if max(sides) <= _USUAL_SIDE)
    best = min(usual, key=lambda sides: _tile_time(stage, axes, sides))
    name = stage.block.name
    sides = [choose(sch, candidates[n], best[n], f"{name}.{side}") for n, side in enumerate(("rows", "columns"))]
    terms = max(stage.reduce, key=lambda axis: (axis.extent, axis.loops))
    item = max(size_in_bytes(operand.buffer.dtype) for operand in stage.inputs)
    depths = [n for n in (4, 8, 16, 32, 64) if n < 2 * terms.extent and n * item * max(sides) <= SHARED_BYTES // 3]
    depth = choose(sch, depths, max((n for n in depths if n * item <= 64), default=terms.extent), f"{name}.depth")
    threads = [_choose_threads(sch, sides[n], f"{name}.{side}_threads") for n, side in enumerate(("row", "column"))]
    tile = _Tile((*axes, terms), (*sides, depth), tuple(threads))
    is_ragged = any(axis.is_symbolic or axis.extent % step for axis, step in zip(tile.axes, tile.steps, strict=True))
    if is_ragged and choose_flag(sch, True, f"{name}.pad") and sch.attempt(lambda: _pad_and_tile(sch, stage, tile)):
        return
    sch.attempt(lambda: _tile(sch, stage, tile))


def _choose_threads(sch: Schedule, side: int, name: str) -> int:
    usual = _THREADS_BY_SIDE[side]
    counts = (count for count in (usual // 2, usual, 2 * usual) if side / count in (1, 2, 4, 8, 16))
    return choose(sch, counts, usual, name)


def _sides(axis: Axis) -> list[int]:
    needs_odd = not axis.is_symbolic and axis.extent % 32 != 0
    sides = (side for side in _THREADS_BY_SIDE if side not in _ODD_SIDES or (needs_odd and axis.extent % side == 0))
    return [side for side in sides if side < 2 * axis.extent]


def _tile_time(stage: PlainBlock, axes: Sequence[Axis], sides: Sequence[int]) -> float:
    """The busiest multiprocessor's work: for each term, a block's multiplications, shared loads and fetches."""
    blocks, penalty = points(axis for axis in stage.spatial if axis not in axes), 1.0
    for axis, side in zip(axes, sides, strict=True):
        blocks *= ceildiv(axis.extent, side)
        if axis.extent % side and any(x.uses(axis) and x.find_dimension(axis) is None for x in stage.inputs):
            penalty = _RAGGED_COST
    rows, columns = (side // _THREADS_BY_SIDE[side] for side in sides)
    threads = ceildiv(_THREADS_BY_SIDE[sides[0]] * _THREADS_BY_SIDE[sides[1]], WARP_THREADS) * WARP_THREADS
    waves = ceildiv(blocks, ENOUGH_BLOCKS)
    # With fewer than eight warps, a multiprocessor waits for its loads.
    return penalty * max(waves * threads, 256) * (rows * columns + 2 * (rows + columns) + 8 * sum(sides) / threads)


def _pad_and_tile(sch: Schedule, stage: PlainBlock, tile: _Tile) -> None:
    """Whole tiles need no condition in the inner loop. The padding happens in the fetches, and takes no memory."""
    steps = dict(zip(tile.axes, tile.steps, strict=True))
    sch.pad_einsum(stage.handle, [steps.get(axis, 1) for axis in sorted(stage.axes, key=lambda axis: axis.position)])
    padded = find_stage(sch, stage.handle)
    if padded is None or padded.is_guarded:
        raise Refusal("padding leaves a condition")
    by_position = {axis.position: axis for axis in padded.axes}
    _tile(sch, padded, attrs.evolve(tile, axes=tuple(by_position[axis.position] for axis in tile.axes)))


def _tile(sch: Schedule, stage: PlainBlock, tile: _Tile) -> None:
    (across, along, terms), (height, width, depth), name = tile.axes, tile.steps, stage.block.name
    if tile.results > _MOST_RESULTS:
        raise Refusal("a thread's results do not fit in its registers")
    staged = [operand for operand in stage.inputs if _is_staged(stage, operand, tile)]
    turned = [operand for operand in staged if _find_turn(operand, tile) is not None]
    turned = turned if turned and choose_flag(sch, True, f"{name}.transpose") else []
    result, loops = _write_back(sch, stage), plain_loops(sch, stage)
    # Threads take neighbouring runs where the operand is contiguous, and neighbouring rows where it is not.
    is_run = all(operand.stride(along) <= 1 or operand in turned for operand in stage.inputs)
    rows = _cut(sch, loops[across], height, tile.threads[0], is_run=True)
    columns = _cut(sch, loops[along], width, tile.threads[1], is_run=is_run)
    chunk, term = sch.split(loops[terms], [None, depth])
    blocks = [*(loops[axis] for axis in stage.spatial if axis not in tile.axes), rows[0], columns[0]]
    chunks = [*(loops[axis] for axis in stage.reduce if axis is not terms), chunk]
    # Shared memory serves a vector at twice the rate if two neighbouring threads read the same one.
    pair = choose(sch, (n for n in (1, 2, 4) if tile.threads[0] % n == 0), 2 - tile.threads[0] % 2, f"{name}.pair")
    far, near = sch.split(rows[2], [None, pair])
    sch.reorder(*blocks, rows[1], columns[1], far, columns[2], near, *chunks, term, rows[3], columns[3])
    bind_blocks(sch, blocks)
    sch.bind(rows[1], "vthread.y")
    sch.bind(columns[1], "vthread.x")
    sch.bind(thread := sch.fuse(far, columns[2], near), "threadIdx.x")
    sch.reverse_compute_at(result, thread, preserve_unit_loops=True)
    if len(chunks) > 1 and not any(is_symbolic(sch, loop) for loop in chunks):
        chunks = [chunk := sch.fuse(*chunks)]  # So that a prefetch crosses from one row of a window to the next.
    for operand in staged:
        turn = _find_turn(operand, tile) if operand in turned else None
        sch.attempt(lambda: _stage(sch, stage, operand, chunk, math.prod(tile.threads), turn))  # noqa: B023
    sch.attempt(lambda: sch.vectorize(sch.get_loops(result)[-1]))
    for loop in (_split_unrolled(sch, term, tile, name), rows[3], columns[3]):
        sch.unroll(loop)
    if stage.block.init is not None:
        sch.attempt(lambda: sch.decompose_reduction(stage.handle, chunks[0]))
    if staged and choose_flag(sch, True, f"{name}.prefetch"):
        sch.annotate(chunk, "prefetch", 1)


def _split_unrolled(sch: Schedule, term: LoopRV, tile: _Tile, name: str) -> LoopRV:
    """The loop over those terms of a chunk that are unrolled together."""
    depth = tile.steps[2]
    factors = [n for n in (4, 8, 16, 32) if n <= depth and n * tile.results <= _UNROLLED_UPDATES] or [depth]
    unrolled = choose(sch, factors, min(factors[-1], 16), f"{name}.unroll")
    return sch.split(term, [None, unrolled])[1] if unrolled < depth else term


def _is_staged(stage: PlainBlock, operand: Operand, tile: _Tile) -> bool:
    across, along, terms = tile.axes
    is_alone = sum(other.buffer is operand.buffer for other in stage.inputs) == 1
    return is_alone and operand.uses(terms) and operand.uses(across) != operand.uses(along)


def _find_turn(operand: Operand, tile: _Tile) -> int | None:
    """The dimension that must go last in shared memory for a thread's run of the tile to be one vector there."""
    axis = tile.axes[0] if operand.uses(tile.axes[0]) else tile.axes[1]
    found = [number for number, index in enumerate(operand.indices) if axis.var in index.variables]
    return found[0] if len(found) == 1 and found[0] < len(operand.indices) - 1 else None


def _cut(sch: Schedule, loop: LoopRV, side: int, threads: int, *, is_run: bool) -> list[LoopRV]:
    """Blocks, virtual threads, threads, and a run of at most one vector."""
    run = min(side // threads, 4) if is_run else 1
    return sch.split(loop, [None, side // threads // run, threads, run])


def _write_back(sch: Schedule, stage: PlainBlock) -> BlockRV:
    """The block that takes results out of registers, with the elementwise stages that follow folded into it."""
    result = sch.cache_write(stage.handle, 0, "local")
    while len(consumers := sch.get_consumers(result)) == 1:
        following = find_stages(sch, consumers)
        if not following or following[0].reduce or not sch.attempt(lambda: sch.reverse_compute_inline(consumers[0])):
            break
    return result


def _stage(sch: Schedule, stage: PlainBlock, operand: Operand, loop: LoopRV, threads: int, turn: int | None) -> None:
    width = VECTOR_BYTES // size_in_bytes(operand.buffer.dtype)
    copy = fetch(sch, stage.handle, operand.buffer, loop, threads, width)
    if turn is not None:
        order = [*(number for number in range(len(operand.indices)) if number != turn), turn]
        turned = IndexMap.from_func(lambda *indices: [indices[number] for number in order], ndim=len(order))
        sch.transform_layout(copy, ("write", 0), turned)
    if turn is not None or (len(operand.indices) > 1 and any(operand.stride(axis) == 1 for axis in stage.reduce)):
        sch.storage_align(copy, 0, -2, 2 * width, width)  # Rows an odd number of vectors apart use different banks.
    while cheap := [x for x in find_stages(sch, sch.get_producers(copy)) if not x.reduce and x.cost <= _FETCHED_COST]:
        if not any(sch.attempt(lambda: sch.compute_inline(each.handle)) for each in cheap):  # noqa: B023
            break
