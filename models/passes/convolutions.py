"""Which 3 x 3 convolutions use Winograd's method. It saves multiplications, but its weights are larger."""

from __future__ import annotations

from loopwright.models.graph import Node
from loopwright.models.operators.windows import convolution
from loopwright.models.operators.winograd import SIDES, TAPS, transform_filters, transforms, winograd
from loopwright.models.passes.rewriting import Replacement, Rewriter

#: The multiply-adds that a few cores do while one float32 weight comes from memory.
_FETCH = 20
#: The small transforms run at about half the speed of the large product.
_TRANSFORM = 2
#: The gain that is worth more memory and a longer build.
_LEAST_GAIN = 1.3
_LIKELY_SIDE = 56


def use_winograd(graph: Rewriter, node: Node) -> Replacement:
    if node.operator is not convolution or node.attributes["groups"] != 1:
        return None
    (x, weights), window = node.operands, node.attributes["window"]
    if (window.extents, window.strides, window.dilations) != ((TAPS, TAPS), (1, 1), (1, 1)) or weights.data is None:
        return None
    if not x.dtype == weights.dtype == node.attributes["dtype"] == "float32":
        return None
    height, width = (each if isinstance(each, int) else _LIKELY_SIDE for each in window.positions(x.shape[1:-1]))
    channels, filters = weights.data.shape[2:]

    def cost(side: int) -> int:
        points, tiles = side + TAPS - 1, -(-height // side) * -(-width // side)
        transforming = tiles * points * (side + points) * (channels * points + filters * side)
        return int(points**2 * channels * filters * (tiles + _FETCH) + _TRANSFORM * transforming)

    side = min(SIDES, key=cost)
    if cost(side) * _LEAST_GAIN >= TAPS**2 * channels * filters * (height * width + _FETCH):
        return None
    inward, _, outward = (matrix.astype(x.dtype) for matrix in transforms(side))
    return winograd(x, graph.constant(transform_filters(weights.data, side)), inward, outward, window=window)
