"""The GPU's search space gives schedules that the simulator confirms, in the shapes that are known to be fast."""

import re

import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.targets.gpu import GpuTarget
from loopwright.tuning.auto.space import DefaultSpace
from loopwright.tuning.search.decisions import drawn, run_space
from support.gpu import GPU, assemble, needs_ptxas
from support.kernels import numbers, program

SMALL = {
    "matmul": lambda: lw.ops.matmul(32, 64, 16),
    "ragged matmul": lambda: lw.ops.matmul(19, 37, 23),
    "int8 matmul": lambda: lw.ops.matmul_int8(16, 16, 32),
    "dense_relu": lambda: lw.ops.dense_relu(16, 24, 20),
    "batch_matmul": lambda: lw.ops.batch_matmul(3, 16, 16, 8),
    "gemv": lambda: lw.ops.gemv(40, 300),
    "conv2d": lambda: lw.ops.conv2d(1, 6, 14, 8, 8),
    "narrow conv2d": lambda: lw.ops.conv2d(1, 5, 5, 3, 4),
    "depthwise": lambda: lw.ops.depthwise(1, 6, 7, 8),
    "softmax": lambda: lw.ops.softmax(5, 200),
    "layernorm": lambda: lw.ops.layernorm(5, 70),
    "norm": lambda: lw.ops.norm(1, 300, 128),
    "blur": lambda: lw.ops.blur(9, 40),
    "transpose_add": lambda: lw.ops.transpose_add(37, 70),
    "column sums": lambda: lw.ops.einsum("ij->j", (2000, 33)),
}


@pytest.mark.parametrize("make", SMALL.values(), ids=SMALL)
def test_the_automatic_schedule_is_right(make):
    lw.verify(lw.auto_schedule(make(), target="cuda"), target=GPU)


@pytest.mark.parametrize("name", ["matmul", "softmax"])
def test_random_candidates_are_right(name):
    lw.verify(run_space(SMALL[name](), DefaultSpace(GpuTarget()), drawn, seed=1), target=GPU)


def test_sizes_may_be_symbolic():
    x, w = numbers((70, 21)), numbers((21, 9), seed=1)
    matmul = lw.build(lw.auto_schedule(lw.ops.matmul("m", "n", "k"), target="cuda"), GPU)
    np.testing.assert_array_equal(matmul(x, w), x @ w)
    assert "shared" in {temporary.where for temporary in matmul.temporaries}
    softmax = lw.build(lw.auto_schedule(lw.ops.softmax("m", "n"), target="cuda"), GPU)
    np.testing.assert_allclose(softmax(x), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)  # A few roundings.


def test_a_scan_binds_the_axis_that_is_free():
    body = """for i0, j0 in T.grid(5, 40):
    with T.sblock("X"):
        i, j = T.axis.remap("SS", [i0, j0])
        X[i + 1, j] = X[i, j] + X[i + 1, j]"""
    sch, x = lw.auto_schedule(program(["X: (6, 40), 'int32'"], body, ""), target="cuda"), numbers((6, 40), "int32")
    expected = x.cumsum(0)
    lw.build(sch, GPU)(x)
    np.testing.assert_array_equal(x, expected)
    assert "threadIdx.x" in sch.mod.script()


@pytest.mark.filterwarnings("error")
def test_only_a_long_nest_on_one_thread_gives_a_warning():
    def running_sums(length, columns):
        body = f"for i, j in T.grid({length}, {columns}):\n    X[i + 1, j] = X[i, j] + X[i + 1, j]"
        return program([f"X: ({length} + 1, {columns}), 'int32'"], body, "n")

    lw.auto_schedule(running_sums(100, 1), target="cuda")
    lw.auto_schedule(running_sums(10**6, 64), target="cuda")
    for length in (10**6, "n"):
        with pytest.warns(lw.PerformanceWarning, match='block "X" runs on one thread of the GPU'):
            lw.auto_schedule(running_sums(length, 1), target="cuda")


@needs_ptxas
def test_a_large_matmul_keeps_its_tile_in_registers_and_loads_only_vectors(tmp_path):
    kernel = lw.build(lw.auto_schedule(lw.ops.matmul(4096, 4096, 4096), target="cuda"), "cuda")
    ptx = kernel.source("ptx")
    assert {each.name for each in kernel.temporaries if each.where == "local"} == {
        "C_local",
        "A_shared_ahead",
        "B_shared_ahead",
    }
    assert "ld.shared.b" not in ptx and "ld.global.b" not in ptx and "st.global.v4" in ptx
    assert ".local" not in ptx and int(re.search(r"Used (\d+) registers", assemble(kernel, tmp_path))[1]) <= 128


@pytest.mark.parametrize(
    "func", [lw.ops.softmax(1024, 1024), lw.ops.layernorm(2048, 768)], ids=["softmax", "layernorm"]
)
def test_a_row_chain_is_one_launch_without_device_temporaries(func):
    kernel = lw.build(lw.auto_schedule(func, target="cuda"), "cuda")
    assert kernel.source("ptx").count(".entry") == 1
    assert {temporary.where for temporary in kernel.temporaries} == {"shared", "local"}


def test_tune_runs_on_the_simulator():
    result = lw.tune(lw.ops.gemv(8, 256), target=GPU, trials=2, seed=0)
    lw.verify(result.schedule, target=GPU)
    assert "threadIdx.x" in result.schedule.mod.script()
