"""Masked, strided and recurrent accesses: the micro-ops that they become, and that they keep the result."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.microops.nodes import Op
from support.compiled import arguments_for, assert_matches_interpreter, fenced, program
from support.generators.random_accesses import run_access_seed
from support.graphs import AVX2, AVX512, NARROW, depths, listed
from support.kernels import run_python

BY_LANE = {Op.LOAD_STRIDED, Op.STORE_STRIDED, Op.GATHER, Op.SCATTER}


def by_lane(func, unit=AVX2):
    return [(depth, node.op) for depth, node in listed(func, unit) if node.op in BY_LANE]


def masked(func, op, unit=AVX2):
    return [node for _, node in listed(func, unit) if node.op is op and len(node.operands) > 1 + (op is Op.STORE)]


def tile(columns, lanes, guard="True", rows=3):
    return program(
        f"A: T.Buffer((30, 3)), B: T.Buffer((30, {columns})), C: T.Buffer((3, {columns})), m: T.int32",
        f"for k in range(30):\n  for i in T.unroll({rows}):\n    for j in T.vectorized({lanes}):\n"
        f"      if {guard}:\n        C[i, j] = C[i, j] + A[k, i] * B[k, j]",
    )


@pytest.mark.parametrize(
    "func",
    [
        *(tile(columns, columns) for columns in (3, 13, 14, 15, 49)),
        tile(72, 72, rows=1),
        tile(13, 16, "j < 13"),
        tile(13, 16, "j < T.min(m, 13)"),
        tile(13, 16, "j < T.min(m, 13) and i < m - 9"),
        tile(15, 15, "i < m - 9"),
    ],
)
def test_a_ragged_tile_stays_in_registers(func):
    for unit in (AVX2, AVX512):
        assert set(depths(func, Op.STORE, unit)) == {0}
    assert_matches_interpreter(func, *arguments_for(func)[:3], 11)


def test_a_constant_mask_costs_no_masked_store_without_mask_registers():
    assert not masked(tile(15, 15), Op.STORE)
    assert masked(tile(15, 15), Op.STORE, AVX512)


def test_a_masked_load_is_plain_where_the_buffer_has_room():
    def copy(length):
        return program(f"A: T.Buffer(({length},)), B: T.Buffer((7,))", "for j in T.vectorized(7):\n  B[j] = A[j]")

    assert (len(masked(copy(7), Op.LOAD)), len(masked(copy(8), Op.LOAD))) == (1, 0)


def test_a_threads_own_temporary_is_blended_and_not_stored_under_a_mask():
    func = program(
        "A: T.Buffer((5, 8)), B: T.Buffer((5, 8))",
        """
        t = T.alloc_buffer((8,))
        for i in range(5):
            for j in T.vectorized(8):
                if A[i, j] > 0:
                    t[j] = A[i, j]
            for j in T.vectorized(8):
                if A[i, j] < 2:
                    B[i, j] = t[7 - j]
        """,
    )
    assert len(masked(func, Op.STORE)) == 1
    assert_matches_interpreter(func)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
@pytest.mark.parametrize("channels", [2, 3, 4])
@pytest.mark.parametrize("store", ["P[c, x] = I[x, c]", "I[x, c] = P[c, x]"])
def test_channels_are_split_and_joined_by_shuffles(dtype, channels, store):
    func = program(
        f'I: T.Buffer((64, {channels}), "{dtype}"), P: T.Buffer(({channels}, 64), "{dtype}")',
        f"for x in T.vectorized(64):\n  for c in T.unroll({channels}):\n    {store}",
    )
    for unit in (AVX2, AVX512, NARROW):
        assert not by_lane(func, unit)
        assert not masked(func, Op.STORE, unit)
    values = np.arange(64 * channels).astype(dtype)
    assert_matches_interpreter(func, values.reshape(64, channels), values[::-1].reshape(channels, 64))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize(
    ("length", "store"),
    [
        (64, "B[x] = A[63 - x]"),
        (64, "B[63 - x] = A[x]"),
        (32, "B[x] = A[x // 2]"),
        (34, "B[x] = A[x // 2 + x % 2 * 2]"),
        (64, "B[x] = A[x % 2 * 32 + x // 2]"),
        (127, "B[x] = A[2 * x]"),
        (129, "B[x] = T.max(T.max(A[2 * x], A[2 * x + 1]), A[2 * x + 2])"),
        (32, "B[x] = T.if_then_else(x % 2 == 0, A[x // 2], B[x])"),
        (126, "B[x] = T.if_then_else(x > 0, A[2 * x - 1], B[x])"),
    ],
)
def test_small_strides_use_whole_vectors(dtype, length, store):
    func = program(
        f'A: T.Buffer(({length},), "{dtype}"), B: T.Buffer((64,), "{dtype}")', f"for x in T.vectorized(64):\n  {store}"
    )
    assert not by_lane(func, AVX2) + by_lane(func, AVX512)
    assert_matches_interpreter(func, np.arange(length).astype(dtype), np.ones(64, dtype))


@pytest.mark.parametrize("count", [300_000, 300_003])
def test_threads_share_a_vector_loop_by_whole_vectors(count):
    func = program(
        f"A: T.Buffer(({(count + 1) // 2},)), B: T.Buffer(({count},))",
        f"for x in T.parallel({count}):\n  B[x] = A[x // 2]",
    )
    widest = {node.op for _, node in listed(func) if node.lanes == 32}  # The last thread's tail is narrower.
    assert widest == {Op.SHUFFLE}
    a, b = fenced(np.arange((count + 1) // 2, dtype="float32"), True), fenced(np.zeros(count, "float32"), True)
    lw.build(func)(a, b)
    np.testing.assert_array_equal(b, np.arange(count) // 2)


@pytest.mark.parametrize("subscript", ["x // 2", "3 * x", "15 - x"])
def test_a_small_stride_under_a_mask_is_no_gather(subscript):
    func = program(
        'A: T.Buffer(("n",)), M: T.Buffer((16,)), B: T.Buffer((16,))',
        f"n = T.int32()\nfor x in T.vectorized(16):\n  if M[x] > 0 and {subscript} < n:\n    B[x] = A[{subscript}]",
    )
    assert not by_lane(func, AVX2) + by_lane(func, AVX512)
    kernel = lw.build(func)
    for n in (1, 7, 50):
        assert_matches_interpreter(func, *arguments_for(func, n=n), kernel=kernel)


@pytest.mark.parametrize(("dtype", "columns"), [("uint8", 2), ("uint8", 4), ("float16", 4), ("float32", 2)])
def test_a_few_columns_of_long_rows_are_loaded_together(dtype, columns):
    func = program(
        f'A: T.Buffer((64, 23), "{dtype}"), B: T.Buffer(({columns}, 64), "{dtype}")',
        f"for r in T.vectorized(64):\n  for c in T.unroll({columns}):\n    B[c, r] = A[r, {23 - columns} + c]",
    )
    assert not by_lane(func)
    assert_matches_interpreter(func, np.arange(64 * 23).astype(dtype).reshape(64, 23), np.zeros((columns, 64), dtype))


def test_the_gaps_between_stores_are_not_written():
    """They may be another thread's, so not even with the values that they hold."""
    func = program(
        "A: T.Buffer((16,)), B: T.Buffer((16, 3))",
        "for x in T.vectorized(16):\n  for c in T.unroll(2):\n    B[x, c] = A[x]",
    )
    stores = [node for _, node in listed(func) if node.op is Op.STORE]
    written = [store.argument + lane for store in stores for lane in range(store.operands[1].lanes)]
    assert sorted(written) == [at for at in range(48) if at % 3 < 2]


