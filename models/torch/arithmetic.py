"""Converters for elementwise operators and reductions. The traced result's type decides how operands are promoted."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from loopwright.ir.dtypes import computed_in, is_float
from loopwright.models import operators as ops
from loopwright.models.errors import ModelError
from loopwright.models.graph import Tensor
from loopwright.models.operators.elementwise import widen
from loopwright.models.sizes import count
from loopwright.models.torch.nodes import Call, converts, reduced_axes, type_name


def _promoting(names: str, formula: Callable[..., Any], on_booleans: Callable[..., Any] | None = None) -> None:
    """`formula` gets every argument but strings as a tensor of the type that the result is computed in."""

    @converts(names)
    def convert(call: Call, *arguments: Any, **options: Any) -> Tensor:
        def promoted(value: Any) -> Any:
            return value if isinstance(value, str | None) else call.tensor(value, computed_in(call.dtype))

        chosen = on_booleans if on_booleans and call.dtype == "bool" else formula
        return call.tensor(chosen(*map(promoted, arguments), **{k: promoted(v) for k, v in options.items()}))


def _number_in(x: Tensor) -> Any:
    return x.data.item() if x.data is not None and not x.ndim and x.data.dtype != object else None


def _times(x: Tensor, factor: Tensor) -> Any:
    return x if _number_in(factor) == 1 else ops.multiply(x, factor)


def _divide(a: Tensor, b: Tensor, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return ops.floor_divide(a, b)
    return ops.trunc(ops.divide(a, b)) if rounding_mode and is_float(a.dtype) else ops.divide(a, b)


def _power(x: Tensor, exponent: Tensor) -> Any:
    match _number_in(exponent):
        case 2:
            return ops.multiply(x, x)
        case 3:
            return ops.multiply(ops.multiply(x, x), x)
        case 0.5:
            return ops.sqrt(x)
        case -0.5:
            return ops.rsqrt(x)
        case number if not is_float(x.dtype) and (number is None or number < 0):
            raise ModelError("the power of an integer needs a constant exponent that is not negative")
    return ops.power(x, exponent)


def _rounding(operator: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: operator(x) if is_float(x.dtype) else x


def _sign(x: Tensor) -> Any:
    """That of NaN is 0."""
    return ops.subtract(ops.cast(ops.greater(x, 0), x.dtype), ops.cast(ops.less(x, 0), x.dtype))


def _hard_sigmoid(x: Tensor) -> Any:
    return ops.divide(ops.clip(ops.add(x, 3), 0, 6), 6)


def _elu(x: Tensor, alpha: Tensor, scale: Tensor, input_scale: Tensor) -> Any:
    return _times(ops.where(ops.greater(x, 0), x, _times(ops.expm1(_times(x, input_scale)), alpha)), scale)


def _softplus(x: Tensor, beta: Tensor, threshold: Tensor) -> Any:
    return ops.where(ops.greater(_times(x, beta), threshold), x, ops.divide(ops.softplus(_times(x, beta)), beta))


for _name in (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "erf", "exp", "expm1", "log", "log1p",
    "log2", "rsqrt", "sigmoid", "silu", "sin", "sinh", "sqrt", "tan", "tanh", "relu", "fmod", "remainder",
    "floor_divide",
):  # fmt: skip
    _promoting(_name, getattr(ops, _name))
for _name, _operator in {"floor": ops.floor, "ceil": ops.ceil, "trunc": ops.trunc, "round": ops.rint}.items():
    _promoting(_name, _rounding(_operator))
_promoting(
    "add",
    lambda a, b, alpha: ops.add(a, _times(b, alpha)),
    lambda a, b, alpha: ops.bitwise_or(a, ops.bitwise_and(b, alpha)),
)
_promoting("sub", lambda a, b, alpha: ops.subtract(a, _times(b, alpha)))
_promoting("rsub", lambda a, b, alpha: ops.subtract(b, _times(a, alpha)))
_promoting("mul", ops.multiply, ops.bitwise_and)
_promoting("div true_divide div.Tensor_mode div.Scalar_mode", _divide)
_promoting("pow", _power)
_promoting("square", lambda x: ops.multiply(x, x))
_promoting("reciprocal", lambda x: ops.divide(1, x))
_promoting("neg", ops.negative)
_promoting("abs", ops.absolute)
_promoting("sign sgn", _sign, lambda x: x)
_promoting("log10", lambda x: ops.multiply(ops.log(x), 1 / math.log(10)))
_promoting("exp2", lambda x: ops.power(2, x))
_promoting("minimum min.other", ops.minimum, ops.bitwise_and)
_promoting("maximum max.other", ops.maximum, ops.bitwise_or)
_promoting("clamp clip clamp_min hardtanh", ops.clip)
_promoting("clamp_max", ops.minimum)
_promoting("bitwise_and __and__ logical_and", ops.bitwise_and)
_promoting("bitwise_or __or__ logical_or", ops.bitwise_or)
_promoting("bitwise_xor __xor__ logical_xor", ops.bitwise_xor)
_promoting("bitwise_not logical_not", ops.bitwise_not)
_promoting("relu6", lambda x: ops.clip(x, 0, 6))
_promoting("leaky_relu", lambda x, slope: ops.where(ops.greater(x, 0), x, ops.multiply(x, slope)))
_promoting("gelu", lambda x, approximate: ops.gelu_tanh(x) if approximate == "tanh" else ops.gelu(x))
_promoting("hardsigmoid", _hard_sigmoid)
_promoting("hardswish", lambda x: ops.multiply(x, _hard_sigmoid(x)))
_promoting("mish", lambda x: ops.multiply(x, ops.tanh(ops.softplus(x))))
_promoting("elu", _elu)
_promoting("softplus", _softplus)


def _comparing(name: str, compare: Callable[..., Any]) -> None:
    @converts(name)
    def convert(call: Call, a: Any, b: Any) -> Any:
        def stand_in(place: int) -> Any:
            example = call.example_argument(place)
            if isinstance(example, torch.Tensor):
                return torch.empty((0,) if example.ndim else (), dtype=example.dtype)
            return 1 if isinstance(example, torch.SymInt) else example

        common = type_name(torch.result_type(stand_in(0), stand_in(1)))
        return compare(*(call.tensor(each, "uint8" if common == "bool" else common) for each in (a, b)))


for _name, _operator in {
    "eq": ops.equal, "ne": ops.not_equal, "lt": ops.less, "le": ops.less_equal, "gt": ops.greater,
    "ge": ops.greater_equal,
}.items():  # fmt: skip
    _comparing(_name, _operator)

converts("isnan")(lambda call, x: ops.isnan(x) if is_float(x.dtype) else ops.expand(call.tensor(False), x.shape))
converts("isinf")(lambda call, x: ops.isinf(x) if is_float(x.dtype) else ops.expand(call.tensor(False), x.shape))


@converts("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(call: Call, condition: Tensor, a: Any, b: Any) -> Any:
    return ops.where(call.tensor(condition, "bool"), call.tensor(a), call.tensor(b))


converts("masked_fill")(lambda call, x, mask, value: _where(call, mask, value, x))


def _reducing(names: str, how: str) -> None:
    @converts(names)
    def convert(call: Call, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        axes = reduced_axes(x, dim)
        if how == "mean":
            return call.tensor(ops.mean(call.tensor(x), axes, keepdim))
        terms = call.tensor(call.tensor(x), "uint8" if call.dtype == "bool" else call.dtype)
        return call.tensor(ops.reduce(terms, "max" if call.dtype == "bool" and how == "sum" else how, axes, keepdim))


_reducing("sum sum.dim_IntList", "sum")
_reducing("prod prod.dim_int", "prod")
_reducing("mean mean.dim", "mean")
_reducing("amax max", "max")
_reducing("amin min", "min")


def _counting(names: str, wanted: bool) -> None:
    """Whether any element is `wanted`, for `any`, or none is, for `all`. A count is right for no elements too."""

    @converts(names)
    def convert(call: Call, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        truths = call.tensor(x, "bool")
        hits = ops.cast(truths if wanted else ops.bitwise_not(truths), "int32")
        total = ops.reduce(hits, "sum", [] if dim in ([], ()) else reduced_axes(x, dim), keepdim)
        return call.tensor((ops.not_equal if wanted else ops.equal)(total, 0))


_counting("any any.dim any.dims", True)
_counting("all all.dim all.dims", False)


def _locating(how: str) -> None:
    @converts(f"arg{how}")
    def locate(call: Call, x: Tensor, dim: int | None, keepdim: bool) -> Any:
        x = ops.cast(x, "uint8") if x.dtype == "bool" else x
        terms, axis = (ops.reshape(x, [count(x.shape)]), 0) if dim is None or not x.ndim else (x, dim)
        return ops.reshape(call.tensor(ops.reduce(terms, f"arg{how}", axis), "int64"), call.shape)

    @converts(f"{how}.dim")
    def both(call: Call, x: Tensor, dim: int, keepdim: bool) -> list[Any]:
        values = ops.reduce(ops.cast(x, "uint8") if x.dtype == "bool" else x, how, reduced_axes(x, dim), keepdim)
        return [call.tensor(values), locate(call, x, dim, keepdim)]


_locating("max")
_locating("min")


@converts("var_mean.correction")
def _variance_and_mean(call: Call, x: Tensor, dim: Any, *, correction: Any, keepdim: bool) -> list[Any]:
    axes, wide = reduced_axes(x, dim), widen(x)
    centred = ops.subtract(wide, ops.mean(wide, axes, True))
    terms = call.tensor(count([x.shape[axis] for axis in axes]), wide.dtype)
    freedom = ops.relu(ops.subtract(terms, call.tensor(1 if correction is None else correction, wide.dtype)))
    variance = ops.divide(ops.reduce(ops.multiply(centred, centred), "sum", axes, keepdim), freedom)
    return [call.tensor(variance), call.tensor(ops.mean(wide, axes, keepdim))]


converts("var.correction")(lambda call, x, dim, **options: _variance_and_mean(call, x, dim, **options)[0])


@converts("linalg_vector_norm")
def _norm(call: Call, x: Tensor, order: float, dim: Any, keepdim: bool) -> Tensor:
    axes, sizes = reduced_axes(x, dim), ops.absolute(call.tensor(x, computed_in(call.dtype)))
    if math.isinf(order):
        return call.tensor(ops.reduce(sizes, "max" if order > 0 else "min", axes, keepdim))
    if order in (0, 1):
        terms = sizes if order else ops.cast(ops.not_equal(sizes, 0), sizes.dtype)
        return call.tensor(ops.reduce(terms, "sum", axes, keepdim))
    total = ops.reduce(_power(sizes, call.tensor(order, sizes.dtype)), "sum", axes, keepdim)
    return call.tensor(_power(total, call.tensor(1 / order, sizes.dtype)))


@converts("cumsum")
def _cumsum(call: Call, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    if call.dtype == "bool":
        raise ModelError("a cumulative sum in booleans is not supported")
    return call.tensor(ops.cumsum(widen(call.tensor(x)), dim) if x.ndim else x)


@converts("softmax.int _softmax")
def _softmax(call: Call, x: Tensor, dim: int, dtype: Any = None) -> Any:
    return ops.softmax(call.tensor(x), reduced_axes(x, dim))


@converts("log_softmax.int _log_softmax")
def _log_softmax(call: Call, x: Tensor, dim: int, dtype: Any = None) -> Any:
    return ops.log_softmax(call.tensor(x), reduced_axes(x, dim))


@converts("_safe_softmax")
def _safe_softmax(call: Call, x: Tensor, dim: int, dtype: Any = None) -> Any:
    """A row that is masked throughout gives zeros."""
    is_masked = ops.equal(ops.reduce(call.tensor(x), "max", reduced_axes(x, dim), True), -math.inf)
    return ops.where(is_masked, 0, _softmax(call, x, dim))
