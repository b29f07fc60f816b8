"""factor_product: contraction orders of an einsum."""

import itertools
import random

import numpy as np
import pytest

import loopwright as lw
from loopwright.ir.visit import size_variables
from loopwright.schedule.errors import BadArgumentError, DataflowError, StructureError
from loopwright.schedule.rewrite.sums import find_sum_of_products
from support.scheduling import assert_keeps_result, assert_refused, checked, extents, program, stage


def chain(dtype="int32", sizes=(2, 3, 4, 5, 6)):
    return lw.ops.einsum("ij,jk,kl,lm->im", *itertools.pairwise(sizes), dtype=dtype)


def summed(update, init="y[vi] = 3", loops="i=4 j=5 k=6", **options):
    return program("A[4, 5] B[5, 6] x[6] y[9]", stage("y", loops, update, kinds="SRR", init=init, **options))


@pytest.mark.parametrize(
    ("order", "nests"),
    [
        ([[0, 1], [0, 1]], [[2, 4, 3], [2, 5, 4], [2, 6, 5]]),
        ([[2, 3], [1, 2]], [[4, 6, 5], [3, 6, 4], [2, 6, 3]]),
        ([[1, 0], [1, 2]], [[2, 4, 3], [4, 6, 5], [2, 6, 4]]),
        ([[0, 3]], [[2, 3, 5, 6], [2, 6, 3, 4, 5]]),
        ([[0, 1, 2]], [[2, 5, 3, 4], [2, 6, 5]]),
    ],
    ids=["left", "right", "balanced", "outer-product", "three-at-once"],
)
def test_any_order_of_a_chain(order, nests):
    sch = checked(func := chain())
    blocks = [sch.factor_product("out", factors) for factors in order]
    assert [extents(sch, block) for block in (*blocks, "out")] == nests
    sch.vectorize(sch.get_loops(blocks[0])[-1])
    assert_keeps_result(func, sch)


@pytest.mark.parametrize("init", ["y[vi] = 3", "y[vi] = y[vi] * 2 + vk", None])
@pytest.mark.parametrize(
    ("term", "factors"),
    [
        ("- 2 * A[vi, vj] * (B[vj, vk] * -x[vk])", [0, 2, 3]),
        ("+ A[vi, vj] * B[vj, vk] * (x[vk] + vk) * vi", [0, 1, 2]),
        ("+ A[vi, vj] * x[vk]", [1]),
        ('+ T.Cast("int32", T.Cast("int8", A[vi, vj] * 40) * T.int8(9)) * B[vj, vk] * x[vk]', [1, 2]),
    ],
    ids=["signs", "all-axes", "one-factor", "narrow-product-is-one-factor"],
)
def test_forms_of_the_sum(term, factors, init):
    sch = checked(func := summed(f"y[vi] = y[vi] {term}", init))
    sch.factor_product("y", factors)
    assert "k" not in [sch.get(loop).var.name for loop in sch.get_loops("y")]
    assert_keeps_result(func, sch)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_any_size_may_be_zero(dtype):
    sch = checked(func := chain(dtype, "abcde"))
    sch.factor_product("out", [0, 1])
    sch.factor_product("out", [1, 2])
    scopes = [sch.get(block).name for block in sch.get_child_blocks("root")]
    assert scopes == (["out_then", "out_else"] if dtype == "float32" else ["out_product", "out_product_1", "out"])
    assert_keeps_result(func, sch, [{name: 3 * (name != empty) for name in "abcde"} for empty in "abcde-"])


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_all_factors_leave_the_loop_that_they_ignore(dtype):
    nest = stage("y", "i=m j=3 k=n", "y[vi, vj] -= A[vi, vk] * A[vi, vk]", kinds="SSR", init="y[vi, vj] = vj")
    sch = checked(func := program(f"A[m, n]:{dtype} y[m, 3]:{dtype}", nest))
    norms = sch.factor_product("y", [0, 1])
    assert [[sch.get(loop).var.name for loop in sch.get_loops(x)] for x in (norms, "y")] == [["i", "k"], ["i", "j"]]
    assert_keeps_result(func, sch, [{"m": 2, "n": 5}, {"m": 2, "n": 0}, {"m": 0, "n": 2}])


