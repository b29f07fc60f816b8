"""The structure of automatic schedules for programs that were once many times slower than they should be."""

import math
import re

import attrs
import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.backends.profiling.facts import inspect_nests
from loopwright.ir.analysis.constants import find_constant_part
from loopwright.ir.stmt import Block, For
from loopwright.ir.visit import walk
from support.compiled import arguments_for
from support.scheduling import program, stage

AVX2, AVX512 = (attrs.evolve(lw.parse_target(f"llvm -mcpu={cpu}"), cores=4) for cpu in ("znver3", "skylake-avx512"))


def steps(sch):
    return [inst.kind.name for inst in sch.trace.insts]


def instances(sch):
    """How often each block runs, by name."""
    names = [stmt.name for stmt in walk(sch.mod["main"].body.body) if isinstance(stmt, Block)]
    return {name: math.prod(int(sch.get(loop).extent) for loop in sch.get_loops(name)) for name in names}


def total(shape, length, term, name):
    k = te.reduce_axis((0, length), "k")
    return te.compute(shape, lambda *point: te.sum(term(*point, k), axis=k), name)


def attention(heads, tokens, depth):
    q, k, v = (te.placeholder((heads, tokens, depth), name=name) for name in "qkv")
    square, r = (heads, tokens, tokens), te.reduce_axis((0, tokens), "r")
    qk = total(square, depth, lambda h, i, j, d: q[h, i, d] * k[h, j, d], "qk")
    s = te.compute(square, lambda h, i, j: te.if_then_else(j <= i, qk[h, i, j], -1e30), "s")
    top = te.compute(square[:2], lambda h, i: te.max(s[h, i, r], axis=r), "top")
    e = te.compute(square, lambda h, i, j: te.exp(s[h, i, j] - top[h, i]), "e")
    sums = total(square[:2], tokens, lambda h, i, j: e[h, i, j], "sums")
    p = te.compute(square, lambda h, i, j: e[h, i, j] / sums[h, i], "p")
    return te.create_prim_func([q, k, v, total(q.shape, tokens, lambda h, i, d, j: p[h, i, j] * v[h, j, d], "o")])


def pointwise_convolution(size):
    x, w = te.placeholder((256, size, size), name="x"), te.placeholder((512, 256), name="w")
    return te.create_prim_func([x, w, total((512, size, size), 256, lambda f, i, j, c: x[c, i, j] * w[f, c], "y")])


def gram():
    a = te.placeholder((1000, 800), "float64", name="A")
    return te.create_prim_func([a, total((1000, 1000), 800, lambda i, j, k: a[i, k] * a[j, k], "C")])


def test_attention_keeps_no_buffer_of_all_scores_and_skips_masked_tiles():
    sch = lw.auto_schedule(attention(12, 2048, 64), AVX2)
    assert "SkipUnused" in steps(sch)
    assert sum(each.bytes for each in lw.build(sch, AVX2).temporaries) < 2048 * 2048 * 4  # Less than one head's.
    used = {variable for inst in sch.trace.insts for variable in inst.variables_used()}
    assert all(used & set(inst.outputs) for inst in sch.trace.insts if inst.kind.name.startswith("Get"))


@pytest.mark.parametrize("target", [AVX2, AVX512], ids=["avx2", "avx512"])
@pytest.mark.parametrize(
    "func", [lw.ops.dense_relu(13, 3072, 768), pointwise_convolution(14), gram()], ids=["13_rows", "14x14", "gram"]
)
def test_a_ragged_contraction_fills_its_vectors_and_stays_in_registers(func, target):
    facts = hottest(func, target)
    assert facts.lanes_used > 0.7 and not facts.accumulators_in_memory


def test_no_thread_repeats_the_first_layer_of_a_perceptron():
    x, w1, w2 = te.placeholder((768,)), te.placeholder((3072, 768)), te.placeholder((768, 3072))
    up = total((3072,), 768, lambda j, k: x[k] * w1[j, k], "up")
    down = total((768,), 3072, lambda j, k: te.max(up[k], 0.0) * w2[j, k], "down")
    sch = lw.auto_schedule(te.create_prim_func([x, w1, w2, down]), AVX2)
    assert sum(instances(sch).values()) < 1.1 * 2 * 3072 * 768


