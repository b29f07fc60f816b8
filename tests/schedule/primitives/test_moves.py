"""compute_at, reverse_compute_at, and inlining."""

import pytest

from loopwright.schedule.errors import BadArgumentError, CarriedDependenceError, DataflowError, StructureError
from support.scheduling import (
    assert_keeps_result,
    assert_refused,
    checked,
    extents,
    program,
    stage,
    temporary,
    two_stages,
)


def sum_then_scale(rows=7, columns=5, update="B[vi] + A[vi, vk]"):
    total = stage("B", f"i={rows} k={columns}", f"B[vi] = {update}", kinds="SR", init="B[vi] = 1")
    return program(
        f"A[{rows}, {columns}] C[{rows}]", temporary("B", rows) + total + stage("C", f"i={rows}", "C[vi] = B[vi] * 2")
    )


def with_overwrite():
    stages = stage("B", "i=8", "B[vi] = A[vi] * 2") + stage("clear", "i=8", "A[vi] = 0")
    return program("A[8] C[8]", temporary("B", 8) + stages + stage("C", "i=8", "C[vi] = B[vi] + A[vi]"))


@pytest.mark.parametrize("sizes", [(7, 5), ("n", 5), (7, "m"), ("n", "m")])
@pytest.mark.parametrize("is_reverse", [False, True])
def test_a_reduction_and_its_consumer_meet_in_ragged_tiles(sizes, is_reverse):
    sch = checked(func := sum_then_scale(*sizes))
    outer, _ = sch.split(sch.get_loops("B" if is_reverse else "C")[0], [None, 4])
    (sch.reverse_compute_at if is_reverse else sch.compute_at)("C" if is_reverse else "B", outer)
    sch.parallel(outer)
    assert_keeps_result(func, sch)


def test_an_order_sensitive_fold_moves_in_order():
    sch = checked(func := sum_then_scale(update="B[vi] * 2 + A[vi, vk]"))
    sch.split(sch.get_loops("B")[1], [None, 2])
    sch.compute_at("B", sch.get_loops("C")[0])
    assert_keeps_result(func, sch)


def test_unit_loops_are_kept_on_request():
    sch = checked(sum_then_scale())
    branch, (i,) = sch.copy(), sch.get_loops("C")
    sch.compute_at("B", i, preserve_unit_loops=True)
    branch.compute_at("B", branch.get_loops("C")[0])
    assert (extents(sch, "B"), extents(branch, "B")) == ([7, 1, 5], [7, 5])


def test_a_consumer_under_a_reduction_loop_waits_for_the_sum():
    sch = checked(func := sum_then_scale())
    sch.reverse_compute_at("C", sch.get_loops("B")[1])
    assert_keeps_result(func, sch)


def test_a_move_keeps_the_predicate():
    sch = checked(func := two_stages(where="i < 5"))
    sch.reverse_compute_at("C", sch.get_loops("B")[0])
    assert_keeps_result(func, sch)


def test_a_move_ignores_understated_reads():
    sch = checked(func := two_stages("T.reads(B[vi]); C[vi] = B[vi] + B[vi + 1]", outputs=9))
    sch.compute_at("B", sch.get_loops("C")[0])
    assert extents(sch, "B") == [9, 2]
    assert_keeps_result(func, sch)


def test_no_load_moves_across_an_overwrite():
    sch = checked(with_overwrite())
    b, (i,) = sch.get_block("B"), sch.get_loops("C")
    assert_refused(sch, lambda: sch.compute_at(b, i), DataflowError, "other values of A")
    assert_refused(sch, lambda: sch.compute_inline(b), DataflowError, "other values of A")


def test_a_consumer_keeps_instances_that_read_nothing():
    sch = checked(two_stages("C[vi] = T.if_then_else(vi < 10, B[vi], 0)", outputs=12))
    c, (i,) = sch.get_block("C"), sch.get_loops("B")
    assert_refused(sch, lambda: sch.reverse_compute_at(c, i), DataflowError, "exactly the instances")
    assert_refused(sch, lambda: sch.reverse_compute_inline(c), DataflowError, "would be lost")


