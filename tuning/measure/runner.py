"""What a tuner needs of whatever measures its candidates."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, runtime_checkable

from loopwright.backends.targets.parser import parse_target
from loopwright.ir.errors import ArgumentError, LoopwrightError, brief
from loopwright.tuning.search.state import BATCH_SIZE
from loopwright.tuning.search.trials import Candidate, Measurement
from loopwright.tuning.task import Machine, Task


@runtime_checkable
class Runner(Protocol):
    """Builds, checks and times candidates. Deadlines are on the clock of `time.monotonic`."""

    #: How many candidates `measure` would like at once.
    batch_size: int

    def open(self, task: Task) -> Machine:
        """Get ready for a task, and say where its candidates will run."""

    def measure(self, candidates: Iterable[Candidate], deadline: float) -> Iterator[tuple[Candidate, Measurement]]:
        """Each result as soon as it is known. Candidates that the deadline cuts off get none."""

    def compare(self, candidates: Sequence[Candidate], deadline: float) -> list[Measurement] | None:
        """Measure the candidates one right after the other on one machine, or give None if the time is too short."""

    def close(self) -> None: ...


class FunctionRunner:
    """Takes a function's word for each candidate's seconds, and builds and checks nothing.

    A deterministic function makes a search repeat exactly. It may raise a LoopwrightError to fail a candidate.
    """

    batch_size = BATCH_SIZE

    def __init__(self, cost: Callable[[Candidate], float]) -> None:
        self._cost = cost

    def open(self, task: Task) -> Machine:
        name = getattr(self._cost, "__qualname__", type(self._cost).__qualname__)
        return Machine(f"function {name}", parse_target(task.target))

    def measure(self, candidates: Iterable[Candidate], deadline: float) -> Iterator[tuple[Candidate, Measurement]]:
        for candidate in candidates:
            if time.monotonic() >= deadline:
                return
            yield candidate, self._ask(candidate)

    def compare(self, candidates: Sequence[Candidate], deadline: float) -> list[Measurement] | None:
        measurements = [measurement for _, measurement in self.measure(candidates, deadline)]
        return measurements if len(measurements) == len(candidates) else None

    def close(self) -> None:
        """It holds nothing."""

    def _ask(self, candidate: Candidate) -> Measurement:
        try:
            seconds = self._cost(candidate)
        except LoopwrightError as error:
            return Measurement("unbuilt", message=str(error))
        return Measurement("ok", check_positive("the result of the runner function", seconds))


def check_positive(what: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ArgumentError(f"{what} must be a positive number of seconds, but is {brief(value)}")
    return float(value)
