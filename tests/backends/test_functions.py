"""Named functions give NumPy's values in the interpreter, in scalar and vector kernels, and on the GPU."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.ir.expr import MATH_FUNCTIONS
from support.accuracy import EXACT, errors_in_ulp, samples
from support.compiled import program
from support.gpu import GPU

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
LOOPS = {"interpreter": "range({})", "llvm": "T.vectorized({})", GPU: 'T.thread_binding({}, "blockIdx.x")'}


def run(formulas, a, b, where, dtype=None):
    """One row for each formula of `a` and `b`."""
    dtype = dtype or a.dtype.name
    buffers = {"A": (a.shape, a.dtype.name), "B": (b.shape, b.dtype.name), "Y": ((len(formulas), a.size), dtype)}
    signature = ", ".join(f"{name}: T.Buffer{buffer}" for name, buffer in buffers.items())
    stores = "".join(f"  Y[{row}, i] = {text.format(a='A[i]', b='B[i]')}\n" for row, text in enumerate(formulas))
    func = program(signature, f"for i in {LOOPS[where].format(a.size)}:\n{stores}")
    assert lw.parse(func.script()).script() == func.script()
    result = np.zeros(buffers["Y"][0], dtype)
    lw.interpret(func, a, b, result) if where == "interpreter" else lw.build(func, where)(a, b, result)
    return result


def integers(dtype, seed=0):
    limits, rng = np.iinfo(dtype), np.random.default_rng(seed)
    noise = np.frombuffer(rng.bytes(25 * limits.bits // 8), dtype) >> rng.integers(0, limits.bits, 25).astype(dtype)
    return np.concatenate([np.array([limits.min, limits.max], dtype), np.arange(-2, 4).astype(dtype), noise])


@pytest.mark.parametrize("where", ["interpreter", GPU])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_every_float_function_is_within_4_ulp(dtype, where):
    arrays = samples("pow", dtype, count=8)
    formulas = [f"T.{op}({', '.join(['{a}', '{b}'][:count])})" for op, count in MATH_FUNCTIONS.items()]
    for (op, count), result in zip(MATH_FUNCTIONS.items(), run(formulas, *arrays, where), strict=True):
        assert errors_in_ulp(op, arrays[:count], result).max() <= (0 if op in EXACT else 4), op


@pytest.mark.parametrize("where", LOOPS)
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_powers_bit_counts_and_signs(dtype, where):
    a, b = (each.ravel() for each in np.meshgrid(integers(dtype), integers(dtype, 1)[:12]))
    bits, natural = np.iinfo(dtype).bits, np.maximum(b, 0)
    binary = [f"{value % 2**bits:0{bits}b}" for value in a.tolist()]
    expected = {
        **{f"{{a}} ** {count}": a**count for count in (0, 1, 2, 3, 8, 13)},
        "{a} ** {b}": np.where(b < 0, np.where((a == 1) | (a.astype(float) == -1), a ** (b & 1), 0), a**natural),
        "2 ** {b}": np.where(b < 0, 0, 2**natural),
        "T.pow(3, {b} % 4)": 3 ** (b % 4),
        "T.popcount({a})": [text.count("1") for text in binary],
        "T.clz({a})": [bits - len(text.lstrip("0")) for text in binary],
        "T.ctz({a})": [bits - len(text.rstrip("0")) for text in binary],
        "T.sign({a})": np.sign(a),
    }
    for (formula, values), result in zip(expected.items(), run(list(expected), a, b, where), strict=True):
        np.testing.assert_array_equal(result, values, formula)


@pytest.mark.parametrize("where", LOOPS)
@pytest.mark.parametrize("bits", [16, 32, 64])
def test_reinterpret_keeps_the_bits(bits, where):
    (x,), kinds = samples("exp", f"float{bits}", count=4), (f"int{bits}", f"uint{bits}", f"float{bits}")
    x = x[~np.isnan(x)]
    for source in kinds:
        for target in set(kinds) - {source}:
            result = run([f'T.reinterpret("{target}", {{a}})'], x.view(source), x, where, target)
            assert result.tobytes() == x.tobytes()


@pytest.mark.parametrize("where", LOOPS)
def test_q_multiply_shift_rounds_ties_up(where):
    a, shift = (each.ravel() for each in np.meshgrid(integers("int32") >> 3, np.arange(-9, 3, dtype="int32")))
    per_axis = "T.q_multiply_shift_per_axis({a}, 1073741824, T.max({b}, 0), T.max(-{b}, 0), 31, {b} > 0, {b} < 0)"
    expected = [(x * 2**30 * 2 ** (s + 9) + 2**39) >> 40 for x, s in zip(a.tolist(), shift.tolist(), strict=True)]
    assert run(["T.q_multiply_shift({a}, 1073741824, 31, {b})", per_axis], a, shift, where).tolist() == [expected] * 2


@np.errstate(all="ignore")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_tensor_expressions_have_the_names_of_numpy(dtype):
    x, y = (
        each.ravel() for each in np.meshgrid(*[np.array([0, -0.0, 0.3, -2, 40, np.inf, -np.inf, np.nan], dtype)] * 2)
    )
    formulas = [
        *(
            lambda m, a, b, name=name: getattr(m, name)(a)
            for name in ("arcsinh", "sign", "signbit", "isinf", "isfinite")
        ),
        *(lambda m, a, b, name=name: getattr(m, name)(a, b) for name in ("arctan2", "logaddexp", "power")),
        lambda m, a, b: 500.0**-a,
        lambda m, a, b: 2**a,
        lambda m, a, b: np.float64(3) ** np.fmax(np.arctan(a), b) - (np.float32(1) < a),
        lambda m, a, b: m.ldexp(a, -3),
    ]
    X, Y = (te.placeholder(x.shape, dtype, name) for name in "XY")
    outputs = [te.compute(x.shape, lambda i, f=f: f(te, X[i], Y[i]), f"Z{at}") for at, f in enumerate(formulas)]
    for formula, result in zip(formulas, lw.build(te.create_prim_func([X, Y, *outputs]))(x, y), strict=True):
        np.testing.assert_allclose(result, formula(np, x, y), rtol=4 * np.finfo(dtype).eps, strict=True)


def test_a_small_power_of_an_index_is_index_arithmetic():
    sch = lw.Schedule(program('Y: T.Buffer((10,), "int32")', "for i in range(4):\n  Y[i ** 2] = 2 ** i"))
    assert "Y[i * i]" in sch.mod.script()
    np.testing.assert_array_equal(lw.build(sch)()[[0, 1, 4, 9]], [1, 2, 4, 8])


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("N[0] ** -1", "negative power -1; make one side a float"),
        ("T.popcount(X[0])", "popcount needs an integer, not float32"),
        ('T.reinterpret("int16", X[0])', "float32 cannot be reinterpreted as int16"),
        ("T.q_multiply_shift(X[0], 1, 31, 0)", "needs integers, not float32"),
    ],
)
def test_operands_of_the_wrong_type_are_refused(formula, cause):
    with pytest.raises(lw.ParseError, match=cause):
        program('X: T.Buffer((1,), "float32"), N: T.Buffer((1,), "int32")', f"X[0] = {formula}")


def test_verify_bounds_the_new_functions():
    def stage(formula):
        signature = 'X: T.Buffer((37,), "float32"), Y: T.Buffer((37,), "float32")'
        return program(signature, f"for i in T.vectorized(37):\n  x = X[i]\n  Y[i] = {formula}")

    bits = 'T.reinterpret("float32", T.reinterpret("int32", x) & -256) + T.clz(i) + i ** (i % 3)'
    formula = f"T.atan2(T.sinh(x), T.hypot(x, 0.3)) + T.nextafter(x, 9) * T.ldexp(T.cbrt(x), i % 3) + {bits}"
    verification = lw.verify(stage(formula))
    assert verification.checked > 0 and verification.skipped == 0
