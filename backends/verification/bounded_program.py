"""Rewrites a program to compute its results in float64, each with the error that a correct kernel may have there.

Its parameters are the original ones, compact, and with written floats as float64; the sizes; one buffer of bounds for
each written parameter; and a cell that becomes non-zero if a branch or an address was too close to call.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from loopwright.backends.lowering.nodes import written_buffers
from loopwright.backends.verification.estimates import NO_ERROR, WIDE, Estimate, Estimator, total, widened
from loopwright.ir.dtypes import is_float
from loopwright.ir.expr import TRUE, Buffer, Const, Expr, Load, Var
from loopwright.ir.operators import binary, const
from loopwright.ir.stmt import Block, BlockIter, For, ForKind, If, Let, PrimFunc, Seq, Stmt, Store, While, sequence
from loopwright.ir.transform.flatten_lets import Step, flatten_lets, join_steps
from loopwright.ir.visit import loads_in, own_expressions, size_variables, walk, walk_expr


def with_error_bounds(func: PrimFunc, confines_doubts: bool = False) -> PrimFunc:
    """The rewritten program. All of its loops are serial.

    With `confines_doubts`, a close call in a statement that writes only scalars leaves just those without a bound.
    """
    rewriter = _Rewriter(func, confines_doubts)
    outputs = [param for param in func.params if isinstance(param, Buffer) and param in rewriter.written]
    root = rewriter.statement(func.body)
    assert isinstance(root, Block)
    sums = [output for output in outputs if output in rewriter.sums]
    body = sequence([root.body, *map(rewriter.final_bounds, sums)])
    allocations = (*root.allocations, *(part for output in sums for part in rewriter.sums[output]))
    params = [rewriter.values[param] if isinstance(param, Buffer) else param for param in func.params]
    params += [*size_variables(func), *(rewriter.errors[output] for output in outputs), rewriter.doubts]
    return PrimFunc(tuple(params), flatten_lets(attrs.evolve(root, body=body, allocations=allocations)), "reference")


class _Rewriter:
    def __init__(self, func: PrimFunc, confines_doubts: bool) -> None:
        self._confines_doubts = confines_doubts
        stmts = list(walk(func.body))
        self.written = written_buffers(func.body)
        buffers = [param for param in func.params if isinstance(param, Buffer)]
        buffers += [buffer for stmt in stmts if isinstance(stmt, Block) for buffer in stmt.allocations]
        exprs = [part for stmt in stmts for expr in own_expressions(stmt) for part in walk_expr(expr)]
        self._has_floats = any(is_float(expr.dtype) for expr in exprs)
        self.values = {
            buffer: Buffer(buffer.name, buffer.shape, WIDE if self._is_widened(buffer) else buffer.dtype)
            for buffer in buffers
        }
        self.errors = {buffer: Buffer(f"{buffer.name}_error", buffer.shape, WIDE) for buffer in self.written}
        #: For a buffer that accumulates: the magnitude of its terms, and the number of additions.
        self.sums = {
            buffer: (Buffer("magnitude", buffer.shape, WIDE), Buffer("additions", buffer.shape, WIDE))
            for buffer in _accumulators(stmts)
        }
        self.doubts = Buffer("doubts", (), WIDE)
        self._lets: dict[Var, Estimate] = {}

    def _is_widened(self, buffer: Buffer) -> bool:
        return buffer in self.written and is_float(buffer.dtype)

    def _read(self, source: Var | Load) -> Estimate:
        if isinstance(source, Var):
            return self._lets.get(source) or Estimate(widened(source))
        value = widened(Load(self.values[source.buffer], source.indices))
        if source.buffer not in self.written or not self._has_floats:
            return Estimate(value)
        sums = [Load(buffer, source.indices) for buffer in self.sums.get(source.buffer, ())]
        return Estimate(value, Load(self.errors[source.buffer], source.indices), *sums)

    def _steered(self, controls: Sequence[Estimate], stmt: Stmt, doubts: Buffer | None = None) -> Stmt:
        """`stmt`, after noting whether the values that steer it are in doubt."""
        doubt = total(*(control.error for control in controls))
        return (
            stmt
            if doubt is None
            else sequence([If(binary("!=", doubt, 0), Store(doubts or self.doubts, (), doubt)), stmt])
        )

    def statement(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, Seq):
            return sequence(map(self.statement, stmt.stmts))
        return self._rewrite(stmt, Estimator(self._read))

    def _rewrite(self, stmt: Stmt, estimator: Estimator) -> Stmt:
        match stmt:
            case Store():
                return self._store(stmt, estimator)
            case Let():
                estimate = estimator.estimate(stmt.value)
                steps: list[Step] = []
                parts = attrs.astuple(estimate, recurse=False)
                self._lets[stmt.var] = Estimate(*(part and _hold(part, steps) for part in parts))
                return join_steps([*steps, self.statement(stmt.body)])
            case If() | While():
                return self._conditional(stmt, estimator.settled(stmt.condition))
            case For():
                start, extent = estimator.settled(stmt.start), estimator.settled(stmt.extent)
                loop = For(stmt.var, extent.value, self.statement(stmt.body), ForKind.SERIAL, start.value)
                return self._steered([start, extent], loop)
            case Block():
                return self._block(stmt, estimator)
        raise AssertionError(f"cannot rewrite a {type(stmt).__name__}")

    def _conditional(self, stmt: If | While, test: Estimate) -> Stmt:
        written = written_buffers(stmt)
        is_confined = self._confines_doubts and test.error is not None and not any(buffer.shape for buffer in written)
        doubts = Buffer("doubts", (), WIDE, "local") if is_confined else self.doubts
        bodies = [self.statement(child) for child in stmt.children]
        new = (
            If(test.value, *bodies)
            if isinstance(stmt, If)
            else While(test.value, sequence([*bodies, self._steered([test], Seq(()), doubts)]))
        )
        if not is_confined:
            return self._steered([test], new)
        inside = {buffer for inner in walk(stmt) if isinstance(inner, Block) for buffer in inner.allocations}
        forget = sequence(Store(self.errors[x], (), const(math.inf, WIDE)) for x in written if x not in inside)
        body = sequence([self._steered([test], new, doubts), If(binary("!=", Load(doubts, ()), 0), forget)])
        return Block("doubts", (), (), body, allocations=(doubts,))

    def _store(self, store: Store, estimator: Estimator) -> Stmt:
        indices = [estimator.settled(index) for index in store.indices]
        result = estimator.estimate(store.value) if store.buffer in self.sums else estimator.settled(store.value)
        parts = {self.values[store.buffer]: result.value}
        if self._has_floats:
            parts[self.errors[store.buffer]] = result.error or NO_ERROR
        parts.update(
            zip(self.sums.get(store.buffer, ()), (result.magnitude or NO_ERROR, result.additions), strict=False)
        )
        steps: list[Step] = []  # Everything is evaluated before anything is stored.
        place = tuple(index.value if index.value.is_index else _hold(index.value, steps) for index in indices)
        stores = [
            Store(buffer, place, _hold(value, steps) if len(parts) > 1 else value) for buffer, value in parts.items()
        ]
        return self._steered(indices, join_steps([*steps, *stores]))

    def _block(self, block: Block, estimator: Estimator) -> Stmt:
        predicate = estimator.settled(block.predicate)
        guard = None if block.predicate == TRUE else predicate.value
        bindings = [estimator.settled(binding, guard) for binding in block.bindings]
        iters = tuple(
            BlockIter(axis.var, estimator.settled(axis.extent).value, axis.kind, estimator.settled(axis.start).value)
            for axis in block.iters
        )
        allocations = [self.values[buffer] for buffer in block.allocations]
        for buffer in block.allocations:
            if buffer in self.written and self._has_floats:
                allocations += [self.errors[buffer], *self.sums.get(buffer, ())]
        init = None if block.init is None else self.statement(block.init)
        values = tuple(binding.value for binding in bindings)
        result = Block(block.name, iters, values, self.statement(block.body), predicate.value, init, tuple(allocations))
        return self._steered([predicate, *bindings], result)

    def final_bounds(self, output: Buffer) -> Stmt:
        """Charge an output that accumulates for its additions."""
        point = tuple(Var(f"i{axis}", "int64") for axis in range(len(output.shape)))
        element = Load(output, point)
        nest: Stmt = Store(self.errors[output], point, Estimator(self._read).settled(element).error or NO_ERROR)
        for var, extent in zip(reversed(point), reversed(output.shape), strict=True):
            nest = For(var, extent, nest)
        return nest


def _hold(value: Expr, steps: list[Step]) -> Expr:
    """`value` as it is now, from a let that is added to `steps`."""
    if isinstance(value, Const):
        return value
    steps.append((held := Var("held", value.dtype), value))
    return held


def _accumulators(stmts: list[Stmt]) -> set[Buffer]:
    """The float buffers that some store both reads and writes, directly or through named values."""
    through: dict[Expr, set[Buffer]] = {}
    found = set()
    for stmt in stmts:
        if isinstance(stmt, Let | Store):
            sources = {load.buffer for load in loads_in(stmt.value)}
            sources.update(*(through.get(part, ()) for part in walk_expr(stmt.value) if isinstance(part, Var)))
            if isinstance(stmt, Let):
                through[stmt.var] = sources
            elif stmt.buffer in sources and is_float(stmt.buffer.dtype):
                found.add(stmt.buffer)
    return found
