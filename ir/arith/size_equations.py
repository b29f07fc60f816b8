"""Shapes and strides as equations in the size variables."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from loopwright.ir.arith.index import to_index
from loopwright.ir.expr import Binary, Cast, Const, Expr, NormalForm, Var
from loopwright.ir.graph import fold

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
}


class Line(NamedTuple):
    """`scale * var + offset`. A constant has no `var`, and a scale of 0."""

    var: Var | None
    scale: int
    offset: int

    def solve(self, value: int) -> int | None:
        """The value of `var` that gives `value`."""
        quotient, rest = divmod(value - self.offset, self.scale)
        return None if rest else quotient


def find_line(expr: Expr, known: Mapping[Var, int]) -> Line | None:
    """`expr` with the `known` values put in, if that leaves it linear in at most one variable."""

    def visit(node: Expr, lines: Sequence[Line | None]) -> Line | None:
        if isinstance(node, Const):
            return Line(None, 0, int(node.value))
        if isinstance(node, Var):
            return Line(None, 0, known[node]) if node in known else Line(node, 1, 0)
        if isinstance(node, Binary) and lines:
            a, b = lines
            return None if a is None or b is None else _combine(node.op, a, b)
        return lines[0] if lines else None

    line: Line | None = fold(expr, visit, _linear_operands)
    if line is None and expr.is_index and not isinstance(expr, NormalForm):
        return find_line(to_index(expr), known)  # It may be linear once simplified, as `n // 1` is.
    return line


def _linear_operands(expr: Expr) -> tuple[Expr, ...]:
    if isinstance(expr, NormalForm):
        return (expr.tree("int64"),)
    return expr.operands if isinstance(expr, Cast) or (isinstance(expr, Binary) and expr.op in _OPERATIONS) else ()


def find_value(expr: Expr, known: Mapping[Var, int]) -> int | None:
    line = find_line(expr, known)
    return None if line is None or line.var is not None else line.offset


def _combine(op: str, a: Line, b: Line) -> Line | None:
    operation, var = _OPERATIONS[op], a.var or b.var
    offset = operation(a.offset, b.offset)
    if var is None:
        return Line(None, 0, offset)
    if op in ("+", "-") and b.var in (None, var):
        scale = operation(a.scale, b.scale)
    elif op == "*" and None in (a.var, b.var):
        scale = a.scale * b.offset + b.scale * a.offset
    else:
        return None
    return Line(var if scale else None, scale, offset)
