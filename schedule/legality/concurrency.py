"""The rule that every step keeps: no parallel, vector or bound loop carries a dependence."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from loopwright.ir.analysis.accesses import collect_accesses
from loopwright.ir.analysis.dependence import find_carried_dependence
from loopwright.ir.analysis.iterations.versions import is_version
from loopwright.ir.expr import Buffer, Var
from loopwright.ir.outline.contents import Role, marks_of, table_of
from loopwright.ir.outline.sequences import new_statements, statements_holding
from loopwright.ir.outline.usage import find_usage
from loopwright.ir.stmt import Block, For, ForKind, PrimFunc, Stmt
from loopwright.ir.visit import walk
from loopwright.schedule.errors import CarriedDependenceError, StructureError
from loopwright.schedule.state.state import ScheduleState

#: In a nest of more loops and blocks than this, it pays to remember what was proved of each buffer.
CROWDED = 32

_ADJECTIVES = {ForKind.PARALLEL: "parallel", ForKind.VECTORIZED: "vectorized", ForKind.THREAD_BINDING: "bound"}
_WAY_OUT = "take this step before making the loop concurrent, or keep it serial"


def check_changed_loops(state: ScheduleState, function: str, before: PrimFunc, only_vectorized: bool = False) -> None:
    """Check the loops of each top-level statement that is not as it was in `before`, or only the vector ones."""
    kinds = (ForKind.VECTORIZED,) if only_vectorized else _ADJECTIVES
    check_loops(state, function, [x for x in _changed_loops(state.mod[function], before) if x.kind in kinds], _WAY_OUT)


def check_reductions_stay(state: ScheduleState, function: str, before: PrimFunc) -> None:
    """For a step that only regroups statements, which can hide the reduction that a vector or thread loop carries.

    A loop that was not proved independent before, as in a program written by hand, is left for the build to judge.
    """
    for loop in filter(_may_reduce, _changed_loops(state.mod[function], before)):
        old = next(x for x in walk(before.body) if isinstance(x, For) and x.var is loop.var)
        if not find_carried_dependence(before, old, allow_reduction=True):
            check_loops(state, function, [loop], _WAY_OUT)


def _changed_loops(func: PrimFunc, before: PrimFunc) -> list[For]:
    changed = _changed_statements(func.body.body, before.body.body)
    return [stmt for top in changed for stmt, _ in table_of(top).entries.values() if isinstance(stmt, For)]


def _changed_statements(body: Stmt, before: Stmt) -> Iterator[Stmt]:
    """The statements of a version count as top-level ones, while its condition stays the same."""
    for top in new_statements(body, before):
        if isinstance(top, Block) and (old := _find_same_version(before, top)):
            yield from _changed_statements(top.body, old.body)
        else:
            yield top


def _find_same_version(body: Stmt, block: Block) -> Block | None:
    holders = statements_holding(body, block.identity) if is_version(block) else ()
    blocks = (stmt for stmt in holders if isinstance(stmt, Block))
    return next((x for x in blocks if (x.identity, x.predicate) == (block.identity, block.predicate)), None)


def check_loops(state: ScheduleState, function: str, stmts: Iterable[Stmt], way_out: str) -> None:
    if not state.enable_check:
        return
    func = state.mod[function]
    for loop in stmts:
        if isinstance(loop, For) and loop.kind.is_concurrent:
            if _is_crowded(func, loop):
                _check_changed_buffers(func, loop, way_out)
            else:
                _check_loop(func, loop, way_out)
            if loop.thread is not None and not loop.thread.startswith("vthread"):
                _check_one_loop_an_axis(func, loop)


def _is_crowded(func: PrimFunc, loop: For) -> bool:
    return any(len(table_of(top).entries) > CROWDED for top in statements_holding(func.body.body, loop.var))


def _check_changed_buffers(func: PrimFunc, loop: For, way_out: str) -> None:
    """What a loop carries through a buffer depends only on the uses of that buffer, so a proof lasts while they do."""
    unproved: dict[Buffer, set[Var]] = {}
    for role, buffer in marks_of(loop):
        if role is Role.WRITES and isinstance(buffer, Buffer):
            first, usage = find_usage(func.body, buffer)
            known = first.memo.get(("independent loops", buffer))
            if known is None or known[:2] != (func.params, usage):
                known = first.memo["independent loops", buffer] = (func.params, usage, set())
            if loop.var not in known[2]:
                unproved[buffer] = known[2]
    if unproved:
        _check_loop(func, loop, way_out, unproved)
    for proved in unproved.values():
        proved.add(loop.var)


def _is_vectorized(loop: Stmt) -> bool:
    return isinstance(loop, For) and loop.kind is ForKind.VECTORIZED


def _may_reduce(loop: For) -> bool:
    return _is_vectorized(loop) or (loop.thread or "").startswith("threadIdx")


def _check_loop(func: PrimFunc, loop: For, way_out: str, buffers: Iterable[Buffer] | None = None) -> None:
    if conflict := find_carried_dependence(func, loop, allow_reduction=_may_reduce(loop), buffers=buffers):
        subject = f"the iterations of the {_ADJECTIVES[loop.kind]} loop {loop.var.name} would not be independent"
        raise CarriedDependenceError(lambda: f"{subject}: {conflict}", way_out)


def _check_one_loop_an_axis(func: PrimFunc, loop: For) -> None:
    """Nested loops on one axis are the same thread, so a block that used two of them would skip instances."""
    accesses = collect_accesses(func)
    for block in (stmt for stmt in walk(loop) if isinstance(stmt, Block)):
        placed = accesses.blocks[block]
        same = [x.stmt for x in placed.site.loops_in(placed.values) if x.stmt.thread == loop.thread]
        if len(same) > 1 and loop in same:
            names = " and ".join(x.var.name for x in same)
            cause = f'block "{block.name}" uses the loops {names}, which would both be bound to {loop.thread}'
            raise StructureError(cause, "fuse them first, or bind one to another axis")
