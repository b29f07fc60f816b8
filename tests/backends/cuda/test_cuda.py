"""Bound loops keep their serial meaning on the simulator, or the build says why not."""

import pickle

import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.cuda import pipeline as lower
from loopwright.backends.cuda.nodes import Barrier
from loopwright.ir.arith.conditions import compare
from loopwright.ir.arith.index import of_atom
from loopwright.ir.dtypes import BITS
from loopwright.ir.expr import MATH_FUNCTIONS
from loopwright.ir.stmt import For, If, Seq
from loopwright.ir.visit import replace_statements, walk
from support.gpu import GPU, assemble, barriers, bound, needs_ptxas, simulate, tiled_matmul
from support.kernels import LAYOUTS, numbers, program

BLOCKS, THREADS = bound(3, "blockIdx.x"), bound(8, "threadIdx.x")


def rows(body, *temporaries):
    """A program over X and Y of 3 x 8 elements, with `name: shape, scope` for each temporary."""
    lines = []
    for temporary in temporaries:
        name, _, rest = temporary.partition(": ")
        shape, _, scope = rest.rpartition(", ")
        lines.append(f"{name} = T.alloc_buffer({shape}, 'int32', scope='{scope}')")
    return program(["X: (3, 8), 'int32'", "Y: (3, 8), 'int32'"], "\n".join([*lines, body]), sizes="")


def reversal(scope):
    body = f"""for b in {BLOCKS}:
    for t in {THREADS}:
        S[t] = X[b, t]
    for u in {THREADS}:
        Y[b, u] = S[7 - u]"""
    return rows(body, f"S: (8,), {scope}")


@pytest.mark.parametrize("shape", [(16, 16, 24), (13, 17, 11)], ids=["exact", "ragged"])
def test_a_tiled_matmul_fetches_together_between_two_barriers(shape):
    func, sch = tiled_matmul(*shape)
    kernel = simulate(sch, func)
    assert barriers(kernel) == 2
    assert sorted((t.where, t.bytes) for t in kernel.temporaries) == [("local", 16), ("shared", 256), ("shared", 256)]
    assert not kernel.notes


def test_vectorized_fetches_become_vector_loads():
    ptx = lw.build(tiled_matmul()[1], "cuda").source("ptx")
    assert "ld.global.nc.v4" in ptx and "st.shared.v4" in ptx and ".local" not in ptx


def test_storage_align_pads_shared_rows():
    func, sch = tiled_matmul()
    sch.storage_align(sch.get_child_blocks(sch.get_block("root"))[0], 0, 0, 8, 1)
    assert sorted(t.bytes for t in simulate(sch, func).temporaries if t.where == "shared") == [256, 8 * 9 * 4]


def change_barrier(monkeypatch, number, change):
    place = lower.place_barriers

    def faulty(mapping, crossings):
        body = place(mapping, crossings)
        barrier = [stmt for stmt in walk(body) if isinstance(stmt, Barrier)][number]
        thread = next(stmt for stmt in walk(body) if isinstance(stmt, For) and stmt.thread == "threadIdx.x")
        return replace_statements(body, {barrier: change(barrier, thread.var)})

    monkeypatch.setattr(lower, "place_barriers", faulty)


@pytest.mark.parametrize("number", [0, 1], ids=["write after read", "read after write"])
def test_the_simulator_reports_the_race_when_a_barrier_is_removed(monkeypatch, number):
    change_barrier(monkeypatch, number, lambda barrier, thread: Seq(()))
    func, sch = tiled_matmul()
    with pytest.raises(lw.KernelError, match=r"a race on shared memory: thread \d+ of block .* of \w+_shared"):
        simulate(sch, func, target="cuda-sim")


def test_the_simulator_reports_a_divergent_barrier(monkeypatch):
    change_barrier(monkeypatch, 0, lambda barrier, thread: If(compare("<", of_atom(thread), 5), barrier))
    func, sch = tiled_matmul(terms=16)
    with pytest.raises(
        lw.KernelError, match=r"a divergent barrier: thread 5 .* barrier 2, while thread 0 .* barrier 1"
    ):
        simulate(sch, func, target="cuda-sim")


