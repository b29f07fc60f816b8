"""The order of the lowering passes for a GPU: from a function to its launches.

Up to `normalize_bound_loops` every pass keeps a serial program, and most are the CPU's. Then each nest is mapped to
threads.
"""

from __future__ import annotations

import math
from collections import Counter

import attrs

from loopwright.backends.abi import Temporary
from loopwright.backends.cuda.crossings import Crossings
from loopwright.backends.cuda.mapping import map_threads
from loopwright.backends.cuda.nodes import LaunchNest, allocations_under, define_once
from loopwright.backends.cuda.passes.check_bindings import check_bindings, check_something_is_bound, title_of
from loopwright.backends.cuda.passes.choose_storage import StorageChooser
from loopwright.backends.cuda.passes.fetch_ahead import fetch_ahead
from loopwright.backends.cuda.passes.normalize_bound_loops import normalize_bound_loops
from loopwright.backends.cuda.passes.per_thread import launch_extents, per_thread
from loopwright.backends.cuda.passes.place_barriers import place_barriers
from loopwright.backends.cuda.passes.sink_virtual_threads import sink_virtual_threads
from loopwright.backends.cuda.passes.split_reductions import split_reductions
from loopwright.backends.cuda.passes.unroll_thread_loops import unroll_thread_loops
from loopwright.backends.lowering.nodes import Allocate, Program, VectorUnit, is_nothing, written_buffers
from loopwright.backends.lowering.passes.add_empty_inits import add_empty_inits
from loopwright.backends.lowering.passes.check_bounds import check_bounds
from loopwright.backends.lowering.passes.check_concurrency import check_concurrency
from loopwright.backends.lowering.passes.flatten import flatten, size_factors
from loopwright.backends.lowering.passes.hoist_inits import hoist_inits
from loopwright.backends.lowering.passes.pin_rounding import pin_rounding
from loopwright.backends.lowering.passes.place_allocations import place_allocations
from loopwright.backends.lowering.passes.remove_blocks import remove_blocks
from loopwright.backends.lowering.passes.resolve_guards import resolve_guards
from loopwright.backends.lowering.passes.shrink_allocations import shrink_allocations
from loopwright.backends.lowering.passes.unroll import unroll
from loopwright.backends.lowering.pipeline import run_passes
from loopwright.backends.nests.split import KernelNest, SplitFunction, split_function
from loopwright.backends.targets.gpu import AXES, SHARED_BYTES, VECTOR_BYTES, find_excess
from loopwright.ir.arith.index import Index, constant
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.arith.size_equations import find_value
from loopwright.ir.dtypes import size_in_bytes
from loopwright.ir.errors import BuildError
from loopwright.ir.expr import Buffer, Expr, Var
from loopwright.ir.stmt import PrimFunc, Stmt, sequence, statements
from loopwright.ir.visit import loads_in, own_expressions, size_variables, walk

_UNIT = VectorUnit(VECTOR_BYTES, 64, None)
#: A GPU's code has scalars only, so a register tile takes more instructions than on a CPU.
_LARGEST_UNROLLED_SIZE = 16384


@attrs.frozen
class Storage:
    """A temporary in "shared" or "device" memory. Its number of elements is the product of `factors`."""

    name: str
    dtype: str
    factors: tuple[Expr, ...]
    where: str
    is_zeroed: bool = False

    def find_bytes(self, sizes: dict[Var, int]) -> int | None:
        counts = [count for factor in self.factors if (count := find_value(factor, sizes)) is not None]
        elements = math.prod(max(count, 0) for count in counts)
        return elements * size_in_bytes(self.dtype) if len(counts) == len(self.factors) else None


@attrs.frozen
class Launch:
    """What each thread runs, for `extents` positions along `AXES`. `slots` numbers the buffers and variables given."""

    title: str
    extents: tuple[Index, ...]
    program: Program
    slots: dict[Buffer | Var, int]


@attrs.define
class Lowered:
    """The slots are those of a CPU kernel, then the word that a failed check sets, then one for each of `storage`."""

    func: PrimFunc
    status_slot: int
    launches: list[Launch] = attrs.field(factory=list)
    storage: dict[int, Storage] = attrs.field(factory=dict)
    temporaries: list[Temporary] = attrs.field(factory=list)
    notes: list[str] = attrs.field(factory=list)


