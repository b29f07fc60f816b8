"""An index that is out of range is reported with its value, its axis and the extent."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from support.gpu import GPU

TABLE = np.zeros((100, 8), "float32")
MESSAGE = "^the program reads w out of bounds: index {} on axis 0, whose extent is 100$"


def embedding(count=32, rows=100):
    ids, w = te.placeholder((count,), "int64", name="ids"), te.placeholder((rows, 8), name="w")
    return te.create_prim_func([ids, w, te.compute((count, 8), lambda i, j: w[ids[i], j], name="y")])


def tokens(bad, at=21):
    ids = np.arange(32)
    ids[at] = bad
    return ids


def built(kinds, target="llvm"):
    sch = lw.Schedule(embedding())
    for loop, kind in zip(sch.get_loops("y"), kinds, strict=True):
        if kind:
            sch.bind(loop, kind) if "Idx" in kind else getattr(sch, kind)(loop)
    return lw.build(sch, target)


KERNELS = {
    "scalar": lambda: built([None, None]),
    "gather": lambda: built(["vectorize", None]),
    "parallel": lambda: built(["parallel", "vectorize"]),
    "gpu": lambda: built(["blockIdx.x", "threadIdx.x"], GPU),
    "symbolic": lambda: lw.build(embedding(te.var("n"), te.var("m"))),
    "jit": lambda: lw.jit(embedding(te.var("n"), te.var("m"))),
}


@pytest.mark.parametrize("name", KERNELS)
def test_every_kind_of_kernel_gives_the_value(name):
    kernel, out = KERNELS[name](), np.zeros((32, 8), "float32")
    for bad in (777, -1, 100, 2**40):
        for call in (lambda x: kernel(x, TABLE), lambda x: kernel(x, TABLE, out), lambda x: kernel(w=TABLE, ids=x)):
            call(tokens(99))
            with pytest.raises(lw.KernelError, match=MESSAGE.format(bad)):
                call(tokens(bad))


@pytest.mark.parametrize("make", [lw.build, lw.jit])
def test_a_frozen_kernel_gives_the_value(make):
    kernel = make(embedding().with_constants("w")).freeze(w=TABLE)
    for outputs in ((), (np.zeros((32, 8), "float32"),)):
        with pytest.raises(lw.KernelError, match=MESSAGE.format(777)):
            kernel(tokens(777), *outputs)


def test_the_interpreter_gives_the_value():
    with pytest.raises(lw.KernelError, match=r"reads w\[777, 0\], which is out of bounds for the shape \(100, 8\)"):
        lw.interpret(embedding(), tokens(777), TABLE, np.zeros((32, 8), "float32"))


def program(body):
    lines = "".join(f"    {line}\n" for line in body.split("\n"))
    signature = 'I: T.Buffer((4,), "int32"), A: T.Buffer((3, 5), "int32"), s: T.int32, Y: T.Buffer((6,), "int32")'
    return lw.parse(f"@T.prim_func\ndef main({signature}):\n{lines}")


LOOP = "for i in range(4):\n    "


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (LOOP + "Y[I[i]] += 1", "writes Y out of bounds: index 9 on axis 0, whose extent is 6"),
        (LOOP + "Y[I[i] - 3] = i", "writes Y out of bounds: index -1 on axis 0, whose extent is 6"),
        (LOOP + "Y[i] = A[1, I[i]]", "reads A out of bounds: index 9 on axis 1, whose extent is 5"),
        (LOOP + "Y[i] = A[s + i, 0]", "reads A out of bounds: index 3 on axis 0, whose extent is 3"),
        (LOOP + "Y[i] = I[I[I[i]]]", "reads I out of bounds: index 7 on axis 0, whose extent is 4"),
        (LOOP + "Y[i] = T.if_then_else(I[i] != 9, A[0, I[i]], 0)", "reads A .*: index 7 on axis 1, whose extent is 5"),
        (
            LOOP + "if I[i] < 9 and A[0, I[i]] > 0:\n        Y[i] = 1",
            "reads A .*: index 7 on axis 1, whose extent is 5",
        ),
        (LOOP + "x = I[i] * 2\n    Y[i] = A[0, x]", "reads A .*: index 18 on axis 1, whose extent is 5"),
        ("for k in range(I[0], I[1]):\n    Y[0] += A[0, k]", "reads A .*: index 5 on axis 1, whose extent is 5"),
        ("k = 0\nwhile A[0, k] == 0:\n    k += 2\nY[0] = k", "reads A .*: index 6 on axis 1, whose extent is 5"),
        (
            'P = T.alloc_buffer((1,), "int32")\n' + LOOP + "P[0] += I[i]\n    Y[P[0]] = i",
            "writes Y out of bounds: index 11 on axis 0, whose extent is 6",
        ),
        (
            LOOP + "Y[i] = I[i] + 1\n" + LOOP + "Y[i] = A[0, Y[i]]",
            "reads A .* index 10 on axis 1, whose extent is 5",
        ),
    ],
)
def test_the_first_bad_index_is_found_wherever_it_comes_from(body, message):
    indices = np.array([2, 9, 7, 1], "int32")
    with pytest.raises(lw.KernelError, match=f"^the program {message}$"):
        lw.build(program(body))(indices, np.zeros((3, 5), "int32"), 1, np.zeros(6, "int32"))


def test_the_search_leaves_the_arrays_alone_and_says_when_the_call_changed_them():
    kernel = lw.build(program(LOOP + "Y[5] += 1\n    Y[4] = A[0, Y[i]]"))
    y = np.array([0, 1, 50, 0, 0, 0], "int32")
    with pytest.raises(lw.KernelError, match=r"depends on Y, .* A second call would fail at index 50 on axis 1"):
        kernel(np.zeros(4, "int32"), np.zeros((3, 5), "int32"), 0, y)
    assert y[5] <= 3


def test_an_index_that_a_reduction_computes():
    x, w, k = te.placeholder((4, 3), "int32", name="x"), te.placeholder((100, 8), name="w"), te.reduce_axis((0, 3), "k")
    total = te.compute((4,), lambda i: te.sum(x[i, k], axis=k), name="total")
    func = te.create_prim_func([x, w, te.compute((4, 8), lambda i, j: w[total[i], j], name="y")])
    with pytest.raises(lw.KernelError, match=MESSAGE.format(120)):
        lw.build(lw.auto_schedule(func))(np.arange(12, dtype="int32").reshape(4, 3) * 10, TABLE)


def test_an_index_in_changed_data_is_not_given_as_the_one_that_failed():
    kernel = lw.build(program(LOOP + "Y[i] += 4\n    Y[5] = A[0, Y[i]]"))
    with pytest.raises(lw.KernelError, match="out of bounds; the index depends on Y, which the call may have changed"):
        kernel(np.zeros(4, "int32"), np.zeros((3, 5), "int32"), 0, np.array([0, 0, 70, 0, 0, 0], "int32"))


@pytest.mark.parametrize("loop", ["for k in range(Y[0]):", "n = Y[0] + 0\nfor k in range(n):"])
def test_changed_data_never_decides_how_long_the_search_runs(loop):
    kernel = lw.build(program(f"{loop}\n    Y[1] = (Y[1] * 3 + k) % 5\nY[0] = 2000000000\nY[2] = A[0, Y[1] + 5]"))
    with pytest.raises(lw.KernelError, match=r"may have changed$"):
        kernel(np.zeros(4, "int32"), np.zeros((3, 5), "int32"), 0, np.ones(6, "int32"))


def test_an_index_beyond_int64_is_not_understated():
    ids, w = te.placeholder((1,), "uint64", name="ids"), te.placeholder((100,), name="w")
    kernel = lw.build(te.create_prim_func([ids, w, te.compute((1,), lambda i: w[ids[i]], name="y")]))
    with pytest.raises(lw.KernelError, match=f"index {2**63 - 1} or more on axis 0"):
        kernel(np.array([2**64 - 1], "uint64"), np.zeros(100, "float32"))
