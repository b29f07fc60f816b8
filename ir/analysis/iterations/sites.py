"""A site: the iterations in which one place in a program runs, in terms of the loops around it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import attrs

from loopwright.ir.analysis.costs import WHILE_TRIPS
from loopwright.ir.arith.conditions import split_condition
from loopwright.ir.arith.index import Index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.expr import Const, Expr, Var
from loopwright.ir.lazy import cached_property
from loopwright.ir.stmt import Block, For, IterKind, Stmt, While
from loopwright.ir.visit import free_variables, loads_in


@attrs.frozen(eq=False)
class Loop:
    """A loop around a site, with its range in terms of the loops around it. Its variable is never substituted."""

    stmt: For
    var: Var
    start: Index
    extent: Index
    #: The ranges inside this loop, by the entry and the other loops that they count.
    ranges: dict[object, Ranges] = attrs.field(init=False, factory=dict, repr=False)


def as_counted(loop: While) -> For:
    """What stands for `loop` among the loops of a site, where a guard says that any iteration may be missing.

    No subscript uses its variable, and no analysis compares more than two iterations, so its extent is only a guess.
    """
    counted: For | None = loop.memo.get("counted")
    if counted is None:
        counted = loop.memo["counted"] = For(Var("while"), Const(WHILE_TRIPS), loop.body)
    return counted


@attrs.frozen(eq=False)
class Guard:
    """A condition that is no constraint: one on data, or a disjunction. Sites that share the object share its value."""

    condition: Expr | None
    #: Whether it says that an iteration of a while loop takes place.
    is_while: bool = False

    def may_vary(self, loops: Collection[Var]) -> bool:
        """Whether its value may differ between iterations of `loops`."""
        condition = self.condition
        return condition is None or bool(loads_in(condition)) or not free_variables(condition).isdisjoint(loops)


@attrs.frozen(eq=False, slots=False)
class Site:
    """The points of `loops` at which every constraint is at least 0 and every guard holds.

    `path` lists the statements that enclose the place, outermost first. `pinned` loops are those that an init sees
    only the first iteration of. Loops of one iteration never occur in a constraint or an index.
    """

    entry: Ranges
    loops: tuple[Loop, ...] = ()
    constraints: tuple[Index, ...] = ()
    guards: tuple[Guard, ...] = ()
    path: tuple[Stmt, ...] = ()
    pinned: frozenset[Var] = frozenset()

    @cached_property
    def ranges(self) -> Ranges:
        return self.loop_ranges.given(self.constraints)

    @cached_property
    def loop_ranges(self) -> Ranges:
        return _ranges_in(self.entry, self.loops)

    @cached_property
    def variables(self) -> tuple[Var, ...]:
        return tuple([loop.var for loop in self.loops])

    @cached_property
    def memo(self) -> dict[object, Any]:
        """What analyses derived from this site."""
        return {}

    def outer_ranges(self, fixed: Collection[Var]) -> Ranges:
        """What the ranges of the `fixed` loops alone say."""
        return _ranges_in(self.entry, tuple([loop for loop in self.loops if loop.var in fixed]))

    def entering(self, stmt: Stmt) -> Site:
        return Site(self.entry, self.loops, self.constraints, self.guards, (*self.path, stmt), self.pinned)

    def assuming(self, condition: Expr) -> Site:
        constraints, others = split_condition(condition)
        if not constraints and not others:
            return self
        guards = self.guards + tuple(map(Guard, others))
        return Site(self.entry, self.loops, self.constraints + tuple(constraints), guards, self.path, self.pinned)

    def depth_of(self, loop: For) -> int:
        """The number of loops outside `loop`."""
        return self.variables.index(loop.var)

    def loops_in(self, indices: Iterable[Index]) -> list[Loop]:
        """The loops that occur in `indices`, outermost first."""
        used = {var for index in indices for var in index.variables}
        return [loop for loop in self.loops if loop.var in used]


def _ranges_in(entry: Ranges, loops: tuple[Loop, ...]) -> Ranges:
    """Sites in the same loops share their ranges, and with those the bounds and simplifications found so far."""
    if not loops:
        return entry
    known, key = loops[-1].ranges, (entry, loops[:-1])
    if key not in known:
        known[key] = entry.with_loops([(loop.var, loop.start, loop.extent) for loop in loops])
    return known[key]


def shared_depth(first: Site, second: Site) -> int:
    """The number of loops around both sites."""
    depth = 0
    for a, b in zip(first.variables, second.variables, strict=False):
        if a is not b:
            break
        depth += 1
    return depth


@attrs.frozen(eq=False, slots=False)
class BlockSite:
    """Where a block's predicate holds, and each iterator's value and declared start there.

    `version` is the site of the nearest version around the block.
    """

    block: Block
    site: Site
    values: tuple[Index, ...]
    starts: tuple[Index, ...]
    extents: tuple[Index, ...]
    version: Site | None = None
    memo: dict[str, Site] = attrs.field(init=False, factory=dict)

    def for_empty_domain(self, ranges: Ranges) -> Ranges:
        """What is left of `ranges` where the init runs alone: no loop need have an iteration, but the version holds."""
        return ranges.without_facts().given(self.version.constraints if self.version else ())

    @cached_property
    def own_guards(self) -> tuple[Guard, ...]:
        """The site's guards, without those that hold throughout the version."""
        return self.site.guards[len(self.version.guards) :] if self.version else self.site.guards

    @cached_property
    def spatial_values(self) -> list[Index]:
        return [v for it, v in zip(self.block.iters, self.values, strict=True) if it.kind is not IterKind.REDUCE]

    @cached_property
    def reduce_offsets(self) -> list[Index]:
        """How far each reduce iterator is from its start."""
        rows = zip(self.block.iters, self.values, self.starts, strict=True)
        return [value - start for it, value, start in rows if it.kind is IterKind.REDUCE]

    @cached_property
    def reduce_extents(self) -> list[Index]:
        return [e for it, e in zip(self.block.iters, self.extents, strict=True) if it.kind is IterKind.REDUCE]

    @cached_property
    def may_be_empty(self) -> bool:
        """Whether the block has an init that may run alone, for a reduce domain with no points."""
        extents = () if self.block.init is None else self.reduce_extents
        is_symbolic = any(extent.terms for extent in extents)
        ranges = self.for_empty_domain(self.site.loop_ranges) if is_symbolic else self.site.entry
        return not all(ranges.is_nonnegative(extent - 1) for extent in extents)

    @cached_property
    def skippable_loops(self) -> list[Loop]:
        """The loops that may have no iteration while the init still runs."""
        if not self.may_be_empty:
            return []
        spatial, ranges = self.site.loops_in(self.spatial_values), self.for_empty_domain(self.site.loop_ranges)
        return [x for x in self.site.loops if x not in spatial and not ranges.is_nonnegative(x.extent - 1)]

    @cached_property
    def reduce_loops(self) -> list[Loop]:
        return self.site.loops_in(self.reduce_offsets)

    @cached_property
    def reduce_depth(self) -> int:
        """The number of loops outside the first that moves a reduce iterator."""
        return self.site.loops.index(self.reduce_loops[0]) if self.reduce_loops else len(self.site.loops)
