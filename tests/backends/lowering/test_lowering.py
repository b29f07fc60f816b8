"""What the lowering passes must keep, refuse and achieve."""

import itertools
import mmap

import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.lowering.nodes import Allocate, VectorUnit
from loopwright.backends.lowering.passes.add_empty_inits import add_empty_inits
from loopwright.backends.lowering.pipeline import CPU_PASSES, lower
from loopwright.ir.visit import walk
from support.compiled import arguments_for, assert_matches_interpreter, generated, program, small_numbers
from support.loop_nests import SIZE, random_nest

SYMBOLIC = "m = T.int32(); n = T.int32()\n"
MATRIX_AND_VECTOR = 'A: T.Buffer(("m", "n")), B: T.Buffer(("m",))'
ROW_SUM = """
with T.block("B"):
    T.where({where})
    vi = T.axis.spatial(m, {i})
    vk = T.axis.reduce(n, {k})
    with T.init():
        B[vi] = T.float32(5)
    B[vi] = B[vi] + A[vi, vk]
"""


def nest(loops, body):
    lines = [f"{'    ' * depth}for {loop}:" for depth, loop in enumerate(loops)]
    return "\n".join([*lines, *("    " * len(loops) + line for line in body.strip().splitlines())])


def tiled_matmul(m, n, k):
    sch = lw.Schedule(lw.ops.matmul(m, n, k))
    block = sch.get_block("C")
    write_back, panel = sch.cache_write(block, 0, "global"), sch.cache_read(block, 1, "global")
    i, j, reduced = sch.get_loops(block)
    (i0, i1), (j0, j1) = sch.split(i, [None, 6]), sch.split(j, [None, 16])
    sch.reorder(j0, i0, reduced, i1, j1)
    sch.compute_at(panel, j0)
    sch.reverse_compute_at(write_back, i0)
    sch.parallel(j0)
    sch.unroll(i1)
    sch.vectorize(j1)
    return sch


@pytest.mark.parametrize("seed", range(40))
def test_random_nests(seed):
    func = random_nest(seed)
    try:
        kernel = lw.build(func)
    except lw.BuildError as error:
        assert "cannot be" in str(error)
        func = lw.parse(func.script().replace("T.vectorized", "T.serial").replace("T.parallel", "T.serial"))
        kernel = lw.build(func)
    arrays = [small_numbers((SIZE, SIZE), func.params[0].dtype, at) for at in range(3)]
    for n in (0, 7, 33):
        assert_matches_interpreter(func, *arrays, n, kernel=kernel)


@pytest.mark.parametrize(
    ("loops", "i", "k", "where"),
    [
        (["i in range(m)", "k in range(n)"], "i", "k", "True"),
        (["k in range(n)", "i in T.vectorized(m)"], "i", "k", "True"),
        (["i in range(m)", "k in range(n)"], "i", "n - 1 - k", "True"),
        (["i in range(m)", "k in range(n)"], "i", "k", "i + k < 4"),
        (["i in range(m)", "k in range(n)"], "i", "k", "k > 0"),
        (["a in range((n + 3) // 4)", "i in T.parallel(m)", "b in T.unroll(4)"], "i", "a * 4 + b", "a * 4 + b < n"),
        (["i in range(m)", "a in range((n + 7) // 8)", "b in T.vectorized(8)"], "i", "a * 8 + b", "a * 8 + b < n"),
        (["f in range(m * n)"], "f // n", "f % n", "True"),
        (["i in range(m)", "k in range(T.min(i, n))"], "i", "k", "True"),
    ],
    ids=["plain", "outer", "reversed", "mixed guard", "skipped", "ragged", "vector", "fused", "triangular"],
)
def test_inits_at_every_size(loops, i, k, where):
    func = program(MATRIX_AND_VECTOR, SYMBOLIC + nest(loops, ROW_SUM.format(i=i, k=k, where=where)))
    kernel = lw.build(func)
    for m, n in [(0, 0), (3, 0), (0, 3), (1, 1), (5, 9), (37, 43)]:
        assert_matches_interpreter(func, *arguments_for(func, m=m, n=n), kernel=kernel)


