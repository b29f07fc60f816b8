"""Nests of several blocks that the scheduler keeps in one piece, and those that it must not."""

import warnings

import attrs
import pytest

import loopwright as lw
from loopwright.backends.profiling.facts import inspect_nests
from support.compiled import arguments_for, assert_matches_interpreter
from support.generators.auto.cases import miniature_scheduler
from support.scheduling import program

AVX2, AVX512 = (attrs.evolve(lw.parse_target(f"llvm -mcpu={cpu}"), cores=4) for cpu in ("znver3", "skylake-avx512"))
both_widths = pytest.mark.parametrize("target", [AVX2, AVX512], ids=["avx2", "avx512"])


def distances(count, length):
    return program(
        f"a[{count}, {length}] b[{length}] y[{count}]",
        f"""
        for s in range({count}):
            d = np.zeros(({length} + 1, {length} + 1), np.int32)
            for i, j in T.grid({length}, {length}):
                d[i + 1, j + 1] = a[s, i] * b[j] + min(d[i, j], min(d[i, j + 1], d[i + 1, j]))
            y[s] = d[{length}, {length}]
        """,
    )


def subsequences(count, length):
    """Only the block that stores `corner` reads it."""
    return program(
        f"a[{count}, {length}] b[{length}] y[{count}]",
        f"""
        for s in range({count}):
            row = np.zeros({length + 1}, np.int32)
            for i in range({length}):
                corner = T.int32(0)
                for j in range({length}):
                    above = row[j + 1]
                    row[j + 1] = corner + 1 if a[s, i] == b[j] else max(above, row[j])
                    corner = above
            y[s] = row[{length}]
        """,
    )


def eliminations(count, size):
    return program(
        f"m[{count}, {size}, {size}]:float32 y[{count}]:float32",
        f"""
        for s in range({count}):
            a = np.empty(({size}, {size}), np.float32)
            for i, j in T.grid({size}, {size}):
                a[i, j] = m[s, i, j]
            for k in range({size}):
                for i in range(k + 1, {size}):
                    f = a[i, k]
                    for j in range(k + 1, {size}):
                        a[i, j] -= f * a[k, j]
            y[s] = a[{size} - 1, {size} - 1]
        """,
    )


def variances(count, window):
    return program(
        f"x[{count + window}] y[{count}]",
        f"""
        for t in range({count}):
            total, squares = T.int32(0), T.int32(0)
            for k in range({window}):
                total += x[t + k]
                squares += x[t + k] * x[t + k]
            y[t] = squares * {window} - total * total
        """,
    )


def pair_totals(count, axes):
    return program(
        f"p[{axes}, {count}] y[1]",
        f"""
        for i in range({count}):
            for j in range(i):
                r = T.int32(0)
                for d in range({axes}):
                    r += p[d, i] * p[d, j]
                y[0] += r * r
        """,
    )


@both_widths
@pytest.mark.parametrize(
    "func",
    [distances(512, 40), subsequences(512, 90), eliminations(20000, 5), variances(2000000, 12), pair_totals(3000, 3)],
    ids=["distances", "subsequences", "eliminations", "variances", "pair_totals"],
)
def test_a_nest_gets_threads_and_lanes_without_large_temporaries(func, target):
    with warnings.catch_warnings():
        warnings.simplefilter("error", lw.PerformanceWarning)
        sch = lw.auto_schedule(func, target)
    hottest = max(inspect_nests(sch.mod["main"], target), key=lambda facts: facts.cycles)
    assert hottest.lanes_used > 0.7 and hottest.tasks >= target.cores
    assert "Distribute" not in {inst.kind.name for inst in sch.trace.insts}


@pytest.mark.parametrize(
    "func", [distances(37, 16), distances("n", 16), pair_totals(70, 3)], ids=["ragged", "symbolic", "pair_totals"]
)
def test_a_whole_nest_keeps_its_results(func):
    with miniature_scheduler():
        sch = lw.auto_schedule(func, AVX2)
    steps = {inst.kind.name for inst in sch.trace.insts}
    assert {"Split", "Parallel"} <= steps and "Distribute" not in steps
    for size in (1, 21):
        assert_matches_interpreter(func, *arguments_for(func, n=size), kernel=lw.build(sch))


@pytest.mark.parametrize("length", ["n", 2000])
def test_a_temporary_that_may_be_large_is_not_copied_for_each_lane(length):
    with pytest.warns(lw.PerformanceWarning, match="runs scalar"):
        sch = lw.auto_schedule(distances(512, length), AVX2)
    assert sch.get(sch.get_loops("y")[-1]).var.name == "s"


def test_a_nest_whose_lanes_would_take_different_turns_is_reported_as_scalar():
    body = """
        for i in range(3000000):
            s = T.int32(0)
            for k in range(a[i, 0] % 16):
                s = s * 3 + a[i, k]
            y[i] = s
    """
    with pytest.warns(lw.PerformanceWarning, match="runs scalar"):
        lw.auto_schedule(program("a[3000000, 16] y[3000000]", body), AVX2)


@both_widths
def test_a_matrix_product_in_plain_loops_still_gets_its_tiles(target):
    func = program(
        "a[300, 400]:float32 b[400, 500]:float32 y[300, 500]:float32",
        """
        for i, j in T.grid(300, 500):
            s = T.float32(0)
            for k in range(400):
                s += a[i, k] * b[k, j]
            y[i, j] = T.max(s, 0)
        """,
    )
    assert {"Distribute", "Unroll"} <= {inst.kind.name for inst in lw.auto_schedule(func, target).trace.insts}


def test_a_block_that_exchanges_neighbours_is_seen_to_carry_a_dependence():
    func = program(
        "x[40000, 12]",
        """
        for s, turn, j in T.grid(40000, 11, 11):
            low, high = T.min(x[s, j], x[s, j + 1]), T.max(x[s, j], x[s, j + 1])
            x[s, j], x[s, j + 1] = low, high
        """,
    )
    (facts,) = inspect_nests(lw.auto_schedule(func, AVX2).mod["main"], AVX2)
    assert facts.lanes_used > 2 / AVX2.lanes("int32")
