"""Which thread runs each statement of a nest.

A statement belongs, on each axis, to the bound loop around it that it depends on. A loop whose iterations all store
the same into a common buffer does not count, which frees its axis for a loop inside. On an axis with no such loop,
the first thread or block runs the statement alone, so nothing ever runs twice.
"""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from loopwright.backends.cuda.nodes import LaunchNest, is_bound, serialized
from loopwright.backends.cuda.sharing import find_common_buffers
from loopwright.backends.lowering.nodes import Allocate, written_buffers
from loopwright.ir.arith.index import Index, to_index
from loopwright.ir.errors import BuildError
from loopwright.ir.expr import Buffer, Var
from loopwright.ir.stmt import For, Seq, Stmt, While
from loopwright.ir.visit import map_children, walk

#: By axis, the variable of the loop whose iteration is a thread's position there.
Owners = Mapping[str, Var]


@attrs.define
class ThreadMapping:
    """`leaves` are the largest statements that the same threads run throughout. Every thread enters the others."""

    nest: LaunchNest
    extents: dict[str, Index] = attrs.field(factory=dict)
    owners: dict[Stmt, Owners] = attrs.field(factory=dict)
    leaves: set[Stmt] = attrs.field(factory=set)
    #: For each temporary of the nest, the axes along which each position has a copy of its own.
    private_axes: dict[Buffer, frozenset[str]] = attrs.field(factory=dict)


def map_threads(nest: LaunchNest, notes: list[str]) -> ThreadMapping:
    common: dict[Var, set[Buffer]] = {}
    mapping = ThreadMapping(LaunchNest(nest.title, _choose_loops(nest.body, (), common, notes)))
    first: dict[str, For] = {}
    for loop in walk(mapping.nest):
        if isinstance(loop, For) and loop.thread is not None:
            other = first.setdefault(loop.thread, loop)
            if mapping.extents.setdefault(loop.thread, to_index(loop.extent)) != to_index(loop.extent):
                raise BuildError(
                    f"in {nest.title}, the loops bound to {loop.thread} differ in extent: {other.var.name} has "
                    f"{other.extent}, and {loop.var.name} has {loop.extent}. Split both by the same factor, and bind "
                    "the inner parts"
                )
    _assign(mapping.nest.body, (), common, mapping)
    return mapping


def _choose_loops(stmt: Stmt, around: tuple[For, ...], common: dict[Var, set[Buffer]], notes: list[str]) -> Stmt:
    """An inner loop on an axis that its statements already use becomes serial."""
    if isinstance(stmt, For) and is_bound(stmt):
        written = written_buffers(stmt).keys()
        taken = [outer for outer in around if outer.thread == stmt.thread and not written <= common[outer.var]]
        if taken:
            stmt = serialized(stmt, f"each iteration of loop {taken[0].var.name}, on that axis, needs all of it", notes)
        else:
            common[stmt.var], around = find_common_buffers(stmt), (*around, stmt)
    return map_children(stmt, lambda child: _choose_loops(child, around, common, notes))


def _assign(stmt: Stmt, around: tuple[For, ...], common: dict[Var, set[Buffer]], mapping: ThreadMapping) -> None:
    written = written_buffers(stmt).keys()
    owning = [loop for loop in around if written.isdisjoint(common[loop.var])]
    mapping.owners[stmt] = {str(loop.thread): loop.var for loop in owning}
    is_alike = all(loop in owning or written <= common[loop.var] for loop in around)
    is_leaf = is_alike and not isinstance(stmt, Seq) and not any(map(is_bound, walk(stmt)))
    for inner in walk(stmt) if is_leaf else [stmt]:
        if isinstance(inner, Allocate):
            axes = (str(loop.thread) for loop in around if inner.buffer not in common[loop.var])
            mapping.private_axes[inner.buffer] = frozenset(axes)
    if is_leaf:
        mapping.leaves.add(stmt)
        return
    if isinstance(stmt, While):
        raise BuildError(
            f"in {mapping.nest.title}, the loop `while {stmt.condition}` holds work that threads share, but "
            "each thread must run a while loop alone. Bind only the loops around it, or repeat the kernel from Python"
        )
    for child in stmt.children:
        _assign(child, (*around, stmt) if isinstance(stmt, For) and is_bound(stmt) else around, common, mapping)
