"""A sentence for each nest with real work that one thread of a GPU is left to run."""

from __future__ import annotations

from collections.abc import Iterator

from loopwright.backends.cuda.passes.check_bindings import title_of
from loopwright.backends.lowering.costs import HOT_WORK, likely_extent, work
from loopwright.backends.targets.gpu import AXES
from loopwright.ir.stmt import For, PrimFunc, statements
from loopwright.ir.visit import walk


def describe_slow_nests(func: PrimFunc) -> Iterator[str]:
    for nest in statements(func.body.body):
        bound = (stmt for stmt in walk(nest) if isinstance(stmt, For) and stmt.thread in AXES)
        if work(nest) >= HOT_WORK and all(likely_extent(loop) == 1 for loop in bound):
            yield (
                f"{title_of(nest)} runs on one thread of the GPU, far slower than on a CPU: no rule found a loop of it "
                "to bind. If its outer loop counts steps, call a kernel for one step from Python"
            )
