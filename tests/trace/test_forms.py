"""TVM's JSON and Python forms, in the spellings of each release, and edits of a trace."""

import json
import re

import pytest

import loopwright as lw
from support.traces import dense, everything, replayed, scheduled, start

JSON = [
    [
        ["GetSBlock", [], ["C", "main"], ["b0"]],
        ["GetLoops", ["b0"], [], ["l1", "l2", "l3"]],
        ["SamplePerfectTile", ["l1"], [2, 16], ["v4", "v5"]],
        ["Split", ["l1", "None", "v5"], [True, False], ["l6", "l7"]],
        ["Fuse", ["l7", "l2"], [True], ["l8"]],
        ["CacheRead", ["b0", []], [1, "local"], ["b9"]],
        ["ComputeAt", ["b9", "l6"], [False, -1], []],
        ["Annotate", ["b0", '"SSRSRS"'], ["structure"], []],
        ["GetConsumers", ["b0"], [], ["b10"]],
    ],
    [[2, [3, 8]]],
]
TEXT = """\
# from tvm import s_tir
def apply_trace(sch: s_tir.Schedule) -> None:
  b0 = sch.get_sblock(name="C", func_name="main")
  l1, l2, l3 = sch.get_loops(block=b0)
  v4, v5 = sch.sample_perfect_tile(loop=l1, n=2, max_innermost_factor=16, decision=[3, 8])
  l6, l7 = sch.split(loop=l1, factors=[None, v5], preserve_unit_iters=True, disable_predication=False)
  l8 = sch.fuse(l7, l2, preserve_unit_iters=True)
  b9 = sch.cache_read(block=b0, read_buffer_index=1, storage_scope="local")
  sch.compute_at(block=b9, loop=l6, preserve_unit_loops=False, index=-1)
  sch.annotate(block_or_loop=b0, ann_key="structure", ann_val="SSRSRS")
  b10, = sch.get_consumers(block=b0)"""
BODY = TEXT.split("\n", 2)[2]


def test_both_forms_are_written_as_tvm_reads_them():
    assert str(lw.Trace.from_json(JSON)) == TEXT
    assert json.dumps(replayed(lw.Trace.from_python(TEXT)).trace.as_json()) == json.dumps(JSON)
    assert lw.Trace.from_python(str(lw.Trace())).as_json() == [[], []]


def test_every_sort_of_argument_survives_both_forms():
    sch = scheduled()
    assert "factors=[None, v8 * 2]" in str(sch.trace)
    for trace in (lw.Trace.from_json(json.dumps(sch.trace.as_json())), lw.Trace.from_python(str(sch.trace))):
        assert repr(everything(replayed(trace))) == repr(everything(sch))


def test_integer_flags_null_and_any_names():
    text = json.dumps(JSON).replace("true", "1").replace("false", "0").replace('"None"', "null")
    assert lw.Trace.from_json(text.replace('"v4"', '"_"').replace("l6", "outer-loop")).as_json() == JSON


def old_json(release):
    rows = json.loads(json.dumps(JSON[0]).replace("GetSBlock", "GetBlock"))
    rows[3][2] = [1] if release >= 9 else []
    if release <= 9:
        rows[5][1], rows[6][2] = ["b0"], [0]
    if release == 8:
        rows[4][2], rows[5][2] = [], [2, "local"]
    return lw.Trace.from_json([rows, JSON[1]])


def old_text(release):
    text = TEXT.replace("s_tir", "tir").replace("get_sblock", "get_block").replace(", disable_predication=False", "")
    if release <= 9:
        text = text.split("\n", 2)[2].replace("  ", "").replace(", index=-1", "")
    if release == 8:
        text = text.replace(", preserve_unit_iters=True", "").replace("index=1", "index=2")
    return lw.Trace.from_python(text)


@pytest.mark.parametrize("read", [old_json, old_text])
@pytest.mark.parametrize("release", [8, 9, 16])
def test_older_releases(read, release):
    assert replayed(read(release)).trace.as_json() == JSON


def test_read_indices_of_release_8_are_not_written_as_if_they_were_current():
    with pytest.raises(lw.TraceError, match=r"TVM 0.8"):
        old_json(8).as_json()
    assert replayed(lw.Trace.from_python(str(old_json(8)))).trace.as_json() == JSON


@pytest.mark.parametrize(
    "text",
    [
        BODY,
        BODY.replace("  ", ""),
        "import tvm\n" + BODY,
        TEXT.replace("  ", "\t", 3),
        TEXT.replace("apply_trace(sch", "my_schedule(s").replace("sch.", "s.") + "\n  s.show()\n  return s",
        f"import tvm\nTILE = 2\n{TEXT.replace('n=2', 'n=TILE')}\n\nsch = Schedule(f)\napply_trace(sch)\nsch.show()",
        "s = lw.Schedule(f)\n" + BODY.replace("  ", "").replace("sch.", "s.") + "\nprint('a,b'.split(','), s.trace)",
    ],
    ids=["no def", "flat", "import", "mixed tabs", "own names", "script", "top level"],
)
def test_text_as_people_keep_it(text):
    assert lw.Trace.from_python(text).as_json() == JSON


