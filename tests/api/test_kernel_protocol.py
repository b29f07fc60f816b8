"""Kernels for a CPU, kernels for a GPU and jit functions are used in the same way."""

import pickle

import numpy as np
import pytest

import loopwright as lw
from support.gpu import GPU

ADD = lw.parse("""
@T.prim_func
def main(A: T.Buffer((4, 8), "float32"), B: T.Buffer((4, 8), "float32"), C: T.Buffer((4, 8), "float32")):
    for i, j in T.grid(4, 8):
        with T.block("C"):
            vi, vj = T.axis.remap("SS", [i, j])
            C[vi, vj] = A[vi, vj] + B[vi, vj]
""")
X = np.arange(32, dtype="float32").reshape(4, 8)


@pytest.mark.parametrize("kind", ["llvm", GPU, "jit"])
def test_every_kernel_serves_the_protocol(kind):
    kernel = lw.jit(ADD) if kind == "jit" else lw.build(lw.auto_schedule(ADD, kind), kind)
    assert isinstance(kernel, lw.Kernel) and kernel["main"] is kernel
    assert kernel.target == lw.parse_target("llvm" if kind == "jit" else kind)
    assert kernel.benchmark(X, X, seconds=0).median > 0
    assert (kernel.notes, kernel.temporaries) == ((), ())
    assert "fadd" in kernel.source() and "add" in kernel.source("asm")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(kernel))(X, X), 2 * X)


def test_a_jit_function_describes_the_code_of_its_latest_call():
    add = lw.jit(ADD)
    with pytest.raises(lw.ArgumentError, match="no code until it is called"):
        add.source()
    add(X, X)
    whole = add.source()
    add(A=X, B=2.0)
    assert add.source() != whole
    add(X, X)
    assert add.source() == whole
    assert add.report(X, X[0], seconds=0).float_operations == 32
    with pytest.raises(lw.BuildError, match="cannot be exported"):
        add.export("add.o")
