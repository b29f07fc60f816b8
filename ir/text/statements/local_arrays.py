"""Reads `np.zeros` and `np.empty`, with which Numba users make their temporaries."""

from __future__ import annotations

import ast

from loopwright.ir.dtypes import BITS
from loopwright.ir.expr import Buffer, Var
from loopwright.ir.operators import check_dtype, const
from loopwright.ir.stmt import For, Stmt, Store
from loopwright.ir.text.declarations import read_buffer
from loopwright.ir.text.expression_parser import ExpressionParser
from loopwright.ir.text.source import dotted_name
from loopwright.ir.text.spans import as_bound

_MAKERS = {f"{module}.{name}": name for module in ("np", "numpy") for name in ("zeros", "empty")}
PYTHON_TYPES = {"float": "float64", "int": "int64", "bool": "bool", "bool_": "bool"}


def find_array_maker(node: ast.expr) -> str | None:
    """Which of the two functions `node` calls."""
    return _MAKERS.get(dotted_name(node.func) or "") if isinstance(node, ast.Call) else None


def read_local_array(parser: ExpressionParser, name: str, call: ast.Call) -> tuple[Buffer, list[Stmt]]:
    """The temporary, and what must run each time that the call is reached."""
    bound = parser.arguments(call, ("shape",), ("dtype",))
    dtype = "float64"
    if "dtype" in bound:
        spelled = (dotted_name(bound["dtype"]) or "").removeprefix("np.").removeprefix("numpy.")
        dtype = (
            spelled if spelled in BITS else PYTHON_TYPES.get(spelled) or parser.evaluate(bound["dtype"], check_dtype)
        )
    shape = read_buffer(parser, name, ast.copy_location(ast.Call(call.func, [bound["shape"]], []), call)).shape
    buffer = Buffer(name, shape, dtype)
    if find_array_maker(call) == "empty":
        return buffer, []
    point = tuple(Var(f"{name}_{axis}", as_bound(extent).dtype) for axis, extent in enumerate(shape))
    nest: Stmt = Store(buffer, point, const(0, dtype))
    for var, extent in zip(reversed(point), reversed(shape), strict=True):
        nest = For(var, as_bound(extent), nest)
    return buffer, [nest]
