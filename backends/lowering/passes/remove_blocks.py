"""Replace blocks by plain statements, and drop the loops of one iteration.

Afterwards every subscript and extent is a simplified `Index`, and every loop carries the unroll pragmas in force.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from loopwright.backends.lowering.nodes import (
    MAX_STEP,
    NOTHING,
    PREFETCH,
    UNROLL_EXPLICIT,
    UNROLL_FACTOR,
    Allocate,
    Program,
    guarded,
    is_nothing,
)
from loopwright.ir.arith.conditions import compare, negate
from loopwright.ir.arith.index import Index, Opaque, is_exact_comparison, of_atom, opaque, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.expr import FALSE, LOGICAL, Binary, Call, Cast, Const, Expr, Load, Select, Var, is_index
from loopwright.ir.stmt import Annotations, Block, For, If, IterKind, Let, Seq, Stmt, Store, While, sequence
from loopwright.ir.visit import as_data, conjunction, fold_expr, map_children, rebuild


def remove_blocks(program: Program) -> Program:
    remover = _Remover()
    return program.changed(remover.statement(program.body, Ranges.of(program.func), {}), remover.notes)


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and 0 <= value < 2**31


class _Remover:
    def __init__(self) -> None:
        self.values: dict[Var, Index] = {}
        self.notes: list[str] = []

    def index(self, expr: Expr, ranges: Ranges, done: Mapping[Expr, Expr] | None = None) -> Index:
        """`done` holds the data in `expr`, if that has been rewritten already."""
        if type(expr) is Var and expr in self.values:
            return self.values[expr]

        def replace(leaf: Var | Opaque) -> Index | None:
            if isinstance(leaf, Var):
                return self.values.get(leaf)
            return opaque(self.data(leaf.expr, ranges) if done is None else done[leaf.expr])

        index = to_index(expr).map_leaves(replace)
        return index if all(type(atom) is Var for atom in index.terms) else ranges.simplify(index)

    def data(self, expr: Expr, ranges: Ranges) -> Expr:
        done: dict[Expr, Expr] = {}

        def visit(node: Expr, operands: Sequence[Expr]) -> Expr:
            if node not in done:
                done[node] = self._data_node(node, operands, ranges, done)
            return done[node]

        return fold_expr(expr, visit, _data_operands)

    def _data_node(self, expr: Expr, operands: Sequence[Expr], ranges: Ranges, done: Mapping[Expr, Expr]) -> Expr:
        match expr:
            case Load():
                return Load(expr.buffer, tuple([self.index(index, ranges, done) for index in expr.indices]))
            case Var():
                return as_data(self.values[expr], expr.dtype) if expr in self.values else expr
            case Const():
                return expr
            case Index():
                return as_data(self.index(expr, ranges, done), expr.dtype)
            case Cast(value=Index() as index):
                return Cast(expr.dtype, self.index(index, ranges, done))
            case Binary() if is_exact_comparison(expr):
                sides = self.index(expr.a, ranges, done), self.index(expr.b, ranges, done)
                comparison = Binary(expr.op, *sides, "bool")
                return comparison if any(side.has_data for side in sides) else ranges.simplify_condition(comparison)
        new = rebuild(expr, operands)
        if isinstance(new, Select) and new.lazy and isinstance(new.condition, Const):
            return Cast(new.dtype, new.if_true if new.condition.value else new.if_false)
        if isinstance(new, Call) and new.op == "not":
            return negate(new.args[0])
        return _fold_logic(new) if isinstance(new, Binary) and new.op in LOGICAL else new

    def statement(self, stmt: Stmt, ranges: Ranges, pragmas: Annotations) -> Stmt:
        match stmt:
            case Store():
                indices = tuple([self.index(index, ranges) for index in stmt.indices])
                return Store(stmt.buffer, indices, self.data(stmt.value, ranges))
            case For():
                return self._loop(stmt, ranges, pragmas)
            case Block():
                return self._block(stmt, ranges, pragmas)
            case If():
                return self._branch(stmt, ranges, pragmas)
            case While():
                condition = self.data(stmt.condition, ranges)
                return NOTHING if condition == FALSE else While(condition, self.statement(stmt.body, ranges, pragmas))
            case Let():
                value = self.data(stmt.value, ranges)
                if is_index(stmt.var) and not (index := ranges.simplify(opaque(value))).has_data:
                    self.values[stmt.var] = index
                    return self.statement(stmt.body, ranges, pragmas)
                self.values.pop(stmt.var, None)
                return Let(stmt.var, value, self.statement(stmt.body, ranges, pragmas))
            case Allocate():
                shape = tuple(self.index(extent, ranges) for extent in stmt.shape)
                body = self.statement(stmt.body, ranges, pragmas)
                return body if is_nothing(body) else Allocate(stmt.buffer, body, shape)
            case Seq():
                return sequence([self.statement(child, ranges, pragmas) for child in stmt.stmts])
            case _ if stmt.children:  # A target's own statement, which only holds others.
                return map_children(stmt, lambda child: self.statement(child, ranges, pragmas))
            case _:
                raise AssertionError(f"cannot lower a {type(stmt).__name__}")

    def _branch(self, stmt: If, ranges: Ranges, pragmas: Annotations) -> Stmt:
        condition = self.data(stmt.condition, ranges)
        then = self.statement(stmt.then, ranges.assuming(condition), pragmas)
        otherwise = stmt.otherwise and self.statement(stmt.otherwise, ranges.assuming(negate(condition)), pragmas)
        return guarded(condition, then, otherwise)

    def _loop(self, loop: For, ranges: Ranges, pragmas: Annotations) -> Stmt:
        start, extent = self.index(loop.start, ranges), self.index(loop.extent, ranges)
        annotations = {**pragmas, **self._usable_annotations(loop)}
        pragmas = {key: annotations[key] for key in (MAX_STEP, UNROLL_EXPLICIT) if key in annotations}
        if ranges.bounds(extent)[1] <= 0:
            return NOTHING
        if extent == 1 and not start.has_data:
            self.values[loop.var] = start
            return self.statement(loop.body, ranges, pragmas)
        self.values.pop(loop.var, None)
        body = self.statement(loop.body, ranges.with_loop(loop.var, start, extent), pragmas)
        return body if is_nothing(body) else For(loop.var, extent, body, loop.kind, start, loop.thread, annotations)

    def _usable_annotations(self, loop: For) -> dict[str, Any]:
        annotations = {key: value for key, value in loop.annotations.items() if key != UNROLL_FACTOR}
        for key in (MAX_STEP, UNROLL_EXPLICIT, PREFETCH):
            value = annotations.get(key, 0)
            counts = value.values() if key == PREFETCH and isinstance(value, dict) else (value,)
            if not all(map(_is_count, counts)):
                self.notes.append(f"annotation {key} on loop {loop.var.name} is ignored: {value!r} is not a count")
                del annotations[key]
        return annotations

    def _block(self, block: Block, ranges: Ranges, pragmas: Annotations) -> Stmt:
        predicate = self.data(block.predicate, ranges)
        inside = ranges.assuming(predicate)
        lets = []
        for axis, binding in zip(block.iters, block.bindings, strict=True):
            value = self.index(binding, ranges)
            if value.has_data:  # The body may change what the binding loads.
                lets.append((Var(axis.var.name, "int64"), Cast("int64", value)))
                value = of_atom(lets[-1][0])
            self.values[axis.var] = value
        body = self.statement(block.body, inside, pragmas)
        if block.init is not None:
            reduced = [axis for axis in block.iters if axis.kind is IterKind.REDUCE]
            is_first = conjunction(compare("==", of_atom(axis.var), to_index(axis.start)) for axis in reduced)
            body = sequence([self._branch(If(is_first, block.init), inside, pragmas), body])
        for buffer in reversed(block.allocations):
            body = Allocate(buffer, body, tuple(self.index(extent, ranges) for extent in buffer.shape))
        for var, data in reversed(lets):
            body = Let(var, data, body)
        return guarded(predicate, body)


def _data_operands(expr: Expr) -> Sequence[Expr]:
    """The operands of `expr`, with the data in each index in place of that index."""
    if type(expr) is Index:
        return expr.data
    if type(expr) is Load or is_exact_comparison(expr) or (type(expr) is Cast and type(expr.value) is Index):
        return [data for operand in expr.operands for data in to_index(operand).data]
    return expr.operands


def _fold_logic(expr: Binary) -> Expr:
    neutral = expr.op == "and"
    if isinstance(expr.a, Const):
        return expr.b if bool(expr.a.value) == neutral else expr.a
    return expr.a if isinstance(expr.b, Const) and bool(expr.b.value) == neutral else expr
