"""Who wins the final rounds."""

import math

import pytest

import loopwright as lw
from loopwright.tuning.measure.runner import FunctionRunner
from loopwright.tuning.search.playoff import play_off
from loopwright.tuning.search.trials import Candidate


@pytest.mark.parametrize(
    ("ratios", "wins"),
    [([1.01] * 9, True), ([0.99, 0.99, *[1.02] * 7], False), ([0.99, 0.99, *[1.08] * 7], True)],
    ids=["small and steady", "small and doubtful", "large and doubtful"],
)
def test_a_small_lead_wins_only_if_its_interval_confirms_it(ratios, wins):
    incumbent, challenger = (Candidate(lw.Schedule(lw.ops.gemv(4, 4))) for _ in range(2))
    rounds = iter(ratios)
    runner = FunctionRunner(lambda candidate: 1.0 if candidate is incumbent else 1 / next(rounds))
    assert (play_off(runner, incumbent, [challenger], math.inf).winner is challenger) == wins
