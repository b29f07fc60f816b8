"""Converters for the operators that make tensors, view them, or move their elements. Most take the traced shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.ir.dtypes import is_float
from loopwright.models import operators as ops
from loopwright.models.errors import ModelError
from loopwright.models.graph import Tensor
from loopwright.models.operators.elementwise import broadcast_shape
from loopwright.models.operators.indexing import diagonal
from loopwright.models.sizes import Extent, count, is_nonnegative
from loopwright.models.torch.nodes import Call, constant_only, converts

_PADDING_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@converts(
    "alias detach clone contiguous lift_fresh lift_fresh_copy _to_copy type_as "
    "to.dtype to.device to.dtype_layout to.other prims::convert_element_type"
)
def _convert(call: Call, x: Tensor, *others: Any, **options: Any) -> Tensor:
    return call.tensor(x)


@converts(
    "view _unsafe_view reshape view_as reshape_as flatten.using_ints unflatten.int unsqueeze "
    "squeeze squeeze.dim squeeze.dims"
)
def _reshape(call: Call, x: Tensor, *others: Any) -> Any:
    return ops.reshape(x, call.shape)


@converts("as_strided")
def _restride(call: Call, x: Tensor, size: Any, stride: Any, storage_offset: Any) -> Any:
    """PyTorch's global pooling of a channels-last image ends with this, to give its axes of extent 1 other strides."""
    if storage_offset is not None or _long_axes(call, call.example) != _long_axes(call, call.example_argument(0)):
        raise ModelError("only axes of extent 1 may change")
    return ops.reshape(x, call.shape)


def _long_axes(call: Call, example: Any) -> list[tuple[Extent, Extent]]:
    pairs = zip(call.symbols.shape(example), example.stride(), strict=True)
    return [(extent, call.symbols.extent(stride)) for extent, stride in pairs if extent != 1]


@converts("expand expand_as broadcast_to")
def _expand(call: Call, x: Tensor, *others: Any, **options: Any) -> Any:
    return ops.expand(x, call.shape)


def _filled(call: Call, value: Any) -> Any:
    return ops.expand(call.tensor(value), call.shape)


converts("zeros zeros_like new_zeros empty.memory_format empty_like new_empty")(lambda call, *_: _filled(call, 0))
converts("ones ones_like new_ones")(lambda call, *_: _filled(call, 1))
converts("full full_like new_full scalar_tensor fill")(lambda call, *arguments: _filled(call, arguments[-1]))
converts("copy")(lambda call, x, source, non_blocking: _filled(call, source))
converts("permute")(lambda call, x, order: ops.transpose(x, order))
converts("t numpy_T")(lambda call, x: ops.transpose(x, range(x.ndim)[::-1]))
converts("mT")(lambda call, x: ops.move_axis(x, -1, -2))
converts("repeat")(lambda call, x, repeats: ops.tile(ops.unsqueeze(x, *range(len(repeats) - x.ndim)), repeats))
converts("flip")(lambda call, x, dims: ops.flip(x, *dims) if x.ndim else x)
converts("stack")(lambda call, parts, dim: ops.concat([ops.unsqueeze(call.tensor(x), dim) for x in parts], dim))
converts("tril")(lambda call, x, diagonal: ops.triangle(x, diagonal, False))
converts("triu")(lambda call, x, diagonal: ops.triangle(x, diagonal, True))
converts("embedding")(lambda call, table, indices, *_: ops.take(table, indices, wraps=False))


def _ramp(call: Call, start: Any, length: Extent, step: Any = 1, dtype: str = "int64") -> Any:
    return ops.ramp(call.tensor(start, dtype), call.tensor(step, dtype), length=length)


@converts("arange arange.start arange.start_step")
def _arange(call: Call, start: Any, end: Any = None, step: Any = 1) -> Tensor:
    start = 0 if end is None else start
    is_fractional = is_float(call.dtype) and (isinstance(start, float) or isinstance(step, float))
    return call.tensor(_ramp(call, start, call.shape[0], step, "float64" if is_fractional else "int64"))


