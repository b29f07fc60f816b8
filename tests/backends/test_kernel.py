"""Calling a kernel: every kind of array, sizes, scalars, outputs that are left off, and bad arguments."""

import functools
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import loopwright as lw
from loopwright.backends.cpu_kernel import CpuKernel
from loopwright.backends.targets.cpu import host_target
from support.kernels import LAYOUTS, gather, numbers, program, subtract

A, B = numbers((5, 7), seed=1), numbers((5, 7), seed=2)


@functools.cache
def subtracting():
    return lw.build(subtract())


@functools.cache
def strided_copy():
    parameters = ["X: (n, m), 'float32', strides=(a, b)", "Y: (n, m), 'float32', strides=(c, d)"]
    return lw.build(program(parameters, "for i, j in T.grid(n, m):\n    Y[i, j] = X[i, j]", sizes="n m a b c d"))


def peak_bytes(call):
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class Tensor:
    """Offers only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_works_for_inputs_and_outputs(layout):
    out = layout(np.zeros_like(A))
    assert subtracting()(layout(A), B, out) is None
    np.testing.assert_array_equal(out, A - B)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_symbolic_strides_take_any_layout(layout):
    out = layout(np.zeros_like(A))
    strided_copy()(layout(A), out)
    np.testing.assert_array_equal(out, A)
    np.testing.assert_array_equal(strided_copy()(layout(A)), A)


def test_broadcast_and_read_only_inputs_work():
    np.testing.assert_array_equal(subtracting()(np.broadcast_to(A[0], A.shape), B), A[0] - B)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (1, 1), (1, 9), (33, 1)])
def test_one_kernel_serves_every_size(shape):
    a, b = numbers(shape, seed=1), numbers(shape, seed=2)
    np.testing.assert_array_equal(subtracting()(a, b), a - b, strict=True)
    np.testing.assert_array_equal(strided_copy()(a), a, strict=True)


def test_it_copies_only_when_it_must():
    a, out = numbers((300, 300)), np.zeros((600, 300), "float32")
    assert peak_bytes(lambda: subtracting()(a, a, out[:300])) < a.nbytes / 10
    assert peak_bytes(lambda: subtracting()(Tensor(a), a, C=Tensor(out[:300]))) < a.nbytes / 10
    assert peak_bytes(lambda: strided_copy()(a.T[::-1], out[::2])) < a.nbytes / 10
    assert peak_bytes(lambda: strided_copy()(out[1::2], out[::2])) < a.nbytes / 10  # Interleaved, but apart.
    assert a.nbytes <= peak_bytes(lambda: subtracting()(a.T, a, out[:300])) < 1.1 * a.nbytes


def test_the_usual_call_never_reaches_the_python_checks(monkeypatch):
    parameters = ["X: (n + 2,), 'int64'", "k: T.int8", "s: T.float32", "on: T.bool", "Y: (2 * n,), 'float32'"]
    body = "for i in range(2 * n):\n    Y[i] = T.if_then_else(on, T.float32(X[i // 2 + 2] + k) * s, T.float32(0))"
    kernel, x, y = lw.build(program(parameters, body, sizes="n")), np.arange(6), np.zeros(8, "float32")
    monkeypatch.delattr(CpuKernel, "_call_slowly")
    kernel(pickle.loads(pickle.dumps(x)), -3, 0.5, True, y)
    np.testing.assert_array_equal(y, (np.repeat(x[2:], 2) - 3) * 0.5)


@pytest.mark.parametrize(
    "views",
    [lambda m: (m[:5], m[:5]), lambda m: (m[:5], m[1:]), lambda m: (m[1:], m[:5]), lambda m: (m[:5], m[:0:-1])],
    ids=["same", "ahead", "behind", "reversed"],
)
def test_an_overlapping_output_sees_the_inputs_as_they_were(views):
    source, out = views(numbers((6, 7)))
    expected = source - B
    subtracting()(source, B, out)
    np.testing.assert_array_equal(out, expected)


def test_overlapping_outputs_are_written_in_order():
    func = program(
        ["X: (n,), 'int32'", "Y: (n,), 'int32'"], "for i in range(n):\n    Y[i] = 2\n    X[i] = 1", sizes="n"
    )
    memory = np.zeros(6, "int32")
    lw.build(func)(memory[:4], memory[2:])
    assert memory.tolist() == [1, 1, 2, 2, 2, 2]


def test_outputs_left_off_are_allocated_and_zeroed_where_not_written():
    parameters = ["X: (4,), 'int32'", "Y: (64,), 'int32'", "Z: (4,), 'int32'"]
    kernel = lw.build(program(parameters, "for i in range(4):\n    Y[i] = X[i]\n    Z[i] = Z[i] + X[i]", sizes=""))
    x = np.arange(1, 5, dtype="int32")
    for _ in range(3):
        y, z = kernel(x)
        assert (y.tolist(), z.tolist()) == ([1, 2, 3, 4] + [0] * 60, [1, 2, 3, 4])
        y[:], z[:] = -1, -1  # The next call is likely to get this memory.
        del y, z
    assert kernel(x, Z=x.copy()).shape == (64,)


def test_a_partly_written_copy_keeps_the_other_elements():
    kernel = lw.build(program(["Y: (n,), 'int32'"], "for i in range(n // 2):\n    Y[i] = 0", sizes="n"))
    memory = np.arange(8, dtype="int32")
    kernel(memory[::-2])
    assert memory.tolist() == [0, 1, 2, 3, 4, 0, 6, 0]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("bool", True), ("int8", -128), ("uint16", 65535), ("int32", -7), ("int64", -(2**63)), ("uint64", 2**64 - 1)]
    + [(dtype, -0.1) for dtype in ("float16", "float32", "float64")],
)
def test_a_scalar_arrives_whole(dtype, value):
    kernel = lw.build(program([f"Y: (1,), '{dtype}'", f"s: T.{dtype}"], "Y[0] = s", sizes=""))
    expected, out = np.array([value], dtype), np.zeros(1, dtype)
    kernel(out, value)
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(kernel(expected[0]), expected)


def test_sizes_are_solved_from_expressions_and_scalars():
    parameters = ["F: (n * m,), 'int32'", "m: T.int32", "Y: (n, m), 'int32'"]
    kernel = lw.build(program(parameters, "for i, j in T.grid(n, m):\n    Y[i, j] = F[i * m + j]", sizes="n"))
    flat = np.arange(12, dtype="int32")
    np.testing.assert_array_equal(kernel(flat, 4), flat.reshape(3, 4))
    with pytest.raises(lw.ArgumentError, match=r"parameter F: .* for a whole n .* m = 5 from parameter m"):
        kernel(flat, 5)
    with pytest.raises(lw.ArgumentError, match="parameter m: expected an integer from 0 to 2147483647, but got -1"):
        kernel(flat, -1)
    with pytest.raises(lw.ArgumentError, match="do not determine n"):
        kernel(flat[:0], 0)


def test_declared_constant_strides_are_met_by_a_copy_if_need_be():
    parameters = ["X: (5, 7), 'float32', strides=(1, 8)", "Y: (5, 7), 'float32', strides=(-7, 1)"]
    kernel = lw.build(program(parameters, "for i, j in T.grid(5, 7):\n    Y[i, j] = X[i, j]", sizes=""))
    out = np.zeros_like(A)
    kernel(A, out)
    np.testing.assert_array_equal(out, A)
    assert kernel(A).strides == (-28, 4)


def test_pytorch_tensors_are_shared():
    torch = pytest.importorskip("torch")
    out = torch.zeros(7, 5).T
    subtracting()(torch.from_numpy(A), torch.from_numpy(B), out)
    np.testing.assert_array_equal(out.numpy(), A - B)
    with pytest.raises(lw.ArgumentError, match="parameter A: expected a CPU tensor"):
        subtracting()(torch.zeros(5, 7, device="meta"), B)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((A.astype("float64"), B), "parameter A: expected an array of float32, but got one of float64"),
        ((A.view("int32"), B), "parameter A: expected an array of float32, but got one of int32"),
        ((A, B[0]), r"parameter B: expected 2 dimensions, with shape \(n, m\), but got 1, with shape \(7,\)"),
        ((A, B[:4]), r"parameter B: expected shape \(n, m\) with n = 5 from axis 0 of A .*, but got shape \(4, 7\)"),
        ((A, B.tolist()), "parameter B: expected a NumPy array or a DLPack tensor of float32, but got list"),
        ((None, B), "parameter A: .* but got NoneType"),
        ((np.ma.masked_less(A, 0), B), "parameter A: expected a plain array"),
        ((A, B, B), r"main\(A, B, C\) expected 3 arguments, or 2 without its outputs, but got 4"),
        ((np.broadcast_to(A[0, 0], (2**31, 7)), B), "parameter A: .* whole n from 0 to 2147483647"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_is_written(arguments, message):
    out = np.ones_like(A)
    with pytest.raises(lw.ArgumentError, match=message):
        subtracting()(*arguments, out)
    assert (out == 1).all()


def test_other_wrong_calls_are_explained():
    kernel, out = subtracting(), np.zeros_like(A)
    with pytest.raises(lw.ArgumentError, match="but got 1; B is missing"):
        kernel(A)
    with pytest.raises(lw.ArgumentError, match="has no parameter 'out'"):
        kernel(A, B, out=out)
    with pytest.raises(lw.ArgumentError, match=r"parameter C: expected a writable array.* but got a read-only one"):
        kernel(A, B, np.broadcast_to(out, out.shape))
    for callee, inputs in ((kernel, (A, B)), (strided_copy(), (A,))):
        with pytest.raises(lw.ArgumentError, match="elements share memory"):
            callee(*inputs, as_strided(out, strides=(8, 4)))
    with pytest.raises(lw.ArgumentError, match='"ll" and "asm"'):
        kernel.source("c")


@pytest.mark.parametrize(("value", "message"), [(1.5, "an integer"), (128, "from -128 to 127"), (2**70, "from -128")])
def test_a_wrong_scalar_is_refused(value, message):
    kernel = lw.build(program(["Y: (1,), 'int8'", "s: T.int8"], "Y[0] = s", sizes=""))
    with pytest.raises(lw.ArgumentError, match=f"parameter s: expected .*{message}"):
        kernel(np.zeros(1, "int8"), value)


@pytest.mark.parametrize("loop", ["range", "T.parallel"])
def test_a_failed_check_is_a_kernel_error_and_the_kernel_lives_on(loop):
    kernel, x, keys = lw.build(gather(loop)), numbers(9), np.arange(999, dtype="int32") % 9
    with pytest.raises(lw.KernelError, match="X"):
        kernel(x, np.append(keys, np.int32(9)), np.zeros(1000, "float32"))
    np.testing.assert_array_equal(kernel(x, keys), x[keys])


def test_a_module_gives_a_kernel_for_each_function():
    kernel = lw.build(lw.IRModule({"take": gather(), "main": subtract()}))
    np.testing.assert_array_equal(kernel(A, B), A - B)
    assert pickle.loads(pickle.dumps(kernel))["take"](A[0], np.array([3], "int32")) == A[0, 3]
    with pytest.raises(lw.ArgumentError, match="no function 'give'; it has 'take', 'main'"):
        kernel["give"]
    with pytest.raises(lw.ArgumentError, match=r"choose one: kernel\['a'\] or kernel\['b'\]"):
        lw.build(lw.IRModule({"a": gather(), "b": gather()}))(A)


def test_build_refuses_what_is_no_program():
    with pytest.raises(lw.BuildError, match=r"but got str; read text with lw\.parse"):
        lw.build("def main(): pass")


def test_a_kernel_for_another_processor_builds_but_does_not_run():
    cpu = "neoverse-n1" if host_target().architecture == "x86_64" else "haswell"
    kernel = lw.build(subtract(), target=f"llvm -mcpu={cpu}")
    assert ("fsub" if cpu == "neoverse-n1" else "vsubss") in kernel.source("asm")
    with pytest.raises(lw.KernelError, match="cannot run here"):
        kernel(A, B)


def test_benchmark_runs_the_kernel_and_reports_seconds():
    out = np.zeros_like(A)
    timing = subtracting().benchmark(A, B, out, seconds=0.01)
    np.testing.assert_array_equal(out, A - B)
    assert 0 < timing.best <= timing.median == float(timing)
    assert len(subtracting().benchmark(A, B, seconds=0).samples) == 3


@pytest.mark.parametrize("wide", ["float32", "float64"])
def test_float16_converts_exactly_on_a_processor_without_instructions_for_it(wide):
    def convert(array, dtype):
        parameters = [f"X: (n,), '{array.dtype}'", f"Y: (n,), '{dtype}'"]
        func = program(parameters, f"for i in range(n):\n    Y[i] = T.Cast('{dtype}', X[i])", sizes="n")
        with np.errstate(over="ignore", invalid="ignore"):
            result, expected = lw.build(func, "llvm -mcpu=generic")(array), array.astype(dtype)
        np.testing.assert_array_equal(result, expected)
        np.testing.assert_array_equal(np.signbit(result), np.signbit(expected))
        return result

    every = convert(np.arange(2**16, dtype="uint16").view("float16"), wide)
    ordered = np.append(np.unique(every[np.isfinite(every)]), np.array(65536, wide))
    ties = (ordered[1:] + ordered[:-1]) / 2
    convert(np.concatenate([every, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)]), "float16")
