"""Loops that update an array in place from elements that they have not reached yet, as `x[i] = x[i] + x[i + 1]` does.

Their iterations are not independent. But a vector loads all its lanes before it stores any, so it too sees old values.
"""

from __future__ import annotations

from loopwright.backends.lowering.accumulations import Vectorizable
from loopwright.backends.lowering.lanes import LaneView
from loopwright.backends.lowering.nodes import guarded, scalar_edge
from loopwright.ir.arith.conditions import compare
from loopwright.ir.arith.index import Index, to_index
from loopwright.ir.expr import Buffer
from loopwright.ir.visit import conjunction, has_while


def find_read_ahead(view: LaneView) -> Vectorizable | None:
    """A distance that is no constant is tested in front of the loop, which runs in scalar code if it is negative."""
    loop, unknown = view.loop, list[Index]()
    if view.inner or has_while(loop):
        return None
    for buffer in view.carried_buffers():
        if (leads := _find_leads(view, buffer)) is None or any(x.is_constant and x.constant < 0 for x in leads):
            return None
        unknown += [lead for lead in leads if not lead.is_constant]
    if not unknown:
        return Vectorizable(loop.body)
    # A distance may be loaded from an element that exists only if the loop runs.
    margins = dict.fromkeys([to_index(loop.extent) - 1, *unknown])
    condition = conjunction(compare("<=", 0, margin) for margin in margins)
    return Vectorizable(loop.body, around=lambda vectors: guarded(condition, vectors, scalar_edge(loop)))


def _find_leads(view: LaneView, buffer: Buffer) -> list[Index] | None:
    """How far each other load lies ahead of the one element that an iteration stores, if all come before the store."""
    uses = [use for use in view.uses if use.buffer is buffer]
    first = next(number for number, use in enumerate(uses) if use.store)
    *rows, stored = target = uses[first].indices
    step = view.stride(uses[first])
    if not step or any(map(view.moves, rows)) or any(use.indices != target for use in uses[first:]):
        return None
    leads = []
    for use in (use for use in uses[:first] if use.indices != target):
        lead = (use.indices[-1] - stored) * (1 if step > 0 else -1)
        if list(use.indices[:-1]) != rows or view.moves(lead) or (use.is_conditional and lead.has_data):
            return None
        leads.append(lead)
    return leads
