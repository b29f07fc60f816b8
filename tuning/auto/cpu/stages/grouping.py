"""Grouping stages: each is computed whole, or in the tiles of a consumer, whichever the cost model finds cheaper."""

from __future__ import annotations

import math
from functools import partial

import attrs

from loopwright.ir.arith.index import Extreme
from loopwright.schedule.errors import Refusal
from loopwright.schedule.handles import LoopRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.choices import ceildiv, sample_option
from loopwright.tuning.auto.cpu.catalog import Catalog
from loopwright.tuning.auto.cpu.contraction.packing import takes_each_result
from loopwright.tuning.auto.cpu.plans import LONG_ROW, reorder, share_among_threads
from loopwright.tuning.auto.cpu.pricing import LAUNCH_CYCLES, Context, Cost
from loopwright.tuning.auto.cpu.stages.stage_graph import StageGraph
from loopwright.tuning.auto.cpu.stages.strips import Group, Member, Strips, propose_strips
from loopwright.tuning.auto.operands import estimate, points
from loopwright.tuning.auto.plain_block import PlainBlock, by_buffer, middle_values, own_loops, plain_loops

#: The most producers that one group looks at.
_MOST_MEMBERS = 32
#: The tilings that are priced from their members' plans, of those that the rough costs rank.
_FINALISTS = 3
#: A group has to save this share of its members' cycles.
_MARGIN = 0.03
#: A producer stays out if it costs this many times as much in the tiles.
_DEAR = 1.6
#: The rows that windows slide down in one task, where their number is not known.
_STRIP_ROWS = 128


@attrs.frozen(eq=False)
class _Unit:
    """A stage, or an epilogue and its contraction, which stay together. Each comes with its number and lone cost."""

    stages: list[tuple[int, PlainBlock, Cost]]
    consumers: set[int]
    storage: float

    @property
    def cycles(self) -> float:
        return sum(cost.cycles for _, _, cost in self.stages) + self.storage


def group_stages(sch: Schedule, graph: StageGraph, catalog: Catalog, context: Context) -> None:
    for number in reversed(range(len(graph.blocks))):
        root = graph.plain(number)
        if root is None or not root.is_regular or points(root.spatial) < 2 or not points(root.axes):
            continue
        if root.outputs[0].buffer not in context.constants:
            _Grouping(sch, graph, catalog, context, number, root).run()


