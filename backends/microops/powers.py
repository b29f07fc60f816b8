"""Powers as products and square roots: those of integers, and those of floats with a small constant exponent.

The latter keep pow's special cases and its 4 ULP.
"""

from __future__ import annotations

import math

from loopwright.backends.microops.nodes import HIGHEST, Node, Op
from loopwright.backends.microops.values import Graph
from loopwright.ir.dtypes import BITS, integer_limits, is_signed

#: Each product or quotient may be off by an ULP, and a square doubles the error so far.
_EXPONENTS = range(-2, 5)
#: For a float32, in float64.
_WIDE_EXPONENTS = range(-64, 65)


def find_power(graph: Graph, base: Node, exponent: float) -> Node | None:
    if exponent == 0:
        return graph.like(1.0, base)
    if exponent in _EXPONENTS:
        return _whole_power(graph, base, int(exponent))
    if exponent in _WIDE_EXPONENTS and BITS[base.dtype] < 64:
        return graph.convert(_whole_power(graph, graph.convert(base, "float64"), int(exponent)), base.dtype)
    if abs(exponent) not in (0.5, 1.5):
        return None
    # To pow, -0 and -inf are not negative.
    size, root = graph.unary(Op.ABSOLUTE, base), graph.pure(Op.MATH, base.dtype, base.lanes, (base,), "sqrt")
    is_lowest = graph.binary(Op.EQUAL, base, graph.like(-math.inf, base))
    root = graph.select(is_lowest, size, graph.unary(Op.ABSOLUTE, root))
    if exponent < 0:
        root = graph.binary(Op.DIVIDE, graph.like(1.0, base), root)
    return root if abs(exponent) < 1 else graph.binary(Op.MULTIPLY if exponent > 0 else Op.DIVIDE, root, size)


def _whole_power(graph: Graph, base: Node, exponent: int) -> Node:
    """The reciprocal comes first, since the power of a large base would overflow where its reciprocal is not yet 0."""
    result = base = graph.binary(Op.DIVIDE, graph.like(1.0, base), base) if exponent < 0 else base
    for bit in bin(abs(exponent))[3:]:
        result = graph.binary(Op.MULTIPLY, result, result)
        if bit == "1":
            result = graph.binary(Op.MULTIPLY, result, base)
    return result


def integer_power(graph: Graph, base: Node, exponent: Node) -> Node:
    """One squaring for each bit that the exponent may have. A negative one leaves only the powers of 1 and -1."""
    if exponent.op is Op.CONSTANT and type(exponent.argument) is not tuple and exponent.argument > 0:
        return _whole_power(graph, base, exponent.argument)
    most = integer_limits(base.dtype)[1]
    if exponent.low >= 0 and exponent.high < HIGHEST:
        most = min(most, exponent.high)
    zero, result, square = graph.like(0, exponent), graph.like(1, base), base
    for bit in range(max(most.bit_length(), 1)):
        is_set = graph.binary(Op.NOT_EQUAL, graph.binary(Op.AND, exponent, graph.like(1 << bit, exponent)), zero)
        result = graph.select(is_set, graph.binary(Op.MULTIPLY, result, square), result)
        square = graph.binary(Op.MULTIPLY, square, square)
    if exponent.low >= 0 or not is_signed(base.dtype):
        return result
    is_unit = graph.either(*(graph.binary(Op.EQUAL, base, graph.like(unit, base)) for unit in (1, -1)))
    return graph.select(graph.either(is_unit, graph.binary(Op.LESS_EQUAL, zero, exponent)), result, zero)
