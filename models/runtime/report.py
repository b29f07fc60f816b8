"""Where the time of a model's call goes."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from loopwright.backends.abi import NestCall
from loopwright.backends.profiling.timing import Timing, format_seconds


@attrs.frozen
class TaskTime:
    """`seconds` are those of all its `count` uses in one call. `description` lists its largest arrays."""

    name: str
    count: int
    seconds: float
    share: float
    description: str


@attrs.frozen(repr=False)
class ModelReport:
    """The time of a call, and of each task within whole calls, slowest first."""

    timing: Timing
    tasks: tuple[TaskTime, ...]
    weight_bytes: int
    notes: tuple[str, ...]

    def as_json(self) -> dict[str, Any]:
        tasks = list(map(attrs.asdict, self.tasks))
        return {
            "seconds": self.timing.median,
            "weight_bytes": self.weight_bytes,
            "tasks": tasks,
            "notes": [*self.notes],
        }

    def __repr__(self) -> str:
        width = max((len(task.name) for task in self.tasks), default=0) + 2
        lines = [f"{format_seconds(self.timing.median)} a call, with {self.weight_bytes / 2**20:.1f} MiB of weights"]
        lines.append(f"{'task':{width}}{'uses':>4}{'time':>11}{'share':>7}  arrays")
        lines += [
            f"{x.name:{width}}{x.count:4}{format_seconds(x.seconds):>11}{x.share:7.0%}  {x.description}"
            for x in self.tasks
        ]
        return "\n".join([*lines, *(f"not honoured: {note}" for note in self.notes)])


def time_by_task(
    nests: Sequence[tuple[NestCall, float]], titles: Sequence[str], descriptions: Mapping[str, str]
) -> tuple[TaskTime, ...]:
    """`titles` has the name of the task for each use."""
    seconds, counts = collections.defaultdict[str, float](float), collections.Counter(titles)
    for nest, time in nests:
        seconds[nest.title] += time
    total = sum(seconds.values()) or 1
    tasks = (TaskTime(x, counts[x], seconds[x], seconds[x] / total, text) for x, text in descriptions.items())
    return tuple(sorted(tasks, key=lambda task: -task.seconds))
