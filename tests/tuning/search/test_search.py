"""Strategies, the playoff, and ask and tell. A function stands in for timing."""

import itertools
import math
import random
import runpy
import statistics
import sys
from pathlib import Path

import pytest

import loopwright as lw
from loopwright.tuning import Evolutionary, Tuner, drawn, tuner
from loopwright.tuning.search.cost_model import BoostedTrees
from support.searches import Biased, bowl, branching_space, sample, small_matmul, tile_space, wide_space

STRATEGIES = ["evolutionary", "random", "exhaustive"]


def search(space, **options):
    return lw.tune(small_matmul(), space=space, **{"runner": bowl, "seed": 0, **options})


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("space", "size"), [(branching_space, 9), (tile_space, 4 * 5)])
def test_a_small_space_is_measured_whole_and_once(strategy, space, size):
    result = search(space, strategy=strategy, trials=100)
    assert len({trial.fingerprint for trial in result.trials}) == len(result.trials) == size
    assert result.seconds == min(trial.seconds for trial in result.trials)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_compute_locations_are_searched(strategy):
    def space(sch):
        (producer,) = sch.get_producers(sch.get_output_blocks("root")[0])
        sch.compute_at(producer, sch.sample_compute_location(producer))

    result = lw.tune(lw.ops.blur(16, 16), space=space, strategy=strategy, runner=lambda each: 1.0, trials=50)
    assert sorted(trial.choices[0].decision for trial in result.trials) == [-2, -1, 0, 1]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_seed_repeats_a_search(strategy):
    first, again = (search(wide_space, strategy=strategy, trials=40, seed=5) for _ in range(2))
    assert [trial.trace for trial in first.trials] == [trial.trace for trial in again.trials]
    assert str(first.schedule.trace) == str(again.schedule.trace)


def test_another_seed_gives_another_search():
    first, other = (search(wide_space, trials=8, seed=seed) for seed in (1, 2))
    assert [trial.trace for trial in first.trials] != [trial.trace for trial in other.trials]


def test_the_guided_search_beats_random_draws():
    guided, unguided = (
        statistics.mean(search(wide_space, strategy=strategy, trials=56, seed=seed).seconds for seed in range(2))
        for strategy in ("evolutionary", "random")
    )
    assert guided < 0.75 * unguided


def test_the_cost_model_ranks_what_it_has_not_seen():
    pytest.importorskip("xgboost")
    noise = random.Random(0)
    rows = [{"tile": noise.randrange(8), "noise": noise.random()} for _ in range(80)]
    model = BoostedTrees()
    model.fit(rows, [1 / (1 + abs(row["tile"] - 3)) for row in rows])
    best, near, far = model.predict([{"tile": tile, "noise": 0.5, "unknown": 1} for tile in (3, 4, 7)])
    assert best > near > far


def test_the_search_follows_its_cost_model():
    def mean_factor(sign):
        trials = search(wide_space, strategy=Evolutionary(Biased(sign)), trials=33).trials[17:]
        return statistics.mean(value for trial in trials for value in trial.decisions.values())

    assert mean_factor(1) > 2 * mean_factor(-1)


