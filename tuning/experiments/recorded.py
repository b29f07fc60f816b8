"""A space that was measured whole, searched again with the times in the database.

The space is listed once, which proves that every candidate has a record. After that a search neither schedules, builds
nor times anything, and a candidate is estimated at most once. The database is only read.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from loopwright.backends.targets.cpu import Target
from loopwright.backends.targets.gpu import GpuTarget
from loopwright.backends.targets.parser import parse_target
from loopwright.ir.errors import ArgumentError
from loopwright.ir.stmt import IRModule, PrimFunc
from loopwright.tuning import settings
from loopwright.tuning.auto.space import DefaultSpace, Rule
from loopwright.tuning.errors import TuningError
from loopwright.tuning.experiments.decision_tree import DecisionTree
from loopwright.tuning.experiments.runs import SearchRun
from loopwright.tuning.records import importing
from loopwright.tuning.records.database import Database
from loopwright.tuning.search.decisions import Policy, Space, likeliest
from loopwright.tuning.search.features import Features
from loopwright.tuning.search.state import MAX_REFUSALS, Attempt, Search
from loopwright.tuning.search.strategies import Exhaustive, Strategy
from loopwright.tuning.search.trials import Candidate, Trial, fastest_first
from loopwright.tuning.task import Task, Workload, make_task
from loopwright.tuning.timing_settings import SEPARATOR, TimingSettings

_WAY_OUT = 'tune with strategy="exhaustive" and this database until the space is used up; such a search resumes'


@attrs.frozen
class _Shared:
    """What the searches of one space work out only once."""

    target: Target | GpuTarget
    tree: DecisionTree
    features: dict[Candidate, Features] = attrs.field(factory=dict)
    cycles: dict[str, float] = attrs.field(factory=dict)


class _Replay(Search):
    """A search that asks a tree for its candidates."""

    def __init__(self, task: Task, space: Space, seed: int, shared: _Shared) -> None:
        super().__init__(task, space, seed, target=shared.target)
        self._shared = shared
        self._refused = 0

    @property
    def is_over(self) -> bool:
        return self._refused >= MAX_REFUSALS

    def attempt(self, policy: Policy) -> Attempt:
        attempt = self._shared.tree.attempt(policy, self.random)
        self._refused = 0 if attempt.candidate else self._refused + 1
        return attempt

    def is_from_space(self, trial: Trial) -> bool:
        return bool(trial.choices)

    def features(self, candidate: Candidate) -> Features:
        if candidate not in self._shared.features:
            self._shared.features[candidate] = super().features(candidate)
        return dict(self._shared.features[candidate])

    def estimate_cycles(self, candidate: Candidate) -> float:
        if candidate.fingerprint not in self._shared.cycles:
            self._shared.cycles[candidate.fingerprint] = super().estimate_cycles(candidate)
        return self._shared.cycles[candidate.fingerprint]


class RecordedSpace:
    """The candidates of a space with their times in `database`. The other options are as for `tune`.

    If the program was timed on several machines, `machine` is a part of one's name. By default it is the one with the
    most records. `len` counts the candidates, and `optimum` is the fastest trial among them.
    """

    def __init__(
        self,
        func: PrimFunc | IRModule,
        database: str | os.PathLike[str] | Database,
        *,
        space: Space | None = None,
        rules: Sequence[Rule] | None = None,
        target: str = "llvm",
        sizes: Mapping[str, int] | None = None,
        arguments: Sequence[Any] | None = None,
        timing: TimingSettings | None = None,
        machine: str | None = None,
    ) -> None:
        self._task = make_task(func, target, sizes, arguments, timing)
        settings.check_options(space, rules, "exhaustive", None, None)
        if not isinstance(machine, str | None):
            raise ArgumentError(f"machine must be a part of a machine's name, but is {type(machine).__name__}")
        if database is None:
            raise ArgumentError("a recorded space needs the database that holds its times")
        with open_database(database, create=False) as opened:
            workload, self._records = _read_records(opened, self._task, machine)
        self.name, self.machine = workload.name, workload.machine
        parsed, threads = parse_target(target), self._task.timing.threads or workload.timing.threads
        if threads and isinstance(parsed, Target):
            parsed = attrs.evolve(parsed, cores=threads)
        self._space = space or DefaultSpace(parsed, rules)
        tree = DecisionTree(Search(self._task, self._space, 0, survives_bugs=not (space or rules)).attempt)
        self._shared = _Shared(parsed, tree)
        #: One for each candidate. The database may hold others, from other spaces.
        self.trials = tuple(self._trials(Exhaustive(), 0))
        if not (ranking := fastest_first(self.trials, ("ok", "slow"))):
            raise TuningError(f"the recorded space of {self.name} has no valid candidate")
        self.optimum = ranking[0]

    def __len__(self) -> int:
        return len(self.trials)

    def __repr__(self) -> str:
        return f"<{len(self)} candidates of {self.name}, recorded on {self.machine}>"

    def replay(
        self,
        strategy: str | Strategy = "evolutionary",
        *,
        seed: int = 0,
        trials: int | None = None,
        until: float | None = None,
    ) -> SearchRun:
        """Search for `trials`, or until the fraction `until` of the optimum's speed, or until the space is used up."""
        settings.check_options(None, None, strategy, None, None)
        count = len(self) if trials is None else int(settings.check_budget(None, trials)[1])
        if until is not None and not (isinstance(until, int | float) and 0 < until <= 1):
            raise ArgumentError(f"until is a fraction of the optimum, above 0 and at most 1, but is {until!r}")
        seed, optimum, taken = settings.choose_seed(seed), self.optimum.seconds or 0, []
        for trial in itertools.islice(self._trials(settings.choose_strategy(strategy), seed), count):
            taken.append(trial)
            if until and trial.seconds and trial.seconds <= optimum / until:
                break
        label = strategy if isinstance(strategy, str) else type(strategy).__name__
        return SearchRun(self.name, label, seed, tuple(taken), optimum)

    def _trials(self, strategy: Strategy, seed: int) -> Iterator[Trial]:
        """As in a tuner: the likeliest candidate comes first, and the strategy sees the times after each batch."""
        search = _Replay(self._task, self._space, seed, self._shared)
        batch = _take(search, filter(None, [search.attempt(likeliest).candidate]), 1)
        batch = batch or _take(search, strategy.propose(search), 1)
        while batch:
            for candidate in batch:
                search.trials.append(self._look_up(candidate, search.features))
                yield search.trials[-1]
            batch = _take(search, strategy.propose(search), search.batch_size)

    def _look_up(self, candidate: Candidate, features: Callable[[Candidate], Features]) -> Trial:
        if (record := self._records.get(candidate.fingerprint)) is None:
            raise TuningError(
                f"the space of {self.name} is only partly recorded: the {len(self._records)} records from"
                f" {self.machine} have none for the decisions {candidate.decisions}.\n  Way out: {_WAY_OUT}."
            )
        # Other decisions may have led to the same program when it was recorded.
        return attrs.evolve(record, choices=candidate.choices, features=features(candidate), elapsed=0.0)


