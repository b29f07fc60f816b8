"""Which products fuse with their sums: the same ones wherever a value is computed, on a CPU and on a GPU."""

import re

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from support.compiled import generated, program
from support.gpu import GPU

SCALE = 7e9
X = np.random.default_rng(0).standard_normal((6, 50), "float32")
TARGETS = ["llvm", GPU]


def stage(name, element):
    return te.compute(X.shape, element, name)


def scheduled(func, target):
    return lw.build(lw.auto_schedule(func, target), target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("form", ["stored", "written twice", "masked", "added", "smallest"])
def test_a_softmax_of_scaled_logits_is_finite(form, target):
    x, k = te.placeholder(X.shape, name="X"), te.reduce_axis((0, 50), "k")
    if form == "masked":
        scaled = stage("S", lambda i, j: te.if_then_else(j < 40 + i, x[i, j] * SCALE, -np.inf))
    else:
        scaled = stage("S", lambda i, j: x[i, j] * SCALE) if form in ("stored", "added") else None
    logit = scaled or (lambda i, j: x[i, j] * SCALE)
    top = te.compute((6,), lambda i: (te.min if form == "smallest" else te.max)(logit(i, k), axis=k), "top")
    shifted = {
        "added": lambda i, j: logit(i, j) + -top[i],
        "smallest": lambda i, j: top[i] - logit(i, j),
    }.get(form, lambda i, j: logit(i, j) - top[i])
    e = stage("E", lambda i, j: te.exp(shifted(i, j)))
    total = te.compute((6,), lambda i: te.sum(e[i, k], axis=k), "total")
    func = te.create_prim_func([x, stage("P", lambda i, j: e[i, j] / total[i])])
    seen = np.where(np.arange(50) < 40 + np.arange(6)[:, None], X, -np.inf) if form == "masked" else X
    expected = np.eye(50)[seen.argmin(1) if form == "smallest" else seen.argmax(1)]
    np.testing.assert_array_equal(scheduled(func, target)(X), expected)


def cancelling(product):
    """Y is 0 if both its readers of S see one value."""
    x = te.placeholder(X.shape, name="X")
    s = stage("S", lambda i, j: product(x[i, j], j))
    return te.create_prim_func([x, stage("Y", lambda i, j: s[i, j] + te.min(-s[i, j], 1e30))])


@pytest.mark.parametrize("step", [("compute_inline", "S"), ("reverse_compute_inline", "Y")], ids=lambda step: step[0])
@pytest.mark.parametrize(
    "product",
    [lambda x, j: x * SCALE, lambda x, j: -(x * SCALE), lambda x, j: te.if_then_else(j > 3, x * SCALE, 1.0)],
    ids=["plain", "negated", "chosen"],
)
def test_inlining_keeps_one_value_for_all_readers(product, step):
    sch = lw.Schedule(cancelling(product))
    getattr(sch, step[0])(step[1])
    for each in (sch, lw.parse(sch.mod.script())):
        assert not lw.build(each)(X).any()


NAMED = """
for i, j in T.grid(6, 50):
    with T.sblock("S"):
        vi, vj = T.axis.remap("SS", [i, j])
        {t} = X[vi, vj] * 7e9
        S[vi, vj] = {t} + T.min(-{t}, 1e30)
for i, j in T.grid(6, 50):
    with T.sblock("Y"):
        vi, vj = T.axis.remap("SS", [i, j])
        Y[vi, vj] = S[vi, vj]
"""


@pytest.mark.parametrize("name", ["t", "S[vi, vj]"])
def test_a_named_or_stored_product_stays_rounded_when_its_block_is_inlined(name):
    signature = "X: T.Buffer((6, 50)), Y: T.Buffer((6, 50))"
    sch = lw.Schedule(program(signature, "S = T.sblock_alloc_buffer((6, 50))" + NAMED.format(t=name)))
    assert not lw.build(sch)(X).any()
    sch.compute_inline("S")
    assert not lw.build(sch)(X).any()


def test_inlining_adds_no_cast_where_nothing_could_differ():
    sch = lw.Schedule(lw.ops.transpose_add(8, 8))
    sch.compute_inline("T_scaled")
    assert "Cast" not in sch.mod.script() and "fmuladd" in generated(sch).text
    x = te.placeholder(X.shape)
    s = stage("S", lambda i, j: x[i, j] * 3)
    sch = lw.Schedule(te.create_prim_func([x, stage("Y", lambda i, j: s[i, j] * te.exp(s[i, j]))]))
    sch.compute_inline("S")
    assert "Cast" not in sch.mod.script()


@pytest.mark.parametrize(
    ("value", "is_fused"),
    [
        ("A[i] * B[i] + C[i]", True),
        ("C[i] + -(A[i] * B[i])", True),
        ("A[i] * B[i] - 3.0", True),
        ("Y[i] - A[i] * B[i]", True),
        ("Y[i] - A[i] * B[i] - C[i] * C[i]", True),
        ("A[i] * B[i] + C[i] + T.sqrt(A[i] * B[i])", True),
        ("A[i] * B[i] - C[i]", False),
        ("A[i] * B[i] - C[i] * C[i]", False),
        ("T.Cast('float32', A[i] * B[i]) + C[i]", False),
        ("(A[i] * B[i] if i > 0 else 0.0) + C[i]", False),
    ],
)
def test_the_expression_alone_decides_what_is_fused(value, is_fused):
    signature = ", ".join(f"{name}: T.Buffer((50,))" for name in "ABCY")
    func = program(signature, f"for i in range(50):\n    Y[i] = {value}")
    assert bool(re.search("vfn?m(add|sub)", lw.build(func, "llvm -mcpu=haswell").source("asm"))) == is_fused
    arrays = np.abs(X[:4])
    expected = arrays.copy()
    lw.interpret(func, *expected)
    lw.build(func)(*arrays)
    np.testing.assert_allclose(arrays[3], expected[3], atol=2e-6)  # One rounding of a product below 16.


def test_ptx_rounds_what_is_not_fused():
    """The driver's compiler may fuse an `add` and a `mul` that name no rounding."""
    source = lw.build(lw.auto_schedule(cancelling(lambda x, j: x * SCALE), "cuda"), "cuda").source("ptx")
    assert "mul.rn.f32" in source and "fma" not in source and "add.f32" not in source
    assert "fma.rn.f32" in lw.build(lw.auto_schedule(lw.ops.matmul(64, 64, 64), "cuda"), "cuda").source("ptx")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("target", TARGETS)
def test_floored_division_has_numpys_zeros(dtype, target):
    values = np.array([0.0, -0.0, 1, -1, 3, -3, 4, -4, 0.25, -0.25, np.inf, -np.inf, np.nan], dtype)
    a, b = (each.ravel() for each in np.meshgrid(values, values))
    x, y = te.placeholder(a.shape, dtype), te.placeholder(a.shape, dtype)
    func = te.create_prim_func([x, y, *te.compute(a.shape, lambda i: (x[i] // y[i], x[i] % y[i]))])
    with np.errstate(all="ignore"):
        for found, expected in zip(scheduled(func, target)(a, b), np.divmod(a, b), strict=True):
            np.testing.assert_array_equal(found, expected)
            assert (np.signbit(found) == np.signbit(expected))[expected == 0].all()
