"""Running sums and products along an axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright.ir.builders import te
from loopwright.models.operators import elementwise as each
from loopwright.models.operators.declare import AnyTensor, Kind, operator
from loopwright.models.operators.views import move_axis, narrow
from loopwright.models.sizes import shape_of


def _scan_array(x: Any, *, how: str) -> Any:
    first = np.full((1, *x.shape[1:]), int(how == "prod"), x.dtype)
    return (np.multiply if how == "prod" else np.add).accumulate(np.concatenate([first, x]), dtype=x.dtype)


@operator(Kind.OTHER, _scan_array)
def scanned(x: te.Tensor, *, how: str) -> te.Tensor:
    """Row t is the "sum" or the "prod" of the rows before t, so there is one more than `x` has."""
    length, *others = shape_of(x)
    state, combine = te.placeholder((length + 1, *others), x.dtype, "state"), te.multiply if how == "prod" else te.add
    first = te.compute((1, *others), lambda *at: te.const(int(how == "prod"), x.dtype), "first")
    later = te.compute(state.shape, lambda t, *at: combine(state(t - 1, *at), x(t - 1, *at)), "later")
    result: te.Tensor = te.scan(first, later, state, name=f"cum{how}")
    return result


def _running(x: AnyTensor, how: str, axis: int, is_exclusive: bool) -> AnyTensor:
    rows = move_axis(each.widen(x), axis, 0)
    if (length := shape_of(rows)[0]) == 0:
        return x
    return each.cast(move_axis(narrow(scanned(rows, how=how), 0, int(not is_exclusive), length), 0, axis), x.dtype)


def cumsum(x: AnyTensor, axis: int, *, is_exclusive: bool = False) -> AnyTensor:
    """The sum up to each element, in the type of `x`. It leaves the element itself out if it `is_exclusive`."""
    return _running(x, "sum", axis, is_exclusive)


def cumprod(x: AnyTensor, axis: int, *, is_exclusive: bool = False) -> AnyTensor:
    """As `cumsum`, for products."""
    return _running(x, "prod", axis, is_exclusive)
