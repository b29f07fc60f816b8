"""How a contraction's register tiles are blocked for the caches and shared among threads, and what that costs.

From the outside in, the loops are: batch axes, groups of panels, chunks of rows, blocks of terms, rows, panels, terms,
and the register tile. A group of panels stays in the second cache while a chunk's rows pass by. Threads take the first
three. Where each thread has one chunk of a symbolic number of rows, the chunks come before the groups.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterator

import attrs

from loopwright.tuning.auto.choices import ceildiv
from loopwright.tuning.auto.cpu.contraction.register_tiles import RegisterTile
from loopwright.tuning.auto.cpu.plans import TASKS_A_CORE
from loopwright.tuning.auto.cpu.pricing import HANDOVER_CYCLES, LAUNCH_CYCLES, Context, Cost
from loopwright.tuning.auto.operands import Operand, points

#: The hardware prefetches about this many streams.
_STREAMS = 16
#: How much slower lines arrive that nothing prefetched.
_UNFETCHED = 3
#: A tile's wait for its accumulators, when they come back from beyond the first cache.
_RELOAD_CYCLES = 30
#: Without mask registers.
_MASKED_STORE_CYCLES = 10
#: Storing and reloading an accumulator that lies in two cache lines.
_STRADDLING_CYCLES = 4
#: Getting back the lines that another core has prefetched past the end of its piece of a row.
_OVERSHOOT_CYCLES = 100
#: The wait for a term whose line has to come from the second cache.
_FAR_TERM_CYCLES = 1.5
#: Copying one term of a tile's rows.
_GATHERING_CYCLES = 2
#: How many times smaller a symbolic size may be, with all threads still at work.
_DOUBT = 8
#: So many tiles of rows do not pay for packing an operand that the second cache holds.
_FEW_PASSES = 4
#: What is felt of a steady stream out of the second cache.
_WELL_FETCHED = 0.3


class Packing(enum.IntEnum):
    """Where the panelled operands are copied into panels."""

    NONE = 0
    GROUP = 1
    WHOLE = 2


@attrs.frozen
class Blocking:
    """`group` panels, `chunks` pieces of the rows, and `depth` terms along the first reduce axis (0 for all).

    With `is_gathered`, the operands whose terms lie far apart are copied too, a chunk and a block of terms at a time.
    """

    packing: Packing
    depth: int
    group: int
    chunks: int
    is_gathered: bool


def propose_blockings(tile: RegisterTile, context: Context) -> Iterator[Blocking]:
    stage, budget, threads = tile.stage, context.target.l2_bytes // 2, context.threads
    first = stage.reduce[0]
    panel = _term_bytes(tile) * points(stage.reduce)
    rows = tile.cut_rows
    counts = (1, threads, ceildiv(rows, 2) if _has_symbolic_rows(tile) else 2 * TASKS_A_CORE * threads)
    chunkings = sorted({min(count, rows) for count in counts}) if threads > 1 else [1]
    is_large = any(stage.touched[each.buffer] > budget or _is_aliased(tile, each) for each in tile.gatherable)
    for packing, is_gathered in itertools.product(_packings(tile, context), (False, True)[: 1 + is_large]):
        blocks = {1} if first.is_symbolic else {1, *(ceildiv(panel, budget // share) for share in (1, 4, 16))}
        if not first.is_symbolic and any(_has_far_terms(tile, context, each) for each in stage.inputs):
            blocks.add(ceildiv(_crossed_bytes(tile, context, points(stage.reduce)), context.target.l1_bytes // 2))
        depths = {0 if count == 1 else ceildiv(first.extent, min(count, first.extent)) for count in blocks}
        if packing is Packing.NONE and len(stage.reduce) == 1 and first.extent > 2 * _STREAMS:
            depths |= {_STREAMS // 2, _STREAMS}
        if packing is Packing.GROUP and len(stage.reduce) == 1 and first.is_symbolic and tile.row_tiles <= _DOUBT:
            depths = {4 * _STREAMS}  # Few rows do not pay for a copy that leaves the first cache.
        for depth in sorted(depths):
            # A call may have more terms than we take it to have, and its panels should fit then too.
            terms = depth or first.extent * (1 + first.is_symbolic)
            most = max(budget // max(panel * terms // max(first.extent, 1), 1), 1)
            for group in _groups(tile, most, threads):
                yield from (Blocking(packing, depth, group, chunks, is_gathered) for chunks in chunkings)


def _has_symbolic_rows(tile: RegisterTile) -> bool:
    return any(axis and axis.is_symbolic for axis in (tile.across, *tile.row_axes))


def shares_rows_evenly(tile: RegisterTile, chunks: int, context: Context) -> bool:
    """Whether each thread gets one chunk, however many rows a call has. Other chunks have a fixed height."""
    return _has_symbolic_rows(tile) and chunks == context.threads > 1


def _packings(tile: RegisterTile, context: Context) -> list[Packing]:
    if not tile.packable:
        return [Packing.NONE]
    if all(operand.buffer in context.constants for operand in tile.packable):
        return [Packing.WHOLE]
    # Rows of a symbolic length need a mask at their edge, straddle cache lines, and may evict each other.
    if tile.along.is_symbolic and tile.row_tiles * tile.rows > 1:
        return [Packing.GROUP, Packing.WHOLE]
    return list(Packing) if tile.row_tiles * tile.rows > 1 else [Packing.NONE]


def _groups(tile: RegisterTile, most: int, threads: int) -> list[int]:
    """Sizes of at most `most` panels, such that the groups come out even."""
    if tile.along.is_symbolic:
        is_shallow = points(tile.stage.reduce) <= _STREAMS and tile.row_tiles > _DOUBT * threads
        return [tile.panels] if is_shallow else sorted({min(size, most) for size in (1, 2, 4, 8, 16)})
    fewest = ceildiv(tile.panels, most)
    even = ceildiv(fewest, threads) * threads
    return sorted({ceildiv(tile.panels, count) for count in (fewest, even, 2 * even, 4 * even, max(tile.panels, 1))})


def _term_bytes(tile: RegisterTile) -> int:
    """The bytes of the panels that one term of one tile reads."""
    return max(tile.width * sum(operand.element_bytes for operand in tile.panelled), 1)


def blocked_cost(tile: RegisterTile, blocking: Blocking, context: Context, compute: float) -> tuple[Cost, float]:
    """The cost on one thread, of which the tiles' own arithmetic is `compute`, and what threads would gain."""
    stage, first = tile.stage, tile.stage.reduce[0]
    blocks = ceildiv(first.extent, blocking.depth or first.extent)
    traffic = stall = 0.0
    for operand in stage.inputs:
        if operand in tile.panelled:
            part = _panel_cost(tile, blocking, context, operand, points(stage.reduce) / blocks)
        else:
            part = _strip_cost(tile, blocking, context, operand, blocks)
        compute, traffic, stall = compute + part.compute, traffic + part.traffic, stall + part.stall
    stall += _result_cycles(tile, blocking, context, blocks)
    return Cost(compute, traffic, stall), _speedup(tile, blocking, context)


