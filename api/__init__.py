"""Schedule loop programs, keep the traces, and compile them to fast kernels."""

from loopwright.backends.build import build
from loopwright.backends.kernel import Kernel
from loopwright.ir import strides
from loopwright.ir.builders import ops, te
from loopwright.ir.builders.decorators import I, T
from loopwright.ir.errors import (
    ArgumentError,
    BuildError,
    KernelError,
    LoopwrightError,
    ParseError,
    ScheduleError,
    TraceError,
)
from loopwright.ir.interpreter import interpret
from loopwright.ir.stmt import IRModule, PrimFunc
from loopwright.ir.text.parser import parse

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "BuildError",
    "I",
    "IRModule",
    "Kernel",
    "KernelError",
    "LoopwrightError",
    "ParseError",
    "PrimFunc",
    "ScheduleError",
    "T",
    "TraceError",
    "__version__",
    "build",
    "interpret",
    "ops",
    "parse",
    "strides",
    "te",
]
