"""Annotations on loops and blocks, and the storage of buffers."""

from __future__ import annotations

from typing import Any

import attrs

from loopwright.ir.expr import Buffer
from loopwright.ir.stmt import Block
from loopwright.ir.transform.map_accesses import map_accesses
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import BadArgumentError, StructureError, UnknownNameError
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.legality.concurrency import check_changed_loops
from loopwright.schedule.rewrite.copies import in_scope
from loopwright.schedule.rewrite.mapping import buffer_position
from loopwright.schedule.rewrite.scoped_block import ScopedBlock, rewrite_users
from loopwright.trace.map_types import BufferIndex

ALIGNMENT_KEY = "buffer_dim_align"
MAX_ALIGNMENT = 2**20


@primitive("Annotate", inputs=("block_or_loop", "ann_val"), attrs=("ann_key",))
def annotate(sch: ScheduleCore, block_or_loop: BlockRV | LoopRV | str, ann_key: str, ann_val: Any) -> None:
    """Attach `ann_val`, which may be a sampled integer, under `ann_key`. A key that is there keeps its old value.

    Before:                        After sch.annotate(i, "note", 4):
        for i in range(6):             for i in T.serial(6, annotations={"note": 4}):
            y[i] = 2 * x[i]                y[i] = 2 * x[i]
    """
    sref = sch.any_sref(block_or_loop)
    stmt, value = sch.state.stmt(sref), sch.plain_value(ann_val)
    if ann_key not in stmt.annotations:
        sch.state.replace(sref, attrs.evolve(stmt, annotations={**stmt.annotations, ann_key: value}))


@primitive("Unannotate", inputs=("block_or_loop",), attrs=("ann_key",))
def unannotate(sch: ScheduleCore, block_or_loop: BlockRV | LoopRV | str, ann_key: str) -> None:
    """Remove the annotation `ann_key`, which must be there."""
    sref = sch.any_sref(block_or_loop)
    stmt = sch.state.stmt(sref)
    if ann_key not in stmt.annotations:
        way_out = f"pass one of {', '.join(stmt.annotations)}" if stmt.annotations else "leave this step out"
        raise UnknownNameError(f"{sref.name} has no annotation {ann_key[:200]!r}", way_out)
    rest = {key: value for key, value in stmt.annotations.items() if key != ann_key}
    sch.state.replace(sref, attrs.evolve(stmt, annotations=rest))


def find_owner(stage: ScopedBlock, buffer: Buffer) -> Block:
    """The block that allocates a buffer which the stage uses. Refused for a parameter."""
    for stmt in stage.state.ancestors(stage.sref):
        if isinstance(stmt, Block) and buffer in stmt.allocations:
            return stmt
    raise StructureError(
        f"{buffer.name} is a parameter, whose storage the caller owns", "cache_write it, and change the cache"
    )


@primitive("StorageAlign", inputs=("block",), attrs=("buffer_index", "axis", "factor", "offset"))
def storage_align(
    sch: ScheduleCore, block: BlockRV | str, buffer_index: BufferIndex, axis: int, factor: int, offset: int
) -> None:
    """Pad a temporary that `block` writes, so that the stride of `axis`, in elements, is `offset` modulo `factor`."""
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    buffer_index = buffer_position(sch, stage, "buffer_index", buffer_index, is_write=True)
    buffer = stage.buffer(buffer_index, is_write=True)
    find_owner(stage, buffer)
    rank = len(buffer.shape)
    if not -rank <= axis < rank:
        raise BadArgumentError(
            f"{buffer.name} has {rank} axes, and no axis {axis}", "count axes from 0, or from -1 backwards"
        )
    if not 1 <= factor <= MAX_ALIGNMENT:
        raise BadArgumentError(f"the factor is {factor}", f"pass one from 1 to {MAX_ALIGNMENT}")
    old = stage.block.annotations.get(ALIGNMENT_KEY, [])
    if not isinstance(old, list | tuple) or not all(isinstance(row, list | tuple) for row in old):
        raise StructureError(f"the annotation {ALIGNMENT_KEY} of {stage} is not a list of lists", "unannotate it first")
    rows = [row for row in old if list(row[:2]) != [buffer_index, axis % rank]]
    rows.append([buffer_index, axis % rank, factor, offset % factor])
    sch.state.replace(
        stage.sref, attrs.evolve(stage.block, annotations={**stage.block.annotations, ALIGNMENT_KEY: rows})
    )


@primitive("SetScope", inputs=("block",), attrs=("buffer_index", "storage_scope"))
def set_scope(sch: ScheduleCore, block: BlockRV | str, buffer_index: BufferIndex, storage_scope: str) -> None:
    """Move a temporary that `block` writes to another storage scope, and rename it `<buffer>_<scope>`.

    Before:                        After sch.set_scope("t", 0, "local"):
        for i in range(6):             for i in range(6):
            t[i] = 2 * x[i]                t_local[i] = 2 * x[i]
            y[i] = t[i] + 1                y[i] = t_local[i] + 1
    """
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    buffer_index = buffer_position(sch, stage, "buffer_index", buffer_index, is_write=True)
    buffer = stage.buffer(buffer_index, is_write=True)
    moved = in_scope(buffer, storage_scope)
    if buffer.scope != storage_scope:
        owner, before = find_owner(stage, buffer), sch.state.function(stage.sref)
        changed = rewrite_users(owner, buffer, moved, lambda stmt: map_accesses(stmt, buffers={buffer: moved}))
        sch.state.replace(stage.sref_of(owner), changed)
        check_changed_loops(sch.state, stage.sref.function, before)
