"""Vectorizing a selection such as argmax, with exactly the serial result.

In a selection, a term that beats the key replaces the whole tuple, and one that loses to it changes nothing. So only
the iterations from the first best term to the last can matter. The lanes search for those, and the original body then
runs over them, which is mostly once. Ties are thus broken by the program's own rule. A NaN is not ordered, so after one
the original body runs over the whole loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from loopwright.backends.lowering.lanes import LaneView
from loopwright.backends.lowering.nodes import SCALAR_EDGE, Allocate, FlatBuffer, Search
from loopwright.ir.analysis.reductions import find_stored_values
from loopwright.ir.arith.index import as_data, constant, of_atom, opaque, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.dtypes import integer_limits, is_float
from loopwright.ir.expr import COMPARISONS, FALSE, LOGICAL, Binary, Buffer, Call, Cast, Const, Expr, Load, Select
from loopwright.ir.stmt import For, If, Let, Seq, Stmt, Store, While, sequence
from loopwright.ir.transform.map_accesses import map_loads
from loopwright.ir.visit import conjunction, conjuncts, fold_expr, loads_in, own_expressions, rebuild, walk, walk_expr

_Ends = frozenset[Literal["first", "last"]]


class Selection(NamedTuple):
    """`body` searches, and `around` gives its loop the serial loop that completes it."""

    body: Stmt
    around: Callable[[Stmt], Stmt]


def find_selection(view: LaneView, carried: list[Buffer], outside: Callable[[], Ranges]) -> Selection | None:
    """The loop may write nothing but the `carried` buffers, at fixed elements, and what is private to an iteration."""
    loop = view.loop
    if any(use.store and use.buffer not in carried and use.buffer not in view.private for use in view.uses):
        return None
    update, put_back = _find_update(loop.body, carried)
    values = _find_values(update)
    if not values or {target.buffer for target in values} != set(carried):
        return None
    for key, term in _find_rivals(values):
        for op in ("max", "min"):
            if (ends := _find_ends(values, key, term, op)) is not None:
                span = FlatBuffer("span", (constant(2),), "int64", strides=())
                position = _position(loop, outside())
                search = Search(key.buffer, key.indices, op, term, True, span, position, ends)
                return Selection(put_back(search), functools.partial(_complete, loop, span))
    return None


def _position(loop: For, ranges: Ranges) -> Expr:
    low, high = ranges.with_loop(loop.var, loop.start, loop.extent).bounds(of_atom(loop.var))
    least, most = integer_limits("int32")
    return as_data(loop.var, "int32" if least <= low and high <= most else "int64")


def _complete(loop: For, span: Buffer, lanes: Stmt) -> Stmt:
    start = to_index(loop.start)
    whole = [
        Store(span, (constant(at),), Cast("int64", end))
        for at, end in enumerate((start, start + to_index(loop.extent)))
    ]
    first, end = (opaque(Load(span, store.indices)) for store in whole)
    serial = For(loop.var, end - first, loop.body, start=first, annotations={SCALAR_EDGE: True})
    return Allocate(span, sequence([*whole, lanes, serial]), span.shape)


def _find_update(stmt: Stmt, carried: list[Buffer]) -> tuple[Stmt, Callable[[Stmt], Stmt]]:
    """The least part of `stmt` that holds all uses of the buffers, and how to put something else in its place."""

    def reads(*exprs: Expr) -> bool:
        return any(load.buffer in carried for load in loads_in(*exprs))

    def touches(each: Stmt) -> bool:
        return (isinstance(each, Store) and each.buffer in carried) or reads(*own_expressions(each))

    if isinstance(stmt, If) and stmt.otherwise is None and reads(stmt.condition):
        first, *others = conjuncts(stmt.condition)
        stmt = stmt if reads(first) else If(first, If(conjunction(others), stmt.then))
    children = stmt.children
    using = [at for at, child in enumerate(children) if any(map(touches, walk(child)))]
    if touches(stmt) or isinstance(stmt, While) or (len(using) > 1 and not isinstance(stmt, Seq)):
        return stmt, lambda new: new
    before, after = children[: using[0]], children[using[-1] + 1 :]
    if len(using) > 1:
        return sequence(children[using[0] : using[-1] + 1]), lambda new: sequence([*before, new, *after])
    update, put_back = _find_update(children[using[0]], carried)
    return update, lambda new: stmt.with_children((*before, put_back(new), *after))


def _find_values(update: Stmt) -> dict[Load, Expr] | None:
    """What `update` leaves in each element. It is straight-line code, or that under one condition."""
    if not isinstance(update, If) or update.otherwise is not None:
        return find_stored_values(update) if isinstance(update, (Store, Seq, Let)) else None
    condition = map_loads(update.condition, lambda x: Load(x.buffer, tuple(to_index(i).compact() for i in x.indices)))
    values = find_stored_values(update.then) or {}
    buffers = {target.buffer for target in values}
    if any(load.buffer in buffers and load not in values for load in loads_in(condition)):
        return None
    return {target: Select(condition, value, target) for target, value in values.items()}


def _reads_any(expr: Expr, values: dict[Load, Expr]) -> bool:
    return any(load in values for load in loads_in(expr))


def _find_rivals(values: dict[Load, Expr]) -> Iterator[tuple[Load, Expr]]:
    """The accumulators that are compared with a term, each with that term."""
    for node in walk_expr(*values.values()):
        if isinstance(node, Binary) and node.op in COMPARISONS and node.a.dtype != "bool":
            for key, term in (node.operands, node.operands[::-1]):
                if isinstance(key, Load) and key in values and not _reads_any(term, values):
                    yield key, term


def _find_ends(values: dict[Load, Expr], key: Load, term: Expr, op: str) -> _Ends | None:
    """Which of several best terms matter, if this is a selection of the `op` of `term`."""
    sign = 1 if op == "max" else -1
    won, lost, tied = (
        {target: _in_case(value, key, term, order) for target, value in values.items()} for order in (sign, -sign, 0)
    )
    unchanged = {target: target for target in values}
    if lost != unchanged or won[key] != term or any(_reads_any(v, values) for v in won.values()):
        return None
    if tied in (unchanged, won):
        return frozenset({"first" if tied == unchanged else "last"})
    kept = tied[key]  # Whatever a tie does to the rest, it must leave the key's value as it is.
    is_choice = isinstance(kept, Select) or (isinstance(kept, Binary) and kept.op in ("min", "max"))
    options = kept.operands[-2:] if is_choice and kept != term else (kept,)
    return frozenset({"first", "last"}) if all(option in (key, term) for option in options) else None


def _in_case(value: Expr, key: Load, term: Expr, order: int) -> Expr:
    """`value` where neither is a NaN, and `term` is above `key`, equal to it or below it as `order` is 1, 0 or -1."""
    ranks: dict[Expr, int] = {key: 0, term: order}

    def visit(node: Expr, operands: Sequence[Expr]) -> Expr:
        match node := rebuild(node, operands) if operands else node:
            case Binary(op=op, a=a, b=b) if a in ranks and b in ranks:
                gap = ranks[a] - ranks[b]
                if op in COMPARISONS:
                    return Const(
                        gap != 0 if op == "!=" else ("=" if not gap else "<" if gap < 0 else ">") in op, "bool"
                    )
                if op in ("min", "max") and (gap or not is_float(node.dtype)):  # Zeros of either sign are equal.
                    return key if not gap else a if (gap > 0) == (op == "max") else b
            case Binary(op=op, a=a, b=b) if op in LOGICAL:
                for known, other in ((a, b), (b, a)):
                    if isinstance(known, Const):
                        return other if bool(known.value) == (op == "and") else known
            case Call(op="isnan") if node.args[0] in ranks:
                return FALSE
            case Call(op="not", args=(Const() as known,)):
                return Const(not known.value, "bool")
            case Select(condition=Const() as known):
                return node.if_true if known.value else node.if_false
            case Cast() if node.value.dtype == node.dtype and (node.value in ranks or isinstance(node.value, Load)):
                return node if node in ranks else node.value
        return node

    return fold_expr(value, visit, lambda node: () if node in ranks else node.operands)