def test_a_costly_producer_stays_out_of_a_matmul_that_a_rule_has_tiled():
    def tile(sch, block, target):
        if sch.get(block).name == "y":
            i, j, k = sch.get_loops(block)
            j_0, j_1 = sch.split(j, [None, 32])
            sch.reorder(j_0, i, k, j_1)
            sch.vectorize(j_1)
            sch.parallel(j_0)

    x, w = te.placeholder((128, 768), name="x"), te.placeholder((768, 3072), name="w")
    act = te.compute(x.shape, lambda i, j: te.erf(x[i, j]), "act")
    func = te.create_prim_func([x, w, total((128, 3072), 768, lambda i, j, k: act[i, k] * w[k, j], "y")])
    assert instances(lw.auto_schedule(func, AVX2, rules=[tile]))["act"] == 128 * 768


def test_an_einsum_is_contracted_from_its_thin_end():
    func = lw.ops.einsum("ij,jk,kl,l->i", (200, 200), (200, 200), (200, 200), (200,))
    assert sum(instances(lw.auto_schedule(func, AVX2)).values()) < 4 * 200 * 200


def test_an_einsum_may_have_many_symbolic_axes():
    func = lw.ops.einsum("abcdefg,gh,ha->b", tuple("abcdefg"), ("g", "h"), ("h", "a"))
    assert "FactorProduct" in steps(lw.auto_schedule(func, AVX2))


def test_versions_of_sizes_with_one_name_replay_from_a_file(tmp_path):
    m, n, k = te.var(), te.var(), te.var()
    a, b = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    func = te.create_prim_func([a, b, total((m, n), k, lambda i, j, r: a[i, r] * b[r, j], "C")])
    (sch := lw.auto_schedule(func, AVX2)).save(tmp_path / "matmul.lwt")
    assert steps(sch).count("Version") > 1
    assert lw.replay(tmp_path / "matmul.lwt").mod.script() == sch.mod.script()


@pytest.mark.parametrize(
    ("params", "body"),
    [
        (
            "p[200001] c[3200000] v[3200000] x[200000] y[200000]",
            "for i in range(200000):\n for k in range(p[i], p[i + 1]):\n  y[i] += v[k] * x[c[k]]",
        ),
        (
            "a[1300, 1300] b[1300, 1300]",
            "for t in range(20):"
            + "".join(
                f"\n for i, j in T.grid(1298, 1298):\n  {new}[i + 1, j + 1] = {old}[i, j + 1] + {old}[i + 2, j + 2]"
                for new, old in ("ba", "ab")
            ),
        ),
    ],
    ids=["sparse_rows", "time_loop"],
)
def test_plain_loops_get_threads_and_vectors(params, body):
    assert {"Parallel", "Vectorize"} <= set(steps(lw.auto_schedule(program(params, body), AVX2)))


@pytest.mark.filterwarnings("error")
def test_an_argmax_of_long_rows_searches_along_them():
    update = "if x[vi, vk] > top[vi]:;     top[vi] = x[vi, vk];     place[vi] = vk"
    body = stage("top", "i=64 k=50000", update, kinds="SR", init="top[vi] = -1")
    sch = lw.auto_schedule(program("x[64, 50000] top[64] place[64]", body), AVX2)
    (facts,) = inspect_nests(sch.mod["main"], AVX2)
    assert "Parallel" in steps(sch) and facts.lanes_used > 0.7 and not facts.gathers


def test_a_small_look_up_in_a_large_table_stays_in_the_caches():
    keys, table = te.placeholder((128,), "int64", name="keys"), te.placeholder((250002, 384), name="table")
    func = te.create_prim_func([keys, table, te.compute((128, 384), lambda i, j: table[keys[i], j], "y")])
    assert "nontemporal" not in lw.auto_schedule(func, AVX2).mod.script()


@pytest.mark.parametrize("rows", [24, "m"])
def test_constant_weights_are_packed_once(rows, tmp_path):
    func = lw.ops.dense_relu(rows, 100, 64)
    w, b = (param.name for param in func.params[1:3])
    lw.auto_schedule(func.with_constants(w, b)).save(tmp_path / "layer.lwt")
    sch = lw.replay(tmp_path / "layer.lwt")
    assert find_constant_part(sch.mod["main"]).stages
    x, weights, bias, _ = arguments_for(func, m=24)
    frozen = lw.build(sch).freeze(**{w: weights, b: bias})
    assert all(each.bytes < weights.nbytes / 2 for each in frozen.temporaries if isinstance(each.bytes, int))
    np.testing.assert_array_equal(frozen(x), np.maximum(x @ weights.T + bias, 0))


