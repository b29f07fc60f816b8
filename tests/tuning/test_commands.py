"""`loopwright tune` and `loopwright report`."""

import csv
import io
import json
import sys

import pytest

import loopwright as lw
from loopwright.cli import main
from loopwright.tuning import settings
from loopwright.tuning.measure.runner import FunctionRunner
from support.searches import bowl, small_matmul, wide_space

LABELS = ["=SUM(A1)", "$\\bad{$ \x1b[2J"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "matmul.tir").write_text(lw.ops.matmul("n", 64, 64).script())
    return tmp_path


@pytest.fixture
def results():
    options = {"space": wide_space, "runner": bowl, "strategy": "random", "database": "runs.db", "resume": False}
    return [lw.tune(small_matmul(), trials=5, seed=n, label=label, **options) for n, label in enumerate(LABELS)]


def test_tune_prints_plain_lines_and_saves_the_winner(capsys):
    assert main(["tune", "matmul.tir", "--size", "n=40", "--trials", "3", "--db", "runs.db", "-o", "best.lwt"]) == 0
    output, progress = capsys.readouterr()
    assert "after 3 trials" in output and "1 trials, 0 failed" in progress and "\x1b" not in progress
    lw.verify(lw.replay("best.lwt"))
    assert main(["report", "runs.db"]) == 0
    assert "main(40x64, 64x64, 40x64) for llvm on" in capsys.readouterr().out


def test_tune_draws_a_live_display_on_a_terminal(capsys, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(settings, "LocalRunner", lambda: FunctionRunner(bowl))
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    assert main(["tune", "matmul.tir", "--size", "n=40", "--trials", "4", "--json"]) == 0
    assert "\x1b[" in terminal.getvalue() and "4 trials, 0 failed" in terminal.getvalue()
    assert json.loads(capsys.readouterr().out)["trials"] == 4


def test_the_timing_flags_are_stored(monkeypatch):
    monkeypatch.setattr(settings, "LocalRunner", lambda: FunctionRunner(bowl))
    flags = "--repeats 5 --least-seconds 0.1 --threads 1 --cache cold"
    assert main(f"tune matmul.tir --size n=8 --trials 1 --db runs.db {flags}".split()) == 0
    with lw.tuning.Database("runs.db") as database:
        assert database.runs()[0].workload.timing == lw.tuning.TimingSettings(5, 0.1, 1, "cold")


def test_the_table_compares_runs(results, capsys):
    assert main(["report", "runs.db"]) == 0
    title, header, *rows = capsys.readouterr().out.splitlines()
    assert title == "main(32x32, 32x32, 32x32) for llvm on function bowl" and header.split()[-1] == "gain"
    assert [row.split()[-1] for row in rows] == [f"{each.baseline_seconds / each.seconds:.2f}x" for each in results]
    assert "\x1b" not in rows[1]


def test_csv_holds_every_trial_and_no_formula(results, folder):
    assert main(["report", "runs.db", "--csv", "trials.csv"]) == 0
    rows = list(csv.DictReader((folder / "trials.csv").read_text().splitlines()))
    assert [float(row["seconds"]) for row in rows] == [trial.seconds for each in results for trial in each.trials]
    assert rows[0]["label"] == "'=SUM(A1)"


def test_the_plot_shows_labels_as_text(results, folder):
    pytest.importorskip("matplotlib")
    assert main(["report", "runs.db", "--plot", "runs.svg"]) == 0
    assert "=SUM(A1)" in (folder / "runs.svg").read_text()


def test_without_matplotlib_the_extra_is_named(results, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["report", "runs.db", "--plot", "runs.png"]) == 1
    assert "loopwright[plot]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("report missing.db", "missing.db does not exist"),
        ("report matmul.tir", "not a tuning database"),
        ("report runs.db --csv runs.db", "would replace the database"),
        ("report runs.db --plot runs.doc", "must end in .png"),
        ("report runs.db --trace 1:1", "go together"),
        ("report runs.db --trace 3:1 -o trial.lwt", "no run 3; they are numbered from 1 to 2"),
        ("report runs.db --trace 1:0 -o trial.lwt", "no trial 0"),
        ("report runs.db --trace 1:1 -o runs.db", "would replace the database"),
        ("tune matmul.tir --size n=8 --repeats 0", "repeats must be"),
        ("tune matmul.tir", "--size n="),
        ("tune matmul.tir --size n=8 --seconds -1", "positive number"),
        ("tune matmul.tir --size n=8 -o missing/best.lwt", "cannot write"),
        ("tune matmul.tir --size n=8 -o matmul.tir", "would replace"),
        ("tune matmul.tir --import records", "needs a --database"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(results, folder, capsys, command, message):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
