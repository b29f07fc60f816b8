"""Choose the loops to unroll, from the inside out: those asked for, those under a pragma, and tiny hot ones.

Compile time grows with the unrolled size. So a pragma's step count is an upper bound, and the size that a nest may
reach grows with the work that it does.
"""

from __future__ import annotations

from typing import NamedTuple

import attrs

from loopwright.backends.lowering.costs import HOT_WORK, expression_cost, own_cost, work
from loopwright.backends.lowering.nodes import MAX_STEP, UNROLL_EXPLICIT, Accumulate, Program, VectorLoop
from loopwright.ir.index import to_index
from loopwright.ir.stmt import For, ForKind, Stmt

#: The instructions that any loop may unroll to.
LARGEST_UNROLLED_SIZE = 8192
#: What a pragma may unroll to: the innermost loop of any nest, and the others in the coldest and the hottest nests.
_INNERMOST_SIZE, _COLD_SIZE, _HOT_SIZE = 512, 64, 1536
_WORK_PER_INSTRUCTION = 4096
#: What is unrolled in a hot nest without being asked for.
_TINY_EXTENT, _TINY_SIZE = 8, 192


class _Code(NamedTuple):
    """A statement, its instructions, the stores that TVM would count in it, and the loops that it has or had."""

    stmt: Stmt
    size: int
    steps: int
    is_straight: bool
    has_loops: bool


def unroll(program: Program) -> Program:
    notes: list[str] = []
    return program.changed(_visit(program.body, None, 1, notes).stmt, notes)


def _visit(stmt: Stmt, nest_work: int | None, copies: int, notes: list[str]) -> _Code:
    """Each instruction of `stmt` stands for `copies`, because of the vector loop around it."""
    if isinstance(stmt, For):
        return _loop(stmt, work(stmt) if nest_work is None else nest_work, copies, notes)
    size = copies * (expression_cost(stmt.term) + 1 if isinstance(stmt, Accumulate) else own_cost(stmt))
    if not stmt.children:
        return _Code(stmt, size, 1, True, False)
    stmts, sizes, steps, straight, loops = zip(
        *(_visit(child, nest_work, copies, notes) for child in stmt.children), strict=True
    )
    return _Code(stmt.with_children(stmts), size + sum(sizes), sum(steps), all(straight), any(loops))


def _loop(loop: For, nest_work: int, copies: int, notes: list[str]) -> _Code:
    if isinstance(loop, VectorLoop):
        return _vector_loop(loop, nest_work, notes)
    body, extent = _visit(loop.body, nest_work, copies, notes), to_index(loop.extent)
    count = extent.constant
    if loop.kind is ForKind.UNROLLED:
        is_unrolled = not extent.terms and body.size * count <= LARGEST_UNROLLED_SIZE
        if not is_unrolled:
            reason = (
                "its extent is not constant" if extent.terms else f"it exceeds {LARGEST_UNROLLED_SIZE} instructions"
            )
            notes.append(f"loop {loop.var.name} is not unrolled: {reason}")
    elif loop.kind is ForKind.SERIAL:
        is_unrolled = not extent.terms and _pays(loop, body, count, nest_work)
    else:
        return _Code(loop.with_body(body.stmt), body.size, body.steps, False, True)
    new = attrs.evolve(loop, body=body.stmt, kind=ForKind.UNROLLED if is_unrolled else ForKind.SERIAL)
    count = count if is_unrolled else 1
    return _Code(new, body.size * count, body.steps * count, is_unrolled and body.is_straight, True)


def _pays(loop: For, body: _Code, count: int, nest_work: int) -> bool:
    if count == 1:
        return True
    size, is_hot = body.size * count, nest_work >= HOT_WORK
    if body.is_straight and is_hot and count <= _TINY_EXTENT and size <= _TINY_SIZE:
        return True
    if not body.is_straight or body.steps * count > loop.annotations.get(MAX_STEP, 0):
        return False
    if not body.has_loops:
        return size <= _INNERMOST_SIZE
    least = _COLD_SIZE if loop.annotations.get(UNROLL_EXPLICIT, 1) else 0
    return size <= min(max(nest_work // _WORK_PER_INSTRUCTION, least), _HOT_SIZE)


def _vector_loop(loop: VectorLoop, nest_work: int, notes: list[str]) -> _Code:
    plan, extent = loop.plan, to_index(loop.extent)
    registers = plan.lanes // plan.native if extent.terms else -(-min(extent.constant, plan.lanes) // plan.native)
    body = _visit(loop.body, nest_work, registers, notes)
    pieces = 2 if extent.terms else -(-extent.constant // plan.lanes)
    size = max(body.size, registers * plan.size) + 8 * isinstance(loop.body, Accumulate)
    is_asked = body.steps * extent.constant <= loop.annotations.get(MAX_STEP, 0) and size * pieces <= _INNERMOST_SIZE
    is_serial = not extent.terms and loop.kind is not ForKind.PARALLEL
    is_unrolled = is_serial and (
        plan.is_unrolled or extent.constant < 2 * plan.lanes or (is_asked and body.is_straight)
    )
    new = attrs.evolve(loop, body=body.stmt, plan=attrs.evolve(plan, is_unrolled=is_unrolled))
    return _Code(new, size * (pieces if is_unrolled else 2), body.steps, is_unrolled and body.is_straight, True)
