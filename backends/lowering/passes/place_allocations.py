"""Move each temporary to the innermost loop that none of its values outlives, and record what it needs there.

A loop may be parallel only because a temporary is private to it. So this pass sees the blocks that the test of that
loop saw, before any pass has taken them apart. `shrink_allocations` applies what it records.
"""

from __future__ import annotations

import attrs

from loopwright.backends.lowering.nodes import Allocate, Program
from loopwright.backends.lowering.placement import PLAIN, find_placement
from loopwright.ir.analysis.accesses import Access, Accesses, collect_accesses
from loopwright.ir.analysis.iterations.sites import as_counted
from loopwright.ir.errors import BuildError
from loopwright.ir.expr import Buffer
from loopwright.ir.limits import MAX_COMPILED_DEPTH
from loopwright.ir.stmt import Block, For, Stmt, While
from loopwright.ir.visit import map_children, walk


def place_allocations(program: Program) -> Program:
    buffers = [buffer for stmt in walk(program.body) if isinstance(stmt, Block) for buffer in stmt.allocations]
    if not buffers:
        return program
    func, placements = program.as_function(), dict(program.placements)
    accesses = collect_accesses(func)
    moved: dict[Stmt, list[Buffer]] = {}
    staying = set()
    for buffer in filter(accesses.of, buffers):
        placements[buffer] = placement = find_placement(func, buffer, placements.get(buffer, PLAIN))
        if loop := _find_loop(accesses, accesses.of(buffer)[0], placement.depth):
            moved.setdefault(loop, []).append(buffer)
        else:
            staying.add(buffer)

    def visit(old: Stmt) -> Stmt:
        stmt = map_children(old, visit)
        if isinstance(stmt, Block) and not staying.issuperset(stmt.allocations):
            return attrs.evolve(stmt, allocations=tuple(buffer for buffer in stmt.allocations if buffer in staying))
        for buffer in reversed(moved.get(as_counted(old) if isinstance(old, While) else old, ())):
            stmt = stmt.with_children((Allocate(buffer, stmt.children[0], buffer.shape),))
        return stmt

    body = visit(program.body)
    _check_depth(body, program.func.name)
    return attrs.evolve(program, body=body, placements=placements)


def _check_depth(root: Stmt, name: str) -> None:
    """Each temporary but the root's becomes a statement around its scope, and the passes recurse on statements."""
    pending = [(child, 1) for child in root.children]
    while pending:
        stmt, depth = pending.pop()
        if (depth := depth + len(stmt.allocations) if isinstance(stmt, Block) else depth) > MAX_COMPILED_DEPTH:
            raise BuildError(
                f"in {name}, statements and the temporaries inside them nest deeper than the limit of "
                f"{MAX_COMPILED_DEPTH}; compute some of the temporaries outside this nest"
            )
        pending += [(child, depth + 1) for child in stmt.children]


def _find_loop(accesses: Accesses, use: Access, depth: int | None) -> For | None:
    """The innermost of the first `depth` loops that repeats, unless that is outside the block that owns the buffer."""
    owners = [stmt for stmt in use.site.path if isinstance(stmt, Block) and use.buffer in stmt.allocations]
    floor = len(accesses.blocks[owners[0]].site.loops) if owners else 0
    return next((loop.stmt for loop in reversed(use.site.loops[floor:depth]) if loop.extent != 1), None)
