"""version, and scheduling each version on its own."""

import pytest

import loopwright as lw
from loopwright.ir.analysis.accesses import collect_accesses
from loopwright.ir.analysis.boxes import bounding_box
from loopwright.ir.analysis.liveness import find_home, is_fully_written
from loopwright.ir.expr import TRUE
from loopwright.ir.stmt import Block
from loopwright.ir.visit import walk
from loopwright.schedule.errors import BadArgumentError, CarriedDependenceError, StructureError
from support.gpu import simulate
from support.scheduling import (
    assert_keeps_result,
    assert_refused,
    checked,
    extents,
    gemv,
    program,
    random_arrays,
    stage,
    temporary,
)

CONDITIONS = ["m <= 4", "m == 1", "k > 0 and n % 8 == 0", "m < n or not k < 3", "m * n > 40"]


def dense():
    """A producer, a product, and an epilogue."""
    before = stage("X", "i=m r=k", "X[vi, vr] = A[vi, vr] + 1")
    product = stage("C", "i=m j=n r=k", "C[vi, vj] += X[vi, vr] * B[vj, vr]", kinds="SSR", init="C[vi, vj] = 1")
    after = stage("D", "i=m j=n", "D[vi, vj] = T.max(C[vi, vj], 0)")
    return program(
        "A[m, k] B[n, k] D[m, n]", temporary("X", "m, k") + temporary("C", "m, n") + before + product + after
    )


def check(func, sch):
    """Sizes differ from each other, so that both versions of every condition run."""
    sizes = [(1, 8, 0), (1, 8, 3), (1, 5, 2), (4, 16, 2), (5, 3, 0), (0, 8, 2), (7, 7, 1), (3, 0, 5)]
    assert_keeps_result(func, sch, sizes=[dict(zip("mnk", each, strict=True)) for each in sizes])


def tile(sch, block):
    i, j, r = sch.get_loops(block)
    (i0, i1), (j0, j1) = sch.split(i, [None, 2]), sch.split(j, [None, 8])
    sch.reorder(j0, i0, r, i1, j1)
    sch.parallel(j0)
    sch.vectorize(j1)
    return j0, i0


def assert_nothing_is_zeroed(func):
    buffers = [buffer for stmt in walk(func.body) if isinstance(stmt, Block) for buffer in stmt.allocations]
    assert not [buffer.name for buffer in buffers if find_home(func, buffer).needs_zeroing]
    assert is_fully_written(func, func.params[-1])


