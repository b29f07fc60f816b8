"""Constants, shapes, and the operators that rearrange a tensor by numbers that are known when the model is read."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from loopwright.ir.dtypes import is_float
from loopwright.models import operators as ops
from loopwright.models.errors import ModelError
from loopwright.models.graph import Tensor
from loopwright.models.onnx.nodes import OnnxNode, constant_of, converts, is_usually_negative, known, single, type_name
from loopwright.models.operators.declare import checked_axis
from loopwright.models.operators.elementwise import convert
from loopwright.models.operators.indexing import positions_beside
from loopwright.models.passes.rewriting import made_by
from loopwright.models.sizes import LARGEST_SIZE, Extent, count

_LITERALS = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


@converts("Constant")
def _constant(node: OnnxNode) -> Any:
    if (data := node.get("value")) is not None:
        return constant_of(node.builder, data)
    for name, dtype in _LITERALS.items():
        if (value := node.get(name)) is not None:
            return node.builder.constant(value, dtype)
    return None


@converts("ConstantOfShape")
def _filled(node: OnnxNode, shape: Tensor) -> Any:
    value = node.get("value", np.zeros(1, "float32"))
    return ops.expand(constant_of(node.builder, value.reshape(())), known(shape))


@converts("EyeLike")
def _eye(node: OnnxNode, x: Tensor) -> Any:
    (rows, columns), code = x.shape, node.get("dtype")
    above = ops.subtract(positions_beside(x, columns), positions_beside(x, rows, 1))
    return ops.cast(ops.equal(above, node.get("k", 0)), x.dtype if code is None else type_name(code))


@converts("Shape")
def _shape(node: OnnxNode, x: Tensor) -> Any:
    return node.builder.constant(list(x.shape[node.get("start") : node.get("end")]), "int64")


@converts("Size")
def _size(node: OnnxNode, x: Tensor) -> Any:
    return node.builder.constant(count(x.shape), "int64")


@converts("Range")
def _range(node: OnnxNode, start: Tensor, limit: Tensor, step: Tensor) -> Any:
    node.choice("stash_type", 1)
    if not isinstance(stride := single(step), int | float) or stride == 0:
        raise ModelError(f"its step must be a constant other than 0, not {stride}")
    if is_float(start.dtype):
        first, last = _as_size(start), _as_size(limit)
        if isinstance(last - first, int | float):
            length = max(math.ceil((last - first) / stride), 0)
        elif stride == int(stride):
            length = _steps(node, last - first, int(stride))
        else:
            raise ModelError(f"a range of a symbolic length must have a whole step, not {stride}")
    else:
        length = _steps(node, single(limit) - single(start), int(stride))
    return ops.ramp(ops.reshape(start, ()), ops.reshape(step, ()), length=length)


def _as_size(bound: Tensor) -> Any:
    """A float that is a whole number, or a converted size, as that."""
    if (node := made_by(bound, convert)) and not is_float(node.operands[0].dtype):
        return single(node.operands[0])
    return int(value) if (value := single(bound)).is_integer() else value


def _steps(node: OnnxNode, distance: Extent, step: int) -> Extent:
    """How many steps start before `distance` is reached."""
    return (node.builder.sizes.maximum(distance if step > 0 else -distance, 0) + abs(step) - 1) // abs(step)


@converts("Reshape")
def _reshape(node: OnnxNode, x: Tensor, shape: Tensor) -> Any:
    copies = not node.get("allowzero", 0)
    return ops.reshape(x, [x.shape[axis] if copies and each == 0 else each for axis, each in enumerate(known(shape))])


@converts("Flatten")
def _flatten(node: OnnxNode, x: Tensor) -> Any:
    axis = x.ndim if node.get("axis", 1) == x.ndim else checked_axis(node.get("axis", 1), x.ndim)
    return ops.reshape(x, (count(x.shape[:axis]), count(x.shape[axis:])))


@converts("Squeeze")
def _squeeze(node: OnnxNode, x: Tensor, axes: Tensor | None = None) -> Any:
    if (chosen := node.listed("axes", axes)) is None:
        chosen = [axis for axis, extent in enumerate(x.shape) if extent == 1]
        for extent in (each for each in x.shape if not isinstance(each, int)):
            node.require(extent - 2)  # At 1, the result would have another rank.
    return ops.squeeze(x, *chosen)


@converts("Unsqueeze")
def _unsqueeze(node: OnnxNode, x: Tensor, axes: Tensor | None = None) -> Any:
    return ops.unsqueeze(x, *node.listed("axes", axes) or ())


@converts("Transpose")
def _transpose(node: OnnxNode, x: Tensor) -> Any:
    return ops.transpose(x, node.get("perm", range(x.ndim)[::-1]))


@converts("Expand")
def _expand(node: OnnxNode, x: Tensor, shape: Tensor) -> Any:
    return ops.expand(x, known(shape))


@converts("Tile")
def _tile(node: OnnxNode, x: Tensor, repeats: Tensor) -> Any:
    return ops.tile(x, known(repeats))


@converts("Concat")
def _concat(node: OnnxNode, *parts: Tensor) -> Any:
    """PyTorch's exporter keeps the empty vector with which a cache begins."""
    return ops.concat([part for part in parts if part.shape != (0,)] or parts, node.get("axis"))


