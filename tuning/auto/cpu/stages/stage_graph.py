"""The graph of the stages in one scope: which blocks write and read each buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from loopwright.ir.analysis.declared_regions import touched_buffers
from loopwright.ir.expr import Buffer, Var
from loopwright.ir.stmt import Block
from loopwright.ir.visit import walk
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.cpu.catalog import Catalog
from loopwright.tuning.auto.operands import Values
from loopwright.tuning.auto.plain_block import PlainBlock, own_loops, summarize


class StageGraph:
    """A stage is known by its number in program order. It is `plain` if it is free to move and has loops of its own."""

    def __init__(
        self, sch: Schedule, scope: BlockRV, sizes: Values, is_open: Callable[[BlockRV], bool], catalog: Catalog
    ) -> None:
        self._sch, self._sizes, self._is_open, self._catalog = sch, sizes, is_open, catalog
        self.blocks = sch.get_child_blocks(scope)
        self._is_root = is_root_scope(sch, scope)
        self._temporaries = frozenset(sch.get(scope).allocations)
        self._summaries: dict[int, PlainBlock | None] = {}
        self._readers: dict[Buffer, set[int]] = defaultdict(set)
        self._writers: dict[Buffer, set[int]] = defaultdict(set)
        for number, block in enumerate(self.blocks):
            for buffers, users in zip(touched_buffers(sch.get(block)), (self._readers, self._writers), strict=True):
                for buffer in buffers:
                    users[buffer].add(number)

    def plain(self, number: int) -> PlainBlock | None:
        if number not in self._summaries:
            sch, block = self._sch, self.blocks[number]
            is_free = self._is_open(block) and own_loops(sch, block) == sch.state.loops_around(sch.block_sref(block))
            self._summaries[number] = self._summarize(block) if is_free else None
        return self._summaries[number]

    def _summarize(self, block: BlockRV) -> PlainBlock | None:
        work = partial(summarize, self._sch, block, self._sizes)
        if not self._is_root:  # Its summary depends on the loops around the scope too.
            return work()
        nest = (*own_loops(self._sch, block), self._sch.get(block))[0]
        return self._catalog.remember((id(block), nest, *self._sizes.items()), work)

    def find_next(self, number: int) -> PlainBlock | None:
        """The stage that follows directly, if it is plain."""
        later = (each for each in range(number + 1, len(self.blocks)) if self._sch.is_live(self.blocks[each]))
        return next(map(self.plain, later), None)

    def consumers(self, number: int, stage: PlainBlock) -> set[int]:
        return {reader for output in stage.outputs for reader in self._readers[output.buffer]} - {number}

    def producers(self, stage: PlainBlock) -> set[int]:
        return {writer for operand in stage.inputs for writer in self._writers[operand.buffer]}

    def is_movable(self, number: int, stage: PlainBlock) -> bool:
        """Whether it alone writes its outputs, which are temporaries, one element at each of its spatial points."""
        is_own = all(x.buffer in self._temporaries and self._writers[x.buffer] == {number} for x in stage.outputs)
        indices = (index for output in stage.outputs for index in output.indices)
        is_direct = all(not x.terms or (len(x.terms) == 1 and isinstance(next(iter(x.terms)), Var)) for x in indices)
        return is_own and is_direct and stage.is_regular and not stage.feedback

    def note_inlined(self, number: int, stage: PlainBlock) -> None:
        consumers = self.consumers(number, stage)
        for operand in stage.inputs:
            self._readers[operand.buffer] = self._readers[operand.buffer] - {number} | consumers
        for consumer in (number, *consumers):
            self._summaries.pop(consumer, None)

    def note_taken(self, number: int) -> None:
        """The stage has joined a group."""
        self._summaries[number] = None


def is_root_scope(sch: Schedule, scope: BlockRV) -> bool:
    return sch.state.scope_root(sch.block_sref(scope)) is None


def holds_blocks(block: Block) -> bool:
    return any(isinstance(stmt, Block) for child in block.children for stmt in walk(child))
