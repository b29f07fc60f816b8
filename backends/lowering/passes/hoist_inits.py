"""Move each init out of its reduction's loops, where nothing else can tell. The others stay, behind a condition."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from loopwright.backends.lowering.nodes import Allocate, Program
from loopwright.backends.lowering.placement import PLAIN
from loopwright.ir.analysis.accesses import Access, Accesses, collect_accesses
from loopwright.ir.analysis.dependence import find_separating_loops
from loopwright.ir.analysis.iterations.init_site import find_init_site
from loopwright.ir.analysis.iterations.sites import BlockSite, Site
from loopwright.ir.analysis.liveness import find_home
from loopwright.ir.arith.conditions import as_condition
from loopwright.ir.arith.symbolic_bounds import varies
from loopwright.ir.expr import Buffer, Var
from loopwright.ir.stmt import Block, For, If, Seq, Stmt, sequence
from loopwright.ir.visit import conjunction, map_children, walk


def hoist_inits(program: Program) -> Program:
    if not any(isinstance(stmt, Block) and stmt.init is not None for stmt in walk(program.body)):
        return program
    func = program.as_function()
    accesses = collect_accesses(func)

    def allocation_depth(buffer: Buffer) -> int:
        depth = 0 if buffer in func.params else program.placements.get(buffer, PLAIN).depth
        return find_home(func, buffer).depth if depth is None else depth

    before: dict[Var, list[Stmt]] = {}
    hoisted = set()
    for block, placed in accesses.blocks.items():
        if block.init is not None and _can_hoist(accesses, placed, site := find_init_site(placed), allocation_depth):
            before.setdefault(placed.reduce_loops[0].var, []).append(_init_nest(placed, site))
            hoisted.add(block.identity)

    def visit(stmt: Stmt) -> Stmt:
        stmt = map_children(stmt, visit)
        if isinstance(stmt, Block) and stmt.identity in hoisted:
            return attrs.evolve(stmt, init=None)
        return sequence([*before[stmt.var], stmt]) if isinstance(stmt, For) and stmt.var in before else stmt

    return program.changed(visit(program.body))


def _can_hoist(accesses: Accesses, placed: BlockSite, site: Site, allocation_depth: Callable[[Buffer], int]) -> bool:
    if not site.pinned - placed.site.pinned or placed.block.allocations:
        return False
    loop, depth = placed.reduce_loops[0].stmt, placed.reduce_depth
    between = site.path[site.path.index(loop) : -1]
    if site.guards != accesses.loops[loop].guards or not all(
        isinstance(stmt, (For, Seq, If, Allocate)) for stmt in between
    ):
        return False
    in_while = [count for count, guard in enumerate(site.guards, 1) if guard.is_while]
    outside = max([len(placed.version.guards) if placed.version else 0, *in_while])
    if any(isinstance(stmt, For) and accesses.loops[stmt].guards[outside:] for stmt in between):
        return False
    uses = accesses.under(loop)
    inits = [use for use in uses if use.in_init and use.is_under(placed.block)]
    written = {use.buffer for use in uses if use.is_write}
    moving = {inner.var for inner in site.loops[depth:] if inner.extent != 1}
    for buffer in {use.buffer for use in inits} & written:
        same = [use for use in uses if use.buffer is buffer]
        if not _are_one_element_each(same, placed, site, moving):
            return False
        if allocation_depth(buffer) > depth:
            return False
    return not any(index.has_data for index in placed.values)


def _are_one_element_each(uses: list[Access], placed: BlockSite, site: Site, moving: set[Var]) -> bool:
    """Whether only this block touches the buffer, and each spatial point at an element of its own."""
    indices, updates = uses[0].indices, [use for use in uses if not use.in_init]
    if any(use.block is not placed.block or use.indices != indices for use in uses):
        return False
    if not updates or any(varies(index, site.pinned) for index in indices):
        return False
    if any(use.site.variables != site.variables for use in uses):
        return False
    return not moving or moving <= find_separating_loops(updates, placed.reduce_depth, len(site.loops))


def _init_nest(placed: BlockSite, site: Site) -> Stmt:
    block = placed.block
    assert block.init is not None
    inner = site.loops[placed.reduce_depth :]
    first = {loop.var: loop.start for loop in inner if loop.var in site.pinned}
    bindings = tuple(value.substitute(first) for value in placed.values)
    predicate = conjunction(as_condition(constraint.substitute(first)) for constraint in site.constraints)
    nest: Stmt = Block(block.name, block.iters, bindings, block.init, predicate, annotations=block.annotations)
    for loop in reversed(inner):
        nest = attrs.evolve(loop.stmt, start=loop.start, extent=loop.extent, body=nest)
    return nest
