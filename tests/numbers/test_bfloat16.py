"""bfloat16, against ml_dtypes and exact arithmetic, and through every way in and out."""

import pickle
import subprocess
import sys
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.cli import main
from support.compiled import small_numbers
from support.numbers import ROUTES, run

EVERY = np.arange(2**16, dtype="uint16").view(ml_dtypes.bfloat16)


def elementwise(formula, *arrays):
    tensors = [te.placeholder(each.shape, each.dtype, f"x{n}") for n, each in enumerate(arrays)]
    result = te.compute(arrays[0].shape, lambda i: formula(*(each[i] for each in tensors)), "y")
    return te.create_prim_func([*tensors, result])


def assert_same(got, expected):
    """Bit for bit, but any NaN is as good as another."""
    assert got.dtype == expected.dtype
    got, expected = (np.where(np.isnan(x), np.nan, x.astype("float64")).view("uint64") for x in (got, expected))
    np.testing.assert_array_equal(got, expected)


def nearest(value):
    """Of the neighbours of its float32, by exact distance. A tie goes to the even one."""
    middle = int(np.array(float(value), "float32").view("uint32")) >> 16
    near = [bits for bits in (middle - 1, middle, middle + 1) if 0 <= bits < 2**16 and np.isfinite(EVERY[bits])]
    return EVERY[min(near, key=lambda bits: (abs(Fraction(float(EVERY[bits])) - Fraction(value)), bits % 2))]


@np.errstate(all="ignore")
def test_every_value_widens_exactly_and_every_float32_around_it_is_rounded_to_even():
    assert_same(run("auto_schedule", elementwise(lambda x: x.astype("float32"), EVERY), EVERY), EVERY.astype("float32"))
    bits = (np.arange(2**16, dtype="uint32")[:, None] << 16) + np.array(
        [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "uint32"
    )
    x = bits.ravel().view("float32")
    assert_same(run("auto_schedule", elementwise(lambda x: x.astype("bfloat16"), x), x), x.astype("bfloat16"))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", ["float64", "int32", "uint32", "int64", "uint64"])
def test_a_wide_number_beside_a_tie_is_rounded_once(dtype, route):
    top = 62 if dtype == "float64" else np.iinfo(dtype).max.bit_length() - 1
    values = [(tie << top - 8) >> drop for tie in (257, 259) for drop in (0, 3, 6, 11, 12)]
    values = [value + step * (1 << 11 if dtype == "float64" else 1) for value in values for step in (-1, 0, 1)]
    x = np.array(values + [-value for value in values if dtype[0] != "u"], dtype)
    x = np.concatenate([x, x * 2.0**-190]) if dtype == "float64" else x  # Those become subnormal.
    got = run(route, elementwise(lambda x: x.astype("bfloat16"), x), x)
    assert_same(got, np.array([nearest(value) for value in x.tolist()]))


@pytest.mark.parametrize("route", ROUTES)
@np.errstate(all="ignore")
def test_arithmetic_is_that_of_ml_dtypes(route):
    special = np.array([0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-40, 3.38e38], "bfloat16")
    random = np.random.default_rng(0).choice(EVERY, (2, 200))
    a, b = (np.concatenate([x.ravel(), y]) for x, y in zip(np.meshgrid(special, special), random, strict=True))
    for formula in (lambda x, y: x + y, lambda x, y: x * y - x, lambda x, y: x / y):
        assert_same(run(route, elementwise(formula, a, b), a, b), formula(a, b))
    assert_same(run(route, elementwise(te.nextafter, a, b), a, b), np.where(a == b, b, np.nextafter(a, b)))


def test_it_meets_float16_in_float32():
    a, b = np.array([1e30], "bfloat16"), np.array([1 + 2**-10], "float16")
    assert_same(run("text", elementwise(lambda x, y: x * y, a, b), a, b), a.astype("float32") * b.astype("float32"))


def test_a_matmul_sums_in_float32_and_verifies():
    sch = lw.auto_schedule(lw.ops.matmul(5, 19, 1000, "bfloat16"))
    a, b = np.ones((5, 1000), "bfloat16"), np.ones((1000, 19), "bfloat16")
    assert_same(pickle.loads(pickle.dumps(lw.build(sch)))(a, b), np.full((5, 19), 1000, "bfloat16"))
    lw.verify(sch)


def test_it_is_tuned_on_the_users_arrays():
    arguments = [small_numbers((16, 16), "bfloat16", seed) for seed in range(3)]
    result = lw.tune(lw.ops.matmul(16, 16, 16, "bfloat16"), trials=3, seed=0, arguments=arguments)
    assert any(trial.seconds for trial in result.trials) and not any(x.status == "wrong" for x in result.trials)


def test_its_scalars_are_numbers_to_a_kernel_and_keep_their_type_in_a_formula():
    x, three = np.array([1, 2], "bfloat16"), np.array([3], "bfloat16")[0]
    func = lw.parse(
        '@T.prim_func\ndef f(s: T.bfloat16, x: T.Buffer((2,), "bfloat16")):\n  for i in range(2):\n    x[i] *= s'
    )
    lw.build(func)(three, x)
    assert x.tolist() == [3, 6]
    assert elementwise(lambda x: x * three, np.zeros(2, "int8")).params[-1].dtype == "bfloat16"


def test_torch_tensors_are_read_and_written_in_place():
    torch = pytest.importorskip("torch")
    x, y = torch.arange(10, dtype=torch.bfloat16)[::2], torch.zeros(5, dtype=torch.bfloat16)
    kernel = lw.build(elementwise(lambda x: x * 3, np.zeros(5, "bfloat16")))
    kernel(x, y)
    assert torch.equal(y, x * 3)
    with pytest.raises(lw.ArgumentError, match="an array of bfloat16, but got one of uint16"):
        kernel(x.view(torch.uint16), y)


def test_the_command_reads_and_writes_the_files_that_numpy_saves(tmp_path):
    x = np.array([1.5, -2], "bfloat16")
    (tmp_path / "f.tir").write_text(elementwise(lambda x: x * 2, x).script())
    np.save(tmp_path / "x.npy", x)
    paths = [str(tmp_path / name) for name in ("f.tir", "x.npy", "y.npy")]
    assert not main(["run", paths[0], "--input", paths[1], "--output", paths[2]])
    assert np.load(paths[2]).view("bfloat16").tolist() == [3, -4]


def test_ml_dtypes_is_imported_only_for_a_program_that_needs_it():
    script = """
import pickle, sys
import loopwright as lw
lw.build(lw.auto_schedule(lw.ops.matmul(2, 2, 2, "float16")))
assert "ml_dtypes" not in sys.modules
lw.verify(lw.auto_schedule(pickle.load(sys.stdin.buffer)))
"""
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(lw.ops.matmul(2, 3, 4, "bfloat16")), check=True)


def test_tvms_short_name_is_read():
    func = lw.parse('@T.prim_func\ndef f(x: T.Buffer((1,), "float32")):\n  x[0] = T.bf16(0.1)')
    assert lw.build(func)()[0] == float(ml_dtypes.bfloat16(0.1))
