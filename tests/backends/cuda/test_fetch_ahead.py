"""`prefetch` loads the next iteration's tiles into registers, where that cannot change what they hold."""

import numpy as np
import pytest

import loopwright as lw
from support.gpu import GPU, barriers, bound, simulate, tiled_matmul
from support.kernels import numbers, program


def held(kernel):
    return sorted(temporary.name for temporary in kernel.temporaries if temporary.name.endswith("_ahead"))


def prefetching(shape, request=1):
    func, sch = tiled_matmul(*shape)
    (chunk,) = (loop for loop in sch.get_loops(sch.get_block("out")) if sch.get(loop).var.name == "k_0")
    sch.annotate(chunk, "prefetch", request)
    return func, sch


@pytest.mark.parametrize("shape", [(16, 16, 24), (13, 17, 11), (16, 16, 16)], ids=["exact", "ragged", "two chunks"])
def test_both_tiles_are_loaded_ahead_with_no_more_barriers(shape):
    func, sch = prefetching(shape)
    kernel = simulate(sch, func)
    assert len(held(kernel)) == 2 and barriers(kernel) == 2


def test_the_next_loads_stay_before_the_barrier_that_starts_the_products():
    before, between, after = lw.build(prefetching((16, 16, 24))[1], "cuda").source("ptx").split("bar.sync")
    assert [part.count("ld.global.v4") for part in (before, between, after)] == [2, 2, 0]


def test_only_the_named_buffer_is_loaded_ahead():
    func, sch = prefetching((16, 16, 24), {(name := tiled_matmul()[0].params[1].name): 1})
    assert held(simulate(sch, func)) == [f"{name}_shared_ahead"]


def rotation(source):
    """Each step adds a reversed row of `source` to the next row of Y."""
    body = f"""S = T.alloc_buffer((8,), 'int32', scope='shared')
for b in {bound(1, "blockIdx.x")}:
    for k in T.serial(1, n, annotations={{"prefetch": 1}}):
        for t in {bound(8, "threadIdx.x")}:
            S[t] = {source}[k - 1, t]
        for u in {bound(8, "threadIdx.x")}:
            Y[k, u] = Y[k, u] + S[7 - u]"""
    return program(["X: (n, 8), 'int32'", "Y: (n, 8), 'int32'"], body, sizes="n")


@pytest.mark.parametrize("source, expected", [("X", ["S_ahead"]), ("Y", [])], ids=["read only", "written"])
def test_what_the_launch_writes_is_not_loaded_ahead(source, expected):
    func = rotation(source)
    kernel = lw.build(func, GPU)
    assert held(kernel) == expected
    for rows in (0, 1, 2, 5):
        x, got, want = (numbers((rows, 8), "int32", seed) for seed in (0, 1, 1))
        kernel(x, got)
        lw.interpret(func, x, want)
        np.testing.assert_array_equal(got, want)