def test_the_simulator_reports_blocks_that_race(monkeypatch):
    monkeypatch.setattr(lower, "check_bindings", lambda program, independent: program)
    with pytest.raises(lw.KernelError, match=r"a race on device memory: .* block \(1, 0, 0\) and an earlier block"):
        simulate(rows(f"for b in {BLOCKS}:\n    Y[0, 0] = Y[0, 0] + X[b, 0]"), target="cuda-sim")


def test_the_simulator_reports_an_access_out_of_bounds(monkeypatch):
    monkeypatch.setattr(lower, "_SERIAL_PASSES", [run for run in lower._SERIAL_PASSES if run is not lower.check_bounds])
    with pytest.raises(lw.KernelError, match="element 24 of X, which is out of bounds"):
        lw.build(rows(f"for b in {BLOCKS}:\n    Y[b, 0] = X[b + 1, 0]"), "cuda-sim")(numbers((3, 8), "int32"))


@pytest.mark.parametrize("scope", ["shared", "local", "global"])
def test_what_threads_exchange_lies_in_shared_memory(scope):
    kernel = simulate(reversal(scope))
    assert [t.where for t in kernel.temporaries] == ["shared"] and barriers(kernel) == 1
    assert any("threads exchange" in note for note in kernel.notes) == (scope == "local")


@pytest.mark.parametrize(("stored", "loads"), [("R", 3), ("S", 4)], ids=["unchanged", "changed"])
def test_a_value_is_loaded_again_only_if_its_buffer_changed_between_barriers(stored, loads):
    body = f"""for b in {BLOCKS}:
    for t in {THREADS}:
        S[t] = X[b, t]
    for t in {THREADS}:
        Q[t] = S[0]
    for t in {THREADS}:
        {stored}[t] = Q[7 - t] + X[b, 7 - t]
    for t in {THREADS}:
        Y[b, t] = S[0] * {stored}[7 - t]"""
    func = rows(body, *(f"{name}: (8,), shared" for name in {"S": 0, "Q": 0, stored: 0}))
    simulate(func)
    assert lw.build(func, "cuda").source("ptx").count("ld.shared") == loads


def test_what_each_thread_keeps_to_itself_needs_no_barrier():
    body = f"""for b in {BLOCKS}:
    for t in {THREADS}:
        S[t] = X[b, t]
    for u in {THREADS}:
        Y[b, u] = S[u]"""
    kernel = simulate(rows(body, "S: (8,), local"))
    assert [(t.where, t.bytes) for t in kernel.temporaries] == [("local", 4)] and barriers(kernel) == 0


CASES = {
    "an update outside the thread loop runs once": f"""for b in {BLOCKS}:
    Y[b, 0] = Y[b, 0] + 1
    for t in {THREADS}:
        Y[b, t] = Y[b, t] * X[b, t]""",
    "a serial loop carries values between threads": f"""for b in {BLOCKS}:
    for step in range(3):
        for t in {THREADS}:
            S[0, t] = Y[b, t] + X[b, t]
        for u in {THREADS}:
            Y[b, u] = S[0, (u + 1) % 8]""",
    "a condition that differs between threads holds a barrier": f"""for r in {bound(3, "threadIdx.y")}:
    if r != 1:
        for t in {THREADS}:
            S[r, t] = X[r, t]
        for u in {THREADS}:
            Y[r, u] = S[r, 7 - u]
    else:
        Y[r, 0] = 5""",
    "a loop whose extent differs between threads holds a barrier": f"""for r in {bound(3, "threadIdx.y")}:
    for step in range(r + 1):
        for t in {THREADS}:
            S[r, t] = Y[r, t] + step
        for u in {THREADS}:
            Y[r, u] = S[r, 7 - u]""",
    "a loop whose start differs between threads holds a barrier": f"""for r in {bound(3, "threadIdx.y")}:
    for step in range(r, 3):
        for t in {THREADS}:
            S[r, t] = Y[r, t] + step
        for u in {THREADS}:
            Y[r, u] = S[r, 7 - u]""",
    "a condition on data that a thread then changes": f"""for b in {BLOCKS}:
    if Y[b, 0] > 0:
        for t in {THREADS}:
            Y[b, t] = -X[b, t] * X[b, t]""",
    "an inner loop on the same axis that each thread needs whole": f"""for t in {THREADS}:
    for u in {THREADS}:
        L[u] = X[0, u] * t
    Y[0, t] = L[7 - t]""",
    "a shared buffer that the threads would fill differently": f"""for t in {THREADS}:
    for i in range(8):
        S[0, i] = X[0, i] * t
    Y[0, t] = S[0, 7 - t]""",
    "a shared buffer that every thread would update alike": f"""for t in {THREADS}:
    S[0, 0] = 0
    for u in {THREADS}:
        S[1, u] = X[0, u]
    for i in range(8):
        S[0, 0] = S[0, 0] + S[1, i]
    Y[0, t] = S[0, 0] + S[1, 7 - t]""",
    "a thread loop whose bounds depend on the block": f"""for b in {BLOCKS}:
    for t in T.thread_binding(b, 2 * b + 2, thread="threadIdx.x"):
        Y[b, t] = X[b, t]""",
    "a temporary that is read before it is written": f"""for b in {BLOCKS}:
    for t in {THREADS}:
        S[b, t] = S[b, t] + X[b, t]
        Y[b, t] = S[b, t]""",
    "a statement without loops between two launches": f"""for t in {THREADS}:
    S[0, t] = X[0, t]
S[0, 0] = S[0, 1] + S[0, 2]
for u in {THREADS}:
    Y[1, u] = S[0, 0]""",
}


