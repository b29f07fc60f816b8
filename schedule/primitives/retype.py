"""Changing the element type of a temporary: the one step that may change a program's results, and says so."""

from __future__ import annotations

import attrs

from loopwright.ir.dtypes import BITS, integer_limits, is_integer
from loopwright.ir.expr import Buffer, Cast, Expr, Load
from loopwright.ir.stmt import Stmt, Store
from loopwright.ir.transform.map_accesses import map_accesses
from loopwright.ir.visit import map_expressions, rewrite_expr
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import BadArgumentError
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.legality.concurrency import check_changed_loops
from loopwright.schedule.primitives.annotate import find_owner
from loopwright.schedule.rewrite.mapping import buffer_position
from loopwright.schedule.rewrite.scoped_block import ScopedBlock, rewrite_users
from loopwright.trace.map_types import BufferIndex


@primitive("UnsafeSetDType", inputs=("block",), attrs=("buffer_index", "dtype"))
def unsafe_set_dtype(sch: ScheduleCore, block: BlockRV | str, buffer_index: BufferIndex, dtype: str) -> None:
    """Store a temporary that `block` writes as `dtype`, with a cast at each store and each load.

    This changes the results, unless `dtype` holds every value that is stored.

    Before:                        After sch.unsafe_set_dtype("t", 0, "float16"):
        for i in range(6):             for i in range(6):
            t[i] = 2 * x[i]                t[i] = T.float16(2 * x[i])
            y[i] = t[i] + 1                y[i] = T.float32(t[i]) + 1
    """
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    buffer_index = buffer_position(sch, stage, "buffer_index", buffer_index, is_write=True)
    old = stage.buffer(buffer_index, is_write=True)
    if dtype not in BITS:
        raise BadArgumentError(f"{dtype[:80]!r} is not an element type", f"use one of {', '.join(BITS)}")
    owner, before = find_owner(stage, old), sch.state.function(stage.sref)
    if dtype != old.dtype:
        new = attrs.evolve(old, dtype=dtype)
        changed = rewrite_users(owner, old, new, lambda stmt: _store_as(stmt, old, new))
        sch.state.replace(stage.sref_of(owner), changed)
        check_changed_loops(sch.state, stage.sref.function, before)


def _holds_all(wide: str, narrow: str) -> bool:
    if not is_integer(wide) or not is_integer(narrow):
        return False
    (lowest, highest), (low, high) = integer_limits(wide), integer_limits(narrow)
    return lowest <= low and high <= highest


def _store_as(stmt: Stmt, old: Buffer, new: Buffer) -> Stmt:
    def on_load(load: Load) -> Expr:
        return Cast(old.dtype, Load(new, load.indices)) if load.buffer is old else load

    def on_store(store: Store) -> Store:
        return Store(new, store.indices, Cast(new.dtype, store.value)) if store.buffer is old else store

    def skip_narrowing(expr: Expr) -> Expr:
        match expr:
            case Cast(value=Cast(value=Load() as load) as inner) if load.buffer is new and inner.dtype == old.dtype:
                return load if expr.dtype == new.dtype else Cast(expr.dtype, load)
        return expr

    changed = map_accesses(stmt, on_load, on_store, buffers={old: new})
    if not _holds_all(new.dtype, old.dtype):
        return changed
    return map_expressions(changed, lambda expr: rewrite_expr(expr, skip_narrowing))
