"""What one statement holds: its loops and blocks, their names, and the buffers that it uses.

Each is kept with the statement, and put together from what is kept with the nests and blocks inside it. So a changed
copy of a nest walks only the path that has changed.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from loopwright.ir.expr import Buffer, Const
from loopwright.ir.stmt import Block, For, Seq, Stmt, Store
from loopwright.ir.visit import loads_in, own_expressions


class Role(enum.IntEnum):
    """What a statement has to do with a buffer or a name. LISTS is a block's claim or allocation."""

    READS = 0
    WRITES = 1
    LISTS = 2
    NAMES = 3


Mark = tuple[Role, Buffer | str]


class Table(NamedTuple):
    """By token, each loop and block with the token of the one around it, or None. `repeated` has a token twice."""

    entries: dict[object, tuple[For | Block, object]]
    repeated: For | Block | None


def token_of(stmt: For | Block) -> object:
    """What a loop or a block shares with its changed copies."""
    return stmt.var if isinstance(stmt, For) else stmt.identity


def table_of(stmt: Stmt) -> Table:
    """The loops and blocks under `stmt`, itself included, in program order."""
    table: Table | None = stmt.memo.get("table")
    if table is None:
        table = stmt.memo["table"] = _build_table(stmt)
    return table


def _build_table(top: Stmt) -> Table:
    entries: dict[object, tuple[For | Block, object]] = {}
    repeated: For | Block | None = None
    pending: list[tuple[Stmt, object, bool]] = [(top, None, False)]
    while pending:
        stmt, parent, is_in_sequence = pending.pop()
        if is_in_sequence and isinstance(stmt, (For, Block)):
            inner = table_of(stmt)
            if not entries.keys().isdisjoint(inner.entries):
                repeated = next(entry[0] for token, entry in inner.entries.items() if token in entries)
            repeated = repeated or inner.repeated
            entries.update(inner.entries)
            entries[token_of(stmt)] = (stmt, parent)
            continue
        while isinstance(stmt, For):
            repeated = stmt if stmt.var in entries else repeated
            entries[stmt.var] = (stmt, parent)
            parent, stmt = stmt.var, stmt.body
        if isinstance(stmt, Block):
            repeated = stmt if stmt.identity in entries else repeated
            entries[stmt.identity], parent = (stmt, parent), stmt.identity
        is_sequence = isinstance(stmt, Seq)
        pending += [(child, parent, is_sequence) for child in stmt.children[::-1] if type(child) is not Store]
    return Table(entries, repeated)


def marks_of(stmt: Stmt) -> set[Mark]:
    """The buffers that are read, written or listed under `stmt`, and the names of the blocks there."""
    marks: set[Mark] | None = stmt.memo.get("marks")
    if marks is not None:
        return marks
    marks, pending = set(), [stmt]
    while pending:
        node = pending.pop()
        if isinstance(node, For) and type(node.start) is Const and type(node.extent) is Const:
            if isinstance(node.body, Block):
                marks |= marks_of(node.body)
            else:
                pending.append(node.body)
            continue
        for load in loads_in(*own_expressions(node)):
            marks.add((Role.READS, load.buffer))
        if isinstance(node, Store):
            marks.add((Role.WRITES, node.buffer))
        elif isinstance(node, Block):
            marks.update([(Role.LISTS, buffer) for buffer in (*node.declared_buffers, *node.allocations)])
            marks.add((Role.NAMES, node.name))
        for child in node.children:
            if (
                isinstance(node, Block)
                or isinstance(child, Block)
                or (isinstance(node, Seq) and isinstance(child, For))
            ):
                marks |= marks_of(child)
            else:
                pending.append(child)
    stmt.memo["marks"] = marks
    return marks
