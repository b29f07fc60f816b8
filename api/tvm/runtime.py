"""`tvm.runtime`: tensors, devices and timers."""

from __future__ import annotations

import functools
import numbers
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from loopwright.backends.kernel import Kernel
from loopwright.backends.targets.gpu import GpuTarget
from loopwright.ir.errors import ArgumentError, brief

__all__ = [
    "BenchmarkResult", "Device", "Module", "NDArray", "Tensor", "array", "cpu", "cuda", "device", "empty", "tensor",
]  # fmt: skip

Module = Kernel


class Device(NamedTuple):
    """It changes nothing: a tensor is in the host's memory, and a kernel for a GPU copies it there and back."""

    kind: str
    number: int = 0

    def sync(self) -> None:
        """Nothing is pending: a call returns when its results are there."""


device, cpu, cuda = Device, functools.partial(Device, "cpu"), functools.partial(Device, "cuda")


class Tensor(np.ndarray[Any, np.dtype[Any]]):
    """A NumPy array with TVM's methods."""

    def numpy(self) -> Any:
        """A copy, as a plain array."""
        return np.array(self)

    asnumpy = numpy

    def copyfrom(self, source: Any) -> Tensor:
        if np.shape(source) != self.shape:
            raise ArgumentError(f"cannot copy an array of shape {np.shape(source)} into one of shape {self.shape}")
        self[...] = source
        return self


def tensor(arr: Any, device: object = None) -> Tensor:
    """A copy of `arr`."""
    return np.array(arr, order="C").view(Tensor)


def empty(shape: Any, dtype: Any = "float32", device: object = None) -> Tensor:
    return np.empty(shape, dtype).view(Tensor)


array, NDArray = tensor, Tensor


class BenchmarkResult:
    """Seconds for one call. Each of `results` is the mean of one series of calls."""

    def __init__(self, results: tuple[float, ...]) -> None:
        self.results, self.mean, self.median = results, float(np.mean(results)), float(np.median(results))
        self.min, self.max, self.std = min(results), max(results), float(np.std(results))

    def __repr__(self) -> str:
        names = ("mean", "median", "min", "max", "std")
        return ", ".join(f"{name} {getattr(self, name) * 1e3:.4g} ms" for name in names)


def time_evaluator(
    kernel: Kernel, func_name: str, dev: object = None, number: int = 10, repeat: int = 1, min_repeat_ms: float = 0
) -> Callable[..., BenchmarkResult]:
    """A function that times calls on its arguments: after a warm-up, `repeat` series of `number` calls.

    A series grows until it lasts `min_repeat_ms`. On a GPU, it is timed as `kernel.benchmark` does, without copies.
    """
    for name, count in (("number", number), ("repeat", repeat)):
        if not isinstance(count, numbers.Integral) or count < 1:
            raise ArgumentError(f"{name} must be a positive integer, not {brief(count)}")
    if not isinstance(min_repeat_ms, numbers.Real) or not 0 <= min_repeat_ms < float("inf"):
        raise ArgumentError(f"min_repeat_ms must be a number that is not negative, not {brief(min_repeat_ms)}")
    timed, seconds = find_function(kernel, func_name), min_repeat_ms / 1000

    def evaluate(*arguments: Any) -> BenchmarkResult:
        plain = [each.view(np.ndarray) if isinstance(each, Tensor) else each for each in arguments]
        timed(*plain)
        if isinstance(timed.target, GpuTarget):
            return BenchmarkResult(tuple(timed.benchmark(*plain, seconds=seconds).median for _ in range(repeat)))
        return BenchmarkResult(tuple(_time_series(timed, plain, number, seconds) for _ in range(repeat)))

    return evaluate


def find_function(kernel: Kernel, name: str) -> Kernel:
    """`kernel[name]`. The kernel's own function also answers to "main", and to its "global_symbol"."""
    try:
        return kernel[name]
    except ArgumentError:
        if name != "main" and name != kernel.func.attributes.get("global_symbol"):
            raise
    return kernel


def _time_series(kernel: Kernel, arguments: list[Any], number: int, seconds: float) -> float:
    calls, start = 0, time.perf_counter()
    while True:
        for _ in range(number):
            kernel(*arguments)
        calls += number
        if (elapsed := time.perf_counter() - start) >= seconds:
            return elapsed / calls
