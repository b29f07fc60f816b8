"""Conversions to and from a float type. A bfloat16 is the upper half of a float32, and is converted as integers.

So it gives the same bits on every target. The instructions that some CPUs have for it flush subnormals to zero.
"""

from __future__ import annotations

from loopwright.backends.microops.nodes import Node, Op
from loopwright.backends.microops.values import Graph
from loopwright.ir.dtypes import BITS, computed_in, is_float

_HALF, _LOW_BITS = 16, 0xFFFF
_QUIET_NAN = 0x7FC00000
#: The bits of a 64-bit integer that a float64 may have no room for.
_SPARE_BITS = 11


def widen(graph: Graph, value: Node) -> Node:
    """A float that is only stored, in the type that it is computed in."""
    wide = computed_in(value.dtype)
    if value.op is Op.CONSTANT:
        return graph.constant(value.argument, wide, value.lanes)
    if value.dtype != "bfloat16":
        return graph.convert(value, wide)
    bits = graph.convert(graph.reinterpret(value, "uint16"), "uint32")
    return graph.reinterpret(_with(graph, Op.SHIFT_LEFT, bits, _HALF), wide)


def to_float(graph: Graph, value: Node, dtype: str) -> Node:
    """The nearest value of the float type. `value` is of a type that is computed in."""
    if dtype != "bfloat16":  # An integer that a float32 rounds is beyond the range of float16.
        return graph.convert(value if is_float(value.dtype) else graph.convert(value, computed_in(dtype)), dtype)
    if value.dtype == "float32" or BITS[value.dtype] <= _HALF:
        single = graph.convert(value, "float32")
    else:
        single = _to_odd_single(graph, _to_odd_double(graph, value))
    bits = graph.reinterpret(single, "uint32")
    is_odd = _with(graph, Op.AND, _with(graph, Op.SHIFT_RIGHT, bits, _HALF), 1)
    rounded = graph.binary(Op.ADD, _with(graph, Op.ADD, bits, _LOW_BITS // 2), is_odd)
    is_nan = graph.binary(Op.NOT_EQUAL, single, single)
    return _upper_half(graph, graph.select(is_nan, graph.like(_QUIET_NAN, bits), rounded))


def next_bfloat16(graph: Graph, neighbour: Node) -> Node:
    """The next bfloat16 in the direction in which a float32 `neighbour` has left one."""
    bits = graph.reinterpret(neighbour, "uint32")
    goes_outward = _with(graph, Op.EQUAL, _with(graph, Op.AND, bits, _LOW_BITS), 1)
    return _upper_half(graph, graph.select(goes_outward, _with(graph, Op.ADD, bits, _LOW_BITS), bits))


def _to_odd_double(graph: Graph, value: Node) -> Node:
    """An inexact result gets an odd last bit, so that it is no tie when it is rounded again."""
    double = graph.convert(value, "float64")
    if is_float(value.dtype) or BITS[value.dtype] < 64:
        return double
    mask = (1 << _SPARE_BITS) - 1
    spare = _with(graph, Op.AND, value, mask)
    marked = graph.binary(Op.OR, value, _with(graph, Op.ADD, spare, mask))
    odd = graph.binary(Op.XOR, marked, _with(graph, Op.AND, marked, mask))
    is_exact = _with(graph, Op.LESS, graph.unary(Op.ABSOLUTE, double), 2.0 ** (64 - _SPARE_BITS))
    return graph.select(is_exact, double, graph.convert(odd, "float64"))


def _to_odd_single(graph: Graph, double: Node) -> Node:
    single = graph.convert(double, "float32")
    bits, back = graph.reinterpret(single, "uint32"), graph.convert(single, "float64")
    is_beyond = graph.binary(Op.LESS, graph.unary(Op.ABSOLUTE, double), graph.unary(Op.ABSOLUTE, back))
    cut = graph.binary(Op.SUBTRACT, bits, graph.convert(is_beyond, "uint32"))
    is_inexact = graph.convert(graph.binary(Op.NOT_EQUAL, double, back), "uint32")
    return graph.reinterpret(graph.binary(Op.OR, cut, is_inexact), "float32")


def _upper_half(graph: Graph, bits: Node) -> Node:
    return graph.reinterpret(graph.convert(_with(graph, Op.SHIFT_RIGHT, bits, _HALF), "uint16"), "bfloat16")


def _with(graph: Graph, op: Op, value: Node, number: float) -> Node:
    return graph.binary(op, value, graph.like(number, value))
