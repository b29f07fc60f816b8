"""`Tuner` joins a space, a strategy, a runner and a database. `run` drives it, or the caller asks and tells."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import attrs

from loopwright.ir.errors import ArgumentError, TraceError
from loopwright.ir.garbage import collecting_rarely
from loopwright.ir.stmt import IRModule, PrimFunc
from loopwright.schedule.errors import is_refusal
from loopwright.tuning import settings
from loopwright.tuning.auto.cpu.scheduler import FOR_SIZES
from loopwright.tuning.auto.space import DefaultSpace, Rule
from loopwright.tuning.budget import Budget
from loopwright.tuning.errors import TuningError, TuningWarning
from loopwright.tuning.measure.runner import Runner, check_positive
from loopwright.tuning.records.database import Database, Store
from loopwright.tuning.result import Progress, TuningResult
from loopwright.tuning.search.decisions import Policy, Space, following, likeliest, run_space
from loopwright.tuning.search.mutation import departures
from loopwright.tuning.search.nest_shares import measure_shares
from loopwright.tuning.search.playoff import CHALLENGERS, LEAST_ROUNDS, SAFE_LEAD, Outcome, play_off
from loopwright.tuning.search.state import Search
from loopwright.tuning.search.strategies import Strategy
from loopwright.tuning.search.trials import Candidate, Measurement, Trial, fastest_first
from loopwright.tuning.task import Workload, make_task
from loopwright.tuning.timing_settings import TimingSettings

_SEEDS = 6
#: The most trials of other workloads that a strategy is given to learn from.
_EXPERIENCE = 300
_SECONDS_A_CHALLENGER = 0.15
#: With this many failed trials and no other, a search gives up.
_MAX_FAILURES = 48
#: No noise explains a lead as large as this, so a first schedule that far behind is timed again only if that is quick.
_HOPELESS_LEAD = 3.0
_QUICK_SECONDS = 5.0


class Tuner:
    """A search in progress. It holds worker processes, so use it in a `with` statement. The options are `tune`'s."""

    def __init__(
        self,
        func: PrimFunc | IRModule,
        *,
        target: str = "llvm",
        space: Space | None = None,
        rules: Sequence[Rule] | None = None,
        strategy: str | Strategy = "evolutionary",
        runner: str | Runner | Callable[[Candidate], float] = "local",
        database: str | os.PathLike[str] | Store | None = None,
        seed: int | None = None,
        sizes: Mapping[str, int] | None = None,
        arguments: Sequence[Any] | None = None,
        timing: TimingSettings | None = None,
        resume: bool = True,
        label: str | None = None,
        progress: Callable[[Progress], object] | None = None,
    ) -> None:
        self._started = time.monotonic()
        task = make_task(func, target, sizes, arguments, timing)
        settings.check_options(space, rules, strategy, label, progress)
        self._seed, self._resumes, self._progress = settings.choose_seed(seed), bool(resume), progress
        self._label = label or (strategy if isinstance(strategy, str) else type(strategy).__name__)
        self._runner = settings.choose_runner(runner)
        with contextlib.ExitStack() as resources:
            self._store = database if isinstance(database, Store) else resources.enter_context(Database(database))
            resources.callback(self._runner.close)
            self._machine = self._runner.open(task)
            self._workload = Workload.of(task, self._machine.name)
            chosen = space or DefaultSpace(self._machine.target, rules, sizes=task.known_sizes)
            self._is_default_space, self._has_rules = space is None, bool(rules)
            is_ours = space is None and not rules
            self._search = Search(task, chosen, self._seed, survives_bugs=is_ours, target=self._machine.target)
            self._strategy = settings.choose_strategy(strategy)
            self._known: dict[str, Trial] = {}
            self._leaders: dict[str, Candidate] = {}
            self._own: list[Trial] = []
            self._mark = 0
            self._run: int | None = None
            self._read_database()
            if self._resumes and hasattr(self._store, "experience"):  # A `Store` need not have it.
                self._search.experience = self._store.experience(self._workload, _EXPERIENCE)
            self._search.random.state += len(self._known)  # A resumed run must not repeat the draws of the last.
            start = time.monotonic()
            self._baseline = self._search.attempt(likeliest).candidate
            #: A run of the space cannot be cut short, and nor can a replay, so none is begun that would end too late.
            self._seconds_to_schedule = time.monotonic() - start
            self._openings = self._find_openings()
            self._resources: contextlib.ExitStack | None = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the workers, and close a database that was given by its path."""
        resources, self._resources = self._resources, None
        if resources is not None:
            resources.close()

    # Ask and tell.

    def ask(self, policy: Policy | None = None) -> Candidate | None:
        """The candidate for a policy, or None if the space refuses its decisions.

        With no policy it is the strategy's next candidate, or None if the space is used up.
        """
        if not (policy is None or callable(policy)):
            raise ArgumentError(f"a policy is a function from a site to its decision, not {type(policy).__name__}")
        return next(self._proposals(), None) if policy is None else self._search.attempt(policy).candidate

    def measure(self, candidate: Candidate) -> Trial:
        """Build, check, time and record a candidate. One whose program was measured before gives that trial."""
        self._check_usable(candidate)
        if candidate.fingerprint not in self._known:
            self._measure([candidate], math.inf)
        return self._known[candidate.fingerprint]

    def tell(self, candidate: Candidate, seconds: float | None) -> Trial:
        """Record the caller's own timing, or None for a failure. `result` still checks the leaders and times them."""
        self._check_usable(candidate)
        if seconds is None:
            return self._record(candidate, Measurement("unbuilt", message="the caller told of a failure"))
        return self._record(candidate, Measurement("told", check_positive("seconds", seconds)))

    def result(self) -> TuningResult:
        """Measure the leaders again, beside the first schedule, and return the winner."""
        self._check_usable()
        return self._conclude(math.inf)

    # The whole search.

    def run(self, *, seconds: float | None = None, trials: int | None = None) -> TuningResult:
        """Search until `seconds` have passed since the tuner was made, or for `trials` more candidates."""
        self._check_usable()
        seconds, count = settings.check_budget(seconds, trials)
        budget = Budget(self._started, seconds)
        try:
            try:
                with collecting_rarely():
                    self._explore(budget, len(self._own) + count)
            finally:
                self._search.deadline = math.inf
            if not self._known and time.monotonic() >= budget.start + seconds:
                return self._untimed_result()
            return self._conclude(budget.end_of_playoff(self._seconds_to_time(*self._ranking()[:1])))
        except KeyboardInterrupt:
            if not fastest_first(self._search.trials):
                raise
            return attrs.evolve(self._conclude(0), interrupted=True)

    def _explore(self, budget: Budget, last_trial: float) -> None:
        search = self._search
        if not fastest_first(search.trials):  # A checked schedule is worth running over the seconds for.
            search.deadline = budget.last_moment
            self._measure(itertools.islice(self._proposals(), 1), search.deadline)
        while len(self._own) < last_trial:
            self._read_database()
            best = next(iter(fastest_first(search.trials, ("ok", "told", "slow"))), None)
            if best is None and len(self._own) >= _MAX_FAILURES:
                return
            end = budget.end_of_search(self._seconds_to_time(best))
            search.deadline = min(end, budget.last_moment - 2 * self._seconds_to_schedule)
            search.batch_size = self._runner.batch_size
            count = int(min(search.batch_size, last_trial - len(self._own)))
            if time.monotonic() >= search.deadline:
                return
            if not self._measure(itertools.islice(self._proposals(), count), search.deadline):
                return

    def _find_openings(self) -> Iterator[Candidate | None]:
        """The candidates to start with: the one to beat, one for the known sizes, and the best of earlier runs."""
        search, earlier = self._search, fastest_first(self._search.trials)
        yield self._baseline
        if self._is_default_space and search.task.sizes:
            yield search.attempt(following({FOR_SIZES: 1})).candidate
        for trial in itertools.islice(filter(search.is_from_space, earlier), 1):  # It is new if the space was edited.
            yield search.find_following(departures(trial.choices))
        for trial in self._store.similar(self._workload, _SEEDS) if self._resumes else ():
            if search.is_from_space(trial):
                yield search.attempt(following(departures(trial.choices))).candidate
            else:
                try:
                    yield Candidate(trial.replay(search.task.func, adapt=True))
                except TraceError as error:
                    if not is_refusal(error):  # A trace of another workload need not fit this one.
                        _warn_of_lost_trace(error)

    def _proposals(self) -> Iterator[Candidate]:
        for candidate in itertools.chain(self._openings, self._strategy.propose(self._search)):
            if candidate is not None and self._search.is_new(candidate):
                self._search.claim(candidate.fingerprint)
                yield candidate
            elif self._search.is_over:
                return

    def _measure(self, candidates: Iterable[Candidate], deadline: float) -> int:
        """The number of candidates that got a result."""
        count = len(self._own)
        for candidate, measurement in self._runner.measure(candidates, deadline):
            self._record(candidate, measurement)
        return len(self._own) - count

    def _record(self, candidate: Candidate, measurement: Measurement) -> Trial:
        trace, features = json.dumps(candidate.schedule.trace.as_json()), self._search.features(candidate)
        features |= measure_shares(features, measurement.nests)
        status, seconds, message = measurement.status, measurement.seconds, measurement.message
        outcome = status, seconds, message, self._elapsed, tuple(measurement.samples), measurement.build_seconds
        trial = Trial(candidate.fingerprint, trace, candidate.choices, features, *outcome)
        if self._run is None:
            self._run = self._store.start_run(self._workload, self._label, self._seed)
        self._store.add(self._run, trial)
        self._own.append(trial)
        self._learn(trial)
        self._leaders[trial.fingerprint] = candidate
        kept = (each.fingerprint for each in self._ranking()[:CHALLENGERS])
        self._leaders = {key: self._leaders[key] for key in kept if key in self._leaders}
        if status in ("wrong", "crashed"):
            warnings.warn(f"a candidate was dropped as {status}: {message}", TuningWarning, stacklevel=1)
        if self._progress is not None:
            best = next((each.seconds for each in self._ranking()), None)
            failures = sum(each.seconds is None for each in self._own)
            baseline = first.seconds if (first := self._baseline_trial()) else None
            self._progress(Progress(trial, len(self._own), failures, trial.elapsed, best, baseline))
        return trial

    def _learn(self, trial: Trial) -> None:
        if (old := self._known.get(trial.fingerprint)) is not None:
            self._search.trials.remove(old)
        self._known[trial.fingerprint] = trial
        self._search.trials.append(trial)
        self._search.claim(trial.fingerprint)

    def _read_database(self) -> None:
        """Take in the trials of earlier runs, and of any other tuner that shares the file."""
        if self._resumes:
            trials, self._mark = self._store.trials_since(self._workload, self._mark)
            for trial in trials:
                if trial.fingerprint not in self._known and trial.status != "told":
                    self._learn(trial)

    def _conclude(self, deadline: float) -> TuningResult:
        """Hold the playoff. If the deadline leaves no time for it, go by the first timings."""
        holder = self._store.best(self._workload)
        self._read_database()  # Another tuner may just have set the best, which must not be recorded here again.
        first = self._baseline_trial()
        champion = holder if self._resumes else None
        baseline = first.seconds if first else None
        if (outcome := self._play_off(champion, deadline)) is None:
            trial, winner = self._presumed_winner([first, champion])
            seconds = trial.seconds or 0
        else:
            winner, seconds, baseline = outcome.winner, outcome.seconds, outcome.incumbent_seconds or baseline
            trial = self._known.get(winner.fingerprint) or self._record(winner, Measurement("ok", seconds))
        # A run that ignored the database must not displace a faster schedule there.
        if self._resumes or holder is None or holder.fingerprint in self._known or _is_ahead(trial, holder, 1):
            self._store.set_best(self._workload, trial)
        found = winner.schedule.copy(), seconds, baseline, tuple(self._own), self._elapsed, self._seed
        return TuningResult(*found, gain=outcome.gain if outcome else None, starts_automatic=self._is_default_space)

    def _untimed_result(self) -> TuningResult:
        """What a caller's own space or rules made is never returned unchecked."""
        message = (
            f"no candidate could be checked in {self._elapsed:.1f} s, so the automatic schedule is returned untimed;"
            " allow more seconds, or tune at smaller sizes"
        )
        warnings.warn(message, TuningWarning, stacklevel=3)
        if self._baseline is not None and self._is_default_space and not self._has_rules:
            schedule = self._baseline.schedule.copy()
        else:
            schedule = run_space(self._search.task.func, DefaultSpace(self._machine.target))
        return TuningResult(schedule, math.nan, None, (), self._elapsed, self._seed, starts_automatic=True)

    def _play_off(self, champion: Trial | None, deadline: float) -> Outcome | None:
        ranking, first = self._ranking(), self._baseline_trial()
        if not ranking or (left := deadline - time.monotonic()) <= 0:
            return None
        is_out = first is not None and first.status != "told" and _is_ahead(ranking[0], first, _HOPELESS_LEAD)
        is_quick = first is not None and LEAST_ROUNDS * self._seconds_to_time(first) < min(left / 2, _QUICK_SECONDS)
        incumbent = None if is_out and not is_quick else self._baseline
        entrants = {trial.fingerprint: trial for trial in [*filter(None, [champion]), *ranking]}
        entrants.pop(self._baseline.fingerprint if self._baseline else "", None)
        each = max(_SECONDS_A_CHALLENGER, self._seconds_to_schedule, 4 * self._seconds_to_time(ranking[0]))
        affordable = int(min(max(left / each, 1), CHALLENGERS))
        challengers = list(itertools.islice(filter(None, map(self._revive, entrants.values())), affordable))
        return play_off(self._runner, incumbent, challengers, deadline)

    def _presumed_winner(self, favourites: Sequence[Trial | None]) -> tuple[Trial, Candidate]:
        """The first of the favourites that is not clearly behind, or else the fastest trial."""
        checked = fastest_first(self._search.trials)
        near = [each for each in favourites if each and each.status == "ok" and checked]
        for trial in [*(each for each in near if not _is_ahead(checked[0], each, SAFE_LEAD)), *checked]:
            if (candidate := self._revive(trial)) is not None:
                return trial, candidate
        causes = "".join(f"\n  {line}" for line in self._search.commonest_failures())
        if not causes:
            raise TuningError("no candidate has been measured and checked, so there is no result")
        raise TuningError(f"the search found no valid candidate. The commonest refusals:{causes}")

    def _revive(self, trial: Trial) -> Candidate | None:
        """A trial's candidate, or None if its trace no longer replays."""
        if self._baseline is not None and trial.fingerprint == self._baseline.fingerprint:
            return self._baseline
        try:
            return self._leaders.get(trial.fingerprint) or Candidate(
                trial.replay(self._search.task.func), trial.choices, trial.features
            )
        except TraceError as error:
            _warn_of_lost_trace(error)
            return None

    def _seconds_to_time(self, trial: Trial | None = None) -> float:
        """About how long one timing of a trial takes in the playoff."""
        return self._search.task.timing.estimate_seconds((trial and trial.seconds) or 0)

    def _ranking(self) -> list[Trial]:
        return fastest_first(self._search.trials, ("ok", "told"))

    def _baseline_trial(self) -> Trial | None:
        return self._known.get(self._baseline.fingerprint) if self._baseline else None

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _check_usable(self, *candidates: object) -> None:
        if self._resources is None:
            raise TuningError("the tuner is closed")
        for candidate in candidates:
            if not isinstance(candidate, Candidate):
                raise ArgumentError(f"expected a candidate that `ask` gave, but got {type(candidate).__name__}")
            if candidate.schedule.until(0).mod["main"] is not self._search.task.func:
                raise ArgumentError("the candidate is a schedule of another program")


def _is_ahead(trial: Trial, other: Trial, lead: float) -> bool:
    return (trial.seconds or math.inf) * lead < (other.seconds or math.inf)


def _warn_of_lost_trace(error: TraceError) -> None:
    warnings.warn(f"a stored trace does not replay, and is passed over: {error}", TuningWarning, stacklevel=2)
