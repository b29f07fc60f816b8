"""Giving a block a copy of a buffer to read, or a cache to write.

Each copy is right by where it is put: no store to the original falls between a copy and the loads that rely on it.
"""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.ir.analysis.accesses import Access
from loopwright.ir.analysis.boxes import ExactBox, Span, bound_accesses, find_exact_box
from loopwright.ir.analysis.cover import is_covered, is_inside
from loopwright.ir.analysis.dependence import distinct
from loopwright.ir.analysis.iterations.sites import shared_depth
from loopwright.ir.arith.index import to_index
from loopwright.ir.expr import Buffer
from loopwright.ir.stmt import Block, Stmt
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import BadArgumentError, DataflowError
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.legality.dataflow import describe, is_by, scope_child
from loopwright.schedule.legality.instances import check_inits_stay_inside
from loopwright.schedule.rewrite.copies import Level, find_block, in_scope, redirect
from loopwright.schedule.rewrite.mapping import buffer_position
from loopwright.schedule.rewrite.scoped_block import ScopedBlock
from loopwright.schedule.state.sref import SRef
from loopwright.trace.map_types import BufferIndex

Blocks = Sequence[BlockRV | str] | None


def reads_of(sch: ScheduleCore, stage: ScopedBlock, buffer: Buffer, blocks: Sequence[BlockRV | str]) -> list[Access]:
    chosen = [sch.state.stmt(sch.block_sref(block)) for block in blocks]
    uses = [
        use for block in dict.fromkeys(chosen) if block in stage.accesses.blocks for use in stage.accesses.under(block)
    ]
    reads = [use for use in uses if use.buffer is buffer and not use.is_write and scope_child(use) in chosen]
    reads = sorted(set(reads), key=lambda read: (stage.accesses.top_of(read.site), read.order))
    if idle := next((block for block in chosen if not any(read.is_under(block) for read in reads)), None):
        cause = f'block "{idle.name}" does not read {buffer.name} in the scope of {stage}'
        raise BadArgumentError(cause, "list only its readers in consumer_blocks")
    return reads


@primitive("CacheRead", inputs=("block", "consumer_blocks"), attrs=("read_buffer_index", "storage_scope"))
def cache_read(
    sch: ScheduleCore,
    block: BlockRV | str,
    read_buffer_index: BufferIndex,
    storage_scope: str,
    consumer_blocks: Blocks = None,
) -> BlockRV:
    """Copy a buffer that `block` reads to a new one, `<buffer>_<scope>`, and return the block that copies.

    Every reader in the scope that no writer separates from `block` then reads the copy, or only `consumer_blocks` if
    they are given.

    Before:                        After sch.cache_read("y", 0, "local"):
        for i in range(6):             for ax0 in range(6):
            y[i] = 2 * x[i]                x_local[ax0] = x[ax0]
                                       for i in range(6):
                                           y[i] = 2 * x_local[i]
    """
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    read_buffer_index = buffer_position(sch, stage, "read_buffer_index", read_buffer_index, is_write=False)
    buffer = stage.buffer(read_buffer_index, is_write=False)
    cache = in_scope(buffer, storage_scope)
    reads = reads_of(sch, stage, buffer, consumer_blocks or [block])
    check_only_read(stage, reads)
    if not consumer_blocks:
        reads = _reads_beside(stage, reads[0], stage.accesses.writes(buffer))
    return sch.new_block(copy_for_reads(stage, reads, cache, redirect(reads, buffer, cache)))


def check_only_read(stage: ScopedBlock, reads: list[Access]) -> None:
    """Refuse if the block of one of `reads` also writes their buffer."""
    buffer = reads[0].buffer
    writers = {scope_child(write) for write in stage.accesses.writes(buffer)}
    if updater := next((read for read in reads if scope_child(read) in writers), None):
        raise DataflowError(f"{describe(updater)} also writes {buffer.name}", "use cache_write or cache_inplace for it")


def copy_for_reads(stage: ScopedBlock, reads: list[Access], cache: Buffer, changed: dict[Stmt, Stmt]) -> SRef[Block]:
    """Add a block that fills `cache` for `reads`, and put in the `changed` blocks, which read it."""
    buffer = reads[0].buffer
    writes = stage.accesses.writes(buffer)
    level, position, region = _find_mirror(stage, reads, writes) or _find_snapshot(stage, reads, writes)
    if stage.state.enable_check:
        check_inits_stay_inside(stage.accesses, reads + writes, level.site)
    copy = level.copy(buffer, cache, cache.name, region)
    level.commit(position, copy, changed, [cache])
    return stage.sref_of(find_block(copy))


def _reads_beside(stage: ScopedBlock, read: Access, writes: list[Access]) -> list[Access]:
    """The loads that can share a copy with `read`: those of blocks that only read, with no store in between."""
    accesses, writers = stage.accesses, {scope_child(write) for write in writes}
    sides = [accesses.precedes(write, read) for write in writes]
    reads = (other for other in accesses.reads(read.buffer) if scope_child(other) not in writers)
    return [other for other in reads if [accesses.precedes(write, other) for write in writes] == sides]


def _find_mirror(
    stage: ScopedBlock, reads: list[Access], writes: list[Access]
) -> tuple[Level, int, list[Span | None]] | None:
    """A copy that follows all writers within their loops and takes what they wrote, so that both stay equal."""
    if not writes:
        return None
    level = Level.around(stage, [reads[0].site, *(write.site for write in writes)])
    position = level.positions(reads)[0]
    if max(level.positions(writes)) >= position:
        return None
    if not stage.owns(reads[0].buffer) and not all(is_covered(stage.accesses, read) for read in distinct(reads)):
        return None
    return level, position, bound_accesses(writes, level.site.variables)


