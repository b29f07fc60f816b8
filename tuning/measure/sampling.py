"""Taking the timing samples of a kernel, with warm or with cold caches."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopwright.backends.build import build
from loopwright.backends.kernel import Kernel
from loopwright.backends.targets.cpu import host_target
from loopwright.ir.text.parser import parse
from loopwright.tuning.timing_settings import TimingSettings

_LEAST_SAMPLES = 3
_MAX_EVICTION_BYTES = 2**29
#: It is parallel because each core has caches of its own.
_EVICTION = """
@T.prim_func
def main(lines: T.Buffer(({count}, {width}), "uint8")):
    for i in T.parallel({count}):
        lines[i, 0] = lines[i, 0] + T.uint8(1)
"""


def take_samples(
    kernel: Kernel,
    arguments: Sequence[Any],
    settings: TimingSettings,
    usual: float,
    reset: Callable[[], object] | None = None,
) -> list[float]:
    """The seconds of a call in each sample. Sampling takes the `usual` seconds if the settings leave that open.

    With `reset`, each sample is one call, made after that has restored the arguments.
    """
    seconds = usual if settings.is_adaptive else settings.least_seconds or 0
    count = settings.repeats or _LEAST_SAMPLES
    if preparations := list(filter(None, [reset, _make_eviction() if settings.cache == "cold" else None])):
        samples = _single_samples(kernel, arguments, count, seconds, preparations)
    else:
        samples = _warm_samples(kernel, arguments, count, seconds)
    return samples if seconds else samples[:count]


def time_call(kernel: Kernel, arguments: Sequence[Any]) -> float:
    start = time.perf_counter()
    kernel(*arguments)
    return time.perf_counter() - start


def _warm_samples(kernel: Kernel, arguments: Sequence[Any], count: int, seconds: float) -> list[float]:
    samples: list[float] = []
    while len(samples) < count:
        timing = kernel.benchmark(*arguments, seconds=seconds)
        samples += timing.samples
        seconds = max(count - len(samples), 0) * timing.calls * timing.best
    return samples


def _single_samples(
    kernel: Kernel, arguments: Sequence[Any], count: int, seconds: float, preparations: Sequence[Callable[[], object]]
) -> list[float]:
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while len(samples) < count or time.perf_counter() < end:
        for prepare in preparations:
            prepare()
        samples.append(time_call(kernel, arguments))
    return samples


@functools.cache
def _make_eviction() -> Callable[[], object]:
    """A call that writes to twice as many cache lines as the caches hold."""
    host = host_target()
    size = min(2 * (host.l3_bytes + host.cores * host.l2_bytes), _MAX_EVICTION_BYTES)
    count, width = size // host.cache_line_bytes, host.cache_line_bytes
    kernel = build(parse(_EVICTION.format(count=count, width=width)))
    return functools.partial(kernel, np.ones((count, width), "uint8"))