def test_a_move_rechecks_concurrent_loops():
    rows = stage("B", "i=4 j=8", "B[vi, vj] = A[vi, vj] * 2")
    total = stage("C", "i=4 k=8", "C[vi] = C[vi] + B[vi, vk]", kinds="SR", init="C[vi] = 0")
    sch = checked(program("A[4, 8] C[4]", temporary("B", "4, 8") + rows + total))
    c, (_, j) = sch.get_block("C"), sch.get_loops("B")
    sch.parallel(j)
    assert_refused(sch, lambda: sch.reverse_compute_at(c, j), CarriedDependenceError, "parallel loop j")


def test_move_refusals():
    sch = checked(two_stages())
    b, c, (i,), (j,) = sch.get_block("B"), sch.get_block("C"), sch.get_loops("B"), sch.get_loops("C")
    assert_refused(sch, lambda: sch.compute_at(c, i), DataflowError, "the result C")
    assert_refused(sch, lambda: sch.compute_at(b, i), StructureError, "already inside")
    assert_refused(sch, lambda: sch.reverse_compute_at(b, j), DataflowError, "nothing in loop")
    assert_refused(sch, lambda: sch.compute_at(b, j, index=1), BadArgumentError, "index 1")


@pytest.mark.parametrize("consumer", ["C[vi] = B[vi] + B[9 - vi]", "C[vi] = B[A[vi] % 10]"])
def test_compute_inline(consumer):
    sch = checked(func := two_stages(consumer))
    sch.compute_inline("B")
    assert "B" not in sch.mod.script().replace("Buffer", "")
    assert_keeps_result(func, sch)


def test_an_inlined_value_still_wraps():
    first = stage("B", "i=8", "B[vi] = vi * 1000000000")
    func = program("C[8]", temporary("B", 8) + first + stage("C", "i=8", "C[vi] = T.Select(B[vi] < 0, 1, 2)"))
    sch = checked(func)
    sch.compute_inline("B")
    assert_keeps_result(func, sch)


def test_reverse_inline_keeps_both_guards():
    sch = checked(func := two_stages(outputs=7))
    sch.split(sch.get_loops("B")[0], [None, 4])
    sch.reverse_compute_inline("C")
    assert extents(sch, "B") == [3, 4]
    assert_keeps_result(func, sch)


def test_inline_refusals():
    sch = checked(sum_then_scale())
    b, c = sch.get_block("B"), sch.get_block("C")
    assert_refused(sch, lambda: sch.compute_inline(b), StructureError, "is a reduction")
    assert_refused(sch, lambda: sch.reverse_compute_inline(c), StructureError, "is a reduction")
    assert_refused(sch, lambda: sch.compute_inline(c), DataflowError, "must be stored")


def test_every_sampled_compute_location_is_accepted():
    func, decisions = two_stages(), set()
    for seed in range(12):
        sch = checked(func)
        sch.seed(seed)
        sch.compute_at("B", sch.sample_compute_location("B"))
        decisions.update(sch.trace.decisions.values())
        assert_keeps_result(func, sch)
    assert decisions == {-2, -1, 0}


@pytest.mark.parametrize("update", ["y[vi] + {}", "y[vi] * 3 + {}"], ids=["any order", "in order"])
@pytest.mark.parametrize(("element", "keeps_order"), [("vi - vk", False), ("vi + vk", True)])
def test_a_reduction_whose_terms_follow_its_producer_starts_with_its_init(update, element, keeps_order):
    store = "y[vi] = " + update.format(f"B[T.max(T.min({element}, 9), 0)]")
    body = stage("B", "i=10", "B[vi] = A[vi] * 2") + stage("y", "i=5 k=4", store, kinds="SR", init="y[vi] = 1")
    sch = checked(func := program("A[10] y[5]", temporary("B", 10) + body))
    assert sch.attempt(lambda: sch.reverse_compute_at("y", sch.get_loops("B")[0])) == keeps_order
    assert_keeps_result(func, sch)
