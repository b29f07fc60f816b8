"""Operators that read or replace elements at indices that a call may provide."""

from __future__ import annotations

from typing import Any

from loopwright.ir.dtypes import is_integer
from loopwright.models import operators as ops
from loopwright.models.errors import ModelError
from loopwright.models.graph import Tensor
from loopwright.models.onnx.families.shapes import counted_from_start
from loopwright.models.onnx.nodes import OnnxNode, converts, single
from loopwright.models.operators.copies import concatenated
from loopwright.models.operators.declare import checked_axis
from loopwright.models.operators.elementwise import broadcast_shape
from loopwright.models.operators.indexing import positions_beside
from loopwright.models.operators.scattering import checked_positions
from loopwright.models.operators.views import expanded, reshaped
from loopwright.models.passes.rewriting import made_by
from loopwright.models.sizes import count

_REDUCTIONS = {"none": "replace", "add": "sum", "mul": "prod", "max": "max", "min": "min"}


@converts("Gather")
def _gather(node: OnnxNode, x: Tensor, indices: Tensor) -> Any:
    """One known index gives a view."""
    axis = checked_axis(node.get("axis", 0), x.ndim)
    if indices.data is None or indices.data.size != 1 or not is_integer(indices.dtype):
        return ops.take(x, indices, axis)
    place = counted_from_start(node, single(indices), x.shape[axis])
    row = ops.narrow(x, axis, place, 1)
    node.require(place)
    node.require(x.shape[axis] - 1 - place)
    return ops.reshape(row, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@converts("GatherElements")
def _gather_elements(node: OnnxNode, x: Tensor, indices: Tensor) -> Any:
    return ops.take_along(x, indices, node.get("axis", 0))


def _coordinates(points: Tensor) -> list[Any]:
    """The indices for each axis, from those that lie along the last axis of `points`."""
    if not isinstance(depth := points.shape[-1], int):
        raise ModelError(f"the last extent of its indices must be constant, not {depth}")
    joined = made_by(points, concatenated)
    is_stacked = joined and joined.attributes["axis"] == points.ndim - 1 and len(joined.operands) == depth
    parts = joined.operands if joined and is_stacked else ops.split(points, -1, [1] * depth)
    narrow = [_before_broadcast(part) for part in parts]
    is_whole = broadcast_shape(*(each.shape for each in narrow)) == (*points.shape[:-1], 1)
    return [ops.squeeze(part, -1) for part in (narrow if is_whole else parts)]


def _before_broadcast(x: Tensor) -> Any:
    """Exporters spell out every point of a slice. This is `x` with extent 1 along the axes that only repeat it."""
    if x.data is not None and x.data.dtype != object:
        data = x.data
        for axis in (axis for axis, extent in enumerate(x.data.shape) if extent > 1):
            data = first if (data == (first := data.take([0], axis))).all() else data
        return x.builder.constant(data)
    if node := made_by(x, expanded):
        return _before_broadcast(ops.unsqueeze(node.operands[0], *range(x.ndim - node.operands[0].ndim)))
    if (node := made_by(x, reshaped)) and x.shape == (*node.operands[0].shape, 1):
        return ops.unsqueeze(_before_broadcast(node.operands[0]), -1)
    return x


@converts("GatherND")
def _gather_points(node: OnnxNode, x: Tensor, points: Tensor) -> Any:
    batch = [positions_beside(x, x.shape[axis], points.ndim - 2 - axis) for axis in range(node.get("batch_dims", 0))]
    return ops.gather_points(x, *batch, *_coordinates(points))


@converts("ScatterND")
def _scatter_points(node: OnnxNode, x: Tensor, points: Tensor, updates: Tensor) -> Any:
    how = _REDUCTIONS[node.choice("reduction", *_REDUCTIONS)]
    return ops.scatter_points(x, _coordinates(points), updates, how)


@converts("ScatterElements", "Scatter")
def _scatter_elements(node: OnnxNode, x: Tensor, indices: Tensor, updates: Tensor) -> Any:
    how = _REDUCTIONS[node.choice("reduction", *_REDUCTIONS)]
    return ops.scatter_along(x, indices, updates, node.get("axis", 0), how)


@converts("TensorScatter")
def _update_cache(node: OnnxNode, cache: Tensor, update: Tensor, starts: Tensor | None = None) -> Any:
    axis = checked_axis(node.get("axis", -2), cache.ndim)
    room, length = cache.shape[axis], update.shape[axis]
    node.require(room - length)
    first = ops.reshape(starts or node.builder.constant(0, "int64"), (-1, *[1] * (cache.ndim - 1)))
    places = positions_beside(cache, room, cache.ndim - 1 - axis)
    if node.choice("mode", "linear", "circular") == "circular":
        offsets = ops.remainder(ops.subtract(places, first), node.builder.constant(room, "int64"))
    else:
        offsets = ops.subtract(places, checked_positions(first, room - length + 1, wraps=False))
    inside = ops.clip(offsets, 0, node.builder.constant(length - 1, "int64"))
    written = ops.take_along(update, ops.expand(inside, cache.shape), axis, wraps=False)
    return ops.where(ops.equal(offsets, inside), written, cache)


@converts("Trilu")
def _triangle(node: OnnxNode, x: Tensor, diagonal: Tensor | None = None) -> Any:
    return ops.triangle(x, ops.reshape(diagonal, ()) if diagonal else 0, bool(node.get("upper", 1)))


@converts("OneHot")
def _one_hot(node: OnnxNode, indices: Tensor, depth: Tensor, values: Tensor) -> Any:
    axis, classes = checked_axis(node.get("axis", -1), indices.ndim + 1), single(ops.cast(depth, "int64"))
    chosen = ops.unsqueeze(ops.cast(indices, "int64"), axis)
    if node.opset >= 11:
        chosen = ops.where(ops.less(chosen, 0), ops.add(chosen, node.builder.constant(classes, "int64")), chosen)
    off, on = ops.split(ops.reshape(values, (count(values.shape),)), 0, (1, 1))
    return ops.where(ops.equal(chosen, positions_beside(indices, classes, indices.ndim - axis)), on, off)


@converts("TopK")
def _top(node: OnnxNode, x: Tensor, k: Tensor | None = None) -> Any:
    node.ignore("sorted")  # Any order is right where it is 0.
    axis, length = node.get("axis", -1), single(k) if k else node.get("k")
    node.require(x.shape[checked_axis(axis, x.ndim)] - length)
    return ops.top_k(x, length, axis, largest=bool(node.get("largest", 1)))
