"""Measured times of nests steer a search of a pipeline."""

import loopwright as lw
from loopwright.tuning.search.decisions import CATEGORICAL, Choice, Site
from loopwright.tuning.search.nest_shares import combine_best, measure_shares
from loopwright.tuning.search.trials import Trial


def trial(rows, seconds, status="ok"):
    sites = (Site(f"{block}.rows", CATEGORICAL, (1, 2, 4), (0.5, 0.25, 0.25)) for block in "ABC")
    features = {f"share:{block}": each / sum(seconds) for block, each in zip("ABC", seconds, strict=False)}
    return Trial("", "", tuple(map(Choice, sites, rows)), features, status, sum(seconds), "", 0)


def test_a_nest_is_divided_among_its_blocks_and_packing_counts_for_the_next():
    predicted = {"share:A": 0.1, "share:B": 0.3, "share:C": 0.6, "model:cycles": 5.0}
    shares = measure_shares(predicted, [("A, B, B_local", 4.0), ("W_packed", 1.0), ("C", 0.0)])
    assert shares == {"share:A": 0.2, "share:B": 0.6, "share:C": 0.2}
    assert measure_shares(predicted, []) == {}


def test_each_block_takes_its_decisions_from_the_trial_in_which_it_was_fastest():
    leader = trial((2, 1, 2), (1.0, 5.0, 3.0))
    others = [trial((4, 4, 4), (9.0, 4.0, 2.99)), trial((1, 1, 1), (0.5, 9.0, 9.0))]
    unlike = [trial((4, 2, 4), (0.1, 0.1)), trial((4, 2, 4), (0.1, 0.1, 90), "slow")]
    assert combine_best(leader, [leader, *others, *unlike]) == {"B.rows": 4, "C.rows": 2}


def test_the_second_candidate_is_scheduled_for_the_sizes_that_are_timed():
    func, seen = lw.ops.matmul("m", 256, 256), []
    lw.tune(func, sizes={"m": 3}, runner=lambda candidate: seen.append(candidate) or 1.0, trials=2)
    general, special = seen[:2]
    assert general.func.script() == lw.auto_schedule(func).mod["main"].script()
    assert special.decisions["root.for_sizes"] == 1 and "version" not in str(special.schedule.trace)
    assert "version" in str(general.schedule.trace)
    lw.verify(special.schedule)
