"""The blocks of one top-level nest, what rewrites of it have in common, and its price as it stands."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import attrs

from loopwright.ir.arith.conditions import split_condition
from loopwright.ir.arith.index import Index, to_index
from loopwright.ir.expr import Var
from loopwright.ir.stmt import For
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.cpu.catalog import Catalog
from loopwright.tuning.auto.cpu.nests.outer_loops import share_outer_loop
from loopwright.tuning.auto.cpu.pricing import Context, Cost
from loopwright.tuning.auto.cpu.stages.stage_graph import holds_blocks
from loopwright.tuning.auto.operands import LIKELY_DATA_EXTENT, LIKELY_SIZE, Values, points, value_at
from loopwright.tuning.auto.plain_block import PlainBlock, by_buffer, middle_values, summarize

#: The points at which a nest that is no box is sampled, and the irrational steps between them along each loop.
_SAMPLES = 96
_STEPS = [math.sqrt(prime) % 1 for prime in (2, 3, 5, 7, 11, 13)]


@attrs.define
class Nest:
    """`blocks` began under one loop. Those that hold loops can be priced, but have no `stage`."""

    sch: Schedule
    blocks: list[BlockRV]
    catalog: Catalog
    context: Context

    def copy(self) -> Nest:
        return attrs.evolve(self, blocks=list(self.blocks))

    def loops(self, block: BlockRV) -> list[For]:
        return list(self.sch.state.loops_around(self.sch.block_sref(block)))

    def handle(self, block: BlockRV, depth: int) -> LoopRV:
        return self.sch.get_loops(block)[depth]

    def stage(self, block: BlockRV) -> PlainBlock:
        stage = summarize(self.sch, block, self.context.sizes)
        assert stage is not None
        return stage

    def instances(self, block: BlockRV) -> float:
        limits = split_condition(self.sch.get(block).predicate)[0]
        return count_points(self.loops(block), limits, middle_values(self.sch, block, self.context.sizes))

    def prices(self) -> list[float]:
        """The cycles of each block under its cheapest plan, once a loop that they share has its threads."""
        with self.sch.trial():
            tried: dict[Var, str] = {}
            for block in self.blocks:
                share_outer_loop(self.sch, block, tried, self.context)
            return [self._price(block) for block in self.blocks]

    def _price(self, block: BlockRV) -> float:
        if holds_blocks(self.sch.get(block)):
            context = self.context.at(self.sch, block, 0)
            inner = Nest(self.sch, self.sch.get_child_blocks(block), self.catalog, context)
            return self.instances(block) * sum(map(inner._price, inner.blocks))
        stage, loops = self.stage(block), self.loops(block)
        if not points(stage.axes):
            return self.instances(block) * stage.cost
        context = self.context.at(self.sch, block, len(stage.axes))
        cost, around = self._cheapest(stage, context), loops[: len(loops) - len(stage.axes)]
        cost = attrs.evolve(cost, traffic=max(cost.traffic, _fresh_traffic(stage, around, context)))
        return cost.cycles * self.instances(block) / points(stage.axes) / context.outer_speedup

    def _cheapest(self, stage: PlainBlock, context: Context) -> Cost:
        """Templates are hopeful about a block that carries a dependence or has bounds in data, so those are tried."""
        offers = self.catalog.offers(stage, context)
        if stage.is_regular and not any(to_index(loop.extent).has_data for loop in self.loops(stage.handle)):
            return offers[0].cost
        leaders = {(offer.plan.structure, offer.cost.launches > 0): offer for offer in reversed(offers)}
        with self.sch.trial():
            ranked = sorted(leaders.values(), key=lambda offer: offer.cost.cycles)
            return next(x.cost for x in ranked if self.sch.attempt(partial(x.plan.apply, self.sch, stage, context)))


@attrs.frozen
class Rewrite(abc.ABC):
    """One way to change a nest. As in a plan, every field is an integer, and a decision that a tuner can take."""

    #: The rewrite's number in a decision. These are kept, because databases hold them.
    number: ClassVar[int]

    @abc.abstractmethod
    def apply(self, nest: Nest) -> None:
        """Make the steps, and add the blocks that they make to the nest."""


@attrs.frozen
class Keep(Rewrite):
    number = 0

    def apply(self, nest: Nest) -> None:
        pass


def _fresh_traffic(stage: PlainBlock, around: Sequence[For], context: Context) -> float:
    """A block's own plans see one run of it. But what moves with the loop around it comes from where all of it fits."""
    cycles = 0.0
    for buffer, uses in by_buffer(stage.operands).items() if around else ():
        if any(around[-1].var in index.terms for each in uses for index in each.indices):
            cycles += context.stream_cycles(stage.touched[buffer], uses[0].bytes)
    return cycles


def count_points(loops: Sequence[For], limits: Sequence[Index], sizes: Values) -> float:
    """About how many iterations of `loops` keep all `limits` from being negative."""
    bounds = [(loop.var, to_index(loop.start), to_index(loop.extent)) for loop in loops]
    is_box = not limits and all(extent.is_constant for _, _, extent in bounds)
    count, total = 1 if is_box else _SAMPLES, 0.0
    for sample in range(count):
        values, weight = dict(sizes), 1.0
        for depth, (var, start, extent) in enumerate(bounds):
            length = LIKELY_DATA_EXTENT if extent.has_data else max(_evaluate(extent, values), 0)
            share = (sample + 0.5) * (_STEPS[depth % len(_STEPS)] if depth else 1 / count) % 1
            values[var], weight = _evaluate(start, values) + int(share * length), weight * length
        total += weight * all(_evaluate(limit, values) >= 0 for limit in limits)
    return total / count


def _evaluate(index: Index, values: Values) -> int:
    total = index.constant
    for atom, scale in index.terms.items():
        if not isinstance(atom, Var):
            return value_at(index, values)
        total += scale * values.get(atom, LIKELY_SIZE)
    return total
