"""`verify` passes what the language allows, catches small faults, and names the first bad step."""

import textwrap

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.backends.verification import reference
from loopwright.backends.verification.reference import Reference
from loopwright.cli.demo import schedule_matmul


def program(signature, body):
    return lw.parse(f"@T.prim_func\ndef main({signature}):\n{textwrap.indent(textwrap.dedent(body), '    ')}")


def edited(func, old, new):
    assert old in func.script()
    return lw.build(lw.parse(func.script().replace(old, new)))


@pytest.mark.parametrize(("shape", "kind"), [((7, 19, 5), "interpreted"), ((50, 70, 300), "compiled")])
def test_a_right_schedule_passes(shape, kind):
    result = lw.verify(schedule_matmul(*shape))
    assert (result.checked, result.skipped, result.reference) == (2 * shape[0] * shape[1], 0, kind)


@pytest.mark.parametrize(
    "func",
    [
        lw.ops.softmax("m", "n"),
        lw.ops.layernorm(5, 3000),
        lw.ops.conv2d(1, 6, 5, 3, 4),
        lw.ops.matmul(8, 8, 200, "float16"),
        lw.ops.matmul(8, 8, 200, "float64"),
        lw.ops.matmul_int8(30, 30, 30),
        program("A: T.Buffer((500,))", "for i in range(499):\n  A[i + 1] = T.log(A[i + 1]) + A[i] / 3"),
        program("A: T.Buffer((20000,))", "for i in range(20000):\n  A[i] = " + " + ".join(["T.tanh(A[i])"] * 20)),
        program('A: T.Buffer((99,), "int32")', "for i in range(98):\n  A[i] = A[i] * A[i + 1] < A[i]"),
    ],
    ids=["softmax", "layernorm", "conv2d", "float16", "float64", "int8", "in place", "long", "wrapping"],
)
def test_rounding_is_no_fault(func):
    result = lw.verify(func, sizes={"m": 3} if "m = T.int32()" in func.script() else None)
    assert result.checked > result.skipped


def test_reassociating_a_long_sum_passes_and_dropping_one_term_fails():
    X, k = lw.te.placeholder((1 << 20,), name="X"), lw.te.reduce_axis((0, 1 << 20), "k")
    func = lw.te.create_prim_func([X, lw.te.compute((1,), lambda i: lw.te.sum(X[k] * X[k], axis=k), "S")])
    sch = lw.Schedule(func)
    sch.rfactor(sch.split(sch.get_loops("S")[1], [None, 64])[1], 0)
    expected = Reference(func)
    assert expected.find_mismatch(lw.build(sch)) is None
    assert "S[0] is" in expected.find_mismatch(edited(func, "T.grid(1, 1048576)", "T.grid(1, 1048575)"))


@pytest.mark.parametrize(
    ("func", "old", "new"),
    [
        (lw.ops.softmax(4, 1000), "total[v_i] + e[v_i, v_k]", "total[v_i] + e[v_i, T.min(v_k, 998)]"),
        (lw.ops.matmul(9, 9, 1000), "* B[v_k, v_j]", "* B[v_k, v_j] * T.float32(1.00001)"),
        (lw.ops.transpose_add(5, 5), "T.grid(5, 5)", "T.grid(5, 4)"),
        (lw.ops.matmul_int8(4, 4, 4), 'T.Cast("int32", A[v_i, v_k])', 'T.Cast("int32", T.Cast("int8", A[v_i, v_k]))'),
    ],
    ids=["repeated term", "scale", "unwritten", "sign"],
)
def test_small_faults_are_caught(func, old, new):
    assert "elements are wrong" in Reference(func).find_mismatch(edited(func, old, new))


def test_spreading_a_large_reference_changes_no_bit(monkeypatch):
    func = lw.ops.dense_relu(30, 37, 41)
    plain = Reference(func)
    monkeypatch.setattr(reference, "_MIN_SPREAD_STORES", 0)
    for first, second in zip(plain.samples, Reference(func).samples, strict=True):
        np.testing.assert_array_equal(first.expected[0].values, second.expected[0].values)


def test_indices_from_data_are_drawn_in_bounds():
    func = program(
        'rows: T.Buffer((30,), "int64"), table: T.Buffer((7, 9)), out: T.Buffer((30, 9))',
        "for i, j in T.grid(30, 9):\n  row = rows[i]\n  out[i, j] = table[row, j]",
    )
    expected = Reference(func)
    assert expected.samples[0].arguments[0].max() == 6
    assert expected.find_mismatch(edited(func, "table[row, j]", "table[row // 2, j]"))