def test_an_init_stays_behind_a_statement_that_reads_its_buffer():
    body = "C[i, k] = B[i]" + ROW_SUM.format(i="i", k="k", where="True")
    signature = f'{MATRIX_AND_VECTOR}, C: T.Buffer(("m", "n"))'
    func = program(signature, SYMBOLIC + nest(["k in range(n)", "i in range(m)"], body))
    assert_matches_interpreter(func, *arguments_for(func, m=9, n=4))


@pytest.mark.parametrize("shape", [(12, 32, 5), (13, 29, 7), (5, 3, 1), (61, 75, 70)])
def test_ragged_tiles(shape):
    assert_matches_interpreter(tiled_matmul(*shape).mod["main"])


def test_temporaries_shrink_to_their_home_loop():
    temporaries = generated(tiled_matmul(509, 1021, 769)).temporaries
    assert {(t.bytes, t.where) for t in temporaries} == {(769 * 16 * 4, "heap"), (6 * 16 * 4, "stack")}


def test_no_reduction_loop_of_a_ragged_matmul_stores_or_branches():
    assembly = lw.build(tiled_matmul(509, 1021, 769), "llvm -mcpu=haswell").source("asm")
    loops = [block for block in assembly.split("\n.LBB") if "Inner Loop" in block]
    bodies = [body for block in loops if "vfmadd" in (body := block[: block.index("\tj")])]
    assert {body.count("vfmadd") for body in bodies} <= {10, 12, 20, 24}  # 5 or 6 rows, one or two steps.
    assert len(bodies) == 4
    instructions = [line.split("#")[0].strip() for body in bodies for line in body.splitlines()]
    assert not any(instruction.endswith(")") for instruction in instructions)  # The destination comes last.


def test_a_predicate_on_a_write_back_does_not_copy_the_tile():
    sch = lw.Schedule(lw.ops.matmul(24, lw.te.var("n"), 256))
    block = sch.get_block("C")
    sch.pad_einsum(block, [1, 16, 1])
    i, j, k = sch.get_loops(block)
    (i0, i1), (j0, j1) = sch.split(i, [None, 6]), sch.split(j, [None, 16])
    sch.reorder(j0, i0, k, i1, j1)
    sch.reverse_compute_at(sch.get_consumers(block)[0], i0)
    sch.parallel(sch.fuse(j0, i0))
    sch.unroll(i1)
    sch.vectorize(j1)
    loops = lw.build(sch, "llvm -mcpu=haswell").source("asm").split("\n.LBB")
    assert sum(each.count("vfmadd") >= 12 for each in loops) == 1
    a, b, _ = arguments_for(lw.ops.matmul(24, 21, 256))
    np.testing.assert_array_equal(lw.build(sch)(a, b), a @ b)


@pytest.mark.parametrize("terms", [1, 4, 7, 9])
def test_a_ragged_unrolled_reduction_loop_is_split_in_two(terms):
    sch = tiled_matmul(7, 17, terms)
    sch.unroll(sch.split(sch.get_loops("C")[2], [None, 4])[1])
    assert_matches_interpreter(sch.mod["main"])


def test_a_long_reduction_loop_is_unrolled_in_part():
    a, b, _ = arguments_for(func := tiled_matmul(301, 500, 1001).mod["main"])
    np.testing.assert_array_equal(lw.build(func)(a, b), a @ b)


def test_a_temporary_is_zero_where_nothing_wrote_it():
    func = program(
        "A: T.Buffer((4, 9)), B: T.Buffer((4, 9))",
        """
        for i in T.parallel(4):
            with T.block("row"):
                vi = T.axis.spatial(4, i)
                t = T.alloc_buffer((9,))
                for j in range(vi):
                    t[j * 2] = A[vi, j]
                for j in range(9):
                    B[vi, j] = t[j]
        """,
    )
    assert_matches_interpreter(func)


