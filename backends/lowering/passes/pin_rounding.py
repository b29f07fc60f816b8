"""Settle which products fuse with their sums, before any pass copies a statement and simplifies the copies apart.

Later, every product that is written directly in a sum or a difference is fused. This pass rounds two kinds first:

- A product in a difference, so that `x * s - max(x * s)` is never positive and `a * b - a * b` is 0.
  A difference with a literal still fuses.
- A product under a choice, which only the copies that decide the choice could fuse.

An update such as `y[i] -= a * x[i]` is never computed twice, so all its terms may fuse.
"""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.backends.lowering.nodes import Program
from loopwright.ir.expr import Binary, Buffer, Const, Expr, Load
from loopwright.ir.stmt import Stmt, Store
from loopwright.ir.transform.rounding import find_product, is_float_sum, rounded
from loopwright.ir.visit import fold_expr, map_own_expressions, may_load, rebuild, rewrite_stmt


def pin_rounding(program: Program) -> Program:
    return program.changed(rewrite_stmt(program.body, _pin_statement))


def _pin_statement(stmt: Stmt) -> Stmt:
    def pin(value: Expr) -> Expr:
        updates = _find_updates(value, stmt.buffer) if isinstance(stmt, Store) else set()

        def visit(node: Expr, operands: Sequence[Expr]) -> Expr:
            if isinstance(node, Binary) and is_float_sum(node) and node not in updates:
                fuses = node.op == "+" or any(isinstance(side, Const) for side in operands)
                operands = [side if fuses and find_product(side) else rounded(side) for side in operands]
            return rebuild(node, operands) if operands else node

        return fold_expr(value, visit)

    return map_own_expressions(stmt, lambda value: pin(value) if may_load(value) else value)


def _find_updates(value: Expr, buffer: Buffer) -> set[Expr]:
    """The sums and differences through which `value` adds to an element of `buffer`."""
    updates: set[Expr] = set()

    def visit(node: Expr, below: Sequence[bool]) -> bool:
        if any(below):
            updates.add(node)
        return any(below) or (isinstance(node, Load) and node.buffer is buffer)

    fold_expr(value, visit, lambda node: node.operands if is_float_sum(node) else ())
    return updates
