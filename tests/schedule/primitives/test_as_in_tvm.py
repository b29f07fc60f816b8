"""Steps that TVM's schedules take, with the loops that TVM 0.27 gives them, and their unsound neighbours."""

import itertools

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.schedule.errors import DataflowError, StructureError, UnknownNameError
from support.scheduling import assert_keeps_result, assert_refused, checked, extents, gemv, program, stage, temporary


def iterators(sch, block):
    return " ".join(f"{it.kind.name[0]}{it.extent}" for it in sch.get(block).iters)


def test_a_second_rfactor_keeps_the_order_of_the_iterators():
    for legacy, expected in ((False, "S3 R4 S6"), (True, "S3 S6 R4")):
        sch = checked(func := gemv(columns=24))
        sch.rfactor(sch.split(sch.get_loops("y")[1], [2, 12])[1], 0)
        second = sch.rfactor(sch.split(sch.get_loops("y")[1], [3, 4])[0], 0, legacy=legacy)
        assert iterators(sch, second) == expected
        assert_keeps_result(func, sch)


def test_rfactor_keeps_an_iterator_that_does_not_use_the_loop():
    body = stage("y", "p=6 i=2 q=4", "y[vi] = y[vi] + A[vi, vp, vq]", kinds="RSR", init="y[vi] = 1")
    sch = checked(func := program("A[2, 6, 4] y[2]", body))
    p, _, q = sch.get_loops("y")
    sch.split(p, [2, 3])
    assert iterators(sch, sch.rfactor(q, 0)) == "S4 R6 S2"
    assert_keeps_result(func, sch)


@pytest.mark.parametrize("factors", [[1, None], [None, 1]])
def test_rfactor_takes_a_loop_of_one_iteration_that_no_iterator_uses(factors):
    sch = checked(func := gemv())
    unit = sch.split(sch.get_loops("y")[1], factors, preserve_unit_iters=False)[factors.index(1)]
    assert iterators(sch, sch.rfactor(unit, 0)) == "S1 S6 R10"
    assert_keeps_result(func, sch)


def test_rfactor_refuses_an_unused_loop_where_the_accumulator_moves_with_the_reduction():
    sch = checked(program("A[4, 6] y[4, 6]", stage("y", "i=4 k=6", "y[vi, vk] += A[vi, vk]", kinds="SR")))
    unit, _ = sch.split(sch.get_loops("y")[1], [1, None], preserve_unit_iters=False)
    assert_refused(sch, lambda: sch.rfactor(unit, 0), StructureError, "move with its reduction loops")


def test_rfactor_numbers_the_reads_as_the_block_listed_them():
    update = (
        "T.reads(y[vi], w[vk], A[vi, vk]); T.writes(y[vi]); with T.init():;     y[vi] = 0; y[vi] += A[vi, vk] * w[vk]"
    )
    sch = checked(func := program("A[3, 4] w[4] y[3]", stage("y", "i=3 k=4", update, kinds="SR")))
    assert sch.get(sch.cache_read(sch.rfactor(sch.get_loops("y")[1], 0), 1, "local")).name == "w_local"
    assert_keeps_result(func, sch)


def selection(keeps, dtype, rows, columns, start="-1"):
    update = f"a = T.Select({keeps}, I[vi], vk); b = T.Select({keeps}, M[vi], A[vi, vk]); I[vi] = a; M[vi] = b"
    body = stage("y", f"i={rows} k={columns}", update, kinds="SR", init=f"I[vi] = -1; M[vi] = {start}")
    return program(f"A[{rows}, {columns}]:{dtype} I[{rows}] M[{rows}]:{dtype}", body)


@pytest.mark.parametrize("factors", [[2, 2], [None, 3], [4, 1]])
@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("keeps", ["M[vi] >= A[vi, vk]", "not M[vi] < A[vi, vk]", "M[vi] <= A[vi, vk]"])
def test_chunks_of_a_selection_keep_every_tie_and_nan(keeps, dtype, factors):
    values = np.array(list(itertools.product([-2, -1, 0, np.nan if dtype == "float32" else 1], repeat=4)), dtype)
    sch = checked(func := selection(keeps, dtype, len(values), 4))
    sch.rfactor(sch.split(sch.get_loops("y")[1], factors)[0], 1)
    expected, got = ([values, np.zeros(len(values), "int32"), np.zeros(len(values), dtype)] for _ in range(2))
    lw.interpret(func, *expected)
    lw.build(sch)(*got)
    np.testing.assert_equal(got, expected)


