"""The temporaries that all iterations of a bound loop would fill alike, so that one copy can serve them all.

This is what makes cooperative fetching mean the same as the serial program, in which each thread fetches everything.
"""

from __future__ import annotations

from loopwright.backends.cuda.nodes import allocations_under, is_bound, is_shared
from loopwright.ir.expr import Buffer
from loopwright.ir.stmt import For, Stmt, Store
from loopwright.ir.visit import free_variables, loads_in, own_expressions


def find_common_buffers(loop: For) -> set[Buffer]:
    """The shared buffers allocated in `loop` whose stores never depend on its variable, and those that feed them."""
    private = {allocation.buffer for allocation in allocations_under(loop)}
    if is_bound(loop, "blockIdx") or not any(map(is_shared, private)):
        return set()
    sources: dict[Buffer, set[Buffer]] = {buffer: set() for buffer in private}
    varying: set[Buffer] = set()

    def visit(stmt: Stmt, is_varying: bool, read: frozenset[Buffer]) -> None:
        exprs = own_expressions(stmt)
        is_varying = is_varying or loop.var in free_variables(*exprs)
        read |= {load.buffer for load in loads_in(*exprs)} & private
        if isinstance(stmt, Store) and stmt.buffer in private:
            sources[stmt.buffer] |= read
            varying.update([stmt.buffer] if is_varying else [])
        for child in stmt.children:
            visit(child, is_varying, read)

    visit(loop.body, False, frozenset())
    while more := {buffer for buffer in private - varying if sources[buffer] & varying}:
        varying |= more
    common = set(filter(is_shared, private - varying))
    while more := {source for buffer in common for source in sources[buffer]} - common:
        common |= more
    return common
