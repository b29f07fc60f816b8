"""The innermost tile of a contraction: which axes it spans, how large it is, and what it costs in cycles."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from loopwright.ir.lazy import cached_property
from loopwright.tuning.auto.choices import ceildiv
from loopwright.tuning.auto.cpu.pricing import (
    LATENCY,
    SHORT_STRIDE,
    Context,
    lanes_of,
    pieces,
    rearranging_cycles,
    step_cycles,
)
from loopwright.tuning.auto.operands import IRREGULAR, Axis, Operand, points
from loopwright.tuning.auto.plain_block import PlainBlock

#: At a symbolic edge each row has a guard, and code of its own.
_MOST_GUARDED_ROWS = 8
#: With no more terms than this, a tile mostly stores, and each of its rows is one more stream.
FEW_TERMS = 16
#: Starting and ending a tile.
_TILE_CYCLES = 12
#: More rows than this need more pointers than there are registers.
_MOST_ROWS = 14
#: Cycles for each vector that is copied into a panel, from neighbouring elements and from far ones.
_COPY_CYCLES, _TRANSPOSING_CYCLES_A_LANE = 1.5, 0.45


@attrs.frozen(eq=False, slots=False)
class RegisterTile:
    """`rows` along `across`, by `vectors` of `lanes` along `along`."""

    stage: PlainBlock
    along: Axis
    across: Axis | None
    rows: int
    vectors: int
    lanes: int

    @cached_property
    def width(self) -> int:
        return self.vectors * self.lanes

    @cached_property
    def panels(self) -> int:
        return ceildiv(self.along.extent, self.width)

    @cached_property
    def panelled(self) -> list[Operand]:
        """The inputs that run along the tile and along the terms, and that all its rows share."""
        stage = self.stage
        running = [each for each in stage.inputs if each.uses(self.along) and any(map(each.uses, stage.reduce))]
        return [each for each in running if self.across is None or not each.uses(self.across)]

    @cached_property
    def packable(self) -> list[Operand]:
        return [each for each in self.panelled if find_panel_dimension(each, self.along) is not None]

    @cached_property
    def gatherable(self) -> list[Operand]:
        """The inputs that all panels share, whose rows are neighbours while their terms lie far apart."""
        across, shared = self.across, [each for each in self.stage.inputs if not each.uses(self.along)]
        if across is None or across.is_symbolic or across.extent < 4 * self.rows or len(self.terms) > 1:
            return []
        turned = [each for each in shared if each.stride(across) == 1 and each.uses(self.terms[0])]
        return [each for each in turned if find_panel_dimension(each, across) is not None]

    @cached_property
    def batch_axes(self) -> list[Axis]:
        """The other spatial axes along which the panels change."""
        others = (axis for axis in self.stage.spatial if axis not in (self.along, self.across))
        return [axis for axis in others if any(operand.uses(axis) for operand in self.panelled)]

    @cached_property
    def row_axes(self) -> list[Axis]:
        """The other spatial axes along which the same panels serve again."""
        return [axis for axis in self.stage.spatial if axis not in (self.along, self.across, *self.batch_axes)]

    @cached_property
    def overlapping(self) -> list[Axis]:
        """The reduce axes along which one row reads what another read before, as a convolution's window does.

        Unrolled, they would keep those values in registers, for which a full tile has no room.
        """
        found = []
        for each in self.stage.inputs:
            step = each.stride(self.across) if self.across else 0
            found += [x for x in self.stage.reduce if 0 < each.stride(x) <= step < each.stride(x) * x.extent]
        return found

    @cached_property
    def terms(self) -> list[Axis]:
        """The reduce axes in the order of their loops. A short overlapping one makes way, or it would be unrolled."""
        terms = list(self.stage.reduce)
        if len(terms) > 1 and terms[-1] in self.overlapping and terms[-2] not in self.overlapping:
            terms[-2:] = terms[:-3:-1] if len(terms) > 2 or terms[-1].extent < terms[-2].extent else terms
        return terms

    @cached_property
    def strips(self) -> list[int]:
        """The extents of the loops that take one panel past all its rows."""
        tiles = [ceildiv(self.across.extent, self.rows)] if self.across else []
        return [*(axis.extent for axis in self.row_axes), *tiles]

    @cached_property
    def cut(self) -> int:
        """Which of the `strips` threads divide."""
        long = [number for number, extent in enumerate(self.strips) if extent > 1] or [0]
        axes = [*self.row_axes, self.across]
        return next((number for number in long if axes[number] is not self.stage.batch), long[0])

    @cached_property
    def cut_rows(self) -> int:
        return self.strips[self.cut] if self.strips else 1

    @cached_property
    def row_tiles(self) -> int:
        return math.prod(self.strips)

    @cached_property
    def shapes(self) -> int:
        """The whole tile and the smaller ones at ragged edges, each of which is code of its own."""
        return len(_pieces(self.across, self.rows)) * len(_pieces(self.along, self.width))

    def cycles(self, is_packed: bool, blocks: int = 1) -> float:
        """The whole block on one core, with ragged edges, if each tile is loaded and stored `blocks` times."""
        stage, terms, total = self.stage, points(self.stage.reduce), 0.0
        for row_count, rows in _pieces(self.across, self.rows):
            for count, width in _pieces(self.along, self.width):
                vectors = ceildiv(width, self.lanes)
                copies = {self.along: vectors} | ({self.across: rows} if self.across else {})
                step = step_cycles(
                    stage, copies, self.along, self.lanes, stage.reduce, self.packable if is_packed else ()
                )
                turning = sum(rearranging_cycles(each, copies, self.along, self.lanes) for each in stage.outputs)
                ends = blocks * (_TILE_CYCLES + 1.5 * rows * vectors)
                ends += 3 * rows * vectors * turning
                masks = 1 + 0.1 * bool(width % self.lanes)
                total += row_count * count * (max(step, LATENCY + 0.2) * masks * terms + ends)
        # Borders along the tile are handled tile by tile, where a whole row would need it only at its ends.
        total *= 1 + 0.5 * any(self.along in each.curved for each in stage.inputs)
        return total * points(self.batch_axes) * points(self.row_axes)

    def packing_cycles(self, operand: Operand, size: float) -> float:
        """The instructions that copy `size` bytes of `operand` into panels."""
        elements = size / operand.element_bytes
        if operand.stride(self.along) == 1:
            return elements / self.lanes * _COPY_CYCLES
        return elements * _TRANSPOSING_CYCLES_A_LANE


def _pieces(axis: Axis | None, size: int) -> Sequence[tuple[float, int]]:
    """The tiles along an axis, by size. At a symbolic edge, half a tile is wasted on average."""
    if axis is not None and axis.is_symbolic:
        return [(max((axis.extent + (size - 1) / 2) / size, 1), size)]
    return pieces(axis.extent if axis else 1, size)


def find_panel_dimension(operand: Operand, along: Axis) -> int | None:
    """The dimension that a packed copy cuts into panels. Other terms of its subscript must not overlap `along`."""
    found = [number for number, index in enumerate(operand.indices) if along.var in index.variables]
    if len(found) != 1 or along in operand.curved or IRREGULAR in operand.strides.values() or len(along.loops) > 1:
        return None
    index = operand.indices[found[0]]
    rest = index.without(along.var)
    if index.terms.get(along.var) != 1 or (along.is_symbolic and rest != 0):
        return None
    is_apart = all(scale % max(along.extent, 1) == 0 for scale in (*rest.terms.values(), rest.constant))
    return found[0] if is_apart else None


def rank_tiles(stage: PlainBlock, along: Axis, context: Context, spare: int = 0) -> list[RegisterTile]:
    """The tiles along one axis that leave `spare` registers free, cheapest first."""
    if along is stage.batch:
        return []
    lanes, target = lanes_of(stage, context), context.target
    others = [axis for axis in stage.spatial if axis is not along and axis.extent > 1]
    running = [operand for operand in stage.inputs if operand.uses(along)]
    sharing = [axis for axis in others if any(not operand.uses(axis) for operand in running)]
    # Rows that share no load only add streams, unless a row is too short to fill the tile by itself.
    is_streamed = not sharing and all(operand.stride(along) == 1 for operand in running)
    sharing = sharing or ([] if is_streamed and along.extent >= 4 * lanes else others)
    sharing = [axis for axis in sharing if axis is not stage.batch] or sharing
    # Rows that lie close together in the other operands share their cache lines.
    sharing.sort(key=lambda axis: (-min(axis.extent, 12), sum(operand.stride(axis) for operand in stage.operands)))
    spare += min(sum(stage.arithmetic.values()) // 3, 3)
    # Without mask registers, the mask of a ragged edge takes a vector register.
    is_ragged = along.is_symbolic or (along.extent % lanes > 0 and along.extent < 12 * lanes)
    spare += target.vector_registers <= 16 and is_ragged
    # What does not move with the terms stays in registers all through a tile.
    held = sum(each.uses(along) and not any(map(each.uses, stage.reduce)) for each in stage.inputs)
    # With no rows to pay for packing it, an operand that lies across the vectors is transposed in a narrow tile.
    unpacked = [each for each in running if not others and each.buffer not in context.constants]
    is_turned = any(SHORT_STRIDE < each.stride(along) < IRREGULAR for each in unpacked)
    # At a symbolic edge each vector has a mask and code of its own, so tiles there are one or two cache lines wide.
    ragged = (1, 2, 4) if not others or target.vector_bytes > 32 else (1, 2)
    widths = (1, 2) if is_turned else ragged if along.is_symbolic else (1, 2, 3, 4, 6, 8)
    crossing: list[Axis | None] = [*sharing[:2]] or [None]
    tiles = [
        RegisterTile(stage, along, across, rows, vectors, lanes)
        for across in crossing
        for vectors in widths
        for rows in _row_counts(across, points(stage.reduce))
        if rows * vectors * len(stage.outputs) + (vectors if rows > 1 else 1) + vectors * held + 1 + spare
        <= target.vector_registers
        if (vectors - 1) * lanes < along.extent
    ]
    # A tile that wastes half the registers' room is never the best, where a fuller one exists.
    fullest = max((tile.rows * tile.vectors for tile in tiles), default=0)
    tiles = [tile for tile in tiles if 2 * tile.rows * tile.vectors >= min(fullest, 16)]
    # A tile of whole cache lines wins a near tie: its loads and stores then never straddle two.
    line = target.cache_line_bytes * lanes // target.vector_bytes
    return sorted(tiles, key=lambda tile: tile.cycles(True) * (1.02 if tile.width % line else 1))


def _row_counts(across: Axis | None, terms: int) -> list[int]:
    """Of the counts that give equally many tiles, the least wastes least."""
    if across is None:
        return [1]
    guarded = _MOST_GUARDED_ROWS if terms > FEW_TERMS else _MOST_GUARDED_ROWS // 2
    counts = range(1, min(across.extent, guarded if across.is_symbolic else _MOST_ROWS) + 1)
    return (
        list(counts)
        if across.is_symbolic
        else sorted({ceildiv(across.extent, ceildiv(across.extent, n)) for n in counts})
    )
