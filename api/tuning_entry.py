"""`tune`: a search from start to end in one call."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast, overload

from loopwright.ir.errors import ArgumentError
from loopwright.ir.stmt import IRModule, PrimFunc
from loopwright.models import is_model

if TYPE_CHECKING:
    from loopwright.models import Model, ModelProgress, ModelTuningResult
    from loopwright.tuning import Candidate, Progress, Runner, Store, Strategy, TimingSettings, TuningResult
    from loopwright.tuning.auto.space import Rule
    from loopwright.tuning.search.decisions import Space


@overload
def tune(
    func: PrimFunc | IRModule, *, progress: Callable[[Progress], object] | None = None, **options: Any
) -> TuningResult: ...


@overload
def tune(
    func: Model, *, progress: Callable[[ModelProgress], object] | None = None, **options: Any
) -> ModelTuningResult: ...


def tune(  # type: ignore[misc]  # The overloads only tell the results apart.
    func: PrimFunc | IRModule | Model,
    *,
    seconds: float | None = None,
    trials: int | None = None,
    database: str | os.PathLike[str] | Store | None = None,
    seed: int | None = None,
    target: str = "llvm",
    sizes: Mapping[str, int] | None = None,
    arguments: Sequence[Any] | None = None,
    space: Space | None = None,
    rules: Sequence[Rule] | None = None,
    strategy: str | Strategy = "evolutionary",
    runner: str | Runner | Callable[[Candidate], float] = "local",
    timing: TimingSettings | None = None,
    resume: bool = True,
    label: str | None = None,
    progress: Callable[[Any], object] | None = None,
) -> TuningResult | ModelTuningResult:
    """Search for a fast schedule, starting from the automatic one. The result's `schedule` is the best verified one.

    The search ends after `seconds` or after `trials` new candidates, whichever comes first; with neither, after a
    minute. Ctrl-C returns the best so far. A `database` file keeps every trial under the run's `label`, and a later
    call goes on from there unless `resume` is false. Symbolic sizes need `sizes` by name, or `arguments` to run on.
    A program whose loop bounds or addresses depend on its data asks for `arguments`.

    `space` is a function that schedules its argument with sampling instructions, and `rules` extend the default
    one. `strategy` is "evolutionary", "random", "exhaustive", "annealing" or "beam". `runner` is "local", "ray", or a
    function from a candidate to its seconds. Both may also be objects: see `loopwright.tuning`. `progress` is called
    after each trial.
    `timing` sets the repeats, the least time, the threads and the state of the caches with which candidates are timed.

    For a model, the seconds and the trials are shared among its tasks by what each may still gain, and `arguments` are
    its inputs. The result has `schedules` for `build`. With no `progress`, a terminal shows a bar.
    """
    from loopwright.tuning.settings import check_budget
    from loopwright.tuning.tuner import Tuner

    check_budget(seconds, trials)
    task: dict[str, Any] = {"target": target, "sizes": sizes, "arguments": arguments, "timing": timing}
    search: dict[str, Any] = {"space": space, "rules": rules, "strategy": strategy, "seed": seed}
    records: dict[str, Any] = {"database": database, "resume": resume, "label": label}
    if is_model(func):
        from loopwright.models.tuning.session import tune_model

        if space is not None or rules is not None or runner != "local" or not isinstance(strategy, str):
            raise ArgumentError(
                "a model is tuned on this machine, in the default space and with a strategy given by name; for a space,"
                " rules, a runner or a strategy of your own, tune one task's func and give build the schedule"
            )
        limits: dict[str, Any] = {"seconds": seconds, "trials": trials}
        return tune_model(func, strategy=strategy, seed=seed, progress=progress, **limits, **task, **records)
    program = cast("PrimFunc | IRModule", func)
    with Tuner(program, runner=runner, progress=progress, **task, **search, **records) as tuner:
        return tuner.run(seconds=seconds, trials=trials)