def test_strided_accumulators_stay_in_registers():
    func = program(
        "A: T.Buffer((30, 3)), F: T.Buffer((16, 3))",
        "for k in range(30):\n  for c in T.unroll(3):\n    for i in T.vectorized(16):\n      F[i, c] += A[k, c]",
    )
    assert set(depths(func, Op.STORE)) == {0}
    assert not by_lane(func)
    assert_matches_interpreter(func)


@pytest.mark.parametrize("size", ["20", "n"])
@pytest.mark.parametrize(
    "store",
    [
        "Y[i] = T.if_then_else(i > 0, Y[i - 1], T.float32(0)) + 1",
        "Y[i] = T.if_then_else(i == 0, T.float32(2), Y[i - 1] + 1)",
        "Y[i] = T.if_then_else(i > 1, Y[i - 2] - Y[i - 1], T.float32(1))",
        "Y[i] = T.if_then_else(i > 2, Y[i - 3], T.float32(0)) + 1",
        "Y[{0} - 1 - i] = T.if_then_else(i > 0, Y[{0} - i], T.float32(0)) + 1",
    ],
)
def test_a_recurrence_is_carried_in_registers(size, store):
    func = program(
        f"Y: T.Buffer(({size if size.isdigit() else repr(size)},))",
        "n = T.int32()\n" * (size == "n") + f"for i in range({size}):\n  {store.format(size)}",
    )
    assert 1 in depths(func, Op.STORE)
    assert 1 not in depths(func, Op.LOAD)
    kernel = lw.build(func)
    for n in (0, 1, 2, 3, 9):
        assert_matches_interpreter(func, *arguments_for(func, n=n), kernel=kernel)


def test_rows_of_a_recurrence_are_transposed_in_registers():
    func = program(
        "Y: T.Buffer((8, 41))",
        "for k in range(10):\n  for u in T.unroll(4):\n    for r in T.vectorized(8):\n"
        "      Y[r, k * 4 + u + 1] = Y[r, k * 4 + u + 1] - Y[r, k * 4 + u]",
    )
    assert by_lane(func) == [(0, Op.LOAD_STRIDED)]
    assert_matches_interpreter(func)


