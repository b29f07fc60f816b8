"""The CUDA runtime against a mock driver, whose device memory is host memory and whose launches are Python."""

import ctypes
import enum
import gc
import inspect
import re
import sys
import types

import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.cuda.runtime import driver as runtime
from loopwright.backends.runtime.dlpack import open_capsule
from loopwright.tuning.measure.bench import Bench
from support.gpu import bound
from support.kernels import LAYOUTS, needs_dlpack_1, numbers, program


def at(address, count, dtype="float32"):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)


class MockDriver:
    """Its functions have the names and the parameters of the real ones, and give (status, *results) as those do."""

    CUstreamCaptureMode = types.SimpleNamespace(CU_STREAM_CAPTURE_MODE_RELAXED=2)

    def __init__(self):
        self.streams, self.graphs = {}, {}
        self.memory, self.modules, self.events, self.contexts = {}, {}, {}, []
        self.entries, self.calls, self.failing, self.clock = {}, [], None, 0.0
        self.kernel = lambda symbol, grid, block, arguments: None

    def __getattr__(self, name):
        if not name.startswith("cu"):
            raise AttributeError(name)

        def call(*arguments):
            self.calls.append((name, arguments))
            is_global = name.startswith(("cuInit", "cuDevice", "cuCtxPush"))
            assert is_global or self.contexts, f"{name} has no context"
            if name == self.failing:
                return (700, None)
            result = getattr(type(self), name[2:])(self, *arguments)
            return (0,) if result is None else (0, result)

        return call

    def count(self, name):
        return sum(called == name for called, _ in self.calls)

    def _check_inside(self, address, size):
        assert any(low <= address and address + size <= low + len(data) - 256 for low, data in self.memory.items())

    def Init(self, Flags):
        assert Flags == 0

    def DeviceGet(self, ordinal):
        return ordinal

    def DeviceGetName(self, length, dev):
        return b"Mock GPU\0".ljust(length)

    def DevicePrimaryCtxRetain(self, dev):
        return 1000 + dev

    def CtxPushCurrent(self, ctx):
        self.contexts.append(ctx)

    def CtxPopCurrent(self):
        return self.contexts.pop()

    def ModuleLoadData(self, image):
        assert image.endswith(b"\0")
        self.modules[len(self.calls)] = image.decode()
        return len(self.calls)

    def ModuleUnload(self, hmod):
        del self.modules[hmod]

    def ModuleGetFunction(self, hmod, name):
        (parameters,) = re.findall(rf"\.entry {name.decode()}\((.*?)\)", self.modules[hmod], re.DOTALL)
        assert parameters.count(".param") == parameters.count(".u64")
        self.entries[len(self.calls)] = name.decode(), parameters.count(".param")
        return len(self.calls)

    def MemAlloc(self, bytesize):
        assert bytesize > 0
        data = np.full(bytesize + 256, 0xA5, np.uint8)
        self.memory[address := -(-data.ctypes.data // 256) * 256] = data
        return address

    def MemFree(self, dptr):
        del self.memory[dptr]

    def MemcpyHtoD(self, dstDevice, srcHost, ByteCount):
        self._check_inside(dstDevice, ByteCount)
        ctypes.memmove(dstDevice, srcHost, ByteCount)

    def MemcpyDtoH(self, dstHost, srcDevice, ByteCount):
        self._check_inside(srcDevice, ByteCount)
        ctypes.memmove(dstHost, srcDevice, ByteCount)

    def _enqueue(self, stream, work):
        captured = self.streams[stream] if stream else None
        work() if captured is None else captured.append(work)

    def MemsetD8Async(self, dstDevice, uc, N, hStream):
        self._check_inside(dstDevice, N)
        self._enqueue(hStream, lambda: ctypes.memset(dstDevice, uc, N))

    def LaunchKernel(
        self,
        f,
        gridDimX,
        gridDimY,
        gridDimZ,
        blockDimX,
        blockDimY,
        blockDimZ,
        sharedMemBytes,
        hStream,
        kernelParams,
        extra,
    ):
        (symbol, count), (values, types) = self.entries[f], kernelParams
        assert len(values) == count and types == (ctypes.c_ulonglong,) * count

        def launch():
            self.clock += 0.25
            self.kernel(symbol, (gridDimX, gridDimY, gridDimZ), (blockDimX, blockDimY, blockDimZ), values)

        self._enqueue(hStream, launch)

    def StreamCreate(self, Flags):
        self.streams[len(self.calls)] = None
        return len(self.calls)

    def StreamDestroy(self, hStream):
        del self.streams[hStream]

    def StreamBeginCapture(self, hStream, mode):
        self.streams[hStream] = []

    def StreamEndCapture(self, hStream):
        self.graphs[len(self.calls)], self.streams[hStream] = self.streams[hStream], None
        return len(self.calls)

    def GraphInstantiate(self, hGraph, flags):
        self.graphs[len(self.calls)] = self.graphs[hGraph]
        return len(self.calls)

    def GraphLaunch(self, hGraphExec, hStream):
        for work in self.graphs[hGraphExec]:
            self._enqueue(hStream, work)

    def GraphDestroy(self, hGraph):
        del self.graphs[hGraph]

    def GraphExecDestroy(self, hGraphExec):
        del self.graphs[hGraphExec]

    def StreamSynchronize(self, hStream):
        assert hStream == 0

    def EventCreate(self, Flags):
        self.events[len(self.calls)] = None
        return len(self.calls)

    def EventRecord(self, hEvent, hStream):
        self.events[hEvent] = self.clock

    def EventSynchronize(self, hEvent):
        assert self.events[hEvent] is not None

    def EventElapsedTime(self, hStart, hEnd):
        return self.events[hEnd] - self.events[hStart]

    def EventDestroy(self, hEvent):
        del self.events[hEvent]


class OnDevice:
    """A NumPy array that claims through DLPack to lie on a GPU."""

    def __init__(self, array, device=0):
        self.array, self.device = array, device

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, *, stream=None):
        assert stream == 1
        capsule = self.array.__dlpack__()
        open_capsule(capsule)[0].device_type = 2
        return capsule


class OnCurrentDevice(OnDevice):
    """It speaks DLPack 1, and as PyTorch does, exports only from the current device."""

    def __dlpack__(self, *, stream, max_version):
        if sys.modules["cuda.bindings.driver"].contexts != [1000 + self.device]:
            raise BufferError("the tensor is on another device")
        capsule = self.array.__dlpack__(max_version=max_version)
        open_capsule(capsule)[0].device_type = 2
        return capsule


@pytest.fixture
def mock(monkeypatch):
    mock = MockDriver()
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", mock)
    runtime.load_driver.cache_clear()
    yield mock
    runtime.load_driver.cache_clear()
    assert not mock.memory and not mock.events and not mock.contexts and not mock.streams and not mock.graphs


def scale(mock):
    """Y = X * factor, on n blocks of 4 threads, with the mock doing the same from the launch's arguments."""

    def launch(symbol, grid, block, arguments):
        _, x, y, factor = arguments[:4]
        count = grid[0] * block[0]
        at(y, count)[:] = at(x, count) * np.uint32(factor).view("float32")

    mock.kernel = launch
    loops = f"for i in {bound('n', 'blockIdx.x')}:\n    for j in {bound(4, 'threadIdx.x')}:"
    parameters = ["X: (n, 4), 'float32'", "Y: (n, 4), 'float32'", "factor: T.float32"]
    return lw.build(program(parameters, f"{loops}\n        Y[i, j] = X[i, j] * factor", sizes="n"), "cuda")


def aligned(shape, offset=0):
    memory = np.zeros(np.prod(shape) + 8, "float32")
    return memory[-memory.ctypes.data // 4 % 4 + offset :][: np.prod(shape)].reshape(shape)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_numpy_arrays_are_copied_both_ways(mock, layout):
    kernel, x = scale(mock), numbers((5, 4))
    kernel(layout(x), y := layout(x * 0), 1.5)
    np.testing.assert_array_equal(y, x * 1.5)
    np.testing.assert_array_equal(kernel(x, factor=2), x * 2)
    assert mock.count("cuModuleLoadData") == 1 and mock.count("cuMemcpyDtoH") == 2


def test_device_arrays_are_not_copied(mock):
    kernel, x, y = scale(mock), aligned((5, 4)), aligned((5, 4))
    x[:], references = numbers((5, 4)), sys.getrefcount(x)
    kernel(OnDevice(x, device=1), OnDevice(y, device=1), 3)
    np.testing.assert_array_equal(y, x * 3)
    assert not mock.count("cuMemAlloc") and ("cuCtxPushCurrent", (1001,)) in mock.calls
    assert sys.getrefcount(x) == references


@needs_dlpack_1
def test_arrays_choose_a_gpu_that_is_not_the_current_one(mock):
    x, y = aligned((5, 4)), aligned((5, 4))
    x[:] = numbers((5, 4))
    scale(mock)(OnCurrentDevice(x, device=1), OnCurrentDevice(y, device=1), 3)
    np.testing.assert_array_equal(y, x * 3)


@needs_dlpack_1
def test_an_immutable_device_array_is_read_but_not_written(mock):
    kernel, fixed, y = scale(mock), aligned((5, 4)), aligned((5, 4))
    fixed[:], fixed.flags.writeable = 1, False
    kernel(OnCurrentDevice(fixed), OnCurrentDevice(y), 3)
    with pytest.raises(lw.ArgumentError, match="parameter Y: expected a writable array"):
        kernel(OnCurrentDevice(y), OnCurrentDevice(fixed), 3)
    assert (y == 3).all() and (fixed == 1).all()


def test_an_unaligned_device_array_gets_code_without_vector_accesses(mock):
    body = f"for i in {bound(2, 'threadIdx.x')}:\n    for j in T.vectorized(4):\n        Y[i, j] = X[i, j]"
    kernel = lw.build(program(["X: (2, 4), 'float32'", "Y: (2, 4), 'float32'"], body, sizes=""), "cuda")
    for offset in (0, 1):
        kernel(OnDevice(aligned((2, 4), offset)), OnDevice(aligned((2, 4))))
    assert [bool(re.search(r"ld\.global\.nc\.v\d", ptx)) for ptx in mock.modules.values()] == [True, False]
    del kernel
    gc.collect()
    assert not mock.modules


def test_bad_device_arrays_are_refused_before_any_launch(mock):
    kernel, x, y = scale(mock), aligned((4, 4)), aligned((4, 4))
    for arguments, message in [
        ((OnDevice(x.T), OnDevice(y), 1), "parameter X: expected a device array in the declared layout"),
        ((OnDevice(x), OnDevice(x), 1), "overlaps no output"),
        ((OnDevice(x), OnDevice(y, device=1), 1), r"lie on the GPUs \[0, 1\]"),
        ((OnDevice(x.astype("int32")), y, 1), "expected an array of float32, but got one of int32"),
        ((OnDevice(x.astype("complex64")), y, 1), "which no program has"),
        ((OnDevice(x[:3]), y, 1), "parameter Y: expected shape"),
        ((x, y, OnDevice(np.ones((), "float32"))), "takes its scalars as numbers"),
    ]:
        with pytest.raises(lw.ArgumentError, match=message):
            kernel(*arguments)
    with pytest.raises(lw.ArgumentError, match="takes no device arrays"):
        lw.build(kernel.func, "cuda-sim")(OnDevice(x), y, 1)
    assert not mock.count("cuLaunchKernel")


def test_a_strided_output_keeps_what_lies_between_its_elements(mock):
    def launch(symbol, grid, block, arguments):
        at(arguments[1] - 6 * 4, 7)[:] = np.arange(7)

    mock.kernel, whole = launch, np.full(8, -1, "float32")
    func = program(["Y: (4,), 'float32', strides=(-2,)"], f"for i in {bound(4, 'threadIdx.x')}:\n    Y[i] = 1", "")
    lw.build(func, "cuda")(whole[::-2])
    np.testing.assert_array_equal(whole, [-1, 0, -1, 2, -1, 4, -1, 6])


def test_temporaries_are_zeroed_and_a_failed_check_is_reported(mock):
    def launch(symbol, grid, block, arguments):
        assert not at(arguments[0], 1, "int32")[0] and not at(arguments[-1], 4, "int32").any()
        at(arguments[0], 1, "int32")[0] = symbol == "launch1"

    loop = f"for i in {bound(4, 'threadIdx.x')}:"
    body = f"S = T.alloc_buffer((4,), 'int32')\n{loop}\n    S[i] = S[i] + K[i]\n{loop}\n    K[i] = S[K[i]]"
    mock.kernel = launch
    with pytest.raises(lw.KernelError, match="reads S out of bounds"):
        lw.build(program(["K: (4,), 'int32'"], body, ""), "cuda")(np.zeros(4, "int32"))
    assert mock.count("cuLaunchKernel") == 2


def test_a_benchmark_times_the_launches_with_events(mock):
    timing = scale(mock).benchmark(numbers((5, 4)), aligned((5, 4)), 2, seconds=0.01)
    assert timing.best == timing.median == 0.00025


@pytest.mark.parametrize("function", ["cuMemAlloc", "cuModuleLoadData", "cuLaunchKernel", "cuStreamSynchronize"])
def test_a_driver_error_names_the_call_and_leaks_nothing(mock, function):
    mock.failing = function
    with pytest.raises(lw.KernelError, match=f"{function} failed with 700"):
        scale(mock)(numbers((5, 4)), factor=1)


def test_a_driver_that_is_older_than_the_bindings_is_named(mock, monkeypatch):
    def missing(self, hStart, hEnd):
        raise RuntimeError('Function "cuEventElapsedTime_v2" not found')

    monkeypatch.setattr(MockDriver, "EventElapsedTime", missing)
    with pytest.raises(lw.KernelError, match=r"cannot call cuEventElapsedTime.*needs an NVIDIA driver for its own"):
        scale(mock).benchmark(numbers((5, 4)), aligned((5, 4)), 2)


def test_a_forked_child_is_told_to_spawn(mock, monkeypatch):
    (kernel := scale(mock))(numbers((5, 4)), factor=1)
    monkeypatch.setattr(runtime.os, "getpid", lambda: -1)
    with pytest.raises(lw.KernelError, match=r"forked.*spawn"):
        kernel(numbers((5, 4)), factor=1)
    with pytest.raises(lw.TuningError, match=r"forked.*spawn"):
        lw.tune(lw.ops.matmul(8, 8, 8), target="cuda", trials=1)


def test_so_is_the_child_of_a_parent_that_used_cuda_through_another_library(mock):
    statuses = enum.IntEnum("CUresult", {"CUDA_ERROR_NOT_INITIALIZED": 3})
    mock.cuInit = lambda flags: (statuses(3),)
    with pytest.raises(lw.KernelError, match=r"forked.*spawn"):
        scale(mock)(numbers((5, 4)), factor=1)


@pytest.mark.parametrize("healthy_launches", range(4))
def test_a_driver_error_at_any_stage_of_a_trial_ends_the_tuners_worker(mock, healthy_launches):
    """The runner replaces a worker that raises anything but a LoopwrightError. The first two launches are the quick
    check. The third is the reference's if they were wrong, and otherwise the timing's."""
    func = program(["Y: (4,), 'float32'"], f"for i in {bound(4, 'threadIdx.x')}:\n    Y[i] = 7", "")

    def launch(symbol, grid, block, arguments):
        if mock.count("cuLaunchKernel") > healthy_launches:
            mock.failing = "cuStreamSynchronize"
        if healthy_launches == 3:
            at(arguments[-1], 4)[:] = 7

    bench, mock.kernel = Bench(), launch
    bench.prepare(func.script(), {}, None)
    with pytest.raises(RuntimeError, match="cuStreamSynchronize failed"):
        bench.time(bench.build(func.script(), "cuda"), False)


def test_the_tuner_does_not_take_the_drivers_own_work_for_a_slow_kernel(mock, monkeypatch):
    func = program(["Y: (4,), 'float32'"], f"for i in {bound(4, 'threadIdx.x')}:\n    Y[i] = 7", sizes="")
    bench, mock.kernel = Bench(), lambda symbol, grid, block, arguments: at(arguments[-1], 4).fill(7)
    bench.prepare(func.script(), {}, None)
    first = bench.time(bench.build(func.script(), "cuda"), False)
    monkeypatch.setattr("loopwright.tuning.measure.bench.time_call", lambda kernel, values: (kernel(*values), 60)[1])
    second = bench.time(bench.build(func.script(), "cuda -arch=sm_80"), False)
    assert (second.status, second.seconds) == ("ok", first.seconds)


def test_without_a_driver_a_build_gives_ptx_and_a_call_says_why_it_cannot_run(mock, monkeypatch):
    mock.failing, kernel = "cuInit", scale(mock)
    assert ".entry launch0" in kernel.source("ptx")
    with pytest.raises(lw.KernelError, match=r"no usable NVIDIA driver.*cuda-sim"):
        kernel(numbers((5, 4)), factor=1)
    with pytest.raises(lw.LoopwrightError, match="cannot be timed here"):
        lw.tune(lw.ops.matmul(8, 8, 8), target="cuda", trials=1)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(lw.KernelError, match=r"pip install \"loopwright\[cuda\]\""):
        kernel(numbers((5, 4)), factor=1)


def test_the_mock_has_the_signatures_of_the_real_bindings():
    real = pytest.importorskip("cuda.bindings.driver")
    names = set(re.findall(r'"(cu[A-Z]\w+)"', inspect.getsource(runtime)))
    assert len(names) > 15
    for name in names:
        declared = getattr(real, name).__doc__.splitlines()[0].partition("(")[2]
        mocked = list(inspect.signature(getattr(MockDriver, name[2:])).parameters)[1:]
        assert re.findall(r"(\w+)(?: ?: \w+)?[,)]", declared) == mocked, name


def test_the_real_bindings_convert_every_argument_that_the_runtime_passes(mock):
    """Without a driver they convert the arguments, and only then fail to find the library."""
    scale(mock).benchmark(numbers((5, 4)), aligned((5, 4)), 2, seconds=0)
    assert runtime.load_driver().device_name(0) == "Mock GPU"
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sys.modules, "cuda.bindings.driver")
        real = pytest.importorskip("cuda.bindings.driver")
    try:
        real.cuDriverGetVersion()
    except RuntimeError:
        for name, arguments in mock.calls:
            if name == "cuStreamBeginCapture":
                arguments = arguments[0], real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            with pytest.raises(RuntimeError):
                getattr(real, name)(*arguments)
    else:
        pytest.skip("a real driver must not get the mock's handles")
