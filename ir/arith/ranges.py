"""What is known about the variables at one place in a program, and the bounds and proofs that follow.

A proof may fail on a true statement, and never succeeds on a false one. Where the place is unreachable, as in a loop
of no iterations, anything may be proved.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from loopwright.ir.arith import intervals
from loopwright.ir.arith.atoms import to_do_first
from loopwright.ir.arith.conditions import negate, split_condition, tighten
from loopwright.ir.arith.index import (
    Atom,
    Digit,
    Extreme,
    Index,
    Opaque,
    Product,
    Quotient,
    Remainder,
    Spelling,
    combine,
    constant,
    factors_of,
    of_atom,
    product,
    to_index,
)
from loopwright.ir.arith.intervals import Interval
from loopwright.ir.arith.rules import simplify_index
from loopwright.ir.dtypes import integer_limits
from loopwright.ir.expr import FALSE, LOGICAL, TRUE, Binary, Buffer, Const, Expr, Var, is_index_type
from loopwright.ir.stmt import PrimFunc
from loopwright.ir.trampoline import Recursion, trampoline
from loopwright.ir.visit import free_variables, is_index_comparison

#: The most steps that one proof may take.
PROOF_BUDGET = 48


class Ranges:
    """Each variable's lowest and highest value, in order of definition, and `facts`: indices that are at least 0.

    Immutable. A variable that it does not know may have any value of its type.
    """

    __slots__ = (
        "_atom_bounds", "_data_bounds", "_eliminated", "_proved", "_refined", "_ties", "facts", "limits", "simplified",
    )  # fmt: skip

    def __init__(self, limits: dict[Var, tuple[Index, Index]] | None = None, facts: tuple[Index, ...] = ()) -> None:
        self.limits = limits or {}
        self.facts = facts
        #: The facts on several atoms. The others are part of their atom's bounds.
        self._ties = [fact for fact in facts if len(fact.terms) > 1]
        self._atom_bounds: dict[Atom, Interval] = {}
        self._data_bounds: dict[Expr, Interval] = {}
        self._refined: dict[Spelling, Interval] = {}
        self._proved: dict[Spelling, bool] = {}
        self._eliminated: dict[tuple[Spelling, int], list[list[Index]]] = {}
        self.simplified: dict[Atom | Expr, Index | None] = {}

    @staticmethod
    def of(func: PrimFunc) -> Ranges:
        """What holds on entry to `func`: no variable in a parameter's shape is negative."""
        return _entry_ranges(func.params)

    def with_loop(self, var: Var, start: Expr, extent: Expr) -> Ranges:
        """The inside of a loop over range(start, start + extent)."""
        return _inside_loop(self, var, to_index(start).spelling, to_index(extent).spelling)

    def _enter(self, var: Var, low: Index, count: Index) -> Ranges:
        if low.has_data or count.has_data:  # Data may change while the loop runs, so only its bounds last.
            least, most = self.bounds(low)[0], self.bounds(low + count)[1] - 1
            return Ranges({**self.limits, var: (constant(least), constant(most))}, self.facts)
        inside = Ranges({**self.limits, var: (low, low + count - 1)}, self.facts)
        if count.terms:
            inside = inside.given(self._facts_of_positive(count))
        return inside

    def with_loops(self, loops: Iterable[tuple[Var, Index, Index]]) -> Ranges:
        """`with_loop` for each variable, start and extent in turn."""
        ranges = self
        plain: list[tuple[Var, int, int]] = []
        for var, start, extent in loops:
            if start.terms or extent.terms:
                ranges = (_inside_box(ranges, tuple(plain)) if plain else ranges).with_loop(var, start, extent)
                plain = []
            else:
                plain.append((var, start.constant, extent.constant))
        return _inside_box(ranges, tuple(plain)) if plain else ranges

    def _facts_of_positive(self, count: Index) -> list[Index]:
        facts = [count - 1]
        for atom, scale in count.terms.items():
            if scale > 0 and isinstance(atom, Digit) and atom.modulus is None:  # No tile exists without an element.
                last = atom.source + (count.without(atom) - 1) // scale * atom.divisor
                facts += self._facts_of_positive(last + 1) if len(count.terms) == 1 else [last]
        if not count.constant and any(isinstance(atom, Product) for atom in count.terms):
            first, *others = map(factors_of, count.terms)
            common = (of_atom(factor) for factor in first if all(factor in other for other in others))
            facts += [f for factor in common if self.bounds(factor)[0] >= 0 for f in self._facts_of_positive(factor)]
        return [fact for fact in facts if self.bounds(fact)[0] < 0]

    def without_facts(self) -> Ranges:
        """The variables' limits alone, which do not say that any loop has an iteration."""
        return Ranges(self.limits) if self.facts else self

    def assuming(self, condition: Expr) -> Ranges:
        """The place where `condition` holds too."""
        return self.given(split_condition(condition)[0])

    def given(self, constraints: Iterable[Index]) -> Ranges:
        """The place where each of `constraints` is at least 0."""
        new = tuple([fact.spelling for fact in constraints if fact.terms and fact not in self.facts])
        return _with_facts(self, new) if new else self

    def bounds(self, index: Index) -> Interval:
        """Constants that `index` lies between, both included."""
        if not self._ties or len(index.terms) < 2:
            return self._sum_bounds(index)
        if (found := self._refined.get(key := index.spelling)) is None:
            low, high = self._sum_bounds(index)
            found = self._refined[key] = self._refine(index, 1, low, 0), -self._refine(index, -1, -high, 0)
        return found

    def _sum_bounds(self, index: Index) -> Interval:
        low = high = index.constant
        known = self._atom_bounds
        for atom, scale in index.terms.items():
            if (interval := known.get(atom)) is None:
                for inner in to_do_first(atom, known, through_data=True):
                    known[inner] = self._bound_atom(inner)
                interval = known[atom] = self._bound_atom(atom)
            low += scale * interval[scale < 0]
            high += scale * interval[scale > 0]
        return low, high

    def _refine(self, index: Index, sign: int, best: int, first: int) -> int:
        """A lower bound of sign * index, from the facts whose terms all occur in it in proportion."""
        terms = index.terms
        for position in range(first, len(self._ties)):
            fact = self._ties[position]
            if not fact.terms.keys() <= terms.keys():
                continue
            atom, scale = next(iter(fact.terms.items()))
            ratio = terms[atom] // scale
            if ratio * sign > 0 and all(terms.get(a) == s * ratio for a, s in fact.terms.items()):
                rest = Index(
                    {a: s for a, s in terms.items() if a not in fact.terms}, index.constant - fact.constant * ratio
                )
                low, high = self._sum_bounds(rest)
                best = max(best, low if sign > 0 else -high)
                best = self._refine(rest, sign, best, position + 1) if rest.terms else best
        return best

    def _bound_atom(self, atom: Atom) -> Interval:
        low, high = self._bound_alone(atom)
        for fact in self.facts:
            if len(fact.terms) == 1 and (scale := fact.terms.get(atom)):
                if scale > 0:
                    low = max(low, -(fact.constant // scale))
                else:
                    high = min(high, fact.constant // -scale)
        return low, high

    def _bound_alone(self, atom: Atom) -> Interval:
        match atom:
            case Var():
                if (limits := self.limits.get(atom)) is None:
                    return integer_limits(atom.dtype)
                return self._sum_bounds(limits[0])[0], self._sum_bounds(limits[1])[1]
            case Digit():
                low, high = (end // atom.divisor for end in self.bounds(atom.source))
                if atom.modulus is None:
                    return low, high
                if low // atom.modulus == high // atom.modulus:
                    return low % atom.modulus, high % atom.modulus
                return 0, atom.modulus - 1
            case Quotient():
                return intervals.divide(self.bounds(atom.source), self.bounds(atom.divisor))
            case Remainder():
                return intervals.remainder(self.bounds(atom.source), self.bounds(atom.divisor))
            case Extreme():
                pick, a, b = min if atom.op == "min" else max, self.bounds(atom.a), self.bounds(atom.b)
                return pick(a[0], b[0]), pick(a[1], b[1])
            case Product():
                return functools.reduce(intervals.multiply, (self.bounds(of_atom(f)) for f in atom.factors))
            case Opaque():
                return intervals.bound_data(atom.expr, self.bounds, self._data_bounds)

    def is_nonnegative(self, index: Index) -> bool:
        """Whether `index >= 0` can be proved."""
        if not index.terms:
            return index.constant >= 0
        if (found := self._proved.get(key := index.spelling)) is None:
            found = self._proved[key] = self._prove(index, self.facts, [PROOF_BUDGET])
        return found

    def is_less(self, a: Index, b: Index) -> bool:
        return self.is_nonnegative(b - a - 1)

    def is_equal(self, a: Index, b: Index) -> bool:
        return a == b or (self.is_nonnegative(a - b) and self.is_nonnegative(b - a))

    def _prove(self, goal: Index, facts: tuple[Index, ...], budget: list[int]) -> bool:
        low, high = self.bounds(goal)
        if low >= 0 or high < 0 or budget[0] <= 0:
            return low >= 0
        budget[0] -= 1
        atoms = goal.terms.keys()
        for position, fact in enumerate(facts):
            weaker = None if atoms.isdisjoint(fact.terms) else _subtract_fact(goal, fact)
            if weaker is not None and self._prove(weaker, facts[:position] + facts[position + 1 :], budget):
                return True
        spelling = goal.spelling
        for number, eliminate in enumerate((self._without_compound, self._without_variable)):
            if (ways := self._eliminated.get((spelling, number))) is None:
                ways = self._eliminated[spelling, number] = eliminate(goal)
            for goals in ways:
                for each in goals:
                    if not self._prove(each, facts, budget):
                        break
                else:
                    return True
        return False

    def _without_compound(self, goal: Index) -> list[list[Index]]:
        """Lists of goals that each imply `goal`, and lack one of its extremes or divisions."""
        for atom, scale in goal.terms.items():
            if type(atom) is Extreme:
                rest = goal.without(atom)
                sides = [combine(((rest, 1), (side, scale))) for side in (atom.a, atom.b)]
                return [sides] if (atom.op == "min") == (scale > 0) else [[side] for side in sides]
        for atom, scale in goal.terms.items():
            if isinstance(atom, (Digit, Quotient, Remainder)) and (weaker := self._undivide(goal, atom, scale)):
                return [[tighten(weaker)]]
        return []

    def _without_variable(self, goal: Index) -> list[list[Index]]:
        """The same for the innermost variable whose limits say something. Extremes go first."""
        kinds = set(map(type, goal.terms))
        if Extreme in kinds:
            return []
        present = {factor for atom in goal.terms for factor in factors_of(atom)} if Product in kinds else goal.terms
        for var, limits in reversed(self.limits.items()):
            if var not in present:
                continue
            if Product in kinds:
                if (weaker := self._at_worst(goal, var)) is not None:
                    return [[weaker]]
            elif (end := limits[goal.terms[var] < 0]).terms:
                return [[goal.without(var) + end * goal.terms[var]]]
        return []

    def _undivide(self, goal: Index, atom: Digit | Quotient | Remainder, scale: int) -> Index | None:
        rest = goal.without(atom)
        if isinstance(atom, Digit):
            if atom.modulus is not None:
                if not any(isinstance(a, Digit) and a.modulus is None for a in rest.terms):
                    return None
                low = self._sum_bounds(of_atom(atom) * scale)[0]
                return rest + low
            divisor = constant(atom.divisor)
        elif self.bounds(divisor := atom.divisor)[0] < 1:
            return None
        if isinstance(atom, Remainder):
            return rest + (divisor - 1) * scale if scale < 0 else rest
        # The quotient q obeys source - divisor < q * divisor <= source, and an integer above -1 is at least 0.
        source = atom.source if scale < 0 else atom.source - divisor + 1
        return rest * divisor + source * scale + divisor - 1

    def _at_worst(self, goal: Index, var: Var) -> Index | None:
        """`goal` with `var` at the end of its range that makes it least, if that can say more than constant bounds."""
        rest, scale = constant(goal.constant), constant(0)
        for atom, factor in goal.terms.items():
            others = [of_atom(f) for f in factors_of(atom) if f is not var]
            if len(others) == len(factors_of(atom)) - 1:
                scale += product(others) * factor
            else:
                rest += of_atom(atom) * factor
        low, high = self.bounds(scale)
        if scale == 0 or low < 0 < high:
            return None
        end = self.limits[var][0 if low >= 0 else 1]
        return rest + scale * end if end.terms or scale.terms else None

    def simplify(self, index: Index) -> Index:
        """An index with the same value here, and the digits and extremes that the ranges decide removed."""
        return simplify_index(index, self)

    def decide(self, condition: Expr) -> bool | None:
        """The value of `condition`, if it has the same one throughout."""
        simple = self.simplify_condition(condition)
        return bool(simple.value) if isinstance(simple, Const) else None

    def simplify_condition(self, condition: Expr) -> Expr:
        """`condition` without the comparisons of indices that the ranges decide."""
        if is_index_comparison(condition):
            return self._simplify_comparison(condition)
        return trampoline(self._simplify_logic(condition, {})) if condition.operands else condition

    def _simplify_logic(self, condition: Expr, done: dict[Expr, Expr]) -> Recursion[Expr]:
        if condition in done:
            return done[condition]
        simple = condition
        if not isinstance(condition, Binary):
            if condition.operands and (pushed := negate(negate(condition))) != condition:
                simple = yield self._simplify_logic(pushed, done)
        elif condition.op in LOGICAL:
            a = yield self._simplify_logic(condition.a, done)
            b = yield self._simplify_logic(condition.b, done)
            neutral = TRUE if condition.op == "and" else FALSE
            if a == neutral or (isinstance(b, Const) and b != neutral):
                simple = b
            else:
                simple = a if b == neutral or isinstance(a, Const) else Binary(condition.op, a, b, "bool")
        elif is_index_comparison(condition):
            simple = self._simplify_comparison(condition)
        done[condition] = simple
        return simple

    def _simplify_comparison(self, condition: Expr) -> Expr:
        assert isinstance(condition, Binary)
        left, right = self.simplify(to_index(condition.a)), self.simplify(to_index(condition.b))
        simple = Binary(condition.op, left.compact(), right.compact(), "bool")
        if condition.op in ("==", "!="):
            if self.is_equal(left, right):
                return Const(condition.op == "==", "bool")
            differ = self.is_less(left, right) or self.is_less(right, left)
            return Const(condition.op == "!=", "bool") if differ else simple
        gap = (right - left if condition.op[0] == "<" else left - right) - int(len(condition.op) == 1)
        return TRUE if self.is_nonnegative(gap) else FALSE if self.is_nonnegative(-gap - 1) else simple


# Each version of a program asks for the same places again. They are shared, and with them the proofs found there.
@functools.lru_cache(maxsize=256)
def _inside_loop(outer: Ranges, var: Var, start: Spelling, extent: Spelling) -> Ranges:
    return outer._enter(var, _spelled(start), _spelled(extent))


@functools.lru_cache(maxsize=256)
def _inside_box(outer: Ranges, loops: tuple[tuple[Var, int, int], ...]) -> Ranges:
    limits = {var: (constant(start), constant(start + extent - 1)) for var, start, extent in loops}
    return Ranges({**outer.limits, **limits}, outer.facts)


@functools.lru_cache(maxsize=256)
def _with_facts(outer: Ranges, facts: tuple[Spelling, ...]) -> Ranges:
    return Ranges(outer.limits, (*outer.facts, *map(_spelled, facts)))


def _spelled(spelling: Spelling) -> Index:
    middle = len(spelling) // 2 + 1
    return Index(dict(zip(spelling[1:middle], spelling[middle:], strict=True)), spelling[0])


def _subtract_fact(goal: Index, fact: Index) -> Index | None:
    """A goal that implies `goal` given `fact`, and has fewer terms in common with it."""
    shared = [(atom, scale) for atom, scale in fact.terms.items() if goal.terms.get(atom, 0) * scale > 0]
    if not shared:
        return None
    atom, scale = max(shared, key=lambda term: abs(term[1]))
    return tighten(goal * abs(scale) - fact * abs(goal.terms[atom]) + abs(scale) - 1)


@functools.lru_cache(maxsize=64)
def _entry_ranges(params: tuple[Buffer | Var, ...]) -> Ranges:
    extents = [extent for param in params for extent in param.shape]
    sizes = sorted((var for var in free_variables(*extents) if is_index_type(var.dtype)), key=lambda var: var.name)
    return Ranges({var: (constant(0), constant(integer_limits(var.dtype)[1])) for var in sizes})
