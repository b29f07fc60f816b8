"""ONNX's quantized operators. Each rounds where, and in the type in which, ONNX's reference evaluator does."""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright.ir.dtypes import is_float
from loopwright.models import operators as ops
from loopwright.models.errors import ModelError
from loopwright.models.graph import Tensor
from loopwright.models.onnx.families.images import window_options
from loopwright.models.onnx.four_bits import FOUR_BIT_LIMITS, FourBits
from loopwright.models.onnx.nodes import OnnxNode, converts, type_name
from loopwright.models.operators import quantized
from loopwright.models.operators.declare import AnyTensor, checked_axis
from loopwright.models.operators.windows import Window, channels_last
from loopwright.models.sizes import count, same

_WORDS = (*quantized.BYTES, "int16", "uint16")


def _values(x: Tensor | FourBits | None) -> AnyTensor:
    return x.values if isinstance(x, FourBits) else x


def _laid_out(node: OnnxNode, x: Tensor, scale: Any, zero: Any) -> tuple[AnyTensor, AnyTensor, list[int]]:
    """The scale and the zero point with the axes of `x`, and the length of a block along each."""
    if not isinstance(scale, Tensor):
        raise ModelError(f"a scale cannot be of {scale.dtype}")
    blocks, size, zero = [1] * x.ndim, node.get("block_size", 0), _values(zero)
    node.ignore("axis")  # One scale for all needs none.
    if size < 0:
        raise ModelError(f"the block_size {size} is negative")

    def lay_out(parameter: Tensor) -> AnyTensor:
        if count(parameter.shape) == 1:
            return ops.reshape(parameter, ())
        axis = checked_axis(node.get("axis", 1), x.ndim)
        if parameter.ndim != (x.ndim if size else 1):
            raise ModelError(f"scales or zero points of shape {parameter.shape} do not go with the block_size {size}")
        blocks[axis] = size or 1
        return parameter if size else ops.reshape(parameter, (*parameter.shape, *[1] * (x.ndim - 1 - axis)))

    return lay_out(scale), zero and lay_out(zero), blocks


@converts("DequantizeLinear")
def _dequantize(node: OnnxNode, x: Tensor | FourBits, scale: Tensor, zero: Tensor | FourBits | None = None) -> Any:
    if x.dtype not in (*FOUR_BIT_LIMITS, *_WORDS, "int32") or (zero and zero.dtype != x.dtype):
        raise ModelError(f"{x.dtype}{f' with zero points of {zero.dtype}' if zero else ''} cannot be dequantized")
    if x.dtype == "int32" and not quantized.is_zero(zero):
        raise ModelError("the zero point of int32 must be a constant 0")
    dtype = type_name(code) if (code := node.get("output_dtype")) else None
    return quantized.dequantize(_values(x), *_laid_out(node, _values(x), scale, zero), dtype)


@converts("QuantizeLinear")
def _quantize(node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | FourBits | None = None) -> Any:
    node.ignore("saturate")  # It is for floats of 8 bits.
    asked = type_name(code) if (code := node.get("output_dtype")) else None
    dtype = zero.dtype if zero else asked or "uint8"
    if dtype not in (*FOUR_BIT_LIMITS, *_WORDS) or asked not in (None, dtype) or not isinstance(x, Tensor):
        points = f" with zero points of {dtype}" if zero else ""
        raise ModelError(f"{x.dtype} cannot be quantized to {asked or dtype}{points}")
    factor, offset, blocks = _laid_out(node, x, scale, zero)
    precision = type_name(code) if (code := node.get("precision")) else np.result_type(x.dtype, scale.dtype).name
    if not is_float(precision):
        precision = "float64"
    x, factor = ops.cast(x, precision), ops.cast(factor, precision)
    if dtype in FOUR_BIT_LIMITS:
        return FourBits(quantized.quantize(x, factor, offset, blocks, "int8", FOUR_BIT_LIMITS[dtype]), dtype)
    return quantized.quantize(x, factor, offset, blocks, dtype)


@converts("DynamicQuantizeLinear")
def _quantize_dynamically(node: OnnxNode, x: Tensor) -> Any:
    if x.dtype != "float32":
        raise ModelError(f"it takes float32, not {x.dtype}")
    return list(quantized.quantize_dynamically(x))


def _by_row(parameter: Tensor | None) -> AnyTensor:
    """A vector for the left operand of a product has an entry for each row."""
    return parameter if parameter is None or parameter.ndim != 1 else ops.reshape(parameter, (-1, 1))


def _single(parameter: Tensor | None) -> AnyTensor:
    return ops.reshape(parameter, ()) if parameter and count(parameter.shape) == 1 else parameter