def _strip_cost(tile: RegisterTile, blocking: Blocking, context: Context, operand: Operand, blocks: int) -> Cost:
    """An operand that is not in panels, and that passes by each group of them."""
    stage, size, terms = tile.stage, tile.stage.bytes_of(operand), points(tile.stage.reduce) / blocks
    groups, batch = ceildiv(tile.panels, blocking.group), points(tile.batch_axes)
    passes = points(axis for axis in tile.batch_axes if not operand.uses(axis))
    passes *= 1 if operand.uses(tile.along) else groups
    resident = 2 * size * passes / (batch * groups) + _term_bytes(tile) * terms * blocking.group
    traffic = context.fetch_cycles(size, stage.footprint) + context.stream_cycles(size * (passes - 1), resident)
    if operand.uses(tile.along):
        return Cost(0, traffic)
    strip, strips = tile.rows * terms * operand.element_bytes, blocks * tile.row_tiles * batch
    traffic += context.stream_cycles(strip * strips * (tile.panels - groups), 2 * strip)
    if not (blocking.is_gathered and operand in tile.gatherable):
        waits = groups * _far_terms_cycles(tile, context, operand, terms)
        return Cost(0, traffic, (waits + tile.panels * _aliasing_cycles(tile, operand, terms)) * strips)
    if operand.buffer in context.constants:
        return Cost(0, traffic)
    run = size / points(stage.reduce) / blocking.chunks
    stall = context.stream_cycles(size * passes * (1 + min(512 / run, 3)), size)
    stall += context.stream_cycles(size * passes, 2 * size / blocks / blocking.chunks)
    return Cost(size * passes / operand.element_bytes / tile.rows * _GATHERING_CYCLES, traffic, stall)


