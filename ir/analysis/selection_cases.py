"""Proofs by cases about a selection, such as argmax, in which each accumulator either stays or takes its term.

Only comparisons within one component occur, so three numbers and NaN are all the values that a component needs.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopwright.ir.dtypes import is_float
from loopwright.ir.expr import COMPARISONS, LOGICAL, Binary, Call, Expr, Select, Var
from loopwright.ir.lazy import cached_property
from loopwright.ir.visit import fold_expr

#: For each component of a selection, the variables that stand for its accumulator and for its term.
Pairs = tuple[tuple[Var, Var], ...]

_NUMPY = {
    **{"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal, "==": np.equal, "!=": np.not_equal},
    **{"and": np.logical_and, "or": np.logical_or, "min": np.minimum, "max": np.maximum},
}


def _find_combiner(combiners: tuple[Expr, ...], pairs: Pairs) -> Callable[[Any, Any], Any] | None:
    """The selection as a function of two arrays with a row for each component, if it compares only within one."""
    component_of = {var: number for number, pair in enumerate(pairs) for var in pair}

    def kind(expr: Expr, kinds: Sequence[int | str | None]) -> int | str | None:
        if isinstance(expr, Select):
            return kinds[1] if kinds[0] == "condition" and kinds[1] == kinds[2] else None
        if isinstance(expr, Binary) and expr.op in _NUMPY and kinds[0] == kinds[1] and kinds[0] is not None:
            is_typed = (expr.op in LOGICAL) == (kinds[0] == "condition")
            return None if not is_typed else "condition" if expr.op in COMPARISONS else kinds[0]
        if isinstance(expr, Call) and expr.op == "not" and kinds[0] == "condition":
            return "condition"
        return component_of.get(expr) if isinstance(expr, Var) else None

    def evaluate(values: dict[Expr, Any], expr: Expr, operands: Sequence[Any]) -> Any:
        if isinstance(expr, Binary):
            return _NUMPY[expr.op](*operands)
        return np.where(*operands) if isinstance(expr, Select) else ~operands[0] if operands else values[expr]

    def combine(a: Any, b: Any) -> Any:
        values: dict[Expr, Any] = {
            var: side[number] for number, pair in enumerate(pairs) for var, side in zip(pair, (a, b), strict=True)
        }
        return np.array([fold_expr(combiner, functools.partial(evaluate, values)) for combiner in combiners])

    return combine if [fold_expr(combiner, kind) for combiner in combiners] == list(range(len(pairs))) else None


@functools.lru_cache(maxsize=256)
def find_cases(combiners: tuple[Expr, ...], pairs: Pairs) -> Cases | None:
    combine = _find_combiner(combiners, pairs)
    return None if combine is None else Cases(combine, pairs)


def _product(*sets: np.ndarray) -> list[np.ndarray]:
    choices = np.indices([each.shape[1] for each in sets]).reshape(len(sets), -1)
    return [each[:, chosen] for each, chosen in zip(sets, choices, strict=True)]


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a, b, equal_nan=True)


class Cases:
    """What holds for a selection on every tuple that its comparisons can tell apart. Each tuple is a column."""

    def __init__(self, combine: Callable[[Any, Any], Any], pairs: Pairs) -> None:
        self._combine = combine
        self._floats = [number for number, (left, _) in enumerate(pairs) if is_float(left.dtype)]
        values = [[0.0, 1.0, 2.0, *[math.nan] * (number in self._floats)] for number in range(len(pairs))]
        self._anything = np.array(list(itertools.product(*values))).T
        has_nan = np.isnan(self._anything).any(axis=0)
        self._numbers, self._nans = self._anything[:, ~has_nan], self._anything[:, has_nan]

    @cached_property
    def allows_any_order(self) -> bool:
        """Whether it commutes and associates where no NaN occurs."""
        return self._commutes(self._numbers) and self._associates(self._numbers, self._numbers)

    @cached_property
    def skips_nan(self) -> bool:
        """Whether a term with a NaN is never taken, and an accumulator with one never gives way."""
        return bool(self._floats) and self._always_yields(0)

    @cached_property
    def allows_any_order_with_nan(self) -> bool:
        if self.skips_nan or not self._floats:
            return self.allows_any_order
        return self._commutes(self._anything) and self._associates(self._anything, self._anything)

    @cached_property
    def restarting(self) -> int | None:
        """The component in which a NaN is always taken, and always gives way to the next term."""
        return self._floats[0] if len(self._floats) == 1 and self._always_yields(1) else None

    @cached_property
    def allows_chunks(self) -> bool:
        """Whether brackets may move, and an init without NaN changes nothing when it comes a second time."""
        combine, states = self._combine, self._numbers
        terms = self._anything if self.restarting is None else self._numbers
        if np.isnan(combine(*_product(states, terms))).any():
            states = self._anything
        x, z = _product(states, terms)
        return self._associates(states, terms) and _same(combine(combine(x, z), x), combine(x, z))

    def _always_yields(self, side: int) -> bool:
        """Whether a NaN on either side leaves the accumulator (0) or the term (1)."""
        pairs = (_product(self._anything, self._nans), _product(self._nans, self._anything))
        return all(_same(self._combine(*pair), pair[side]) for pair in pairs)

    def _commutes(self, tuples: np.ndarray) -> bool:
        x, y = _product(tuples, tuples)
        return _same(self._combine(x, y), self._combine(y, x))

    def _associates(self, states: np.ndarray, terms: np.ndarray) -> bool:
        combine, (x, y, z) = self._combine, _product(states, states, terms)
        return _same(combine(combine(x, y), z), combine(x, combine(y, z)))
