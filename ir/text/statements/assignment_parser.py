"""Reads assignments, to names and to elements, and keeps track of the names that are in scope."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from loopwright.ir import operators
from loopwright.ir.errors import ParseError
from loopwright.ir.expr import TRUE, Buffer, Expr, Load, Var
from loopwright.ir.limits import MAX_STATEMENT_DEPTH
from loopwright.ir.literals import for_a_name
from loopwright.ir.operators import cast, check_dtype, const
from loopwright.ir.stmt import BlockIter, Region, Stmt, Store
from loopwright.ir.text.declarations import find_size_type, read_buffer
from loopwright.ir.text.expression_parser import (
    ExpressionParser,
    Value,
    is_nameable,
)
from loopwright.ir.text.intrinsics import describe, operand
from loopwright.ir.text.source import dotted_name
from loopwright.ir.text.statements.local_arrays import PYTHON_TYPES, find_array_maker, read_local_array
from loopwright.ir.text.statements.scalars import Scalars
from loopwright.ir.text.views import Array
from loopwright.ir.transform.flatten_lets import NESTING_LIMIT, Step
from loopwright.ir.visit import loads_in, walk_expr

_ALLOCATIONS = ("alloc_buffer", "sblock_alloc_buffer", "alloc_local", "alloc_shared", "allocate", "decl_buffer")
_DECLARATIONS = (*_ALLOCATIONS, "Buffer", "match_buffer", "meta_var")
NO_TARGET = "only a name or an element of a buffer, such as A[i], can be assigned"
_UNDEFINED = object()


@attrs.define
class OpenBlock:
    """What is known of a block while its statements are read."""

    iters: list[BlockIter] = attrs.Factory(list)
    bindings: list[Expr] = attrs.Factory(list)
    predicate: Expr = TRUE
    init: Stmt | None = None
    allocations: list[Buffer] = attrs.Factory(list)
    regions: dict[str, list[Region]] = attrs.Factory(dict)
    annotations: dict[str, Any] = attrs.Factory(dict)
    #: The variables that were defined inside it, which its header and its allocations cannot use.
    inner: set[Var] = attrs.Factory(set)
    #: The loops inside it that are being read, and the `break` and `continue` statements so far.
    open_loops: int = 0
    jumps: int = 0


def is_declaration(expressions: ExpressionParser, node: ast.expr) -> bool:
    name = expressions.callee(node) or ""
    is_size = find_size_type(expressions, node) is not None
    return is_size or name in _DECLARATIONS or name.startswith("axis.") or find_array_maker(node) is not None


class AssignmentParser:
    """`names` gives the real names of buffers whose identifiers differ from them."""

    def __init__(self, expressions: ExpressionParser, names: dict[str, str], scalars: Scalars) -> None:
        self._expressions = expressions
        self._evaluate = expressions.evaluate
        self._names = names
        self._scalars = scalars
        self._block = OpenBlock()
        #: The scalars that may keep a value from one instance of a block to the next.
        self._lasting: list[Buffer] = []
        self._depth = 0
        #: The names that the innermost scope has defined, with what each meant before.
        self._shadowed: dict[str, Value] = {}

    @contextlib.contextmanager
    def _nested(self) -> Iterator[None]:
        outer, depth, self._shadowed = self._shadowed, self._depth, {}
        annotated = dict(self._scalars.annotated)
        try:
            yield
        finally:
            for name, value in self._shadowed.items():
                if value is _UNDEFINED:
                    self._expressions.scope.pop(name, None)
                else:
                    self._expressions.scope[name] = value
            self._shadowed, self._depth, self._scalars.annotated = outer, depth, annotated

    def _bind(self, name: str, value: Value) -> None:
        self._shadowed.setdefault(name, self._expressions.scope.get(name, _UNDEFINED))
        self._expressions.scope[name] = value

    def _descend(self) -> None:
        self._depth += 1
        if self._depth > MAX_STATEMENT_DEPTH:
            raise ParseError(NESTING_LIMIT)

    def _define(self, name: str, dtype: str, is_inner: bool = True) -> Var:
        self._bind(name, var := self._declare(Var(name, dtype), is_inner))
        return var

    def _declare(self, var: Var, is_inner: bool = True) -> Var:
        assert self._expressions.defined is not None
        self._expressions.defined.add(var)
        if is_inner:
            self._block.inner.add(var)
        return var

    def _allocate_scalars(self, node: ast.stmt) -> Iterator[Stmt]:
        """A store in front of the branches that assign a scalar lets the analyses see that no old value is read."""
        for scalar in self._scalars.starting_at(node):
            buffer = self._scalars.cell(scalar).buffer
            (self._lasting if scalar.may_be_unset else self._block.allocations).append(buffer)
            if not scalar.may_be_unset and not scalar.starts_assigned:
                yield Store(buffer, (), const(0, buffer.dtype))

    def _store(self, target: ast.Subscript, value: ast.expr) -> Stmt:
        place = self._element(target)
        return Store(place.buffer, place.indices, self._converted(value, place.dtype))

    def _element(self, target: ast.Subscript) -> Load:
        if not isinstance(place := self._evaluate(target), Load):
            raise ParseError("only an element of a buffer can be written; for a list that changes, use np.zeros")
        return place

    def _converted(self, node: ast.expr, dtype: str) -> Expr:
        value: Expr = self._evaluate(node, lambda value: cast(dtype, operand(value)))
        return value

    def _assign(self, target: ast.Name, annotation: ast.expr | None, node: ast.expr | None) -> Sequence[Step]:
        if isinstance(node, ast.Call) and is_declaration(self._expressions, node):
            return self._declaration(target.id, node)
        if isinstance(annotation, ast.Subscript) and self._expressions.dialect_name(annotation.value) == "let":
            annotation, is_lasting = annotation.slice, False
        else:
            is_lasting = True
        dtype = None
        if annotation is not None and self._expressions.dialect_name(annotation) != "let":
            dtype = PYTHON_TYPES.get(dotted_name(annotation) or "") or self._evaluate(annotation, check_dtype)
            if is_lasting or target in self._scalars.flow.targets:
                self._scalars.annotated[target.id] = dtype
        if node is None:
            return []
        value = self._converted(node, dtype) if dtype else self._evaluate(node)
        return self._give(target, value, not dtype and _is_size(node))

    def _declaration(self, name: str, call: ast.Call) -> Sequence[Step]:
        callee = self._expressions.callee(call)
        if (callee or "").startswith("axis."):
            raise ParseError(f"T.{callee} must stand directly in a `with T.sblock(...)`")
        if callee is not None:
            buffer, steps = read_buffer(self._expressions, self._names.get(name, name), call), list[Stmt]()
        else:
            buffer, steps = read_local_array(self._expressions, name, call)
        self._bind(name, buffer)
        self._check_outer(buffer.shape_and_strides, f"the shape of {name}")
        self._block.allocations.append(buffer)
        return steps

    def _give(self, target: ast.Name, value: Value, is_size: bool = False) -> Sequence[Step]:
        """Assign to a name. A constant or a size only gets that name, and takes no statement."""
        name, scalar = target.id, self._scalars.flow.targets.get(target)
        is_outer = self._shadowed.get(name) is not _UNDEFINED
        if isinstance(value, Array) or (is_outer and isinstance(self._expressions.scope.get(name), Array)):
            raise ParseError(f"a whole buffer cannot be assigned or swapped; assign each element of {name} in a loop")
        if isinstance(value, tuple) and (scalar is not None or not (is_nameable(value) or is_size)):
            raise ParseError(f"{name} cannot hold a tuple that varies; give each value a name, as in a, b = x, y")
        if scalar is not None:
            store = self._scalars.assign(scalar, for_a_name(operand(value)))
            self._bind(name, self._scalars.cell(scalar))
            return [store]
        if is_nameable(value) or (is_size and isinstance(value, Expr) and value.is_index):
            self._bind(name, value)
            return []
        value = operators.as_expr(for_a_name(operand(value)))
        return [(self._define(name, value.dtype), value)]

    def _assign_several(self, targets: Sequence[ast.expr], node: ast.expr) -> Sequence[Step]:
        """`a, b = x, y` or `a = b = x`. Every value is evaluated before any target changes."""
        value = self._evaluate(node)
        pairs = [pair for target in targets for pair in unpack(target, value)]
        steps: list[Step] = []
        held: dict[int, Var] = {}
        for target, item in pairs:
            if isinstance(item, Expr) and loads_in(item) and id(item) not in held:
                typed = for_a_name(item)
                held[id(item)] = self._declare(Var(getattr(target, "id", "value"), typed.dtype))
                steps.append((held[id(item)], typed))
        for target, item in pairs:
            var = held.get(id(item))
            if isinstance(target, ast.Name):
                steps += self._give(target, var or item, _is_size(node) and not var)
            elif isinstance(target, ast.Subscript):
                place = self._element(target)
                steps.append(Store(place.buffer, place.indices, cast(place.dtype, operand(var or item))))
            else:
                raise self._expressions.source.error(NO_TARGET, target)
        return steps

    def _check_outer(self, exprs: Sequence[Expr], what: str) -> None:
        """Refuse a use of a variable that has no value yet when the open block is entered."""
        if self._block.inner:
            for node in walk_expr(*exprs):
                if isinstance(node, Var) and node in self._block.inner:
                    raise ParseError(f"{what} cannot use {node.name}, which is defined inside the block")


def unpack(target: ast.expr, value: Value) -> list[tuple[ast.expr, Value]]:
    if not isinstance(target, ast.Tuple | ast.List):
        return [(target, value)]
    if any(isinstance(item, ast.Starred) for item in target.elts):
        raise ParseError("`*` cannot collect values in a program; give each value a name of its own")
    if not isinstance(value, tuple) or len(value) != len(target.elts):
        given = f"{len(value)} values" if isinstance(value, tuple) else describe(value)
        raise ParseError(f"{len(target.elts)} names are assigned {given}; write one value for each, as in a, b = x, y")
    return [pair for item, each in zip(target.elts, value, strict=True) for pair in unpack(item, each)]


def _is_size(node: ast.expr) -> bool:
    """Whether `node` only looks up extents, as `A.shape`, `A.shape[0]`, `A.size` and `len(A)` do."""
    if isinstance(node, ast.Tuple):
        return all(map(_is_size, node.elts))
    node = node.value if isinstance(node, ast.Subscript) else node
    return getattr(node, "attr", None) in ("shape", "size") or (
        isinstance(node, ast.Call) and dotted_name(node.func) == "len"
    )