def _result_cycles(tile: RegisterTile, blocking: Blocking, context: Context, blocks: int) -> float:
    """The waits for the results' lines: once, and again for each further block of terms."""
    stage, terms = tile.stage, points(tile.stage.reduce) / blocks
    groups, batch = ceildiv(tile.panels, blocking.group), points(tile.batch_axes)
    written = sum(map(stage.bytes_of, stage.outputs))
    stall = context.fetch_cycles(written * _write_scattering(tile, blocking, context), stage.footprint) / 2
    resident = written / (batch * groups * blocking.chunks) + _term_bytes(tile) * terms * blocking.group
    stall += context.stream_cycles(2 * written * (blocks - 1), resident)
    if blocks > 1 and resident > context.target.l1_bytes:
        stall += _RELOAD_CYCLES * blocks * batch * tile.row_tiles * tile.panels
    stall += _overshoot_cycles(tile, blocking, context) * blocks
    if blocks > 1:
        stall += _straddling_cycles(tile, context) * (blocks - 1)
    is_ragged = tile.along.is_symbolic or tile.along.extent % tile.lanes
    if is_ragged and context.target.vector_registers <= 16 and terms <= 2 * _STREAMS:
        # All panels of the last group may store their accumulators under a mask.
        stores = (blocks - 1) * batch * tile.row_tiles * blocking.group * tile.rows * tile.vectors
        stall += _MASKED_STORE_CYCLES * stores
    return stall


def _straddling_cycles(tile: RegisterTile, context: Context) -> float:
    """What one pass over the results loses where their rows do not start on a whole vector."""
    output, target = tile.stage.outputs[0], context.target
    if tile.across is None or tile.along.is_symbolic or output.stride(tile.along) != 1:
        return 0.0
    shifted = 1 - math.gcd(output.stride(tile.across), tile.lanes) / tile.lanes
    vectors = points(tile.stage.spatial) / tile.lanes
    return _STRADDLING_CYCLES * vectors * shifted * target.vector_bytes / target.cache_line_bytes


def _overshoot_cycles(tile: RegisterTile, blocking: Blocking, context: Context) -> float:
    """Where threads divide each row of the result, one's prefetcher runs on into the lines that the next writes."""
    output = tile.stage.outputs[0]
    is_stream = blocking.group * tile.width * output.element_bytes > 2 * context.target.cache_line_bytes
    is_divided = blocking.group < tile.panels and points(tile.batch_axes) < context.threads
    is_divided &= not shares_rows_evenly(tile, blocking.chunks, context)
    if not (is_stream and is_divided and output.stride(tile.along) == 1):
        return 0.0
    return _OVERSHOOT_CYCLES * context.threads * tile.row_tiles * tile.rows


