"""How candidates are timed, and that times from different settings are kept apart."""

import os
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright.tuning import Database, LocalRunner, TimingSettings, Tuner
from loopwright.tuning.measure import sampling
from loopwright.tuning.task import Workload, make_task, this_machine
from support.kernels import needs_linux
from support.searches import bowl, branching_space, small_matmul

OTHERS = [
    TimingSettings(repeats=5),
    TimingSettings(least_seconds=0),
    TimingSettings(threads=3),
    TimingSettings(cache="cold"),
]


@needs_linux
def test_the_workers_follow_the_settings_and_the_database_keeps_them(tmp_path):
    timing, runner, path = TimingSettings(repeats=4, threads=3, cache="cold"), LocalRunner(), tmp_path / "runs.db"
    with Tuner(small_matmul(8), strategy="random", runner=runner, timing=timing, database=path) as tuner:
        trial = tuner.measure(tuner.ask())
        environment = Path(f"/proc/{runner.process_ids[0]}/environ").read_bytes().split(b"\0")
    assert b"LOOPWRIGHT_NUM_THREADS=3" in environment and os.environ.get("LOOPWRIGHT_NUM_THREADS") != "3"
    assert len(trial.samples) == 4 and trial.seconds == min(trial.samples) and trial.build_seconds > 0
    with Database(path) as database:
        (run,) = database.runs()
    assert run.workload.timing == timing and run.workload.machine.endswith(
        "3 threads; timed with repeats=4, cache=cold"
    )
    assert (run.trials[0].samples, run.trials[0].build_seconds) == (trial.samples, trial.build_seconds)


@pytest.mark.parametrize("cache", ["warm", "cold"])
@pytest.mark.parametrize("repeats", [1, 7])
def test_repeats_give_that_many_samples_and_each_cold_one_follows_an_eviction(monkeypatch, cache, repeats):
    evictions = []
    monkeypatch.setattr(sampling, "_make_eviction", lambda: lambda: evictions.append(1))
    kernel, arrays = lw.build(small_matmul(4)), list(np.ones((3, 4, 4), "float32"))
    assert len(sampling.take_samples(kernel, arrays, TimingSettings(repeats, cache=cache), usual=1)) == repeats
    assert len(evictions) == (repeats if cache == "cold" else 0)


def test_schedules_are_made_for_the_threads():
    assert this_machine("llvm", threads=5).target.cores == 5


def test_the_defaults_keep_the_key_of_the_machine():
    machine = this_machine("llvm")
    for timing in (None, TimingSettings(), TimingSettings(threads=machine.target.cores)):
        assert Workload.of(make_task(small_matmul(), timing=timing), machine.name).machine == machine.name


def test_times_from_different_settings_are_never_mixed():
    with Database() as database:
        for scale, timing in enumerate([None, *OTHERS], 1):
            options = {"space": branching_space, "strategy": "exhaustive", "database": database, "timing": timing}
            result = lw.tune(small_matmul(), trials=9, runner=lambda each, by=scale: by * bowl(each), **options)
            assert len(result.trials) == 9 and result.seconds == min(trial.seconds for trial in result.trials)
        assert [run.workload.timing for run in database.runs()] == [TimingSettings(), *OTHERS]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TimingSettings(repeats=0), "repeats must be a whole number"),
        (lambda: TimingSettings(threads=1.5), "threads must be a whole number"),
        (lambda: TimingSettings(least_seconds=float("nan")), "least_seconds must be a number"),
        (lambda: TimingSettings(cache="hot"), '"warm" or "cold"'),
        (lambda: lw.tune(small_matmul(), timing={"repeats": 3}), "must be a lw.tuning.TimingSettings"),
        (lambda: lw.tune(small_matmul(), target="cuda-sim", timing=TimingSettings(cache="cold")), "for a CPU"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(lw.ArgumentError, match=message):
        make()
