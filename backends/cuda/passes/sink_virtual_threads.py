"""Interleave virtual threads: a vthread loop moves inward, and is unrolled around each statement that depends on it.

Its iterations are independent, so that keeps the result once each has its own copy of the private temporaries.
"""

from __future__ import annotations

import attrs

from loopwright.backends.cuda.nodes import is_bound, replicate
from loopwright.backends.cuda.sharing import find_common_buffers
from loopwright.backends.lowering.nodes import Allocate, Program, is_nothing, written_buffers
from loopwright.ir.arith.index import of_atom, to_index
from loopwright.ir.expr import Buffer
from loopwright.ir.stmt import For, ForKind, Stmt, While
from loopwright.ir.visit import free_variables, map_children, own_expressions, rewrite_stmt


def sink_virtual_threads(program: Program) -> Program:
    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and is_bound(stmt, "vthread"):
            return _sink(attrs.evolve(stmt, kind=ForKind.UNROLLED, thread=None), stmt.body, find_common_buffers(stmt))
        return stmt

    return program.changed(rewrite_stmt(program.body, visit))


def _sink(loop: For, stmt: Stmt, common: set[Buffer]) -> Stmt:
    written = written_buffers(stmt).keys()
    if is_nothing(stmt) or (written and written <= common):
        return stmt
    if isinstance(stmt, Allocate) and stmt.buffer not in common:
        stmt = replicate(stmt, of_atom(loop.var), to_index(loop.extent))
    is_vector = isinstance(stmt, For) and stmt.kind is ForKind.VECTORIZED and written.isdisjoint(common)
    if is_vector or isinstance(stmt, While) or not stmt.children or loop.var in free_variables(*own_expressions(stmt)):
        return loop.with_body(stmt)
    return map_children(stmt, lambda child: _sink(loop, child, common))
