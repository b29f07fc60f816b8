"""Expressions with Python's operators, as the functions given to `te.compute` see them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from loopwright.ir import operators
from loopwright.ir.arith.index import to_index
from loopwright.ir.dtypes import BITS, is_float
from loopwright.ir.errors import LimitError, ParseError
from loopwright.ir.expr import Expr, Var, find_constant
from loopwright.ir.functions import FUNCTIONS, power
from loopwright.ir.limits import MAX_EXPRESSION_DEPTH
from loopwright.ir.literals import find_double, untyped_floats
from loopwright.ir.operators import Operand
from loopwright.ir.text.libraries import PYTHON_FUNCTIONS, call_python

#: While an index map's function runs, this gives the expression for a sampled integer, and None for anything else.
OTHER_OPERANDS: ContextVar[Callable[[object], Expr | None] | None] = ContextVar("operands", default=None)
#: While a formula's function runs: each comparison or conversion to an integer of untyped floats, and its float64 form.
DECISIONS: ContextVar[dict[Expr, Expr] | None] = ContextVar("decisions", default=None)

#: The way out for an array where a scalar is needed.
USE_A_PLACEHOLDER = "make it a te.placeholder and pass the array as an argument, or fix it with kernel.freeze"

_NUMPY_OPERATORS: dict[np.ufunc, str] = {
    **{np.add: "+", np.subtract: "-", np.multiply: "*", np.divide: "/", np.floor_divide: "//", np.remainder: "%"},
    **{np.bitwise_and: "&", np.bitwise_or: "|", np.bitwise_xor: "^", np.left_shift: "<<", np.right_shift: ">>"},
    **{np.less: "<", np.less_equal: "<=", np.greater: ">", np.greater_equal: ">=", np.equal: "==", np.not_equal: "!="},
    **{np.logical_and: "and", np.logical_or: "or"},
}
_NUMPY_UNARY: dict[np.ufunc, str] = {np.negative: "neg", np.invert: "~", np.logical_not: "not"}


def _operator(op: str, is_reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        return combine(op, other, self) if is_reflected else combine(op, self, other)

    return method


class Value:
    """A scalar expression. Comparing two gives another; join those with `&` and `|`."""

    #: Its float64 form, if it is a float that has no type yet.
    double: Expr | None = None

    def __init__(self, expr: Expr, depth: int = 1) -> None:
        if depth > MAX_EXPRESSION_DEPTH:
            raise LimitError(f"expressions may nest at most {MAX_EXPRESSION_DEPTH} deep; use a reduction or a stage")
        self.expr, self.depth = expr, depth

    @property
    def dtype(self) -> str:
        return self.expr.dtype

    def astype(self, dtype: Any) -> Value:
        """This value converted to `dtype`."""
        return converted(self, type_name(dtype))

    def equal(self, other: Any) -> Value:
        return combine("==", self, other)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy's functions of it, and its operators with a NumPy scalar on the left."""
        if method == "__call__" and not options and ufunc in _NUMPY_OPERATORS:
            return combine(_NUMPY_OPERATORS[ufunc], *inputs)
        if method == "__call__" and not options and ufunc in _NUMPY_UNARY:
            return apply(_NUMPY_UNARY[ufunc], *inputs)
        return _call_numpy(ufunc.__name__ + ("" if method == "__call__" else f".{method}"), inputs, options)

    def __array_function__(self, function: Any, types: object, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """`np.where`, `np.clip` and `np.round`. NumPy's other functions see it as any Python object."""
        if f"np.{function.__name__}" in PYTHON_FUNCTIONS:
            return _call_numpy(function.__name__, args, options)
        return getattr(function, "__wrapped__", function)(*args, **options)

    def __repr__(self) -> str:
        return str(self.expr)

    def __bool__(self) -> NoReturn:
        raise ParseError(f"{self} has no truth value until the program runs; use te.if_then_else, te.all or te.any")

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return apply("~", self)

    def __round__(self) -> Value:
        return apply("round", self)

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Value, Value]:
        return other // self, other % self

    def __pow__(self, other: Any) -> Value:
        return build(power, self, other)

    def __rpow__(self, other: Any) -> Value:
        return build(power, other, self)

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", True)
    __mod__, __rmod__ = _operator("%"), _operator("%", True)
    __and__, __rand__ = _operator("&"), _operator("&", True)
    __or__, __ror__ = _operator("|"), _operator("|", True)
    __xor__, __rxor__ = _operator("^"), _operator("^", True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", True)
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    __eq__, __ne__ = _operator("=="), _operator("!=")  # type: ignore[assignment]
    __hash__ = object.__hash__


def _call_numpy(name: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Value:
    if (name := f"np.{name}") not in PYTHON_FUNCTIONS or options:
        raise ParseError(f"a formula cannot use {name} like this; write it with the operators and functions of te")
    return build(lambda *operands: operators.as_expr(call_python(name, operands)), *inputs)


class ReduceAxis(Value):
    """A variable that a reduction runs over, in range(start, start + extent)."""

    def __init__(self, var: Var, start: Expr, extent: Expr) -> None:
        super().__init__(var)
        self.var, self.start, self.extent = var, start, extent


def as_items(value: Any) -> tuple[Any, ...]:
    """An argument that is one item or a list of them."""
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def type_name(dtype: Any) -> str:
    """The name of an element type that is given as a string, a NumPy type, or `bool`, `int` or `float`."""
    is_numpy = isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic | int | float))
    return operators.check_dtype(np.dtype(dtype).name if is_numpy else dtype)


