"""What must hold of a program after each lowering pass. conftest.py checks it after every pass of every test."""

from loopwright.backends.lowering.nodes import Abort, Accumulate, Allocate, Failure, FlatBuffer, VectorLoop
from loopwright.ir.arith.index import Index
from loopwright.ir.dtypes import is_float
from loopwright.ir.expr import COMPARISONS, LOGICAL, Binary, Buffer, Load, Select, Var, is_index
from loopwright.ir.stmt import Block, For, ForKind, If, Let, Store, While
from loopwright.ir.visit import own_expressions, size_variables, walk_expr

#: The nodes that exist only once a pass has run, and those that it leaves none of.
INTRODUCED_BY = {
    Allocate: "place_allocations",
    Abort: "check_bounds",
    Failure: "check_bounds",
    VectorLoop: "vectorize",
    Accumulate: "vectorize",
}
REMOVED_BY = {Block: "remove_blocks"}


class InvalidProgramError(AssertionError):
    """A pass has left a program that breaks a rule."""


def verify_lowered(program):
    verifier = _Verifier(program)
    scope = {*program.params, *size_variables(program.func)}
    for buffer, shape in program.temporaries.items():
        verifier.expressions(shape, scope)
        scope.add(buffer)
    verifier.statement(program.body, frozenset(scope), ())


class _Verifier:
    def __init__(self, program):
        self._passes = program.passes

    def require(self, holds, fault):
        if not holds:
            raise InvalidProgramError(f"after {self._passes[-1]}: {fault}")

    def statement(self, stmt, scope, loops):
        self._check_kind(stmt)
        self.expressions(own_expressions(stmt), scope)
        match stmt:
            case Store():
                self._check_access(stmt.buffer, stmt.indices, scope)
                self._check_type(stmt.value, stmt.buffer.dtype, f"the value stored in {stmt.buffer.name}")
            case Accumulate():
                self.expressions((*stmt.indices, stmt.term), scope)
                self._check_access(stmt.buffer, stmt.indices, scope)
                self.require(any(isinstance(loop, VectorLoop) for loop in loops), "an Accumulate is in no vector loop")
            case For():
                self._check_loop(stmt, loops)
                scope, loops = self._define([stmt.var], scope), (*loops, stmt)
            case If() | While():
                self._check_type(stmt.condition, "bool", "a condition")
            case Let():
                self._check_type(stmt.value, stmt.var.dtype, f"the value of {stmt.var.name}")
                scope = self._define([stmt.var], scope)
            case Allocate():
                self.expressions(stmt.shape, scope)
                self.require(
                    len(stmt.shape) == len(stmt.buffer.shape), f"{stmt.buffer.name} is allocated in another rank"
                )
                scope = self._define([stmt.buffer], scope)
            case Block():
                self.require(len(stmt.iters) == len(stmt.bindings), f"block {stmt.name} lacks a binding")
                scope = self._define([*(axis.var for axis in stmt.iters), *stmt.allocations], scope)
        for child in stmt.children:
            self.statement(child, scope, loops)

    def expressions(self, exprs, scope):
        for node in walk_expr(*exprs):
            self._check_expression(node, scope)

    def _check_expression(self, node, scope):
        if isinstance(node, Var):
            self.require(node in scope, f"the variable {node.name} is used where it is not defined")
        elif isinstance(node, Load):
            self._check_access(node.buffer, node.indices, scope)
        elif isinstance(node, Binary):
            if not (is_index(node.a) and is_index(node.b)) and Index not in (type(node.a), type(node.b)):
                self._check_type(node.b, node.a.dtype, f"the second operand of {node.op}")
            self.require(node.dtype == "bool" or node.op not in COMPARISONS | LOGICAL, f"{node.op} gives no bool")
        elif isinstance(node, Select):
            self._check_type(node.condition, "bool", "a condition")
            self._check_type(node.if_false, node.if_true.dtype, "the second side of a select")
        elif not isinstance(node, Index):
            self._check_kind(node)

    def _check_kind(self, node):
        kind = type(node)
        if kind in INTRODUCED_BY:
            self.require(INTRODUCED_BY[kind] in self._passes, f"{kind.__name__} exists before {INTRODUCED_BY[kind]}")
        if kind in REMOVED_BY:
            self.require(REMOVED_BY[kind] not in self._passes, f"{kind.__name__} is left after {REMOVED_BY[kind]}")

    def _check_loop(self, loop, outer):
        self.require(not any(is_float(end.dtype) for end in (loop.start, loop.extent)), "a loop's bound is a float")
        if "serialize_threads" in self._passes:
            self.require(loop.kind is not ForKind.THREAD_BINDING, f"loop {loop.var.name} is still bound to threads")
            parallel = [each for each in (*outer, loop) if each.kind is ForKind.PARALLEL]
            self.require(len(parallel) < 2, f"loop {loop.var.name} is parallel within a parallel loop")
        is_nested = isinstance(loop, VectorLoop) and any(isinstance(each, VectorLoop) for each in outer)
        self.require(not is_nested, f"loop {loop.var.name} is a vector loop within a vector loop")

    def _check_access(self, buffer, indices, scope):
        self.require(buffer in scope, f"the buffer {buffer.name} is used where it is not allocated")
        is_flat = isinstance(buffer, FlatBuffer)
        self.require(is_flat == ("flatten" in self._passes), f"{buffer.name} must be flat exactly from flatten on")
        rank = len(buffer.strides) + 1 if is_flat else len(buffer.shape)
        is_whole_offset = is_flat and len(indices) == 1  # Its rows may have been joined.
        self.require(
            is_whole_offset or len(indices) == rank, f"{buffer.name} takes {rank} subscripts, but has {len(indices)}"
        )
        self.require(not any(is_float(index.dtype) for index in indices), f"a subscript of {buffer.name} is a float")

    def _check_type(self, expr, dtype, what):
        self.require(expr.dtype == dtype, f"{what} is {expr.dtype}, and not {dtype}")

    def _define(self, names, scope):
        for name in names:
            kind = "buffer" if isinstance(name, Buffer) else "variable"
            self.require(name not in scope, f"the {kind} {name.name} is defined within its own scope")
        return scope.union(names)
