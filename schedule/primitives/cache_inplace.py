"""Letting a block that updates a buffer work on a copy of it."""

from __future__ import annotations

from loopwright.ir.analysis.accesses import Access
from loopwright.ir.analysis.boxes import bound_accesses
from loopwright.ir.analysis.dependence import find_inplace_updates, find_meeting_operand
from loopwright.ir.analysis.iterations.sites import shared_depth
from loopwright.ir.expr import Load
from loopwright.ir.outline.sequences import statement_at, with_replaced
from loopwright.ir.stmt import Stmt, Store, sequence
from loopwright.ir.visit import replace_statements
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import BadArgumentError, DataflowError, StructureError
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.legality.dataflow import describe, is_by
from loopwright.schedule.legality.instances import check_inits_stay_inside
from loopwright.schedule.rewrite.copies import Level, find_block, in_scope, redirect, redirect_element
from loopwright.schedule.rewrite.mapping import buffer_position
from loopwright.schedule.rewrite.scoped_block import ScopedBlock, edit, path_to
from loopwright.trace.map_types import BufferIndex


@primitive("CacheInplace", inputs=("block",), attrs=("read_buffer_index", "storage_scope"))
def cache_inplace(
    sch: ScheduleCore, block: BlockRV | str, read_buffer_index: BufferIndex, storage_scope: str
) -> list[BlockRV]:
    """Make `block`, which reads and writes a buffer, update `<buffer>_<scope>`. Return the blocks that copy in and out.

    Before:                        After sch.cache_inplace("y", 0, "local"):
        for i in range(6):             for ax0 in range(6):
            y[i] = 2 * y[i]                y_local[ax0] = y[ax0]
                                       for i in range(6):
                                           y_local[i] = 2 * y_local[i]
                                       for ax0 in range(6):
                                           y[ax0] = y_local[ax0]
    """
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    read_buffer_index = buffer_position(sch, stage, "read_buffer_index", read_buffer_index, is_write=False)
    own, others = _uses(stage, read_buffer_index)
    level = Level.of(stage, stage.site, max((shared_depth(stage.site, use.site) for use in others), default=0))
    if level.positions(own)[0] in level.positions(others):
        cause = f"another use of {own[0].buffer.name} shares a condition with {stage}"
        raise DataflowError(cause, "cache a block outside it")
    return _copy_in_and_out(sch, level, own, storage_scope)


@primitive("CacheInplaceAt", inputs=("loop", "block"), attrs=("read_buffer_index", "storage_scope"))
def cache_inplace_at(
    sch: ScheduleCore, loop: LoopRV, block: BlockRV | str, read_buffer_index: BufferIndex, storage_scope: str
) -> list[BlockRV]:
    """Like `cache_inplace`, with both copies made in each iteration of `loop`, of what that iteration touches.

    This gives a tile of accumulators to a reduction that has no init, or that is cut into several passes. In one
    such as `x[i] -= L[i, j] * x[j]`, only the accumulators are copied, if the iteration's other loads never meet them.

    Before:                        After sch.cache_inplace_at(i, "y", 0, "local"):
        for i, k in T.grid(6, 8):      for i in range(6):
            y[i] += x[i, k]                y_local[i] = y[i]
                                           for k in range(8):
                                               y_local[i] += x[i, k]
                                           y[i] = y_local[i]
    """
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    read_buffer_index = buffer_position(sch, stage, "read_buffer_index", read_buffer_index, is_write=False)
    target = stage.loop_in_scope(sch.loop_sref(loop))
    if target not in stage.site.path:
        raise StructureError(f"loop {target.var.name} is not around {stage}", "pass one of get_loops(block)")
    own, others = _uses(stage, read_buffer_index)
    level = Level(stage, target)
    if rival := next((use for use in others if level.positions([use]) == level.positions(own[:1])), None):
        cause = f"{describe(rival)} uses {rival.buffer.name} between the two copies"
        raise DataflowError(cause, "choose a loop further in, or distribute the loops that the two share")
    check_inits_stay_inside(stage.accesses, own, level.site)
    updates = find_inplace_updates(own) if isinstance(stage.block.body, Store) and stage.block.init is None else []
    operands = [use for use in own if use not in updates]
    if updates and operands and not find_meeting_operand(operands, updates, len(level.site.loops)):
        return _copy_in_and_out(sch, level, updates, storage_scope, is_accumulator=True)
    return _copy_in_and_out(sch, level, own, storage_scope)


def _uses(stage: ScopedBlock, read_buffer_index: int) -> tuple[list[Access], list[Access]]:
    """The block's own accesses to a buffer that it updates, and the others in its scope."""
    buffer, is_own = stage.buffer(read_buffer_index, is_write=False), is_by(stage.block)
    uses = stage.accesses.of(buffer)
    own = list(filter(is_own, uses))
    if not any(use.is_write for use in own):
        raise BadArgumentError(f"{stage} does not write {buffer.name}", "use cache_read")
    return own, [use for use in uses if not is_own(use)]


def _copy_in_and_out(
    sch: ScheduleCore, level: Level, own: list[Access], storage_scope: str, is_accumulator: bool = False
) -> list[BlockRV]:
    stage, buffer, position = level.stage, own[0].buffer, level.positions(own)[0]
    cache = in_scope(buffer, storage_scope)
    # Both copies take the same region, so an element that the block leaves alone gets its own value back.
    region = bound_accesses(own, level.site.variables)
    copies = [level.copy(source, target, cache.name, region) for source, target in ((buffer, cache), (cache, buffer))]
    old = statement_at(level.body, position)
    if is_accumulator:
        store = stage.block.body
        assert isinstance(store, Store)
        changed: dict[Stmt, Stmt] = {
            stage.block: redirect_element(stage.block, Load(buffer, store.indices), cache, stores=True)
        }
    else:
        changed = redirect(own, buffer, cache)
    updated = replace_statements(old, changed)
    body = with_replaced(level.body, {old: sequence((copies[0], updated, copies[1]))})
    if level.loop is not None:
        body = edit(stage.root.body, [(path_to(level.site, level.loop), level.loop.with_body(body))])
    stage.commit(body, [cache])
    return [sch.new_block(stage.sref_of(find_block(copy))) for copy in copies]
