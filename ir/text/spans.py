"""Conversions between the text's (start, stop) and the nodes' (start, extent).

They are structural and undo each other, which is what makes printed text a fixed point of parsing.
"""

from __future__ import annotations

from loopwright.ir.expr import Binary, Const, Expr, find_constant, is_index, is_index_type
from loopwright.ir.operators import as_expr, binary, cast, unify


def as_bound(value: Expr) -> Expr:
    """An integer in a type that a loop variable can have."""
    if is_index_type(value.dtype):
        return value
    return cast("int64" if value.dtype in ("uint32", "uint64") else "int32", value)


def extent_between(start: Expr, stop: Expr) -> Expr:
    """`stop - start`, without the terms that plainly cancel. Data wraps, so there it is 0 if `stop` is lower."""
    if find_constant(start) == 0:
        return stop
    start, stop = unify(start, stop)
    (start_base, start_offset), (stop_base, stop_offset) = _split_offset(start), _split_offset(stop)
    if start_base == stop_base:
        return as_expr(stop_offset - start_offset, start.dtype)
    if isinstance(stop, Binary) and stop.op == "+" and stop.a == start:
        return stop.b
    return binary("-", stop, start if start.is_index and stop.is_index else binary("min", start, stop))


def stop_after(start: Expr, extent: Expr) -> Expr:
    """`start + extent`, without the terms that plainly cancel."""
    if find_constant(start) == 0:
        return extent
    start, extent = unify(start, extent)
    if isinstance(extent, Const):
        base, offset = _split_offset(start)
        offset += extent.value
        if base is None:
            return as_expr(offset, start.dtype)
        return base if offset == 0 else binary("+" if offset > 0 else "-", base, abs(offset))
    if (
        isinstance(extent, Binary)
        and extent.op == "-"
        and extent.b in (start, Binary("min", start, extent.a, start.dtype))
    ):
        return extent.a
    return binary("+", start, extent)


def _split_offset(value: Expr) -> tuple[Expr | None, int]:
    if isinstance(value, Const):
        return None, value.value
    if isinstance(value, Binary) and value.op in ("+", "-") and isinstance(value.b, Const) and is_index(value):
        return value.a, value.b.value if value.op == "+" else -value.b.value
    return value, 0