@pytest.mark.parametrize("body", CASES.values(), ids=CASES)
def test_the_serial_meaning_is_kept(body):
    simulate(rows(body, "S: (3, 8), shared", "L: (8,), local"))


REFUSALS = {
    "no loop bound to blockIdx or threadIdx. Bind one": "for b in range(3):\n    Y[b, 0] = 1",
    r"2048 threads per block \(256 on threadIdx.x x 8 on threadIdx.y\).* Split": (
        f"for r in {bound(8, 'threadIdx.y')}:\n    for t in {bound(256, 'threadIdx.x')}:\n"
        "        if t < 3:\n            Y[t, r] = 1"
    ),
    "70000 iterations on blockIdx.y": f"for b in {bound(70000, 'blockIdx.y')}:\n    if b < 3:\n        Y[b, 0] = 1",
    "threadIdx.x differ in extent: t has 8, and u has 4. Split both": f"""for b in {BLOCKS}:
    for t in {THREADS}:
        Y[b, t] = 1
    for u in {bound(4, "threadIdx.x")}:
        X[b, u] = 2""",
    r"needs 65536 bytes of shared memory \(S: 65536\).* smaller tiles": f"""for t in {THREADS}:
    for i in range(16384):
        S[i] = i
    Y[0, t] = S[X[0, t] % 16384]""",
    "different blocks may touch one element of Y": f"""for step in range(2):
    for b in {BLOCKS}:
        Y[(b + step) % 3, 0] = b""",
    "loop b cannot be bound to blockIdx.x: .* Make it serial": f"for b in {BLOCKS}:\n    Y[0, 0] = Y[0, 0] + X[b, 0]",
    "must wait for each other inside": f"""for r in {bound(3, "threadIdx.y")}:
    if X[r, 0] > 0:
        for t in {THREADS}:
            Y[r, t] = t
        for u in {THREADS}:
            X[r, u] = Y[r, 7 - u]""",
}


@pytest.mark.parametrize("target", ["cuda", "cuda-sim"])
@pytest.mark.parametrize(("message", "body"), REFUSALS.items(), ids=range(len(REFUSALS)))
def test_what_cannot_launch_is_refused_with_a_way_out(message, body, target):
    with pytest.raises(lw.BuildError, match=message):
        lw.build(rows(body, "S: (16384,), shared"), target)


def fold(update, dtype="int32", shape="(3, 40)", init="R[i] = 1"):
    body = f"""for i0, k0 in T.grid(*SHAPE):
    with T.sblock("R"):
        i, k = T.axis.remap("SR", [i0, k0])
        with T.init():
            {init}
        {update}""".replace("*SHAPE", shape[1:-1])
    outputs = [f"{name}: ({shape[1]},), '{kind}'" for name, kind in (("R", dtype), ("K", "int32"))]
    return program([f"X: {shape}, '{dtype}'", *outputs], body, sizes="n m" if "n" in shape else "")


