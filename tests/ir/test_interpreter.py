"""The interpreter against NumPy, and its rules for inits, bounds and arguments."""

import itertools
import math
import textwrap

import numpy as np
import pytest

import loopwright as lw


def program(signature, body):
    return lw.parse(f"@T.prim_func\ndef main({signature}):\n{textwrap.indent(textwrap.dedent(body), '    ')}")


def elementwise(expression, a, b, dtype=None):
    dtype = dtype or a.dtype.name
    signature = f'A: T.Buffer(("n",), "{a.dtype}"), B: T.Buffer(("n",), "{a.dtype}"), C: T.Buffer(("n",), "{dtype}")'
    out = np.zeros(len(a), dtype)
    lw.interpret(program(signature, f"for i in range(n):\n  a = A[i]\n  b = B[i]\n  C[i] = {expression}"), a, b, out)
    return out


def pairs(values, dtype):
    return np.array(list(itertools.product(values, values)), dtype).T.copy()


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
@pytest.mark.parametrize("expression", ["a + b", "a - b", "a * b", "a // b", "a % b", "a << b", "a >> b", "~a ^ -b"])
def test_integers_wrap_as_in_numpy(dtype, expression):
    limits = np.iinfo(dtype)
    a, b = pairs([limits.min, limits.max, 0, 1, 2, 7, 8, 64, *([-1, -7] if limits.min else [])], dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(elementwise(expression, a, b), eval(expression))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("expression", "reference"),
    [
        ("(a + b) - b", lambda a, b: (a + b) - b),
        ("a * b / b", lambda a, b: a * b / b),
        ("T.max(a, b)", np.maximum),
        ("T.min(a, b)", np.minimum),
        ("T.fmod(a, b)", np.fmod),
        ("T.sqrt(a) + T.round(b)", lambda a, b: np.sqrt(a) + np.round(b)),
    ],
)
def test_floats_round_after_each_operation(dtype, expression, reference):
    a, b = pairs([0, 0.1, -2.5, 3, 60000, np.finfo(dtype).max, np.inf, -np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(elementwise(expression, a, b), reference(a, b))


@pytest.mark.parametrize(
    "name", ["exp", "exp2", "log", "log2", "log10", "log1p", "tanh", "sin", "tan", "floor", "ceil"]
)
def test_math_functions_take_any_value(name):
    a = np.array([0, -1, 0.5, 1e30, -1e30, np.inf, -np.inf, np.nan], "float32")
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(a.astype("float64")).astype("float32")
    np.testing.assert_array_equal(elementwise(f"T.{name}(a)", a, a), expected)


def test_casts():
    floats = np.array([-1.9, 1.9, 1e9, -math.inf, math.nan], "float32")
    assert elementwise("a", floats, floats, "int8").tolist() == [-1, 1, 127, -128, 0]
    near_a_tie = np.array([2**60 + 2**36 + 1], "int64")
    assert elementwise("a", near_a_tie, near_a_tie, "float32")[0] == 2**60 + 2**37


def test_truncating_division():
    a, b = np.array([-7, 7, 7], "int32"), np.array([2, -2, 0], "int32")
    assert elementwise("T.truncdiv(a, b) * 10 + T.truncmod(a, b)", a, b).tolist() == [-31, -29, 0]


def test_index_arithmetic_is_exact_and_data_wraps():
    out = np.zeros(4, "int32")
    body = "for i in range(4):\n  A[i * 1073741824 // 1073741824] = i * 1073741824 // 1073741824"
    lw.interpret(program('A: T.Buffer((4,), "int32")', body), out)
    assert out.tolist() == [0, 1, -2, -1]


@pytest.mark.parametrize(
    ("loops", "where", "columns", "expected"),
    [
        ("i, k in T.grid(3, n)", "True", 2, [7, 7, 7]),
        ("i, k in T.grid(3, n)", "k > 0", 2, [1, 1, 1]),
        ("i, k in T.grid(3, n)", "True", 0, [5, 5, 5]),
        ("k, i in T.grid(n, 3)", "i < 2 and k > 0", 0, [5, 5, 0]),
    ],
    ids=["plain", "skipped", "empty", "empty and guarded"],
)
def test_init(loops, where, columns, expected):
    body = f"""
    for {loops}:
        with T.block("B"):
            vi, vk = T.axis.remap("SR", [i, k])
            T.where({where})
            with T.init():
                B[vi] = B[vi] + 5
            B[vi] += A[vi, vk]
    """
    out = np.zeros(3, "float32")
    lw.interpret(program('A: T.Buffer((3, "n")), B: T.Buffer((3,))', body), np.ones((3, columns), "float32"), out)
    assert out.tolist() == expected


def test_a_temporary_is_zeroed_when_its_block_is_entered():
    body = """
    for i in range(3):
        with T.block("B"):
            S = T.alloc_buffer(())
            S[()] += x
            B[i] = S[()]
    """
    out = np.zeros(3, "float32")
    lw.interpret(program("B: T.Buffer((3,)), x: T.float32", body), out, 2)
    assert out.tolist() == [2, 2, 2]


def test_only_if_then_else_guards_a_load():
    out = np.zeros(2, "float32")
    body = "for i in range(2):\n  A[i] = T.if_then_else(i > 0, A[i - 1], 1) + 1"
    with pytest.raises(lw.KernelError, match=r"reads A\[-1\]"):
        lw.interpret(program("A: T.Buffer((2,))", body.replace("if_then_else", "Select")), out)
    lw.interpret(program("A: T.Buffer((2,))", body), out)
    assert out.tolist() == [2, 3]


def test_sizes_are_solved_for():
    out = np.zeros(7, "float32")
    lw.interpret(program('A: T.Buffer(("2 * n + 1",))', "A[0] = n"), out)
    assert out[0] == 3


SQUARE = np.zeros((2, 2), "float32")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((SQUARE,), "takes 3 arguments"),
        ((SQUARE, SQUARE.astype("float64"), SQUARE.copy()), "B must have dtype float32"),
        ((SQUARE, [[0]], SQUARE.copy()), "B must be a NumPy array"),
        ((SQUARE, SQUARE[:1], SQUARE.copy()), "n is 2"),
        ((SQUARE, SQUARE, SQUARE), "overlap"),
        ((SQUARE, SQUARE, np.broadcast_to(np.float32(0), (2, 2))), "C is written"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(lw.ArgumentError, match=cause):
        lw.interpret(lw.ops.matmul("n", "n", "n"), *arguments)
