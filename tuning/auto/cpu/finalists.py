"""Pricing the best few plans on their micro-op graphs, where gathers, masks and accumulators in memory show."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import attrs

from loopwright.backends.profiling.facts import NestFacts, inspect_nest
from loopwright.ir.analysis.constants import find_uses
from loopwright.ir.errors import BuildError
from loopwright.ir.expr import Buffer, integer
from loopwright.ir.stmt import Block, For, PrimFunc, Seq, Stmt, statements
from loopwright.ir.transform.rename import defined_variables
from loopwright.ir.visit import free_variables, own_expressions, size_variables, substitute_stmt, walk
from loopwright.schedule.errors import Refusal
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.cpu.plans import Offer
from loopwright.tuning.auto.cpu.pricing import Context
from loopwright.tuning.auto.operands import LIKELY_SIZE
from loopwright.tuning.auto.plain_block import PlainBlock

#: The most plans that are lowered for one block.
_FINALISTS = 3
#: A graph shows some overhead that no estimate has. Only what goes beyond this factor counts against a plan.
_OVERHEAD = 1.25
#: A plan that is estimated at this many times the best is no way out of a cliff.
_HOPELESS = 4


def rank_finalists(sch: Schedule, stage: PlainBlock, context: Context, offers: Sequence[Offer]) -> list[Offer]:
    """`offers` in a new order. The best of each structure is lowered in turn, until none is left that could win.

    What its graph adds to a plan's compute is added in proportion to the other plans of that structure.
    """
    leaders: dict[Hashable, Offer] = {}
    for offer in offers:
        leaders.setdefault(offer.plan.structure, offer)
    factors: dict[Hashable, float] = {}
    best, lowered = float("inf"), 0
    if sum(offer.cost.cycles < _HOPELESS * offers[0].cost.cycles for offer in leaders.values()) < 2:
        return list(offers)
    for structure, offer in leaders.items():
        if offer.cost.cycles >= best:
            break
        if lowered == _FINALISTS:
            factors[structure] = max(factors.values())
        elif (cycles := _graph_cycles(sch, stage, context, offer)) is not None:
            lowered += 1
            factors[structure] = max(cycles / _OVERHEAD / max(offer.cost.compute, 1), 1)
            best = min(best, _scaled(offer, factors[structure]).cost.cycles)
    ranked = (_scaled(offer, factors.get(offer.plan.structure, 1)) for offer in offers)
    return sorted(ranked, key=lambda offer: offer.cost.cycles)


def _scaled(offer: Offer, factor: float) -> Offer:
    return offer if factor == 1 else Offer(offer.plan, attrs.evolve(offer.cost, compute=offer.cost.compute * factor))


def _graph_cycles(sch: Schedule, stage: PlainBlock, context: Context, offer: Offer) -> float | None:
    """The compute cycles of the block's own nest under a plan, or None if the plan is refused.

    The blocks that the plan leaves to be scheduled are taken out, since their own plans price them.
    """
    depth = len(sch.state.loops_around(sch.block_sref(stage.handle))) - len(stage.axes)
    with sch.trial():
        try:
            pending = offer.plan.apply(sch, stage, context)
        except Refusal:
            return None
        if stage.handle in pending or not sch.is_live(stage.handle):
            return offer.cost.compute
        loops = sch.state.loops_around(sch.block_sref(stage.handle))
        nest: Stmt = loops[depth] if depth < len(loops) else sch.get(stage.handle)
        nest = _without(nest, {sch.get(block).identity for block in pending})
        func = sch.mod[sch.function_name()]
    own = {stmt.var for stmt in walk(nest) if isinstance(stmt, For)} | {axis.var for axis in stage.axes}
    symbols = {*size_variables(func), *func.params}
    outer = {var: integer(value) for var, value in stage.values.items() if var not in own and var not in symbols}
    nest, shared = substitute_stmt(nest, outer), {*func.params, *(operand.buffer for operand in stage.operands)}
    facts = inspect_alone(func, nest, tuple(x for x in _passed_buffers(nest) if x not in shared), context)
    return offer.cost.compute if facts is None else facts.cycles


def inspect_alone(func: PrimFunc, nest: Stmt, private: tuple[Buffer, ...], context: Context) -> NestFacts | None:
    """The facts of one nest of `func`, if it compiles by itself. Only the `private` buffers are its temporaries."""
    alone = _as_function(func, nest, private)
    sizes = {var: context.sizes.get(var, LIKELY_SIZE) for var in size_variables(func)}
    try:
        return inspect_nest(alone, alone.body.body, context.target, sizes)
    except BuildError:  # Out of its program, a nest's temporaries may look shared. The build reports any real fault.
        return None


def _without(stmt: Stmt, identities: set[object]) -> Stmt:
    if isinstance(stmt, Block):
        return Seq(()) if stmt.identity in identities else stmt
    children = tuple(_without(child, identities) for child in stmt.children)
    return stmt.with_children(children) if any(map(statements, children)) or not children else Seq(())


def _passed_buffers(nest: Stmt) -> set[Buffer]:
    """Those that `nest` writes, and that one of its blocks only reads."""
    blocks = [find_uses(stmt) for stmt in walk(nest) if isinstance(stmt, Block)]
    return {buffer for each in blocks for buffer in each.reads - each.writes} & find_uses(nest).writes


def _as_function(func: PrimFunc, nest: Stmt, private: tuple[Buffer, ...]) -> PrimFunc:
    """A function of `nest` alone. The values that lets around the nest define become parameters."""
    used = free_variables(*(expr for stmt in walk(nest) for expr in own_expressions(stmt)))
    known = {*func.params, *size_variables(func), *(var for stmt in walk(nest) for var in defined_variables(stmt))}
    scalars = sorted(used - known, key=lambda var: var.name)
    uses = find_uses(nest)
    extra = sorted((uses.reads | uses.writes) - {*private, *func.params}, key=lambda buffer: buffer.name)
    return PrimFunc((*func.params, *extra, *scalars), Block("root", (), (), nest, allocations=private), func.name)