@pytest.mark.parametrize("condition", CONDITIONS)
def test_each_version_takes_its_own_caches_and_tiles(condition):
    sch = lw.Schedule(func := dense())
    copy, original = sch.version(sch.get_loops("C")[0], condition)
    assert [sch.get(block).name for block in sch.get_child_blocks("root")] == ["X", "C_then", "C_else", "D"]
    assert [sch.get(*sch.get_child_blocks(loop)).name for loop in (copy, original)] == ["C_1", "C"]
    for name in ("C_1", "C"):
        columns, rows = tile(sch, name)
        packed = sch.cache_read(name, 1, "global")
        sch.compute_at(packed, columns)
        sch.transform_layout(name, ("read", 1), lambda j, r: (j // 8, r, j % 8))
        sch.reverse_compute_at(sch.cache_write(name, 0, "local"), rows)
        sch.decompose_reduction(name, sch.get_loops(name)[2])
    main = sch.mod["main"]
    assert [buffer.name for buffer in main.body.allocations] == ["X", "C"]
    assert_nothing_is_zeroed(main)
    sch.compute_at(sch.cache_read("D", 0, "local"), sch.get_loops("D")[0])
    sch.vectorize(sch.get_loops("X")[1])
    check(func, sch)


@pytest.mark.parametrize("condition", CONDITIONS[1:3])
def test_a_run_of_nests_takes_its_temporaries_along(condition):
    sch = checked(func := dense())
    sch.version(sch.get_loops("X")[0], condition, through=sch.get_loops("D")[0])
    sch.compute_inline("X_1")
    sch.reverse_compute_at("D_1", tile(sch, "C_1")[1])
    sch.compute_at("X", sch.get_loops("C")[0])
    sch.reverse_compute_at("D", sch.get_loops("C")[1])
    scopes = [sch.get(sch.get_block(name)) for name in ("root", "X_then", "X_else")]
    assert [[buffer.name for buffer in scope.allocations] for scope in scopes] == [[], ["C"], ["X", "C"]]
    assert_nothing_is_zeroed(sch.mod["main"])
    check(func, sch)


def test_steps_know_the_condition():
    sch = checked(func := dense())
    small, rest = sch.version(sch.get_loops("C")[0], "0 < m and m <= 4")
    assert_refused(sch, lambda: sch.split(rest, [1, 4]), BadArgumentError, "may be above 4")
    assert_refused(sch, lambda: sch.version(small, "m < 9"), BadArgumentError, "always True")
    one, few = sch.version(small, "m == 1 and n % 8 == 0")
    assert int(sch.get(one).extent) == 1
    (block,) = sch.get_child_blocks(one)
    sch.split(sch.get_loops(block)[1], [None, 4], disable_predication=True)
    assert sch.get(block).predicate == TRUE
    assert [int(sch.get(loop).extent) for loop in sch.split(few, [None, 4])] == [1, 4]
    assert_nothing_is_zeroed(sch.mod["main"])
    check(func, sch)


def test_a_small_bound_gives_constant_loops_and_buffers():
    sch = checked(func := dense())
    rows, _ = sch.version(sch.get_loops("C")[0], "m <= 4")
    _, j, r = sch.get_loops("C_1")
    sch.reorder(j, r, rows)
    sch.reverse_compute_at(sch.cache_write("C_1", 0, "local"), j)
    main = sch.mod["main"]
    uses = collect_accesses(main).of(*sch.get(sch.get_block("C_then")).allocations)
    assert [extent for _, extent in bounding_box(uses, 1)] == [4, 1]
    sch.unroll(*sch.split(rows, [4]))
    check(func, sch)


def test_versions_run_on_the_gpu():
    sch = checked(func := lw.ops.matmul("m", 32, 8))
    sch.version(sch.get_loops("C")[0], "m <= 4")
    for name, threads in (("C_1", 16), ("C", 32)):
        i, j, _ = sch.get_loops(name)
        sch.bind(i, "blockIdx.x")
        sch.bind(sch.split(j, [None, threads])[1], "threadIdx.x")
    for rows in (3, 6):
        simulate(sch, func, random_arrays(func, rows))


def test_a_reduction_that_is_not_empty_allows_more_steps():
    sch = checked(func := dense())
    sch.version(sch.get_loops("C")[0], "k > 2")
    _, j, r = sch.get_loops("C")
    assert_refused(sch, lambda: sch.fuse(j, r), StructureError, "may be empty")
    sch.fuse(*sch.get_loops("C_1")[1:])
    check(func, sch)


def test_the_layout_of_a_shared_buffer_does_not_rely_on_one_version():
    sch = checked(func := dense())
    sch.version(sch.get_loops("C")[0], "m <= 4")
    sch.transform_layout("C_1", "X", lambda i, r: (i // 4, r, i % 4))
    assert "(m + 3) // 4" in str(sch.mod["main"].body.allocations[0].shape[0])
    check(func, sch)


def test_a_step_inside_a_version_rechecks_its_concurrent_loops():
    rows = stage("B", "i=m j=8", "B[vi, vj] = A[vi, vj] * 2")
    total = stage("C", "i=m k=8", "C[vi] = C[vi] + B[vi, vk]", kinds="SR", init="C[vi] = 0")
    sch = checked(program("A[m, 8] C[m]", temporary("B", "m, 8") + rows + total))
    c, (i, j) = sch.get_block("C"), sch.get_loops("B")
    sch.version(i, "m <= 4", sch.get_loops(c)[0])
    sch.parallel(j)
    assert_refused(sch, lambda: sch.reverse_compute_at(c, j), CarriedDependenceError, "parallel loop j")


def test_rfactor_in_one_version():
    sch = checked(func := dense())
    sch.version(sch.get_loops("C")[0], "m * n < 8")
    partial = sch.rfactor(sch.split(sch.get_loops("C_1")[2], [None, 4])[1], 2)
    sch.vectorize(sch.get_loops(partial)[-1])
    assert [buffer.name for buffer in sch.get(sch.get_block("C_then")).allocations] == ["C.rf"]
    assert_nothing_is_zeroed(sch.mod["main"])
    check(func, sch)


def test_whole_tiles_are_told_from_the_last_by_an_outer_loop():
    sch = checked(func := gemv(rows=7))
    outer, inner = sch.split(sch.get_loops("y")[0], [None, 3])
    whole, _ = sch.version(inner, "i_0 < 2")
    sch.reorder(*reversed(sch.get_loops("y_1")))
    sch.compute_at(copy := sch.cache_read("y_1", 0, "local"), sch.get_loops("y_1")[0])
    assert extents(sch, copy) == [10, 3]
    sch.vectorize(whole)
    sch.parallel(sch.split(outer, [None, 2])[0])
    assert_keeps_result(func, sch)


def test_a_buffer_whose_shape_uses_an_outer_loop_follows_that_loop():
    row = 'for k in range(i):\n  with T.block("y"):\n   vi = T.axis.spatial(6, i)\n   vk = T.axis.reduce(6, k)\n'
    sch = checked(func := program("A[6, 6] y[6]", "for i in range(6):\n " + row + "   y[vi] += A[vi, vk]"))
    i, k = sch.get_loops("y")
    sch.rfactor(sch.version(k, "i > 2")[0], 0)
    sch.version(sch.split(i, [None, 2])[1], "i_0 == 1")
    assert_keeps_result(func, sch)


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("q < 4", "q is not"),
        ("j < 4", "j is not"),
        ("m <", "cannot be read"),
        ("", "not one expression"),
        ("import os", "not one expression"),
        ("__import__('os').getpid() > 0", "cannot be read"),
        ("A[0, 0] > 0", "cannot be read"),
        ("m / 2.0 < 3", "not made of comparisons"),
        ("m >= 0", "always True"),
        ("1 > 2", "always False"),
        ("m < 4 or " * 99 + "m < 4", "the limit is 500"),
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_condition_is_refused(condition, cause):
    sch = checked(dense())
    loop = sch.get_loops("C")[1]
    assert_refused(sch, lambda: sch.version(loop, condition), BadArgumentError, cause)


def test_other_refusals():
    sch = checked(dense())
    (first, _), (i, j, r) = sch.get_loops("X"), sch.get_loops("C")
    for through in (first, j):
        assert_refused(sch, lambda x=through: sch.version(i, "m < 4", x), StructureError, "does not follow")
    _, inner = sch.split(r, [None, 4])
    assert_refused(sch, lambda: sch.version(inner, "m < 4"), StructureError, "would then skip its init")
