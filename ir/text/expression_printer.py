"""Prints expressions and constants as TVMScript, and gives variables and buffers identifiers that do not clash."""

from __future__ import annotations

import contextlib
import json
import keyword
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from loopwright.ir.dtypes import is_float
from loopwright.ir.expr import COMPARISONS, Binary, Buffer, Call, Cast, Const, Expr, Load, Select, Var
from loopwright.ir.limits import MAX_WRITTEN_DEPTH
from loopwright.ir.operators import plain, round_float
from loopwright.ir.visit import expr_depth, fold_expr, tree_size, walk_expr

_RESERVED = frozenset({*keyword.kwlist, "T", "range", "__debug__"})
_NOT, _COMPARISON, _UNARY, _ATOM = 3, 4, 11, 12
_PRECEDENCE = {
    **{"or": 1, "and": 2, "|": 5, "^": 6, "&": 7, "<<": 8, ">>": 8, "+": 9, "-": 9},
    **dict.fromkeys(COMPARISONS, _COMPARISON),
    **dict.fromkeys(("*", "/", "//", "%"), 10),
}
_PREFIXES = {"neg": ("-", _UNARY), "~": ("~", _UNARY), "not": ("not ", _NOT)}

#: A literal such as T.float32(-1.0) nests in the text, and not in the expression.
_MAX_WHOLE_DEPTH = MAX_WRITTEN_DEPTH - 2
#: An expression is written whole up to this many nodes, and beyond that while writing multiplies them by no more.
_SMALL, _MAX_GROWTH = 2000, 10
_MAX_PART_DEPTH = 16

#: A text, and how tightly its outermost operator binds.
_Text = tuple[str, int]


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
        self.identifiers: dict[Var | Buffer, str] = {}
        self._visible: dict[str, None] = {}
        self._buffers: dict[str, None] = {}
        #: For a name, how many of its first suffixes are taken for good.
        self._taken: dict[str, int] = {}

    def __getitem__(self, item: Var | Buffer) -> str:
        """The identifier of `item`. In a fragment of a program, a first use stands for the definition."""
        return self.identifiers.get(item) or self.define(item, is_lasting=True)

    def define(self, item: Var | Buffer, is_lasting: bool = False) -> str:
        base = identifier(item.name)
        suffix = self._taken.get(base, 0)
        while (name := f"{base}_{suffix}" if suffix else base) in self._buffers or name in self._visible:
            if name in self._buffers and suffix == self._taken.get(base, 0):
                self._taken[base] = suffix + 1
            suffix += 1
        (self._buffers if is_lasting or isinstance(item, Buffer) else self._visible)[name] = None
        if isinstance(item, Buffer) and name != item.name:
            self.renamed[name] = item.name
        self.identifiers[item] = name
        return name

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        count = len(self._visible)
        yield
        while len(self._visible) > count:
            self._visible.popitem()


def format_expr(expr: Expr, names: Names, emit: Callable[[str], None] | None = None) -> str:
    """`format_tree` for any expression."""
    return format_tree(plain(expr), names, emit)


def format_tree(expr: Expr, names: Names, emit: Callable[[str], None] | None = None) -> str:
    """The text of an expression without normal forms.

    If it is too deep or too repetitive to write whole, `emit` first gets lines that name its parts. `T.meta_var` is no
    let: the parser puts the part itself wherever the name stands, so a guarded load stays guarded.
    """
    if not expr.operands:
        return _format_node(expr, (), names)[0]
    if emit is None or _can_write_whole(expr):
        return fold_expr(expr, lambda node, operands: _format_node(node, operands, names))[0]
    uses = Counter(operand for node in walk_expr(expr) for operand in node.operands)
    done: dict[Expr, tuple[_Text, int]] = {}

    def write(node: Expr, operands: Sequence[tuple[_Text, int]]) -> tuple[_Text, int]:
        if node not in done:
            text = _format_node(node, [text for text, _ in operands], names)
            depth = 1 + max((depth for _, depth in operands), default=0)
            if operands and node is not expr and (uses[node] > 1 or depth >= _MAX_PART_DEPTH):
                name = names.define(Var("part"), is_lasting=True)
                emit(f"{name} = T.meta_var({text[0]})")
                text, depth = (name, _ATOM), 1
            done[node] = text, depth
        return done[node]

    return fold_expr(expr, write)[0][0]


def _can_write_whole(expr: Expr) -> bool:
    level, count = [expr], 1
    for _ in range(_MAX_WHOLE_DEPTH):
        if not (level := [operand for node in level for operand in node.operands]):
            return True
        if (count := count + len(level)) > _SMALL:
            different = sum(1 for _ in walk_expr(expr))
            return expr_depth(expr) <= _MAX_WHOLE_DEPTH and tree_size(expr) <= _MAX_GROWTH * different
    return False


def _format_node(expr: Expr, operands: Sequence[_Text], names: Names) -> _Text:
    match expr:
        case Var():
            return names[expr], _ATOM
        case Const():
            return str(expr.value) if expr.dtype == "int32" else _format_typed(expr), _ATOM
        case Load():
            return f"{names[expr.buffer]}[{_format_list(operands) or '()'}]", _ATOM
        case Binary() if expr.op in _PRECEDENCE:
            precedence = _PRECEDENCE[expr.op]
            # The parser would fold two bare numbers.
            if isinstance(expr.a, Const) and isinstance(expr.b, Const):
                left = _format_typed(expr.a)
            else:
                left = _enclosed(operands[0], precedence + (precedence == _COMPARISON))
            return f"{left} {expr.op} {_enclosed(operands[1], precedence + 1)}", precedence
        case Call(args=(value,)) if expr.op in _PREFIXES:
            prefix, precedence = _PREFIXES[expr.op]
            operand = _format_typed(value) if isinstance(value, Const) else _enclosed(operands[0], _UNARY)
            return prefix + operand, precedence
        case Call(op="reinterpret"):
            return f'T.reinterpret("{expr.dtype}", {operands[0][0]})', _ATOM
        case Binary() | Call():
            return f"T.{expr.op}({_format_list(operands)})", _ATOM
        case Cast():
            return f'T.Cast("{expr.dtype}", {operands[0][0]})', _ATOM
        case Select():
            return f"T.{'if_then_else' if expr.lazy else 'Select'}({_format_list(operands)})", _ATOM
    raise AssertionError(f"cannot print a {type(expr).__name__}")


def _enclosed(text: _Text, tightness: int) -> str:
    """The text, in parentheses if it binds less tightly than `tightness`."""
    return f"({text[0]})" if text[1] < tightness else text[0]


def _format_list(texts: Sequence[_Text]) -> str:
    return ", ".join([text for text, _ in texts])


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
