"""Steps that changed after trace format version 1. tools/save_version_1_fixtures.py wrote the files, run by d1d4347."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import loopwright as lw
from loopwright.trace.legacy import CHANGED_KINDS, migrate_json
from loopwright.tuning import Candidate, Database

FOLDER = Path(__file__).parent / "version_1"
NAMES = ["factored_twice", "flattened", "init_unrolled", "partitioned_twice", "reindexed", "relaid", "tabulated"]
each_example = pytest.mark.parametrize("name", NAMES)


def loops_of(name):
    return (FOLDER / f"{name}.loops.txt").read_text("utf-8")


def replayed(trace, program):
    trace.apply_to_schedule(sch := lw.Schedule(program))
    return sch.mod.script()


@each_example
@pytest.mark.parametrize("kind", ["lwt", "json", "py.txt"])
def test_a_file_gives_the_same_loops_also_when_it_is_saved_again(name, kind, tmp_path):
    path = FOLDER / f"{name}.{kind}"
    assert lw.replay(path).mod.script() == loops_of(name)
    for source in (lw.Trace.load(path), lw.replay(path)):
        for again in ("again.lwt", "again.json", "again.py"):
            source.save(tmp_path / again)
            assert lw.replay(tmp_path / again).mod.script() == loops_of(name)
    assert json.loads((tmp_path / "again.json").read_text())["version"] == 2


@each_example
def test_the_same_steps_mean_something_else_in_version_2(name):
    fields = json.loads((FOLDER / f"{name}.json").read_text("utf-8"))
    trace = lw.Trace.from_json({**fields, "version": 2})
    try:
        loops = replayed(trace, trace.program)
    except lw.TraceError:
        loops = None
    assert loops != loops_of(name)


def test_every_changed_step_has_an_example_that_needs_the_argument():
    insts = (inst for name in NAMES for inst in lw.replay(FOLDER / f"{name}.lwt").trace.insts)
    assert {inst.kind.name for inst in insts if inst.arguments.get("legacy")} == set(CHANGED_KINDS)


@each_example
def test_the_bare_forms_keep_the_loops_and_a_file_for_tvm_has_no_new_argument(name, tmp_path):
    trace = lw.Trace.load(FOLDER / f"{name}.lwt")
    for copy in (lw.Trace.from_json(trace.as_json()), lw.Trace.from_python(str(trace))):
        assert replayed(copy, trace.program) == loops_of(name)
    trace.save_for_tvm(tmp_path / "tvm.py")
    assert "legacy" in str(trace)
    assert "legacy" not in (tmp_path / "tvm.py").read_text()


def test_the_argument_is_not_shown_where_it_changes_nothing():
    trace = lw.Trace.load(FOLDER.parent / "d1d4347" / "traces" / "stages.lwt")
    assert any(inst.arguments.get("legacy") for inst in trace.insts)
    assert "legacy" not in str(trace)
    assert "legacy" not in str(lw.replay(FOLDER.parent / "d1d4347" / "traces" / "stages.lwt").trace)


def test_pickles_give_the_same_loops_also_when_they_are_pickled_again():
    stored = pickle.loads((FOLDER / "objects.pickle").read_bytes())
    for schedules, traces, trials in (stored, pickle.loads(pickle.dumps(stored))):
        for name in NAMES:
            assert schedules[name].mod.script() == replayed(traces[name], traces[name].program) == loops_of(name)
            assert loops_of(name) in [trial.replay(traces[name].program["main"]).mod.script() for trial in trials[name]]


def test_a_database_keeps_its_old_trials_apart_from_new_ones(tmp_path):
    with Database(shutil.copy(FOLDER / "trials.db", tmp_path)) as database:
        old = database.runs()
        for run in old:
            database.add(database.start_run(run.workload, run.label, 0), *run.trials)
        reindexed = next(lw.parse(run.workload.program) for run in old if run.label == "reindexed")
        lw.tune(reindexed, space=lambda sch: sch.reindex("Y", "X"), trials=1, database=database, resume=False)
        *runs, fresh = database.runs()
    assert sorted(run.label for run in runs) == sorted(NAMES * 2)
    for run in (*runs, fresh):
        schedules = [trial.replay(lw.parse(run.workload.program)) for trial in run.trials]
        assert [Candidate(sch).fingerprint for sch in schedules] == [trial.fingerprint for trial in run.trials]
        assert run is fresh or loops_of(run.label) in [sch.mod.script() for sch in schedules]
    assert any("ReIndex" in trial.trace for trial in fresh.trials)


@pytest.mark.parametrize("text", ['[[["RFactor"', '{"RFactor": 1}', '[[["RFactor", [], 3, []]], []]', '"RFactor"'])
def test_a_damaged_trace_is_left_for_replay_to_report(text):
    assert migrate_json(text) == text


def test_version_1_numbered_a_table_among_the_reads_that_were_inferred():
    x, w = (lw.te.placeholder((6,), "int32", name=name) for name in "xw")
    func = lw.te.create_prim_func([x, w, lw.te.compute((6,), lambda i: x[i // 2] * w[i], name="y")])
    for legacy, second in ((True, "index_var_0_local"), (False, "w_local")):
        (sch := lw.Schedule(func)).cache_index("y", "global", legacy=legacy)
        assert sch.get(sch.cache_read("y", 1, "local")).name == second
