"""A stand-in for a space, which gives a policy the candidate of an earlier run without scheduling.

It assumes that a space does the same whenever it is given the same decisions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from loopwright.schedule.sampling.factoring import draw_factors
from loopwright.schedule.sampling.randomness import Random
from loopwright.tuning.errors import TuningError
from loopwright.tuning.search.decisions import Decision, Policy, Site
from loopwright.tuning.search.paths import Paths
from loopwright.tuning.search.state import Attempt


class DecisionTree:
    """`run` runs the space. It is called only for a decision that was never asked for at its place in the tree."""

    def __init__(self, run: Callable[[Policy], Attempt]) -> None:
        self._run = run
        self._paths: Paths[Attempt] = Paths()

    def attempt(self, policy: Policy, random: Random) -> Attempt:
        """What the space makes of a policy, which is asked once at each site, as in a real run."""
        wishes: dict[str, Decision | None] = {}

        def wish_at(site: Site, known: Iterable[Decision | None]) -> Decision | None:
            wish = _hashable(policy(site))
            wishes[site.name] = _draw(site, known, random) if wish is None else wish
            return wishes[site.name]

        found = self._paths.find(wish_at)
        return found or self._grow(lambda site: wishes[site.name] if site.name in wishes else policy(site))

    def _grow(self, policy: Policy) -> Attempt:
        asked: list[tuple[Site, Decision | None]] = []

        def noting(site: Site) -> Decision | None:
            asked.append((site, _hashable(policy(site))))
            return asked[-1][1]

        attempt = self._run(noting)
        taken = {choice.site.name: choice.decision for choice in attempt.choices}
        first = self._paths.add([(site, wish, taken.get(site.name, wish)) for site, wish in asked], attempt)
        if first is None:
            raise TuningError(
                "the space cannot be replayed: with the same decisions, it asked for other ones than before"
            )
        return first


def _hashable(wish: Decision | list[int] | None) -> Decision | None:
    return tuple(wish) if isinstance(wish, list) else wish


def _draw(site: Site, known: Iterable[Decision | None], random: Random) -> Decision | None:
    """A draw as the sampling instruction makes it. Only a run knows the valid compute locations, hence `known`."""
    if site.probs:
        return site.candidates[site.draw_index(random)]
    if site.kind == "SamplePerfectTile" and site.extent:
        return tuple(draw_factors(random, site.extent, site.n, site.limit))
    return random.choice(list(known))
