"""Every operator and cast, on the awkward values of every type, in vectors and in scalars."""

import itertools

import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.microops.nodes import Op
from support.compiled import assert_matches_interpreter, comparable, program
from support.graphs import listed

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]
COMPARISONS = [f"a {op} b" for op in ("<", "<=", ">", ">=", "==", "!=")]
SHARED = ["a + b", "a - b", "a * b", "a // b", "a % b", "T.min(a, b)", "T.max(a, b)", "-a", "T.abs(a)", *COMPARISONS]
ON_INTEGERS = [*SHARED, "T.truncdiv(a, b)", "T.truncmod(a, b)", "a & b", "a | b", "a ^ b", "~a", "a << b", "a >> b"]
ON_INTEGERS += ["a // 4", "a % 4", "a // 7", "a % 7", "T.truncdiv(a, 4)", "a >> 3", "a // 127", "T.truncmod(a, 7)"]
ON_FLOATS = [*SHARED, "a / b", "T.isnan(a)", "T.floor(a)", "T.sqrt(a)", "T.max(a, 0.0)", "T.Select(a < b, b, a)"]
ON_BOOLS = ["a & b", "a | b", "a ^ b", "a == b", "a != b", "a and b", "a or b", "not a"]


def awkward(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        values = [0.0, -0.0, 1, -1, 0.1, 2.5, -7.75, 127.9, 256, -129, 2.0**31, -(2.0**31), 2.0**63, 2.0**64]
        with np.errstate(over="ignore"):
            return np.array([*values, 1 + 2.0**-11 + 2.0**-30, np.inf, -np.inf, np.nan]).astype(dtype)
    limits = np.iinfo(dtype)
    values = [0, 1, 2, 7, -1, -7, limits.bits - 1, limits.bits, 100, limits.min, limits.max, limits.max // 3]
    return np.array([value for value in values if value >= limits.min], dtype)


@pytest.mark.parametrize("form", ["vector", "scalar"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_operators(dtype, form):
    operations = ON_BOOLS if dtype == "bool" else ON_FLOATS if dtype in FLOATS else ON_INTEGERS
    a, b = np.array(list(itertools.product(awkward(dtype), repeat=2)), dtype).T.copy()
    lines = [f"a: T.let[T.{dtype}] = A[i]", f"b: T.let[T.{dtype}] = B[i]"]
    for row, operation in enumerate(operations):
        lines.append(f'C[{row}, i] = T.Cast("{dtype}", {operation})')
    if form == "scalar":  # A recurrence keeps the loop from being vectorized.
        lines.append("order[0] = order[0] * 3 + 1")
    arrays = f'A: T.Buffer(({len(a)},), "{dtype}"), B: T.Buffer(({len(a)},), "{dtype}")'
    func = program(
        f'{arrays}, C: T.Buffer(({len(operations)}, {len(a)}), "{dtype}"), order: T.Buffer((1,), "int32")',
        f"for i in T.{'vectorized' if form == 'vector' else 'serial'}({len(a)}):\n    " + "\n    ".join(lines),
    )
    assert_matches_interpreter(func, a, b, np.zeros((len(operations), len(a)), dtype), np.zeros(1, "int32"))


@pytest.mark.parametrize("source", DTYPES)
def test_casts(source):
    values = np.resize(awkward(source), 19)
    outputs = ", ".join(f'to_{dtype}: T.Buffer((19,), "{dtype}")' for dtype in DTYPES)
    stores = "\n    ".join(f'to_{dtype}[i] = T.Cast("{dtype}", A[i])' for dtype in DTYPES)
    func = program(f'A: T.Buffer((19,), "{source}"), {outputs}', f"for i in T.vectorized(19):\n    {stores}")
    assert_matches_interpreter(func, values, *(np.zeros(19, dtype) for dtype in DTYPES))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_a_widened_integer_is_divided_exactly(dtype):
    divisors, limits = [1, 3, 7, 9, 25, 255, 1000, 65535, 2**31 - 1], np.iinfo(dtype)
    values = np.arange(limits.min, limits.max + 1).astype(dtype)
    lines = [f'Q[{row}, i] = (T.Cast("int32", A[i]) * 3 + 2) // {divisor}' for row, divisor in enumerate(divisors)]
    func = program(
        f'A: T.Buffer(({values.size},), "{dtype}"), Q: T.Buffer(({len(divisors)}, {values.size}), "int32")',
        f"for i in T.vectorized({values.size}):\n    " + "\n    ".join(lines),
    )
    np.testing.assert_array_equal(lw.build(func)(values), (values.astype(int) * 3 + 2) // np.array(divisors)[:, None])


def test_a_sum_of_bytes_is_divided_by_a_product_and_a_shift():
    func = program(
        'A: T.Buffer((33,), "uint8"), B: T.Buffer((32,), "int32")',
        'for i in T.vectorized(32):\n  B[i] = (T.Cast("int32", A[i]) + T.Cast("int32", A[i + 1])) // 9',
    )
    assert not {Op.DIVIDE, Op.REMAINDER, Op.SELECT, Op.XOR} & {node.op for _, node in listed(func)}


def test_half_bytes_are_unpacked_by_constant_shifts():
    func = program(
        'W: T.Buffer((128,), "uint8"), Y: T.Buffer((256,), "int32")',
        'for k in T.vectorized(256):\n  Y[k] = T.Cast("int32", W[k // 2]) >> k % 2 * 4 & 15',
    )
    (shift,) = [node for depth, node in listed(func) if node.op is Op.SHIFT_RIGHT and depth]
    assert shift.operands[1].region.parent is None
    assert_matches_interpreter(func, np.arange(128, dtype="uint8") * 2 + 1, np.zeros(256, "int32"))


def test_an_unrolled_pair_of_half_bytes_needs_no_shift_count_at_run_time():
    func = program(
        'W: T.Buffer((64, 8), "uint8"), Y: T.Buffer((128, 8), "int32")',
        """
        for i in range(64):
            for half in T.unroll(2):
                for j in T.vectorized(8):
                    with T.sblock("Y"):
                        k = T.axis.spatial(128, i * 2 + half)
                        v = T.axis.spatial(8, j)
                        Y[k, v] = T.Cast("int32", W[k // 2, v]) >> k % 2 * 4 & 15
        """,
    )
    counts = [node.operands[1] for _, node in listed(func) if node.op is Op.SHIFT_RIGHT]
    assert counts and all(count.op is Op.CONSTANT for count in counts)
    assert_matches_interpreter(func, np.arange(512).astype("uint8").reshape(64, 8), np.zeros((128, 8), "int32"))


def test_min_and_max_order_the_zeros():
    func = program(
        "A: T.Buffer((2,)), B: T.Buffer((2,)), C: T.Buffer((2, 2))",
        """
        for i in range(2):
            C[0, i] = T.min(A[i], B[i])
            C[1, i] = T.max(A[i], B[i])
        """,
    )
    zeros = np.array([0.0, -0.0], "float32")
    assert np.signbit(lw.build(func)(zeros, -zeros)).tolist() == [[True, True], [False, False]]


@pytest.mark.parametrize("dtype", FLOATS)
def test_min_and_max_of_vectors_order_the_zeros_and_keep_nan(dtype):
    values = np.array([0.0, -0.0, 1.5, -2.25, np.inf, -np.inf, np.nan, -np.nan], dtype)
    a, b = (side.ravel() for side in np.meshgrid(values, values))
    func = program(
        f'A: T.Buffer((64,), "{dtype}"), B: T.Buffer((64,), "{dtype}"), C: T.Buffer((2, 64), "{dtype}")',
        "for i in T.vectorized(64):\n  C[0, i] = T.min(A[i], B[i])\n  C[1, i] = T.max(A[i], B[i])",
    )
    got, is_number = lw.build(func)(a, b), ~np.isnan(a) & ~np.isnan(b)
    np.testing.assert_array_equal(comparable(got), comparable(np.array([np.minimum(a, b), np.maximum(a, b)])))
    signs = np.array([np.signbit(a) | np.signbit(b), np.signbit(a) & np.signbit(b)])
    assert np.array_equal(np.signbit(got)[:, is_number], signs[:, is_number])


def test_scalar_parameters_of_every_type():
    scalars = ", ".join(f"x_{dtype}: T.{dtype}" for dtype in DTYPES)
    stores = "\n".join(f'out[{at}] = T.Cast("float64", x_{dtype})' for at, dtype in enumerate(DTYPES))
    func = program(f'{scalars}, out: T.Buffer(({len(DTYPES)},), "float64")', stores)
    assert_matches_interpreter(
        func, True, -8, -300, -70000, -(2**40), 200, 60000, 2**32 - 1, 2**63, *[0.1] * 4, np.zeros(13)
    )


@pytest.mark.parametrize("divisor", [-5, -1, 0, 1, 3, 8, 2**31 - 1])
def test_index_division_by_a_run_time_value(divisor):
    func = program(
        'd: T.int32, A: T.Buffer((5,), "int32"), out: T.Buffer((3, 21), "int32")',
        """
        for i in range(21):
            out[0, i] = A[(i - 9) // d % 5]
            out[1, i] = A[(i * 1000000007) % d % 5]
            out[2, i] = T.Select(i * d > 2000000000, 1, 2)
        """,
    )
    assert_matches_interpreter(func, divisor, np.arange(5, dtype="int32"), np.zeros((3, 21), "int32"))
