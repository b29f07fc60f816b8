"""Make a choice between values once for a whole vector loop, where it does not depend on that loop.

Each side gets its own copy of the loop if the copies together are hardly larger than the original, as for the pieces of
a concatenation and for rows of padding. The guarded taps of a stencil get one copy for all the rows in the interior.
"""

from __future__ import annotations

from loopwright.backends.lowering.choices import Scope, Settler, find_choices
from loopwright.backends.lowering.costs import WARM_WORK, code_size, likely_extent, work
from loopwright.backends.lowering.interior import find_outer_interior
from loopwright.backends.lowering.lanes import LaneView, is_asked, is_likely_vector
from loopwright.backends.lowering.nodes import RARE, Failure, Program, VectorUnit, expressions_under, marked
from loopwright.ir.arith.conditions import as_condition, negate, split_condition
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.expr import Binary, Expr, Select, Var
from loopwright.ir.stmt import For, If, Let, Stmt
from loopwright.ir.visit import conjunction, conjuncts, free_variables, walk

#: The instructions that a second copy may add.
_SLACK = 4


def unswitch(program: Program) -> Program:
    return program.changed(_visit(program.body, Scope.of(Ranges.of(program.func)), 1, program.unit))


def _visit(stmt: Stmt, scope: Scope, runs: int, unit: VectorUnit) -> Stmt:
    if not find_choices(stmt).in_selects or runs * work(stmt) < WARM_WORK:
        return stmt
    if not isinstance(stmt, For):
        return stmt.with_children(tuple(_visit(child, inside, runs, unit) for child, inside in scope.children(stmt)))
    if is_likely_vector(stmt) and not LaneView.of(stmt).is_accumulating_tile(unit):
        for rewrite in (_unswitch, _copy_interior):
            if (new := rewrite(stmt, scope)) is not stmt:
                return new
    if is_asked(stmt):
        return stmt
    return stmt.with_body(_visit(stmt.body, scope.inside(stmt), runs * likely_extent(stmt), unit))


def _unswitch(loop: Stmt, scope: Scope) -> Stmt:
    if not isinstance(loop, For) or not (candidates := _find_candidates(loop)):
        return loop
    whole, test, truth = candidates[len(candidates) // 2]  # A chain of choices is halved.
    passed, failed = scope.assuming(test), scope.assuming(negate(test))
    then, otherwise = Settler(passed).statement(loop), Settler(failed, {whole: truth}).statement(loop)
    sizes, size = (code_size(then), code_size(otherwise)), code_size(loop)
    if sum(sizes) > size + _SLACK or max(sizes) >= size:
        return loop
    return If(test, _unswitch(then, passed), _unswitch(otherwise, failed))


def _copy_interior(loop: For, scope: Scope) -> Stmt:
    body, constraints = find_outer_interior(loop, scope.inside(loop))
    if not constraints or code_size(loop.body) - code_size(body) < _SLACK:
        return loop
    return If(conjunction(map(as_condition, constraints)), loop.with_body(body), marked(loop, RARE))


def _find_candidates(loop: For) -> list[tuple[Expr, Expr, bool]]:
    """Conditions of choices, each with a test that the loop does not change, and its value where that test fails."""
    bound, found = {stmt.var for stmt in walk(loop) if isinstance(stmt, (For, Let))}, []
    for expr in expressions_under(loop):
        if isinstance(expr, Select) and not isinstance(expr.if_false, Failure):
            is_either = isinstance(expr.condition, Binary) and expr.condition.op == "or"
            parts = conjuncts(negate(expr.condition) if is_either else expr.condition)
            if fixed := [part for part in parts if _is_fixed(part, bound)]:
                found.append((expr.condition, conjunction(fixed), is_either))
    return found


def _is_fixed(condition: Expr, bound: set[Var]) -> bool:
    return not split_condition(condition)[1] and bound.isdisjoint(free_variables(condition))
