"""The types of instructions' arguments.

A type checks a value and returns its own copy in one normal form, so a recorded argument cannot change afterwards and
can always be saved. The same checks serve direct calls and files.
"""

from __future__ import annotations

import collections.abc
import math
import numbers
import operator
import typing
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from loopwright.ir.builders.values import Value, find_integer
from loopwright.ir.errors import brief
from loopwright.ir.expr import Const
from loopwright.trace.limits import INTEGERS, MAX_NESTING
from loopwright.trace.variables import BlockRV, ExprRV, RandomVariable


class MismatchError(Exception):
    """A value, or a call, does not fit its declaration. Callers turn it into a ScheduleError or a TraceError."""


class ValueType:
    """The values that one parameter takes."""

    description = "a value"
    #: How many places the value fills in the JSON list of inputs or attributes.
    width = 1
    #: Whether a string given for it is the name of a block.
    takes_block_names = False

    def check(self, value: Any) -> Any:
        """The value in normal form. Raises MismatchError."""
        raise MismatchError(f"must be {self.description}, not {brief(value)}")

    def to_slots(self, value: Any) -> list[Any]:
        """The `width` items that stand for the value among an instruction's inputs or attributes."""
        return [value]

    def from_slots(self, slots: Sequence[Any]) -> Any:
        """The inverse of `to_slots`. The result has yet to be checked."""
        return slots[0]


class Integer(ValueType):
    description = "an integer"

    def check(self, value: Any) -> Any:
        if type(value) is int and value in INTEGERS:
            return value
        if isinstance(value := _unwrapped(value), bool | np.bool_):
            return super().check(value)
        try:
            number = int(operator.index(value))
        except TypeError:
            return super().check(value)
        if number not in INTEGERS:
            raise MismatchError(f"must fit in 64 bits, and {brief(number)} does not")
        return number


class Flag(ValueType):
    description = "True or False"

    def check(self, value: Any) -> Any:
        if isinstance(value, (int, np.bool_, np.integer)) and value in (0, 1):
            return bool(value)
        return super().check(value)


class Number(ValueType):
    description = "a finite number"

    def check(self, value: Any) -> Any:
        if isinstance(value, numbers.Integral):
            return float(INTEGER.check(value))
        if isinstance(value, numbers.Real) and math.isfinite(value):
            return float(value)
        return super().check(value)


class Text(ValueType):
    description = "a string"

    def check(self, value: Any) -> Any:
        if not isinstance(value, str):
            return super().check(value)
        try:
            value.encode()
        except UnicodeEncodeError:
            raise MismatchError(f"must be valid Unicode, and {brief(value)} is not") from None
        return str(value)


class Nothing(ValueType):
    description = "None"

    def check(self, value: Any) -> Any:
        return None if value is None else super().check(value)


class Handle(ValueType):
    def __init__(self, variable_class: type[RandomVariable], description: str) -> None:
        self.variable_class, self.description = variable_class, description
        self.takes_block_names = variable_class is BlockRV

    def check(self, value: Any) -> Any:
        if isinstance(value, self.variable_class):
            return value
        return TEXT.check(value) if self.takes_block_names and isinstance(value, str) else super().check(value)


class Choice(ValueType):
    def __init__(self, choices: tuple[Any, ...]) -> None:
        self.choices, self.description = choices, " or ".join(map(repr, choices))

    def check(self, value: Any) -> Any:
        return value if isinstance(value, str | int) and value in self.choices else super().check(value)


class ListOf(ValueType):
    def __init__(self, item: ValueType, container: Callable[[Any], Any] = tuple) -> None:
        self.item, self.container, self.takes_block_names = item, container, item.takes_block_names
        self.description = "a list"

    def check(self, value: Any) -> Any:
        if not _is_list(value):
            return super().check(value)
        try:
            return self.container(list(map(self.item.check, value)))
        except MismatchError as error:
            raise MismatchError(f"has an item that {error}") from None


class AnyOf(ValueType):
    def __init__(self, options: Sequence[ValueType]) -> None:
        self.options = tuple(options)
        self.takes_block_names = any(option.takes_block_names for option in options)
        self.description = " or ".join(option.description for option in options)
        self._handle_classes = tuple(option.variable_class for option in options if isinstance(option, Handle))
        self.is_optional_list = [type(option) for option in options] == [ListOf, Nothing]

    def check(self, value: Any) -> Any:
        if isinstance(value, self._handle_classes):
            return value
        for option in self.options:
            if isinstance(option, ListOf) and _is_list(value):
                return option.check(value)
        for option in self.options:
            if not isinstance(option, Handle) or isinstance(value, str):
                try:
                    return option.check(value)
                except MismatchError:
                    continue
        return super().check(value)

    def to_slots(self, value: Any) -> list[Any]:
        return [() if value is None and self.is_optional_list else value]


@attrs.frozen
class Data(ValueType):
    """Plain data, as an annotation or a file's metadata holds. Outside of dicts, it may hold sampled integers."""

    takes_variables: bool
    description = "a number, a string, or a list or dict of those"

    def check(self, value: Any, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise MismatchError(f"is nested past the limit of {MAX_NESTING} levels")
        if value is None or (self.takes_variables and isinstance(value, ExprRV)):
            return value
        if _is_list(value):
            return [self.check(item, depth + 1) for item in value]
        if isinstance(value, collections.abc.Mapping):
            if not all(isinstance(key, str) for key in value):
                raise MismatchError("must have only strings as keys")
            return {TEXT.check(key): PLAIN_DATA.check(item, depth + 1) for key, item in value.items()}
        value = _unwrapped(value)
        for classes, scalar in ((bool | np.bool_, FLAG), (str, TEXT), (float | np.floating, NUMBER)):
            if isinstance(value, classes):
                return scalar.check(value)
        return INTEGER.check(value) if isinstance(value, typing.SupportsIndex) else ValueType.check(self, value)


def _unwrapped(value: Any) -> Any:
    """The number of a typed constant, such as `T.int64(4)`. Anything else as it is."""
    if not isinstance(value, Value):
        return value
    if isinstance(value.expr, Const):
        return value.expr.value
    return value if (number := find_integer(value)) is None else number


def _is_list(value: object) -> bool:
    return (
        isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0) or _is_short_range(value)
    )


def _is_short_range(value: object) -> bool:
    return isinstance(value, range) and not value[2**20 :]


INTEGER, FLAG, NUMBER, TEXT, PLAIN_DATA = Integer(), Flag(), Number(), Text(), Data(takes_variables=False)
