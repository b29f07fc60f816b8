"""`lw.build` for a model: which schedule each task gets."""

from __future__ import annotations

import os
from collections.abc import Mapping

from loopwright.backends.targets.cpu import Target
from loopwright.backends.targets.gpu import GpuTarget
from loopwright.backends.targets.parser import parse_target
from loopwright.ir.errors import ArgumentError, BuildError, brief
from loopwright.models.model import Model
from loopwright.models.runtime.executable import ModelKernel, build_model
from loopwright.schedule.schedule import Schedule
from loopwright.trace.trace import Trace

PathLike = str | os.PathLike[str]


def build_with_schedules(
    model: Model,
    target: str | Target | GpuTarget,
    database: PathLike | None,
    schedules: Mapping[str, Schedule | Trace | PathLike] | None,
) -> ModelKernel:
    machine = parse_target(target)
    if isinstance(machine, GpuTarget):
        raise BuildError("a model is built for a CPU; for a GPU, build its tasks one by one")
    if not isinstance(schedules, Mapping | None):
        raise ArgumentError(f"schedules must be a dict from the names of tasks to schedules, not {brief(schedules)}")
    traces = {model.task(name).name: _as_trace(name, given) for name, given in (schedules or {}).items()}
    return build_model(model, machine, traces)


def _as_trace(name: str, given: object) -> Trace:
    if isinstance(given, Schedule):
        return given.trace
    if isinstance(given, str | os.PathLike):
        return Trace.load(given)
    if not isinstance(given, Trace):
        raise ArgumentError(f"the task {name} needs a schedule, a trace or a trace file, not {brief(given)}")
    return given
