"""The functions that program text may call in an expression, as `T.name(...)`, and the operators on bare numbers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from loopwright.ir import operators
from loopwright.ir.dtypes import BITS, is_float
from loopwright.ir.errors import ParseError
from loopwright.ir.expr import Buffer, Cast, Expr
from loopwright.ir.functions import FUNCTIONS, power, reinterpret
from loopwright.ir.literals import settled
from loopwright.ir.operators import Operand, as_expr, binary, call, check_dtype, const

_MAX_NUMBER_BITS = 1024
_KINDS: dict[type, str] = {tuple: "a list", dict: "a dict", str: "a string"}

_BINARY_NAMES = {
    **{"Add": "+", "Sub": "-", "Mul": "*", "FloorDiv": "//", "floordiv": "//", "FloorMod": "%", "floormod": "%"},
    **{"Div": "truncdiv", "div": "truncdiv", "truncdiv": "truncdiv", "Mod": "truncmod", "truncmod": "truncmod"},
    **{"min": "min", "Min": "min", "max": "max", "Max": "max", "indexdiv": "//", "indexmod": "%"},
    **{"LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "EQ": "==", "NE": "!=", "And": "and", "Or": "or"},
    **{"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "shift_left": "<<", "shift_right": ">>"},
}
_ON_NUMBERS: dict[str, Callable[[Any, Any], Any]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv},
    **{"%": operator.mod, "**": operator.pow, "<<": operator.lshift, ">>": operator.rshift},
    **{"&": operator.and_, "|": operator.or_, "^": operator.xor, "min": min, "max": max},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq, "!=": operator.ne},
}


def describe(value: object) -> str:
    """What a value is, for an error."""
    if isinstance(value, Buffer):
        return f"the whole buffer {value.name}"
    if isinstance(value, Expr):
        return f"a value of type {value.dtype}"
    return _KINDS.get(type(value)) or repr(value)


def operand(value: object) -> Operand:
    """`value`, if it is a number or an expression."""
    if not isinstance(value, Expr | int | float):
        raise ParseError(f"expected a number, but this is {describe(value)}")
    return value


def apply_operator(op: str, a: Operand, b: Operand) -> Operand:
    """`a op b`. Two bare numbers give the bare number that Python would."""
    if isinstance(a, Expr) or isinstance(b, Expr):
        return power(a, b) if op == "**" else binary(op, a, b)
    try:
        result = None if op in ("**", "<<") and abs(b) > _MAX_NUMBER_BITS else _ON_NUMBERS[op](a, b)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ParseError(f"cannot compute this constant: {error}") from None
    if not isinstance(result, int | float) or (isinstance(result, int) and result.bit_length() > _MAX_NUMBER_BITS):
        raise ParseError("this constant is out of range")
    return result


def check_number(value: int) -> int:
    """`value`, if some type comes near to holding it."""
    if value.bit_length() > _MAX_NUMBER_BITS:
        raise ParseError("this constant is out of range")
    return value


def explicit_cast(dtype: object, value: object) -> Expr:
    """A cast that stays even between equal types, since it ends index arithmetic."""
    expr = as_expr(operand(value), "float64" if isinstance(value, float) else "int32")
    return Cast(check_dtype(dtype), settled(expr, check_dtype(dtype)))


def _literal(dtype: str, value: object) -> Expr:
    if isinstance(value, str) and is_float(dtype):
        try:
            value = float(value)
        except ValueError:
            raise ParseError(f"{value!r} is not a number") from None
    value = operand(value)
    return operators.cast(dtype, value) if isinstance(value, Expr) else const(value, dtype)


def _ceildiv(a: object, b: object) -> Operand:
    divisor = operand(b)
    return apply_operator("//", apply_operator("+", operand(a), apply_operator("-", divisor, 1)), divisor)


def _on_operands(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *args: function(*map(operand, args))


#: Each function's parameter names and its implementation.
INTRINSICS: dict[str, tuple[tuple[str, ...], Callable[..., Operand]]] = {
    **{name: (("a", "b"), _on_operands(functools.partial(binary, op))) for name, op in _BINARY_NAMES.items()},
    **{name: (parameters, _on_operands(function)) for name, (parameters, function) in FUNCTIONS.items()},
    "Not": (("a",), _on_operands(functools.partial(call, "not"))),
    "bitwise_not": (("x",), _on_operands(functools.partial(call, "~"))),
    "reinterpret": (("dtype", "value"), lambda dtype, value: reinterpret(dtype, operand(value))),
    **{dtype: (("value",), functools.partial(_literal, dtype)) for dtype in BITS},
    "Cast": (("dtype", "value"), explicit_cast),
    "cast": (("value", "dtype"), lambda value, dtype: explicit_cast(dtype, value)),
    "IntImm": (("dtype", "value"), lambda dtype, value: _literal(check_dtype(dtype), value)),
    "FloatImm": (("dtype", "value"), lambda dtype, value: _literal(check_dtype(dtype), value)),
    "Select": (("condition", "true_value", "false_value"), _on_operands(operators.select)),
    "if_then_else": (("cond", "t", "f"), _on_operands(functools.partial(operators.select, lazy=True))),
    "min_value": (("dtype",), operators.lowest),
    "max_value": (("dtype",), operators.highest),
    "infinity": (("dtype",), functools.partial(const, math.inf)),
    "ceildiv": (("lhs", "rhs"), _ceildiv),
    "target": (("config",), lambda config: config),
    "likely": (("cond",), operand),
}
