"""Frozen kernels: built, jitted, tuned and exported."""

import ctypes
import pickle
import shutil

import numpy as np
import pytest

import loopwright as lw
from loopwright.cli import main
from loopwright.tuning.measure.bench import Bench
from support.gpu import GPU
from support.kernels import program
from support.weights import linear, packed

RNG = np.random.default_rng(0)
X, W, B = (RNG.integers(-9, 9, shape, "int32") for shape in ((3, 5), (13, 5), (13,)))
Y = X @ W.T + 2 * B
needs_cc = pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")


def make(kind):
    if kind == "jit":
        return lw.jit(linear("m", "n", "k"))
    if kind == GPU:
        return lw.build(lw.auto_schedule(linear(), kind), kind)
    return lw.build(packed(linear() if kind == "fixed" else linear("m", "n", "k")))


@pytest.fixture(scope="module", params=["fixed", "symbolic", "jit", GPU])
def kernel(request):
    return make(request.param)


def test_a_frozen_kernel_takes_the_other_parameters_and_owns_its_data(kernel):
    w, b, y = np.asfortranarray(W), B.copy(), np.zeros_like(Y)
    frozen = kernel.freeze(w=w, b=b)
    w[...] = b[...] = 0
    for _ in range(2):  # The second call of each kind takes a quicker path.
        assert frozen(X, y) is None
        for result in (y, frozen(X), frozen(x=X), frozen(np.asfortranarray(X)), kernel(X, W, B)):
            np.testing.assert_array_equal(result, Y)
    np.testing.assert_array_equal(kernel.freeze(w=-W, b=-B)(X), -Y)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(frozen))(X), Y)
    assert isinstance(frozen, lw.Kernel) and frozen.benchmark(X, seconds=0).median > 0 and frozen.freeze() is frozen


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"w": W}, "nothing for b"),
        ({"w": W, "b": B, "x": X}, "no constant parameter 'x'; it has w, b"),
        ({"w": W.astype("float32"), "b": B}, "parameter w: expected an array of int32"),
        ({"w": W, "b": [1]}, "parameter b: expected a NumPy array"),
        ({"w": W, "b": B[:7]}, "parameter b: expected shape"),
        ({"w": W[None], "b": B}, "parameter w: expected 2 dimensions"),
    ],
)
def test_bad_constants_are_named(kernel, arrays, message):
    with pytest.raises(lw.ArgumentError, match=message):
        kernel.freeze(**arrays)


def test_bad_calls_speak_only_of_the_other_parameters(kernel):
    frozen = kernel.freeze(w=W, b=B)
    with pytest.raises(lw.ArgumentError, match=r"main\(x, y\) expected 2 arguments, or 1 without its .* got 4"):
        frozen(X, W, B, Y.copy())
    with pytest.raises(lw.ArgumentError, match="no parameter 'w'"):
        frozen(X, w=W)
    with pytest.raises(lw.ArgumentError, match=r"parameter [xw]: expected shape"):
        frozen(X[:, :4])
    with pytest.raises(lw.ArgumentError, match="frozen already"):
        frozen.freeze(w=W, b=B)


def test_only_the_packed_data_is_kept_and_its_stages_are_gone():
    kernel = make("symbolic")
    frozen = kernel.freeze(w=W, b=B)
    assert frozen.frozen_bytes == 4 * (16 * 5 + 13)
    assert all(array.ctypes.data % 64 == 0 for array in pickle.loads(pickle.dumps(frozen))._arrays + frozen._arrays)
    assert {item.name for item in kernel.temporaries} - {item.name for item in frozen.temporaries} >= {"w_global"}
    np.testing.assert_array_equal(frozen(X[:2]), Y[:2])
    np.testing.assert_array_equal(kernel.freeze(w=W[:6, :2], b=B[:6])(X[:, :2]), X[:, :2] @ W[:6, :2].T + 2 * B[:6])
    assert frozen.report(X, seconds=0).seconds > 0 < frozen.report(seconds=0).seconds


def test_a_frozen_jit_function_serves_new_shapes_and_updates_in_place():
    frozen = make("jit").freeze(w=W, b=B)
    for rows in (1, 3, 1):
        np.testing.assert_array_equal(frozen(X[:rows]), Y[:rows])
    assert frozen.report(seconds=0).seconds > 0
    w, x = (lw.te.placeholder((13,), "int32", name=name) for name in "wx")
    func = lw.te.create_prim_func([w, x, lw.te.compute((13,), lambda i: w[i] + x[i], name="y")])
    add, total = lw.jit(func.with_constants("w")).freeze(w=B), np.zeros_like(B)
    for _ in range(3):
        add(total, total)
    np.testing.assert_array_equal(total, 3 * B)


