"""A model's weights, packed once and laid end to end in one array. It begins with a table of their offsets."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence

import attrs
import numpy as np

from loopwright.backends.abi import ALIGNMENT
from loopwright.backends.freezing.arrays import aligned_zeros
from loopwright.backends.runtime.signature import Array
from loopwright.ir.expr import Buffer, find_constant, integer
from loopwright.models.runtime.compiling import TaskCode
from loopwright.models.tasks import Task, Use, without_repeats


@attrs.frozen
class Weights:
    """For each use, `packed` has the entries of the table for its packed weights, and `kept` those of the others."""

    memory: Array
    count: int
    packed: Sequence[Sequence[int]]
    kept: Sequence[Mapping[str, int]]


def pack_weights(uses: Sequence[Use], codes: Mapping[Task, TaskCode]) -> Weights:
    """Uses that need the same form of the same weights share it."""
    entries: dict[Hashable, tuple[int, tuple[int, ...], str]] = {}
    packed, kept = [], []

    def enter(key: Hashable, shape: tuple[int, ...], dtype: str) -> int:
        return entries.setdefault(key, (len(entries), shape, dtype))[0]

    for use in uses:
        code, data = codes[use.task], _weights_of(use)
        key = (use.task, *(use.arguments[name] for name in code.sources))
        results = code.prepare.func.params[len(code.sources) :] if code.prepare else ()
        shapes = [tuple(find_constant(extent) or 0 for extent in each.shape) for each in results]
        packed.append([enter((key, n), shapes[n], each.dtype) for n, each in enumerate(results)])
        read = (name for name in code.slots if name in data)
        kept.append({name: enter(use.arguments[name], data[name].shape, data[name].dtype.name) for name in read})
    memory, arrays = _allocate([(shape, dtype) for _, shape, dtype in entries.values()])
    filled: set[int] = set()
    for use, own, others in zip(uses, packed, kept, strict=True):
        code, data = codes[use.task], _weights_of(use)
        if code.prepare is not None and not filled.issuperset(own):
            # A call would copy them too, but warn of it as a cost of every call.
            sources = (np.require(data[name], requirements=["C", "A"]) for name in code.sources)
            code.prepare(*sources, *(arrays[entry] for entry in own))
        for name in (name for name, entry in others.items() if entry not in filled):
            arrays[others[name]][...] = data[name]
        filled.update(own, others.values())
    return Weights(memory, len(arrays), packed, kept)


def _weights_of(use: Use) -> dict[str, Array]:
    return {name: without_repeats(each.data) for name, each in use.arguments.items() if each.data is not None}


def _allocate(types: Sequence[tuple[tuple[int, ...], str]]) -> tuple[Array, list[Array]]:
    lengths = [8 * len(types), *(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in types)]
    *offsets, total = np.cumsum([-(-length // ALIGNMENT) * ALIGNMENT for length in lengths]).tolist()
    memory = aligned_zeros(Buffer("weights", (integer(max(total, 1)),), "uint8"))
    memory[: lengths[0]].view(np.int64)[...] = offsets
    return memory, [np.ndarray(shape, dtype, memory, at) for (shape, dtype), at in zip(types, offsets, strict=True)]
