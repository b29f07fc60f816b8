"""The meaning of the data operators, in micro-ops: floors, total division, shifts, saturation and narrow floats.

An integer's bounds follow it through casts and operators, so that a sum of bytes divides by a multiplication.
"""

from __future__ import annotations

from loopwright.backends.microops.floats import next_bfloat16, to_float, widen
from loopwright.backends.microops.nodes import HIGHEST, Node, Op
from loopwright.backends.microops.powers import find_power, integer_power
from loopwright.backends.microops.values import Graph
from loopwright.ir.arith.intervals import Interval, bound_binary
from loopwright.ir.dtypes import BITS, computed_in, integer_limits, integer_type, is_float, is_integer, is_signed, wrap
from loopwright.ir.expr import BIT_COUNTS, MATH_FUNCTIONS

DIRECT = {
    "+": Op.ADD,
    "-": Op.SUBTRACT,
    "*": Op.MULTIPLY,
    "/": Op.DIVIDE,
    "min": Op.MINIMUM,
    "max": Op.MAXIMUM,
    "&": Op.AND,
    "|": Op.OR,
    "^": Op.XOR,
    "<": Op.LESS,
    "<=": Op.LESS_EQUAL,
    "==": Op.EQUAL,
    "!=": Op.NOT_EQUAL,
}
_MIRRORED = {">": Op.LESS, ">=": Op.LESS_EQUAL}


#: The types all of whose values a node's bounds can hold.
_BOUNDED = {dtype: limits for dtype in BITS if is_integer(dtype) and (limits := integer_limits(dtype))[1] <= HIGHEST}


def _bounds(node: Node) -> Interval:
    low, high = _BOUNDED[node.dtype]
    return max(low, node.low), min(high, node.high)


def _bounded(node: Node, bounds: Interval | None) -> Node:
    """Record the `bounds` of the exact result, unless it may have wrapped."""
    low, high = _BOUNDED[node.dtype]
    return node.within(*bounds) if bounds is not None and low <= bounds[0] and bounds[1] <= high else node


def apply_binary(graph: Graph, op: str, a: Node, b: Node) -> Node:
    if (wide := computed_in(a.dtype)) != a.dtype:  # Rounding twice still gives the correctly rounded result.
        result = _binary(graph, op, cast(graph, a, wide), cast(graph, b, wide))
        return result if result.dtype == "bool" else to_float(graph, result, a.dtype)
    result = _binary(graph, op, a, b)
    if result.dtype not in _BOUNDED:
        return result
    low, high = _bounds(_bounded(result, bound_binary(op, _bounds(a), _bounds(b))))
    # LLVM would fold it too, but not where it reaches a parallel loop's body as an argument.
    return graph.like(low, result) if a.op is b.op is Op.CONSTANT and low == high else result


def multiply_add(graph: Graph, a: Node, b: Node, c: Node, negates_product: bool, negates_c: bool = False) -> Node:
    lanes = max(a.lanes, b.lanes, c.lanes)
    operands = tuple(graph.splat(each, lanes) for each in (a, b, c))
    return graph.pure(Op.MULTIPLY_ADD, c.dtype, lanes, operands, (negates_product, False, negates_c))


def _binary(graph: Graph, op: str, a: Node, b: Node) -> Node:
    if op in DIRECT:
        return graph.binary(DIRECT[op], a, b)
    if op in _MIRRORED:
        return graph.binary(_MIRRORED[op], b, a)
    if op in ("and", "or"):
        return graph.both(a, b) if op == "and" else graph.either(a, b)
    if op in ("<<", ">>"):
        return _shift(graph, op, a, b)
    if is_float(a.dtype):
        wide = _divide_floats(graph, graph.convert(a, "float64"), graph.convert(b, "float64"))
        return graph.convert(wide[op == "%"], a.dtype)
    return divide(graph, a, b, op in ("//", "%"))[op in ("%", "truncmod")]


def apply_call(graph: Graph, op: str, arguments: list[Node], dtype: str = "") -> Node:
    """`dtype` is the result's type, for the functions whose operands do not give it."""
    value = arguments[0]
    if op == "reinterpret":
        return graph.reinterpret(value, dtype)
    if op in BIT_COUNTS:
        count = graph.pure(Op.MATH, value.dtype, value.lanes, (value,), op)
        return graph.convert(count, dtype).within(0, BITS[value.dtype])
    if op == "pow" and not is_float(value.dtype):
        is_two = value.low == value.high == 2
        return _shift(graph, "<<", graph.like(1, value), arguments[1]) if is_two else integer_power(graph, *arguments)
    if op == "nextafter" and value.dtype == "bfloat16":
        return next_bfloat16(graph, apply_call(graph, op, [widen(graph, argument) for argument in arguments]))
    if (wide := computed_in(value.dtype)) != value.dtype and op != "nextafter":
        result = apply_call(graph, op, [cast(graph, argument, wide) for argument in arguments])
        return result if result.dtype == "bool" else to_float(graph, result, value.dtype)
    is_fixed_power = op == "pow" and arguments[1].op is Op.CONSTANT and type(arguments[1].argument) is not tuple
    if is_fixed_power and (power := find_power(graph, value, arguments[1].argument)) is not None:
        return power
    if op in MATH_FUNCTIONS:
        lanes = max(argument.lanes for argument in arguments)
        return graph.pure(Op.MATH, value.dtype, lanes, tuple(graph.splat(each, lanes) for each in arguments), op)
    if op == "isnan":
        return graph.binary(Op.NOT_EQUAL, value, value)
    if op in ("not", "~"):
        if value.dtype == "bool":
            return graph.opposite(value)
        return graph.binary(Op.XOR, value, graph.like(wrap(-1, value.dtype), value))
    assert op in ("neg", "abs"), op
    if is_float(value.dtype):
        return graph.unary(Op.NEGATE if op == "neg" else Op.ABSOLUTE, value)
    negated = graph.binary(Op.SUBTRACT, graph.like(0, value), value)
    if op == "neg":
        return negated
    return graph.binary(Op.MAXIMUM, value, negated) if is_signed(value.dtype) else value


