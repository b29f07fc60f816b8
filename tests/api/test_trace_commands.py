"""The commands replay, convert, diff and explain."""

import json
from pathlib import Path

import pytest

import loopwright as lw
from loopwright.cli import main
from support.traces import dense, scheduled, start


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command beside dense.lwt and two programs. Gives what it printed, and its errors if it should fail."""
    monkeypatch.chdir(tmp_path)
    scheduled().save("dense.lwt", {"note": 1})
    Path("dense.tir").write_text(dense().script())
    Path("taller.tir").write_text(dense(30).script())

    def command(line, status=0):
        assert main(line.split()) == status
        output = capsys.readouterr()
        return output if status or "--adapt" in line else json.loads(output.out) if "--json" in line else output.out

    return command


def test_replay(run):
    assert run("replay dense.lwt").strip() == scheduled().mod["main"].script().strip()
    assert run("replay dense.lwt --until 0 --json")["text"] == dense().script()
    assert run("replay dense.lwt --until 4 --json")["text"] == scheduled().until(4).mod["main"].script()
    assert "define" in run("replay dense.lwt --emit ll") and ".text" in run("replay dense.lwt --emit asm")
    assert "no step 99" in run("replay dense.lwt --until 99", 1).err
    assert "cannot read" in run("replay missing.lwt", 1).err


def test_replay_on_another_shape(run):
    assert "step 3" in run("replay dense.lwt --program taller.tir", 1).err
    output = run("replay dense.lwt --program taller.tir --adapt --json")
    assert [(each["step"], each["old"], each["new"]) for each in json.loads(output.out)["adaptations"]] == [
        (3, [6, 4], [6, 5])
    ]
    assert "decision [6, 4] became [6, 5]" in output.err


def test_convert_through_every_form_loses_nothing(run):
    for line in ("dense.lwt a.json", "a.json b.py", "b.py c.lwt"):
        assert run(f"convert {line} --json")["has_program"]
    first, last = lw.Trace.load("dense.lwt"), lw.Trace.load("c.lwt")
    assert (last.as_json(), last.metadata, last.program.script()) == (
        first.as_json(),
        {"note": 1},
        first.program.script(),
    )


def test_convert_to_and_from_tvm(run):
    run("convert dense.lwt tvm.json --tvm")
    run("convert dense.lwt tvm.py --tvm")
    assert json.loads(Path("tvm.json").read_text("utf-8")) == scheduled().trace.as_json()
    assert Path("tvm.py").read_text("utf-8").strip() == str(scheduled().trace)
    assert ".json or .py" in run("convert dense.lwt tvm.lwt --tvm", 1).err
    run("convert tvm.py back.lwt --program dense.tir")
    assert run("diff back.lwt dense.lwt --exit-code") == run("diff tvm.json dense.lwt") == "no differences\n"


def test_diff_shows_only_what_differs(run):
    sch, i, j, _ = start()
    sch.split(i, [None, 4])
    sch.unroll(j)
    sch.save("old.lwt")
    sch.with_step(3, lambda s: (s.get_loops("relu"), s.split(i, [None, 4]))).save("new.lwt")
    steps = run("diff old.lwt new.lwt --json")["steps"]
    assert len(steps) == 2 and all(step.startswith("+") and "sch.get_" in step for step in steps)
    sch.with_step(4, lambda s: s.unroll(s.trace.insts[1].outputs[2])).save("new.lwt")
    result = run("diff old.lwt new.lwt --json")
    assert result["steps"] == ["-   4  sch.unroll(loop=l2)", "+   4  sch.unroll(loop=l3)"]
    assert any(line.startswith("+") and "T.unroll(16)" in line for line in result["program"])
    assert "Steps:" in run("diff old.lwt new.lwt --exit-code", 3).out


def test_explain(run):
    steps = run("explain dense.lwt --json")["steps"]
    assert [step["step"] for step in steps if step["changes"]] == [4, 6, 7, 9, 11, 13, 14, 16]
    assert (steps[2]["decision"], steps[3]["results"]) == ([6, 4], ["i_0", "i_1"])
    assert [line[0] + line[1:].strip() for line in steps[12]["changes"]] == [
        "-for i_0, j_0, k, i_1, j_1 in T.grid(6, 4, 16, 4, 8):",
        "+for i_0 in T.parallel(6):",
        "+for j_0, k, i_1, j_1 in T.grid(4, 16, 4, 8):",
    ]
    assert "step 4: split(loop=i, factors=[6, 4]) -> i_0, i_1\n-" in run("explain dense.lwt --until 4")
    failed = run("explain dense.lwt --program taller.tir", 1)
    assert "step 2: get_loops" in failed.out and "step 3" in failed.err


@pytest.mark.parametrize("name", ["replay", "convert", "diff", "explain"])
def test_help_has_an_example(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    assert f"example:\n  loopwright {name} " in capsys.readouterr().out