@pytest.mark.parametrize(("cpu", "has_gathers"), [("skylake-avx512", True), ("znver3", False), ("znver4", False)])
def test_a_table_is_read_as_suits_the_cpu(cpu, has_gathers):
    func = program(
        'K: T.Buffer((64,), "uint8"), L: T.Buffer((256,)), Y: T.Buffer((64,))',
        'for x in T.vectorized(64):\n  Y[x] = L[T.Cast("int32", K[x])]',
    )
    assert ("vgather" in lw.build(func, f"llvm -mcpu={cpu}").source("asm")) == has_gathers


@pytest.mark.parametrize("keys", ["uint8", "int8", "int16", "int32", "int64"])
@pytest.mark.parametrize("length", ["200", '"n"'])
def test_a_table_is_read_only_in_the_active_lanes(keys, length):
    func = program(
        f'K: T.Buffer((21,), "{keys}"), L: T.Buffer(({length},), "int16"), Y: T.Buffer((21,), "int16")',
        'for x in T.vectorized(21):\n  Y[x] = T.if_then_else(K[x] != 127, L[T.Cast("int64", K[x]) + 90], T.int16(-1))',
    )
    values = np.array([127, 0, 109, 3, 127, 50, -90 if keys[0] == "i" else 9] * 3, keys)
    assert_matches_interpreter(func, values, np.arange(200, dtype="int16"), np.zeros(21, "int16"))


def test_random_accesses_keep_their_results():
    counts, failures = zip(*map(run_access_seed, range(100, 116)), strict=True)
    assert not any(failures), next(filter(None, failures))
    assert {name for count in counts for name, _ in count} == {"strided", "recurrence"}


@pytest.mark.parametrize("cpu", ["znver3", "icelake-server"])
def test_constants_that_are_interleaved_into_one_store_compile(cpu):
    """In a process of its own, since LLVM aborts on a stored shuffle of constants."""
    printed = run_python(f"""
        from support.compiled import program
        target = "llvm -mcpu={cpu}"
        fill = program(
            'Y: T.Buffer((256, 4), "uint8")',
            "for i in T.vectorized(256):\\n  for c in T.unroll(4):\\n    Y[i, c] = 255 if c == 3 else 7",
        )
        padded = lw.auto_schedule(lw.ops.matmul_int8(1000, 1000, 1000), target)
        print([len(lw.build(each, target).source("asm")) > 0 for each in (fill, padded)])
    """)
    assert printed == "[True, True]"


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
def test_interleaved_constants_keep_their_places(dtype):
    func = program(
        f'Y: T.Buffer((70, 4), "{dtype}")',
        "for i in T.vectorized(70):\n  for c in T.unroll(4):\n    Y[i, c] = c * 3 + 1",
    )
    assert_matches_interpreter(func)


def test_a_loop_of_unknown_length_gathers_one_register_at_a_time():
    func = program(
        'at: T.Buffer(("n",), "int32"), X: T.Buffer((99,)), Y: T.Buffer(("n",))',
        "for k in T.vectorized(n):\n  Y[k] = X[at[k]]",
    )
    assert max(node.lanes for _, node in listed(func, AVX512) if node.op is Op.GATHER) == 16


def test_repeated_bytes_that_are_transposed_compile_for_zen():
    """In a process of its own, with an alarm, since LLVM could go round in circles on them."""
    printed = run_python("""
        import signal
        from support.compiled import program
        signal.alarm(60)
        func = program(
            'Y: T.Buffer((1024,), "uint8"), B: T.Buffer((37,), "uint8")',
            "for c in T.unroll(16):\\n  for x in T.vectorized(64):\\n    if x // 4 != 1:\\n"
            "      Y[x * 16 + 15 - c] = B[x // 3] + B[x // 3 + c]",
        )
        print("vpermb" in lw.build(func, "llvm -mcpu=znver4").source("asm"))
    """)
    assert printed == "True"


@pytest.mark.parametrize(("wide", "narrow"), [("int32", "uint8"), ("int32", "int16"), ("float32", "bfloat16")])
@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_a_narrowed_value_under_a_mask_of_one_lane_leaves_its_neighbours(wide, narrow, lanes):
    """Only a CPU with AVX-512 can fail this."""
    func = program(
        f'X: T.Buffer((128,), "{wide}"), Y: T.Buffer((128,), "{narrow}")',
        f"for i in T.unroll(3):\n  for j in T.vectorized({lanes}):\n    if i * {lanes} + j <= {2 * lanes}:\n"
        f"      Y[i * {lanes} + j] = X[i * {lanes} + j] * 77777",
    )
    assert_matches_interpreter(func)