def cast(graph: Graph, value: Node, dtype: str) -> Node:
    if value.dtype == dtype:
        return value
    if computed_in(value.dtype) != value.dtype:
        return cast(graph, widen(graph, value), dtype)
    if dtype == "bool":
        return graph.binary(Op.NOT_EQUAL, value, graph.like(0.0 if is_float(value.dtype) else 0, value))
    if is_float(dtype):
        return to_float(graph, value, dtype)
    if is_float(value.dtype):
        return _saturate(graph, value, dtype)
    result = graph.convert(value, dtype)
    return _bounded(result, _bounds(value)) if dtype in _BOUNDED and value.dtype in _BOUNDED else result


def _saturate(graph: Graph, value: Node, dtype: str) -> Node:
    low, high = integer_limits(dtype)
    if BITS[dtype] < 32:  # The limits are exact as floats, and x86 has each of these two choices as one instruction.
        if low:
            value = graph.select(graph.binary(Op.EQUAL, value, value), value, graph.like(0.0, value))
        least, most = graph.like(low, value), graph.like(high, value)
        value = graph.select(graph.binary(Op.LESS, least, value), value, least)
        value = graph.select(graph.binary(Op.LESS, value, most), value, most)
        return graph.convert(graph.convert(value, "int32"), dtype)
    result = graph.convert(value, dtype)
    for op, operands, replacement in (
        (Op.LESS_EQUAL, (value, graph.like(float(low), value)), low),
        (Op.LESS_EQUAL, (graph.like(float(high + 1), value), value), high),
        (Op.NOT_EQUAL, (value, value), 0),
    ):
        result = graph.select(graph.binary(op, *operands), graph.like(replacement, result), result)
    return result


def _shift(graph: Graph, op: str, value: Node, count: Node) -> Node:
    bits = BITS[value.dtype]
    micro_op = Op.SHIFT_LEFT if op == "<<" else Op.SHIFT_RIGHT
    if count.low >= 0 and count.high < bits:
        return graph.binary(micro_op, value, count)
    fits = graph.binary(Op.EQUAL, graph.binary(Op.AND, count, graph.like(bits - 1, count)), count)
    if op == ">>" and is_signed(value.dtype):
        return graph.binary(micro_op, value, graph.select(fits, count, graph.like(bits - 1, count)))
    return graph.select(fits, graph.binary(micro_op, value, count), graph.like(0, value))


def divide(graph: Graph, a: Node, b: Node, floors: bool = True) -> tuple[Node, Node]:
    """The integer quotient and remainder, both 0 for a divisor of 0."""
    signed = is_signed(a.dtype)
    if b.low == b.high > 0 and b.low & (b.low - 1) == 0 and (floors or not signed):
        shift = graph.like(b.low.bit_length() - 1, b)
        return graph.binary(Op.SHIFT_RIGHT, a, shift), graph.binary(Op.AND, a, graph.like(b.low - 1, b))
    if b.op is Op.CONSTANT and 0 < b.low == b.high < HIGHEST and a.dtype in _BOUNDED and (floors or _bounds(a)[0] >= 0):
        quotient = graph.splat(_divide_by_constant(graph, a, b.low), max(a.lanes, b.lanes))
        return quotient, graph.binary(Op.SUBTRACT, a, graph.binary(Op.MULTIPLY, quotient, b))
    zero, one = graph.like(0, b), graph.like(1, b)
    is_zero = graph.false if b.low > 0 else graph.binary(Op.EQUAL, b, zero)
    is_minus_one = graph.binary(Op.EQUAL, b, graph.like(-1, b)) if signed and b.low < 0 else graph.false
    divisor = graph.select(graph.either(is_zero, is_minus_one), one, b)
    if signed and a.low >= 0 and b.low >= 0:
        quotient, remainder = _divide_naturals(graph, a, divisor)
    else:
        quotient, remainder = graph.binary(Op.DIVIDE, a, divisor), graph.binary(Op.REMAINDER, a, divisor)
        if signed and floors:
            differs = graph.binary(Op.LESS, graph.binary(Op.XOR, remainder, divisor), zero)
            is_short = graph.both(differs, graph.binary(Op.NOT_EQUAL, remainder, zero))
            quotient = graph.select(is_short, graph.binary(Op.SUBTRACT, quotient, one), quotient)
            remainder = graph.select(is_short, graph.binary(Op.ADD, remainder, divisor), remainder)
    quotient = graph.select(is_minus_one, graph.binary(Op.SUBTRACT, zero, a), quotient)
    return graph.select(is_zero, zero, quotient), remainder


