"""`build`, as users call it: the back ends' build, after the steps that a search has only asked for."""

from __future__ import annotations

from loopwright.backends.kernel import Kernel
from loopwright.backends.targets.cpu import Target
from loopwright.backends.targets.gpu import GpuTarget
from loopwright.ir.stmt import IRModule, PrimFunc
from loopwright.schedule.postprocess import carry_out_requests, has_requests
from loopwright.schedule.schedule import Schedule


def build(x: Schedule | PrimFunc | IRModule, target: str | Target | GpuTarget = "llvm") -> Kernel:
    """Compile a schedule, a module or a function.

    `target` is "llvm" for this CPU with all its features, "llvm -mcpu=NAME", "cuda" or "cuda-sim". For a module of
    several functions, `kernel["name"]` gives each one's kernel, and the kernel itself is that of "main". Open
    `meta_schedule.*` requests are carried out first, on a copy.
    """
    from loopwright.backends import build as backends

    program = x.mod if isinstance(x, Schedule) else x
    if not isinstance(program, PrimFunc | IRModule) or not has_requests(program):
        return backends.build(x, target)
    sch = Schedule(program, seed=0)
    carry_out_requests(sch)
    return backends.build(sch.mod if isinstance(program, IRModule) else sch.mod["main"], target)
