"""What a worker process does: build a program, or check and time a kernel. Programs travel as text."""

from __future__ import annotations

import collections
import functools
import math
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from loopwright.backends.build import build
from loopwright.backends.cpu_kernel import CpuKernel, make_freezer
from loopwright.backends.cuda.errors import DriverError
from loopwright.backends.freezing.arrays import Specialization, signature_of
from loopwright.backends.freezing.frozen_kernel import Halves
from loopwright.backends.kernel import Kernel
from loopwright.backends.runtime.signature import Signature
from loopwright.backends.targets.cpu import Target
from loopwright.backends.targets.parser import parse_target
from loopwright.backends.verification.data_dependence import find_bounding_sources
from loopwright.backends.verification.reference import Reference
from loopwright.ir.errors import KernelError
from loopwright.ir.stmt import PrimFunc
from loopwright.ir.text.parser import parse
from loopwright.tuning.measure.checks import Check, Placement
from loopwright.tuning.measure.nest_times import NestedKernel, NestTimes
from loopwright.tuning.measure.sampling import take_samples, time_call
from loopwright.tuning.search.trials import Measurement
from loopwright.tuning.timing_settings import TimingSettings

#: A candidate whose calls take this many times as long as the best one's, and `_JITTER` more, is not timed further.
_SLOW_RATIO = 2.0
#: Past this ratio, it does not even get a second call.
_HOPELESS_RATIO = 8.0
_JITTER = 0.001
#: Seconds of timing for every candidate, and then for one that is within `_CLOSE_RATIO` of the best.
_GLANCE, _LOOK = 0.004, 0.01
_CLOSE_RATIO = 1.03
_LEADER_SECONDS = 0.025
#: All others are compared with the first candidate, which meets threads that have only just started.
_FIRST_LOOK = 0.08
#: Shorter calls are timed whole, since reading the clock around each nest would show in them.
_SHORT_CALL = 0.0001
_KEPT_KERNELS = 32

#: A kernel with its constants bound, and the other arguments.
_Bound = tuple[Kernel, Sequence[Any]]
_Sample = TypeVar("_Sample")