def test_each_lane_has_its_own_copy_of_a_private_buffer():
    func = program(
        "A: T.Buffer((3, 21)), B: T.Buffer((21,))",
        """
        t = T.alloc_buffer((3,))
        for j in T.vectorized(21):
            for k in range(3):
                t[k] = A[k, j] + 1
            B[j] = t[0] * t[2] + t[j % 3]
        """,
    )
    assert not generated(func).notes
    assert_matches_interpreter(func)


def test_hundreds_of_temporaries():
    names = ["A", *(f"t{at}" for at in range(400)), "B"]
    lines = [f"{name} = T.alloc_buffer((1,))" for name in names[1:-1]]
    lines += [f"{name}[0] = {source}[0] + 1" for source, name in itertools.pairwise(names)]
    assert_matches_interpreter(program("A: T.Buffer((1,)), B: T.Buffer((1,))", "\n".join(lines)))


def test_a_temporary_whose_size_overflows_is_a_kernel_error():
    func = program(
        'n: T.int64, A: T.Buffer((2,), "int64"), B: T.Buffer((1,))',
        "t = T.alloc_buffer((n, n))\nt[A[0], A[1]] = 1.0\nB[0] = t[A[1], A[0]]",
    )
    with pytest.raises(lw.KernelError, match="not enough memory for the temporary 't'"):
        lw.build(func)(2**32, np.zeros(2, "int64"))


@pytest.mark.parametrize(("signature", "loop"), [("A: T.Buffer((8,))", "8"), ('A: T.Buffer(("n",))', "n")])
@pytest.mark.parametrize(("index", "cause"), [("i + 1", "past the extent"), ("i - 1", "below 0")])
def test_an_access_proved_outside_is_refused(signature, loop, index, cause):
    func = program(signature, "n = T.int32()\n" * (loop == "n") + f"for i in range({loop}):\n    A[{index}] = 1.0")
    with pytest.raises(lw.BuildError, match=f"writes A out of bounds.*{cause}"):
        lw.build(func)


@pytest.mark.parametrize("kind", ["serial", "vectorized", "parallel"])
@pytest.mark.parametrize(("dtype", "bad"), [("int32", -1), ("int64", 5), ("uint64", 2**63 + 1), ("uint8", 255)])
def test_an_index_from_data_is_checked(kind, dtype, bad):
    func = program(
        f'A: T.Buffer((5,)), at: T.Buffer((11,), "{dtype}"), B: T.Buffer((11,))',
        f"for i in T.{kind}(11):\n    B[i] = T.if_then_else(i != 4, A[at[i]], 0.0)",
    )
    kernel, (a, _, b), at = lw.build(func), arguments_for(func), np.arange(11, dtype=dtype) % 5
    at[4] = bad
    assert_matches_interpreter(func, a, at, b, kernel=kernel)
    at[9] = bad
    with pytest.raises(lw.KernelError, match="reads A out of bounds"):
        kernel(a, at, b)


@pytest.mark.parametrize("kind", ["parallel", "vectorized"])
def test_a_concurrent_loop_is_checked_again(kind):
    with pytest.raises(lw.BuildError, match=f"loop i cannot be {kind}"):
        lw.build(program("A: T.Buffer((9,))", f"for i in T.{kind}(8):\n    A[i + 1] = A[i]"))
    signature = 'at: T.Buffer((50,), "int32"), A: T.Buffer((4,), "int32")'
    undecided = program(signature, f"for i in T.{kind}(50):\n    A[at[i] % 4] = A[at[i] % 4] * 3 + i")
    assert "runs serially" in generated(undecided).notes[0]
    assert_matches_interpreter(undecided)


def test_bound_and_nested_parallel_loops_run():
    loops = ['a in T.thread_binding(3, thread="blockIdx.x")', "b in T.parallel(2, 5)", "c in T.parallel(7)"]
    assert_matches_interpreter(program("A: T.Buffer((3, 5, 7))", nest(loops, "A[a, b, c] = A[a, b, c] + c")))


