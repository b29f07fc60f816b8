"""Prints expressions and constants as TVMScript, and gives variables and buffers identifiers that do not clash."""

from __future__ import annotations

import contextlib
import json
import keyword
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping

from loopwright.ir.dtypes import is_float
from loopwright.ir.expr import COMPARISONS, Binary, Buffer, Call, Cast, Const, Expr, Load, Select, Var
from loopwright.ir.operators import plain, round_float

_RESERVED = frozenset({*keyword.kwlist, "T", "range", "__debug__"})
_NOT, _COMPARISON, _UNARY, _ATOM = 3, 4, 11, 12
_PRECEDENCE = {
    **{"or": 1, "and": 2, "|": 5, "^": 6, "&": 7, "<<": 8, ">>": 8, "+": 9, "-": 9},
    **dict.fromkeys(COMPARISONS, _COMPARISON),
    **dict.fromkeys(("*", "/", "//", "%"), 10),
}
_PREFIXES = {"neg": ("-", _UNARY), "~": ("~", _UNARY), "not": ("not ", _NOT)}


def identifier(name: str) -> str:
    """The nearest thing to `name` that Python reads back unchanged as an identifier."""
    if not name.isidentifier() or not unicodedata.is_normalized("NFKC", name):
        name = re.sub(r"[^A-Za-z0-9_]", "_", name)
        name = name if name.isidentifier() else f"v{name}"
    return f"{name}_" if name in _RESERVED else name


class Names:
    """A variable's identifier is unique within its scope, and a buffer's within the function."""

    def __init__(self) -> None:
        #: The names of the buffers whose identifiers differ from them, by identifier.
        self.renamed: dict[str, str] = {}
        self._identifiers: dict[Var | Buffer, str] = {}
        self._visible: set[str] = set()
        self._buffers: set[str] = set()

    def __getitem__(self, item: Var | Buffer) -> str:
        """The identifier of `item`. In a fragment of a program, a first use stands for the definition."""
        return self._identifiers.get(item) or self.define(item, is_lasting=True)

    def define(self, item: Var | Buffer, is_lasting: bool = False) -> str:
        name = base = identifier(item.name)
        suffix = 0
        while name in self._visible or name in self._buffers:
            suffix += 1
            name = f"{base}_{suffix}"
        (self._buffers if is_lasting or isinstance(item, Buffer) else self._visible).add(name)
        if isinstance(item, Buffer) and name != item.name:
            self.renamed[name] = item.name
        self._identifiers[item] = name
        return name

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        visible = set(self._visible)
        yield
        self._visible = visible


def format_expr(expr: Expr, names: Names) -> str:
    """The text of any expression."""
    return format_tree(plain(expr), names)


def format_tree(expr: Expr, names: Names, tightness: int = 0) -> str:
    """The text of a tree without normal forms, in parentheses if it binds less tightly than `tightness`."""
    precedence = _ATOM
    match expr:
        case Var():
            text = names[expr]
        case Const():
            text = str(expr.value) if expr.dtype == "int32" else _format_typed(expr)
        case Load():
            text = f"{names[expr.buffer]}[{_format_list(expr.indices, names) or '()'}]"
        case Binary() if expr.op in _PRECEDENCE:
            precedence = _PRECEDENCE[expr.op]
            # The parser would fold two bare numbers.
            if isinstance(expr.a, Const) and isinstance(expr.b, Const):
                left = _format_typed(expr.a)
            else:
                left = format_tree(expr.a, names, precedence + (precedence == _COMPARISON))
            text = f"{left} {expr.op} {format_tree(expr.b, names, precedence + 1)}"
        case Call(args=(value,)) if expr.op in _PREFIXES:
            prefix, precedence = _PREFIXES[expr.op]
            text = prefix + (_format_typed(value) if isinstance(value, Const) else format_tree(value, names, _UNARY))
        case Binary() | Call():
            text = f"T.{expr.op}({_format_list(expr.operands, names)})"
        case Cast():
            text = f'T.Cast("{expr.dtype}", {format_tree(expr.value, names)})'
        case Select():
            text = f"T.{'if_then_else' if expr.lazy else 'Select'}({_format_list(expr.operands, names)})"
        case _:
            raise AssertionError(f"cannot print a {type(expr).__name__}")
    return f"({text})" if precedence < tightness else text


def _format_list(exprs: tuple[Expr, ...], names: Names) -> str:
    return ", ".join([format_tree(expr, names) for expr in exprs])


def _format_typed(constant: Const) -> str:
    value, dtype = constant.value, constant.dtype
    if not is_float(dtype):
        return f"T.{dtype}({bool(value) if dtype == 'bool' else value})"
    if not math.isfinite(value):
        return f'T.{dtype}("{value}")'
    candidates = (float(f"{value:.{digits}g}") for digits in range(3, 10))
    # TVM refuses a literal beyond the largest finite value, even one that rounds to it.
    is_extreme = math.isinf(round_float(value * 1.001, dtype))
    shortest = next((short for short in candidates if round_float(short, dtype) == value and not is_extreme), value)
    return f"T.{dtype}({float(shortest)!r})"


def format_data(value: object) -> str:
    """The text of a string or of an annotation's value."""
    match value:
        case str():
            return json.dumps(value, ensure_ascii=False) if value.isprintable() else ascii(value)
        case float() if not math.isfinite(value):
            return f'T.float64("{value}")'
        case Mapping():
            return "{" + ", ".join(f"{format_data(key)}: {format_data(item)}" for key, item in value.items()) + "}"
        case list() | tuple():
            return f"[{', '.join(map(format_data, value))}]"
        case Const():
            return format_data(value.value)
    return repr(value)
