"""Nests as a Numba user writes them are right wherever a program can go, and their loops can be scheduled."""

import functools
import pickle
import warnings

import attrs
import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.verification import inputs, reference
from loopwright.ir.stmt import For, ForKind
from loopwright.ir.visit import walk
from support.gpu import GPU
from support.kernels import program
from support.numba_nests import NESTS, parse_nest, run_in_python

pytestmark = pytest.mark.filterwarnings("ignore::loopwright.PerformanceWarning")
ROWS = 21

WAYS = {
    "interpreted": lambda func: functools.partial(lw.interpret, pickle.loads(pickle.dumps(lw.parse(func.script())))),
    "built": lambda func: pickle.loads(pickle.dumps(lw.build(func))),
    "jit": lw.jit,
    "gpu": lambda func: lw.build(lw.auto_schedule(func, GPU), GPU),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", NESTS)
def test_results_are_pythons(name, way):
    text, make_arguments = NESTS[name]
    expected = run_in_python(text, arguments := make_arguments(ROWS), N=ROWS)
    WAYS[way](parse_nest(name, ROWS))(*arguments)
    for got, want in zip(arguments, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-10)  # Fused products, and sums in another order.


@pytest.mark.parametrize("name", NESTS)
def test_an_outer_loop_gets_the_threads(name):
    target = attrs.evolve(lw.parse_target("llvm"), cores=2)
    sch = lw.auto_schedule(parse_nest(name, 40_000), target)
    loops = [stmt for stmt in walk(sch.mod["main"].body) if isinstance(stmt, For)]
    assert loops[0].kind is ForKind.PARALLEL


def test_a_while_loop_is_warned_about_only_on_one_thread():
    target = attrs.evolve(lw.parse_target("llvm"), cores=2)
    with warnings.catch_warnings(action="error"):
        lw.auto_schedule(parse_nest("mandelbrot", 40_000), target)
    body = "for i in range(1, 900000):\n    while A[i] > A[i - 1]:\n        A[i] //= 2"
    with pytest.warns(lw.PerformanceWarning, match="on one thread: loop i around it must run in order"):
        lw.auto_schedule(program(["A: (900000,), 'uint32'"], body, sizes=""), target)


@pytest.mark.parametrize("loop", ["range", "prange"])
def test_rows_that_the_compiler_puts_into_lanes_are_not_called_scalar(loop):
    func = lw.parse("N = 40000\n@T.prim_func" + NESTS["welford"][0].replace("range(N)", f"{loop}(N)"))
    target = attrs.evolve(lw.parse_target("llvm -mcpu=haswell"), cores=2)
    with warnings.catch_warnings(action="error"):
        assert "x double>" in lw.build(lw.auto_schedule(func, target), target).source("ll")


@pytest.mark.parametrize("name", ["mandelbrot", "collatz", "insertion_sort", "relaxation"])
def test_verify(name):
    assert lw.verify(lw.auto_schedule(parse_nest(name, 60))).checked


def test_verify_sees_a_while_loop_that_runs_once_too_often():
    func = parse_nest("mandelbrot", 60)
    wrong = lw.build(lw.parse(func.script().replace("T.int64(30)", "T.int64(31)")))
    assert "should be 30" in reference.Reference(func).find_mismatch(wrong)


def test_verify_skips_only_the_points_whose_iterations_rounding_decides():
    body = """
        for i in range(400):
            x = T.float32(0)
            for step in range(200):
                x = x * x + T.float32(i * 0.006 - 2.0)
                if x < -1.7: break
            B[i] = step
        """
    outcome = lw.verify(program(["B: (400,), 'int32'"], body, sizes=""))
    assert outcome.checked and outcome.skipped


def test_a_report_names_the_data_that_a_while_loop_depends_on():
    with pytest.warns(UserWarning, match="while loops of main depend on the values in A"):
        assert "time" in str(lw.build(parse_nest("collatz", 60)).report(seconds=0.001))


@pytest.mark.filterwarnings("ignore:the while loops")
def test_generated_arguments_cannot_hang_a_check(monkeypatch):
    for module in (inputs, reference):
        monkeypatch.setattr(module, "GENERATED_STEPS", 1000)
    body = "while A[0] != 7.5:\n    for i in range(4):\n        B[i] += 1"
    func = program(["A: (1,), 'float32'", "B: (4,), 'float32'"], body, sizes="")
    for check in (lambda: lw.verify(func), lw.build(func).report):
        with pytest.raises(lw.ArgumentError, match="had not ended after 1000 steps"):
            check()
    assert lw.verify(func, arguments=[np.full(1, 7.5, "float32"), np.zeros(4, "float32")]).checked


def test_a_sum_into_a_scalar_runs_in_vector_registers():
    body = "for i in range(300):\n    total = 0.0\n    for j in range(500):\n        total += A[i, j]\n    B[i] = total"
    source = lw.build(
        program(["A: (300, 500), 'float64'", "B: (300,), 'float64'"], body, sizes=""), "llvm -mcpu=haswell"
    )
    assert "vaddpd" in source.source("asm")


def test_lanes_leave_a_while_loop_one_by_one():
    text, make_arguments = NESTS["mandelbrot"]
    kernel = lw.build(lw.parse(f"N = {ROWS}\n@T.prim_func" + text.replace("range(19)", "T.vectorized(19)")))
    expected = run_in_python(text, arguments := make_arguments(ROWS), N=ROWS)
    kernel(*arguments)
    assert not kernel.notes
    assert "x double>" in kernel.source("ll")
    np.testing.assert_array_equal(arguments[-1], expected[-1])


def test_an_access_out_of_bounds_ends_a_while_loop():
    func = program(["A: (4,), 'int32'"], "i = 0\nwhile A[i] == 0:\n    i += 1\nA[0] = i", sizes="")
    for run in (lw.build(func), functools.partial(lw.interpret, func)):
        with pytest.raises(lw.KernelError, match="A"):
            run(np.zeros(4, "int32"))


def test_a_gpu_refuses_to_share_the_body_of_a_while_loop():
    body = """
        for b in T.thread_binding(1, thread="blockIdx.x"):
            while A[0] < 3:
                for i in T.thread_binding(4, thread="threadIdx.x"):
                    A[i] += 1
        """
    with pytest.raises(lw.BuildError, match="each thread must run a while loop alone"):
        lw.build(program(["A: (4,), 'int32'"], body, sizes=""), GPU)
