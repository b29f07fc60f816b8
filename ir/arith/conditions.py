"""Conditions on indices, and their normal form: a *constraint* is an index that is at least 0."""

from __future__ import annotations

import math
from collections.abc import Sequence

from loopwright.ir.arith.index import Index, constant, split_multiples, to_index
from loopwright.ir.expr import FALSE, LOGICAL, TRUE, Binary, Call, Const, Expr
from loopwright.ir.graph import fold
from loopwright.ir.visit import conjuncts, is_index_comparison

_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "==", "and": "or", "or": "and"}


def compare(op: str, a: Index | int, b: Index | int) -> Expr:
    """The condition `a op b`. A side with data stays an index, since the data alone may have another type."""
    first, second = (side if side.has_data else side.compact() for side in (constant(0) + a, constant(0) + b))
    return Binary(op, first, second, "bool")


def negate(condition: Expr, known: dict[Expr, Expr] | None = None) -> Expr:
    """`not condition`, pushed down to the comparisons of indices.

    `known` keeps results between calls, for conditions that hold one another.
    """
    done = {} if known is None else known
    return fold(
        condition,
        lambda node, negated: done.get(node) or done.setdefault(node, _negate_node(node, negated)),
        lambda node: node.operands if isinstance(node, Binary) and node.op in LOGICAL and node not in done else (),
    )


def _negate_node(condition: Expr, negated: Sequence[Expr]) -> Expr:
    if isinstance(condition, Const):
        return FALSE if condition.value else TRUE
    if isinstance(condition, Call) and condition.op == "not":
        return condition.args[0]
    if isinstance(condition, Binary) and condition.op in LOGICAL:
        return Binary(_OPPOSITE[condition.op], negated[0], negated[1], "bool")
    if isinstance(condition, Binary) and is_index_comparison(condition):
        return Binary(_OPPOSITE[condition.op], condition.a, condition.b, "bool")
    return Call("not", (condition,), "bool")


def tighten(constraint: Index) -> Index:
    """The same constraint with no common factor in its scales."""
    common = math.gcd(*constraint.terms.values())
    return split_multiples(constraint, common)[0] if common > 1 else constraint


def split_condition(condition: Expr) -> tuple[list[Index], list[Expr]]:
    """The conjuncts of `condition` that are constraints, and the others."""
    constraints: list[Index] = []
    others: list[Expr] = []
    pending, opened = conjuncts(condition)[::-1], set()
    while pending:
        if (part := pending.pop()) == FALSE:
            constraints.append(constant(-1))
        elif isinstance(part, Call) and part.op == "not" and (pushed := negate(part.args[0])) != part:
            pending += () if part in opened else conjuncts(pushed)[::-1]
            opened.add(part)
        elif isinstance(part, Binary) and part.op != "!=" and is_index_comparison(part):
            gap = to_index(part.b) - to_index(part.a)
            if gap.has_data:
                others.append(part)
                continue
            if part.op in ("<", "<=", "=="):
                constraints.append(tighten(gap - int(part.op == "<")))
            if part.op in (">", ">=", "=="):
                constraints.append(tighten(-gap - int(part.op == ">")))
        else:
            others.append(part)
    return constraints, others


def as_condition(constraint: Index) -> Expr:
    """`constraint >= 0`, with no negative scale on either side."""
    positive = Index({atom: scale for atom, scale in constraint.terms.items() if scale > 0})
    negative = Index({atom: -scale for atom, scale in constraint.terms.items() if scale < 0})
    if not negative.terms:
        return compare("<=", -constraint.constant, positive)
    return compare("<", negative, positive + constraint.constant + 1)
