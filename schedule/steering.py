"""Steering: a policy takes a schedule's decisions, and steps that an earlier run has made are taken over.

A sampling call is known from one run to the next by its *site*: the `name` that it was given, or else the calls that
lead to it and how often they came before. A branch that adds or drops calls leaves the other sites as they were.
"""

from __future__ import annotations

import collections
import inspect
import zlib
from collections.abc import Callable, Hashable, Mapping
from types import FrameType
from typing import Any

import attrs

from loopwright.schedule.core import ScheduleCore, Step
from loopwright.schedule.sampling.randomness import Random
from loopwright.trace.kinds import InstructionKind, kind_named
from loopwright.trace.variables import Arithmetic, RandomVariable

#: A categorical's chosen candidate (not its index), a compute location, or a tiling's factors.
Decision = int | tuple[int, ...]

CATEGORICAL = "SampleCategorical"
_MAX_REMEMBERED_STEPS = 4000


@attrs.frozen
class Site:
    """A sampling call that waits for its decision. `name` is the same in every run that reaches this call.

    `kind` names the instruction. A categorical has `candidates` and `probs`. A tiling has the loop's `extent` (None if
    symbolic), the number of factors `n`, and a `limit` on the last one. A compute location lists the `candidates` that
    may be valid.
    """

    name: str
    kind: str
    candidates: tuple[int, ...] = ()
    probs: tuple[float, ...] = ()
    extent: int | None = None
    n: int = 0
    limit: int | None = None

    @property
    def likeliest(self) -> int | None:
        """A categorical's most probable candidate: the first, if several are."""
        return self.candidates[self.probs.index(max(self.probs))] if self.probs else None

    def draw_index(self, random: Random) -> int:
        """The position of one of the categorical's candidates, by their probabilities."""
        return random.weighted([round(prob / max(self.probs) * 2**40) for prob in self.probs])

    def nearest_index(self, value: int) -> int:
        """The position of the categorical's possible candidate that is nearest to `value`."""
        allowed = [index for index, prob in enumerate(self.probs) if prob > 0]
        return min(allowed, key=lambda index: abs(self.candidates[index] - value))


@attrs.frozen
class Choice:
    """The decision that a run took at a site."""

    site: Site
    decision: Decision


#: Takes the decision at a site. None leaves it to a random draw, and one that does not fit gives way to the nearest.
Policy = Callable[[Site], Decision | None]


@attrs.frozen
class _Remembered:
    """What one call recorded and returned. It holds the step before it, whose identity is part of its key."""

    previous: Step | None
    steps: tuple[Step, ...]
    result: Any


