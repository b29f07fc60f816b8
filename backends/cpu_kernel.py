"""A function compiled for a CPU."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from loopwright.backends.abi import NestCall, Temporary
from loopwright.backends.binary import Binary, compile_function
from loopwright.backends.cache import compiler_version
from loopwright.backends.freezing.frozen_kernel import Freezer, FrozenKernel
from loopwright.backends.kernel import Kernel, check_seconds, complete_arguments, restore_function
from loopwright.backends.runtime.copy_warnings import CopyWarnings
from loopwright.backends.runtime.faults import with_index
from loopwright.backends.runtime.loaded import Loaded
from loopwright.backends.runtime.shortcuts import Shortcut, layout_key, remember
from loopwright.backends.runtime.signature import Array, Signature
from loopwright.backends.runtime.staging import Staged, pack_results
from loopwright.backends.targets.cpu import Target, find_obstacle, host_target, is_another_host, runnable_target
from loopwright.ir.errors import BuildError, KernelError
from loopwright.ir.expr import ZERO, Buffer, Load
from loopwright.ir.lazy import cached_property
from loopwright.ir.stmt import Block, PrimFunc, Store, sequence

if TYPE_CHECKING:
    from loopwright.backends.profiling.report import Report
    from loopwright.backends.profiling.timing import Timing


class CpuKernel(Kernel):
    """Machine code for one function."""

    target: Target

    def __init__(self, func: PrimFunc, target: Target, binary: Binary) -> None:
        self.func, self.target = func, target
        self._binary, self._signature = binary, Signature.of(func)
        self._loaded = None if find_obstacle(target) else Loaded(binary, self._signature)
        self._shortcuts: dict[object, Shortcut] = {}
        self._copy_warnings = CopyWarnings(self._signature)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        loaded = self._loaded
        if loaded is None:
            raise KernelError(f"{self._signature} cannot run here: {find_obstacle(self.target)}")
        status = -1 if named else loaded.enter(*arguments)
        if not status:
            return None
        try:
            if status > 0:
                raise loaded.failure(status)
            return self._call_slowly(loaded, arguments, named)
        except KernelError as error:
            raise self._with_index(error, arguments, named) from None

    @property
    def notes(self) -> tuple[str, ...]:
        return self._binary.generated.notes

    @property
    def temporaries(self) -> tuple[Temporary, ...]:
        return self._binary.generated.temporaries

    def source(self, kind: str = "ll") -> str:
        return self._binary.source(kind, self.target)

    def benchmark(self, *arguments: Any, seconds: float = 0.2) -> Timing:
        from loopwright.backends.profiling.timing import measure

        check_seconds(seconds)
        return measure(functools.partial(self.__call__, *self._complete(arguments)), seconds)

    def time_nests(self, *arguments: Any, seconds: float = 0.2) -> list[tuple[NestCall, float]]:
        """Each top-level nest in order, with the median of its seconds within whole calls on these arguments."""
        check_seconds(seconds)
        loaded, staged = self._stage(arguments)
        return loaded.time_nests(staged.slots(), seconds)

    @property
    def nests(self) -> tuple[NestCall, ...]:
        """The top-level nests, in order."""
        return self._binary.generated.nests

    def sample_nests(self, *arguments: Any, seconds: float, count: int) -> Array:
        """The seconds of the first `count` nests, a row for each sample. The others are not run."""
        loaded, staged = self._stage(arguments)
        return loaded.sample_nests(staged.slots(), seconds, count)

    def report(self, *arguments: Any, seconds: float = 0.2) -> Report:
        from loopwright.backends.profiling.report import Measured, make_report, trial_arguments

        check_seconds(seconds)
        complete = trial_arguments(self._signature, self, arguments, {})
        timing, given = self.benchmark(*complete, seconds=seconds), self._signature.assign(complete, {})
        staged, sizes = Staged(self._signature, given), self._signature.infer_sizes(given)
        assert self._loaded is not None  # Or else the benchmark would have failed.
        return make_report(Measured(self.func, self.target, self._loaded, staged.slots(), sizes, timing), seconds)

    def export(self, path: str | os.PathLike[str], *, name: str | None = None) -> Path:
        from loopwright.backends.export.library import export

        return export(self._signature, self._binary, self.target, path, name)

    def freeze(self, /, **constants: Any) -> Kernel:
        return self._freezer.freeze(constants)

    @cached_property
    def _freezer(self) -> Freezer:
        return make_freezer(self.func, self.target)

    def without_program(self) -> CpuKernel:
        """The same code, with a `func` that only says which parameters it writes. It pickles quickly, to be called."""
        written = [(x, (ZERO,) * len(x.shape)) for x in self.func.params if x in self._signature.outputs]
        stores = sequence(Store(x, at, Load(x, at)) for x, at in written if isinstance(x, Buffer))
        return _BareKernel(attrs.evolve(self.func, body=Block("root", (), (), stores)), self.target, self._binary)

    def __repr__(self) -> str:
        return f'<Kernel {self._signature} for "{self.target}">'

    def __reduce__(self) -> tuple[Any, ...]:
        fingerprint = _fingerprint(self._signature)
        return _restore, (self.func.script(), self.func.name, self.target, fingerprint, self._binary.to_bytes())

    def _complete(self, arguments: tuple[Any, ...]) -> list[Any]:
        """A value for each parameter. It takes a call only to allocate outputs, or to say why none can be made."""
        given = self._signature.assign(arguments, {})
        if len(given) == len(self.func.params) and self._loaded is not None:
            return list(given.values())
        return complete_arguments(self, given, arguments)

    def _stage(self, arguments: tuple[Any, ...]) -> tuple[Loaded, Staged]:
        staged = Staged(self._signature, self._signature.assign(self._complete(arguments), {}))
        assert self._loaded is not None  # Or else the call that completed the arguments would have failed.
        return self._loaded, staged

    def _with_index(self, error: KernelError, positional: Sequence[Any], named: Mapping[str, Any]) -> KernelError:
        return with_index(error, self.func, lambda: self._signature.assign(positional, named))

    def _call_slowly(self, loaded: Loaded, positional: tuple[Any, ...], named: Mapping[str, Any]) -> Any:
        key = None if named else layout_key(positional)
        if (shortcut := self._shortcuts.get(key)) and (results := shortcut.try_call(positional)):
            return pack_results(results)
        arguments = self._signature.assign(positional, named)
        if len(arguments) == len(self.func.params) and loaded.try_call(*arguments.values()):
            return None
        staged = Staged(self._signature, arguments)
        self._copy_warnings.note(staged.copied)
        loaded.run(staged.slots())
        if key is not None and staged.allocated and tuple(staged.allocated) == self.func.params[len(positional) :]:
            remember(self._shortcuts, key, Shortcut(loaded, self._signature, staged.allocated))
        return staged.finish()


class _BareKernel(CpuKernel):
    """Its `func` is not its program, so building that again would give a kernel that does nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_bare, super().__reduce__()[1]


