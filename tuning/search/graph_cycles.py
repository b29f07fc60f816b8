"""The cycles that a candidate's micro-op graph predicts, for spaces with no cost model of their own.

It knows ports, lanes, registers and threads, but no caches. It takes about half as long as a build.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from loopwright.backends.profiling.facts import inspect_nests
from loopwright.backends.targets.cpu import Target
from loopwright.ir.analysis.constants import find_constant_part
from loopwright.ir.errors import BuildError
from loopwright.ir.stmt import Block, PrimFunc
from loopwright.ir.visit import walk
from loopwright.tuning.auto.cpu.pricing import LAUNCH_CYCLES, Context


def estimate_cycles(func: PrimFunc, target: Target, sizes: Mapping[str, int]) -> float:
    """Those of a call, without the stages that `freeze` runs once. Infinite if `func` does not build."""
    try:
        nests = inspect_nests(func, target, sizes)
    except BuildError:
        return math.inf
    frozen = {stmt.name for stage in find_constant_part(func).stages for stmt in walk(stage) if isinstance(stmt, Block)}
    speedup, total = Context(target, target.cores).speedup, 1.0
    for nest in nests:
        if not frozen.issuperset(nest.blocks) or not nest.blocks:
            shared = (nest.cycles - nest.serial_cycles) / speedup(nest.tasks)
            total += nest.serial_cycles + shared + nest.parallel_launches * LAUNCH_CYCLES
    return total
