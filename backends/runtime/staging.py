"""Bringing checked arrays into the form that compiled code assumes, with a copy only where there is no other way.

The code assumes native byte order, elements aligned to their size, the declared strides (compact if none are
declared), and that an output shares memory with nothing else.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from loopwright.backends.runtime.signature import Array, Param, Signature, mismatch, shape_text
from loopwright.ir.arith.size_equations import find_line, find_value
from loopwright.ir.dtypes import BITS, is_float, size_in_bytes
from loopwright.ir.errors import ArgumentError, KernelError
from loopwright.ir.expr import Buffer, Var
from loopwright.ir.strides import compact_strides, is_one_to_one, offset_range

#: The effort that NumPy may spend on deciding whether two views share an element, before we assume that they do.
_OVERLAP_WORK = 10_000


class Staged:
    """One call's arguments, ready for the body. It holds the copies, so it must live until the body returns."""

    def __init__(self, signature: Signature, arguments: Mapping[Param, Any]) -> None:
        self._signature = signature
        self._sizes = signature.infer_sizes(arguments)
        arrays = {param: value for param, value in arguments.items() if isinstance(param, Buffer)}
        check_outputs(signature, arrays)
        clashing = find_clashing(signature, arrays)
        self._ready: dict[Param, Any] = {param: value for param, value in arguments.items() if param not in arrays}
        self._ready |= {b: array for b, array in arrays.items() if b not in clashing and self._adopt(b, array)}
        #: The arguments that are copied, each with whether it overlaps an output.
        self.copied = [(b, array, b in clashing) for b, array in arrays.items() if b not in self._ready]
        for buffer, array, _ in self.copied:
            self._ready[buffer] = self._copy(buffer, array)
        absent = [param for param in signature.params if isinstance(param, Buffer) and param not in arguments]
        for buffer in absent:
            shape = signature.shape_of(buffer, self._sizes)
            strides = self._choose_strides(buffer, shape)
            self._ready[buffer] = allocate(buffer, shape, strides, is_zeroed=buffer not in signature.overwritten)
        #: The outputs that were left off.
        self.allocated: dict[Buffer, Array] = {buffer: self._ready[buffer] for buffer in absent}

    def strides_of(self, buffer: Buffer) -> tuple[int, ...]:
        """The strides, in bytes, of the array that the body gets."""
        return tuple(self._ready[buffer].strides)

    def slots(self) -> list[int]:
        """The body's slots, as `abi` lays them out."""
        words = [encode_slot(param, self._ready[param]) for param in self._signature.params]
        return words + [self._sizes.get(var, 0) % 2**64 for var in self._signature.sizes]

    def finish(self) -> Any:
        """Copy back the outputs that were copied, in order, and return those that were allocated."""
        for buffer, array, _ in self.copied:
            if buffer in self._signature.outputs:
                array[...] = self._ready[buffer]
        return pack_results(list(self.allocated.values()))

    def _adopt(self, buffer: Buffer, array: Array) -> bool:
        """Whether `array` can be used as it is. If so, its strides give their values to the stride variables."""
        if not is_addressable(array):
            return False
        if buffer.strides is None or array.size == 0:
            return array.flags.c_contiguous
        sizes = dict(self._sizes)
        for declared, extent, step in zip(buffer.strides, array.shape, array.strides, strict=True):
            line, stride = find_line(declared, sizes), step // array.itemsize
            if extent == 1:
                continue
            if line is None or (line.var is None and line.offset != stride):
                return False
            if line.var is not None:
                value, (low, high) = line.solve(stride), self._signature.limits(line.var)
                if value is None or not low <= value <= high:
                    return False
                sizes[line.var] = value
        self._sizes = sizes
        return True

    def _copy(self, buffer: Buffer, array: Array) -> Array:
        strides = self._choose_strides(buffer, array.shape)
        if strides is not None:
            # Where the declared stride is 0, one copy serves the whole axis, if the argument repeats there too.
            shape = [
                1 if new == old == 0 else n for n, new, old in zip(array.shape, strides, array.strides, strict=True)
            ]
            if not is_one_to_one(shape, strides):
                expected = f"strides {shape_text(buffer.strides or ())} = {strides}, which no copy of it can have"
                raise mismatch(buffer, expected, f"{array.strides} in bytes")
        copy = allocate(buffer, array.shape, strides, is_zeroed=False)
        if buffer not in self._signature.outputs or buffer not in self._signature.overwritten:
            copy[...] = array
        return copy

    def _choose_strides(self, buffer: Buffer, shape: Sequence[int]) -> tuple[int, ...] | None:
        """The declared strides for a new array. Free variables get the least values that keep its elements apart."""
        if buffer.strides is None:
            return None
        axes = list(zip(shape, buffer.strides, strict=True))
        span = 1 + sum(abs(find_value(stride, self._sizes) or 0) * max(extent - 1, 0) for extent, stride in axes)
        for extent, stride in reversed(axes):
            line = find_line(stride, self._sizes)
            if line is not None and line.var is not None:
                value = -((line.offset - span) // line.scale) if line.scale > 0 else (span - line.offset) // line.scale
                if abs(value) > self._signature.limits(line.var)[1]:
                    raise ArgumentError(f"parameter {buffer.name}: {line.var.name} = {value} is no {line.var.dtype}")
                self._sizes[line.var] = value
                span += (line.scale * value + line.offset) * max(extent - 1, 0)
        strides = tuple(step for _, stride in axes if (step := find_value(stride, self._sizes)) is not None)
        if len(strides) < len(axes):
            raise ArgumentError(f"parameter {buffer.name}: nothing determines its strides {shape_text(buffer.strides)}")
        return strides


def is_addressable(array: Array) -> bool:
    """Whether compiled code can read the elements where they lie."""
    return array.dtype.isnative and array.flags.aligned


def allocate(buffer: Buffer, shape: Sequence[int], strides: Sequence[int] | None, *, is_zeroed: bool) -> Array:
    """A new array for `buffer`. `strides` count elements; None means compact."""
    make = np.zeros if is_zeroed else np.empty
    try:
        if strides is None or 0 in shape or tuple(strides) == compact_strides(shape):
            return make(shape, buffer.dtype)
        (low, high), size = offset_range(shape, strides), size_in_bytes(buffer.dtype)
        memory = make(high - low + 1, buffer.dtype)
        return np.ndarray(shape, buffer.dtype, memory, -low * size, [stride * size for stride in strides])
    except (MemoryError, ValueError):
        raise KernelError(f"parameter {buffer.name}: no memory for a {buffer.dtype} array of shape {shape}") from None


def pack_results(results: Sequence[Array]) -> Any:
    return None if not results else results[0] if len(results) == 1 else tuple(results)


def check_outputs(signature: Signature, arrays: Mapping[Buffer, Array]) -> None:
    for buffer, array in arrays.items():
        if buffer in signature.outputs and _overlaps_itself(array):
            got = f"one whose elements share memory (shape {array.shape}, strides {array.strides})"
            raise mismatch(buffer, "an array with a place for each element, since it is an output", got)


def find_clashing(signature: Signature, arrays: Mapping[Buffer, Array]) -> set[Buffer]:
    """Arguments to copy so that no output overlaps another: the input of a pair, or the later of two outputs."""
    clashing = set()
    for first, second in itertools.combinations(arrays, 2):
        if (first in signature.outputs or second in signature.outputs) and _may_share(arrays[first], arrays[second]):
            clashing.add(second if first in signature.outputs else first)
    return clashing


def _may_share(first: Array, second: Array) -> bool:
    return bool(np.may_share_memory(first, second, max_work=_OVERLAP_WORK))  # type: ignore[arg-type]


def _overlaps_itself(array: Array) -> bool:
    if array.flags.forc or is_one_to_one((*array.shape, array.itemsize), (*array.strides, 1)):
        return False
    # If two elements meet, so do two that agree before some axis, and of which one is at 0 along it.
    corners = (array[(0,) * axis] for axis in range(array.ndim))
    return any(np.shares_memory(corner[:1], corner[1:]) for corner in corners)


def encode_slot(param: Param, value: Any) -> int:
    """An array's address, or a scalar's bits."""
    if not isinstance(param, Var):
        return int(value.ctypes.data)
    if not is_float(param.dtype):
        return int(value) % (1 << BITS[param.dtype])
    with np.errstate(over="ignore"):
        return int(np.array(value, param.dtype).view(f"uint{BITS[param.dtype]}"))
