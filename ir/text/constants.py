"""What a program may do with strings and lists while it is read. No result can grow without bound."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from typing import Any

from loopwright.ir.errors import LimitError, ParseError
from loopwright.ir.expr import Const
from loopwright.ir.limits import MAX_LIST_LENGTH, MAX_STRING_LENGTH
from loopwright.ir.text.intrinsics import describe

#: The way out for a table that is indexed when the program runs.
USE_A_PARAMETER = "make it a buffer parameter and pass the array as an argument, or fix it with kernel.freeze"

_CONVERSIONS = {ord("r"): repr, ord("s"): str, ord("a"): ascii}


def _plain(value: Any) -> Any:
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value.value if isinstance(value, Const) else value


def is_constant(value: Any) -> bool:
    return (
        value is None
        or isinstance(value, int | float | str)
        or (isinstance(value, tuple) and all(map(is_constant, value)))
    )


def format_constant(value: Any, conversion: int, spec: str) -> str:
    """One field of an f-string."""
    if not is_constant(plain := _plain(value)):
        raise ParseError(f"an f-string is filled in before the program runs, so it cannot show {describe(value)}")
    if re.search(r"\d{4}", spec):
        raise LimitError("a field of an f-string may be at most 999 wide")
    try:
        return format(_CONVERSIONS[conversion](plain) if conversion in _CONVERSIONS else plain, spec)
    except (ValueError, TypeError, OverflowError) as error:
        raise ParseError(f"cannot fill in this f-string: {error}") from None


def join_constants(first: Any, second: Any) -> Any:
    """`first + second`, for a string or a list."""
    if type(first) is not type(second):
        raise ParseError(f"{describe(second)} cannot be added to {describe(first)}")
    if len(first) + len(second) > (limit := MAX_STRING_LENGTH if isinstance(first, str) else MAX_LIST_LENGTH):
        raise LimitError(f"{describe(first)} that is computed may be at most {limit} long")
    return first + second


def slice_constant(owner: Sequence[Any], limits: Sequence[Any]) -> Any:
    if not all(limit is None or isinstance(limit, int) for limit in limits) or limits[2] == 0:
        raise ParseError(f"a slice of {describe(owner)} needs constant limits, and a step that is not 0")
    return owner[slice(*limits)]


def compare_constants(op: ast.cmpop, a: Any, b: Any) -> bool | None:
    """The truth of `==`, `is None`, `in` or their opposites, if Python knows it."""
    if isinstance(op, ast.Is | ast.IsNot) and (a is None or b is None):
        return (a is b) == isinstance(op, ast.Is)
    if not is_constant(a) or not is_constant(b):
        return None
    if isinstance(op, ast.Eq | ast.NotEq):
        return bool(a == b) == isinstance(op, ast.Eq)
    if isinstance(op, ast.In | ast.NotIn) and (isinstance(b, tuple) or (isinstance(a, str) and isinstance(b, str))):
        return (a in b) == isinstance(op, ast.In)
    return None


def check_flat(value: Any) -> Any:
    """`value`, if it may have a name. A named list holds no other, so that none can explode."""
    items = value if isinstance(value, tuple) else (value,)
    if len(items) > MAX_LIST_LENGTH or any(isinstance(item, tuple | dict) for item in items):
        raise ParseError(f"a name cannot stand for a dict, a list of lists, or over {MAX_LIST_LENGTH} items")
    return value
