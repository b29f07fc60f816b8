"""Runs a program by turning its statements into closures. Loops of every kind run serially, in order."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from loopwright.ir.dtypes import is_float
from loopwright.ir.errors import KernelError
from loopwright.ir.expr import TRUE, ZERO, Binary, Buffer, Call, Expr, Var, find_constant
from loopwright.ir.interpreter.arguments import bind_arguments, entry_function
from loopwright.ir.interpreter.expressions import Closure, ExpressionCompiler, Frame
from loopwright.ir.limits import MAX_INTERPRETED_ELEMENTS
from loopwright.ir.stmt import Block, For, If, IterKind, Let, Seq, Stmt, Store, While, sequence
from loopwright.ir.visit import conjunction, conjuncts, free_variables, substitute, walk


def interpret(program: object, *arguments: Any) -> None:
    """Run a function, a module or a schedule's program, unlowered, on NumPy arrays and scalars. It writes in place.

    Raises `ArgumentError` for an argument that does not fit, and `KernelError` for an access out of bounds. The arrays
    are unchanged after either.
    """
    func = entry_function(program)
    written = {stmt.buffer for stmt in walk(func.body) if isinstance(stmt, Store)}
    values = bind_arguments(func, arguments, written)
    arrays = {param: array for param, array in zip(func.params, arguments, strict=True) if isinstance(param, Buffer)}
    compiler = _StatementCompiler()
    slots = {item: compiler.slot(item) for item in (*func.params, *values)}
    run = compiler.statement(func.body)
    frame: Frame = [None] * compiler.frame_size
    for var, value in values.items():
        frame[slots[var]] = value
    for buffer, array in arrays.items():
        frame[slots[buffer] : slots[buffer] + 2] = np.asarray(array).ravel().tolist(), array.shape
    run(frame)
    for buffer, array in arrays.items():
        if buffer in written:
            array[...] = np.array(frame[slots[buffer]], buffer.dtype).reshape(array.shape)


class _StatementCompiler(ExpressionCompiler):
    def statement(self, stmt: Stmt) -> Closure:
        match stmt:
            case Store():
                return self._store(stmt)
            case Seq():
                return _in_order([self.statement(child) for child in stmt.stmts])
            case Let():
                return _in_order([self._assignment(stmt.var, self.data(stmt.value)), self.statement(stmt.body)])
            case If():
                test, then = self.data(stmt.condition), self.statement(stmt.then)
                otherwise = self.statement(stmt.otherwise or Seq(()))
                return lambda frame: then(frame) if test(frame) else otherwise(frame)
            case While():
                return _repeated(self.data(stmt.condition), self.statement(stmt.body))
            case For():
                return self._loop(stmt)
            case Block():
                return self._block(stmt)
        raise AssertionError(f"cannot interpret a {type(stmt).__name__}")

    def _assignment(self, var: Var, value: Closure) -> Closure:
        slot = self.slot(var)
        return lambda frame: frame.__setitem__(slot, value(frame))

    def _store(self, store: Store) -> Closure:
        slot, value = self.slot(store.buffer), self.data(store.value)
        offset = self.offset(store.buffer, store.indices, "writes")

        def run(frame: Frame) -> None:
            frame[slot][offset(frame)] = value(frame)

        return run

    def _loop(self, loop: For) -> Closure:
        slot, body = self.slot(loop.var), self.statement(loop.body)
        start, extent = self.index(loop.start), self.index(loop.extent)
        can_be_empty = (find_constant(loop.extent) or 0) <= 0
        when_empty = self.statement(sequence(_inits_of_empty_reductions([loop], loop.body) if can_be_empty else ()))

        def run(frame: Frame) -> None:
            first, count = start(frame), extent(frame)
            if count <= 0:
                when_empty(frame)
            for frame[slot] in range(first, first + count):
                body(frame)

        return run

    def _block(self, block: Block) -> Closure:
        predicate = None if block.predicate == TRUE else self.data(block.predicate)
        axes = list(zip(block.iters, block.bindings, strict=True))
        bindings = [(self.slot(axis.var), self.index(binding)) for axis, binding in axes]
        starts = [(self.slot(axis.var), self.index(axis.start)) for axis in block.iters if axis.kind is IterKind.REDUCE]
        allocations = [self._allocation(buffer) for buffer in block.allocations]
        init = None if block.init is None else self.statement(block.init)
        body = self.statement(block.body)

        def run(frame: Frame) -> None:
            if predicate is not None and not predicate(frame):
                return
            for slot, binding in bindings:
                frame[slot] = binding(frame)
            for allocate in allocations:
                allocate(frame)
            if init is not None:
                for slot, start in starts:
                    if frame[slot] != start(frame):
                        break
                else:
                    init(frame)
            body(frame)

        return run

    def _allocation(self, buffer: Buffer) -> Closure:
        slot, extents = self.slot(buffer), [self.index(extent) for extent in buffer.shape]
        zero = 0.0 if is_float(buffer.dtype) else False if buffer.dtype == "bool" else 0

        def allocate(frame: Frame) -> None:
            shape = tuple(max(extent(frame), 0) for extent in extents)
            if math.prod(shape) > MAX_INTERPRETED_ELEMENTS:
                raise KernelError(
                    f"{buffer.name} has shape {shape}, and the interpreter's limit is "
                    f"{MAX_INTERPRETED_ELEMENTS} elements"
                )
            frame[slot], frame[slot + 1] = [zero] * math.prod(shape), shape

        return allocate


def _in_order(steps: list[Closure]) -> Closure:
    def run(frame: Frame) -> None:
        for step in steps:
            step(frame)

    return run


def _repeated(test: Closure, body: Closure) -> Closure:
    def run(frame: Frame) -> None:
        while test(frame):
            body(frame)

    return run


def _inits_of_empty_reductions(path: list[Stmt], stmt: Stmt) -> Iterator[Stmt]:
    """What runs in place of the empty loop `path[0]`, for the blocks in `stmt`, which `path` leads to."""
    match stmt:
        case Block():
            if (nest := _find_init_nest(path, stmt)) is not None:
                yield nest
        case If():
            yield from _inits_of_empty_reductions([*path, stmt], stmt.then)
            if stmt.otherwise is not None:
                negated = If(Call("not", (stmt.condition,), "bool"), stmt.otherwise)
                yield from _inits_of_empty_reductions([*path, negated], stmt.otherwise)
        case While():  # It is never entered.
            pass
        case _:
            for child in stmt.children:
                yield from _inits_of_empty_reductions(path if isinstance(stmt, Seq) else [*path, stmt], child)


def _find_init_nest(path: list[Stmt], block: Block) -> Stmt | None:
    """The block's init alone, at each of its spatial points, guarded by its reduce domain being empty."""
    axes = list(zip(block.iters, block.bindings, strict=True))
    reduced = [axis for axis in block.iters if axis.kind is IterKind.REDUCE]
    spatial = free_variables(*(binding for axis, binding in axes if axis.kind is not IterKind.REDUCE))
    if block.init is None or not reduced:
        return None
    kept: list[Stmt] = []
    absent: set[Var] = set()
    for stmt in path:
        if (isinstance(stmt, For) and stmt.var not in spatial) or (
            isinstance(stmt, For | Let)
            and absent & free_variables(*((stmt.start, stmt.extent) if isinstance(stmt, For) else (stmt.value,)))
        ):
            absent.add(stmt.var)
        else:
            kept.append(stmt)
    if path[0] in kept or absent & spatial:
        return None

    idle = absent - free_variables(*block.bindings)  # Loops that no iterator uses stand at their start.
    starts = {loop.var: loop.start for loop in path if isinstance(loop, For) and loop.var in idle}

    def usable(condition: Expr) -> Expr:
        condition = substitute(condition, starts)
        return conjunction(part for part in conjuncts(condition) if not absent & free_variables(part))

    is_empty: Expr = Binary("<=", reduced[0].extent, ZERO, "bool")
    for axis in reduced[1:]:
        is_empty = Binary("or", is_empty, Binary("<=", axis.extent, ZERO, "bool"), "bool")
    if absent & free_variables(is_empty, *(axis.start for axis in reduced)):
        return None
    bindings = tuple(axis.start if axis.kind is IterKind.REDUCE else binding for axis, binding in axes)
    predicate = conjunction([is_empty, usable(block.predicate)])
    nest: Stmt = Block(block.name, block.iters, bindings, block.init, predicate, allocations=block.allocations)
    for stmt in reversed(kept):
        nest = If(usable(stmt.condition), nest) if isinstance(stmt, If) else stmt.with_children((nest,))
    return nest
