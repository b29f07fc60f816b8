"""What the scheduler's cost model expects of a schedule, as features that a learned model can correct."""

from __future__ import annotations

import math
from collections.abc import Iterable

import attrs

from loopwright.tuning.auto.cpu.arranging import Outcome
from loopwright.tuning.auto.cpu.pricing import LAUNCH_CYCLES
from loopwright.tuning.search.features import CYCLES, PART, SHARE, Features


def describe(outcomes: Iterable[Outcome]) -> Features:
    """Only the blocks' shares of the time have their names. All else means the same in every program."""
    blocks = [block for outcome in outcomes for block in outcome.blocks]
    if not (total := sum(block.cycles for block in blocks)):
        return {}
    features: Features = {CYCLES: total}
    for block in blocks:
        share, cost = block.cycles / total, block.cost
        features[SHARE + block.name] = features.get(SHARE + block.name, 0) + share
        features |= {PART + part.name: min(part.cycles / max(block.cycles, 1), 1) for part in block.parts}
        causes = {"compute": cost.compute, "traffic": cost.traffic, "stall": cost.stall}
        causes = {name: cycles / cost.speedup for name, cycles in causes.items()}
        for name, cycles in {**causes, "launches": cost.launches * LAUNCH_CYCLES}.items():
            features[f"model:{name}"] = features.get(f"model:{name}", 0) + share * cycles / max(cost.cycles, 1)
    hottest = max(blocks, key=lambda block: block.cycles)
    hottest = next((part for part in hottest.parts if 2 * part.cycles > hottest.cycles), hottest)
    features |= {"plan:template": hottest.plan.number, "plan:speedup": hottest.cost.speedup}
    features |= {"plan:cycles": math.log2(1 + hottest.cost.cycles)}
    features |= {f"plan:{name}": value for name, value in attrs.asdict(hottest.plan).items()}
    return {name: round(float(value), 4) for name, value in features.items()}
