"""Comparisons and conversions to integers of floats that have no type, such as `(i * 0.7).astype("int32")`.

They never meet a float, so they are built in float32. Once a formula is whole and proves to be float64, they follow it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import attrs

from loopwright.ir.builders.tensors import Reduction
from loopwright.ir.builders.values import DECISIONS
from loopwright.ir.dtypes import is_float
from loopwright.ir.expr import Expr
from loopwright.ir.visit import fold_expr, loads_in, rebuild

_Body = tuple[Expr, ...] | Reduction


@contextlib.contextmanager
def noting_decisions() -> Iterator[dict[Expr, Expr]]:
    """Collect the float64 form of each one that is built meanwhile."""
    decisions: dict[Expr, Expr] = {}
    token = DECISIONS.set(decisions)
    try:
        yield decisions
    finally:
        DECISIONS.reset(token)


def decided_in_double(body: _Body, decisions: Mapping[Expr, Expr]) -> _Body:
    """`body` with the float64 forms, if the floats that it reads and gives are all float64."""
    exprs = body.updates if isinstance(body, Reduction) else body
    if not decisions or "float64" not in _float_types(exprs):
        return body
    done: dict[Expr, Expr] = {}

    def visit(node: Expr, operands: Sequence[Expr]) -> Expr:
        return rebuild(node, operands) if operands else done.get(node, node)

    def rewritten(expr: Expr) -> Expr:
        return fold_expr(expr, visit, lambda node: () if node in done else node.operands)

    for single, double in decisions.items():  # Inner ones were built first.
        done[single] = rewritten(double)
    if _float_types(exprs := tuple(map(rewritten, exprs))) != {"float64"}:
        return body
    return attrs.evolve(body, updates=exprs) if isinstance(body, Reduction) else exprs


def _float_types(exprs: tuple[Expr, ...]) -> set[str]:
    return {expr.dtype for expr in (*exprs, *loads_in(*exprs)) if is_float(expr.dtype)}
