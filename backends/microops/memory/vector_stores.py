"""The instructions for stores that are masked or not contiguous.

Strided stores that follow each other are taken together, and the runs of elements that they write are shuffled into
whole vectors. No element is written that the program does not write, except to put back what a thread's own
temporary holds.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from loopwright.backends.lowering.lanes import SMALL_STRIDE
from loopwright.backends.lowering.nodes import VectorUnit
from loopwright.backends.microops.memory.places import Access, Offsets, covers, runs_in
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

#: A store to be made: its offset, its value, and its mask if it has one.
_Part = tuple[int, Node] | tuple[int, Node, Node]


class StoreSelector:
    """Replaces stores. `finish` puts the new ones into their regions."""

    def __init__(self, graph: Graph, unit: VectorUnit) -> None:
        self._graph, self._unit = graph, unit
        #: The new nodes that go before a store: more stores, or a load of what it keeps.
        self._before: dict[Node, list[Node]] = {}

    def finish(self) -> None:
        for region in dict.fromkeys(store.region for store in self._before):
            effects: list[Node] = []
            for effect in region.effects:
                for node in (*self._before.get(effect, ()), effect):
                    if node.op is Op.LOAD:
                        node.after = tuple(effects[-1:])
                    else:
                        effects.append(node)
            region.effects = effects

    def select_run(self, store: Access) -> None:
        """A masked run. Without registers for masks, a masked store takes as long as a dozen plain ones."""
        node, place, _ = store
        if not store.is_intact or (widths := Widths(self._unit, node.operands[1].dtype)).has_free_masks:
            return
        pointer, value, mask = node.operands
        is_own = place.family.base.op in (Op.STACK, Op.HEAP) and place.family.base.region.frame is node.region.frame
        if place.dynamic_mask is None:
            self._replace([store], self._whole_runs(self._elements([store], widths), widths))
        elif is_own and covers(place.room, range(place.offset, place.offset + place.lanes)):
            old = self._graph.unique(Op.LOAD, value.dtype, value.lanes, (pointer,), place.offset, node.region)
            node.operands = (pointer, self._graph.select(mask, value, old))
            self._before[node] = [old]

    def select_strided(self, stores: Sequence[Access]) -> None:
        """The `stores` have one pointer and one dynamic mask, and each may be put off until the last."""
        mask, widths = stores[0].place.dynamic_mask, Widths(self._unit, stores[0].node.operands[1].dtype)
        written = {store.place.offset + offset for store in stores for offset in store.place.pattern.elements}
        overlaps = len(written) < sum(len(store.place.pattern.elements) for store in stores)
        is_close = all(len(store.place.span) <= SMALL_STRIDE * store.place.lanes for store in stores)
        is_masked = is_close and (widths.has_free_masks or (widths.has_masks and mask is not None))
        if overlaps and mask is not None:  # Which of them an element is left with depends on the mask.
            for store in stores:
                self.select_strided([store])
        elif is_masked or (mask is None and len(runs_in(written)) < len(written)):
            elements = self._elements(stores, widths)
            is_direct = abs(stores[0].place.pattern.stride) == 3 or (is_close and widths.shuffled > widths.group)
            if not overlaps and not is_direct:
                self._interleave_columns(stores, elements, widths)
            parts = self._masked_windows(stores, elements, widths) if is_masked else self._whole_runs(elements, widths)
            self._replace(stores, parts)
        else:
            for node, _, _ in stores:
                pointer, value = node.operands = node.operands[:2]
                if mask is not None:
                    offsets = self._graph.offsets([offset or 0 for offset in node.argument])
                    node.op, node.operands, node.argument = Op.SCATTER, (pointer, offsets, value, mask), None

    def _replace(self, stores: Sequence[Access], parts: Sequence[_Part]) -> None:
        """The last store becomes the last part, so that the loads which wait for it wait for all of them."""
        last, pointer = stores[-1].node, stores[-1].place.pointer
        for node, _, _ in stores:
            node.op, node.operands = Op.NOTHING, ()
        nodes = [self._graph.unique(Op.STORE, "bool", 1, (), None, last.region) for _ in parts[1:]]
        self._before[last] = nodes
        for node, (offset, *operands) in zip((*nodes, last), parts, strict=True):
            node.op, node.operands, node.argument = Op.STORE, (pointer, *operands), offset
            node.position, node.after = last.position, last.after

    def _registers(self, value: Node, widths: Widths) -> list[Node]:
        lanes = min(value.lanes, widths.register)
        return [self._graph.shuffle((value,), range(at, at + lanes)) for at in range(0, value.lanes, lanes)]

    def _elements(self, stores: Sequence[Access], widths: Widths) -> dict[int, Pick]:
        """What each element is left holding."""
        elements = {}
        for node, place, _ in stores:
            lanes = [(part, at) for part in self._registers(node.operands[1], widths) for at in range(part.lanes)]
            elements.update({at: lane for at, lane in zip(place.offsets, lanes, strict=True) if at is not None})
        return elements

    def _interleave_columns(self, stores: Sequence[Access], elements: dict[int, Pick], widths: Widths) -> None:
        """Take the elements of neighbouring columns from vectors in which they already lie side by side."""
        columns: dict[Offsets, Node] = {}
        for node, place, _ in sorted(stores, key=lambda store: store.place.span.start):
            columns[place.offsets] = node.operands[1]
        for offsets in list(columns):
            group = min(widths.group, len(offsets))
            if (count := len(found := find_neighbours(offsets, columns, group))) < 2:
                continue
            parts = zip(*(self._registers(columns.pop(column), widths) for column in found), strict=True)
            mixed = [interleave(self._graph, vectors, group) for vectors in parts]
            for lane, offset in enumerate(offsets):
                for shift in range(count if offset is not None else 0):
                    vector, at = divmod(lane % group * count + shift, group)
                    register, first = divmod(lane - lane % group, widths.register)
                    elements[(offset or 0) + shift] = (mixed[register][vector], first + at)

    def _whole_runs(self, elements: dict[int, Pick], widths: Widths) -> list[tuple[int, Node]]:
        """Plain stores, as wide as the runs allow."""
        parts = []
        for run in runs_in(elements):
            start, stop = run.start, run.stop
            while start < stop:
                lanes = min(floor_to_power_of_two(stop - start), widths.register)
                parts.append((start, self._collect([elements[start + at] for at in range(lanes)], widths)))
                start += lanes
        return parts

    def _collect(self, picks: list[Pick], widths: Widths) -> Node:
        """First each group of lanes is put together where its sources lie, and then whole groups are moved."""
        group = widths.shuffled
        if len(picks) < group or len({vector for vector, _ in picks}) == 1:
            return pick_lanes(self._graph, picks)
        groups = (self._collect_group(picks[at : at + group]) for at in range(0, len(picks), group))
        return pick_lanes(self._graph, [pick for found in groups for pick in found])

    def _collect_group(self, picks: list[Pick]) -> list[Pick]:
        """The same values, side by side in one vector. The groups beside them there share the shuffles."""
        group, lanes = len(picks), picks[0][0].lanes
        first = picks[0][1] // group * group
        if lanes <= group or any(vector.lanes != lanes or not first <= at < first + group for vector, at in picks):
            mixed, first = pick_lanes(self._graph, picks), 0
        else:
            alike = [(vector, start + at - first) for start in range(0, lanes, group) for vector, at in picks]
            mixed = pick_lanes(self._graph, alike)
        return [(mixed, first + at) for at in range(group)]

    def _masked_windows(self, stores: Sequence[Access], elements: dict[int, Pick], widths: Widths) -> list[_Part]:
        """Whole registers, with the gaps and the inactive lanes masked off."""
        graph, mask = self._graph, stores[0].place.dynamic_mask
        lanes = {at: lane for store in stores for lane, at in enumerate(store.place.offsets) if at is not None}
        parts: list[_Part] = []
        waiting = sorted(elements)
        while waiting:
            start, count = waiting[0], bisect.bisect_left(waiting, waiting[0] + widths.register)
            window = range(start, start + ceil_to_power_of_two(max(waiting[count - 1] + 1 - start, 2)))
            waiting, is_full = waiting[count:], count == len(window)
            if is_full:
                value = self._collect([elements[at] for at in window], widths)
            else:
                value = pick_lanes(graph, [elements.get(at) for at in window])
            if mask is None:
                spread = graph.constant(tuple(at in elements for at in window), "bool", len(window))
            else:
                spread = graph.shuffle((mask, graph.like(False, mask)), [lanes.get(at, mask.lanes) for at in window])
            parts.append((start, value) if is_full and mask is None else (start, value, spread))
        return parts
