"""auto_schedule and the default space: right for any program, and shaped by structure alone."""

import attrs
import pytest

import loopwright as lw
from loopwright import te
from loopwright.tuning.auto.space import DefaultSpace
from loopwright.tuning.search.decisions import drawn, run_space
from support.scheduling import program, stage
from support.suite import SMALL_PROGRAMS

#: On a machine with small caches, even small programs are blocked and packed.
MANY_CORES = attrs.evolve(lw.parse_target("llvm"), l1_bytes=1024, l2_bytes=8192, l3_bytes=16384, cores=4)


def column_softmax(rows, columns):
    x, k = te.placeholder((rows, columns), name="X"), te.reduce_axis((0, rows), "k")
    e = te.compute(x.shape, lambda i, j: te.exp(x[i, j]), "e")
    total = te.compute((columns,), lambda j: te.sum(e[k, j], axis=k), "total")
    return te.create_prim_func([x, te.compute(x.shape, lambda i, j: e[i, j] / total[j], "Y")])


OTHER_PROGRAMS = {
    "column_sums": lw.ops.einsum("ij->j", (300, 170)),
    "dot": lw.ops.einsum("i,i->", (70001,), (70001,)),
    "outer": lw.ops.einsum("i,j->ij", (70,), (90,)),
    "permute": lw.ops.einsum("abc->cab", (20, 30, 40)),
    "both_transposed": lw.ops.einsum("ki,jk->ij", (33, 45), (50, 33)),
    "two_sums": lw.ops.einsum("ikl,klj->ij", (21, 5, 7), (5, 7, 40), dtype="float64"),
    "strided_conv": lw.ops.conv2d(1, 17, 15, 3, 20, kernel=5, stride=2),
    "column_softmax": column_softmax(30, 200),
    "scan": program("A[300, 400]", stage("A", "i=299 j=400", "A[vi + 1, vj] = A[vi + 1, vj] + A[vi, vj]")),
    "histogram": program("A[500] H[7]", stage("H", "i=500", "H[A[vi] % 7] = H[A[vi] % 7] + 1")),
    "empty": lw.ops.matmul(0, 5, 0),
    "symbolic_matmul": lw.ops.matmul("m", "n", "k"),
    "symbolic_dense": lw.ops.dense_relu("m", "n", "k"),
    "symbolic_gemv": lw.ops.gemv("m", "n"),
    "symbolic_softmax": lw.ops.softmax("m", "n"),
    "symbolic_norm": lw.ops.norm(1, "m", "n"),
}
PROGRAMS = SMALL_PROGRAMS | OTHER_PROGRAMS


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_auto_schedule_keeps_the_result_and_replays(name):
    sch = lw.auto_schedule(PROGRAMS[name])
    lw.verify(sch)
    lw.Trace.from_json(sch.trace.as_json()).apply_to_schedule(again := lw.Schedule(PROGRAMS[name]))
    assert again.mod.script() == sch.mod.script()


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_random_candidate_keeps_the_result(name):
    lw.verify(run_space(PROGRAMS[name], DefaultSpace(MANY_CORES), drawn, seed=len(name)))


@pytest.mark.parametrize(
    ("func", "kinds"),
    [
        (lw.ops.matmul(500, 700, 300), {"CacheRead", "Unroll", "Vectorize", "Parallel"}),
        (lw.ops.matmul("m", "n", "k"), {"Version", "PadEinsum", "CacheRead", "Vectorize", "Parallel"}),
        (lw.ops.matmul_int8(200, 300, 100), {"Tensorize", "Parallel"}),
        (lw.ops.dense_relu(100, 500, 300), {"ComputeInline", "TransformLayout", "ReverseComputeAt"}),
        (lw.ops.layernorm(500, 300), {"ComputeAt", "Parallel"}),
        (lw.ops.norm(1, 2000, 300), {"RFactor", "Parallel"}),
    ],
)
def test_the_plans_follow_the_structure(func, kinds):
    target = attrs.evolve(MANY_CORES, l1_bytes=2**15, l2_bytes=2**19, l3_bytes=2**24)
    assert kinds <= {row[0] for row in lw.auto_schedule(func, target).trace.as_json()[0]}


def test_a_users_rule_goes_first():
    def tile(sch, block, target):
        sch.unroll(sch.split(sch.get_loops(block)[0], [None, 3])[1])

    sch = lw.auto_schedule(lw.ops.matmul(60, 64, 64), rules=[tile])
    assert [int(sch.get(loop).extent) for loop in sch.get_loops("C")] == [20, 3, 64, 64]


def test_a_rule_that_only_reorders_keeps_its_order():
    def turn(sch, block, target):
        sch.reorder(*sch.get_loops(block)[::-1])

    sch = lw.auto_schedule(lw.ops.matmul(24, 32, 40), rules=[turn])
    assert [int(sch.get(loop).extent) for loop in sch.get_loops("C")] == [40, 32, 24]


def test_bad_input():
    with pytest.raises(lw.ArgumentError, match="PrimFunc"):
        lw.auto_schedule("matmul")
    with pytest.raises(lw.ArgumentError, match="rules"):
        lw.auto_schedule(lw.ops.gemv(4, 4), rules=[3])
