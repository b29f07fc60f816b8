"""Checking a kernel's outputs quickly, on arrays that are used again and again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from loopwright.backends.abi import ALIGNMENT
from loopwright.backends.runtime.signature import Signature
from loopwright.backends.runtime.staging import Staged
from loopwright.backends.verification.reference import Expected, Sample
from loopwright.ir.dtypes import is_float
from loopwright.ir.expr import Buffer
from loopwright.ir.strides import compact_strides, offset_range

#: Elements that are compared at once, so that the comparison stays in the cache.
_CHUNK = 2**16


@attrs.frozen
class Placement:
    """How far an array starts from a cache line, and its strides, in bytes.

    Pickling loses both, and they decide which schedule is fastest.
    """

    offset: int = 0
    strides: tuple[int, ...] = ()

    @classmethod
    def of(cls, value: Any) -> Placement:
        return cls(value.ctypes.data % ALIGNMENT, value.strides) if isinstance(value, np.ndarray) else cls()

    def allocate(self, like: Any) -> Any:
        """An array that is placed so, with the shape and the type of another."""
        low, high = offset_range(like.shape, self.strides)
        memory = np.empty(high - low + like.itemsize + ALIGNMENT, np.uint8)
        start = (self.offset - self.offset % like.itemsize + low - memory.ctypes.data) % ALIGNMENT - low
        return np.ndarray(like.shape, like.dtype, memory, start, self.strides)


class Check:
    """A sample, with bounds in its outputs' own types. Its arrays keep the `placements` that need no copy in a call."""

    def __init__(self, sample: Sample, signature: Signature, placements: Sequence[Placement] | None = None) -> None:
        self._sample = sample
        self._placements = _usable(signature, sample.arguments, placements or list(map(Placement.of, sample.arguments)))
        self._bounds = [_bounds(output, sample.arguments[output.position].dtype) for output in sample.expected]
        self.move()

    def move(self) -> None:
        """Take other memory. Which pages an array has can favour one kernel, and a later process has other pages."""
        originals, outputs = self._sample.arguments, {output.position for output in self._sample.expected}
        self.arguments = list(originals)
        for position, placement in self._placements.items():
            copy = self.arguments[position] = placement.allocate(originals[position])
            copy[...] = originals[position]
            if position not in outputs and copy.flags.c_contiguous:
                originals[position] = copy  # One copy of an input is enough.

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


def _usable(signature: Signature, values: Sequence[Any], wishes: Sequence[Placement]) -> dict[int, Placement]:
    """The placement of each array, by position. One that a call would copy gets the strides of that copy."""
    buffers = {position: param for position, param in enumerate(signature.params) if isinstance(param, Buffer)}
    stand_ins = list(values)
    for position, buffer in buffers.items():
        compact = tuple(step * values[position].itemsize for step in compact_strides(values[position].shape))
        wish = wishes[position] if buffer.strides else Placement(0, compact)
        stand_ins[position] = wish.allocate(values[position])
    staged = Staged(signature, signature.assign(stand_ins, {}))
    return {position: Placement(wishes[position].offset, staged.strides_of(each)) for position, each in buffers.items()}


def _bounds(expected: Expected, dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The least and the greatest right value of each element, rounded inwards."""
    values, tolerance = expected.values.reshape(-1), expected.tolerance.reshape(-1)
    if not is_float(dtype.name):
        exact = values.astype(dtype)
        return exact, exact
    with np.errstate(all="ignore"):
        wide_low, wide_high = values - tolerance, values + tolerance
        low, high = wide_low.astype(dtype), wide_high.astype(dtype)
        np.nextafter(low, dtype.type(np.inf), out=low, where=low < wide_low)
        np.nextafter(high, dtype.type(-np.inf), out=high, where=high > wide_high)
    return low, high
