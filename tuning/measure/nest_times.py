"""Timing only what a candidate changes. Its other nests count with the times that they had in earlier candidates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.backends.abi import NestCall
from loopwright.backends.cpu_kernel import CpuKernel, FrozenCpuKernel

NestedKernel = CpuKernel | FrozenCpuKernel
#: A nest, after the one that runs before it. That one decides in which core's cache it finds its inputs.
_Place = tuple[NestCall | None, NestCall]
#: A kept time gives way if the nest is seen to run this many times as fast. Small changes are only noise.
_DISTURBED = 1.2


class NestTimes:
    """The seconds of every nest that has been timed."""

    def __init__(self) -> None:
        self._seconds: dict[_Place, float] = {}

    def sample(self, kernel: NestedKernel, arguments: Sequence[Any], seconds: float) -> list[list[float]]:
        """Samples, each with the seconds of all nests. The runs end with the last nest that is new."""
        known = np.array([self._seconds.get(place, np.nan) for place in _places(kernel)])
        if not len(new := np.flatnonzero(np.isnan(known))):
            return [known.tolist()]
        timed = kernel.sample_nests(*arguments, seconds=seconds, count=int(new[-1]) + 1)
        count, samples = timed.shape[1], np.tile(known, (len(timed), 1))
        stands = known[:count] <= _DISTURBED * timed.min(axis=0)
        samples[:, :count] = np.where(stands, known[:count], timed)
        return list(samples.tolist())

    def keep(self, kernel: NestedKernel, sample: Sequence[float]) -> None:
        self._seconds.update(zip(_places(kernel), sample, strict=True))


def _places(kernel: NestedKernel) -> list[_Place]:
    return list(zip((None, *kernel.nests), kernel.nests, strict=False))
