"""In-place loops run in vectors if they read only what they have not stored yet."""

import numpy as np
import pytest

from loopwright.backends.lowering.nodes import VectorLoop, VectorUnit
from loopwright.backends.lowering.pipeline import lower
from loopwright.ir.visit import walk
from support.compiled import assert_matches_interpreter, program

SIGNATURE = 'x: T.Buffer((2, 120), "int32"), y: T.Buffer((120,), "int32"), d: T.int32'


@pytest.mark.parametrize(
    ("body", "has_vectors"),
    [
        ("x[0, i] = x[0, i] * 3 + x[0, i + 1] - x[0, i + 9]", True),
        ("x[0, i] = T.max(x[0, i], x[0, i + 1] + 1)", True),
        ("x[0, 110 - i] = T.max(x[0, 110 - i], x[0, 107 - i] + 2)", True),
        ("y[i] = x[0, i + 2]; x[0, i] = i", True),
        ("x[0, i] = x[0, i + d] * 3 + 1", True),
        ("x[0, i] = x[0, i + 1] + x[0, i - 1]", False),
        ("x[0, 110 - i] = x[0, 111 - i] * 3 + 1", False),
        ("x[0, i] = i; y[i] = x[0, i + 2]", False),
        ("x[0, i] = x[d % 2, i - 1] * 3 + 1", True),
        ("x[0, i] = x[0, i + 1] + 1; x[0, i + 2] = i", False),
    ],
)
def test_a_sweep_gives_the_serial_result(body, has_vectors):
    func = program(SIGNATURE, f"for i in range(4, 105):\n    {body}")
    assert any(isinstance(stmt, VectorLoop) for stmt in walk(lower(func, VectorUnit(32, 16, 4)).body)) == has_vectors
    random = np.random.default_rng(0)
    for distance in (-2, 0, 3) if "d" in body else (0,):
        arrays = (random.integers(-99, 99, shape, dtype="int32") for shape in ((2, 120), 120))
        assert_matches_interpreter(func, *arrays, distance)


@pytest.mark.parametrize("first", [0, 2])
def test_a_distance_that_is_computed_from_data_is_compared_exactly(first):
    signature = 'x: T.Buffer((120, 3), "int32"), y: T.Buffer((1,), "int64")'
    func = program(signature, "for i in range(120):\n    x[i, 1] = (x[i, 1] * 3 + x[i, y[0] % 3]) % 97 % 13 // 3")
    assert any(isinstance(stmt, VectorLoop) for stmt in walk(lower(func, VectorUnit(32, 16, 4)).body))
    assert_matches_interpreter(func, np.arange(360, dtype="int32").reshape(120, 3), np.array([first]))
