"""What each operator means, on Python numbers. A float is held as the double that equals it."""

from __future__ import annotations

import array
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from loopwright.ir.dtypes import BITS, integer_limits, is_float, load_types
from loopwright.ir.operators import round_float

Unary = Callable[[Any], Any]
Dyadic = Callable[[Any, Any], Any]


def _truncated_quotient(a: int, b: int) -> int:
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _minimum(a: float, b: float) -> float:
    return a if a < b or a != a or (a == b and math.copysign(1, a) < 0) else b


def _maximum(a: float, b: float) -> float:
    return a if a > b or a != a or (a == b and math.copysign(1, a) > 0) else b


def _total(quick: Callable[..., float], ieee: Callable[..., Any]) -> Callable[..., float]:
    """`quick`, with NumPy's answer where Python raises instead of giving inf or NaN."""

    def function(*args: float) -> float:
        try:
            return quick(*args)
        except (ArithmeticError, ValueError):
            with np.errstate(all="ignore"):
                return float(ieee(*args))

    return function


def _whole(rounding: Callable[[float], int]) -> Unary:
    return lambda x: math.copysign(rounding(x), x) if math.isfinite(x) else x


_divide, _exp, _sqrt = _total(operator.truediv, np.divide), _total(math.exp, np.exp), _total(math.sqrt, np.sqrt)
_ldexp = _total(math.ldexp, np.ldexp)

COMPARE: dict[str, Dyadic] = {
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq, "!=": operator.ne}
}
ON_INTEGERS: dict[str, Dyadic] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "min": min, "max": max},
    **{"&": operator.and_, "|": operator.or_, "^": operator.xor},
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "truncdiv": _truncated_quotient,
    "truncmod": lambda a, b: a - _truncated_quotient(a, b) * b if b else 0,
    "<<": lambda a, b: a << (b if 0 <= b < 64 else 64),
    ">>": lambda a, b: a >> (b if 0 <= b < 64 else 64),
}
ON_FLOATS: dict[str, Dyadic] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": _divide, "min": _minimum, "max": _maximum},
    "//": _total(operator.floordiv, np.floor_divide),
    "%": _total(operator.mod, np.remainder),
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"neg": operator.neg, "abs": abs, "not": operator.not_, "~": operator.invert, "isnan": math.isnan},
    **{
        name: _total(getattr(math, name), getattr(np, name))
        for name in ("exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "tanh", "sin", "cos", "tan", "fmod")
    },
    **{name: _total(getattr(math, name), getattr(np, name)) for name in ("sinh", "cosh", "expm1", "hypot", "copysign")},
    **{
        f"a{name}": _total(getattr(math, f"a{name}"), getattr(np, f"arc{name}"))
        for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
    "cbrt": lambda x: float(np.cbrt(np.longdouble(x))),  # In a double, the C library misses the roots of some cubes.
    "ldexp": lambda x, n: n if n != n else _ldexp(x, int(min(max(n, -4096), 4096))),
    **{"floor": _whole(math.floor), "ceil": _whole(math.ceil), "trunc": _whole(math.trunc), "round": _whole(round)},
    "erf": math.erf,
    "erfc": math.erfc,
    "pow": _total(math.pow, np.power),
    "exp10": functools.partial(_total(math.pow, np.power), 10.0),
    "rsqrt": lambda x: _divide(1.0, _sqrt(x)),
    "sigmoid": lambda x: 1 / (1 + _exp(-x)) if x >= 0 else _exp(x) / (1 + _exp(x)),
}


def _integer_power(base: int, exponent: int) -> int:
    if exponent < 0:
        return base ** (exponent % 2) if abs(base) == 1 else 0
    return pow(base, exponent, 1 << 64)


def function_of(op: str, source: str, dtype: str) -> Callable[..., Any]:
    """The meaning of a `Call` from operands of type `source` to `dtype`, before its result is narrowed."""
    bits = BITS[source]
    load_types(source, dtype)
    if op == "reinterpret":
        return lambda x: np.array(x, source).view(dtype).item()
    if op == "nextafter":
        return np.errstate(all="ignore")(
            lambda x, y: np.nextafter(np.array(x, dtype), np.array(y, dtype)).item() if x != y else y
        )
    on_integers: dict[str, Callable[..., int]] = {
        "pow": _integer_power,
        "popcount": lambda x: (x % (1 << bits)).bit_count(),
        "clz": lambda x: bits - (x % (1 << bits)).bit_length(),
        "ctz": lambda x: (x & -x).bit_length() - 1 if x else bits,
    }
    return on_integers[op] if op in on_integers and not is_float(source) else FUNCTIONS[op]


def narrowing(dtype: str) -> Unary:
    """The function that rounds a float, or wraps an integer, to `dtype`. It is not for use by several threads."""
    if dtype == "float32":
        cell = array.array("f", [0.0])

        def to_single(value: float) -> float:
            cell[0] = value
            return cell[0]

        return to_single
    if dtype in ("float64", "bool"):
        return float if dtype == "float64" else bool
    if is_float(dtype):
        return lambda value: round_float(value, dtype)
    low, high = integer_limits(dtype)
    mask = (1 << BITS[dtype]) - 1
    return lambda value: value if low <= value <= high else ((value - low) & mask) + low


def conversion(source: str, dtype: str) -> Unary:
    """The meaning of `Cast`."""
    narrow = narrowing(dtype)
    if is_float(source) and not is_float(dtype) and dtype != "bool":
        low, high = integer_limits(dtype)
        return lambda value: 0 if value != value else low if value <= low else high if value >= high else int(value)
    if is_float(dtype) and BITS[dtype] < 64 and not is_float(source):
        return lambda value: narrow(_round_to_odd(value))
    return narrow


def _round_to_odd(value: int) -> int:
    """`value` cut to a double's precision so that rounding it again, to a narrower float, gives the nearest one."""
    extra = abs(value).bit_length() - 53
    if extra <= 0:
        return value
    kept = abs(value) >> extra
    return (kept | (kept << extra != abs(value))) << extra if value > 0 else -_round_to_odd(-value)
