"""A compiled model, which is called as any kernel is."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from loopwright.backends.cache import compiler_version
from loopwright.backends.cpu_kernel import CpuKernel, FrozenCpuKernel
from loopwright.backends.freezing.arrays import own_copy
from loopwright.backends.kernel import restore_function
from loopwright.backends.runtime.signature import Array, Signature
from loopwright.backends.targets.cpu import Target, host_target, is_another_host
from loopwright.ir.arith.size_equations import find_value
from loopwright.ir.dtypes import is_float
from loopwright.ir.errors import KernelError
from loopwright.ir.expr import Buffer
from loopwright.ir.garbage import collecting_rarely
from loopwright.ir.stmt import PrimFunc
from loopwright.ir.visit import size_variables
from loopwright.models.model import Model
from loopwright.models.runtime.compiling import Piece, compile_task
from loopwright.models.runtime.linking import link, link_with_text
from loopwright.models.runtime.lookups import Lookup, find_bad_index, find_lookups
from loopwright.models.runtime.report import ModelReport, time_by_task
from loopwright.models.runtime.weights import pack_weights
from loopwright.models.runtime.wiring import Wiring, declare, wire
from loopwright.trace.trace import Trace


@attrs.frozen
class Facts:
    """What a kernel remembers of its model. `likely` has its sizes in order, and `tasks` a summary of each."""

    likely: tuple[int, ...]
    lookups: tuple[Lookup, ...]
    tasks: Mapping[str, str]


class ModelKernel(FrozenCpuKernel):
    """It takes the model's inputs by position or by name, and returns its output, or a tuple of several.

    It holds the packed weights, and nothing else of the model. `func` only declares the parameters.
    """

    def __init__(self, whole: PrimFunc, target: Target, wiring: Wiring, weights: Array, facts: Facts) -> None:
        self._wiring, self._facts = wiring, facts
        func = attrs.evolve(whole, params=whole.params[1:], attributes={})
        super().__init__(func, CpuKernel(whole, target, link(wiring)), [weights])

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        try:
            return super().__call__(*arguments, **named)
        except KernelError as error:
            given = Signature.of(self.func).assign(arguments, named)
            found = find_bad_index(self._facts.lookups, {param.name: array for param, array in given.items()})
            raise (error if found is None else KernelError(found)) from None

    def example_inputs(self, seed: int = 0) -> list[Array]:
        """Inputs of the likely sizes: random floats, random indices for a table, and ones for other integers."""
        sizes = dict(zip(size_variables(self.func), self._facts.likely, strict=True))
        random, outputs = np.random.default_rng(seed), Signature.of(self.func).outputs

        def example(param: Any) -> Array:
            shape = [find_value(extent, sizes) or 0 for extent in param.shape]
            rows = [each.rows for each in self._facts.lookups if each.source == param.name]
            if is_float(param.dtype):
                return np.asarray(random.standard_normal(shape), param.dtype)
            return np.asarray(random.integers(0, min(rows), shape) if rows else np.ones(shape), param.dtype)

        return [example(param) for param in self.func.params if param not in outputs]

    def benchmark(self, *arguments: Any, seconds: float = 0.2) -> Any:
        """Time calls on these inputs, or else on the `example_inputs`."""
        return super().benchmark(*self._tried(arguments), seconds=seconds)

    def report(self, *arguments: Any, seconds: float = 0.2) -> ModelReport:  # type: ignore[override]
        """The time of each task within whole calls on these inputs, or else on the `example_inputs`."""
        given = self._tried(arguments)
        nests = self._rest.time_nests(*self._arrays, *given, seconds=seconds)
        tasks = time_by_task(nests, [call.title for call in self._wiring.calls], self._facts.tasks)
        return ModelReport(self.benchmark(*given, seconds=seconds), tasks, self.frozen_bytes, self.notes)

    def source(self, kind: str = "ll") -> str:
        return link_with_text(self._wiring, self._rest.target).source(kind, self._rest.target)

    def export(self, path: str | os.PathLike[str], *, name: str | None = None) -> Path:
        from loopwright.backends.export.library import export

        whole, target = self._rest.func, self._rest.target
        return export(Signature.of(whole), link_with_text(self._wiring, target), target, path, name, self._arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        whole, parts = self._rest.func, (self.target, self._wiring, self._arrays[0], self._facts)
        return _restore, (compiler_version(), whole.script(), whole.name, *parts)

    def _tried(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """A first call says what is wrong with the inputs, in the model's terms."""
        self(*(given := arguments or self.example_inputs()))
        return given


@collecting_rarely()
def build_model(model: Model, target: Target, traces: Mapping[str, Trace]) -> ModelKernel:
    """A task that has none of the `traces` gets an automatic schedule."""
    codes = {task: compile_task(task, target, traces.get(task.name)) for task in model.tasks}
    weights = pack_weights(model.uses, codes)
    whole = declare(model, weights)
    likely = tuple(model.sizes[x.name] for x in size_variables(whole))
    facts = Facts(likely, tuple(find_lookups(model.graph)), {task.name: task.summary for task in codes})
    return ModelKernel(whole, target, wire(model, whole, codes, weights, target), weights.memory, facts)


def _restore(
    version: str, script: str, name: str, target: Target, wiring: Wiring, weights: Array, facts: Facts
) -> ModelKernel:
    """The pieces are compiled again if another release made them, or if they were for the host of another machine."""
    whole = restore_function(script, name)
    is_foreign = is_another_host(target)
    target = host_target() if is_foreign else target
    if is_foreign or version != compiler_version():
        pieces = (Piece.of(restore_function(piece.text, "main"), target) for piece in wiring.pieces)
        wiring = attrs.evolve(wiring, pieces=tuple(pieces))
    memory = Buffer("weights", (), "uint8")
    return ModelKernel(whole, target, wiring, own_copy(memory, weights), facts)