class FrozenCpuKernel(FrozenKernel):
    """It goes straight to the compiled entry, and exports its arrays with its code."""

    _rest: CpuKernel

    def __init__(self, func: PrimFunc, rest: CpuKernel, arrays: Sequence[Array]) -> None:
        super().__init__(func, rest, arrays)
        self._enter = None if rest._loaded is None else functools.partial(rest._loaded.enter, *arrays)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        enter = self._enter
        status = -1 if named or enter is None else enter(*arguments)
        if not status:
            return None
        if status > 0 and self._rest._loaded is not None:
            raise self._rest._with_index(self._rest._loaded.failure(status), (*self._arrays, *arguments), named)
        return self._rest(*self._arrays, *arguments, **named)

    @property
    def nests(self) -> tuple[NestCall, ...]:
        return self._rest.nests

    def sample_nests(self, *arguments: Any, seconds: float, count: int) -> Array:
        return self._rest.sample_nests(*self._arrays, *arguments, seconds=seconds, count=count)

    def export(self, path: str | os.PathLike[str], *, name: str | None = None) -> Path:
        from loopwright.backends.export.library import export

        return export(self._rest._signature, self._rest._binary, self._rest.target, path, name, self._arrays)


def make_freezer(func: PrimFunc, target: Target) -> Freezer:
    """The constant stages run on this machine, even if the kernel is only to be exported for another."""

    def builder(machine: Target) -> Callable[[PrimFunc], Kernel]:
        return lambda half: CpuKernel(half, machine, compile_function(half, machine))

    return Freezer(func, builder(runnable_target(target)), builder(target), FrozenCpuKernel)


def _fingerprint(signature: Signature) -> tuple[str, ...]:
    """What stored code depends on besides its program and target: the compiler, and the order of the slots."""
    return compiler_version(), *(var.name for var in signature.sizes)


def _fits(func: PrimFunc, target: Target, fingerprint: tuple[str, ...]) -> bool:
    """Whether stored code can run in this process as it is."""
    return not is_another_host(target) and fingerprint == _fingerprint(Signature.of(func))


def _restore(script: str, name: str, target: Target, fingerprint: tuple[str, ...], data: bytes) -> Kernel:
    """Unpickle a kernel. It is built again if another release made it, or if it was for the host of another machine."""
    func = restore_function(script, name)
    if _fits(func, target, fingerprint):
        return CpuKernel(func, target, Binary.from_bytes(data))
    target = host_target() if is_another_host(target) else target
    return CpuKernel(func, target, compile_function(func, target))


def _restore_bare(script: str, name: str, target: Target, fingerprint: tuple[str, ...], data: bytes) -> Kernel:
    func = restore_function(script, name)
    if not _fits(func, target, fingerprint):
        cause = f"the code of {name} comes from a process with another CPU, or another version of loopwright"
        raise BuildError(f"{cause}; if loopwright was changed meanwhile, start again")
    return _BareKernel(func, target, Binary.from_bytes(data))
