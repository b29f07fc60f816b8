"""What is tuned, and on which machine. Together they are the key under which times may be compared."""

from __future__ import annotations

import hashlib
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from loopwright.backends.targets.cpu import Target, find_obstacle, host_target
from loopwright.backends.targets.gpu import GpuTarget
from loopwright.backends.targets.host import system_of
from loopwright.backends.targets.parser import parse_target
from loopwright.ir.arith.size_equations import find_value
from loopwright.ir.errors import ArgumentError, KernelError
from loopwright.ir.expr import Var
from loopwright.ir.interpreter.arguments import bind_shapes
from loopwright.ir.stmt import IRModule, PrimFunc
from loopwright.ir.visit import free_variables
from loopwright.tuning.errors import TuningError, TuningWarning
from loopwright.tuning.timing_settings import TimingSettings


@attrs.frozen(eq=False)
class Task:
    """A program to make fast. Symbolic `sizes` are by name. Candidates run on `arguments` or on generated ones."""

    func: PrimFunc
    target: str
    sizes: Mapping[str, int] = attrs.field(factory=dict)
    arguments: Sequence[Any] | None = None
    timing: TimingSettings = attrs.field(factory=TimingSettings)

    @property
    def known_sizes(self) -> dict[Var, int]:
        return {var: self.sizes[var.name] for var in _shape_variables(self.func) if var.name in self.sizes}


@attrs.frozen
class Machine:
    """Where candidates run. Times are comparable only under one `name`. `target` is as that machine reads it."""

    name: str
    target: Target | GpuTarget


@attrs.frozen
class Workload:
    """The key of a database's records: a program's text, its sizes, a target and a machine.

    `name` is for people, and `extents` are those of all parameters in a row. `machine` also names any `timing` settings
    that are not the defaults, so that times from different settings never meet.
    """

    program: str = attrs.field(repr=False)
    sizes: tuple[tuple[str, int], ...]
    target: str
    machine: str
    name: str = attrs.field(eq=False)
    extents: tuple[int, ...] = attrs.field(eq=False)
    timing: TimingSettings = attrs.field(factory=TimingSettings, eq=False, repr=False)

    @classmethod
    def of(cls, task: Task, machine: str) -> Workload:
        func, known = task.func, task.known_sizes
        shapes = [[find_value(extent, known) or 0 for extent in param.shape] for param in func.params]
        name = f"{func.name}({', '.join('x'.join(map(str, shape)) or 'scalar' for shape in shapes)})"
        text = attrs.evolve(func, name="main").script()
        extents = tuple(extent for shape in shapes for extent in shape)
        sizes = tuple(sorted(task.sizes.items()))
        return cls(text, sizes, task.target, task.timing.qualify(machine), name, extents, task.timing)

    @property
    def family(self) -> str:
        """Shared by the programs that differ only in their numbers."""
        return digest(re.sub(r"\b\d+(\.\d*)?(e[-+]?\d+)?", "#", self.program))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def make_task(
    program: PrimFunc | IRModule,
    target: str = "llvm",
    sizes: Mapping[str, int] | None = None,
    arguments: Sequence[Any] | None = None,
    timing: TimingSettings | None = None,
) -> Task:
    """Check what a caller gave. Every symbolic size needs a value, from `sizes` or from the shapes of `arguments`."""
    from loopwright.backends.verification.inputs import candidate_sizes

    if isinstance(program, IRModule):
        program = next(iter(program.functions.values())) if len(program) == 1 else program["main"]
    if not isinstance(program, PrimFunc):
        hint = "; read text with lw.parse first" if isinstance(program, str) else ""
        raise ArgumentError(f"tuning takes a function or a module, but got {type(program).__name__}{hint}")
    if not isinstance(sizes, Mapping | None) or not isinstance(arguments, list | tuple | None):
        raise ArgumentError("sizes must be a dict by name, and arguments a list with one entry for each parameter")
    if sizes and arguments is not None:
        raise ArgumentError("give sizes or arguments, not both: the arguments' shapes are the sizes")
    if not isinstance(timing, TimingSettings | None):
        raise ArgumentError(f"timing must be a lw.tuning.TimingSettings, but is {type(timing).__name__}")
    timing = timing or TimingSettings()
    if isinstance(parse_target(target), GpuTarget) and (timing.threads or timing.cache == "cold"):
        raise ArgumentError(f'threads and a cold cache are timing settings for a CPU, but the target is "{target}"')
    symbolic = _shape_variables(program)
    if arguments is not None:
        bound = bind_shapes(program, arguments)
        sizes = {var.name: int(bound[var]) for var in symbolic}
    elif sizes:
        next(candidate_sizes(program, sizes))
    if missing := sorted(var.name for var in symbolic if var.name not in (sizes or {})):
        raise ArgumentError(
            f"the program has symbolic sizes, so say at which to time it: {', '.join(missing)};"
            f' give sizes={{"{missing[0]}": 1000}} or --size {missing[0]}=1000'
        )
    values = {name: int(size) for name, size in (sizes or {}).items()}
    return Task(program, str(parse_target(target)), values, arguments, timing)


def check_data(task: Task) -> None:
    """Ask for arguments if the time of a call depends on their values. It is for runners that make random ones."""
    from loopwright.backends.verification.data_dependence import check_random_timing

    if task.arguments is None:
        check_random_timing(task.func, task.known_sizes, category=TuningWarning)


def this_machine(target: str, threads: int | None = None) -> Machine:
    """The processor that runs kernels of `target` here, with the `threads` that they get: by default, all."""
    parsed, host, model = parse_target(target), host_target(), system_of().processor_model()
    if isinstance(parsed, GpuTarget):
        return Machine(f"simulator on {model}" if parsed.is_simulated else _gpu_model(target), parsed)
    if (obstacle := find_obstacle(parsed)) is not None:
        raise TuningError(f'kernels for "{target}" cannot be timed here: {obstacle}')
    features = zlib.crc32(" ".join(sorted(host.features)).encode())
    name = f"{model} ({host.cpu}, {features:08x}), {threads or host.cores} threads"
    return Machine(name, attrs.evolve(parsed, cores=threads) if threads else parsed)


def _gpu_model(target: str) -> str:
    from loopwright.backends.cuda.runtime.driver import load_driver

    try:
        return load_driver().device_name(0)
    except KernelError as error:
        raise TuningError(f'kernels for "{target}" cannot be timed here: {error}') from None


def _shape_variables(func: PrimFunc) -> set[Var]:
    return free_variables(*(extent for param in func.params for extent in param.shape))
