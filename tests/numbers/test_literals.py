"""A float that is made of bare numbers and integers takes the precision of what it meets."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import T, te
from support.compiled import program

INDEX = np.arange(4)
TERMS = {
    "0.1 * i": 0.1 * INDEX,
    "-(i / 3.0) + 0.1": -(INDEX / 3) + 0.1,
    "T.sqrt(2.0)": np.sqrt(2.0),
    "T.sqrt(2)": np.sqrt(2.0),
    "T.sqrt(i) * math.pi": np.sqrt(INDEX) * np.pi,
    "(0.3 if A[i] > 1 else 0.1)": 0.1,
    "T.Select(i < 2, 0.1, 1)": np.where(INDEX < 2, 0.1, 1),
    "max(i * 0.1, 0.15)": np.maximum(INDEX * 0.1, 0.15),
    "abs(0.1 - i)": np.abs(0.1 - INDEX),
    "2.0 ** (i / 3.0)": 2.0 ** (INDEX / 3),
    "T.hypot(i, 3) + T.logaddexp(0.1, i)": np.hypot(INDEX, 3) + np.logaddexp(0.1, INDEX),
    "(i * 0.1) ** 2": (INDEX * 0.1) ** 2,
    "T.Cast('float64', i * 0.1)": INDEX * 0.1,
    "T.float32(0.1) * i": np.float32(0.1) * INDEX.astype("float32"),
    "T.Cast('float32', i) * 0.1": np.float32(0.1) * INDEX.astype("float32"),
}
DOUBLES = "A: T.Buffer((4,), 'float64'), B: T.Buffer((4,), 'float64')"


@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("value", ["A[i] + {}", "{}"], ids=["added", "stored"])
@pytest.mark.parametrize("other", ["", ", C: T.Buffer((1,), 'float32')"], ids=["float64", "mixed"])
def test_literals_in_a_float64_formula(term, value, other):
    func = program(DOUBLES + other, f"for i in range(4):\n    B[i] = {value.format(term)}")
    assert lw.parse(func.script()).script() == func.script()
    found = np.zeros(4)
    lw.interpret(func, np.zeros(4), found, *[np.zeros(1, "float32")] * bool(other))
    np.testing.assert_allclose(found, TERMS[term], rtol=1e-15)


def test_a_literal_that_meets_no_float_follows_the_parameters():
    body = "for i in range(4):\n    t = i * 0.1\n    B[i] = t if i * 0.1 <= 0.3 else A[i]"
    np.testing.assert_array_equal(lw.build(program(DOUBLES, body))(np.ones(4)), [0, 0.1, 0.2, 1])
    mixed = lw.build(program("A: T.Buffer((4,)), B: T.Buffer((4,), 'float64')", body))
    assert mixed(np.ones(4, "float32"))[1] == 0.1
    assert "float64" not in program(DOUBLES.replace("64", "32"), body).script()


def test_an_integer_times_a_literal_is_never_float16():
    x = te.placeholder((70_000,), "float16")
    assert te.compute(x.shape, lambda i: x[i] + i * 0.001).dtype == "float32"
    assert te.compute(x.shape, lambda i: x[i] + 0.001).dtype == "float16"


def test_an_untyped_value_serves_two_precisions():
    single, double = te.placeholder((4,)), te.placeholder((4,), "float64")

    def both(i):
        step = i * 0.1
        return single[i] * step, double[i] * step

    kernel = lw.build(te.create_prim_func([single, double, *te.compute((4,), both)]))
    narrow, wide = kernel(np.ones(4, "float32"), np.ones(4))
    np.testing.assert_array_equal(narrow, INDEX.astype("float32") * 0.1, strict=True)
    np.testing.assert_array_equal(wide, INDEX * 0.1, strict=True)


def test_a_stage_of_literals_is_as_precise_as_its_reader():
    window = te.compute((4,), lambda i: 0.5 - 0.5 * te.cos(i * te.const(0.1)), "window")
    tenth = te.compute((), lambda: 0.1, "tenth")
    scaled = te.compute((4,), lambda i: window[i] * tenth, "scaled")
    for dtype, tolerance in (("float32", 1e-8), ("float64", 1e-16)):
        x = te.placeholder((4,), dtype)
        func = te.create_prim_func([x, te.compute((4,), lambda i: x[i] * scaled[i])])  # noqa: B023
        assert [(each.name, each.dtype) for each in func.body.allocations] == [
            (name, dtype) for name in ("window", "tenth", "scaled")
        ]
        found = lw.jit(func)(np.ones(4, dtype))
        np.testing.assert_allclose(found, 0.05 - 0.05 * np.cos(INDEX * 0.1), rtol=0, atol=tolerance)
    assert lw.build(te.create_prim_func([scaled]))().dtype == "float32"


def test_a_float64_scan_starts_from_a_literal():
    state = te.placeholder((3,), "float64")
    powers = te.scan(te.compute((1,), lambda _: 0.1), te.compute((3,), lambda t: state[t - 1] * 2), state)
    assert lw.build(te.create_prim_func([powers]))().tolist() == [0.1, 0.2, 0.4]


def test_numpy_scalars_keep_their_type():
    half, byte = te.placeholder((4,), "float16"), te.placeholder((4,), "uint8")
    assert [(half[0] * np.float32(1e5)).dtype, (np.int64(300) * byte[0]).dtype] == ["float32", "int64"]
    assert [te.const(np.float64(0.1)).dtype, (half[0] + np.array(0.1)).dtype] == ["float64", "float64"]
    scale, count = np.float32(1e5), np.ceil(3.5)

    @T.prim_func
    def scaled(A: T.Buffer((int(count),), "float16"), B: T.Buffer((4,), "float32")):
        for i in range(4):
            B[i] = A[i] * scale

    np.testing.assert_array_equal(lw.build(scaled)(np.ones(4, "float16")), 1e5)


def test_numpy_integers_serve_as_sizes_and_offsets():
    n, two = te.var("n"), np.int64(2)
    x = te.placeholder((n * two + two,), "int32")
    func = te.create_prim_func([x, te.compute((n,), lambda i: x[i * two + two] + x[two])])
    assert lw.jit(func)(np.arange(8, dtype="int32")).tolist() == [4, 6, 8]
    sch = lw.Schedule(lw.ops.gemv(np.int64(4), 4))
    sch.transform_layout("y", ("read", 0), lambda i, j: (i // two, j, i % two))
    assert [*map(int, sch.mod["main"].params[0].shape)] == [2, 4, 2]
    assert "int64" not in sch.mod.script()


FORMULAS = {
    "comparison": lambda m, x, i: x[i] * (i * 0.1 > 0.3),
    "to an integer": lambda m, x, i: x[i] + m.floor(i * 0.7).astype("int32"),
    "subscript": lambda m, x, i: x[(i * 0.7).astype("int32")],
    "nested": lambda m, x, i: x[i] * ((i * 0.7).astype("int32") * 0.1 > 6.2),
    "integer and literal": lambda m, x, i: x[i] * (i + 2**24 > 16777216.5),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_literals_that_meet_no_float_follow_a_float64_formula(name):
    formula, x = FORMULAS[name], np.arange(200.0) + 1
    source, k = te.placeholder(x.shape, "float64"), te.reduce_axis((0, 200))
    each = te.compute(x.shape, lambda i: formula(te, source, i))
    total = te.compute((1,), lambda _: te.sum(formula(te, source, k), axis=k))
    found = lw.build(te.create_prim_func([source, each, total]))(x)
    np.testing.assert_array_equal(found[0], formula(np, x, np.arange(200)))
    assert found[1] == found[0].sum()
    single = te.placeholder(x.shape)
    assert (
        "float64" not in te.create_prim_func([single, te.compute(x.shape, lambda i: formula(te, single, i))]).script()
    )


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: np.where(np.logical_and(x > 1, np.logical_not(x > 4)), np.negative(x), 0.1),
        lambda x: np.clip(x, 0.7, 3) + np.round(x) + np.deg2rad(x),
        lambda x: divmod(x, 2)[0] * 10 + divmod(7, x)[1],
        lambda x: np.bitwise_count(np.invert((x * 99).astype("int64"))),
    ],
)
def test_numpys_own_functions_in_a_formula(formula):
    x, source = np.arange(1, 12) / 2, te.placeholder((11,), "float64")
    func = te.create_prim_func([source, te.compute(x.shape, lambda i: formula(source[i]))])
    np.testing.assert_allclose(lw.build(func)(x), formula(x), rtol=1e-15, strict=True)


@pytest.mark.parametrize(
    "formula", [int, lambda i: {0: 1}[i], lambda i: np.take(INDEX, i), lambda i: round(i * 0.5, 1)]
)
def test_a_value_where_python_needs_a_number_is_refused(formula):
    with pytest.raises(lw.ParseError, match="te value"):
        te.compute((4,), lambda i: formula(i))
