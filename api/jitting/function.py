"""`jit`: a function that compiles itself for the shapes and strides of the arrays that it meets."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import attrs
import numpy as np

from loopwright.backends import cache
from loopwright.backends.abi import Temporary
from loopwright.backends.binary import Binary, compile_function
from loopwright.backends.freezing.arrays import own_copy, signature_of, take_constants
from loopwright.backends.freezing.frozen_kernel import refreeze
from loopwright.backends.kernel import Kernel, check_seconds, complete_arguments, restore_function
from loopwright.backends.runtime import staging
from loopwright.backends.runtime.copy_warnings import CopyWarnings
from loopwright.backends.runtime.faults import with_index
from loopwright.backends.runtime.loaded import Loaded
from loopwright.backends.runtime.shortcuts import Shortcut, layout_key, remember
from loopwright.backends.runtime.signature import Array, Signature
from loopwright.backends.targets.cpu import Target, host_target
from loopwright.ir.analysis.constants import find_constant_part
from loopwright.ir.errors import ArgumentError, BuildError, KernelError, TraceError
from loopwright.ir.expr import Buffer, Const, Var, find_constant, integer
from loopwright.ir.lazy import cached_property
from loopwright.ir.stmt import IRModule, PrimFunc
from loopwright.ir.strides import compact_strides
from loopwright.ir.transform.specialize import fix
from loopwright.jitting.arguments import Call, CallForm, fixed_variables, infer_sizes, number_as_array
from loopwright.jitting.frozen import FrozenArrays
from loopwright.tuning.errors import TuningWarning

if TYPE_CHECKING:
    from loopwright.backends.profiling.report import Report
    from loopwright.backends.profiling.timing import Timing
    from loopwright.schedule.schedule import Schedule
    from loopwright.tuning.auto.order_free import OrderFreeNest
    from loopwright.tuning.search.trials import Trial

#: Stands in for an input that is the output itself, which the kernel reads through the output's address.
_UNUSED = np.zeros((), "bool")
_Made = TypeVar("_Made")


class JitFunction(Kernel):
    """What `jit` returns: a kernel whose inputs broadcast as in NumPy.

    It has code for each form of arguments that it has met. `notes`, `temporaries` and `source` describe the code that
    the latest call ran.
    """

    def __init__(self, func: PrimFunc, database: str | None = None, frozen: Mapping[int, Array] | None = None) -> None:
        self.func, self._database = func, database
        self._frozen = None if frozen is None else FrozenArrays(frozen)
        #: The parameters that a call passes.
        self._passed = tuple(param for at, param in enumerate(func.params) if at not in (frozen or ()))
        self._signature = attrs.evolve(Signature.of(func), is_specialized=True)
        self._fixed = fixed_variables(self._signature)
        self._variants: dict[CallForm, Loaded] = {}
        self._copy_warnings = CopyWarnings(self._signature)
        self._shortcuts: dict[object, Shortcut] = {}
        self._in_place: dict[object, tuple[Loaded, tuple[tuple[int, int], ...]]] = {}
        #: The code that the latest call ran, which is in `_latest` if that call's arguments needed no preparing.
        self._latest: Loaded | None = None
        self._latest_prepared: Loaded | None = None

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        try:
            if named:
                return self._call_slowly(arguments, named, None)
            latest = self._latest
            if latest is not None and (status := latest.enter(*arguments)) >= 0:
                if status:
                    raise latest.failure(status)
                return None
            key = layout_key(arguments)
            if (shortcut := self._shortcuts.get(key)) and (results := shortcut.try_call(arguments)) is not None:
                self._latest = shortcut.loaded
                return staging.pack_results(results)
            if key in self._in_place and self._try_in_place(arguments, key):
                return None
            return self._call_slowly(arguments, named, key)
        except KernelError as error:
            raise with_index(error, self.func, lambda: self._stretched(arguments, named)) from None

    @cached_property
    def target(self) -> Target:  # type: ignore[override]
        return host_target()

    @property
    def notes(self) -> tuple[str, ...]:
        return self._latest_binary().generated.notes

    @property
    def temporaries(self) -> tuple[Temporary, ...]:
        return self._latest_binary().generated.temporaries

    def source(self, kind: str = "ll") -> str:
        return self._latest_binary().source(kind, self.target)

    def benchmark(self, *arguments: Any, seconds: float = 0.2) -> Timing:
        from loopwright.backends.profiling.timing import measure

        check_seconds(seconds)
        complete = complete_arguments(self, self._assign(arguments, {}), arguments)
        return measure(functools.partial(self.__call__, *self._without_frozen(complete)), seconds)

    def report(self, *arguments: Any, seconds: float = 0.2) -> Report:
        from loopwright.backends.profiling.report import Measured, make_report, trial_arguments

        check_seconds(seconds)
        stretched = self._prepare(arguments, {}).broadcast() if arguments else ()
        fixed = {} if self._frozen is None else _sizes_of_constants(self.func, self._frozen.arrays)
        frozen = [param.name for param in self.func.params if param not in self._passed]
        complete = trial_arguments(
            self._signature, lambda *every: self(*self._without_frozen(every)), stretched, fixed, frozen
        )
        passed = self._without_frozen(complete)
        timing, call = self.benchmark(*passed, seconds=seconds), self._prepare(passed, {})
        func = self._prefer_tuned(call.layout, self._scheduled)
        func = func if self._frozen is None else self._frozen.split(func).rest
        slots = [staging.encode_slot(param, call.ready[param]) for param in self._passed]
        scalars = zip(func.params[len(func.params) - len(passed) :], passed, strict=True)
        sizes = {var: value for var, value in scalars if isinstance(var, Var) and isinstance(value, int)}
        return make_report(Measured(func, self.target, self._variant(call.layout), slots, sizes, timing), seconds)

    def export(self, path: str | os.PathLike[str], *, name: str | None = None) -> Path:
        raise BuildError("a jit function compiles as it is called, so it cannot be exported; export lw.build's kernel")

    def freeze(self, /, **constants: Any) -> Kernel:
        """See `Kernel.freeze`. It keeps a copy of the constants, to pack them for each new form of the arguments."""
        if self._frozen is not None:
            return refreeze(self, constants)
        arrays = {self.func.params.index(param): x for param, x in take_constants(self.func, constants).items()}
        _sizes_of_constants(self.func, arrays)
        return _freeze(self.func, self._database, arrays)

    def schedule(self, /, *arguments: Any, **named: Any) -> Schedule:
        """The schedule that a call with these arguments runs, of the program as restated for their memory."""
        return self._prefer_tuned(self._prepare(arguments, named).layout, self._schedule)

    def __repr__(self) -> str:
        return f"<jit {self._passed_signature} with {len(self._variants)} kernel{'s' * (len(self._variants) != 1)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._frozen is not None:
            return _restore_frozen, (self.func.script(), self.func.name, self._database, self._frozen.arrays)
        return _restore, (self.func.script(), self.func.name, self._database)

    @cached_property
    def _nest(self) -> OrderFreeNest | None:
        from loopwright.tuning.auto.order_free import find_nest

        return find_nest(self.func)

    def _latest_binary(self) -> Binary:
        if (loaded := self._latest or self._latest_prepared) is None:
            raise ArgumentError(f"{self._signature} has no code until it is called")
        return loaded.binary

    def _prepare(self, positional: Sequence[object], named: Mapping[str, object]) -> Call:
        return Call(self._signature, self._nest, self._assign(positional, named))

    def _assign(self, positional: Sequence[object], named: Mapping[str, object]) -> dict[Buffer | Var, Any]:
        if self._frozen is None:
            return self._signature.assign(positional, named, number_as_array)
        given = self._passed_signature.assign(positional, named, number_as_array)
        given |= {self.func.params[position]: array for position, array in self._frozen.arrays.items()}
        return {param: given[param] for param in self.func.params if param in given}

    def _stretched(self, positional: Sequence[object], named: Mapping[str, object]) -> dict[Buffer | Var, Any]:
        """The given arguments, with the inputs broadcast to their declared shapes."""
        given, values = self._assign(positional, named), self._prepare(positional, named).broadcast()
        inputs = {p: x for p, x in zip(self.func.params, values, strict=True) if p not in self._signature.outputs}
        return given | inputs

    def _without_frozen(self, values: Sequence[Any]) -> list[Any]:
        return [value for param, value in zip(self.func.params, values, strict=True) if param in self._passed]

    @cached_property
    def _passed_signature(self) -> Signature:
        return attrs.evolve(self._signature, params=self._passed)

    def _try_in_place(self, arguments: Sequence[object], key: object) -> bool:
        loaded, aliases = self._in_place.get(key, (None, ()))
        passed = list(arguments)
        for source, output in aliases:
            if arguments[source] is not arguments[output]:
                return False
            passed[source] = _UNUSED
        self._latest, self._latest_prepared = None, loaded
        return loaded is not None and loaded.try_call(*passed)

    def _call_slowly(self, positional: Sequence[object], named: Mapping[str, object], key: object) -> Any:
        call, params = self._prepare(positional, named), self._passed
        self._copy_warnings.note(call.copied)
        loaded = self._variant(call.layout)
        self._latest, self._latest_prepared = None, loaded
        loaded.run([staging.encode_slot(param, call.ready[param]) for param in params])
        if key is not None and tuple(call.allocated) == params[len(positional) :] and not call.copied:
            if call.layout.aliases:
                pairs = ([params.index(self.func.params[at]) for at in pair] for pair in call.layout.aliases)
                remember(self._in_place, key, (loaded, tuple((source, output) for source, output in pairs)))
            else:
                self._latest = remember(self._shortcuts, key, Shortcut(loaded, self._signature, call.allocated)).loaded
        return call.finish()

    def _variant(self, layout: CallForm) -> Loaded:
        return self._variants.get(layout) or remember(self._variants, layout, self._load(layout))

    def _scheduled(self, layout: CallForm, tuned: Trial | None) -> PrimFunc:
        """Fixed scalars keep their places, unused, so that the slots are the original parameters."""
        (func,) = self._schedule(layout, tuned).mod.functions.values()
        func = fix(func, self._constants(layout), {}) if tuned else func
        own = iter(func.params)
        params = [Var(p.name, p.dtype) if p in self._fixed else next(own) for p in self.func.params]
        return attrs.evolve(func, params=tuple(params))

    def _load(self, layout: CallForm) -> Loaded:
        return self._prefer_tuned(layout, self._load_scheduled)

    def _prefer_tuned(self, layout: CallForm, make: Callable[[CallForm, Trial | None], _Made]) -> _Made:
        """What `make` gives with the tuned trace, if there is one and it replays, and otherwise without."""
        if (tuned := self._find_tuned(layout)) is not None:
            try:
                return make(layout, tuned)
            except TraceError as error:
                message = f"the tuned schedule of {self._signature} in {self._database} does not replay for these"
                warnings.warn(f"{message} arguments, so an automatic one is used: {error}", TuningWarning, stacklevel=2)
        return make(layout, None)

    def _load_scheduled(self, layout: CallForm, tuned: Trial | None) -> Loaded:
        target, scheduled = host_target(), functools.partial(self._scheduled, layout, tuned)
        if self._frozen is not None:
            return self._frozen.load(scheduled(), self._exact_signature(layout))
        key = (cache.compiler_version(), repr(target), *sorted(target.features), self.func.script(), repr(layout))
        data = cache.fetch(
            (*key, tuned.trace) if tuned else key, lambda: compile_function(scheduled(), target).to_bytes()
        )
        return Loaded(Binary.from_bytes(data), self._exact_signature(layout))

    def _constants(self, layout: CallForm) -> dict[Var, Const]:
        return {var: Const(size, _widened(var, size)) for var, size in zip(self._fixed, layout.sizes, strict=True)}

    def _find_tuned(self, layout: CallForm) -> Trial | None:
        """A search timed its candidates on whole, compact arrays, so its winner serves only those."""
        if self._database is None or layout.aliases:
            return None
        from loopwright.tuning.records.lookup import find_tuned

        constants = self._constants(layout)
        shapes = [tuple(map(find_constant, param.shape)) for param in fix(self.func, constants, {}).params]
        arrays = [(shape, steps) for shape, steps in zip(layout.shapes, layout.strides, strict=True) if steps]
        is_whole = [shape for shape, _ in arrays] == [shape for shape in shapes if shape]
        is_compact = is_whole and all(
            n == 1 or a == b
            for shape, steps in arrays
            for n, a, b in zip(shape, steps, compact_strides(shape), strict=True)
        )
        return find_tuned(self._database, self.func, constants) if is_compact else None

    def _schedule(self, layout: CallForm, tuned: Trial | None) -> Schedule:
        from loopwright.tuning.auto.specialized import schedule_for_layout

        params, constants = self.func.params, self._constants(layout)
        if tuned is not None:
            try:
                return tuned.replay(fix(self.func, constants, {}), adapt=True)
            except TraceError:  # A step such as `version` names a size, so it needs the program that still has it.
                return tuned.replay(self.func)
        steps = {p: s for p, s in zip(params, layout.strides, strict=True) if isinstance(p, Buffer)}
        buffers = dict(zip(map(params.index, steps), steps, strict=True))
        aliases = {buffers[source]: buffers[output] for source, output in layout.aliases}
        return schedule_for_layout(self.func, self._nest, constants, steps, aliases, host_target())

    def _exact_signature(self, layout: CallForm) -> Signature:
        """A signature that admits just the arguments of this layout, for the compiled entry to check."""
        params: list[Buffer | Var] = []
        for position, param in enumerate(self.func.params):
            shape, steps = layout.shapes[position], layout.strides[position]
            if position in dict(layout.aliases):
                param = Buffer(param.name, (), _UNUSED.dtype.name)
            elif isinstance(param, Buffer):
                own = tuple(map(integer, steps[len(steps) - len(shape) :]))
                param = Buffer(param.name, tuple(map(integer, shape)), param.dtype, strides=own)
            params.append(param)
        pairs = zip(self.func.params, params, strict=True)
        outputs = frozenset(new for old, new in pairs if isinstance(new, Buffer) and old in self._signature.outputs)
        pinned = dict(zip(self._fixed, layout.sizes, strict=True))
        return Signature(self.func, tuple(params), (), outputs, frozenset(), pinned)


def jit(func: PrimFunc | IRModule, database: str | os.PathLike[str] | None = None) -> JitFunction:
    """A callable that specializes `func` on its arguments' shapes and strides, schedules it, builds it and caches it.

    Views need no copy, and inputs broadcast as in NumPy. Use it as a decorator above `@T.prim_func`, too. The schedule
    is the best that `tune` left in `database` for these sizes on this machine, and otherwise an automatic one.
    """
    if isinstance(func, IRModule):
        func = next(iter(func.functions.values())) if len(func) == 1 else func["main"]
    if not isinstance(func, PrimFunc):
        hint = "; a schedule is compiled with lw.build" if hasattr(func, "mod") else ""
        hint = "; put @T.prim_func under @lw.jit" if callable(func) else hint
        raise ArgumentError(f"jit takes a program, such as lw.parse gives, but got {type(func).__name__}{hint}")
    if not isinstance(database, str | os.PathLike | None):
        raise ArgumentError(f"a database is given by its path, not by {type(database).__name__}")
    return JitFunction(func, None if database is None else os.path.abspath(database))


def _widened(var: Var, size: int) -> str:
    return var.dtype if -(2**31) <= size < 2**31 else "int64"


def _sizes_of_constants(func: PrimFunc, arrays: Mapping[int, Array]) -> dict[str, int]:
    """The sizes that constants at these positions give. Raises `ArgumentError` if their shapes do not fit."""
    sized = find_constant_part(func).params
    given = {func.params[at]: array for at, array in arrays.items() if func.params[at] in sized}
    return {var.name: size for var, size in infer_sizes(signature_of(func, sized), given).items()}


def _freeze(func: PrimFunc, database: str | None, arrays: Mapping[int, Array]) -> JitFunction:
    copies = {at: own_copy(Buffer(func.params[at].name, (), func.params[at].dtype), x) for at, x in arrays.items()}
    return JitFunction(func, database, copies)


def _restore_frozen(script: str, name: str, database: str | None, arrays: Mapping[int, Array]) -> JitFunction:
    return _freeze(restore_function(script, name), database, arrays)


@functools.lru_cache(maxsize=64)
def _restore(script: str, name: str, database: str | None) -> JitFunction:
    return JitFunction(restore_function(script, name), database)
