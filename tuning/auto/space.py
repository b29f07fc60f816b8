"""The default search space of a target: the caller's rules, and then the target's own scheduler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from loopwright.backends.targets.cpu import Target
from loopwright.backends.targets.gpu import GpuTarget
from loopwright.ir.errors import ArgumentError
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.cpu.arranging import Outcome
from loopwright.tuning.auto.cpu.scheduler import CpuScheduler
from loopwright.tuning.auto.estimates import describe
from loopwright.tuning.auto.gpu.plain_nests import bind_plain_nests
from loopwright.tuning.auto.gpu.rules import GPU_RULES
from loopwright.tuning.auto.operands import Values
from loopwright.tuning.search.features import Features

#: Schedules a block if it knows how, with sampling instructions for its choices, and otherwise leaves it alone.
Rule = Callable[[Schedule, BlockRV, Any], object]


class DefaultSpace:
    """Each of the caller's `rules` sees every top-level block, last to first. What they shape is then left alone.

    With `generic`, a CPU's blocks get only the generic template, which shows what a search finds by itself. With
    `sizes`, one decision is whether to schedule for those values of the symbolic sizes, in place of making versions.
    """

    def __init__(
        self,
        target: Target | GpuTarget,
        rules: Sequence[Rule] | None = None,
        *,
        generic: bool = False,
        sizes: Values | None = None,
    ) -> None:
        if rules is not None and (not isinstance(rules, Sequence) or not all(map(callable, rules))):
            raise ArgumentError("rules must be a list of functions that each take a schedule, a block and a target")
        self._target, self._rules = target, tuple(rules or ())
        #: What the latest run of a CPU's scheduler made of each function.
        self.outcomes: dict[str, Outcome] = {}
        self._scheduler = None if isinstance(target, GpuTarget) else CpuScheduler(target, generic, sizes or {})

    def describe_latest(self) -> Features:
        """What the cost model expects of the schedule that the latest run made."""
        return describe(self.outcomes.values())

    def __call__(self, sch: Schedule) -> None:
        functions = list(sch.mod.functions)
        for name in functions:
            if len(functions) > 1:
                sch.work_on(name)
            root = sch.get_block("root")
            before = sch.get(root)
            if isinstance(self._target, GpuTarget):
                bind_plain_nests(sch, root, self._target)
            for rule in (*self._rules, *(() if self._scheduler else GPU_RULES)):
                for block in reversed(sch.get_child_blocks(root)):
                    if sch.is_live(block):
                        rule(sch, block, self._target)
            if self._scheduler:
                self.outcomes[name] = self._scheduler.run(sch, root, before)
