import contextlib
import json
import os
import pickle
import shutil
import signal
import sqlite3
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright.tuning import Database, Machine, Measurement, TimingSettings, import_metaschedule
from loopwright.tuning.measure.runner import FunctionRunner
from loopwright.tuning.task import this_machine
from support.searches import bowl, branching_space, small_matmul, tile_space, wide_space

VERSION_1 = Path(__file__).with_name("version1") / "runs.db"
SCRIPT = """
import os, signal, sys
import loopwright as lw
from support.searches import bowl, small_matmul, wide_space

path, seed, last = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
die = lambda progress: progress.count == last and os.kill(os.getpid(), signal.SIGKILL)
options = {"space": wide_space, "runner": bowl, "strategy": "random"}
lw.tune(small_matmul(), trials=40, database=path, seed=seed, progress=die, **options)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs?#%20.db"


def search(path, func=None, space=wide_space, **options):
    options = {"runner": bowl, "seed": 0, "strategy": "random", **options}
    return lw.tune(func or small_matmul(), space=space, database=path, **options)


def start_script(path, seed, dies_after=0):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.Popen([sys.executable, "-P", "-c", SCRIPT, path, str(seed), str(dies_after)], env=environment)


def read_runs(path):
    with Database(path, create=False) as database:
        return database.runs()


def change(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement)


class OnThisMachine(FunctionRunner):
    def open(self, task):
        return this_machine(task.target)


@pytest.mark.parametrize("strategy", ["evolutionary", "random", "exhaustive"])
def test_a_run_resumes_without_measuring_anything_twice(path, strategy):
    first, second = (search(path, trials=12, strategy=strategy) for _ in range(2))
    assert len({trial.fingerprint for trial in first.trials + second.trials}) == 24
    assert second.seconds == min(trial.seconds for trial in first.trials + second.trials)
    assert second.baseline_seconds == first.baseline_seconds


def test_a_finished_space_still_gives_its_best(path):
    first, second = (search(path, space=branching_space, trials=20) for _ in range(2))
    assert second.trials == () and second.schedule.mod.script() == first.schedule.mod.script()


def test_a_fresh_run_ignores_earlier_ones_and_keeps_their_best(path):
    first = search(path, trials=30, label="it's; DROP TABLE runs")
    second = search(path, trials=2, resume=False)
    assert [trial.trace for trial in second.trials] == [trial.trace for trial in first.trials[:2]]
    runs = read_runs(path)
    assert [run.label for run in runs] == ["it's; DROP TABLE runs", "random"]
    with Database(path) as database:
        assert database.best(runs[0].workload).seconds == first.seconds < second.seconds


def test_kill_9_loses_no_measured_trial(path):
    assert start_script(path, seed=0, dies_after=13).wait() == -signal.SIGKILL
    (killed,) = read_runs(path)
    assert len(killed.trials) == 13
    assert search(path, trials=1).seconds <= min(trial.seconds for trial in killed.trials)


def test_two_tuners_share_one_file(path):
    tuners = [start_script(path, seed) for seed in (1, 2)]
    assert [tuner.wait() for tuner in tuners] == [0, 0]
    assert [len(run.trials) for run in read_runs(path)] == [40, 40]


def test_a_tuner_takes_in_what_another_measures_meanwhile(path):
    def interleave(progress):
        if progress.count == 1:
            search(path, space=branching_space, trials=5, seed=9)

    assert len(search(path, space=branching_space, trials=20, progress=interleave).trials) == 4


def test_times_from_another_machine_only_suggest_candidates(path):
    class Elsewhere(FunctionRunner):
        def open(self, task):
            return Machine("a faster CPU", super().open(task).target)

    there = search(path, trials=30, runner=Elsewhere(lambda candidate: bowl(candidate) / 1000))
    here = search(path, trials=2)
    assert here.schedule.mod.script() == there.schedule.mod.script()
    assert here.seconds == pytest.approx(1000 * there.seconds)


def test_a_new_shape_starts_from_the_nearest_one(path):
    def preferring(inner):
        return lambda candidate: 1 + sum(abs(factors[-1] - inner) for factors in candidate.decisions.values())

    search(path, small_matmul(512), tile_space, trials=20, runner=preferring(2), resume=False)
    search(path, small_matmul(32), tile_space, trials=20, runner=preferring(4), resume=False)
    seeded = search(path, small_matmul(48), tile_space, trials=2, runner=preferring(4))
    assert list(seeded.trials[1].decisions.values()) == [(12, 4), (12, 4)]


def test_metaschedule_records_are_imported_and_measured_again(path, tmp_path):
    func, lines = small_matmul(), []
    for factor, seconds in ((4, 3e-9), (16, 1e-9), (8, 1e10)):
        sch = lw.Schedule(func)
        sch.split(sch.get_loops("C")[2], [None, factor])
        tensors = [["TENSOR", "float32", [32, 32]]] * 3
        lines.append(json.dumps([0, [sch.trace.as_json(), [seconds], {"kind": "llvm"}, tensors]]))
    (tmp_path / "database_tuning_record.json").write_text("\n".join(lines))
    assert [import_metaschedule(path, tmp_path, func) for _ in range(2)] == [2, 0]
    result = search(path, func, branching_space, trials=2)
    assert "k_1 in T.grid(32, 32, 2, 16)" in result.schedule.mod.script() and result.seconds == 1e-3
    with pytest.raises(lw.TraceError, match="none of its 3 records"):
        import_metaschedule(path, tmp_path, small_matmul(8))


def test_a_version_1_file_is_still_read(path):
    shutil.copy(VERSION_1, path)
    (run,) = read_runs(path)
    assert (run.label, len(run.trials), run.workload.name) == ("exhaustive", 9, "main(32x32, 32x32, 32x32)")
    result = search(path, lw.parse(run.workload.program), branching_space, trials=5)
    assert result.trials == () and result.seconds == min(trial.seconds for trial in run.trials)
    lw.verify(result.schedule)


KILLED_WHILE_ADDING_COLUMNS = """
import os, signal, sys
from loopwright.tuning import Database

