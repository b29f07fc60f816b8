"""The nodes that exist only while a program is lowered for a GPU, and the tools that its passes share."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from loopwright.backends.lowering.nodes import Allocate
from loopwright.backends.targets.gpu import AXES
from loopwright.ir.arith.index import Index, to_index
from loopwright.ir.expr import Buffer, Expr, Load, Var
from loopwright.ir.stmt import For, ForKind, Stmt
from loopwright.ir.transform.map_accesses import map_accesses
from loopwright.ir.visit import map_children, substitute_stmt, walk

#: A thread's own position along each axis.
POSITIONS = {axis: Var(axis) for axis in AXES}


@attrs.frozen(eq=False, repr=False)
class LaunchNest(Stmt):
    """A top-level statement, which becomes one launch. `title` names it in messages."""

    title: str
    body: Stmt

    @property
    def children(self) -> tuple[Stmt, ...]:
        return (self.body,)

    def with_children(self, children: tuple[Stmt, ...]) -> Stmt:
        return LaunchNest(self.title, children[0])


@attrs.frozen(eq=False, repr=False)
class Barrier(Stmt):
    """Wait until every thread of the block is here, and see all that they have stored."""


def has_barrier(stmt: Stmt) -> bool:
    if "cuda.barrier" not in stmt.memo:
        stmt.memo["cuda.barrier"] = isinstance(stmt, Barrier) or any(map(has_barrier, stmt.children))
    return bool(stmt.memo["cuda.barrier"])


def is_bound(stmt: Stmt, level: str = "") -> bool:
    """Whether `stmt` is a loop that is bound to an axis whose name begins with `level`."""
    return isinstance(stmt, For) and stmt.thread is not None and stmt.thread.startswith(level)


def is_shared(buffer: Buffer) -> bool:
    return buffer.scope.startswith("shared")


def serialized(loop: For, reason: str, notes: list[str]) -> For:
    notes.append(f"loop {loop.var.name} is bound to {loop.thread} but runs serially: {reason}")
    return attrs.evolve(loop, kind=ForKind.SERIAL, thread=None)


def rewrite_accesses(stmt: Stmt, buffer: Buffer, change: Callable[[tuple[Expr, ...]], Load]) -> Stmt:
    """Give each access to `buffer` under `stmt` the place that `change` makes of its subscripts."""
    return map_accesses(stmt, lambda load: change(load.indices) if load.buffer is buffer else load)


def replicate(allocation: Allocate, copy: Index, count: Index) -> Allocate:
    """`count` copies of a temporary, of which each access takes number `copy`.

    They lie end to end along the first axis, so that `storage_align` still finds its axis.
    """
    old, shape = allocation.buffer, allocation.shape
    buffer = old if shape else attrs.evolve(old, shape=(count,))
    rows = to_index(shape[0]) if shape else None

    def change(indices: tuple[Expr, ...]) -> Load:
        return Load(buffer, (copy if rows is None else copy * rows + to_index(indices[0]), *indices[1:]))

    body = rewrite_accesses(allocation.body, old, change)
    return Allocate(buffer, body, (count if rows is None else count * rows, *shape[1:]))


def define_once(stmt: Stmt) -> Stmt:
    """Give a variable or a buffer of its own to each loop or allocation that a pass has copied."""
    seen: set[Var | Buffer] = set()

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For):
            if stmt.var in seen:
                var = attrs.evolve(stmt.var)
                stmt = attrs.evolve(stmt, var=var, body=substitute_stmt(stmt.body, {stmt.var: var}))
            seen.add(stmt.var)
        elif isinstance(stmt, Allocate):
            if stmt.buffer in seen:
                buffer = attrs.evolve(stmt.buffer)
                stmt = Allocate(buffer, rewrite_accesses(stmt.body, stmt.buffer, lambda i: Load(buffer, i)), stmt.shape)
            seen.add(stmt.buffer)
        return map_children(stmt, visit)

    return visit(stmt)


def allocations_under(stmt: Stmt) -> list[Allocate]:
    return [inner for inner in walk(stmt) if isinstance(inner, Allocate)]
