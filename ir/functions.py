"""The functions that programs call by name, as `T.name(...)` and as `te.name(...)`.

Some are one `Call`. The others are written out in simpler nodes, so that nothing after this file needs to know them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from loopwright.ir.dtypes import BITS, is_float, is_integer, is_unsigned
from loopwright.ir.errors import ParseError
from loopwright.ir.expr import BIT_COUNTS, MATH_FUNCTIONS, Call, Cast, Expr, find_constant
from loopwright.ir.literals import default_float, keeps_untyped
from loopwright.ir.operators import Operand, as_expr, binary, call, cast, check_dtype, const, select, unify

#: An integer's power up to this one is written as a product, which may then be index arithmetic.
_MAX_FACTORS = 8


def power(base: Operand, exponent: Operand) -> Expr:
    """`base ** exponent`. On integers it wraps, and a negative exponent gives the exact result truncated."""
    if any(isinstance(side, float) or (isinstance(side, Expr) and is_float(side.dtype)) for side in (base, exponent)):
        return call("pow", base, exponent)
    count = find_constant(as_expr(exponent))
    if count is not None and count < 0:
        raise ParseError(f"an integer cannot be raised to the negative power {count}; make one side a float")
    base, exponent = unify(base, exponent)
    if base.dtype == "bool":
        base, exponent = cast("int32", base), cast("int32", exponent)
    if count is None or count > _MAX_FACTORS:
        return Call("pow", (base, exponent), base.dtype)
    result = base if count else const(1, base.dtype)
    for bit in bin(count)[3:]:
        result = binary("*", result, result)
        result = binary("*", result, base) if bit == "1" else result
    return result


def count_bits(op: str, value: Operand) -> Expr:
    """One of `BIT_COUNTS`. As in TVM, `popcount` has its operand's type and the others are int32."""
    value = as_expr(value)
    if not is_integer(value.dtype):
        raise ParseError(f"{op} needs an integer, not {value.dtype}; cast or reinterpret it first")
    return Call(op, (value,), value.dtype if op == "popcount" else "int32")


def reinterpret(dtype: object, value: Operand) -> Expr:
    """The bits of `value`, read as a `dtype` of the same width."""
    dtype = check_dtype(dtype)
    if not isinstance(value, Expr):
        kind = "float" if isinstance(value, float) else "int" if value < 0 else "uint"
        value = const(value, f"{kind}{BITS[dtype]}") if f"{kind}{BITS[dtype]}" in BITS else as_expr(value)
    if value.dtype == dtype:
        return value
    if BITS[value.dtype] != BITS[dtype]:
        raise ParseError(f"{value.dtype} cannot be reinterpreted as {dtype}, which has another width; cast it first")
    return Call("reinterpret", (value,), dtype) if is_float(dtype) or is_float(value.dtype) else Cast(dtype, value)


def sign(value: Operand) -> Expr:
    """-1, 0 or 1 in the type of `value`, and NaN for NaN."""
    value = as_expr(value)
    if is_float(value.dtype):
        return select(binary(">", value, 0), 1, select(binary("<", value, 0), -1, call("abs", value)))
    # The cast makes it data first, so that it has the sign of the value that a store would give.
    at_most_one = binary("min", Cast(value.dtype, value) if value.is_index and value.operands else value, 1)
    return at_most_one if is_unsigned(value.dtype) else binary("max", at_most_one, -1)


def _sign_bit(value: Operand) -> Expr:
    value = as_expr(value)
    return binary("<", call("copysign", 1.0, value) if is_float(value.dtype) else value, 0)


def _compare_with_infinity(op: str, value: Operand) -> Expr:
    magnitude = call("abs", value)
    return binary(op, magnitude, const(math.inf, magnitude.dtype if is_float(magnitude.dtype) else "float32"))


@keeps_untyped
def _log_add_exp(a: Operand, b: Operand) -> Expr:
    a, b = unify(a, b)
    if not is_float(a.dtype):
        a, b = cast(default_float(), a), cast(default_float(), b)
    gap = select(binary("==", a, b), 0, call("abs", binary("-", a, b)))  # Equal infinities have no difference.
    return binary("+", binary("max", a, b), call("log1p", call("exp", call("neg", gap))))


def _integer(name: str, value: Operand) -> Expr:
    value = as_expr(value)
    if is_float(value.dtype):
        raise ParseError(f"{name} needs integers, not {value.dtype}")
    return value


def _wide(name: str, value: Operand) -> Expr:
    """Data, computed in its own type and then widened."""
    return cast("int64", _integer(name, value))


def _round_product(name: str, x: Expr, y: Operand, shift: Expr) -> Expr:
    """`x * y / 2 ** shift` as int32, with ties rounded up."""
    half = binary("<<", const(1, "int64"), binary("-", shift, 1))
    return cast("int32", binary(">>", binary("+", binary("*", x, _wide(name, y)), half), shift))


def q_multiply_shift(x: Operand, y: Operand, q: Operand, s: Operand) -> Expr:
    """`x * y * 2 ** (s - q)`, rounded: `x` times the fixed-point number `y`, which has `q` fraction bits."""
    name = "q_multiply_shift"
    s = _wide(name, s)
    scaled = binary("<<", _wide(name, x), binary("max", s, 0))
    return _round_product(name, scaled, y, binary("-", _wide(name, q), binary("min", s, 0)))


def _q_multiply_shift_per_axis(*operands: Operand) -> Expr:
    name = "q_multiply_shift_per_axis"
    x, y, left, right, q, shifts_left, _ = (_wide(name, each) for each in operands)
    scaled = select(binary("!=", shifts_left, 0), binary("<<", x, left), x)
    return _round_product(name, scaled, y, binary("+", right, q))


_ALIASES = {
    **{f"arc{name[1:]}": name for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")},
    **{"fabs": "abs", "absolute": "abs", "nearbyint": "round", "rint": "round", "power": "pow"},
}

#: Each function's parameter names and its constructor.
FUNCTIONS: dict[str, tuple[tuple[str, ...], Callable[..., Expr]]] = {
    **{
        op: (("x", "y")[: MATH_FUNCTIONS.get(op, 1)], functools.partial(call, op))
        for op in (*MATH_FUNCTIONS, "abs", "isnan")
    },
    **{op: (("x",), functools.partial(count_bits, op)) for op in BIT_COUNTS},
    "pow": (("x", "y"), power),
    "sign": (("x",), sign),
    "signbit": (("x",), _sign_bit),
    "isinf": (("x",), functools.partial(_compare_with_infinity, "==")),
    "isfinite": (("x",), functools.partial(_compare_with_infinity, "<")),
    "logaddexp": (("a", "b"), _log_add_exp),
    "fma": (("x", "y", "z"), lambda x, y, z: binary("+", binary("*", x, y), z)),
    "q_multiply_shift": (("x", "y", "q", "s"), q_multiply_shift),
    "q_multiply_shift_per_axis": (
        ("x", "y", "ls", "rs", "q", "is_lshift_required", "is_rshift_required"),
        _q_multiply_shift_per_axis,
    ),
}
FUNCTIONS |= {alias: FUNCTIONS[name] for alias, name in _ALIASES.items()}
