"""Quantized tensors, whose values are (integer - zero point) * scale, and exact products of their integers.

A scale or a zero point broadcasts against its tensor. With `blocks`, each of its entries serves that many neighbours
along each axis. An absent zero point is 0.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.backends.runtime.signature import Array
from loopwright.ir.builders import te
from loopwright.ir.dtypes import integer_limits, is_float
from loopwright.models.errors import ModelError
from loopwright.models.operators import elementwise as each
from loopwright.models.operators.copies import pad
from loopwright.models.operators.declare import (
    SMALL_CONSTANT,
    AnyTensor,
    Kind,
    broadcast_element,
    operator,
    scalar_beside,
    stage,
    view,
)
from loopwright.models.operators.products import matmul
from loopwright.models.operators.reductions import reduce
from loopwright.models.operators.views import reshape, squeeze, unsqueeze
from loopwright.models.operators.windows import Window, convolution
from loopwright.models.sizes import Extent, same, shape_of

BYTES = ("int8", "uint8")


@operator(Kind.VIEW)
def unpacked(x: te.Tensor, *, bits: int, length: int, is_signed: bool = False) -> te.Tensor:
    """The `length` integers of 2 or 4 `bits` in each row of bytes, the first one in the lowest bits."""
    share = 8 // bits
    if x.dtype != "uint8" or bits not in (2, 4) or shape_of(x)[-1:] != (-(-length // share),):
        raise ModelError(f"{x.dtype}{list(x.shape)} does not hold rows of {length} integers of {bits} bits")

    def element(*at: Any) -> Any:
        index = te.const(0) + at[-1]
        byte, low = x(*at[:-1], index // share).astype("int32"), index % share * bits
        return (byte << (32 - bits - low)) >> (32 - bits) if is_signed else (byte >> low) & (2**bits - 1)

    return view((*x.shape[:-1], length), element, "unpack")


def pack_nibbles(values: Array) -> Array:
    """What `unpacked` reads as the lower 4 bits of these uint8 `values`."""
    packed = values[..., ::2] & 15
    packed[..., : values.shape[-1] // 2] |= values[..., 1::2] << 4
    return packed


def _real(value: Any, scale: Any, zero: Any, dtype: str) -> Any:
    """It takes `te` values and arrays alike."""
    return ((value.astype("float32") - zero.astype("float32")) * scale.astype("float32")).astype(dtype)


@operator(Kind.ELEMENTWISE, lambda x, scale, zero, *, dtype: _real(x, scale, zero, dtype))
def dequantized(x: te.Tensor, scale: te.Tensor, zero: te.Tensor, *, dtype: str) -> te.Tensor:
    def element(*at: Any) -> Any:
        value, factor, offset = (broadcast_element(operand, at) for operand in (x, scale, zero))
        return _real(value, factor, offset, dtype)

    return stage(each.broadcast_shape(*map(shape_of, (x, scale, zero))), element, "dequantize")


dequantized.on_sizes = lambda *operands, dtype: None


@operator(Kind.VIEW)
def dequantized_weights(
    x: te.Tensor, scale: te.Tensor, zero: te.Tensor, *, blocks: tuple[int, ...], dtype: str
) -> te.Tensor:
    """Each reader converts what it reads, so only the integers take memory. All operands have one rank."""

    def element(*at: Any) -> Any:
        coarse = _in_blocks(at, blocks)
        return _real(x(*at), broadcast_element(scale, coarse), broadcast_element(zero, coarse), dtype)

    return view(x.shape, element, "weights")


@operator(Kind.VIEW)
def repeated(x: te.Tensor, *, blocks: tuple[int, ...], shape: tuple[Extent, ...]) -> te.Tensor:
    return view(shape, lambda *at: broadcast_element(x, _in_blocks(at, blocks)), "repeat")


def _in_blocks(at: Sequence[Any], blocks: Sequence[int]) -> list[Any]:
    return [index if block == 1 else index // block for index, block in zip(at, blocks, strict=True)]


def _fitted(parameter: AnyTensor, x: AnyTensor, blocks: Sequence[int]) -> AnyTensor:
    """A scale or a zero point, checked and with the rank of `x`."""
    shape = (*[1] * (x.ndim - parameter.ndim), *shape_of(parameter))
    try:
        for own, extent, block in zip(shape, shape_of(x), blocks, strict=True):
            if own != 1:
                same(own, (extent + block - 1) // block)
    except (ModelError, ValueError):
        sizes = f" in blocks of {tuple(blocks)}" * (max(blocks, default=1) > 1)
        raise ModelError(f"scales or zero points of shape {shape} do not fit a tensor of {x.shape}{sizes}") from None
    return reshape(parameter, shape)


def _spread(parameter: AnyTensor, x: AnyTensor, blocks: Sequence[int]) -> AnyTensor:
    """The same, so that it broadcasts against `x`."""
    fitted = _fitted(parameter, x, blocks)
    if set(fitted.shape) <= {1}:
        return reshape(parameter, ())
    return fitted if set(blocks) == {1} else repeated(fitted, blocks=tuple(blocks), shape=shape_of(x))


def _zero_point(zero: AnyTensor, x: AnyTensor) -> AnyTensor:
    """Known ones that are all equal become one number, which stands in the program's text."""
    if zero is None:
        return scalar_beside(x, 0, "int32")
    data = getattr(zero, "data", None)
    is_uniform = isinstance(data, np.ndarray) and data.size > 1 and (data == data.flat[0]).all()
    return scalar_beside(x, zero.data.flat[0].item(), zero.dtype) if is_uniform else zero


