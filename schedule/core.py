"""The part of a schedule that primitives build on: the state, the meaning of handles, and the record of steps.

Every step goes through `ScheduleCore._perform`, which either records it whole or leaves no mark.
"""

from __future__ import annotations

import contextlib
import difflib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import attrs

from loopwright.ir.errors import ScheduleError, brief
from loopwright.ir.stmt import Block, For, IRModule
from loopwright.schedule.decision_names import DecisionNames
from loopwright.schedule.errors import (
    BadArgumentError,
    DecisionError,
    DuplicateNameError,
    HandleError,
    Refusal,
    TraceLimitError,
    UnknownNameError,
    as_refusal,
    is_refusal,
)
from loopwright.schedule.sampling.randomness import Random
from loopwright.trace.instruction import Instruction, check_name, describe_call, describe_repeated_name
from loopwright.trace.kinds import InstructionKind, kind_named
from loopwright.trace.limits import INTEGERS, MAX_INSTRUCTIONS
from loopwright.trace.replay import Adaptation
from loopwright.trace.values import MismatchError
from loopwright.trace.variables import OPERATORS, Arithmetic, BlockRV, ExprRV, LoopRV, RandomVariable, label

if TYPE_CHECKING:
    from loopwright.schedule.state.sref import SRef
    from loopwright.schedule.state.state import ScheduleState

Variable = TypeVar("Variable", bound=RandomVariable)
Decision = TypeVar("Decision")

#: What `sample_compute_location` gives in place of a loop.
PSEUDO_LOOPS = {-1: "stay in place", -2: "inline"}


@attrs.frozen
class Step:
    """A recorded instruction, with all that is needed to take it back and to make it again.

    `values` are what its outputs stand for. `before` and `after` are a snapshot of the state with the random state.
    An `is_implied` step looked up a block that the next step was given by name.
    """

    instruction: Instruction
    decision: Any
    values: tuple[Any, ...]
    before: tuple[Any, int]
    after: tuple[Any, int]
    adaptation: Adaptation | None = None
    is_implied: bool = False


@attrs.define
class _Running:
    """What the step in progress has done so far."""

    adapt: bool
    name: str | None
    made: list[RandomVariable] = attrs.field(factory=list)
    decision: Any = None
    misfit: tuple[str, Any] | None = None
    resolved: dict[str, Any] = attrs.field(factory=dict)


class _Steerer(Protocol):
    """What makes the steps of a schedule for as long as `Schedule.steer` is in force."""

    def perform(
        self,
        sch: ScheduleCore,
        kind: InstructionKind,
        arguments: dict[str, Any],
        number: int,
        adapt: bool,
        name: str | None,
    ) -> Any: ...


