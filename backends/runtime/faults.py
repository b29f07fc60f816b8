"""Finding the index that made a call fail.

Compiled code returns only which check failed, so that the checks keep nothing alive. After a failure, the part of the
program that decides those subscripts is compiled apart, to note the first bad one, and is run on the same arguments.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from loopwright.backends.binary import compile_function
from loopwright.backends.lowering.failures import OUT_OF_BOUNDS
from loopwright.backends.runtime.loaded import Loaded
from loopwright.backends.runtime.signature import Param, Signature
from loopwright.backends.runtime.staging import Staged
from loopwright.backends.targets.cpu import host_target
from loopwright.ir.arith.conditions import negate
from loopwright.ir.arith.index import constant, to_index
from loopwright.ir.errors import KernelError, LimitError, LoopwrightError
from loopwright.ir.expr import LOGICAL, TRUE, ZERO, Binary, Buffer, Cast, Const, Expr, Load, Select, Var, integer
from loopwright.ir.stmt import Block, For, ForKind, If, Let, PrimFunc, Stmt, Store, While, sequence, statements
from loopwright.ir.visit import conjunction, fold_expr, free_variables, loads_in, own_expressions, walk

#: Whether a bad index was found, and then its value, its axis and that axis's extent.
_FAULT = Buffer("fault", (integer(4),), "int64")
_NO_FAULT = Binary("==", Load(_FAULT, (ZERO,)), Const(0, "int64"), "bool")
#: The most pairs of a node and a guard that are looked at in one expression.
_MAX_VISITS = 5000


def with_index(error: KernelError, func: PrimFunc, find_arguments: Callable[[], Mapping[Param, Any]]) -> KernelError:
    """`error`, with the value, the axis and the extent added if it is about an index out of bounds."""
    try:
        if (search := _prepare_search(func, str(error))) is not None:
            error.args = (f"{error}{_search(*search, Signature.of(func), find_arguments())}",)
    except LoopwrightError:
        pass  # The error still names the buffer.
    return error


@functools.lru_cache(maxsize=4)
def _prepare_search(func: PrimFunc, message: str) -> tuple[Signature, Loaded] | None:
    slicer = _Slicer(message)
    if not any(map(slicer.checks, walk(func.body))):
        return None
    count, body = -1, func.body
    while count < len(slicer.needed):
        count, body = len(slicer.needed), slicer.root(func.body)
    signature = Signature.of(PrimFunc((*func.params, _FAULT), body, func.name))
    return signature, Loaded(compile_function(signature.func, host_target()), signature)


def _search(signature: Signature, loaded: Loaded, original: Signature, arguments: Mapping[Param, Any]) -> str:
    """The rest of the message. The caller's arrays are not written."""
    stmts = list(walk(signature.func.body))
    read = {load.buffer for stmt in stmts for load in loads_in(*own_expressions(stmt))}
    outputs = [arguments[buffer] for buffer in original.outputs if buffer in arguments]
    changed = " and ".join(
        sorted(
            buffer.name
            for buffer in read.intersection(arguments) - original.overwritten
            if any(np.may_share_memory(arguments[buffer], output) for output in outputs)
        )
    )
    doubt = f"; the index depends on {changed}, which the call may have changed"
    named = {stmt.var for stmt in stmts if isinstance(stmt, Let)}
    if changed and any(_may_run_long(stmt, named) for stmt in stmts):
        return doubt  # On other data than the call's, the search might never end.
    copies = {param: np.array(value) if param in signature.outputs else value for param, value in arguments.items()}
    staged = Staged(signature, copies | {_FAULT: (fault := np.zeros(4, np.int64))})
    loaded.run(staged.slots())
    is_found, index, axis, extent = fault.tolist()
    more = " or more" if index == np.iinfo(np.int64).max else ""  # A uint64 subscript saturates.
    found = f"index {index}{more} on axis {axis}, whose extent is {extent}"
    if not changed:
        return f": {found}" if is_found else ""
    return f"{doubt}. A second call would fail at {found}" if is_found else doubt


def _may_run_long(stmt: Stmt, named: set[Var]) -> bool:
    """Whether data, or the `named` values, may decide how often it runs."""
    if isinstance(stmt, For):
        return bool(loads_in(stmt.extent) or free_variables(stmt.extent) & named)
    return isinstance(stmt, While)


