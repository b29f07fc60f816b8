"""Circular windows: how wide one must be, and what a program with some would be without them.

If one iteration of a loop touches at most W neighbouring indices along an axis, and that window only ever moves one
way, then no two elements that are alive at once are equal modulo W.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import attrs

from loopwright.ir.analysis.accesses import Access, Accesses
from loopwright.ir.analysis.boxes import bound_accesses, widest_extent
from loopwright.ir.analysis.cover import is_covered
from loopwright.ir.analysis.dependence import distinct
from loopwright.ir.analysis.iterations.sites import shared_depth
from loopwright.ir.arith.index import Digit, Index, of_atom, to_index
from loopwright.ir.arith.symbolic_bounds import varies
from loopwright.ir.expr import Buffer, Load, Var, find_constant
from loopwright.ir.stmt import Stmt
from loopwright.ir.transform.map_accesses import map_accesses
from loopwright.schedule.rewrite.scoped_block import ScopedBlock


def find_slope(index: Index, var: Var) -> Fraction | None:
    """How far `index` moves on average with each step of `var`, if it only ever moves one way."""
    slopes = []
    for atom, scale in index.terms.items():
        if atom is var:
            slopes.append(Fraction(scale))
        elif varies(of_atom(atom), {var}):
            if not isinstance(atom, Digit) or atom.modulus is not None:
                return None
            if (inner := find_slope(atom.source, var)) is None:
                return None
            slopes.append(inner * scale / atom.divisor)
    return sum(slopes, Fraction()) if len({slope > 0 for slope in slopes}) < 2 else None


def find_width(uses: Sequence[Access], axis: int, depth: int) -> int | None:
    """The width of a window that holds `uses` along `axis`, and moves steadily with the loop at `depth`."""
    site = uses[0].site
    fixed = site.variables[: depth + 1]
    loose = [attrs.evolve(use, site=attrs.evolve(use.site, constraints=())) for use in uses if not use.in_init]
    span = bound_accesses(loose, fixed)[axis]
    width = None if span is None else widest_extent(span, fixed, site.outer_ranges(fixed))
    if span is None or width is None or width.terms or width.constant < 1 or find_slope(span.low, fixed[-1]) is None:
        return None
    return width.constant


def without_windows(stage: ScopedBlock) -> Accesses:
    """The accesses of the scope, with no remainder in those to a temporary where that changes no loaded value."""
    accesses = stage.accesses
    for buffer in filter(stage.owns, stage.root.allocations):
        for axis, size in enumerate(map(find_constant, buffer.shape)):
            if size and (body := _unwrap(accesses.body, buffer, axis, size)):
                whole = Accesses(body, accesses.entry)
                if _fits_window(whole, buffer, axis, size):
                    accesses = whole
    return accesses


def _unwrap(body: Stmt, buffer: Buffer, axis: int, size: int) -> Stmt | None:
    """`body` with `x` for each `x % size` along `axis`, if every access to `buffer` has that form."""
    are_wrapped = []

    def unwrap(load: Load) -> Load:
        if load.buffer is not buffer:
            return load
        digit = to_index(load.indices[axis]).atom
        are_wrapped.append(isinstance(digit, Digit) and digit.modulus == size)
        if not isinstance(digit, Digit):
            return load
        return Load(
            buffer, (*load.indices[:axis], (digit.source // digit.divisor).compact(), *load.indices[axis + 1 :])
        )

    new = map_accesses(body, unwrap)
    return new if are_wrapped and all(are_wrapped) else None


def _fits_window(accesses: Accesses, buffer: Buffer, axis: int, size: int) -> bool:
    uses = accesses.of(buffer)
    if any(use.in_init and all(use.indices != x.indices for x in uses if not x.in_init) for use in uses):
        return False
    for depth in range(min(shared_depth(uses[0].site, use.site) for use in uses)):
        width = find_width(uses, axis, depth)
        if width and width <= size and all(is_covered(accesses, x, depth) for x in distinct(accesses.reads(buffer))):
            return True
    return False