def hottest(func, target):
    return max(inspect_nests(lw.auto_schedule(func, target).mod["main"], target), key=lambda nest: nest.cycles)


def assert_auto_is_right(func, *step_names):
    sch = lw.auto_schedule(func)
    assert set(step_names) <= set(steps(sch))
    ours = arguments_for(func)
    plain = [array.copy() for array in ours]
    lw.build(sch)(*ours)
    lw.build(func)(*plain)
    np.testing.assert_array_equal(ours[-1], plain[-1])


@pytest.mark.filterwarnings("ignore::loopwright.PerformanceWarning")
def test_an_update_in_place_gets_packed_operands_and_a_tile_of_its_own():
    body = """
    for i in range(320):
        for j in range(i + 1):
            for k in range(j):
                L[i, j] -= L[i, k] * L[j, k]
            L[i, j] = L[i, j] ^ L[j, j] >> 3
    """
    assert_auto_is_right(program("L[320, 320]", body), "CacheLoad", "CacheInplaceAt")


def test_an_upper_triangle_is_tiled_in_rectangles():
    body = "for i in range(300):\n for j in range(i, 300):\n  for k in range(200):\n   C[i, j] += A[k, i] * A[k, j]"
    func = program("A[200, 300] C[300, 300]", body)
    assert_auto_is_right(func)
    facts = hottest(func, AVX2)
    assert facts.gathers < 300 * 300 and facts.lanes_used > 0.7


def test_both_sides_are_packed_when_their_terms_alias_in_the_caches():
    func = lw.ops.einsum("ki,kj->ij", (1024, 1024), (1024, 1024))
    assert steps(lw.auto_schedule(func, AVX2)).count("CacheRead") == 2


def test_a_temporary_of_windows_is_stored_as_planes():
    x = te.placeholder((64, 520), "int32", name="x")
    w = te.compute((64, 512, 9), lambda i, j, k: sum(x[i, j + k] * n ^ x[i, j] for n in range(2, 9)), "w")
    a, b = (
        total((64, 512), 9, lambda i, j, k: w[i, j, k], "a"),
        total((64, 512), 9, lambda i, j, k: w[i, j, k] >> 2, "b"),
    )
    assert_auto_is_right(te.create_prim_func([x, a, b]), "TransformLayout")


@pytest.mark.parametrize("target", [AVX2, AVX512], ids=["avx2", "avx512"])
def test_a_pivot_leaves_the_vectors_along_the_rows(target):
    body = "for k, i, j in T.grid(300, 300, 300):\n D[i, j] = T.min(D[i, j], D[i, k] + D[k, j])"
    assert hottest(program("D[300, 300]", body), target).gathers < 300**3 / 20


def sparse_product():
    body = "for i in range(4000):\n for k in range(p[i], p[i + 1]):\n  for j in range(32):\n   y[i, j] += x[c[k], j]"
    return lw.auto_schedule(program("p[4001] c[8000] x[50, 32] y[4000, 32]", body))


@pytest.mark.parametrize(("array", "value", "name"), [(0, 8001, "c"), (0, -1, "c"), (1, 50, "x"), (1, -1, "x")])
def test_a_sparse_row_of_vectors_still_checks_its_subscripts(array, value, name):
    rng, kernel = np.random.default_rng(0), lw.build(sparse_product())
    p, c, x = (
        np.arange(0, 8001, 2, dtype="int32"),
        rng.integers(0, 50, 8000, "int32"),
        rng.integers(0, 9, (50, 32), "int32"),
    )
    kernel(p, c, x, y := np.zeros((4000, 32), "int32"))
    np.testing.assert_array_equal(y, x[c].reshape(4000, 2, 32).sum(1))
    (p, c)[array][0 if value < 0 else -1] = value
    with pytest.raises(lw.KernelError, match=f"reads {name} out of bounds"):
        kernel(p, c, x, y)


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_a_few_rows_of_bytes_multiply_whole_registers_of_pairs(rows):
    x, w = te.placeholder((rows, 1024), "uint8", name="x"), te.placeholder((2048, 1024), "int8", name="w")
    y = total((rows, 2048), 1024, lambda i, j, k: x[i, k].astype("int32") * w[j, k].astype("int32"), "y")
    sch = lw.auto_schedule(te.create_prim_func([x, w, y]).with_constants("w"), AVX2)
    assert "RFactor" not in steps(sch) and re.search(r"vpmaddwd.*ymm", lw.build(sch, AVX2).source("asm"))


