"""A sentence for each nest with real work that one thread of a GPU is left to run."""

from __future__ import annotations

from collections.abc import Iterator

from loopwright.backends.cuda.passes.check_bindings import title_of
from loopwright.backends.lowering.costs import HOT_WORK, likely_extent, work
from loopwright.backends.targets.gpu import AXES
from loopwright.ir.stmt import For, PrimFunc, statements
from loopwright.ir.visit import free_variables, size_variables, walk


def describe_slow_nests(func: PrimFunc) -> Iterator[str]:
    """A loop over a symbolic size may be long."""
    sizes = set(size_variables(func))
    for nest in statements(func.body.body):
        loops = [stmt for stmt in walk(nest) if isinstance(stmt, For)]
        is_long = work(nest) >= HOT_WORK or any(free_variables(loop.extent) & sizes for loop in loops)
        if is_long and all(likely_extent(loop) == 1 for loop in loops if loop.thread in AXES):
            yield (
                f"{title_of(nest)} runs on one thread of the GPU, far slower than on a CPU: no rule found a loop of it "
                "to bind. If its outer loop counts steps, call a kernel for one step from Python"
            )