def open_database(
    database: str | os.PathLike[str] | Database | None, *, create: bool
) -> contextlib.AbstractContextManager[Database]:
    """A database that the caller has opened stays open."""
    return contextlib.nullcontext(database) if isinstance(database, Database) else Database(database, create=create)


def _take(search: Search, proposals: Iterator[Candidate], count: int) -> list[Candidate]:
    batch: list[Candidate] = []
    for candidate in proposals:
        if search.is_new(candidate):
            search.claim(candidate.fingerprint)
            batch.append(candidate)
        if len(batch) == count or search.is_over:
            break
    return batch


def _read_records(database: Database, task: Task, machine: str | None) -> tuple[Workload, dict[str, Trial]]:
    """One machine's first timing of each program, so that later runs into the same file do not change a recording."""
    wanted = attrs.evolve(Workload.of(task, ""), machine="")
    records: dict[Workload, dict[str, Trial]] = {}
    for run in database.runs():
        if attrs.evolve(run.workload, machine="") == wanted and run.workload.machine != importing.MACHINE:
            for trial in run.trials:
                if trial.status != "told":
                    records.setdefault(run.workload, {}).setdefault(trial.fingerprint, trial)
    if not records:
        place = database.path or "the database"
        raise TuningError(f"{wanted.name} for {task.target} is not recorded in {place}.\n  Way out: {_WAY_OUT}.")
    alike = [each for each in records if task.timing.qualify(each.machine.partition(SEPARATOR)[0]) == each.machine]
    if not (fitting := [each for each in alike if (machine or "") in each.machine]):
        lack = f"on a machine named {machine!r}" if alike else "with these timing settings"
        raise TuningError(
            f"{wanted.name} was not recorded {lack}, but on: {' | '.join(each.machine for each in records)}"
        )
    # A machine's name does not tell whether it has few threads or was told to use few.
    workload = max(fitting, key=lambda each: (each.timing == task.timing, len(records[each])))
    return workload, records[workload]
