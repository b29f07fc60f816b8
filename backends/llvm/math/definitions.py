"""LLVM definitions of the math functions, on any number of lanes.

They are inlined vector code. The C library is called, lane by lane, only for `fmod` and for a vector that holds a huge
angle. A narrow float is computed in a wider one. Intrinsics need no declarations.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from loopwright.backends.llvm.math import algebraic, elementary, inverse
from loopwright.backends.llvm.math.lanes import Lanes, Writer
from loopwright.backends.targets.cpu import Target
from loopwright.ir.dtypes import computed_in
from loopwright.ir.expr import MATH_FUNCTIONS

_FORMULAS: dict[str, Callable[..., Lanes]] = {
    "exp": elementary.exp,
    "exp2": lambda x: elementary.exp(x, 2),
    "exp10": lambda x: elementary.exp(x, 10),
    "log": elementary.log,
    "log2": lambda x: elementary.log(x, 2),
    "log10": lambda x: elementary.log(x, 10),
    "log1p": elementary.log1p,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "tanh": elementary.tanh,
    "sigmoid": elementary.sigmoid,
    "erf": elementary.erf,
    "erfc": elementary.erfc,
    "sin": elementary.sin,
    "cos": elementary.cos,
    "tan": elementary.tan,
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "trunc": lambda x: x.intrinsic("trunc"),
    "round": lambda x: x.intrinsic("rint"),  # Without SSE4.1 it is a call, and musl has no roundeven.
    "pow": elementary.power,
    "fmod": lambda x, y: x % y,
    "expm1": elementary.expm1,
    "sinh": elementary.sinh,
    "cosh": elementary.cosh,
    "asin": inverse.asin,
    "acos": inverse.acos,
    "atan": inverse.atan,
    "atan2": inverse.atan2,
    "asinh": inverse.asinh,
    "acosh": inverse.acosh,
    "atanh": inverse.atanh,
    "hypot": algebraic.hypot,
    "cbrt": algebraic.cbrt,
    "ldexp": algebraic.ldexp,
    "nextafter": algebraic.nextafter,
    "copysign": lambda x, y: x.intrinsic("copysign", y),
    "popcount": lambda x: x.intrinsic("ctpop"),
    # The flag says that 0 has a defined result.
    "clz": lambda x: x.intrinsic("ctlz", Lanes(Writer(1, False), "bool", "false")),
    "ctz": lambda x: x.intrinsic("cttz", Lanes(Writer(1, False), "bool", "false")),
}
_TRIGONOMETRIC = ("sin", "cos", "tan")


def define_math(op: str, dtype: str, lanes: int, target: Target) -> tuple[str, dict[str, str]]:
    """The symbol, without "@", of `op` on `lanes` values of `dtype`, and the definitions that it needs by symbol."""
    definitions = math_definitions(op, dtype, lanes, target.has_fma, target.function_attributes)
    return definitions[0][0], dict(definitions)


@functools.lru_cache(maxsize=512)
def math_definitions(op: str, dtype: str, lanes: int, has_fma: bool, attributes: str) -> tuple[tuple[str, str], ...]:
    writer = Writer(lanes, has_fma)
    symbol = f"math.{op}.{writer.suffix_of(dtype)}"
    parameters = [Lanes(writer, dtype, f"%{name}") for name in "xy"[: MATH_FUNCTIONS.get(op, 1)]]
    wide = dtype if op == "nextafter" else computed_in(dtype)
    operands = [value if wide == dtype else value.convert("fpext", wide) for value in parameters]
    result = _FORMULAS[op](*operands)
    helpers = []
    if wide != dtype:
        result = result.convert("fptrunc", dtype)
    elif op in _TRIGONOMETRIC:
        result = _mend_huge_angles(result, parameters[0], f"{symbol}.huge")
        angle = Lanes(Writer(lanes, has_fma), dtype, "%x")
        helpers.append(_function(f"{symbol}.huge", [angle], angle.intrinsic(op), f"noinline cold {attributes}"))
    return _function(symbol, parameters, result, f"alwaysinline {attributes}"), *helpers


def _mend_huge_angles(result: Lanes, angle: Lanes, fallback: str) -> Lanes:
    """Only the huge lanes take the fallback's value, so that no lane's result depends on its neighbours."""
    writer = angle.writer
    is_huge = abs(angle) > elementary.TRIGONOMETRIC_LIMIT
    reduction = f"call i1 @llvm.vector.reduce.or.{writer.suffix_of('bool')}({is_huge})"
    has_huge = is_huge if writer.count == 1 else writer.emit("bool", reduction)
    writer.lines += [f"  br i1 {has_huge.name}, label %huge, label %usual", "usual:", f"  ret {result}", "huge:"]
    return result.replace(is_huge, angle.call(fallback))


def _function(symbol: str, parameters: list[Lanes], result: Lanes, attributes: str) -> tuple[str, str]:
    writer = result.writer
    head = (
        f"define internal {writer.type_of(result.dtype)} @{symbol}({', '.join(map(str, parameters))}) {attributes} {{"
    )
    return symbol, "\n".join([head, *writer.lines, f"  ret {result}", "}"])
