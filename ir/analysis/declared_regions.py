"""The regions that a block lists as its reads and writes. They are for people and for numbering buffers only."""

from __future__ import annotations

from collections.abc import Iterator

from loopwright.ir.arith.index import Index, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.arith.symbolic_bounds import relax
from loopwright.ir.expr import ONE, ZERO, Buffer, Expr, Var
from loopwright.ir.stmt import Block, For, Let, Region, Stmt, Store
from loopwright.ir.visit import loads_in, own_expressions

#: Along each axis the lowest and the highest index, or None for the whole axis.
_Box = list[tuple[Index, Index] | None]
_Use = tuple[Buffer, _Box, bool]


def block_reads(block: Block) -> tuple[Region, ...]:
    """The declared reads, or else one region a buffer by first appearance. A reduction does not list its output."""
    return block.declared_reads if block.declared_reads is not None else _infer(block)[0]


def block_writes(block: Block) -> tuple[Region, ...]:
    """The declared writes, or else one region a buffer by first appearance."""
    return block.declared_writes if block.declared_writes is not None else _infer(block)[1]


def touched_buffers(block: Block) -> tuple[list[Buffer], list[Buffer]]:
    """The buffers that the block really reads and writes, whatever it declares, and without a reduction's output."""
    reads, writes = _infer(block)
    own = [load.buffer for load in loads_in(*own_expressions(block))]
    return own + [region.buffer for region in reads], [region.buffer for region in writes]


def _infer(block: Block) -> tuple[tuple[Region, ...], tuple[Region, ...]]:
    if "regions" not in block.memo:
        reads: dict[Buffer, _Box] = {}
        writes: dict[Buffer, _Box] = {}
        for buffer, box, is_write in _uses_inside(block):
            boxes = writes if is_write else reads
            boxes[buffer] = list(map(_unite, boxes[buffer], box)) if buffer in boxes else box
        if block.init is not None:
            reads = {buffer: box for buffer, box in reads.items() if buffer not in writes}
        block.memo["regions"] = tuple(tuple(_region(*item) for item in boxes.items()) for boxes in (reads, writes))
    result: tuple[tuple[Region, ...], tuple[Region, ...]] = block.memo["regions"]
    return result


def _region(buffer: Buffer, box: _Box) -> Region:
    spans: list[tuple[Expr, Expr]] = []
    for ends, size in zip(box, buffer.shape, strict=True):
        if ends is None:
            spans.append((ZERO, size))
        else:
            spans.append((ends[0].compact(), ONE if ends[0] == ends[1] else (ends[1] - ends[0] + 1).compact()))
    return Region(buffer, tuple(spans))


def _unite(a: tuple[Index, Index] | None, b: tuple[Index, Index] | None) -> tuple[Index, Index] | None:
    if a is None or b is None or a[0].terms != b[0].terms or a[1].terms != b[1].terms:
        return None
    return min(a[0], b[0], key=lambda end: end.constant), max(a[1], b[1], key=lambda end: end.constant)


def _uses_inside(block: Block) -> Iterator[_Use]:
    for child in block.children:
        yield from (use for use in _uses(child) if use[0] not in block.allocations)


def _uses(stmt: Stmt) -> Iterator[_Use]:
    """Each access under `stmt`, in terms of the variables defined outside it."""
    for load in loads_in(*own_expressions(stmt)):
        yield load.buffer, _point(load.indices), False
    if isinstance(stmt, Store):
        yield stmt.buffer, _point(stmt.indices), True
    inner = _uses_inside(stmt) if isinstance(stmt, Block) else (use for child in stmt.children for use in _uses(child))
    for buffer, box, is_write in inner:
        yield buffer, [ends and _leave(stmt, ends) for ends in box], is_write


def _point(indices: tuple[Expr, ...]) -> _Box:
    return [None if index.has_data else (index, index) for index in map(to_index, indices)]


def _leave(stmt: Stmt, ends: tuple[Index, Index]) -> tuple[Index, Index] | None:
    low: Index | None
    high: Index | None
    low, high = ends
    if isinstance(stmt, Block):
        values: dict[Var, Index] = {it.var: to_index(b) for it, b in zip(stmt.iters, stmt.bindings, strict=True)}
        low, high = low.substitute(values), high.substitute(values)
    elif isinstance(stmt, For):
        ranges = Ranges().with_loop(stmt.var, stmt.start, stmt.extent)
        low, high = relax(low, {stmt.var}, ranges, upward=False), relax(high, {stmt.var}, ranges, upward=True)
    elif isinstance(stmt, Let) and stmt.var in low.variables | high.variables:
        return None
    return None if low is None or high is None or low.has_data or high.has_data else (low, high)
