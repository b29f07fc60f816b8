"""From a function to LLVM IR for a CPU: the code of each nest, and the plan that calls them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from loopwright.backends import abi
from loopwright.backends.abi import Generated, NestCall
from loopwright.backends.nests.lower import NestCode, generate_nest, merge_definitions
from loopwright.backends.nests.planner import Planner
from loopwright.backends.nests.split import KernelNest, SplitFunction, split_function
from loopwright.backends.runtime.plan import Plan, driver_text
from loopwright.backends.targets.cpu import Target
from loopwright.ir.stmt import PrimFunc
from loopwright.ir.transform.shrink_windows import shrink_windows

_Lower = Callable[[KernelNest], NestCode]
_HEAP_DECLARATIONS = {abi.ALLOCATE: f"declare ptr @{abi.ALLOCATE}(i64)", abi.FREE: f"declare void @{abi.FREE}(ptr)"}


def generate(func: PrimFunc, target: Target, lower: _Lower | None = None) -> tuple[Generated, list[NestCode]]:
    """The code of the whole function, and that of each different nest in it. `lower` stands in for `generate_nest`."""
    split = split_function(shrink_windows(func), by_version=True)
    lower = lower or functools.partial(generate_nest, target=target)
    return _join_one(split, lower) if len(split.nests) == 1 else _join_several(split, lower, target)


def plan_text(plan: Plan, codes: Iterable[NestCode], target: Target) -> str:
    """The LLVM IR of a body that hands `plan` to the driver, with the nests that it calls."""
    definitions = (_HEAP_DECLARATIONS if plan.uses_heap else {}) | merge_definitions(codes)
    return "\n".join([*definitions.values(), plan.text(abi.BODY, target.function_attributes), driver_text()])


def _join_one(split: SplitFunction, lower: _Lower) -> tuple[Generated, list[NestCode]]:
    """The only nest is the body, and needs no driver."""
    (nest,) = split.nests
    code = lower(nest)
    text = "\n".join(code.definitions.values()).replace(code.symbol, abi.BODY) + "\n"
    calls = (NestCall(nest.title, code.symbol),)
    return Generated(text, code.errors, (*split.notes, *code.notes), code.temporaries, calls), [code]


def _join_several(split: SplitFunction, lower: _Lower, target: Target) -> tuple[Generated, list[NestCode]]:
    planner = Planner(split, lower)
    plan = planner.plan()
    codes = list({code.symbol: code for _, code in planner.calls}.values())
    text = plan_text(plan, codes, target)
    notes = tuple(dict.fromkeys([*split.notes, *(note for _, code in planner.calls for note in code.notes)]))
    calls = tuple(NestCall(nest.title, code.symbol) for nest, code in planner.calls[-len(split.nests) :])
    return Generated(text, tuple(planner.errors), notes, tuple(dict.fromkeys(planner.temporaries)), calls, plan), codes
