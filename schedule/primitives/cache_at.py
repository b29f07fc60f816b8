"""Caches whose copy is one block under a given loop, with the copying loops inside it."""

from __future__ import annotations

import attrs

from loopwright.ir.analysis.boxes import bound_accesses
from loopwright.ir.expr import TRUE, Expr, Var
from loopwright.ir.stmt import Block, If, Stmt
from loopwright.ir.visit import replace_statements, substitute_stmt
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import BadArgumentError, DataflowError, StructureError
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.legality.dataflow import describe, is_by
from loopwright.schedule.primitives.cache import check_cache_is_complete, find_written_box
from loopwright.schedule.rewrite.copies import Level, find_block, in_scope, redirect
from loopwright.schedule.rewrite.mapping import buffer_position
from loopwright.schedule.rewrite.placement import fixed_loops
from loopwright.schedule.rewrite.scoped_block import ScopedBlock
from loopwright.schedule.rewrite.wrapping import check_inits_survive, enclose
from loopwright.trace.map_types import BufferIndex


def _level_of(sch: ScheduleCore, loop: LoopRV, block: BlockRV | str) -> Level:
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    target = stage.loop_in_scope(sch.loop_sref(loop))
    if target not in stage.site.path:
        raise StructureError(f"loop {target.var.name} is not around {stage}", "pass one of get_loops(block)")
    level = Level(stage, target)
    check_inits_survive(stage.accesses, target, [each.stmt for each in level.site.loops])
    return level


def _as_one_block(level: Level, copy: Stmt) -> Block:
    """A copying nest with its block outside its loops."""
    block = find_block(copy)
    values: dict[Var, Expr] = {it.var: binding for it, binding in zip(block.iters, block.bindings, strict=True)}
    store = substitute_stmt(block.body, values)
    body = replace_statements(copy, {block: store if block.predicate == TRUE else If(block.predicate, store)})
    loops = [loop.stmt for loop in level.site.loops]
    whole = enclose(block.name, body, loops, level.site.entry, [f"v{number}" for number in range(len(loops))])
    return attrs.evolve(whole, annotations={"auto_copy": True})


@primitive("ReadAt", inputs=("loop", "block"), attrs=("read_buffer_index", "storage_scope"))
def read_at(
    sch: ScheduleCore, loop: LoopRV, block: BlockRV | str, read_buffer_index: BufferIndex, storage_scope: str
) -> BlockRV:
    """In each iteration of `loop`, copy what it reads of a buffer to `<buffer>_<scope>`, and return the copying block.

    Every reader under `loop` then reads the copy. Refused if the buffer is written between them.

    Before:                        After sch.read_at(i, "y", 0, "local"):
        for i, j in T.grid(3, 4):      for i in range(3):
            y[i, j] = x[i, j]              x_local[i, 0:4] = x[i, 0:4]
                                           for j in range(4):
                                               y[i, j] = x_local[i, j]
    """
    level = _level_of(sch, loop, block)
    stage = level.stage
    read_buffer_index = buffer_position(sch, stage, "read_buffer_index", read_buffer_index, is_write=False)
    buffer = stage.buffer(read_buffer_index, is_write=False)
    cache = in_scope(buffer, storage_scope)
    reads = [read for read in stage.accesses.reads(buffer) if level.positions([read])]
    if not any(map(is_by(stage.block), reads)):
        raise BadArgumentError(f"{stage} lists {buffer.name} as read, but never reads it", "choose another buffer")
    first, *_, last = level.positions(reads) * 2
    for write in stage.accesses.writes(buffer):
        if any(first <= position <= last for position in level.positions([write])):
            cause = f"{describe(write)} writes {buffer.name} among the loads that would use the copy"
            raise DataflowError(cause, "choose a loop further in, or use cache_inplace")
    region = bound_accesses(reads, fixed_loops(level.site, cache))
    copy = _as_one_block(level, level.copy(buffer, cache, cache.name, region))
    level.commit(first, copy, redirect(reads, buffer, cache), [cache])
    return sch.new_block(stage.sref_of(copy))


@primitive("WriteAt", inputs=("loop", "block"), attrs=("write_buffer_index", "storage_scope"))
def write_at(
    sch: ScheduleCore, loop: LoopRV, block: BlockRV | str, write_buffer_index: BufferIndex, storage_scope: str
) -> BlockRV:
    """Make `block` write `<buffer>_<scope>`, and return a block that copies that out in each iteration of `loop`.

    Before:                        After sch.write_at(i, "y", 0, "local"):
        for i, j in T.grid(3, 4):      for i in range(3):
            y[i, j] = x[i, j]              for j in range(4):
                                               y_local[i, j] = x[i, j]
                                           y[i, 0:4] = y_local[i, 0:4]
    """
    level = _level_of(sch, loop, block)
    stage = level.stage
    write_buffer_index = buffer_position(sch, stage, "write_buffer_index", write_buffer_index, is_write=True)
    buffer = stage.buffer(write_buffer_index, is_write=True)
    cache, is_own = in_scope(buffer, storage_scope), is_by(stage.block)
    moved = [use for use in stage.accesses.of(buffer) if is_own(use)]
    others = [use for use in stage.accesses.of(buffer) if not is_own(use)]
    if not (writes := [use for use in moved if use.is_write]):
        raise BadArgumentError(f"{stage} lists {buffer.name} as written, but never writes it", "choose another buffer")
    own, box = level.positions(writes)[0], find_written_box(level, writes)
    if sch.state.enable_check:
        if rival := next((use for use in others if level.positions([use]) == [own]), None):
            cause = f"{describe(rival)} uses {buffer.name} before the copy could be made"
            raise DataflowError(cause, "choose a loop further in")
        check_cache_is_complete(stage, level, moved, others, box)
    copy = _as_one_block(
        level, level.copy(cache, buffer, cache.name, bound_accesses(writes, level.site.variables), box)
    )
    level.commit(own + 1, copy, redirect(moved, buffer, cache), [cache])
    return sch.new_block(stage.sref_of(copy))