def _speedup(tile: RegisterTile, blocking: Blocking, context: Context) -> float:
    stage, groups = tile.stage, ceildiv(tile.panels, blocking.group)
    rows = tile.cut_rows
    height = ceildiv(rows, blocking.chunks)
    chunks = ceildiv(rows, height)
    fullness = min(tile.along.extent / (groups * blocking.group * tile.width) + (groups == 1), 1)
    fullness = fullness * rows / (height * chunks)
    tasks = points(tile.batch_axes) * groups * chunks
    if shares_rows_evenly(tile, blocking.chunks, context):
        return context.speedup(tasks, rows / (height * chunks))
    if doubts := (tile.along.is_symbolic and groups > 1) + (_has_symbolic_rows(tile) and chunks > 1):
        # A symbolic size may well be smaller than we take it to be, and the threads should have work then too.
        return max(context.threads / (1 + (context.threads - 1) * _DOUBT**doubts / (4 * tasks)), 1)
    # Under a diagonal the tasks are unequal, so it takes several times as many to keep all threads at work.
    evenness = 1 - 0.5 / tasks if stage.is_guarded and len(stage.valued) > 1 else 1
    return max(context.speedup(tasks, fullness) * evenness, 1)


def _has_far_terms(tile: RegisterTile, context: Context, operand: Operand) -> bool:
    """Whether the rows of a tile read each of the operand's terms from a line of its own."""
    steps = [operand.stride(axis) * operand.element_bytes for axis in tile.stage.reduce if axis.extent > 1]
    return not operand.uses(tile.along) and min(filter(None, steps), default=0) >= context.target.cache_line_bytes


def _crossed_bytes(tile: RegisterTile, context: Context, terms: float) -> int:
    """The lines that one tile reads, of its panels and of such an operand."""
    return int(terms * (context.target.cache_line_bytes + _term_bytes(tile)))


def _far_terms_cycles(tile: RegisterTile, context: Context, operand: Operand, terms: float) -> float:
    """A tile's wait for an operand that has each term in a line of its own. Nothing prefetches those lines."""
    target, size, whole = context.target, operand.element_bytes, tile.stage.bytes_of(operand)
    line = target.cache_line_bytes
    if not _has_far_terms(tile, context, operand):
        return 0.0
    if whole < context.l2_room:
        return terms * _FAR_TERM_CYCLES * (_crossed_bytes(tile, context, terms) > target.l1_bytes * 0.75)
    # The next tiles use the rest of each line, if it is still there.
    used = tile.rows * operand.stride(tile.across) * size / line if tile.across else 1
    lost = terms * (2 * line + _term_bytes(tile)) / target.l2_bytes
    return context.stream_cycles(terms * line * min(max(used, lost), 1), max(whole, target.l2_bytes))


def _is_aliased(tile: RegisterTile, operand: Operand) -> bool:
    """Whether one term lies, or may lie, so far from the next that all their lines fall into a few sets of a cache."""
    step = operand.stride(tile.terms[-1])
    is_unknown = any(axis.is_symbolic and 0 < stride < step for axis, stride in operand.strides.items())
    return step > 0 and (is_unknown or step * operand.element_bytes % 1024 == 0) and tile.terms[-1].extent > _STREAMS


def _aliasing_cycles(tile: RegisterTile, operand: Operand, terms: float) -> float:
    """A tile's wait for lines that evict each other, so that no other panel finds them."""
    is_spread = tile.across is not None and operand.stride(tile.across) * operand.element_bytes % 1024 == 0
    return _is_aliased(tile, operand) * terms * (4 * tile.rows if is_spread else 1)


def _write_scattering(tile: RegisterTile, blocking: Blocking, context: Context) -> float:
    """Pieces of rows that are shorter than a few cache lines are not prefetched, and a transposed tile's are tiny."""
    output, line = tile.stage.outputs[0], context.target.cache_line_bytes
    if (far := output.stride(tile.along) * output.element_bytes) >= line:
        # The next tiles of rows fill the same lines, if those are still there.
        if far % 1024 and blocking.group * tile.width * line <= context.target.l1_bytes / 4:
            return 2
        return 2 + 2 * line / (tile.rows * output.element_bytes)
    run = blocking.group * tile.width * output.element_bytes
    return 1 + (blocking.group < tile.panels) * min(4 * line / run, 3)


