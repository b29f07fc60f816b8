"""Rough costs, in simple instructions, from which the passes judge what is worth its compile time."""

from __future__ import annotations

from collections.abc import Container

from loopwright.backends.lowering.nodes import SCALAR_EDGE
from loopwright.ir.analysis.costs import WHILE_TRIPS, expression_cost
from loopwright.ir.arith.index import to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.stmt import For, ForKind, Stmt, Store, While
from loopwright.ir.visit import own_expressions

#: A nest of less work than this ends within tens of microseconds, however it is compiled.
HOT_WORK = 2**18
#: A loop of less work than this is not given more code to save it a few masks.
WARM_WORK = 2**16
#: The extent assumed for a loop whose extent has no small bound.
UNKNOWN_EXTENT = 1024
_EDGE_EXTENT = 2


def largest_extent(loop: For) -> int:
    extent = to_index(loop.extent)
    return Ranges().bounds(extent)[1] if extent.terms else extent.constant


def likely_extent(loop: For) -> int:
    extent, most = to_index(loop.extent), _EDGE_EXTENT if SCALAR_EDGE in loop.annotations else UNKNOWN_EXTENT
    return max(min(largest_extent(loop), most) if extent.terms else extent.constant, 1)


def repeats(stmt: Stmt) -> int:
    """How often a statement that is no `For` is taken to run its condition and its children."""
    return WHILE_TRIPS if isinstance(stmt, While) else 1


def own_cost(stmt: Stmt) -> int:
    """The cost of running `stmt` once, without its children."""
    cost: int | None = stmt.memo.get("lowering.cost")
    if cost is None:
        cost = stmt.memo["lowering.cost"] = expression_cost(*own_expressions(stmt)) + isinstance(stmt, Store)
    return cost


def work(stmt: Stmt) -> int:
    """The cost of running `stmt` with scalars."""
    total: int | None = stmt.memo.get("lowering.work")
    if total is None:
        inner = sum(map(work, stmt.children))
        total = inner * likely_extent(stmt) if isinstance(stmt, For) else (inner + own_cost(stmt)) * repeats(stmt)
        stmt.memo["lowering.work"] = total
    return total


def code_size(stmt: Stmt, unrolled: Container[object] = ()) -> int:
    """The instructions of `stmt`, once the loops that ask for it and those over `unrolled` are unrolled."""
    inner = sum(code_size(child, unrolled) for child in stmt.children)
    if isinstance(stmt, For):
        return inner * likely_extent(stmt) if stmt.kind is ForKind.UNROLLED or stmt.var in unrolled else inner
    return inner + own_cost(stmt)
