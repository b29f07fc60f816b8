"""Repeating a call that left off its outputs, without working out their shapes again."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from loopwright.backends.runtime.loaded import Loaded
from loopwright.backends.runtime.signature import Array, Signature
from loopwright.backends.runtime.staging import allocate
from loopwright.ir.expr import Buffer

#: The entries of one table. An older one is worked out again when it is needed.
MAX_REMEMBERED = 256

Key = TypeVar("Key")
Value = TypeVar("Value")


class Shortcut:
    """Allocates trailing outputs like those of an earlier call. It is only a guess, which the compiled entry checks."""

    def __init__(self, loaded: Loaded, signature: Signature, outputs: Mapping[Buffer, Array]) -> None:
        self.loaded = loaded
        self._plans = [
            (buffer, array.shape, _find_strides(array), buffer not in signature.overwritten)
            for buffer, array in outputs.items()
        ]

    def try_call(self, arguments: Sequence[object]) -> list[Array] | None:
        """The new outputs, or None if nothing ran."""
        results = [allocate(buffer, shape, steps, is_zeroed=zeroed) for buffer, shape, steps, zeroed in self._plans]
        return results if self.loaded.try_call(*arguments, *results) else None


def layout_key(arguments: Sequence[Any]) -> Hashable:
    return tuple([(value.shape, value.strides) if type(value) is np.ndarray else None for value in arguments])


def remember(table: dict[Key, Value], key: Key, value: Value) -> Value:
    """Add an entry, and drop the oldest beyond the limit. It takes no lock, so a race costs at most repeated work."""
    table[key] = value
    for old in list(table)[:-MAX_REMEMBERED]:
        table.pop(old, None)
    return value


def _find_strides(array: Array) -> tuple[int, ...] | None:
    return None if array.flags.c_contiguous else tuple(step // array.itemsize for step in array.strides)
