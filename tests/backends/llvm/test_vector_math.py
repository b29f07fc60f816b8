"""The math functions against higher precision, with and without fused multiply-add."""

import ctypes

import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.llvm.math.definitions import define_math
from loopwright.backends.llvm.math.lanes import Writer
from loopwright.backends.llvm.toolchain import compile_object
from loopwright.backends.runtime.services import load_code
from loopwright.backends.targets.parser import parse_target
from loopwright.ir.expr import MATH_FUNCTIONS
from support.accuracy import EXACT, WIDER, errors_in_ulp, samples
from support.compiled import program


def apply(op, *arrays, lanes=8, target="llvm"):
    """`op` on arrays whose length is a multiple of `lanes`."""
    assert arrays[0].size % lanes == 0
    machine, dtype = parse_target(target), arrays[0].dtype.name
    symbol, definitions = define_math(op, dtype, lanes, machine)
    vector = Writer(lanes, True).type_of(dtype)
    operands = ", ".join(f"{vector} %{name}" for name in "ab"[: len(arrays)])
    loop = f"""define void @apply(ptr %x, ptr %y, ptr %z, i64 %end) {machine.function_attributes} {{
        entry: br label %loop
        loop: %i = phi i64 [0, %entry], [%next, %loop]
        %pa = getelementptr i8, ptr %x, i64 %i  %a = load {vector}, ptr %pa, align 1
        %pb = getelementptr i8, ptr %y, i64 %i  %b = load {vector}, ptr %pb, align 1
        %c = call {vector} @{symbol}({operands})
        %pc = getelementptr i8, ptr %z, i64 %i  store {vector} %c, ptr %pc, align 1
        %next = add i64 %i, {lanes * arrays[0].itemsize}  %more = icmp ult i64 %next, %end
        br i1 %more, label %loop, label %done
        done: ret void }}"""
    library = load_code(compile_object(["\n".join([loop, *definitions.values()])], machine), ["apply"])
    result = np.empty_like(arrays[0])
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)(library.addresses["apply"])
    run(arrays[0].ctypes.data, arrays[-1].ctypes.data, result.ctypes.data, result.nbytes)
    return result


def check(op, dtype, **options):
    arrays = samples(op, dtype)
    result = apply(op, *arrays, **options)
    errors = errors_in_ulp(op, arrays, result)
    worst = errors.argmax()
    assert errors[worst] <= (0 if op in EXACT else 4), ([array[worst] for array in arrays], result[worst])


@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=generic"], ids=["host", "baseline"])
@pytest.mark.parametrize("dtype", list(WIDER))
@pytest.mark.parametrize("op", list(MATH_FUNCTIONS))
def test_a_function_is_within_4_ulp(op, dtype, target):
    check(op, dtype, lanes=8 if target == "llvm" else 2, target=target)


@pytest.mark.parametrize("dtype", list(WIDER))
def test_small_constant_powers_need_no_logarithm_and_are_within_4_ulp(dtype):
    exponents = [0, 1, 2, 3, 4, -1, -2, 0.5, -0.5, 1.5, -1.5, *[5, -3, 17, -64] * (dtype != "float64")]
    (x,) = samples("exp", dtype)
    stores = "".join(f"  Y[{row}, i] = T.pow(X[i], T.{dtype}({y}))\n" for row, y in enumerate(exponents))
    signature = f'X: T.Buffer(({x.size},), "{dtype}"), Y: T.Buffer(({len(exponents)}, {x.size}), "{dtype}")'
    kernel = lw.build(program(signature, f"for i in T.vectorized({x.size}):\n{stores}"))
    assert "math.pow" not in kernel.source("ll")
    for y, result in zip(exponents, kernel(x), strict=True):
        assert errors_in_ulp("pow", [x, np.full_like(x, y)], result).max() <= 4, y


@pytest.mark.parametrize("op", ["exp", "sin", "pow"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_number_of_lanes_does_not_change_a_result(op, dtype):
    arrays = [array[-3 * 4096 :] for array in samples(op, dtype)]
    np.testing.assert_array_equal(apply(op, *arrays, lanes=1), apply(op, *arrays, lanes=3))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_results_that_people_expect_to_be_exact_are(dtype):
    counts = np.arange(8, dtype=dtype)
    np.testing.assert_array_equal(apply("exp2", counts), 2**counts)
    np.testing.assert_array_equal(apply("log2", 2**counts), counts)
    np.testing.assert_array_equal(apply("log10", 10**counts), counts)
    whole = np.arange(-252, 252, dtype=dtype)
    np.testing.assert_array_equal(apply("cbrt", whole**3), whole)
    np.testing.assert_array_equal(apply("hypot", 3 * whole, 4 * whole), 5 * abs(whole))
    bases, exponents = np.repeat(np.arange(-50, 50), 4), np.tile(np.arange(4), 100)
    np.testing.assert_array_equal(apply("pow", bases.astype(dtype), exponents.astype(dtype)), bases**exponents)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_exponential_of_a_masked_score_is_zero_without_an_underflow(dtype):
    signature = f'X: T.Buffer((16,), "{dtype}"), Y: T.Buffer((16,), "{dtype}")'
    kernel = lw.build(program(signature, "for i in T.vectorized(16):\n  Y[i] = T.exp(X[i])"))
    # NumPy reads the CPU's flags after a ufunc.
    largest = np.frompyfunc(lambda score: max(kernel(np.full(16, score, dtype)).tolist()), 1, 1)
    with np.errstate(under="raise"):
        assert [largest(score) for score in (-1e4, -1e30, -np.inf)] == [0, 0, 0]
        with pytest.raises(FloatingPointError):
            largest(np.log(np.finfo(dtype).tiny) - 5)


@pytest.mark.parametrize("cpu", ["neoverse-n1", "sapphirerapids"])
def test_the_functions_compile_for_other_processors(cpu):
    target = parse_target(f"llvm -mcpu={cpu}")
    for op, dtype in [
        ("erf", "float16"),
        ("tan", "float32"),
        ("pow", "float64"),
        ("nextafter", "float16"),
        ("clz", "int8"),
    ]:
        symbol, definitions = define_math(op, dtype, target.lanes(dtype), target)
        assert symbol.encode() in compile_object(["\n".join(definitions.values())], target, public=[symbol])