def lower_for_gpu(func: PrimFunc) -> Lowered:
    check_something_is_bound(func)
    split = split_function(func)
    lowered = Lowered(func, len(func.params) + len(size_variables(func)), notes=list(split.notes))
    memory = _Slots(lowered, split)
    for nest in split.nests:
        program = _lower_serially(nest)
        lowered.notes += program.notes
        _NestLowering(program, lowered, memory).visit(define_once(program.body))
        memory.release_after(nest)
    return lowered


def _lower_serially(nest: KernelNest) -> Program:
    func = nest.func
    program = Program(func, _UNIT, func.params, func.body, placements=nest.placements)
    return run_passes(program, *_SERIAL_PASSES)


def _bind_reductions(program: Program) -> Program:
    split, independent = split_reductions(program.changed(define_once(program.body)).as_function())
    return check_bindings(attrs.evolve(program, func=split, body=split.body), independent)


def _separate_launches(program: Program) -> Program:
    """Make a launch of each top-level statement. It allocates what only it uses, unless that must start as zeros."""
    root = program.as_function().body
    tops = {top: _used_buffers(top) for top in statements(root.body)}
    uses = Counter(buffer for used in tops.values() for buffer in used)
    own = {b for b in root.allocations if uses[b] == 1 and not program.placements[b].needs_zeroing}
    body = sequence(
        LaunchNest(title_of(top), attrs.evolve(root, body=top, allocations=tuple(b for b in used if b in own)))
        for top, used in tops.items()
    )
    for buffer in reversed(root.allocations):
        body = body if buffer in own else Allocate(buffer, body, buffer.shape)
    return program.changed(body)


def _unroll(program: Program) -> Program:
    return unroll(program, _LARGEST_UNROLLED_SIZE)


def _used_buffers(stmt: Stmt) -> dict[Buffer, None]:
    loads = loads_in(*(expr for inner in walk(stmt) for expr in own_expressions(inner)))
    return written_buffers(stmt) | dict.fromkeys(load.buffer for load in loads)


_SERIAL_PASSES = (
    check_concurrency,
    pin_rounding,
    hoist_inits,
    _bind_reductions,
    place_allocations,
    add_empty_inits,
    _separate_launches,
    remove_blocks,
    check_bounds,
    shrink_allocations,
    normalize_bound_loops,
    sink_virtual_threads,
)


class _Slots:
    """Gives out the slots. A temporary in device memory takes over that of an equal one which no launch needs now."""

    def __init__(self, lowered: Lowered, split: SplitFunction) -> None:
        self._lowered, self._shared, self._last_uses = lowered, split.shared, split.last_uses()
        self._slots = {name: slot for slot, name in enumerate((*split.func.params, *size_variables(split.func)))}
        self._unused: dict[tuple[str, tuple[Expr, ...]], list[int]] = {}

    def of_argument(self, name: Buffer | Var) -> int:
        """The slot of a nest's parameter or size. The parameter that only states lengths is never read."""
        if isinstance(name, Buffer) and name in self._shared and name not in self._slots:
            placement = self._shared[name]
            factors = tuple(size_factors(name, placement))
            _note_device_memory(name, self._lowered.notes)
            self.of_temporary(name, Storage(name.name, name.dtype, factors, "device", placement.needs_zeroing))
        return self._slots.get(name, self._lowered.status_slot)

    def of_temporary(self, buffer: Buffer, storage: Storage) -> int:
        lowered = self._lowered
        if buffer not in self._slots:
            unused = self._unused.get((storage.dtype, storage.factors))
            if unused and storage.where == "device" and not storage.is_zeroed:
                self._slots[buffer] = unused.pop()
            else:
                self._slots[buffer] = lowered.status_slot + 1 + len(lowered.storage)
                lowered.storage[self._slots[buffer]] = storage
            lowered.temporaries.append(Temporary(buffer.name, storage.find_bytes({}), storage.where))
        return self._slots[buffer]

    def release_after(self, nest: KernelNest) -> None:
        for param in nest.func.params:
            if self._last_uses.get(param) is nest and (slot := self._slots.get(param)) is not None:
                storage = self._lowered.storage[slot]
                self._unused.setdefault((storage.dtype, storage.factors), []).append(slot)


