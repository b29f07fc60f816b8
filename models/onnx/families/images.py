"""Convolutions, pooling and resizing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from loopwright.models import operators as ops
from loopwright.models.errors import ModelError
from loopwright.models.graph import Tensor
from loopwright.models.onnx.nodes import OnnxNode, converts, known
from loopwright.models.operators.declare import checked_axis
from loopwright.models.operators.elementwise import widen
from loopwright.models.operators.resizing import COORDINATES
from loopwright.models.sizes import Extent, as_extent

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _given_window(node: OnnxNode, extents: Sequence[Extent]) -> tuple[dict[str, Any], list[Extent]]:
    """The options as the node lists them, and how far the window reaches along each axis."""
    rank = len(extents)
    if list(node.get("kernel_shape", extents)) != list(extents):
        raise ModelError(f"its kernel_shape {node.get('kernel_shape')} is not that of its weights, {list(extents)}")
    strides, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = node.get("pads") or [0] * 2 * rank
    if any(pads) and node.choice("auto_pad", *_AUTO_PADS) != "NOTSET":
        raise ModelError("it has both pads and auto_pad")
    options = {"strides": strides, "dilations": dilations, "padding": pads[:rank], "padding_after": pads[rank:]}
    return options, [(extent - 1) * gap + 1 for extent, gap in zip(extents, dilations, strict=True)]


def _halved(totals: Sequence[Extent], is_upper: bool) -> dict[str, Any]:
    """An odd count has its extra element after the image if it `is_upper`."""
    before = [total // 2 if is_upper else total - total // 2 for total in totals]
    return {"padding": before, "padding_after": [total - low for total, low in zip(totals, before, strict=True)]}


def window_options(node: OnnxNode, x: Tensor, extents: Sequence[Extent]) -> dict[str, Any]:
    """The strides, dilations and padding of a convolution or a pooling, as its operator takes them."""
    options, spans = _given_window(node, extents)
    if not (mode := node.choice("auto_pad", *_AUTO_PADS)).startswith("SAME"):
        return options
    axes = zip(x.shape[2:], options["strides"], spans, strict=True)
    totals = [node.builder.sizes.maximum(span - 1 - (length - 1) % stride, 0) for length, stride, span in axes]
    return options | _halved(totals, mode == "SAME_UPPER")


@converts("Conv")
def _conv(node: OnnxNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Any:
    return ops.conv(x, weights, bias, groups=node.get("group", 1), **window_options(node, x, weights.shape[2:]))


@converts("ConvTranspose")
def _conv_transpose(node: OnnxNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Any:
    (options, spans), lengths = _given_window(node, weights.shape[2:]), x.shape[2:]
    extra, wanted = node.get("output_padding") or [0] * len(lengths), node.get("output_shape")
    if (mode := node.choice("auto_pad", *_AUTO_PADS)).startswith("SAME") and not wanted:
        wanted = [length * stride for length, stride in zip(lengths, options["strides"], strict=True)]
    if wanted:
        axes = zip(lengths, options["strides"], spans, extra, wanted[-len(lengths) :], strict=True)
        totals = [(length - 1) * stride + span + more - goal for length, stride, span, more, goal in axes]
        cropped = [node.builder.sizes.maximum(total, 0) for total in totals]
        extra = [more + crop - total for more, crop, total in zip(extra, cropped, totals, strict=True)]
        options |= _halved(cropped, mode == "SAME_UPPER")
    return ops.conv_transpose(x, weights, bias, groups=node.get("group", 1), output_padding=extra, **options)


def _pool_options(node: OnnxNode, x: Tensor) -> dict[str, Any]:
    extents, mode = node.get("kernel_shape"), node.get("auto_pad", "NOTSET")
    if node.get("ceil_mode") and mode == "VALID":
        raise ModelError("ceil_mode is not supported together with auto_pad='VALID'")
    rounds_up = bool(node.get("ceil_mode")) and mode == "NOTSET"
    return {"extents": extents, "rounds_up": rounds_up, **window_options(node, x, extents)}


@converts("MaxPool")
def _max_pool(node: OnnxNode, x: Tensor) -> Any:
    node.ignore("storage_order")  # It is for the second output, which is refused.
    return ops.max_pool(x, **_pool_options(node, x))


@converts("AveragePool")
def _average_pool(node: OnnxNode, x: Tensor) -> Any:
    """The part of a window that `ceil_mode` lets stick out is not counted, as in PyTorch, which has no dilations."""
    options, counts_padding = _pool_options(node, x), bool(node.get("count_include_pad"))
    if counts_padding and options["rounds_up"] and max(options["dilations"]) > 1:
        raise ModelError("count_include_pad with ceil_mode and dilations is not supported: runtimes differ on it")
    return ops.average_pool(x, counts_padding=counts_padding, **options)


@converts("GlobalAveragePool")
def _global_average(node: OnnxNode, x: Tensor) -> Any:
    return ops.mean(x, range(2, x.ndim), keepdims=True)


@converts("GlobalMaxPool")
def _global_max(node: OnnxNode, x: Tensor) -> Any:
    return ops.reduce(x, "max", range(2, x.ndim), keepdims=True)


@converts("GlobalLpPool")
def _global_norm(node: OnnxNode, x: Tensor) -> Any:
    total = ops.reduce(ops.power(ops.absolute(widen(x)), p := node.get("p", 2)), "sum", range(2, x.ndim), True)
    return ops.cast(ops.power(total, 1 / p), x.dtype)


@converts("Resize", "Upsample")
def _resize(node: OnnxNode, x: Tensor, *given: Tensor | None) -> Any:
    """Before opset 11, the scales are the second input, and the coordinates are asymmetric."""
    is_old = node.opset < 11
    _, scales, sizes = (*[None] * is_old, *given, None, None, None)[:3]
    node.ignore("extrapolation_value")  # Like the region of interest, it is for cropping, which is refused.
    coordinates = "asymmetric" if is_old else node.choice("coordinate_transformation_mode", *COORDINATES)
    axes = [checked_axis(axis, x.ndim) for axis in node.get("axes", range(x.ndim))]
    olds, policy = [x.shape[axis] for axis in axes], node.get("keep_aspect_ratio_policy", "stretch")
    if sizes is not None and sizes.shape != (0,):
        news, factors = _fitted(olds, known(sizes), policy)
    else:
        factors = node.listed("scales", scales) or []
        news = [_scaled(old, factor) for old, factor in zip(olds, factors, strict=True)]
    if is_old and node.get("mode", "nearest") == "nearest" and min(factors) < 1:
        raise ModelError("before opset 11, the nearest neighbour is not defined for scales below 1")
    shape, by_axis = list(x.shape), list[float | None]([None] * x.ndim)
    for axis, old, new, factor in zip(axes, olds, news, factors, strict=True):
        shape[axis], by_axis[axis] = new, factor
        if coordinates == "align_corners" and factor and isinstance(old, int) and abs(old * factor - new) > 1e-3:
            raise ModelError("align_corners is ambiguous for a scale that gives no whole extent; give sizes")
    return ops.resize(
        x,
        shape,
        mode=node.get("mode", "nearest"),
        coordinates=coordinates,
        scales=by_axis,
        rounding="floor" if is_old else node.get("nearest_mode", "round_prefer_floor"),
        cubic_a=node.get("cubic_coeff_a", -0.75),
        antialias=bool(node.get("antialias")),
        excludes_outside=bool(node.get("exclude_outside")),
    )


def _scaled(extent: Extent, factor: float) -> Extent:
    """ONNX's shape inference multiplies in float32, where 10 * 0.7 is 7."""
    if isinstance(extent, int):
        return int(np.float32(extent) * np.float32(factor))
    ratio = Fraction(factor).limit_denominator(2**10)
    if np.float32(float(ratio)) != factor:
        raise ModelError(f"the scale {factor} is no simple ratio, so it cannot resize the symbolic extent {extent}")
    return as_extent(extent * ratio.numerator // ratio.denominator)


def _fitted(olds: Sequence[Any], sizes: list[Any], policy: str) -> tuple[list[Any], list[Any]]:
    """The new extents, and the scale that they share if they keep the aspect ratio."""
    if policy == "stretch":
        return sizes, [None] * len(sizes)
    if policy not in ("not_larger", "not_smaller") or not all(isinstance(each, int) for each in (*olds, *sizes)):
        raise ModelError(f"keep_aspect_ratio_policy={policy!r} is not supported with these extents")
    factor = (min if policy == "not_larger" else max)(new / old for old, new in zip(olds, sizes, strict=True))
    return [math.floor(factor * old + 0.5) for old in olds], [factor] * len(olds)
