"""Constructors of well-typed expressions from mixed operands.

An operand is an expression or a bare Python number. A bare number takes the type of the other side where it fits.
A float that is made only of bare numbers and integers has no type yet: see `loopwright.ir.literals`.
Nothing here folds or simplifies arithmetic. Operands that cannot meet raise `ParseError`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from loopwright.ir.dtypes import BITS, TYPES, integer_limits, is_float, is_integer, load_types, promote
from loopwright.ir.errors import ParseError, brief
from loopwright.ir.expr import (
    ARITHMETIC,
    BITWISE,
    COMPARISONS,
    LOGICAL,
    MATH_FUNCTIONS,
    Binary,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    NormalForm,
    Select,
    Var,
    is_index_type,
)
from loopwright.ir.graph import fold
from loopwright.ir.literals import default_float, keeps_untyped, settled

Operand = Expr | int | float

_CLOSED_ON_BOOL = frozenset({"&", "|", "^", "==", "!="})


def check_dtype(dtype: object) -> str:
    """`dtype`, if it names an element type."""
    if not isinstance(dtype, str) or dtype not in BITS:
        raise ParseError(f"{brief(dtype)} is not an element type; the types are {', '.join(BITS)}")
    load_types(dtype)
    return dtype


def round_float(value: float, dtype: str) -> float:
    """The nearest value of the float type."""
    if value != value:
        return math.nan
    row = TYPES[dtype]
    try:
        value = float(value)
        if row.bits == 64 or math.isinf(value):
            return value
        last_place = max(math.frexp(value)[1] - 1, 1 - row.exponent_bias) - row.fraction_bits
        rounded = math.ldexp(round(math.ldexp(value, -last_place)), last_place)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
    return math.copysign(rounded if abs(rounded) <= row.largest_float else math.inf, value)


def const(value: float, dtype: str) -> Const:
    """A literal. A float type rounds `value`; an integer type must hold it exactly."""
    if is_float(check_dtype(dtype)):
        return Const(round_float(value, dtype), dtype)
    low, high = integer_limits(dtype)
    if not low <= value <= high or value != int(value):
        raise ParseError(f"{dtype} cannot hold {value}")
    return Const(bool(value) if dtype == "bool" else int(value), dtype)


def lowest(dtype: str) -> Const:
    """The lowest finite value of a type."""
    return const(-TYPES[dtype].largest_float if is_float(check_dtype(dtype)) else integer_limits(dtype)[0], dtype)


def highest(dtype: str) -> Const:
    """The highest finite value of a type."""
    return const(TYPES[dtype].largest_float if is_float(check_dtype(dtype)) else integer_limits(dtype)[1], dtype)


def as_expr(value: Operand, beside: str = "int32") -> Expr:
    """`value` as an expression. A bare number takes the type `beside`, or else the next one that holds it."""
    if isinstance(value, Expr):
        return value
    if is_float(beside):
        return const(value, beside)
    if isinstance(value, bool):
        return Const(value, "bool")
    if isinstance(value, float):
        return const(value, default_float())
    for dtype in (beside, "int32", "int64", "uint64"):
        low, high = integer_limits(dtype)
        if low <= value <= high and dtype != "bool" and (dtype == beside or BITS[dtype] > BITS[beside] or value > 0):
            return Const(value, dtype)
    raise ParseError(f"no integer type holds both {value} and {beside} values")


def cast(dtype: str, value: Operand) -> Expr:
    """`value` as `dtype`: itself if it has that type, and a literal if it is one that converts exactly."""
    if not isinstance(value, Expr):
        value = as_expr(value, dtype)
    if (value := settled(value, dtype)).dtype == dtype:
        return value
    check_dtype(dtype)
    if isinstance(value, Const) and not is_float(value.dtype):
        if is_float(dtype) and round_float(value.value, dtype) == value.value:
            return const(value.value, dtype)
        if not is_float(dtype) and integer_limits(dtype)[0] <= value.value <= integer_limits(dtype)[1]:
            return const(value.value, dtype)
    return Cast(dtype, value)


def widen(value: Expr) -> Expr:
    """An integer as int64. Index arithmetic is widened at its leaves, so that it stays index arithmetic."""
    if not value.operands:
        return cast("int64", value)

    def operands_of(node: Expr) -> tuple[Expr, ...]:
        return node.operands if isinstance(node, Binary) and node.is_index and node.dtype != "int64" else ()

    def visit(node: Expr, wide: Sequence[Expr]) -> Expr:
        return Binary(node.op, wide[0], wide[1], "int64") if wide and isinstance(node, Binary) else cast("int64", node)

    return fold(value, visit, operands_of)


def unify(a: Operand, b: Operand) -> tuple[Expr, Expr]:
    """Both operands in the type in which they meet."""
    if not isinstance(a, Expr):
        a = as_expr(a, b.dtype if isinstance(b, Expr) else default_float() if isinstance(b, float) else "int32")
    b = as_expr(b, a.dtype)
    if a.dtype == b.dtype:
        return a, b
    if is_index_type(a.dtype) and is_index_type(b.dtype):
        return widen(a), widen(b)
    dtype = promote(a.dtype, b.dtype)
    return cast(dtype, a), cast(dtype, b)


def condition(value: Operand) -> Expr:
    """`value`, if it is a truth value."""
    value = as_expr(value)
    if value.dtype != "bool":
        raise ParseError(f"a condition must be bool, but this is {value.dtype}; compare it, as in x != 0")
    return value


@keeps_untyped
def binary(op: str, a: Operand, b: Operand) -> Expr:
    """`a op b`, for any operator of `Binary`. Arithmetic on two bools is done in int32."""
    if op in LOGICAL:
        return Binary(op, condition(a), condition(b), "bool")
    assert op in ARITHMETIC or op in BITWISE or op in COMPARISONS, op
    a, b = unify(a, b)
    if a.dtype == "bool" and op not in _CLOSED_ON_BOOL:
        a, b = cast("int32", a), cast("int32", b)
    if not is_float(a.dtype):
        if op == "/":
            raise ParseError("/ needs a float operand; use // to divide integers, or cast one side")
    elif op in BITWISE:
        raise ParseError(f"{op} needs integer operands, not {a.dtype}")
    elif op == "truncmod":
        return Call("fmod", (a, b), a.dtype)
    elif op == "truncdiv":
        op = "/"
    return Binary(op, a, b, "bool" if op in COMPARISONS else a.dtype)


@keeps_untyped
def call(op: str, *args: Operand) -> Expr:
    """One of `MATH_FUNCTIONS`, or "neg", "abs", "not", "~" or "isnan". A math function takes integers as floats."""
    count = MATH_FUNCTIONS.get(op, 1)
    if len(args) != count:
        raise ParseError(f"{op} takes {count} argument{'s' * (count > 1)}, not {len(args)}")
    operands = unify(*args) if count == 2 else (as_expr(args[0]),)
    dtype = operands[0].dtype
    if op == "not" or (op == "~" and dtype == "bool"):
        return Call("not", (condition(operands[0]),), "bool")
    if op == "~" and is_float(dtype):
        raise ParseError(f"~ needs an integer operand, not {dtype}")
    if op in ("neg", "abs", "~"):
        dtype = "int32" if dtype == "bool" else dtype
    elif not is_float(dtype):
        if op in ("floor", "ceil", "trunc", "round"):
            return operands[0]
        if op in ("pow", "fmod", "nextafter"):
            raise ParseError(f"{op} needs a float operand, not two of {dtype}")
        dtype = default_float()
    return Call(op, tuple(cast(dtype, operand) for operand in operands), "bool" if op == "isnan" else dtype)


@keeps_untyped
def select(test: Operand, if_true: Operand, if_false: Operand, lazy: bool = False) -> Expr:
    """A choice of two values. Only a `lazy` one guards the loads on its sides."""
    return Select(condition(test), *unify(if_true, if_false), lazy=lazy)


def truth(value: Operand) -> Expr:
    """`value` as Python tests it: a number is true unless it is 0."""
    value = as_expr(value)
    return value if value.dtype == "bool" else binary("!=", value, 0)


def subscript(value: Operand) -> Expr:
    """`value`, if it is an integer."""
    value = as_expr(value)
    if not is_integer(value.dtype):
        raise ParseError(f"an index or an extent must be an integer, but this is {value.dtype}")
    return value


def load(buffer: Buffer, indices: tuple[Operand, ...]) -> Load:
    """One element of `buffer`."""
    if len(indices) != len(buffer.shape):
        raise ParseError(f"{buffer.name} has rank {len(buffer.shape)}, but is given {len(indices)} indices")
    return Load(buffer, tuple(map(subscript, indices)))


def plain(expr: Expr) -> Expr:
    """`expr` with every normal form spelled out, as a well-typed tree of the same value."""
    return expr if type(expr) is Var or type(expr) is Const else fold(expr, _retyped, _spelled_operands)


def _spelled_operands(expr: Expr) -> tuple[Expr, ...]:
    if isinstance(expr, NormalForm):
        return (expr.tree(),)  # The data inside an index may hold normal forms of its own.
    if isinstance(expr, Cast) and isinstance(index := expr.value, NormalForm):
        # Under a cast the tree is data and wraps. That is harmless only where wrapping commutes with it.
        tree = index.tree()
        commutes = is_integer(expr.dtype) and BITS[expr.dtype] <= BITS[tree.dtype] and _is_polynomial(tree)
        return (tree if commutes or not tree.operands else index.tree("int64"),)
    return expr.operands


def _retyped(expr: Expr, operands: Sequence[Expr]) -> Expr:
    if not operands:
        return expr
    if isinstance(expr, NormalForm):
        return operands[0]
    if isinstance(expr, Binary):
        a, b = operands
        if a is expr.a and b is expr.b and a.dtype == b.dtype == expr.dtype:
            return expr
        result = binary(expr.op, a, b)
        return result if result.is_index else cast(expr.dtype, result)
    if isinstance(expr, Select):
        return select(operands[0], cast(expr.dtype, operands[1]), cast(expr.dtype, operands[2]), expr.lazy)
    return expr if all(map(operator.is_, operands, expr.operands)) else expr.with_operands(tuple(operands))


def _is_polynomial(tree: Expr) -> bool:
    return fold(
        tree,
        lambda node, below: not isinstance(node, Binary) or (node.op in ("+", "-", "*") and all(below)),
        lambda node: node.operands if isinstance(node, Binary) else (),
    )
