"""The results of an operator whose operands are known: numbers, or the symbolic sizes that a shape holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from loopwright.backends.build import build
from loopwright.backends.runtime.signature import Array
from loopwright.ir.builders import te
from loopwright.ir.builders.values import Value, as_items
from loopwright.ir.dtypes import is_float
from loopwright.ir.errors import KernelError
from loopwright.ir.expr import Const, is_index
from loopwright.ir.interpreter import interpret
from loopwright.models.errors import ModelError
from loopwright.models.operators.declare import Operator
from loopwright.models.sizes import Assumptions, Size, as_extent, ranges_for

#: The interpreter takes less time than a build for up to this many elements.
_INTERPRETED = 256


def fold(
    operator: Operator,
    arrays: Sequence[Array],
    dtypes: Sequence[str],
    attributes: Mapping[str, Any],
    sizes: Assumptions,
) -> list[Array] | None:
    """None if the results depend on sizes in a way that only a call can work out."""
    is_symbolic = any(array.dtype == object for array in arrays)
    if is_symbolic and operator.on_sizes is not None:
        return _fold_sizes(operator, arrays, dtypes, attributes, sizes)
    with np.errstate(all="ignore"):
        folded = None if operator.on_arrays is None else operator.on_arrays(*arrays, **attributes)
    if folded is not None:
        return [np.array(each, object) if isinstance(each, Size) else np.asarray(each) for each in as_items(folded)]
    return None if is_symbolic else _run(operator, arrays, attributes)


def _fold_sizes(
    operator: Operator,
    arrays: Sequence[Array],
    dtypes: Sequence[str],
    attributes: Mapping[str, Any],
    sizes: Assumptions,
) -> list[Array] | None:
    assert operator.on_sizes is not None
    if any(map(is_float, dtypes)):
        return None
    operands = np.broadcast_arrays(*(array.astype(object) for array in arrays))
    results = []
    for elements in zip(*(operand.flat for operand in operands), strict=True):
        result = operator.on_sizes(*elements, **attributes)
        ranges = ranges_for(*elements, facts=sizes.facts)
        if isinstance(result, Value) and result.dtype == "bool":
            result = ranges.decide(result.expr)
        elif isinstance(result, Value):
            is_size = is_index(result.expr) or isinstance(result.expr, Const)
            result = as_extent(result) if is_size and not is_float(result.dtype) else None
            result = as_extent(ranges.simplify(result.index)) if isinstance(result, Size) else result
        if result is None:
            return None
        results.append(result)
    return [np.array(results, object).reshape(operands[0].shape)]


def _run(operator: Operator, arrays: Sequence[Array], attributes: Mapping[str, Any]) -> list[Array]:
    operands = [te.placeholder(array.shape, array.dtype, f"x{number}") for number, array in enumerate(arrays)]
    results = as_items(operator.formula(*operands, **attributes))
    func, outputs = te.create_prim_func([*operands, *results]), [np.zeros(x.shape, x.dtype) for x in results]
    try:
        if all(array.size <= _INTERPRETED for array in (*arrays, *outputs)):
            interpret(func, *arrays, *outputs)
        else:
            build(func)(*arrays, *outputs)
    except KernelError as error:
        raise ModelError(f"{operator.name} fails on its constant operands: {error}") from None
    return outputs
