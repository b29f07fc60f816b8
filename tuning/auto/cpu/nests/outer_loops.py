"""Threads on the loops that several blocks share, or that stand around a block with loops inside it."""

from __future__ import annotations

from loopwright.ir.analysis.costs import WHILE_TRIPS, expression_cost
from loopwright.ir.expr import Var
from loopwright.ir.stmt import Block, For, ForKind, Stmt, While
from loopwright.ir.visit import has_while, own_expressions
from loopwright.schedule.errors import Refusal
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.cpu.pricing import LAUNCH_CYCLES, Context
from loopwright.tuning.auto.cpu.stages.stage_graph import holds_blocks
from loopwright.tuning.auto.operands import Values, estimate
from loopwright.tuning.auto.plain_block import middle_values, own_loops

#: The instructions of scalar code that vectors and a wide core get through in the time of one launch.
_LAUNCH_WORK = 8 * LAUNCH_CYCLES


def share_outer_loop(sch: Schedule, block: BlockRV, tried: dict[Var, str], context: Context) -> None:
    """Make the outermost such loop parallel that has enough work and allows it. `tried` keeps why others did not."""
    loops = sch.state.loops_around(sch.block_sref(block))
    has_no_plan = holds_blocks(sch.get(block)) or has_while(sch.get(block))
    shared = loops if has_no_plan else loops[: len(loops) - len(own_loops(sch, block))]
    if context.threads == 1 or not shared or any(loop.kind.is_concurrent for loop in loops):
        return
    values = middle_values(sch, block, context.sizes)
    for number, loop in enumerate(shared):
        is_even = context.shares_evenly(estimate(loop.extent, values))
        is_open = loop.kind is ForKind.SERIAL and loop.var not in tried
        if not is_open or not is_even or scalar_work(loop, values) < 2 * _LAUNCH_WORK:
            continue
        try:
            sch.parallel(sch.get_loops(block)[number])
        except Refusal as refusal:
            tried[loop.var] = f"loop {loop.var.name} around it must run in order: {refusal.cause}"
        else:
            return


def scalar_work(stmt: Stmt, values: Values) -> int:
    """About how many instructions `stmt` takes with no vectors."""
    inner = sum(scalar_work(child, values) for child in stmt.children)
    if isinstance(stmt, For):
        return inner * estimate(stmt.extent, values)
    if isinstance(stmt, While):
        return (inner + expression_cost(stmt.condition) + 1) * WHILE_TRIPS
    return inner if isinstance(stmt, Block) else inner + expression_cost(*own_expressions(stmt)) + 1
