"""Reads the declarations of program text: buffers, sizes and annotations."""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from loopwright.ir.dtypes import BITS
from loopwright.ir.errors import LimitError, ParseError
from loopwright.ir.expr import Buffer, Const, Expr, Var, find_constant, is_index_type
from loopwright.ir.limits import MAX_FORMULA_DEPTH, MAX_FORMULA_NODES, MAX_RANK
from loopwright.ir.operators import check_dtype
from loopwright.ir.text.expression_parser import ExpressionParser, Value, as_index, as_text
from loopwright.ir.text.intrinsics import describe
from loopwright.ir.text.source import Source, dotted_name
from loopwright.ir.text.views import Alias, Window
from loopwright.ir.visit import expr_depth, loads_in, tree_size

#: In TVM's order. Those after the scope only tell its own compiler where the buffer lies.
BUFFER_OPTIONS = (
    *("dtype", "data", "strides", "elem_offset", "scope", "align", "offset_factor", "layout"),
    *("byte_offset", "buffer_type", "axis_separators", "annotations", "buffer_name"),
)
_SCOPES: dict[str | None, str] = {"alloc_local": "local", "alloc_shared": "shared"}


def find_size_type(parser: ExpressionParser, node: ast.expr) -> str | None:
    """The type of the size that `node` declares, as `T.int32()`, `T.var("int32")` or `TypeVar("n")` do."""
    if not isinstance(node, ast.Call):
        return None
    if (dotted_name(node.func) or "").rpartition(".")[2] == "TypeVar":
        return "int64"
    name = parser.callee(node)
    if name == "var":
        name = parser.evaluate(parser.arguments(node, ("dtype",), ("name",))["dtype"], check_dtype)
    elif name not in BITS or node.args or any(keyword.arg != "is_size_var" for keyword in node.keywords):
        return None
    assert name is not None
    if not is_index_type(name):
        raise parser.source.error(f"a size must be int32 or int64, not {name}", node)
    return name


def read_buffer(parser: ExpressionParser, name: str, node: ast.Call, leading: tuple[str, ...] = ()) -> Buffer:
    """The buffer of a `T.Buffer`, `T.match_buffer` or `T.alloc_buffer` call. `leading` come before the shape."""
    is_raw = parser.callee(node) == "allocate"
    bound = parser.arguments(node, (*leading, "shape"), ("dtype", "scope", "annotations") if is_raw else BUFFER_OPTIONS)
    for option in ("data", "elem_offset", "byte_offset"):
        if option in bound and not _is_free(parser, bound[option]) and parser.evaluate(bound[option]) not in (None, 0):
            raise parser.source.error(f"a buffer's {option} is not supported; pass a view of the array", bound[option])
    buffer = describe_buffer(parser, name, bound)
    return attrs.evolve(buffer, scope=_SCOPES[callee]) if (callee := parser.callee(node)) in _SCOPES else buffer


def _is_free(parser: ExpressionParser, node: ast.expr) -> bool:
    """Whether `node` is a variable for a parameter's offset, which only lets its first element lie anywhere."""
    return parser.defined is None and isinstance(parser.evaluate(node), str | Var)


def describe_buffer(parser: ExpressionParser, name: str, bound: Mapping[str, ast.expr]) -> Buffer:
    """The buffer of a declaration's arguments, by name."""
    for option in ("layout", "buffer_type"):
        if option in bound and parser.evaluate(bound[option]) not in (None, "", "default"):
            raise parser.source.error(
                f"a buffer's {option} is not supported; give its shape and strides", bound[option]
            )
    read_sizes = functools.partial(as_sizes, parser)
    shape = parser.evaluate(bound["shape"], read_sizes)
    if any((find_constant(extent) or 0) < 0 for extent in shape):
        raise parser.source.error(f"{name} has a negative extent", bound["shape"])
    strides = parser.evaluate(bound["strides"], read_sizes) if "strides" in bound else ()
    if strides and len(strides) != len(shape):
        raise parser.source.error(f"{name} has rank {len(shape)}, but {len(strides)} strides", bound["strides"])
    dtype = parser.evaluate(bound["dtype"], check_dtype) if "dtype" in bound else "float32"
    scope = parser.evaluate(bound["scope"], as_text) if "scope" in bound else "global"
    return Buffer(name, shape, dtype, scope or "global", strides or None)


def as_sizes(parser: ExpressionParser, value: Value) -> tuple[Expr, ...]:
    items = () if value is None else value if isinstance(value, tuple) else (value,)
    sizes = tuple(_read_quoted_size(parser, item) if isinstance(item, str) else as_index(item) for item in items)
    check_shape(sizes)
    if loads_in(*sizes):
        raise ParseError("a buffer's shape cannot be read from a buffer")
    return sizes


def check_shape(extents: Sequence[Expr]) -> None:
    """Refuse a shape that is past the limits."""
    if len(extents) > MAX_RANK:
        raise LimitError(f"a buffer may have at most {MAX_RANK} axes")
    for extent in extents:
        if extent.operands and (tree_size(extent) > MAX_FORMULA_NODES or expr_depth(extent) > MAX_FORMULA_DEPTH):
            raise LimitError(
                f"an extent may have at most {MAX_FORMULA_NODES} operators and operands, {MAX_FORMULA_DEPTH} deep"
            )


def _read_quoted_size(parser: ExpressionParser, text: str) -> Expr:
    """A size such as "n * 2". In a signature, its unknown names are new int32 sizes."""
    outer = parser.source
    try:
        parser.source = Source(text.strip())
        match parser.source.body:
            case [ast.Expr(value=node)]:
                if parser.defined is None:
                    _declare_unknown_names(parser, node)
                size: Expr = parser.evaluate(node, as_index)
                return size
        raise ParseError("it is not an expression")
    except ParseError as error:
        raise ParseError(f"in the size {text!r}: {error.cause}") from None
    finally:
        parser.source = outer


def _declare_unknown_names(parser: ExpressionParser, node: ast.expr) -> None:
    callees = {part for call in ast.walk(node) if isinstance(call, ast.Call) for part in ast.walk(call.func)}
    for name in ast.walk(node):
        if isinstance(name, ast.Name) and name not in callees:
            try:
                parser.look_up(name.id)
            except ParseError:
                parser.scope[name.id] = Var(name.id)


def as_annotations(value: Value) -> dict[str, Any]:
    """A dict of plain data, in which a buffer or an expression is its text."""
    if value is not None and not isinstance(value, dict):
        raise ParseError(f"annotations must be a dict, but this is {describe(value)}")
    return {key: _as_plain_data(item) for key, item in (value or {}).items()}


def _as_plain_data(value: Value) -> Any:
    match value:
        case Const():
            return value.value
        case tuple():
            return [_as_plain_data(item) for item in value]
        case dict():
            return as_annotations(value)
        case Buffer() | Window() | Alias():
            return value.name
        case Expr() if tree_size(value) <= MAX_FORMULA_NODES:
            return str(value)
        case None | int() | float() | str():
            return value
    raise ParseError(f"an annotation must be a constant, but this holds {describe(value)}")