@converts("MatMulInteger")
def _integer_matmul(
    node: OnnxNode, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Any:
    return quantized.integer_matmul(a, b, _by_row(_single(a_zero)), _single(b_zero))


def _rescaled(total: AnyTensor, left: AnyTensor, right: AnyTensor, result: AnyTensor) -> AnyTensor:
    """float32 cannot hold every sum, so ties would be missed in it."""
    factor = ops.divide(ops.multiply(left, right), result)
    steps = ops.multiply(ops.cast(total, "float64"), ops.cast(factor, "float64"))
    if steps.shape != total.shape:
        raise ModelError(f"scales of shape {factor.shape} do not fit a result of {total.shape}")
    return steps


@converts("QLinearMatMul")
def _quantized_matmul(node: OnnxNode, *inputs: Tensor) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    total = _integer_matmul(node, a, b, a_zero, b_zero)
    steps = ops.rint(_rescaled(total, _by_row(_single(a_scale)), _single(b_scale), _by_row(_single(y_scale))))
    return quantized.saturate(ops.add(steps, ops.cast(_by_row(_single(y_zero)), "float64")), y_zero.dtype)


def _channels_last_sums(node: OnnxNode, x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None) -> Any:
    image, taps = channels_last(x), ops.transpose(w, (*range(2, w.ndim), 1, 0))
    options = window_options(node, x, w.shape[2:])
    window = Window.of(w.shape[2:], *(options[key] for key in ("strides", "dilations", "padding", "padding_after")))
    return quantized.integer_convolution(image, taps, x_zero, w_zero, window, node.get("group", 1))


@converts("ConvInteger")
def _integer_conv(
    node: OnnxNode, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Any:
    return ops.move_axis(_channels_last_sums(node, x, w, x_zero, w_zero), -1, 1)


@converts("QLinearConv")
def _quantized_conv(node: OnnxNode, *inputs: Tensor) -> Any:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = inputs[:8]
    bias = inputs[8] if len(inputs) > 8 else None
    total = _channels_last_sums(node, x, w, x_zero, w_zero)
    scales = ops.reshape(x_scale, ()), _single(w_scale), ops.reshape(y_scale, ())
    steps = _rescaled(total if bias is None else ops.add(total, bias), *scales)
    whole = ops.rint(ops.add(steps, ops.cast(ops.reshape(y_zero, ()), "float64")))
    return ops.move_axis(quantized.saturate(whole, y_zero.dtype), -1, 1)


@converts("com.microsoft.MatMulNBits")
def _matmul_n_bits(
    node: OnnxNode,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
) -> Any:
    node.ignore("accuracy_level")  # It only allows less precision than float32.
    depth, columns, bits, size = node.get("K", 0), node.get("N", 0), node.get("bits", 4), node.get("block_size", 0)
    if groups is not None or node.get("weight_prepacked"):
        raise ModelError("g_idx and weight_prepacked are not supported")
    if bits not in (2, 4, 8) or size < 16 or size & (size - 1) or min(depth, columns) < 1:
        raise ModelError(f"bits={bits}, block_size={size}, K={depth} and N={columns} are not supported together")
    if not is_float(a.dtype) or not a.ndim or b.dtype != "uint8":
        raise ModelError(f"it multiplies floats by packed uint8, not {a.dtype}{list(a.shape)} by {b.dtype}")
    same(a.shape[-1], depth)
    blocks = -(-depth // size)

    def unpack(packed: Tensor, stored: int, length: int, is_signed: bool = False) -> AnyTensor:
        rows = ops.narrow(ops.reshape(packed, (columns, -(-stored * bits // 8))), 1, 0, -(-length * bits // 8))
        if bits == 8:
            return ops.cast(rows, "int8") if is_signed else rows
        return quantized.unpacked(rows, bits=bits, length=length, is_signed=is_signed)

    if zeros is None:  # The zero point is the top bit. With that flipped, a value is its own signed difference.
        zero, b = None, ops.bitwise_xor(b, {2: 0xAA, 4: 0x88, 8: 0x80}[bits])
    else:
        zero = unpack(zeros, blocks, blocks) if zeros.dtype == "uint8" else ops.reshape(zeros, (columns, blocks))
    values, scale = unpack(b, blocks * size, depth, zeros is None), ops.reshape(scales, (columns, blocks))
    weights = quantized.dequantize(values, scale, zero, (1, size), "float32")
    total = ops.matmul(ops.cast(a, "float32"), ops.transpose(weights, (1, 0)))
    return ops.cast(total if bias is None else ops.add(total, ops.cast(bias, "float32")), a.dtype)
