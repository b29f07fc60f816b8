"""Sizes that an exporter works out in floats, as in `floor(height * 0.5)` or `ceil(width / 7)`.

They become integer arithmetic again where that gives exactly the same numbers.
"""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from loopwright.ir.dtypes import TYPES, is_float
from loopwright.models import operators as ops
from loopwright.models.graph import Tensor
from loopwright.models.onnx.nodes import OnnxNode, is_usually_negative
from loopwright.models.operators.copies import concatenated
from loopwright.models.operators.elementwise import convert
from loopwright.models.operators.views import reshaped, sliced
from loopwright.models.sizes import Extent

#: A constant with a larger denominator, such as 0.7, stands for a number that it is not equal to.
_FINEST = 256
#: Shapes are short, and so are the formulas for them.
_MOST_ELEMENTS, _DEEPEST = 8, 12
_MOVING = (reshaped, sliced, concatenated)


class _Inexact(Exception):
    """The floats may be rounded in a way that integers do not follow, or they are no sizes at all."""


@attrs.frozen
class _Ratio:
    """`bounded` are the numerators on the way to it, which a float must hold exactly."""

    numerator: Extent
    denominator: int = 1
    bounded: tuple[Extent, ...] = ()

    def combined(self, other: _Ratio, name: str) -> _Ratio:
        """A quotient that is rounded still has the right floor and ceiling, but nothing else may be made of it."""
        (a, b), (c, d) = (self.numerator, self.denominator), (other.numerator, other.denominator)
        if b & (b - 1) or d & (d - 1):
            raise _Inexact
        if name == "divide" and isinstance(c, int) and c > 0:
            top, bottom = a * d, b * c
        elif name in ("add", "subtract", "multiply"):
            top, bottom = {"add": a * d + c * b, "subtract": a * d - c * b, "multiply": a * c}[name], b * d
        else:
            raise _Inexact
        return _Ratio(top, bottom, (*self.bounded, *other.bounded, a, c))

    def whole(self, is_ceiling: bool = False) -> _Ratio:
        lift = (self.denominator - 1) * is_ceiling
        return _Ratio((self.numerator + lift) // self.denominator, 1, (*self.bounded, self.numerator))


def find_sizes(node: OnnxNode, x: Tensor) -> list[Extent] | None:
    """The elements of the floats `x` without their fractions, if they are such sizes. They must stay positive."""
    try:
        ratios = [each.whole() for each in _ratios_in(x, _DEEPEST).flat]
    except _Inexact:
        return None
    limit = 2 ** TYPES["float32"].fraction_bits
    bounded = [extent for ratio in ratios for extent in ratio.bounded]
    if any(is_usually_negative(extent) or (isinstance(extent, int) and extent > limit) for extent in bounded):
        return None
    for extent in bounded:
        node.require(extent)
        node.require(limit - extent)
    return [ratio.numerator for ratio in ratios]


def _ratios_in(x: Tensor, depth: int) -> Any:
    if not all(isinstance(extent, int) and extent <= _MOST_ELEMENTS for extent in x.shape) or x.ndim > 1:
        raise _Inexact
    if is_float(x.dtype) and x.dtype not in ("float32", "float64"):
        raise _Inexact
    if x.data is not None:
        return _mapped(_ratio_of, x.data.astype(object))
    if x.node is None or not depth or not is_float(x.dtype):
        raise _Inexact
    operator, operands = x.node.operator, [_ratios_in(each, depth - 1) for each in x.node.operands]
    if operator in _MOVING and operator.on_arrays and not x.node.sizes:
        return operator.on_arrays(*operands, **x.node.attributes)
    if operator is convert:
        return operands[0]
    if operator in (ops.floor, ops.ceil):
        return _mapped(lambda ratio: ratio.whole(operator is ops.ceil), *operands)
    if len(operands) != 2:
        raise _Inexact
    return _mapped(lambda a, b: a.combined(b, operator.name), *operands)


def _mapped(function: Any, *arrays: Any) -> Any:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _ratio_of(number: Any) -> _Ratio:
    if not isinstance(number, float):
        return _Ratio(number)
    if not (number * _FINEST).is_integer():
        raise _Inexact
    return _Ratio(*number.as_integer_ratio())
