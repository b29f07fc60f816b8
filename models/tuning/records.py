"""A model's tasks in a tuning database. Each is an ordinary workload, so models that have a task in common share it."""

from __future__ import annotations

import json
import math
import os
import warnings
from collections.abc import Sequence

from loopwright.backends.targets.cpu import Target, find_obstacle
from loopwright.ir.errors import TraceError
from loopwright.models.runtime.compiling import compile_task
from loopwright.models.tasks import Task
from loopwright.trace.trace import Trace
from loopwright.tuning import task as searches
from loopwright.tuning.errors import TuningWarning
from loopwright.tuning.records.database import Database
from loopwright.tuning.search.trials import Candidate, Trial
from loopwright.tuning.task import Workload, this_machine
from loopwright.tuning.timing_settings import SEPARATOR

#: Stands for the fingerprint where a model kept the automatic schedule, which at other sizes is another one.
_AUTOMATIC = "automatic"


def read_traces(path: str | os.PathLike[str], tasks: Sequence[Task], target: Target) -> dict[str, Trace]:
    with Database(path, create=False) as database:
        trials = find_best_trials(database, tasks, target)
    if tasks and not trials:
        message = f'{os.fspath(path)} has none of the tasks for "{target}" on this machine, so they get automatic'
        warnings.warn(f"{message} schedules", TuningWarning, stacklevel=2)
    return fitting_traces(trials, target)


def find_best_trials(database: Database, tasks: Sequence[Task], target: Target) -> dict[Task, Trial]:
    """At the nearest sizes that were tuned. If this machine cannot run `target`, any machine's records count."""
    machine = None if find_obstacle(target) else this_machine(str(target)).name
    stored = dict.fromkeys(run.workload for run in reversed(database.runs()))
    usable = [x for x in stored if x.target == str(target) and machine in (None, x.machine.partition(SEPARATOR)[0])]
    found = {}
    for task in tasks:
        own = [each for each in usable if each.program == task.text]
        own.sort(key=lambda each: (_distance(each, task), SEPARATOR in each.machine))
        if trial := next(filter(None, map(database.best, own)), None):
            found[task] = trial
    return found


def _distance(workload: Workload, task: Task) -> float:
    return sum(abs(math.log(max(size, 1) / max(task.sizes.get(name, 1), 1))) for name, size in workload.sizes)


def fitting_traces(trials: dict[Task, Trial], target: Target) -> dict[str, Trace]:
    """Those that replay and are not automatic. Compiling is the test, since a build then finds the code cached."""
    traces = {}
    for task, trial in trials.items():
        if trial.fingerprint == _AUTOMATIC:
            continue
        try:
            compile_task(task, target, trace := Trace.from_json(trial.trace))
            traces[task.name] = trace
        except TraceError as error:
            message = f"the stored trace of the task {task.name} does not replay, so it gets the automatic schedule"
            warnings.warn(f"{message}: {error}", TuningWarning, stacklevel=2)
    return traces


def record_choice(
    database: Database, task: Task, target: Target, chosen: Candidate, is_automatic: bool, seconds: float
) -> None:
    """Make `chosen` the task's best, whatever won when the task was timed alone. One use of it took `seconds`."""
    machine, fingerprint = this_machine(str(target)).name, _AUTOMATIC if is_automatic else chosen.fingerprint
    workload = Workload.of(searches.Task(task.func, str(target), task.sizes), machine)
    trials, _ = database.trials_since(workload, 0)
    trial = next((x for x in trials if x.fingerprint == fingerprint and x.status in ("ok", "told")), None)
    if trial is None:
        trace = json.dumps(chosen.schedule.trace.as_json())
        trial = Trial(fingerprint, trace, (), {}, "told", max(seconds, 1e-9), "timed within a model", 0.0)
        database.add(database.start_run(workload, "model", 0), trial)
    database.set_best(workload, trial)
