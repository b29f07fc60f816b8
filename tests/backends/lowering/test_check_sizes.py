"""Bounds checks that the sizes decide are made once, in front of their nest."""

import pytest

import loopwright as lw
from loopwright.backends.lowering.failures import own_checks
from loopwright.backends.lowering.nodes import RARE, VectorUnit
from loopwright.backends.lowering.pipeline import CPU_PASSES, check_sizes, lower
from loopwright.ir.stmt import For
from support.compiled import program
from support.generators.random_borders import scheduled
from support.generators.random_lengths import assert_same_outcome, check_lengths_seed, filtered


def checks_in_loops(stmt):
    """Those outside the copy for sizes that fail."""
    if isinstance(stmt, For) and RARE in stmt.annotations:
        return 0
    return len(list(own_checks(stmt))) + sum(map(checks_in_loops, stmt.children))


def lowered(sch):
    return lower(sch.mod["main"], VectorUnit(32, 16, 4), CPU_PASSES[: CPU_PASSES.index(check_sizes) + 1]).body


@pytest.mark.parametrize("schedule", ["none", "fused tiles", "register tile", "compute_at"])
@pytest.mark.parametrize("read", ["valid", "strided", "flipped"])
def test_no_check_stays_in_the_loops(read, schedule):
    assert checks_in_loops(lowered(scheduled(filtered(read), schedule))) == 0


@pytest.mark.parametrize("guard", ["vx > vy", "X[0, 0] > 0", "n > 3"])
def test_a_read_that_may_be_skipped_demands_nothing_of_the_sizes(guard):
    assert checks_in_loops(lowered(scheduled(filtered("valid", guard), "tile"))) > 0


@pytest.mark.parametrize(
    "body",
    [
        "if j < s: Y[i, j] = X[i, j]",
        "if j < 1024: Y[i, j] = X[i, j]",
        "Y[i, j] = X[i, j % 1024]",
        "Y[i, j] = X[i, j % s]",
        "Y[i, j] = X[i, j - j // 4]",
        "Y[i, j] = X[i, j * (n - j)]",
    ],
)
def test_a_worst_case_that_the_loops_may_not_reach_demands_nothing(body):
    signature = 'X: T.Buffer(("m", "w"), "int32"), Y: T.Buffer(("m", "n"), "int32"), s: T.int32'
    func = program(signature, f"m, n, w = T.int64(), T.int64(), T.int64()\nfor i, j in T.grid(m, n):\n    {body}")
    assert checks_in_loops(lowered(lw.Schedule(func))) == 1


def test_an_input_that_is_one_element_short_is_an_error():
    kernel = lw.build(scheduled(func := filtered("valid"), "fused tiles"))
    for h, w in ((6, 21), (9, 30), (5, 21), (6, 20)):
        assert_same_outcome(func, kernel, h, w, 5, 19)
    assert_same_outcome(func, kernel, 0, 0, 5, 0)


@pytest.mark.parametrize("seed", range(12))
def test_generated_filters(seed):
    check_lengths_seed(seed)
