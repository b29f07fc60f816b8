"""The runs of a space so far, as a tree of decisions. It tells where some decisions lead without another run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import attrs

from loopwright.tuning.search.decisions import Decision, Site

End = TypeVar("End")
#: A site of a run, the decision that a policy wished for there, and the one that was taken.
Turn = tuple[Site, Decision | None, Decision | None]


@attrs.define(eq=False)
class Paths(Generic[End]):
    """A point in a run: the `site` that comes next, or else what the run ended with.

    `branches` are by the decision that was taken. `fitted` has that decision for each wish that gave way to another.
    """

    site: Site | None = None
    end: End | None = None
    branches: dict[Decision | None, Paths[End]] = attrs.field(factory=dict)
    fitted: dict[Decision | None, Decision | None] = attrs.field(factory=dict)

    def add(self, turns: Iterable[Turn], end: End) -> End | None:
        """The end of the first run that went this way, or None if the same decisions led to other sites before."""
        node = self
        for site, wish, decision in turns:
            if node.end is not None or node.site not in (None, site):
                return None
            if wish is not None and wish != decision:
                node.fitted[wish] = decision
            node.site, node = site, node.branches.setdefault(decision, Paths())
        if node.site is None and node.end is None:
            node.end = end
        return node.end

    def find(self, wish_at: Callable[[Site, Iterable[Decision | None]], Decision | None]) -> End | None:
        """Where some wishes lead, if a run has gone that way. `wish_at` gets a site and the decisions known there."""
        node = self
        while (site := node.site) is not None:
            wish = wish_at(site, node.branches)
            if site.probs and isinstance(wish, int):
                wish = site.candidates[site.nearest_index(wish)]
            if (following := node.branches.get(node.fitted.get(wish, wish))) is None:
                return None
            node = following
        return node.end
