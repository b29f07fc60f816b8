"""Operators that replace elements at given indices, and that rank elements.

A `te` stage cannot store at a loaded index. So each place searches the indices for itself, which takes the number of
places times the number of indices. Indices that are known are searched when the model is read.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.ir.builders import te
from loopwright.ir.dtypes import integer_limits, is_float, is_integer
from loopwright.models.errors import ModelError
from loopwright.models.operators import elementwise as each
from loopwright.models.operators.copies import pad, take, take_along
from loopwright.models.operators.declare import (
    AnyTensor,
    Kind,
    broadcast_element,
    checked_axis,
    operator,
    scalar_beside,
)
from loopwright.models.operators.indexing import gather_points, positions_beside
from loopwright.models.operators.reductions import lowest
from loopwright.models.operators.views import expand, move_axis, reshape
from loopwright.models.sizes import Extent, count, same, shape_of

_COMBINED = {"sum": each.add, "prod": each.multiply, "max": each.maximum, "min": each.minimum}


def checked_positions(indices: AnyTensor, extent: Extent, *, wraps: bool = True) -> AnyTensor:
    """The indices as int64 and counted from the start. They are looked up, so that one out of range fails the call."""
    return take(each.copy(positions_beside(indices, extent)), indices, wraps=wraps)


def _last_array(positions: Any, *, length: int) -> Any:
    if positions.dtype == object:
        return None
    found = np.full((length, *positions.shape[1:]), -1, np.int32)
    number, *others = np.indices(positions.shape, np.int32)
    is_used = (positions >= 0) & (positions < length)
    np.maximum.at(found, tuple(index[is_used] for index in (positions, *others)), number[is_used])
    return found


@operator(Kind.OTHER, _last_array)
def last_writer(positions: te.Tensor, *, length: Extent) -> te.Tensor:
    """For each of `length` rows, the last row of `positions` that names it, or -1."""
    k = te.reduce_axis((0, positions.shape[0]), "k")
    latest = te.comm_reducer(te.max, lambda dtype: te.const(-1, dtype))

    def element(row: Any, *at: Any) -> Any:
        return latest(te.select(positions(k, *at) == row.astype("int64"), k.astype("int32"), -1), axis=k)

    result: te.Tensor = te.compute((length, *positions.shape[1:]), element, "writer")
    return result


@operator(Kind.OTHER)
def collected(positions: te.Tensor, updates: te.Tensor, *, length: Extent, how: str) -> te.Tensor:
    """For each of `length` rows, the reduction of the updates whose positions name it."""
    k, dtype = te.reduce_axis((0, updates.shape[0]), "k"), updates.dtype
    highest = np.inf if is_float(dtype) else integer_limits(dtype)[1] if is_integer(dtype) else True
    neutral = {"sum": 0, "prod": 1, "max": lowest(dtype), "min": highest}[how]
    options = {"dtype": dtype} if how in ("sum", "prod") else {}

    def element(row: Any, *at: Any) -> Any:
        is_own = broadcast_element(positions, (k, *at)) == row.astype("int64")
        return getattr(te, how)(te.select(is_own, updates(k, *at), te.const(neutral, dtype)), axis=k, **options)

    result: te.Tensor = te.compute((length, *updates.shape[1:]), element, how)
    return result


def _scatter_rows(x: AnyTensor, positions: AnyTensor, updates: AnyTensor, how: str) -> AnyTensor:
    """Along the first axis. `positions` broadcast against `updates`, and a negative one is left out."""
    if how != "replace" and how not in _COMBINED:
        raise ModelError(f"a scatter can replace, or take the {', '.join(_COMBINED)}, but not the {how!r}")
    length = shape_of(x)[0]
    if count(shape_of(updates)) == 0:
        return x
    if how != "replace":
        return _COMBINED[how](x, collected(positions, updates, length=length, how=how))
    writer = last_writer(positions, length=length)
    written = take_along(updates, expand(each.maximum(writer, 0), shape_of(x)), 0, wraps=False)
    return each.where(each.less(writer, 0), x, written)


def scatter_along(x: AnyTensor, indices: AnyTensor, updates: AnyTensor, axis: int, how: str = "replace") -> AnyTensor:
    """A copy of `x` with `updates` where `take_along` would read. `how` may also be "sum", "prod", "max" or "min"."""
    if not x.ndim == indices.ndim == updates.ndim:
        raise ModelError("a tensor, its indices and their updates must have one rank")
    rows, indices, updates = (move_axis(tensor, axis, 0) for tensor in (x, indices, updates))
    shape = list(map(same, shape_of(indices), shape_of(updates)))
    before, after = [0] * x.ndim, [0, *(a - b for a, b in zip(shape_of(rows)[1:], shape[1:], strict=True))]
    if any(isinstance(room, int) and room < 0 for room in after):
        raise ModelError(f"the updates do not fit a tensor of shape {shape_of(x)}")
    positions = pad(checked_positions(indices, shape_of(rows)[0]), before, after, fill=-1)
    return move_axis(_scatter_rows(rows, positions, pad(updates, before, after), how), 0, axis)


def scatter_points(x: AnyTensor, indices: Sequence[AnyTensor], updates: AnyTensor, how: str = "replace") -> AnyTensor:
    """A copy of `x` with `updates` where `gather_points` would read. Of two for one place, the later is kept."""
    if not 0 < len(indices) <= x.ndim:
        raise ModelError(f"a tensor of rank {x.ndim} cannot be indexed along {len(indices)} axes")
    leading, others = shape_of(x)[: len(indices)], shape_of(x)[len(indices) :]
    varying = [axis - index.ndim for index in indices for axis, extent in enumerate(shape_of(index)) if extent != 1]
    if how == "replace" and len(set(varying)) == len(varying) and all(map(_is_line, indices)):
        return _replace_grid(x, indices, updates)
    flat = checked_positions(indices[0], leading[0])
    for index, extent in zip(indices[1:], leading[1:], strict=True):
        flat = each.add(each.multiply(flat, scalar_beside(x, extent, "int64")), checked_positions(index, extent))
    points = count(shape_of(flat))
    updates = reshape(expand(updates, (*shape_of(flat), *others)), (points, *others))
    positions = reshape(flat, (points, *[1] * len(others)))
    return reshape(_scatter_rows(reshape(x, (count(leading), *others)), positions, updates, how), shape_of(x))


def _is_line(index: AnyTensor) -> bool:
    return 0 not in shape_of(index) and sum(extent != 1 for extent in shape_of(index)) <= 1


def _replace_grid(x: AnyTensor, indices: Sequence[AnyTensor], updates: AnyTensor) -> AnyTensor:
    """Each index varies along an axis of its own, as when a slice is assigned to. So each axis is searched alone."""
    points, others = each.broadcast_shape(*map(shape_of, indices)), shape_of(x)[len(indices) :]
    sources, is_kept = [scalar_beside(x, 0, "int32")] * len(points), scalar_beside(x, False, "bool")
    for axis, (index, extent) in enumerate(zip(indices, shape_of(x), strict=False)):
        writer = last_writer(checked_positions(reshape(index, (-1,)), extent), length=extent)
        writer = reshape(writer, (extent, *[1] * (len(indices) - 1 - axis)))
        is_kept = each.bitwise_or(is_kept, each.less(writer, 0))
        for own in (own for own, length in enumerate(shape_of(index)) if length != 1):
            sources[own - index.ndim] = each.maximum(writer, 0)
    whole = expand(updates, (*points, *others))
    written = gather_points(whole, *sources) if points else whole
    return each.where(reshape(is_kept, (*shape_of(is_kept), *[1] * len(others))), x, written)


@operator(Kind.OTHER)
def ranked(x: te.Tensor, *, largest: bool) -> te.Tensor:
    """How many rows come before each in a stable sort, in which NaN is the largest."""
    k = te.reduce_axis((0, x.shape[0]), "k")

    def is_less(a: Any, b: Any) -> Any:
        return te.any(a < b, te.all(te.isnan(b), ~te.isnan(a))) if is_float(x.dtype) else a < b

    def element(row: Any, *at: Any) -> Any:
        a, b = (x(row, *at), x(k, *at)) if largest else (x(k, *at), x(row, *at))
        return te.sum(te.select(k < row, ~is_less(b, a), is_less(a, b)).astype("int64"), axis=k)

    result: te.Tensor = te.compute(x.shape, element, "rank")
    return result


def top_k(x: AnyTensor, k: Extent, axis: int = -1, *, largest: bool = True) -> tuple[AnyTensor, AnyTensor]:
    """The `k` largest or smallest elements in order, and their indices. Of equal ones, the earlier comes first."""
    ranks = ranked(move_axis(x, checked_axis(axis, x.ndim), 0), largest=largest)
    indices = each.cast(move_axis(last_writer(ranks, length=k), 0, axis), "int64")
    return take_along(x, indices, axis, wraps=False), indices