class _Slicer:
    """Keeps the checks of the accesses that `message` is about, and the statements that those depend on."""

    def __init__(self, message: str) -> None:
        self._message = message
        #: The buffers that what is kept so far reads.
        self.needed: set[Buffer] = set()

    def root(self, block: Block) -> Block:
        sliced = self._with_children(block, tuple(map(self._statement, block.children)))
        assert isinstance(sliced, Block)
        return sliced

    def checks(self, stmt: Stmt) -> list[Stmt]:
        """What notes a bad index among the accesses of `stmt` itself, in the order in which it makes them."""
        exprs = own_expressions(stmt)
        guards = [TRUE, *[stmt.predicate] * len(stmt.bindings)] if isinstance(stmt, Block) else [TRUE] * len(exprs)
        accesses: list[tuple[Load | Store, Expr]] = []
        for expr, guard in zip(exprs, guards, strict=True):
            accesses += self._guarded_loads(expr, guard)
        if isinstance(stmt, Store) and self._is_named("writes", stmt.buffer):
            accesses.append((stmt, TRUE))
        return [_check(access, axis, guard) for access, guard in accesses for axis in range(len(access.indices))]

    def _is_named(self, verb: str, buffer: Buffer) -> bool:
        return OUT_OF_BOUNDS[verb].format(buffer.name) == self._message

    def _guarded_loads(self, expr: Expr, guard: Expr) -> Iterator[tuple[Load, Expr]]:
        """The named loads, inner ones first, each with the condition under which it is evaluated."""
        holders: set[Expr] = set()

        def mark(node: Expr, below: Any) -> bool:
            if found := any(below) or (isinstance(node, Load) and self._is_named("reads", node.buffer)):
                holders.add(node)
            return found

        fold_expr(expr, mark)
        pending, seen = [(expr, guard, False)], set()
        while pending:
            node, guard, is_open = pending.pop()
            if is_open and isinstance(node, Load) and self._is_named("reads", node.buffer):
                yield node, guard
            elif not is_open and node in holders and (node, guard) not in seen:
                seen.add((node, guard))
                if len(seen) > _MAX_VISITS:
                    raise LimitError("the expression has too many guards")
                inner = [(x, conjunction([guard, when]), False) for x, when in _evaluated_operands(node)]
                pending += [(node, guard, True), *reversed(inner)]

    def _statement(self, stmt: Stmt) -> Stmt:
        checks, children = self.checks(stmt), tuple(map(self._statement, stmt.children))
        kept = list(checks)
        is_needed = stmt.buffer in self.needed if isinstance(stmt, Store) else isinstance(stmt, While) and checks
        if is_needed or any(map(statements, children)):
            kept.append(self._while_no_fault(self._with_children(stmt, children)))
        used = [*(inner for check in checks for inner in walk(check)), *([stmt] if len(kept) > len(checks) else [])]
        self.needed.update(load.buffer for each in used for load in loads_in(*own_expressions(each)))
        return sequence(kept)

    def _with_children(self, stmt: Stmt, children: tuple[Stmt, ...]) -> Stmt:
        """`stmt` in plain serial form."""
        match new := stmt.with_children(children):
            case For():
                return For(new.var, new.extent, new.body, ForKind.SERIAL, new.start)
            case Block():
                init = new.init if new.init is not None and statements(new.init) else None
                allocations = tuple(buffer for buffer in new.allocations if buffer in self.needed)
                return attrs.evolve(new, init=init, allocations=allocations, reads=None, writes=None, annotations={})
            case While():
                return While(Binary("and", _NO_FAULT, new.condition, "bool"), sequence([new.body, *self.checks(stmt)]))
        return new

    def _while_no_fault(self, stmt: Stmt) -> Stmt:
        """Once a fault is noted, nothing more is accessed."""
        accesses = isinstance(stmt, Store) or loads_in(*own_expressions(stmt))
        return If(_NO_FAULT, stmt) if accesses else stmt


def _evaluated_operands(node: Expr) -> list[tuple[Expr, Expr]]:
    """Each operand, and when it is evaluated."""
    if isinstance(node, Select) and node.lazy:
        return [(node.condition, TRUE), (node.if_true, node.condition), (node.if_false, negate(node.condition))]
    if isinstance(node, Binary) and node.op in LOGICAL:
        return [(node.a, TRUE), (node.b, node.a if node.op == "and" else negate(node.a))]
    return [(operand, TRUE) for operand in node.operands]


def _check(access: Load | Store, axis: int, guard: Expr) -> Stmt:
    index, extent = to_index(access.indices[axis]), to_index(access.buffer.shape[axis])
    is_outside = Binary("or", Binary("<", index, constant(0), "bool"), Binary(">=", index, extent, "bool"), "bool")
    values = (constant(1), index, constant(axis), extent)
    notes = (Store(_FAULT, (integer(at),), Cast("int64", value)) for at, value in enumerate(values))
    return If(conjunction([_NO_FAULT, guard, is_outside]), sequence(notes))
