"""Names for new blocks that no other block of the function has."""

from __future__ import annotations

import attrs

from loopwright.ir.stmt import Block, Stmt
from loopwright.ir.transform.rename import fresh_copy
from loopwright.ir.visit import rewrite_stmt
from loopwright.schedule.state.state import ScheduleState


class BlockNames:
    """Hands out each name once: `stem`, or else the first free one of `stem_1`, `stem_2`, ..."""

    def __init__(self, state: ScheduleState, function: str) -> None:
        self._state, self._function = state, function
        self._given: set[str] = set()
        self._last: dict[str, int] = {}

    def take(self, stem: str) -> str:
        name = stem = stem[:200]
        while name in self._given or self._state.find_blocks(self._function, name):
            self._last[stem] = self._last.get(stem, 0) + 1
            name = f"{stem}_{self._last[stem]}"
        self._given.add(name)
        return name

    def copy_of(self, stmt: Stmt) -> Stmt:
        """A fresh copy that can stand beside `stmt`, since each block in it takes a name of its own."""

        def rename(each: Stmt) -> Stmt:
            return attrs.evolve(each, name=self.take(each.name)) if isinstance(each, Block) else each

        return rewrite_stmt(fresh_copy(stmt), rename)