ARGMAX = """better: T.bool = X[i, k] > R[i] or (X[i, k] == R[i] and k < K[i])
        K[i] = T.Select(better, k, K[i])
        R[i] = T.Select(better, X[i, k], R[i])"""
FOLDS = {
    "sum": ("R[i] = R[i] + X[i, k]", "float32"),
    "difference": ("R[i] = R[i] - X[i, k]", "int8"),
    "product": ("R[i] = R[i] * (X[i, k] * 2 + 1)", "int64"),
    "maximum": ("R[i] = T.max(R[i], X[i, k])", "float16"),
    "minimum": ("R[i] = T.min(X[i, k], R[i])", "float64"),
    "xor": ("R[i] = R[i] ^ X[i, k]", "uint16"),
    "and": ("R[i] = R[i] and X[i, k]", "bool"),
    "pair": ("R[i] = R[i] + X[i, k]\n        K[i] = T.max(K[i], X[i, k] * k)", "int32"),
    "argmax": (ARGMAX, "int32"),
}


def across_threads(func, factors):
    sch = lw.Schedule(func)
    i, k = sch.get_loops(sch.get_block("R"))
    sch.bind(i, "blockIdx.x")
    for loop, axis in zip(sch.split(k, [None, *factors])[1:], "xy", strict=False):
        sch.bind(loop, f"threadIdx.{axis}")
    return sch


@pytest.mark.parametrize(("update", "dtype"), FOLDS.values(), ids=FOLDS)
def test_every_kind_of_reduction_crosses_threads(update, dtype):
    func = fold(update, dtype, init=f"R[i] = T.{dtype}(1)")
    kernel = simulate(across_threads(func, [18]), func)
    assert barriers(kernel) >= 2 and not kernel.notes


@pytest.mark.parametrize("factors", [[1024], [3, 5]], ids=str)
def test_a_reduction_crosses_any_threads(factors):
    func = fold(ARGMAX)
    assert not simulate(across_threads(func, factors), func).notes


@pytest.mark.parametrize("factors", [[18], [3, 5]], ids=str)
def test_a_selection_that_skips_nan_also_skips_a_threads_first_term(factors):
    func = fold(ARGMAX, "float32", init="R[i] = T.float32(-1); K[i] = -1")
    x = np.random.default_rng(0).random((3, 40), "float32")
    x[0, 0], x[1, :20], x[2] = np.nan, np.nan, np.nan
    kernel = simulate(across_threads(func, factors), func)
    assert kernel(x)[1].tolist() == [*np.nanargmax(x[:2], 1), -1]


def test_a_reduction_whose_inner_bounds_depend_on_the_thread_runs_serially():
    body = f"""for t in {THREADS}:
    for i in range(t // 3):
        with T.sblock("Y"):
            row = T.axis.spatial(3, i)
            k = T.axis.reduce(8, t)
            Y[row, 0] = Y[row, 0] + X[row, k]"""
    assert "runs serially" in simulate(rows(body)).notes[0]


def test_a_reduction_crosses_threads_under_a_loop_that_fuses_results_and_terms():
    func = fold(FOLDS["sum"][0])
    sch = lw.Schedule(func)
    i, k = sch.get_loops(sch.get_block("R"))
    outer, inner = sch.split(k, [None, 3])
    sch.bind(inner, "threadIdx.x")
    sch.fuse(i, outer)
    assert not simulate(sch, func).notes


def test_an_empty_loop_around_a_reduction_across_threads_still_runs_the_init():
    body = """for i0, k0 in T.grid(0, 1):
    with T.sblock("Y"):
        i, k = T.axis.remap("RR", [i0, k0])
        with T.init():
            Y[0, 0] = 77
        Y[0, 0] = Y[0, 0] - X[i, k]"""
    sch = lw.Schedule(func := rows(body))
    sch.cache_read("Y", 0, "local")
    sch.bind(sch.split(sch.get_loops(sch.get_block("Y"))[1], [None, 2])[1], "threadIdx.x")
    sch.bind(sch.get_loops(sch.get_block("X_local"))[0], "blockIdx.x")
    simulate(sch, func)


