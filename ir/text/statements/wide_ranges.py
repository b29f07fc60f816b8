"""Counts the iterations of a range with a step whose int64 bounds may be anywhere in their type.

Index arithmetic is compiled in int64, which cannot hold the distance of such bounds. So their count is data, in uint64.
"""

from __future__ import annotations

from collections.abc import Set

from loopwright.ir.arith.index import Index
from loopwright.ir.expr import Cast, Expr, Var, find_constant
from loopwright.ir.operators import Operand, binary, call, cast, select
from loopwright.ir.visit import free_variables

#: With a step below this, a loop takes over 2 ** 51 iterations to cross half of int64.
_SMALL_STEP = 2**12
#: A size plus a step below this fits int64.
_LARGE_STEP = 2**61


def may_overflow(distance: Index, stride: Index, moderate: Set[Var], may_end_early: bool) -> bool:
    """Whether the count may be wrong as an index. `moderate` are the int64 variables that stay far from the limits."""
    if not distance.terms:
        return abs(distance.constant) >= 2**63 and (bool(stride.terms) or may_end_early)
    if max(abs(distance.constant), abs(stride.constant)) >= _LARGE_STEP:
        return True
    if all(var.dtype != "int64" or var in moderate for var in free_variables(distance.tree("int64"))):
        return False
    has_one_end = list(distance.terms.values()) in ([1], [-1]) and isinstance(next(iter(distance.terms)), Var)
    is_plain = has_one_end and (distance.constant >= 0 or abs(stride.constant) > 1)
    return may_end_early or not is_plain or not has_small_step(stride)


def has_small_step(stride: Index) -> bool:
    return not stride.terms and abs(stride.constant) < _SMALL_STEP


def as_data(value: Expr) -> Expr:
    """An int64 on which arithmetic wraps."""
    return Cast("int64", value)


def count_and_last(start: Expr, stop: Expr, step: Expr) -> tuple[Expr, Expr]:
    """The length of `range(start, stop, step)`, cut off at the highest int64, and its last value if it has any."""
    known = find_constant(step)
    start, stop, step = map(as_data, (start, stop, step))
    size: Operand
    if known is None:
        rises = binary(">", step, 0)
        low, high, size = select(rises, start, stop), select(rises, stop, start), cast("uint64", call("abs", step))
        runs = binary("&", binary("<", low, high), binary("!=", step, 0))
    else:
        low, high, size = (start, stop, known) if known > 0 else (stop, start, -known)
        runs = binary("<", low, high)
    steps = binary("//", binary("-", binary("-", cast("uint64", high), cast("uint64", low)), 1), size)
    count = binary("+", cast("int64", binary("min", steps, 2**63 - 2)), 1)
    return select(runs, count, 0), binary("+", start, binary("*", cast("int64", steps), step))
