"""Split the loops that run in vector lanes at their borders, so that the interior has plain loads and stores.

A border is where a clamped, mirrored, wrapped or guarded index changes its rule. What lies outside the interior is:

- a few whole vectors, if its position is constant. Their lanes are then known, and need only shuffles.
- scalar code, if it is short and its position is known only at run time.
- split again, if it is long, as the pieces of a concatenation are.

A tile is tested as a whole, so that it keeps its constant extent. A choice on outer variables alone is a scalar, and
splits nothing here.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import attrs

from loopwright.backends.lowering.choices import Scope, Settler, atoms_in, find_choices, find_partners
from loopwright.backends.lowering.costs import WARM_WORK, code_size, largest_extent, likely_extent, work
from loopwright.backends.lowering.interior import Interior, find_interior, tightest
from loopwright.backends.lowering.lanes import MOST_REGISTERS, LaneView, is_asked, is_likely_vector
from loopwright.backends.lowering.nodes import (
    FIXED_EDGE,
    NOTHING,
    RARE,
    TAP,
    Program,
    VectorUnit,
    expressions_under,
    guarded,
    is_nothing,
    mark_taps,
    marked,
    scalar_edge,
)
from loopwright.backends.lowering.passes.partition import LARGEST_TILE, is_tile
from loopwright.ir.arith.conditions import as_condition, tighten
from loopwright.ir.arith.index import Digit, Index, constant, extreme, of_atom, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.expr import Var
from loopwright.ir.stmt import For, ForKind, If, Stmt, sequence
from loopwright.ir.visit import conjunction, is_index_comparison

#: The most iterations of an edge, and the most instructions of one that is unrolled.
_LONGEST_EDGE, _LARGEST_EDGE = 32, 2048
#: A serial loop around a vector loop counts as a stencil's taps up to this extent, and this size when unrolled.
_MOST_TAPS, _LARGEST_TAPS = 11, 256
#: Splitting goes on until the code is this many times as large, plus a constant. No piece counts for less than 8.
_GROWTH, _FREE_SIZE, _LEAST_COST = 6, 64, 8
#: Each cut at a run-time position adds facts and a level of minima and maxima, which every later proof pays for.
_MOST_FACTS = 8
#: A loop with more comparisons of indices than this is left whole, since each proof may use all the others as facts.
_MOST_COMPARISONS = 128


def split_borders(program: Program) -> Program:
    if not any(find_choices(program.body)):
        return program
    return program.changed(_Finder(program.unit).visit(program.body, Scope.of(Ranges.of(program.func)), 1, {}))


class _Finder:
    """Finds the loops to split."""

    def __init__(self, unit: VectorUnit) -> None:
        self._unit = unit
        self._unrolled: set[Var] = set()

    def visit(self, stmt: Stmt, scope: Scope, runs: int, taps: dict[Var, For]) -> Stmt:
        """`stmt` runs about `runs` times. `taps` are the loops around it that are unrolled or short."""
        if not any(find_choices(stmt)):
            return stmt
        if not isinstance(stmt, For):
            return stmt.with_children(tuple(self.visit(x, inside, runs, taps) for x, inside in scope.children(stmt)))
        if (new := self._split(stmt, scope, runs, taps)) is not stmt or is_asked(stmt):
            return new
        inner_taps = {**taps, stmt.var: stmt} if _may_hold_taps(stmt) else taps
        loop = stmt.with_body(self.visit(stmt.body, scope.inside(stmt), runs * likely_extent(stmt), inner_taps))
        if stmt.var not in self._unrolled:
            return loop
        self._unrolled.remove(stmt.var)
        return marked(loop, TAP)

    def _split(self, loop: For, scope: Scope, runs: int, taps: dict[Var, For]) -> Stmt:
        choices = find_choices(loop.body)
        if not choices.depend_on(loop.var) or not is_likely_vector(loop):
            return loop
        if to_index(loop.start).has_data or to_index(loop.extent).has_data:
            return loop
        if sum(map(is_index_comparison, expressions_under(loop.body))) > _MOST_COMPARISONS:
            return loop
        view = LaneView.of(loop)
        is_masked = loop.var not in choices.in_indices and view.is_maskable(self._unit)
        is_ragged_tile = is_tile(loop) and loop.var not in choices.in_selects
        is_cold = is_ragged_tile or runs * work(loop) < WARM_WORK
        if is_masked and (RARE in loop.annotations or (is_cold and is_asked(loop))):
            return loop
        taps = {var: outer for var, outer in taps.items() if is_masked or _could_unroll(outer)}
        has_one_edge = is_masked and view.is_accumulating_tile(self._unit)
        allowance = _GROWTH * code_size(loop.body) + _FREE_SIZE
        splitter = _Splitter(view.native(self._unit), is_masked, has_one_edge, taps, allowance)
        new = splitter.split(loop, scope, ())
        self._unrolled |= splitter.unrolled & taps.keys()
        return new


def _may_hold_taps(loop: For) -> bool:
    extent = to_index(loop.extent)
    is_short = loop.kind is ForKind.SERIAL and extent.constant <= _MOST_TAPS
    return not extent.terms and (is_short or loop.kind is ForKind.UNROLLED)


def _could_unroll(loop: For) -> bool:
    return loop.kind is ForKind.UNROLLED or code_size(loop, {loop.var}) <= _LARGEST_TAPS


def _over(loop: For, start: Index, end: Index, body: Stmt) -> For:
    """Part of `loop`. Later passes see an extent without the facts around it, so a bound on it is spelled out."""
    extent, most = end - start, largest_extent(loop)
    if extent.terms and most <= LARGEST_TILE:
        extent = extreme("min", extent, constant(most))
    return attrs.evolve(loop, start=start, extent=extent, body=body)


class _Test(NamedTuple):
    """A tile lies on the inner side of a border if `constraint` holds. `corner` says where the only other tile is."""

    constraint: Index
    corner: list[Index] | None
    is_common: bool


@attrs.define
class _Splitter:
    """Splits one loop, of `native` lanes to a register. With `is_masked`, its edges need no more than masks."""

    native: int
    is_masked: bool
    #: Whether all the tiles at a border share one masked copy.
    has_one_edge: bool
    outer_loops: dict[Var, For]
    allowance: int
    #: The taps that must be unrolled for the lanes of an edge to be known.
    unrolled: set[Var] = attrs.field(factory=set)

    def split(self, loop: For, scope: Scope, facts: tuple[Index, ...]) -> Stmt:
        """`facts` hold inside the loop."""
        if self.allowance <= 0 or not find_choices(loop.body).depend_on(loop.var):
            return loop
        interior = self._find_interior(loop, scope.inside(loop).given(*facts))
        if not interior.constraints:
            return loop if interior.body is loop.body else loop.with_body(interior.body)
        self.allowance -= max(code_size(interior.body), code_size(loop.body) // 4, _LEAST_COST)
        start, extent = to_index(loop.start), to_index(loop.extent)
        limits = interior.find_limit(upper=False) or start, interior.find_limit(upper=True) or start + extent
        if not any(index.terms for index in (start, extent, *limits)):
            return self._split_fixed(loop, scope, interior, *(limit.constant for limit in limits))
        if not extent.terms and extent.constant <= LARGEST_TILE and not facts:
            return self._split_tile(loop, scope, interior)
        return self._split_exactly(loop, scope, facts, interior)

    def _find_interior(self, loop: For, inside: Scope) -> Interior:
        """A serial loop around this one holds taps if it moves the border by little. Otherwise it steps over tiles."""
        taps = {var for var, outer in self.outer_loops.items() if outer.kind is ForKind.UNROLLED}
        interior = find_interior(loop, inside, taps)
        near = {
            var
            for constraint in interior.constraints
            for var in self.outer_loops
            if 0 < abs(constraint.terms.get(var, 0)) < self.native * abs(constraint.terms[loop.var])
        }
        return find_interior(loop, inside, taps | near) if near else interior

    def _split_fixed(self, loop: For, scope: Scope, interior: Interior, first: int, last: int) -> Stmt:
        """The edges are rounded to whole vectors, which they take from the interior."""
        native, start = self.native, to_index(loop.start).constant
        end = start + to_index(loop.extent).constant
        first, last = min(max(first, start), end), min(max(last, first, start), end)
        if self._may_be_lanes(loop, first - start):
            first = start + self._round_up(first - start)
        if last < end and self._may_be_lanes(loop, end - last):
            last = last - (last - start) % native if self.is_masked else end - self._round_up(end - last)
        if last - first < native and self._may_be_lanes(loop, end - start):
            return self._fixed_side(loop, scope, start, end)
        if first >= last:
            first = last = start + (min(first, last) - start) // native * native
            if not start < first < end:
                return loop
        middle = _over(loop, constant(first), constant(last), interior.body)
        head, tail = self._fixed_side(loop, scope, start, first), self._fixed_side(loop, scope, last, end)
        return sequence([head, NOTHING if first == last or is_nothing(middle.body) else middle, tail])

    def _round_up(self, count: int) -> int:
        return -(-count // self.native) * self.native

    def _may_be_lanes(self, loop: For, count: int) -> bool:
        """Whether `count` iterations at a constant position would make a few vectors of straight code."""
        needs_masks = loop.var not in find_choices(loop.body).in_indices
        if count > self._round_up(_LONGEST_EDGE) + self.native * 2 or (needs_masks and not self.is_masked):
            return False
        size = code_size(loop.body, find_partners(loop.body, loop.var))
        return self._round_up(count) // self.native * size <= _LARGEST_EDGE

    def _fixed_side(self, loop: For, scope: Scope, start: int, end: int) -> Stmt:
        if start >= end:
            return NOTHING
        side = self._settled(_over(loop, constant(start), constant(end), loop.body), scope, ())
        if not isinstance(side, For) or not find_choices(side.body).depend_on(loop.var):
            return side
        edge = self._fixed_edge(side) or (scalar_edge(side) if end - start <= _LONGEST_EDGE else None)
        self.allowance -= code_size(side.body) // (1 if edge else 2)
        return edge or self.split(side, scope, ())

    def _fixed_edge(self, loop: For) -> For | None:
        """The lanes are known once the other variables in the choices are those of unrolled loops."""
        taps = find_partners(loop.body, loop.var)
        variables = {*self.outer_loops, *LaneView.of(loop).inner}
        if not taps <= variables or not self._may_be_lanes(loop, to_index(loop.extent).constant):
            return None
        self.unrolled |= variables & taps
        kind = ForKind.SERIAL if loop.kind is ForKind.PARALLEL else loop.kind
        return marked(attrs.evolve(loop, body=mark_taps(loop.body, variables & taps), kind=kind), FIXED_EDGE)

    def _settled(self, loop: For, scope: Scope, facts: tuple[Index, ...]) -> Stmt:
        body = Settler(scope.inside(loop).given(*facts)).statement(loop.body)
        return NOTHING if is_nothing(body) else loop.with_body(body)

    def _split_tile(self, loop: For, scope: Scope, interior: Interior) -> Stmt:
        ranges, start, extent = scope.ranges, to_index(loop.start), to_index(loop.extent)
        ends = {True: start, False: start + extent - 1}
        worst = [tighten(c.substitute({loop.var: ends[c.terms[loop.var] > 0]})) for c in interior.constraints]
        tests = [_make_test(c, scope) for c in tightest(worst) if not ranges.is_nonnegative(c)]
        inner: Stmt = NOTHING if is_nothing(interior.body) else loop.with_body(interior.body)
        is_short = extent.constant <= MOST_REGISTERS * self.native
        if any(ranges.is_nonnegative(-test.constraint - 1) for test in tests):
            return self._cut_tile(loop, scope, interior)
        if not self.has_one_edge and all(test.corner or (test.is_common and is_short) for test in tests):
            for at, test in reversed(list(enumerate(tests))):
                edge = scope.given(
                    *(passed.constraint for passed in tests[:at]), *test.corner or [-test.constraint - 1]
                )
                side = self._settled(loop, edge, ())
                inner = If(
                    as_condition(test.constraint), inner, self.split(side, edge, ()) if isinstance(side, For) else side
                )
            return inner
        cut = self._cut_tile(loop, scope, interior)
        return guarded(conjunction(as_condition(test.constraint) for test in tests), inner, cut) if is_short else cut

    def _cut_tile(self, loop: For, scope: Scope, interior: Interior) -> Stmt:
        """A tile that a border crosses somewhere. Masks leave a short one's accumulators in registers."""
        if self.is_masked and to_index(loop.extent).constant <= MOST_REGISTERS * self.native:
            return loop
        return self._split_exactly(loop, scope, (), interior)

    def _split_exactly(self, loop: For, scope: Scope, facts: tuple[Index, ...], interior: Interior) -> Stmt:
        var, start, simplify = of_atom(loop.var), to_index(loop.start), scope.ranges.simplify
        end = start + to_index(loop.extent)
        low, high = interior.find_limit(upper=False), interior.find_limit(upper=True)
        first = start if low is None else simplify(extreme("max", start, low))
        last = end if high is None else simplify(extreme("min", end, high))
        if first.terms and first != start and (period := _period(interior)) > 1:
            low = first = start + (first - start).ceildiv(period) * period
        longest = scope.typical_bounds(last - first)[1]
        if longest < 1 or (longest < self.native // 2 and 2 * code_size(interior.body) > code_size(loop.body)):
            return loop
        pieces: list[Stmt] = [NOTHING if is_nothing(interior.body) else _over(loop, first, last, interior.body)]
        if low is not None:
            head = _over(loop, start, simplify(extreme("min", first, end)), loop.body)
            pieces.insert(0, self._side(head, scope, (*facts, low - 1 - var), low - start))
        if high is not None:
            tail = _over(loop, simplify(extreme("max", first, high)), end, loop.body)
            failures = [-c - 1 for c in interior.constraints if c.terms[loop.var] < 0]
            if len(failures) == 1 or not all(is_nothing(self._settled(tail, scope, (fact,))) for fact in failures):
                pieces.append(self._side(tail, scope, (*facts, var - high, var - first), end - high))
        return sequence(pieces)

    def _side(self, loop: For, scope: Scope, facts: tuple[Index, ...], most: Index) -> Stmt:
        """What lies before or after the interior. It has at most `most` iterations."""
        if scope.ranges.is_nonnegative(-most) or scope.ranges.is_nonnegative(-to_index(loop.extent)):
            return NOTHING
        side = self._settled(loop, scope, facts)
        if not isinstance(side, For):
            return side
        is_mixed = find_choices(side.body).depend_on(loop.var)
        for limit in (self.native // 2, _LONGEST_EDGE) if is_mixed else (self.native // 2,):
            if scope.ranges.is_nonnegative(limit - most):
                return scalar_edge(attrs.evolve(side, extent=extreme("min", to_index(side.extent), constant(limit))))
        is_simpler = code_size(side.body) < code_size(loop.body)
        return self.split(side, scope, facts) if is_simpler and len(facts) < _MOST_FACTS else side


def _make_test(constraint: Index, scope: Scope) -> _Test:
    ends = [
        (of_atom(atom), scope.ranges.bounds(of_atom(atom))[scale < 0], scale)
        for atom, scale in constraint.terms.items()
    ]
    least = constraint.constant + sum(end * scale for _, end, scale in ends)
    corner = [end - atom if scale > 0 else atom - end for atom, end, scale in ends] if least == -1 else None
    low, high = scope.typical_bounds(constraint)
    return _Test(constraint, corner, 8 * -low > high - low)


def _period(interior: Interior) -> int:
    """The interior must start a multiple of this from the loop's start for `x // 2` and the like to be a pattern."""
    view = LaneView.of(For(interior.var, constant(1), interior.body))
    digits = [a for use in view.uses for a in atoms_in(use.indices[-1]) if isinstance(a, Digit)]
    periods = [a.divisor * (a.modulus or 1) for a in digits if interior.var in a.source.terms]
    return math.lcm(*(period for period in periods if period <= _LONGEST_EDGE // 4))
