"""Running launches on a GPU, through the driver API of cuda-bindings.

A call goes to the legacy default stream of a device's primary context, which PyTorch and CuPy use too. It
returns when its launches have finished.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from loopwright.backends.cuda.emit.launches import Listed
from loopwright.backends.cuda.emit.ptx import passed_slots
from loopwright.backends.cuda.errors import DriverError
from loopwright.backends.cuda.pipeline import Lowered
from loopwright.backends.cuda.runtime.call import Call
from loopwright.backends.cuda.runtime.dlpack import DeviceView
from loopwright.backends.profiling.timing import Timing
from loopwright.backends.runtime.signature import Array
from loopwright.backends.targets.gpu import VECTOR_BYTES
from loopwright.ir.errors import KernelError

_STREAM, _NON_BLOCKING = 0, 1
_SAMPLE_SECONDS, _LEAST_SAMPLES, _MOST_CALLS = 0.002, 3, 256
_WITHOUT_GPU = 'kernel.source("ptx") needs no GPU, and target="cuda-sim" runs the same launches on this CPU'
_MISMATCH = (
    "It needs an NVIDIA driver for its own version of CUDA, or a later one. Update the driver, or install the "
    'cuda-bindings of the version that nvidia-smi shows, as in `pip install "cuda-bindings==12.8.*"`'
)
_FORKED = 'CUDA cannot be used in a process that was forked after its parent used it; start the process with "spawn"'


class Driver:
    """Calls a function of the driver by name. Gives its result, if it has one, and raises its error."""

    def __init__(self, api: Any) -> None:
        self._api, self._process = api, os.getpid()
        self._contexts: dict[int, Any] = {}

    def __call__(self, function: str, *arguments: Any) -> Any:
        if os.getpid() != self._process:
            raise KernelError(_FORKED)
        try:
            status, *results = getattr(self._api, function)(*arguments)
        except RuntimeError as error:  # The bindings find no driver, or one that is older than they are.
            raise KernelError(f"cuda-bindings cannot call {function}: {error}. {_MISMATCH}") from None
        if int(status):
            raise DriverError(f"the CUDA driver's {function} failed with {getattr(status, 'name', status)}")
        return results[0] if results else None

    def device_name(self, device: int) -> str:
        name = self("cuDeviceGetName", 256, self("cuDeviceGet", device))
        return bytes(name).partition(b"\0")[0].decode(errors="replace").strip()

    def release(self, function: str, *arguments: Any) -> None:
        """After a launch has failed, so does every call. That must not hide the first error."""
        with contextlib.suppress(KernelError):
            self(function, *arguments)

    @contextlib.contextmanager
    def on(self, device: int) -> Iterator[None]:
        if device not in self._contexts:
            self._contexts[device] = self("cuDevicePrimaryCtxRetain", self("cuDeviceGet", device))
        self("cuCtxPushCurrent", self._contexts[device])
        try:
            yield
        finally:
            self.release("cuCtxPopCurrent")

    def create(self, cleanup: contextlib.ExitStack, destroy: str, function: str, *arguments: Any) -> Any:
        """The handle that `function` gives. `cleanup` passes it to `destroy`."""
        cleanup.callback(self.release, destroy, handle := self(function, *arguments))
        return handle

    def record(self, cleanup: contextlib.ExitStack, stream: Any, enqueue: Callable[[Any], None], calls: int) -> Any:
        """A graph of so many `calls`, which the GPU runs without waiting for Python to enqueue each."""
        self("cuStreamBeginCapture", stream, self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            for _ in range(calls):
                enqueue(stream)
        finally:
            graph = self.create(cleanup, "cuGraphDestroy", "cuStreamEndCapture", stream)
        return self.create(cleanup, "cuGraphExecDestroy", "cuGraphInstantiate", graph, 0)


@functools.cache
def load_driver() -> Driver:
    try:
        driver = Driver(importlib.import_module("cuda.bindings.driver"))
    except ImportError:
        raise KernelError(f'running on a GPU needs `pip install "loopwright[cuda]"`. {_WITHOUT_GPU}') from None
    try:
        driver("cuInit", 0)
    except KernelError as error:
        # This is what cuInit says in a child whose parent used CUDA through another library.
        if "NOT_INITIALIZED" in str(error):
            raise KernelError(f"{error}. {_FORKED}") from None
        raise KernelError(f"there is no usable NVIDIA driver and GPU here ({error}). {_WITHOUT_GPU}") from None
    return driver


def _unload(driver: Driver, device: int, module: Any) -> None:
    with contextlib.suppress(KernelError), driver.on(device):
        driver("cuModuleUnload", module)


class Gpu:
    """The launches of one function. `ptx` gives their code, for arrays that are all aligned or for any."""

    def __init__(
        self, launches: Sequence[Listed], lowered: Lowered, ptx: Callable[[bool], str], can_fail: bool
    ) -> None:
        self._launches, self._lowered, self._ptx, self._can_fail = launches, lowered, ptx, can_fail
        self._passed = [passed_slots(listed, lowered) for listed in launches]
        self._functions: dict[tuple[int, bool], list[Any]] = {}
        self._lock = threading.Lock()

    def run(self, call: Call) -> int:
        """The code of a check that failed, or 0."""
        with self._prepare(call) as (driver, slots, enqueue):
            enqueue(_STREAM)
            driver("cuStreamSynchronize", _STREAM)
            for slot in call.outputs:
                _download(driver, call.arrays[slot], slots[slot])
            status = np.zeros(int(self._can_fail), np.int32)
            _download(driver, status, slots[self._lowered.status_slot])
            return int(status.sum())

    def time(self, call: Call, seconds: float) -> Timing:
        """The time between two events around a graph of launches. It counts no copies, allocations or Python."""
        with self._prepare(call) as (driver, _, enqueue), contextlib.ExitStack() as cleanup:
            driver("cuStreamSynchronize", _STREAM)  # The uploads.
            stream = driver.create(cleanup, "cuStreamDestroy", "cuStreamCreate", _NON_BLOCKING)
            start, end = (driver.create(cleanup, "cuEventDestroy", "cuEventCreate", 0) for _ in range(2))

            def sample(graph: Any) -> float:
                driver("cuEventRecord", start, stream)
                driver("cuGraphLaunch", graph, stream)
                driver("cuEventRecord", end, stream)
                driver("cuEventSynchronize", end)
                return max(float(driver("cuEventElapsedTime", start, end)) / 1000, 1e-6)

            graph = driver.record(cleanup, stream, enqueue, 1)
            once = min(sample(graph), sample(graph))
            calls = max(1, min(round(_SAMPLE_SECONDS / once), _MOST_CALLS))
            sample(graph := driver.record(cleanup, stream, enqueue, calls))  # Its first launch uploads it.
            samples: list[float] = []
            while len(samples) < _LEAST_SAMPLES or len(samples) * max(calls * once, _SAMPLE_SECONDS) < seconds:
                samples.append(sample(graph) / calls)
            return Timing(tuple(samples), calls)

    @contextlib.contextmanager
    def _prepare(self, call: Call) -> Iterator[tuple[Driver, list[int], Callable[[Any], None]]]:
        """The slots with everything on the device, and a function that enqueues the launches on a stream."""
        driver, storage = load_driver(), self._lowered.storage
        with driver.on(call.device), contextlib.ExitStack() as cleanup:

            def allocate(size: int) -> int:
                if size >= 2**63:
                    raise KernelError(f"there is not enough device memory for a temporary of {size} bytes")
                return int(driver.create(cleanup, "cuMemFree", "cuMemAlloc", size)) if size else 0

            sizes = {slot: call.temporary_bytes[slot] * (storage[slot].where == "device") for slot in storage}
            sizes = {self._lowered.status_slot: 4 * self._can_fail, **sizes}
            slots = [*call.slots(), *map(allocate, sizes.values())]
            for slot, array in call.arrays.items():
                if not isinstance(array, DeviceView):
                    slots[slot] = _upload(driver, array, allocate)
            functions = self._load(driver, call.device, all(slots[slot] % VECTOR_BYTES == 0 for slot in call.arrays))
            zeroed = [slot for slot, size in sizes.items() if size and (slot not in storage or storage[slot].is_zeroed)]
            arguments = [
                (tuple(slots[slot] for slot in used), (ctypes.c_ulonglong,) * len(used)) for used in self._passed
            ]

            def enqueue(stream: Any) -> None:
                for slot in zeroed:
                    driver("cuMemsetD8Async", slots[slot], 0, sizes[slot], stream)
                for function, extents, values in zip(functions, call.extents, arguments, strict=True):
                    driver("cuLaunchKernel", function, *extents, 0, stream, values, 0)

            yield driver, slots, enqueue

    def _load(self, driver: Driver, device: int, is_aligned: bool) -> list[Any]:
        with self._lock:
            if self._launches and (device, is_aligned) not in self._functions:
                module = driver("cuModuleLoadData", self._ptx(is_aligned).encode() + b"\0")
                weakref.finalize(self, _unload, driver, device, module).atexit = False
                symbols = (listed.symbol.encode() for listed in self._launches)
                self._functions[device, is_aligned] = [driver("cuModuleGetFunction", module, x) for x in symbols]
            return self._functions.get((device, is_aligned), [])


def _upload(driver: Driver, array: Array, allocate: Callable[[int], int]) -> int:
    """Copy all the bytes that `array` spans. Gives the device's address of its first element."""
    if not array.size:
        return 0
    low, high = byte_bounds(array)
    address = allocate(high - low)
    driver("cuMemcpyHtoD", address, low, high - low)
    return address + int(array.ctypes.data) - low


def _download(driver: Driver, array: Array, first: int) -> None:
    """The gaps of a strided array may belong to another, so only its elements change."""
    if not array.size or isinstance(array, DeviceView):
        return
    low, high = byte_bounds(array)
    offset = int(array.ctypes.data) - low
    if high - low == array.nbytes:
        driver("cuMemcpyDtoH", low, first - offset, high - low)
    else:
        span = np.empty(high - low, np.uint8)
        driver("cuMemcpyDtoH", int(span.ctypes.data), first - offset, high - low)
        array[...] = np.ndarray(array.shape, array.dtype, span, offset, array.strides)
