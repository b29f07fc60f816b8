"""The types of the arguments that layout primitives take: index maps, pad values, and a buffer of a block.

A function of `*args` has no arity until it meets a program. Its primitive records the map that it became.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import attrs
import numpy as np

from loopwright.ir.errors import LoopwrightError
from loopwright.ir.expr import Buffer, Expr
from loopwright.ir.maps.index_map import IndexMap, RangeMap, as_result
from loopwright.ir.maps.source import Lambda, call_function, is_variadic, read_lambda
from loopwright.trace.tvm.map_graph import read_graph
from loopwright.trace.values import INTEGER, TEXT, MismatchError, ValueType

_MAX_TEXT = 2**18


def is_map_text(text: str) -> bool:
    return text.startswith(("{", "lambda ", "lambda:"))


def read_map_text(text: str, names: Mapping[str, Any]) -> IndexMap | Lambda:
    """A map in either of its file forms: TVM's object graph, or a lambda."""
    if len(text) > _MAX_TEXT:
        raise MismatchError(f"an index map is past the limit of {_MAX_TEXT} characters")
    try:
        return read_graph(text, names) if text.startswith("{") else read_lambda(text, names)
    except LoopwrightError as error:
        raise MismatchError(f"an index map is not valid: {getattr(error, 'cause', error)}") from None


@attrs.frozen
class MapType(ValueType):
    """An index map. Only an input `takes_variables`, and only a primitive that records the result `takes_variadic`."""

    takes_variables: bool
    takes_variadic: bool = False
    kind: type[IndexMap] = IndexMap
    description = "an index map, or a function such as lambda i, j: (j, i)"

    def check(self, value: Any) -> Any:
        try:
            if callable(value) and not isinstance(value, type):
                if self.takes_variadic and is_variadic(value):
                    return value
                value = call_function(value)
            if isinstance(value, Lambda):
                value = self.kind.from_lambda(value)
        except LoopwrightError as error:
            raise MismatchError(f"is not a valid index map: {error}") from None
        if not isinstance(value, IndexMap) or (self.kind is RangeMap and len(value.final_indices) % 2):
            return super().check(value)
        if value.symbols and not self.takes_variables:
            raise MismatchError("is a constant of the trace, so it cannot use a sampled integer")
        return (
            value if type(value) is self.kind else self.kind(value.initial_indices, value.final_indices, value.symbols)
        )

    def from_slots(self, slots: Sequence[Any]) -> Any:
        is_text = isinstance(slots[0], str) and is_map_text(slots[0])
        return read_map_text(slots[0], {}) if is_text else slots[0]


@attrs.frozen
class PadType(MapType):
    """None, or a map with one result. A number becomes a map of no indices."""

    description = "None, a number, or a function of the new indices"

    def check(self, value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else getattr(value, "expr", value)
        if isinstance(value, Expr | int | float):
            try:
                return IndexMap((), (as_result(value),))
            except LoopwrightError as error:
                raise MismatchError(f"is not a valid pad value: {error}") from None
        checked = None if value is None else MapType.check(self, value)
        if isinstance(checked, IndexMap) and len(checked.final_indices) != 1:
            raise MismatchError(f"must give one value, not {len(checked.final_indices)}")
        return checked


@attrs.frozen(repr=False)
class BufferChoice:
    """A position in a block's reads or writes."""

    is_write: bool
    index: int

    def __repr__(self) -> str:
        return f'("{"write" if self.is_write else "read"}", {self.index})'


class BufferType(ValueType):
    description = '("read", index), ("write", index), or the name of a buffer'
    width = 2

    def check(self, value: Any) -> Any:
        match value:
            case BufferChoice():
                return value
            case Buffer(name=name) | (str() as name):
                return TEXT.check(name)
            case [str() as side, index] if side in ("read", "write"):
                return BufferChoice(side == "write", INTEGER.check(index))
        return super().check(value)

    def to_slots(self, value: Any) -> list[Any]:
        return [value, None] if isinstance(value, str) else [value.index, int(value.is_write)]

    def from_slots(self, slots: Sequence[Any]) -> Any:
        if slots[1] is None:
            return slots[0]
        return ("write" if slots[1] else "read", slots[0]) if slots[1] in (0, 1) else list(slots)


class BufferIndexType(ValueType):
    description = "an integer, or the name of a buffer"

    def check(self, value: Any) -> Any:
        if isinstance(value, Buffer | str):
            return TEXT.check(value.name if isinstance(value, Buffer) else value)
        try:
            return INTEGER.check(value)
        except MismatchError:
            return super().check(value)


MapLike = IndexMap | Callable[..., Any]
MapInput = Annotated[MapLike, MapType(takes_variables=True, takes_variadic=True)]
MapAttribute = Annotated[MapLike, MapType(takes_variables=False, takes_variadic=True)]
RangesInput = Annotated[MapLike, MapType(takes_variables=True, takes_variadic=True, kind=RangeMap)]
PadValue = Annotated[MapLike | float | None, PadType(takes_variables=False, takes_variadic=True)]
BufferIndex = Annotated[int | str | Buffer, BufferIndexType()]
BufferArgument = Annotated[BufferChoice | tuple[str, int] | str | Buffer, BufferType()]
