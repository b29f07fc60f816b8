"""How far a stencil's subscript strays from the iterator that it follows, through clamps, mirrors and strides."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fractions import Fraction

import attrs

from loopwright.ir.arith.conditions import compare, negate
from loopwright.ir.arith.index import Digit, Index, extremes_in, of_atom, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.expr import Call, Expr, Select, Var, is_index
from loopwright.ir.visit import loads_in, rewrite_expr, walk_expr

#: How far from its constant term the bound of a difference is looked for.
_SEARCH = 512
#: The most choices that are followed through one subscript.
_MOST_CHOICES = 32

#: A subscript with no choice left in it, and where it takes that form.
Case = tuple[Index, Ranges]


@attrs.frozen
class Reach:
    """A subscript lies between `below` and `above` plus the floor of `slope * var`. The slope is positive."""

    var: Var
    slope: Fraction
    below: int
    above: int

    def lowest(self, value: Index) -> Index:
        return value * self.slope.numerator // self.slope.denominator + self.below

    def highest(self, value: Index) -> Index:
        return value * self.slope.numerator // self.slope.denominator + self.above


def find_upper_bound(index: Index, ranges: Ranges) -> int | None:
    """The least constant that `index` is proved not to exceed."""
    low, high = ranges.bounds(index := ranges.simplify(index))
    if high - low > 2 * _SEARCH:
        low, high = index.constant - _SEARCH, index.constant + _SEARCH
        if not ranges.is_nonnegative(high - index):
            return None
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if ranges.is_nonnegative(middle - index) else (middle + 1, high)
    return high


def find_highest(indices: Iterable[Index], ranges: Ranges) -> Index | None:
    """One of `indices`, raised by the least constant that keeps it at or above all the others."""
    tops: dict[Index, Index] = {}
    for index in sorted(indices, key=lambda each: each.constant):
        tops[index - index.constant] = index
    raised = []
    for top in tops.values():
        gaps = [find_upper_bound(other - top, ranges) for other in tops.values()]
        if None not in gaps:
            raised.append((max(gap or 0 for gap in gaps), top))
    gap, best = min(raised, key=lambda pair: pair[0], default=(0, None))
    return None if best is None else best + gap


def find_lowest(indices: Iterable[Index], ranges: Ranges) -> Index | None:
    highest = find_highest((-index for index in indices), ranges)
    return None if highest is None else -highest


def find_cases(subscript: Index, ranges: Ranges) -> list[Case] | None:
    """The forms that `subscript` takes on each side of its minima, maxima and selections. None if it uses data."""
    pending, cases = [(subscript, ranges)], []
    for _ in range(2 * _MOST_CHOICES):
        index, known = pending.pop()
        if sides := _choose(index):
            pending += [
                (known.assuming(test).simplify(side), known.assuming(test))
                for test, side in sides
                if known.decide(test) is not False
            ]
        elif index.has_data:
            return None
        else:
            cases.append((index, known))
        if not pending:
            return cases
    return None


def _choose(index: Index) -> list[tuple[Expr, Index]]:
    """The two conditions of an innermost choice, each with what `index` is once it is simplified under that."""
    for node in walk_expr(*index.data):
        if isinstance(node, Select) and all(map(is_index, node.operands[1:])) and not loads_in(node.condition):
            test, sides = node.condition, (node.if_true, node.if_false)
        elif isinstance(node, Call) and node.op == "abs" and is_index(value := node.args[0]):
            test, sides = compare(">=", to_index(value), 0), (value, -to_index(value))
        else:
            continue
        return [(test, _replace(index, node, sides[0])), (negate(test), _replace(index, node, sides[1]))]
    if (choice := next(extremes_in(index), None)) is None:
        return []
    return [(compare("<=", choice.a, choice.b), index), (compare(">", choice.a, choice.b), index)]


def _replace(index: Index, old: Expr, new: Expr) -> Index:
    def rewritten(expr: Expr) -> Index:
        return to_index(rewrite_expr(expr, lambda node: new if node == old else node))

    return index.map_leaves(lambda leaf: None if isinstance(leaf, Var) else rewritten(leaf.expr))


def _slope(index: Index, var: Var) -> Fraction:
    slope = Fraction(index.terms.get(var, 0))
    for atom, scale in index.terms.items():
        if isinstance(atom, Digit) and atom.modulus is None:
            slope += _slope(atom.source, var) * scale / atom.divisor
    return slope


def find_reach(cases: Sequence[Case], var: Var) -> Reach | None:
    """Constant bounds on how far the subscript with these `cases` lies from a multiple of `var`."""
    if (slope := max((_slope(index, var) for index, _ in cases), default=Fraction(0))) <= 0:
        return None
    center = Reach(var, slope, 0, 0).lowest(of_atom(var))
    belows, aboves = [], []
    for index, ranges in cases:
        below, above = find_upper_bound(center - index, ranges), find_upper_bound(index - center, ranges)
        if below is None or above is None:
            return None
        belows.append(-below)
        aboves.append(above)
    return Reach(var, slope, min(belows), max(aboves))