@converts("transpose.int swapaxes swapdims")
def _swap(call: Call, x: Tensor, first: int, second: int) -> Any:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return ops.transpose(x, order)


def _run(call: Call, x: Tensor, dim: int, start: Extent, length: Extent, step: int = 1) -> Any:
    constant_only("the step of a slice", step)
    if length == 0:
        return ops.narrow(x, dim, 0, 0)
    call.symbols.require(start)
    call.symbols.require(x.shape[dim] - start - (length - 1) * step - 1)
    return ops.narrow(x, dim, start, length, step)


def _start(call: Call, start: Extent | None, extent: Extent) -> Extent:
    return 0 if start is None else call.symbols.sizes.maximum(call.position(start, extent), 0)


@converts("slice")
def _slice(call: Call, x: Tensor, dim: int, start: Extent | None, end: Any, step: int) -> Any:
    return _run(call, x, dim, _start(call, start, x.shape[dim]), call.shape[dim], step)


@converts("narrow.default")
def _narrow(call: Call, x: Tensor, dim: int, start: Extent, length: Extent) -> Any:
    return _run(call, x, dim, call.position(start, x.shape[dim]), length)


@converts("select.int")
def _select(call: Call, x: Tensor, dim: int, index: Extent) -> Any:
    return ops.squeeze(_run(call, x, dim, call.position(index, x.shape[dim]), 1), dim)


@converts("split split.sizes split_with_sizes chunk unsafe_split")
def _split(call: Call, x: Tensor, sections: Any, dim: int) -> Any:
    return ops.split(x, dim, [call.symbols.extent(part.shape[dim]) for part in call.examples])


@converts("unbind.int")
def _unbind(call: Call, x: Tensor, dim: int) -> list[Any]:
    return [ops.squeeze(part, dim) for part in ops.split(x, dim, [1] * len(call.examples))]


@converts("cat concat concatenate")
def _concat(call: Call, parts: Sequence[Tensor], dim: int) -> Any:
    """An empty vector goes with parts of any rank."""
    kept = [call.tensor(part) for part in parts if part.shape != (0,)]
    return ops.concat(kept, dim) if kept else _filled(call, 0)


@converts("diagonal")
def _diagonal(call: Call, x: Tensor, offset: int, first: int, second: int) -> Any:
    first, second, length = first % x.ndim, second % x.ndim, call.shape[-1]
    constant_only("the offset of a diagonal", offset)
    square = _run(call, _run(call, x, first, max(-offset, 0), length), second, max(offset, 0), length)
    kept, dropped = sorted((first, second))
    return ops.move_axis(diagonal(square, kept=kept, dropped=dropped), kept, -1)


@converts("unfold")
def _windows(call: Call, x: Tensor, dim: int, size: Extent, step: Extent) -> Any:
    if not x.ndim:
        return ops.expand(x, call.shape)
    axis = dim % x.ndim
    places = ops.add(ops.unsqueeze(_ramp(call, 0, call.shape[axis], step), 1), _ramp(call, 0, size))
    return ops.move_axis(ops.take(x, places, axis, wraps=False), axis + 1, -1)


