"""A good schedule with no measuring: the default space, with every decision at the model's choice."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from loopwright.backends.targets.cpu import Target
from loopwright.backends.targets.gpu import GpuTarget
from loopwright.ir.errors import PerformanceWarning
from loopwright.ir.stmt import IRModule, PrimFunc
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.space import DefaultSpace, Rule
from loopwright.tuning.search.decisions import run_space


def auto_schedule(
    func: PrimFunc | IRModule, target: Target | GpuTarget, rules: Sequence[Rule] | None = None
) -> Schedule:
    space = DefaultSpace(target, rules)
    sch = run_space(func, space)
    notes = [note for outcome in space.outcomes.values() for note in outcome.notes]
    if isinstance(target, GpuTarget):
        from loopwright.tuning.auto.gpu.slow_nests import describe_slow_nests

        notes += [note for each in sch.mod.functions.values() for note in describe_slow_nests(each)]
    for note in notes:
        warnings.warn(note, PerformanceWarning, stacklevel=3)
    return sch
