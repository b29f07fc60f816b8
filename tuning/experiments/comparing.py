"""`compare`: every strategy on every program with every seed, under one budget.

A run keeps its trials in memory, and they go into the database in one transaction when it ends. So a run that has
trials there is finished, and one that was cut off has left none.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from loopwright.ir.errors import ArgumentError
from loopwright.tuning import settings
from loopwright.tuning.auto.space import Rule
from loopwright.tuning.errors import TuningError
from loopwright.tuning.experiments.comparison import Comparison
from loopwright.tuning.experiments.conditions import describe_data, describe_space, describe_strategy
from loopwright.tuning.experiments.entrants import Contender, Program, list_seeds, name_programs, name_strategies
from loopwright.tuning.experiments.recorded import RecordedSpace, open_database
from loopwright.tuning.experiments.runs import SearchRun
from loopwright.tuning.measure.ray_cluster import connect
from loopwright.tuning.measure.ray_runner import RayRunner
from loopwright.tuning.measure.runner import Runner
from loopwright.tuning.records.database import Database
from loopwright.tuning.records.rows import printable
from loopwright.tuning.result import Progress
from loopwright.tuning.search.decisions import Space
from loopwright.tuning.search.strategies import Strategy
from loopwright.tuning.search.trials import Candidate, Trial
from loopwright.tuning.task import Machine, Task, Workload, digest
from loopwright.tuning.timing_settings import TimingSettings
from loopwright.tuning.tuner import Tuner

_DatabaseOption = str | os.PathLike[str] | Database | None
#: A program's name, its machine's name, and its runs, which are made as they are asked for.
_ProgramRuns = tuple[str, str, Iterator[SearchRun]]


@attrs.frozen
class _Plan:
    """What all programs of a comparison share."""

    strategies: Mapping[str, Callable[[], Strategy]]
    seeds: Sequence[int]
    seconds: float | None
    trials: int | None
    space: Space | None
    rules: Sequence[Rule] | None

    def turns(self) -> Iterator[tuple[str, int]]:
        """Each seed starts with another strategy, so that a machine whose speed drifts favours none."""
        labels = list(self.strategies)
        for number, seed in enumerate(self.seeds):
            yield from ((labels[(number + offset) % len(labels)], seed) for offset in range(len(labels)))

    def stored_labels(self, task: Task, machine: Machine) -> dict[str, str]:
        """Each label with the conditions of its runs. It warms the space's caches, so that no run is charged for it."""
        budget = f"{self.trials} trials" if self.seconds is None else f"{self.seconds:g} s"
        shared = describe_space(task, machine, self.space, self.rules) + describe_data(task)
        return {
            label: printable(f"{label} (compare, {budget}, {digest(shared + describe_strategy(make()))[:8]})")
            for label, make in self.strategies.items()
        }

    def options(self, task: Task) -> dict[str, Any]:
        sizes = task.sizes if task.arguments is None else None
        return {
            "target": task.target,
            "sizes": sizes,
            "arguments": task.arguments,
            "space": self.space,
            "rules": self.rules,
            "timing": task.timing,
        }


def compare(
    programs: Program | Sequence[Program] | Mapping[str, Program],
    strategies: Sequence[Contender] | Mapping[str, Contender],
    *,
    seeds: int | Sequence[int] = 3,
    seconds: float | None = None,
    trials: int | None = None,
    database: str | os.PathLike[str] | Database | None = None,
    runner: str | Runner | Callable[[Candidate], float] = "local",
    recorded: bool = False,
    space: Space | None = None,
    rules: Sequence[Rule] | None = None,
    target: str = "llvm",
    sizes: Mapping[str, int] | None = None,
    timing: TimingSettings | None = None,
    progress: Callable[[SearchRun], object] | None = None,
) -> Comparison:
    """Give each strategy the same `seconds`, or the same `trials`, on each program and with each seed.

    Dicts name the programs and the strategies. A program may be a `Task`, with its own target, sizes or arguments.
    `seeds` is a count or a list. Runs that are finished in `database` are not repeated. With `recorded`, nothing is
    measured: each space is replayed from `database`. `progress` is called after each run. The rest is as for `tune`.
    """
    settings.check_options(space, rules, "random", None, progress)
    _check_budget(seconds, trials, recorded)
    tasks = name_programs(programs, target, sizes, timing)
    plan = _Plan(name_strategies(strategies), list_seeds(seeds), seconds, trials, space, rules)
    runs, machines = [], {}
    with contextlib.ExitStack() as resources:
        if recorded:
            programs_runs = _replay_all(plan, tasks, database, resources)
        else:
            programs_runs = _measure_all(plan, tasks, database, settings.choose_runner(runner), resources)
        for name, machine, searches in programs_runs:
            machines[name] = machine
            for run in searches:
                runs.append(run)
                if progress is not None:
                    progress(run)
    labels = list(plan.strategies)
    runs.sort(key=lambda run: (list(tasks).index(run.program), labels.index(run.strategy), run.seed))
    return Comparison(tuple(runs), machines, seconds, trials)


