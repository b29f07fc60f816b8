"""Loops are split at borders, so that the interior has plain vector loads, and the code stays small."""

import re

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.backends.lowering.nodes import VectorLoop, VectorUnit, expressions_under
from loopwright.backends.lowering.pipeline import lower
from loopwright.backends.microops.build import build_graph
from loopwright.backends.microops.linearize import linearize
from loopwright.backends.microops.nodes import Op
from loopwright.backends.nests.lower import vector_unit
from loopwright.backends.targets.cpu import parse_target
from loopwright.ir.expr import Select
from loopwright.ir.stmt import For, If
from loopwright.ir.visit import walk
from support.compiled import arguments_for, assert_matches_interpreter, generated, program
from support.generators.random_borders import (
    RULES,
    SCHEDULES,
    banded,
    concatenation,
    scheduled,
    skipping_stencil,
    stencil,
)

TARGETS = ["llvm -mcpu=haswell", "llvm -mcpu=znver4"]


def has_plain_block(x, target=TARGETS[0], doing="fadd|fmuladd"):
    """Whether some basic block loads vectors and does `doing`, with no mask, shuffle, select or check of lanes."""
    slow = re.compile(r"masked|insertelement|shufflevector|select <|select i1 \S+ ptr|(div|rem|cmp \w+) <")
    blocks = re.split(r"\n(?=\S+:\n)", generated(x, target).text)
    return any("load <" in block and re.search(doing, block) and not slow.search(block) for block in blocks)


def has_gathers(x, target=TARGETS[0]):
    listing = linearize(build_graph(lower(x.mod["main"], vector_unit(parse_target(target)))).root)
    return any(node.op in (Op.GATHER, Op.SCATTER) for nodes in listing.nodes.values() for node in nodes)


def lowered(sch):
    return lower(sch.mod["main"], VectorUnit(32, 16, 4)).body


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("rule", [rule for rule in RULES if rule != "upsample"])
def test_the_interior_is_plain_under_any_boundary_rule(rule, target):
    sch = scheduled(stencil(rule, 40, 2000, radius=3), "row")
    assert has_plain_block(sch, target)
    assert not has_gathers(sch, target)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("is_loop", [False, True], ids=["written out", "tap loop"])
def test_the_interior_is_plain_under_any_schedule(schedule, is_loop):
    sch = scheduled(stencil("clamp", 40, 2000, radius=2, is_loop=is_loop), schedule)
    assert has_plain_block(sch)
    assert not has_gathers(sch)


@pytest.mark.parametrize("rule", ["clamp", "mirror by abs", "wrap", "zero"])
def test_the_interior_is_plain_for_a_symbolic_width(rule):
    sch = scheduled(stencil(rule, 40, te.var("n"), radius=2), "row")
    assert has_plain_block(sch)
    assert not has_gathers(sch)
    for width in (2, 3, 5, 70):
        fixed = stencil(rule, 40, width, radius=2)
        if width > 2 or rule != "mirror by abs":
            assert_matches_interpreter(fixed, *arguments_for(fixed), kernel=lw.build(sch))


def test_a_mirror_that_leaves_a_short_row_is_still_an_error():
    kernel = lw.build(scheduled(stencil("mirror by abs", 400, te.var("n"), radius=3), "row"))
    with pytest.raises(lw.KernelError, match="reads X out of bounds"):
        kernel(np.ones((400, 2), "float32"), np.ones((400, 2), "float32"))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("schedule", ["row", "taps outside", "fused tiles"])
@pytest.mark.parametrize("width", [14, 56])
def test_the_edges_of_a_narrow_row_are_vectors(width, schedule, target):
    sch = scheduled(stencil("clamp", 56, width, radius=3, rows=3, is_loop=True), schedule)
    assert not has_gathers(sch, target)
    assert not re.search(r"fadd float|fmuladd\.f32", generated(sch, target).text)


def test_an_index_that_is_data_is_still_gathered():
    func = program(
        'at: T.Buffer((64,), "int32"), A: T.Buffer((64,)), B: T.Buffer((64,))',
        "for i in T.vectorized(64):\n    B[i] = A[T.min(T.max(at[i], 0), 63)]",
    )
    assert has_gathers(lw.Schedule(func))
    assert_matches_interpreter(func)


def test_an_upsampled_row_is_shuffled():
    for schedule in ("none", "row", "tile"):
        sch = scheduled(stencil("upsample", 40, 2000, radius=0), schedule)
        assert "load <" in generated(sch).text
        assert not has_gathers(sch)


def test_a_clamped_row_index_copies_no_code():
    X = te.placeholder((500, 512), name="X")
    Y = te.compute(X.shape, lambda y, x: X[te.max(y - 1, 0), x] + X[te.min(y + 1, 499), x], name="Y")
    loops = [stmt for stmt in walk(lowered(scheduled(te.create_prim_func([X, Y]), "row"))) if isinstance(stmt, For)]
    assert len(loops) == 2


def test_guarded_rows_leave_the_interior_of_a_stencil():
    assert has_plain_block(scheduled(stencil("zero", 40, 2000, radius=1, rows=1), "row"))


@pytest.mark.parametrize("schedule", ["none", "row", "taps outside", "tile"])
def test_taps_that_an_if_skips_leave_a_plain_interior(schedule):
    sch = scheduled(skipping_stencil(40, 2000, radius=2, rows=1), schedule)
    assert has_plain_block(sch)
    assert not generated(sch).notes