database = Database(sys.argv[1])
database._connection.execute("PRAGMA cache_size = 0")
database._connection.set_trace_callback(lambda text: "COLUMN build" in text and os.kill(os.getpid(), signal.SIGKILL))
database.start_run(database.runs()[0].workload, "killed", 0)
"""


def dump(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump())


def test_a_version_1_file_gains_its_columns_whole_or_not_at_all(path):
    shutil.copy(VERSION_1, path)
    before, (old,) = dump(path), read_runs(path)
    assert path.read_bytes() == VERSION_1.read_bytes()
    assert subprocess.run([sys.executable, "-P", "-c", KILLED_WHILE_ADDING_COLUMNS, path]).returncode == -signal.SIGKILL
    assert dump(path) == before
    with Database(path) as reader:
        search(path, trials=2, timing=TimingSettings(repeats=2))
        kept, new = reader.runs()
    assert [trial.trace for trial in kept.trials] == [trial.trace for trial in old.trials]
    assert kept.trials[0].samples == () and (kept.workload.timing.repeats, new.workload.timing.repeats) == (None, 2)


def test_a_version_1_file_serves_jit_before_and_after_it_gains_its_columns(path):
    shutil.copy(VERSION_1, path)
    change(path, f"UPDATE workloads SET machine = '{this_machine('llvm').name}'")
    (run,), a = read_runs(path), np.eye(32, dtype="float32")
    func = lw.parse(run.workload.program)
    best = min(run.trials, key=lambda trial: trial.seconds).replay(func)
    for _ in range(2):
        assert str(lw.jit(func, database=path).schedule(a, a).trace) == str(best.trace)
        search(path, trials=1)


def test_jit_takes_other_timing_settings_if_there_is_nothing_else(path):
    func, a = small_matmul(), np.eye(32, dtype="float32")
    for timing, space in ((TimingSettings(cache="cold"), branching_space), (None, wide_space)):
        result = search(path, func, space, trials=1, runner=OnThisMachine(bowl), timing=timing)
        assert str(lw.jit(func, database=path).schedule(a, a).trace) == str(result.schedule.trace)


def test_a_search_is_given_the_trials_of_other_workloads(path):
    class Curious:
        def propose(self, search):
            self.sizes = [len(trials) for trials in search.experience]
            return []

    older, newer = (search(path, small_matmul(size), trials=count) for size, count in ((8, 3), (16, 2)))
    search(path, small_matmul(4), trials=1, timing=TimingSettings(repeats=9))
    search(path, small_matmul(4), trials=1, runner=lambda candidate: 1.0)
    for resume, sizes in ((True, [2, 3]), (False, [])):
        search(path, trials=9, strategy=(strategy := Curious()), resume=resume)
        assert strategy.sizes == sizes
    with Database(path) as database:
        found = database.experience(database.runs()[-1].workload, 4)
    expected = [newer.trials, older.trials[1:]]
    assert [[each.trace for each in part] for part in found] == [[each.trace for each in part] for part in expected]


def test_a_store_needs_no_more_than_its_protocol():
    with Database() as database:
        names = ("trials_since", "best", "similar", "start_run", "add", "set_best")
        store = types.SimpleNamespace(**{name: getattr(database, name) for name in names})
        assert len(search(store, trials=2).trials) == len(database.rows()) == 2


DAMAGE = {
    "newer": (lambda path: change(path, "PRAGMA user_version = 2"), "schema version 2.*upgrade"),
    "foreign": (lambda path: change(path, "PRAGMA application_id = 0"), "not a tuning database"),
    "text": (lambda path: path.write_text("notes\n" * 100), "damaged"),
    "one byte": (lambda path: path.write_text("x"), "damaged"),
    "cut": (lambda path: path.write_bytes(path.read_bytes()[:-5000]), "damaged"),
    "overwritten": (lambda path: path.write_bytes(path.read_bytes()[:-4096] + b"\xff" * 4096), "damaged"),
    "table missing": (lambda path: change(path, "DROP TABLE runs"), "damaged"),
    "bad choices": (lambda path: change(path, "UPDATE trials SET choices = '[[1' WHERE id = 2"), "damaged"),
    "bad time": (lambda path: change(path, "UPDATE trials SET seconds = 'soon' WHERE id = 2"), "damaged"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_file_is_named_and_left_untouched(path, kind):
    search(path, trials=5)
    damage, message = DAMAGE[kind]
    damage(path)
    before = path.read_bytes()
    with pytest.raises(lw.DatabaseError, match=message) as error:
        search(path, trials=5)
    assert str(path) in str(error.value)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(("name", "message"), [("", "is a folder"), ("missing/runs.db", "folder does not exist")])
def test_a_bad_path(tmp_path, name, message):
    with pytest.raises(lw.DatabaseError, match=message):
        search(tmp_path / name, trials=1)


def test_a_leader_that_fails_its_second_check_does_not_win(path):
    class Fickle(FunctionRunner):
        def compare(self, candidates, deadline):
            return [Measurement("wrong") if bowl(each) < 0.02 else self._ask(each) for each in candidates]

    result = search(path, trials=30, runner=Fickle(bowl))
    assert min(trial.seconds for trial in result.trials) < 0.02 <= result.seconds


@pytest.mark.parametrize("is_symbolic", [False, True], ids=["fixed", "symbolic"])
def test_jit_takes_the_best_of_the_database(path, is_symbolic):
    func = lw.ops.matmul("n", 32, 32)
    a, b = np.arange(2 * 40 * 32, dtype="float32").reshape(80, 32) % 5, np.eye(32, dtype="float32") * 2
    automatic = str(lw.jit(func, database=path).schedule(a[:40], b).trace)
    program, sizes = (func, {"n": 40}) if is_symbolic else (lw.ops.matmul(40, 32, 32), None)
    result = search(path, program, branching_space, trials=9, sizes=sizes, runner=OnThisMachine(bowl))
    jitted = pickle.loads(pickle.dumps(lw.jit(func, database=path)))
    assert str(jitted.schedule(a[:40], b).trace) == str(result.schedule.trace) != automatic
    for other in (a[:41], a[::2]):
        assert str(jitted.schedule(other, b).trace) == str(lw.jit(func).schedule(other, b).trace)
    for each in (a[:40], a[::2]):
        np.testing.assert_array_equal(jitted(each, b), each @ b)


def test_jit_takes_a_tuned_trace_that_has_versions(path):
    def space(sch):
        sch.unroll(*sch.split(sch.version(sch.get_loops("C")[0], "n <= 4")[0], [4]))

    func, a, b = lw.ops.matmul("n", 8, 8), np.ones((3, 8), "float32"), np.eye(8, dtype="float32")
    result = search(path, func, space, trials=1, sizes={"n": 3}, runner=OnThisMachine(lambda candidate: 1.0))
    jitted = lw.jit(func, database=path)
    assert str(jitted.schedule(a, b).trace) == str(result.schedule.trace)
    np.testing.assert_array_equal(jitted(a, b), a)


def test_jit_warns_each_time_that_the_tuned_trace_does_not_replay(path, monkeypatch):
    func, a = lw.ops.matmul(32, 32, 32), np.eye(32, dtype="float32")
    result = search(path, func, branching_space, trials=3, runner=OnThisMachine(bowl))

    def refuse(*arguments, **options):
        raise lw.TraceError("step 2 does not fit")

    monkeypatch.setattr(type(result.trials[0]), "replay", refuse)
    for _ in range(2):  # The second finds its code in the disk cache.
        with pytest.warns(lw.TuningWarning, match="an automatic one is used: step 2 does not fit"):
            np.testing.assert_array_equal(lw.jit(func, database=path)(a, a), a)


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_threads_share_one_database(path, is_in_memory):
    def run(seed):
        options = {"space": wide_space, "runner": bowl, "strategy": "random", "resume": False}
        return len(lw.tune(small_matmul(), trials=15, database=database, seed=seed, **options).trials)

    with Database(None if is_in_memory else path) as database, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(4))) == [15] * 4
        assert [len(each.trials) for each in pool.submit(database.runs).result()] == [15] * 4
