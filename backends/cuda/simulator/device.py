"""Running launches on the host with a GPU's threads and barriers, and reporting what a GPU would get wrong silently.

The threads of a block take turns, each up to its next barrier, and blocks run one after another. Every access is
checked against the others since the last barrier, so a race is found whatever the order.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from loopwright.backends.cuda.emit.launches import Listed
from loopwright.backends.cuda.pipeline import Lowered
from loopwright.backends.cuda.runtime.call import Call
from loopwright.backends.cuda.simulator.code import FAULTS, SCHEDULER, WORDS, compile_simulation
from loopwright.backends.profiling.timing import Timing, measure
from loopwright.backends.runtime.services import load_code
from loopwright.backends.runtime.signature import Array
from loopwright.backends.targets.gpu import MOST_THREADS, VECTOR_BYTES
from loopwright.ir.errors import KernelError

_Scheduler = ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * 6)
_RUBBISH = 0xA5


class Simulator:
    def __init__(self, launches: Sequence[Listed], lowered: Lowered) -> None:
        self._launches, self._lowered = launches, lowered
        symbols = [SCHEDULER, *(listed.symbol for listed in launches)]
        self._library = load_code(compile_simulation(launches, lowered), symbols)
        self._schedule = _Scheduler(self._library.addresses[SCHEDULER])

    def run(self, call: Call) -> int:
        """The code of a check that failed, or 0."""
        try:
            shared, memory = self._allocate(call)
            state, stamps = self._describe(memory)
        except (MemoryError, ValueError):
            raise KernelError("there is not enough memory for the temporaries and the simulator's records") from None
        status = np.zeros(1, np.int32)
        temporaries = [memory[slot].ctypes.data for slot in self._lowered.storage]
        slots = np.array([*call.slots(), status.ctypes.data, *temporaries], np.uint64)
        for listed, extents in zip(self._launches, call.extents, strict=True):
            state[WORDS["extents"] : WORDS["table"]], state[WORDS["threads"]] = extents, math.prod(extents[3:])
            kernel, blocks = self._library.addresses[listed.symbol], math.prod(extents[:3])
            self._schedule(kernel, slots.ctypes.data, state.ctypes.data, blocks, shared.ctypes.data, shared.nbytes)
            if state[WORDS["fault"]] and not status[0]:
                raise KernelError(f"the simulator stopped {listed.launch.title}: {self._explain(state, listed)}")
        del stamps
        return int(status[0])

    def time(self, call: Call, seconds: float) -> Timing:
        """The simulator's own time, which says nothing of a GPU's."""
        return measure(functools.partial(self.run, call), seconds)

    def _allocate(self, call: Call) -> tuple[Array, dict[int, Array]]:
        """All shared memory in one piece, and the array of each slot."""
        storage, memory = self._lowered.storage, dict(call.arrays)
        sizes = {slot: call.temporary_bytes[slot] for slot in storage if storage[slot].where == "shared"}
        shared, offset = np.empty(sum(size + VECTOR_BYTES for size in sizes.values()), np.uint8), 0
        for slot, temporary in storage.items():
            if slot in sizes:
                data = shared[offset : offset + sizes[slot]]
                offset += -(-sizes[slot] // VECTOR_BYTES) * VECTOR_BYTES
            else:
                data = np.full(call.temporary_bytes[slot], 0 if temporary.is_zeroed else _RUBBISH, np.uint8)
            memory[slot] = data.view(temporary.dtype)
        return shared, memory

    def _describe(self, memory: dict[int, Array]) -> tuple[Array, list[Array]]:
        """The first state, and the stamps that it points to."""
        storage = self._lowered.storage
        state = np.zeros(WORDS["table"] + 4 * (self._lowered.status_slot + 1 + len(storage)), np.int64)
        table, stamps = state[WORDS["table"] :].reshape(-1, 4), []
        written = {slot for listed in self._launches for slot in listed.written}
        for slot, array in memory.items():
            low, high = byte_bounds(array) if array.size else (0, 0)
            table[slot] = low, high - low, 0, slot in storage and storage[slot].where == "shared"
            if slot in written:
                stamps.append(np.zeros(2 * (high - low) // array.itemsize, np.int64))
                table[slot, 2] = stamps[-1].ctypes.data
        return state, stamps

    def _explain(self, state: Array, listed: Listed) -> str:
        fault, slot, element, other, thread = (
            int(state[WORDS[word]]) for word in ("fault", "slot", "element", "other", "thread")
        )
        block = tuple(state[WORDS["block_position"] :][:3].tolist())
        who = f"thread {thread} of block {block}"
        if fault == FAULTS["no_memory"]:
            return "there is not enough memory for its threads"
        if fault == FAULTS["divergence"]:
            mine, theirs = (f"waits at barrier {number}" if number else "has ended" for number in (element, other))
            return f"a divergent barrier: {who} {mine}, while thread 0 {theirs}"
        if slot < 0:
            return f"{who} goes out of the bounds of its local memory"
        storage = self._lowered.storage.get(slot)
        where = "device" if storage is None else storage.where
        what = f"element {element} of {next(x.name for x, number in listed.launch.slots.items() if number == slot)}"
        if fault == FAULTS["out_of_bounds"]:
            return f"{who} touches {what}, which is out of bounds or misaligned"
        if fault == FAULTS["race_of_blocks"]:
            return f"a race on device memory: {who} and an earlier block touch {what}, and one of them writes it"
        rival = "other threads" if other == MOST_THREADS else f"thread {other}"
        return f"a race on {where} memory: {who} and {rival} touch {what} with no barrier between, and one writes it"
