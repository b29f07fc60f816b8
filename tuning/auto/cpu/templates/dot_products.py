"""Contractions of narrow integers, tensorized with the CPU's dot-product instructions.

Those multiply the integers that lie together in each 32-bit lane, so neighbouring terms are packed side by side.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from loopwright.ir.dtypes import BITS
from loopwright.ir.expr import Binary, Cast, Load
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.cpu.contraction.register_tiles import RegisterTile, rank_tiles
from loopwright.tuning.auto.cpu.plans import (
    Offer,
    Plan,
    number_of,
    share_among_threads,
    with_and_without_threads,
)
from loopwright.tuning.auto.cpu.pricing import Context, Cost, lanes_of
from loopwright.tuning.auto.operands import Axis, Operand, points
from loopwright.tuning.auto.plain_block import PlainBlock, plain_loops

_BYTE_DOT_FEATURES = frozenset({"avx512vnni", "avxvnni", "dotprod"})
_TILES = 4


@attrs.frozen
class DotProducts(Plan):
    """A `RegisterTile` of dot products. Each panel of the operand that runs along it serves all rows."""

    number = 6

    along: int
    across: int
    vectors: int
    rows: int
    threaded: int

    def apply(self, sch: Schedule, stage: PlainBlock, context: Context) -> Sequence[BlockRV]:
        along, across, (term,) = stage.axes[self.along], stage.axes[self.across], stage.reduce
        tile = RegisterTile(stage, along, across, self.rows, self.vectors, lanes_of(stage, context))
        (left, right), depth = stage.inputs, dot_depth(stage, context)
        left_copy, right_copy, write_back = _copy_with_padding(sch, stage, {along: tile.width, term: depth})
        _lay_out_panels(sch, right_copy, right, tile, term, depth)
        copies = [left_copy, right_copy, write_back]
        if depth == 4 and left.stride(term) == 1 and not term.is_symbolic and term.extent % depth == 0:
            sch.compute_inline(copies.pop(0))  # The instruction takes these bytes as they lie.
        elif left.stride(term) != 1:
            last = left.find_dimension(term) or 0
            sch.transform_layout(left_copy, ("write", 0), lambda *at: (*at[:last], *at[last + 1 :], at[last]))
        is_packed_once = right.buffer in context.constants
        if is_packed_once and depth == 2 and BITS[right.buffer.dtype] == 8:
            # The weights stay bytes in memory. Each call widens them a panel at a time.
            copies.append(right_copy := sch.cache_read(stage.handle, 1, "global", [stage.handle]))
            is_packed_once = False
        for copy, operand in ((left_copy, left), (right_copy, right)):
            if depth == 2 and BITS[operand.buffer.dtype] == 8:  # int16 holds every byte, so this changes no result.
                sch.unsafe_set_dtype(copy, 0, "int16")
        loops = plain_loops(sch, stage)
        strip, row = sch.split(loops[across], [None, tile.rows])
        panel, vector, lane = sch.split(loops[along], [None, tile.vectors, tile.lanes])
        step, element = sch.split(loops[term], [None, depth])
        outer = [*(loops[axis] for axis in tile.batch_axes), panel]
        sch.reorder(*outer, *(loops[axis] for axis in tile.row_axes), strip, step, row, vector, lane, element)
        sch.reverse_compute_at(write_back, strip)
        if not is_packed_once:
            sch.compute_at(right_copy, panel)
        if self.threaded:
            share_among_threads(sch, outer, context.threads, stage.values)
        sch.unroll(row)
        sch.unroll(vector)
        sch.vectorize(sch.get_loops(sch.decompose_reduction(stage.handle, step))[-1])
        sch.tensorize(lane, f"dot_{tile.lanes}x4_u8i8i32" if depth == 4 else f"dot_{tile.lanes}x2_i16i16i32")
        return copies


def offer_dot_products(stage: PlainBlock, context: Context) -> Iterator[Offer]:
    if not is_narrow_product(stage) or context.runs > 1:
        return
    (left, right), lanes = stage.inputs, lanes_of(stage, context)
    along = next((axis for axis in stage.spatial if stage.outputs[0].stride(axis) == 1 and axis.extent >= lanes), None)
    if along is None or left.uses(along) or not right.uses(along):
        return
    # With the conversions gone, one instruction is left. A pair of products takes one register more.
    product = attrs.evolve(stage, arithmetic={frozenset(stage.axes): 1})
    for tile in rank_tiles(product, along, context, spare=1)[:_TILES]:
        if tile.across is not None and not right.uses(tile.across):
            compute = tile.cycles(True) / dot_depth(stage, context) + stage.touched[left.buffer] / lanes
            if right.buffer not in context.constants:
                compute += tile.packing_cycles(right, stage.touched[right.buffer]) * 2
            cost = Cost(compute, context.pass_cycles(stage) * 2)
            numbers = number_of(stage, along), number_of(stage, tile.across), tile.vectors, tile.rows
            speedup = context.speedup(points(tile.batch_axes) * tile.panels)
            for threaded, shared in with_and_without_threads(cost, speedup):
                yield Offer(DotProducts(*numbers, threaded), shared)


def dot_depth(stage: PlainBlock, context: Context) -> int:
    """The terms that one lane multiplies at once."""
    is_bytes = tuple(operand.buffer.dtype for operand in stage.inputs) == ("uint8", "int8")
    return 4 if is_bytes and context.target.features & _BYTE_DOT_FEATURES else 2


def is_narrow_product(stage: PlainBlock) -> bool:
    reduction = stage.reduction
    if reduction is None or len(stage.inputs) != 2 or len(stage.reduce) != 1 or stage.dtype != "int32":
        return False
    term = reduction.components[0].term
    factors = term.operands if isinstance(term, Binary) and term.op == "*" and reduction.components[0].op == "+" else ()
    loads = [factor.value for factor in factors if isinstance(factor, Cast) and isinstance(factor.value, Load)]
    is_narrow = len(loads) == 2 and all(load.dtype in ("int8", "uint8", "int16") for load in loads)
    return is_narrow and all(operand.find_dimension(stage.reduce[0]) is not None for operand in stage.inputs)


def _copy_with_padding(
    sch: Schedule, stage: PlainBlock, multiples: dict[Axis, int]
) -> tuple[BlockRV, BlockRV, BlockRV]:
    """Copies of both operands and of the result. An intrinsic needs whole tiles, so the padding joins the copies."""
    product = stage.handle
    known = {sch.get(block).identity for block in (*sch.get_producers(product), *sch.get_consumers(product))}
    sch.pad_einsum(product, [multiples.get(axis, 1) for axis in sorted(stage.axes, key=lambda axis: axis.position)])
    pads, unpads = (
        [block for block in blocks if sch.get(block).identity not in known]
        for blocks in (sch.get_producers(product), sch.get_consumers(product))
    )
    left, right = (sch.cache_read(product, index, "global", [product]) for index in (0, 1))
    write_back = sch.cache_write(product, 0, "local")
    for pad in pads:
        sch.compute_inline(pad)
    for unpad in unpads:
        sch.reverse_compute_inline(unpad)
    return left, right, write_back


def _lay_out_panels(sch: Schedule, copy: BlockRV, operand: Operand, tile: RegisterTile, term: Axis, depth: int) -> None:
    j, k = operand.find_dimension(tile.along) or 0, operand.find_dimension(term) or 0

    def panels(*at: Any) -> Sequence[Any]:
        batch = [index for dimension, index in enumerate(at) if dimension not in (j, k)]
        return (*batch, at[j] // tile.width, at[k] // depth, at[j] % tile.width, at[k] % depth)

    sch.transform_layout(copy, ("write", 0), panels)
    sch.transform_block_layout(copy, panels)
