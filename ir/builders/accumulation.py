"""How ready programs keep their precision: 16-bit floats are widened, summed in float32, and rounded once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from loopwright.ir.builders import te
from loopwright.ir.builders.tensors import Stage, Tensor, TensorBuffer
from loopwright.ir.builders.values import Value
from loopwright.ir.dtypes import computed_in


def widened(value: Value) -> Value:
    """`value` in the type that it is summed in."""
    wide = computed_in(value.dtype)
    return value if wide == value.dtype else value.astype(wide)


def widened_once(tensor: Tensor) -> Tensor:
    """An operand that a contraction reads many times, widened in a stage of its own rather than at each read."""
    if computed_in(tensor.dtype) == tensor.dtype:
        return tensor
    wide: Tensor = te.compute(tensor.shape, lambda *at: widened(tensor(*at)), f"{tensor.name}_wide")
    return wide


def narrowed(value: Value, dtype: str) -> Value:
    """A result for operands of `dtype`, rounded to that if they were widened."""
    return value if computed_in(dtype) == dtype else value.astype(dtype)


def sum_of_products(factors: Sequence[Value], axis: Any, dtype: str | None = None) -> Any:
    """Small integers keep their type and wrap, as in NumPy's products."""
    product = widened(factors[0])
    for factor in factors[1:]:
        product = product * widened(factor)
    return te.sum(product, axis=axis, dtype=dtype or product.dtype)


def compute_as(dtype: str, shape: Any, element: Callable[..., Any], name: str, **options: Any) -> Tensor:
    """The result `name`, with a reduction in the block `name`. If that is wider, the block `name`_cast rounds it."""
    result: Tensor = te.compute(shape, element, name, **options)
    if computed_in(dtype) == dtype:
        return result
    (stage,) = result.buffer.stages
    assert isinstance(stage, Stage)
    wide = TensorBuffer(f"{name}_wide", stage.extents, result.dtype)
    wide.stages.append(attrs.evolve(stage, outputs=(wide,)))
    names = [axis.name for axis in stage.axes]
    cast: Tensor = te.compute(shape, lambda *at: Tensor(wide)(*at).astype(dtype), name, axis_names=names)
    cast.buffer.stages[0] = attrs.evolve(cast.buffer.stages[0], name=f"{name}_cast")
    return cast
