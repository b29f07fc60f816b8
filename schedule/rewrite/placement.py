"""The loops and bindings that a block gets when it is placed under a loop, to consume or produce a region there."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import attrs

from loopwright.ir.analysis.accesses import Access
from loopwright.ir.analysis.block_properties import Profile
from loopwright.ir.analysis.boxes import Span, bound_accesses, unite, widest_extent
from loopwright.ir.analysis.dependence import spans_loop
from loopwright.ir.analysis.iterations.sites import Site
from loopwright.ir.arith.conditions import as_condition, tighten
from loopwright.ir.arith.index import Digit, Index, combine, of_atom, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.arith.symbolic_bounds import varies
from loopwright.ir.expr import Buffer, Expr, Var
from loopwright.ir.stmt import BlockIter, For
from loopwright.ir.visit import conjunction
from loopwright.schedule.rewrite.rebinding import new_loop, ranges_inside

#: A longer span comes from a loop that only the type of its loaded bounds limits.
_TYPE_WIDE = 2**30


@attrs.frozen
class Placement:
    """New loops, a point in terms of them, and what must be at least 0 for that point to be wanted."""

    loops: list[For]
    point: list[Index]
    constraints: list[Index]
    outer: Ranges

    def predicate(self, more: Iterable[Index] = (), *, may_be_empty: bool = False) -> Expr:
        """Those of the constraints, with `more`, that the loops do not already make true.

        The init of a reduction that `may_be_empty` runs where a loop does not, and cannot count on its extent.
        """
        ranges = ranges_inside(self.outer, self.loops)
        ranges = ranges.without_facts() if may_be_empty else ranges
        needed: list[Index] = []
        for constraint in (*more, *self.constraints):
            constraint = tighten(ranges.simplify(constraint))
            if not ranges.given(needed).is_nonnegative(constraint):
                needed.append(constraint)
        return conjunction(map(as_condition, needed))

    @property
    def bindings(self) -> tuple[Expr, ...]:
        return tuple(index.compact() for index in self.point)


def place(site: Site, wanted: Sequence[Span | None], domain: Sequence[Span], keeps_units: bool) -> Placement:
    """Loops `ax0, ax1, ...` inside `site` that run along each axis through `wanted`, or else through `domain`."""
    outer = site.loop_ranges
    loops: list[For] = []
    point, constraints = [], []
    for span, whole in zip(wanted, domain, strict=True):
        if span is None or (
            outer.is_nonnegative(whole.low - span.low) and outer.is_nonnegative(span.high - whole.high)
        ):
            span = whole
        elif not span.low.terms and not span.high.terms and not whole.low.terms and not whole.high.terms:
            span = Span(
                max(span.low, whole.low, key=lambda end: end.constant),
                min(span.high, whole.high, key=lambda end: end.constant),
            )
        extent = widest_extent(span, site.variables, outer)
        if extent is None or (extent.constant > _TYPE_WIDE and not outer.is_nonnegative(whole.extent - extent)):
            span, extent = whole, whole.extent
        index = span.low
        if keeps_units or extent != 1:
            loops.append(new_loop(f"ax{len(loops)}", extent))
            index += of_atom(loops[-1].var)
        point.append(index)
        constraints += [index - whole.low, whole.high - index, span.high - index]
    return Placement(loops, point, constraints, outer)


def without_conditions(uses: Sequence[Access]) -> list[Access]:
    """`uses` as if no predicate or condition kept them from running in any iteration."""
    sites = {use.statement_site: attrs.evolve(use.statement_site, constraints=()) for use in uses}
    return [attrs.evolve(use, site=sites[use.statement_site], statement_site=sites[use.statement_site]) for use in uses]


def fixed_loops(site: Site, buffer: Buffer) -> list[Var]:
    """The loops of `site` that stand still while one copy of `buffer` is in use."""
    return [loop.var for loop in site.loops if not spans_loop(buffer, loop.stmt)]


def solve_iterators(
    profile: Profile, uses: Sequence[Access], region: Sequence[Span | None], ranges: Ranges, whole: bool
) -> dict[Var, Span]:
    """The range of each iterator that an axis decides, of `uses`, the block's own accesses to one buffer.

    The instances in it touch `region` at all, or with `whole`, touch nothing else along that axis.
    """
    domain = {it.var: it for it in profile.spatial + profile.reduce}
    solved: dict[Var, Span] = {}
    for own, span in zip(bound_accesses(uses, domain, guarded=False), region, strict=True):
        if own is None or span is None or own.low.terms != own.high.terms:
            continue
        moving = Index({atom: scale for atom, scale in own.low.terms.items() if varies(of_atom(atom), domain)})
        near, far = (own.low, own.high) if whole else (own.high, own.low)
        solved = _invert(moving, Span(span.low - near + moving, span.high - far + moving), domain, ranges) | solved
    return solved


def solve_joined_digits(
    profile: Profile, uses: Sequence[Access], region: Sequence[Span | None], ranges: Ranges, known: Mapping[Var, Span]
) -> dict[Var, Span]:
    """Ranges tighter than the `known` ones, from the axes that are digits of one index, as in [f // 8, f % 8]."""
    domain = {it.var: it for it in profile.spatial + profile.reduce}
    if len({use.indices for use in uses}) != 1:
        return {}
    inside = ranges.with_loops((it.var, to_index(it.start), to_index(it.extent)) for it in domain.values())
    groups: dict[Index, list[tuple[Digit, Span]]] = {}
    for index, span in zip(uses[0].indices, region, strict=True):
        if isinstance(digit := index.atom, Digit) and span and all(atom in domain for atom in digit.source.terms):
            groups.setdefault(digit.source, []).append((digit, span))
    solved: dict[Var, Span] = {}
    for source, digits in groups.items():
        if inside.simplify(combine((of_atom(digit), digit.divisor) for digit, _ in digits)) == source:
            low = combine((span.low, digit.divisor) for digit, span in digits) - source.constant
            high = combine((span.high, digit.divisor) for digit, span in digits) - source.constant
            solved |= _invert(Index(source.terms), Span(ranges.simplify(low), ranges.simplify(high)), domain, ranges)
    widths = {var: known[var].extent if var in known else to_index(domain[var].extent) for var in solved}
    return {var: span for var, span in solved.items() if ranges.is_less(span.extent, widths[var])}


def _invert(index: Index, span: Span, domain: Mapping[Var, BlockIter], ranges: Ranges) -> dict[Var, Span]:
    """Ranges of the iterators outside which `index`, a sum of terms that all move with them, leaves `span`."""
    if len(index.terms) != 1:
        return _invert_tiles(index, span, domain, ranges)
    ((atom, scale),) = index.terms.items()
    low, high = (span.low, span.high) if scale > 0 else (-span.high, -span.low)
    span = Span(low.ceildiv(abs(scale)), high // abs(scale))
    if isinstance(atom, Digit) and atom.modulus is None and all(part in domain for part in atom.source.terms):
        source, shift = Index(atom.source.terms), atom.source.constant
        undivided = Span(span.low * atom.divisor - shift, (span.high + 1) * atom.divisor - 1 - shift)
        return _invert(source, undivided, domain, ranges)
    return {atom: span} if isinstance(atom, Var) else {}


def _invert_tiles(index: Index, span: Span, domain: Mapping[Var, BlockIter], ranges: Ranges) -> dict[Var, Span]:
    """`outer * step + inner`, where `inner` stays below `step`, as in a pooling window or a reshape."""
    if not index.terms or not all(atom in domain and scale > 0 for atom, scale in index.terms.items()):
        return {}
    outer, step = max(index.terms.items(), key=lambda term: term[1])
    inner = index.without(outer)
    inside = ranges.with_loops((it.var, to_index(it.start), to_index(it.extent)) for it in domain.values())
    least, most = inside.bounds(inner)
    if least < 0 or most >= step or step == 1:
        return {}
    assert isinstance(outer, Var)
    first, last = ranges.simplify(span.low // step), ranges.simplify(span.high // step)
    solved = {outer: Span(first, last)}
    if first == last:
        within = Span(ranges.simplify(span.low % step), ranges.simplify(span.high % step))
        solved |= _invert(inner, within, domain, ranges)
    return solved


def unite_solutions(solutions: Sequence[dict[Var, Span]], ranges: Ranges) -> dict[Var, Span]:
    """The ranges that serve every solution. An iterator that one of them leaves free stays free."""
    united = dict(solutions[0])
    for solution in solutions[1:]:
        joined = {var: unite(span, solution.get(var), ranges) for var, span in united.items()}
        united = {var: span for var, span in joined.items() if span is not None}
    return united
