"""Finds out whether a program's while loops end on some arguments, so that generated ones cannot hang a check.

A step is an iteration of a while loop, or of a loop inside one.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from loopwright.backends.binary import compile_function
from loopwright.backends.runtime.loaded import Loaded
from loopwright.backends.runtime.signature import Signature
from loopwright.backends.runtime.staging import Staged
from loopwright.backends.targets.cpu import host_target
from loopwright.ir.errors import KernelError
from loopwright.ir.expr import Buffer, Expr, Load, integer
from loopwright.ir.operators import binary, cast, plain
from loopwright.ir.stmt import Block, For, ForKind, If, PrimFunc, Stmt, Store, While, sequence
from loopwright.ir.visit import conjunction, has_while, map_children

#: The steps that one run of a while loop may take on generated arguments. They take under a second.
GENERATED_STEPS = 2**26
UNLIMITED_STEPS = 2**62


def with_step_limit(func: PrimFunc) -> PrimFunc:
    """`func` with serial loops and one more parameter, which `new_counters` makes and `steps_taken` reads."""
    counters = Buffer("steps", (integer(3),), "int64")
    limit, left, total = (Load(counters, (integer(at),)) for at in range(3))

    def put(element: Load, value: Expr | int) -> Stmt:
        return Store(counters, element.indices, cast("int64", value))

    def visit(old: Stmt, is_inside: bool) -> Stmt:
        stmt = map_children(old, lambda child: visit(child, is_inside or isinstance(old, While)))
        if isinstance(stmt, For):
            loop = attrs.evolve(stmt, kind=ForKind.SERIAL, thread=None)
            charge = put(left, binary("-", left, binary("max", plain(stmt.extent), 0)))
            return sequence([charge, loop]) if is_inside else loop
        if not isinstance(stmt, While):
            return stmt
        body = sequence([put(left, binary("-", left, 1)), stmt.body])
        limited = While(conjunction([binary(">", left, 0), stmt.condition]), body)
        ending = put(total, binary("+", total, binary("-", limit, left))), If(binary("<=", left, 0), put(limit, 0))
        return limited if is_inside else sequence([put(left, limit), limited, *ending])

    body = visit(func.body, False)
    assert isinstance(body, Block)
    return PrimFunc((*func.params, counters), body, func.name)


def new_counters(limit: int) -> Any:
    return np.array([limit, 0, 0], "int64")


def steps_taken(counters: Any, limit: int) -> int:
    """The steps of a whole call. Raises `KernelError` if a loop reached the limit."""
    if not counters[0]:
        raise KernelError(f"a while loop had not ended after {limit} steps")
    return int(counters[2])


def count_steps(func: PrimFunc, arguments: Sequence[Any], limit: int) -> int:
    """`steps_taken` for a call on copies of `arguments`. A program without a while loop is not run."""
    if not has_while(func.body):
        return 0
    if (key := ("step counter", func.params)) not in func.body.memo:
        signature = Signature.of(limited := with_step_limit(func))
        func.body.memo[key] = signature, Loaded(compile_function(limited, host_target()), signature)
    signature, loaded = func.body.memo[key]
    counters = new_counters(limit)
    staged = Staged(signature, signature.assign((*map(copy.copy, arguments), counters), {}))
    loaded.run(staged.slots())
    staged.finish()
    return steps_taken(counters, limit)
