"""Reductions, scans and normalizations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from loopwright.ir.dtypes import TYPES, computed_in, is_float
from loopwright.models import operators as ops
from loopwright.models.errors import ModelError
from loopwright.models.graph import Node, Tensor
from loopwright.models.onnx.nodes import OnnxNode, converts, single
from loopwright.models.operators.declare import Operator, checked_axis
from loopwright.models.operators.elementwise import convert, widen
from loopwright.models.operators.indexing import positions_beside
from loopwright.models.operators.reductions import log_normalizer, reduced
from loopwright.models.operators.views import reshaped
from loopwright.models.passes.rewriting import made_by


def _sum(x: Tensor, axes: Sequence[int]) -> Any:
    return ops.reduce(x, "sum", axes, keepdims=True)


def _real(x: Tensor) -> Any:
    return widen(x) if is_float(x.dtype) else ops.cast(x, "float64")


def _extreme(how: str) -> Callable[[Tensor, Sequence[int]], Any]:
    return lambda x, axes: ops.reduce(ops.cast(x, "uint8") if x.dtype == "bool" else x, how, axes, keepdims=True)


def _sum_of_squares(x: Tensor, axes: Sequence[int]) -> Any:
    return _sum(ops.multiply(x, x), axes)


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Any:
    top = ops.reduce(x, "max", axes, keepdims=True)
    shift = ops.where(ops.less(ops.absolute(top), math.inf), top, 0)
    return ops.add(ops.log(_sum(ops.exp(ops.subtract(x, shift)), axes)), shift)


#: Each keeps the rank, and may give a wider type.
_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int]], Any]] = {
    "ReduceSum": _sum,
    "ReduceProd": lambda x, axes: ops.reduce(x, "prod", axes, keepdims=True),
    "ReduceMean": lambda x, axes: ops.mean(x, axes, keepdims=True),
    "ReduceMax": _extreme("max"),
    "ReduceMin": _extreme("min"),
    "ReduceL1": lambda x, axes: _sum(ops.absolute(x), axes),
    "ReduceL2": lambda x, axes: ops.sqrt(_sum_of_squares(_real(x), axes)),
    "ReduceSumSquare": lambda x, axes: _sum_of_squares(widen(x), axes),
    "ReduceLogSum": lambda x, axes: ops.log(_sum(_real(x), axes)),
    "ReduceLogSumExp": lambda x, axes: _log_sum_exp(_real(x), axes),
}


@converts(*_REDUCTIONS)
def _reduce(node: OnnxNode, x: Tensor, axes: Tensor | None = None) -> Any:
    default = () if node.get("noop_with_empty_axes") else range(x.ndim)
    chosen = node.listed("axes", axes) or default
    result = ops.cast(_REDUCTIONS[node.type](x, chosen), x.dtype)
    return result if node.get("keepdims", 1) else ops.squeeze(result, *chosen)


@converts("ArgMax", "ArgMin")
def _position(node: OnnxNode, x: Tensor) -> Any:
    axis, is_last = checked_axis(node.get("axis", 0), x.ndim), node.get("select_last_index")
    found = ops.reduce(ops.flip(x, axis) if is_last else x, node.type.lower(), axis, bool(node.get("keepdims", 1)))
    found = ops.cast(found, "int64")
    return ops.subtract(node.builder.constant(x.shape[axis] - 1, "int64"), found) if is_last else found


@converts("CumSum", "CumProd")
def _running(node: OnnxNode, x: Tensor, axis: Tensor) -> Any:
    scan, flipped = ops.cumsum if node.type == "CumSum" else ops.cumprod, [single(axis)] * bool(node.get("reverse"))
    return ops.flip(scan(ops.flip(x, *flipped), single(axis), is_exclusive=bool(node.get("exclusive"))), *flipped)


def _softmax_axes(node: OnnxNode, x: Tensor) -> Sequence[int]:
    """Before opset 13, all axes from `axis` on count as one."""
    axis = checked_axis(node.get("axis", -1 if node.opset >= 13 else 1), x.ndim)
    return [axis] if node.opset >= 13 else range(axis, x.ndim)


@converts("Softmax")
def _softmax(node: OnnxNode, x: Tensor) -> Any:
    """16-bit floats are rounded where ONNX's definition rounds them, unless the sum could then overflow."""
    axes = _softmax_axes(node, x)
    if node.opset >= 13 and computed_in(x.dtype) != x.dtype:
        length = x.shape[axes[0]]
        if isinstance(length, int) and length <= TYPES[x.dtype].largest_float:
            return NotImplemented
    return ops.softmax(x, axes)


@converts("LogSoftmax")
def _log_softmax(node: OnnxNode, x: Tensor) -> Any:
    return ops.log_softmax(x, _softmax_axes(node, x))