@pytest.mark.parametrize("schedule", ["none", "row", "tile", "fused"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_concatenation_is_a_copy_of_each_piece(axis, schedule):
    body = lowered(scheduled(concatenation(512, [32, 64, 16] * 4, axis), schedule))
    assert sum(isinstance(stmt, VectorLoop) for stmt in walk(body)) == 12
    assert not any(isinstance(expr, Select) for expr in expressions_under(body))


def test_a_causal_mask_becomes_the_bounds_of_two_loops():
    sch = scheduled(banded(200, 200, lambda i, j: j <= i), "row")
    assert not any(isinstance(expr, Select) for expr in expressions_under(lowered(sch)))
    x = arguments_for(sch.mod["main"])[0]
    np.testing.assert_array_equal(lw.build(sch)(x), np.where(np.tri(200, dtype=bool), 2 * x, 7))


def test_tiles_past_a_diagonal_are_skipped():
    func = program(
        "A: T.Buffer((8, 8)), C: T.Buffer((32, 160))",
        """
        for i0, j0, k in T.grid(8, 10, 8):
            for i1 in T.unroll(4):
                for j1 in T.vectorized(16):
                    if j0 * 16 + j1 <= i0 * 4 + i1:
                        C[i0 * 4 + i1, j0 * 16 + j1] = C[i0 * 4 + i1, j0 * 16 + j1] + A[i0, k]
        """,
    )
    tiles = [stmt for stmt in walk(lowered(lw.Schedule(func))) if isinstance(stmt, For) and stmt.var.name == "j0"]
    assert isinstance(tiles[-1].body, If)  # One test stands in front of the loop over k.
    assert_matches_interpreter(func)


@pytest.mark.parametrize("is_split", [False, True])
def test_a_symbolic_reshape_does_not_divide(is_split):
    m, n, p = te.var("m"), te.var("n"), te.var("p")
    X = te.placeholder((m, n, p), name="X")
    Y = te.compute((m * n * p,), lambda i: X[i // (n * p), i // p % n, i % p], name="Y")
    sch = lw.Schedule(te.create_prim_func([X, Y]))
    if is_split:
        outer, inner = sch.split(*sch.get_loops("Y"), [None, 256])
        sch.parallel(outer)
        sch.vectorize(inner)
    assert has_plain_block(sch, doing="store <")
    assert "div" not in generated(sch).text
    for shape in [(0, 3, 2), (3, 0, 2), (1, 1, 1), (9, 13, 7)]:
        x = np.arange(np.prod(shape), dtype="float32").reshape(shape)
        np.testing.assert_array_equal(lw.build(sch)(x), x.ravel())


@pytest.mark.parametrize("width", [49, "n"])
def test_a_fused_loop_runs_row_by_row(width):
    width = te.var(width) if width == "n" else width
    X, B = te.placeholder((64, width), name="X"), te.placeholder((64,), name="B")
    sch = scheduled(te.create_prim_func([X, B, te.compute(X.shape, lambda i, j: X[i, j] + B[i], name="Y")]), "fused")
    assert not has_gathers(sch)
    for size in (49,) if isinstance(width, int) else (0, 1, 49):
        assert_matches_interpreter(sch.mod["main"], *arguments_for(sch.mod["main"], n=size))


def test_an_index_that_wraps_in_its_type_keeps_its_value():
    func = program(
        'X: T.Buffer(("n",)), Y: T.Buffer(("n",))',
        "n = T.int32()\nfor i in T.vectorized(n):\n    Y[i] = X[T.abs(i * 1000000 - 3) % n]",
    )
    assert_matches_interpreter(func, *arguments_for(func, n=2200))


def test_the_rows_of_a_sparse_matrix_are_checked_once():
    func = program(
        'at: T.Buffer((1001,), "int32"), A: T.Buffer((9000,)), Y: T.Buffer((1000,))',
        "for i in range(1000):\n    for k in range(at[i], at[i + 1]):\n        Y[i] = Y[i] + A[k]",
    )
    assert has_plain_block(func)
    at, (_, a, y) = np.minimum(np.arange(1001, dtype="int32") ** 2 // 3, 9000), arguments_for(func)
    assert_matches_interpreter(func, at, a, y)
    for row, bad in ((0, -1), (1000, 9001)):
        with pytest.raises(lw.KernelError, match="reads A out of bounds"):
            lw.build(func)(np.where(np.arange(1001) == row, bad, at).astype("int32"), a, y)


def test_a_ragged_tile_of_strided_bytes_has_no_masks():
    X = te.placeholder((te.var("m"), te.var("n")), "uint8", name="X")
    Y = te.compute((X.shape[0], X.shape[1] // 3), lambda i, j: te.max(X[i, 3 * j], X[i, 3 * j + 2]), name="Y")
    sch = scheduled(te.create_prim_func([X, Y]), "tile", 64)
    assert "masked" not in generated(sch).text
    for n in (2, 9, 100, 400):
        x = np.random.default_rng(n).integers(0, 256, (2, n), "uint8")
        np.testing.assert_array_equal(lw.build(sch)(x), np.maximum(x[:, : n - 2 : 3], x[:, 2::3]))
