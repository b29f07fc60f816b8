"""Convolutions and pooling, along any number of axes.

The public functions take [batch, channels, ...], as ONNX and PyTorch do. The operators under them have the channels
last, and the layout pass removes the transposes between one and the next.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from loopwright.ir.builders import te
from loopwright.models.errors import ModelError
from loopwright.models.operators import elementwise as each
from loopwright.models.operators.copies import pad
from loopwright.models.operators.declare import AnyTensor, Kind, operator, scalar_beside, view
from loopwright.models.operators.reductions import lowest
from loopwright.models.operators.views import expand, move_axis, transpose
from loopwright.models.sizes import Extent, same, shape_of

#: One number for all axes, or one for each.
PerAxis = int | Sequence[int]


@attrs.frozen
class Window:
    """How a window slides along each axis between the batch and the channels. `before` and `after` are padding."""

    extents: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[Extent, ...]
    after: tuple[Extent, ...]

    @classmethod
    def of(cls, extents: Sequence[Any], strides: PerAxis, dilations: PerAxis, before: Any, after: Any) -> Window:
        """`after` is by default the same as `before`."""
        rank, fields = len(extents), (extents, strides, dilations, before, before if after is None else after)
        spread = [tuple(field) if isinstance(field, Sequence) else (field,) for field in fields]
        spread = [field * rank if len(field) == 1 else field for field in spread]
        if {len(field) for field in spread} != {rank}:
            raise ModelError(f"a window of {rank} axes needs that many strides, dilations and paddings")
        if not all(isinstance(number, int) and number > 0 for field in spread[:3] for number in field):
            raise ModelError("the extents, strides and dilations of a window must be positive constants")
        return cls(*spread)

    def positions(self, lengths: Sequence[Extent]) -> list[Extent]:
        """How many there are along each axis of an image."""
        if len(lengths) != len(self.extents):
            raise ModelError(f"a window of {len(self.extents)} axes cannot slide over {len(lengths)}")
        axes = zip(lengths, *attrs.astuple(self, recurse=False), strict=True)
        counts = [(n + low + high - (k - 1) * gap - 1) // stride + 1 for n, k, stride, gap, low, high in axes]
        if any(isinstance(number, int) and number < 0 for number in counts):
            raise ModelError(f"a window of {self.extents} does not fit an image of {tuple(lengths)}")
        return counts

    def rounded_up(self, lengths: Sequence[Extent]) -> Window:
        """With more padding, so that a last position that sticks out counts too, unless it starts in the padding."""
        after = []
        for n, k, stride, gap, low, high in zip(lengths, *attrs.astuple(self, recurse=False), strict=True):
            span = (k - 1) * gap + 1
            if not isinstance(n + low + high, int):
                if isinstance(high, int) and span - high >= stride:
                    after.append(high + stride - 1)
                    continue
                raise ModelError("a window that is shorter than its stride cannot round up on a symbolic extent")
            last = min(-(-(n + low + high - span) // stride), (n + low - 1) // stride)
            after.append(max(last * stride + span - n - low, high))
        return attrs.evolve(self, after=tuple(after))

    def slide(self, x: te.Tensor, fill: Any) -> tuple[list[Extent], list[Any], Any]:
        """The extents of the positions, the axes within the window, and the element at a position and a channel."""
        image = pad(x, (0, *self.before, 0), (0, *self.after, 0), fill=fill)
        taps = {axis: te.reduce_axis((0, n), f"r{axis}") for axis, n in enumerate(self.extents) if n > 1}

        def element(batch: Any, position: Sequence[Any], channel: Any) -> Any:
            at = [
                index if stride == 1 else index * stride for index, stride in zip(position, self.strides, strict=True)
            ]
            for axis, tap in taps.items():
                at[axis] = at[axis] + (tap if self.dilations[axis] == 1 else tap * self.dilations[axis])
            return image(batch, *at, channel)

        offsets = [taps.get(axis, 0) for axis in range(len(self.extents))]
        return self.positions(shape_of(x)[1:-1]), offsets, element


def _axes_among(offsets: Sequence[Any]) -> list[Any]:
    return [offset for offset in offsets if not isinstance(offset, int)]


@operator(Kind.PRODUCT)
def convolution(x: te.Tensor, weights: te.Tensor, *, window: Window, groups: int, dtype: str) -> te.Tensor:
    """`x` is [batch, ..., channels], and `weights` are [..., channels of a group, filters]."""
    (batch, *_, channels), (*_, depth, filters) = shape_of(x), shape_of(weights)
    if not isinstance(filters, int) or filters % groups or same(channels, depth * groups) != channels:
        raise ModelError(f"{channels} channels and {filters} filters do not make {groups} groups of {depth} channels")
    positions, offsets, pixel = window.slide(x, 0)
    c, share = te.reduce_axis((0, depth), "c") if depth != 1 else 0, filters // groups
    axes = _axes_among([*offsets, c])

    def total(b: Any, position: Sequence[Any], channel: Any, f: Any) -> Any:
        a, w = (
            v if v.dtype == dtype else v.astype(dtype) for v in (pixel(b, position, channel), weights(*offsets, c, f))
        )
        return te.sum(a * w, axis=axes, dtype=dtype) if axes else a * w

    if groups == 1 or share == 1:
        result: te.Tensor = te.compute(
            (batch, *positions, filters),
            lambda *at: total(at[0], at[1:-1], c if groups == 1 else at[-1] * depth + c, at[-1]),
            "conv",
        )
        return result
    grouped = te.compute(
        (batch, *positions, groups, share),
        lambda *at: total(at[0], at[1:-2], at[-2] * depth + c, at[-2] * share + at[-1]),
        "conv",
    )
    return view((batch, *positions, filters), lambda *at: grouped(*at[:-1], at[-1] // share, at[-1] % share), "filters")


@operator(Kind.OTHER)
def pooled(x: te.Tensor, *, window: Window, how: str) -> te.Tensor:
    """The "max" or the "sum" of each window of [batch, ..., channels]."""
    positions, offsets, pixel = window.slide(x, lowest(x.dtype) if how == "max" else 0)
    axes = _axes_among(offsets)

    def element(*at: Any) -> Any:
        term = pixel(at[0], at[1:-1], at[-1])
        return getattr(te, how)(term, axis=axes) if axes else term

    result: te.Tensor = te.compute((x.shape[0], *positions, x.shape[-1]), element, "pool")
    return result


def channels_last(x: AnyTensor) -> AnyTensor:
    if x.ndim < 3:
        raise ModelError(f"an image has a batch, channels and further axes, but this tensor has rank {x.ndim}")
    return move_axis(x, 1, -1)


def conv(
    x: AnyTensor,
    weights: AnyTensor,
    bias: AnyTensor = None,
    *,
    strides: PerAxis = 1,
    padding: Any = 0,
    padding_after: Any = None,
    dilations: PerAxis = 1,
    groups: int = 1,
    dtype: str | None = None,
) -> AnyTensor:
    """`weights` are [filters, channels of a group, ...]. With `dtype`, the operands are converted and summed in it."""
    window = Window.of(shape_of(weights)[2:], strides, dilations, padding, padding_after)
    image, taps = channels_last(x if dtype else each.widen(x)), transpose(weights, (*range(2, weights.ndim), 1, 0))
    result = convolution(image, taps, window=window, groups=groups, dtype=dtype or image.dtype)
    result = result if bias is None else each.add(result, each.cast(bias, result.dtype))
    return move_axis(each.cast(result, dtype or x.dtype), -1, 1)


def max_pool(
    x: AnyTensor,
    extents: Sequence[int],
    *,
    strides: PerAxis = 1,
    padding: Any = 0,
    padding_after: Any = None,
    dilations: PerAxis = 1,
    rounds_up: bool = False,
) -> AnyTensor:
    window = Window.of(extents, strides, dilations, padding, padding_after)
    window = window.rounded_up(shape_of(x)[2:]) if rounds_up else window
    return move_axis(pooled(channels_last(x), window=window, how="max"), -1, 1)


def average_pool(
    x: AnyTensor,
    extents: Sequence[int],
    *,
    strides: PerAxis = 1,
    padding: Any = 0,
    padding_after: Any = None,
    dilations: PerAxis = 1,
    rounds_up: bool = False,
    counts_padding: bool = False,
) -> AnyTensor:
    """The padding that `rounds_up` adds is never counted."""
    given, lengths = Window.of(extents, strides, dilations, padding, padding_after), shape_of(x)[2:]
    window = counted = given.rounded_up(lengths) if rounds_up else given
    total = pooled(channels_last(each.widen(x)), window=window, how="sum")
    if counts_padding:
        lengths = tuple(map(sum, zip(given.before, lengths, given.after, strict=True)))
        extra = tuple(high - low for low, high in zip(given.after, window.after, strict=True))
        counted = attrs.evolve(window, before=(0,) * len(lengths), after=extra)
    ones = expand(scalar_beside(x, 1, total.dtype), (1, *lengths, 1))
    return move_axis(each.cast(each.divide(total, pooled(ones, window=counted, how="sum")), x.dtype), -1, 1)