def test_sizes_are_symbolic_and_checked_at_the_launch():
    func = fold(FOLDS["sum"][0], shape="(n, m)")
    sch = lw.Schedule(func)
    for loop, axis in zip(sch.get_loops(sch.get_block("R")), ("blockIdx.x", "threadIdx.x"), strict=True):
        sch.bind(loop, axis)
    for n, m in [(3, 300), (2, 1), (4, 0), (0, 5)]:
        kernel = simulate(sch, func, [numbers(shape, "int32") for shape in ((n, m), n, n)])
    with pytest.raises(lw.KernelError, match="cannot be launched for these sizes: it has 1025 threads"):
        kernel(*(numbers(shape, "int32") for shape in ((1, 1025), 1, 1)))


def test_a_failed_check_is_an_error_and_leaves_no_thread_waiting():
    body = f"""for b in {BLOCKS}:
    for t in {THREADS}:
        S[t] = X[b, X[b, t]]
    for u in {THREADS}:
        Y[b, u] = S[7 - u]"""
    func, inside = rows(body, "S: (8,), shared"), numbers((3, 8), "int32") % 8
    kernel = simulate(func, arguments=[inside, inside])
    with pytest.raises(lw.KernelError, match="reads X out of bounds"):
        kernel(inside + 1000 * (inside == inside.max()).astype("int32"))


def elementwise(names, dtype):
    calls = (f"Y[{row}, i] = T.{name}({', '.join(['A[i]', 'B[i]'][: MATH_FUNCTIONS[name]])})" for row, name in names)
    parameters = [f"A: (n,), '{dtype}'", f"B: (n,), '{dtype}'", f"Y: ({len(names)}, n), '{dtype}'"]
    return program(parameters, f"for i in {bound('n', 'blockIdx.x')}:\n    " + "\n    ".join(calls), sizes="n")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_huge_angles_and_remainders_need_no_c_library(dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    exponents = rng.integers(limits.minexp - 10, limits.maxexp, (2, 3000))
    a, b = np.ldexp(rng.uniform(-1, 1, (2, 3000)), exponents).astype(dtype)
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, limits.max, 1.0]
    a[:49], b[:49] = np.repeat(special, 7), np.tile(special, 7)
    a[49] = 6381956970095103 * 2.0**797 if dtype == "float64" else 16367173 * 2.0**72  # The nearest to a quarter turn.
    got = lw.build(elementwise(list(enumerate(["fmod", "sin", "cos", "tan"])), dtype), GPU)(a, b)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(got[0], np.fmod(a, b))
        for row, function in enumerate((np.sin, np.cos, np.tan), 1):  # 4 ULP is what every math function promises.
            exact = function(a.astype(np.longdouble)).astype(dtype)
            np.testing.assert_allclose(got[row], exact, rtol=4 * limits.eps, atol=4 * limits.smallest_subnormal)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_min_and_max_keep_nan_and_order_the_zeros(dtype):
    special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, np.finfo(dtype).smallest_subnormal, -1.0], dtype)
    a, b = np.repeat(special, 7), np.tile(special, 7)
    body = f"for i in {bound(49, 'threadIdx.x')}:\n    Y[0, i] = T.min(A[i], B[i])\n    Y[1, i] = T.max(A[i], B[i])"
    func = program([f"A: (49,), '{dtype}'", f"B: (49,), '{dtype}'", f"Y: (2, 49), '{dtype}'"], body, sizes="")
    got, is_number = lw.build(func, GPU)(a, b), ~np.isnan(a) & ~np.isnan(b)
    np.testing.assert_array_equal(got, [np.minimum(a, b), np.maximum(a, b)])
    signs = np.array([np.signbit(a) | np.signbit(b), np.signbit(a) & np.signbit(b)])
    np.testing.assert_array_equal(np.signbit(got)[:, is_number], signs[:, is_number])


@pytest.mark.parametrize("name", ["min", "max"])
@pytest.mark.parametrize(
    ("bits", "architecture", "expected"),
    [(32, 75, "{}.f32 setp.nan.f32 selp.f32"), (32, 80, "{}.NaN.f32"), (64, 90, "{}.f64 setp.nan.f64 selp.f64")],
)
def test_min_and_max_take_the_fewest_instructions(name, bits, architecture, expected):
    body = f"for i in {THREADS}:\n    A[i] = T.{name}(A[i], B[i])"
    func = program([f"A: (8,), 'float{bits}'", f"B: (8,), 'float{bits}'"], body, sizes="")
    words = lw.build(func, f"cuda -arch=sm_{architecture}").source("ptx").split()
    assert sorted(word for word in words if word.endswith(f".f{bits}")) == sorted(expected.format(name).split())