class ScheduleCore:
    """What a primitive may use of its schedule."""

    def __init__(self, state: ScheduleState, seed: int, error_render_level: str) -> None:
        #: The module with its sref tree and cached facts.
        self.state = state
        #: The source of every sampling decision.
        self.random = Random(seed)
        #: The names that the recorded decisions have.
        self.decision_names = DecisionNames()
        self._render_level = error_render_level
        self._function: str | None = None
        self._values: dict[RandomVariable, Any] = {}
        self._steps: list[Step] = []
        self._undone: tuple[tuple[Step, ...], ...] = ()
        self._running: _Running | None = None
        self._steering: _Steerer | None = None
        self._reference: weakref.ref[Any] = weakref.ref(self)

    # What handles stand for.

    @property
    def initial_module(self) -> IRModule:
        """The module as it was before the first step."""
        return self._module_after(0)

    def loop_sref(self, loop: LoopRV) -> SRef[For]:
        """The sref of a loop. Refused if the loop is gone or the handle is not this schedule's."""
        if not isinstance(loop, LoopRV):
            raise HandleError(f"{brief(loop)} is not a loop handle", "get one from get_loops")
        return self.any_sref(loop)

    def block_sref(self, block: BlockRV | str) -> SRef[Block]:
        """The sref of a block, given by its handle or by its name in the current function."""
        if not isinstance(block, BlockRV | str):
            raise HandleError(f"{brief(block)} is not a block handle or name", "get one from get_block")
        return self.any_sref(block)

    def any_sref(self, target: BlockRV | LoopRV | str) -> SRef[Any]:
        """The sref of a block or a loop."""
        if isinstance(target, str):
            return self.named_block(target)
        if not isinstance(target, BlockRV | LoopRV):
            raise HandleError(f"{brief(target)} is not a block or a loop", "get one from get_block or get_loops")
        sref: SRef[Any] | int = self._value(target)
        if isinstance(sref, int):
            cause = f'this sampled compute location is "{PSEUDO_LOOPS[sref]}", not a loop'
            raise HandleError(cause, "pass it only to compute_at")
        if not self.state.is_live(sref):
            raise self._stale(target, sref)
        return sref

    def is_live(self, handle: BlockRV | LoopRV) -> bool:
        """Whether the handle stands for a block or a loop that is in this schedule's program now."""
        if not isinstance(handle, BlockRV | LoopRV):
            raise HandleError(f"{brief(handle)} is not a block or a loop", "get one from get_block or get_loops")
        sref = self._values.get(handle)
        return sref is not None and not isinstance(sref, int) and self.state.is_live(sref)

    def named_block(self, name: str, func_name: str | None = None) -> SRef[Block]:
        """The one block called `name` in a function. A refusal offers the nearest names."""
        function = self.function_name(func_name)
        found = self.state.find_blocks(function, name)
        if len(found) == 1:
            return found[0]
        if found:
            cause = f'{len(found)} blocks of function "{function}" are named "{name}"'
            raise UnknownNameError(cause, "use the handle that made the one you want, or get_child_blocks")
        cause, state = f'function "{function}" has no block named "{name[:200]}"', self.state.copy()
        raise UnknownNameError(cause, lambda: _offer(name, state.block_names(function)))

    def function_name(self, func_name: str | None = None) -> str:
        """`func_name` if the module has it; for None, the function chosen by `work_on`, or else the only one."""
        name = self._function if func_name is None else func_name
        functions = self.state.mod.functions
        if name is None and len(functions) == 1:
            return next(iter(functions))
        if name is None:
            cause = f"the module has {len(functions)} functions: {', '.join(functions)}"
            raise UnknownNameError(cause, "choose one with work_on, or pass func_name")
        if not isinstance(name, str) or name not in functions:
            raise UnknownNameError(f"the module has no function {brief(name)}", _offer(str(name), list(functions)))
        return name

    def int_value(self, value: int | ExprRV | None) -> int | None:
        """What an integer argument is worth. None stands for the outer factor of a symbolic extent, or for itself."""
        if not isinstance(value, ExprRV):
            return value
        if not isinstance(value, Arithmetic):
            sampled: int | None = self._value(value)
            return sampled
        a, b, way_out = self.int_value(value.a), self.int_value(value.b), "change the expression"
        if a is None or b is None:
            raise BadArgumentError(f"{value!r} uses the outer factor of a symbolic extent, which has no value", way_out)
        if b == 0 and value.op in ("//", "%"):
            raise BadArgumentError(f"{value!r} divides by zero", way_out)
        if (result := OPERATORS[value.op](a, b)) not in INTEGERS:
            raise BadArgumentError(f"{value!r} does not fit in 64 bits", way_out)
        return result

    def plain_value(self, value: Any) -> Any:
        """An argument with every sampled integer in it replaced by its value."""
        if isinstance(value, list | tuple):
            return [self.plain_value(item) for item in value]
        return self.int_value(value) if isinstance(value, ExprRV) else value

    def find_pseudo_loop(self, loop: LoopRV) -> int | None:
        """-1 or -2 if the handle came from `pseudo_loop`."""
        value = self._value(loop)
        return value if isinstance(value, int) else None

    def _value(self, handle: RandomVariable) -> Any:
        if handle not in self._values:
            name = f"the handle to {handle.noun} {label(handle)}"
            if any(handle in step.instruction.outputs for steps in self._undone for step in steps):
                raise HandleError(f"{name} came from a step that was undone", "redo that step, or get a new handle")
            cause = f"{name} belongs to another schedule, or came from a step that was undone"
            raise HandleError(cause, "use a handle from this schedule, or one made before it was copied")
        handle._user = self._reference
        return self._values[handle]

    def _stale(self, handle: RandomVariable, sref: SRef[Any]) -> HandleError:
        steps, state = self._steps[:], self.state.copy()

        def cause() -> str:
            for number, step in reversed(list(enumerate(steps, 1))):
                state.restore(step.before[0])
                if state.is_live(sref):
                    return f"{handle.noun} {label(handle)} is stale: step {number}, {step.instruction!r}, removed it"
            return f"{handle.noun} {label(handle)} is stale: it is no longer in the program"

        getter = "get_loops" if isinstance(handle, LoopRV) else "get_block"
        return HandleError(cause, f"use a handle that the removing step returned, or call {getter} again")

    # New handles and decisions.

    def new_loop(self, sref: SRef[For]) -> LoopRV:
        """A handle to a loop, for a primitive to return."""
        return self._bind(LoopRV(sref.name, self._reference), sref)

    def new_block(self, sref: SRef[Block]) -> BlockRV:
        """A handle to a block, for a primitive to return."""
        return self._bind(BlockRV(f'"{sref.name}"', self._reference), sref)

    def new_value(self, value: int | None) -> ExprRV:
        """A handle to a sampled integer, for a primitive to return."""
        return self._bind(ExprRV(str(value), self._reference), value)

    def pseudo_loop(self, location: int) -> LoopRV:
        """A loop handle that tells `compute_at` to leave the block in place (-1) or to inline it (-2)."""
        return self._bind(LoopRV(f"({PSEUDO_LOOPS[location]})", self._reference), location)

    def record_decision(self, decision: Any) -> None:
        """Say which decision a sampling primitive took."""
        self._step_in_progress().decision = decision

    def record_argument(self, name: str, value: Any) -> None:
        """Record `value` for the argument `name`, which took its final form only when it met the program."""
        self._step_in_progress().resolved[name] = value

    def choose_legacy(self, legacy: bool, old: Callable[[], Decision], new: Decision) -> Decision:
        """What format version 1 chose, if `legacy`. The step records that argument only where it changes something."""
        chosen = old() if legacy else new
        if legacy:
            running = self._step_in_progress()
            running.resolved["legacy"] = running.resolved.get("legacy") or chosen != new
        return chosen

    def misfit(self, cause: str, nearest: Decision) -> Decision:
        """Refuse a given decision that does not fit; in a replay that adapts, report it and return `nearest`."""
        running = self._step_in_progress()
        if not running.adapt:
            raise DecisionError(
                cause, f"take the nearest decision that fits, {nearest}, as replay with adapt=True does"
            )
        running.misfit = (cause, nearest)
        return nearest

    def _bind(self, handle: Variable, value: Any) -> Variable:
        self._step_in_progress().made.append(handle)
        self._values[handle] = value
        return handle

    def _step_in_progress(self) -> _Running:
        if self._running is None:
            raise Refusal("handles and decisions are made only inside a primitive", "declare one with @primitive")
        return self._running

    # Running a step.

    def _call(self, kind: InstructionKind, args: Sequence[Any], kwargs: Mapping[str, Any], name: Any = None) -> Any:
        """Check a direct call's arguments, and run it. `name` is what a sampling call calls its decision."""
        given: dict[str, Any] = {}
        try:
            given = kind.bind(args, kwargs)
            arguments, name = kind.check(given), check_name(name)
        except MismatchError as error:
            refusal = BadArgumentError(str(error), f"call it as {kind.signature()}")
            call = describe_call(kind, given, checked=False) if given else f"{kind.method}(...)"
            refusal.locate(len(self._steps) + 1, call, self._render_level)
            raise refusal from None
        if self._running is not None:
            return self._perform_nested(kind, arguments)
        return self._dispatch(kind, arguments, len(self._steps) + 1, False, name)

    def _dispatch(
        self, kind: InstructionKind, arguments: dict[str, Any], number: int, adapt: bool, name: str | None
    ) -> Any:
        if name is not None and name in self.decision_names:
            earlier = [step.instruction for step in self._steps]
            raise DuplicateNameError(describe_repeated_name(name, earlier, number))
        if self._steering is None:
            return self._perform(kind, arguments, number, adapt, name)
        return self._steering.perform(self, kind, arguments, number, adapt, name)

    def _perform(
        self, kind: InstructionKind, arguments: dict[str, Any], number: int, adapt: bool, name: str | None = None
    ) -> Any:
        """Run and record a step with checked arguments, or change nothing."""
        mark, running = self._mark(), _Running(adapt, name)
        try:
            self._running = running
            return self._run_and_record(kind, self._resolve_names(kind, arguments, mark[0]), number, running, mark[0])
        except BaseException as error:
            self._return_to(mark, running.made)
            if (refusal := as_refusal(error)) is None:
                raise
            refusal.locate(number, lambda: describe_call(kind, arguments, name), self._render_level)
            raise refusal.with_traceback(None) from None
        finally:
            self._running = None

    def _perform_nested(self, kind: InstructionKind, arguments: dict[str, Any]) -> Any:
        """Run a primitive as part of another one, which may catch its refusal and go on."""
        if kind.decision is not None and arguments["decision"] is None:
            cause = f"{kind.method} inside another primitive would draw a decision that no trace records"
            raise Refusal(cause, "sample first, and pass the result in as an input")
        running, mark = self._step_in_progress(), self._mark()
        decision, resolved = running.decision, dict(running.resolved)
        try:
            return kind.call(self, self._resolve_names(kind, arguments, None))
        except BaseException:
            self._return_to(mark, ())
            raise
        finally:
            running.decision, running.resolved = decision, resolved

    def _resolve_names(self, kind: InstructionKind, arguments: dict[str, Any], now: Any) -> dict[str, Any]:
        """The arguments with the function named and blocks as handles. Unless `now` is None, look-ups are recorded."""

        def resolve(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)([resolve(item) for item in value])
            if not isinstance(value, str):
                return value
            handle = self.new_block(sref := self.named_block(value))
            if now is not None:
                self._step_in_progress().made.pop()
                lookup = Instruction(kind_named("GetSBlock"), {"name": value, "func_name": sref.function}, (handle,))
                self._steps.append(Step(lookup, None, (sref,), now, now, is_implied=True))
            return handle

        resolved = dict(arguments)
        if "func_name" in resolved:
            resolved["func_name"] = self.function_name(resolved["func_name"])
        for parameter in kind.inputs:
            if parameter.type.takes_block_names and not isinstance(resolved[parameter.name], RandomVariable):
                resolved[parameter.name] = resolve(resolved[parameter.name])
        return resolved

    def _module_after(self, count: int) -> IRModule:
        """The module as it was after `count` steps."""
        if count >= len(self._steps):
            return self.state.mod
        state = self.state.copy()
        state.restore(self._steps[count].before[0])
        return state.mod

    def _run_and_record(
        self, kind: InstructionKind, arguments: dict[str, Any], number: int, running: _Running, before: tuple[Any, int]
    ) -> Any:
        if len(self._steps) >= MAX_INSTRUCTIONS:
            raise TraceLimitError(f"the trace has reached the limit of {MAX_INSTRUCTIONS} steps")
        result = kind.call(self, arguments)
        outputs = self._take_outputs(kind, result, running)
        given = arguments.pop("decision", None)
        arguments.update(running.resolved)
        instruction, adaptation = Instruction(kind, arguments, outputs, running.name), None
        if running.misfit is not None:
            old = list(given) if isinstance(given, tuple) else given
            adaptation = Adaptation(number, repr(instruction), old, running.misfit[1], running.misfit[0])
        decision = None if kind.decision is None else kind.decision.check(running.decision)
        values = tuple([self._values[output] for output in outputs])
        after = (self.state.snapshot(), self.random.state)
        self._steps.append(Step(instruction, decision, values, before, after, adaptation))
        self.decision_names.add(instruction)
        self._undone = ()
        if kind.returns_list:
            return tuple(outputs) if isinstance(result, tuple) else list(outputs)
        return outputs[0] if outputs else None

    def _take_outputs(self, kind: InstructionKind, result: Any, running: _Running) -> tuple[RandomVariable, ...]:
        """The step's outputs, each a variable of its own. The other handles that it made on the way are forgotten."""
        returned = list(result) if isinstance(result, list | tuple) else [] if result is None else [result]
        expected = kind.results * len(returned) if kind.repeats_result else kind.results
        if tuple(map(type, returned)) != expected:
            raise Refusal(f"{kind.method} returned {brief(result)}", "make it return what its annotation says")
        if returned == running.made:
            return tuple(returned)
        scratch = running.made[:]
        outputs = tuple(self._bind(type(each)(label(each), self._reference), self._value(each)) for each in returned)
        for handle in scratch:
            del self._values[handle]
        return outputs

    # Going back.

    def _mark(self) -> tuple[tuple[Any, int], int, tuple[tuple[Step, ...], ...]]:
        return (self.state.snapshot(), self.random.state), len(self._steps), self._undone

    def _return_to(
        self, mark: tuple[tuple[Any, int], int, tuple[tuple[Step, ...], ...]], made: Sequence[RandomVariable]
    ) -> None:
        (snapshot, self.random.state), count, self._undone = mark
        self.state.restore(snapshot)
        for handles in (made, *(step.instruction.outputs for step in self._steps[count:])):
            for handle in handles:
                self._values.pop(handle, None)
        for step in self._steps[count:]:
            self.decision_names.remove(step.instruction)
        del self._steps[count:]

    def _take_over(self, steps: Sequence[Step]) -> None:
        """Append steps that were made from the present state before, without running them."""
        for step in steps:
            self._steps.append(step)
            self.decision_names.add(step.instruction)
            self._values.update(zip(step.instruction.outputs, step.values, strict=True))
        self.state.restore(steps[-1].after[0])

    @contextlib.contextmanager
    def atomic(self) -> Iterator[None]:
        """A context whose steps are all taken back if an exception leaves it."""
        mark = self._mark_between_steps()
        try:
            yield
        except BaseException:
            self._return_to(mark, ())
            raise

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """A context whose steps are always taken back, with their handles. Unlike `copy`, it costs nothing itself."""
        mark = self._mark_between_steps()
        try:
            yield
        finally:
            self._return_to(mark, ())

    def attempt(self, steps: Callable[[], object]) -> bool:
        """Call `steps`. If one of them is refused, take them all back and give False. Other errors are raised."""
        if not callable(steps):
            raise ScheduleError(f"attempt takes a function that makes steps, not {brief(steps)}")
        mark = self._mark_between_steps()
        try:
            steps()
        except BaseException as error:
            self._return_to(mark, ())
            if is_refusal(error):
                return False
            raise
        return True

    def _mark_between_steps(self) -> tuple[tuple[Any, int], int, tuple[tuple[Step, ...], ...]]:
        if self._running is not None:
            cause = "a trace cannot be replayed inside a primitive, nor can steps be grouped there"
            raise Refusal(cause, "call the primitives directly")
        return self._mark()

    # The Replayable protocol.

    def _replay_step(
        self, kind: InstructionKind, arguments: dict[str, Any], number: int, adapt: bool, name: str | None
    ) -> tuple[tuple[RandomVariable, ...], Adaptation | None]:
        self._dispatch(kind, arguments, number, adapt, name)
        step = self._steps[-1]
        return step.instruction.outputs, step.adaptation

    def _rename_outputs(self, outputs: tuple[RandomVariable, ...]) -> None:
        step = self._steps[-1]
        for made, kept in zip(step.instruction.outputs, outputs, strict=True):
            self._values[kept] = self._values.pop(made)
            kept._user = self._reference
        self._steps[-1] = attrs.evolve(step, instruction=attrs.evolve(step.instruction, outputs=outputs))

    def _has_init(self, block: BlockRV) -> bool:
        return self.state.stmt(self.block_sref(block)).init is not None


def _offer(name: str, names: Sequence[str]) -> str:
    """A way out that lists the names nearest to an unknown one."""
    ranked = sorted(
        dict.fromkeys(names), key=lambda each: -difflib.SequenceMatcher(None, name[:200].lower(), each.lower()).ratio()
    )
    return "use one of the nearest names: " + ", ".join(f'"{each}"' for each in ranked[:5])
