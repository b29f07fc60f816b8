"""From the programs, strategies and seeds that a caller gave to named and checked ones."""

from __future__ import annotations

import copy
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from loopwright.ir.errors import ArgumentError, brief
from loopwright.ir.stmt import IRModule, PrimFunc
from loopwright.tuning import settings
from loopwright.tuning.search.strategies import Strategy
from loopwright.tuning.task import Task, Workload, make_task
from loopwright.tuning.timing_settings import TimingSettings

Program = PrimFunc | IRModule | Task
#: A name, an object that is copied for each run, or a class or function that makes one.
Contender = str | Strategy | Callable[[], Strategy]


def list_seeds(seeds: int | Sequence[int]) -> list[int]:
    listed: Any = range(seeds) if isinstance(seeds, numbers.Integral) else seeds
    if not isinstance(listed, Sequence) or not listed or None in listed:
        raise ArgumentError(f"seeds must be a count from 1 on or a list of seeds, but is {brief(seeds)}")
    return list(dict.fromkeys(map(settings.choose_seed, listed)))


def name_programs(
    programs: Program | Sequence[Program] | Mapping[str, Program],
    target: str,
    sizes: Mapping[str, int] | None,
    timing: TimingSettings | None,
) -> dict[str, Task]:
    if not isinstance(sizes, Mapping | None):
        raise ArgumentError("sizes must be a dict by name")
    listed: Any = programs if isinstance(programs, Mapping | list | tuple) else [programs]
    tasks = [
        _make_task(each, target, sizes or {}, timing)
        for each in (listed.values() if isinstance(listed, Mapping) else listed)
    ]
    if unused := sorted(set(sizes or ()).difference(*(task.sizes for task in tasks))):
        raise ArgumentError(f"no program has a size named {unused[0]}")
    names = list(listed) if isinstance(listed, Mapping) else [Workload.of(task, "").name for task in tasks]
    return dict(zip(_check_names(names, "programs"), tasks, strict=True))


def _make_task(program: Program, target: str, sizes: Mapping[str, int], timing: TimingSettings | None) -> Task:
    """Each program takes those of the `sizes` that it has."""
    if isinstance(program, Task):
        given = None if program.arguments else program.sizes
        return make_task(program.func, program.target, given, program.arguments, timing or program.timing)
    if isinstance(program, IRModule):
        program = next(iter(program.functions.values())) if len(program) == 1 else program["main"]
    own = Task(program, target, sizes).known_sizes if isinstance(program, PrimFunc) else {}
    return make_task(program, target, {var.name: size for var, size in own.items()}, timing=timing)


def name_strategies(strategies: Sequence[Contender] | Mapping[str, Contender]) -> dict[str, Callable[[], Strategy]]:
    listed: Any = strategies if isinstance(strategies, Mapping | list | tuple) else [strategies]
    if isinstance(listed, Mapping):
        names, listed = list(listed), list(listed.values())
    else:
        names = [each if isinstance(each, str) else getattr(each, "__name__", type(each).__name__) for each in listed]
    return dict(zip(_check_names(names, "strategies"), map(_make_factory, listed), strict=True))


def _make_factory(strategy: Any) -> Callable[[], Strategy]:
    """An object serves one search, so each run gets its own."""
    is_factory = isinstance(strategy, type) or (callable(strategy) and not hasattr(strategy, "propose"))
    if is_factory:
        _check_takes_nothing(strategy)
    settings.check_options(None, None, strategy() if is_factory else strategy, None, None)
    if isinstance(strategy, str):
        return partial(settings.choose_strategy, strategy)
    if is_factory:
        return lambda: settings.choose_strategy(strategy())
    try:
        copy.deepcopy(strategy)
    except (TypeError, copy.Error) as error:
        message = f"a {type(strategy).__name__} cannot be copied for each run ({error}); give a function that makes one"
        raise ArgumentError(message) from None
    return partial(copy.deepcopy, strategy)


def _check_takes_nothing(factory: Callable[..., object]) -> None:
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        name = getattr(factory, "__name__", type(factory).__name__)
        raise ArgumentError(
            f"{name} must make a strategy from no arguments ({error}); give an object instead"
        ) from None
    except ValueError:  # A built-in may have no signature.
        pass


def _check_names(names: Sequence[Any], what: str) -> Sequence[str]:
    if not names:
        raise ArgumentError(f"there are no {what} to compare")
    for name in names:
        if not isinstance(name, str):
            raise ArgumentError(f"the names of {what} must be text, but one is {brief(name)}")
        if names.count(name) > 1:
            raise ArgumentError(f"two {what} are named {name!r}; give a dict with a name for each")
    return names
