"""`te.scan`: a recurrence along the first axis, as one serial loop around the stages that depend on the state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from loopwright.ir.arith.index import to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.builders.tensors import Reduction, Scan, Stage, Tensor, TensorBuffer, in_dependence_order
from loopwright.ir.builders.values import as_items
from loopwright.ir.errors import ParseError
from loopwright.ir.expr import ZERO, Buffer, Expr, Load, Var, find_constant, is_index
from loopwright.ir.stmt import BlockIter, IterKind
from loopwright.ir.text.spans import extent_between
from loopwright.ir.visit import rewrite_expr


def scan(
    init: Any,
    update: Any,
    state_placeholder: Any,
    inputs: Any = None,
    name: str = "scan",
    tag: str = "",
    attrs: Any = None,
) -> Any:
    """The tensor whose first rows are `init`, and whose later rows are those of `update`.

    `update` reads the earlier rows of the result through `state_placeholder`. Each of the three may be a list, for
    several states that advance together. TVM's `inputs`, `tag` and `attrs` change nothing.
    """
    inits, updates, states = (_buffers(each, name) for each in (init, update, state_placeholder))
    if len(inits) == len(states):
        inits = [(state.dtype == "float64" and x.double) or x for x, state in zip(inits, states, strict=True)]
    _check_shapes(inits, updates, states, name)
    labels = [name] if len(states) == 1 else [f"{name}.v{position}" for position in range(len(states))]
    results = [TensorBuffer(label, state.shape, state.dtype) for label, state in zip(labels, states, strict=True)]
    cell = _find_cell(updates, states, name)
    own = {old: TensorBuffer(old.name, old.shape, old.dtype) for stage in cell for old in stage.outputs}
    renamed: dict[Buffer, TensorBuffer] = dict([*own.items(), *zip([*updates, *states], results * 2, strict=True)])
    start, stop = inits[0].shape[0], states[0].shape[0]
    time = BlockIter(cell[-1].axes[0], extent_between(start, stop), IterKind.SCAN, start)
    for stage in cell:
        _check_times(stage, time, states, updates, [buffer for buffer in own if buffer not in updates])
    first = tuple(map(_copy, inits, results))
    whole = Scan(name, time, first, tuple(_with_buffers(stage, renamed) for stage in cell))
    for output in whole.outputs:
        output.stages.append(whole)
    return Tensor(results[0]) if len(results) == 1 else tuple(map(Tensor, results))


def _buffers(tensors: Any, name: object) -> list[TensorBuffer]:
    if not isinstance(name, str):
        raise ParseError(f"a name must be a string, not {type(name).__name__}")
    if not all(isinstance(tensor, Tensor) and tensor.ndim for tensor in as_items(tensors)):
        raise ParseError(f"{name} takes tensors whose first axis is the time, or lists of them")
    return [tensor.buffer for tensor in as_items(tensors)]


def _same(first: Sequence[Expr], second: Sequence[Expr]) -> bool:
    return list(map(to_index, first)) == list(map(to_index, second))


def _check_shapes(
    inits: list[TensorBuffer], updates: list[TensorBuffer], states: list[TensorBuffer], name: str
) -> None:
    if not 0 < len(inits) == len(updates) == len(states) == len(set(states)) == len(set(updates)):
        raise ParseError(f"{name} needs one init and one update of its own for each state")
    for init, update, state in zip(inits, updates, states, strict=True):
        if state.stages or not update.stages:
            raise ParseError(f"the state of {name} must be a te.placeholder, and its update a te.compute")
        if not _same(update.shape, state.shape) or not _same(init.shape[1:], state.shape[1:]):
            raise ParseError(
                f"{update.name} must have the shape of {state.name}, and so must {init.name} after its first axis"
            )
        if other := next((each for each in (init, update) if each.dtype != state.dtype), None):
            raise ParseError(
                f"{other.name} is {other.dtype}, but {state.name} is {state.dtype}; convert it with .astype"
            )
        if not _same([init.shape[0], state.shape[0]], [inits[0].shape[0], states[0].shape[0]]):
            raise ParseError(f"the states of {name} must have equally many rows, and so must their inits")
        if (find_constant(to_index(extent_between(init.shape[0], state.shape[0])).compact()) or 0) < 0:
            raise ParseError(f"{init.name} has more rows than {state.name}")
    if not set(states).isdisjoint(in_dependence_order(inits)):
        raise ParseError(f"an init of {name} cannot read its state")


def _find_cell(updates: list[TensorBuffer], states: list[TensorBuffer], name: str) -> list[Stage]:
    """The updates, and the stages between the states and them, producers first."""
    moving, cell = set(states), []
    for stage in dict.fromkeys(stage for buffer in in_dependence_order(updates) for stage in buffer.stages):
        if moving.isdisjoint(stage.inputs()) and set(updates).isdisjoint(stage.outputs):
            continue
        if not isinstance(stage, Stage):
            raise ParseError(f"the scan {stage.name} cannot stand inside the update of {name}")
        if not _same(stage.extents[:1], states[0].shape[:1]):
            raise ParseError(f"{stage.name} depends on the state of {name}, so its first axis must be the time")
        moving.update(stage.outputs)
        cell.append(stage)
    return cell


def _check_times(
    stage: Stage, time: BlockIter, states: list[TensorBuffer], updates: list[TensorBuffer], others: list[TensorBuffer]
) -> None:
    """Refuse a read of a row that does not exist yet. The other stages of the cell hold only the present row."""
    now = stage.axes[0]
    domains = [(now, time.start, time.extent)]
    domains += [(var, ZERO, extent) for var, extent in zip(stage.axes[1:], stage.extents[1:], strict=True)]
    if isinstance(stage.body, Reduction):
        domains += [(axis.var, axis.start, axis.extent) for axis in stage.body.axes]
    ranges = Ranges().with_loops((var, to_index(start), to_index(extent)) for var, start, extent in domains)
    for load in stage.loads():
        if load.buffer not in (*states, *updates, *others):
            continue
        row, age = load.indices[0], to_index(now) - to_index(load.indices[0])
        if load.buffer in states and not (is_index(row) and ranges.is_nonnegative(age - 1)):
            raise ParseError(
                f"{stage.name} reads {load.buffer.name} at the time {row}, but a state is known only before {now.name};"
                f" read it at {now.name} - 1"
            )
        if load.buffer not in states and not _same([row], [now]):
            raise ParseError(
                f"{stage.name} reads {load.buffer.name} at the time {row}, but that is known only at {now.name};"
                " read earlier rows through a state"
            )


def _copy(init: TensorBuffer, result: TensorBuffer) -> Stage:
    axes = tuple(Var(f"i{position}", extent.dtype) for position, extent in enumerate(init.shape))
    return Stage(f"{result.name.replace('.', '_')}_init", axes, init.shape, (result,), (Load(init, axes),))


def _with_buffers(stage: Stage, renamed: Mapping[Buffer, TensorBuffer]) -> Stage:
    def swap(node: Expr) -> Expr:
        return Load(renamed[node.buffer], node.indices) if isinstance(node, Load) and node.buffer in renamed else node

    def swapped(exprs: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(rewrite_expr(expr, swap) for expr in exprs)

    body = stage.body
    if isinstance(body, Reduction):
        body = attrs.evolve(body, identities=swapped(body.identities), updates=swapped(body.updates))
    else:
        body = swapped(body)
    return attrs.evolve(stage, outputs=tuple(renamed[output] for output in stage.outputs), body=body)
