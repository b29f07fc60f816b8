"""In-register transposes: strided loads of neighbouring columns become loads of short rows, and shuffles.

Shuffles stay within 16-byte groups of lanes, where every CPU has a quick instruction for them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from loopwright.backends.graph.nodes import Node, Op
from loopwright.backends.graph.values import Graph
from loopwright.ir.dtypes import size_in_bytes

_GROUP_BYTES = 16


def transpose_strided_loads(graph: Graph, groups: Mapping[Any, list[Node]]) -> None:
    """Each group's loads read one state of memory from one pointer, in one region."""
    for loads in groups.values():
        width = min(_GROUP_BYTES // size_in_bytes(loads[0].dtype), loads[0].lanes)
        waiting = {load.argument: load for load in loads}
        for offsets in sorted(waiting):
            wanted = [tuple([offset + column for offset in offsets]) for column in range(width)]
            if all(column in waiting for column in wanted):
                _transpose(graph, [waiting.pop(column) for column in wanted])


def _transpose(graph: Graph, columns: list[Node]) -> None:
    first, width = columns[0], len(columns)
    earliest = min(columns, key=lambda column: column.number)

    def make(op: Op, lanes: int, operands: tuple[Node, ...], argument: Any) -> Node:
        node = graph.unique(op, first.dtype, lanes, operands, argument, first.region)
        node.position, node.after = earliest.position, earliest.after
        return node

    rows = [make(Op.LOAD, width, first.operands, offset) for offset in first.argument]
    while len(rows) > width:  # Row r shares a vector with the rows r + width, r + 2 * width and so on.
        pairs = [(rows[at], rows[at + width]) for at in range(len(rows)) if at // width % 2 == 0]
        rows = [make(Op.SHUFFLE, 2 * a.lanes, (a, b), tuple(range(2 * a.lanes))) for a, b in pairs]
    lanes, half = first.lanes, width // 2
    low = tuple(lane // width * width + lane % width // 2 + lane % 2 * lanes for lane in range(lanes))
    for _ in range(width.bit_length() - 1):
        rows = [
            make(Op.SHUFFLE, lanes, (rows[at], rows[at + half]), positions)
            for at in range(half)
            for positions in (low, tuple(position + half for position in low))
        ]
    for column, row in zip(columns, rows, strict=True):
        # The next write already waits for each column, and each column needs all the rows.
        column.op, column.operands, column.argument = Op.SHUFFLE, row.operands, row.argument