def _divide_by_constant(graph: Graph, a: Node, divisor: int) -> Node:
    """The floor. It is one product and a shift where the dividend is so small that the product fits."""
    (low, high), bits = _bounds(a), BITS[a.dtype]
    unsigned, sign = integer_type(bits, signed=False), None
    if low < 0:  # The floor of a / b is ~(~a / b).
        sign = graph.binary(Op.SHIFT_RIGHT, a, graph.like(bits - 1, a))
        a, high = graph.binary(Op.XOR, a, sign), max(high, ~low)
    natural = graph.convert(a, unsigned)
    shift = next((shift for shift in range(bits) if -(1 << shift) % divisor * high < 1 << shift), None)
    if shift is not None and (multiplier := -(-(1 << shift) // divisor)) * high < 1 << bits:
        scaled = graph.binary(Op.MULTIPLY, natural, graph.like(multiplier, natural))
        quotient = graph.binary(Op.SHIFT_RIGHT, scaled, graph.like(shift, natural))
    else:
        quotient = graph.binary(Op.DIVIDE, natural, graph.like(divisor, natural))
    quotient = graph.convert(quotient, a.dtype)
    return quotient if sign is None else graph.binary(Op.XOR, quotient, sign)


def _divide_naturals(graph: Graph, a: Node, b: Node) -> tuple[Node, Node]:
    """Unsigned division, as a multiplication where a run-time divisor outlives the dividend."""
    dtype, unsigned = a.dtype, integer_type(BITS[a.dtype], signed=False)
    outlives = dtype == "int64" and a.lanes == b.lanes == 1 and b.region.depth < a.region.depth
    a, divisor = graph.convert(a, unsigned), graph.convert(b, unsigned)
    if outlives:  # The reciprocal is prepared where the divisor is. The estimate may be one short.
        reciprocal = graph.binary(Op.DIVIDE, graph.like(2**64 - 1, divisor), divisor)
        quotient = graph.binary(Op.MULTIPLY_HIGH, a, reciprocal)
        rest = graph.binary(Op.SUBTRACT, a, graph.binary(Op.MULTIPLY, quotient, divisor))
        quotient = graph.binary(Op.ADD, quotient, graph.convert(graph.binary(Op.LESS_EQUAL, divisor, rest), unsigned))
    else:
        quotient = graph.binary(Op.DIVIDE, a, divisor)
    remainder = graph.binary(Op.SUBTRACT, a, graph.binary(Op.MULTIPLY, quotient, divisor))
    return graph.convert(quotient, dtype), graph.convert(remainder, dtype)


def _divide_floats(graph: Graph, a: Node, b: Node) -> tuple[Node, Node]:
    """As NumPy does: from the exact remainder, so that a rounded `a / b` cannot land on the wrong whole number."""
    zero, half, one = (graph.constant(value, a.dtype) for value in (0.0, 0.5, 1.0))
    remainder, ratio = apply_call(graph, "fmod", [a, b]), graph.binary(Op.DIVIDE, a, b)
    quotient = graph.binary(Op.DIVIDE, graph.binary(Op.SUBTRACT, a, remainder), b)
    differs = graph.binary(Op.XOR, graph.binary(Op.LESS, b, zero), graph.binary(Op.LESS, remainder, zero))
    is_short = graph.both(differs, graph.binary(Op.NOT_EQUAL, remainder, zero))
    quotient = graph.select(is_short, graph.binary(Op.SUBTRACT, quotient, one), quotient)
    whole = apply_call(graph, "floor", [quotient])
    rounds_up = graph.binary(Op.LESS, half, graph.binary(Op.SUBTRACT, quotient, whole))
    quotient = graph.select(rounds_up, graph.binary(Op.ADD, whole, one), whole)
    remainder = graph.select(is_short, graph.binary(Op.ADD, remainder, b), remainder)
    # A zero has the sign of the exact ratio as a quotient, and that of the divisor as a remainder.
    quotient = graph.select(graph.binary(Op.EQUAL, quotient, zero), graph.binary(Op.MULTIPLY, ratio, zero), quotient)
    signed_zero = graph.select(graph.binary(Op.LESS, b, zero), graph.constant(-0.0, a.dtype), zero)
    remainder = graph.select(graph.binary(Op.EQUAL, remainder, zero), signed_zero, remainder)
    return graph.select(graph.binary(Op.EQUAL, b, zero), ratio, quotient), remainder
