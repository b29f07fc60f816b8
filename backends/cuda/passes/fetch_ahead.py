"""Carry out `prefetch`: a loop loads its next iteration's tiles into registers, and computes while they arrive.

Only a statement that reads nothing which the launch writes is split into its loads and its stores. The stores stay
where they were, so the barriers still hold.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator

import attrs

from loopwright.backends.cuda.nodes import allocations_under, define_once
from loopwright.backends.lowering.nodes import PREFETCH, Allocate, FlatBuffer, Program, written_buffers
from loopwright.ir.arith.conditions import compare
from loopwright.ir.arith.index import Index, constant, of_atom, to_index
from loopwright.ir.expr import Buffer, Load
from loopwright.ir.stmt import For, If, Seq, Stmt, Store, sequence, statements
from loopwright.ir.visit import loads_in, map_children, own_expressions, rewrite_stmt, substitute_stmt, walk

#: The most values that a thread holds for one statement.
_MOST_HELD = 64


@attrs.frozen(eq=False)
class _Held(FlatBuffer):
    """The values of one store, from their load until the next iteration."""


def fetches_ahead(program: Program) -> bool:
    return any(isinstance(allocation.buffer, _Held) for allocation in allocations_under(program.body))


def fetch_ahead(program: Program) -> Program:
    written = written_buffers(program.body)

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and stmt.thread is None and PREFETCH in stmt.annotations:
            return _rotate(stmt, written)
        return stmt

    body = rewrite_stmt(program.body, visit)
    return program if body is program.body else program.changed(define_once(body))


def _rotate(loop: For, written: Collection[Buffer]) -> Stmt:
    stmts = list(statements(loop.body))
    fetches = [stmt for stmt in stmts if _is_fetch(stmt, written) and _is_requested(stmt, loop)]
    runs = [pair for fetch in fetches for pair in _count_runs(fetch)]
    held = {
        store: _Held(f"{store.buffer.name}_ahead", (constant(count),), store.buffer.dtype, "local", ())
        for store, count in runs
    }
    if not runs or len(held) < len(runs) or loads_in(loop.start, loop.extent):
        return loop
    loads = sequence(_map_stores(each, lambda old, run: Store(held[old], (run,), old.value)) for each in fetches)
    start, following = to_index(loop.start), of_atom(loop.var) + 1

    def load(iteration: Index) -> Stmt:
        exists = compare("<", iteration, start + to_index(loop.extent))
        return If(exists, substitute_stmt(loads, {loop.var: iteration}))

    def put(old: Store, run: Index) -> Store:
        return attrs.evolve(old, value=Load(held[old], (run,)))

    stmts.insert(stmts.index(fetches[-1]) + 1, load(following))
    body = sequence(_map_stores(stmt, put) if stmt in fetches else stmt for stmt in stmts)
    annotations = {key: value for key, value in loop.annotations.items() if key != PREFETCH}
    result = sequence([load(start), attrs.evolve(loop, body=body, annotations=annotations)])
    for buffer in held.values():
        result = Allocate(buffer, result, buffer.shape)
    return result


def _loads_under(stmt: Stmt) -> list[Load]:
    return loads_in(*(expr for inner in walk(stmt) for expr in own_expressions(inner)))


def _is_requested(stmt: Stmt, loop: For) -> bool:
    """The annotation is one distance, or a distance for each of some buffers."""
    request = loop.annotations[PREFETCH]
    names = {load.buffer.name for load in _loads_under(stmt)}
    return any(request.get(name) if isinstance(request, dict) else request for name in names)


def _is_fetch(stmt: Stmt, written: Collection[Buffer]) -> bool:
    """Whether `stmt` is a few stores, which have the same values and conditions whenever they run."""
    for inner in walk(stmt):
        if not isinstance(inner, Store | Seq | If | For):
            return False
        if isinstance(inner, For) and (to_index(inner.extent).terms or to_index(inner.extent).constant < 1):
            return False
    is_few = sum(count for _, count in _count_runs(stmt)) <= _MOST_HELD
    return is_few and not any(load.buffer in written for load in _loads_under(stmt))


def _count_runs(stmt: Stmt, extents: tuple[int, ...] = ()) -> Iterator[tuple[Store, int]]:
    """Each store, and how often it runs at most."""
    if isinstance(stmt, Store):
        yield stmt, math.prod(extents)
    for child in stmt.children:
        yield from _count_runs(child, (*extents, to_index(stmt.extent).constant) if isinstance(stmt, For) else extents)


def _map_stores(stmt: Stmt, change: Callable[[Store, Index], Store]) -> Stmt:
    """`change` also gets the number of the store's run, among those that `_count_runs` counts."""

    def visit(stmt: Stmt, run: Index) -> Stmt:
        if isinstance(stmt, Store):
            return change(stmt, run)
        if isinstance(stmt, For):
            run = run * to_index(stmt.extent).constant + of_atom(stmt.var) - to_index(stmt.start)
        return map_children(stmt, lambda child: visit(child, run))

    return visit(stmt, constant(0))
