"""Converters for products, attention, normalizations, convolutions, pooling and resizing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from loopwright.ir.dtypes import computed_in, is_float
from loopwright.models import operators as ops
from loopwright.models.errors import ModelError
from loopwright.models.graph import Tensor
from loopwright.models.operators.elementwise import widen
from loopwright.models.operators.views import reshaped
from loopwright.models.passes.rewriting import made_by
from loopwright.models.sizes import Extent, count
from loopwright.models.torch.nodes import Call, constant_only, converts

_TRAINING = "it acts as in training; call the module's eval() first"

converts("matmul mm mv dot")(lambda call, a, b: ops.matmul(a, b))
converts("linear")(lambda call, x, weight, bias: ops.linear(x, weight, bias))


@converts("einsum")
def _einsum(call: Call, equation: str, operands: Sequence[Tensor], path: Any) -> Any:
    return ops.einsum(equation, *map(call.tensor, operands))


@converts("bmm")
def _batched_product(call: Call, a: Tensor, b: Tensor) -> Any:
    """PyTorch merges the batch and the heads for this operator. Apart, the operands need no copies."""
    left, right = (node.operands[0] if (node := made_by(x, reshaped)) else x for x in (a, b))
    if (left.shape[:-2], left.shape[-2:], right.shape[-2:]) != (right.shape[:-2], a.shape[1:], b.shape[1:]):
        return ops.matmul(a, b)
    return ops.reshape(ops.matmul(left, right), call.shape)


@converts("addmm addmv baddbmm")
def _added_product(call: Call, bias: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    """With a `beta` of 0, not even a NaN in the bias counts."""
    wide = computed_in(call.dtype)
    product = ops.matmul(widen(a), b, wide)
    product = product if alpha == 1 else ops.multiply(product, call.tensor(alpha, wide))
    bias = widen(bias) if beta == 1 else ops.multiply(widen(bias), call.tensor(beta, wide))
    return call.tensor(product if beta == 0 else ops.add(product, bias))


@converts("scaled_dot_product_attention")
def _attention(
    call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float, is_causal: bool, *, scale: Any, **_: Any
) -> Any:
    if dropout:
        raise ModelError(_TRAINING)
    return ops.attention(q, k, v, mask, scale=scale, causal_offset=0 if is_causal else None)


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _fused_attention(call: Call, q: Tensor, k: Tensor, v: Tensor, *options: Any, attn_mask: Any, scale: Any) -> Any:
    return _attention(call, q, k, v, attn_mask, *options, scale=scale)


@converts("_transformer_encoder_layer_fwd")
def _encoder_layer(call: Call, x: Tensor, width: int, heads: int, *given: Any) -> Any:
    """What `nn.TransformerEncoderLayer` calls in inference. Any mask hides the keys at which it is not zero."""
    mixing, projection, (uses_gelu, norms_first, epsilon) = given[0:2], given[2:4], given[4:7]
    norms, widening, narrowing, (mask, mask_type) = (given[7:9], given[9:11]), given[11:13], given[13:15], given[15:]
    batch, tokens, _ = x.shape

    def attend(x: Tensor) -> Any:
        parts = ops.split(ops.linear(x, *mixing), -1, [width] * 3)
        q, k, v = (ops.move_axis(ops.reshape(each, (batch, tokens, heads, width // heads)), 1, 2) for each in parts)
        if mask is None:
            mixed = ops.attention(q, k, v)
        else:  # A query that sees no key gives NaN here, unlike in attention.
            hidden = call.tensor(ops.unsqueeze(mask, 1, 2) if mask_type == 1 else mask, "bool")
            scores = ops.multiply(ops.matmul(q, ops.move_axis(k, -1, -2)), (width // heads) ** -0.5)
            mixed = ops.matmul(ops.softmax(ops.where(hidden, -math.inf, scores)), v)
        return ops.linear(ops.reshape(ops.move_axis(mixed, 1, 2), x.shape), *projection)

    def feed(x: Tensor) -> Any:
        return ops.linear((ops.gelu if uses_gelu else ops.relu)(ops.linear(x, *widening)), *narrowing)

    for block, (weight, bias) in zip((attend, feed), norms, strict=True):
        x = ops.add(x, block(ops.layer_norm(x, weight, bias, -1, epsilon) if norms_first else x))
        x = x if norms_first else ops.layer_norm(x, weight, bias, -1, epsilon)
    return x


@converts("dropout native_dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(call: Call, x: Tensor, chance: float, is_training: bool | None) -> Tensor:
    if is_training is not False and chance:
        raise ModelError(_TRAINING)
    return x


@converts("layer_norm native_layer_norm")
def _layer_norm(call: Call, x: Tensor, shape: Sequence[Extent], weight: Any, bias: Any, epsilon: float, *_: Any) -> Any:
    return ops.layer_norm(x, weight, bias, range(-len(shape), 0), epsilon)


@converts("rms_norm _fused_rms_norm")
def _rms_norm(call: Call, x: Tensor, shape: Sequence[Extent], weight: Any, epsilon: float | None) -> Tensor:
    default = 2.0**-52 if x.dtype == "float64" else 2.0**-23
    return call.tensor(ops.rms_norm(x, weight, range(-len(shape), 0), default if epsilon is None else epsilon))


@converts("group_norm")
def _group_norm(call: Call, x: Tensor, groups: int, weight: Any, bias: Any, epsilon: float, *_: Any) -> Any:
    return ops.group_norm(x, groups, weight, bias, epsilon)


converts("native_group_norm")(lambda call, x, w, b, n, c, area, groups, eps: ops.group_norm(x, groups, w, b, eps))


@converts("batch_norm native_batch_norm _native_batch_norm_legit_functional")
def _batch_norm(call: Call, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    """Without running statistics, those of the batch are used in inference too."""
    uses_batch, _, epsilon = options[:3]
    if uses_batch and mean is not None:
        raise ModelError(_TRAINING)
    if uses_batch:
        axes = [0, *range(2, x.ndim)]
        centred = ops.subtract(widen(x), ops.mean(widen(x), axes, True))
        variance = ops.mean(ops.multiply(centred, centred), axes)
        return call.tensor(ops.batch_norm(centred, call.tensor(0), variance, weight, bias, epsilon))
    return ops.batch_norm(x, mean, variance, weight, bias, epsilon)


converts("_native_batch_norm_legit_no_training")(lambda call, *given: _batch_norm(call, *given[:5], False, *given[5:]))
converts("_native_batch_norm_legit.no_stats")(
    lambda call, *given: _batch_norm(call, *given[:3], None, None, *given[3:])
)


def _with_batch(x: Tensor, axes: int, apply: Callable[[Tensor], Any]) -> Any:
    """An image of this many `axes` may come without a batch."""
    return ops.squeeze(apply(ops.unsqueeze(x, 0)), 0) if x.ndim == axes + 1 else apply(x)


@converts("convolution")
def _convolution(call: Call, x: Tensor, weights: Tensor, bias: Any, *options: Any) -> Any:
    strides, padding, dilations, is_transposed, output_padding, groups = options
    shared: dict[str, Any] = {"strides": strides, "padding": padding, "dilations": dilations, "groups": groups}
    if is_transposed:
        shared["output_padding"] = output_padding
    elif padding == "same":
        spans = [(k - 1) * dilations[axis % len(dilations)] for axis, k in enumerate(weights.shape[2:])]
        shared |= {"padding": [span // 2 for span in spans], "padding_after": [span - span // 2 for span in spans]}
    elif padding == "valid":
        shared["padding"] = 0
    operator: Callable[..., Any] = ops.conv_transpose if is_transposed else ops.conv
    return _with_batch(x, weights.ndim - 2, lambda image: operator(image, weights, bias, **shared))


@converts("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def _conv(call: Call, x: Tensor, weights: Tensor, bias: Any, strides: Any, padding: Any, gaps: Any, groups: int) -> Any:
    return _convolution(call, x, weights, bias, strides, padding, gaps, False, 0, groups)


@converts("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def _conv_transpose(call: Call, x: Tensor, weights: Tensor, bias: Any, *options: Any) -> Any:
    strides, padding, output_padding, groups, dilations = options
    return _convolution(call, x, weights, bias, strides, padding, dilations, True, output_padding, groups)


def _adaptive_pool(x: Tensor, lengths: Sequence[Extent], how: str) -> Any:
    """Axis by axis. Windows that differ in length are reduced one at a time."""

    def reduce(terms: Tensor, axes: Any, keepdims: bool) -> Any:
        return ops.mean(terms, axes, keepdims) if how == "mean" else ops.reduce(terms, how, axes, keepdims)

    axes = range(x.ndim - len(lengths), x.ndim)
    pooled = reduce(widen(x), [axis for axis, length in zip(axes, lengths, strict=True) if length == 1], True)
    for axis, length in zip(axes, lengths, strict=True):
        if (extent := pooled.shape[axis]) == length:
            continue
        if not isinstance(extent, int) or not isinstance(length, int):
            raise ModelError("adaptive pooling of a symbolic extent is supported only down to 1")
        if extent % length == 0:
            shape = (*pooled.shape[:axis], length, extent // length, *pooled.shape[axis + 1 :])
            pooled = reduce(ops.reshape(pooled, shape), axis + 1, False)
        else:
            ends = [(n * extent // length, -(-(n + 1) * extent // length)) for n in range(length)]
            pooled = ops.concat([reduce(ops.narrow(pooled, axis, a, b - a), axis, True) for a, b in ends], axis)
    return ops.cast(pooled, x.dtype)


def _pooling(axes: int) -> None:
    def spread(window: Sequence[int]) -> list[int]:
        return [*window] * (axes // len(window))

    @converts(f"max_pool{axes}d max_pool{axes}d_with_indices")
    def largest(call: Call, x: Tensor, window: Any, strides: Any, padding: Any, dilations: Any, rounds_up: bool) -> Any:
        options = {"strides": strides or window, "padding": padding, "dilations": dilations, "rounds_up": rounds_up}
        return _with_batch(x, axes, lambda image: ops.max_pool(image, spread(window), **options))

    @converts(f"avg_pool{axes}d")
    def average(call: Call, x: Tensor, window: Any, strides: Any, padding: Any, rounds_up: bool, *rest: Any) -> Any:
        counts_padding, divisor = (*rest, None)[:2]
        if not is_float(x.dtype) or (divisor and rounds_up):
            raise ModelError("an average of integers, or with both ceil_mode and divisor_override, is not supported")
        options = {"strides": strides or window, "padding": padding, "rounds_up": rounds_up}
        options["counts_padding"] = counts_padding or bool(divisor)
        result = _with_batch(widen(x), axes, lambda image: ops.average_pool(image, spread(window), **options))
        return call.tensor(ops.multiply(result, count(spread(window)) / divisor) if divisor else result)

    averages = f"adaptive_avg_pool{axes}d _adaptive_avg_pool{axes}d"
    converts(averages)(lambda call, x, _: _adaptive_pool(x, call.shape[-axes:], "mean"))
    converts(f"adaptive_max_pool{axes}d")(lambda call, x, _: _adaptive_pool(x, call.shape[-axes:], "max"))


for _axes in (1, 2, 3):
    _pooling(_axes)


def _nearest(call: Call, x: Tensor, factors: Sequence[float | None], offset: float) -> Any:
    """PyTorch finds the source in float32, whose rounding decides between two neighbours."""
    for axis, (factor, length) in enumerate(zip(factors, call.shape[2:], strict=True), 2):
        extent, shape = x.shape[axis], (*x.shape[:axis], length, *x.shape[axis + 1 :])
        if any(length == extent * times and factor in (None, times) for times in (1, 2, 4, 8)):
            x = ops.resize(x, shape, mode="nearest", coordinates="asymmetric", rounding="floor")
            continue
        ratio = ops.divide(call.tensor(extent, "float32"), call.tensor(length, "float32"))
        places = ops.ramp(call.tensor(offset, "float32"), call.tensor(1, "float32"), length=length)
        sources = ops.cast(ops.multiply(places, call.tensor(1 / factor, "float32") if factor else ratio), "int64")
        x = ops.take(x, ops.minimum(sources, call.tensor(extent - 1, "int64")), axis, wraps=False)
    return x


def _factors(x: Tensor, given: Sequence[Any]) -> list[float | None]:
    """One overload takes a list of scale factors, and the other one for each axis."""
    factors = (given[0] or [None] * (x.ndim - 2)) if len(given) == 1 and isinstance(given[0], list | None) else given
    constant_only("a scale factor", *(each for each in factors if each is not None))
    return list(factors)


def _interpolated(call: Call, x: Tensor, mode: str, aligns_corners: bool, given: Sequence[Any]) -> Any:
    pairs = zip(_factors(x, given), x.shape[2:], call.shape[2:], strict=True)
    factors = [None if aligns_corners or (mode == "linear" and old == new) else factor for factor, old, new in pairs]
    coordinates = "align_corners" if aligns_corners else "half_pixel"
    return ops.resize(x, call.shape, mode=mode, coordinates=coordinates, scales=[None, None, *factors])


def _both_overloads(*names: str) -> str:
    return " ".join(f"{name} {name}.vec" for name in names)


@converts(_both_overloads("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"))
def _upsample_nearest(call: Call, x: Tensor, size: Any, *factors: Any) -> Any:
    return _nearest(call, x, _factors(x, factors), 0)


@converts(_both_overloads("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"))
def _upsample_nearest_exact(call: Call, x: Tensor, size: Any, *factors: Any) -> Any:
    return _nearest(call, x, _factors(x, factors), 0.5)


@converts(_both_overloads("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"))
def _upsample_linear(call: Call, x: Tensor, size: Any, aligns_corners: bool, *factors: Any) -> Any:
    return _interpolated(call, x, "linear", aligns_corners, factors)


@converts(_both_overloads("upsample_bicubic2d"))
def _upsample_cubic(call: Call, x: Tensor, size: Any, aligns_corners: bool, *factors: Any) -> Any:
    return _interpolated(call, x, "cubic", aligns_corners, factors)
