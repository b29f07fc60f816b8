"""What operations cost, in simple instructions. Lowering, the scheduler and the tuner's features all ask here."""

from __future__ import annotations

from loopwright.ir.arith.index import Index, Opaque
from loopwright.ir.dtypes import is_float
from loopwright.ir.expr import BIT_COUNTS, MATH_FUNCTIONS, Binary, Call, Cast, Const, Expr, Var

MATH_COST = 20
DIVISION_COST = 4
#: The iterations that a `while` loop is taken to have.
WHILE_TRIPS = 16

#: The functions that are much cheaper or dearer than an exponential.
_MATH_COSTS = {
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "copysign"), 1),
    **dict.fromkeys((*BIT_COUNTS, "nextafter"), 6),
    **dict.fromkeys(("asinh", "acosh", "atanh", "cbrt", "erfc"), 2 * MATH_COST),
    "sqrt": DIVISION_COST,
}


def math_cost(name: str) -> int:
    return _MATH_COSTS.get(name, MATH_COST)


def operation_cost(expr: Expr) -> int:
    """The cost of `expr` without its operands. Index arithmetic is free, since addressing absorbs it."""
    if isinstance(expr, (Var, Const, Index)) or _only_rounds(expr):
        return 0
    if isinstance(expr, Call) and (expr.op in MATH_FUNCTIONS or expr.op in BIT_COUNTS):
        return math_cost(expr.op)
    return DIVISION_COST if isinstance(expr, Binary) and expr.op == "/" else 1


def _only_rounds(expr: Expr) -> bool:
    return type(expr) is Cast and expr.value.dtype == expr.dtype and is_float(expr.dtype)


def expression_cost(*exprs: Expr) -> int:
    """The cost of computing all of `exprs`. What they share is computed once."""
    seen: set[Expr] = set()
    pending = list(exprs)
    while pending:
        if (expr := pending.pop()) not in seen:
            seen.add(expr)
            if isinstance(expr, Index):
                pending.extend(leaf.expr for leaf in expr.leaves if isinstance(leaf, Opaque))
            else:
                pending.extend(expr.operands)
    return sum(map(operation_cost, seen))
