"""Candidates, and what measuring them showed."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import attrs

from loopwright.ir.lazy import cached_property
from loopwright.ir.stmt import PrimFunc
from loopwright.schedule.schedule import Schedule
from loopwright.trace.legacy import migrate_json
from loopwright.trace.replay import AdaptationWarning
from loopwright.trace.trace import Trace
from loopwright.tuning.search.decisions import Choice, Decision
from loopwright.tuning.search.features import CYCLES
from loopwright.tuning.task import digest

#: "ok": checked and timed. "slow": cut short, with a rough time. "told": timed by the caller, and not checked.
#: The others have no time.
Status = Literal["ok", "slow", "told", "unbuilt", "wrong", "crashed", "timeout"]


@attrs.frozen(eq=False, slots=False)
class Candidate:
    """A schedule, and the choices of the space that led to it. One that came from a trace has no choices.

    `estimates` are the features that the space's own cost model gave it, if the space has one.
    """

    schedule: Schedule
    choices: tuple[Choice, ...] = ()
    estimates: Mapping[str, float] = attrs.field(factory=dict, repr=False)

    @property
    def predicted_cycles(self) -> float | None:
        return self.estimates.get(CYCLES)

    @property
    def func(self) -> PrimFunc:
        return self.schedule.mod["main"]

    @property
    def decisions(self) -> dict[str, Decision]:
        return {choice.site.name: choice.decision for choice in self.choices}

    @cached_property
    def text(self) -> str:
        """The scheduled program, which is all that a worker needs."""
        return attrs.evolve(self.func, name="main").script()

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.text)


@attrs.frozen
class Measurement:
    """The seconds of one call, or a `message` that says why there are none. They are the least of the `samples`.

    `nests` has the title and the seconds of each top-level nest, if they were timed apart.
    """

    status: Status
    seconds: float | None = None
    message: str = ""
    samples: tuple[float, ...] = attrs.field(default=(), repr=False)
    build_seconds: float | None = None
    nests: tuple[tuple[str, float], ...] = attrs.field(default=(), repr=False)


@attrs.frozen(eq=False)
class Trial:
    """A measured candidate, as a database keeps it. `trace` is JSON text. `elapsed` counts from its run's start."""

    fingerprint: str
    trace: str = attrs.field(repr=False)
    choices: tuple[Choice, ...] = attrs.field(repr=False)
    features: Mapping[str, float] = attrs.field(repr=False)
    status: Status
    seconds: float | None
    message: str
    elapsed: float
    samples: tuple[float, ...] = attrs.field(default=(), repr=False)
    build_seconds: float | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Trial, attrs.astuple(self, recurse=False)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Open a pickle of the first release, which has no samples and a trace of version 1."""
        Trial.__init__(self, **{**fields, "trace": migrate_json(fields["trace"])})

    @property
    def decisions(self) -> dict[str, Decision]:
        return {choice.site.name: choice.decision for choice in self.choices}

    @property
    def predicted_cycles(self) -> float | None:
        """What the space's own cost model expected of a call."""
        return self.features.get(CYCLES)

    def replay(self, func: PrimFunc, *, adapt: bool = False) -> Schedule:
        """The trial's schedule of `func`. A TraceError if it does not fit."""
        sch = Schedule(func, seed=0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", AdaptationWarning)
            Trace.from_json(self.trace).apply_to_schedule(sch, adapt=adapt)
        return sch


def scores_of(trials: Sequence[Trial]) -> list[float]:
    """What a cost model learns: the best time among `trials` over each one's own, or 0 for one that failed."""
    best = min(trial.seconds or math.inf for trial in trials)
    return [best / trial.seconds if trial.seconds else 0.0 for trial in trials]


def fastest_first(trials: Iterable[Trial], statuses: Iterable[Status] = ("ok",)) -> list[Trial]:
    wanted = set(statuses)
    return sorted((trial for trial in trials if trial.status in wanted), key=lambda trial: trial.seconds or 0)
