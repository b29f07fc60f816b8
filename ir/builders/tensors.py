"""Tensors, the stages that compute them, and the function that a graph of stages becomes."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import attrs

from loopwright.ir import operators
from loopwright.ir.builders.values import ReduceAxis, Value, build, combine, unwrap, wrap_size
from loopwright.ir.errors import LimitError, ParseError
from loopwright.ir.expr import ONE, ZERO, Buffer, Expr, Load, Var
from loopwright.ir.limits import MAX_STATEMENT_DEPTH
from loopwright.ir.stmt import Annotations, Block, BlockIter, For, IterKind, Let, PrimFunc, Stmt, Store, sequence
from loopwright.ir.transform.flatten_lets import NESTING_LIMIT, flatten_lets
from loopwright.ir.visit import free_variables, loads_in, own_expressions, rewrite_expr, walk


@attrs.frozen(eq=False)
class TensorBuffer(Buffer):
    """A buffer that knows its tensor, so that a stage's loads lead to its producers. No function holds one."""

    stages: list[Stage | Scan] = attrs.field(factory=list, repr=False)
    #: If its values are floats that have no type yet: the same tensor in float64, for float64 formulas to read.
    double: TensorBuffer | None = None


class _Part(Value):
    """A tensor with its first subscripts given, as in `X[r][c]`. It is a value once it has them all."""

    def __init__(self, buffer: TensorBuffer, indices: tuple[Any, ...] = ()) -> None:
        self.buffer, self._indices, self.depth = buffer, indices, 1

    @functools.cached_property
    def expr(self) -> Expr:  # type: ignore[override]
        return self().expr

    @property
    def double(self) -> Expr | None:  # type: ignore[override]
        return self().double

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    def __getitem__(self, indices: Any) -> Value:
        indices = indices if isinstance(indices, tuple) else (indices,)
        given = (*self._indices, *indices)
        return _Part(self.buffer, given) if len(given) < len(self.buffer.shape) else self(*indices)

    def __call__(self, *indices: Any) -> Value:
        given = [index if isinstance(index, Value) else unwrap(index) for index in (*self._indices, *indices)]
        value = build(lambda *subscripts: operators.load(self.buffer, subscripts), *given)
        if self.buffer.double is not None:
            value.double = Load(self.buffer.double, value.expr.operands)
        return value

    def __iter__(self) -> NoReturn:
        raise ParseError(f"{self.buffer.name} is one tensor, and cannot be unpacked or iterated over")

    def __repr__(self) -> str:
        return f"<part of {self.buffer.name}>"


class _ScalarComparison(Value):
    """A comparison of two tensors of rank 0: of their values in a formula, and of the tensors themselves to Python."""

    def __init__(self, comparison: Value, truth: bool) -> None:
        super().__init__(comparison.expr, comparison.depth)
        self._truth = truth

    def __bool__(self) -> bool:  # type: ignore[override]
        return self._truth


class Tensor(_Part):
    """An array in a tensor expression. Index it with `A[i, j]`, `A[i][j]` or `A(i, j)`. One of rank 0 is a value."""

    def __init__(self, buffer: TensorBuffer) -> None:
        super().__init__(buffer)
        self.name, self.ndim = buffer.name, len(buffer.shape)
        self.shape = tuple(map(wrap_size, buffer.shape))

    def __eq__(self, other: object) -> Any:
        return self._compare("==", other)

    def __ne__(self, other: object) -> Any:
        return self._compare("!=", other)

    def __hash__(self) -> int:
        return hash(self.buffer)

    def _compare(self, op: str, other: object) -> Any:
        """Tensors are kept in lists, so to Python two are equal only if they are one."""
        if not isinstance(other, Tensor):
            return combine(op, self, other) if isinstance(other, Value | numbers.Number) else NotImplemented
        truth = (self.buffer is other.buffer) == (op == "==")
        return truth if self.ndim or other.ndim else _ScalarComparison(combine(op, self, other), truth)

    def __bool__(self) -> bool:  # type: ignore[override]
        return True

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, shape={self.shape}, dtype={self.dtype!r})"


@attrs.frozen(eq=False)
class Reduction:
    """`accumulators` start at `identities` and become `updates` at each point of `axes`.

    Its results are the first accumulators. `hidden` names the others.
    """

    axes: tuple[ReduceAxis, ...]
    accumulators: tuple[Var, ...]
    identities: tuple[Expr, ...]
    updates: tuple[Expr, ...]
    hidden: tuple[str, ...] = ()


class Reduced(Value):
    """One result of a reduction. It can only be what a compute function returns."""

    def __init__(self, reduction: Reduction, position: int) -> None:
        self.reduction, self.position, self.depth = reduction, position, 1

    @property
    def expr(self) -> Expr:  # type: ignore[override]
        raise ParseError("a reduction must be the whole result of te.compute; do the rest in another stage")

    def __repr__(self) -> str:
        return f"<reduction over {', '.join(axis.var.name for axis in self.reduction.axes)}>"


