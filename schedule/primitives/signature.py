"""Changing what a block declares about itself: the order of its iterators, and its lists of reads and writes.

No analysis trusts those lists, so none of these steps can change a result. The lists do number the block's buffers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import attrs

from loopwright.ir.analysis.regions import block_reads, block_writes
from loopwright.ir.stmt import Block, Region
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.errors import BadArgumentError
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.primitive import primitive
from loopwright.schedule.stage import Stage


@primitive("ReorderBlockIterVar", inputs=("block", "new_order"))
def reorder_block_iter_var(sch: ScheduleCore, block: BlockRV | str, new_order: Sequence[int]) -> None:
    """Make iterator `new_order[k]` of `block` its iterator k. The loops stay; those that compute_at makes follow it."""
    stage = Stage(sch.state, sch.block_sref(block))
    old = stage.block
    if sorted(new_order) != list(range(len(old.iters))):
        cause = f"{list(new_order[:64])} is not an order of the {len(old.iters)} iterators of {stage}"
        raise BadArgumentError(cause, "list each position once, counting from 0")
    iters, bindings = tuple(old.iters[at] for at in new_order), tuple(old.bindings[at] for at in new_order)
    sch.state.replace(stage.sref, attrs.evolve(old, iters=iters, bindings=bindings))


def _regions(block: Block, is_write: bool) -> tuple[Region, ...]:
    return block_writes(block) if is_write else block_reads(block)


def _declaring(block: Block, is_write: bool, regions: Sequence[Region]) -> Block:
    return attrs.evolve(block, writes=tuple(regions)) if is_write else attrs.evolve(block, reads=tuple(regions))


@primitive("UnsafeHideBufferAccess", inputs=("block", "buf_type", "buf_index_array"))
def unsafe_hide_buffer_access(
    sch: ScheduleCore, block: BlockRV | str, buf_type: Literal["read", "write"], buf_index_array: Sequence[int]
) -> None:
    """Delete entries from the list of reads or of writes of `block`, which renumbers the others.

    It is safe here: legality and lowering see the accesses in the body, hidden or not.
    """
    stage, is_write = Stage(sch.state, sch.block_sref(block)), buf_type == "write"
    for index in buf_index_array:
        stage.buffer(index, is_write)
    kept = [region for at, region in enumerate(_regions(stage.block, is_write)) if at not in buf_index_array]
    sch.state.replace(stage.sref, _declaring(stage.block, is_write, kept))
