"""Makes a large reference run in reasonable time, without the scheduler whose results it has to judge.

It touches only a nest in which each spatial point plainly has elements of its own, and it keeps the order of the
operations on every element, so the results stay the same to the bit.
"""

from __future__ import annotations

import attrs

from loopwright.ir.expr import TRUE, Expr, Load, Var, find_constant
from loopwright.ir.stmt import Block, For, ForKind, Let, PrimFunc, Seq, Stmt, Store, sequence, statements
from loopwright.ir.visit import free_variables, loads_in, own_expressions, walk


def spread_independent_loops(func: PrimFunc) -> PrimFunc:
    """`func` with the outermost independent loop of each such nest parallel, and a contiguous one vectorized."""
    return attrs.evolve(func, body=attrs.evolve(func.body, body=sequence(map(_spread, statements(func.body.body)))))


def _spread(nest: Stmt) -> Stmt:
    loops, block = [], nest
    while isinstance(block, For):
        loops.append(block)
        block = block.body
    if not isinstance(block, Block) or block.bindings != tuple(loop.var for loop in loops) or block.predicate != TRUE:
        return nest
    limits = [limit for loop in loops for limit in (loop.start, loop.extent)]
    inside = list(walk(block))[1:]
    if loads_in(*limits) or free_variables(*limits) & set(block.bindings) or block.allocations:
        return nest
    stores = [stmt for stmt in inside if isinstance(stmt, Store)]
    if not stores or not all(isinstance(stmt, Store | Let | Seq) for stmt in inside):
        return nest
    loads = loads_in(*(expr for stmt in inside for expr in own_expressions(stmt)))
    point, written = stores[0].indices, {store.buffer for store in stores}
    uses: list[Load | Store] = [*stores, *(load for load in loads if load.buffer in written)]
    loop_of: dict[Expr, For] = {axis.var: loop for axis, loop in zip(block.iters, loops, strict=True)}
    if not point or any(use.indices != point for use in uses) or not all(index in loop_of for index in point):
        return nest
    vector = loop_of[point[-1]] if all(_is_contiguous(load, point[-1]) for load in loads) else None
    free = [loop_of[index] for index in point if loop_of[index] is not vector]
    outer = next((loop for loop in loops if loop in free and find_constant(loop.extent) != 1), None)
    order = [*filter(None, [outer]), *(loop for loop in loops if loop not in (outer, vector)), *filter(None, [vector])]
    result: Stmt = block
    for loop in reversed(order):
        kind = ForKind.PARALLEL if loop is outer else ForKind.VECTORIZED if loop is vector else ForKind.SERIAL
        result = attrs.evolve(loop, body=result, kind=kind)
    return result


def _is_contiguous(load: Load, axis: Expr) -> bool:
    assert isinstance(axis, Var)
    return axis not in free_variables(*load.indices[:-1])
