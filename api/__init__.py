"""Schedule loop programs, keep the traces, and compile them to fast kernels."""

import sys
from typing import TYPE_CHECKING

if sys.platform == "win32":
    raise ImportError(
        "loopwright runs on Linux and macOS. On Windows, install it inside WSL: run `wsl --install` first"
    )

from loopwright import models, tuning, tvm
from loopwright.auto_scheduling import auto_schedule
from loopwright.backends.kernel import Kernel
from loopwright.backends.targets.cpu import Target
from loopwright.backends.targets.parser import parse_target
from loopwright.building import build
from loopwright.ir import strides
from loopwright.ir.builders import ops, te
from loopwright.ir.builders.decorators import I, T
from loopwright.ir.errors import (
    ArgumentError,
    BuildError,
    KernelError,
    LoopwrightError,
    ParseError,
    PerformanceWarning,
    ScheduleError,
    TraceError,
)
from loopwright.ir.interpreter import interpret
from loopwright.ir.lazy import load_later
from loopwright.ir.maps.index_map import IndexMap
from loopwright.ir.maps.parameter_layouts import from_layout, to_layout
from loopwright.ir.stmt import IRModule, PrimFunc
from loopwright.ir.text.parser import parse
from loopwright.moved import forward_moved_modules
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import Refusal
from loopwright.schedule.handles import BlockRV, ExprRV, LoopRV
from loopwright.schedule.intrinsics.registry import TensorIntrin
from loopwright.schedule.schedule import Schedule
from loopwright.schedule.state.state import ScheduleState
from loopwright.trace.replay import AdaptationWarning
from loopwright.trace.trace import Trace
from loopwright.tuning.errors import DatabaseError, TuningError, TuningWarning
from loopwright.tuning_entry import tune
from loopwright.tvm.aliases import attach_aliases
from loopwright.tvm.equality import assert_structural_equal, structural_equal

if TYPE_CHECKING:
    from loopwright.jitting.function import JitFunction, jit
    from loopwright.replaying import MetaScheduleDatabase, replay
    from loopwright.verifying import VerificationError, verify

attach_aliases()
forward_moved_modules()

__version__ = "0.1.0"

__all__ = [
    "AdaptationWarning",
    "ArgumentError",
    "BlockRV",
    "BuildError",
    "DatabaseError",
    "ExprRV",
    "I",
    "IRModule",
    "IndexMap",
    "JitFunction",
    "Kernel",
    "KernelError",
    "LoopRV",
    "LoopwrightError",
    "MetaScheduleDatabase",
    "ParseError",
    "PerformanceWarning",
    "PrimFunc",
    "Refusal",
    "Schedule",
    "ScheduleError",
    "ScheduleState",
    "T",
    "Target",
    "TensorIntrin",
    "Trace",
    "TraceError",
    "TuningError",
    "TuningWarning",
    "VerificationError",
    "__version__",
    "assert_structural_equal",
    "auto_schedule",
    "build",
    "from_layout",
    "interpret",
    "jit",
    "models",
    "ops",
    "parse",
    "parse_target",
    "primitive",
    "replay",
    "strides",
    "structural_equal",
    "te",
    "to_layout",
    "tune",
    "tuning",
    "tvm",
    "verify",
]

#: These load on first use, with the runtime and the file readers behind them.
_NAMES_BY_MODULE = {
    "jitting.function": ("JitFunction", "jit"),
    "replaying": ("MetaScheduleDatabase", "replay"),
    "verifying": ("VerificationError", "verify"),
}
__getattr__, __dir__ = load_later(globals(), _NAMES_BY_MODULE)
