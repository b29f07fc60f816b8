"""Write out the iterations of a short loop on which the bounds of its inner loops depend.

The loops of a small elimination or a sorting network then have constant extents. They are unrolled unless they become
vector loops, so that their values stay in registers.
"""

from __future__ import annotations

from collections.abc import Iterable

from loopwright.backends.lowering.costs import HOT_WORK, likely_extent, work
from loopwright.backends.lowering.nodes import RARE, Program, mark_taps
from loopwright.ir.arith.index import constant, to_index
from loopwright.ir.stmt import For, ForKind, Stmt, sequence
from loopwright.ir.visit import map_children, substitute_stmt, walk

#: The most iterations of such a loop, and the most instructions that all of them may run.
_LONGEST, _LARGEST = 16, 1024


def expand_triangles(program: Program) -> Program:
    return program.changed(_visit(program.body, 1))


def _visit(stmt: Stmt, runs: int) -> Stmt:
    if runs * work(stmt) < HOT_WORK:
        return stmt
    if not isinstance(stmt, For):
        return map_children(stmt, lambda child: _visit(child, runs))
    if RARE in stmt.annotations:
        return stmt
    if _is_triangle(stmt) and (new := _expanded(stmt)) is not None and runs * work(new) >= HOT_WORK:
        return mark_taps(new, {each.var for each in walk(new) if isinstance(each, For)})
    return stmt.with_body(_visit(stmt.body, runs * likely_extent(stmt)))


def _is_triangle(loop: For) -> bool:
    start, extent = to_index(loop.start), to_index(loop.extent)
    if loop.kind.is_concurrent or start.terms or extent.terms or extent.constant > _LONGEST:
        return False
    inner = [each for each in walk(loop.body) if isinstance(each, For)]
    known = {loop.var, *(each.var for each in inner)}
    leaves = {leaf for each in inner for leaf in to_index(each.extent).leaves}
    return loop.var in leaves and leaves <= known and all(x.kind is ForKind.SERIAL for x in inner)


def _expanded(stmt: Stmt) -> Stmt | None:
    """`stmt` with all its triangles written out, unless it would run too many instructions."""
    parts: Iterable[Stmt] = stmt.children
    if is_triangle := isinstance(stmt, For) and _is_triangle(stmt):
        assert isinstance(stmt, For)
        first, count = to_index(stmt.start).constant, to_index(stmt.extent).constant
        parts = (substitute_stmt(stmt.body, {stmt.var: constant(first + step)}) for step in range(count))
    done: list[Stmt] = []
    for part in map(_expanded, parts):
        if part is None or work(part) + sum(map(work, done)) > _LARGEST:
            return None
        done.append(part)
    new = sequence(done) if is_triangle else stmt.with_children(tuple(done)) if done else stmt
    return new if work(new) <= _LARGEST else None