@pytest.mark.parametrize(
    ("loop", "reason"), [("T.unroll(100000)", "exceeds 4096 instructions"), ("T.unroll(n)", "is not constant")]
)
def test_a_loop_that_cannot_be_unrolled_still_runs(loop, reason):
    func = program('n: T.int32, A: T.Buffer((1,), "int32")', f"for i in {loop}:\n    A[0] = A[0] * 3 + i")
    assert reason in generated(func).notes[0]
    assert_matches_interpreter(func, 10, np.ones(1, "int32"))


def test_the_unroll_pragmas_take_effect():
    def multiplies(annotations):
        loops = [f"i in T.serial(3, annotations={annotations})", "j in range(4)"]
        return generated(program("A: T.Buffer((1,))", nest(loops, "A[0] = A[0] * A[0]"))).text.count("fmul")

    steps, explicit = "pragma_auto_unroll_max_step", "pragma_unroll_explicit"
    cases = [{}, {steps: 3}, {steps: 4}, {steps: 12}, {steps: 12, explicit: 1}, {steps: 12, explicit: 0}]
    assert [multiplies(case) for case in cases] == [1, 1, 4, 12, 12, 4]


def test_storage_alignment_pads_the_rows():
    sch = lw.Schedule(lw.ops.matmul(5, 8, 6))
    sch.storage_align(sch.cache_read("C", 1, "global"), 0, axis=0, factor=16, offset=3)
    assert [t.bytes for t in generated(sch).temporaries] == [6 * 19 * 4]
    assert_matches_interpreter(sch.mod["main"])


@pytest.mark.parametrize("strides", ["(-9, 1)", "(1, 4)", "(0, -2)", "(s, t)"])
def test_explicit_strides(strides):
    func = program(
        "a: T.handle, B: T.Buffer((4, 9))",
        f"s = T.int32(); t = T.int32()\nA = T.match_buffer(a, (4, 9), strides={strides})\n"
        + nest(["i in range(4)", "j in T.vectorized(9)"], "B[i, j] = A[i, j]"),
    )
    steps = eval(strides, {"s": 3, "t": -5})
    view = np.lib.stride_tricks.as_strided(np.arange(200, dtype="float32")[100:], (4, 9), [4 * step for step in steps])
    np.testing.assert_array_equal(lw.build(func)(view), view)


def test_offsets_beyond_32_bits():
    rows, columns = 9, 2**29
    func = program(
        f'A: T.Buffer(({rows}, {columns}), "uint8")',
        f"for i in T.vectorized({rows}):\n    if i != 3:\n        A[i, {columns - 1} - i * i] = i + 1",
    )
    sparse = mmap.mmap(-1, rows * columns, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    array = np.frombuffer(sparse, np.uint8).reshape(rows, columns)
    lw.build(func)(array)
    assert [array[i, columns - 1 - i * i] for i in range(rows)] == [1, 2, 3, 0, 5, 6, 7, 8, 9]


@pytest.mark.parametrize(("m", "n"), [(0, 0), (0, 3), (2, 0), (2, 3)])
def test_an_init_that_runs_beside_an_empty_loop_has_storage_for_what_lives_inside_it(m, n):
    func = program(
        "x: T.handle, y: T.handle",
        """
        m, n = T.int32(), T.int32()
        X = T.match_buffer(x, (4, n))
        Y = T.match_buffer(y, (m, 4))
        S = T.alloc_buffer((4,))
        for r in T.parallel(m):
            for i, k in T.grid(4, n):
                with T.block("S"):
                    vi, vk = T.axis.remap("SR", [i, k])
                    with T.init():
                        S[vi] = 5
                    S[vi] = S[vi] + X[vi, vk]
                Y[r, i] = S[i]
        """,
    )
    assert_matches_interpreter(func, *arguments_for(func, m=m, n=n))
    program_after = lower(func, VectorUnit(32, 16, 4), CPU_PASSES[: CPU_PASSES.index(add_empty_inits) + 1])
    assert () in [stmt.shape for stmt in walk(program_after.body) if isinstance(stmt, Allocate)]
