"""Products with quantized weights. A scale that is the same for a whole sum moves behind it, and where the other
operand is quantized too, the integers are multiplied.
"""

from __future__ import annotations

import numpy as np

from loopwright.models.graph import Node, Tensor
from loopwright.models.operators import elementwise as each
from loopwright.models.operators import quantized
from loopwright.models.operators.products import matrix_product
from loopwright.models.operators.views import reshape, reshaped, transposed
from loopwright.models.operators.windows import convolution
from loopwright.models.passes.rewriting import Replacement, Rewriter, made_by
from loopwright.models.sizes import count

#: More products of two differences of bytes could overflow int32.
_MOST_TERMS = 2**31 // 255**2


def transpose_integers(graph: Rewriter, node: Node) -> Replacement:
    """A product then finds the quantized weights right under itself."""
    if node.operator is not transposed or not (inner := made_by(node.operands[0], quantized.dequantized_weights)):
        return None
    blocks = [inner.attributes["blocks"][axis] for axis in node.attributes["order"]]
    operands = (transposed(operand, **node.attributes) for operand in inner.operands)
    return quantized.dequantized_weights(*operands, **{**inner.attributes, "blocks": blocks})


def pack_transposed(graph: Rewriter, node: Node) -> Replacement:
    """A product unpacks two columns from a byte in fewer instructions than two terms of a sum."""
    inner = made_by(node.operands[0], quantized.unpacked) if node.operator is transposed else None
    if inner is None or inner.attributes["bits"] != 4 or (data := inner.operands[0].data) is None:
        return None
    values = np.stack([data, data >> 4], -1).reshape(*data.shape[:-1], -1)[..., : inner.attributes["length"]]
    values = values.transpose(node.attributes["order"])
    packed = graph.constant(quantized.pack_nibbles(values), name=inner.operands[0].name)
    return quantized.unpacked(packed, **{**inner.attributes, "length": values.shape[-1]})


def scale_behind_product(graph: Rewriter, node: Node) -> Replacement:
    """Not for float16 weights, each of which must be rounded to that type."""
    if node.operator not in (matrix_product, convolution) or node.attributes["dtype"] != "float32":
        return None
    x, weights = node.operands
    if not (inner := made_by(weights, quantized.dequantized_weights)) or weights.dtype != "float32":
        return None
    (integers, scale, zero), blocks = inner.operands, inner.attributes["blocks"]
    if blocks[-1] != 1 or count(scale.shape[:-1]) != 1 or count(zero.shape[:-1]) != 1 or _is_one(scale):
        return None
    scale = each.cast(reshape(scale, [-1]), "float32")
    terms = count(weights.shape[:-1]) if node.operator is convolution else weights.shape[-2]
    is_exact = integers.dtype in quantized.BYTES and isinstance(terms, int) and terms <= _MOST_TERMS
    # With groups, sums of floats are faster than those of integers.
    if is_exact and node.attributes.get("groups", 1) == 1 and (found := _find_bytes(x)):
        (values, own_scale, own_zero), zero = found, reshape(zero, [-1])
        if node.operator is convolution:
            total = quantized.integer_convolution(values, integers, own_zero, zero, node.attributes["window"], 1)
        else:
            total = quantized.integer_matmul(values, integers, own_zero, zero)
        return each.multiply(each.cast(total, "float32"), each.multiply(scale, each.cast(own_scale, "float32")))
    if not quantized.is_zero(zero):
        integers = quantized.dequantize(integers, graph.constant(1, "float32"), zero, blocks)
    return each.multiply(node.operator(x, integers, **node.attributes), scale)


def _is_one(scale: Tensor) -> bool:
    return scale.data is not None and bool((scale.data == 1).all())


def _find_bytes(x: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """The bytes that `x` is dequantized from, in its shape, if they have one scale and one zero point."""
    if (node := made_by(x, reshaped, transposed)) and (found := _find_bytes(node.operands[0])):
        return node.operator(found[0], **node.attributes), found[1], found[2]
    if (node := made_by(x, quantized.dequantized)) is None or x.dtype != "float32":
        return None
    values, scale, zero = node.operands
    return (values, scale, zero) if values.dtype in quantized.BYTES and not scale.ndim and not zero.ndim else None


QUANTIZED_RULES = (transpose_integers, pack_transposed, scale_behind_product)
