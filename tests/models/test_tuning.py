"""Tuning a model. Times are made up, so that the tests can say which schedule must win."""

import functools
import sqlite3
import sys

import attrs
import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.profiling.timing import Timing
from loopwright.models import Model, building
from loopwright.models import operators as ops
from loopwright.models.runtime.report import ModelReport, TaskTime
from loopwright.models.tuning import session
from loopwright.models.tuning.prospects import Prospect, choose_turn
from loopwright.models.tuning.racing import Race
from loopwright.tuning.errors import DatabaseError, TuningWarning
from loopwright.tuning.measure.runner import FunctionRunner
from loopwright.tuning.search.trials import Candidate
from loopwright.tuning.task import this_machine

WEIGHTS = np.random.default_rng(0).standard_normal((32, 48), np.float32)
X = np.random.default_rng(1).standard_normal((8, 32), np.float32)


def dense(builder):
    x = builder.input("x", (builder.sizes.size("rows"), 32), "float32")
    return {"y": ops.relu(ops.matmul(x, builder.constant(WEIGHTS, name="w")))}


@pytest.fixture(scope="module")
def model():
    return Model(dense, likely={"rows": 8})


class Improving(FunctionRunner):
    """Each new candidate is twice as fast as the last."""

    def __init__(self):
        times = {}
        super().__init__(lambda candidate: times.setdefault(candidate.fingerprint, 0.5 ** len(times) / 1000))

    def open(self, task):
        return this_machine(task.target)


def race_of(task, whole=None, rounds=5):
    """A race in which the new build's task, and its whole call, take these shares of the old time."""

    def report(own, total):
        return ModelReport(Timing((total,), 1), (TaskTime("matmul_1", 1, own, 1.0, ""),), 0, ())

    return Race([report(1.0, 2.0)] * rounds, [report(task, 2.0 * (whole or task))] * rounds)


@pytest.fixture
def pretend(monkeypatch):
    monkeypatch.setattr(session, "Tuner", functools.partial(session.Tuner, runner=Improving()))
    return lambda outcome: monkeypatch.setattr(session, "race", lambda *arguments: outcome)


def stored(model, path, **options):
    """The program that a build from the database runs for the task."""
    trace = building.choose_traces(model, building.cpu_target("llvm"), path, options.get("schedules"))["matmul_1"]
    trace.apply_to_schedule(sch := lw.Schedule(model.tasks[0].func))
    return Candidate(sch).text


def automatic(model):
    return Candidate(model.tasks[0].auto_schedule()).text


def test_a_winner_that_the_model_confirms_is_kept_and_stored(model, pretend, tmp_path):
    pretend(race_of(0.5))
    seen, path = [], tmp_path / "runs.db"
    result = lw.tune(model, trials=4, database=path, seed=0, progress=seen.append)
    winner = Candidate(result.schedules["matmul_1"]).text
    assert winner != automatic(model) and stored(model, path) == winner
    assert result.is_better and "2.00x the automatic schedules" in repr(result) and "new" in repr(result)
    assert [each.count for each in seen] == [0, 1, 2, 3, 4] and seen[-1].done == 1
    longer = model.expecting(rows=100)
    assert stored(longer, path) == winner
    assert stored(model, path, schedules={"matmul_1": model.tasks[0].auto_schedule()}) == automatic(model)
    for kernel in (lw.build(longer, database=path), lw.build(model, schedules=result.schedules)):
        np.testing.assert_allclose(kernel(X[:5]), np.maximum(X[:5] @ WEIGHTS, 0), atol=1e-4)  # The order of the sum.

    pretend(race_of(1.0))
    again = lw.tune(model, trials=1, database=path, seed=0)
    assert Candidate(again.schedules["matmul_1"]).text == winner == stored(model, path)
    assert again.tasks[0].note == "stored" and again.verdict.startswith("no better than")

    with sqlite3.connect(path) as connection:
        connection.execute("""UPDATE trials SET trace = replace(trace, '"root"', '"gone"')""")
    with pytest.warns(TuningWarning, match="stored trace of the task matmul_1 does not replay"):
        kernel = lw.build(model, database=path)
    np.testing.assert_array_equal(kernel(X), lw.build(model)(X))


