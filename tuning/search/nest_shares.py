"""What the measured times of a pipeline's nests tell a search: where the time goes, and which changes to combine."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from loopwright.tuning.search.decisions import Decision
from loopwright.tuning.search.features import SHARE, Features
from loopwright.tuning.search.guidance import share_name
from loopwright.tuning.search.mutation import departures
from loopwright.tuning.search.trials import Trial

#: Another trial's decisions for a block are worth taking over if the block was this many times as fast there.
_LEAD = 1.02


def measure_shares(features: Mapping[str, float], nests: Sequence[tuple[str, float]]) -> Features:
    """Each priced block's share of the measured time. The blocks of one nest divide it as the model predicts.

    A nest with no such block, as one that packs an operand, counts for the next nest that has some.
    """
    total, waiting = sum(seconds for _, seconds in nests), 0.0
    shares: Features = collections.defaultdict(float)
    for title, seconds in nests:
        waiting += seconds
        weights = {key: features[key] + 1e-9 for name in title.split(", ") if (key := SHARE + name) in features}
        for key, weight in weights.items():
            shares[key] += waiting / total * weight / sum(weights.values())
        waiting *= not weights
    return {key: round(share, 4) for key, share in shares.items()}


def combine_best(leader: Trial, trials: Sequence[Trial]) -> dict[str, Decision]:
    """The leader's decisions, but for each block those of the trial in which that block was fastest."""
    blocks = priced_blocks(leader)
    alike = [trial for trial in trials if trial.status == "ok" and priced_blocks(trial) == blocks]
    donors = {block: min([leader, *alike], key=lambda trial: _seconds(trial, block, leader)) for block in blocks}
    decisions: dict[str, Decision] = {}
    for trial in dict.fromkeys([leader, *donors.values()]):
        own = [each for each in trial.choices if donors.get(share_name(each.site, trial.features), leader) is trial]
        decisions |= departures(own)
    return decisions


def priced_blocks(trial: Trial) -> set[str]:
    return {name for name in trial.features if name.startswith(SHARE)}


def _seconds(trial: Trial, block: str, leader: Trial) -> float:
    return (trial.seconds or 0) * trial.features[block] * (1 if trial is leader else _LEAD)
