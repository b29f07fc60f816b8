"""`build`, as users call it: the back ends' build, after the steps that a search has only asked for."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from loopwright.backends.kernel import Kernel
from loopwright.backends.targets.cpu import Target
from loopwright.backends.targets.gpu import GpuTarget
from loopwright.ir.errors import ArgumentError
from loopwright.ir.stmt import IRModule, PrimFunc
from loopwright.models import is_model
from loopwright.schedule.postprocess import carry_out_requests, has_requests
from loopwright.schedule.schedule import Schedule
from loopwright.trace.trace import Trace

if TYPE_CHECKING:
    from loopwright.models.model import Model


def build(
    x: Schedule | PrimFunc | IRModule | Model,
    target: str | Target | GpuTarget = "llvm",
    *,
    database: str | os.PathLike[str] | None = None,
    schedules: Mapping[str, Schedule | Trace | str | os.PathLike[str]] | None = None,
) -> Kernel:
    """Compile a schedule, a module, a function or a model.

    `target` is "llvm" for this CPU with all its features, "llvm -mcpu=NAME", "cuda" or "cuda-sim". For a module of
    several functions, `kernel["name"]` gives each one's kernel, and the kernel itself is that of "main". Open
    `meta_schedule.*` requests are carried out first, on a copy.

    A model's task gets the schedule, trace or trace file that `schedules` has under its name. Failing that, it gets the
    best that `tune` left in `database`, or else an automatic one.
    """
    from loopwright.backends import build as backends

    if is_model(x):
        from loopwright.models.building import build_with_schedules

        return build_with_schedules(x, target, database, schedules)
    if database is not None or schedules is not None:
        raise ArgumentError("database= and schedules= are for models; lw.jit takes a database for a program")
    program = x.mod if isinstance(x, Schedule) else x
    if not isinstance(program, PrimFunc | IRModule) or not has_requests(program):
        return backends.build(x, target)  # type: ignore[arg-type]  # A type guard does not narrow when it fails.
    sch = Schedule(program, seed=0)
    carry_out_requests(sch)
    return backends.build(sch.mod if isinstance(program, IRModule) else sch.mod["main"], target)
