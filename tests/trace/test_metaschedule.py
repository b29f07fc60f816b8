"""MetaSchedule's databases, and the requests that its traces leave on the root block."""

import base64
import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.ir.stmt import For
from loopwright.ir.visit import walk
from support.gpu import GPU
from support.traces import dense, replayed, start

ARGUMENTS = [["TENSOR", "int32", shape] for shape in ([24, 16], [16, 32], [24, 32])]


def workload(*blocks):
    nodes = [{"type": "None"}]
    for name in blocks:
        nodes += [{"type": "ffi.String", "data": name}, {"type": "s_tir.SBlock", "data": {"name_hint": len(nodes)}}]
    graph = json.dumps({"root_index": 0, "nodes": nodes}).encode()
    return json.dumps(["0", base64.b64encode(len(graph).to_bytes(8, "little") + graph).decode()])


def record(width, times, index=0, arguments=ARGUMENTS, note="plain"):
    sch, _, j, _ = start()
    sch.split(j, [None, width])
    sch.annotate("C", "note", note)
    return json.dumps([index, [sch.trace.as_json(), times, {"kind": "llvm"}, arguments]], ensure_ascii=False)


def database(folder, records):
    workloads = [workload("root", "C", "relu"), workload("root", "C", "gelu")]
    (folder / "database_workload.json").write_text("\n".join(workloads))
    (folder / "database_tuning_record.json").write_text("\n".join(records), "utf-8")
    return folder


def width(trace):
    return trace.insts[2].arguments["factors"][1]


def test_the_best_record_is_the_fastest_real_measurement_of_this_program(tmp_path):
    records = [
        record(2, [0.5]),
        record(3, [0.1, 0.9, 0.9]),
        record(4, [0.3, 0.3], note="é").replace("é", "\\xc3\\xa9"),
        record(5, [1e10]),
        record(6, None),
        record(7, [0.01], index=1),
        record(8, [0.01], arguments=ARGUMENTS[:2]),
    ]
    found = lw.MetaScheduleDatabase(database(tmp_path, records))
    assert [each.line for each in found.ranked(dense())] == [3, 1, 2] and found.damaged == []
    best = found.best_trace(dense())
    assert (width(best), best.metadata["seconds"], best.insts[-1].inputs[1]) == (4, 0.3, "é")
    for path in (tmp_path, tmp_path / "database_tuning_record.json"):
        assert width(lw.replay(path, dense()).trace) == 4
    with pytest.raises(lw.TraceError, match="none of its 7 records"):
        found.best_trace(dense(25))
    with pytest.raises(lw.TraceError, match="program is needed"):
        lw.replay(tmp_path)


def test_damaged_lines_are_skipped_and_reported(tmp_path):
    unfit = record(5, [0.1]).replace('"None", 5', "2, 5")
    lines = [record(2, [0.1])[:90], "", "[0, 1]", record(3, [0.1]).replace("Split", "Spilt"), record(4, [0.2]), unfit]
    with pytest.warns(UserWarning, match="skipped 3 damaged"):
        found = lw.MetaScheduleDatabase(database(tmp_path, lines))
    assert [each.line for each in found.damaged] == [1, 3, 4] and "cut short" in found.damaged[0].cause
    with pytest.warns(UserWarning, match="passed over 1 faster record.*line 6"):
        assert width(found.best_trace(dense())) == 4


def test_a_damaged_workload_costs_no_record(tmp_path):
    database(tmp_path, [record(4, [0.2])])
    (tmp_path / "database_workload.json").write_text(workload("root")[:30])
    with pytest.warns(UserWarning, match="database_workload.json, line 1"):
        assert width(lw.MetaScheduleDatabase(tmp_path).best_trace(dense())) == 4


def cut_trace():
    sch, i, j, k = start()
    j0, j1 = sch.split(j, [None, 8])
    sch.reorder(i, j0, k, j1)
    for key, value in {"parallel": 32, "vectorize": 64, "unroll_explicit": 16}.items():
        sch.annotate("root", f"meta_schedule.{key}", value)
    return sch.trace


