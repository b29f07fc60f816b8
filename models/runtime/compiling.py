"""The machine code of one task: the stages that pack its weights, and the rest. It is kept in the disk cache."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Callable
from typing import TypeVar

import attrs

from loopwright.backends import cache
from loopwright.backends.binary import compile_function
from loopwright.backends.cpu_kernel import CpuKernel
from loopwright.backends.targets.cpu import Target, host_target, runnable_target
from loopwright.ir.errors import ArgumentError, PerformanceWarning, TraceError
from loopwright.ir.maps.parameter_layouts import LAYOUTS_KEY
from loopwright.ir.stmt import PrimFunc
from loopwright.ir.transform.split_constants import split_constants
from loopwright.ir.visit import size_variables
from loopwright.models.tasks import Task
from loopwright.schedule.postprocess import carry_out_requests
from loopwright.schedule.schedule import Schedule
from loopwright.trace.trace import Trace

_Made = TypeVar("_Made")


@attrs.frozen
class Piece:
    """A function as text, and its `Binary` as bytes."""

    text: str
    binary: bytes

    @classmethod
    def of(cls, func: PrimFunc, target: Target) -> Piece:
        return cls(func.script(), compile_function(func, target).to_bytes())


@attrs.frozen
class TaskCode:
    """`prepare` takes the weights named in `sources`, and writes packed ones. `piece` takes those, then `slots`.

    `slots` name parameters of the task, and sizes. `remarks` are the scheduler's, on nests that it left slow.
    """

    prepare: CpuKernel | None
    sources: tuple[str, ...]
    piece: Piece
    slots: tuple[str, ...]
    remarks: tuple[str, ...]


def compile_task(task: Task, target: Target, trace: Trace | None) -> TaskCode:
    """With the schedule that `trace` gives, or else an automatic one."""

    def make() -> TaskCode:
        func, remarks = _automatic(task, target) if trace is None else (_replayed(task, trace), ())
        split, here = split_constants(func), runnable_target(target)
        prepare = CpuKernel(split.prepare, here, compile_function(split.prepare, here)) if split.packed else None
        slots = (*split.rest.params[len(split.packed) :], *size_variables(split.rest))
        sources, piece = tuple(each.name for each in split.sources), Piece.of(split.rest, target)
        return TaskCode(prepare and prepare.without_program(), sources, piece, tuple(x.name for x in slots), remarks)

    choice = repr(sorted(task.sizes.items())) if trace is None else repr(trace.as_json())
    code = cached(make, target, "task", task.text, choice)
    for remark in code.remarks:
        warnings.warn(f"in the task {task.name}, {remark}", PerformanceWarning, stacklevel=4)
    return code


def cached(make: Callable[[], _Made], target: Target, *key: str) -> _Made:
    machines = (part for each in (target, host_target()) for part in (repr(each), *sorted(each.features)))
    whole = (cache.compiler_version(), *machines, *key)
    result: _Made = pickle.loads(cache.fetch(whole, lambda: pickle.dumps(make())))
    return result


def _automatic(task: Task, target: Target) -> tuple[PrimFunc, tuple[str, ...]]:
    sch, remarks = task.schedule_with_remarks(target)
    return next(iter(sch.mod.functions.values())), remarks


def _replayed(task: Task, trace: Trace) -> PrimFunc:
    sch = Schedule(task.func, seed=0)
    try:
        trace.apply_to_schedule(sch)
    except TraceError as error:
        raise TraceError(f"the schedule for the task {task.name} does not fit its program: {error}") from None
    carry_out_requests(sch)
    (func,) = sch.mod.functions.values()
    if LAYOUTS_KEY in func.attributes:
        raise ArgumentError(
            f"the schedule for the task {task.name} changes the layout of a parameter, whose memory the model "
            "provides; lay out a cache_read of it instead"
        )
    return func