def test_a_sum_over_a_middle_axis_takes_one_row_at_a_time():
    x = te.placeholder((32, 16, 4096), name="x")
    sch = lw.auto_schedule(te.create_prim_func([x, total((32, 4096), 16, lambda i, j, k: x[i, k, j], "y")]), AVX2)
    unrolled = [loop.var.name for loop in map(sch.get, sch.get_loops("y")) if loop.kind.value == "unroll"]
    assert "Vectorize" in steps(sch) and all(name.startswith("k") for name in unrolled)


def test_threads_divide_the_rows_of_a_product_with_few_terms_and_not_its_columns():
    sch = lw.auto_schedule(lw.ops.einsum("ik,jk->ij", (741, 24), (320, 24)), attrs.evolve(AVX2, cores=2))
    (parallel,) = (loop for loop in map(sch.get, sch.get_loops("out")) if loop.kind.value == "parallel")
    assert "i_0" in parallel.var.name


def test_some_dozen_long_rows_of_any_size_take_the_version_that_packs_on_each_thread():
    conditions = [str(inst.attrs) for inst in lw.auto_schedule(lw.ops.matmul("m", "n", "k"), AVX2).trace.insts]
    assert any("m <= 128 and n >=" in each for each in conditions)


def test_each_thread_of_a_product_of_any_size_packs_the_panels_that_it_reads():
    sch = lw.auto_schedule(lw.ops.matmul("m", "n", "k"), AVX2)
    nests = [stmt for stmt in walk(sch.mod["main"].body) if isinstance(stmt, For) and stmt.kind.value == "parallel"]
    kinds = [{stmt.name[0] for stmt in walk(nest) if isinstance(stmt, Block)} for nest in nests]
    copies = [stmt for stmt in walk(sch.mod["main"].body) if isinstance(stmt, Block) and stmt.name[0] == "B"]
    assert kinds.count({"B", "C"}) == len(copies) > 1


def test_a_few_columns_of_any_size_are_packed_as_whole_vectors():
    sch = lw.auto_schedule(lw.ops.matmul("m", "n", "k"), AVX512)
    facts = inspect_nests(sch.mod["main"], AVX512, {"n": 12})
    assert facts and not any(nest.gathers for nest in facts)


def test_tiles_inside_strips_are_not_ragged_for_a_small_gain():
    sch = lw.auto_schedule(attention(12, 2048, 64), attrs.evolve(AVX512, cores=2, l2_bytes=2**20))
    rows, lanes = (int(sch.get(loop).extent) for loop in sch.get_loops("qk")[-2:])
    assert rows * lanes >= 256 and 96 % rows == 0 and 2048 % lanes == 0  # A strip has 96 rows.


def test_constant_bytes_stay_bytes_on_a_cpu_that_multiplies_pairs_of_int16():
    a, b = te.placeholder((13, 77), "uint8", "a"), te.placeholder((77, 96), "int8", "b")
    product = total((13, 96), 77, lambda i, j, k: a[i, k].astype("int32") * b[k, j].astype("int32"), "c")
    sch = lw.auto_schedule(te.create_prim_func([a, b, product]).with_constants("b"), AVX2)
    x, weights, _ = arguments_for(sch.mod["main"])
    kernel = lw.build(sch).freeze(b=weights)
    assert "Tensorize" in steps(sch) and kernel.frozen_bytes < 1.1 * weights.nbytes
    np.testing.assert_array_equal(kernel(x), x.astype("int32") @ weights)


def test_an_empty_block_that_would_read_its_rows_again_has_no_negative_price():
    x = te.placeholder((17, 10), "int64", "x")
    func = te.create_prim_func([x, total((17, 0), 10, lambda i, j, k: x[i, k], "y")])
    sch = lw.auto_schedule(func, attrs.evolve(AVX512, l1_bytes=256, l2_bytes=1024, l3_bytes=4096))
    assert lw.build(sch)(np.ones((17, 10), "int64")).shape == (17, 0)


