"""Choose the loops to unroll, from the inside out: those asked for, those under a pragma, taps, and tiny hot ones.

Compile time grows with the unrolled size. So a pragma's step count is an upper bound, and the size that a loop may
reach grows with the work that it does in all.
"""

from __future__ import annotations

from typing import NamedTuple

import attrs

from loopwright.backends.lowering.costs import HOT_WORK, code_size, likely_extent, own_cost, repeats, work
from loopwright.backends.lowering.nodes import (
    MAX_STEP,
    RARE,
    SCALAR_EDGE,
    TAP,
    UNROLL_EXPLICIT,
    UNROLL_FACTOR,
    Accumulate,
    Program,
    VectorLoop,
    rarely_run,
)
from loopwright.ir.analysis.costs import expression_cost
from loopwright.ir.arith.index import to_index
from loopwright.ir.expr import Var
from loopwright.ir.stmt import For, ForKind, If, Stmt, Store, While
from loopwright.ir.visit import free_variables, loads_in

#: The instructions that any loop may unroll to.
LARGEST_UNROLLED_SIZE = 4096
#: What is unrolled in a hot nest without being asked for.
TINY_EXTENT, TINY_SIZE = 8, 256
#: What a pragma may unroll to: a loop with none inside it, any loop, and a hot loop of a register tile.
_INNERMOST_SIZE, _COLD_SIZE, _TILE_SIZE = 512, 64, 1024
_WORK_PER_INSTRUCTION = 4096
#: The vectors that one row of a register tile may have.
_TILE_REGISTERS = 12
#: A loop of this much work runs for milliseconds.
_KERNEL_WORK = 2**28
#: The neighbouring columns that make one in-register transpose of 32-bit elements.
_TRANSPOSED_COLUMNS = 4


class _Code(NamedTuple):
    """A statement, its instructions, and the stores that TVM's pragma would count in it.

    Unrolling a loop in `tile` gains more than its overhead: it selects an accumulator or a strided vector.
    Unrolling one around a vector loop that `has_scalar_tail` gains nothing, and copies that loop's several bodies.
    """

    stmt: Stmt
    size: int
    steps: int
    is_straight: bool = True
    has_loops: bool = False
    tile: frozenset[Var] = frozenset()
    columns: frozenset[Var] = frozenset()
    has_scalar_tail: bool = False


def unroll(program: Program, largest: int = LARGEST_UNROLLED_SIZE) -> Program:
    """`largest` is the size that a loop may reach if it is asked to."""
    chooser = _Chooser(largest)
    return program.changed(chooser.visit(program.body, 1, 1).stmt, chooser.notes)