def _note_device_memory(buffer: Buffer, notes: list[str]) -> None:
    if buffer.scope != "global":
        notes.append(f"{buffer.name} has the scope {buffer.scope} but lies in device memory: it outlives one launch")


class _NestLowering:
    def __init__(self, program: Program, lowered: Lowered, slots: _Slots) -> None:
        self._program, self._lowered, self._slots = program, lowered, slots
        self._entry = Ranges.of(program.func)
        self._between: list[Allocate] = []
        self._zeroed: set[Buffer] = set()

    def visit(self, stmt: Stmt) -> None:
        """Outside the launches stand only the allocations that they share, and the loops that zero those."""
        if isinstance(stmt, LaunchNest):
            if not is_nothing(stmt.body):
                self._lower(stmt)
        elif isinstance(stmt, Allocate):
            self._between.append(stmt)
            _note_device_memory(stmt.buffer, self._lowered.notes)
            self.visit(stmt.body)
        elif len(statements(stmt)) == 1:
            self._zeroed.update(written_buffers(stmt))
        else:
            for child in stmt.children:
                self.visit(child)

    def _lower(self, nest: LaunchNest) -> None:
        notes = self._lowered.notes
        mapping = map_threads(nest, notes)
        extents = launch_extents(mapping, self._entry)
        complete = tuple(extents.get(axis, constant(1)) for axis in AXES)
        if excess := find_excess([self._entry.bounds(extent)[0] for extent in complete]):
            raise BuildError(f"{nest.title} cannot be launched: {excess}")
        crossings = Crossings(mapping, self._entry)
        chooser = StorageChooser(mapping, extents, crossings.buffers, self._entry, notes)
        body = chooser.choose(per_thread(place_barriers(mapping, crossings), mapping, extents))
        outside = [(allocation, "device") for allocation in self._between] + chooser.outside
        for allocation, _ in reversed(outside):
            body = Allocate(allocation.buffer, body, allocation.shape)
        program, slots = self._finish(run_passes(self._program.changed(body), flatten), outside)
        self._check_shared_size(nest, slots)
        notes += program.notes
        self._lowered.launches.append(Launch(nest.title, complete, program, slots))

    def _finish(self, program: Program, outside: list[tuple[Allocate, str]]) -> tuple[Program, dict[Buffer | Var, int]]:
        """Take the flat temporaries that lie outside a thread off the body again, and give each its slot."""
        lowered, body = self._lowered, program.body
        sizes = size_variables(program.func)
        pairs = zip((*program.params, *sizes), (*program.func.params, *sizes), strict=True)
        slots = {flat: self._slots.of_argument(name) for flat, name in pairs}
        temporaries = {}
        for allocation, where in outside:
            assert isinstance(body, Allocate)
            buffer, flat, body = allocation.buffer, body.buffer, body.body
            storage = Storage(buffer.name, buffer.dtype, flat.shape, where, buffer in self._zeroed)
            slots[flat], temporaries[flat] = self._slots.of_temporary(buffer, storage), flat.shape
        program = run_passes(attrs.evolve(program, body=body, temporaries=temporaries), fetch_ahead)
        for local in allocations_under(program.body):
            size = Storage(local.buffer.name, local.buffer.dtype, local.shape, "local").find_bytes({})
            lowered.temporaries.append(Temporary(local.buffer.name, size, "local"))
        return run_passes(program, unroll_thread_loops, resolve_guards, _unroll), slots

    def _check_shared_size(self, nest: LaunchNest, slots: dict[Buffer | Var, int]) -> None:
        used = [self._lowered.storage[slot] for slot in slots.values() if slot in self._lowered.storage]
        sizes = [(storage.name, storage.find_bytes({}) or 0) for storage in used if storage.where == "shared"]
        total = sum(-(-size // VECTOR_BYTES) * VECTOR_BYTES for _, size in sizes)
        if total > SHARED_BYTES:
            raise BuildError(
                f"{nest.title} needs {total} bytes of shared memory ({', '.join(f'{n}: {s}' for n, s in sizes)}), and "
                f"the limit is {SHARED_BYTES}. Use smaller tiles, or compute_at the shared stage at an inner loop"
            )
