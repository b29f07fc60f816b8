"""Elementwise operators: arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from loopwright.ir.dtypes import TYPES, is_float
from loopwright.models import operators as ops
from loopwright.models.errors import ModelError
from loopwright.models.graph import Tensor
from loopwright.models.onnx.nodes import OnnxNode, converts, is_usually_negative, single, type_name
from loopwright.models.onnx.ratios import find_sizes
from loopwright.models.operators.elementwise import widen

_PLAIN: dict[str, Any] = {
    "Abs": ops.absolute, "Acos": ops.acos, "Acosh": ops.acosh, "Add": ops.add, "And": ops.bitwise_and,
    "Asin": ops.asin, "Asinh": ops.asinh, "Atan": ops.atan, "Atanh": ops.atanh, "BitwiseAnd": ops.bitwise_and,
    "BitwiseNot": ops.bitwise_not, "BitwiseOr": ops.bitwise_or, "BitwiseXor": ops.bitwise_xor, "Ceil": ops.ceil,
    "Cos": ops.cos, "Cosh": ops.cosh, "Equal": ops.equal, "Erf": ops.erf, "Exp": ops.exp,
    "Expm1": ops.expm1, "Floor": ops.floor, "Greater": ops.greater, "GreaterOrEqual": ops.greater_equal,
    "IsNaN": ops.isnan, "Less": ops.less, "LessOrEqual": ops.less_equal, "Log1p": ops.log1p,
    "Mul": ops.multiply, "Neg": ops.negative, "Not": ops.bitwise_not, "Or": ops.bitwise_or, "Relu": ops.relu,
    "Round": ops.rint, "Sigmoid": ops.sigmoid, "Sign": ops.sign, "Sin": ops.sin, "Sinh": ops.sinh,
    "Softplus": ops.softplus, "Sqrt": ops.sqrt, "Sub": ops.subtract, "Tan": ops.tan, "Tanh": ops.tanh,
    "Where": ops.where, "Xor": ops.bitwise_xor,
}  # fmt: skip
_VARIADIC = {"Max": ops.maximum, "Min": ops.minimum, "Sum": ops.add}


@converts(*_PLAIN)
def _plain(node: OnnxNode, *operands: Tensor) -> Any:
    return _PLAIN[node.type](*operands)


@converts(*_VARIADIC)
def _variadic(node: OnnxNode, *operands: Tensor) -> Any:
    return functools.reduce(_VARIADIC[node.type], operands)


@converts("Mean")
def _mean(node: OnnxNode, *operands: Tensor) -> Any:
    return ops.cast(ops.divide(functools.reduce(ops.add, map(widen, operands)), len(operands)), operands[0].dtype)


@converts("Div")
def _divide(node: OnnxNode, a: Tensor, b: Tensor) -> Any:
    """A size such as `height - 1` is divided on the condition that it is not negative, so that it stays a size."""
    if a.data is None or b.data is None or is_float(a.dtype) or a.dtype != b.dtype or a.data.dtype != object:
        return ops.divide(a, b)
    dividends, divisors = np.broadcast_arrays(a.data, b.data.astype(object))
    if any(is_usually_negative(each) for each in (*dividends.flat, *divisors.flat)) or 0 in divisors.flat:
        return ops.divide(a, b)
    for each in (*dividends.flat, *divisors.flat):
        node.require(each)
    return ops.floor_divide(a, b)


@converts("Reciprocal")
def _reciprocal(node: OnnxNode, x: Tensor) -> Any:
    return ops.divide(1, x)


@converts("Pow")
def _power(node: OnnxNode, base: Tensor, exponent: Tensor) -> Any:
    """Operands of two types meet in one that holds them both."""
    if base.dtype == exponent.dtype:
        return ops.power(base, exponent)
    wide = widen(base) if is_float(base.dtype) or not is_float(exponent.dtype) else ops.cast(base, "float64")
    return ops.cast(ops.power(wide, ops.cast(exponent, wide.dtype)), base.dtype)


@converts("Mod")
def _modulo(node: OnnxNode, a: Tensor, b: Tensor) -> Any:
    return ops.fmod(a, b) if node.choice("fmod", 0, 1) else ops.remainder(a, b)


@converts("BitShift")
def _shift(node: OnnxNode, x: Tensor, bits: Tensor) -> Any:
    return (ops.left_shift if node.choice("direction", "LEFT", "RIGHT") == "LEFT" else ops.right_shift)(x, bits)


@converts("IsInf")
def _is_infinite(node: OnnxNode, x: Tensor) -> Any:
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if node.get(name, 1)]
    if not signs:
        return ops.expand(node.builder.constant(False), x.shape)
    return ops.isinf(x) if len(signs) == 2 else ops.equal(x, signs[0] * math.inf)


@converts("Clip")
def _clip(node: OnnxNode, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Any:
    return ops.clip(x, low or node.get("min"), high or node.get("max"))


@converts("LeakyRelu")
def _leaky_relu(node: OnnxNode, x: Tensor) -> Any:
    return _sloped(node, x, node.get("alpha", 0.01))


@converts("PRelu")
def _sloped(node: OnnxNode, x: Tensor, slope: Any) -> Any:
    return ops.where(ops.less(x, 0), ops.multiply(x, slope), x)


@converts("HardSigmoid")
def _hard_sigmoid(node: OnnxNode, x: Tensor) -> Any:
    return ops.clip(ops.add(ops.multiply(x, node.get("alpha", 0.2)), node.get("beta", 0.5)), 0, 1)


@converts("Gelu")
def _gelu(node: OnnxNode, x: Tensor) -> Any:
    return ops.gelu_tanh(x) if node.choice("approximate", "none", "tanh") == "tanh" else ops.gelu(x)


@converts("Cast", "CastLike")
def _cast(node: OnnxNode, x: Tensor, like: Tensor | None = None) -> Any:
    node.ignore("saturate", "round_mode")  # They are for 8-bit floats, which are refused.
    if (dtype := like.dtype if like else type_name(node.get("to"))) not in TYPES:
        raise ModelError(f"tensors of {dtype} are not supported")
    if dtype in ("int32", "int64") and is_float(x.dtype) and x.data is None and (sizes := find_sizes(node, x)):
        return ops.reshape(node.builder.constant(sizes, dtype), x.shape)
    return ops.cast(x, dtype)


@converts("Dropout")
def _dropout(node: OnnxNode, x: Tensor, ratio: Tensor | None = None, is_training: Tensor | None = None) -> Any:
    node.ignore("ratio", "seed")
    if is_training and single(is_training) and (ratio is None or single(ratio)):
        raise ModelError("training_mode is not supported")
    return x, ops.expand(node.builder.constant(1, "bool" if node.opset >= 10 else x.dtype), x.shape)
