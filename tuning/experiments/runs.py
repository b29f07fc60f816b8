"""One search of an experiment, and its best time so far."""

from __future__ import annotations

import itertools
import math

import attrs

from loopwright.backends.profiling.timing import format_seconds
from loopwright.tuning.search.trials import Trial


@attrs.frozen(repr=False)
class SearchRun:
    """The `trials` of one strategy and seed on one program, in the order of their measuring.

    `optimum` is set only in a replay. It is the best time in the recorded space, and the trials' times are recorded.
    """

    program: str
    strategy: str
    seed: int
    trials: tuple[Trial, ...]
    optimum: float | None = None

    @property
    def is_recorded(self) -> bool:
        return self.optimum is not None

    @property
    def best_so_far(self) -> list[float]:
        """The least seconds after each trial. It is infinite until one has succeeded."""
        return list(itertools.accumulate((trial.seconds or math.inf for trial in self.trials), min))

    @property
    def seconds(self) -> float:
        return min(self.best_so_far, default=math.inf)

    @property
    def fraction_of_optimum(self) -> float | None:
        """The best trial's speed over the optimum's. None unless the space is recorded."""
        return None if self.optimum is None else self.optimum / self.seconds

    def find_trials_to(self, seconds: float) -> int | None:
        """How many trials it took to reach a time, or None if none did."""
        return next((count for count, best in enumerate(self.best_so_far, 1) if best <= seconds), None)

    def __repr__(self) -> str:
        best = format_seconds(self.seconds) if self.seconds < math.inf else "no valid candidate"
        share = f", {self.fraction_of_optimum:.1%} of the optimum (recorded times)" if self.is_recorded else ""
        count = len(self.trials)
        return f"<{self.strategy}, seed {self.seed}: {best} after {count} trial{'s' * (count != 1)}{share}>"