@converts("roll")
def _roll(call: Call, x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Any:
    rolled = x if dims else ops.reshape(x, [-1])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        if (extent := rolled.shape[dim]) != 0:
            cut = -shift % extent if isinstance(extent, int) else extent - shift if shift > 0 else -shift
            rolled = ops.concat([_run(call, rolled, dim, cut, extent - cut), _run(call, rolled, dim, 0, cut)], dim)
    return ops.reshape(rolled, x.shape)


@converts("pad")
def _pad(call: Call, x: Tensor, counts: Sequence[Extent], mode: str, value: Any = None) -> Any:
    """The counts are in pairs, from the last axis backwards."""
    before, after = ([*counts[side::2], *[0] * (x.ndim - len(counts) // 2)][::-1] for side in (0, 1))
    if mode == "circular" and not all(map(is_nonnegative, counts)):
        raise ModelError("circular padding cannot be negative")
    return ops.pad(x, before, after, _PADDING_MODES[mode], call.tensor(0 if value is None else value))


converts("constant_pad_nd")(lambda call, x, counts, value: _pad(call, x, counts, "constant", value))
converts("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda call, x, n: _pad(call, x, n, "reflect"))
converts("replication_pad1d replication_pad2d replication_pad3d")(lambda call, x, n: _pad(call, x, n, "replicate"))


@converts("index_select")
def _index_select(call: Call, x: Tensor, dim: int, indices: Tensor) -> Any:
    return ops.reshape(ops.take(x if x.ndim else ops.unsqueeze(x, 0), indices, dim, wraps=False), call.shape)


@converts("gather")
def _gather(call: Call, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool) -> Any:
    table, chosen = (each if each.ndim else ops.unsqueeze(each, 0) for each in (x, indices))
    return ops.reshape(ops.take_along(table, chosen, dim, wraps=False), call.shape)


@converts("index.Tensor _unsafe_index.Tensor")
def _index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """As in NumPy, the indices' axes stand where the indexed ones did if those are neighbours, and otherwise first."""
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    if any(each.dtype in ("bool", "uint8") for each in given.values()):
        raise ModelError("indexing with a mask gives a shape that depends on its values")
    axes, rank = list(given), len(broadcast_shape(*(each.shape for each in given.values())))
    if len(axes) == 1:
        return ops.take(x, given[axes[0]], axes[0])
    front = ops.transpose(x, [*axes, *(axis for axis in range(x.ndim) if axis not in given)])
    points = ops.gather_points(front, *(ops.cast(each, "int64") for each in given.values()))
    ahead = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    return ops.transpose(points, [*range(rank, rank + ahead), *range(rank), *range(rank + ahead, points.ndim)])


@converts("slice_scatter")
def _slice_scatter(call: Call, x: Tensor, part: Tensor, dim: int, start: Extent | None, end: Any, step: int) -> Any:
    """What an assignment to a slice becomes."""
    extent, length, part = x.shape[dim], part.shape[dim], call.tensor(part)
    if length == 0:
        return x
    first = _start(call, start, extent)
    if step == 1:
        rest = _run(call, x, dim, first + length, extent - first - length)
        return ops.concat([_run(call, x, dim, 0, first), part, rest], dim)
    if not (isinstance(extent, int) and isinstance(first, int) and isinstance(length, int) and isinstance(step, int)):
        raise ModelError("an assignment in steps needs an axis of constant extent")
    order = np.arange(extent)
    order[first::step][:length] = np.arange(extent, extent + length)
    return ops.take(ops.concat([x, part], dim), call.builder.constant(order), dim)


@converts("select_scatter")
def _select_scatter(call: Call, x: Tensor, part: Tensor, dim: int, index: Extent) -> Any:
    return _slice_scatter(call, x, ops.unsqueeze(part, dim), dim, index, None, 1)


@converts("index_put")
def _index_put(call: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Any:
    """Through a mask with one value, or along one axis, as a cache is filled. The last of equal indices wins."""
    (axis, chosen), *others = ((axis, each) for axis, each in enumerate(indices) if each is not None)
    is_mask, values = chosen.dtype in ("bool", "uint8"), call.tensor(values)
    if others or accumulate or (count(values.shape) != 1 if is_mask else chosen.ndim != 1):
        raise ModelError("only an assignment at one vector of indices, or of one value through a mask, is supported")
    if is_mask:
        mask = ops.reshape(call.tensor(chosen, "bool"), (*chosen.shape, *[1] * (x.ndim - axis - chosen.ndim)))
        return ops.where(mask, ops.reshape(values, ()), x)
    if (length := chosen.shape[0]) == 0:
        return x
    rows = ops.expand(ops.reshape(values, values.shape[-x.ndim :]), (*x.shape[:axis], length, *x.shape[axis + 1 :]))
    return ops.move_axis(ops.scatter_points(ops.move_axis(x, axis, 0), [chosen], ops.move_axis(rows, axis, 0)), 0, axis)
