"""Arranging one block's own loops: rank the templates' plans, sample one, and make its steps."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import attrs

from loopwright.ir.analysis.constants import find_constant_part
from loopwright.ir.expr import Buffer, Var
from loopwright.ir.stmt import For
from loopwright.ir.visit import has_while
from loopwright.schedule.errors import Refusal
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.choices import sample_option
from loopwright.tuning.auto.cpu.catalog import Catalog, signature
from loopwright.tuning.auto.cpu.finalists import rank_finalists
from loopwright.tuning.auto.cpu.nests.nest import Rewrite
from loopwright.tuning.auto.cpu.nests.outer_loops import scalar_work
from loopwright.tuning.auto.cpu.nests.restructuring import WholeNest
from loopwright.tuning.auto.cpu.plans import Offer, Plan, box_triangles, find_period
from loopwright.tuning.auto.cpu.pricing import LAUNCH_CYCLES, Context, Cost
from loopwright.tuning.auto.cpu.slow_nests import SlowNests
from loopwright.tuning.auto.operands import Values
from loopwright.tuning.auto.plain_block import PlainBlock, plain_loops, summarize

#: A block that takes fewer cycles than this in one call is not worth a look at its compiled form.
_NEGLIGIBLE = 20 * LAUNCH_CYCLES
#: A block that a plan adds gets decisions if it takes this share of the plan's cycles. Each multiplies the size of the
#: space, and a smaller one would gain under 5% even at twice its speed.
_LEAST_PART = 0.1


@attrs.frozen
class PricedBlock:
    """The `plan` that a block took, the `cost` of one run of it, and its `cycles` in a whole call.

    These include the cycles of its `parts`: the blocks that the plan added, and that took decisions of their own.
    """

    name: str
    plan: Plan | Rewrite
    cost: Cost
    cycles: float
    parts: tuple[PricedBlock, ...] = ()


@attrs.define
class Outcome:
    """What the model expects of each block, and a sentence for each that was left slow."""

    blocks: list[PricedBlock] = attrs.field(factory=list)
    notes: list[str] = attrs.field(factory=list)

    @property
    def cycles(self) -> float:
        return sum(block.cycles for block in self.blocks)


class Arranger:
    """One run's record of the blocks that are done."""

    def __init__(self, sch: Schedule, catalog: Catalog, shaped: set[object]) -> None:
        self._sch, self._catalog, self._done = sch, catalog, set(shaped)
        self.outcome = Outcome()
        #: The sizes that each version is scheduled for, by the identity of its scope.
        self.assumed: dict[object, Values] = {}
        self.tried_loops: dict[Var, str] = {}
        self.slow_nests = SlowNests(self.tried_loops)

    def is_open(self, block: BlockRV) -> bool:
        return self._sch.is_live(block) and self._sch.get(block).identity not in self._done

    def close(self, nest: WholeNest) -> None:
        """Leave the blocks of `nest` as they are. Its first one stands for all, as in the names of its decisions."""
        blocks = [self._sch.get(block) for block in nest.blocks]
        self._done.update(block.identity for block in blocks)
        self.outcome.blocks.append(PricedBlock(blocks[0].name, nest.rewrite, nest.cost, nest.cost.cycles))

    def arrange(self, block: BlockRV, scope: Context) -> None:
        """Schedule `block`, and the blocks that its plan adds."""
        if (stage := self._prepare(block, scope)) is None:
            return
        context = scope.at(self._sch, block, len(stage.axes))
        offers = self._catalog.offers(stage, context)
        if _is_frozen(stage, context.constants):
            self._arrange_parts(self._apply(stage, context, offers)[1], scope, stage.block.name, math.inf)
            return
        # A nest with versions is compiled several times over already.
        if not self.assumed and offers[0].cost.cycles * context.runs > _NEGLIGIBLE:
            if (key := signature(stage, context)) not in self._catalog.rankings:
                self._catalog.rankings[key] = rank_finalists(self._sch, stage, context, offers)
            offers = self._catalog.rankings[key]
        name = stage.block.name
        taken, pending = self._apply(stage, context, [*self._decide(name, stage, context, offers), *offers])
        cycles = _in_a_call(taken.cost, context)
        parts, excess = self._arrange_parts(pending, scope, name, _LEAST_PART * cycles)
        self.outcome.blocks.append(PricedBlock(name, taken.plan, taken.cost, cycles + excess, tuple(parts)))

    def _arrange_parts(
        self, blocks: Sequence[BlockRV], scope: Context, owner: str, least: float
    ) -> tuple[list[PricedBlock], float]:
        """Of the `blocks` that a plan adds, those that take more than `least` cycles of a call get decisions.

        Gives these, and the cycles by which they exceed their cheapest plans, which the owner's price assumes.
        """
        parts: list[PricedBlock] = []
        excess = 0.0
        for block in blocks:
            if (stage := self._prepare(block, scope)) is None:
                continue
            context, name = scope.at(self._sch, block, len(stage.axes)), f"{owner}.{stage.block.name}"
            offers = self._catalog.offers(stage, context)
            cheapest = _in_a_call(offers[0].cost, context)
            is_open = cheapest > least and not _is_frozen(stage, self._constants_now())
            chosen = self._decide(name, stage, context, offers) if is_open else ()
            taken, pending = self._apply(stage, context, [*chosen, *offers])
            if is_open:
                parts.append(PricedBlock(name, taken.plan, taken.cost, _in_a_call(taken.cost, context)))
                excess += parts[-1].cycles - cheapest
            inner, inner_excess = self._arrange_parts(pending, scope, name, least)
            parts, excess = parts + inner, excess + inner_excess
        return parts, excess

    def _constants_now(self) -> frozenset[Buffer]:
        """A context's constants do not include the copies that plans have made of them."""
        return find_constant_part(self._sch.mod[self._sch.function_name()]).buffers

    def _prepare(self, block: BlockRV, scope: Context) -> PlainBlock | None:
        self._done.add(self._sch.get(block).identity)
        box_triangles(self._sch, block)
        if (stage := self._split_periods(block, scope)) is None:
            self._account_while(block, scope)
        return stage

    def _decide(self, name: str, stage: PlainBlock, context: Context, offers: Sequence[Offer]) -> tuple[Offer, Offer]:
        """One of the variants of a sampled offer, and that offer to fall back on."""
        coarse = self._sample(name, offers)
        finer = sorted([coarse, *coarse.plan.variants(stage, context)], key=lambda offer: offer.cost.cycles)
        return self._sample(f"{name}.tiles", finer), coarse

    def _sample(self, name: str, offers: Sequence[Offer]) -> Offer:
        plan = sample_option(self._sch, name, [(offer.cost.cycles, offer.plan) for offer in offers])
        return next(offer for offer in offers if offer.plan is plan)

    def _split_periods(self, block: BlockRV, scope: Context) -> PlainBlock | None:
        """Split the loops that subscripts divide by constants, so that each part moves linearly."""
        sch = self._sch
        while (stage := summarize(sch, block, scope.sizes)) is not None:
            axis, period = next(((x, n) for x in stage.axes if (n := find_period(stage, x))), (None, None))
            if axis is None or not sch.attempt(lambda: sch.split(plain_loops(sch, stage)[axis], [None, period])):  # noqa: B023
                break
        return stage

    def _apply(self, stage: PlainBlock, context: Context, offers: Sequence[Offer]) -> tuple[Offer, Sequence[BlockRV]]:
        """The first of `offers` that is accepted. The generic template has one that always is."""
        sch = self._sch
        around = [stmt for stmt in sch.state.ancestors(sch.block_sref(stage.handle)) if isinstance(stmt, For)]
        refused: set[Hashable] = set()
        for offer in offers:
            if (key := (offer.plan.structure, offer.cost.launches > 0)) not in refused:
                try:
                    with sch.atomic():
                        pending = offer.plan.apply(sch, stage, context)
                except Refusal:
                    refused.add(key)
                else:
                    self._account(stage, around, context, offer)
                    return offer, pending
        raise AssertionError("the plan that makes no step was refused")

    def _account_while(self, block: BlockRV, scope: Context) -> None:
        """No template takes a block that holds a while loop. The compiler may still vectorize a loop around it."""
        sch, stmt = self._sch, self._sch.get(block)
        if has_while(stmt):
            around = [loop for loop in sch.state.ancestors(sch.block_sref(block)) if isinstance(loop, For)]
            context = scope.at(sch, block, 0)
            cycles = scalar_work(stmt, context.sizes) * context.runs
            self.slow_nests.add_while(stmt.name, around, cycles, is_serial=context.threads > 1)

    def _account(self, stage: PlainBlock, around: list[For], context: Context, taken: Offer) -> None:
        if not _is_frozen(stage, context.constants):
            cycles, is_serial = taken.cost.cycles * context.runs, context.threads > 1 and not taken.cost.launches
            self.slow_nests.add(stage, around, cycles, not taken.plan.is_vectorized, is_serial)


def _is_frozen(stage: PlainBlock, constants: frozenset[Buffer]) -> bool:
    return stage.outputs[0].buffer in constants


def _in_a_call(cost: Cost, context: Context) -> float:
    return cost.cycles * context.runs / context.outer_speedup