@pytest.mark.parametrize("outcome", [race_of(1.2), race_of(0.5, whole=1.1), None], ids=["task", "others", "no time"])
def test_a_winner_that_the_model_does_not_confirm_reaches_no_build(model, pretend, tmp_path, outcome):
    pretend(outcome)
    result = lw.tune(model, trials=3, database=tmp_path / "runs.db", seed=0)
    assert not result.schedules and result.verdict == "the automatic schedules stay"
    assert building.choose_traces(model, building.cpu_target("llvm"), tmp_path / "runs.db", None) == {}
    assert lw.tune(model, trials=2, database=tmp_path / "runs.db", seed=0).tasks[0].note == "automatic"


def test_ctrl_c_keeps_what_was_found(model, pretend, tmp_path):
    def interrupt(progress):
        if progress.count == 3:
            raise KeyboardInterrupt

    pretend(race_of(0.5))
    result = lw.tune(model, trials=100, database=tmp_path / "runs.db", seed=0, progress=interrupt)
    assert result.interrupted and result.tasks[0].trials == 3
    assert stored(model, tmp_path / "runs.db") == Candidate(result.schedules["matmul_1"]).text != automatic(model)


def test_a_terminal_gets_a_bar_and_a_file_nothing(model, pretend, monkeypatch, capsys):
    pretend(None)
    lw.tune(model, trials=1)
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    result = lw.tune(model, trials=1, arguments=[X[:3]])
    assert "now matmul_1" in capsys.readouterr().err and result.model.sizes == {"rows": 3}


def test_a_task_that_indexes_by_data_is_skipped():
    def lookup(builder):
        return {"y": ops.take(builder.constant(WEIGHTS, name="table"), builder.input("ids", (4,), "int64"))}

    (task,) = lw.tune(Model(lookup), seconds=30).tasks
    assert task.trials == 0 and "indexes by data" in task.note


def test_turns_follow_the_room_and_the_latest_gains(model):
    slow = Prospect(model.tasks[0], seconds=4.0, floor=1.0)
    at_limit, small = attrs.evolve(slow, seconds=10.0, floor=9.9), attrs.evolve(slow, seconds=2.5)
    assert choose_turn([at_limit, small, slow])[0] is slow
    slow.learn(1.25)
    assert choose_turn([at_limit, small, slow])[0] is slow
    slow.learn(1.0)
    assert choose_turn([at_limit, small, slow])[0] is small


def test_races_time_real_builds(model):
    kernel = lw.build(model)
    outcome = session.race(kernel, kernel, [X], wish=0, deadline=float("inf"))
    assert outcome.gain("matmul_1").rounds == 3 and min(outcome.seconds()) > 0
    assert session.race(kernel, kernel, [X], wish=0, deadline=0) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": print}, "tune one task's func"),
        ({"runner": "ray"}, "on this machine"),
        ({"sizes": {"columns": 3}}, "no size 'columns'"),
        ({"sizes": {"rows": 3}, "arguments": [X]}, "not both"),
        ({"arguments": [X.T]}, "x"),
        ({"timing": lw.tuning.TimingSettings(threads=1)}, "without threads"),
        ({"target": "cuda-sim"}, "built for a CPU"),
        ({"seconds": -1}, "positive"),
    ],
)
def test_what_makes_no_sense_for_a_model_is_refused(model, options, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        lw.tune(model, **options)


def test_a_missing_or_unrelated_database_is_named(model, tmp_path):
    with pytest.raises(DatabaseError, match=r"runs\.db does not exist"):
        lw.build(model, database=tmp_path / "runs.db")
    lw.tuning.Database(tmp_path / "runs.db").close()
    with pytest.warns(TuningWarning, match="has none of the tasks"):
        lw.build(model, database=tmp_path / "runs.db")
