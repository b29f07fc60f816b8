"""The one rewriter of buffer accesses: loads, stores, and the buffers that blocks list and allocate."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence

import attrs

from loopwright.ir.arith.index import Index, Opaque, opaque
from loopwright.ir.expr import Buffer, Expr, Load
from loopwright.ir.stmt import Block, Region, Stmt, Store
from loopwright.ir.visit import fold_expr, map_own_expressions, may_load, rewrite_stmt

#: Gives what takes the place of a load, whose subscripts are already rewritten. It returns a load that it keeps.
LoadMap = Callable[[Load], Expr]
StoreMap = Callable[[Store], Stmt]


def map_loads(expr: Expr, on_load: LoadMap) -> Expr:
    """`expr` with each load replaced, innermost first. An index stays in normal form."""
    if not may_load(expr):
        return expr

    def visit(node: Expr, operands: Sequence[Expr]) -> Expr:
        if not operands:
            pass
        elif type(node) is Index:
            leaves = [leaf for leaf in node.leaves if type(leaf) is Opaque]
            new = {leaf: opaque(e) for leaf, e in zip(leaves, operands, strict=True) if e is not leaf.expr}
            return node.map_leaves(new.get) if new else node
        elif not all(map(operator.is_, node.operands, operands)):
            node = node.with_operands(tuple(operands))
        return on_load(node) if type(node) is Load else node

    return fold_expr(expr, visit, lambda node: node.data if type(node) is Index else node.operands)


def map_own_accesses(stmt: Stmt, on_load: LoadMap, on_store: StoreMap | None = None) -> Stmt:
    """Rewrite the accesses of `stmt` alone. With no `on_store`, a store goes where a load of its element would."""
    stmt = map_own_expressions(stmt, lambda expr: map_loads(expr, on_load))
    if not isinstance(stmt, Store):
        return stmt
    if on_store is not None:
        return on_store(stmt)
    new = on_load(old := Load(stmt.buffer, stmt.indices))
    assert isinstance(new, Load), "a store needs an element to go to"
    return stmt if new is old else Store(new.buffer, new.indices, stmt.value)


def map_accesses(
    stmt: Stmt,
    on_load: LoadMap | None = None,
    on_store: StoreMap | None = None,
    *,
    buffers: Mapping[Buffer, Buffer] | None = None,
    on_block: Callable[[Block], Block] | None = None,
) -> Stmt:
    """`map_own_accesses` for `stmt` and every statement under it, and then `on_block` for each block.

    Each key of `buffers` is replaced where blocks list or allocate it. With no `on_load`, so are its accesses.
    """
    new = buffers or {}

    def swap(load: Load) -> Load:
        return Load(new[load.buffer], load.indices) if load.buffer in new else load

    def visit(node: Stmt) -> Stmt:
        node = map_own_accesses(node, on_load or swap, on_store)
        if isinstance(node, Block):
            node = _swap_declared(node, new) if new else node
            return on_block(node) if on_block else node
        return node

    return rewrite_stmt(stmt, visit)


def _swap_declared(block: Block, new: Mapping[Buffer, Buffer]) -> Block:
    def swap(regions: tuple[Region, ...] | None) -> tuple[Region, ...] | None:
        return regions and tuple(Region(new.get(region.buffer, region.buffer), region.spans) for region in regions)

    if not any(buffer in new for buffer in (*block.declared_buffers, *block.allocations)):
        return block
    allocations = tuple(new.get(buffer, buffer) for buffer in block.allocations)
    return attrs.evolve(
        block, reads=swap(block.declared_reads), writes=swap(block.declared_writes), allocations=allocations
    )
