"""Finding blocks and loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import attrs

from loopwright.ir.analysis.declared_regions import touched_buffers
from loopwright.ir.stmt import Block
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.state.scope import BlockScope, child_blocks
from loopwright.schedule.state.sref import make_sref


def _handles(sch: ScheduleCore, function: str, blocks: Iterable[Block]) -> list[BlockRV]:
    return [sch.new_block(make_sref(function, block)) for block in blocks]


@primitive("GetSBlock", attrs=("name", "func_name"), pure=True)
def get_sblock(sch: ScheduleCore, name: str, func_name: str | None = None) -> BlockRV:
    """The block called `name`, in `func_name` or else in the function being worked on. "root" is the outermost."""
    return sch.new_block(sch.named_block(name, func_name))


@primitive("GetLoops", inputs=("block",), pure=True)
def get_loops(sch: ScheduleCore, block: BlockRV | str) -> list[LoopRV]:
    """The loops around `block`, outermost first, as far out as the block that encloses it."""
    sref = sch.block_sref(block)
    return [sch.new_loop(make_sref(sref.function, loop)) for loop in sch.state.loops_around(sref)]


@primitive("GetChildBlocks", inputs=("block_or_loop",), attrs=("legacy",), pure=True)
def get_child_blocks(
    sch: ScheduleCore, block_or_loop: BlockRV | LoopRV | str, *, legacy: bool = False
) -> list[BlockRV]:
    """The blocks under a block or a loop in program order, through loops and not into blocks.

    Those in a block's init are left out, as in TVM, unless `legacy` is set.
    """
    sref = sch.any_sref(block_or_loop)
    stmt = sch.state.stmt(sref)
    blocks = child_blocks(stmt)
    in_body = child_blocks(attrs.evolve(stmt, init=None)) if isinstance(stmt, Block) and stmt.init else blocks
    return _handles(sch, sref.function, sch.choose_legacy(legacy, lambda: blocks, in_body))


def _neighbours(
    sch: ScheduleCore, block: BlockRV | str, find: Callable[[BlockScope, Block], list[Block]]
) -> list[BlockRV]:
    sref = sch.block_sref(block)
    if (scope := sch.state.scope_root(sref)) is None:
        return []
    return _handles(sch, sref.function, find(sch.state.get_block_scope(scope), sch.state.stmt(sref)))


@primitive("GetProducers", inputs=("block",), pure=True)
def get_producers(sch: ScheduleCore, block: BlockRV | str) -> list[BlockRV]:
    """The earlier blocks of its scope that write what `block` reads, in the order of its reads, or what it writes."""
    return _neighbours(sch, block, BlockScope.producers)


@primitive("GetConsumers", inputs=("block",), pure=True)
def get_consumers(sch: ScheduleCore, block: BlockRV | str) -> list[BlockRV]:
    """The later blocks of its scope that read or overwrite what `block` writes, in program order."""
    return _neighbours(sch, block, BlockScope.consumers)


@primitive("GetOutputBlocks", inputs=("scope_block",), pure=True)
def get_output_blocks(sch: ScheduleCore, scope_block: BlockRV | str) -> list[BlockRV]:
    """The children of `scope_block` that write a buffer which it does not allocate."""
    sref = sch.block_sref(scope_block)
    root = sch.state.stmt(sref)
    own = set(root.allocations)
    return _handles(sch, sref.function, (b for b in child_blocks(root) if not own.issuperset(touched_buffers(b)[1])))
