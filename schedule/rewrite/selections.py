"""Selections that depend on the order of their terms, such as an argmax in which the first of equal terms wins.

Such a reduction can still be cut into consecutive chunks, if it is associative. That is proved by cases, NaN included.
"""

from __future__ import annotations

import itertools
import math

import attrs
import numpy as np

from loopwright.ir.analysis.reductions import Pairs, Reduction, find_case_combiner, recognize_reduction
from loopwright.ir.dtypes import is_float
from loopwright.ir.expr import Expr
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
    if (reduction := recognize_reduction(block.body, _allows_chunks)) is None:
        return None
    if any(component.op != "select" for component in reduction.components):
        return None
    combiners, pairs = zip(*((x.combiner, (x.left, x.right)) for x in reduction.components), strict=True)
    return OrderedSelection(reduction, _Cases(combiners, pairs).find_restarting())


def _allows_chunks(combiners: tuple[Expr, ...], pairs: Pairs) -> bool:
    if find_case_combiner(combiners, pairs) is None:
        return False
    cases = _Cases(combiners, pairs)
    numbers, anything = cases.numbers, cases.anything
    if cases.find_restarting() is not None:
        return cases.associates(numbers, numbers)
    x, y = cases.product(numbers, anything)
    return cases.associates(anything if np.isnan(cases.combine(x, y)).any() else numbers, anything)


class _Cases:
    """Every tuple that comparisons within one component can tell apart among three. Each is a column."""

    def __init__(self, combiners: tuple[Expr, ...], pairs: Pairs) -> None:
        combine = find_case_combiner(combiners, pairs)
        assert combine is not None
        self.combine = combine
        self.floats = [number for number, (left, _) in enumerate(pairs) if is_float(left.dtype)]
        values = [[0.0, 1.0, 2.0, *[math.nan] * (number in self.floats)] for number in range(len(pairs))]
        self.anything = np.array(list(itertools.product(*values))).T
        self.has_nan = np.isnan(self.anything).any(axis=0)
        self.numbers = self.anything[:, ~self.has_nan]

    @staticmethod
    def product(*sets: np.ndarray) -> list[np.ndarray]:
        choices = np.indices([each.shape[1] for each in sets]).reshape(len(sets), -1)
        return [each[:, chosen] for each, chosen in zip(sets, choices, strict=True)]

    def associates(self, states: np.ndarray, terms: np.ndarray) -> bool:
        """Whether brackets may move, and the init `x` changes nothing when it comes a second time."""
        combine, (x, y, z) = self.combine, self.product(states, states, terms)
        is_associative = np.array_equal(combine(combine(x, y), z), combine(x, combine(y, z)), equal_nan=True)
        return is_associative and np.array_equal(combine(combine(x, z), x), combine(x, z), equal_nan=True)

    def find_restarting(self) -> int | None:
        nans = self.anything[:, self.has_nan]
        pairs = (self.product(self.anything, nans), self.product(nans, self.anything))
        is_taken = len(self.floats) == 1 and all(
            np.array_equal(self.combine(x, y), y, equal_nan=True) for x, y in pairs
        )
        return self.floats[0] if is_taken else None
