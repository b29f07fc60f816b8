"""The choices that a program makes on its indices, and rewriting it where they all go one way.

A choice is a `min` or a `max`, a division or a remainder, or a comparison. Every boundary rule is made of them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import attrs

from loopwright.backends.lowering.costs import UNKNOWN_EXTENT
from loopwright.backends.lowering.nodes import NOTHING, expressions_under, guarded, is_nothing
from loopwright.ir.arith.atoms import inner_atoms, to_do_first
from loopwright.ir.arith.conditions import negate
from loopwright.ir.arith.index import (
    Atom,
    Digit,
    Extreme,
    Index,
    Opaque,
    Product,
    Quotient,
    Remainder,
    constant,
    of_atom,
    opaque,
    parts,
    to_index,
    with_parts,
)
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.expr import LOGICAL, Binary, Call, Cast, Const, Expr, Select, Var, is_index_type
from loopwright.ir.graph import fold
from loopwright.ir.stmt import For, If, Stmt
from loopwright.ir.trampoline import Recursion, each, trampoline
from loopwright.ir.visit import (
    is_index_comparison,
    map_children,
    map_own_expressions,
    own_expressions,
    rebuild,
    walk_expr,
)


class Choices(NamedTuple):
    """The variables that the choices under a statement depend on."""

    #: In index arithmetic, where a choice breaks a run of elements.
    in_indices: frozenset[Var | Opaque]
    #: In conditions that choose between two values or two statements.
    in_selects: frozenset[Var | Opaque]
    #: In conditions that only skip a statement.
    in_guards: frozenset[Var | Opaque]

    def depend_on(self, var: Var) -> bool:
        return any(var in variables for variables in self)


def find_choices(stmt: Stmt) -> Choices:
    found: Choices | None = stmt.memo.get("lowering.choices")
    if found is None:
        indices: set[Var | Opaque] = set()
        conditions: set[Var | Opaque] = set()
        for expr in walk_expr(*own_expressions(stmt)):
            if isinstance(expr, Index):
                indices.update(leaf for atom in expr.terms if _is_choice(atom) for leaf in of_atom(atom).leaves)
            elif is_index_comparison(expr):
                conditions.update(leaf for side in expr.operands for leaf in to_index(side).leaves)
        is_guard = isinstance(stmt, If) and stmt.otherwise is None
        own = (indices, set(), conditions) if is_guard else (indices, conditions, set())
        columns = zip(own, *map(find_choices, stmt.children), strict=True)
        found = stmt.memo["lowering.choices"] = Choices(*(frozenset().union(*column) for column in columns))
    return found


def _is_choice(atom: Atom) -> bool:
    return any(map(_is_choice, atom.factors)) if isinstance(atom, Product) else not isinstance(atom, (Var, Opaque))


def find_partners(stmt: Stmt, var: Var) -> set[Var | Opaque]:
    """What else occurs in the choices that index arithmetic makes on `var`."""
    atoms = (atom for expr in expressions_under(stmt) if isinstance(expr, Index) for atom in expr.terms)
    choices = (of_atom(atom).leaves for atom in atoms if _is_choice(atom))
    return {leaf for leaves in choices if var in leaves for leaf in leaves} - {var}


def atoms_in(index: Index) -> list[Atom]:
    """Each atom of `index` once, the inner ones first."""
    found: dict[Atom, None] = {}
    for outermost in index.terms:
        fold(outermost, lambda atom, _: found.setdefault(atom), lambda atom: () if atom in found else inner_atoms(atom))
    return list(found)


@attrs.frozen
class Scope:
    """What is known at a place. `sizes` are the function's size variables."""

    ranges: Ranges
    sizes: frozenset[Var]
    _typical: list[Ranges] = attrs.field(init=False, factory=list)

    @staticmethod
    def of(entry: Ranges) -> Scope:
        return Scope(entry, frozenset(entry.limits))

    def inside(self, loop: For) -> Scope:
        return Scope(self.ranges.with_loop(loop.var, loop.start, loop.extent), self.sizes)

    def given(self, *constraints: Index) -> Scope:
        return Scope(self.ranges.given(constraints), self.sizes)

    def assuming(self, condition: Expr) -> Scope:
        return Scope(self.ranges.assuming(condition), self.sizes)

    def children(self, stmt: Stmt) -> list[tuple[Stmt, Scope]]:
        """Those of a statement that is no loop, each with what is known in it."""
        if isinstance(stmt, If):
            return list(zip(stmt.children, map(self.assuming, (stmt.condition, negate(stmt.condition))), strict=False))
        return [(child, self) for child in stmt.children]

    def typical_bounds(self, index: Index) -> tuple[int, int]:
        """The bounds if every size is large. They guide a choice and prove nothing."""
        if not self._typical:
            large = dict.fromkeys(self.sizes, (constant(UNKNOWN_EXTENT),) * 2)
            self._typical.append(Ranges({**self.ranges.limits, **large}, self.ranges.facts) if large else self.ranges)
        return self._typical[0].bounds(index)

    def middle(self, index: Index) -> int:
        return sum(self.typical_bounds(index)) // 2


