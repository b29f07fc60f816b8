"""Elementwise operators, which broadcast as NumPy's do. Their operands must have one type."""

from __future__ import annotations

import functools
import math
import operator as python
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopwright.ir.builders import te
from loopwright.ir.dtypes import computed_in, integer_limits, is_float, is_integer
from loopwright.models.errors import ModelError
from loopwright.models.operators.declare import AnyTensor, Kind, Operator, broadcast_element, stage
from loopwright.models.sizes import LARGEST_SIZE, Extent, Shape, is_nonnegative, same, shape_of


def broadcast_shape(*shapes: Sequence[Extent]) -> Shape:
    """A symbolic extent is taken not to be 1, so it must equal those that it meets."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    try:
        return tuple(functools.reduce(same, [each for each in column if each != 1] or [1]) for column in columns)
    except ModelError:
        raise ModelError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def _elementwise(
    name: str,
    element: Callable[..., Any],
    on_arrays: Callable[..., Any] | None = None,
    on_sizes: Callable[..., Any] | None = None,
    conditions: int = 0,
) -> Operator:
    def formula(*operands: te.Tensor, **attributes: Any) -> te.Tensor:
        if len({each.dtype for each in operands[conditions:]}) > 1:
            raise ModelError(f"{name} needs operands of one type, not {' and '.join(x.dtype for x in operands)}")
        shape = broadcast_shape(*map(shape_of, operands))
        return stage(shape, lambda *at: element(*(broadcast_element(x, at) for x in operands), **attributes), name)

    formula.__name__ = formula.__qualname__ = name
    formula.__doc__ = f"The elementwise {name}."
    return Operator(formula, Kind.ELEMENTWISE, on_arrays, on_sizes or (lambda *operands, **attributes: None))


def _exact(name: str, function: Callable[..., Any]) -> Operator:
    """One function serves `te` values, arrays and sizes, with the same result."""
    return _elementwise(name, function, function, function)


def _of_floats(name: str, element: Callable[..., Any], on_arrays: Callable[..., Any] | None = None) -> Operator:
    """A 16-bit float is widened for the whole formula, and rounded once."""

    def widened(*values: Any) -> Any:
        if not is_float(dtype := values[0].dtype):
            raise ModelError(f"{name} needs floats, not {dtype}")
        if (wide := computed_in(dtype)) == dtype:
            return element(*values)
        return element(*(value.astype(wide) for value in values)).astype(dtype)

    return _elementwise(name, widened, on_arrays)


def _divide(a: Any, b: Any) -> Any:
    return a / b if is_float(a.dtype) else te.truncdiv(a, b)


def _divide_sizes(a: Extent, b: Extent) -> Extent | None:
    return a // b if is_nonnegative(a) and is_nonnegative(b) and b != 0 else None


def _power(base: Any, exponent: Any) -> Any:
    return te.power(base, exponent).astype(base.dtype) if is_integer(base.dtype) else te.power(base, exponent)


def _cast_array(array: Any, *, dtype: str) -> Any:
    """NumPy does not saturate a float that becomes an integer."""
    return None if is_float(array.dtype.name) and is_integer(dtype) else array.astype(dtype)


def _cast_size(size: Extent, *, dtype: str) -> Extent | None:
    is_wide = is_integer(dtype) and integer_limits(dtype)[0] < 0 and integer_limits(dtype)[1] >= LARGEST_SIZE
    return size if is_wide and not (isinstance(size, int) and abs(size) > integer_limits(dtype)[1]) else None


add, subtract = _exact("add", python.add), _exact("subtract", python.sub)
multiply, negative = _exact("multiply", python.mul), _exact("negative", python.neg)
#: Integers are divided towards zero.
divide = _elementwise("divide", _divide, lambda a, b: a / b if is_float(a.dtype.name) else None, _divide_sizes)
floor_divide = _elementwise("floor_divide", python.floordiv, python.floordiv, lambda a, b: a // b if b != 0 else None)
remainder = _elementwise("remainder", python.mod, python.mod, lambda a, b: a % b if b != 0 else None)
fmod = _elementwise("fmod", lambda a, b: te.fmod(a, b) if is_float(a.dtype) else te.truncmod(a, b))
power = _elementwise("power", _power)
minimum = _elementwise("minimum", te.min, np.minimum, te.min)
maximum = _elementwise("maximum", te.max, np.maximum, te.max)
absolute = _elementwise("absolute", te.abs, np.abs, lambda size: size if is_nonnegative(size) else None)
sign = _elementwise("sign", te.sign, np.sign)

equal = _elementwise("equal", python.eq, python.eq, lambda a, b: te.all(a <= b, b <= a))
not_equal = _elementwise("not_equal", python.ne, python.ne, lambda a, b: te.any(a < b, b < a))
less, less_equal = _exact("less", python.lt), _exact("less_equal", python.le)
greater, greater_equal = _exact("greater", python.gt), _exact("greater_equal", python.ge)
isnan, isinf = _elementwise("isnan", te.isnan, np.isnan), _elementwise("isinf", te.isinf, np.isinf)

#: On booleans, these are the logical operators.
bitwise_and = _elementwise("bitwise_and", python.and_, python.and_)
bitwise_or = _elementwise("bitwise_or", python.or_, python.or_)
bitwise_xor = _elementwise("bitwise_xor", lambda a, b: a != b if a.dtype == "bool" else a ^ b, python.xor)
bitwise_not = _elementwise("bitwise_not", python.invert, python.invert)
left_shift, right_shift = _elementwise("left_shift", python.lshift), _elementwise("right_shift", python.rshift)

where = _elementwise("where", te.select, np.where, lambda condition, a, b: a if condition else b, conditions=1)
convert = _elementwise("convert", lambda value, *, dtype: value.astype(dtype), _cast_array, _cast_size)
copy = _exact("copy", lambda value: value)

sqrt, rsqrt = _of_floats("sqrt", te.sqrt, np.sqrt), _of_floats("rsqrt", te.rsqrt, lambda x: 1 / np.sqrt(x))
floor, ceil = _of_floats("floor", te.floor, np.floor), _of_floats("ceil", te.ceil, np.ceil)
trunc, rint = _of_floats("trunc", te.trunc, np.trunc), _of_floats("rint", te.round, np.rint)
exp, expm1, log, log1p, log2 = (_of_floats(x, getattr(te, x)) for x in ("exp", "expm1", "log", "log1p", "log2"))
sin, cos, tan, sinh, cosh, tanh = (_of_floats(x, getattr(te, x)) for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh"))
asin, acos, atan, atan2 = (_of_floats(x, getattr(te, x)) for x in ("asin", "acos", "atan", "atan2"))
asinh, acosh, atanh, erf, sigmoid = (
    _of_floats(x, getattr(te, x)) for x in ("asinh", "acosh", "atanh", "erf", "sigmoid")
)

silu = _of_floats("silu", lambda x: x * te.sigmoid(x))
softplus = _of_floats("softplus", lambda x: te.max(x, 0.0) + te.log1p(te.exp(-te.abs(x))))
gelu = _of_floats("gelu", lambda x: 0.5 * x * (1.0 + te.erf(x * math.sqrt(0.5))))
gelu_tanh = _of_floats(
    "gelu_tanh", lambda x: 0.5 * x * (1.0 + te.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
)


def cast(x: AnyTensor, dtype: str) -> AnyTensor:
    """`x` as `dtype`. A float becomes an integer by truncation, and saturates."""
    return x if x.dtype == dtype else convert(x, dtype=dtype)


def widen(x: AnyTensor) -> AnyTensor:
    """`x` in the type that it is summed in."""
    return cast(x, computed_in(x.dtype))


def relu(x: AnyTensor) -> AnyTensor:
    return maximum(x, 0)


def clip(x: AnyTensor, low: AnyTensor = None, high: AnyTensor = None) -> AnyTensor:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)
