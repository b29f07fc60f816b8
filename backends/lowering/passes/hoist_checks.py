"""Make the bounds checks of a vector loop once, in front of it.

This takes the checks that every iteration makes and that are linear in the loops, so that the first and the last
iteration decide them. Where one fails, the loop runs in scalar code up to the error.
"""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from loopwright.backends.lowering.choices import Scope, Settler, find_choices
from loopwright.backends.lowering.costs import WARM_WORK, likely_extent, work
from loopwright.backends.lowering.failures import own_checks
from loopwright.backends.lowering.interior import tightest
from loopwright.backends.lowering.lanes import is_asked, is_likely_vector
from loopwright.backends.lowering.nodes import Abort, Program, guarded, scalar_edge
from loopwright.ir.arith.conditions import as_condition, split_condition
from loopwright.ir.arith.index import Index, constant, of_atom, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.arith.symbolic_bounds import varies
from loopwright.ir.expr import Cast, Expr, Var
from loopwright.ir.stmt import For, If, Let, Stmt, While
from loopwright.ir.visit import conjunction, map_children, walk


def hoist_checks(program: Program) -> Program:
    return program.changed(_visit(program.body, Scope.of(Ranges.of(program.func)), 1))


def _visit(stmt: Stmt, scope: Scope, runs: int) -> Stmt:
    if not find_choices(stmt).in_selects or runs * work(stmt) < WARM_WORK:
        return stmt
    if not isinstance(stmt, For):
        return map_children(stmt, lambda child: _visit(child, scope, runs))
    if is_likely_vector(stmt) and ((new := _hoist_reading_bounds(stmt, scope)) is not stmt or is_asked(stmt)):
        return new
    # With no check left between a sparse row and its vector loops, their accumulators can stay in registers.
    if _has_data_bounds(stmt) and (new := _hoist_reading_bounds(stmt, scope)) is not stmt:
        return new
    return stmt.with_body(_visit(stmt.body, scope.inside(stmt), runs * likely_extent(stmt)))


def _has_data_bounds(loop: For) -> bool:
    return to_index(loop.start).has_data or to_index(loop.extent).has_data


def _hoist_reading_bounds(stmt: For, scope: Scope) -> Stmt:
    if not _has_data_bounds(stmt):
        return _hoist(stmt, scope)
    start, extent = Var("start", "int64"), Var("extent", "int64")  # A row of a sparse matrix reads its bounds once.
    loop = attrs.evolve(stmt, start=of_atom(start), extent=of_atom(extent))
    if (new := _hoist(loop, scope)) is loop:
        return stmt
    return Let(start, Cast("int64", to_index(stmt.start)), Let(extent, Cast("int64", to_index(stmt.extent)), new))


def _hoist(loop: For, scope: Scope) -> Stmt:
    bound = {stmt.var for stmt in walk(loop) if isinstance(stmt, (For, Let))}
    worst = (_at_worst(c, loops) for check, loops in _certain_checks(loop, ()) for c in split_condition(check)[0])
    if not (constraints := tightest([constraint for constraint in worst if not varies(constraint, bound)])):
        return loop
    condition = conjunction(as_condition(c) for c in constraints if not scope.ranges.is_nonnegative(c))
    return guarded(condition, Settler(scope.given(*constraints)).statement(loop), scalar_edge(loop))


def _at_worst(constraint: Index, loops: tuple[For, ...]) -> Index:
    for loop in reversed(loops):
        if scale := constraint.terms.get(loop.var):
            end = to_index(loop.start) + (constant(0) if scale > 0 else to_index(loop.extent) - 1)
            constraint = constraint.without(loop.var) + end * scale
    return constraint


def _certain_checks(stmt: Stmt, loops: tuple[For, ...]) -> Iterator[tuple[Expr, tuple[For, ...]]]:
    """The conditions that `stmt` checks whatever its data are, each with the loops around it."""
    yield from ((check, loops) for check in own_checks(stmt))
    if isinstance(stmt, While) or (isinstance(stmt, If) and not isinstance(stmt.otherwise, Abort)):
        return
    for child in stmt.children:
        yield from _certain_checks(child, (*loops, stmt) if isinstance(stmt, For) else loops)
