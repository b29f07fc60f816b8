"""Make the bounds checks that the sizes alone decide once, in front of their nest.

They come from arrays whose lengths have different names, such as an image and the result of a filter. The nest then
compiles as if it had no checks. Sizes that fail run a copy that has them, and is not unrolled.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from loopwright.backends.lowering.choices import Scope, Settler, atoms_in
from loopwright.backends.lowering.costs import WARM_WORK, work
from loopwright.backends.lowering.failures import own_checks
from loopwright.backends.lowering.interior import tightest
from loopwright.backends.lowering.nodes import Abort, Program, guarded, rarely_run
from loopwright.ir.arith.conditions import as_condition, split_condition
from loopwright.ir.arith.index import (
    Atom,
    Digit,
    Index,
    Quotient,
    Remainder,
    constant,
    factors_of,
    of_atom,
    product,
    to_index,
)
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.arith.symbolic_bounds import relax, varies
from loopwright.ir.expr import Expr, Var
from loopwright.ir.stmt import For, If, Let, Stmt, While
from loopwright.ir.visit import conjunction, conjuncts, map_children, map_own_expressions, rewrite_stmt, walk


def check_sizes(program: Program) -> Program:
    entry = Scope.of(Ranges.of(program.func))
    return program.changed(_visit(program.body, entry)) if entry.sizes else program


def _visit(stmt: Stmt, scope: Scope) -> Stmt:
    if work(stmt) < WARM_WORK:
        return stmt
    if not isinstance(stmt, For):
        scopes = iter([inner for _, inner in scope.children(stmt)])
        return map_children(stmt, lambda child: _visit(child, next(scopes)))
    nest = _Nest(stmt)
    unchecked = nest.without_checks(stmt, scope, ())
    if not nest.demands:
        return stmt
    return guarded(conjunction(map(as_condition, tightest(nest.demands))), unchecked, rewrite_stmt(stmt, _rolled))


def _rolled(stmt: Stmt) -> Stmt:
    """The copy keeps its threads and vectors, since a valid call may still need it: a loop may be empty."""
    return rarely_run(stmt) if isinstance(stmt, For) and not stmt.kind.is_concurrent else stmt


class _Nest:
    """`demands` are constraints on the sizes, each the worst case of a check that has been taken out.

    Valid calls should meet them. So only checks count that run all over a box of loops, but for the guards of ragged
    tiles.
    """

    def __init__(self, loop: For) -> None:
        self._bound = frozenset(each.var for each in walk(loop) if isinstance(each, (For, Let)))
        self.demands: list[Index] = []

    def without_checks(self, stmt: Stmt, scope: Scope, guards: tuple[Index, ...]) -> Stmt:
        parts = (part for check in own_checks(stmt) for part in conjuncts(check))
        if passed := {part: True for part in parts if self._demand(part, scope.ranges, guards)}:
            stmt = map_own_expressions(stmt, Settler(scope, passed).expression)
        if isinstance(stmt, For):
            if any(varies(to_index(end), self._bound) for end in (stmt.start, stmt.extent)):
                return stmt
            scope = scope.inside(stmt)
        elif isinstance(stmt, If):
            constraints, others = ([], []) if isinstance(stmt.otherwise, Abort) else split_condition(stmt.condition)
            if others or not all(varies(each, self._bound) for each in constraints):
                return stmt
            then = self.without_checks(stmt.then, scope, (*guards, *constraints))
            return stmt if then is stmt.then and not passed else guarded(stmt.condition, then, stmt.otherwise)
        return stmt if isinstance(stmt, While) else map_children(stmt, lambda x: self.without_checks(x, scope, guards))

    def _demand(self, check: Expr, ranges: Ranges, guards: tuple[Index, ...]) -> bool:
        """Whether `check` is now among the demands."""
        margins, others = split_condition(check)
        if others or len(margins) != 1 or (least := _at_worst(margins[0], guards, self._bound, ranges)) is None:
            return False
        # A proof needs the end of each fused row as a step of its own.
        rows = (of_atom(atom) for atom in margins[0].terms if isinstance(atom, Quotient))
        lemmas = (-row - top for row in rows if (top := _at_worst(-row, (), self._bound, ranges)) is not None)
        known = ranges.given([*guards, *filter(ranges.is_nonnegative, lemmas)])
        if is_proved := known.is_nonnegative(margins[0] - least):
            self.demands.append(least)
        return is_proved


def _at_worst(margin: Index, guards: Sequence[Index], bound: frozenset[Var], ranges: Ranges) -> Index | None:
    """The least value of `margin` where the guards hold, if that can be told exactly and depends on a size."""
    moving, used = _moving_terms(margin, bound), []
    for guard in sorted(guards, key=lambda guard: -len(guard.terms)):
        terms = _moving_terms(guard, bound)
        # A guard that lets the loops reach the margin's worst end says nothing about it.
        if (atom := next((atom for atom in terms if moving.get(atom, 0) * terms[atom] > 0), None)) is None:
            continue
        factor = moving[atom] // terms[atom]
        is_part = factor > 0 and all(margin.terms.get(each) == factor * scale for each, scale in terms.items())
        if is_part and (slack := relax(guard, bound, ranges, upward=False)) and ranges.is_nonnegative(-slack):
            margin -= guard * factor
            used.append(guard)
        elif not ranges.given(used).is_nonnegative(guard):
            return None
    factors = [
        each for atom in _moving_terms(margin, bound) for each in factors_of(atom) if varies(of_atom(each), bound)
    ]
    variables = {_find_swept(each, bound, ranges) for each in factors}
    if None in variables or len(variables) < len(factors):
        return None
    least = relax(margin, bound, ranges, upward=False)
    least = least and least.map_atoms(_last_row)
    if least is None or any(isinstance(atom, (Quotient, Remainder)) for atom in atoms_in(least)):
        return None  # In front of the loops, a divisor may be 0.
    return least if least.terms else None


def _last_row(atom: Atom) -> Index | None:
    """`m - 1` for `(m * n - 1) // n`, which is where a fused loop ends."""
    if not isinstance(atom, Quotient):
        return None
    whole, divisor = (atom.source.map_atoms(_last_row) + 1), atom.divisor
    if len(whole.terms) != 1 or len(divisor.terms) != 1 or whole.constant or divisor.constant:
        return None
    ((above, count),), ((below, length),) = whole.terms.items(), divisor.terms.items()
    rest = product(map(of_atom, (Counter(factors_of(above)) - Counter(factors_of(below))).elements()))
    rows = rest * (count // length)
    return rows - 1 if rows * divisor == whole else None


def _moving_terms(index: Index, bound: frozenset[Var]) -> dict[Atom, int]:
    return {atom: scale for atom, scale in index.terms.items() if varies(of_atom(atom), bound)}


def _find_swept(atom: Atom | None, bound: frozenset[Var], ranges: Ranges) -> Var | None:
    """The loop variable that takes `atom` through its whole range, as it does with what `fuse` makes of it."""
    if not isinstance(atom, (Digit, Quotient, Remainder)):
        return atom if isinstance(atom, Var) and atom in ranges.limits else None
    divisor = constant(0) + atom.divisor
    if varies(divisor, bound) or not ranges.is_nonnegative(divisor - 1):
        return None
    var = _find_swept(atom.source.atom, bound, ranges)
    period = divisor * (atom.modulus or 0) if isinstance(atom, Digit) else divisor * int(isinstance(atom, Remainder))
    if var is None or period == 0:
        return var
    last = relax(atom.source, bound, ranges, upward=True)
    return var if last and ranges.is_nonnegative(last.map_atoms(_last_row) + 1 - period) else None
