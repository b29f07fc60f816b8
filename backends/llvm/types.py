"""How LLVM spells the element types and their constants."""

from __future__ import annotations

import functools
import struct
from typing import Any

from loopwright.backends.microops.nodes import POINTER
from loopwright.ir.dtypes import BITS, is_float
from loopwright.ir.operators import round_float

#: For each float: its type, and its name in an intrinsic's. A bfloat16 is only moved, so LLVM sees its bits.
_FLOATS = {
    "float16": ("half", "f16"),
    "bfloat16": ("i16", "i16"),
    "float32": ("float", "f32"),
    "float64": ("double", "f64"),
}


@functools.cache
def type_text(dtype: str, lanes: int = 1) -> str:
    element = "ptr" if dtype == POINTER else _FLOATS[dtype][0] if is_float(dtype) else f"i{BITS[dtype]}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_suffix(dtype: str, lanes: int) -> str:
    """How an intrinsic's name spells a type."""
    element = "p0" if dtype == POINTER else _FLOATS[dtype][1] if is_float(dtype) else f"i{BITS[dtype]}"
    return element if lanes == 1 else f"v{lanes}{element}"


def literal(value: Any, dtype: str) -> str:
    """A float of one of LLVM's types is written as the double that equals it."""
    if dtype == "bool":
        return "true" if value else "false"
    if not is_float(dtype):
        return str(int(value))
    if dtype == "bfloat16":
        return str(int.from_bytes(struct.pack(">f", round_float(value, dtype))[:2]))
    return "0x" + struct.pack(">d", round_float(value, dtype)).hex().upper()
