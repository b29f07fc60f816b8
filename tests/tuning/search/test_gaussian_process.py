"""The Gaussian process, and the features that it sees."""

import itertools
import math
import statistics

import loopwright as lw
from loopwright.tuning import Evolutionary
from loopwright.tuning.search.decisions import Choice, Site
from loopwright.tuning.search.features import size_features
from loopwright.tuning.search.gaussian_process import most_promising
from support.searches import bowl, small_matmul, wide_space


def test_it_learns_which_feature_matters():
    grid = [{"tile": 2**power, "idle": idle} for power in range(7) for idle in range(1, 9)]
    known, untried = grid[::3], [row for number, row in enumerate(grid) if number % 3]
    order = list(most_promising(known, [1 / (1 + abs(math.log2(row["tile"] / 16))) for row in known], untried))
    assert sorted(order) == list(range(len(untried)))
    assert [untried[position]["tile"] for position in order[:2]] == [16, 16]


def test_a_batch_does_not_ask_one_question_twice():
    untried = [{"tile": 1000}, {"tile": 1001}, {"tile": 100}]
    first, second = itertools.islice(most_promising([{"tile": 1}, {"tile": 2}], [1, 1], untried), 2)
    assert (first, second) == (1, 2)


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