def test_chunks_are_refused_where_a_second_init_would_win_a_tie():
    sch = checked(selection("M[vi] > A[vi, vk]", "int32", 2, 4))
    outer, _ = sch.split(sch.get_loops("y")[1], [2, 2])
    assert_refused(sch, lambda: sch.rfactor(outer, 0), DataflowError, "any order")


def test_a_chunk_that_a_nan_restarts_needs_a_first_term():
    sch = checked(selection("M[vi] >= A[vi, vk]", "float32", 2, "n"))
    outer, _ = sch.split(sch.get_loops("y")[1], [4, None])
    assert_refused(sch, lambda: sch.rfactor(outer, 0), DataflowError, "NaN restarts")


@pytest.mark.parametrize(
    ("element", "expected"),
    [("vi, vj // 6 * 3 + vu", [4]), ("vi + vu, vj", [4, 6]), ("vu, vj", [6, 1]), ("vi, (vj + 1) // 6", [4, 6])],
)
def test_reindex_gives_no_axis_to_an_iterator_that_cannot_move_the_element(element, expected):
    sch = checked(func := program("A[4, 6] y[4, 6]", stage("y", "i=4 j=6 u=1", f"y[vi, vj] = A[{element}]")))
    assert extents(sch, sch.reindex("y", "A")) == expected
    assert_keeps_result(func, sch)


def reshaped(loops, flat):
    shape, target = (", ".join(part) for part in zip(*((x[2:], f"v{x[0]}") for x in loops.split()), strict=True))
    second = stage("C", loops, f"C[{target}] = B[({flat}) // 8, ({flat}) % 8] + 1")
    return program(
        f"A[6, 8] C[{shape}]", temporary("B", "6, 8") + stage("B", "i=6 j=8", "B[vi, vj] = A[vi, vj] * 2") + second
    )


@pytest.mark.parametrize(
    ("loops", "flat", "is_whole"),
    [
        ("a=2 b=6 c=4", "va * 24 + vb * 4 + vc", True),
        ("a=4 b=12", "va * 12 + vb", True),
        ("a=12 b=4", "va + vb * 12", True),
        ("a=4 b=5", "va * 12 + vb + 3", False),
    ],
)
def test_a_reshape_is_inlined_into_its_producer(loops, flat, is_whole):
    sch = checked(func := reshaped(loops, flat))
    sch.reverse_compute_inline("C")
    assert ("T.where" not in sch.mod.script()) == is_whole
    assert_keeps_result(func, sch)


def test_a_reshape_that_reads_an_element_twice_is_not_inlined():
    sch = checked(reshaped("a=4 b=12", "va * 11 + vb"))
    assert_refused(sch, lambda: sch.reverse_compute_inline("C"), StructureError, "do not give the iterator")


def test_a_flattened_consumer_takes_one_element_of_each_iteration():
    sch = checked(func := reshaped("a=48", "va"))
    sch.reverse_compute_at("C", sch.get_loops("B")[1])
    assert extents(sch, "C") == [6, 8]
    assert_keeps_result(func, sch)


def test_a_thread_copies_out_what_it_wrote_to_a_shared_buffer():
    sch = checked(func := program("A[4, 6] y[4, 6]", stage("y", "i=4 j=6", "y[vi, vj] = A[vi, vj] * 3")))
    sch.bind(row := sch.get_loops("y")[0], "threadIdx.y")
    sch.reverse_compute_at(copy := sch.cache_write("y", 0, "shared"), row)
    assert extents(sch, copy) == [4, 6]
    assert_keeps_result(func, sch)
    lw.verify(sch, target="cuda-sim")


