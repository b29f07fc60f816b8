"""Checking a kernel's outputs quickly, on arrays that are used again and again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.backends.abi import ALIGNMENT
from loopwright.backends.verification.reference import Expected, Sample

#: Elements that are compared at once, so that the comparison stays in the cache.
_CHUNK = 2**16


def find_offsets(arguments: Sequence[Any]) -> list[int]:
    """How far each array starts from a cache line. Pickling loses that, and it decides which schedule is fastest."""
    return [value.ctypes.data % ALIGNMENT if isinstance(value, np.ndarray) else 0 for value in arguments]


class Check:
    """A sample, with bounds in its outputs' own types. Its arrays start at `offsets` from a cache line."""

    def __init__(self, sample: Sample, offsets: Sequence[int] | None = None) -> None:
        self._sample, self._offsets = sample, offsets or find_offsets(sample.arguments)
        self._bounds = [_bounds(output, sample.arguments[output.position].dtype) for output in sample.expected]
        self.move()

    def move(self) -> None:
        """Take other memory. Which pages an array has can favour one kernel, and a later process has other pages."""
        self.arguments = list(map(_placed_copy, self._sample.arguments, self._offsets))
        for position in set(range(len(self.arguments))) - {output.position for output in self._sample.expected}:
            self._sample.arguments[position] = self.arguments[position]  # One copy of an input is enough.

    def reset(self) -> None:
        for output in self._sample.expected:
            np.copyto(self.arguments[output.position], self._sample.arguments[output.position])

    def is_clearly_right(self) -> bool:
        """False leaves the question to the reference, which also knows about NaN."""
        for output, (low, high) in zip(self._sample.expected, self._bounds, strict=True):
            actual = self.arguments[output.position].reshape(-1)
            for start in range(0, actual.size, _CHUNK):
                part = slice(start, start + _CHUNK)
                if not ((actual[part] >= low[part]).all() and (actual[part] <= high[part]).all()):
                    return False
        return True


def _placed_copy(value: Any, offset: int) -> Any:
    if not isinstance(value, np.ndarray) or not (value.flags.c_contiguous or value.flags.f_contiguous):
        return value.copy() if isinstance(value, np.ndarray) else value
    memory = np.empty(value.nbytes + ALIGNMENT, np.uint8)
    copy = np.ndarray(value.shape, value.dtype, memory, (offset - memory.ctypes.data) % ALIGNMENT, value.strides)
    copy[...] = value
    return copy


def _bounds(expected: Expected, dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The least and the greatest right value of each element, rounded inwards."""
    values, tolerance = expected.values.reshape(-1), expected.tolerance.reshape(-1)
    if dtype.kind != "f":
        exact = values.astype(dtype)
        return exact, exact
    with np.errstate(all="ignore"):
        wide_low, wide_high = values - tolerance, values + tolerance
        low, high = wide_low.astype(dtype), wide_high.astype(dtype)
        np.nextafter(low, dtype.type(np.inf), out=low, where=low < wide_low)
        np.nextafter(high, dtype.type(-np.inf), out=high, where=high > wide_high)
    return low, high
