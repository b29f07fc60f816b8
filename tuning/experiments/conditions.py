"""What must be the same for a stored run to count in a later comparison, as text to take a checksum of.

A needless difference only repeats a run, while a missed one reports the results of another experiment.
"""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from loopwright.backends.runtime.signature import Signature
from loopwright.tuning.auto.space import DefaultSpace, Rule
from loopwright.tuning.search.decisions import Space, drawn, likeliest
from loopwright.tuning.search.state import Search
from loopwright.tuning.search.strategies import Strategy
from loopwright.tuning.task import Machine, Task

#: The random candidates by which a caller's own space or rules are known.
_DRAWS = 16


def describe_space(task: Task, machine: Machine, space: Space | None, rules: Sequence[Rule] | None) -> str:
    """Its source, and some candidates, which show the effect of the values and the functions that it uses."""
    own = [space] if space else list(rules or ())
    search = Search(task, space or DefaultSpace(machine.target, rules), 0, survives_bugs=not own)
    attempts = map(search.attempt, [likeliest, *[drawn] * (_DRAWS if own else 0)])
    outcomes = [(each.choices, each.candidate and each.candidate.fingerprint) for each in attempts]
    return repr([*map(_source_of, own), *outcomes])


def describe_strategy(strategy: Strategy) -> str:
    """The source of its class, and the plain values that it starts with."""
    return _source_of(strategy) + _plain(list(getattr(strategy, "__dict__", {}).items()))


def describe_data(task: Task) -> str:
    """Arrays that are only written are left out, as they may hold anything."""
    if task.arguments is None:
        return ""
    outputs, pairs = Signature.of(task.func).overwritten, zip(task.func.params, task.arguments, strict=True)
    return repr([zlib.crc32(np.asarray(argument).tobytes()) for param, argument in pairs if param not in outputs])


def _source_of(code: object) -> str:
    if isinstance(code, partial):
        return _source_of(code.func)
    named: Any = code if inspect.isroutine(code) else type(code)
    try:
        return inspect.getsource(named)
    except (OSError, TypeError):
        return str(named.__name__)


def _plain(value: object) -> str:
    """Other objects may print their address, so they are known only by their class."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_plain, value))})"
    return repr(value) if isinstance(value, str | int | float) else type(value).__name__
