"""A function compiled for a GPU, or for the simulator of one."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from loopwright.backends.abi import Temporary
from loopwright.backends.cuda.emit.launches import Listed, list_launches
from loopwright.backends.cuda.emit.ptx import compile_ptx, emit_nvptx
from loopwright.backends.cuda.pipeline import Lowered, lower_for_gpu
from loopwright.backends.cuda.runtime.call import Call
from loopwright.backends.cuda.runtime.dlpack import DeviceArray, DeviceView, find_gpu, share
from loopwright.backends.cuda.runtime.driver import Gpu, load_driver
from loopwright.backends.cuda.simulator.device import Simulator
from loopwright.backends.freezing.frozen_kernel import Freezer, FrozenKernel
from loopwright.backends.kernel import Kernel, check_seconds, restore_function
from loopwright.backends.profiling.timing import Timing
from loopwright.backends.runtime.copy_warnings import CopyWarnings
from loopwright.backends.runtime.faults import with_index
from loopwright.backends.runtime.signature import Signature, prepare_output
from loopwright.backends.targets.gpu import GpuTarget
from loopwright.ir.errors import ArgumentError, BuildError, KernelError, brief
from loopwright.ir.lazy import cached_property
from loopwright.ir.stmt import PrimFunc

if TYPE_CHECKING:
    from loopwright.backends.profiling.report import Report


@attrs.define
class _Code:
    """The PTX of the launches, compiled when it is first asked for."""

    launches: Sequence[Listed]
    lowered: Lowered
    architecture: str
    _texts: dict[bool, str] = attrs.field(factory=dict)

    def ptx(self, is_aligned: bool = True) -> str:
        if is_aligned not in self._texts:
            text = emit_nvptx(self.launches, self.lowered, self.architecture, is_aligned)
            self._texts[is_aligned] = compile_ptx(text, self.architecture)
        return self._texts[is_aligned]


class GpuKernel(Kernel):
    """It is called as a CPU kernel is. NumPy arrays are copied to the GPU and back, and device arrays are not."""

    target: GpuTarget

    def __init__(self, func: PrimFunc, target: GpuTarget) -> None:
        self.func, self.target, self._signature = func, target, Signature.of(func)
        self._copy_warnings = CopyWarnings(self._signature)
        self._lowered = lowered = lower_for_gpu(func)
        launches, self._errors = list_launches(lowered)
        self._code = _Code(launches, lowered, target.architecture)
        self._device: Simulator | Gpu
        if target.is_simulated:
            self._device = Simulator(launches, lowered)
        else:
            self._device = Gpu(launches, lowered, self._code.ptx, can_fail=bool(self._errors))
            self._code.ptx()

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        call = self._stage(arguments, named)
        self._run(call)
        return call.finish()

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._lowered.notes))

    @property
    def temporaries(self) -> tuple[Temporary, ...]:
        return tuple(dict.fromkeys(self._lowered.temporaries))

    def source(self, kind: str = "ll") -> str:
        """The kernel as LLVM IR for NVPTX ("ll"), or as PTX ("ptx" or "asm")."""
        if kind == "ll":
            return emit_nvptx(self._code.launches, self._lowered, self.target.architecture)
        if kind in ("ptx", "asm"):
            return self._code.ptx()
        raise ArgumentError(f'a kernel for "{self.target}" has the sources "ll" and "ptx", but not {brief(kind)}')

    def benchmark(self, *arguments: Any, seconds: float = 0.2) -> Timing:
        """Time the launches with events, without the copies. For "cuda-sim" this is only the simulator's own time."""
        check_seconds(seconds)
        call = self._stage(arguments, {})
        self._run(call)
        call.finish()
        return self._device.time(call, seconds)

    def report(self, *arguments: Any, seconds: float = 0.2) -> Report:
        raise BuildError(f'a report compares with a CPU\'s peaks; for "{self.target}" use benchmark and source("ptx")')

    def export(self, path: str | os.PathLike[str], *, name: str | None = None) -> Path:
        raise BuildError(
            f'only a kernel for a CPU exports to C; for "{self.target}", write its source("ptx") to a file'
        )

    def freeze(self, /, **constants: Any) -> Kernel:
        return self._freezer.freeze(constants)

    @cached_property
    def _freezer(self) -> Freezer:
        make = functools.partial(GpuKernel, target=self.target)
        return Freezer(self.func, make, make, FrozenKernel)

    def __repr__(self) -> str:
        return f'<Kernel {self._signature} for "{self.target}">'

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.func.script(), self.func.name, self.target)

    def _stage(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Call:
        on_gpus = [(x, gpu) for x in (*positional, *named.values()) if (gpu := find_gpu(x)) is not None]
        devices = sorted({gpu for _, gpu in on_gpus})
        if devices and self.target.is_simulated:
            raise ArgumentError('"cuda-sim" runs on the host, so it takes no device arrays; build for "cuda"')
        if len(devices) > 1:
            raise ArgumentError(f"the arrays lie on the GPUs {devices}; move them to one")
        found: dict[int, DeviceArray] = {}
        for value, gpu in on_gpus:
            with load_driver().on(gpu):
                found[id(value)] = share(value, gpu)

        def stand_in(value: Any) -> Any:
            return found[id(value)].stand_in if id(value) in found else value

        given = self._signature.assign(list(map(stand_in, positional)), {k: stand_in(v) for k, v in named.items()})
        arrays = {id(array.stand_in): array for array in found.values()}
        if arrays.keys() - set(map(id, given.values())):
            raise ArgumentError(f"{self._signature} takes its scalars as numbers, and not as device arrays")
        for output in self._signature.outputs:
            if (array := arrays.get(id(given.get(output)))) is not None:
                prepare_output(output, array.owner)
        arguments = {param: arrays[id(x)].view if id(x) in arrays else x for param, x in given.items()}
        call = Call(self._lowered, self._signature, arguments, max(devices, default=0))
        self._copy_warnings.note(call.copied)
        return call

    def _run(self, call: Call) -> None:
        if status := self._device.run(call):
            error = KernelError(self._errors[status - 1])
            is_on_host = not any(isinstance(value, DeviceView) for value in call.arguments.values())
            raise with_index(error, self.func, lambda: call.arguments) if is_on_host else error


def _restore(script: str, name: str, target: GpuTarget) -> GpuKernel:
    return GpuKernel(restore_function(script, name), target)
