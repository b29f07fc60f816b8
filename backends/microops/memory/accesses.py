"""Reading and writing elements, for one iteration or for a vector of them.

Where the lanes lie at constant distances the access has a `Place`, so its value can be forwarded and kept in a
register. Its instructions are chosen later, in `vector_loads` and `vector_stores`. The rest gather and scatter.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from loopwright.backends.lowering.lanes import SMALL_STRIDE
from loopwright.backends.lowering.nodes import FlatBuffer
from loopwright.backends.microops import arithmetic
from loopwright.backends.microops.indices import ZERO, IndexBuilder, Linear
from loopwright.backends.microops.memory.places import Family, Place, pattern_of, run_of
from loopwright.backends.microops.memory.shuffles import GROUP_BYTES
from loopwright.backends.microops.memory.state import Memory
from loopwright.backends.microops.nodes import Node, Op
from loopwright.backends.microops.values import find_truth
from loopwright.ir.arith.index import to_index
from loopwright.ir.dtypes import size_in_bytes
from loopwright.ir.expr import Buffer, Expr

_STREAMED_BYTES = 16


class Activity(NamedTuple):
    """Which lanes run: where the scalar `predicate` and the vector `mask` hold. `is_live`: the mask has a true lane."""

    lanes: int = 1
    predicate: Node | None = None
    mask: Node | None = None
    is_live: bool = True


class Allocation(NamedTuple):
    """Where a buffer is. One that is private to each of `lanes` lanes has their elements side by side."""

    pointer: Node
    lanes: int = 1


class Location(NamedTuple):
    """`start`, moved in each lane by `spread`. `total` is the same as an offset from the start of the buffer."""

    start: Place
    spread: Linear
    total: Linear


def _stored_type(buffer: Buffer) -> str:
    return "uint8" if buffer.dtype == "bool" else buffer.dtype


@functools.lru_cache(maxsize=256)
def _longest_run(offsets: tuple[int, ...]) -> int:
    """The largest power of two such that every group of that many lanes is contiguous."""
    length = len(offsets)
    for lane in range(1, len(offsets)):
        if offsets[lane] - offsets[lane - 1] != 1:
            length = min(length, lane & -lane)
    return length


class Accesses:
    def __init__(self, memory: Memory, indices: IndexBuilder) -> None:
        self.memory = memory
        self.graph = memory.graph
        self.indices = indices
        self.allocations: dict[Buffer, Allocation] = {}
        self.has_streamed = False
        self._families: dict[tuple[object, ...], Family] = {}
        self._scalar = run_of(1)

    def locate(self, buffer: Buffer, subscripts: tuple[Expr, ...]) -> Location:
        indices, allocation = self.indices, self.allocations[buffer]
        *rows, total = axes = [indices.evaluate(to_index(subscript)) for subscript in subscripts]
        for row, stride in zip(rows, buffer.strides or (), strict=False):
            total = total.plus(indices.multiply(row, indices.evaluate(to_index(stride))))
        if rows and any(row.offsets for row in rows):  # The lanes are in different rows.
            rows = []
        if allocation.lanes > 1:
            total = Linear({}, 0, tuple(range(allocation.lanes))).plus(total, allocation.lanes)
        terms, vectors = total.terms, {}
        if any(node.lanes > 1 for node in terms):
            vectors = {node: scale for node, scale in terms.items() if node.lanes > 1}
            terms = {node: scale for node, scale in terms.items() if node.lanes == 1}
        pointer = indices.address(allocation.pointer, terms, _stored_type(buffer))
        key = (buffer, allocation, tuple([frozenset(axis.terms.items()) for axis in axes]) if rows else pointer)
        if (family := self._families.get(key)) is None:
            family = self._families[key] = self._new_family(buffer, axes if rows else [Linear(terms)])
        start = Place(pointer, total.constant, self._scalar, None, family, tuple([row.constant for row in rows]))
        return Location(start, Linear(vectors, 0, total.offsets) if vectors or total.offsets else ZERO, total)

    def _new_family(self, buffer: Buffer, axes: list[Linear]) -> Family:
        (pointer, lanes), factors = self.allocations[buffer], [to_index(factor) for factor in buffer.shape]
        is_dense = isinstance(buffer, FlatBuffer) and buffer.is_dense
        is_fixed = is_dense and len(axes) == 1 and not any(factor.terms for factor in factors)
        length = lanes * math.prod(max(factor.constant, 0) for factor in factors) if is_fixed else 0
        if len(axes) > 1:  # The last axis counts elements, of which a private buffer has one for each lane.
            axes = [*axes[:-1], ZERO.plus(axes[-1], lanes)]
        return Family(pointer, tuple(axis.terms for axis in axes), is_dense, length)

    def is_inside(self, buffer: Buffer, where: Location) -> Node:
        """The condition that an element of a dense buffer exists."""
        indices, length = self.indices, Linear({}, self.allocations[buffer].lanes)
        for factor in buffer.shape:
            length = indices.multiply(length, indices.extreme("max", indices.evaluate(to_index(factor)), ZERO))
        return self.graph.both(indices.compare("<=", ZERO, where.total), indices.compare("<", where.total, length))

    def _lane_mask(self, active: Activity) -> Node | None:
        if active.mask is None or active.predicate is None:
            return active.mask or active.predicate
        return self.graph.both(active.mask, active.predicate)

    def any_lane(self, active: Activity) -> Node | None:
        """The condition that some lane runs, or None if one surely does."""
        if active.mask is None or active.is_live:
            return active.predicate
        return self.graph.both(self.graph.any(active.mask), active.predicate or self.graph.true)

    def _run(self, start: Place, offset: int, lanes: int, mask: Node | None = None) -> Place:
        mask = None if mask is not None and find_truth(mask) else mask
        return Place(start.pointer, start.offset + offset, run_of(lanes), mask, start.family, start.rows)

    def _find_place(self, where: Location, mask: Node | None) -> Place | None:
        """The place of a vector whose lanes lie at constant distances."""
        start, offsets = where.start, where.spread.offsets
        if offsets is None or where.spread.terms:
            return None
        if mask is None or find_truth(mask):
            return Place(start.pointer, start.offset, pattern_of(offsets), None, start.family, start.rows)
        idle = self.graph.idle_lanes(mask)
        if len(idle) == len(offsets):
            return None
        pattern = pattern_of(tuple([None if lane in idle else offset for lane, offset in enumerate(offsets)]))
        return Place(start.pointer, start.offset, pattern, mask, start.family, start.rows)

    def _find_runs(self, buffer: Buffer, place: Place) -> list[Place] | None:
        """The runs that make up an unmasked place, if they are too long or too far apart to be shuffled."""
        if place.mask is not None:
            return None
        offsets = place.pattern.offsets
        run = _longest_run(offsets)
        if run == place.lanes:
            return [place]
        is_close = len(place.span) <= SMALL_STRIDE * place.lanes
        if run == 1 or (is_close and run * size_in_bytes(buffer.dtype) < GROUP_BYTES):
            return None
        return [self._run(place, offset or 0, run) for offset in offsets[::run]]

    def _is_scalar_of_lanes(self, buffer: Buffer, where: Location) -> bool:
        """Whether each lane has its own copy of a scalar. Accessed whole, it stays in a register under any mask."""
        lanes = self.allocations[buffer].lanes
        return lanes > 1 and not buffer.shape and where.spread.offsets == tuple(range(lanes))

    def load(self, buffer: Buffer, where: Location, active: Activity) -> Node:
        return arithmetic.cast(self.graph, self._load(buffer, where, active), buffer.dtype)

    def _load(self, buffer: Buffer, where: Location, active: Activity) -> Node:
        graph, memory, dtype = self.graph, self.memory, _stored_type(buffer)
        if where.spread is ZERO:
            mask = self.any_lane(active)
            return memory.load(buffer, dtype, where.start if mask is None else self._run(where.start, 0, 1, mask))
        mask = None if self._is_scalar_of_lanes(buffer, where) else self._lane_mask(active)
        if (place := self._find_place(where, mask)) is None:
            offsets, room = self._offsets(where), where.start.room
            if mask is not None and room and abs(room.start) < 2**31:  # Inactive lanes read some element that exists.
                safe = graph.constant(room.start, offsets.dtype)
                low, high = min(offsets.low, room.start), max(offsets.high, room.start)
                offsets, mask = graph.select(mask, offsets, safe).within(low, high), None
            operands = (
                where.start.pointer,
                graph.splat(offsets, active.lanes),
                graph.splat(mask or graph.true, active.lanes),
            )
            return memory.read(buffer, Op.GATHER, dtype, active.lanes, operands, None)
        if (runs := self._find_runs(buffer, place)) is not None:
            return graph.concatenate([memory.load(buffer, dtype, run) for run in runs])
        return memory.load(buffer, dtype, place)

    def _offsets(self, where: Location) -> Node:
        return self.indices.narrowest(where.spread.shifted(where.start.offset))

    def store(self, buffer: Buffer, where: Location, value: Node, active: Activity) -> None:
        """Statements run only where some lane does, so `active` has no predicate and is live."""
        graph, memory = self.graph, self.memory
        value = graph.convert(value, _stored_type(buffer))
        if where.spread is ZERO and value.lanes == 1:
            memory.store(buffer, where.start, value)
            return
        if active.mask is not None and active.mask.op is not Op.CONSTANT and self._is_scalar_of_lanes(buffer, where):
            value = graph.select(active.mask, value, self._load(buffer, where, active))
            active = Activity(active.lanes)
        value, place = graph.splat(value, active.lanes), self._find_place(where, active.mask)
        if place is None or place.pattern.repeats:
            offsets = graph.splat(self._offsets(where), active.lanes)
            mask = graph.splat(active.mask or graph.true, active.lanes)
            memory.write(buffer, Op.SCATTER, (where.start.pointer, offsets, value, mask), None)
        elif (runs := self._find_runs(buffer, place)) is None:
            memory.store(buffer, place, value)
        else:
            for lane, run in zip(range(0, place.lanes, runs[0].lanes), runs, strict=True):
                part = value if len(runs) == 1 else graph.shuffle((value,), range(lane, lane + run.lanes))
                memory.store(buffer, run, part, self._store_op(buffer, run.lanes))

    def _store_op(self, buffer: Buffer, lanes: int) -> Op:
        is_whole = lanes * size_in_bytes(buffer.dtype) >= _STREAMED_BYTES
        if is_whole and isinstance(buffer, FlatBuffer) and buffer.is_streamed:
            self.has_streamed = True
            return Op.STORE_STREAMING
        return Op.STORE
