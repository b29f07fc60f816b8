"""Schedules and checks that the tests of the GPU back end share."""

import os
import shutil
import subprocess

import numpy as np
import pytest

import loopwright as lw
from support.kernels import numbers

#: Where the tests and the fuzzers run launches. LOOPWRIGHT_TEST_GPU=cuda takes a real GPU.
GPU = os.environ.get("LOOPWRIGHT_TEST_GPU", "cuda-sim")
PTXAS = shutil.which("ptxas")
needs_ptxas = pytest.mark.skipif(PTXAS is None, reason="ptxas is not installed")


def assemble(kernel, folder):
    """What ptxas says of the kernel's resources."""
    path = folder / "kernel.ptx"
    path.write_text(kernel.source("ptx"))
    command = [PTXAS, "-v", "-arch=sm_90", path, "-o", folder / "kernel.cubin"]
    outcome = subprocess.run(command, capture_output=True, text=True, check=False)
    assert outcome.returncode == 0, outcome.stderr
    return outcome.stderr


def simulate(scheduled, original=None, arguments=None, tolerance=0.0, target=GPU):
    """Build for `target`, check it against the interpreter, and give the kernel."""
    func = original or scheduled
    if arguments is None:
        arguments = [numbers([int(n) for n in p.shape], p.dtype, seed) for seed, p in enumerate(func.params)]
    got, expected = ([np.array(x) if isinstance(x, np.ndarray) else x for x in arguments] for _ in range(2))
    kernel = lw.build(scheduled, target)
    kernel(*got)
    lw.interpret(func, *expected)
    for mine, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=tolerance, atol=tolerance)
    return kernel


def barriers(kernel):
    return kernel.source("ll").count("call void @llvm.nvvm.barrier0")


def tiled_matmul(rows=16, columns=16, terms=24, tile=8):
    """The program, and a schedule with virtual threads, cooperative vector fetches and accumulators in registers."""
    func = lw.ops.einsum("ik,kj->ij", (rows, terms), (terms, columns))
    sch = lw.Schedule(func)
    (block,) = sch.get_child_blocks(sch.get_block("root"))
    result = sch.cache_write(block, 0, "local")
    i, j, k = sch.get_loops(block)
    (i0, i1, i2), (j0, j1, j2) = sch.split(i, [None, 2, tile // 2]), sch.split(j, [None, tile // 2, 2])
    k0, k1 = sch.split(k, [None, tile])
    sch.reorder(i0, j0, i1, i2, j1, k0, k1, j2)
    thread = sch.fuse(i2, j1)
    for loop, axis in ((i0, "blockIdx.y"), (j0, "blockIdx.x"), (i1, "vthread.x"), (thread, "threadIdx.x")):
        sch.bind(loop, axis)
    sch.reverse_compute_at(result, thread)
    for index in range(2):
        copy = sch.cache_read(block, index, "shared")
        sch.compute_at(copy, k0)
        _, fetcher, lane = sch.split(sch.fuse(*sch.get_loops(copy)[-2:]), [None, (tile // 2) ** 2, 4])
        sch.bind(fetcher, "threadIdx.x")
        sch.vectorize(lane)
    return func, sch


def bound(extent, axis):
    return f'T.thread_binding({extent}, thread="{axis}")'
