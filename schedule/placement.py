"""The loops and bindings that a block gets when it is placed under a loop, to consume or produce a region there."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import attrs

from loopwright.ir.analysis.accesses import Access
from loopwright.ir.analysis.boxes import Span, bound_accesses, unite, widest_extent
from loopwright.ir.analysis.dependence import spans_loop
from loopwright.ir.analysis.hull import varies
from loopwright.ir.analysis.profile import Profile
from loopwright.ir.analysis.sites import Site
from loopwright.ir.conditions import as_condition, tighten
from loopwright.ir.expr import Buffer, Expr, Var
from loopwright.ir.index import Index, of_atom
from loopwright.ir.ranges import Ranges
from loopwright.ir.stmt import For
from loopwright.ir.visit import conjunction
from loopwright.schedule.rebinding import new_loop, ranges_inside


@attrs.frozen
class Placement:
    """New loops, a point in terms of them, and what must be at least 0 for that point to be wanted."""

    loops: list[For]
    point: list[Index]
    constraints: list[Index]
    outer: Ranges

    def predicate(self, more: Iterable[Index] = ()) -> Expr:
        """Those of the constraints, with `more`, that the loops do not already make true."""
        ranges = ranges_inside(self.outer, self.loops)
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
        if extent is None:
            span, extent = whole, whole.extent
        index = span.low
        if keeps_units or extent != 1:
            loops.append(new_loop(f"ax{len(loops)}", extent))
            index += of_atom(loops[-1].var)
        point.append(index)
        constraints += [index - whole.low, whole.high - index, span.high - index]
    return Placement(loops, point, constraints, outer)


def fixed_loops(site: Site, buffer: Buffer) -> list[Var]:
    """The loops of `site` that stand still while one copy of `buffer` is in use."""
    return [loop.var for loop in site.loops if not spans_loop(buffer, loop.stmt)]


def solve_iterators(
    profile: Profile, uses: Sequence[Access], region: Sequence[Span | None], whole: bool
) -> dict[Var, Span]:
    """The range of each iterator that alone decides an axis of `uses`, the block's own accesses to one buffer.

    The instances in it touch `region` at all, or with `whole`, touch nothing else along that axis.
    """
    iterators = [it.var for it in profile.spatial + profile.reduce]
    solved: dict[Var, Span] = {}
    for own, span in zip(bound_accesses(uses, iterators, guarded=False), region, strict=True):
        if own is None or span is None or own.low.terms != own.high.terms:
            continue
        moving = [atom for atom in own.low.terms if varies(of_atom(atom), iterators)]
        if len(moving) == 1 and isinstance(var := moving[0], Var) and var not in solved:
            scale = own.low.terms[var]
            near, far = (own.low, own.high) if whole else (own.high, own.low)
            low, high = span.low - near.without(var), span.high - far.without(var)
            if scale < 0:
                low, high, scale = -high, -low, -scale
            solved[var] = Span(low.ceildiv(scale), high // scale)
    return solved


def unite_solutions(solutions: Sequence[dict[Var, Span]], ranges: Ranges) -> dict[Var, Span]:
    """The ranges that serve every solution. An iterator that one of them leaves free stays free."""
    united = dict(solutions[0])
    for solution in solutions[1:]:
        joined = {var: unite(span, solution.get(var), ranges) for var, span in united.items()}
        united = {var: span for var, span in joined.items() if span is not None}
    return united