def is_zero(zero: AnyTensor) -> bool:
    return zero is None or (isinstance(data := getattr(zero, "data", None), np.ndarray) and not data.any())


def dequantize(
    x: AnyTensor, scale: AnyTensor, zero: AnyTensor = None, blocks: Sequence[int] = (), dtype: str | None = None
) -> AnyTensor:
    """Computed in float32, and rounded to `dtype`, which by default is that of the scale."""
    blocks, dtype, zero = tuple(blocks) or (1,) * x.ndim, dtype or scale.dtype, _zero_point(zero, x)
    if is_float(x.dtype) or not is_float(scale.dtype) or not is_float(dtype):
        raise ModelError(f"{x.dtype} with a scale of {scale.dtype} cannot be dequantized to {dtype}")
    if getattr(x, "is_constant", False) and (x.data is None or x.data.size > SMALL_CONSTANT):
        return dequantized_weights(x, _fitted(scale, x, blocks), _fitted(zero, x, blocks), blocks=blocks, dtype=dtype)
    return dequantized(x, _spread(scale, x, blocks), _spread(zero, x, blocks), dtype=dtype)


def quantize(
    x: AnyTensor,
    scale: AnyTensor,
    zero: AnyTensor = None,
    blocks: Sequence[int] = (),
    dtype: str = "uint8",
    limits: tuple[int, int] | None = None,
) -> AnyTensor:
    """`x / scale`, rounded with ties to even, plus `zero`. It saturates at `limits`, or those of `dtype`."""
    blocks = tuple(blocks) or (1,) * x.ndim
    steps = each.cast(each.rint(each.divide(x, _spread(scale, x, blocks))), "float32")
    if not is_zero(zero):
        steps = each.add(steps, each.cast(_spread(_zero_point(zero, x), x, blocks), "float32"))
    return saturate(steps, dtype, limits)


def saturate(whole: AnyTensor, dtype: str, limits: tuple[int, int] | None = None) -> AnyTensor:
    """Floats that hold whole numbers, as the nearest integers within the limits."""
    return each.cast(each.clip(whole, *map(float, limits or integer_limits(dtype))), dtype)


def quantize_dynamically(x: AnyTensor) -> tuple[AnyTensor, AnyTensor, AnyTensor]:
    """uint8 values, with the one scale and zero point that make them span `x` and 0. Zeros alone get the scale 1."""
    # Rows first: threads can share those, and they can be reduced where they are computed.
    rows = [reduce(x, how, -1) if x.ndim > 1 else x for how in ("min", "max")]
    low, high = each.minimum(reduce(rows[0], "min"), 0.0), each.maximum(reduce(rows[1], "max"), 0.0)
    scale = each.where(each.equal(low, high), 1.0, each.divide(each.subtract(high, low), 255.0))
    zero = saturate(each.rint(each.negative(each.divide(low, scale))), "uint8")
    return quantize(x, scale, zero), scale, zero


@operator(Kind.OTHER, lambda x, *, axis: x.sum(axis, np.int32, keepdims=True))
def integer_sum(x: te.Tensor, *, axis: int) -> te.Tensor:
    """In int32, with no wide copy of `x`. The axis stays, with extent 1."""
    k = te.reduce_axis((0, x.shape[axis]), "k")
    result: te.Tensor = te.compute(
        (*x.shape[:axis], 1, *x.shape[axis + 1 :]),
        lambda *at: te.sum(x(*at[:axis], k, *at[axis + 1 :]).astype("int32"), axis=k, dtype="int32"),
        "integer_sum",
    )
    return result


