"""An empty reduce domain runs the init once for each spatial point: add that beside each loop that may be empty."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import attrs

from loopwright.backends.lowering.nodes import Allocate, Program
from loopwright.backends.lowering.placement import Placement
from loopwright.ir.arith.conditions import compare, negate
from loopwright.ir.arith.index import to_index
from loopwright.ir.expr import Binary, Buffer, Expr, Load, Var
from loopwright.ir.stmt import Block, For, If, IterKind, Let, Seq, Stmt, While, sequence
from loopwright.ir.transform.map_accesses import map_accesses
from loopwright.ir.transform.rename import defined_variables
from loopwright.ir.visit import (
    conjunction,
    conjuncts,
    free_variables,
    loads_in,
    map_children,
    own_expressions,
    substitute,
    walk,
)


def add_empty_inits(program: Program) -> Program:
    placements = dict(program.placements)

    def visit(stmt: Stmt) -> Stmt:
        new = map_children(stmt, visit)
        if (
            isinstance(stmt, For)
            and _may_be_empty(stmt.extent)
            and (nests := list(_nests(stmt.body, (stmt,), placements)))
        ):
            return If(_is_empty(stmt.extent), sequence(nests), new)
        return new

    return attrs.evolve(program, body=visit(program.body), placements=placements)


def _may_be_empty(extent: Expr) -> bool:
    count = to_index(extent)
    return not count.is_constant or count.constant <= 0


def _is_empty(extent: Expr) -> Expr:
    return compare("<=", to_index(extent), 0)


def _nests(stmt: Stmt, path: tuple[Stmt, ...], placements: dict[Buffer, Placement]) -> Iterator[Stmt]:
    if isinstance(stmt, Block):
        if stmt.init is not None and (nest := _find_nest(stmt, stmt.init, path, placements)) is not None:
            yield nest
    elif isinstance(stmt, If):
        for branch, condition in zip(stmt.children, (stmt.condition, negate(stmt.condition)), strict=False):
            yield from _nests(branch, (*path, If(condition, branch)), placements)
    elif not isinstance(stmt, While):
        for child in stmt.children:
            yield from _nests(child, path if isinstance(stmt, Seq) else (*path, stmt), placements)


def _find_nest(block: Block, init: Stmt, path: tuple[Stmt, ...], placements: dict[Buffer, Placement]) -> Stmt | None:
    """The init under those statements of `path` that choose a spatial point. The first of `path` is the empty loop."""
    reduced = [axis for axis in block.iters if axis.kind is IterKind.REDUCE]
    empty = [_is_empty(axis.extent) for axis in reduced if _may_be_empty(axis.extent)]
    bindings = tuple(
        axis.start if axis in reduced else binding for axis, binding in zip(block.iters, block.bindings, strict=True)
    )
    spatial = free_variables(*(value for axis, value in zip(block.iters, bindings, strict=True) if axis not in reduced))
    missing: set[Var] = set()
    for stmt in path:
        if isinstance(stmt, (For, Let)) and (
            (isinstance(stmt, For) and stmt.var not in spatial) or missing & free_variables(*own_expressions(stmt))
        ):
            missing.add(stmt.var)
    assert isinstance(path[0], For)
    if not empty or path[0].var not in missing or missing & free_variables(*bindings, *empty):
        return None

    # A loop that no iterator uses counts as standing at its start.
    idle = missing - free_variables(*block.bindings)
    starts = {stmt.var: stmt.start for stmt in path if isinstance(stmt, For) and stmt.var in idle}

    def known_part(condition: Expr) -> Expr:
        condition = substitute(condition, starts)
        return conjunction(part for part in conjuncts(condition) if not missing & free_variables(part))

    is_empty = functools.reduce(lambda a, b: Binary("or", a, b, "bool"), empty)
    predicate = conjunction([is_empty, known_part(block.predicate)])
    for buffer in (*block.allocations, *(stmt.buffer for stmt in path if isinstance(stmt, Allocate))):
        init = _with_own_storage(init, buffer, placements)
    nest: Stmt = Block(block.name, block.iters, bindings, init, predicate)
    for stmt in reversed(path):
        if isinstance(stmt, If):
            nest = If(known_part(stmt.condition), nest)
        elif isinstance(stmt, (For, Let)) and stmt.var not in missing:
            nest = stmt.with_children((nest,))
    return nest


def _with_own_storage(init: Stmt, buffer: Buffer, placements: dict[Buffer, Placement]) -> Stmt:
    """`buffer` is allocated inside the empty loop, so an init that runs beside that loop needs a new one."""
    elements: set[tuple[Expr, ...]] = set()

    def record(load: Load) -> Load:
        if load.buffer is buffer:
            elements.add(load.indices)
        return load

    map_accesses(init, record)
    if not elements:
        return init
    inner, first = {var for stmt in walk(init) for var in defined_variables(stmt)}, next(iter(elements))
    is_one_element = len(elements) == 1 and not loads_in(*first) and inner.isdisjoint(free_variables(*first))
    own = Buffer(buffer.name, () if is_one_element else buffer.shape, buffer.dtype)
    placements[own] = Placement(needs_zeroing=True)

    def move(load: Load) -> Load:
        return Load(own, load.indices[: len(own.shape)]) if load.buffer is buffer else load

    return Allocate(own, map_accesses(init, move), own.shape)