@attrs.frozen(eq=False)
class Stage:
    """One loop nest: at each value of `axes` below `extents`, `outputs` get `body`."""

    name: str
    axes: tuple[Var, ...]
    extents: tuple[Expr, ...]
    outputs: tuple[TensorBuffer, ...]
    body: tuple[Expr, ...] | Reduction
    annotations: Annotations = attrs.field(factory=dict)
    #: The placeholders that it declares constant.
    constants: tuple[TensorBuffer, ...] = ()

    def loads(self) -> list[Load]:
        exprs = [*self.body] if isinstance(self.body, tuple) else [*self.body.updates, *self.body.identities]
        if isinstance(self.body, Reduction):
            exprs += [limit for axis in self.body.axes for limit in (axis.start, axis.extent)]
        return loads_in(*exprs)

    def inputs(self) -> list[TensorBuffer]:
        return [load.buffer for load in self.loads() if isinstance(load.buffer, TensorBuffer)]


@attrs.frozen(eq=False)
class Scan:
    """The stages of `first` run once. Then those of `cell` run in turn at each value of their first axis, the time."""

    name: str
    time: BlockIter
    first: tuple[Stage, ...]
    cell: tuple[Stage, ...]

    @property
    def outputs(self) -> tuple[TensorBuffer, ...]:
        return tuple(buffer for stage in self.cell for buffer in stage.outputs)

    @property
    def constants(self) -> tuple[TensorBuffer, ...]:
        return tuple(buffer for stage in self.cell for buffer in stage.constants)

    def inputs(self) -> list[TensorBuffer]:
        own = set(self.outputs)
        return [buffer for stage in (*self.first, *self.cell) for buffer in stage.inputs() if buffer not in own]


def in_dependence_order(roots: Sequence[TensorBuffer]) -> Iterator[TensorBuffer]:
    seen: set[TensorBuffer] = set()
    pending = [(buffer, False) for buffer in reversed(roots)]
    while pending:
        buffer, is_ready = pending.pop()
        if is_ready:
            yield buffer
        elif buffer not in seen:
            seen.add(buffer)
            pending.append((buffer, True))
            pending.extend((source, False) for stage in buffer.stages for source in reversed(stage.inputs()))


def assemble(arguments: Sequence[TensorBuffer | Var], name: str) -> PrimFunc:
    """The function that computes the stages among `arguments`, and all that they need."""
    listed = set(arguments)
    if len(listed) != len(arguments):
        raise ParseError("an argument is listed twice")
    needed = list(in_dependence_order([item for item in arguments if isinstance(item, TensorBuffer)]))
    if missing := [buffer.name for buffer in needed if not buffer.stages and buffer not in listed]:
        raise ParseError(f"the placeholder {missing[0]} is read, but is not among the arguments")
    stages = list(dict.fromkeys(stage for buffer in needed for stage in buffer.stages))
    outputs = [buffer for stage in stages for buffer in stage.outputs]
    buffers: dict[Buffer, Buffer] = {old: Buffer(old.name, old.shape, old.dtype) for old in (*needed, *outputs)}
    params = tuple(item if isinstance(item, Var) else buffers[item] for item in arguments)
    known = free_variables(*(part for item in params for part in ((item,) if isinstance(item, Var) else item.shape)))
    taken = {"root": 0}
    nests = []
    for stage in stages:
        nests.append(_loops_of(stage, buffers, taken))
        _check_variables(nests[-1], stage.name, known)
    temporaries = tuple(buffers[buffer] for buffer in outputs if buffer not in listed)
    root = Block("root", (), (), sequence(nests), allocations=temporaries)
    func = PrimFunc(params, flatten_lets(root), name, {"tirx.noalias": True})
    constants = [buffers[buffer] for stage in stages for buffer in stage.constants if buffer in listed]
    return func.with_constants(*dict.fromkeys(constants)) if constants else func


def _loops_of(stage: Stage | Scan, buffers: dict[Buffer, Buffer], taken: dict[str, int]) -> Stmt:
    if isinstance(stage, Stage):
        return _StageLoops(stage, buffers).build(taken)
    first = [_StageLoops(each, buffers).build(taken) for each in stage.first]
    time = attrs.evolve(stage.time, var=Var(stage.time.var.name, stage.time.var.dtype))
    cell = sequence(_StageLoops(each, buffers, time).build(taken) for each in stage.cell)
    return sequence([*first, For(time.var, time.extent, cell, start=time.start)])


