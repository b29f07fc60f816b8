"""Filters whose input and result name their lengths differently, so that only a call shows whether they fit."""

import contextlib
import random

import numpy as np
import pytest

import loopwright as lw
from support.compiled import program
from support.generators.random_borders import SCHEDULES, all_warm, scheduled

#: The subscripts of X at a tap `(va, vb)` of the result `(vy, vx)`.
READS = {
    "valid": "X[vy + va, vx + vb]",
    "strided": "X[2 * vy + va, 2 * vx + vb]",
    "flipped": "X[m - 1 - vy + va, w - 1 - vx - vb]",
    "upsampled": "X[vy // 2 + va, (vx + vb) // 3]",
    "turned": "X[vx + vb, vy + va]",
    "two reads": "X[vy + va, vx] - X[vy, vx + 2 * vb]",
    "padded": "T.if_then_else(vx + vb < w, X[vy + va, vx + vb], 0)",
    "triangle": "T.if_then_else(vx < vy, X[vy, vx + 1], 1)",
}


def filtered(read, guard="True"):
    return program(
        'X: T.Buffer(("h", "w"), "int32"), Y: T.Buffer(("m", "n"), "int32")',
        f"""
        h, w, m, n = T.int64(), T.int64(), T.int64(), T.int64()
        for y, x, a, b in T.grid(m, n, 2, 3):
            with T.sblock("Y"):
                vy, vx, va, vb = T.axis.remap("SSRR", [y, x, a, b])
                with T.init():
                    Y[vy, vx] = 0
                if {guard}:
                    Y[vy, vx] = Y[vy, vx] + {READS[read]}
        """,
    )


def assert_same_outcome(func, kernel, h, w, m, n):
    """The kernel fails where the interpreter does, and gives its result elsewhere."""
    x, expected, result = np.arange(h * w, dtype="int32").reshape(h, w), *np.ones((2, m, n), "int32")
    try:
        lw.interpret(func, x, expected)
    except lw.KernelError:
        with pytest.raises(lw.KernelError, match="reads X out of bounds"):
            kernel(x, result)
    else:
        kernel(x, result)
        np.testing.assert_array_equal(result, expected)


def check_lengths_seed(seed):
    rng = random.Random(seed)
    func = filtered(rng.choice(list(READS)), rng.choice(["True", "True", "vx + vb < n", "vx > vy", "vy % 2 == 0"]))
    sch = lw.Schedule(func)
    with contextlib.suppress(lw.ScheduleError):
        sch = scheduled(func, rng.choice(list(SCHEDULES)), rng.choice([4, 13, 16]))
    with all_warm():
        kernel = lw.build(sch)
    for _ in range(8):
        m, n = rng.choice([0, 1, 2, 3, 5]), rng.choice([0, 1, 3, 5, 17])
        h, w = (rng.choice([size, size, 2 * size, 17]) + rng.randrange(4) for size in (m, n))
        assert_same_outcome(func, kernel, h, w, m, n)


def run_lengths_seed(seed):
    """The counts of one case, and its failure or None, as tests/fuzz/run.py takes them."""
    try:
        check_lengths_seed(seed)
    except (AssertionError, lw.KernelError, pytest.fail.Exception) as error:
        return {}, f"a filter is wrong\n{error}"
    return {("filter", True): 1}, None