def test_an_empty_sum_does_not_meet_an_infinite_factor():
    sch = checked(lw.ops.einsum("ij,jk,k->i", (2, "n"), ("n", 3), (3,)))
    sch.factor_product("out", [0, 1])
    result = lw.build(sch)(np.ones((2, 0), "f"), np.ones((0, 3), "f"), np.full(3, np.inf, "f"))
    np.testing.assert_array_equal(result, [0, 0])


def test_no_load_leaves_its_buffer_when_another_loop_is_empty():
    nest = stage("y", "i=n j=3 k=3", "y[vi] += A[vi, vj] * A[0, vk] * A[0, vj]", kinds="SRR", init="y[vi] = 0")
    sch = checked(func := program("A[n, 3] y[n]", nest))
    sch.factor_product("y", [1, 2])
    assert_keeps_result(func, sch)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_verify_accepts_reassociated_floats(dtype):
    sch = checked(chain(dtype, (3, 17, 9, 12, 4)))
    sch.factor_product("out", [0, 1])
    sch.factor_product("out", [1, 2])
    lw.verify(sch)


def test_partial_sums_of_half_floats_do_not_overflow():
    sch = checked(lw.ops.einsum("ij,jk,k->i", (1, 64), (64, 1), (1,), dtype="float16"))
    sch.factor_product("out", [0, 1])
    result = lw.build(sch)(np.full((1, 64), 64, "e"), np.full((64, 1), 64, "e"), np.full(1, 1 / 64, "e"))
    np.testing.assert_array_equal(result, [4096])


PRODUCT = "y[vi] += A[vi, vj] * B[vj, vk] * x[vk]"


@pytest.mark.parametrize("factors", [[], [0, 0], [0, 1, 2, 3], [1, 3], [-1, 0]])
def test_bad_factors_are_refused(factors):
    sch = checked(summed(PRODUCT))
    assert_refused(sch, lambda: sch.factor_product("y", factors), BadArgumentError, "not some of the 3")


@pytest.mark.parametrize(
    ("func", "error", "cause"),
    [
        (summed("y[vi] = T.max(y[vi], A[vi, vj] * B[vj, vk] * x[vk])"), DataflowError, "not a sum of products"),
        (summed(PRODUCT, where="k <= j"), StructureError, "rectangle"),
        (summed(PRODUCT + " * k"), StructureError, "more than its iterators"),
        (summed(PRODUCT, init="y[vi] = 0; x[vi] = 1"), DataflowError, "writes another buffer"),
        (summed(PRODUCT.replace("y[vi]", "y[vi + vj]")), DataflowError, "no element of its own"),
    ],
    ids=["max", "predicate", "loop-variable", "init", "moving"],
)
def test_other_blocks_are_refused(func, error, cause):
    sch = checked(func)
    assert_refused(sch, lambda: sch.factor_product("y", [1, 2]), error, cause)


def test_a_split_nest_is_refused():
    sch = checked(summed(PRODUCT))
    sch.split(sch.get_loops("y")[2], [2, 3])
    assert_refused(sch, lambda: sch.factor_product("y", [1, 2]), StructureError, "one loop for each")


@pytest.mark.parametrize("seed", range(12))
def test_generated_einsums_in_generated_orders(seed):
    rng = random.Random(seed)
    sizes = {label: rng.choice([1, 2, 3, 3, "m", "n"]) for label in "ijkl"}
    terms = ["".join(rng.choices("ijkl", k=rng.randint(1, 3))) for _ in range(rng.randint(3, 4))]
    labels = sorted(set("".join(terms)))
    spec = f"{','.join(terms)}->{''.join(rng.sample(labels, rng.randrange(len(labels))))}"
    shapes = ([sizes[label] for label in term] for term in terms)
    sch = checked(func := lw.ops.einsum(spec, *shapes, dtype=rng.choice(["int8", "float64"])))
    while (found := find_sum_of_products(sch.get(sch.get_block("out")))) and len(found.factors) > 2:
        sch.factor_product("out", rng.sample(range(len(found.factors)), 2))
    names = [var.name for var in size_variables(func)]
    assert_keeps_result(func, sch, [dict(zip(names, each, strict=False)) for each in ((0, 2), (2, 0), (3, 2))])
