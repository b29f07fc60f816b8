"""Undoing split and fuse: a change of loop variables after which indices read as they did before.

One-to-one bindings, exact regions and tight bounds are all read off the result.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from loopwright.ir.analysis.iterations.radix import find_plainly_determined
from loopwright.ir.analysis.iterations.sites import Site
from loopwright.ir.arith.conditions import tighten
from loopwright.ir.arith.index import Digit, Index, Quotient, Remainder, constant, of_atom, parts
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.arith.symbolic_bounds import varies
from loopwright.ir.expr import Var

_ZERO = constant(0)


class Untiled:
    """`indices` over the box 0 <= variable < extent, wherever `constraints` are at least 0.

    They take the values that the original indices take at the site, while its `fixed` loops stand still.
    Unless `overlapping` was asked for, the new points and the old ones match one to one.
    """

    def __init__(
        self, indices: Iterable[Index], extents: dict[Var, Index], constraints: Iterable[Index], outer: Ranges
    ):
        self.indices = list(indices)
        self.extents = extents
        self.constraints = list(constraints)
        self.outer = outer
        #: For each original variable, the new ones that decide its value.
        self.origins = {var: {var} for var in extents}

    @property
    def ranges(self) -> Ranges:
        return self.outer.with_loops((var, _ZERO, extent) for var, extent in self.extents.items())

    def run(self, overlapping: bool = False) -> Untiled:
        self._drop_units()
        # Every step keeps the meaning, so it is safe to stop where cuts and joins undo each other.
        for _ in range(16 + 6 * len(self.extents)):
            is_simpler = self._merge(False) or self._tighten() or self._split() or self._eliminate()
            if not is_simpler and not (overlapping and self._merge(True)):
                break
            self._drop_units()
        return self

    def _substitute(self, values: dict[Var, Index]) -> None:
        for group in (self.indices, self.constraints):
            group[:] = [
                index if values.keys().isdisjoint(index.leaves) else index.substitute(values) for index in group
            ]

    def _retrace(self, old: Var, new: set[Var]) -> None:
        for sources in self.origins.values():
            if old in sources:
                sources.remove(old)
                sources.update(new)

    def _drop_units(self) -> None:
        if units := [var for var, extent in self.extents.items() if extent.constant == 1 and not extent.terms]:
            self._substitute(dict.fromkeys(units, _ZERO))
            for var in units:
                del self.extents[var]
                self._retrace(var, set())

    def _sums(self) -> Iterator[Index]:
        pending = self.indices + self.constraints
        while pending:
            yield (index := pending.pop())
            for atom in index.terms:
                if type(atom) is not Var:
                    pending.extend(parts(atom))

    def _merge(self, overlapping: bool) -> bool:
        """Two variables that only occur as outer * step + inner become one."""
        scales: dict[Var, dict[int, int]] = {}
        for position, index in enumerate(self._sums()):
            for atom, scale in index.terms.items():
                if atom in self.extents:
                    scales.setdefault(atom, {})[position] = scale
        for inner, inner_scales in scales.items():
            extent = self.extents[inner]
            for outer, outer_scales in scales.items():
                if outer is inner:
                    continue
                step = _find_ratio(outer_scales, inner_scales)
                if step is not None and overlapping and self.outer.is_nonnegative(extent - step):
                    self.constraints.append(self.extents[outer] - 1)
                    return self._join(outer, inner, (self.extents[outer] - 1) * step + extent)
                if extent == step or (extent.terms and self._steps_by(outer, inner, extent)):
                    return self._join(outer, inner, self.extents[outer] * extent)
        return False

    def _steps_by(self, outer: Var, inner: Var, extent: Index) -> bool:
        indices = self.indices + self.constraints
        if any(outer in x.leaves and inner not in x.leaves for x in indices) or not self.outer.is_nonnegative(extent):
            return False
        joined = {outer: _ZERO, inner: of_atom(outer) * extent + of_atom(inner)}
        return all(index.substitute(joined) == index for index in indices)

    def _join(self, outer: Var, inner: Var, extent: Index) -> bool:
        self._substitute({outer: _ZERO})
        del self.extents[outer]
        self.extents[inner] = extent
        self._retrace(outer, {inner})
        return True

    def _tighten(self) -> bool:
        """A constraint on one variable alone becomes part of its range."""
        for position, constraint in enumerate(self.constraints):
            free = [atom for atom in constraint.terms if atom in self.extents]
            if len(free) > 1:
                largest = max(abs(constraint.terms[var]) for var in free)
                coarse = self.ranges.simplify(constraint // largest) if largest > 1 else constraint
                if len(coarse.leaves) < len(constraint.leaves):
                    self.constraints[position] = coarse
                    return True
            elif free and self._absorb(tighten(constraint), free[0], position):
                return True
        return False

    def _absorb(self, constraint: Index, var: Var, position: int) -> bool:
        scale, rest, extent = constraint.terms[var], constraint.without(var), self.extents[var]
        if scale == -1 and not varies(rest, self.extents):
            if not self.outer.is_less(extent - 2, rest):
                if rest.terms and not extent.terms:  # A ragged tile keeps its constant extent, and its constraint.
                    return False
                if not self.outer.is_less(rest, extent):
                    return False
                self.extents[var] = rest + 1
        elif scale == 1 and not rest.terms:
            if rest.constant < 0:
                del self.constraints[position]
                self._substitute({var: of_atom(var) - rest})
                self.extents[var] = extent + rest
                return True
        else:
            return False
        del self.constraints[position]
        return True

    def _split(self) -> bool:
        """A variable that is divided becomes its quotient and its remainder."""
        for index in self._sums():
            for atom in index.terms:
                if not isinstance(atom, (Digit, Quotient, Remainder)):
                    continue
                var = atom.source.atom
                if not isinstance(var, Var) or var not in self.extents:
                    continue
                if isinstance(atom, Digit):
                    cut = constant(atom.divisor if atom.divisor > 1 else atom.modulus or 1)
                elif varies(cut := atom.divisor, self.extents) or not self.ranges.is_less(_ZERO, cut):
                    continue
                if self._cut(var, cut):
                    return True
        return False

    def _cut(self, var: Var, cut: Index) -> bool:
        extent, high = self.extents[var], Var(var.name, var.dtype)
        count = self.ranges.simplify(extent // cut)
        if count * cut != extent:
            if cut.terms:
                return False
            count = extent.ceildiv(cut)
            self.constraints.append(extent - 1 - of_atom(var))
        self.extents[high], self.extents[var] = count, cut
        self._substitute({var: of_atom(high) * cut + of_atom(var)})
        self._retrace(var, {var, high})
        ranges = self.ranges
        self.indices = [ranges.simplify(index) for index in self.indices]
        self.constraints = [ranges.simplify(constraint) for constraint in self.constraints]
        return True

    def _eliminate(self) -> bool:
        """A variable that no index uses, and that an equality ties to the others, gives way to its value."""
        for constraint in self.constraints if len(self.constraints) > 1 else ():
            if (opposite := -constraint) not in self.constraints:
                continue
            for var, extent in self.extents.items():
                if constraint.terms.get(var) != -1 or varies(value := constraint.without(var), {var}):
                    continue
                if not any(var in index.variables for index in self.indices):
                    self.constraints = [c for c in self.constraints if c not in (constraint, opposite)]
                    self._substitute({var: value})
                    del self.extents[var]
                    self._retrace(var, set(value.variables & self.extents.keys()))
                    ranges = self.ranges
                    self.constraints += [c for c in (value, extent - 1 - value) if not ranges.is_nonnegative(c)]
                    return True
        return False

    def determined(self) -> set[Var]:
        """The original variables that have the same value wherever the indices do."""
        unknown = {var for var, extent in self.extents.items() if not extent.terms or self.outer.bounds(extent)[1] > 1}
        indices = [index for index in self.indices if not index.has_data]
        ranges = None
        while True:
            before = len(unknown)
            for index in indices:
                terms = [(abs(s), atom) for atom, s in index.terms.items() if varies(of_atom(atom), unknown)]
                terms.sort(key=lambda term: term[0])
                while terms:
                    scale, atom = terms.pop()
                    if terms:
                        ranges = ranges or self.ranges.given(self.constraints)
                        low, high = ranges.bounds(Index({other: index.terms[other] for _, other in terms}))
                        if high - low >= scale:
                            break
                    if isinstance(atom, Var):
                        unknown.discard(atom)
            if len(unknown) in (0, before):
                return {var for var, sources in self.origins.items() if not sources & unknown}


def _find_ratio(outer: dict[int, int], inner: dict[int, int]) -> int | None:
    if outer.keys() != inner.keys():
        return None
    ratios = {outer[key] // scale if outer[key] % scale == 0 else 0 for key, scale in inner.items()}
    return math.prod(ratios) if len(ratios) == 1 and min(ratios) > 0 else None


def untile(site: Site, indices: Sequence[Index], fixed: Collection[Var], overlapping: bool = False) -> Untiled | None:
    """`indices` over the loops of `site` that are not `fixed`, or None if those loops do not form a box."""
    free = [loop for loop in site.loops if loop.var not in fixed]
    extents = {loop.var: loop.extent for loop in free}
    if any(
        varies(loop.extent, extents) or varies(loop.start, extents)
        for loop in free
        if loop.extent.terms or loop.start.terms
    ):
        return None
    shifts = {loop.var: of_atom(loop.var) + loop.start for loop in free if loop.start != 0}
    constraints: Sequence[Index] = site.constraints
    if shifts:
        indices = [index.substitute(shifts) for index in indices]
        constraints = [constraint.substitute(shifts) for constraint in constraints]
    return Untiled(indices, extents, constraints, site.outer_ranges(fixed)).run(overlapping)


def find_determined(site: Site, indices: Sequence[Index], fixed: Collection[Var], wanted: set[Var]) -> set[Var]:
    """Those `wanted` loops that agree in any two iterations with the same `indices` and the same `fixed` loops."""
    if (found := find_plainly_determined(site, indices, fixed, wanted)) is not None:
        return found
    untiled = untile(site, indices, fixed)
    found = set() if untiled is None else untiled.determined() & wanted
    # A fused loop whose outer part stands still is only recognized whole.
    is_divided = any(type(atom) is not Var for index in indices for atom in index.terms)
    if found != wanted and fixed and is_divided and (whole := untile(site, indices, ())):
        found |= whole.determined() & wanted
    return found


def is_one_to_one(site: Site, indices: Sequence[Index], fixed: Collection[Var]) -> bool:
    """Whether the fast tier proves that `indices` differ in any two iterations that agree on the `fixed` loops."""
    free = {var for var in site.variables if var not in fixed}
    return find_determined(site, indices, fixed, free) == free
