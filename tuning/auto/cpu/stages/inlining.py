"""Inline an elementwise stage where computing it in its consumers costs less than storing it."""

from __future__ import annotations

import attrs

from loopwright.ir.arith.index import Index, Opaque
from loopwright.ir.expr import Buffer, Var
from loopwright.ir.visit import loads_in
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.choices import sample_option
from loopwright.tuning.auto.cpu.pricing import SHORT_STRIDE, Context
from loopwright.tuning.auto.cpu.stages.stage_graph import StageGraph
from loopwright.tuning.auto.operands import IRREGULAR, Operand, points
from loopwright.tuning.auto.plain_block import PlainBlock

#: What an element's trip through a near cache costs, in instructions, beside its store.
_TRIP = 2
#: What a condition adds to each evaluation.
_GUARD = 2
#: The rows of a stencil that are unrolled together.
_UNROLLED_ROWS = 4
#: No block grows past this many instructions, so that a long chain compiles in pieces and in linear time.
_LARGEST_BLOCK = 160


@attrs.frozen
class _Choice:
    inline: int


def inline_stages(sch: Schedule, graph: StageGraph, context: Context) -> None:
    """Consumers come first, so that a stage's uses are all known when it is priced."""
    together: dict[int, tuple[float, float]] = {}
    for number in reversed(range(len(graph.blocks))):
        if (stage := _find_elementwise(graph, number)) is None:
            continue
        consumers = [graph.plain(each) for each in graph.consumers(number, stage)]
        plain = [consumer for consumer in consumers if consumer is not None]
        if not plain or len(plain) < len(consumers) or not all(_can_take(each, stage) for each in plain):
            continue
        stored, inlined = _prices(stage, plain, context)
        is_open = inlined > points(stage.axes) * (stage.cost - 1)
        if inlined > stored and number not in together and len(plain) == 1:
            together |= _price_siblings(graph, number, stage, plain[0], context)
        stored, inlined = together.get(number, (stored, inlined))
        options = sorted([(inlined, _Choice(1)), (stored, _Choice(0))], key=lambda option: option[0])
        choice = sample_option(sch, stage.block.name, options if is_open else options[:1])
        if choice.inline and sch.attempt(lambda: sch.compute_inline(stage.handle)):
            graph.note_inlined(number, stage)


def _find_elementwise(graph: StageGraph, number: int) -> PlainBlock | None:
    stage = graph.plain(number)
    if stage is None or stage.reduce or len(stage.outputs) > 1 or not graph.is_movable(number, stage):
        return None
    return stage


def _price_siblings(
    graph: StageGraph, number: int, stage: PlainBlock, consumer: PlainBlock, context: Context
) -> dict[int, tuple[float, float]]:
    """One pair of prices for the stages that would make the same loads in `consumer`, if they gain by sharing them."""
    loads, siblings = _loads_in(consumer, stage), {number: stage}
    for each in sorted(each for each in graph.producers(consumer) if each < number):
        other = _find_elementwise(graph, each)
        is_alike = other is not None and graph.consumers(each, other) == graph.consumers(number, stage)
        if other is not None and is_alike and _loads_in(consumer, other) == loads:
            siblings[each] = other
    if consumer.cost + sum(_growth(consumer, each) for each in siblings.values()) > _LARGEST_BLOCK:
        return {}
    prices = [_prices(each, [consumer], context, len(siblings)) for each in siblings.values()]
    stored, inlined = map(sum, zip(*prices, strict=True))
    return dict.fromkeys(siblings, (stored, inlined)) if inlined < stored else {}


def _loads_in(consumer: PlainBlock, stage: PlainBlock) -> set[tuple[Buffer, tuple[Index, ...]]]:
    """What `consumer` would load in place of the stage."""
    loads = set()
    for use in _uses(consumer, stage):
        pairs = zip(stage.outputs[0].indices, use.indices, strict=True)
        place = {own.atom: index for own, index in pairs if isinstance(own.atom, Var)}
        loads |= {(each.buffer, tuple(index.substitute(place) for index in each.indices)) for each in stage.inputs}
    return loads


def _growth(consumer: PlainBlock, stage: PlainBlock) -> int:
    return len(_uses(consumer, stage)) * (stage.cost - 2)


def _uses(consumer: PlainBlock, stage: PlainBlock) -> list[Operand]:
    return [each for each in consumer.inputs if each.buffer is stage.outputs[0].buffer]


def _can_take(consumer: PlainBlock, stage: PlainBlock) -> bool:
    if consumer.cost + _growth(consumer, stage) > max(_LARGEST_BLOCK, consumer.cost):
        return False
    # Each level of gathers in a subscript repeats the bounds checks of the levels within it.
    data = [
        leaf.expr for x in consumer.operands for index in x.indices for leaf in index.leaves if isinstance(leaf, Opaque)
    ]
    is_subscript = any(load.buffer is stage.outputs[0].buffer for load in loads_in(*data))
    is_gathered = any(IRREGULAR in each.strides.values() for each in _uses(consumer, stage))
    return not ((is_subscript or is_gathered) and any(IRREGULAR in each.strides.values() for each in stage.inputs))


def _prices(stage: PlainBlock, consumers: list[PlainBlock], context: Context, sharers: int = 1) -> tuple[float, float]:
    """The instructions that the stage and the loads of it take if it is stored, and if it is inlined.

    Inlined, its own loads serve `sharers` stages.
    """
    cost = stage.cost - 1 + _GUARD * stage.is_guarded
    is_curved = any(each.curved for each in stage.inputs)
    loads = inlined = 0.0
    for consumer in consumers:
        uses = _uses(consumer, stage)
        for use in uses:
            # Short axes are unrolled, and their copies share a value.
            axes = (x for x in consumer.axes if use.uses(x) or x.extent > SHORT_STRIDE or x.is_symbolic)
            count = points(axes) * _unshared(uses)
            loads += count
            # A contraction packs and tiles only operands with plain subscripts.
            inlined += count * (cost - len(stage.inputs) * (1 - 1 / sharers) + (is_curved and consumer.is_contraction))
    written = stage.touched[stage.outputs[0].buffer]
    is_free = stage.outputs[0].buffer in context.constants and 2 * written < 3 * (stage.footprint - written)
    return loads + (0 if is_free else points(stage.axes) * (cost + 1 + _TRIP)), inlined + is_free


def _unshared(taps: list[Operand]) -> float:
    """The share of a stencil's taps that are left for each row, when several rows are unrolled together."""
    rows = len({tap.indices[:-1] for tap in taps})
    if any(tap.curved for tap in taps) or len({tuple(tap.strides.items()) for tap in taps}) > 1:
        return 1.0
    return (_UNROLLED_ROWS + rows - 1) / (_UNROLLED_ROWS * rows) if _are_neighbours(taps) else 1.0


def _are_neighbours(taps: list[Operand]) -> bool:
    """Whether they differ only by constants along subscripts that move."""
    pairs = ((a, b) for tap in taps for a, b in zip(tap.indices, taps[0].indices, strict=True))
    return all(a.terms == b.terms and (a == b or set(a.terms.values()) == {1}) for a, b in pairs)
