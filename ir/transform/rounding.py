"""Where a product is rounded. A kernel fuses a product with the sum that it is written in, and with no other.

A cast of a float to its own type means "round here", as in C. A value that several readers share gets one when it is
written into them, so that it cannot be exact for one reader and rounded for another.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from loopwright.ir.dtypes import computed_in, is_float
from loopwright.ir.expr import Binary, Call, Cast, Expr, Select, Var
from loopwright.ir.stmt import Stmt
from loopwright.ir.visit import count_uses, fold_expr, map_expressions, own_expressions, rebuild, rewrite_expr, walk


def can_fuse(dtype: str) -> bool:
    return is_float(dtype) and computed_in(dtype) == dtype


def is_float_sum(expr: Expr) -> bool:
    """Whether it is a sum or a difference in a type that has a fused multiply-add."""
    return type(expr) is Binary and expr.op in ("+", "-") and can_fuse(expr.dtype)


def find_product(expr: Expr) -> tuple[Binary, bool] | None:
    """The product that a sum would fuse with this operand, and whether it is negated."""
    is_negated = False
    while type(expr) is Call and expr.op == "neg":
        expr, is_negated = expr.args[0], not is_negated
    return (expr, is_negated) if type(expr) is Binary and expr.op == "*" and can_fuse(expr.dtype) else None


def _passed_on(expr: Expr) -> Sequence[Expr]:
    """The operands whose value, or its negation, `expr` may have."""
    if type(expr) is Select:
        return expr.operands[1:]
    return expr.operands if type(expr) is Call and expr.op == "neg" else ()


def may_be_product(expr: Expr) -> bool:
    """Whether it is a product, or becomes one where its choices are decided."""
    if not _passed_on(expr):
        return find_product(expr) is not None
    return fold_expr(expr, lambda node, below: any(below) if below else find_product(node) is not None, _passed_on)


def rounded(value: Expr) -> Expr:
    """`value` in a form that no sum fuses with."""
    return Cast(value.dtype, value) if may_be_product(value) else value


def uses_in(*stmts: Stmt) -> dict[Expr, int]:
    """How often each expression is written in the statements."""
    return count_uses(*(expr for stmt in stmts for inner in walk(stmt) for expr in own_expressions(inner)))


def rounded_if_shared(var: Var, value: Expr, *scope: Stmt) -> Expr:
    """What may take the place of `var`, which holds `value`, in the statements of its scope."""
    return rounded(value) if may_be_product(value) and uses_in(*scope)[var] > 1 else value


def without_needless_rounding(stmt: Stmt, casts: Collection[Expr]) -> Stmt:
    """`stmt` without those of `casts` that stand where no sum can ever meet them, as in a product or a maximum."""

    def visit(node: Expr) -> Expr:
        if is_float_sum(node) or _passed_on(node) or not any(operand in casts for operand in node.operands):
            return node
        return rebuild(node, [operand.operands[0] if operand in casts else operand for operand in node.operands])

    return map_expressions(stmt, lambda expr: rewrite_expr(expr, visit))
