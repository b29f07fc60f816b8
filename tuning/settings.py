"""From the options of `tune` to the parts that they name."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable

from loopwright.ir.errors import ArgumentError, brief
from loopwright.tuning.measure.local_runner import LocalRunner
from loopwright.tuning.measure.ray_runner import RayRunner
from loopwright.tuning.measure.runner import FunctionRunner, Runner, check_positive
from loopwright.tuning.search.annealing import Annealing
from loopwright.tuning.search.beam import BeamSearch
from loopwright.tuning.search.cost_model import find_default_model
from loopwright.tuning.search.strategies import Evolutionary, Exhaustive, RandomSearch, Strategy
from loopwright.tuning.search.trials import Candidate

DEFAULT_SECONDS = 60.0
STRATEGIES: dict[str, Callable[[], Strategy]] = {
    "evolutionary": lambda: Evolutionary(find_default_model(), starts_bayesian=True),
    "random": RandomSearch,
    "exhaustive": Exhaustive,
    "annealing": Annealing,
    "beam": lambda: BeamSearch(find_default_model()),
}


def check_options(space: object, rules: object, strategy: object, label: object, progress: object) -> None:
    if space is not None and rules is not None:
        raise ArgumentError("give a space or rules, not both: rules extend the default space")
    for name, value in (("space", space), ("progress", progress)):
        if value is not None and not callable(value):
            raise ArgumentError(f"{name} must be a function, but is {type(value).__name__}")
    if isinstance(strategy, type) or not (
        strategy in STRATEGIES if isinstance(strategy, str) else hasattr(strategy, "propose")
    ):
        raise ArgumentError(
            f"unknown strategy {brief(strategy)}; use one of {', '.join(STRATEGIES)},"
            " or an object with a `propose` method"
        )
    if not isinstance(label, str | None):
        raise ArgumentError(f"label must be text, but is {type(label).__name__}")


def check_budget(seconds: object, trials: object) -> tuple[float, float]:
    """Both limits, with infinity for one that is not set."""
    if seconds is None and trials is None:
        return DEFAULT_SECONDS, math.inf
    limit = math.inf if seconds is None else check_positive("seconds", seconds)
    if trials is None:
        return limit, math.inf
    if isinstance(trials, bool) or not isinstance(trials, numbers.Integral) or int(trials) < 1:
        raise ArgumentError(f"trials must be a whole number from 1 on, but is {brief(trials)}")
    return limit, int(trials)


def choose_seed(seed: object) -> int:
    if seed is None:
        return int.from_bytes(os.urandom(4))
    if not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**64:
        raise ArgumentError(f"a seed must be an integer from 0 to 2**64 - 1, or None, not {brief(seed)}")
    return int(seed)


def choose_strategy(strategy: str | Strategy) -> Strategy:
    return STRATEGIES[strategy]() if isinstance(strategy, str) else strategy


def choose_runner(runner: str | Runner | Callable[[Candidate], float]) -> Runner:
    if isinstance(runner, str) and runner in ("local", "ray"):
        return LocalRunner() if runner == "local" else RayRunner()
    if isinstance(runner, str | type) or not (isinstance(runner, Runner) or callable(runner)):
        raise ArgumentError(
            f'unknown runner {brief(runner)}; use "local", "ray", a runner object,'
            " or a function from a candidate to seconds"
        )
    return runner if isinstance(runner, Runner) else FunctionRunner(runner)