def _as_type(x: AnyTensor, zero: AnyTensor, dtype: str) -> tuple[AnyTensor, AnyTensor]:
    """Bytes of that signedness and an int32 zero point, whose differences are the same."""
    if x.dtype not in BYTES:
        raise ModelError(f"an integer product takes int8 or uint8, not {x.dtype}")
    wide = each.cast(_zero_point(zero, x), "int32")
    if x.dtype == dtype:
        return x, wide
    flipped = each.bitwise_xor(x, -128 if x.dtype == "int8" else 128)
    return each.cast(flipped, dtype), each.add(wide, 128 if dtype == "uint8" else -128)


def integer_matmul(a: AnyTensor, b: AnyTensor, a_zero: AnyTensor = None, b_zero: AnyTensor = None) -> AnyTensor:
    """`(a - a_zero) @ (b - b_zero)` of bytes, in int32. Zero points may differ by row of `a` and by column of `b`.

    The product itself is of uint8 and int8, for which CPUs have instructions. Sums of rows and columns correct it.
    """
    if not a.ndim or not b.ndim:
        raise ModelError("an integer product cannot multiply scalars")
    left, right = unsqueeze(a, 0) if a.ndim == 1 else a, unsqueeze(b, 1) if b.ndim == 1 else b
    for zero, x, axis in ((a_zero, left, -1), (b_zero, right, -2)):
        if zero is not None and shape_of(_fitted(zero, x, (1,) * x.ndim))[axis] != 1:
            raise ModelError(f"zero points of shape {zero.shape} differ within the sums of an integer product")
    (left, a_zero), (right, b_zero) = _as_type(left, a_zero, "uint8"), _as_type(right, b_zero, "int8")
    total = matmul(left, right, "int32")
    if not is_zero(b_zero):
        total = each.subtract(total, each.multiply(integer_sum(left, axis=left.ndim - 1), b_zero))
    if not is_zero(a_zero):
        depth = scalar_beside(a, shape_of(left)[-1], "int32")
        columns = each.subtract(integer_sum(right, axis=right.ndim - 2), each.multiply(b_zero, depth))
        total = each.subtract(total, each.multiply(columns, a_zero))
    return squeeze(total, *[-2] * (a.ndim == 1), *[-1] * (b.ndim == 1))


@operator(Kind.OTHER)
def patches(x: te.Tensor, fill: te.Tensor, *, window: Window) -> te.Tensor:
    """[batch, ...positions, ...taps, channels]: what the window covers at each position, padded with `fill`."""
    (batch, *lengths, channels), rank = shape_of(x), len(window.extents)
    image = pad(x, (0, *window.before, 0), (0, *window.after, 0), fill=fill)

    def element(b: Any, *at: Any) -> Any:
        axes = zip(at[:rank], at[rank:-1], window.strides, window.dilations, strict=True)
        return image(b, *(position * stride + tap * gap for position, tap, stride, gap in axes), at[-1])

    return stage((batch, *window.positions(lengths), *window.extents, channels), element, "patches")


def integer_convolution(
    x: AnyTensor, weights: AnyTensor, x_zero: AnyTensor, weights_zero: AnyTensor, window: Window, groups: int
) -> AnyTensor:
    """Of bytes, in int32, with the axes of `convolution`. `x` has one zero point, and each filter may have its own."""
    if x_zero is not None and not set(x_zero.shape) <= {1}:
        raise ModelError(f"the image of an integer convolution has one zero point, not {x_zero.shape}")
    x, x_zero = _as_type(x, None if x_zero is None else reshape(x_zero, ()), "uint8")
    weights_zero = None if weights_zero is None else reshape(weights_zero, [-1])
    if groups != 1:
        weights, weights_zero = _as_type(weights, weights_zero, "int8")
        if not is_zero(weights_zero):
            weights = each.subtract(each.cast(weights, "int16"), each.cast(weights_zero, "int16"))
        centred = each.subtract(each.cast(x, "int16"), each.cast(x_zero, "int16"))
        return convolution(centred, weights, window=window, groups=groups, dtype="int32")
    # The dot-product instructions need the terms of a sum side by side.
    depth = math.prod(window.extents) * same(shape_of(x)[-1], shape_of(weights)[-2])
    if {*window.extents, *window.strides} != {1} or {*window.before, *window.after} != {0}:
        covered = patches(x, each.cast(x_zero, "uint8"), window=window)
        x = reshape(covered, (*shape_of(covered)[: x.ndim - 1], depth))
    return integer_matmul(x, reshape(weights, (depth, shape_of(weights)[-1])), x_zero, weights_zero)
