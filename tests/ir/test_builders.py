"""The decorators, tensor expressions and ready programs, against NumPy."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import loopwright as lw
from loopwright import T, te
from loopwright.ir.stmt import Block, For
from loopwright.ir.visit import walk

SCALE = 3


def test_the_decorator_reads_the_constants_around_it():
    def make(rows, only_in_signature, dtype):
        n = T.int64()

        @T.prim_func(s_tir=True)
        def scaled(A: T.Buffer((only_in_signature, n * 2), dtype), x: T.int32):
            for i, j in T.grid(rows, n * 2):
                A[i, j] = x * SCALE

        return scaled

    out = np.zeros((3, 2), "int16")
    lw.interpret(make(np.int64(2), 3, np.int16), out, 2)
    assert out.tolist() == [[6, 6], [6, 6], [0, 0]]


def test_a_module_from_a_class():
    size = 5

    @lw.I.ir_module
    class Module:
        @lw.T.prim_func
        def main(A: lw.T.Buffer((size,))):
            A[0] = lw.T.float32(1)

    assert Module["main"].params[0].shape == (5,)


def test_an_error_has_the_line_in_the_file():
    def wrong(A: T.Buffer((2,))):
        A[0, 0] = 1

    with pytest.raises(lw.ParseError) as caught:
        T.prim_func(wrong)
    assert (caught.value.line, caught.value.column) == (wrong.__code__.co_firstlineno + 1, 9)


def test_a_function_without_source_points_to_parse():
    with pytest.raises(lw.ParseError, match=r"lw\.parse"):
        exec("@T.prim_func\ndef f(A: T.Buffer((2,))):\n    pass", {"T": T})


def test_argmax_with_a_tuple_reducer():
    argmax = te.comm_reducer(
        lambda x, y: (te.select(x[1] >= y[1], x[0], y[0]), te.select(x[1] >= y[1], x[1], y[1])),
        lambda index, value: (te.const(-1, index), te.min_value(value)),
    )
    n = te.var("n")
    X, k = te.placeholder((3, n), name="X"), te.reduce_axis((0, n), name="k")
    index, _ = te.compute((3,), lambda i: argmax((k, X[i, k]), axis=k), name="best")
    x, out = np.random.default_rng(0).normal(size=(3, 7)).astype("float32"), np.zeros(3, "int32")
    lw.interpret(lw.parse(te.create_prim_func([X, index]).script()), x, out)
    assert out.tolist() == x.argmax(axis=1).tolist()


def test_a_guarded_reduction_to_a_scalar():
    X, k, limit = te.placeholder((6,), "int32"), te.reduce_axis((1, 9)), te.var("limit")
    total = te.compute((), lambda: te.sum(X[k], axis=k, where=(k < 6) & (k != limit), init=100))
    out = np.zeros((), "int32")
    lw.interpret(te.create_prim_func([X, limit, total]), np.arange(6, dtype="int32"), 2, out)
    assert out == 113


def test_generated_names():
    A = te.placeholder((2, 3))
    B = te.compute(A.shape, lambda *i: A(*i) + 1)
    body = te.create_prim_func([A, te.compute(A.shape, lambda y, x: B[y, x])]).body.body
    assert [stmt.name for stmt in walk(body) if isinstance(stmt, Block)] == ["compute", "compute_1"]
    assert [stmt.var.name for stmt in walk(body) if isinstance(stmt, For)] == ["i0", "i1", "y", "x"]


@pytest.mark.parametrize(
    ("element", "cause"),
    [
        (lambda A, k, i: te.sum(A[k], axis=k) * 2, "whole result"),
        (lambda A, k, i: A[k], "uses k"),
        (lambda A, k, i: A[i] if i < 2 else 0, "no truth value"),
        (lambda A, k, i: A[i, i], "rank 1"),
        (lambda A, k, i: te.placeholder((4,), name="P")[i], "placeholder P"),
        (lambda A, k, i: sum(A[i] for _ in range(20_001)), "nest at most 20000"),
        (lambda A, k, i: "text", "not str"),
        (lambda A, k, i: A == 1, "rank 1, but is given 0"),
        (lambda A, k, i: A + 1, "rank 1, but is given 0"),
        (lambda A, k, i: te.placeholder((4, 4))[i] * 2, "rank 2, but is given 1"),
        (lambda A, k, i: np.arange(4)[i], "NumPy array .* te.placeholder"),
        (lambda A, k, i: np.eye(4)[0, i], "NumPy array .* te.placeholder"),
        (lambda A, k, i: np.arange(4) * A[i], "NumPy array; make it a te.placeholder"),
        (lambda A, k, i: [1, 2, 3, 4][i], "list .* te.placeholder"),
        (lambda A, k, i: np.spacing(A[i]), "cannot use np.spacing"),
        (lambda A, k, i: math.exp(A[i]), "te.exp"),
        (lambda A, k, i: sum(A[j] for j in range(i)), "te.reduce_axis"),
        (lambda A, k, i: te.compute((), lambda: 0, attrs={"a": A}), "only numbers, strings"),
    ],
)
def test_bad_tensor_expressions(element, cause):
    A, k = te.placeholder((4,)), te.reduce_axis((0, 4), "k")
    with pytest.raises(lw.ParseError, match=cause):
        te.create_prim_func([A, te.compute((4,), lambda i: element(A, k, i))])


def windows(x, stride=1):
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    return sliding_window_view(padded, (3, 3), axis=(1, 2))[:, ::stride, ::stride]


def layernorm(x, gamma, beta):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gamma + beta


def conv2d(x, w, bias):
    return np.maximum(np.einsum("bijchw,hwco->bijo", windows(x, 2), w) + bias, 0)


READY = {
    "matmul": ((3, 4, 5), {}, np.matmul),
    "matmul_int8": ((3, 4, 5), {}, lambda a, b: a.astype("int32") @ b),
    "batch_matmul": ((2, 3, 4, 5), {}, lambda q, k: q @ k.mT),
    "gemv": ((3, 4), {}, np.matmul),
    "dense_relu": ((3, 4, 5), {}, lambda x, w, bias: np.maximum(x @ w.T + bias, 0)),
    "conv2d": ((2, 5, 4, 3, 2), {"stride": 2}, conv2d),
    "depthwise": ((2, 5, 4, 3), {}, lambda x, w: np.einsum("bijchw,hwc->bijc", windows(x), w)),
    "softmax": ((3, 4), {}, lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
    "layernorm": ((3, 4), {}, layernorm),
    "norm": ((2, 3, 4), {}, lambda x: np.linalg.norm(x, axis=(1, 2))),
    "blur": ((3, 4), {}, lambda x: sliding_window_view(x, (3, 3)).mean(axis=(2, 3))),
    "transpose_add": ((3, 4), {}, lambda a, b: 2 * a.T + b),
}


def check(func, params, reference):
    rng = np.random.default_rng(0)
    arrays = [np.array(rng.random([*map(int, param.shape)]) * 4 - 1).astype(param.dtype) for param in params]
    lw.interpret(lw.parse(func.script()), *arrays)
    # A few dozen float32 roundings of values near 1.
    np.testing.assert_allclose(arrays[-1], reference(*arrays[:-1]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", READY)
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_ready_programs(name, is_symbolic):
    sizes, options, reference = READY[name]
    make = getattr(lw.ops, name)
    func = make(*(f"n{size}" if is_symbolic else size for size in sizes), **options)
    check(func, make(*sizes, **options).params, reference)


@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        ("ik,kj->ij", [(2, 3), (3, 4)]),
        ("ba", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("ii->i", [(3, 3)]),
        ("...ik, ...kj", [(2, 1, 2, 3), (4, 3, 2)]),
        ("i...,iA,->A...", [(3, 2), (1, 4), ()]),
    ],
)
def test_einsum(spec, shapes):
    func = lw.ops.einsum(spec, *shapes)
    check(func, func.params, lambda *operands: np.einsum(spec, *operands))


@pytest.mark.parametrize(
    ("spec", "shapes"),
    [("ij,j", [(2, 3), (4,)]), ("i->j", [(2,)]), ("ij", [(2,)]), ("i,i", [(2,)]), ("i1", [(2, 2)]), ("i", [(-1,)])],
)
def test_bad_einsum(spec, shapes):
    with pytest.raises(lw.ArgumentError):
        lw.ops.einsum(spec, *shapes)


def test_tvms_everyday_spellings():
    X, scale = te.placeholder((3, 4), "int32", "X"), te.placeholder((), "int32", "scale")
    Y = te.compute(
        (12,),
        lambda *p: te.add(X[te.indexdiv(p[0], 4)][te.indexmod(p[0], 4)] * scale, te.div(-p[0], 8)),
        "Y",
        "injective",
        {"note": (np.int64(1), "a"), "layout_free_placeholders": [X]},
        varargs_names=["flat"],
    )
    func = lw.parse(te.create_prim_func([X, scale, Y], index_dtype_override="int64").script())
    sch = lw.Schedule(func)
    assert sch.get(sch.get_block("Y")).annotations == {"note": [1, "a"]}
    assert sch.get(sch.get_loops("Y")[0]).var.name == "flat"
    assert func.constants == {func.params[0]} and X in [Y, X] and Y not in [X]
    x = np.arange(12, dtype="int32")
    np.testing.assert_array_equal(lw.build(func)(x.reshape(3, 4), np.array(2, "int32")), x * 2 - x // 8)


def test_tensors_of_rank_0_compare_their_values():
    a, b = te.placeholder((), int), te.placeholder((), int)
    results = te.compute((), lambda: (a == 0, a == b, a != b, b != 1))
    found = lw.build(te.create_prim_func([a, b, *results]))(np.array(0), np.array(0))
    assert [*map(bool, found)] == [True, True, False, True]
    assert [a, b].index(b) == 1


def test_the_schedules_of_old_tvm_have_a_way_out():
    with pytest.raises(AttributeError, match=r"lw\.Schedule"):
        te.create_schedule(None)
