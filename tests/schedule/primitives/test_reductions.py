"""rfactor and decompose_reduction, on every kind of reduction."""

import pytest

from loopwright.schedule.errors import DataflowError, StructureError
from support.scheduling import assert_keeps_result, assert_refused, checked, extents, gemv, program, stage

UPDATES = ["y[vi] + X", "X + y[vi] + 1", "y[vi] - X", "y[vi] * X", "T.max(y[vi], X)", "T.min(X, y[vi])"]
UPDATES += ["y[vi] & X", "y[vi] | X", "y[vi] ^ X"]


def argmax(keeps, columns=10):
    body = f"index: T.int32 = T.Select({keeps}, I[vi], vk); value: T.int32 = T.max(M[vi], A[vi, vk])"
    best = stage(
        "y", f"i=4 k={columns}", body + "; I[vi] = index; M[vi] = value", kinds="SR", init="I[vi] = -1; M[vi] = -99"
    )
    return program(f"A[4, {columns}] I[4] M[4]", best)


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize(("columns", "which"), [(10, 0), (10, 1), ("n", 1)])
def test_rfactor_on_ragged_tiles(update, columns, which):
    body = stage("y", f"i=4 k={columns}", "y[vi] = " + update.replace("X", "A[vi, vk]"), kinds="SR", init="y[vi] = 3")
    sch = checked(func := program(f"A[4, {columns}] y[4]", body))
    loop = sch.split(sch.get_loops("y")[1], [None, 4])[which]
    partial = sch.rfactor(loop, 0)
    sch.decompose_reduction(partial, sch.get_loops(partial)[1])
    assert_keeps_result(func, sch)


def test_rfactor_has_tvms_names_and_loops():
    sch = checked(gemv(columns=12))
    partial = sch.rfactor(sch.split(sch.get_loops("y")[1], [3, 4])[0], -1)
    block = sch.get(partial)
    assert (block.name, [it.var.name for it in block.iters]) == ("y_rf", ["vk_0", "vi", "vk_1"])
    assert (extents(sch, partial), extents(sch, "y")) == ([6, 3, 4], [6, 3])


@pytest.mark.parametrize("columns", [10, "n"])
def test_argmax_that_breaks_ties_by_index_is_a_reduction(columns):
    sch = checked(func := argmax("M[vi] > A[vi, vk] or (M[vi] == A[vi, vk] and I[vi] < vk)", columns))
    sch.rfactor(sch.split(sch.get_loops("y")[1], [None, 4])[1], 0)
    assert_keeps_result(func, sch)


def test_argmax_that_keeps_the_first_seen_is_decomposed_but_not_interleaved():
    sch = checked(func := argmax("M[vi] >= A[vi, vk]"))
    outer, inner = sch.split(sch.get_loops("y")[1], [None, 2])
    assert_refused(sch, lambda: sch.rfactor(inner, 0), DataflowError, "the order of its terms")
    sch.decompose_reduction("y", outer)
    assert_keeps_result(func, sch)


def test_a_partial_result_with_no_terms_stays_out_of_the_total():
    sch = checked(func := gemv(columns=5))
    sch.rfactor(sch.split(sch.get_loops("y")[1], [4, 2])[0], 0)
    assert_keeps_result(func, sch)


@pytest.mark.parametrize("where", ["i + k < 4", "i < 3", "0 < k"])
def test_decompose_runs_the_init_just_where_it_ran(where):
    sch = checked(func := gemv(where=where))
    sch.decompose_reduction("y", sch.get_loops("y")[0])
    assert_keeps_result(func, sch)


def test_decompose_under_a_fused_loop():
    sch = checked(func := gemv())
    block = sch.get_block("y")
    init = sch.decompose_reduction(block, sch.fuse(*sch.get_loops(block)))
    assert (sch.get(init).name, sch.get(block).name) == ("y_init", "y_update")
    assert_keeps_result(func, sch)


def test_reduction_refusals():
    sch = checked(gemv())
    y, (i, k) = sch.get_block("y"), sch.get_loops("y")
    sch.reorder(k, i)
    assert_refused(sch, lambda: sch.rfactor(i, 0), StructureError, "not a reduction loop")
    assert_refused(sch, lambda: sch.decompose_reduction(y, i), DataflowError, "inside the reduction loop k")
    sch.decompose_reduction(y, k)
    assert_refused(sch, lambda: sch.decompose_reduction(y, k), StructureError, "no init")