@converts("Log")
def _log(node: OnnxNode, x: Tensor) -> Any:
    """In a log-softmax that is spelled out, the logarithm is as accurate as in `LogSoftmax`."""
    total = _made_from(x, reduced)
    powers = _made_from(total.operands[0], ops.exp) if total and total.attributes["how"] == "sum" else None
    shift = made_by(powers.operands[0], ops.subtract) if powers else None
    top = _made_from(shift.operands[1], reduced) if shift else None
    if not (total and shift and top) or top.attributes != {**total.attributes, "how": "max"}:
        return ops.log(x)
    (source, subtracted), axes = shift.operands, total.attributes["axes"]
    kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(source.shape))
    if top.operands[0] is not source or subtracted.shape != kept or total.operands[0].shape != source.shape:
        return ops.log(x)
    return ops.reshape(ops.cast(log_normalizer(widen(shift.results[0]), axes), x.dtype), x.shape)


def _made_from(x: Tensor, operator: Operator) -> Node | None:
    """The node of `operator` under the reshapes of `x` and the conversions with which 16-bit floats are summed."""
    node = made_by(x, reshaped, convert)
    if node and is_float(x.dtype) and computed_in(node.operands[0].dtype) == computed_in(x.dtype):
        return _made_from(node.operands[0], operator)
    return made_by(x, operator)


@converts("Hardmax")
def _hardmax(node: OnnxNode, x: Tensor) -> Any:
    axis, *merged = _softmax_axes(node, x)
    rows = ops.reshape(x, (*x.shape[:axis], -1)) if merged else x
    best = ops.cast(ops.reduce(rows, "argmax", axis, keepdims=True), "int64")
    is_best = ops.equal(best, positions_beside(x, rows.shape[axis], rows.ndim - 1 - axis))
    return ops.reshape(ops.cast(is_best, x.dtype), x.shape)


def _last_axes(node: OnnxNode, x: Tensor) -> range:
    return range(checked_axis(node.get("axis", -1), x.ndim), x.ndim)


@converts("LayerNormalization")
def _layer_norm(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if node.get("stash_type", 1) != 1:
        return NotImplemented
    axes, epsilon = _last_axes(node, x), node.get("epsilon", 1e-5)
    result = ops.layer_norm(x, weight, bias, axes, epsilon)
    if node.outputs == 1:
        return result
    mean = ops.mean(widen(x), axes, keepdims=True)
    centred = ops.subtract(widen(x), mean)
    scale = ops.rsqrt(ops.add(ops.mean(ops.multiply(centred, centred), axes, keepdims=True), epsilon))
    return result, ops.cast(mean, "float32"), ops.cast(scale, "float32")


@converts("RMSNormalization")
def _rms_norm(node: OnnxNode, x: Tensor, weight: Tensor) -> Any:
    if node.get("stash_type", 1) != 1 or weight.dtype != x.dtype:
        return NotImplemented
    return ops.rms_norm(x, weight, _last_axes(node, x), node.get("epsilon", 1e-5))


@converts("BatchNormalization")
def _batch_norm(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Any:
    if node.get("training_mode") or node.gives(1):
        raise ModelError("training_mode is not supported")
    node.ignore("momentum")
    return ops.batch_norm(x, mean, variance, weight, bias, node.get("epsilon", 1e-5))


@converts("InstanceNormalization")
def _instance_norm(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    weight, bias = (ops.reshape(each, (-1, *[1] * (x.ndim - 2))) for each in (weight, bias))
    return ops.layer_norm(x, weight, bias, range(2, x.ndim), node.get("epsilon", 1e-5))


@converts("GroupNormalization")
def _group_norm(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    """Before opset 21, the weight and the bias are for whole groups."""
    if node.opset < 21 or node.get("stash_type", 1) != 1:
        return NotImplemented
    return ops.group_norm(x, node.get("num_groups"), weight, bias, node.get("epsilon", 1e-5))


@converts("LpNormalization")
def _unit_norm(node: OnnxNode, x: Tensor) -> Any:
    norm = _REDUCTIONS[f"ReduceL{node.choice('p', 2, 1)}"](widen(x), [node.get("axis", -1)])
    return ops.cast(ops.where(ops.equal(norm, 0), 0, ops.divide(widen(x), norm)), x.dtype)


@converts("LRN")
def _local_response(node: OnnxNode, x: Tensor) -> Any:
    size, wide = node.get("size"), widen(x)
    rows = ops.reshape(ops.multiply(wide, wide), (x.shape[0], 1, x.shape[1], -1))
    sides: dict[str, Any] = {"padding": ((size - 1) // 2, 0), "padding_after": (size // 2, 0)}
    energy = ops.reshape(ops.average_pool(rows, (size, 1), counts_padding=True, **sides), x.shape)
    base = ops.add(ops.multiply(energy, node.get("alpha", 1e-4)), node.get("bias", 1.0))
    return ops.cast(ops.divide(wide, ops.power(base, node.get("beta", 0.75))), x.dtype)
