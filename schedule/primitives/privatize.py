"""Partial results for a reduction that shares its loop with other blocks."""

from __future__ import annotations

from loopwright.ir.stmt import For, If, Seq
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import DataflowError, StructureError
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.rewrite.accumulators import Privatizing, find_update
from loopwright.schedule.rewrite.scoped_block import ScopedBlock


@primitive("Privatize", inputs=("block", "loop"))
def privatize(sch: ScheduleCore, block: BlockRV | str, loop: LoopRV) -> BlockRV:
    """Give each iteration of `loop` its own copy of what `block` accumulates, and return the block that updates it.

    This is `rfactor` for a loop that holds other blocks too, and lets that loop be parallel. The copies lie along a new
    first axis of `<buffer>.rf`. `<block>_rf_init` clears them before the loop, and the old block combines them after
    it. The update must allow its terms in any order, and nothing else in the loop may touch its accumulators.

    Before:                        After sch.privatize("y", i):
        for i in range(6):             y_rf[0:6, 0] = 0
            t[0] = 2 * x[i]            for i in range(6):
            y[0] += t[0]                   t[0] = 2 * x[i]
                                           y_rf[i, 0] += t[0]
                                       for i in range(6):
                                           y[0] += y_rf[i, 0]
    """
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    target, site = stage.loop_in_scope(sch.loop_sref(loop)), stage.site
    if target not in site.path:
        raise StructureError(f"loop {target.var.name} does not hold {stage}", "choose a loop around the block")
    if not all(isinstance(stmt, (For, Seq, If)) for stmt in site.path[site.path.index(target) : -1]):
        raise StructureError(f"a let stands between loop {target.var.name} and {stage}", "choose a loop inside the let")
    if find_update(stage.block)[1] is None:
        cause = f"the update of {stage} is not one whose terms may be folded in any order"
        raise DataflowError(cause, "choose a block that takes a sum, product, minimum, maximum or bitwise fold")
    loops = [each.stmt for each in site.loops[site.depth_of(target) :]]
    return sch.new_block(stage.sref_of(Privatizing(stage, target, 0, loops).apply()))