def test_a_size_that_is_a_parameter_is_checked_against_the_constant():
    params = ["n: T.int32", "w: (n,), 'int32'", "y: (1,), 'int32'"]
    func = program(params, "for i in range(n):\n    y[0] = y[0] + w[i]", sizes="")
    frozen = lw.build(func.with_constants("w")).freeze(w=B)
    assert frozen(13)[0] == B.sum()
    with pytest.raises(lw.ArgumentError, match="parameter w: expected shape"):
        frozen(14)


@pytest.mark.parametrize("strides", ["(1, 13)", "(-5, 1)", "(s, t)"])
def test_a_constant_may_declare_strides(strides):
    params = [f"w: (13, 5), 'int32', strides={strides}", "y: (13, 5), 'int32'"]
    func = program(params, "for i, j in T.grid(13, 5):\n    y[i, j] = w[i, j]", sizes="s t" * ("s" in strides))
    frozen = lw.build(func.with_constants("w")).freeze(w=np.repeat(W, 2, axis=1)[:, ::2])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(frozen))(), W)


def test_a_failed_check_is_raised_by_the_half_that_runs_it():
    params = ["keys: (2,), 'int32'", "w: (4,), 'int32'", "at: (1,), 'int32'", "y: (1,), 'int32'"]
    body = "t = T.alloc_buffer((2,), 'int32')\nfor i in range(2):\n    t[i] = w[keys[i]]\ny[0] = t[at[0]]"
    kernel, pair = lw.build(program(params, body).with_constants("keys", "w")), np.array([3, 4], "int32")
    with pytest.raises(lw.KernelError):
        kernel.freeze(keys=pair, w=B[:4])
    with pytest.raises(lw.KernelError):
        kernel.freeze(keys=pair - 1, w=B[:4])(pair[:1], pair[1:])


@pytest.mark.parametrize("sizes", [{}, {"n": 13}], ids=["fixed", "symbolic"])
def test_the_tuner_checks_and_times_the_frozen_kernel(sizes, monkeypatch):
    func, bench, timed = linear(3, "n" if sizes else 13), Bench(), []
    text = packed(func).mod["main"].script()
    benchmark = type(make("fixed").freeze(w=W, b=B)).benchmark
    monkeypatch.setattr(
        "loopwright.backends.freezing.frozen_kernel.FrozenKernel.benchmark",
        lambda self, *arguments, seconds: timed.append(len(arguments)) or benchmark(self, *arguments, seconds=0),
    )
    bench.prepare(func.script(), sizes, None)
    assert bench.time(bench.build(text, "llvm"), True).status == "ok" and timed == [2]
    assert bench.time(bench.build(text.replace("2 * b", "3 * b"), "llvm"), True).status == "wrong"


def test_tuning_keeps_the_mark():
    sch = lw.tune(linear(), trials=2, seed=0).schedule
    np.testing.assert_array_equal(lw.build(sch).freeze(w=W, b=B)(X), Y)


@needs_cc
def test_the_command_line_runs_and_exports_a_frozen_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    packed(linear("m", "n", "k")).save("linear.lwt")
    np.savez("weights.npz", w=W, b=B)
    np.save("x.npy", X)
    assert not main(["run", "linear.lwt", "--input", "x.npy", "weights.npz", "--output", "y.npy"])
    np.testing.assert_array_equal(np.load("y.npy"), Y)
    assert not main(["export", "linear.lwt", "-o", "liblayer.so", "--freeze", "weights.npz"])
    assert "int layer(const int32_t *x, int32_t *y, int64_t m);" in (tmp_path / "liblayer.h").read_text()
    layer, y = ctypes.CDLL(str(tmp_path / "liblayer.so")).layer, np.zeros_like(Y)
    assert layer(ctypes.c_void_p(X.ctypes.data), ctypes.c_void_p(y.ctypes.data), ctypes.c_int64(3)) == 0
    np.testing.assert_array_equal(y, Y)


def test_a_kernel_for_another_machine_is_frozen_here(tmp_path):
    other = "x86_64" if lw.parse_target().architecture == "aarch64" else "aarch64"
    lw.build(packed(linear()), f"llvm -mtriple={other}").freeze(w=W, b=B).export(tmp_path / "layer.o")
    assert W[:4].T.tobytes() in (tmp_path / "layer.o").read_bytes()