class Settler:
    """Replaces each choice that `scope` decides by its outcome. `known` gives the values of some conditions."""

    def __init__(self, scope: Scope, known: Mapping[Expr, bool] | None = None) -> None:
        self.scope = scope
        self._known = known or {}
        self._values: dict[Expr, Expr] = {expr: Const(truth, "bool") for expr, truth in self._known.items()}
        self._atoms: dict[Atom, Index | None] = {}

    def inside(self, loop: For) -> Settler:
        return Settler(self.scope.inside(loop), self._known)

    def assume(self, *constraints: Index) -> bool:
        """Whether to settle index arithmetic as if all of `constraints` held, which cannot be proved."""
        return False

    def assume_condition(self, constraint: Index) -> bool:
        """The same for a constraint that decides a comparison."""
        return False

    def statement(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, If):
            condition = self.expression(stmt.condition)
            if isinstance(condition, Const):
                return self.statement(stmt.then if condition.value else stmt.otherwise or NOTHING)
            sides = tuple(map(self.statement, stmt.children))
            is_kept = condition is stmt.condition and sides == stmt.children
            return stmt if is_kept and type(stmt) is If else guarded(condition, *sides)  # An `EdgeMask` may move.
        stmt = map_own_expressions(stmt, self.expression)
        if not isinstance(stmt, For):
            return map_children(stmt, self.statement)
        if self.scope.ranges.bounds(to_index(stmt.extent))[1] <= 0:
            return NOTHING
        body = self.inside(stmt).statement(stmt.body)
        return NOTHING if is_nothing(body) else map_children(stmt, lambda _: body)

    def expression(self, expr: Expr) -> Expr:
        return trampoline(self._visit(expr))

    def _visit(self, expr: Expr) -> Recursion[Expr]:
        if (new := self._values.get(expr)) is not None:
            return expr if new == expr else new
        if isinstance(expr, Index):
            yield from each(map(self._visit, expr.data))
            new = self.index(expr)
        elif isinstance(expr, Select):
            new = yield from self._select(expr)
        elif isinstance(expr, Binary) and expr.op in LOGICAL:
            new = yield from self._logical(expr)
        elif isinstance(expr, Binary) and is_index_comparison(expr):
            sides = [to_index(side) for side in expr.operands]
            a, b = yield from each(map(self._visit, sides))
            truth = self._compare(expr.op, to_index(a) - to_index(b))
            new = Const(truth, "bool") if truth is not None else expr if [a, b] == sides else rebuild(expr, (a, b))
        else:
            new = rebuild(expr, (yield from each(map(self._visit, expr.operands))))
            if isinstance(new, Call) and new.op == "not" and isinstance(new.args[0], Const):
                new = negate(new.args[0])
        self._values[expr] = new
        return new

    def _select(self, expr: Select) -> Recursion[Expr]:
        condition = yield self._visit(expr.condition)
        if not isinstance(condition, Const):
            return rebuild(expr, (condition, (yield self._visit(expr.if_true)), (yield self._visit(expr.if_false))))
        taken: Expr = yield self._visit(expr.if_true if condition.value else expr.if_false)
        return Cast(expr.dtype, taken) if is_index_type(expr.dtype) else taken  # The cast keeps it data, which wraps.

    def _logical(self, expr: Binary) -> Recursion[Expr]:
        neutral = Const(expr.op == "and", "bool")
        first: Expr = yield self._visit(expr.a)
        if isinstance(first, Const) and first != neutral:
            return first
        second: Expr = yield self._visit(expr.b)
        if first == neutral or (isinstance(second, Const) and second != neutral and is_index_comparison(first)):
            return second
        return first if second == neutral else rebuild(expr, (first, second))

    def _compare(self, op: str, gap: Index) -> bool | None:
        """The value of `gap op 0`."""
        if gap.has_data:
            return None
        if op not in ("==", "!="):
            constraint = (gap if op[0] == ">" else -gap) - int(len(op) == 1)
            return self._decide(constraint, -constraint - 1, self.assume_condition)
        if self.scope.ranges.is_equal(gap, constant(0)):
            return op == "=="
        return None if self._decide(gap - 1, -gap - 1, self.assume_condition) is None else op == "!="

    def _decide(self, first: Index, second: Index, assume: Callable[[Index], bool]) -> bool | None:
        """True to take the first of two constraints, and False to take the second."""
        if self.scope.ranges.is_nonnegative(first):
            return True
        if self.scope.ranges.is_nonnegative(second):
            return False
        is_first = self.scope.middle(first) >= 0
        return is_first if assume(first if is_first else second) else None

    def index(self, index: Index) -> Index:
        """The data in `index` must have been visited."""
        return index.map_atoms(self._atom)

    def _atom(self, atom: Atom) -> Index | None:
        if atom not in self._atoms:
            for inner in to_do_first(atom, self._atoms):
                self._atom(inner)
            self._atoms[atom] = self._settle_atom(atom)
        return self._atoms[atom]

    def _settle_atom(self, atom: Atom) -> Index | None:
        if isinstance(atom, Opaque):
            data = self._values.get(atom.expr, atom.expr)
            return None if data is atom.expr else opaque(data)
        old = parts(atom)
        if (new := tuple(map(self.index, old))) != old:
            return self.index(with_parts(atom, new))
        if of_atom(atom).has_data:
            return None
        low, high = self.scope.ranges.bounds(of_atom(atom))
        if low == high:
            return constant(low)
        match atom:
            case Extreme():
                is_above = self._decide(atom.a - atom.b, atom.b - atom.a, self.assume)
                return None if is_above is None else atom.a if is_above == (atom.op == "max") else atom.b
            case Digit(modulus=int(modulus)):
                period = self._find_period(atom.source, constant(atom.divisor * modulus))
                return None if period is None else self.index(atom.source // atom.divisor) - period * modulus
            case Digit() | Quotient():
                period = self._find_period(atom.source, constant(0) + atom.divisor)
                return None if period is None else constant(period)
            case Remainder():
                period = self._find_period(atom.source, atom.divisor)
                return None if period is None else atom.source - atom.divisor * period
        return None

    def _find_period(self, source: Index, length: Index) -> int | None:
        """`source // length`, where `source` spans less than two lengths: a wrapped border, and not a pattern."""
        (low, high), size = self.scope.typical_bounds(source), self.scope.middle(length)
        if high - low + 1 >= 2 * size or size <= 0:
            return None
        period = (low + high) // 2 // size
        ends = (source - length * period, length * (period + 1) - 1 - source)
        unproved = [end for end in ends if not self.scope.ranges.is_nonnegative(end)]
        return period if not unproved or self.assume(*unproved) else None
