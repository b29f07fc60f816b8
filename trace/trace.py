"""`Trace`: the steps of a schedule as a value, with its forms, its files and its edits."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from loopwright.ir.errors import ParseError, TraceError, brief
from loopwright.ir.garbage import collecting_rarely
from loopwright.ir.stmt import IRModule, PrimFunc
from loopwright.trace.formats import document, files
from loopwright.trace.formats.json_form import plain, read_json, write_json
from loopwright.trace.formats.naming import Reading
from loopwright.trace.formats.python_writer import write_calls, write_function
from loopwright.trace.instruction import Instruction, describe_repeated_name
from loopwright.trace.kinds import suggest
from loopwright.trace.legacy import LEGACY, find_needed, with_legacy
from loopwright.trace.replay import Adaptation, DecisionProvider, Replay, Replayable
from loopwright.trace.tvm.releases import is_release_0_8
from loopwright.trace.values import INTEGER, MismatchError
from loopwright.trace.variables import RandomVariable, label

#: A step of a trace: its instruction, its number counted from 1, or the name of its decision.
StepKey = Instruction | int | str


class Trace:
    """A list of instructions, and the decisions of those that sample. It never changes: each edit gives a new one.

    Wherever a step is asked for, give one of `insts`, its number, counted from 1 as messages do, or its decision's
    name. A trace that came from a schedule or from a file of ours also knows the `program` that it starts from.
    """

    def __init__(
        self,
        insts: Iterable[Instruction] = (),
        decisions: Mapping[Instruction, Any] | None = None,
        *,
        program: IRModule | PrimFunc | str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self._insts = tuple(insts) if isinstance(insts, Iterable) else (insts,)
        if not all(isinstance(inst, Instruction) for inst in self._insts):
            raise TraceError(
                "Trace takes instructions of another trace; to read one, use from_json, from_python or load"
            )
        if not isinstance(decisions, Mapping | None) or not isinstance(program, IRModule | PrimFunc | str | None):
            raise TraceError("Trace takes a dict of decisions by instruction, and a program or its text")
        _check_definitions(self._insts)
        _check_names(self._insts)
        given = ((number, inst, (decisions or {}).get(inst)) for number, inst in enumerate(self._insts, 1))
        self._decisions = {
            inst: _check_decision(number, inst, value) for number, inst, value in given if value is not None
        }
        self._program = program
        self._metadata = document.check_metadata({} if metadata is None else metadata)
        self._counts_own_output = False

    @property
    def insts(self) -> list[Instruction]:
        """The instructions, in order."""
        return list(self._insts)

    @property
    def decisions(self) -> dict[Instruction, Any]:
        """The decision of each sampling instruction that has one."""
        return {inst: plain(decision) for inst, decision in self._decisions.items()}

    @property
    def named_decisions(self) -> dict[str, Any]:
        """The decisions that have names, in order. As in `decisions`, a categorical's is an index. None is undrawn."""
        return {inst.name: plain(self._decisions.get(inst)) for inst in self._insts if inst.name is not None}

    @property
    def metadata(self) -> dict[str, Any]:
        """The free data that was saved with the trace."""
        return dict(plain(self._metadata))

    @property
    def has_program(self) -> bool:
        """Whether the trace carries its program. Unlike `program`, this parses nothing."""
        return self._program is not None

    @property
    def program(self) -> IRModule | PrimFunc | None:
        """The unscheduled program, if the trace carries it."""
        if isinstance(self._program, str):
            from loopwright.ir.text.parser import parse

            try:
                self._program = parse(self._program)
            except ParseError as error:
                raise TraceError(f"the program that is stored with the trace is not valid: {error}") from error
        return self._program

    def get_decision(self, inst: StepKey) -> Any:
        """The decision of a step, or None."""
        return plain(self._decisions.get(self._insts[self.index(inst)]))

    def index(self, step: StepKey) -> int:
        """The position of a step in `insts`, counted from 0."""
        if isinstance(step, Instruction):
            if step not in self._insts:
                raise TraceError(f"{step!r} is not an instruction of this trace")
            return self._insts.index(step)
        if isinstance(step, str):
            if step not in (names := [inst.name for inst in self._insts]):
                raise TraceError(f"no decision is named {brief(step)}{suggest(step, filter(None, names))}")
            return names.index(step)
        try:
            number: int = INTEGER.check(step)
        except MismatchError:
            raise TraceError(
                f"a step is an instruction, its number or its decision's name, not {brief(step)}"
            ) from None
        if not 1 <= number <= len(self._insts):
            raise TraceError(f"there is no step {number}: the trace has {len(self._insts)}, counted from 1")
        return number - 1

    # Replay.

    def apply_to_schedule(
        self,
        sch: Replayable,
        remove_postproc: bool = False,
        decision_provider: DecisionProvider | None = None,
        *,
        adapt: bool = False,
    ) -> list[Adaptation]:
        """Make the steps on `sch`. If one does not fit, a TraceError names it, and `sch` is left as it was.

        With `adapt`, a decision that does not fit gives way to the nearest that does. Each such change is returned,
        warned of, and kept in `sch.adaptations`. `decision_provider(inst, inputs, attrs, decision)` may override each
        decision. `remove_postproc` stops at `enter_postproc`.
        """
        if not hasattr(sch, "_replay_step"):
            raise TraceError(f"a trace is applied to a Schedule, not to {brief(sch)}")
        if decision_provider is not None and not callable(decision_provider):
            raise TraceError(f"decision_provider must be a function, not {brief(decision_provider)}")
        replay = Replay(sch, adapt, decision_provider, counts_own_output=self._counts_own_output)
        with collecting_rarely():
            replay.run(self._kept(remove_postproc), self.decisions)
        return replay.warn()

    @staticmethod
    def apply_json_to_schedule(json_obj: object, sch: Replayable) -> None:
        """Replay TVM's JSON form on `sch`."""
        Trace.from_json(json_obj).apply_to_schedule(sch)

    # Edits.

    def with_decision(self, inst: StepKey, decision: Any, remove_postproc: bool = False) -> Trace:
        """The trace with another decision for a sampling step. None leaves it to be drawn afresh."""
        index = self.index(inst)
        _check_decision(index + 1, self._insts[index], decision)
        return self._edited(self._kept(remove_postproc), {**self._decisions, self._insts[index]: decision})

    def with_arguments(self, step: StepKey, **arguments: Any) -> Trace:
        """The trace with some arguments of a step replaced, as in `trace.with_arguments(3, factors=[None, 8])`."""
        index = self.index(step)
        old = self._insts[index]
        if unknown := arguments.keys() - old.arguments.keys():
            raise TraceError(f"step {index + 1} has no argument {min(unknown)!r}; it has {', '.join(old.arguments)}")
        try:
            checked = old.kind.check({**old.arguments, **arguments})
        except MismatchError as error:
            raise TraceError(f"step {index + 1}: {error}") from None
        checked.pop("decision", None)
        new = attrs.evolve(old, arguments=checked)
        insts = (*self._insts[:index], new, *self._insts[index + 1 :])
        return self._edited(insts, {**self._decisions, new: self._decisions.get(old)})

    def without_step(self, step: StepKey) -> Trace:
        """The trace without a step. Refused if a later step uses its results."""
        index = self.index(step)
        return self._edited(self._insts[:index] + self._insts[index + 1 :], self._decisions, removed=index + 1)

    def until(self, step: StepKey) -> Trace:
        """The trace up to and including a step. 0 gives the empty trace."""
        return self._edited(() if step == 0 else self._insts[: self.index(step) + 1], self._decisions)

    def simplified(self, remove_postproc: bool = False) -> Trace:
        """The trace without the look-ups and samplings whose results nothing uses."""
        kept: list[Instruction] = []
        used: set[RandomVariable] = set()
        for inst in reversed(self._kept(remove_postproc)):
            if not inst.kind.pure or not used.isdisjoint(inst.outputs):
                kept.append(inst)
                used.update(inst.variables_used())
        return self._edited(kept[::-1], self._decisions)

    def _kept(self, remove_postproc: bool) -> tuple[Instruction, ...]:
        markers = (index for index, inst in enumerate(self._insts) if inst.kind.name == "EnterPostproc")
        return self._insts[: next(markers, None)] if remove_postproc else self._insts

    def _edited(self, insts: Sequence[Instruction], decisions: Mapping[Instruction, Any], removed: int = 0) -> Trace:
        for number, inst in enumerate(self._insts[removed:] if removed else (), removed + 1):
            if not set(self._insts[removed - 1].outputs).isdisjoint(inst.variables_used()):
                raise TraceError(f"step {removed} cannot be removed: step {number}, {inst!r}, uses its results")
        trace = Trace(insts, decisions, program=self._program, metadata=self._metadata)
        trace._counts_own_output = self._counts_own_output
        return trace

    # Forms and files.

    def as_json(self, remove_postproc: bool = False) -> list[Any]:
        """TVM's JSON form, `[instructions, decisions]`, as plain data. A name follows its step's first output."""
        self._check_writable()
        return write_json(self._tidied()._kept(remove_postproc), self._decisions)

    def as_python(self, remove_postproc: bool = False) -> list[str]:
        """One line of Python for each step. A decision's name is a comment, as TVM has no such keyword."""
        self._check_writable()
        return write_calls(self._tidied()._kept(remove_postproc), self._decisions)

    def __str__(self) -> str:
        calls = write_calls(self._tidied()._insts, self._decisions)
        if self._counts_own_output:
            return "\n".join(["TVM_RELEASE = 0.8", *calls])
        return write_function(calls)

    __repr__ = __str__

    def _tidied(self) -> Trace:
        """The trace without each `legacy` that changes nothing on its own program, so that TVM can read it."""
        is_decided = all(inst.kind.decision is None or inst in self._decisions for inst in self._insts)
        if not (is_decided and self.has_program and any(inst.arguments.get(LEGACY) for inst in self._insts)):
            return self
        try:
            return self._edited(_with_legacy(self._insts, find_needed(self)), self._decisions)
        except TraceError:
            return self

    def _check_writable(self) -> None:
        if self._counts_own_output:
            raise TraceError(
                "this trace numbers read buffers as TVM 0.8 did, which only its program can translate;"
                " replay it, and write the schedule's trace"
            )

    def show(self) -> None:
        """Print the steps, numbered and highlighted."""
        from loopwright.trace.display import show_code

        show_code("\n".join(write_calls(self._insts, self._decisions)), numbered=True)

    def _repr_html_(self) -> str:
        from loopwright.trace.display import code_as_html

        return code_as_html("\n".join(write_calls(self._insts, self._decisions)), numbered=True)

    def save(self, path: files.PathLike, metadata: Mapping[str, Any] | None = None) -> None:
        """Write a trace file: JSON if the name ends in .json, Python if in .py, and otherwise the binary `.lwt` form.

        An existing file is replaced whole or not at all. `metadata` is any JSON-like dict.
        """
        name = files.check_path(path)
        program = self._program if isinstance(self._program, str | None) else self._program.script()
        extra = self._metadata if metadata is None else document.check_metadata(metadata)
        suffix = os.path.splitext(name)[1].lower()
        self._check_writable()
        if suffix == ".py":
            data = document.to_python(write_calls(self._insts, self._decisions), program, extra).encode()
        else:
            instructions, decisions = write_json(self._kept(False), self._decisions, for_tvm=False)
            content = document.Document(program, instructions, decisions, extra)
            data = content.to_json().encode() if suffix == ".json" else content.to_msgpack()
        files.write_atomically(name, data)

    def save_for_tvm(self, path: files.PathLike) -> None:
        """Write only the steps, in the JSON or the Python form that TVM reads, as the name ends in .json or .py.

        TVM has no `legacy` argument, so that is left out.
        """
        name = files.check_path(path)
        suffix = os.path.splitext(name)[1].lower()
        if suffix not in (".json", ".py"):
            raise TraceError(f"cannot write {name}: the name of a file for TVM must end in .json or .py")
        own = self._edited(_with_legacy(self._insts, [False] * len(self._insts)), self._decisions)
        text = json.dumps(own.as_json(), ensure_ascii=False) if suffix == ".json" else write_function(own.as_python())
        files.write_atomically(name, f"{text}\n".encode())

    @staticmethod
    def from_json(data: object) -> Trace:
        """Read TVM's JSON form, of any release from 0.8 on, or the content of a `.json` file: as data or as text."""
        if isinstance(data, str | bytes):
            data = document.parse_json(
                data.removeprefix("\ufeff") if isinstance(data, str) else files.decode_text(data)
            )
        if isinstance(data, dict):
            return _from_document(document.from_fields(data))
        with collecting_rarely():
            return _from_reading(read_json(data))

    @staticmethod
    def from_python(text: str) -> Trace:
        """Read the Python form, of any release from 0.8 on. The text is parsed, and never run."""
        from loopwright.trace.formats.python_reader import read_python

        if not isinstance(text, str):
            raise TraceError(f"from_python takes text, not {brief(text)}")
        version = document.find_python_version(text)
        with collecting_rarely():
            found = read_python(text)
        if version is not None:
            return _from_own_file(found.reading, version, *document.from_constants(found.constants))
        trace = _from_reading(found.reading, text if found.defines_program else None)
        trace._counts_own_output |= found.constants.get("TVM_RELEASE") == 0.8
        return trace

    @staticmethod
    def load(path: files.PathLike) -> Trace:
        """Read a trace file of any kind. The kind is told from the content."""
        name = files.check_path(path)
        data = files.read_bytes(name)
        try:
            if not data.strip():
                raise TraceError("the file is empty, or was cut short at its start")
            if document.is_msgpack(data):
                return _from_document(document.from_msgpack(data))
            text = files.decode_text(data)
            return Trace.from_json(text) if document.looks_like_json(text) else Trace.from_python(text)
        except TraceError as error:
            raise TraceError(f"{name}: {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        # Statements hold cached analyses, so a program travels as its text.
        program = self._program if isinstance(self._program, str | None) else self._program.script()
        return {**self.__dict__, "_program": program}


def _from_document(content: document.Document) -> Trace:
    with collecting_rarely():
        reading = read_json([content.instructions, content.decisions])
    return _from_own_file(reading, content.version, content.program, content.metadata)


def _from_own_file(reading: Reading, version: int, program: str | None, metadata: dict[str, Any]) -> Trace:
    """Our files always number buffers as TVM's later releases do."""
    insts = _with_legacy(reading.insts, [True] * len(reading.insts)) if version == 1 else reading.insts
    return Trace(insts, reading.decisions, program=program, metadata=metadata)


def _with_legacy(insts: Sequence[Instruction], values: Sequence[bool]) -> list[Instruction]:
    """No sampling step changes, so each keeps its decision."""
    rows = ((inst, with_legacy(inst.kind, inst.arguments, value)) for inst, value in zip(insts, values, strict=True))
    return [inst if new is inst.arguments else attrs.evolve(inst, arguments=new) for inst, new in rows]


def _from_reading(reading: Reading, program: str | None = None) -> Trace:
    trace = Trace(reading.insts, reading.decisions, program=program)
    trace._counts_own_output = is_release_0_8(reading.calls)
    return trace


def _check_definitions(insts: Sequence[Instruction]) -> None:
    defined: set[RandomVariable] = set()
    for number, inst in enumerate(insts, 1):
        for variable in inst.variables_used():
            if variable not in defined:
                raise TraceError(f"step {number}, {inst!r}: no earlier step makes {variable.noun} {label(variable)}")
        if not defined.isdisjoint(inst.outputs):
            raise TraceError(f"step {number}, {inst!r}, stands in the trace twice")
        defined.update(inst.outputs)


def _check_names(insts: Sequence[Instruction]) -> None:
    names: set[str] = set()
    for number, inst in enumerate(insts, 1):
        if inst.name in names:
            raise TraceError(describe_repeated_name(inst.name, insts, number))
        if inst.name is not None:
            names.add(inst.name)


def _check_decision(number: int, inst: Instruction, decision: Any) -> Any:
    if inst.kind.decision is None:
        raise TraceError(f"step {number}, {inst!r}, samples nothing, so it has no decision")
    try:
        return inst.kind.decision.check(decision)
    except MismatchError as error:
        raise TraceError(f"step {number}, {inst!r}: {error}") from None