def test_requests_are_carried_out_by_replay(tmp_path):
    (tmp_path / "cut.py").write_text(str(cut_trace()))
    sch = lw.replay(tmp_path / "cut.py", dense())
    loops = {name: [sch.get(loop) for loop in sch.get_loops(name)] for name in ("C_init", "C_update", "relu")}
    assert {name: [(int(loop.extent), loop.kind.value) for loop in nest] for name, nest in loops.items()} == {
        "C_init": [(96, "parallel"), (8, "vectorized")],
        "C_update": [(96, "parallel"), (16, "serial"), (8, "vectorized")],
        "relu": [(12, "parallel"), (64, "vectorized")],
    }
    assert loops["C_update"][0].annotations == {"pragma_auto_unroll_max_step": 16, "pragma_unroll_explicit": 1}
    assert "meta_schedule" not in sch.mod.script()
    assert sch.trace.as_json(remove_postproc=True) == cut_trace().as_json()


def test_requests_are_carried_out_by_build():
    kernel = lw.build(replayed(cut_trace()))
    assert "call i32 @lw_parallel_for" in kernel.source("ll")
    a, b = (np.random.default_rng(0).integers(-9, 9, shape, np.int32) for shape in ((24, 16), (16, 32)))
    np.testing.assert_array_equal(kernel(a, b), np.maximum(a @ b, 0))


def test_a_request_that_would_change_the_result_is_left_out(tmp_path):
    func = lw.parse("""
@T.prim_func
def main(A: T.Buffer((65,), "int32")):
    for i in range(64):
        with T.block("scan"):
            v = T.axis.spatial(64, i)
            A[v + 1] = A[v + 1] + A[v]
""")
    (tmp_path / "cut.py").write_text(str(lw.Trace(cut_trace().insts[4:])))
    assert lw.replay(tmp_path / "cut.py", func).mod["main"].script() == func.script()


REQUESTS = {"parallel": 4, "vectorize": 32, "unroll_explicit": 16, "unroll_implicit": 16}
SUBSETS = [keys for count in range(1, 5) for keys in itertools.combinations(REQUESTS, count)]


def built_with(requests, block="root"):
    sch = lw.Schedule(dense(3))
    for key, value in requests.items():
        sch.annotate(block, f"meta_schedule.{key}", value)
    kernel = lw.build(sch)
    a, b = (np.random.default_rng(0).integers(-9, 9, shape, np.int32) for shape in ((3, 16), (16, 32)))
    np.testing.assert_array_equal(kernel(a, b), np.maximum(a @ b, 0))
    return kernel.func.script()


@pytest.mark.parametrize("keys", SUBSETS, ids="+".join)
def test_any_subset_of_the_requests_builds(keys):
    text = built_with({key: REQUESTS[key] for key in keys})
    assert ("T.parallel" in text, "T.vectorized" in text) == ("parallel" in keys, "vectorize" in keys)
    assert ("pragma_auto_unroll" in text) == any("unroll" in key for key in keys)


@pytest.mark.parametrize("value", [0, -1, 1, True, 2**62, 2.5, "8", [4], None], ids=repr)
def test_a_request_with_an_odd_value_builds(value):
    assert "meta_schedule" not in built_with(dict.fromkeys(REQUESTS, value))
    assert "meta_schedule" not in built_with({"cooperative_fetch": value}, "relu")


def loops_of(sch):
    loops = (stmt for stmt in walk(sch.mod["main"].body) if isinstance(stmt, For))
    return [(int(loop.extent), loop.kind, loop.thread) for loop in loops if loop.extent != 1 or loop.thread]


GPU_TRACES = json.loads((Path(__file__).parent / "gpu_traces_from_tvm.json").read_text())