def test_without_xgboost_the_search_says_so_and_goes_on(monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    with pytest.warns(lw.TuningWarning, match=r"unguided.*loopwright\[tune\]"):
        result = search(wide_space, trials=30)
    assert len(result.trials) == 30 and result.seconds < result.baseline_seconds


def test_an_xgboost_that_cannot_load_its_library_is_reported_likewise(monkeypatch, tmp_path):
    (tmp_path / "xgboost.py").write_text("raise ValueError('libomp.dylib could not be loaded')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "xgboost", raising=False)
    with pytest.warns(lw.TuningWarning, match="unguided: libomp.dylib could not be loaded"):
        assert len(search(wide_space, trials=20).trials) == 20


def test_the_default_search_starts_from_the_auto_schedule():
    func = lw.ops.matmul(64, 96, 48)
    result = lw.tune(func, trials=6, runner=lambda candidate: 1.0)
    expected = lw.auto_schedule(func).mod.script()
    assert result.trials[0].replay(func).mod.script() == result.schedule.mod.script() == expected


def test_a_rule_of_the_callers_own_joins_the_DefaultSpace():
    def mark(sch, block, target):
        sch.annotate(block, "mark", sample(sch, [1, 2], likeliest=1))

    def cost(candidate):
        return 1.0 if '"mark": 2' in candidate.text else 2.0

    assert lw.tune(small_matmul(), rules=[mark], runner=cost, strategy="exhaustive", trials=2).seconds == 1


def test_one_lucky_timing_does_not_win():
    for seed in range(4):
        noise, seen = random.Random(seed), set()

        def lucky(candidate, noise=noise, seen=seen):
            is_likeliest = all(choice.decision == choice.site.likeliest for choice in candidate.choices)
            is_first = candidate.fingerprint not in seen
            seen.add(candidate.fingerprint)
            return (1.0 if is_likeliest else 0.5 if is_first else 1.04) * noise.uniform(1, 1.1)

        result = search(branching_space, runner=lucky, strategy="random", trials=9)
        assert result.schedule.mod.script() == result.trials[0].replay(small_matmul()).mod.script()


def test_the_search_ends_within_its_seconds(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(tuner.time, "monotonic", lambda: now[0])

    def slow(candidate):
        now[0] += 0.04
        return bowl(candidate) / 100

    result = search(wide_space, runner=slow, strategy="random", seconds=4)
    assert 3.7 < result.elapsed <= 4 and len(result.trials) > 80


def test_ctrl_c_returns_the_best_so_far():
    def interrupt(progress):
        if progress.count == 11:
            raise KeyboardInterrupt

    result = search(wide_space, trials=100, progress=interrupt)
    assert result.interrupted and len(result.trials) == 11
    assert result.seconds == min(trial.seconds for trial in result.trials) < result.baseline_seconds


def test_a_strategy_of_the_callers_own():
    class Sevens:
        def propose(self, search):
            return filter(None, [search.find_new(lambda site: 7)])

    result = search(wide_space, strategy=Sevens(), trials=10)
    assert [set(trial.decisions.values()) for trial in result.trials] == [{1}, {8}]


def test_ask_and_tell():
    with Tuner(small_matmul(), space=branching_space, runner=bowl, strategy="exhaustive") as session:
        with pytest.raises(lw.TuningError, match="no candidate has been measured"):
            session.result()
        candidates = list(iter(session.ask, None))
        # The caller's favourite is the runner's worst, so the playoff must overrule it.
        trials = [session.tell(candidate, 1 / bowl(candidate)) for candidate in candidates]
        assert len(trials) == 9 and session.measure(session.ask(drawn)) in trials
        assert session.result().seconds == min(map(bowl, candidates))
        with pytest.raises(lw.ArgumentError, match="positive number"):
            session.tell(candidates[0], math.nan)
        with pytest.raises(lw.ArgumentError, match="expected a candidate"):
            session.measure(None)
    with pytest.raises(lw.TuningError, match="closed"):
        session.measure(candidates[0])


def test_the_optuna_example():
    pytest.importorskip("optuna")
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/optuna_search.py"))
    result = example["search"](lw.ops.matmul(48, 48, 48), trials=12, runner=bowl)
    assert 1 < len(result.trials) <= 13
    lw.verify(result.schedule)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_space_with_no_valid_candidate_names_the_commonest_refusals(strategy):
    def space(sch):
        _, _, k = sch.get_loops("C")
        if sch.get(sample(sch, [0, 1], likeliest=0)):
            sch.get_block("D")
        sch.parallel(sch.split(k, [None, sample(sch, [2, 4, 8], likeliest=2)])[0])

    with pytest.raises(lw.TuningError, match=r"(?s)no valid candidate.*parallel\(loop=k_0\).*no block named \"D\""):
        search(space, strategy=strategy, trials=10)


def test_a_search_whose_candidates_all_fail_gives_up():
    def refuse(candidate):
        raise lw.BuildError("too large")

    with pytest.raises(lw.TuningError, match="unbuilt: too large"):
        search(wide_space, runner=refuse, seconds=1e6)


def test_a_bug_in_a_space_is_not_swallowed():
    calls = itertools.count()

    def space(sch):
        wide_space(sch)
        assert next(calls) < 3

    with pytest.raises(AssertionError):
        search(space, trials=10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"func": "text"}, "lw.parse"),
        ({"seconds": 0}, "seconds must be a positive number"),
        ({"seconds": math.nan}, "seconds must be a positive number"),
        ({"trials": 1.5}, "trials must be a whole number"),
        ({"seed": -2}, "a seed must be"),
        ({"strategy": "guessing"}, "evolutionary, random, exhaustive"),
        ({"runner": "cloud"}, "unknown runner"),
        ({"runner": lambda candidate: "fast"}, "result of the runner function"),
        ({"space": 3}, "space must be a function"),
        ({"target": "tpu"}, "unknown target"),
        ({"sizes": {"n": 3}}, "no size named n"),
        ({"func": lw.ops.gemv("n", 8)}, "say at which to time it: n"),
        ({"database": 5}, "given by its path"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        lw.tune(**{"func": small_matmul(), "runner": bowl, "trials": 1, **options})