class StepMemory:
    """The steps of earlier runs on copies of one schedule. A run that starts alike takes them over."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Remembered] = {}

    def perform(
        self,
        sch: ScheduleCore,
        kind: InstructionKind,
        arguments: dict[str, Any],
        number: int,
        adapt: bool,
        name: str | None,
    ) -> Any:
        """Make a step, or take it over from a run that made the same call after the same steps."""
        frozen = _freeze(arguments)
        if frozen is None or (kind.decision is not None and arguments.get("decision") is None):
            return sch._perform(kind, arguments, number, adapt, name)
        count, previous = len(sch._steps), sch._steps[-1] if sch._steps else None
        key = (id(previous) if previous else sch.state.snapshot(), kind, frozen, sch._function, adapt, name)
        if (known := self._known.get(key)) is None:
            result = sch._perform(kind, arguments, number, adapt, name)
            if len(self._known) >= _MAX_REMEMBERED_STEPS:
                self._known.clear()
            known = self._known[key] = _Remembered(previous, tuple(sch._steps[count:]), result)
        else:
            sch._take_over(known.steps)
            sch._undone = ()
        return list(known.result) if isinstance(known.result, list) else known.result


class Steering:
    """The context that `Schedule.steer` gives. Copies of the schedule that are made in it share it until it ends."""

    def __init__(self, sch: ScheduleCore, policy: Policy, memory: StepMemory | None) -> None:
        self._schedule, self._policy, self._memory = sch, policy, memory
        self._random = Random(sch.random.state)
        self._choices: list[Choice] = []
        self._latest: dict[str, Choice] = {}
        self._visits: collections.Counter[str] = collections.Counter()
        self._entry: FrameType | None = None
        self._outer = sch._steering

    def __enter__(self) -> list[Choice]:
        frame = inspect.currentframe()
        self._entry = frame and frame.f_back
        self._schedule._steering = self
        return self._choices

    def __exit__(self, *error: object) -> None:
        self._entry, self._schedule._steering = None, self._outer

    def perform(
        self,
        sch: ScheduleCore,
        kind: InstructionKind,
        arguments: dict[str, Any],
        number: int,
        adapt: bool,
        name: str | None,
    ) -> Any:
        """Make a step. If it samples, and was given no decision, the policy is asked for one."""
        if self._entry is None:
            sch._steering = self._outer
            return sch._dispatch(kind, arguments, number, adapt, name)
        if kind.decision is None or arguments.get("decision") is not None or _is_malformed(kind, arguments):
            return self._perform(sch, kind, arguments, number, adapt, name)
        site = _describe_site(sch, name or self._name_site(), kind, arguments)
        decision = _as_argument(kind, site, self._policy(site))
        sch.random.state = self._random.bits()
        if decision is None and kind.name == CATEGORICAL:
            decision = site.draw_index(sch.random)
        result = self._perform(sch, kind, {**arguments, "decision": decision}, number, True, name)
        if sch._steps[-1].adaptation is not None:
            sch._steps[-1] = attrs.evolve(sch._steps[-1], adaptation=None)
        taken = sch._steps[-1].decision
        taken = site.candidates[taken] if kind.name == CATEGORICAL else taken
        self._note(Choice(site, tuple(taken) if isinstance(taken, list) else taken))
        return result

    def _note(self, choice: Choice) -> None:
        """A name that was freed may come again. Only its latest choice is kept, since a search keys them by name."""
        if (earlier := self._latest.get(choice.site.name)) is not None:
            self._choices[:] = [each for each in self._choices if each is not earlier]
        self._latest[choice.site.name] = choice
        self._choices.append(choice)

    def _perform(
        self,
        sch: ScheduleCore,
        kind: InstructionKind,
        arguments: dict[str, Any],
        number: int,
        adapt: bool,
        name: str | None,
    ) -> Any:
        if self._memory is None:
            return sch._perform(kind, arguments, number, adapt, name)
        return self._memory.perform(sch, kind, arguments, number, adapt, name)

    def _name_site(self) -> str:
        path, frame = [], inspect.currentframe()
        while frame is not None and frame is not self._entry:
            if not frame.f_globals.get("__name__", "").startswith(("loopwright.schedule", "loopwright.trace")):
                path.append((frame.f_code.co_name, frame.f_lineno - frame.f_code.co_firstlineno))
            frame = frame.f_back
        stem = f"{path[0][0] if path else 'trace'}.{zlib.crc32(repr(path).encode()):08x}"
        self._visits[stem] += 1
        return f"{stem}.{self._visits[stem]}"


def _describe_site(sch: ScheduleCore, name: str, kind: InstructionKind, arguments: Mapping[str, Any]) -> Site:
    def ask(instruction: str, **given: Any) -> Any:
        asked = kind_named(instruction)
        return sch._perform(asked, asked.check(given), len(sch._steps) + 1, adapt=False)

    if kind.name == CATEGORICAL:
        return Site(name, kind.name, tuple(arguments["candidates"]), tuple(arguments["probs"]))
    with sch.trial():
        if kind.name == "SampleComputeLocation":
            consumers = ask("GetConsumers", block=arguments["block"])
            depth = len(ask("GetLoops", block=consumers[0])) if consumers else 0
            return Site(name, kind.name, tuple(range(-2, depth)))
        if kind.name in ("SamplePerfectTile", "SamplePartitionedTile"):
            extent = sch.int_value(ask("SamplePerfectTile", loop=arguments["loop"], n=1)[0])
            limit = arguments.get("max_innermost_factor", -1)
            return Site(name, kind.name, extent=extent, n=arguments["n"], limit=None if limit == -1 else limit)
    return Site(name, kind.name)


def _is_malformed(kind: InstructionKind, arguments: Mapping[str, Any]) -> bool:
    """Whether a categorical is one that its primitive will refuse."""
    if kind.name != CATEGORICAL:
        return False
    candidates, probs = arguments["candidates"], arguments["probs"]
    return not candidates or len(candidates) != len(probs) or min(probs) < 0 or max(probs) == 0


def _as_argument(kind: InstructionKind, site: Site, decision: Decision | None) -> Any:
    """A policy's decision as the primitive takes it, or None if it is of the wrong sort."""
    assert kind.decision is not None
    if decision is None or (site.n > 0) == isinstance(decision, int):
        return None
    if isinstance(decision, int) and kind.name == CATEGORICAL:
        return site.nearest_index(decision)
    return kind.decision.check(decision) if decision != () else None


def _freeze(value: Any) -> Hashable | None:
    """A checked argument as a key, or None if it holds something that cannot be compared cheaply."""
    if isinstance(value, dict):
        return _freeze([list(item) for item in value.items()])
    if isinstance(value, list | tuple):
        items = tuple([_freeze(item) for item in value])
        return None if None in items else items
    if isinstance(value, RandomVariable):
        # The remembered step's instruction holds the handle, so its identity is never reused.
        return None if isinstance(value, Arithmetic) else ("handle", id(value))
    return (type(value).__name__, value) if value is None or isinstance(value, int | float | str) else None
