"""Selections that depend on the order of their terms, such as an argmax in which the first of equal terms wins.

Such a reduction can still be cut into consecutive chunks, if it is associative. That is proved by cases, NaN included.
"""

from __future__ import annotations

import attrs

from loopwright.ir.analysis.reductions import Reduction, recognize_reduction
from loopwright.ir.stmt import Block


@attrs.frozen
class OrderedSelection:
    """If there is a `restarting` component, a NaN in it is always taken, and always gives way to the next term.

    A chunk that holds a NaN then makes the chunks before it count for nothing.
    """

    reduction: Reduction
    restarting: int | None


def find_ordered_selection(block: Block) -> OrderedSelection | None:
    """The selection that `block` makes, if chunks that each start from one init without NaN give the same result."""
    reduction = recognize_reduction(block.body, lambda cases: cases.allows_chunks)
    if reduction is None or reduction.selection is None or any(x.op != "select" for x in reduction.components):
        return None
    return OrderedSelection(reduction, reduction.selection.restarting)
