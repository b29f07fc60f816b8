"""`tune`: a search from start to end in one call."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from loopwright.ir.stmt import IRModule, PrimFunc

if TYPE_CHECKING:
    from loopwright.tuning import Candidate, Progress, Runner, Store, Strategy, TimingSettings, TuningResult
    from loopwright.tuning.auto.space import Rule
    from loopwright.tuning.search.decisions import Space


def tune(
    func: PrimFunc | IRModule,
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
    progress: Callable[[Progress], object] | None = None,
) -> TuningResult:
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
    """
    from loopwright.tuning.settings import check_budget
    from loopwright.tuning.tuner import Tuner

    check_budget(seconds, trials)
    task: dict[str, Any] = {"target": target, "sizes": sizes, "arguments": arguments, "timing": timing}
    search: dict[str, Any] = {"space": space, "rules": rules, "strategy": strategy, "seed": seed}
    records: dict[str, Any] = {"database": database, "resume": resume, "label": label}
    with Tuner(func, runner=runner, progress=progress, **task, **search, **records) as tuner:
        return tuner.run(seconds=seconds, trials=trials)
