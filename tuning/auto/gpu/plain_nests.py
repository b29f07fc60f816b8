"""Nests that were written without blocks: each iteration of an outer loop gets a thread, which runs all inside it."""

from __future__ import annotations

from loopwright.backends.targets.gpu import GpuTarget
from loopwright.ir.stmt import Block, For, While, statements
from loopwright.ir.visit import walk
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.gpu.rules import bind_the_rest
from loopwright.tuning.auto.plain_block import find_stage


def bind_plain_nests(sch: Schedule, root: BlockRV, target: GpuTarget) -> None:
    """A nest that turns out to be one plain stage is left to the other rules."""
    nests = [list(walk(nest)) for nest in statements(sch.get(root).body)]
    kinds = [{type(stmt) for stmt in nest} for nest in nests if not any(getattr(x, "thread", None) for x in nest)]
    if not any(Block not in each and For in each for each in kinds):
        return
    sch.attempt(lambda: sch.make_blocks(root))
    for block in sch.get_child_blocks(root):
        site = sch.state.accesses(sch.block_sref(root)).blocks[sch.get(block)].site
        if find_stage(sch, block) is None and not isinstance(site.path[0], While):
            bind_the_rest(sch, block, target)