def _check_variables(nest: Stmt, stage: str, known: set[Var]) -> None:
    defined = set(known)
    for stmt in walk(nest):
        if unknown := free_variables(*own_expressions(stmt)) - defined:
            raise ParseError(
                f"{stage} uses {min(var.name for var in unknown)}, which is not one of its axes, "
                "an argument, or a size in an argument's shape"
            )
        if isinstance(stmt, For | Let):
            defined.add(stmt.var)
        elif isinstance(stmt, Block):
            defined.update(axis.var for axis in stmt.iters)


def _fresh_name(name: str, taken: dict[str, int]) -> str:
    """`taken` holds the names in use, each with the last suffix that was tried on it."""
    fresh = name
    while fresh in taken:
        taken[name] += 1
        fresh = f"{name}_{taken[name]}"
    taken[fresh] = 0
    return fresh


class _StageLoops:
    """The loops of a stage, with its blocks in them. In a scan, the loop `time` is given, and binds the first axis."""

    def __init__(self, stage: Stage, buffers: dict[Buffer, Buffer], time: BlockIter | None = None) -> None:
        self._stage, self._buffers = stage, buffers
        self._axes = [BlockIter(var, extent) for var, extent in zip(stage.axes, stage.extents, strict=True)]
        if isinstance(stage.body, Reduction):
            self._axes += [BlockIter(axis.var, axis.extent, IterKind.REDUCE, axis.start) for axis in stage.body.axes]
        if len(self._axes) >= MAX_STATEMENT_DEPTH:
            raise LimitError(f"{stage.name} has {len(self._axes)} axes, and {NESTING_LIMIT}")
        self._loops = {axis.var: Var(axis.var.name, axis.var.dtype) for axis in self._axes}
        self._given = int(time is not None)
        if time is not None:
            self._axes[0] = attrs.evolve(time, var=stage.axes[0])
            self._loops[stage.axes[0]] = time.var

    def build(self, taken: dict[str, int]) -> Stmt:
        stage = self._stage
        if isinstance(stage.body, Reduction):
            nest: Stmt = self._block(_fresh_name(stage.name, taken), stage.outputs, stage.body)
        else:
            names = [stage.name] if len(stage.body) == 1 else [out.name.replace(".", "_") for out in stage.outputs]
            parts = zip(names, stage.outputs, stage.body, strict=True)
            nest = sequence(self._block(_fresh_name(name, taken), (output,), value) for name, output, value in parts)
        for axis in reversed(self._axes[self._given :]):
            start, extent = self._domain(axis)
            nest = For(self._loops[axis.var], extent, nest, start=start)
        return nest

    def _domain(self, axis: BlockIter) -> tuple[Expr, Expr]:
        return self._renamed(axis.start, self._loops), self._renamed(axis.extent, self._loops)

    def _renamed(self, expr: Expr, values: Mapping[Var, Expr]) -> Expr:
        def rename(node: Expr) -> Expr:
            if isinstance(node, Load):
                return Load(self._buffers[node.buffer], node.indices)
            return values.get(node, node) if isinstance(node, Var) else node

        return rewrite_expr(expr, rename)

    def _block(self, name: str, outputs: Sequence[Buffer], body: Expr | Reduction) -> Block:
        own = {var: Var(f"v_{var.name}", var.dtype) for var in self._loops}
        targets = [Load(self._buffers[output], tuple(own[var] for var in self._stage.axes)) for output in outputs]
        if isinstance(body, Reduction):
            values: dict[Var, Expr] = {**own, **dict(zip(body.accumulators, targets, strict=True))}
            init = _assign(targets, [self._renamed(value, values) for value in body.identities], in_parallel=False)
            update = _assign(targets, [self._renamed(value, values) for value in body.updates], in_parallel=True)
        else:
            init, update = None, _assign(targets, [self._renamed(body, own)], in_parallel=False)
        if not own:
            return Block(name, (BlockIter(Var("vi"), ONE),), (ZERO,), update, annotations=self._stage.annotations)
        domains = [(axis, *self._domain(axis)) for axis in self._axes]
        iters = tuple(BlockIter(own[axis.var], extent, axis.kind, start) for axis, start, extent in domains)
        return Block(name, iters, tuple(self._loops.values()), update, init=init, annotations=self._stage.annotations)


def _assign(targets: list[Load], values: list[Expr], in_parallel: bool) -> Stmt:
    """Store each value. With `in_parallel`, all are evaluated before any is stored."""
    held = [Var(f"v_{target.buffer.name}", target.dtype) for target in targets] if in_parallel and targets[1:] else []
    stored: Sequence[Expr] = held or values
    body = sequence(Store(target.buffer, target.indices, value) for target, value in zip(targets, stored, strict=True))
    for var, value in reversed(list(zip(held, values, strict=False))):
        body = Let(var, value, body)
    return body
