"""`auto_schedule` and draws from its space keep the results of generated programs, and of those that once failed."""

import collections
import itertools

import pytest

import loopwright as lw
from support.generators.auto.cases import FAMILIES, AutoCase, miniature_scheduler
from support.scheduling import assert_keeps_result, program, stage
from support.seeds import fuzz_seeds

_ITERATORS = 'vi, vj = T.axis.remap("SS", [i, j])'
FOUND = {
    "an_output_axis_that_no_factor_uses": program(
        "a[5] b[5, 6] c[6] y[7]",
        stage("y", "i=7 j=5 k=6", "y[vi] += a[vj] * b[vj, vk] * c[vk]", kinds="SRR", init="y[vi] = 0"),
    ),
    "a_condition_around_a_block": program(
        "a[60, 60] y[60, 60]",
        f"""
        for i in range(1, 60):
            for j in range(60):
                if a[i, j] > 0:
                    with T.block("y"):
                        {_ITERATORS}
                        y[vi, vj] = y[vi - 1, vj] + 1
                else:
                    with T.block("z"):
                        {_ITERATORS}
                        y[vi, vj] = 1
        """,
    ),
    "a_temporary_that_nothing_reads": program(
        "a[40, 40]",
        """
        t = T.sblock_alloc_buffer((40,), "int32")
        for i, j, k in T.grid(8, 12, 8):
            t[i] = a[1, i] // a[j + k, k]
        """,
    ),
    "a_let_around_a_nest": program(
        "a[90, 90] y[90, 90] z[90]",
        f"""
        for i in range(1, 90):
            x = a[i, 0]
            for j in range(90):
                with T.block("y"):
                    {_ITERATORS}
                    y[vi, vj] = y[vi - 1, vj] + x
            for j in range(90):
                with T.block("z"):
                    {_ITERATORS}
                    z[vj] += y[vi, vj] * x
        """,
    ),
}


def test_generated_programs_keep_their_results():
    counts = collections.Counter()
    for seed, family in zip(fuzz_seeds(len(FAMILIES)), itertools.cycle(FAMILIES)):
        case = AutoCase(family, seed)
        try:
            case.run(draws=1)
        except AssertionError as failure:
            raise AssertionError(f"AutoCase({family!r}, {seed}): {failure}") from failure
        counts += case.counts
    assert counts["schedules"] >= 1.5 * len(FAMILIES), counts
    assert counts["Vectorize"] >= len(FAMILIES) and counts["Parallel"] >= len(FAMILIES) // 3, counts
    assert all(counts[name] for name in ("symbolic", "frozen", "MakeBlocks", "ComputeInline", "ComputeAt")), counts


@pytest.mark.filterwarnings("ignore::loopwright.PerformanceWarning")
@pytest.mark.parametrize("name", FOUND)
def test_a_program_that_once_failed(name):
    with miniature_scheduler():
        sch = lw.auto_schedule(FOUND[name])
    assert_keeps_result(FOUND[name], sch)