def _panel_cost(tile: RegisterTile, blocking: Blocking, context: Context, operand: Operand, terms: float) -> Cost:
    """Bringing an operand's panels in once for each chunk, and reading them again for each tile of rows."""
    stage, size = tile.stage, tile.stage.bytes_of(operand)
    packing = blocking.packing if operand in tile.packable else Packing.NONE
    read = points(tile.batch_axes) * points(stage.reduce) * tile.along.extent * operand.element_bytes
    resident = _term_bytes(tile) * terms * blocking.group
    fetching = context.fetch_cycles(size, stage.footprint)
    # A thread's next chunk finds the group's panels where they fit, all their blocks of terms together.
    column = _term_bytes(tile) * points(stage.reduce) * blocking.group
    refetching = context.stream_cycles(size * (blocking.chunks - 1), size if packing is Packing.GROUP else 1.5 * column)
    if blocking.chunks > 1 and 1.5 * column <= context.l2_room and packing is not Packing.GROUP:
        refetching = context.stream_cycles(size * (context.threads - 1), size)
    again = context.stream_cycles(min(read, 3 * size) * max(tile.row_tiles - blocking.chunks, 0), resident * 1.25)
    if resident * 1.25 <= context.l2_room:
        again *= _WELL_FETCHED
    if packing is Packing.GROUP:
        run = blocking.group * tile.width if operand.stride(tile.along) == 1 else terms
        stall = (fetching + refetching) * (1 + min(128 / (run * operand.element_bytes), _UNFETCHED - 1))
        return Cost(tile.packing_cycles(operand, size) * blocking.chunks, again, stall)
    if packing is Packing.WHOLE:
        if operand.buffer in context.constants:
            return Cost(0, fetching + again, refetching)
        # One copy serves all runs of the nest, unless the nest itself changes the buffer.
        is_updated = any(operand.buffer is output.buffer for output in stage.outputs)
        share, runs = (size, 1) if is_updated else (operand.bytes / context.runs, context.runs)
        stall = context.stream_cycles(2.5 * share, 2 * operand.bytes) + 2 * LAUNCH_CYCLES / runs
        if blocking.chunks > 1 and _has_symbolic_rows(tile):
            # Each thread waits for the lines that another has packed, and a call may have too few rows to hide that.
            stall += context.threads * HANDOVER_CYCLES * share / context.target.cache_line_bytes
        return Cost(tile.packing_cycles(operand, share), fetching + again, stall + refetching)
    return _unpacked_cost(tile, blocking, context, operand, terms, Cost(0, again, fetching + refetching))


def _unpacked_cost(
    tile: RegisterTile, blocking: Blocking, context: Context, operand: Operand, terms: float, contiguous: Cost
) -> Cost:
    """Panels that are read where they lie. If `contiguous`, their first reading would be its stall."""
    reduce, size, line = tile.stage.reduce, operand.element_bytes, context.target.cache_line_bytes
    again, fetching = contiguous.traffic, contiguous.stall
    far = max(operand.stride(axis) for axis in reduce) * size
    if far <= 4 * tile.width * size:
        return Cost(0, fetching + again)
    # Each term lies in a line of its own, far from the last. Those a power of two apart also evict each other.
    streams = terms / points(axis for axis in reduce if 0 < operand.stride(axis) * size < line)
    run = blocking.group * tile.width * size
    if streams <= _STREAMS and (blocking.depth or not reduce[0].is_symbolic):
        # Only the first tile of rows fetches, so the arithmetic of the others hides nothing.
        fetching, hidden = fetching * (1 + min(line / run, 0.5)), min(1.5 / tile.row_tiles, 1)
        return Cost(0, fetching * hidden + again, fetching * (1 - hidden))
    slowing = _UNFETCHED if far % 1024 == 0 else 1.5
    is_brief = tile.row_tiles <= _FEW_PASSES and not any(axis.is_symbolic for axis in tile.stage.axes)
    if is_brief and far % 1024 and tile.stage.footprint / context.threads <= context.l2_room:
        # The core itself runs far enough ahead to hide the second cache's delay.
        return Cost(0, (again / _WELL_FETCHED + fetching) * slowing)
    return Cost(0, again / _WELL_FETCHED * slowing, fetching * (1.5 + min(128 / run, 1.5)))
