"""The Gaussian process, and the features that it sees."""

import itertools
import math
import statistics

import loopwright as lw
from loopwright.tuning import Evolutionary, likeliest
from loopwright.tuning.search.decisions import Choice, Site
from loopwright.tuning.search.features import size_features
from loopwright.tuning.search.gaussian_process import most_promising
from loopwright.tuning.search.state import Search
from loopwright.tuning.task import make_task
from support.searches import bowl, small_matmul, wide_space


def test_it_learns_which_feature_matters():
    grid = [{"tile": 2**power, "idle": idle} for power in range(7) for idle in range(1, 9)]
    known, untried = grid[::3], [row for number, row in enumerate(grid) if number % 3]
    order = list(most_promising(known, [1 / (1 + abs(math.log2(row["tile"] / 16))) for row in known], untried))
    assert sorted(order) == list(range(len(untried)))
    assert [untried[position]["tile"] for position in order[:2]] == [16, 16]


def test_a_batch_does_not_ask_one_question_twice():
    untried = [{"tile": 100}, {"tile": 101}, {"tile": 1000}]
    first, second = itertools.islice(most_promising([{"tile": 1}, {"tile": 2}], [1, 1], untried), 2)
    assert first in (0, 1) and second == 2


def test_it_starts_inside_a_range():
    sizes = [{"tile": 2**power} for power in range(9)]
    assert 4 <= sizes[1 + next(most_promising(sizes[:1], [1], sizes[1:]))]["tile"] <= 64


def test_an_optimum_at_the_end_of_every_range_is_still_found():
    def corner(candidate):
        distances = [math.log2(value / (32, 1)[n % 2]) for n, value in enumerate(candidate.decisions.values())]
        return 1e-3 * (1 + sum(each**2 for each in distances))

    strategy = Evolutionary(None, starts_bayesian=True)
    assert (
        lw.tune(small_matmul(), space=wide_space, runner=corner, strategy=strategy, trials=64, seed=0).seconds == 1e-3
    )


def test_rows_may_lack_features_or_be_all_alike():
    assert list(most_promising([{"a": 1}, {"a": 1}], [1, 0.5], [{"a": 1}, {"b": 1}])) == [1, 0]
    assert list(most_promising([{}], [1], [{}, {}])) == [0, 1]


def test_sizes_are_multiplied_and_flags_are_not():
    choices = [
        Choice(Site("rows", "SamplePerfectTile", extent=24, n=2), (4, 6)),
        Choice(Site("flag", "SampleCategorical", (0, 1), (0.5, 0.5)), 1),
        Choice(Site("width", "SampleCategorical", (8, 16), (0.5, 0.5)), 16),
    ]
    assert size_features(choices) == {"rows:1": 6, "flag": 1, "width": 16, "width:area1": 96}


def test_a_bayesian_start_beats_blind_breeding():
    def mean_best(starts_bayesian):
        options = {"space": wide_space, "runner": bowl, "trials": 41}
        return statistics.mean(
            lw.tune(
                small_matmul(), strategy=Evolutionary(None, starts_bayesian=starts_bayesian), seed=seed, **options
            ).seconds
            for seed in range(3)
        )

    assert mean_best(True) < 0.75 * mean_best(False)


def test_batches_are_short_while_trials_are_few_but_follow_the_size_of_the_runner():
    def batch(trials, batch_size):
        search = Search(make_task(small_matmul()), wide_space, seed=0)
        search.trials += known[:trials]
        search.batch_size = batch_size
        search.attempt(likeliest)
        return len(list(itertools.islice(Evolutionary(None, starts_bayesian=True).propose(search), 50)))

    known = lw.tune(small_matmul(), space=wide_space, runner=bowl, strategy="random", trials=24, seed=0).trials
    assert [batch(1, 8), batch(24, 8), batch(1, 40), batch(1, 1)] == [1, 6, 5, 1]
