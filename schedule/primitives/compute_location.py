"""Sampling where a producer is computed."""

from __future__ import annotations

from collections.abc import Callable

from loopwright.ir.expr import find_constant
from loopwright.ir.stmt import For
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import Refusal
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.primitives.compute_at import move_producer
from loopwright.schedule.primitives.inline import inline_producer
from loopwright.schedule.rewrite.scoped_block import ScopedBlock
from loopwright.schedule.rewrite.wrapping import reducing_variables, spatial_variables
from loopwright.schedule.state.sref import SRef

INLINE, IN_PLACE = -2, -1


@primitive("SampleComputeLocation", inputs=("block",), pure=True)
def sample_compute_location(
    sch: ScheduleCore, block: BlockRV | str, decision: int | None = None, *, name: str | None = None
) -> LoopRV:
    """Draw a place for `compute_at` to put `block`, among those that it would accept.

    The decision is -2 to inline the block, -1 to leave it, or the number of a loop around its first consumer.
    """
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    loops, promising = _consumer_loops(stage)

    def is_valid(location: int) -> bool:
        if location == INLINE:
            return _is_accepted(stage, inline_producer)
        return location == IN_PLACE or (
            location in loops and _is_accepted(stage, lambda trial: move_producer(trial, loops[location], True, -1))
        )

    if decision is None:
        untried = [INLINE, IN_PLACE, *promising]
        while not is_valid(decision := sch.random.choice(untried)):
            untried.remove(decision)
    elif not is_valid(decision):
        nearest = next(
            (location for location in reversed(promising) if location < decision and is_valid(location)), IN_PLACE
        )
        decision = sch.misfit(f"{stage} cannot be computed at location {decision}", nearest)
    assert decision is not None
    sch.record_decision(decision)
    return sch.pseudo_loop(decision) if decision < 0 else sch.new_loop(loops[decision])


def _is_accepted(stage: ScopedBlock, step: Callable[[ScopedBlock], None]) -> bool:
    trial = stage.state.copy()
    trial.debug_mask, trial.enable_check = 0, True
    try:
        step(ScopedBlock(trial, stage.sref))
    except Refusal:
        return False
    return True


def _consumer_loops(stage: ScopedBlock) -> tuple[dict[int, SRef[For]], list[int]]:
    """The first consumer's loops by their number, and the numbers of those that a fresh draw tries.

    Left out: loops of one iteration, reduction loops with no spatial loop below, and everything from the first spatial
    loop below a reduction loop.
    """
    consumers = stage.state.get_block_scope(stage.scope).consumers(stage.block)
    if not consumers:
        return {}, []
    reducing = reducing_variables(consumers[0])
    spatial = spatial_variables(consumers[0]) - reducing
    loops = stage.state.loops_around(stage.sref_of(consumers[0]))
    promising, is_below_reduction = [], False
    for number, loop in enumerate(loops):
        if loop.var in spatial and is_below_reduction:
            break
        if loop.var in reducing:
            is_below_reduction = True
            if not any(inner.var in spatial for inner in loops[number:]):
                break
        if find_constant(loop.extent) != 1:
            promising.append(number)
    return dict(enumerate(map(stage.sref_of, loops))), promising
