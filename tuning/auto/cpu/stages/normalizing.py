"""Bringing a sum of products into the form that templates see: two factors to a block, and no sum made twice."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from loopwright.ir.visit import free_variables
from loopwright.schedule.errors import Refusal
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.rewrite.sums import find_sum_of_products
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.cpu.stages.stage_graph import StageGraph
from loopwright.tuning.auto.operands import Values, estimate, points
from loopwright.tuning.auto.plain_block import PlainBlock, find_stage

#: NumPy names at most this many axes, and searches all orders of at most this many factors in good time.
_MOST_AXES, _MOST_SEARCHED_FACTORS = 52, 5
#: NumPy refuses an array whose size has more bits than this, even a broadcast one.
_MOST_BITS = 59
#: A sum of this many terms costs no more than a trip through memory.
_FEW_TERMS = 4


def order_contractions(sch: Schedule, graph: StageGraph) -> bool:
    """Contract each product of three or more factors pair by pair, and make equal sums once. Gives whether any was."""
    is_changed = False
    for number, block in enumerate(graph.blocks):
        stage = graph.plain(number)
        if stage is not None and _repeats_its_sums(stage) and (whole := _sum_once(sch, block)):
            block, is_changed = whole, True
        if stage is not None and len(stage.inputs) > 2 and len(stage.reduce) > 1:
            is_changed |= _order_contraction(sch, block, stage.values)
    return is_changed


def _repeats_its_sums(stage: PlainBlock) -> bool:
    """Whether the terms ignore a spatial axis, as does the norm of a row inside a loop over pairs of rows."""
    idle = (x for x in stage.spatial if x not in stage.valued and not any(each.uses(x) for each in stage.inputs))
    return points(stage.reduce) > _FEW_TERMS and points(idle) > 1


def _sum_once(sch: Schedule, block: BlockRV) -> BlockRV | None:
    """The new block that makes the sums."""
    if (product := find_sum_of_products(sch.get(block))) is None:
        return None
    try:
        return sch.factor_product(block, list(range(len(product.factors))))
    except Refusal:
        return None


def _order_contraction(sch: Schedule, block: BlockRV, values: Values) -> bool:
    is_changed = False
    while (pair := _find_first_pair(sch, block, values)) and sch.attempt(partial(sch.factor_product, block, pair)):
        is_changed = True
    return is_changed


def _find_first_pair(sch: Schedule, block: BlockRV, values: Values) -> list[int] | None:
    """The factors that NumPy's einsum would contract first, if that sums an axis away and adds no work."""
    stmt, stage = sch.get(block), find_stage(sch, block, values)
    product = find_sum_of_products(stmt)
    if stage is None or product is None or len(stmt.iters) > _MOST_AXES:
        return None
    extents = [max(estimate(iterator.extent, values), 1) for iterator in stmt.iters]

    def axes_of(expr: Any) -> list[int]:
        used = free_variables(expr)
        return [number for number, iterator in enumerate(stmt.iters) if iterator.var in used]

    factors = {number: axes for number, factor in enumerate(product.factors) if (axes := axes_of(factor))}
    if len(factors) < 3:
        return None
    arguments: list[Any] = []
    longest = 2 ** (_MOST_BITS // max(map(len, factors.values())))
    for axes in factors.values():
        arguments += [np.broadcast_to(0.0, [min(extents[axis], longest) for axis in axes]), axes]
    search = "optimal" if len(factors) <= _MOST_SEARCHED_FACTORS else "greedy"
    result = [axis for axis in axes_of(product.accumulator) if any(axis in axes for axes in factors.values())]
    first = np.einsum_path(*arguments, result, optimize=(search, 2**26))[0][1]
    pair = sorted(list(factors)[int(position)] for position in first)
    spanned = {axis for number in pair for axis in factors[number]}
    others = {axis for number, axes in factors.items() if number not in pair for axis in axes}
    kept = others.union(axes_of(product.accumulator))
    work = sum(int(np.prod([extents[axis] for axis in axes], dtype=float)) for axes in (spanned, kept))
    return pair if len(pair) == 2 and work <= points(stage.axes) * 1.1 and spanned - kept else None
