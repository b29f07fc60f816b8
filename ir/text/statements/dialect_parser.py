"""Reads the statements of TVMScript that leave no node: windows, aliases, sizes, claims and unused values."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from loopwright.ir.arith.index import to_index
from loopwright.ir.errors import ParseError
from loopwright.ir.expr import ONE, ZERO, Buffer, Expr, Var
from loopwright.ir.operators import check_dtype
from loopwright.ir.text import views
from loopwright.ir.text.constants import check_flat
from loopwright.ir.text.declarations import BUFFER_OPTIONS, as_sizes, describe_buffer, find_size_type
from loopwright.ir.text.expression_parser import as_index
from loopwright.ir.text.intrinsics import describe
from loopwright.ir.text.statements.assignment_parser import AssignmentParser, unpack
from loopwright.ir.text.views import Alias, Pointer, Window
from loopwright.ir.transform.flatten_lets import Step
from loopwright.ir.visit import loads_in

#: The calls that may stand alone without `T.evaluate`, as TVM prints them.
_UNUSED = ("evaluate", "assume", "tvm_access_ptr", "address_of", "call_pure_extern", "call_extern", "undef")


class DialectParser(AssignmentParser):
    def _dialect_statement(self, node: ast.stmt) -> Sequence[Step] | None:
        """None if `node` is another kind of statement."""
        parser = self._expressions
        if not isinstance(node, ast.Expr | ast.Assign) or not isinstance(call := node.value, ast.Call):
            return None
        callee = parser.callee(call)
        match node:
            case ast.Expr() if callee in _UNUSED or getattr(call.func, "attr", None) == "access_ptr":
                self._evaluate(call)
            case ast.Assign(targets=[target]) if callee == "meta_var":
                for name, value in unpack(target, self._evaluate(call)):
                    if not isinstance(name, ast.Name):
                        return None
                    self._bind(name.id, check_flat(value))
            case ast.Assign(targets=[ast.Name(id=name)]) if dtype := find_size_type(parser, call):
                self._bind(name, Var(name, dtype))  # It has no value until a window or a `T.Let` gives it one.
            case ast.Assign(targets=[ast.Name(id=name)]) if callee == "match_buffer":
                return self._window(name, call)
            case ast.Assign(targets=[ast.Name(id=name)]) if callee in ("decl_buffer", "Buffer"):
                return self._alias(name, call)
            case _:
                return None
        return []

    def _held(self, name: str, values: Sequence[Expr], steps: list[Step]) -> tuple[Expr, ...]:
        """`values`, with those that read a buffer evaluated here and now."""
        held = {value: self._declare(Var(f"{name}_start", value.dtype)) for value in values if loads_in(value)}
        steps += [(var, value) for value, var in held.items()]
        return tuple(held.get(value, value) for value in values)

    def _window(self, name: str, call: ast.Call) -> Sequence[Step]:
        """Its strides and its offset are those of its source, so what the call says of them is not read."""
        bound = self._expressions.arguments(call, ("param",), ("shape", *BUFFER_OPTIONS))
        if isinstance(bound["param"], ast.Name) and bound["param"].id not in self._expressions.scope:
            raise ParseError("T.match_buffer takes a region such as A[i, 0:4], or a T.handle at the function's top")
        source, spans = self._expressions.spans(bound["param"])
        if "dtype" in bound and (dtype := self._evaluate(bound["dtype"], check_dtype)) != source.dtype:
            raise ParseError(f"{name} is {dtype}, but {source.name} is {source.dtype}; use T.reinterpret on an element")
        extents = [extent for _, extent in spans]
        shape = self._match_shape(name, bound["shape"], extents) if "shape" in bound else tuple(extents)
        steps: list[Step] = []
        self._bind(name, Window(name, shape, source.dtype, source, self._held(name, [x for x, _ in spans], steps)))
        return steps

    def _match_shape(self, name: str, node: ast.expr, extents: Sequence[Expr]) -> tuple[Expr, ...]:
        """A size that has no value yet takes the region's extent."""
        items = node.elts if isinstance(node, ast.Tuple | ast.List) else [node]
        for item, extent in zip(reversed(items), reversed(extents), strict=False):
            size = item.id if isinstance(item, ast.Name) else item.value if isinstance(item, ast.Constant) else None
            if isinstance(size, str) and size.isidentifier() and not self._expressions.has_value(size):
                if loads_in(extent):
                    raise ParseError(f"the size {size} cannot be read from a buffer; give that value a name first")
                self._bind(size, extent)
        shape: tuple[Expr, ...] = self._evaluate(node, lambda value: as_sizes(self._expressions, value))
        if len(shape) > len(extents):
            raise ParseError(f"{name} has rank {len(shape)}, but its region has only {len(extents)} axes")
        for needed, extent in zip((*(ONE,) * (len(extents) - len(shape)), *shape), extents, strict=True):
            if not (gap := to_index(needed) - to_index(extent)).terms and gap.constant:
                raise ParseError(f"{name} needs an extent of {needed} where its region has {extent}")
        return shape

    def _alias(self, name: str, call: ast.Call) -> Sequence[Step] | None:
        """None for a declaration without `data`, which is an allocation."""
        bound = self._expressions.arguments(call, ("shape",), BUFFER_OPTIONS)
        if "data" not in bound or (data := self._evaluate(bound["data"])) is None:
            return None
        source = data.buffer if isinstance(data, Pointer) else data
        if not isinstance(source, Buffer) or source.strides or not source.shape:
            raise ParseError(
                f"the data of {name} must be that of a buffer with axes and no strides, not {describe(data)}"
            )
        declared = describe_buffer(self._expressions, name, bound)
        if declared.dtype != source.dtype:
            raise ParseError(
                f"{name} is {declared.dtype}, but {source.name} is {source.dtype}; use T.reinterpret on an element"
            )
        if "byte_offset" in bound:
            raise ParseError(f"give the offset of {name} in elements, as elem_offset")
        steps: list[Step] = []
        offset = self._evaluate(bound["elem_offset"]) if "elem_offset" in bound else None
        (offset,) = self._held(name, [ZERO if offset is None else as_index(offset)], steps)
        strides = declared.strides or views.compact_strides(declared.shape)
        is_same = declared.shape == source.shape and offset == ZERO and not declared.strides
        self._bind(name, source if is_same else Alias(name, declared.shape, source.dtype, source, offset, strides))
        return steps
