"""What a space's own cost model tells a search: which decisions matter, and which changes cost least."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from loopwright.tuning.search.decisions import Choice, Decision, Site
from loopwright.tuning.search.features import PART, SHARE
from loopwright.tuning.search.mutation import options

#: The stake of a decision that belongs to no priced block, such as whether a stage that is gone should be inlined.
_UNKNOWN_STAKE = 0.15
#: The model may be wrong about which blocks matter.
_LEAST_STAKE = 0.01


def share_name(site: Site, features: Mapping[str, float], kind: str = SHARE) -> str:
    """The feature with the share of the site's block, or "". A site is named after its block, as in "C.rows"."""
    name = site.name
    while name := name.rpartition(".")[0]:
        if kind + name in features:
            return kind + name
    return ""


def stake(site: Site, features: Mapping[str, float]) -> float:
    """The share of the time that the site's block takes."""
    if not (name := share_name(site, features)):
        return _UNKNOWN_STAKE
    if part := share_name(site, features, PART):
        return max(features[name] * features[part], _LEAST_STAKE)
    # How a stage is grouped or restructured changes the stages around it too.
    return max(features[name], _LEAST_STAKE if site.name.count(".") == name.count(".") + 1 else _UNKNOWN_STAKE)


def expected_slowdown(choices: Sequence[Choice], features: Mapping[str, float]) -> float:
    """From the decisions alone, without running the space."""
    return 1 + sum(stake(each.site, features) * (price_ratio(each.site, each.decision) - 1) for each in choices)


def runners_up(choices: Sequence[Choice], features: Mapping[str, float]) -> Iterator[dict[str, Decision]]:
    """Single changes to `choices`, those first that have the most to gain and that the model likes nearly as well."""
    changes = [
        (stake(choice.site, features) / price_ratio(choice.site, other) ** 4 / 2**rank, choice.site.name, other)
        for choice in choices
        if choice.site.probs
        for rank, other in enumerate(other for other in options(choice.site) if other != choice.decision)
    ]
    return ({name: other} for _, name, other in sorted(changes, key=lambda change: -change[0]))


def price_ratio(site: Site, decision: Decision) -> float:
    """The price of a decision over that of the likeliest. The default space's odds fall with the square of a price."""
    if not site.probs or not isinstance(decision, int) or decision not in site.candidates:
        return 1.0
    return float((max(site.probs) / max(site.probs[site.candidates.index(decision)], 1e-4)) ** 0.5)