class _Chooser:
    def __init__(self, largest: int) -> None:
        self._largest = largest
        self.notes: list[str] = []

    def visit(self, stmt: Stmt, runs: int, copies: int) -> _Code:
        """`stmt` runs about `runs` times. Each of its instructions stands for `copies`, in a wide vector."""
        if isinstance(stmt, VectorLoop):
            return self._vector_loop(stmt, runs)
        if isinstance(stmt, For):
            return self._loop(stmt, runs, copies)
        size = copies * (expression_cost(stmt.term) + 1 if isinstance(stmt, Accumulate) else own_cost(stmt))
        if isinstance(stmt, Store) and any(load.buffer is stmt.buffer for load in loads_in(stmt.value)):
            return _Code(stmt, size, 1, tile=frozenset(free_variables(*stmt.indices)))
        if not stmt.children:
            return _Code(stmt, size, 1)
        stmts, sizes, steps, straight, loops, tiles, columns, tails = zip(
            *(self.visit(child, runs * repeats(stmt), copies) for child in stmt.children), strict=True
        )
        variables = frozenset().union(*tiles), frozenset().union(*columns), any(tails)
        code = _Code(stmt.with_children(stmts), size + sum(sizes), sum(steps), all(straight), any(loops), *variables)
        return code._replace(is_straight=False, has_loops=True) if isinstance(stmt, While) else code

    def _loop(self, loop: For, runs: int, copies: int) -> _Code:
        inner = _roll_rows(loop.body) if SCALAR_EDGE in loop.annotations else loop.body
        body, extent = self.visit(inner, runs * likely_extent(loop), copies), to_index(loop.extent)
        count, total_work = 0 if extent.terms else extent.constant, runs * work(loop)
        rolled = body._replace(stmt=loop.with_body(body.stmt), is_straight=False, has_loops=True)
        if loop.kind is ForKind.UNROLLED and body.has_scalar_tail:
            return rolled._replace(stmt=attrs.evolve(loop, body=body.stmt, kind=ForKind.SERIAL))
        if loop.kind is ForKind.UNROLLED and not 0 < body.size * count <= self._largest:
            reason = f"it exceeds {self._largest} instructions" if count else "its extent is not constant"
            self.notes.append(f"loop {loop.var.name} is not unrolled: {reason}")
            return rolled._replace(stmt=attrs.evolve(loop, body=body.stmt, kind=ForKind.SERIAL))
        if loop.kind.is_concurrent:
            return rolled
        if count and (loop.kind is ForKind.UNROLLED or _pays(loop, body, count, total_work)):
            new = attrs.evolve(loop, body=body.stmt, kind=ForKind.UNROLLED)
            return body._replace(stmt=new, size=body.size * count, steps=body.steps * count, has_loops=True)
        if (factor := _partial_factor(loop, body, total_work)) == 1:
            return rolled
        new = attrs.evolve(loop, body=body.stmt, annotations={**loop.annotations, UNROLL_FACTOR: factor})
        return rolled._replace(stmt=new, size=body.size * factor)

    def _vector_loop(self, loop: VectorLoop, runs: int) -> _Code:
        plan, extent = loop.plan, to_index(loop.extent)
        registers = -(-(plan.lanes if extent.terms else min(extent.constant, plan.lanes)) // plan.native)
        has_scalar_tail = bool(extent.terms) and not plan.is_masked
        inner = _roll_edge(loop.body, loop.var) if extent.terms else loop.body
        body = self.visit(inner, runs * likely_extent(loop), registers)
        pieces = 2 if extent.terms else -(-extent.constant // plan.lanes)
        size = (body.size if body.has_loops else registers * plan.size) + 8 * isinstance(loop.body, Accumulate)
        is_asked = body.steps * extent.constant <= loop.annotations.get(MAX_STEP, 0) and size * pieces <= TINY_SIZE
        wanted = plan.is_unrolled or extent.constant < 2 * plan.lanes or (is_asked and body.is_straight)
        if loop.kind is ForKind.VECTORIZED and loop.var in body.tile:  # Its accumulators may then stay in registers.
            wanted |= extent.constant <= _TILE_REGISTERS * plan.native and size * pieces <= _TILE_SIZE
        is_unrolled = wanted and not extent.terms and loop.kind is not ForKind.PARALLEL
        new = attrs.evolve(loop, body=body.stmt, plan=attrs.evolve(plan, is_unrolled=is_unrolled))
        size *= pieces if is_unrolled else 2
        is_straight = is_unrolled and body.is_straight
        return _Code(new, size, body.steps, is_straight, True, body.tile | plan.columns, plan.columns, has_scalar_tail)


def _roll_edge(stmt: Stmt, lane: Var) -> Stmt:
    """The rows of an edge tile each stand behind a branch, so unrolling lets them share nothing."""
    inner = stmt
    while isinstance(inner, For) and inner.kind is ForKind.UNROLLED:
        inner = inner.body
    if isinstance(stmt, For) and isinstance(inner, If) and inner.otherwise is None:
        tested = free_variables(inner.condition)
        if lane not in tested and tested > {stmt.var}:
            return rarely_run(stmt)
    return stmt


def _roll_rows(stmt: Stmt) -> Stmt:
    """A scalar edge runs too seldom to pay for many copies of its rows."""
    if isinstance(stmt, For) and stmt.kind is ForKind.UNROLLED and code_size(stmt) > _COLD_SIZE:
        return rarely_run(stmt)
    return stmt


def _partial_factor(loop: For, body: _Code, total_work: int) -> int:
    """Unroll a long loop in part: to join its strided loads, or to halve the overhead around a register tile."""
    if not body.is_straight or total_work < HOT_WORK or likely_extent(loop) < 2 * _TRANSPOSED_COLUMNS:
        return 1
    if loop.var in body.columns and body.size * _TRANSPOSED_COLUMNS <= _TILE_SIZE:
        return _TRANSPOSED_COLUMNS
    accumulates = body.tile and loop.var not in body.tile
    return 2 if accumulates and total_work >= _KERNEL_WORK and 2 * body.size <= TINY_SIZE else 1


def _pays(loop: For, body: _Code, count: int, total_work: int) -> bool:
    size = body.size * count
    if TAP in loop.annotations and size <= LARGEST_UNROLLED_SIZE:
        return True
    if count > 1 and RARE in loop.annotations:
        return False
    if count == 1 or (body.is_straight and total_work >= HOT_WORK and count <= TINY_EXTENT and size <= TINY_SIZE):
        return True
    if not body.is_straight or body.steps * count > loop.annotations.get(MAX_STEP, 0):
        return False
    if not body.has_loops:
        return size <= _INNERMOST_SIZE
    least = _COLD_SIZE if loop.annotations.get(UNROLL_EXPLICIT, 1) else 0
    most = _TILE_SIZE if loop.var in body.tile else _TILE_SIZE // 2 if body.tile else TINY_SIZE
    return size <= min(max(total_work // _WORK_PER_INSTRUCTION, least), most)
