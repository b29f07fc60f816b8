"""Python's operators on the expressions of a program, such as the extent of a loop.

Constants give Python's numbers and truth values, and anything else a `te` expression. `==` and the hash stay the
core's own.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from loopwright.ir import operators
from loopwright.ir.builders.values import Value, find_integer
from loopwright.ir.expr import Expr, find_constant

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor")
_ORDER = ("lt", "le", "gt", "ge")


class _IntImmType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return type(instance) is cls or (isinstance(instance, Expr) and find_constant(instance) is not None)


class IntImm(int, metaclass=_IntImmType):
    """An int that also has TVM's `value` and `dtype`. A program's integer constants count as instances too."""

    dtype: str

    def __new__(cls, dtype: str, value: int) -> IntImm:
        number = super().__new__(cls, operators.const(value, dtype).value)
        number.dtype = dtype
        return number

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.dtype, self.value

    @property
    def value(self) -> int:
        return int(self)


def as_number(expr: Expr) -> IntImm | Expr:
    """An integer constant as an int, which is false when it is 0. Anything else as it is."""
    return expr if (number := find_constant(expr)) is None else IntImm(expr.dtype, number)


def to_int(operand: Expr | Value) -> int:
    number = find_integer(operand)
    if number is None and (number := find_constant(operand.expr if isinstance(operand, Value) else operand)) is None:
        raise TypeError(f"{operand} is not an integer constant; fix the sizes with func.specialize first")
    return number


def _operand(value: Any) -> Any:
    if (number := find_integer(value)) is not None:
        return number
    return Value(operators.plain(value)) if isinstance(value, Expr) else value


def _apply(function: Callable[..., Any], *operands: Any) -> Any:
    result = function(*map(_operand, operands))
    return as_number(operators.as_expr(result)) if type(result) is int and abs(result) < 2**63 else result


def _method(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")
    return lambda *operands: _apply(function, *(operands[::-1] if is_reflected else operands))


OPERATORS: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": _method(name) for name in (*_ARITHMETIC, *_ORDER, "neg", "abs")},
    **{f"__r{name}__": _method(name, is_reflected=True) for name in _ARITHMETIC},
    "__divmod__": lambda a, b: (a // b, a % b),
    "__rdivmod__": lambda b, a: (a // b, a % b),
    "__format__": lambda expr, spec: format(to_int(expr), spec) if spec.endswith("d") else format(str(expr), spec),
}
