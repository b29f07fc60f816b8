"""The order of the lowering passes. Each takes a `Program` and gives one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import attrs

from loopwright.backends.lowering.nodes import Program, VectorUnit
from loopwright.backends.lowering.passes.add_empty_inits import add_empty_inits
from loopwright.backends.lowering.passes.check_bounds import check_bounds
from loopwright.backends.lowering.passes.check_concurrency import check_concurrency
from loopwright.backends.lowering.passes.check_sizes import check_sizes
from loopwright.backends.lowering.passes.detach_temporaries import detach_temporaries
from loopwright.backends.lowering.passes.expand_triangles import expand_triangles
from loopwright.backends.lowering.passes.flatten import flatten
from loopwright.backends.lowering.passes.hoist_checks import hoist_checks
from loopwright.backends.lowering.passes.hoist_inits import hoist_inits
from loopwright.backends.lowering.passes.merge_loops import merge_loops
from loopwright.backends.lowering.passes.partition import partition
from loopwright.backends.lowering.passes.pin_rounding import pin_rounding
from loopwright.backends.lowering.passes.place_allocations import place_allocations
from loopwright.backends.lowering.passes.remove_blocks import remove_blocks
from loopwright.backends.lowering.passes.resolve_guards import resolve_guards
from loopwright.backends.lowering.passes.serialize_threads import serialize_threads
from loopwright.backends.lowering.passes.shrink_allocations import shrink_allocations
from loopwright.backends.lowering.passes.simplify_indices import simplify_indices
from loopwright.backends.lowering.passes.split_borders import split_borders
from loopwright.backends.lowering.passes.split_ranges import split_ranges
from loopwright.backends.lowering.passes.unfuse import unfuse
from loopwright.backends.lowering.passes.unroll import unroll
from loopwright.backends.lowering.passes.unswitch import unswitch
from loopwright.backends.lowering.passes.vectorize import vectorize
from loopwright.backends.lowering.placement import Placement, read_placements
from loopwright.ir.expr import Buffer
from loopwright.ir.stmt import PrimFunc

Pass = Callable[[Program], Program]

CPU_PASSES: tuple[Pass, ...] = (
    check_concurrency,
    pin_rounding,
    place_allocations,
    hoist_inits,
    add_empty_inits,
    detach_temporaries,
    remove_blocks,
    serialize_threads,
    check_bounds,
    shrink_allocations,
    flatten,
    simplify_indices,
    check_sizes,
    expand_triangles,
    merge_loops,
    partition,
    resolve_guards,
    unfuse,
    hoist_checks,
    unswitch,
    split_borders,
    split_ranges,
    vectorize,
    unroll,
)


#: Each is called with the result of every pass. Tests put the verifier here.
OBSERVERS: list[Callable[[Program], None]] = []


def lower(
    func: PrimFunc,
    unit: VectorUnit,
    passes: Sequence[Pass] = CPU_PASSES,
    placements: Mapping[Buffer, Placement] | None = None,
) -> Program:
    """A nest of a larger function is given the `placements` that were settled for the whole."""
    placements, notes = read_placements(func) if placements is None else (placements, [])
    return run_passes(Program(func, unit, func.params, func.body, tuple(notes), placements=placements), *passes)


def run_passes(program: Program, *passes: Pass) -> Program:
    for run in passes:
        program = attrs.evolve(run(program), passes=(*program.passes, run.__name__))
        for observe in OBSERVERS:
            observe(program)
    return program
