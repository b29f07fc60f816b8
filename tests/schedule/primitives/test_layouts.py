"""transform_layout and transform_block_layout."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.schedule.errors import BadArgumentError, DataflowError, StructureError, UnknownNameError
from support.scheduling import assert_keeps_result, assert_refused, checked, extents, gemv, program, stage, two_stages


def tiles(i):
    return i // 4, i % 4


def panels(k, j):
    return j // 4, k, j % 4


@pytest.mark.parametrize("size", [10, "n"])
@pytest.mark.parametrize("pad_value", [None, 7, lambda a, b: a - b], ids=["none", "number", "function"])
@pytest.mark.parametrize("index_map", [tiles, lambda i: ((i + 1) % 3, (i + 1) // 3), lambda i: (i * 2, 0)])
def test_a_temporary_keeps_its_values(size, pad_value, index_map):
    sch = checked(func := two_stages(size=size, outputs=size))
    sch.transform_layout("C", "B", index_map, pad_value)
    assert_keeps_result(func, sch)


def test_a_plain_writer_runs_over_the_padding_in_tvms_loops():
    sch = checked(func := lw.ops.matmul(5, 10, 3, "int32"))
    sch.cache_write("C", 0, "local")
    sch.transform_layout("C", ("write", 0), panels, pad_value=0)
    assert extents(sch, "C") == [3, 5, 4, 3]
    assert [sch.get(loop).var.name for loop in sch.get_loops("C")][:3] == ["axis0", "k", "axis2"]
    sch.rfactor(sch.get_loops("C")[-1], 0)
    assert_keeps_result(func, sch)


@pytest.mark.parametrize("is_split", [False, True], ids=["in the writer", "in a block of its own"])
@pytest.mark.parametrize("columns", [3, 0])
def test_an_output_gets_its_pad_value(is_split, columns):
    sch = checked(gemv(6, columns))
    if is_split:
        sch.split(sch.get_loops("y")[0], [2, 3])
    sch.transform_layout("y", "y", tiles, pad_value=lambda a, b: -b)
    assert ("buffer_y_padding" in sch.mod.script()) == is_split
    a = np.arange(6 * columns, dtype="int32").reshape(6, columns)
    y = lw.build(sch)(a)
    np.testing.assert_array_equal(y.ravel(), [*(a.sum(1) + 3), -2, -3])
    np.testing.assert_array_equal(lw.from_layout(sch, "y", y), a.sum(1) + 3)


@pytest.mark.parametrize("attaches_first", [False, True])
@pytest.mark.parametrize("columns", [10, "n"])
def test_a_padded_panel_can_be_attached_and_vectorized(attaches_first, columns):
    sch = checked(func := lw.ops.matmul(5, columns, 3, "int32"))
    i, j, k = sch.get_loops("C")
    outer, lanes = sch.split(j, [None, 4])
    sch.reorder(outer, i, k, lanes)
    copy = sch.cache_read("C", 1, "global")
    steps = [lambda: sch.transform_layout(copy, ("write", 0), panels, pad_value=0), lambda: sch.compute_at(copy, outer)]
    for step in reversed(steps) if attaches_first else steps:
        step()
    sch.vectorize(sch.get_loops(copy)[-1])
    sch.vectorize(lanes)
    sch.parallel(outer)
    assert_keeps_result(func, sch)


@pytest.mark.parametrize(("move", "moved", "host"), [("compute_at", "B", "C"), ("reverse_compute_at", "C", "B")])
def test_a_block_with_split_subscripts_moves_one_tile_at_a_time(move, moved, host):
    sch = checked(func := two_stages(size=22, outputs=22))
    sch.transform_layout("B", "B", tiles)
    getattr(sch, move)(moved, sch.split(sch.get_loops(host)[0], [None, 4])[0])
    assert extents(sch, moved) == [6, 4]
    assert_keeps_result(func, sch)


def test_parameters_convert_through_each_of_their_layouts():
    sch = checked(lw.ops.matmul("m", "n", 3, "int32"))
    sch.transform_layout("C", "B", panels, pad_value=9)
    sch.transform_layout("C", "B", lambda *i: i[::-1])
    a, b = np.arange(6, dtype="int32").reshape(2, 3), np.arange(15, dtype="int32").reshape(3, 5)
    packed = lw.to_layout(lw.parse(sch.mod.script()), "B", b)
    np.testing.assert_array_equal(
        packed, np.pad(b, [(0, 0), (0, 3)], constant_values=9).reshape(3, 2, 4).T.swapaxes(1, 2)
    )
    np.testing.assert_array_equal(lw.from_layout(sch, "B", packed, shape=(3, 5)), b)
    lw.build(sch)(a, packed, c := np.zeros((2, 5), "int32"))
    np.testing.assert_array_equal(c, a @ b)
    assert lw.verify(sch).checked > 0
    for action, cause in [
        (lambda: lw.from_layout(sch, "B", packed), "symbolic"),
        (lambda: lw.to_layout(sch, "B", a), "original shape"),
        (lambda: lw.to_layout(sch, "W", b), "no array parameter"),
    ]:
        with pytest.raises(lw.ArgumentError, match=cause):
            action()


def test_a_map_may_use_the_programs_sizes():
    sch = checked(func := lw.ops.matmul("m", "n", "k", "int32"))
    width = func.params[1].shape[1]
    sch.transform_layout(sch.cache_read("C", 1, "global"), ("write", 0), lambda k, j: k * width + j)
    assert_keeps_result(func, sch)
    sch.transform_layout("C", "C", lambda i, j: i * width + j)
    assert lw.verify(sch).checked > 0


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        (("B", lambda i: i // 2), BadArgumentError, "a place of its own"),
        (("B", lambda i: i % 8, None, True), BadArgumentError, "a place of its own"),
        (("B", lambda i: i - 1), BadArgumentError, "negative"),
        (("B", lambda i: -i), BadArgumentError, "negative"),
        (("B", lambda i: i * 2**60), BadArgumentError, "the limit is"),
        (("B", lambda i, j: (j, i)), BadArgumentError, "takes 2 indices, not 1"),
        (("B", lambda i: i * 0.5), BadArgumentError, "not index arithmetic"),
        (("B", lw.IndexMap.parse("lambda i: i * w")), UnknownNameError, "uses w"),
        (("B", tiles, 0.5), BadArgumentError, "pad value does not fit"),
        (("B", tiles, lambda a: a), BadArgumentError, "takes 1 indices, not 2"),
        (("B", 3), BadArgumentError, "must be an index map"),
        (("C", tiles), UnknownNameError, "no buffers named C"),
        ((("write", 1), tiles), BadArgumentError, "no write buffer 1"),
        ((("both", 0), tiles), BadArgumentError, "name of a buffer"),
    ],
)
def test_transform_layout_refusals(arguments, error, cause):
    sch = checked(two_stages())
    assert_refused(sch, lambda: sch.transform_layout("B", *arguments), error, cause)


def test_a_size_that_only_the_parameter_gave_is_not_lost():
    sch = checked(gemv(6, "n"))
    assert_refused(sch, lambda: sch.transform_layout("y", "A", panels), StructureError, "the value of n")


@pytest.mark.parametrize("options", [{}, {"rows": "n", "columns": "m"}, {"where": "1 <= i"}])
@pytest.mark.parametrize("index_map", [lambda i, k: (k, i), lambda i, k: (i // 4, k // 3, i % 4, k % 3)])
def test_new_iterators_run_the_same_instances(options, index_map):
    sch = checked(func := gemv(**options))
    sch.split(sch.get_loops("y")[0], [None, 5])
    sch.transform_block_layout("y", index_map)
    assert_keeps_result(func, sch)


def test_a_fold_may_be_retiled_but_not_reordered():
    fold = stage("y", "i=4 k=6", "y[vi] = y[vi] * 2 + A[vi, vk]", kinds="SR", init="y[vi] = 1")
    sch = checked(func := program("A[4, 6] y[4]", fold))
    swap = lambda i, k: (i, k % 3, k // 3)  # noqa: E731
    assert_refused(sch, lambda: sch.transform_block_layout("y", swap), DataflowError, "order of its terms")
    sch.transform_block_layout("y", lambda i, k: (k // 3, i, k % 3))
    assert extents(sch, "y") == [2, 4, 3]
    assert_keeps_result(func, sch)


@pytest.mark.parametrize(
    ("func", "index_map", "error", "cause"),
    [
        (gemv(), lambda i, k: i * 10 + k, BadArgumentError, "different kinds"),
        (gemv(), lambda i, k: (i, 9 - k), DataflowError, "would not come first"),
        (gemv(), lambda i, k: (i,), BadArgumentError, "a place of its own"),
        (program("y[9]", stage("y", "i=8", "y[vi + 1] = y[vi]")), lambda i: 7 - i, DataflowError, "same output"),
        (gemv(where="i != 2"), lambda i, k: (k, i), StructureError, "cannot be described"),
    ],
)
def test_transform_block_layout_refusals(func, index_map, error, cause):
    sch = checked(func)
    assert_refused(sch, lambda: sch.transform_block_layout("y", index_map), error, cause)


@pytest.mark.parametrize(
    "extent", [lambda n: (n - 3) // 1 + 1, lambda n: (2 * n - 4) // 2, lambda n: n // 4 * 4 + n % 4 - 2]
)
def test_a_size_is_found_from_an_extent_that_is_linear_once_simplified(extent):
    n = lw.te.var("n")
    x = lw.te.placeholder((n,), name="A")
    sch = lw.Schedule(lw.te.create_prim_func([x, lw.te.compute((extent(n),), lambda i: x[i] + x[i + 2], name="B")]))
    a, b = np.arange(10, dtype="float32"), np.zeros(8, "float32")
    sch.transform_layout("B", "A", lambda i: (i // 4, i % 4), pad_value=0.0)
    lw.build(sch)(lw.to_layout(sch, "A", a), b)
    np.testing.assert_array_equal(b, a[:-2] + a[2:])
    lw.interpret(sch, lw.to_layout(sch, "A", a), interpreted := np.zeros(8, "float32"))
    np.testing.assert_array_equal(interpreted, b)


def test_arrays_are_padded_to_a_symbolic_shape_that_is_larger_than_the_map_needs():
    n = lw.te.var("n")
    x = lw.te.placeholder((3, n), name="X")
    sch = lw.Schedule(lw.te.create_prim_func([x, lw.te.compute((3, n - 2), lambda a, b: x[a, b] + 1, name="Y")]))
    sch.transform_layout("Y", "Y", lambda a, b: (a * (n - 2) + b,))
    sch.transform_layout("Y", "Y", lambda i: (i // 4, i % 4))
    data = np.arange(30, dtype="float32").reshape(3, 10)
    lw.build(sch)(data, y := lw.to_layout(sch, "Y", np.zeros((3, 8), "float32"), sizes={"n": 10}))
    np.testing.assert_array_equal(lw.from_layout(sch, "Y", y, (3, 8), sizes={"n": 10}), data[:, :8] + 1)
    lw.verify(sch)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_layout_that_uses_a_size_converts_arrays(dtype):
    m = lw.te.var("m", dtype)
    x = lw.te.placeholder((3, m), name="X")
    sch = lw.Schedule(lw.te.create_prim_func([x, lw.te.compute((3, m), lambda a, b: x[a, b] + 1, name="Y")]))
    sch.transform_layout("Y", ("write", 0), lambda a, b: (a * m + b,))
    data = np.arange(15, dtype="float32").reshape(3, 5)
    np.testing.assert_array_equal(lw.to_layout(sch, "Y", data), data.ravel())
    np.testing.assert_array_equal(lw.from_layout(sch, "Y", lw.build(sch)(data), (3, 5)), data + 1)
    lw.verify(sch)