@needs_ptxas
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_ptxas_assembles_every_math_function(dtype, tmp_path):
    kernel = lw.build(elementwise(list(enumerate(MATH_FUNCTIONS)), dtype), "cuda")
    assert ".extern" not in kernel.source("ptx") and "approx" not in kernel.source("ptx")
    assemble(kernel, tmp_path)


@needs_ptxas
@pytest.mark.parametrize("target", ["cuda", "cuda -arch=sm_90"])
def test_ptxas_assembles_tiles_and_reductions(target, tmp_path):
    assert "512 bytes smem" in assemble(lw.build(tiled_matmul()[1], target), tmp_path)
    assert "1 barriers" in assemble(lw.build(across_threads(fold(ARGMAX), [18]), target), tmp_path)


@needs_ptxas
@pytest.mark.parametrize("dtype", BITS)
def test_ptxas_assembles_every_operator_and_cast(dtype, tmp_path):
    kind = "f" if "float" in dtype else dtype[0]
    operators = ["==", "<"] + ["&", "|", "^"] * (kind != "f") + ["+", "-", "*", "//", "%"] * (dtype != "bool")
    operators += {"f": ["/"], "b": []}.get(kind, ["<<", ">>"])
    values = [f"A[i] {op} A[i // n]" for op in operators] + ["T.max(A[i], A[0])", "T.min(A[i], A[0])"]
    values += [f"T.Cast('{other}', A[i])" for other in BITS]
    values += ["T.popcount(A[i])", "T.clz(A[i])", "T.ctz(A[i])", "A[i] ** A[0]"] * ("int" in dtype)
    values += [f"T.reinterpret('{other}', A[i])" for other in BITS if BITS[other] == BITS[dtype]]
    body = "".join(f"\n    Y[i, {at}] = T.Cast('{dtype}', {value})" for at, value in enumerate(values))
    parameters = [f"A: (n,), '{dtype}'", f"Y: (n, {len(values)}), '{dtype}'"]
    assemble(lw.build(program(parameters, f"for i in {bound('n', 'blockIdx.x')}:{body}", "n"), "cuda"), tmp_path)


def test_a_division_by_a_size_in_a_loop_needs_no_library():
    body = f"for t in {THREADS}:\n    for i in range(n * m):\n        Y[t, i // m, i % m] = i % m"
    func = program(["Y: (8, n, m), 'int32'"], body)
    assert "mul.hi.u64" in simulate(func, arguments=[numbers((8, 3, 5), "int32")]).source("ptx")


def test_a_gpu_kernel_is_called_like_any_other():
    kernel, x = pickle.loads(pickle.dumps(lw.build(reversal("shared"), "cuda-sim"))), numbers((3, 8), "int32")
    assert isinstance(kernel, lw.Kernel) and repr(kernel) == '<Kernel main(X, Y) for "cuda-sim">'
    for layout in LAYOUTS.values():
        kernel(Y=(y := layout(x * 0)), X=layout(x))
        np.testing.assert_array_equal(y, x[:, ::-1])
    assert kernel.benchmark(x, seconds=0).best > 0
    with pytest.raises(lw.ArgumentError, match="expected an array of int32"):
        kernel(x.astype("float32"))
    with pytest.raises(lw.BuildError, match="only a kernel for a CPU exports"):
        kernel.export("kernel.so")
    with pytest.raises(lw.BuildError, match="-arch= with one of sm_75"):
        lw.build(reversal("shared"), "cuda -arch=sm_10")


def test_a_module_has_a_kernel_for_each_function():
    kernel = lw.build(lw.IRModule({"first": reversal("shared"), "second": reversal("local")}), "cuda-sim")
    x = numbers((3, 8), "int32")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(kernel))["second"](x), x[:, ::-1])
    for use in (lambda: kernel(x), lambda: kernel.source("ptx"), lambda: kernel.notes):
        with pytest.raises(lw.ArgumentError, match="so choose one"):
            use()
