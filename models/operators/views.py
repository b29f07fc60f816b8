"""Operators that only index their operand in another way, and the tensors that are a formula of their indices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from loopwright.ir.builders import te
from loopwright.ir.dtypes import is_float
from loopwright.models.errors import ModelError
from loopwright.models.operators.declare import (
    AnyTensor,
    Kind,
    broadcast_element,
    checked_axis,
    flat_position,
    operator,
    view,
)
from loopwright.models.operators.elementwise import broadcast_shape
from loopwright.models.sizes import Extent, Shape, as_extent, count, same, shape_of


def reshape_groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes of the two shapes that hold the same elements. Axes of extent 1 are in none."""
    left, right = ([axis for axis, extent in enumerate(shape) if extent != 1] for shape in (old, new))
    if 0 in old or 0 in new:  # Any two runs with no elements would seem to match.
        yield left, right
        return
    while left or right:
        lengths = ((m, n) for m in range(1, len(left) + 1) for n in range(1, len(right) + 1))
        equal = ((m, n) for m, n in lengths if count([old[a] for a in left[:m]]) == count([new[a] for a in right[:n]]))
        m, n = next(equal, (len(left), len(right)))
        yield left[:m], right[:n]
        left, right = left[m:], right[n:]


@operator(Kind.VIEW, lambda x, *, shape: x.reshape(shape))
def reshaped(x: te.Tensor, *, shape: Shape) -> te.Tensor:
    old = shape_of(x)
    groups = list(reshape_groups(old, shape))
    for sources, targets in groups:
        try:
            same(count([old[axis] for axis in sources]), count([shape[axis] for axis in targets]))
        except ModelError:
            raise ModelError(f"a tensor of shape {old} cannot be reshaped to {shape}") from None

    def element(*at: Any) -> Any:
        indices: list[Any] = [0] * len(old)
        for sources, targets in groups:
            position = flat_position([at[axis] for axis in targets], [shape[axis] for axis in targets])
            for axis in reversed(sources):
                is_whole = axis == sources[0] or old[axis] == 0
                position, indices[axis] = (0, position) if is_whole else (position // old[axis], position % old[axis])
        return x(*indices)

    return view(shape, element, "reshape")


@operator(Kind.VIEW, lambda x, *, order: x.transpose(order))
def transposed(x: te.Tensor, *, order: tuple[int, ...]) -> te.Tensor:
    if sorted(order) != list(range(x.ndim)):
        raise ModelError(f"{order} is no order of the axes of a tensor of rank {x.ndim}")
    shape = [shape_of(x)[axis] for axis in order]
    return view(shape, lambda *at: x(*(at[order.index(axis)] for axis in range(x.ndim))), "transpose")


@operator(Kind.VIEW, lambda x, *, shape: np.broadcast_to(x, shape))
def expanded(x: te.Tensor, *, shape: Shape) -> te.Tensor:
    return view(broadcast_shape(shape, shape_of(x)), lambda *at: broadcast_element(x, at), "expand")


def _slice_array(x: Any, *, axis: int, start: int, length: int, step: int) -> Any:
    stop = start + length * step
    return x[(slice(None),) * axis + (slice(start, stop if stop >= 0 else None, step) if length else slice(0),)]


@operator(Kind.VIEW, _slice_array)
def sliced(x: te.Tensor, *, axis: int, start: Extent, length: Extent, step: int) -> te.Tensor:
    def element(*at: Any) -> Any:
        return x(*at[:axis], (at[axis] if step == 1 else at[axis] * step) + start, *at[axis + 1 :])

    return view((*x.shape[:axis], length, *x.shape[axis + 1 :]), element, "slice")


def _ramp_array(start: Any, step: Any, *, length: int) -> Any:
    return start + np.arange(length).astype(start.dtype) * step


@operator(Kind.VIEW, _ramp_array)
def ramp(start: te.Tensor, step: te.Tensor, *, length: Extent) -> te.Tensor:
    """`start + i * step` for i in range(length), from two scalars."""
    wide = "float64" if is_float(start.dtype) and start.dtype != "float32" else start.dtype
    first, stride = start().astype(wide), step().astype(wide)
    return view((length,), lambda i: (first + i.astype(wide) * stride).astype(start.dtype), "ramp")


def reshape(x: AnyTensor, shape: Sequence[Extent]) -> AnyTensor:
    """One extent may be -1, and is then inferred."""
    extents = [as_extent(extent) for extent in shape]
    if -1 in extents:
        left, rest = list(shape_of(x)), [extent for extent in extents if extent != -1]
        for extent in [each for each in rest if each != 0]:
            if extent in left:
                left.remove(extent)
                rest.remove(extent)
        if extents.count(-1) > 1 or count(rest) == 0:
            raise ModelError(f"the shape {tuple(extents)} leaves its extent -1 open")
        extents[extents.index(-1)] = count(left) // count(rest)
    if any(isinstance(extent, int) and extent < 0 for extent in extents):
        raise ModelError(f"the shape {tuple(extents)} has a negative extent")
    return x if tuple(extents) == shape_of(x) else reshaped(x, shape=extents)


def transpose(x: AnyTensor, order: Sequence[int]) -> AnyTensor:
    """Axis k of the result is axis `order[k]` of `x`."""
    order = [checked_axis(axis, x.ndim) for axis in order]
    return x if order == list(range(x.ndim)) else transposed(x, order=order)


def move_axis(x: AnyTensor, source: int, destination: int) -> AnyTensor:
    order = list(range(x.ndim))
    order.insert(checked_axis(destination, x.ndim), order.pop(checked_axis(source, x.ndim)))
    return transpose(x, order)


def expand(x: AnyTensor, shape: Sequence[Extent]) -> AnyTensor:
    """`x` broadcast against `shape`."""
    result = broadcast_shape([as_extent(extent) for extent in shape], shape_of(x))
    return x if result == shape_of(x) else expanded(x, shape=result)


def narrow(x: AnyTensor, axis: int, start: Extent, length: Extent, step: int = 1) -> AnyTensor:
    """`length` elements along `axis`, from `start` on and `step` apart. They must all exist."""
    axis, start, length = checked_axis(axis, x.ndim), as_extent(start), as_extent(length)
    extent, ends = shape_of(x)[axis], (start, start + (length - 1) * step)
    if isinstance(length, int) and length and any(_is_outside(end, extent) for end in ends):
        raise ModelError(f"the elements {ends[0]} to {ends[1]} are not all on an axis of extent {extent}")
    is_whole = (start, length, step) == (0, extent, 1)
    return x if is_whole else sliced(x, axis=axis, start=start, length=length, step=int(step))


def _is_outside(index: Extent, extent: Extent) -> bool:
    return any(isinstance(room, int) and room < 0 for room in (index, extent - 1 - index))


def split(x: AnyTensor, axis: int, lengths: Sequence[Extent]) -> list[AnyTensor]:
    same(sum(lengths), shape_of(x)[checked_axis(axis, x.ndim)])
    return [narrow(x, axis, sum(lengths[:number]), length) for number, length in enumerate(lengths)]


def unsqueeze(x: AnyTensor, *axes: int) -> AnyTensor:
    """`axes` count in the result."""
    shape = list(shape_of(x))
    for axis in sorted(checked_axis(axis, x.ndim + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def squeeze(x: AnyTensor, *axes: int) -> AnyTensor:
    shape, dropped = shape_of(x), {checked_axis(axis, x.ndim) for axis in axes}
    for axis in dropped:
        same(shape[axis], 1)
    return reshape(x, [extent for axis, extent in enumerate(shape) if axis not in dropped])


def tile(x: AnyTensor, repeats: Sequence[Extent]) -> AnyTensor:
    pairs = list(zip(repeats, shape_of(x), strict=True))
    spread = expand(unsqueeze(x, *range(0, 2 * x.ndim, 2)), [extent for pair in pairs for extent in pair])
    return reshape(spread, list(map(count, pairs)))
