"""Keeping the large float32 weights of products and tables in float16. All arithmetic stays in float32."""

from __future__ import annotations

import numpy as np

from loopwright.models.errors import ModelError
from loopwright.models.graph import Node
from loopwright.models.operators.copies import taken
from loopwright.models.operators.elementwise import cast
from loopwright.models.operators.products import matrix_product
from loopwright.models.operators.windows import convolution
from loopwright.models.passes.rewriting import Replacement, Rewriter

_PLACES = {matrix_product: 1, convolution: 1, taken: 0}
_LEAST_ELEMENTS = 4096


def narrow_weights(graph: Rewriter, node: Node) -> Replacement:
    if (place := _PLACES.get(node.operator)) is None:
        return None
    weights, operands = node.operands[place], list(node.operands)
    if weights.data is None or weights.dtype != "float32" or weights.data.size < _LEAST_ELEMENTS:
        return None
    with np.errstate(over="raise", under="ignore"):
        try:
            operands[place] = graph.constant(weights.data, "float16", weights.name)
        except FloatingPointError:
            raise ModelError(f"the weights {weights.name or weights} have values beyond the range of float16") from None
    result = node.operator(*operands, **node.attributes)
    return cast(result, "float32") if node.operator is taken else result
