"""Short loops that bound their inner loops are written out."""

import numpy as np
import pytest

from loopwright.backends.lowering.nodes import VectorUnit
from loopwright.backends.lowering.passes import expand_triangles
from loopwright.backends.lowering.pipeline import lower
from loopwright.ir.arith.index import to_index
from loopwright.ir.stmt import For
from loopwright.ir.visit import walk
from support.compiled import assert_matches_interpreter, program


def has_moving_extent(func):
    loops = (stmt for stmt in walk(lower(func, VectorUnit(32, 16, 4)).body) if isinstance(stmt, For))
    return any(to_index(loop.extent).terms for loop in loops)


def rows_of(count, outer, inner, update="x[s, j] = x[s, j] * 3 + x[s, j + 1] - i"):
    loops = [f"for s in range({count}):", f"for i in range({outer}):", *inner, update]
    body = "\n".join("    " * depth + line for depth, line in enumerate(loops))
    return program(f'x: T.Buffer(({count}, 40), "int32")', body)


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("7", ["for j in range(7 - i):"]),
        ("-2, 6", ["for j in range(i + 3, 6):"]),
        ("5", ["for k in range(i):", "for j in range(k, i + 1):"]),
        ("6", ["if x[s, i] > 0:", "for j in range(2 * i):"]),
    ],
    ids=["shrinking", "empty-rows", "nested", "guarded"],
)
def test_a_small_triangle_has_constant_extents(outer, inner, monkeypatch):
    monkeypatch.setattr(expand_triangles, "HOT_WORK", 0)
    func = rows_of(19, outer, inner)
    assert not has_moving_extent(func)
    assert_matches_interpreter(func, np.random.default_rng(0).integers(-9, 9, (19, 40), dtype="int32"))


@pytest.mark.parametrize(("count", "outer", "is_kept"), [(10**5, 7, False), (19, 7, True), (10**5, 30, True)])
def test_only_small_triangles_that_run_often_are_written_out(count, outer, is_kept):
    assert has_moving_extent(rows_of(count, outer, ["for j in range(i):"])) == is_kept
