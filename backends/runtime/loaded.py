"""A binary loaded into this process, and the two ways to run it."""

from __future__ import annotations

import array
import ctypes
import time
from collections.abc import Sequence

import numpy as np

from loopwright.backends.abi import NestCall
from loopwright.backends.binary import Binary
from loopwright.backends.runtime.plan import Plan
from loopwright.backends.runtime.signature import Array, Signature
from loopwright.ir.errors import KernelError

#: It takes the slots and the table of the plan. A nest that is the whole body ignores the second.
_Body = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)


class Loaded:
    """Keeps the code in memory. `enter` is the compiled entry, which must not be used after this object is gone."""

    def __init__(self, binary: Binary, signature: Signature) -> None:
        from loopwright.backends.runtime import services
        from loopwright.backends.runtime.entry import make_entry

        self.binary, plan = binary, binary.generated.plan
        self._libraries = [services.load_code(code, symbols) for code, symbols in binary.objects.items()]
        self._addresses = {name: at for library in self._libraries for name, at in library.addresses.items()}
        if plan is None:
            (body,), self._table = self._addresses.values(), array.array("q")
        else:
            self._addresses |= services.heap_addresses() if plan.uses_heap else {}
            body, self._table = services.driver_address(), self._encode(plan)
        self._body = _Body(body)
        self.enter = make_entry(signature, body, self._table.buffer_info()[0])

    def try_call(self, *arguments: object) -> bool:
        """Run if every argument is there and usable exactly as it is. Otherwise return False, having done nothing."""
        status = self.enter(*arguments)
        if status > 0:
            raise self.failure(status)
        return not status

    def run(self, slots: Sequence[int]) -> None:
        """Run on slots that the caller has checked."""
        self._run(slots, self._table)

    def time_nests(self, slots: Sequence[int], seconds: float) -> list[tuple[NestCall, float]]:
        """Run repeatedly for about `seconds`, and give each nest with the median of its time."""
        nests = self.binary.generated.nests
        return list(zip(nests, np.median(self.sample_nests(slots, seconds, len(nests)), axis=0).tolist(), strict=True))

    def sample_nests(self, slots: Sequence[int], seconds: float, count: int) -> Array:
        """Run only the first `count` nests, for about `seconds`. Each row is a sample, with the seconds of each."""
        from loopwright.backends.profiling.timing import measure

        plan, nests = self.binary.generated.plan, self.binary.generated.nests
        if plan is None:
            return np.array(measure(lambda: self.run(slots), seconds).samples)[:, None]
        plan = plan.until(plan.call_count - len(nests) + count)
        stamps = np.zeros((plan.call_count + 1, 2), np.int64)  # Each row is a timespec.
        read_clock = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value or 0
        table = self._encode(plan.with_stamps(read_clock, time.CLOCK_MONOTONIC, [row.ctypes.data for row in stamps]))
        runs: list[Array] = []

        def run() -> None:
            self._run(slots, table)
            runs.append(stamps.copy())

        timing = measure(run, seconds)
        times = np.diff(runs[-len(timing.samples) * timing.calls :], axis=1)[:, -count:] @ (1, 1e-9)
        samples: Array = times.reshape(-1, timing.calls, count).mean(axis=1)
        return samples

    def failure(self, status: int) -> KernelError:
        return KernelError(self.binary.generated.errors[status - 1])

    def _encode(self, plan: Plan) -> array.array[int]:
        return array.array("q", [self._addresses[word] if isinstance(word, str) else word for word in plan.words()])

    def _run(self, slots: Sequence[int], table: array.array[int]) -> None:
        if status := self._body((ctypes.c_uint64 * len(slots))(*slots), table.buffer_info()[0]):
            raise self.failure(status)
