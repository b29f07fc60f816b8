"""What the tuning of a model tells its caller, on the way and at the end."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from loopwright.backends.profiling.timing import format_seconds
from loopwright.models.model import Model
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.records.rows import aligned
from loopwright.tuning.search.playoff import LEAD, Gain


@attrs.frozen
class ModelProgress:
    """The `task` whose turn it is, after `count` trials in all. `done` is the share of the budget that is spent."""

    task: str
    count: int
    elapsed: float
    done: float
    improved: int

    def __str__(self) -> str:
        return f"{self.count} trials, {self.improved} task{'s' * (self.improved != 1)} improved, now {self.task}"


@attrs.frozen
class TaskOutcome:
    """The seconds of all `count` uses within a call, with the automatic schedule and with the one that was kept."""

    name: str
    count: int
    baseline_seconds: float
    seconds: float
    trials: int
    elapsed: float
    note: str


@attrs.frozen(repr=False)
class ModelTuningResult:
    """`schedules` has the tasks that do not keep the automatic one. `model` expects the sizes that were tuned.

    `seconds`, `baseline_seconds` and `gain` are those of whole calls, from final rounds that decided nothing, so luck
    in the search does not flatter them. `gain` is None if no schedule was kept, or those rounds had no time.
    """

    model: Model
    schedules: Mapping[str, Schedule]
    seconds: float
    baseline_seconds: float
    gain: Gain | None
    tasks: tuple[TaskOutcome, ...]
    elapsed: float
    seed: int
    interrupted: bool

    @property
    def is_better(self) -> bool:
        return self.gain is not None and self.gain.low > LEAD

    @property
    def verdict(self) -> str:
        """The gain in words, which claim no more than was shown."""
        if (gain := self.gain) is None:
            return "not compared with the automatic schedules" if self.schedules else "the automatic schedules stay"
        spread = f"{gain.low:.2f}x to {gain.high:.2f}x in {gain.rounds} rounds"
        return f"{f'{gain.ratio:.2f}x' if self.is_better else 'no better than'} the automatic schedules ({spread})"

    def as_json(self) -> dict[str, Any]:
        names = ("seconds", "baseline_seconds", "elapsed", "seed", "interrupted", "is_better", "verdict")
        return {
            **{name: getattr(self, name) for name in names},
            "gain": self.gain and attrs.asdict(self.gain),
            "tasks": list(map(attrs.asdict, self.tasks)),
            "traces": {name: sch.trace.as_json() for name, sch in self.schedules.items()},
        }

    def __repr__(self) -> str:
        rows = [["task", "uses", "automatic", "now", "trials", "searched", "schedule"]]
        for x in self.tasks:
            times = format_seconds(x.baseline_seconds), format_seconds(x.seconds)
            rows.append([x.name, str(x.count), *times, str(x.trials), f"{x.elapsed:.1f} s", x.note])
        effort = f"after {sum(x.trials for x in self.tasks)} trials in {self.elapsed:.1f} s"
        summary = f"{'interrupted; ' * self.interrupted}{format_seconds(self.seconds)} a call, {self.verdict}, {effort}"
        return "\n".join([*aligned(rows), summary])


@contextlib.contextmanager
def live_display() -> Iterator[Callable[[ModelProgress], None]]:
    """A bar on standard error. It is redrawn only between trials, so it never runs beside a timing."""
    from rich import progress as rich
    from rich.console import Console

    columns = rich.BarColumn(16), rich.TaskProgressColumn(), rich.TextColumn("{task.description}", markup=False)
    with rich.Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True) as display:
        bar = display.add_task("building the model", total=1)
        yield lambda progress: display.update(bar, completed=progress.done, description=str(progress), refresh=True)
