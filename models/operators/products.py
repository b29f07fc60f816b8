"""Matrix products, and attention. 16-bit floats are summed in float32, and the result is rounded once."""

from __future__ import annotations

import math
from typing import Any

from loopwright.ir.builders import te
from loopwright.models.errors import ModelError
from loopwright.models.operators import elementwise as each
from loopwright.models.operators.copies import concat
from loopwright.models.operators.declare import AnyTensor, Kind, broadcast_element, operator, scalar_beside
from loopwright.models.operators.reductions import reduce
from loopwright.models.operators.views import expand, move_axis, ramp, reshape, split, squeeze, unsqueeze
from loopwright.models.sizes import same, shape_of


@operator(Kind.PRODUCT)
def matrix_product(a: te.Tensor, b: te.Tensor, *, dtype: str) -> te.Tensor:
    """The operands are converted to `dtype` as they are read."""
    (*left, rows, depth), (*right, other_depth, columns) = shape_of(a), shape_of(b)
    try:
        k = te.reduce_axis((0, same(depth, other_depth)), "k")
    except ModelError:
        raise ModelError(f"matrices of the shapes {shape_of(a)} and {shape_of(b)} cannot be multiplied") from None

    def element(*at: Any) -> Any:
        *batch, i, j = at
        x, y = broadcast_element(a, (*batch, i, k)), broadcast_element(b, (*batch, k, j))
        return te.sum(_as(x, dtype) * _as(y, dtype), axis=k, dtype=dtype)

    shape = (*each.broadcast_shape(left, right), rows, columns)
    names = [*(f"b{axis}" for axis in range(len(shape) - 2)), "i", "j"]
    result: te.Tensor = te.compute(shape, element, "matmul", axis_names=names)
    return result


def _as(value: Any, dtype: str) -> Any:
    return value if value.dtype == dtype else value.astype(dtype)


def matmul(a: AnyTensor, b: AnyTensor, dtype: str | None = None) -> AnyTensor:
    """As `np.matmul`. With `dtype`, the operands may have any types, and are converted to it and summed in it."""
    if not a.ndim or not b.ndim or (dtype is None and a.dtype != b.dtype):
        raise ModelError(f"matmul cannot multiply {a.dtype}{list(a.shape)} by {b.dtype}{list(b.shape)}")
    left, right = unsqueeze(a, 0) if a.ndim == 1 else a, unsqueeze(b, 1) if b.ndim == 1 else b
    left = left if dtype else each.widen(left)
    result = matrix_product(left, right, dtype=dtype or left.dtype)
    return each.cast(squeeze(result, *[-2] * (a.ndim == 1), *[-1] * (b.ndim == 1)), dtype or a.dtype)


def linear(x: AnyTensor, weight: AnyTensor, bias: AnyTensor = None) -> AnyTensor:
    """`x @ weight.T + bias`."""
    wide = each.widen(x)
    result = matmul(wide, move_axis(weight, 0, -1), wide.dtype)
    return each.cast(result if bias is None else each.add(result, each.cast(bias, wide.dtype)), x.dtype)


def repeat_heads(x: AnyTensor, heads: int) -> AnyTensor:
    """Keys or values of shape [..., groups, tokens, depth], with each group repeated for its share of the `heads`."""
    *batch, groups, tokens, depth = shape_of(x)
    if groups in (1, heads):
        return x
    spread = expand(unsqueeze(x, -3), (*batch, groups, heads // groups, tokens, depth))
    return reshape(spread, (*batch, heads, tokens, depth))


def attention(
    queries: AnyTensor,
    keys: AnyTensor,
    values: AnyTensor,
    mask: AnyTensor = None,
    *,
    scale: float | None = None,
    causal_offset: Any = None,
) -> AnyTensor:
    """Scaled dot-product attention on [..., heads, tokens, depth]. Keys and values may have fewer heads.

    A boolean `mask` says which keys a query may see, and any other is added to the scores. With `causal_offset`, which
    is the length of a cache, query i sees the keys up to i + `causal_offset`. A query that sees no key gives zeros.
    """
    shape = shape_of(queries)
    if queries.ndim > 2 and isinstance(heads := shape[-3], int) and heads > 1:
        keys, values = repeat_heads(keys, heads), repeat_heads(values, heads)
    wide = each.widen(queries)
    if scale is None:
        if not isinstance(shape[-1], int):
            raise ModelError(f"attention needs a scale, since the depth {shape[-1]} of its heads is symbolic")
        scale = 1 / math.sqrt(shape[-1])
    scores = each.multiply(matmul(wide, move_axis(keys, -1, -2), wide.dtype), float(scale))
    if mask is not None and mask.dtype == "bool":
        scores = each.where(mask, scores, -math.inf)
    elif mask is not None:
        scores = each.add(scores, each.cast(mask, scores.dtype))
    if causal_offset is not None:
        one = scalar_beside(scores, 1, "int32")
        last = ramp(scalar_beside(scores, causal_offset, "int32"), one, length=shape[-2])
        positions = ramp(scalar_beside(scores, 0, "int32"), one, length=shape_of(scores)[-1])
        scores = each.where(each.less_equal(positions, unsqueeze(last, 1)), scores, -math.inf)
    top = reduce(scores, "max", -1, keepdims=True)
    weights = each.exp(each.subtract(scores, each.where(each.equal(top, -math.inf), 0, top)))
    total = reduce(weights, "sum", -1, keepdims=True)
    share = each.where(each.equal(total, 0), 0, each.divide(1, total))
    return each.cast(each.multiply(matmul(weights, values, wide.dtype), share), queries.dtype)


def rotary(x: AnyTensor, cos: AnyTensor, sin: AnyTensor, *, is_interleaved: bool = False) -> AnyTensor:
    """Rotate pairs along the last axis: its two halves, or neighbours. `cos` and `sin` have a value for each pair."""
    *others, depth = shape_of(x)
    if is_interleaved:
        first, second = (squeeze(part, -1) for part in split(reshape(x, (*others, depth // 2, 2)), -1, (1, 1)))
    else:
        first, second = split(x, -1, (depth // 2, depth // 2))
    real = each.subtract(each.multiply(first, cos), each.multiply(second, sin))
    imaginary = each.add(each.multiply(second, cos), each.multiply(first, sin))
    if is_interleaved:
        return reshape(concat([unsqueeze(real, -1), unsqueeze(imaginary, -1)], -1), shape_of(x))
    return concat([real, imaginary], -1)
