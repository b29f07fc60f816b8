"""The blocks that a plan adds take decisions of their own, if they matter."""

import attrs
import pytest

import loopwright as lw
from loopwright.tuning import following
from loopwright.tuning.auto.cpu.templates.partial_results import PartialResults
from loopwright.tuning.auto.space import DefaultSpace
from loopwright.tuning.search.guidance import stake
from loopwright.tuning.search.mutation import options
from loopwright.tuning.search.state import Search
from loopwright.tuning.task import make_task

AVX2 = attrs.evolve(lw.parse_target("llvm -mcpu=znver3"), cores=2)
SPLIT_REDUCTION = {"C.template": PartialResults.number}


def attempt(func, decisions):
    return Search(make_task(func), DefaultSpace(AVX2), seed=0).attempt(following(decisions)).candidate


def sites_of(candidate, block):
    return [choice.site for choice in candidate.choices if choice.site.name.startswith(f"{block}.")]


def single_changes(func, decisions, block):
    first = attempt(func, decisions)
    changes = [{site.name: other} for site in sites_of(first, block) for other in list(options(site))[1:]]
    return first, [attempt(func, decisions | change) for change in changes]


def test_the_tile_under_a_split_reduction_can_be_changed_and_keeps_the_result():
    first, others = single_changes(lw.ops.matmul(7, 45, 4000, "int32"), SPLIT_REDUCTION, "C.C_rf")
    assert len({each.fingerprint for each in [first, *others]}) > 3
    for each in others:
        lw.verify(each.schedule)


def test_a_dearer_plan_for_a_part_raises_the_predicted_cycles():
    first, others = single_changes(lw.ops.matmul(7, 45, 4000), SPLIT_REDUCTION, "C.C_rf")
    cycles = [each.predicted_cycles for each in others]
    assert min(cycles) >= first.predicted_cycles and max(cycles) > 1.1 * first.predicted_cycles


def test_the_learned_model_sees_the_plan_of_the_part_that_does_the_work():
    first = attempt(lw.ops.matmul(7, 45, 4000), SPLIT_REDUCTION)
    assert first.decisions["C.template"] == PartialResults.number != first.estimates["plan:template"]
    assert "plan:rows" in first.estimates


def test_a_costly_packing_copy_has_decisions_with_a_stake_of_its_own():
    first = attempt(lw.ops.conv2d(1, 7, 7, 128, 128), {"conv.packing": 2})
    stakes = [stake(site, first.estimates) for site in sites_of(first, "conv.W_global")]
    assert stakes and all(0.1 <= each < 0.5 for each in stakes)


@pytest.mark.parametrize(
    ("func", "block"),
    [(lw.ops.conv2d(1, 7, 7, 128, 128).with_constants("W"), "conv"), (lw.ops.conv2d(1, 56, 56, 128, 128), "conv")],
    ids=["frozen", "cheap"],
)
def test_a_copy_that_no_timing_would_show_has_no_decisions(func, block):
    first = attempt(func, {f"{block}.packing": 2})
    assert "W_global" in first.text and not sites_of(first, f"{block}.W_global")
