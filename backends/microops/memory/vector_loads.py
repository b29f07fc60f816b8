"""The instructions for loads that are masked or not contiguous.

Lanes that lie close together are shuffled out of *windows*, which are plain loads that neighbouring accesses share.
Neighbouring columns are loaded as short rows and transposed. A window may hold elements that no lane asked for, but
only those that are sure to be part of the buffer.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from loopwright.backends.lowering.lanes import SMALL_STRIDE
from loopwright.backends.lowering.nodes import VectorUnit
from loopwright.backends.microops.memory.places import Access, Offsets, Place, covers, runs_in
from loopwright.backends.microops.memory.shuffles import (
    Pick,
    Widths,
    ceil_to_power_of_two,
    find_neighbours,
    floor_to_power_of_two,
    interleave,
    pick_lanes,
)
from loopwright.backends.microops.nodes import Node, Op
from loopwright.backends.microops.values import Graph


def select_loads(graph: Graph, unit: VectorUnit, loads: Sequence[Access], is_input: bool) -> None:
    """The `loads` read one state of memory through one pointer, in one region. `is_input`: nothing writes it."""
    if loads := [load for load in loads if load.is_intact]:
        _Loads(graph, unit, loads, is_input).select()


class _Loads:
    def __init__(self, graph: Graph, unit: VectorUnit, loads: Sequence[Access], is_input: bool) -> None:
        self._graph, self._is_input = graph, is_input
        self._loads = sorted(loads, key=lambda load: load.place.span.start)
        model, place = loads[0].node, loads[0].place
        self._dtype, self._region, self._after, self._pointer = model.dtype, model.region, model.after, place.pointer
        self._widths = Widths(unit, model.dtype)
        self._is_dense = place.family.is_dense
        self._readable = _find_readable([load.place for load in loads])
        self._windows: dict[tuple[int, int, Node | None], Node] = {}

    def select(self) -> None:
        columns: dict[Offsets, Node] = {}
        anchor = self._loads[0].place.span.start
        for node, place, _ in self._loads:
            if place.pattern.is_run:
                self._select_run(node, place)
                continue
            if place.span.start - anchor >= abs(place.pattern.stride):
                anchor = place.span.start  # The channels of one pixel share their windows.
            if (value := self._find_rows(place) or self._find_shuffled(place, place.span.start - anchor)) is not None:
                _replace(node, value)
            elif place.dynamic_mask is None or self._find_room(place.span):
                node.operands = (self._pointer,)
                columns.setdefault(node.argument, node)
            else:
                offsets = self._graph.offsets([offset or 0 for offset in node.argument])
                mask = self._graph.splat(node.operands[1], node.lanes)
                node.op, node.operands, node.argument = Op.GATHER, (self._pointer, offsets, mask), None
        self._transpose(columns)

    def _window(self, start: int, lanes: int, mask: Node | None = None) -> Node:
        key = (start, lanes, mask)
        if key not in self._windows:
            operands = (self._pointer,) if mask is None else (self._pointer, mask)
            self._windows[key] = self._graph.unique(Op.LOAD, self._dtype, lanes, operands, start, self._region)
            self._windows[key].after = self._after
        return self._windows[key]

    def _find_room(self, span: range) -> range | None:
        return next((room for room in self._readable if covers(room, span)), None)

    def _select_run(self, node: Node, place: Place) -> None:
        """A masked run loses its mask where that costs something."""
        graph, widths, mask = self._graph, self._widths, node.operands[1]
        if mask.lanes > 1 and widths.has_free_masks:
            return
        is_inside = self._find_room(range(place.offset, place.offset + place.lanes)) is not None
        if is_inside and self._is_input:
            node.operands = (self._pointer,)
        elif mask.lanes == 1 or widths.has_masks:
            return
        elif is_inside:  # What was never written may look like subnormal numbers, which are slow.
            _replace(node, graph.select(mask, self._window(place.offset, place.lanes), graph.like(0, node)))
        elif place.dynamic_mask is None and (value := self._find_shuffled(place, 0)) is not None:
            _replace(node, value)

    def _find_shuffled(self, place: Place, phase: int) -> Node | None:
        """The value, out of windows that start `phase` elements before a lane's element."""
        room, mask = self._find_room(place.span), place.dynamic_mask
        if room is not None:
            mask = None
        elif mask is not None and mask.lanes > 1:
            return self._find_masked(place, mask)
        elif mask is not None and self._is_dense:
            room = place.span
        else:
            return None
        offsets, lanes = place.offsets, min(place.lanes, self._widths.register)
        pieces = []
        for lane in range(0, place.lanes, lanes):
            piece = self._find_piece(offsets[lane : lane + lanes], abs(place.pattern.stride), room, phase, mask)
            if piece is None:
                return None
            pieces.append(piece)
        return self._graph.concatenate(pieces)

    def _find_piece(
        self, offsets: Offsets, stride: int, room: range, phase: int, predicate: Node | None
    ) -> Node | None:
        """At most a register. Where shuffles stay within groups of lanes, each group gets windows of its own."""
        graph, widths = self._graph, self._widths
        wanted = [offset for offset in offsets if offset is not None]
        if not wanted:
            return graph.constant(0, self._dtype, len(offsets))
        span = max(wanted) - min(wanted) + 1
        if span <= widths.permuted:
            group, width = len(offsets), min(ceil_to_power_of_two(span), floor_to_power_of_two(len(room)))
            phase = phase if span + phase <= width else 0
        else:
            group, width = min(widths.shuffled, len(offsets)), widths.shuffled
        groups = [offsets[lane : lane + group] for lane in range(0, len(offsets), group)]
        starts = [_cover(part, width, room, phase) or [min(min(wanted), room.stop - width)] for part in groups]
        count = max(map(len, starts))
        if count > max(min(group // 2, SMALL_STRIDE), 1 if stride else 2) and not 0 < stride < SMALL_STRIDE:
            return None
        sources = [
            graph.concatenate([self._window(own[min(at, len(own) - 1)], width, predicate) for own in starts])
            for at in range(count)
        ]
        picks: list[Pick | None] = []
        for number, (part, own) in enumerate(zip(groups, starts, strict=True)):
            found = {
                start + lane: (source, number * width + lane)
                for start, source in zip(own, sources, strict=False)
                for lane in range(width)
            }
            picks += [None if offset is None else found[offset] for offset in part]
        return pick_lanes(graph, picks)

    def _find_masked(self, place: Place, mask: Node) -> Node | None:
        """Windows under masks: an element is loaded if any lane that reads it is active."""
        graph, width = self._graph, min(place.lanes, self._widths.register)
        readers: dict[int | None, list[int]] = {}
        for lane, offset in enumerate(place.offsets):
            readers.setdefault(offset, []).append(lane)
        most = max(len(lanes) for offset, lanes in readers.items() if offset is not None)
        if not self._widths.has_masks or len(place.span) > SMALL_STRIDE * place.lanes or most > SMALL_STRIDE:
            return None
        never, found = graph.like(False, mask), {}
        for start in range(place.span.start, place.span.stop, width):
            wanted = [readers.get(start + at, [mask.lanes]) for at in range(width)]
            turns = (
                graph.shuffle((mask, never), [lanes[turn % len(lanes)] for lanes in wanted]) for turn in range(most)
            )
            spread = functools.reduce(graph.either, turns)
            found.update({start + at: (self._window(start, width, spread), at) for at in range(width)})
        picks = [None if offset is None else found[offset] for offset in place.offsets]
        pieces = [picks[lane : lane + width] for lane in range(0, place.lanes, width)]
        nothing = graph.constant(0, self._dtype, width)
        return graph.concatenate([pick_lanes(graph, piece) if any(piece) else nothing for piece in pieces])

    def _find_rows(self, place: Place) -> Node | None:
        """Distant rows that take turns from lane to lane, as in packing for dot products."""
        offsets, lanes = place.pattern.offsets, place.lanes
        if place.mask is not None or place.pattern.stride or len(place.span) <= lanes:
            return None
        for ways in (2, 4):
            length, firsts = lanes // ways, [offset or 0 for offset in offsets[:ways]]
            if length > 1 and all(offsets[lane] == firsts[lane % ways] + lane // ways for lane in range(lanes)):
                rows = self._graph.concatenate([self._window(place.offset + first, length) for first in firsts])
                return self._graph.shuffle((rows,), [lane % ways * length + lane // ways for lane in range(lanes)])
        return None

    def _transpose(self, columns: dict[Offsets, Node]) -> None:
        """What is left is loaded lane by lane, unless it has neighbouring columns to load short rows with."""
        graph = self._graph
        for offsets, node in list(columns.items()):
            group = min(self._widths.group, node.lanes)
            if len(wanted := find_neighbours(offsets, columns, group)) < 2:
                continue
            first = next(offset for offset in offsets if offset is not None)
            rows = [self._window(first if offset is None else offset, len(wanted)) for offset in offsets]
            if len(wanted) == group:
                values = interleave(graph, [graph.concatenate(rows[at::group]) for at in range(group)], group)
            else:
                values = self._split_rows(rows, group)
            for column, value in zip(wanted, values, strict=True):
                _replace(columns.pop(column), value)

    def _split_rows(self, rows: list[Node], group: int) -> list[Node]:
        """The columns of rows that are shorter than a `group` of lanes. Several rows in turn fill each group."""
        graph, width, lanes = self._graph, rows[0].lanes, min(len(rows), self._widths.register)
        together, columns = group // width, []
        filled = [graph.concatenate(rows[at : at + together]) for at in range(0, len(rows), together)]
        for column in range(width):
            registers = []
            for first in range(0, len(filled), lanes // together):
                sources = [
                    graph.concatenate(filled[first + at : first + lanes // together : width]) for at in range(width)
                ]
                picks = [
                    (sources[lane % group // together], lane // group * group + lane % together * width + column)
                    for lane in range(lanes)
                ]
                registers.append(pick_lanes(graph, picks))
            columns.append(graph.concatenate(registers))
        return columns


def _find_readable(places: list[Place]) -> list[range]:
    """The runs of elements that are sure to exist."""
    sure = [place for place in places if place.dynamic_mask is None]
    if places[0].family.is_dense:
        spans = [span for span in (places[0].room, *(place.span for place in sure)) if span]
        return [range(min(span.start for span in spans), max(span.stop for span in spans))] if spans else []
    return runs_in({place.offset + offset for place in sure for offset in place.pattern.elements})


def _cover(offsets: Offsets, width: int, room: range, phase: int) -> list[int]:
    """The starts of windows within `room` that hold all the `offsets`."""
    starts: list[int] = []
    for offset in sorted({offset for offset in offsets if offset is not None}):
        if not starts or offset >= starts[-1] + width:
            follows = starts and offset < starts[-1] + 2 * width
            start = starts[-1] + width if follows else offset - min(phase, width - 1)
            starts.append(max(min(start, room.stop - width), room.start))
    return starts


def _replace(load: Node, value: Node) -> None:
    """The next write already waits for `load`, and so now for the windows that `value` needs."""
    load.op, load.operands, load.argument = Op.SHUFFLE, (value,), tuple(range(load.lanes))
