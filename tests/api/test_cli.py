"""The commands `demo`, `show`, `run` and `verify`, and how the command line fails."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright.cli import COMMANDS, demo_experiment, main
from loopwright.cli.demo import schedule_matmul

A, B = np.arange(35, dtype="float32").reshape(7, 5), np.ones((5, 19), "float32")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sch = schedule_matmul(7, 19, 5)
    sch.save("matmul.lwt")
    Path("steps.py").write_text(str(sch.trace))
    Path("matmul.tir").write_text(lw.ops.matmul(7, 19, 5).script(), encoding="utf-16")
    Path("symbolic.tir").write_text(lw.ops.matmul("m", "n", "k").script())
    Path("broken.tir").write_text(lw.ops.matmul(7, 19, 5).script().replace("* B[", "* D["))
    np.save("a.npy", np.asfortranarray(A))
    Path("empty.tir").touch()
    np.save("b.npy", B)
    np.savez("both.npz", B=B, A=A)
    np.save("objects.npy", np.array([{}]))
    Path("cut.npy").write_bytes(Path("a.npy").read_bytes()[:-9])


def output(capsys, line):
    assert main(line.split()) == 0
    return capsys.readouterr().out


def test_the_demos_experiment(capsys, monkeypatch):
    def wider_is_faster(candidate):
        return 1e-3 / sum(candidate.decisions.values(), 1)

    monkeypatch.setattr(demo_experiment, "tune", functools.partial(lw.tune, runner=wider_is_faster))
    monkeypatch.setattr(demo_experiment, "SEEDS", 3)
    guided, blind = json.loads(output(capsys, "demo --shape 5 5 5 --experiment --json"))["experiment"]
    assert guided["trials"] == demo_experiment.TRIALS and guided["fraction"] == 1 >= blind["fraction"]


def test_demo(capsys):
    assert "the speed of NumPy" in output(capsys, "demo --shape 13 70 9 --save demo.json")
    np.testing.assert_array_equal(lw.build(lw.replay("demo.json"))(*np.ones((1, 13, 9), "f"), np.ones((9, 70), "f")), 9)


@pytest.mark.parametrize("line", ["matmul.lwt", "steps.py --program matmul.tir", "steps.py --program matmul.lwt"])
def test_show_prints_a_program_that_parses(capsys, line):
    text = output(capsys, f"show {line}")
    assert "sch.parallel(" in text
    assert lw.parse(text).script() == lw.replay("matmul.lwt").mod.script()


@pytest.mark.parametrize(
    "line",
    ["matmul.lwt --input a.npy b.npy", "matmul.tir --input both.npz", "symbolic.tir --input a.npy --input b.npy"],
)
def test_run_writes_the_result(capsys, line):
    assert "match the interpreted reference" in output(capsys, f"run {line} --output c.npy")
    np.testing.assert_array_equal(np.load("c.npy"), A @ B)


def test_run_on_generated_inputs(capsys):
    result = json.loads(output(capsys, "run symbolic.tir --size m=3 --size n=4 --size k=5 --output c.npz --json"))
    assert result["float_operations"] == 2 * 3 * 4 * 5
    assert np.load("c.npz")["C"].shape == (3, 4)


def test_verify(capsys):
    assert json.loads(output(capsys, "verify matmul.lwt --json"))["checked"] == 2 * 7 * 19


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("show absent.lwt", "cannot read absent.lwt"),
        ("show empty.tir", "empty"),
        ("show broken.tir", "broken.tir: line 14, column"),
        ("verify steps.py", "--program"),
        ("verify matmul.lwt --target gpu9", "gpu9"),
        ("run matmul.lwt --input a.npy", "nothing for B"),
        ("run matmul.lwt --input b.npy a.npy", "parameter A"),
        ("run matmul.lwt --input objects.npy", "cannot read objects.npy"),
        ("run matmul.lwt --input cut.npy", "cannot read cut.npy"),
        ("run matmul.lwt --input steps.py", "not a .npy"),
        ("run matmul.lwt --output c.csv", "must end in"),
        ("run matmul.lwt --output absent/c.npy", "folder does not exist"),
    ],
)
def test_bad_input_gets_a_message(capsys, line, cause):
    assert main(line.split()) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_help_has_an_example(capsys, command):
    with pytest.raises(SystemExit):
        main([command.name, "--help"])
    assert f"example:\n  loopwright {command.name}" in capsys.readouterr().out


def test_as_a_module():
    done = subprocess.run([sys.executable, "-m", "loopwright", "show", "broken.tir"], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("loopwright: ParseError")


def test_importing_loads_no_heavy_library():
    later = {"llvmlite", "islpy", "rich", "msgpack", "loopwright.ir.text.statements.statement_parser"}
    code = f"import sys, loopwright; print(*{later} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


PROGRAM = lw.ops.matmul(7, 19, 5).script()
PASTED = {
    "fence": f"```python\n{PROGRAM}\n```\n",
    "open fence": f"``` py title=a\r\n{PROGRAM}",
    "closing fence": f"{PROGRAM}\n```",
    "tildes in a list": "1. Take\n   ~~~\n" + "".join(f"   {x}\n" for x in PROGRAM.split("\n")) + "   ~~~\n",
    "prose": f"[Here](x)'s one, before sch.split(i):\n\n```tir\n{PROGRAM}\n```\nThen\n```sh\n$ loopwright show it\n```",
    "glued fence": f"```python\n{PROGRAM.rstrip()}```",
    "output": f"```\nN = 4\n```\n```\n{PROGRAM}\n```\nIt prints\n```\nResult: 1 2 3\n```",
    "no-break spaces": PROGRAM.replace("    ", "\xa0 \xa0 "),
    "colour": PROGRAM.replace("def", "\x1b[1;34mdef\x1b[0m").replace("T.", "\x1b[36mT\x1b[0m."),
    "comment": f"# Next: sch.split(i, [None, 4])\n# def apply_trace(sch):\n{PROGRAM}  # sch.unroll(k)",
    "docstring": f'"""Try\n```\ndef apply_trace(sch):\n  sch.split(i)\n```\n"""\n{PROGRAM}',
    "no steps": f"{PROGRAM}\nsch = lw.Schedule(main)\nsch.show()",
}


@pytest.mark.parametrize("name", PASTED)
def test_a_pasted_or_commented_program_is_read_as_one(name, capsys):
    Path("pasted.tir").write_text(PASTED[name], newline="")
    assert lw.parse(PASTED[name]).script() == PROGRAM
    assert output(capsys, "show pasted.tir") == output(capsys, "show matmul.tir")
    assert output(capsys, "show steps.py --program pasted.tir") == output(capsys, "show matmul.lwt")


def test_an_error_in_a_pasted_program_keeps_its_line():
    with pytest.raises(lw.ParseError) as caught:
        lw.parse("Look:\n```\n@T.prim_func\ndef f(A: T.Buffer((1,))):\n    A[0] = nothing\n```")
    assert caught.value.line == 5


def test_steps_beside_a_program_are_not_dropped(capsys):
    Path("both.py").write_text(f"```\n{PROGRAM}\ns = Schedule(main)\ni, j, k = s.get_loops('C')\ns.unroll(k)\n```")
    assert "T.unroll(5)" in output(capsys, "show both.py")
    Path("both.py").write_text(f"{PROGRAM}\nsch = Schedule(main)\ntile(sch)")
    assert main(["show", "both.py"]) != 0 and "may schedule" in capsys.readouterr().err