def test_hand_written_text_matches_running_it():
    text = """
i, j, k = sch.get_loops("C")
tiles = sch.split(j, sch.sample_perfect_tile(j, n=2, decision=[4, 8]))
sch.reorder(k, *tiles)
sch.vectorize(tiles[-1])
sch.split(i, [None, 2 * 3])
sch.cache_read(sch.get_block("C"), 1, "local", ["C"])
"""
    sch = lw.Schedule(dense(), seed=1)
    exec(text, {"sch": sch})
    assert everything(replayed(lw.Trace.from_python(text))) == everything(sch)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sch.paralel(i)", "line 2, step 3: unknown instruction 'paralel'; did you mean 'parallel'"),
        ("sch.parallel(x)", "line 2, step 3: 'x' is used before"),
        ("sch.parallel(i", "line 2, column 13: not valid Python"),
        ("for x in (i, j): sch.parallel(x)", "statement of its own"),
        ("sch.split(i, [None, open('made', 'w').write('x')])", "is code, and the text is not run"),
        ("n = 4; n += 1; sch.split(i, [None, n])", "'n' is used before"),
        ("loops = sch.get_loops('C')", "name each result"),
        ("a, b = sch.fuse(i, j)", "no list to unpack"),
        ("sch.undo()", "unknown instruction 'undo'"),
        ("sch.parallel(" + "-" * 100_000 + "1)", "nested too deeply"),
        ("x = [1, 1]\n" + "x = [x, x]\n" * 99 + "sch.annotate(i, 'k', x)", "step 3"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_text(line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(lw.TraceError, match=re.escape(message)):
        lw.Trace.from_python(f"i, j, k = sch.get_loops('C')\n{line}")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["Splat", [], [], []], "unknown instruction 'Splat'; did you mean 'Split'"),
        (["Parallel", ["l1"], []], "must be [kind, inputs, attrs, outputs]"),
        (["Parallel", ["l9"], [], []], "'l9' is used before"),
        (["Parallel", ["b0"], [], []], "must be a loop handle"),
        (["Parallel", [], [], []], "lack `loop`"),
        (["Parallel", ["l1"], [1], []], "at most 0 attrs"),
        (["Fuse", ["l1"], [1], ["a", "b"]], "has 1 outputs, not 2"),
        (["Split", ["l1", "None", "2 ** 3"], [], []], "may hold only names"),
    ],
)
def test_bad_instructions(row, message):
    with pytest.raises(lw.TraceError, match=r"step 3 \(instruction at index 2\): .*" + re.escape(message)):
        lw.Trace.from_json([[*JSON[0][:2], row], []])


@pytest.mark.parametrize("decisions", [[[0, 1]], [[99, 1]], [[-1, 1]], [[2, "x"]], [[2, [3, 8]]] * 2, [3]])
def test_bad_decisions(decisions):
    with pytest.raises(lw.TraceError, match="the decision at index"):
        lw.Trace.from_json([JSON[0], decisions])


def test_too_many_instructions():
    with pytest.raises(lw.TraceError, match="limit of 100000"):
        lw.Trace.from_json([[["EnterPostproc", [], [], []]] * 100_001, []])
    with pytest.raises(lw.TraceError, match="limit of 100000"):
        lw.Trace.from_python("sch.enter_postproc()\n" * 100_001)
    with pytest.raises(lw.TraceError, match="limit of 1000000"):
        lw.Trace.from_python("1," * 1_000_001)


def test_a_look_up_with_no_function_is_written_with_main():
    assert lw.Trace.from_python("sch.get_block('C')").as_json()[0] == JSON[0][:1]


def test_a_failed_replay_names_the_step_and_leaves_the_schedule_alone():
    sch, _, _, _ = start(m=25)
    before = everything(sch)
    with pytest.raises(
        lw.TraceError, match=r"step 3, sample_perfect_tile\(loop=i, n=2, decision=.*, was refused"
    ) as caught:
        lw.Trace.from_json(JSON).apply_to_schedule(sch)
    assert caught.value.step == 3 and everything(sch) == before
    with pytest.raises(lw.TraceError, match=r"step 2.*gives 3 loops on this program, but the trace expects 2"):
        lw.Trace.from_python("i, j = sch.get_loops('C')").apply_to_schedule(sch)


def test_a_decision_provider_overrides_decisions():
    seen = []

    def provider(inst, inputs, attrs, decision):
        seen.append((inst.kind.name, repr(inputs), attrs, decision))
        return [2, 12]

    sch = replayed(lw.Trace.from_json(JSON), decision_provider=provider)
    assert seen == [("SamplePerfectTile", '[<loop i: 24, in "C">]', [2, 16], [3, 8])]
    assert list(sch.trace.decisions.values()) == [[2, 12]]


def test_edits_leave_the_original():
    trace = lw.Trace.from_json(JSON)
    assert trace.with_decision(trace.insts[2], [2, 12]).as_json() == [JSON[0], [[2, [2, 12]]]]
    assert trace.with_decision(3, None).decisions == {}
    assert trace.simplified().as_json() == [JSON[0][:-1], JSON[1]]
    assert trace.until(3).simplified().insts == []
    assert trace.as_json() == JSON
    with pytest.raises(lw.TraceError, match="samples nothing"):
        trace.with_decision(1, 0)
    with pytest.raises(lw.TraceError, match="no earlier step makes"):
        lw.Trace(trace.insts[1:])


def test_remove_postproc_cuts_at_the_marker():
    trace = scheduled().trace
    cut = trace.until(11).as_json()
    assert trace.insts[11].kind.name == "EnterPostproc"
    assert trace.as_json(remove_postproc=True) == trace.simplified(True).as_json() == cut
    assert replayed(trace, remove_postproc=True).trace.as_json() == cut