def tiled_chain(count, tile):
    stages = [te.placeholder((7 + 2 * count,) * 2, "int32", name="X")]
    for number in range(count):
        old, size = stages[-1], 5 + 2 * (count - number)
        stages.append(
            te.compute((size, size), (lambda x: lambda i, j: x[i, j] + 3 * x[i + 2, j + 2])(old), name=f"S{number}")
        )
    sch = checked(func := te.create_prim_func([stages[0], stages[-1]]))
    (i0, i1), (j0, j1) = (sch.split(loop, [None, tile]) for loop in sch.get_loops(f"S{count - 1}"))
    sch.reorder(i0, j0, i1, j1)
    for number in reversed(range(count - 1)):
        sch.compute_at(f"S{number}", j0)
    return func, sch


@pytest.mark.parametrize(("count", "tile"), [(3, 3), (3, 1), (4, 2)])
def test_a_chain_is_rolled_from_its_first_stage(count, tile):
    func, sch = tiled_chain(count, tile)
    for number in range(count - 1):
        sch.rolling_buffer(f"S{number}", 0)
    rows = {buffer.name: int(buffer.shape[0]) for buffer in sch.mod["main"].body.allocations}
    assert rows == {f"S{number}": tile + 2 * (count - 1 - number) for number in range(count - 1)}
    assert_keeps_result(func, sch)


def test_a_window_that_is_too_narrow_is_not_taken_for_a_rolled_buffer():
    body = """
    for t in range(6):
        for a in range(3):
            with T.block("U"):
                v = T.axis.spatial(8, t + a)
                U[v % 2] = A[v]
        for a in range(2):
            with T.block("V"):
                v = T.axis.spatial(7, t + a)
                V[v] = U[v % 2] + U[(v + 1) % 2]
        with T.block("y"):
            v = T.axis.spatial(6, t)
            y[v] = V[v] * V[v + 1]
    """
    sch = checked(program("A[8] y[6]", "\n    " + temporary("U", 2) + "    " + temporary("V", 7) + body))
    assert_refused(sch, lambda: sch.rolling_buffer("V", 0), DataflowError, "other values of U")


def test_a_window_rolls_by_uneven_steps_above_an_upsampling():
    body = stage("B", "i=14", "B[vi] = A[vi] * 2") + stage("C", "i=24", "C[vi] = B[vi // 2] - B[vi // 2 + 2]")
    sch = checked(func := program("A[14] C[24]", temporary("B", 14) + body))
    sch.compute_at("B", sch.split(sch.get_loops("C")[0], [None, 5])[0])
    sch.rolling_buffer("B", 0)
    assert int(sch.mod["main"].body.allocations[0].shape[0]) == 5
    assert_keeps_result(func, sch)


PAD = "P[vp] = T.if_then_else(1 <= vp and vp < 13, A[vp - 1], 5)"


@pytest.mark.parametrize("tile", [4, 5])
def test_the_pad_value_is_stored_above_a_loop_with_the_consumer(tile):
    body = stage("P", "p=14", PAD) + stage("y", "p=12", "y[vp] = P[vp] + P[vp + 2]")
    sch = checked(func := program("A[12] y[12]", temporary("P", 14) + body))
    sch.compute_at("P", outer := sch.split(sch.get_loops("y")[0], [None, tile])[0])
    before = str(sch.trace), sch.mod.script()
    assert sch.can_decompose_padding("P", outer)
    assert not sch.can_decompose_padding("y", outer)
    assert (str(sch.trace), sch.mod.script()) == before
    assert extents(sch, sch.decompose_padding("P", outer)) == [3, tile + 2]
    assert_keeps_result(func, sch)


def test_the_pad_value_is_not_stored_ahead_of_a_load_that_comes_first():
    ahead = 'with T.block("y"):\n        vp = T.axis.spatial(14, p)\n        y[vp] = P[13 - vp]'
    sch = checked(program("A[12] y[14]", temporary("P", 14) + stage("P", "p=14", PAD) + "    " + ahead))
    loop = sch.get_loops("P")[0]
    assert_refused(sch, lambda: sch.decompose_padding("P", loop), DataflowError, "has not written it")


def unpacking(words, shift="vb % 4 * 8"):
    return program(f"W[{words}] y[{words * 4}]", stage("y", f"b={words * 4}", f"y[vb] = W[vb // 4] >> ({shift}) & 255"))


