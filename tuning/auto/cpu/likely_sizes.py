"""What to take symbolic sizes to be, where the usual guess would leave the threads no work."""

from __future__ import annotations

from loopwright.ir.expr import Var
from loopwright.ir.stmt import For, PrimFunc, Stmt
from loopwright.ir.visit import free_variables, size_variables
from loopwright.tuning.auto.choices import ceildiv
from loopwright.tuning.auto.operands import LIKELY_SIZE, Values, estimate

#: Iterations that are worth threads, and whose arrays still fit in the caches.
_ENOUGH_POINTS = 200_000


def guess_sizes(func: PrimFunc) -> Values:
    """A larger value for each size whose nests would all be short at `LIKELY_SIZE`, such as the length of a vector.

    Threads take such a loop in long pieces, so a call with few elements still runs on one.
    """
    most = dict.fromkeys(size_variables(func), 0)

    def visit(stmt: Stmt, points: int, sizes: frozenset[Var]) -> None:
        if isinstance(stmt, For):
            points, sizes = points * estimate(stmt.extent), sizes.union(most.keys() & free_variables(stmt.extent))
            most.update({size: max(most[size], points) for size in sizes})
        for child in stmt.children:
            visit(child, points, sizes)

    if most:
        visit(func.body, 1, frozenset())
    short = {size: points for size, points in most.items() if LIKELY_SIZE // 2 <= points < _ENOUGH_POINTS}
    return {size: LIKELY_SIZE * ceildiv(_ENOUGH_POINTS, points) for size, points in short.items()}
