"""Two builds of one model, timed in turns, so that a change in the machine's load meets both."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from typing import Any

import attrs

from loopwright.models.runtime.executable import ModelKernel
from loopwright.models.runtime.report import ModelReport
from loopwright.tuning.search.playoff import LEAD, LEAST_ROUNDS, Gain

_ROUNDS = 9
_SECONDS = 0.01


@attrs.frozen
class Race:
    """A report of each build from each round."""

    old: Sequence[ModelReport]
    new: Sequence[ModelReport]

    def gain(self, task: str | None = None) -> Gain:
        """Of a task within whole calls, or else of the whole call."""
        return Gain.of(_times(self.new, task), _times(self.old, task))

    def seconds(self, task: str | None = None) -> tuple[float, float]:
        """The old and the new median."""
        return statistics.median(_times(self.old, task)), statistics.median(_times(self.new, task))

    def confirms(self, task: str) -> bool:
        """The task must win three rounds of four, and not at the cost of the others, whose data it may evict."""
        rounds = zip(_times(self.old, task), _times(self.new, task), strict=True)
        is_ahead = sum(new < old for old, new in rounds) >= 0.75 * len(self.old) and self.gain(task).ratio > LEAD
        return is_ahead and self.gain().ratio >= 1


def race(old: ModelKernel, new: ModelKernel, inputs: Sequence[Any], wish: float, deadline: float) -> Race | None:
    """Rounds beyond the least number end at the moment `wish`. None if even those do not fit before the `deadline`."""
    reports: tuple[list[ModelReport], list[ModelReport]] = [], []
    pace = 0.0
    for number in range(_ROUNDS):
        if (start := time.monotonic()) + pace > (deadline if number < LEAST_ROUNDS else min(wish, deadline)):
            break
        for side in (0, 1) if number % 2 else (1, 0):
            reports[side].append((old, new)[side].report(*inputs, seconds=_SECONDS))
        pace = time.monotonic() - start
    return Race(*reports) if len(reports[0]) >= LEAST_ROUNDS else None


def _times(reports: Sequence[ModelReport], task: str | None) -> list[float]:
    if task is None:
        return [report.timing.best for report in reports]
    return [max(each.seconds, 1e-9) for report in reports for each in report.tasks if each.name == task]
