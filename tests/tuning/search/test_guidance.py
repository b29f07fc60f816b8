"""How the default space's own cost model guides a search."""

import collections

import pytest

import loopwright as lw
from loopwright import te
from loopwright.schedule.sampling.randomness import Random
from loopwright.tuning import Evolutionary, likeliest
from loopwright.tuning.auto.space import DefaultSpace
from loopwright.tuning.search.cost_model import BoostedTrees
from loopwright.tuning.search.features import PRIOR
from loopwright.tuning.search.guidance import stake
from loopwright.tuning.search.mutation import departures, mutate
from loopwright.tuning.search.state import Search
from loopwright.tuning.task import make_task
from support.scheduling import assert_keeps_result


def predicted(candidate):
    return 1e-9 * (candidate.predicted_cycles or 1e9)


def two_products():
    """The first takes nearly all of the time."""
    a, b, k = te.placeholder((200, 200), name="a"), te.placeholder((40, 40), name="b"), te.reduce_axis((0, 200), "k")
    large = te.compute((200, 200), lambda i, j: te.sum(a[i, k] * a[k, j], axis=k), "large")
    r = te.reduce_axis((0, 40), "r")
    return te.create_prim_func(
        [a, b, large, te.compute(b.shape, lambda i, j: te.sum(b[i, r] * b[r, j], axis=r), "small")]
    )


def test_a_search_starts_with_single_changes_to_the_block_that_costs_most():
    trials = lw.tune(two_products(), trials=6, runner=predicted, seed=0).trials
    changes = [list(departures(trial.choices)) for trial in trials[1:]]
    assert all(len(names) == 1 and names[0].startswith("large.") for names in changes)
    assert max(trial.predicted_cycles for trial in trials) < 1.3 * trials[0].predicted_cycles


def test_mutations_go_where_the_time_is():
    (first,), random = lw.tune(two_products(), trials=1, runner=predicted).trials, Random(0)
    children = (mutate(first.choices, random, lambda site: stake(site, first.features)) for _ in range(200))
    blocks = collections.Counter(name.split(".")[0] for child in children for name in departures(child))
    assert blocks["large"] > 10 * blocks["small"] > 0


def test_the_learned_model_keeps_the_order_of_the_analytic_one_and_corrects_it():
    pytest.importorskip("xgboost")
    rows = [{PRIOR: prior / 10, "plan:packing": packing} for prior in range(5, 10) for packing in (0, 1)] * 4
    model = BoostedTrees()
    model.fit(rows, [row[PRIOR] - 0.3 * row["plan:packing"] for row in rows])
    unseen = [{PRIOR: 1.0, "plan:packing": 0}, {PRIOR: 0.95, "plan:packing": 0}, {PRIOR: 1.0, "plan:packing": 1}]
    first, second, packed = model.predict(unseen)
    assert first > second > packed + 0.15


def test_the_model_learns_from_other_workloads():
    pytest.importorskip("xgboost")

    class Recording(BoostedTrees):
        def fit(self, rows, scores):
            sizes.append(len(rows))
            super().fit(rows, scores)

    sizes, func = [], lw.ops.matmul(48, 64, 32)
    search = Search(make_task(func), DefaultSpace(lw.parse_target("llvm")), seed=0)
    search.trials += lw.tune(func, trials=16, runner=predicted, seed=0).trials
    search.experience.append(list(lw.tune(lw.ops.matmul(16, 96, 40), trials=5, runner=predicted, seed=0).trials))
    search.attempt(likeliest)
    list(zip(range(3), Evolutionary(Recording()).propose(search), strict=False))
    assert sizes == [2 * 16 + 5]


def test_known_decisions_do_not_run_the_space_again():
    def space(sch):
        runs.append(factor := sch.get(sch.sample_categorical([2, 4], [0.75, 0.25], name="factor")))
        sch.split(sch.get_loops("C")[0], [None, factor])

    runs = []
    search = Search(make_task(lw.ops.matmul(8, 8, 8)), space, seed=0)
    search.claim(search.find_following({}).fingerprint)
    assert search.find_following({"factor": 1}) is None and search.find_following({"factor": 4}) is not None
    assert runs == [2, 4]


def test_the_generic_template_alone_has_tiles_and_orders():
    func = lw.ops.einsum("ik,kj->ij", (24, 40), (40, 48), dtype="int32")
    space = DefaultSpace(lw.parse_target("llvm"), generic=True)
    trials = lw.tune(func, space=space, trials=12, runner=predicted, seed=0, strategy="random").trials
    assert {trial.features["plan:template"] for trial in trials} <= {5, 11}
    orders = {trial.features.get("plan:order"): trial for trial in trials}
    assert {0, 1, 2} <= set(orders)
    for trial in orders.values():
        assert_keeps_result(func, trial.replay(func))
