"""Transposed convolutions, as convolutions of an image with zeros between its pixels.

The scheduler knows that form, and splits it into a dense sum for each phase of the strides.
"""

from __future__ import annotations

from typing import Any

import attrs

from loopwright.ir.builders import te
from loopwright.models.errors import ModelError
from loopwright.models.operators import elementwise as each
from loopwright.models.operators.declare import AnyTensor, Kind, operator, stage
from loopwright.models.operators.indexing import flip
from loopwright.models.operators.views import move_axis, reshape, transpose
from loopwright.models.operators.windows import PerAxis, Window, channels_last, convolution
from loopwright.models.sizes import shape_of


@operator(Kind.PRODUCT)
def transposed_convolution(x: te.Tensor, weights: te.Tensor, *, window: Window, groups: int) -> te.Tensor:
    """As `convolution`, but the strides of `window` spread the pixels, and its padding may be negative."""
    batch, *lengths, channels = shape_of(x)
    axes = list(zip(lengths, window.strides, window.before, window.after, strict=True))

    def element(*at: Any) -> Any:
        indices, conditions = [], []
        for index, (length, stride, low, _) in zip(at[1:-1], axes, strict=True):
            inner = index - low
            conditions += [inner >= 0, inner <= (length - 1) * stride, *[inner % stride == 0] * (stride > 1)]
            indices.append(inner // stride)
        return te.if_then_else(te.all(*conditions), x(at[0], *indices, at[-1]), te.const(0, x.dtype))

    spread = [(length - 1) * stride + 1 + low + high for length, stride, low, high in axes]
    image, dense = stage((batch, *spread, channels), element, "spread"), Window.of(window.extents, 1, 1, 0, 0)
    dense = attrs.evolve(dense, dilations=window.dilations)
    result: te.Tensor = convolution(image, weights, window=dense, groups=groups, dtype=x.dtype)
    return result


def conv_transpose(
    x: AnyTensor,
    weights: AnyTensor,
    bias: AnyTensor = None,
    *,
    strides: PerAxis = 1,
    padding: Any = 0,
    padding_after: Any = None,
    output_padding: Any = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
) -> AnyTensor:
    """`weights` are [channels, filters of a group, ...]. Padding crops the result, and `output_padding` extends it."""
    image, (channels, share, *extents) = channels_last(each.widen(x)), shape_of(weights)
    if weights.ndim != x.ndim or not isinstance(channels, int) or groups < 1 or channels % groups:
        raise ModelError(f"weights of shape {shape_of(weights)} do not suit {groups} groups of an image {shape_of(x)}")
    given = Window.of(extents, strides, dilations, padding, padding_after)
    extra = Window.of(extents, 1, 1, output_padding, None).before
    reaches = [(extent - 1) * gap for extent, gap in zip(given.extents, given.dilations, strict=True)]
    before = tuple(reach - low for reach, low in zip(reaches, given.before, strict=True))
    after = tuple(reach - high + more for reach, high, more in zip(reaches, given.after, extra, strict=True))
    grouped = reshape(flip(weights, *range(2, weights.ndim)), (groups, channels // groups, share, *extents))
    taps = transpose(grouped, (*range(3, grouped.ndim), 1, 0, 2))
    taps = reshape(taps, (*extents, channels // groups, groups * share))
    result = transposed_convolution(image, taps, window=attrs.evolve(given, before=before, after=after), groups=groups)
    result = result if bias is None else each.add(result, each.cast(bias, result.dtype))
    return move_axis(each.cast(result, x.dtype), -1, 1)
