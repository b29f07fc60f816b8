"""The tasks take turns. A turn is an ordinary search, which goes on from that task's earlier trials in the database."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from loopwright.backends.targets.cpu import Target
from loopwright.ir.errors import ArgumentError, brief
from loopwright.models.building import cpu_target, sizes_of_inputs
from loopwright.models.model import Model
from loopwright.models.runtime.executable import build_model
from loopwright.models.tasks import Task
from loopwright.models.tuning.prospects import Prospect, choose_turn, find_prospects
from loopwright.models.tuning.racing import Race, race
from loopwright.models.tuning.records import find_best_trials, fitting_traces, record_choice
from loopwright.models.tuning.result import ModelProgress, ModelTuningResult, TaskOutcome, live_display
from loopwright.schedule.schedule import Schedule
from loopwright.tuning import settings
from loopwright.tuning.errors import DatabaseError, TuningError, TuningWarning
from loopwright.tuning.records.database import Database
from loopwright.tuning.result import TuningResult
from loopwright.tuning.search.trials import Candidate
from loopwright.tuning.task import this_machine
from loopwright.tuning.timing_settings import TimingSettings
from loopwright.tuning.tuner import Tuner

#: A turn starts workers and computes a reference, so a shorter one is mostly that. The last may be half as long.
_LEAST_SECONDS, _LEAST_TRIALS = 4.0, 12
#: The seconds that a race of two builds should take, and the calls of the model that its least rounds make.
_RACE_SECONDS, _RACE_CALLS = 1.0, 70
#: Only races may run over the seconds, and they stop short of the promised 1.2 times plus 3.
_OVERTIME_SHARE, _OVERTIME_SECONDS = 0.18, 2.5


@attrs.frozen
class _Plan:
    """What the caller asked for. A limit that was not set is infinite."""

    start: float
    seconds: float
    trials: float
    target: Target
    strategy: str
    seed: int
    timing: TimingSettings | None
    resume: bool
    label: str | None

    @property
    def last_moment(self) -> float:
        return self.start + self.seconds * (1 + _OVERTIME_SHARE) + _OVERTIME_SECONDS


def tune_model(
    model: Model,
    *,
    seconds: float | None,
    trials: int | None,
    database: str | os.PathLike[str] | Database | None,
    seed: int | None,
    target: str,
    sizes: Mapping[str, int] | None,
    arguments: Sequence[Any] | None,
    strategy: str,
    timing: TimingSettings | None,
    resume: bool,
    label: str | None,
    progress: Callable[[ModelProgress], object] | None,
) -> ModelTuningResult:
    """See `lw.tune`."""
    start, limits = time.monotonic(), settings.check_budget(seconds, trials)
    settings.check_options(None, None, strategy, label, progress)
    if not isinstance(timing, TimingSettings | None) or (timing and timing.threads):
        raise ArgumentError(
            f"timing must be a lw.tuning.TimingSettings without threads, not {brief(timing)}; a model runs on all, of"
            " which LOOPWRIGHT_NUM_THREADS sets the number"
        )
    plan = _Plan(start, *limits, cpu_target(target), strategy, settings.choose_seed(seed), timing, bool(resume), label)
    this_machine(str(plan.target))  # It refuses a target that cannot run here.
    model = _at_sizes(model, sizes, arguments)
    with contextlib.ExitStack() as resources:
        store = database if isinstance(database, Database) else resources.enter_context(Database(database))
        if progress is None and sys.stderr is not None and sys.stderr.isatty():
            progress = resources.enter_context(live_display())
        resources.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "no candidate could be checked", TuningWarning)  # The table says so.
        return _Session(model, arguments, plan, store, progress).run()


def _at_sizes(model: Model, sizes: Mapping[str, int] | None, arguments: Sequence[Any] | None) -> Model:
    if not isinstance(sizes, Mapping | None) or not isinstance(arguments, list | tuple | None):
        raise ArgumentError("sizes must be a dict by name, and arguments a list with one entry for each input")
    if sizes and arguments is not None:
        raise ArgumentError("give sizes or arguments, not both: the arguments' shapes are the sizes")
    sizes = sizes if arguments is None else sizes_of_inputs(model, arguments)
    return model.expecting(**{str(name): size for name, size in sizes.items()}) if sizes else model


@attrs.define
class _Effort:
    """The turns of one task so far. `judged` are the fingerprints of the winners that the model turned down."""

    trials: int = 0
    elapsed: float = 0.0
    turns: int = 0
    least_seconds: float = _LEAST_SECONDS
    is_cold: bool = False
    judged: set[str] = attrs.field(factory=set)
    holder: Candidate | None = None


class _Session:
    def __init__(
        self,
        model: Model,
        inputs: Sequence[Any] | None,
        plan: _Plan,
        database: Database,
        progress: Callable[[ModelProgress], object] | None,
    ) -> None:
        self._model, self._plan, self._database, self._progress = model, plan, database, progress
        self._automatic = self._kernel = build_model(model, plan.target, {})
        self._inputs = self._kernel.example_inputs() if inputs is None else inputs
        self._first = self._latest = self._kernel.report(*self._inputs, seconds=0.05)
        stored = find_best_trials(database, model.tasks, plan.target) if plan.resume else {}
        self._traces = fitting_traces(stored, plan.target)
        if self._traces:
            self._kernel = build_model(model, plan.target, self._traces)
            self._latest = self._kernel.report(*self._inputs, seconds=0.05)
        self._prospects = find_prospects(model, self._latest)
        self._efforts = collections.defaultdict[Task, _Effort](_Effort)
        self._improved: set[str] = set()
        self._count, self._is_interrupted = 0, False
        #: The longest that it took to build the model with one new schedule.
        self._seconds_to_build = 0.3

    def run(self) -> ModelTuningResult:
        final = None
        try:
            while not self._is_interrupted and (turn := choose_turn(self._prospects)) and self._take_turn(*turn):
                pass
        except KeyboardInterrupt:
            self._is_interrupted = True
        try:
            if self._traces:
                wish = time.monotonic() + 3 * _RACE_SECONDS
                final = race(self._automatic, self._kernel, self._inputs, wish, self._plan.last_moment)
        except KeyboardInterrupt:
            self._is_interrupted = True
        return self._conclude(final)

    def _take_turn(self, prospect: Prospect, share: float) -> bool:
        """False if the budget does not allow one."""
        plan, effort, start = self._plan, self._efforts[prospect.task], time.monotonic()
        left = plan.start + plan.seconds - start - self._seconds_to_build - self._seconds_to_race
        if self._count >= plan.trials or left < (effort.least_seconds / 2 if self._count else 0.5):
            return False
        seconds = max(share * plan.seconds, effort.least_seconds)
        seconds = left if left < seconds + _LEAST_SECONDS else seconds
        trials = min(max(share * plan.trials, _LEAST_TRIALS), plan.trials - self._count)
        before = self._count
        try:
            if (result := self._search(prospect, seconds, trials)) is not None:
                self._is_interrupted = result.interrupted
                prospect.learn(self._judge(prospect, result) if result.is_timed else 1.0)
                if not result.is_timed:
                    effort.least_seconds = 2 * seconds
                elif not result.trials and result.elapsed < seconds / 2:
                    prospect.note = "no candidates are left"
        finally:  # The search has named a best of its own, which must not outlive a Ctrl-C.
            effort.turns, effort.trials = effort.turns + 1, effort.trials + self._count - before
            if effort.trials or plan.resume:
                task, is_automatic = prospect.task, prospect.task.name not in self._traces
                each = prospect.seconds / task.count
                record_choice(self._database, task, plan.target, self._holder(task), is_automatic, each)
            effort.elapsed += time.monotonic() - start
        return True

    def _search(self, prospect: Prospect, seconds: float, trials: float) -> TuningResult | None:
        plan, task, effort = self._plan, prospect.task, self._efforts[prospect.task]

        def count_trial(_: object) -> None:
            self._count += 1
            self._show(task)

        self._show(task)
        try:
            with Tuner(
                task.func,
                target=str(plan.target),
                sizes=task.sizes,
                strategy=plan.strategy,
                database=self._database,
                seed=(plan.seed + effort.turns) % 2**64,
                timing=plan.timing or TimingSettings(cache="cold" if effort.is_cold else "warm"),
                resume=plan.resume or effort.turns > 0,
                label=plan.label,
                progress=count_trial,
            ) as tuner:
                limit = None if math.isinf(trials) else math.ceil(trials)
                return tuner.run(seconds=None if math.isinf(seconds) else seconds, trials=limit)
        except DatabaseError:
            raise
        except (
            TuningError,
            ArgumentError,
        ) as error:  # One task that cannot be checked must not cost the others' turns.
            prospect.note = f"not searched: {str(error).splitlines()[0]}"
            return None

    def _judge(self, prospect: Prospect, result: TuningResult) -> float:
        """Keep the search's winner if the model is faster with it. The task's speedup within the model, or 1."""
        task, effort, winner = prospect.task, self._efforts[prospect.task], Candidate(result.schedule)
        deadline, start = self._plan.last_moment, time.monotonic()
        is_known = winner.fingerprint in (self._holder(task).fingerprint, *effort.judged)
        if is_known or start + self._seconds_to_build > deadline:
            return 1.0
        traces = self._traces | {task.name: winner.schedule.trace}
        kernel = build_model(self._model, self._plan.target, traces)
        self._seconds_to_build = max(self._seconds_to_build, time.monotonic() - start)
        if (outcome := race(self._kernel, kernel, self._inputs, time.monotonic() + _RACE_SECONDS, deadline)) is None:
            return 1.0
        if not outcome.confirms(task.name):
            effort.judged.add(winner.fingerprint)
            # Alone, it found its weights in the cache. If the model does not, later turns should time it so too.
            in_model = outcome.seconds(task.name)[1] / task.count
            effort.is_cold |= bool(task.func.constants) and in_model > 1.25 * result.seconds
            return 1.0
        self._kernel, self._traces, self._latest, effort.holder = kernel, traces, outcome.new[-1], winner
        self._improved.add(task.name)
        return outcome.gain(task.name).ratio

    def _holder(self, task: Task) -> Candidate:
        """The schedule that the task has in the best build so far."""
        if (effort := self._efforts[task]).holder is None:
            if task.name in self._traces:
                self._traces[task.name].apply_to_schedule(sch := Schedule(task.func, seed=0))
            else:
                sch = task.auto_schedule(self._plan.target)
            effort.holder = Candidate(sch)
        return effort.holder

    @property
    def _seconds_to_race(self) -> float:
        return max(_RACE_SECONDS / 2, _RACE_CALLS * self._latest.timing.median)

    def _show(self, task: Task) -> None:
        if self._progress is not None:
            elapsed = time.monotonic() - self._plan.start
            done = min(max(elapsed / self._plan.seconds, self._count / self._plan.trials), 1)
            self._progress(ModelProgress(task.name, self._count, elapsed, done, len(self._improved)))

    def _conclude(self, final: Race | None) -> ModelTuningResult:
        times, outcomes = final or Race([self._first], [self._latest]), []
        for prospect in self._prospects:
            task, effort = prospect.task, self._efforts[prospect.task]
            origin = "new" if task.name in self._improved else "stored" if task.name in self._traces else "automatic"
            is_starved = effort.turns and not effort.trials and not prospect.note
            remarks = (origin, prospect.note, "no trial ended in time" * bool(is_starved))
            note = "; ".join(filter(None, remarks))
            seconds = times.seconds(task.name)
            outcomes.append(TaskOutcome(task.name, task.count, *seconds, effort.trials, effort.elapsed, note))
        schedules = {name: self._holder(self._model.task(name)).schedule for name in self._traces}
        tasks, (baseline, seconds_now) = sorted(outcomes, key=lambda each: -each.baseline_seconds), times.seconds()
        facts = time.monotonic() - self._plan.start, self._plan.seed, self._is_interrupted
        gain = final.gain() if final else None
        return ModelTuningResult(self._model, schedules, seconds_now, baseline, gain, tuple(tasks), *facts)
