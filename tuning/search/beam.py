"""Beam search: look a few changes ahead under a cost model, and measure only what it expects most of."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

import attrs

from loopwright.ir.errors import ArgumentError
from loopwright.tuning.search.cost_model import CostModel
from loopwright.tuning.search.decisions import Choice, Decision
from loopwright.tuning.search.features import decision_features
from loopwright.tuning.search.guidance import price_ratio
from loopwright.tuning.search.mutation import Choices, departures, identity, options
from loopwright.tuning.search.state import Search
from loopwright.tuning.search.strategies import RandomSearch
from loopwright.tuning.search.trials import Candidate, Trial, fastest_first, scores_of

#: Trials before a learned model is asked, and the most that it learns from.
_WARM_UP, _MEMORY = 8, 1024
#: At each level, this many changes are scheduled for each place in the beam.
_BRANCHING = 3
#: A tiling may have thousands of options. Of the first `_LISTED`, a random `_OPTIONS` are considered at a time.
_LISTED, _OPTIONS = 4096, 24


@attrs.frozen
class _Node:
    """Decisions, with their measured or expected `seconds` and the `cycles` that the space's own model predicts."""

    choices: Choices
    seconds: float
    cycles: float | None = None


class BeamSearch:
    """Starts each round from the `width` fastest trials, and changes one decision at each of `depth` levels.

    The `width` candidates that are expected to be fastest go on to the next level, and the best `2 * width` of all
    levels are measured. They are ranked by the space's own cost model. If it has none, they are ranked by `model`,
    which learns from the trials, and without that by the probabilities of their decisions.
    """

    def __init__(self, model: CostModel | None = None, width: int = 4, depth: int = 2) -> None:
        if not all(isinstance(each, int) and each >= 1 for each in (width, depth)):
            raise ArgumentError(f"a beam's width and depth must be whole numbers from 1 on, not {width} and {depth}")
        self._model, self._width, self._depth = model, width, depth
        self._spent: set[Hashable] = set()
        self._chosen: collections.deque[Candidate] = collections.deque()
        self._draws = RandomSearch()

    def propose(self, search: Search) -> Iterator[Candidate]:
        draws = self._draws.propose(search)
        while not search.is_over:
            if not self._chosen:
                self._chosen.extend(self._look_ahead(search))
            if (candidate := self._chosen.popleft() if self._chosen else next(draws, None)) is None:
                return
            if search.is_new(candidate):
                yield candidate

    def _look_ahead(self, search: Search) -> list[Candidate]:
        trials = [trial for trial in search.trials if search.is_from_space(trial)]
        if not (ranking := fastest_first(trials, ("ok", "told", "slow"))):
            return []
        best = ranking[0].seconds or math.inf
        model = None if ranking[0].predicted_cycles else self._fit(trials, ranking)
        self._spent.update(identity(trial.choices) for trial in trials)
        beam = [_Node(each.choices, each.seconds or math.inf, each.predicted_cycles) for each in ranking[: self._width]]
        found: dict[str, tuple[float, Hashable, Candidate]] = {}
        for _ in range(self._depth):
            level: list[_Node] = []
            for parent, wish in self._rank_changes(search, beam, model, best):
                if search.is_over or len(level) >= _BRANCHING * self._width:
                    break
                if (candidate := search.find_following(departures(wish.choices))) is None:
                    self._spent.add(identity(wish.choices))
                elif candidate.fingerprint not in found:
                    cycles, seconds = candidate.predicted_cycles, wish.seconds
                    if cycles and parent.cycles:  # Only the ratio is trusted: the parent's own time is known better.
                        seconds = parent.seconds * cycles / parent.cycles
                    level.append(_Node(candidate.choices, seconds, cycles))
                    found[candidate.fingerprint] = seconds, identity(wish.choices), candidate
            beam = sorted(level, key=lambda node: node.seconds)[: self._width]
        chosen = sorted(found.values(), key=lambda entry: entry[0])[: 2 * self._width]
        self._spent.update(key for _, key, _ in chosen)
        return [candidate for _, _, candidate in chosen]

    def _fit(self, trials: Sequence[Trial], ranking: Sequence[Trial]) -> CostModel | None:
        if self._model is None or len(trials) < _WARM_UP:
            return None
        known = list(dict.fromkeys([*ranking[: self._width], *reversed(trials)]))[:_MEMORY]
        self._model.fit([decision_features(trial.choices) for trial in known], scores_of(known))
        return self._model

    def _rank_changes(
        self, search: Search, beam: Sequence[_Node], model: CostModel | None, best: float
    ) -> list[tuple[_Node, _Node]]:
        """Each untried change of one decision, after its parent. Ranking them takes no run of the space."""
        changes: dict[Hashable, tuple[_Node, _Node]] = {}
        for parent in beam:
            for position, choice in enumerate(parent.choices):
                for other in _other_options(search, choice):
                    choices = (*parent.choices[:position], Choice(choice.site, other), *parent.choices[position + 1 :])
                    if (key := identity(choices)) not in self._spent:
                        changes.setdefault(key, (parent, _Node(choices, parent.seconds * _slowdown(choice, other))))
        pairs = sorted(changes.values(), key=lambda _: search.random.bits())  # Ties must not favour the first sites.
        if model is not None and pairs:
            scores = model.predict([decision_features(wish.choices) for _, wish in pairs])
            pairs = [
                (parent, _Node(wish.choices, best / max(score, 1e-6)))
                for (parent, wish), score in zip(pairs, scores, strict=True)
            ]
        return sorted(pairs, key=lambda pair: pair[1].seconds)


def _other_options(search: Search, choice: Choice) -> list[Decision]:
    others = [each for each in itertools.islice(options(choice.site), _LISTED) if each != choice.decision]
    if len(others) <= _OPTIONS:
        return others
    return [others.pop(search.random.randrange(len(others))) for _ in range(_OPTIONS)]


def _slowdown(choice: Choice, other: Decision) -> float:
    """A return to a likelier decision is not expected to gain: the parent is in the beam for being fast without it."""
    return max(price_ratio(choice.site, other) / price_ratio(choice.site, choice.decision), 1)
