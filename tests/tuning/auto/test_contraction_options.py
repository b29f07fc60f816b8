"""The contraction templates' options that pay only for some layouts and types."""

import attrs
import pytest

import loopwright as lw
from loopwright import te
from loopwright.tuning import following
from loopwright.tuning.auto.space import DefaultSpace
from loopwright.tuning.search.decisions import Sampler

AVX2, VNNI = (attrs.evolve(lw.parse_target(f"llvm -mcpu={cpu}"), cores=2) for cpu in ("znver3", "cascadelake"))


def scheduled(func, decisions=None, target=AVX2):
    choices = []
    sch = Sampler(func, DefaultSpace(target)).run(following(decisions or {}), 0, choices)
    return sch, {choice.site.name: choice.decision for choice in choices}


def contraction(inputs, shape, length, term):
    k = te.reduce_axis((0, length), "k")
    y = te.compute(shape, lambda *point: te.sum(term(*point, k), axis=k), "y")
    return te.create_prim_func([*inputs, y])


def pointwise_convolution(channels, filters, height, width):
    x, w = te.placeholder((channels, height, width), name="x"), te.placeholder((filters, channels), name="w")
    func = contraction([x, w], (filters, height, width), channels, lambda f, i, j, c: x[c, i, j] * w[f, c])
    return func.with_constants("w")


def test_short_rows_of_pixels_are_fused_and_their_far_terms_blocked_for_the_first_cache():
    sch, decisions = scheduled(pointwise_convolution(512, 128, 7, 7))
    assert decisions["y.fused"] == 1 and 0 < decisions["y.depth"] <= 128
    lw.verify(sch)


@pytest.mark.parametrize("fused", [0, 1])
def test_fused_rows_may_be_ragged_in_every_axis(fused):
    sch, decisions = scheduled(pointwise_convolution(67, 43, 5, 7), {"y.template": 1, "y.fused": fused, "y.along": 0})
    assert decisions["y.fused"] == fused
    lw.verify(sch)


def test_a_few_rows_read_an_operand_in_the_second_cache_where_it_lies():
    sch, decisions = scheduled(lw.ops.matmul(8, 581, 571), target=VNNI)
    assert decisions["C.packing"] == decisions["C.depth"] == 0
    lw.verify(sch)


def test_accumulators_that_straddle_cache_lines_are_not_stored_after_every_few_terms():
    aligned, ragged = (scheduled(lw.ops.matmul(12, columns, 700), target=VNNI)[0] for columns in (1536, 1535))
    # A packed operand allows long blocks of terms.
    assert "B_global" not in aligned.mod.script() and "B_global" in ragged.mod.script()


def test_a_search_may_prefetch_the_panels():
    func = lw.ops.matmul(24, 512, 300)
    sch, decisions = scheduled(func, {"C.packing": 2, "C.depth": 0, "C.prefetch": 16})
    assert decisions["C.prefetch"] == 16 and "llvm.prefetch" in lw.build(sch).source("ll")
    assert "prefetch" not in scheduled(func, {"C.packing": 2, "C.depth": 0})[0].mod.script()
    lw.verify(sch)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_vector_of_bytes_is_widened_once_unless_the_cpu_multiplies_bytes(dtype):
    x, w = te.placeholder((203,), dtype, name="x"), te.placeholder((100, 203), "int8", name="w")
    func = contraction([x, w], (100,), 203, lambda j, k: x[k].astype("int32") * w[j, k].astype("int32"))
    sch, decisions = scheduled(func)
    assert decisions["y.widened"] == 1 and "int16" in sch.mod.script()
    lw.verify(sch)
    assert ("y.widened" in scheduled(func, target=VNNI)[1]) == (dtype == "int8")
