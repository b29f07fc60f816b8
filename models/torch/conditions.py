"""The conditions on sizes that an exported graph was traced under. At other sizes, the module may act otherwise."""

from __future__ import annotations

import ast
import functools
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from loopwright.models.errors import ModelError
from loopwright.models.sizes import LARGEST_SIZE
from loopwright.models.torch.symbols import symbols_in

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod, ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.And: operator.and_, ast.Or: operator.or_,
}  # fmt: skip


def find_conditions(program: ExportedProgram) -> list[Any]:
    """As SymPy relations. PyTorch traces for sizes of 2 or more, and lets the graph take 0 and 1 as well."""
    examples = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    shapes: list[Any] = [x.shape for x in examples.values() if isinstance(x, torch.Tensor)]
    if not (sizes := [size for shape in shapes for size in shape if symbols_in(size)]):
        return []
    environment = sizes[0].node.shape_env
    guards = [guard.expr for guard in environment.guards]
    guards += _saved_guards(program, examples, is_needed=not guards)
    simple = dict.fromkeys(map(environment.simplify, guards))
    return [*(x for x in simple if x.free_symbols and not _only_excludes_small_sizes(x)), *_ranges(program)]


def _ranges(program: ExportedProgram) -> Iterator[Any]:
    for size, limits in program.range_constraints.items():
        if limits.lower.is_Integer and limits.lower > 2:
            yield size >= limits.lower
        if limits.upper.is_Integer and limits.upper < LARGEST_SIZE:
            yield size <= limits.upper


def _only_excludes_small_sizes(guard: Any) -> bool:
    if not (guard.is_Relational and guard.rel_op == "!=" and guard.rhs in (0, 1) and guard.lhs.is_polynomial()):
        return False
    return all(factor > 0 for factor in guard.lhs.as_coefficients_dict().values())


def _saved_guards(program: ExportedProgram, examples: Mapping[str, Any], is_needed: bool) -> Iterator[Any]:
    """A program that was loaded from a file has its guards only as Python text, which we read but do not run."""
    for text in (text for text in program._guards_code if ".size()" in text):
        try:
            held = _evaluate(ast.parse(text, mode="eval").body, examples)
        except (LookupError, SyntaxError):
            if is_needed:
                raise ModelError(f"the program's condition {text} is not supported") from None
            continue
        if isinstance(held, torch.SymBool):
            yield held.node.expr


def _evaluate(node: ast.expr, examples: Mapping[str, Any]) -> Any:
    inner = functools.partial(_evaluate, examples=examples)
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -inner(operand)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)](inner(left), inner(right))
        case ast.BoolOp(join, parts):
            return functools.reduce(_OPERATORS[type(join)], map(inner, parts))
        case ast.Call(ast.Name("min" | "max" as name), parts):
            return functools.reduce(torch.sym_min if name == "min" else torch.sym_max, map(inner, parts))
        case ast.Subscript(ast.Call(ast.Attribute(source, "size")), ast.Constant(int(axis))):
            path = re.findall(r"\w+", ast.unparse(source))[1:]  # L['cache'][0] is the input cache_0.
            return examples["_".join(path).lower()].shape[axis]
    raise LookupError(node)