def test_a_choice_that_rounding_decides_is_left_open():
    func = program(
        'A: T.Buffer((2,)), B: T.Buffer((2,)), N: T.Buffer((2,), "int32")',
        "for i in range(2):\n  N[i] = A[i] * 3 > B[i]",
    )
    a = np.array([0.1, 0.1], "float32")
    result = lw.verify(func, [a, np.array([a[0] * 3, 5], "float32"), np.zeros(2, "int32")])
    assert (result.checked, result.skipped) == (1, 1)


def test_the_first_bad_step_is_named():
    body = """
    for i, j in T.grid(6, 6):
        with T.block("A"):
            vi, vj = T.axis.remap("SS", [i, j])
            A[vi + 1, vj] = A[vi, vj + 1] + 1
    """
    sch = lw.Schedule(program("A: T.Buffer((7, 7))", body), enable_check=False)
    i, j = sch.get_loops(sch.get_block("A"))
    i0, i1 = sch.split(i, [2, 3])
    sch.reorder(j, i1)
    sch.unroll(i0)
    with pytest.raises(lw.VerificationError, match=r"step 4, reorder(.|\n)*A\[.*(.|\n)*wrong too") as caught:
        lw.verify(sch)
    assert caught.value.step == 4


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: lw.verify("text"), "takes a schedule"),
        (lambda: lw.verify(lw.ops.gemv("n", 3), sizes={"k": 3}), "no size named k"),
        (lambda: lw.verify(lw.ops.gemv(3, 3), [np.zeros(3)]), "takes 3 arguments"),
        (lambda: lw.verify(lw.ops.gemv(3, 3), seed=-1), "seed"),
        (lambda: lw.verify(lw.ops.gemv(1 << 25, 1 << 25)), "memory"),
        (lambda: lw.verify(program("A: T.Buffer((1,))", "A[0] = T.exp(A[0] + 1000)")), "nothing can be checked"),
    ],
)
def test_bad_requests(call, cause):
    with pytest.raises(lw.ArgumentError, match=cause):
        call()


@pytest.mark.parametrize("rows", [50, 100_000], ids=["few long rows", "many rows"])
def test_random_row_pointers_cause_little_work(rows):
    func = lw.parse(f"""
@T.prim_func
def main(ptr: T.Buffer(({rows + 1},), "int32"), col: T.Buffer((400000,), "int32"), x: T.Buffer((5000,), "int32"),
         y: T.Buffer(({rows},), "int32")):
    for i in range({rows}):
        for k in range(ptr[i], ptr[i + 1]):
            y[i] += x[col[k]]
""")
    for sample in Reference(func).samples:
        pointers, columns, *_ = sample.arguments
        assert rows < np.maximum(np.diff(pointers), 0).sum() <= 20_000_000
        assert columns.max() == 4999 and not sample.is_interpreted
    assert lw.verify(func).checked == 2 * rows


def normalized_layers(count):
    x = te.placeholder((3, 64), name="x")
    weights, last = [te.placeholder((64, 64), name=f"w{number}") for number in range(count)], x

    def layer(source, w):
        k, r = te.reduce_axis((0, 64), "k"), te.reduce_axis((0, 64), "r")
        y = te.compute((3, 64), lambda i, j: te.sum(source[i, k] * w[k, j], axis=k), f"y_{w.name}")
        square = te.compute((3,), lambda i: te.sum(y[i, r] * y[i, r], axis=r), f"square_{w.name}")
        return te.compute((3, 64), lambda i, j: y[i, j] * te.rsqrt(square[i]), f"unit_{w.name}")

    for w in weights:
        last = layer(last, w)
    return te.create_prim_func([x, *weights, last])


@pytest.mark.parametrize("layers", [6, 12])
def test_a_deep_program_is_checked_by_its_observed_error(layers):
    func = normalized_layers(layers)
    reference = Reference(func)
    assert "estimated" in reference.samples[-1].description and reference.samples[-1].checked_share == 1
    assert reference.find_mismatch(lw.build(lw.auto_schedule(func))) is None
    one_term_short = lw.parse(func.script().replace("T.grid(3, 64, 64)", "T.grid(3, 64, 63)", 1))
    assert "should be" in reference.find_mismatch(lw.build(one_term_short))
