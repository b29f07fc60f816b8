"""Fixing sizes, strides and scalars."""

import numpy as np
import pytest

import loopwright as lw
from support.kernels import numbers, program


def smooth():
    body = """
        Z = T.alloc_buffer((n, m), "float32")
        for i, j in T.grid(n, m):
            with T.block("Z"):
                vi, vj = T.axis.remap("SS", [i, j])
                T.reads(X[vi, vj : vj + 2])
                T.writes(Z[vi, vj])
                Z[vi, vj] = X[vi, vj] + X[vi, vj + 1]
        for i, j in T.grid(n, m):
            Y[i, j] = Z[i, j] * s + T.float32(m)
    """
    return program(["X: (n, m + 1), 'float32'", "s: T.float32", "Y: (n, m), 'float32'"], body)


X = np.asfortranarray(numbers((3, 5)))
EXPECTED = (X[:, 1:] + X[:, :-1]) * 0.5 + 4


@pytest.mark.parametrize(
    ("values", "shape", "strides"),
    [
        ({"n": 3, "m": 4}, (3, 5), None),
        ({"Y": (3, 4)}, (3, 5), None),
        ({"X": X}, (3, 5), (1, 3)),
        ({"X": np.ascontiguousarray(X)}, (3, 5), None),
        ({"X": ((3, 5), (-8, 1))}, (3, 5), (-8, 1)),
    ],
)
def test_a_specialized_function_keeps_its_result(values, shape, strides):
    func = smooth().specialize(values)
    assert (func.params[0].shape, func.params[0].strides) == (shape, strides)
    assert lw.parse(func.script()).script() == func.script()
    np.testing.assert_array_equal(lw.build(func)(X, 0.5), EXPECTED)


def test_a_fixed_scalar_leaves_the_signature_and_other_sizes_stay_free():
    original = smooth()
    func = original.specialize({original.params[1]: 0.5}, m=4)
    assert [param.name for param in func.params] == ["X", "Y"]
    out = np.zeros((2, 4), "float32")
    lw.interpret(func, X[:2], out)
    np.testing.assert_array_equal(out, EXPECTED[:2])
    assert original.script() == smooth().script()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"k": 1}, "no parameter or size 'k'; it has X, s, Y, n, m"),
        ({"n": 1.5}, "n has the type int32, which cannot hold 1.5"),
        ({"n": 2**31}, "cannot hold"),
        ({"n": -1}, "n is a size, so it cannot be -1"),
        ({"X": (3,)}, "parameter X: its shape must be 2 integers"),
        ({"X": (3, 0)}, r"parameter X: the extent m \+ 1 cannot be 0"),
        ({"X": (3, 5), "n": 4}, "parameter X: the extent n = 4 cannot be 3"),
        ({"X": X.astype("float64")}, "parameter X: expected an aligned float32 array"),
        ([("n", 1)], "takes a dict or keywords"),
    ],
)
def test_a_bad_value_is_refused(values, message):
    with pytest.raises(lw.ArgumentError, match=message):
        smooth().specialize(values)
