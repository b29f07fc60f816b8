"""Schedules that the generator once found wrong. Each must be refused, or keep the result."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from support.scheduling import assert_keeps_result, program, stage, temporary


def total(rows, stages):
    """A[n, rows] and a result whose `stages` sum over n."""
    n = te.var("n")
    A = te.placeholder((n, rows), "int32", "A")
    return te.create_prim_func([A, stages(A, n, te.reduce_axis((0, n), "k"))])


def column_sums(A, n, k):
    return te.compute((A.shape[1],), lambda i: te.sum(A[k, i], axis=k, init=7), "S")


def sums_of_a_stage(A, n, k):
    return column_sums(te.compute(A.shape, lambda i, j: A[i, j] + 1, "B"), n, k)


def double_sums(A, n, k):
    j = te.reduce_axis((0, n), "j")
    return te.compute((A.shape[1],), lambda i: te.sum(A[j, i] * A[k, i], axis=[j, k], init=7), "S")


def first_sum_for_each_row(A, n, k):
    S = te.compute((n,), lambda i: te.sum(A[k, 0], axis=k, init=7), "S")
    return te.compute((n,), lambda i: S[0], "C")


def cancelling_index(A, n, k):
    B = te.compute(A.shape, lambda i, j: A[i - i, j], "B")
    return te.compute(A.shape, lambda i, j: B[i, j], "C")


def split_off_a_unit_loop(sch):
    i, k = sch.get_loops("S")
    sch.reorder(k, i)
    sch.split(i, [8, None], preserve_unit_iters=False)


def cache_after_fusing_a_ragged_sum(sch):
    i, k = sch.get_loops("S")
    sch.split(i, [None, 16])
    sch.fuse(*sch.split(k, [None, 3]))
    sch.cache_write("S", 0, "global")


def fuse_under_a_loop_of_the_same_size(sch):
    i, j, k = sch.get_loops("S")
    sch.reorder(j, i)
    sch.fuse(i, k)


CASES = {
    "unit loop in a predicate": (column_sums, split_off_a_unit_loop),
    "cached empty sum": (column_sums, cache_after_fusing_a_ragged_sum),
    "fused empty sum": (double_sums, fuse_under_a_loop_of_the_same_size),
    "empty sum moved to its producer": (
        sums_of_a_stage,
        lambda sch: sch.reverse_compute_at("S", sch.get_loops("B")[1], preserve_unit_loops=True),
    ),
    "empty sum moved to its consumer": (
        first_sum_for_each_row,
        lambda sch: sch.compute_at("S", sch.get_loops("C")[0], preserve_unit_loops=True),
    ),
    "variable that cancels": (cancelling_index, lambda sch: sch.compute_inline("B")),
}


@pytest.mark.parametrize("name", CASES)
def test_the_steps_are_accepted_or_refused_as_known_and_right(name):
    stages, steps = CASES[name]
    func = total(3, stages)
    sch = lw.Schedule(func, debug_mask="all")
    if name == "fused empty sum":
        with pytest.raises(lw.Refusal, match="may be empty"):
            steps(sch)
    else:
        steps(sch)
        assert sch.mod["main"] is not func
    kernel = lw.build(sch)
    for size in (0, 1, 4):
        a = np.arange(size * 3, dtype="int32").reshape(size, 3)
        shape = [extent.value if hasattr(extent, "value") else size for extent in func.params[1].shape]
        expected, interpreted, compiled = (np.full(shape, -1, "int32") for _ in range(3))
        lw.interpret(func, a, expected)
        lw.interpret(sch, a, interpreted)
        kernel(a, compiled)
        assert interpreted.tolist() == compiled.tolist() == expected.tolist()


def test_an_inlined_buffer_leaves_every_list_of_reads():
    body = stage("y", "i=4 k=3", "y[vi] = y[vi] + A[vi, vk]", kinds="SR", init="y[vi] = B[vi]")
    func = program("A[4, 3] y[4]", temporary("B", 4) + stage("B", "i=4", "B[vi] = vi") + body)
    sch = lw.Schedule(func)
    sch.decompose_reduction("y", sch.get_loops("y")[0])
    sch.compute_inline("B")
    assert lw.parse(sch.mod.script()).script() == sch.mod.script()


def growing_sums(count):
    body = f"""
    for k in range(n):
        for i in range(T.min(k + 1, {count})):
            with T.block("y"):
                vk = T.axis.reduce(n, k)
                vi = T.axis.spatial({count}, i)
                with T.init():
                    y[vi] = 77
                y[vi] = y[vi] + A[vk]
    """
    return program(f"A[n] y[{count}]", body)


def test_spatial_bounds_that_use_an_empty_reduction_loop():
    func = growing_sums(1)
    assert_keeps_result(func, lw.Schedule(func))


def test_an_init_whose_first_iteration_is_excluded_runs_in_a_later_one():
    body = """
    for k in range(8):
        with T.block("y"):
            vk = T.axis.reduce(4, k // 2)
            T.where(1 <= k % 2)
            with T.init():
                y[0] = 77
            y[0] = y[0] + A[vk]
    """
    func = program("A[4] y[1]", body)
    assert_keeps_result(func, lw.Schedule(func))


def test_decomposing_a_triangular_reduction_that_may_be_empty():
    body = """
    for i in range(5):
        for k in range(T.min(i + 1, n)):
            with T.block("y"):
                vi = T.axis.spatial(5, i)
                vk = T.axis.reduce(n, k)
                with T.init():
                    y[vi] = 77
                y[vi] = y[vi] + A[vk]
    """
    sch = lw.Schedule(func := program("A[n] y[5]", body))
    sch.decompose_reduction("y", sch.get_loops("y")[0])
    assert_keeps_result(func, sch)


def test_the_layout_of_a_reduction_with_no_terms_stays():
    body = stage("y", "i=7 j=0", "y[0] = y[0] - A[vi, vj]", kinds="RR", init="y[0] = 7")
    sch = lw.Schedule(program("A[7, 0] y[1]", body))
    with pytest.raises(lw.ScheduleError, match="has no terms"):
        sch.transform_block_layout("y", lambda i, j: (j % 16, i, j // 16))


def test_a_sum_that_may_be_empty_does_not_wait_for_a_last_iteration():
    rows = stage("B", "i=n k=5", "B[vi] = B[vi] + A[vi, vk]", kinds="SR", init="B[vi] = 7")
    total = stage("y", "i=n", "y[0] = y[0] + B[vi]", kinds="R", init="y[0] = 77")
    sch = lw.Schedule(func := program("A[n, 5] y[1]", temporary("B", "n") + rows + total))
    assert not sch.attempt(lambda: sch.reverse_compute_at("y", sch.get_loops("B")[1]))
    assert_keeps_result(func, sch)


@pytest.mark.parametrize("factors", [[None, 8], [None, 3], [2, 2], [None, 2]])
def test_a_split_of_a_loop_that_grows_with_the_terms_adds_no_init(factors):
    sch = lw.Schedule(func := growing_sums(3))
    assert sch.attempt(lambda: sch.split(sch.get_loops("y")[1], factors)) == (factors == [None, 2])
    assert_keeps_result(func, sch)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_cache_around_a_loop_with_loaded_bounds_is_no_longer_than_its_buffer(dtype):
    func = lw.parse(f"""
@T.prim_func
def main(ends: T.Buffer((2,), "{dtype}"), y: T.Buffer((12,), "int32"), n: T.int32):
    for i in range(ends[1]):
        y[n - i] += y[n - i + 1]
""")
    sch = lw.Schedule(func)
    sch.make_blocks("root")
    copies = sch.cache_inplace("y", 0, "local")
    assert [int(sch.get(sch.get_loops(copy)[-1]).extent) for copy in copies] == [12, 12]
    lw.build(sch)(np.array([8, 3], dtype), y := np.ones(12, "int32"), 8)
    assert y.tolist() == [1] * 6 + [4, 3, 2, 1, 1, 1]


def test_blockize_leaves_no_dropped_loop_in_the_bounds_of_its_init():
    func = lw.parse("""
@T.prim_func
def main(A: T.Buffer((3, 1), "int32"), y: T.Buffer((), "int32")):
    for i in range(3):
        for j in range(T.min(i + 1, 1)):
            with T.sblock("y"):
                vi = T.axis.reduce(3, i)
                vj = T.axis.reduce(1, j)
                with T.init():
                    y[()] = 7
                y[()] = y[()] * 2 + A[vi, vj]
""")
    sch = lw.Schedule(func)
    sch.blockize(sch.get_loops("y")[0])
    assert_keeps_result(func, sch)


def test_a_split_of_a_computed_extent_compares_its_index_exactly():
    func = lw.parse("""
@T.prim_func
def main(y: T.Buffer((9,), "int32")):
    for r in range(9):
        for i in range(abs(r - 4) % 7):
            with T.sblock("y"):
                v = T.axis.spatial(9, r)
                y[v] = y[v] * 2 + 1
""")
    sch = lw.Schedule(func)
    sch.split(sch.get_loops("y")[1], [None, 3])
    assert_keeps_result(func, sch)
    assert lw.build(sch)().tolist() == [15, 7, 3, 1, 0, 1, 3, 7, 15]


def test_a_buffer_that_is_expanded_along_an_empty_loop_has_no_negative_extent():
    x = te.placeholder((3, 1), "int32", "x")
    func = te.create_prim_func([x, te.compute((3, 1), lambda i, j: x[i, j] + 1, "y")])
    sch = lw.Schedule(func)
    _, empty = sch.split_at(sch.get_loops("y")[1], "2")
    block = sch.get_child_blocks(sch.get_sblock("root"))[1]
    sch.write_at(empty, block, 0, "global")
    sch.expand_buffer(block, sch.get_loops(block)[1])
    assert_keeps_result(func, sch)
    assert lw.structural_equal(lw.parse(sch.mod.script()), sch.mod)


def test_make_blocks_does_not_hide_the_reduction_of_a_vector_loop():
    func = lw.parse("""
@T.prim_func
def main(x: T.Buffer((9,), "int32"), y: T.Buffer((), "int32")):
    for i in range(9):
        with T.sblock("y"):
            v = T.axis.reduce(9, i)
            with T.init():
                y[()] = 7
            for t in range(2):
                y[()] = T.min(x[v], y[()])
""")
    sch = lw.Schedule(func)
    sch.vectorize(*sch.get_loops("y"))
    with pytest.raises(lw.ScheduleError, match="before making the loop concurrent"):
        sch.make_blocks("y")
    assert lw.build(sch)(np.arange(11, 2, -1, dtype="int32")) == 3


def test_make_blocks_leaves_an_undecided_vector_loop_to_the_build():
    func = lw.parse("""
@T.prim_func
def main(p: T.Buffer((9,), "int32"), y: T.Buffer((9,), "int32")):
    for i in T.vectorized(9):
        y[p[i]] = i
""")
    sch = lw.Schedule(func)
    assert len(sch.make_blocks("root")) == 1
    assert lw.build(sch)(np.arange(8, -1, -1, dtype="int32")).tolist() == list(range(8, -1, -1))