def _replay_all(
    plan: _Plan, tasks: Mapping[str, Task], database: _DatabaseOption, resources: contextlib.ExitStack
) -> Iterator[_ProgramRuns]:
    if database is None:
        raise ArgumentError("recorded spaces need the database that holds their times")
    store = resources.enter_context(open_database(database, create=False))
    spaces = {name: RecordedSpace(task.func, store, **plan.options(task)) for name, task in tasks.items()}
    for name, space in spaces.items():
        yield name, space.machine, _replay(plan, name, space)


def _measure_all(
    plan: _Plan, tasks: Mapping[str, Task], database: _DatabaseOption, runner: Runner, resources: contextlib.ExitStack
) -> Iterator[_ProgramRuns]:
    store = resources.enter_context(open_database(database, create=True))
    if isinstance(runner, RayRunner):  # One connection serves all runs, so none is charged for starting Ray.
        resources.enter_context(connect(runner.address))
    for name, task in tasks.items():
        with contextlib.closing(runner):
            machine = runner.open(task)
        yield name, task.timing.qualify(machine.name), _measure(plan, name, task, machine, runner, store)


def _replay(plan: _Plan, name: str, space: RecordedSpace) -> Iterator[SearchRun]:
    for label, seed in plan.turns():
        run = space.replay(plan.strategies[label](), seed=seed, trials=plan.trials)
        yield attrs.evolve(run, program=name, strategy=label)


def _measure(
    plan: _Plan, name: str, task: Task, machine: Machine, runner: Runner, store: Database
) -> Iterator[SearchRun]:
    workload, stored_labels, measured = Workload.of(task, machine.name), plan.stored_labels(task, machine), []
    finished = {(run.label, run.seed): run.trials for run in store.runs() if run.workload == workload and run.trials}
    for label, seed in plan.turns():
        if (trials := finished.get((stored_labels[label], str(seed)))) is None:
            trials = _search(plan, task, plan.strategies[label](), seed, runner)
            store.add(store.start_run(workload, stored_labels[label], seed), *trials)
        measured += trials
        yield SearchRun(name, label, seed, tuple(trials))
    if not any(trial.seconds for trial in measured):
        first = measured[0]
        raise TuningError(f"no run found a valid candidate for {name}. The first was {first.status}: {first.message}")


def _search(plan: _Plan, task: Task, strategy: Strategy, seed: int, runner: Runner) -> list[Trial]:
    """The tuner gets no database, so it learns nothing from the other runs."""
    steps: list[Progress] = []
    options = {"strategy": strategy, "runner": runner, "seed": seed, "progress": steps.append, **plan.options(task)}
    with Tuner(task.func, **options) as tuner:
        try:
            result = tuner.run(seconds=plan.seconds, trials=plan.trials)
        except TuningError:
            # To propose only bad candidates is a strategy's result. If they all crash, the runner may be at fault.
            if any(step.trial.seconds for step in steps) or all(step.trial.status == "crashed" for step in steps):
                raise
            return [step.trial for step in steps]
    if result.interrupted:
        raise KeyboardInterrupt
    if not result.trials:
        raise TuningError(f"no candidate was measured in {result.elapsed:.1f} s; allow each run more seconds")
    return list(result.trials)


def _check_budget(seconds: float | None, trials: int | None, recorded: bool) -> None:
    settings.check_budget(seconds, trials)
    if recorded and seconds is not None:
        raise ArgumentError("a replay of recorded spaces takes no time to measure; give trials, not seconds")
    if not recorded and (seconds is None) == (trials is None):
        raise ArgumentError("give either seconds or trials: strategies are compared at equal time or at equal trials")
