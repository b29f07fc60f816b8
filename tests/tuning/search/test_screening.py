"""Estimates from the lowered program guide the first trials in a space with no cost model."""

import math
import time

import attrs
import pytest

import loopwright as lw
from loopwright.tuning import Evolutionary, Tuner, likeliest
from loopwright.tuning.search import strategies
from loopwright.tuning.search.graph_cycles import estimate_cycles
from loopwright.tuning.search.state import Search
from loopwright.tuning.task import make_task
from support.searches import bowl, sample, small_matmul, wide_space

HASWELL = "llvm -mcpu=haswell"
AVX2 = attrs.evolve(lw.parse_target(HASWELL), cores=4)


def register_tiles(sch):
    i, j, k = sch.get_loops("C")
    i0, i1 = sch.split(i, [None, sample(sch, [1, 2, 3, 4, 6, 8, 12], likeliest=1)])
    j0, j1 = sch.split(j, [None, sample(sch, [1, 2, 4, 8, 16, 24, 32], likeliest=1)])
    k0, k1 = sch.split(k, [None, sample(sch, [1, 2, 4, 16, 96], likeliest=1)])
    sch.reorder(k0, i0, j0, k1, i1, j1)
    sch.unroll(i1)
    sch.vectorize(j1)


def tune(func, space, cost, trials, **options):
    strategy = Evolutionary(None, starts_bayesian=True)
    return lw.tune(func, space=space, runner=cost, strategy=strategy, trials=trials, seed=0, **options)


@pytest.fixture
def estimated(monkeypatch):
    """The candidates that searches have asked about."""
    asked, estimate = [], Search.estimate_cycles
    monkeypatch.setattr(Search, "estimate_cycles", lambda self, each: asked.append(each) or estimate(self, each))
    return asked


def test_register_tiles_and_threads_lower_the_estimate():
    def tiled(rows, columns, *, is_parallel=False):
        sch = lw.Schedule(small_matmul(256))
        i, j, k = sch.get_loops("C")
        (i0, i1), (j0, j1) = sch.split(i, [None, rows]), sch.split(j, [None, columns])
        sch.reorder(i0, j0, k, i1, j1)
        sch.unroll(i1)
        sch.vectorize(j1)
        if is_parallel:
            sch.parallel(i0)
        return estimate_cycles(sch.mod["main"], AVX2, {})

    assert tiled(1, 8) > 4 * tiled(4, 16)
    assert tiled(4, 16, is_parallel=True) == pytest.approx(tiled(4, 16) / 4, rel=0.05)  # Starting them costs a little.


def test_a_copy_of_a_constant_costs_nothing():
    def cycles(func, *, packs):
        sch = lw.Schedule(func)
        if packs:
            sch.cache_read("C", 1, "global")
        return estimate_cycles(sch.mod["main"], AVX2, {})

    func = lw.ops.matmul(1, 64, 64)
    assert cycles(func, packs=True) > cycles(func.with_constants("B"), packs=True) == cycles(func, packs=False)


def test_a_few_trials_find_more_with_estimates_that_hold(monkeypatch):
    def cost(candidate):
        return 1e-9 * estimate_cycles(candidate.func, AVX2, {})

    def best():
        return tune(small_matmul(96), register_tiles, cost, 3, target=HASWELL).seconds

    screened = best()
    monkeypatch.setattr(strategies, "SCREENED_TRIALS", 0)
    assert screened < 0.8 * best()


def test_estimates_are_dropped_if_they_explain_nothing(estimated):
    tune(small_matmul(), wide_space, lambda candidate: 1e-3 * (1 + int(candidate.fingerprint, 16) % 7), 30)
    fingerprints = [candidate.fingerprint for candidate in estimated]
    assert len(set(fingerprints)) == len(fingerprints) and 30 < len(fingerprints) < 80


def test_asking_for_one_at_a_time_takes_no_more_estimates(estimated):
    def cost(candidate):
        return 1e-9 * estimate_cycles(candidate.func, AVX2, {})

    strategy = Evolutionary(None, starts_bayesian=True)
    with Tuner(small_matmul(96), space=register_tiles, runner=cost, strategy=strategy, target=HASWELL, seed=0) as tuner:
        for _ in range(16):
            tuner.measure(tuner.ask())
    assert 4 * 16 < len(estimated) < 6 * 16


def test_every_candidate_is_still_measured_once():
    def six(sch):
        sch.split(sch.get_loops("C")[0], [None, sample(sch, [1, 2, 4, 8, 16, 32], likeliest=1)])

    trials = tune(small_matmul(), six, bowl, 100).trials
    assert sorted(value for trial in trials for value in trial.decisions.values()) == [1, 2, 4, 8, 16, 32]


def test_estimates_leave_most_of_the_time_to_trials(monkeypatch, estimated):
    search = Search(make_task(small_matmul()), wide_space, seed=0)
    search.trials += tune(small_matmul(), wide_space, bowl, 1).trials
    search.attempt(likeliest)
    monkeypatch.setattr(time, "monotonic", lambda: float(len(estimated)))  # Each takes a second.
    search.deadline, strategy = 20, Evolutionary(None, starts_bayesian=True)
    for _ in range(3):
        search.claim(next(strategy.propose(search)).fingerprint)
    assert len(estimated) == 4


def test_a_search_resumes_after_an_edit_of_its_space(tmp_path):
    def edited(sch):
        register_tiles(sch)
        sch.parallel(sch.get_loops("C")[1])

    tune(small_matmul(96), register_tiles, bowl, 3, database=tmp_path / "trials.db")
    assert len(tune(small_matmul(96), edited, bowl, 4, database=tmp_path / "trials.db").trials) == 4


def test_a_gpu_has_no_estimates():
    search = Search(make_task(small_matmul(), "cuda"), wide_space, seed=0)
    assert search.estimate_cycles(search.attempt(likeliest).candidate) == math.inf
    assert len(tune(small_matmul(), wide_space, bowl, 4, target="cuda-sim").trials) == 4
