"""Reductions and scans in `te`, and the ready programs in float16."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from support.numbers import ROUTES, assert_same, run

each_route = pytest.mark.parametrize("route", ROUTES)


def over_rows(x, reduce):
    tensor, k = te.placeholder(x.shape, x.dtype, "X"), te.reduce_axis((0, x.shape[1]), "k")
    return te.create_prim_func([tensor, te.compute(x.shape[:1], lambda i: reduce(tensor[i, k], k), "Y")])


@each_route
def test_extremes_of_infinities(route):
    x = np.array([[-np.inf] * 20, [np.inf] * 20], "float32")
    for ours, theirs in ((te.max, np.max), (te.min, np.min)):
        assert_same(run(route, over_rows(x, ours), x), theirs(x, 1))
    masked = over_rows(x, lambda term, k: te.max(term, axis=k, where=term < 0))
    assert run(route, masked, x).tolist() == [-np.inf] * 2


def test_booleans_are_counted_and_bytes_do_not_wrap_in_silence():
    x = np.full((2, 300), 200, "uint8")
    assert_same(lw.jit(over_rows(x, lambda term, k: te.sum(term > 0, axis=k)))(x), (x > 0).sum(1))
    with pytest.warns(RuntimeWarning, match='wraps at 8 bits; give it dtype="int32"'):
        assert_same(lw.jit(over_rows(x, te.sum))(x), x.sum(1, "uint8"))
    assert_same(lw.jit(over_rows(x, lambda term, k: te.sum(term, k, dtype="int32")))(x), x.sum(1, "int32"))
    assert_same(lw.jit(over_rows(x, lambda term, k: te.sum(term, k, dtype=np.uint8)))(x), x.sum(1, "uint8"))


def test_a_sum_in_a_wider_float():
    x = np.ones((2, 5000), "float16")
    assert_same(lw.build(over_rows(x, lambda term, k: te.sum(term, k, dtype="float32")))(x), x.sum(1, "float32"))
    tenths = over_rows(x[:, :4], lambda _, k: te.sum(k * 0.1, k, dtype="float64"))
    np.testing.assert_allclose(lw.build(tenths)(x[:, :4].copy()), 0.6, rtol=1e-15)


def awkward_rows():
    x = np.random.default_rng(0).integers(0, 4, (5, 70)).astype("float32")
    x[1, [33, 50]], x[2], x[3], x[4] = np.nan, -np.inf, np.inf, np.nan
    return x


@each_route
@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_positions_of_ties_infinities_and_nans(name, route):
    x = awkward_rows()
    assert_same(run(route, over_rows(x, getattr(te, name)), x), getattr(np, name)(x, 1))


@pytest.mark.parametrize("part", [0, 1], ids=["chunks", "lanes"])
def test_argmax_takes_its_terms_in_any_order(part):
    x = awkward_rows()
    sch = lw.Schedule(over_rows(x, lambda term, k: te.argmax(term, k, dtype="int32")))
    sch.rfactor(sch.split(sch.get_loops("Y")[1], [None, 8])[part], 1)
    assert_same(lw.build(sch)(x), x.argmax(1).astype("int32"))


def own_argmax(form, shape):
    def combine(old, new):
        if form == "keeps":
            old, new = new, old
        takes = (new[1] > old[1]) | ((new[1] == old[1]) & (new[0] < old[0]))
        value = te.max(old[1], new[1]) if form == "max" else te.select(takes, new[1], old[1])
        return te.select(takes, new[0], old[0]), value

    reducer = te.comm_reducer(combine, lambda index, value: (te.const(-1, index), te.min_value(value)))
    tensor, k = te.placeholder(shape, name="X"), te.reduce_axis((0, shape[1]), "k")
    return te.create_prim_func([tensor, te.compute(shape[:1], lambda i: reducer((k, tensor[i, k]), axis=k), "Y")[0]])


@pytest.mark.parametrize("form", ["takes", "keeps", "max"])
def test_automatic_schedules_keep_an_own_argmax_on_nan(form):
    x = np.random.default_rng(0).random((1, 2**19), "float32")
    x[0, [5, 300_000]] = 2, np.nan
    x[0, 400_000] = 1.5 if form == "keeps" else 3
    func = own_argmax(form, x.shape)
    assert lw.build(lw.auto_schedule(func))(x).tolist() == [5 if form == "max" else 400_000]
    steps = str(lw.auto_schedule(func, target="cuda -arch=sm_80").trace)
    assert ("rfactor" in steps) == (form == "takes")


@pytest.mark.parametrize("part", [0, 1], ids=["chunks", "lanes"])
def test_an_own_argmax_that_skips_nan_takes_its_terms_in_any_order(part):
    x = awkward_rows().astype("float32")
    sch = lw.Schedule(func := own_argmax("takes", x.shape))
    sch.rfactor(sch.split(sch.get_loops("Y")[1], [None, 8])[part], 1)
    assert_same(lw.build(sch)(x), lw.build(func)(x))


def test_argmin_of_some_terms():
    x = np.array([[1, 5, 3, 3], [0, 0, 0, 0]], "int8")
    assert lw.jit(over_rows(x, lambda term, k: te.argmin(term, k, where=term > 1)))(x).tolist() == [2, 2**63 - 1]


@pytest.mark.parametrize(
    ("size", "options", "cause"),
    [(0, {}, "at least one term"), (300, {"dtype": "int8"}, "cannot hold"), (3, {"dtype": "float32"}, "cannot hold")],
)
def test_bad_argmax(size, options, cause):
    with pytest.raises(lw.ParseError, match=cause):
        over_rows(np.zeros((2, size)), lambda term, k: te.argmax(term, k, **options))


@each_route
def test_a_recurrent_cell_with_a_reduction(route):
    x, w, state = te.placeholder((6, 9), name="X"), te.placeholder((9, 9), name="W"), te.placeholder((6, 9), name="h")
    k = te.reduce_axis((0, 9), "k")
    drive = te.compute((6, 9), lambda t, j: x[t, j] * 0.5, "drive")
    mixed = te.compute((6, 9), lambda t, j: te.sum(state[t - 1, k] * w[k, j], axis=k), "mixed")
    update = te.compute((6, 9), lambda t, j: te.tanh(mixed[t, j] + drive[t, j]), "update")
    hidden = te.scan(te.compute((1, 9), lambda _, j: 0.25), update, state, inputs=[x])
    func = te.create_prim_func([x, w, te.compute((6, 9), lambda t, j: hidden[t, j] + drive[t, j])])
    data, weights = np.split(np.random.default_rng(0).standard_normal((15, 9), "float32"), [6])
    rows = [np.full(9, 0.25)]
    for row in data[1:]:
        rows.append(np.tanh(rows[-1] @ weights + row * 0.5))
    np.testing.assert_allclose(run(route, func, data, weights), rows + data * 0.5, atol=1e-4)  # Five float32 steps.


def test_two_states_with_two_first_rows_and_a_symbolic_length():
    n = te.var("n")
    x, start = te.placeholder((n,), "int32"), te.placeholder((2,), "int32")
    a, b = te.placeholder((n,), "int32"), te.placeholder((n,), "int32")
    next_a = te.compute((n,), lambda t: a[t - 1] + a[t - 2] + x[t])
    next_b = te.compute((n,), lambda t: b[t - 1] + next_a[t])
    kernel = lw.jit(te.create_prim_func([x, start, *te.scan([start, start], [next_a, next_b], [a, b])]))
    found = kernel(np.zeros(6, "int32"), np.ones(2, "int32"))
    assert [each.tolist() for each in found] == [[1, 1, 2, 3, 5, 8], [1, 1, 3, 6, 11, 19]]


def test_the_loops_in_a_scan_take_steps_and_its_time_does_not():
    x, state = te.placeholder((5, 16)), te.placeholder((5, 16))
    later = te.compute((5, 16), lambda t, j: state[t - 1, j] + x[t, j], "later")
    sch = lw.Schedule(te.create_prim_func([x, te.scan(te.compute((1, 16), lambda _, j: x[0, j]), later, state)]))
    time, columns = sch.get_loops("later")
    with pytest.raises(lw.ScheduleError):
        sch.parallel(time)
    sch.vectorize(columns)
    assert_same(lw.build(sch)(np.ones((5, 16), "float32")), np.ones((5, 16), "float32").cumsum(0))


@pytest.mark.parametrize(
    ("first", "later", "cause"),
    [
        (1, lambda s, t: s[t], "known only before t"),
        (1, lambda s, t: s[3 - t], "known only before t"),
        (1, lambda s, t: te.compute((4,), lambda u: s[u - 1])[t - 1], "known only at t"),
        (1, lambda s, t: te.compute((2,), lambda u: s[0])[0], "first axis must be the time"),
        (1, lambda s, t: s[t - 1].astype("int32"), "convert it with .astype"),
        (5, lambda s, t: s[t - 1], "more rows"),
    ],
)
def test_bad_scans(first, later, cause):
    state = te.placeholder((4,))
    with pytest.raises(lw.ParseError, match=cause):
        te.scan(te.placeholder((first,)), te.compute((4,), lambda t: later(state, t)), state)


@pytest.mark.parametrize("route", ["text", "jit", "gpu"])
def test_ready_programs_sum_float16_in_float32(route):
    ones = np.ones((2, 4100), "float16")
    assert (run(route, lw.ops.matmul(2, 2, 4100, "float16"), ones, ones.T.copy()) == 4100).all()
    assert (run(route, lw.ops.softmax(2, 4100, "float16"), ones) == np.float16(1 / 4100)).all()
    assert run(route, lw.ops.norm(1, 2, 4100, "float16"), ones[None] * 300) == np.float16(300 * 8200**0.5)
    assert (run(route, lw.ops.blur(1, 1, "float16"), np.full((3, 3), 60000, "float16")) == 60000).all()


def test_a_float16_layernorm_over_more_columns_than_float16_counts():
    x, ones = np.tile(np.array([[992, 1008]], "float16"), 35_000), np.ones(70_000, "float16")
    assert_same(lw.build(lw.ops.layernorm(1, "n", dtype="float16"))(x, ones, ones - 1), (x - 1000) / 8)


def test_a_float16_matmul_is_vectorized_with_fused_sums():
    sch = lw.auto_schedule(lw.ops.matmul(128, 128, 128, "float16"), "llvm -mcpu=haswell")
    assert lw.build(sch, "llvm -mcpu=haswell").source("asm").count("vfmadd231ps") >= 8
