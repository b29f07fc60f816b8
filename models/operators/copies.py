"""Operators that put their operands' elements in other places: concatenation, padding and look-ups."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.ir.builders import te
from loopwright.ir.dtypes import is_integer, is_signed
from loopwright.models.errors import ModelError
from loopwright.models.operators.declare import AnyTensor, Kind, checked_axis, operator, stage
from loopwright.models.sizes import Extent, as_extent, same, shape_of

PADDING_MODES = ("constant", "edge", "reflect", "wrap")


@operator(Kind.OTHER, lambda *parts, axis: np.concatenate(parts, axis))
def concatenated(*parts: te.Tensor, axis: int) -> te.Tensor:
    if len({(part.ndim, part.dtype) for part in parts}) > 1:
        raise ModelError("the parts of a concatenation must have one rank and one type")
    columns = list(zip(*map(shape_of, parts), strict=True))
    shape = [sum(column) if each == axis else functools.reduce(same, column) for each, column in enumerate(columns)]

    def element(at: Sequence[Any], first: int, last: int) -> Any:
        if first == last:
            return parts[first](*at[:axis], at[axis] - sum(columns[axis][:first]), *at[axis + 1 :])
        middle = (first + last + 1) // 2
        is_early = at[axis] < sum(columns[axis][:middle])
        return te.if_then_else(is_early, element(at, first, middle - 1), element(at, middle, last))

    return stage(shape, lambda *at: element([te.const(0) + index for index in at], 0, len(parts) - 1), "concat")


def concat(parts: Sequence[AnyTensor], axis: int) -> AnyTensor:
    axis = checked_axis(axis, parts[0].ndim)
    filled = [part for part in parts if part.ndim != parts[0].ndim or shape_of(part)[axis] != 0] or parts[:1]
    return filled[0] if len(filled) == 1 else concatenated(*filled, axis=axis)


@operator(Kind.OTHER)
def padded(x: te.Tensor, fill: te.Tensor, *, before: Sequence[Extent], after: Sequence[Extent], mode: str) -> te.Tensor:
    axes = list(zip(before, shape_of(x), after, strict=True))

    def element(*at: Any) -> Any:
        indices, conditions = [], []
        for index, (low, extent, high) in zip(at, axes, strict=True):
            inner = te.const(0) + index - low if low != 0 else te.const(0) + index
            conditions += [inner >= 0] * (low != 0) + [inner < extent] * (high != 0)
            indices.append(inner if mode == "constant" or low == high == 0 else _brought_inside(inner, extent, mode))
        if mode != "constant" or not conditions:
            return x(*indices)
        return te.if_then_else(te.all(*conditions), x(*indices), fill().astype(x.dtype))

    return stage(list(map(sum, axes)), element, "pad")


def _brought_inside(index: Any, extent: Extent, mode: str) -> Any:
    if mode == "edge" or extent == 1:
        return te.min(te.max(index, 0), extent - 1)
    if mode == "wrap":
        return index % extent
    return extent - 1 - te.abs(index % (2 * extent - 2) - (extent - 1))


def pad(
    x: AnyTensor, before: Sequence[Extent], after: Sequence[Extent], mode: str = "constant", fill: AnyTensor = 0
) -> AnyTensor:
    """`x` with more elements at both ends of each axis, in a mode of `np.pad`. A negative count removes some."""
    if mode not in PADDING_MODES:
        raise ModelError(f"the padding mode {mode!r} is none of {', '.join(PADDING_MODES)}")
    if len(before) != x.ndim or len(after) != x.ndim:
        raise ModelError(f"a tensor of rank {x.ndim} needs that many counts of padding on each side")
    before, after = list(map(as_extent, before)), list(map(as_extent, after))
    return x if set(before + after) <= {0} else padded(x, fill, before=before, after=after, mode=mode)


def position_in(index: Any, extent: Extent, wraps: bool) -> Any:
    """A loaded index. If it `wraps`, a negative one counts from the end."""
    if not is_integer(index.dtype):
        raise ModelError(f"indices must be integers, not {index.dtype}")
    wide = index.astype("int64")
    return te.select(wide < 0, wide + extent, wide) if wraps and is_signed(index.dtype) else wide


@operator(Kind.OTHER)
def checked(indices: te.Tensor, zeros: te.Tensor, *, extent: Extent, wraps: bool) -> te.Tensor:
    """The positions. For one that is out of range it loads from beyond the vector `zeros`, which fails the call."""

    def element(*at: Any) -> Any:
        position = position_in(indices(*at), extent, wraps)
        return position + zeros(te.select((position >= 0) & (position < extent), 0, zeros.shape[0]))

    return stage(indices.shape, element, "checked")


def _take_array(x: Any, indices: Any, *, axis: int, wraps: bool) -> Any:
    is_inside = indices.dtype != object and np.all((indices < x.shape[axis]) & (indices >= -x.shape[axis] * wraps))
    return np.take(x, indices, axis) if is_inside else None


@operator(Kind.OTHER, _take_array)
def taken(x: te.Tensor, indices: te.Tensor, *, axis: int, wraps: bool) -> te.Tensor:
    shape, end = shape_of(x), axis + indices.ndim

    def element(*at: Any) -> Any:
        return x(*at[:axis], position_in(indices(*at[axis:end]), shape[axis], wraps), *at[end:])

    return stage((*shape[:axis], *indices.shape, *shape[axis + 1 :]), element, "take")


def take(x: AnyTensor, indices: AnyTensor, axis: int = 0, *, wraps: bool = True) -> AnyTensor:
    """As `np.take`. An index out of range fails the call, and so does a negative one unless it `wraps`."""
    return taken(x, indices, axis=checked_axis(axis, x.ndim), wraps=wraps)


@operator(Kind.OTHER)
def taken_along(x: te.Tensor, indices: te.Tensor, *, axis: int, wraps: bool) -> te.Tensor:
    if indices.ndim != x.ndim:
        raise ModelError(f"indices of rank {indices.ndim} cannot choose elements of a tensor of rank {x.ndim}")

    def element(*at: Any) -> Any:
        return x(*at[:axis], position_in(indices(*at), shape_of(x)[axis], wraps), *at[axis + 1 :])

    return stage(indices.shape, element, "take_along")


def take_along(x: AnyTensor, indices: AnyTensor, axis: int, *, wraps: bool = True) -> AnyTensor:
    """For each of `indices`, the element of `x` at the same place, but at that index along `axis`."""
    return taken_along(x, indices, axis=checked_axis(axis, x.ndim), wraps=wraps)
