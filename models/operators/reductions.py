"""Reductions along axes, and the normalizations that are made of them. 16-bit floats are summed in float32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from loopwright.ir.builders import te
from loopwright.ir.dtypes import integer_limits, is_float
from loopwright.models.operators import elementwise as each
from loopwright.models.operators.declare import AnyTensor, Kind, checked_axis, operator, scalar_beside
from loopwright.models.operators.views import reshape, unsqueeze
from loopwright.models.sizes import count, shape_of

Axes = int | Sequence[int] | None


def _reduce_array(x: Any, *, how: str, axes: tuple[int, ...]) -> Any:
    """Only for the arithmetic of shapes."""
    return getattr(x, how)(axes, dtype=x.dtype) if how in ("sum", "prod") and x.dtype.kind in "iO" else None


@operator(Kind.OTHER, _reduce_array)
def reduced(x: te.Tensor, *, how: str, axes: tuple[int, ...]) -> te.Tensor:
    """`how` names a reduction of `te`."""
    terms = {axis: te.reduce_axis((0, x.shape[axis]), f"k{axis}") for axis in axes}
    options = {"dtype": x.dtype} if how in ("sum", "prod") else {}

    def element(*at: Any) -> Any:
        kept = iter(at)
        term = x(*(terms[axis] if axis in terms else next(kept) for axis in range(x.ndim)))
        return getattr(te, how)(term, axis=list(terms.values()), **options)

    result: te.Tensor = te.compute([extent for axis, extent in enumerate(x.shape) if axis not in terms], element, how)
    return result


def _chosen_axes(x: AnyTensor, axes: Axes) -> list[int]:
    listed = range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
    return sorted({checked_axis(axis, x.ndim) for axis in listed})


def reduce(x: AnyTensor, how: str, axes: Axes = None, keepdims: bool = False) -> AnyTensor:
    """The "sum", "prod", "max", "min", "argmax" or "argmin" along `axes`, which by default are all."""
    if not (chosen := _chosen_axes(x, axes)):
        return x
    if how in ("sum", "prod"):
        result = each.cast(reduced(each.widen(x), how=how, axes=chosen), x.dtype)
    else:
        result = reduced(x, how=how, axes=chosen)
    return unsqueeze(result, *chosen) if keepdims else result


def mean(x: AnyTensor, axes: Axes = None, keepdims: bool = False) -> AnyTensor:
    chosen = _chosen_axes(x, axes)
    total, terms = reduce(each.widen(x), "sum", chosen), count([shape_of(x)[axis] for axis in chosen])
    divisor = each.cast(scalar_beside(x, terms, "int64"), total.dtype)
    result = each.cast(each.divide(total, divisor), x.dtype)
    return unsqueeze(result, *chosen) if keepdims else result


def softmax(x: AnyTensor, axis: Axes = -1) -> AnyTensor:
    wide = each.widen(x)
    weights = each.exp(each.subtract(wide, reduce(wide, "max", axis, keepdims=True)))
    return each.cast(each.multiply(weights, each.divide(1, reduce(weights, "sum", axis, keepdims=True))), x.dtype)


def log_softmax(x: AnyTensor, axis: Axes = -1) -> AnyTensor:
    wide = each.widen(x)
    shifted = each.subtract(wide, reduce(wide, "max", axis, keepdims=True))
    return each.cast(each.subtract(shifted, log_normalizer(shifted, axis)), x.dtype)


def log_normalizer(shifted: AnyTensor, axes: Axes) -> AnyTensor:
    """`log(sum(exp(shifted)))` where the largest is 0. Its term stays out of the sum, lest it hide small ones."""
    is_top = each.equal(shifted, 0)
    rest = reduce(each.where(is_top, 0, each.exp(shifted)), "sum", axes, keepdims=True)
    ties = reduce(each.cast(is_top, shifted.dtype), "sum", axes, keepdims=True)
    return each.log1p(each.add(rest, each.subtract(ties, 1)))


def _scaled(x: AnyTensor, weight: AnyTensor, bias: AnyTensor, dtype: str) -> AnyTensor:
    x = x if weight is None else each.multiply(x, each.cast(weight, x.dtype))
    return each.cast(x if bias is None else each.add(x, each.cast(bias, x.dtype)), dtype)


def rms_norm(x: AnyTensor, weight: AnyTensor = None, axes: Axes = -1, epsilon: float = 1e-6) -> AnyTensor:
    wide = each.widen(x)
    scale = each.rsqrt(each.add(mean(each.multiply(wide, wide), axes, keepdims=True), epsilon))
    return _scaled(each.multiply(wide, scale), weight, None, x.dtype)


def layer_norm(
    x: AnyTensor, weight: AnyTensor = None, bias: AnyTensor = None, axes: Axes = -1, epsilon: float = 1e-5
) -> AnyTensor:
    """The variance is that of the centred values, so a large mean loses no precision."""
    wide = each.widen(x)
    centred = each.subtract(wide, mean(wide, axes, keepdims=True))
    return _scaled(rms_norm(centred, None, axes, epsilon), weight, bias, x.dtype)


def by_channel(vector: AnyTensor, rank: int) -> AnyTensor:
    """A value for each channel, shaped to broadcast against a tensor of `rank` whose channels are axis 1."""
    return None if vector is None else reshape(vector, (-1, *[1] * (rank - 2)))


def group_norm(
    x: AnyTensor, groups: int, weight: AnyTensor = None, bias: AnyTensor = None, epsilon: float = 1e-5
) -> AnyTensor:
    """The channels are axis 1. `weight` and `bias` have a value for each."""
    batch, channels, *others = shape_of(x)
    grouped = reshape(each.widen(x), (batch, groups, channels // groups, *others))
    normal = reshape(layer_norm(grouped, axes=range(2, grouped.ndim), epsilon=epsilon), shape_of(x))
    return _scaled(normal, by_channel(weight, x.ndim), by_channel(bias, x.ndim), x.dtype)


def batch_norm(
    x: AnyTensor,
    running_mean: AnyTensor,
    running_variance: AnyTensor,
    weight: AnyTensor = None,
    bias: AnyTensor = None,
    epsilon: float = 1e-5,
) -> AnyTensor:
    """As in inference. The channels are axis 1."""
    wide = each.widen(x)
    scale = _scaled(each.rsqrt(each.add(each.cast(running_variance, wide.dtype), epsilon)), weight, None, wide.dtype)
    shift = _scaled(each.negative(each.cast(running_mean, wide.dtype)), scale, bias, wide.dtype)
    return _scaled(wide, by_channel(scale, x.ndim), by_channel(shift, x.ndim), x.dtype)


def lowest(dtype: str) -> Any:
    """What no value of the type is less than."""
    return -math.inf if is_float(dtype) else False if dtype == "bool" else integer_limits(dtype)[0]