class Bench:
    """The state of one worker. Its public methods are the requests that it serves."""

    def __init__(self) -> None:
        self._reference: Reference | None = None
        self._timing = TimingSettings()
        self._checks: list[Check] = []
        self._nest_times = NestTimes()
        #: Whether a call on what the last one left would do other work, or fail.
        self._needs_reset = False
        self._checked: collections.OrderedDict[bytes, Kernel | Halves] = collections.OrderedDict()
        self._best_call = self._best_time = math.inf

    def build(self, text: str, target: str) -> bytes:
        """A kernel. For constants of fixed shapes it is the two kernels that `freeze` would build when it is timed."""
        func, machine = parse(text), parse_target(target)
        assert isinstance(func, PrimFunc)
        if func.constants and isinstance(machine, Target) and not signature_of(func, func.constants).sizes:
            halves = make_freezer(func, machine).build(Specialization())
            prepare = halves.prepare and _stripped(halves.prepare)
            return pickle.dumps(attrs.evolve(halves, prepare=prepare, rest=_stripped(halves.rest)))
        kernel = build(func, machine)
        return pickle.dumps(kernel if func.constants else _stripped(kernel))

    def time_build(self, text: str, target: str) -> tuple[bytes, float]:
        """A kernel, and the seconds that it took to build."""
        start = time.perf_counter()
        return self.build(text, target), time.perf_counter() - start

    def prepare(
        self,
        text: str,
        sizes: Mapping[str, int],
        arguments: Sequence[Any] | None,
        timing: TimingSettings | None = None,
        placements: Sequence[Placement] | None = None,
    ) -> None:
        """Make the inputs, and the results that every candidate must give. `placements` are the arguments'."""
        func = parse(text)
        assert isinstance(func, PrimFunc)
        self._reference, self._timing = Reference(func, arguments, sizes=sizes), timing or TimingSettings()
        signature = Signature.of(func)
        self._checks = [Check(sample, signature, placements) for sample in self._reference.samples]
        bounding = signature.outputs & find_bounding_sources(func)
        self._needs_reset = bool(bounding and bounding - signature.overwritten)

    def time(self, code: bytes, is_leader: bool) -> Measurement:
        """Check a kernel, unless that was done a moment ago, and time it. A leader is timed whole, in new memory."""
        try:
            return self._measure(code, is_leader)
        except DriverError as error:  # The GPU's context may be lost, so this worker must be replaced.
            raise RuntimeError(str(error)) from error

    def _measure(self, code: bytes, is_leader: bool) -> Measurement:
        if is_leader:
            self._checks[0].move()
        kernel = self._checked.get(code) or pickle.loads(code)
        bind = functools.cache(lambda check: self._freeze(kernel, check.arguments))
        if code not in self._checked and (verdict := self._check(kernel, bind, is_leader)) is not None:
            return verdict
        self._checked[code] = kernel
        self._checked.move_to_end(code)
        if len(self._checked) > _KEPT_KERNELS:
            self._checked.popitem(last=False)
        try:
            return self._time(*bind(self._checks[0]), is_leader)
        except KernelError as error:
            if isinstance(error, DriverError):
                raise
            self._needs_reset = True  # It passed its check, so it failed on what an earlier call had left.
            return self._time(*bind(self._checks[0]), is_leader)

    def _time(self, kernel: Kernel, arguments: Sequence[Any], is_leader: bool) -> Measurement:
        self._checks[0].reset()
        reset = self._checks[0].reset if self._needs_reset else None
        take = functools.partial(take_samples, kernel, arguments, self._timing, reset=reset)
        is_warm = self._timing.cache == "warm" and not self._needs_reset
        if is_leader or not self._timing.is_adaptive:
            samples = take(_LEADER_SECONDS)
        elif isinstance(kernel, NestedKernel) and is_warm and self._best_call > _SHORT_CALL:
            return self._time_nests(kernel, arguments)
        else:
            samples = self._sample(take, float)
        self._best_time = min(self._best_time, *samples)
        return Measurement("ok", min(samples), samples=tuple(samples))

    def _time_nests(self, kernel: NestedKernel, arguments: Sequence[Any]) -> Measurement:
        samples = self._sample(functools.partial(self._nest_times.sample, kernel, arguments), math.fsum)
        self._nest_times.keep(kernel, best := min(samples, key=sum))
        self._best_time = min(self._best_time, sum(best))
        nests = tuple(zip((nest.title for nest in kernel.nests), best, strict=True))
        return Measurement("ok", sum(best), samples=tuple(map(sum, samples)), nests=nests)

    def _sample(self, take: Callable[[float], list[_Sample]], total: Callable[[_Sample], float]) -> list[_Sample]:
        samples = take(_GLANCE if math.isfinite(self._best_time) else _FIRST_LOOK)
        is_close = min(map(total, samples)) < min(_CLOSE_RATIO * self._best_time, _LEADER_SECONDS)
        return samples + take(_LOOK) if is_close else samples

    def _freeze(self, kernel: Kernel | Halves, arguments: Sequence[Any]) -> _Bound:
        assert self._reference is not None
        func = self._reference.func
        marked, pairs = func.constants, list(zip(func.params, arguments, strict=True))
        constants = {param.name: value for param, value in pairs if param in marked}
        others = [value for param, value in pairs if param not in marked]
        if isinstance(kernel, Halves):
            return kernel.bind(func, constants), others
        return kernel.freeze(**constants) if constants else kernel, others

    def _check(self, kernel: Kernel | Halves, bind: Callable[[Check], _Bound], is_leader: bool) -> Measurement | None:
        """Why a kernel is not worth timing."""
        assert self._reference is not None
        # A call on a GPU says little of its launches: it copies the arrays, and the first also assembles the PTX.
        may_cut = not is_leader and (isinstance(kernel, Halves) or isinstance(kernel.target, Target))
        quickest, is_clear = math.inf, True
        for check in self._checks:
            check.reset()
            try:
                quickest = min(quickest, time_call(*bind(check)))
            except DriverError:
                raise
            except KernelError as error:
                return Measurement("wrong", message=f"the call failed: {error}")
            is_clear = is_clear and check.is_clearly_right()
            if may_cut and quickest > _HOPELESS_RATIO * (self._best_call + _JITTER):
                break
        find_mismatch = self._reference.find_mismatch
        if not is_clear and (fault := find_mismatch(lambda *all_: time_call(*self._freeze(kernel, all_)))):
            return Measurement("wrong", message=fault)
        if may_cut and math.isfinite(self._best_time) and quickest > _SLOW_RATIO * self._best_call + _JITTER:
            return Measurement("slow", self._best_time * quickest / self._best_call)
        self._best_call = min(self._best_call, quickest)
        return None


def _stripped(kernel: Kernel) -> Kernel:
    return kernel.without_program() if isinstance(kernel, CpuKernel) else kernel
