"""The expected results of one program on a few inputs, computed once, to check any number of kernels against."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from loopwright.backends.build import build
from loopwright.backends.cuda.errors import DriverError
from loopwright.backends.kernel import Kernel
from loopwright.backends.lowering.nodes import written_buffers
from loopwright.backends.verification.bounded_program import with_error_bounds
from loopwright.backends.verification.data_dependence import find_bounding_sources
from loopwright.backends.verification.independent_loops import spread_independent_loops
from loopwright.backends.verification.inputs import Values, candidate_arguments, candidate_sizes
from loopwright.backends.verification.observed_errors import is_telling, observed_tolerance
from loopwright.backends.verification.termination import (
    GENERATED_STEPS,
    UNLIMITED_STEPS,
    count_steps,
    new_counters,
    steps_taken,
    with_step_limit,
)
from loopwright.ir.analysis.work import count_work
from loopwright.ir.dtypes import is_float
from loopwright.ir.errors import ArgumentError, KernelError
from loopwright.ir.expr import Buffer, Var
from loopwright.ir.interpreter import interpret
from loopwright.ir.interpreter.arguments import bind_shapes
from loopwright.ir.stmt import PrimFunc
from loopwright.ir.strides import compact_strides
from loopwright.ir.visit import has_while, size_variables

#: Up to this many stores the reference is interpreted, and so owes nothing to the compiler.
MAX_INTERPRETED_STORES = 10_000
_MIN_SPREAD_STORES = 30_000_000


@attrs.frozen(eq=False)
class Expected:
    """The right values of the parameter at `position`. An infinite tolerance means that any value is right."""

    position: int
    values: Any
    tolerance: Any

    @property
    def checked(self) -> int:
        return int(np.isfinite(self.tolerance).sum())


@attrs.frozen(eq=False)
class Sample:
    """Arguments, and what a call must leave in them. In a doubtful one, rounding may decide a branch or an address."""

    description: str
    arguments: list[Any]
    expected: list[Expected]
    is_interpreted: bool
    is_doubtful: bool

    @property
    def checked_share(self) -> float:
        size = sum(output.values.size for output in self.expected)
        return sum(output.checked for output in self.expected) / size if size else 1.0

    def fresh_arguments(self) -> list[Any]:
        """The arguments, with copies of those that a call writes."""
        written = {output.position for output in self.expected}
        return [value.copy() if position in written else value for position, value in enumerate(self.arguments)]


class Reference:
    """What `func` computes, on `arguments` if they are given, and otherwise on generated ones with these `sizes`.

    One generated sample has spread-out values. Another has small whole numbers, on which even a long sum is exact.
    """

    def __init__(
        self,
        func: PrimFunc,
        arguments: Sequence[Any] | None = None,
        *,
        sizes: Mapping[str, int] | None = None,
        seed: int = 0,
    ) -> None:
        self.func = func
        self._written = written_buffers(func.body)
        self._has_while = has_while(func.body)
        self._step_limit = GENERATED_STEPS if arguments is None else UNLIMITED_STEPS
        # Some iteration of a long while loop is nearly always a close call. That may leave no result to check.
        for confines_doubts in (True, False) if self._has_while else (False,):
            program = with_error_bounds(func, confines_doubts)
            # In float64, a loop may go on where the program's own ends.
            self._program = with_step_limit(program) if self._has_while else program
            self._kernels: dict[bool, Kernel] = {}
            self.samples = self._make_samples(arguments, sizes or {}, seed)
            if any(sample.checked_share for sample in self.samples):
                break
        self.samples = list(map(self._with_observed_errors, self.samples))
        if not any(sample.checked_share for sample in self.samples):
            raise ArgumentError(
                f"on {self.samples[0].description}, every result of {func.name} overflows, is NaN or depends on "
                "rounding, so nothing can be checked; give arguments that suit the program"
            )

    def _make_samples(self, arguments: Sequence[Any] | None, sizes: Mapping[str, int], seed: int) -> list[Sample]:
        if arguments is not None:
            return [self._sample("the given arguments", list(arguments))]
        spread = self._generate((Values.SPREAD, Values.POSITIVE), sizes, seed, turn=0)
        both = [spread, self._generate((Values.WHOLE,), sizes, seed, turn=1)]
        return [sample for sample in both if not sample.is_doubtful] or both

    def _with_observed_errors(self, sample: Sample) -> Sample:
        """For a sample whose bounds say nothing. Where rounding may decide a branch, nor does one run's error."""
        if sample.is_doubtful or not sample.expected or any(is_telling(x.values, x.tolerance) for x in sample.expected):
            return sample
        results = sample.fresh_arguments()
        build(spread_independent_loops(self.func))(*results)
        expected = [
            attrs.evolve(x, tolerance=np.minimum(x.tolerance, observed_tolerance(x.values, results[x.position])))
            for x in sample.expected
        ]
        if not any(is_telling(each.values, each.tolerance) for each in expected):
            return sample
        return attrs.evolve(sample, description=f"{sample.description} with estimated tolerances", expected=expected)

    def find_mismatch(self, call: Callable[..., object]) -> str | None:
        """What is wrong with a kernel of this program, or None if it is right on every sample."""
        for sample in self.samples:
            arguments = sample.fresh_arguments()
            try:
                call(*arguments)
            except DriverError:  # It says nothing of this kernel, and every later call would fail too.
                raise
            except KernelError as error:
                return f"on {sample.description}, the call failed: {error}"
            for output in sample.expected:
                if fault := _compare(self.func.params[output.position].name, arguments[output.position], output):
                    caveat = "; rounding can change this program's branches or addresses" if sample.is_doubtful else ""
                    return f"on {sample.description}, {fault}{caveat}"
        return None

    def _generate(self, kinds: Sequence[Values], sizes: Mapping[str, int], seed: int, turn: int) -> Sample:
        """The first sample on which the program runs and most results can be checked, or else the best one."""
        samples, failure = [], None
        for values in kinds:
            for description, arguments in self._candidates(values, sizes, seed, turn):
                try:
                    samples.append(self._sample(description, arguments))
                    break
                except KernelError as error:
                    failure = error
            if samples and samples[-1].checked_share > 0.9:
                break
        if not samples:
            raise ArgumentError(f"{self.func.name} fails on generated arguments, so give some that suit it: {failure}")
        return max(samples, key=lambda sample: sample.checked_share)

    def _candidates(
        self, values: Values, given: Mapping[str, int], seed: int, turn: int
    ) -> Iterator[tuple[str, list[Any]]]:
        for sizes in candidate_sizes(self.func, given, turn):
            description = ", ".join([values.value, *(f"{var.name}={size}" for var, size in sizes.items())])
            yield from zip(itertools.repeat(description), candidate_arguments(self.func, sizes, values, seed))

    def _sample(self, description: str, arguments: list[Any]) -> Sample:
        params = self.func.params
        sizes = bind_shapes(self.func, arguments)
        for param, argument in zip(params, arguments, strict=True):
            if isinstance(param, Buffer):
                for stride, step in zip(param.strides or (), compact_strides(argument.shape), strict=False):
                    if isinstance(stride, Var):
                        sizes.setdefault(stride, step)
        outputs = [position for position, param in enumerate(params) if param in self._written]
        wide = list(arguments)
        for position in outputs:
            wide[position] = np.array(arguments[position], self._program.params[position].dtype, order="C")
        bounds, doubts = [np.zeros(arguments[position].shape) for position in outputs], np.zeros(())
        steps = count_steps(self.func, arguments, self._step_limit)
        stores, limit = self._count_stores(arguments, sizes) + steps, 4 * steps + MAX_INTERPRETED_STORES
        counters = [new_counters(limit)] if self._has_while else []
        given_sizes = (sizes.get(var, 1) for var in size_variables(self.func))
        self._runner(stores)(*wide, *given_sizes, *bounds, doubts, *counters)
        if counters:
            steps_taken(counters[0], limit)
        expected = [
            Expected(position, wide[position], _tolerance(wide[position], bound))
            for position, bound in zip(outputs, bounds, strict=True)
        ]
        return Sample(description, arguments, expected, stores <= MAX_INTERPRETED_STORES, bool(doubts != 0))

    def _count_stores(self, arguments: Sequence[Any], sizes: Mapping[Var, Any]) -> int:
        """A loop whose bounds are read from data counts as long as the largest integer that they may come from."""
        known = {var: size for var, size in sizes.items() if not is_float(var.dtype)}
        sources = {source for source in find_bounding_sources(self.func) if not is_float(source.dtype)}
        given = (value for param, value in zip(self.func.params, arguments, strict=True) if param in sources)
        longest = max((int(np.max(value, initial=0)) for value in given), default=0)
        return max(count_work(self.func, known).stores, count_work(self.func, known, longest).stores)

    def _runner(self, stores: int) -> Callable[..., object]:
        if stores <= MAX_INTERPRETED_STORES:
            return functools.partial(interpret, self._program)
        is_large = stores >= _MIN_SPREAD_STORES
        if is_large not in self._kernels:
            self._kernels[is_large] = build(spread_independent_loops(self._program) if is_large else self._program)
        return self._kernels[is_large]


def _tolerance(values: Any, bound: Any) -> Any:
    """An exact infinity or NaN must be matched. One that comes out of rounded arithmetic is left open."""
    return np.where(np.isnan(bound) | (~np.isfinite(values) & (bound != 0)), np.inf, bound)


def _compare(name: str, actual: Any, expected: Expected) -> str | None:
    is_wrong = actual != expected.values
    if is_float(actual.dtype.name) and is_wrong.any():
        with np.errstate(all="ignore"):
            is_wrong &= ~(np.abs(actual - expected.values) <= expected.tolerance)
        is_wrong &= ~(np.isnan(actual) & np.isnan(expected.values))
    is_wrong &= np.isfinite(expected.tolerance)
    if not is_wrong.any():
        return None
    place = np.unravel_index(np.argmax(is_wrong), actual.shape)
    tolerance = float(expected.tolerance[place])
    return (
        f"{name}[{', '.join(map(str, place)) or '()'}] is {actual[place]}, but should be {expected.values[place]}"
        + (f" within {tolerance:.2g}" if tolerance else " exactly")
        + f" ({int(is_wrong.sum())} of {actual.size} elements are wrong)"
    )
