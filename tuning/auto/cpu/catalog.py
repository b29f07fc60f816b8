"""Every template's offers for a block, cheapest first. The order of the templates decides nothing but exact ties."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from loopwright.tuning.auto.cpu.plans import Offer, Template
from loopwright.tuning.auto.cpu.pricing import Context, Cost, handover_cycles
from loopwright.tuning.auto.cpu.templates.dot_products import offer_dot_products
from loopwright.tuning.auto.cpu.templates.generic import offer_generic
from loopwright.tuning.auto.cpu.templates.inner_products import offer_inner_products
from loopwright.tuning.auto.cpu.templates.outer_products import offer_outer_products
from loopwright.tuning.auto.cpu.templates.partial_results import offer_partial_results
from loopwright.tuning.auto.cpu.templates.recurrences import offer_recurrences
from loopwright.tuning.auto.cpu.templates.selections import offer_selections
from loopwright.tuning.auto.cpu.templates.streaming import offer_streaming
from loopwright.tuning.auto.plain_block import PlainBlock

TEMPLATES: tuple[Template, ...] = (
    offer_streaming,
    offer_outer_products,
    offer_inner_products,
    offer_dot_products,
    offer_recurrences,
    offer_selections,
    offer_generic,
)

_MOST_REMEMBERED = 2000
_Result = TypeVar("_Result")


class Catalog:
    """Blocks that are equal but for their names are priced once."""

    def __init__(self, is_generic: bool = False) -> None:
        """With `is_generic`, no other template makes offers."""
        self._is_generic = is_generic
        self._offers: dict[Hashable, list[Offer]] = {}
        #: The offers again, by signature, once their finalists have been priced on their graphs.
        self.rankings: dict[Hashable, list[Offer]] = {}
        self._remembered: dict[Hashable, Any] = {}

    def remember(self, key: Hashable, work: Callable[[], _Result]) -> _Result:
        """What `work` gave for this key in an earlier run of a search, which had made the same steps so far."""
        if key not in self._remembered:
            if len(self._remembered) >= _MOST_REMEMBERED:
                self._remembered.clear()
            self._remembered[key] = work()
        result: _Result = self._remembered[key]
        return result

    def offers(self, stage: PlainBlock, context: Context) -> list[Offer]:
        key = signature(stage, context)
        if key not in self._offers:
            templates = (offer_generic,) if self._is_generic else TEMPLATES
            offers = [offer for template in templates for offer in template(stage, context)]
            offers += () if self._is_generic else offer_partial_results(stage, context, self.cheapest)
            if handover := handover_cycles(stage, context):
                offers = [Offer(x.plan, x.cost.stalled(handover)) if x.cost.launches else x for x in offers]
            self._offers[key] = sorted(offers, key=lambda offer: offer.cost.cycles)
        return self._offers[key]

    def cheapest(self, stage: PlainBlock, context: Context) -> Cost:
        return self.offers(stage, context)[0].cost


def signature(stage: PlainBlock, context: Context) -> Hashable:
    """All that a price depends on."""
    number = {axis: position for position, axis in enumerate(stage.axes)}
    buffers = {buffer: position for position, buffer in enumerate(stage.touched)}
    axes = tuple((x.extent, x.is_reduce, x.is_symbolic, x.is_carried, x in stage.valued, x.loops) for x in stage.axes)
    operands = tuple(
        (
            buffers[each.buffer],
            each.buffer in context.constants,
            each.buffer in context.results,
            each.buffer.dtype,
            each.shape,
            each.offset,
            tuple((number[axis], stride, axis in each.curved) for axis, stride in each.strides.items()),
        )
        for each in stage.operands
    )
    arithmetic = frozenset((frozenset(map(number.get, axes)), count) for axes, count in stage.arithmetic.items())
    operators = tuple(x.op for x in stage.reduction.components) if stage.reduction else stage.is_ordered_selection
    sizes = len(stage.inputs), len(stage.feedback), stage.dtype, stage.is_guarded, context.threads, context.runs
    return axes, operands, arithmetic, operators, sizes
