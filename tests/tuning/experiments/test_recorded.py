"""Spaces that are measured once and replayed. A function stands in for timing."""

import collections
import itertools

import attrs
import pytest

import loopwright as lw
from loopwright.tuning import Database, RecordedSpace, TimingSettings
from loopwright.tuning.measure.runner import FunctionRunner
from loopwright.tuning.records import importing
from loopwright.tuning.settings import STRATEGIES
from loopwright.tuning.task import Workload, make_task
from support.searches import bowl, branching_space, sample, small_matmul, tile_space


def record(space, database, **options):
    defaults = {"func": small_matmul(), "runner": bowl, "trials": 10**6, "seed": 0}
    return lw.tune(space=space, strategy="exhaustive", database=database, **{**defaults, **options})


@pytest.fixture
def database():
    with Database() as opened:
        yield opened


def refusing_space(sch):
    """Of twelve runs, six are refused and the others give three programs."""
    i, _, k = sch.get_loops("C")
    sample(sch, [0, 1], likeliest=0)
    sch.split(i, [None, sample(sch, [2, 4, 8], likeliest=2)])
    if sch.get(sample(sch, [0, 1], likeliest=1)):
        sch.parallel(k)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("space", [branching_space, tile_space, refusing_space])
def test_a_replay_finds_every_recorded_time(strategy, space, database):
    measured = record(space, database)
    recorded = RecordedSpace(small_matmul(), database, space=space)
    run = recorded.replay(strategy)
    assert len(recorded) == len(run.trials) == len(measured.trials)
    assert {(t.fingerprint, t.seconds) for t in run.trials} == {(t.fingerprint, t.seconds) for t in measured.trials}
    assert run.fraction_of_optimum == 1 and "100.0% of the optimum (recorded times)" in repr(run)
    assert len(database.runs()) == 1


def test_a_replay_does_not_run_the_space_again(database):
    calls = itertools.count()

    def space(sch):
        next(calls)
        branching_space(sch)

    record(space, database)
    recorded, before = RecordedSpace(small_matmul(), database, space=space), next(calls)
    runs = [recorded.replay("random", seed=seed, trials=2) for seed in range(200)]
    assert next(calls) == before + 1
    assert {run.fraction_of_optimum for run in runs} == {recorded.optimum.seconds / run.seconds for run in runs}
    # Draws follow the probabilities: a width of 8 has 3 / 5 of them, and 3 / 11 once the likeliest is taken.
    widths = collections.Counter(run.trials[1].choices[0].decision for run in runs)
    assert 35 < widths[8] < 75 and min(widths[4], widths[16]) > 50
    assert recorded.replay("random", seed=7, trials=2).best_so_far == runs[7].best_so_far


def test_a_replay_stops_at_a_fraction_of_the_optimum(database):
    record(tile_space, database)
    recorded = RecordedSpace(small_matmul(), database, space=tile_space)
    run = recorded.replay("exhaustive", until=1)
    assert run.find_trials_to(recorded.optimum.seconds) == len(run.trials) < len(recorded)
    with pytest.raises(lw.ArgumentError, match="fraction of the optimum"):
        recorded.replay(until=95)
    with pytest.raises(lw.ArgumentError, match=r"unknown strategy .guessing"):
        recorded.replay("guessing")


def test_a_decision_that_does_not_fit_gives_way_as_in_a_real_run(database):
    class Sevens:
        def propose(self, search):
            return filter(None, [search.find_new(lambda site: 15), search.find_new(lambda site: 7)])

    record(branching_space, database)
    real = lw.tune(small_matmul(), space=branching_space, strategy=Sevens(), runner=bowl, trials=9)
    recorded = RecordedSpace(small_matmul(), database, space=branching_space)
    for _ in range(2):
        assert [t.decisions for t in recorded.replay(Sevens()).trials] == [t.decisions for t in real.trials]


def test_compute_locations_are_replayed(database):
    def space(sch):
        (producer,) = sch.get_producers(sch.get_output_blocks("root")[0])
        sch.compute_at(producer, sch.sample_compute_location(producer))

    record(space, database, func=lw.ops.blur(16, 16))
    run = RecordedSpace(lw.ops.blur(16, 16), database, space=space).replay("random")
    assert sorted(trial.choices[0].decision for trial in run.trials) == [-2, -1, 0, 1]


def test_a_partly_recorded_space_is_refused_until_it_is_whole(database):
    with pytest.raises(lw.TuningError, match="for llvm is not recorded"):
        RecordedSpace(small_matmul(), database, space=branching_space)
    record(branching_space, database, trials=8)
    with pytest.raises(lw.TuningError, match=r"(?s)only partly recorded: the 8 records.*exhaustive"):
        RecordedSpace(small_matmul(), database, space=branching_space)
    assert len(record(branching_space, database).trials) == 1
    assert len(RecordedSpace(small_matmul(), database, space=branching_space)) == 9


def test_the_times_of_two_machines_are_not_mixed(database):
    def other(candidate):
        return 5.0

    record(branching_space, database)
    record(branching_space, database, runner=other, trials=4)
    assert RecordedSpace(small_matmul(), database, space=branching_space).machine == "function bowl"
    with pytest.raises(lw.TuningError, match="partly recorded"):
        RecordedSpace(small_matmul(), database, space=branching_space, machine="other")
    with pytest.raises(lw.TuningError, match="but on: function bowl"):
        RecordedSpace(small_matmul(), database, space=branching_space, machine="none")


def test_a_recording_on_fewer_threads_is_not_taken_for_the_usual_one(database):
    class OnFourThreads(FunctionRunner):
        def open(self, task):
            return attrs.evolve(super().open(task), name=f"box, {task.timing.threads or 4} threads")

    settings = [TimingSettings(threads=1), None]
    for timing in settings:
        record(branching_space, database, runner=OnFourThreads(bowl), timing=timing)
    found = [RecordedSpace(small_matmul(), database, space=branching_space, timing=each) for each in settings]
    assert [each.machine for each in found] == ["box, 1 threads", "box, 4 threads"]


def test_imported_records_are_no_recording(database):
    trials = record(tile_space, None).trials
    workload = Workload.of(make_task(small_matmul()), importing.MACHINE)
    database.add(database.start_run(workload, "imported", 0), *trials)
    record(branching_space, database)
    assert len(RecordedSpace(small_matmul(), database, space=branching_space)) == 9 < len(trials)


def test_a_space_that_does_not_repeat_itself_is_refused(database):
    sizes = itertools.count(2)

    def space(sch):
        sample(sch, range(next(sizes)), likeliest=0)

    record(space, database, trials=1)
    with pytest.raises(lw.TuningError, match="cannot be replayed"):
        RecordedSpace(small_matmul(), database, space=space)
