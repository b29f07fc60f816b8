"""What each task may still gain, which decides whose turn it is and how long the turn lasts."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from loopwright.backends.profiling.peaks import peak_bandwidth, peak_flops
from loopwright.backends.verification.data_dependence import find_steering_sources
from loopwright.ir.analysis.work import count_work
from loopwright.ir.dtypes import is_float
from loopwright.ir.visit import size_variables
from loopwright.models.model import Model
from loopwright.models.runtime.report import ModelReport
from loopwright.models.tasks import Task, Use, without_repeats

#: The limits are estimates, so even a task that seems to be at them may gain this share of its time.
_LEAST_ROOM = 0.05
#: What is left of a task's promise after a turn, and the share of its room that a turn must win to restore it all.
_FADING, _FULL_SUCCESS = 0.35, 0.25
#: No turn takes more of the whole budget while other tasks wait, so that a fruitless one is soon noticed.
_LARGEST_SHARE = 0.25


@attrs.define(eq=False)
class Prospect:
    """A task's `seconds` in one call of the model, and the `floor` that the machine's limits put under them.

    `promise` is between 0 and 1, and follows what its latest turns gained. `note` says why it is not searched.
    """

    task: Task
    seconds: float
    floor: float
    promise: float = 1.0
    note: str = ""

    @property
    def room(self) -> float:
        return max(self.seconds - self.floor, _LEAST_ROOM * self.seconds)

    @property
    def hope(self) -> float:
        return 0.0 if self.note else self.room * self.promise

    def learn(self, speedup: float) -> None:
        """After a turn that made it `speedup` times as fast."""
        saved = self.seconds * (1 - 1 / speedup)
        self.promise = min(self.promise * _FADING + saved / self.room / _FULL_SUCCESS, 1)
        self.seconds -= saved


def find_prospects(model: Model, report: ModelReport) -> list[Prospect]:
    """Weights are read at the rate that memory of their total size allows, which tells whether they stay in a cache."""
    seconds, uses = {x.name: max(x.seconds, 1e-9) for x in report.tasks}, {use.task: use for use in model.uses}
    flops, bandwidth = peak_flops(), peak_bandwidth(max(report.weight_bytes, 1))
    prospects = []
    for task in model.tasks:
        floor = task.count * max(_operations(task) / flops, _weight_bytes(uses[task]) / bandwidth)
        note = "not searched: it indexes by data" if find_steering_sources(task.func) & {*task.func.params} else ""
        prospects.append(Prospect(task, seconds[task.name], floor, note=note))
    return prospects


def choose_turn(prospects: Sequence[Prospect]) -> tuple[Prospect, float] | None:
    """The most hopeful task, and its share of the whole budget."""
    if not (waiting := [each for each in prospects if each.hope > 0]):
        return None
    best = max(waiting, key=lambda each: each.hope)
    return best, 1.0 if len(waiting) == 1 else min(best.hope / sum(each.hope for each in waiting), _LARGEST_SHARE)


def _operations(task: Task) -> float:
    """In float operations. Dot-product instructions do up to four integer ones in the time of one."""
    work = count_work(task.func, {var: task.sizes[var.name] for var in size_variables(task.func)})
    return sum(count if is_float(dtype) else count / 4 for dtype, count in work.operations.items())


def _weight_bytes(use: Use) -> int:
    return sum(without_repeats(each.data).nbytes for each in use.arguments.values() if each.data is not None)
