"""`lw.build` for a model: which schedule each task gets."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from loopwright.backends.runtime.signature import Signature
from loopwright.backends.targets.cpu import Target
from loopwright.backends.targets.gpu import GpuTarget
from loopwright.backends.targets.parser import parse_target
from loopwright.ir.builders import te
from loopwright.ir.errors import ArgumentError, BuildError, brief
from loopwright.ir.stmt import Block, PrimFunc, sequence
from loopwright.models.model import Model
from loopwright.models.runtime.executable import ModelKernel, build_model
from loopwright.schedule.schedule import Schedule
from loopwright.trace.trace import Trace

PathLike = str | os.PathLike[str]
Schedules = Mapping[str, Schedule | Trace | PathLike]


def build_with_schedules(
    model: Model, target: str | Target | GpuTarget, database: PathLike | None, schedules: Schedules | None
) -> ModelKernel:
    machine = cpu_target(target)
    return build_model(model, machine, choose_traces(model, machine, database, schedules))


def cpu_target(target: str | Target | GpuTarget) -> Target:
    if isinstance(machine := parse_target(target), GpuTarget):
        raise BuildError("a model is built for a CPU; for a GPU, build its tasks one by one")
    return machine


def choose_traces(
    model: Model, target: Target, database: PathLike | None, schedules: Schedules | None
) -> dict[str, Trace]:
    """By the names of the tasks that do not get the automatic schedule."""
    if not isinstance(schedules, Mapping | None):
        raise ArgumentError(f"schedules must be a dict from the names of tasks to schedules, not {brief(schedules)}")
    traces = {model.task(name).name: _as_trace(name, given) for name, given in (schedules or {}).items()}
    if database is None:
        return traces
    from loopwright.models.tuning.records import read_traces

    return read_traces(database, [task for task in model.tasks if task.name not in traces], target) | traces


def declare_inputs(model: Model) -> PrimFunc:
    """A function that does nothing with the model's inputs, against which arrays can be checked before a build."""
    inputs = (te.placeholder(each.shape, each.dtype, each.name).buffer for each in model.graph.inputs)
    return PrimFunc(tuple(inputs), Block("root", (), (), sequence([])), name=model.name)


def sizes_of_inputs(model: Model, inputs: Sequence[Any]) -> dict[str, int]:
    signature = Signature.of(declare_inputs(model))
    return {var.name: int(size) for var, size in signature.infer_sizes(signature.assign(inputs, {})).items()}


def _as_trace(name: str, given: object) -> Trace:
    if isinstance(given, Schedule):
        return given.trace
    if isinstance(given, str | os.PathLike):
        return Trace.load(given)
    if not isinstance(given, Trace):
        raise ArgumentError(f"the task {name} needs a schedule, a trace or a trace file, not {brief(given)}")
    return given
