"""Index maps in each form of a trace."""

import json
from pathlib import Path

import pytest

import loopwright as lw

#: Written by TVM 0.27 for a 6 x 7 by 7 x 10 matmul, with the steps of `steps` below.
FROM_TVM = json.loads((Path(__file__).parent / "layouts_from_tvm.json").read_text())


def steps(sch):
    width = sch.sample_categorical([2, 4], [0.5, 0.5], decision=1)
    block = sch.get_block("C")
    copy = sch.reindex_cache_read(block, 0, "global", lambda i, j, k: (k, i))
    sch.transform_block_layout(copy, lambda i, k: (k * 6 + i,))
    sch.transform_layout(block, ("write", 0), lambda i, j: (j // width, i, j % width), pad_value=float("-inf"))
    return sch


def replayed(trace):
    trace.apply_to_schedule(sch := lw.Schedule(lw.ops.matmul(6, 10, 7)))
    return sch


@pytest.fixture
def sch():
    return steps(lw.Schedule(lw.ops.matmul(6, 10, 7)))


def test_tvms_json_and_text_replay(sch):
    for trace in (lw.Trace.from_json(FROM_TVM["json"]), lw.Trace.from_python(FROM_TVM["text"])):
        assert replayed(trace).mod.script() == sch.mod.script()
    assert str(sch.trace).splitlines()[3:] == FROM_TVM["text"].splitlines()[3:]


@pytest.mark.parametrize("suffix", ["lwt", "json", "py"])
def test_our_files_hold_lambdas(sch, suffix, tmp_path):
    sch.save(path := tmp_path / f"trace.{suffix}")
    assert b"lambda i, j: (j // v0, i, j % v0,)" in path.read_bytes()
    assert lw.replay(path).mod.script() == sch.mod.script()


def test_a_map_follows_its_sampled_integer(sch):
    for trace in (sch.trace.simplified(), lw.Trace.from_json(sch.trace.as_json())):
        assert replayed(trace.with_decision(trace.insts[0], 0)).mod["main"].params[2].shape == (5, 6, 2)


def test_a_variadic_function_is_recorded_as_it_was_applied():
    sch, order = lw.Schedule(lw.ops.matmul(6, 10, 7)), [1, 0]
    factor = sch.sample_categorical([2], [1.0])
    sch.transform_layout("C", "A", lambda *x: [(factor + 1) * x[axis] for axis in order], pad_value=1)
    order.reverse()
    assert 'buffer=("read", 0), index_map=lambda x_0, x_1: ((v0 + 1) * x_1, (v0 + 1) * x_0,)' in str(sch.trace)
    assert replayed(lw.Trace.from_json(sch.trace.as_json())).mod.script() == sch.mod.script()
    with pytest.raises(lw.ScheduleError, match="cannot use a sampled integer"):
        sch.transform_block_layout("C", lambda *x: (x[0] * factor, *x[1:]))


def test_hand_written_text_converts_to_json():
    trace = lw.Trace.from_python('W = 4\nsch.transform_layout("C", "C", lambda i, j: (i, j // W, j % W), pad_value=-1)')
    assert replayed(lw.Trace.from_json(trace.as_json())).mod["main"].params[2].shape == (6, 3, 4)


@pytest.mark.parametrize("function", ["lambda i, j: open('made', 'w')", "lambda *i: i", "lambda i, j: [x for x in i]"])
def test_code_in_a_lambda_is_not_run(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(lw.TraceError, match=r"line 1.*index map is not valid"):
        lw.Trace.from_python(f'sch.transform_layout("C", "C", {function})')
    assert not list(tmp_path.iterdir())


def test_every_damage_to_a_graph_is_a_trace_error_or_another_map(sch):
    data = sch.trace.as_json()
    text, refused = data[0][-1][1][1], 0
    for node in range(len(json.loads(text)["nodes"])):
        for damage in (None, [], -1, 999, "x", {"span": 0, "ty": 1, "a": node, "b": node}):
            graph = json.loads(text)
            graph["nodes"][node]["data"] = damage
            data[0][-1][1][1] = json.dumps(graph)
            try:
                lw.Trace.from_json(data)
            except lw.TraceError:
                refused += 1
    assert refused > 50
