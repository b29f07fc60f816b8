"""`tvm.tir`, which later releases split into `tvm.tirx` and `tvm.s_tir`."""

from __future__ import annotations

import sys
from typing import Any

from loopwright import building
from loopwright.backends.kernel import Kernel
from loopwright.ir import expr, stmt
from loopwright.ir.builders import te
from loopwright.ir.builders.values import Value, converted, type_name
from loopwright.ir.errors import ScheduleError
from loopwright.ir.expr import Buffer, Var
from loopwright.ir.maps.index_map import IndexMap
from loopwright.ir.stmt import Block, For, ForKind, IRModule, PrimFunc
from loopwright.schedule.handles import BlockRV, ExprRV, LoopRV
from loopwright.schedule.intrinsics.registry import TensorIntrin
from loopwright.schedule.schedule import Schedule
from loopwright.schedule.state.state import ScheduleState
from loopwright.trace.trace import Trace
from loopwright.tvm.arithmetic import IntImm
from loopwright.tvm.target import Target

SBlock, SBlockRV, IterVar = Block, BlockRV, stmt.BlockIter
BufferLoad, BufferStore, SeqStmt, IfThenElse, PrimExpr = expr.Load, stmt.Store, stmt.Seq, stmt.If, expr.Expr
const, if_then_else, Select, all, any = te.const, te.if_then_else, te.select, te.all, te.any
#: `tvm.tir.schedule` has the same names.
schedule = sys.modules[__name__]

__all__ = [
    "Block", "BlockRV", "Buffer", "BufferLoad", "BufferStore", "Cast", "ExprRV", "For", "ForKind", "IfThenElse",
    "IndexMap", "IntImm", "IterVar", "LoopRV", "PrimExpr", "PrimFunc", "SBlock", "SBlockRV", "Schedule",
    "ScheduleError", "ScheduleState", "Select", "SeqStmt", "TensorIntrin", "Trace", "Var", "all", "any", "build",
    "const", "if_then_else",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """The functions on expressions, such as `tir.exp` and `tir.floordiv`, are those of `te`."""
    if name not in te.__all__:
        raise AttributeError(f"loopwright's tvm.tir has no {name}")
    return getattr(te, name)


def Cast(dtype: Any, value: Any) -> Value:
    return converted(value, type_name(dtype))


def build(mod: Schedule | PrimFunc | IRModule, target: Any = None) -> Kernel:
    """`loopwright.build`, with TVM's keywords and targets."""
    return building.build(mod, Target("llvm" if target is None else target))