def _find_snapshot(
    stage: ScopedBlock, reads: list[Access], writes: list[Access]
) -> tuple[Level, int, list[Span | None]]:
    """A copy of what the readers need, made before the first of them, with no writer up to the last."""
    buffer = reads[0].buffer
    if not writes and not stage.root.iters:
        return Level(stage, None), 0, [None] * len(buffer.shape)
    for level in (Level(stage, None), Level.around(stage, [read.site for read in reads])):
        first, *_, last = level.positions(reads) * 2
        if not any(first <= position <= last for position in level.positions(writes)):
            return level, first if writes else 0, bound_accesses(reads, level.site.variables)
    cause = f"{describe(writes[-1])} writes {buffer.name} between the loads that would use the copy"
    raise DataflowError(cause, "name the readers on one side of it in consumer_blocks")


@primitive("CacheWrite", inputs=("block", "consumer_blocks"), attrs=("write_buffer_index", "storage_scope"))
def cache_write(
    sch: ScheduleCore,
    block: BlockRV | str,
    write_buffer_index: BufferIndex,
    storage_scope: str,
    consumer_blocks: Blocks = None,
) -> BlockRV:
    """Make `block` write a new buffer, `<buffer>_<scope>`, and return a block that copies it to the original.

    `consumer_blocks` read the new buffer too.

    Before:                        After sch.cache_write("y", 0, "local"):
        for i in range(6):             for i in range(6):
            y[i] = 2 * x[i]                y_local[i] = 2 * x[i]
                                       for ax0 in range(6):
                                           y[ax0] = y_local[ax0]
    """
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    write_buffer_index = buffer_position(sch, stage, "write_buffer_index", write_buffer_index, is_write=True)
    buffer = stage.buffer(write_buffer_index, is_write=True)
    cache, is_own = in_scope(buffer, storage_scope), is_by(stage.block)
    uses = stage.accesses.of(buffer)
    chosen = reads_of(sch, stage, buffer, consumer_blocks or ())
    moved = [use for use in uses if is_own(use) or use in chosen]
    others = [use for use in uses if use not in moved]
    writes = [use for use in moved if use.is_write]
    if not writes:
        raise BadArgumentError(f"{stage} lists {buffer.name} as written, but never writes it", "choose another buffer")
    level = Level.of(stage, stage.site, max((shared_depth(stage.site, use.site) for use in others), default=0))
    own = level.positions(writes)[0]
    position = min((each for each in level.positions(others) if each >= own), default=level.end)
    box = find_written_box(level, writes)
    if sch.state.enable_check:
        check_cache_is_complete(stage, level, moved, others, box)
        check_inits_stay_inside(stage.accesses, writes, level.site)
        if position == own:
            raise DataflowError(
                f"another use of {buffer.name} shares a condition with {stage}", "cache a block outside it"
            )
    copy = level.copy(cache, buffer, cache.name, bound_accesses(writes, level.site.variables), box)
    level.commit(position, copy, redirect(moved, buffer, cache), [cache])
    return sch.new_block(stage.sref_of(find_block(copy)))


def find_written_box(level: Level, writes: list[Access]) -> ExactBox | None:
    """Exactly the elements that one iteration of the level writes."""
    fixed = level.site.variables
    for write in writes:
        is_exact = write.site.guards == level.site.guards and not write.site.pinned.intersection(fixed)
        box = find_exact_box(write.site, write.indices, fixed) if is_exact else None
        if box and all(w is write or is_inside(w.site, w.indices, write.site, write.indices, fixed) for w in writes):
            return box
    return None


def check_cache_is_complete(
    stage: ScopedBlock, level: Level, moved: list[Access], others: list[Access], box: ExactBox | None
) -> None:
    """Refuse if the cache is read where the block did not write it, or if the copy would spoil the original."""
    accesses, buffer = stage.accesses, moved[0].buffer
    writes = [use for use in moved if use.is_write]
    rival = next((use for use in others if use.is_write), None)
    if stage.owns(buffer) and rival is None:
        return  # Both buffers start as zeros, and only this block changes either.
    for read in distinct(use for use in moved if not use.is_write):
        if rival is not None and not read.is_under(stage.block):
            raise DataflowError(f"{describe(rival)} also writes {buffer.name}", "leave consumer_blocks out")
        if not is_covered(accesses, read, len(level.site.loops) if rival else 0, writes):
            cause = f"{describe(read)} reads elements of {buffer.name} that {stage} did not write"
            way_out = "cache the block before decomposing it, or use cache_inplace or cache_inplace_at"
            raise DataflowError(f"{cause}, and the cache would lack them", way_out)
    if box is not None:
        return
    # The copy also takes elements that are written later. That is harmless if nobody looks at them before then.
    whole = find_written_box(Level(stage, None), writes)
    ends_whole = rival is None and whole is not None and _is_whole_buffer(stage, buffer, whole)
    if ends_whole and all(is_covered(accesses, read) for read in distinct(others)):
        return
    cause = f"the elements of {buffer.name} that {stage} writes do not form a box, so the copy would overwrite others"
    raise DataflowError(cause, "cache a block that writes a whole region")


def _is_whole_buffer(stage: ScopedBlock, buffer: Buffer, box: ExactBox) -> bool:
    corners = [[to_index(size) * side - side for size in buffer.shape] for side in (0, 1)]
    ranges = stage.accesses.entry.given(to_index(size) - 1 for size in buffer.shape)
    return not box.couplings and all(ranges.is_nonnegative(c) for corner in corners for c in box.constraints_on(corner))
