"""The functions of C's math library, of Python's `math` and of NumPy that a program may name.

Each stands for our own function of the same meaning. No name is ever looked up in a library.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence

from loopwright.ir.dtypes import is_float
from loopwright.ir.errors import ParseError, brief
from loopwright.ir.expr import MATH_FUNCTIONS, Cast, Expr
from loopwright.ir.functions import FUNCTIONS, count_bits, power
from loopwright.ir.operators import Operand, as_expr, binary, call, cast, select

_Function = tuple[int, Callable[..., Expr]]


def _ours(*names: str) -> dict[str, _Function]:
    return {name: (len(FUNCTIONS[name][0]), FUNCTIONS[name][1]) for name in names}


def _round_half_away(value: Expr) -> Expr:
    value = Cast(value.dtype, value)  # A product must not fuse with the subtraction.
    whole = call("trunc", value)
    is_far = binary(">=", call("abs", binary("-", value, whole)), 0.5)
    return select(is_far, binary("+", whole, call("copysign", 1.0, value)), whole)


def _extreme_number(op: str, a: Operand, b: Operand) -> Expr:
    """A minimum or a maximum that ignores NaN."""
    return select(binary("!=", a, a), b, select(binary("!=", b, b), a, binary(op, a, b)))


_EXTREMES: dict[str, _Function] = {f"f{op}": (2, functools.partial(_extreme_number, op)) for op in ("min", "max")}
#: By the name of the float64 function. An "f" after it names the float32 one.
_LIBM: dict[str, _Function] = {
    **_ours(*(name for name in MATH_FUNCTIONS if name not in ("rsqrt", "sigmoid")), "fabs", "rint", "nearbyint"),
    **_EXTREMES,
    "round": (1, _round_half_away),
    "fdim": (2, lambda a, b: select(binary("<=", a, b), 0.0, binary("-", a, b))),
}


def _checked(name: str, function: _Function, operands: Sequence[Operand]) -> Callable[..., Expr]:
    count, constructor = function
    if len(operands) != count:
        raise ParseError(f"{name} takes {count} argument{'s' * (count > 1)} here, not {len(operands)}")
    return constructor


def call_libm(name: object, given: Iterable[Operand]) -> Expr:
    """The value of the C function, in the type that C gives it."""
    if not isinstance(name, str) or not {name, name.removesuffix("f")} & _LIBM.keys():
        raise ParseError(
            f"{brief(name)} is not an external function that a program may call; write its work as loops. "
            f"These of C's math library are allowed, also with an f for float32: {', '.join(sorted(_LIBM))}"
        )
    operands = list(given)
    function, dtype = (_LIBM[name], "float64") if name in _LIBM else (_LIBM[name[:-1]], "float32")
    return _checked(name, function, operands)(*(cast(dtype, each) for each in operands))


def _on_floats(function: _Function) -> _Function:
    """Python and NumPy compute with an integer in float64, unless a float stands beside it."""

    def convert(*operands: Operand) -> Expr:
        if any(isinstance(each, Expr) and is_float(each.dtype) for each in operands):
            return function[1](*operands)
        return function[1](*(cast("float64", each) for each in operands))

    return function[0], convert


def _to_integer(op: str) -> _Function:
    return 1, lambda value: cast("int64", call(op, value)) if is_float(value.dtype) else value


_IN_BOTH = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt", "hypot", "fabs", "copysign", "ldexp"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("nextafter", "isnan", "isinf", "isfinite"),
)
_ANGLES: dict[str, _Function] = {
    "radians": _on_floats((1, lambda value: binary("*", value, math.pi / 180))),
    "degrees": _on_floats((1, lambda value: binary("*", value, 180 / math.pi))),
}
_MATH: dict[str, _Function] = {
    **{name: _on_floats(function) for name, function in _ours(*_IN_BOTH, "erf", "erfc", "pow", "fmod").items()},
    **{op: _to_integer(op) for op in ("floor", "ceil", "trunc")},
    **_ANGLES,
}
_NUMPY: dict[str, _Function] = {
    **{
        name: _on_floats(function)
        for name, function in _ours(*_IN_BOTH, *(x for x in FUNCTIONS if x[:3] == "arc"), "logaddexp", "rint").items()
    },
    **_ours("floor", "ceil", "trunc", "round", "abs", "absolute", "sign", "signbit", "power", "pow"),
    **{f"{op}imum": (2, functools.partial(binary, op)) for op in ("min", "max")},
    **_EXTREMES,
    **_ANGLES,
    "fmod": (2, functools.partial(binary, "truncmod")),
    **{"deg2rad": _ANGLES["radians"], "rad2deg": _ANGLES["degrees"]},
    "bitwise_count": (1, lambda value: cast("uint8", count_bits("popcount", call("abs", value)))),
    "square": (1, lambda value: power(value, 2)),
    "where": (3, lambda test, a, b: select(cast("bool", test), a, b)),
    "clip": (3, lambda value, low, high: binary("min", binary("max", value, low), high)),
}
#: By the names under which a program calls them.
PYTHON_FUNCTIONS: dict[str, _Function] = {
    **{f"math.{name}": function for name, function in _MATH.items()},
    **{f"{module}.{name}": function for module in ("np", "numpy") for name, function in _NUMPY.items()},
    "round": _to_integer("round"),
}


def call_python(name: str, operands: Sequence[Operand]) -> Operand:
    """The value of one of `PYTHON_FUNCTIONS`. On bare numbers, all but NumPy's give a bare number."""
    constructor = _checked(name, PYTHON_FUNCTIONS[name], operands)
    if any(isinstance(each, Expr) for each in operands):
        return constructor(*operands)
    if name.startswith(("np.", "numpy.")):
        return constructor(*(as_expr(each, "float64" if isinstance(each, float) else "int64") for each in operands))
    function: Callable[..., float] = round if name == "round" else getattr(math, name.removeprefix("math."))
    try:
        return function(*operands)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ParseError(f"cannot compute this constant: {error}") from None