@converts("Split")
def _split(node: OnnxNode, x: Tensor, lengths: Tensor | None = None) -> Any:
    axis, parts = checked_axis(node.get("axis", 0), x.ndim), node.choice("num_outputs", node.outputs)
    if not (given := node.listed("split", lengths)):
        length = (x.shape[axis] + parts - 1) // parts
        given = [*[length] * (parts - 1), x.shape[axis] - length * (parts - 1)]
    for length in given:
        node.require(length)
    return ops.split(x, axis, given)


def counted_from_start(node: OnnxNode, index: Extent, extent: Extent) -> Extent:
    """A negative index counts from the end. A symbolic one must keep its usual sign."""
    is_negative = is_usually_negative(index)
    node.require(-1 - index if is_negative else index)
    return index + extent if is_negative else index


@converts("Slice")
def _slice(node: OnnxNode, x: Tensor, *given: Tensor | None) -> Any:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = map(node.listed, names, (*given, *[None] * len(names)))
    starts, ends, sizes = starts or [], ends or [], node.builder.sizes

    def clamped(index: Extent, extent: Extent, low: int, high: Extent) -> Extent:
        if isinstance(index, int) and abs(index) >= LARGEST_SIZE:
            return high if index > 0 else low
        place = counted_from_start(node, index, extent)
        return sizes.minimum(sizes.maximum(place, low), high)

    for start, end, axis, step in zip(starts, ends, axes or range(len(starts)), steps or [1] * len(ends), strict=True):
        if not isinstance(step, int) or step == 0:
            raise ModelError(f"its steps must be constants other than 0, not {step}")
        extent, step = x.shape[checked_axis(axis, x.ndim)], max(min(step, LARGEST_SIZE), -LARGEST_SIZE)
        top = extent if step > 0 else extent - 1
        first, last = clamped(start, extent, 0, top), clamped(end, extent, 0 if step > 0 else -1, top)
        length = _steps(node, last - first, step)
        x = ops.narrow(x, axis, first, length, 1 if length in (0, 1) else step)
    return x


@converts("Pad")
def _pad(
    node: OnnxNode, x: Tensor, pads: Tensor | None = None, fill: Tensor | None = None, axes: Tensor | None = None
) -> Any:
    counts, mode = node.listed("pads", pads) or [], node.get("mode", "constant")
    chosen = [checked_axis(axis, x.ndim) for axis in known(axes)] if axes else range(x.ndim)
    before: list[Extent] = [0] * x.ndim
    after = before.copy()
    for axis, low, high in zip(chosen, counts[: len(chosen)], counts[len(chosen) :], strict=True):
        before[axis], after[axis] = low, high
        if mode != "constant":  # Only what is left after cropping is repeated.
            before[axis], after[axis] = (node.builder.sizes.maximum(each, 0) for each in (low, high))
            x = ops.narrow(x, axis, before[axis] - low, x.shape[axis] + low + high - before[axis] - after[axis])
    has_fill = fill is not None and count(fill.shape) != 0
    value = ops.reshape(fill, ()) if has_fill else node.builder.constant(node.get("value", 0), x.dtype)
    return ops.pad(x, before, after, mode, value)


@converts("DepthToSpace")
def _depth_to_space(node: OnnxNode, x: Tensor) -> Any:
    (batch, channels, height, width), block = x.shape, node.get("blocksize")
    depth = channels // block**2
    if node.choice("mode", "DCR", "CRD") == "DCR":
        blocks = ops.transpose(ops.reshape(x, (batch, block, block, depth, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        blocks = ops.transpose(ops.reshape(x, (batch, depth, block, block, height, width)), (0, 1, 4, 2, 5, 3))
    return ops.reshape(blocks, (batch, depth, height * block, width * block))


@converts("SpaceToDepth")
def _space_to_depth(node: OnnxNode, x: Tensor) -> Any:
    (batch, channels, height, width), block = x.shape, node.get("blocksize")
    blocks = ops.reshape(x, (batch, channels, height // block, block, width // block, block))
    order = (0, 3, 5, 1, 2, 4) if node.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    return ops.reshape(ops.transpose(blocks, order), (batch, channels * block**2, height // block, width // block))