def test_tensorize_sees_that_a_tiles_offset_cancels():
    lw.TensorIntrin.register("test_four_bytes", unpacking(1), unpacking(1), override=True)
    sch = checked(func := unpacking(5))
    sch.tensorize(sch.split(sch.get_loops("y")[0], [None, 4])[1], "test_four_bytes")
    assert_keeps_result(func, sch)
    for shift in ("vb % 8 * 8", "(vb + 1) % 4 * 8", "vb * 536870912 // 536870912 % 4 * 8"):
        other = checked(unpacking(5, shift))
        inner = other.split(other.get_loops("y")[0], [None, 4])[1]
        with pytest.raises(StructureError, match="is not what"):
            other.tensorize(inner, "test_four_bytes")


@pytest.mark.parametrize(
    ("name", "lanes", "types"),
    [("dp4a_u8s8s32", 1, "uint8 int8 int32"), ("dot_4x4_u8u8u32_udot", 4, "uint8 uint8 uint32")],
)
def test_tvms_dot_products_are_known_by_name(name, lanes, types):
    a, b, c = types.split()
    update = f'y[vi] = y[vi] + T.Cast("{c}", x[vk]) * T.Cast("{c}", W[vi, vk])'
    sch = checked(func := program(f"x[8]:{a} W[8, 8]:{b} y[8]:{c}", stage("y", "i=8 k=8", update, kinds="SR")))
    (_, i), (outer, k) = (sch.split(loop, [None, n]) for loop, n in zip(sch.get_loops("y"), (lanes, 4), strict=True))
    sch.reorder(outer, i, k)
    sch.tensorize(i, name)
    assert_keeps_result(func, sch)


@pytest.mark.parametrize(("least", "expected"), [(0, "float32 int32 int32 int32"), (2, "int32 int32"), (3, "int32")])
def test_cache_index_tabulates_coordinates_and_weights_that_pass_through_floats(least, expected):
    half = 'T.Cast("int32", T.floor(T.Cast("float32", v{}) * 0.5))'.format
    weight = f'(T.Cast("float32", vj) * 0.5 - T.Cast("float32", {half("j")}))'
    value = f"A[{half('i')}, {half('j')}] + A[{half('i')}, {half('j')} + 1] * {weight}"
    sch = checked(func := program("A[2, 6]:float32 y[4, 10]:float32", stage("y", "i=4 j=10", f"y[vi, vj] = {value}")))
    tables = sch.cache_index("y", "global", least)
    assert " ".join(sch.get(table).body.buffer.dtype for table in tables) == expected
    assert_keeps_result(func, sch)


def test_an_outer_partition_renames_the_blocks_of_an_inner_one():
    sch = checked(func := program("A[4, 6] y[4, 6]", stage("y", "i=4 j=6", "y[vi, vj] = A[vi, vj] * 3")))
    i, j = sch.get_loops("y")
    sch.loop_partition(j, [2])
    sch.loop_partition(i, [1])
    assert extents(sch, "y_j1_i0") == [4]
    assert_keeps_result(func, sch)


def test_a_buffer_is_given_by_name_and_recorded_by_position():
    def steps(b, copy, c):
        sch = checked(lw.ops.matmul(3, 5, 4))
        block = sch.cache_read("C", b, "global")
        sch.storage_align(block, copy, 0, 4, 1)
        sch.set_scope(block, copy, "local")
        sch.cache_write("C", c, "local")
        return sch

    sch = steps("B", "B_global", "C")
    assert sch.trace.as_json() == steps(1, 0, 0).trace.as_json()
    assert_refused(sch, lambda: sch.cache_write("C", "A", "local"), UnknownNameError, "writes no buffers named A")


def test_an_index_map_may_name_indices_after_its_star():
    sch = checked(func := gemv())
    sch.cache_read("y", 0, "global")
    sch.transform_layout("y", "A_global", lambda *lead, last, step=5: [last // step, *lead, last % step])
    assert [int(size) for size in sch.mod["main"].body.allocations[0].shape] == [2, 6, 5]
    assert_keeps_result(func, sch)
