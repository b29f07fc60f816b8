"""Walking and rewriting programs. A rewrite reuses every node that it leaves unchanged.

An expression is a graph that may share nodes and be thousands deep, so nothing here visits a shared node twice or
recurses on an expression. Walks that depend on their context use `loopwright.ir.trampoline`.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import attrs

from loopwright.ir.arith.index import Index, Substitution
from loopwright.ir.arith.index import as_data as as_data
from loopwright.ir.arith.index import is_index_comparison as is_index_comparison
from loopwright.ir.expr import TRUE, Binary, Buffer, Const, Expr, Load, Var
from loopwright.ir.graph import fold
from loopwright.ir.stmt import Block, BlockIter, For, If, Let, PrimFunc, Region, Stmt, Store, While

ExprMap = Callable[[Expr], Expr]
_Result = TypeVar("_Result")


def _same(old: Sequence[object], new: Sequence[object]) -> bool:
    return all(map(operator.is_, old, new))


def has_while(stmt: Stmt) -> bool:
    return any(isinstance(inner, While) for inner in walk(stmt))


def walk(stmt: Stmt) -> Iterator[Stmt]:
    """`stmt` and every statement under it, in program order."""
    pending = [stmt]
    while pending:
        stmt = pending.pop()
        yield stmt
        pending.extend(reversed(stmt.children))


def walk_expr(*exprs: Expr) -> Iterator[Expr]:
    """The expressions and every expression in them, from left to right. Of equal ones, only the first."""
    pending = list(exprs[::-1])
    seen: set[Expr] = set()
    while pending:
        count = len(seen)
        seen.add(expr := pending.pop())
        if len(seen) > count:
            yield expr
            if operands := expr.operands:
                pending += operands[::-1]


def fold_expr(
    expr: Expr,
    function: Callable[[Expr, Sequence[_Result]], _Result],
    operands_of: Callable[[Expr], Sequence[Expr]] = operator.attrgetter("operands"),
) -> _Result:
    """`function(node, the results for its operands)` for `expr`. It is called once for each node object.

    `operands_of` can stop the descent or lead it elsewhere. A sum of the results counts a shared node at each use:
    to count it once, sum over `walk_expr`.
    """
    return fold(expr, function, operands_of)


def tree_size(expr: Expr) -> int:
    """The number of nodes that `expr` would have if it shared none."""
    return fold_expr(expr, lambda _, sizes: 1 + sum(sizes))


def expr_depth(expr: Expr) -> int:
    """The number of nodes on the longest way down from `expr`."""
    return fold_expr(expr, lambda _, depths: 1 + max(depths, default=0))


def count_uses(*exprs: Expr) -> Counter[Expr]:
    """How often each expression would stand in `exprs` if they shared no node."""
    operands_first: dict[Expr, None] = {}
    for expr in exprs:
        fold_expr(expr, lambda node, _: operands_first.setdefault(node))
    counts = Counter(exprs)
    for node in reversed(operands_first):
        for operand in node.operands:
            counts[operand] += counts[node]
    return counts


def own_expressions(stmt: Stmt) -> tuple[Expr, ...]:
    """What `stmt` itself evaluates, without its children."""
    match stmt:
        case Store():
            return (stmt.value, *stmt.indices)
        case Let():
            return (stmt.value,)
        case If() | While():
            return (stmt.condition,)
        case For():
            return (stmt.start, stmt.extent)
        case Block():
            return (stmt.predicate, *stmt.bindings)
        case _:
            return ()


def free_variables(*exprs: Expr) -> set[Var]:
    found: set[Var] = set()
    others = []
    for expr in exprs:
        if type(expr) is Index:
            found |= expr.variables
        elif type(expr) is Var:
            found.add(expr)
        elif type(expr) is not Const:
            others.append(expr)
    return found.union([part for part in walk_expr(*others) if isinstance(part, Var)]) if others else found


def may_load(expr: Expr) -> bool:
    """False for the usual bounds, bindings and subscripts, which need no walk."""
    return expr.has_data if type(expr) is Index else type(expr) is not Var and type(expr) is not Const


def loads_in(*exprs: Expr) -> list[Load]:
    """The different loads, from left to right."""
    loading = list(filter(may_load, exprs))
    return [part for part in walk_expr(*loading) if isinstance(part, Load)] if loading else []


def size_variables(func: PrimFunc) -> tuple[Var, ...]:
    """The variables in the parameters' shapes and strides that are no parameters themselves, by first appearance."""
    exprs = [e for param in func.params if isinstance(param, Buffer) for e in param.shape_and_strides]
    found = (part for part in walk_expr(*exprs) if isinstance(part, Var))
    return tuple(var for var in dict.fromkeys(found) if var not in func.params)


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that `condition` joins with `and`. True has none."""
    if not (isinstance(condition, Binary) and condition.op == "and"):
        return [] if condition == TRUE else [condition]
    pending: list[Expr] = [condition]
    found, seen = [], set()
    while pending:
        part = pending.pop()
        if not (isinstance(part, Binary) and part.op == "and"):
            found.append(part)
        elif part not in seen:
            seen.add(part)
            pending += (part.b, part.a)
    return [part for part in found if part != TRUE]


def conjunction(conditions: Iterable[Expr]) -> Expr:
    flat = list(dict.fromkeys(part for condition in conditions for part in conjuncts(condition)))
    return functools.reduce(lambda a, b: Binary("and", a, b, "bool"), flat) if flat else TRUE


def rebuild(expr: Expr, operands: Sequence[Expr]) -> Expr:
    """`expr` with these operands: itself, if they are its own."""
    return expr if _same(expr.operands, operands) else expr.with_operands(tuple(operands))


def rewrite_expr(expr: Expr, function: ExprMap) -> Expr:
    """Apply `function` to every node, operands first."""

    def visit(node: Expr, operands: Sequence[Expr]) -> Expr:
        if operands and not all(map(operator.is_, node.operands, operands)):
            node = node.with_operands(tuple(operands))
        return function(node)

    return fold(expr, visit)


def map_children(stmt: Stmt, function: Callable[[Stmt], Stmt]) -> Stmt:
    old = stmt.children
    new = tuple(map(function, old))
    return stmt if _same(old, new) else stmt.with_children(new)


def rewrite_stmt(stmt: Stmt, function: Callable[[Stmt], Stmt]) -> Stmt:
    """Apply `function` to every statement, children first."""
    return function(map_children(stmt, lambda child: rewrite_stmt(child, function)))


def replace_statements(stmt: Stmt, new: Mapping[Stmt, Stmt]) -> Stmt:
    """`stmt` with each key of `new` replaced by its value."""
    return new[stmt] if stmt in new else map_children(stmt, lambda child: replace_statements(child, new))


def map_own_expressions(stmt: Stmt, on_data: ExprMap, on_index: ExprMap | None = None) -> Stmt:
    """Apply `on_index` to the subscripts, extents and bindings of `stmt` alone, and `on_data` to its other values."""
    on_index = on_index or on_data
    match stmt:
        case Store():
            indices, value = tuple(map(on_index, stmt.indices)), on_data(stmt.value)
            return stmt if value is stmt.value and _same(indices, stmt.indices) else Store(stmt.buffer, indices, value)
        case Let():
            return stmt if (value := on_data(stmt.value)) is stmt.value else Let(stmt.var, value, stmt.body)
        case If():
            condition = on_data(stmt.condition)
            return stmt if condition is stmt.condition else If(condition, stmt.then, stmt.otherwise)
        case While():
            return stmt if (condition := on_data(stmt.condition)) is stmt.condition else While(condition, stmt.body)
        case For():
            start, extent = on_index(stmt.start), on_index(stmt.extent)
            return (
                stmt
                if start is stmt.start and extent is stmt.extent
                else attrs.evolve(stmt, start=start, extent=extent)
            )
        case Block():
            return _map_block(stmt, on_data, on_index)
        case _:
            return stmt


def _map_block(block: Block, on_data: ExprMap, on_index: ExprMap) -> Block:
    def map_iter(old: BlockIter) -> BlockIter:
        start, extent = on_index(old.start), on_index(old.extent)
        return old if start is old.start and extent is old.extent else BlockIter(old.var, extent, old.kind, start)

    def map_regions(old: tuple[Region, ...] | None) -> tuple[Region, ...] | None:
        new = old and tuple(Region(r.buffer, tuple((on_index(a), on_index(b)) for a, b in r.spans)) for r in old)
        return old if new == old else new

    new = {
        "iters": tuple(map(map_iter, block.iters)),
        "bindings": tuple(map(on_index, block.bindings)),
        "predicate": on_data(block.predicate),
        "reads": map_regions(block.declared_reads),
        "writes": map_regions(block.declared_writes),
    }
    old = (block.iters, block.bindings, block.predicate, block.declared_reads, block.declared_writes)
    return block if old == tuple(new.values()) else attrs.evolve(block, **new)  # type: ignore[arg-type]


def map_expressions(stmt: Stmt, on_data: ExprMap, on_index: ExprMap | None = None) -> Stmt:
    """`map_own_expressions` for `stmt` and every statement under it."""
    return rewrite_stmt(stmt, lambda node: map_own_expressions(node, on_data, on_index))


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    """Replace variables in a value or a condition. Index arithmetic that lands among data stays exact, in a cast."""
    return Substitution(values).in_data(expr)


def substitute_index(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    """Replace variables in a subscript, an extent or a binding."""
    return Substitution(values).in_index(expr)


def substitute_stmt(stmt: Stmt, values: Mapping[Var, Expr]) -> Stmt:
    """Replace the uses of variables under `stmt`."""
    if not values:
        return stmt
    substitution = Substitution(values)
    return map_expressions(stmt, substitution.in_data, substitution.in_index)
