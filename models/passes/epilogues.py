"""What stands around a product: scales go into its weights or behind it, and a reshape of its rows in front."""

from __future__ import annotations

import numpy as np

from loopwright.ir.dtypes import computed_in, is_float
from loopwright.models.graph import Node, Tensor
from loopwright.models.operators import elementwise as each
from loopwright.models.operators.declare import Kind
from loopwright.models.operators.products import matrix_product
from loopwright.models.operators.views import reshape, reshaped, transposed
from loopwright.models.operators.windows import convolution
from loopwright.models.passes.rewriting import Replacement, Rewriter, made_by
from loopwright.models.sizes import Shape


def scale_weights(graph: Rewriter, node: Node) -> Replacement:
    """A batch norm after a convolution becomes other weights and a bias."""
    if node.operator is not each.multiply or not _is_by_column(scale := node.operands[1], node.operands[0]):
        return None
    x = node.operands[0]
    if not is_float(x.dtype) or computed_in(x.dtype) != x.dtype or scale.data is None or scale.data.size == 1:
        return None
    return _scaled(graph, x, scale) if np.isfinite(scale.data).all() else None


def _scaled(graph: Rewriter, x: Tensor, scale: Tensor) -> Replacement:
    if graph.is_shared(x):
        return None
    if (node := made_by(x, each.add)) and _is_by_column(bias := node.operands[1], node.operands[0]):
        scaled = _scaled(graph, node.operands[0], scale)
        return scaled and each.add(scaled, each.multiply(bias, scale))
    node = made_by(x, convolution, matrix_product)
    if node is None or (weights := node.operands[1]).data is None or weights.dtype != scale.dtype:
        return None
    return node.operator(node.operands[0], each.multiply(weights, reshape(scale, [-1])), **node.attributes)


def scale_afterwards(graph: Rewriter, node: Node) -> Replacement:
    """Attention scales its queries and keys, and divides its weights by their sum. On a result, that costs no pass."""
    if node.operator is not matrix_product or any(
        x.is_constant or x.dtype != node.attributes["dtype"] for x in node.operands
    ):
        return None
    for place, operand in enumerate(node.operands):
        view = made_by(operand, transposed)
        scaled = view.operands[0] if view else operand
        if (product := made_by(scaled, each.multiply)) is None or graph.is_shared(scaled):
            continue
        x, factor = product.operands
        is_softmax = (place, view) == (0, None) and made_by(x, each.exp) and factor.shape == (*x.shape[:-1], 1)
        if is_softmax or (
            factor.data is not None
            and is_float(factor.dtype)
            and not factor.ndim
            and 2**-16 <= abs(factor.data) <= 2**16
        ):
            operands = list(node.operands)
            operands[place] = transposed(x, **view.attributes) if view else x
            return each.multiply(matrix_product(*operands, **node.attributes), factor)
    return None


def reshape_rows_first(graph: Rewriter, node: Node) -> Replacement:
    """Exporters flatten the rows for a matmul and restore them after it, which would part it from its epilogue."""
    if node.operator is not reshaped:
        return None
    x, shape = node.operands[0], node.attributes["shape"]
    return _with_shape(graph, x, shape) if x.ndim > 1 and len(shape) > 1 and shape[-1] == x.shape[-1] else None


def _with_shape(graph: Rewriter, x: Tensor, shape: Shape) -> Replacement:
    if (node := x.node) is None or graph.is_shared(x):
        return None
    first, *others = node.operands
    if node.operator is matrix_product and others[0].ndim == 2:
        return matrix_product(reshape(first, (*shape[:-1], first.shape[-1])), others[0], **node.attributes)
    if node.operator.kind is Kind.ELEMENTWISE and all(_is_by_column(other, first) for other in others):
        inner = _with_shape(graph, first, shape)
        return inner and node.operator(
            inner, *(reshape(other, other.shape[-1:]) for other in others), **node.attributes
        )
    return None


def _is_by_column(constant: Tensor, x: Tensor) -> bool:
    """Whether it is a constant that differs only along the last axis of `x`, and leaves that shape as it is."""
    is_row = set(constant.shape[:-1]) <= {1} and set(constant.shape[-1:]) <= {1, *x.shape[-1:]}
    return constant.is_constant and is_row and constant.ndim <= x.ndim


EPILOGUE_RULES = (scale_weights, scale_afterwards, reshape_rows_first)
