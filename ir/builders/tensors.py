"""Tensors, the stages that compute them, and the function that a graph of stages becomes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import attrs

from loopwright.ir import operators
from loopwright.ir.builders.values import ReduceAxis, Value, build, wrap_size
from loopwright.ir.errors import ParseError
from loopwright.ir.expr import ONE, ZERO, Buffer, Expr, Load, Var
from loopwright.ir.stmt import Block, BlockIter, For, IterKind, Let, PrimFunc, Stmt, Store, sequence
from loopwright.ir.visit import free_variables, loads_in, own_expressions, rewrite_expr, walk


@attrs.frozen(eq=False)
class TensorBuffer(Buffer):
    """A buffer that knows its tensor, so that a stage's loads lead to its producers. No function holds one."""

    stages: list[Stage] = attrs.field(factory=list, repr=False)


class Tensor:
    """An array in a tensor expression. Index it with `A[i, j]` or `A(i, j)`."""

    def __init__(self, buffer: TensorBuffer) -> None:
        self.buffer = buffer
        self.name, self.dtype, self.ndim = buffer.name, buffer.dtype, len(buffer.shape)
        self.shape = tuple(map(wrap_size, buffer.shape))

    def __getitem__(self, indices: Any) -> Value:
        return self(*indices) if isinstance(indices, tuple) else self(indices)

    def __call__(self, *indices: Any) -> Value:
        return build(lambda *subscripts: operators.load(self.buffer, subscripts), *indices)

    def __iter__(self) -> NoReturn:
        raise ParseError(f"{self.name} is one tensor, and cannot be unpacked or iterated over")

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, shape={self.shape}, dtype={self.dtype!r})"


@attrs.frozen(eq=False)
class Reduction:
    """`accumulators` start at `identities` and become `updates` at each point of `axes`."""

    axes: tuple[ReduceAxis, ...]
    accumulators: tuple[Var, ...]
    identities: tuple[Expr, ...]
    updates: tuple[Expr, ...]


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
    """One block: at each value of `axes`, `outputs` get `body`."""

    name: str
    axes: tuple[Var, ...]
    outputs: tuple[TensorBuffer, ...]
    body: Expr | Reduction

    def inputs(self) -> list[TensorBuffer]:
        exprs = [self.body] if isinstance(self.body, Expr) else [*self.body.updates, *self.body.identities]
        if isinstance(self.body, Reduction):
            exprs += [limit for axis in self.body.axes for limit in (axis.start, axis.extent)]
        return [load.buffer for load in loads_in(*exprs) if isinstance(load.buffer, TensorBuffer)]


def _in_dependence_order(roots: Sequence[TensorBuffer]) -> Iterator[TensorBuffer]:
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
    if len(set(arguments)) != len(arguments):
        raise ParseError("an argument is listed twice")
    needed = list(_in_dependence_order([item for item in arguments if isinstance(item, TensorBuffer)]))
    if missing := [buffer.name for buffer in needed if not buffer.stages and buffer not in arguments]:
        raise ParseError(f"the placeholder {missing[0]} is read, but is not among the arguments")
    stages = list(dict.fromkeys(stage for buffer in needed for stage in buffer.stages))
    outputs = [buffer for stage in stages for buffer in stage.outputs]
    buffers: dict[Buffer, Buffer] = {old: Buffer(old.name, old.shape, old.dtype) for old in (*needed, *outputs)}
    params = tuple(item if isinstance(item, Var) else buffers[item] for item in arguments)
    known = free_variables(*(part for item in params for part in ((item,) if isinstance(item, Var) else item.shape)))
    taken: set[str] = {"root"}
    nests = []
    for stage in stages:
        block_name, suffix = stage.name, 0
        while block_name in taken:
            block_name = f"{stage.name}_{(suffix := suffix + 1)}"
        taken.add(block_name)
        nests.append(_loop_nest(stage, block_name, buffers))
        _check_variables(nests[-1], stage.name, known)
    temporaries = tuple(buffers[buffer] for buffer in outputs if buffer not in arguments)
    root = Block("root", (), (), sequence(nests), allocations=temporaries)
    return PrimFunc(params, root, name, {"tirx.noalias": True})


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


def _loop_nest(stage: Stage, name: str, buffers: dict[Buffer, Buffer]) -> Stmt:
    domains = [
        (var, ZERO, extent, IterKind.SPATIAL) for var, extent in zip(stage.axes, stage.outputs[0].shape, strict=True)
    ]
    reduce_axes = stage.body.axes if isinstance(stage.body, Reduction) else ()
    axes: list[tuple[Var, Expr, Expr, IterKind]] = [*domains]
    axes += [(axis.var, axis.start, axis.extent, IterKind.REDUCE) for axis in reduce_axes]
    loop_vars: dict[Expr, Expr] = {var: Var(var.name, var.dtype) for var, *_ in axes}
    iter_vars: dict[Expr, Expr] = {var: Var(f"v_{var.name}", var.dtype) for var, *_ in axes}

    def renamed(expr: Expr, values: dict[Expr, Expr]) -> Expr:
        def rename(node: Expr) -> Expr:
            if isinstance(node, Load):
                return Load(buffers[node.buffer], node.indices)
            return values.get(node, node) if isinstance(node, Var) else node

        return rewrite_expr(expr, rename)

    point = tuple(iter_vars[var] for var in stage.axes)
    targets = [Load(buffers[output], point) for output in stage.outputs]
    if isinstance(stage.body, Reduction):
        iter_vars.update(zip(stage.body.accumulators, targets, strict=True))
        init = _assign(targets, [renamed(value, iter_vars) for value in stage.body.identities], in_parallel=False)
        body = _assign(targets, [renamed(value, iter_vars) for value in stage.body.updates], in_parallel=True)
    else:
        init, body = None, _assign(targets, [renamed(stage.body, iter_vars)], in_parallel=False)
    loops = [
        (_var(loop_vars[var]), renamed(start, loop_vars), renamed(extent, loop_vars)) for var, start, extent, _ in axes
    ]
    iters = tuple(
        BlockIter(_var(iter_vars[var]), extent, kind, start)
        for (var, _, _, kind), (_, start, extent) in zip(axes, loops, strict=True)
    )
    bindings: tuple[Expr, ...] = tuple(var for var, _, _ in loops)
    nest: Stmt = Block(name, iters or (BlockIter(Var("vi"), ONE),), bindings or (ZERO,), body, init=init)
    for var, start, extent in reversed(loops):
        nest = For(var, extent, nest, start=start)
    return nest


def _var(expr: Expr) -> Var:
    assert isinstance(expr, Var)
    return expr


def _assign(targets: list[Load], values: list[Expr], in_parallel: bool) -> Stmt:
    """Store each value. With `in_parallel`, all are evaluated before any is stored."""
    held = [Var(f"v_{target.buffer.name}", target.dtype) for target in targets] if in_parallel and targets[1:] else []
    stored: Sequence[Expr] = held or values
    body = sequence(Store(target.buffer, target.indices, value) for target, value in zip(targets, stored, strict=True))
    for var, value in reversed(list(zip(held, values, strict=False))):
        body = Let(var, value, body)
    return body