class _Grouping:
    """The search for the group of one root."""

    def __init__(
        self, sch: Schedule, graph: StageGraph, catalog: Catalog, context: Context, number: int, root: PlainBlock
    ) -> None:
        self.sch, self.graph, self.catalog, self.context = sch, graph, catalog, context
        self.number, self.root = number, root

    def run(self) -> None:
        units = self._find_units()
        if len(units) < 2 or sum(unit.cycles for unit in units) < LAUNCH_CYCLES:
            return
        key = (self.context.threads, self.context.runs, *((*unit.stages, *unit.consumers) for unit in units))
        options, grown = self.catalog.remember(key, partial(self._price, units))
        sampled = sample_option(self.sch, f"{self.root.block.name}.strips", options)
        for strips in (sampled, *(strips for _, strips in options if strips.sliding != sampled.sliding)):
            if strips.axis < 0 or self.sch.attempt(partial(self._apply, strips, *grown[strips])):
                return

    def _price(self, units: list[_Unit]) -> tuple[list[tuple[float, Strips]], dict[Strips, tuple[Group, list[_Unit]]]]:
        """The options with their cycles, cheapest first, and the group that each makes."""
        total = sum(unit.cycles for unit in units)
        stages = [stage for unit in units for _, stage, _ in unit.stages]
        proposed = propose_strips(self.root, self.context, _may_slide(stages), _has_plain_rows(stages))
        if self.root.batch and any(stage.is_contraction for stage in stages):
            proposed = (strips for strips in proposed if strips.leading)  # One sample must give the threads work too.
        grown = {strips: self._grow(strips, units) for strips in proposed}
        rough = {
            strips: total - sum(unit.cycles for unit in taken) + group.rough_cost().cycles
            for strips, (group, taken) in grown.items()
            if len(taken) > 1
        }
        options = [(total, Strips(-1))]
        ranked = sorted(rough, key=rough.__getitem__)
        for strips in dict.fromkeys([*ranked[:_FINALISTS], *[each for each in ranked if not each.sliding][:1]]):
            group, taken = grown[strips]
            replaced = sum(unit.cycles for unit in taken)
            if rough[strips] < total + replaced / 4:
                options.append((total - replaced * (1 - _MARGIN) + group.cost(self.catalog).cycles, strips))
        options.sort(key=lambda option: option[0])
        return options, {strips: grown[strips] for _, strips in options if strips in grown}

    def _find_units(self) -> list[_Unit]:
        """The root, and the producers whose every consumer could be in its group, consumers first."""
        units = [self._unit(self.number, self.root)]
        inside: set[int] = set()
        waiting: set[int] = set()
        for unit in units:
            inside.update(number for number, _, _ in unit.stages)
            waiting.update(each for _, stage, _ in unit.stages for each in self.graph.producers(stage))
            while waiting and len(units) <= _MOST_MEMBERS:
                waiting.remove(number := max(waiting))
                stage = self._find_movable(number)
                if number not in inside and stage is not None and self.graph.consumers(number, stage) <= inside:
                    units.append(self._unit(number, stage))
                    break
        return units

    def _find_movable(self, number: int) -> PlainBlock | None:
        stage = self.graph.plain(number) if number < self.number else None
        if stage is None or stage.outputs[0].buffer in self.context.constants or not points(stage.axes):
            return None
        return stage if self.graph.is_movable(number, stage) else None

    def _unit(self, number: int, stage: PlainBlock) -> _Unit:
        cost, consumers = self.catalog.cheapest(stage, self.context), self.graph.consumers(number, stage)
        storage = self.context.storage_cycles(stage.outputs[0].bytes) if number != self.number else 0
        for each in sorted(self.graph.producers(stage), reverse=True):
            producer = self._find_movable(each)
            if producer is None or not producer.is_contraction or self.graph.consumers(each, producer) != {number}:
                continue
            if takes_each_result(producer, stage):
                main = self.catalog.cheapest(producer, self.context)
                return _Unit(
                    [(number, stage, Cost(cost.compute, speedup=main.speedup)), (each, producer, main)],
                    consumers,
                    storage,
                )
        return _Unit([(number, stage, cost)], consumers, storage)

    def _grow(self, strips: Strips, units: list[_Unit]) -> tuple[Group, list[_Unit]]:
        """Take the producers in turn, but for those that are far dearer in tiles, and stop where the gain is most.

        One that loses a little may still let in others that gain.
        """
        (_, _, cost), *rest = units[0].stages
        group = Group.of(self.root, strips, self.context, cost)
        for _, stage, cost in rest:
            group = group.joined_by(stage, cost, is_stored=False)
        taken, inside = [units[0]], {number for number, _, _ in units[0].stages}
        cycles = group.rough_cost().cycles
        gain, best = 0.0, (0.0, group, 1)
        for unit in (unit for unit in units[1:] if unit.consumers <= inside):
            larger = group
            for position, (_, stage, cost) in enumerate(unit.stages):
                larger = larger.joined_by(stage, cost, is_stored=position == 0)
            if (grown := larger.rough_cost().cycles) <= cycles * (1 + _MARGIN) + _DEAR * unit.cycles:
                gain += cycles + unit.cycles - grown
                group, cycles = larger, grown
                taken.append(unit)
                inside.update(number for number, _, _ in unit.stages)
                best = max(best, (gain, group, len(taken)), key=lambda each: each[0])
        return best[1], taken[: best[2]]

    def _apply(self, strips: Strips, group: Group, units: list[_Unit]) -> None:
        sch, root = self.sch, self.root
        loops, outer = plain_loops(sch, root), []
        for axis, size in strips.sizes(root).items():
            if size == 1:
                outer.append(loops.pop(axis))
            else:
                tiles, loops[axis] = sch.split(loops[axis], [None, size])
                outer.append(tiles)
        reorder(sch, root, [*outer, *loops.values()])
        producers = [(number, stage) for unit in units for number, stage, _ in unit.stages][1:]
        if strips.sliding:
            outer[-1], steps = sch.split(outer[-1], [None, self._steps_in_a_strip(strips)])
            sch.slide([stage.handle for _, stage in reversed(producers)], steps)
        else:
            pairs = zip(producers, group.members[1:], strict=True)
            producers = [each for each, member in pairs if sch.attempt(partial(self._compute_at, member, outer[-1]))]
            if len(producers) < len(units[0].stages):
                raise Refusal("no producer can join the tiles")
        for _, stage in producers:
            self._align_rows(stage)
        if group.rough_cost().launches:
            share_among_threads(sch, outer, self.context.threads, root.values)
        for number in (self.number, *(number for number, _ in producers)):
            self.graph.note_taken(number)

    def _steps_in_a_strip(self, strips: Strips) -> int:
        axis = self.root.axes[strips.axis]
        rows = _STRIP_ROWS if axis.is_symbolic else ceildiv(axis.extent, 2 * self.context.threads)
        return ceildiv(rows, strips.height)

    def _align_rows(self, stage: PlainBlock) -> None:
        """Start each long row of a stencil's temporary on a cache line, so that its stores straddle none."""
        output, line = stage.outputs[0], self.context.target.cache_line_bytes
        is_long = len(output.shape) > 1 and output.shape[-1] >= LONG_ROW and not stage.is_contraction
        if is_long and output.shape[-1] * output.element_bytes % line:
            step = partial(
                self.sch.storage_align, stage.handle, 0, len(output.shape) - 2, line // output.element_bytes, 0
            )
            self.sch.attempt(step)

    def _compute_at(self, member: Member, loop: LoopRV) -> None:
        """`compute_at`, refused as well where it would compute much more than was priced."""
        stage = member.stage
        self.sch.compute_at(stage.handle, loop)
        values = middle_values(self.sch, stage.handle, stage.values)
        instances = math.prod(estimate(each.extent, values) for each in own_loops(self.sch, stage.handle))
        if instances > 1.6 * math.prod(member.extents.values()):
            raise Refusal("the producer would be computed too many times over")


def _may_slide(stages: list[PlainBlock]) -> bool:
    """Whether they are stencils, of which one reads several rows of another."""
    produced = {output.buffer for stage in stages[1:] for output in stage.outputs}

    def reads_rows(stage: PlainBlock) -> bool:
        groups = (taps for buffer, taps in by_buffer(stage.inputs).items() if buffer in produced)
        windows = {axis.var for axis in stage.reduce}
        return any(
            len({tap.indices[:-1] for tap in taps}) > 1
            or any(len(index.terms) > 1 and index.variables & windows for index in taps[0].indices[:-1])
            for taps in groups
        )

    return any(map(reads_rows, stages)) and not any(stage.is_contraction for stage in stages)


def _has_plain_rows(stages: list[PlainBlock]) -> bool:
    """Whether no row is read with a clamp. Tiles along such a row would each need code for its borders."""
    subscripts = (each.indices[-1] for stage in stages for each in stage.inputs if each.indices)
    return not any(isinstance(atom, Extreme) for index in subscripts for atom in index.terms)