def unwrap(value: Any) -> Operand:
    """The expression or the bare number that `value` stands for."""
    if isinstance(value, Value):
        return value.expr
    if isinstance(value, np.ndarray) and value.ndim:
        raise ParseError(f"a formula cannot hold a NumPy array; {USE_A_PLACEHOLDER}")
    value = value.item() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, Expr | int | float):
        return value
    if (find_operand := OTHER_OPERANDS.get()) is None or (operand := find_operand(value)) is None:
        raise ParseError(f"expected a number or a scalar expression, not {type(value).__name__}")
    return operand


def as_operand(value: Any) -> Operand:
    """`unwrap`, but a NumPy scalar keeps its type. In an index map, whose arithmetic is exact, it needs none."""
    operand = unwrap(value)
    if isinstance(operand, Expr) or not isinstance(value, np.generic | np.ndarray) or OTHER_OPERANDS.get():
        return operand
    return operators.const(operand, value.dtype.name) if value.dtype.name in BITS else operand


def build(constructor: Callable[..., Expr], *operands: Any) -> Value:
    """The node that `constructor` makes of the operands."""
    depth = max((operand.depth for operand in operands if isinstance(operand, Value)), default=1)
    with untyped_floats((each.expr, each.double) for each in operands if isinstance(each, Value) and each.double):
        result = Value(constructor(*map(as_operand, operands)), depth + 1)
        result.double = find_double(result.expr)
    if (decisions := DECISIONS.get()) is not None and not is_float(result.dtype):
        _note_decision(decisions, result.expr, constructor, operands)
    return result


def _note_decision(
    decisions: dict[Expr, Expr], single: Expr, constructor: Callable[..., Expr], operands: tuple[Any, ...]
) -> None:
    doubles = [(isinstance(each, Value) and each.double) or as_operand(each) for each in operands]
    if any(isinstance(each, float) or (isinstance(each, Value) and each.double) for each in operands):
        with untyped_floats(beside=["float64"]), contextlib.suppress(ParseError):  # Bits cannot be widened.
            if (double := constructor(*doubles)) != single:
                decisions[single] = double


def as_value(item: Any) -> Value:
    """A `Value` for any operand. That of a bare float still has no type."""
    if isinstance(item, Value):
        return item
    value = build(operators.as_expr, item)
    if isinstance(number := as_operand(item), float):
        value.double = operators.const(number, "float64")
    return value


def converted(value: Any, dtype: str) -> Value:
    return build(lambda operand: operators.cast(dtype, operand), value)


def combine(op: str, a: Any, b: Any) -> Value:
    """`a op b`. On two conditions, `&` and `|` are the logical operators."""
    if op in ("&", "|") and all(operators.as_expr(unwrap(side)).dtype == "bool" for side in (a, b)):
        op = "and" if op == "&" else "or"
    return build(lambda x, y: operators.binary(op, x, y), a, b)


def apply(op: str, *args: Any) -> Value:
    return build(lambda *operands: operators.call(op, *operands), *args)


def call_function(name: str, *args: Any) -> Value:
    """One of `FUNCTIONS`."""
    parameters, constructor = FUNCTIONS[name]
    if len(args) != (count := len(parameters)):
        raise ParseError(f"{name} takes {count} argument{'s' * (count > 1)}, not {len(args)}")
    return build(constructor, *args)


def wrap_size(size: Expr) -> int | Value:
    """An extent as users compute with it: an int where it is constant."""
    constant = find_constant(size)
    return Value(size) if constant is None else constant


def find_integer(operand: object) -> int | None:
    """The number that an index comes to, as an expression or a `Value`, if it is constant."""
    expr = operand.expr if isinstance(operand, Value) else operand
    if not isinstance(expr, Expr):
        return None
    return index.constant if expr.is_index and (index := to_index(expr)).is_constant else None
