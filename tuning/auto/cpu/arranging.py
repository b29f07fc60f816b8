"""Arranging one block's own loops: rank the templates' plans, sample one, and make its steps."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import attrs

from loopwright.ir.expr import Var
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


@attrs.frozen
class PricedBlock:
    """The `plan` that a block took, the `cost` of one run of it, and its `cycles` in a whole call."""

    name: str
    plan: Plan | Rewrite
    cost: Cost
    cycles: float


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

    def arrange(self, block: BlockRV, scope: Context, is_part: bool = False) -> None:
        """A block that `is_part` of another's plan takes its own cheapest, with no decision of its own."""
        sch = self._sch
        self._done.add(sch.get(block).identity)
        box_triangles(sch, block)
        if (stage := self._split_periods(block, scope)) is None:
            self._account_while(block, scope)
            return
        context = scope.at(sch, block, len(stage.axes))
        offers = self._catalog.offers(stage, context)
        is_frozen = stage.outputs[0].buffer in context.constants
        # A nest with versions is compiled several times over already.
        is_final = is_part or is_frozen or bool(self.assumed)
        if not is_final and offers[0].cost.cycles * context.runs > _NEGLIGIBLE:
            if (key := signature(stage, context)) not in self._catalog.rankings:
                self._catalog.rankings[key] = rank_finalists(sch, stage, context, offers)
            offers = self._catalog.rankings[key]
        chosen = offers[:1]
        if not (is_part or is_frozen):
            chosen = [self._sample(stage.block.name, offers)]
            finer = sorted([*chosen, *chosen[0].plan.variants(stage, context)], key=lambda offer: offer.cost.cycles)
            chosen.insert(0, self._sample(f"{stage.block.name}.tiles", finer))
        around = [stmt for stmt in sch.state.ancestors(sch.block_sref(block)) if isinstance(stmt, For)]
        taken, pending = self._apply(stage, context, [*chosen, *offers])
        if not is_frozen:
            self._account(stage, around, context, taken, is_part)
        for each in pending:
            self.arrange(each, scope, is_part=True)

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
        refused: set[Hashable] = set()
        for offer in offers:
            if (key := (offer.plan.structure, offer.cost.launches > 0)) not in refused:
                try:
                    with self._sch.atomic():
                        return offer, offer.plan.apply(self._sch, stage, context)
                except Refusal:
                    refused.add(key)
        raise AssertionError("the plan that makes no step was refused")

    def _account_while(self, block: BlockRV, scope: Context) -> None:
        """No template takes a block that holds a while loop. The compiler may still vectorize a loop around it."""
        sch, stmt = self._sch, self._sch.get(block)
        if has_while(stmt):
            around = [loop for loop in sch.state.ancestors(sch.block_sref(block)) if isinstance(loop, For)]
            context = scope.at(sch, block, 0)
            cycles = scalar_work(stmt, context.sizes) * context.runs
            self.slow_nests.add_while(stmt.name, around, cycles, is_serial=context.threads > 1)

    def _account(self, stage: PlainBlock, around: list[For], context: Context, taken: Offer, is_part: bool) -> None:
        cycles = taken.cost.cycles * context.runs
        if not is_part:
            priced = PricedBlock(stage.block.name, taken.plan, taken.cost, cycles / context.outer_speedup)
            self.outcome.blocks.append(priced)
        is_serial = context.threads > 1 and not taken.cost.launches
        self.slow_nests.add(stage, around, cycles, not taken.plan.is_vectorized, is_serial)