@pytest.mark.parametrize("case", GPU_TRACES, ids=lambda case: case["name"])
def test_requests_for_a_gpu_give_the_loops_that_tvm_gave(case, tmp_path):
    """TVM 0.27 sampled these from its design space for CUDA, and postprocessed them."""
    program, full = lw.parse(case["program"]), lw.Trace.from_json(case["trace"])
    full.apply_to_schedule(expected := lw.Schedule(program))
    (tmp_path / "cut.json").write_text(json.dumps(full.as_json(remove_postproc=True)))
    assert loops_of(lw.replay(tmp_path / "cut.json", program)) == loops_of(expected)
    full.apply_to_schedule(cut := lw.Schedule(program), remove_postproc=True)
    rng, inputs = np.random.default_rng(0), program["main"].params[:-1]
    arrays = [rng.integers(-3, 4, list(map(int, each.shape))).astype(each.dtype) for each in inputs]
    # The products are of small integers, and exact. The softmax adds 96 terms in another order.
    np.testing.assert_allclose(lw.build(cut, GPU)(*arrays), lw.build(program)(*arrays), rtol=1e-5)


@pytest.mark.parametrize("target", [GPU, "llvm"])
def test_a_fetch_is_shared_among_threads_along_two_axes(target):
    sch = lw.Schedule(lw.ops.matmul(4, 8, 6))
    i, j, _ = sch.get_loops("C")
    sch.bind(i, "threadIdx.y")
    sch.bind(j, "threadIdx.x")
    sch.compute_at(copy := sch.cache_read("C", 1, "shared"), j)
    sch.fuse(*sch.get_loops(copy)[2:])
    sch.annotate(copy, "meta_schedule.cooperative_fetch", 2)
    kernel = lw.build(sch, target)
    assert [(int(x.extent), x.thread) for x in walk(kernel.func.body) if isinstance(x, For)][2:6] == [
        (1, None), (4, "threadIdx.y"), (8, "threadIdx.x"), (2, None)
    ]  # fmt: skip
    a, b = np.arange(24, dtype="float32").reshape(4, 6), np.arange(48, dtype="float32").reshape(6, 8)
    np.testing.assert_array_equal(kernel(a, b), a @ b)


def linear():
    a, b, k = te.placeholder((16, 12), name="A"), te.placeholder((24, 12), name="B"), te.reduce_axis((0, 12), "k")
    return te.create_prim_func([a, b, te.compute((16, 24), lambda i, j: te.sum(a[i, k] * b[j, k], axis=k), name="C")])


def test_the_layout_free_buffers_of_a_database_become_constants():
    """TVM 0.27 wrote this database for `linear`, with the attribute layout_free_buffers = [1]."""
    sch = lw.replay(Path(__file__).parent / "layout_free_from_tvm", linear())
    assert [each.name for each in sch.mod["main"].constants] == ["B"]
    a, b = (np.random.default_rng(0).integers(-9, 9, (rows, 12)).astype("float32") for rows in (16, 24))
    kernel = lw.build(sch)
    frozen = kernel.freeze(B=b)
    assert [[each.name for each in x.temporaries].count("B_global") for x in (kernel, frozen)] == [1, 0]
    np.testing.assert_array_equal(frozen(a), a @ b.T)


@pytest.mark.parametrize(("listed", "names"), [([2], ["B"]), ([0, 3, 9, -1, "B"], []), ("2", []), (2, [])])
def test_the_inputs_among_layout_free_buffers_are_constants(listed, names):
    func = lw.parse(f"""
@T.prim_func
def main(s: T.int32, A: T.Buffer((4,), "int32"), B: T.Buffer((4,), "int32"), C: T.Buffer((4,), "int32")):
    T.func_attr({{"layout_free_buffers": {listed!r}}})
    for i in range(4):
        C[i] = A[i] * B[i] + s
""")
    assert [each.name for each in func.constants] == names
    assert [each.name for each in func.specialize(s=1).constants] == names
