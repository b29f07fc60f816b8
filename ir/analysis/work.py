"""How much a program computes, counted from its blocks' domains, so that ragged tiles and overlaps add nothing."""

from __future__ import annotations

import math
from collections.abc import Mapping

import attrs

from loopwright.ir.analysis.costs import WHILE_TRIPS
from loopwright.ir.arith.size_equations import find_value
from loopwright.ir.dtypes import is_float
from loopwright.ir.expr import ARITHMETIC, MATH_FUNCTIONS, Binary, Call, Expr, Load, Var
from loopwright.ir.stmt import Block, For, IterKind, Let, PrimFunc, Stmt, Store, While
from loopwright.ir.visit import free_variables

#: Stands for an extent that is read from data, unless the caller knows better.
_DATA_EXTENT = 8


@attrs.define
class Work:
    """Counts of stores, and of operations on data by type. A math function counts as one, and so does each branch."""

    stores: int = 0
    operations: dict[str, int] = attrs.Factory(dict)
    #: The loops and axes whose extents are not known.
    guessed: set[Var] = attrs.Factory(set)

    @property
    def float_operations(self) -> int:
        return sum(count for dtype, count in self.operations.items() if is_float(dtype))


def count_work(func: PrimFunc, sizes: Mapping[Var, int], data_extent: int = _DATA_EXTENT) -> Work:
    """The work of one call. A loop whose extent varies counts as it is in the middle of the loops around it."""
    work = Work()
    _count(func.body, 1, {}, dict(sizes), work, data_extent)
    return work


def _count(
    stmt: Stmt, entries: int, loops: dict[Var, int], values: dict[Var, int], work: Work, data_extent: int
) -> None:
    """`entries` is how often the enclosing block runs, and `loops` are the extents of the loops within it."""

    def span(var: Var, start: Expr, extent: Expr) -> int:
        count = data_extent if (known := find_value(extent, values)) is None else max(known, 0)
        if known is None:
            work.guessed.add(var)
        values[var] = (find_value(start, values) or 0) + count // 2
        return count

    if isinstance(stmt, Block):
        bound = free_variables(*stmt.bindings)
        entries *= math.prod(extent for var, extent in loops.items() if var not in bound)
        extents = {axis: span(axis.var, axis.start, axis.extent) for axis in stmt.iters}
        for axis, binding in zip(stmt.iters, stmt.bindings, strict=True):
            own = free_variables(binding) & loops.keys()
            if own & work.guessed:  # Its domain is all that the data could select, such as every entry of a CSR matrix.
                extents[axis] = min(extents[axis], math.prod(loops[var] for var in own))
        if stmt.init is not None:
            points = math.prod(extent for axis, extent in extents.items() if axis.kind is not IterKind.REDUCE)
            _count(stmt.init, entries * points, {}, values, work, data_extent)
        _count(stmt.body, entries * math.prod(extents.values()), {}, values, work, data_extent)
        return
    if isinstance(stmt, For):
        loops = {**loops, stmt.var: span(stmt.var, stmt.start, stmt.extent)}
    elif isinstance(stmt, While):
        entries *= WHILE_TRIPS
    elif isinstance(stmt, Store | Let):
        times = entries * math.prod(loops.values())
        work.stores += times * isinstance(stmt, Store)
        _count_operations(stmt.value, times, work)
    for child in stmt.children:
        _count(child, entries, loops, values, work, data_extent)


def _count_operations(expr: Expr, times: int, work: Work) -> None:
    """Equal operations count once, as a kernel does them once. Subscripts and index arithmetic do not count."""
    seen: set[Expr] = set()
    pending = [expr]
    while pending:
        if isinstance(node := pending.pop(), Load) or node.is_index or node in seen:
            continue
        seen.add(node)
        pending += node.operands
        if isinstance(node, Binary | Call) and (node.op in ARITHMETIC or node.op in MATH_FUNCTIONS):
            work.operations[node.dtype] = work.operations.get(node.dtype, 0) + times
