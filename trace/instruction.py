"""One recorded call of a primitive."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs as _attrs

from loopwright.ir.errors import brief
from loopwright.ir.maps.index_map import IndexMap
from loopwright.trace.kinds import InstructionKind, Parameter
from loopwright.trace.legacy import LEGACY, is_unwritten, with_legacy
from loopwright.trace.values import TEXT, MismatchError
from loopwright.trace.variables import Arithmetic, BlockRV, LoopRV, RandomVariable, label, variables_in


@_attrs.frozen(eq=False, repr=False)
class Instruction:
    """A call of `kind` with checked `arguments`, by name, whose results are `outputs`.

    Its trace holds its decision, and `name` is what the call named that decision.
    """

    kind: InstructionKind
    arguments: Mapping[str, Any]
    outputs: tuple[RandomVariable, ...]
    name: str | None = None

    @property
    def inputs(self) -> list[Any]:
        """The arguments that may be random variables, in TVM's order."""
        return self._slots(self.kind.inputs)

    @property
    def attrs(self) -> list[Any]:
        """The arguments that are constants, in TVM's order."""
        return self._slots(self.kind.attributes)

    def variables_used(self) -> Iterator[RandomVariable]:
        """The earlier results that this instruction needs."""
        for parameter in self.kind.inputs:
            if type(value := self.arguments[parameter.name]) in (BlockRV, LoopRV):
                yield value
            else:
                yield from variables_in(value)

    def _slots(self, parameters: Sequence[Parameter]) -> list[Any]:
        slots: list[Any] = []
        for parameter in parameters:
            value = self.arguments[parameter.name]
            if not is_unwritten(self.kind, parameter.name, value):
                slots.extend(value if parameter.is_flat else parameter.type.to_slots(value))
        return slots

    def __repr__(self) -> str:
        return describe_call(self.kind, self.arguments, self.name)

    def __getstate__(self) -> dict[str, Any]:
        return _attrs.asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release's pickles have neither a name nor `legacy`.
        arguments = with_legacy(state["kind"], state["arguments"], state["arguments"].get(LEGACY, True))
        for field, value in {"name": None, **state, "arguments": arguments}.items():
            object.__setattr__(self, field, value)


def check_name(name: object) -> str | None:
    """A decision's name as plain text, or None for a decision that has none."""
    if name is None:
        return None
    try:
        text: str = TEXT.check(name)
    except MismatchError as error:
        raise MismatchError(f"`name` {error}") from None
    if not text:
        raise MismatchError("`name` must not be empty; leave it out for a decision with no name")
    return text


def describe_repeated_name(name: str, earlier: Sequence[Instruction], number: int) -> str:
    """The message for step `number`, which has the name of one of the `earlier` steps."""
    first = [inst.name for inst in earlier].index(name)
    cause = f"step {number}: two decisions are named {format_value(name, label)}"
    return f"{cause}. The first is step {first + 1}, {earlier[first]!r}. Give each a name of its own."


def format_value(value: Any, name: Callable[[RandomVariable], str]) -> str:
    """A checked argument as Python text, with each variable written as `name` says."""
    match value:
        case Arithmetic() | IndexMap():
            return value.format(name)
        case RandomVariable():
            return name(value)
        case str():
            return json.dumps(value, ensure_ascii=False)
        case list() | tuple():
            return f"[{', '.join(format_value(item, name) for item in value)}]"
        case dict():
            items = (f"{format_value(key, name)}: {format_value(item, name)}" for key, item in value.items())
            return "{" + ", ".join(items) + "}"
        case _:
            return repr(value)


def describe_call(
    kind: InstructionKind, arguments: Mapping[str, Any], name: str | None = None, *, checked: bool = True
) -> str:
    """A call in the user's own names, without the arguments that have their defaults: `split(loop=i, factors=...)`."""

    def show(value: Any) -> str:
        if not checked and not isinstance(value, RandomVariable):
            return brief(value)
        text = format_value(value, label)
        return text if len(text) <= 200 else text[:197] + "..."

    parts: list[str] = []
    for parameter in kind.parameters:
        value = arguments.get(parameter.name, parameter.default)
        if parameter.is_variadic:
            parts.extend(map(show, value[:64]))
        elif value is not parameter.default and not (checked and value in (parameter.default, ())):
            parts.append(f"{parameter.name}={show(value)}")
    if name is not None:
        parts.append(f"name={show(name)}")
    return f"{kind.method}({', '.join(parts)})"