def test_a_single_column_of_any_size_is_read_as_whole_vectors():
    sch = lw.auto_schedule(lw.ops.matmul("m", "n", "k"))
    facts = inspect_nests(sch.mod["main"], AVX2, {"n": 1})
    assert facts and not any(nest.gathers for nest in facts)
    kernel = lw.build(sch)
    for m, n, k in ((13, 1, 37), (1, 1, 9), (3, 19, 5), (9, 90, 70), (131, 67, 3000)):
        a, b, _ = arguments_for(lw.ops.matmul("m", "n", "k"), m=m, n=n, k=k)
        np.testing.assert_array_equal(kernel(a, b), a @ b)


@pytest.mark.parametrize(("length", "rows"), [(2560, 16), (2500, 32)])
def test_no_more_rows_advance_together_than_their_cache_sets_hold(length, rows):
    func = lw.parse(f"""
@T.prim_func
def main(Y: T.Buffer((1536, {length}), "float32")):
    for i, j in T.grid(1536, {length - 1}):
        Y[i, j + 1] = 0.9 * Y[i, j] + 0.1 * Y[i, j + 1]
""")
    loops = [stmt for stmt in walk(lw.auto_schedule(func, AVX512).mod["main"].body) if isinstance(stmt, For)]
    assert [int(loop.extent) for loop in loops if loop.kind.value == "vectorized"] == [rows]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_row_of_a_few_vectors_of_any_size_is_not_padded_to_a_wide_tile(dtype):
    func = lw.auto_schedule(lw.ops.matmul("m", "n", "k", dtype=dtype), AVX512).mod["main"]
    lanes = AVX512.lanes(dtype)

    def cycles(n):
        return sum(nest.cycles for nest in inspect_nests(func, AVX512, {"m": 2000, "n": n, "k": 300}))

    assert cycles(lanes + 1) < 0.7 * cycles(4 * lanes)


@pytest.mark.parametrize("target", [AVX2, AVX512], ids=["avx2", "avx512"])
@pytest.mark.parametrize("update", ["y[i] = T.exp(x[i])", "y[0] += x[i] * x[i]"], ids=["elementwise", "sum"])
def test_a_vector_of_symbolic_length_gets_threads_only_when_it_is_long(update, target):
    func = lw.auto_schedule(program("x[n]:float32 y[n]:float32", f"for i in range(n):\n    {update}"), target).mod[
        "main"
    ]
    short, long = (max(facts.tasks for facts in inspect_nests(func, target, {"n": n})) for n in (1000, 10**6))
    assert short == 1 and long >= 4 * target.cores


def test_an_update_across_symbolic_rows_keeps_its_accumulators_in_registers():
    func = program(
        "p[n, k]:float32 y[n, m]:float32", "for i, j, r in T.grid(n, m, k):\n    y[i, j] += p[i, r] * p[i, r]"
    )
    sch, sizes = lw.auto_schedule(func, AVX512), {"n": 300, "m": 400, "k": 64}
    hottest = max(inspect_nests(sch.mod["main"], AVX512, sizes), key=lambda facts: facts.cycles)
    assert not hottest.accumulators_in_memory
    p, y = arguments_for(func, **sizes)
    expected = y + (p * p).sum(1, keepdims=True)
    lw.build(sch)(p, y)
    np.testing.assert_array_equal(y, expected)


def test_the_norm_of_a_row_is_summed_once_for_all_its_pairs():
    p, q = te.placeholder((60, 32), name="p"), te.placeholder((80, 32), name="q")
    dots = total((60, 80), 32, lambda i, j, k: p[i, k] * q[j, k], "dots")
    norms = total((60, 80), 32, lambda i, j, k: p[i, k] * p[i, k], "norms")
    func = te.create_prim_func([p, q, te.compute((60, 80), lambda i, j: dots[i, j] / norms[i, j], "out")])
    sch = lw.auto_schedule(func, AVX2)
    assert sum(count for name, count in instances(sch).items() if name.startswith("norms")) < 2 * 60 * 32
    lw.verify(lw.auto_schedule(func))
