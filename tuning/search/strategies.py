"""Strategies: which candidates to measure next."""

from __future__ import annotations

import collections
import functools
import itertools
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Protocol

from loopwright.schedule.sampling.randomness import Random
from loopwright.tuning.search import gaussian_process
from loopwright.tuning.search.cost_model import CostModel
from loopwright.tuning.search.decisions import Decision, following, likeliest
from loopwright.tuning.search.features import CYCLES, PART, PRIOR, SHARE, Features, decision_features, size_features
from loopwright.tuning.search.guidance import expected_slowdown, runners_up, stake
from loopwright.tuning.search.mutation import (
    Choices,
    cross,
    departures,
    identity,
    mutate,
    mutator,
    options,
    rank_weights,
)
from loopwright.tuning.search.nest_shares import combine_best, priced_blocks
from loopwright.tuning.search.screening import SCREENED_TRIALS, Screening
from loopwright.tuning.search.state import Search
from loopwright.tuning.search.trials import Candidate, Trial, fastest_first, scores_of

#: Draws in a row that bring nothing new, after which what is left of a space is listed instead.
_PATIENCE = 64


class Strategy(Protocol):
    """A way to search. An object serves one search."""

    def propose(self, search: Search) -> Iterator[Candidate]:
        """New candidates, most promising first. It must stop once `search.is_over`.

        The tuner takes up to `search.batch_size`, measures them, and calls this again. So a strategy may stop after a
        few, to see their times. The search ends when it gives none.
        """


class Exhaustive:
    """Every candidate once: first those that depart from the likeliest decisions once, then twice, and so on."""

    def __init__(self) -> None:
        self._pending: collections.deque[Iterator[dict[str, Decision]]] = collections.deque([iter([{}])])

    def propose(self, search: Search) -> Iterator[Candidate]:
        while self._pending and not search.is_over:
            if (prefix := next(self._pending[0], None)) is None:
                self._pending.popleft()
                continue
            attempt = search.attempt(following(prefix))
            taken = {choice.site.name: choice.decision for choice in attempt.choices}
            if prefix.items() <= taken.items():  # Otherwise a decision gave way to one that has its own turn.
                self._pending.append(_branches(attempt.choices, len(prefix)))
                if attempt.candidate is not None and search.is_new(attempt.candidate):
                    yield attempt.candidate


def _branches(choices: Choices, start: int) -> Iterator[dict[str, Decision]]:
    """Each way to keep at least `start` decisions, and to take the next one otherwise."""
    for position in range(start, len(choices)):
        kept = {choice.site.name: choice.decision for choice in choices[:position]}
        site, taken = choices[position].site, choices[position].decision
        yield from ({**kept, site.name: option} for option in options(site) if option != taken)


class RandomSearch:
    """Independent draws, which follow the space's probabilities. No candidate comes twice."""

    def __init__(self) -> None:
        self._misses = 0
        self._rest = Exhaustive()

    def propose(self, search: Search) -> Iterator[Candidate]:
        while self._misses < _PATIENCE and not search.is_over:
            candidate = search.find_drawn()
            self._misses = 0 if candidate else self._misses + 1
            if candidate:
                yield candidate
        yield from self._rest.propose(search)


class Evolutionary:
    """Mutates and crosses the best trials' decisions. A cost model, if there is one, picks among the offspring.

    Offspring are ranked by their decisions alone, which takes microseconds. Only the best are scheduled, and the model
    may still turn one down when it sees the program. If the space has a cost model of its own, the search starts with
    that model's runners-up, changes most where most time is spent, and learns from other workloads too. In any other
    space, `starts_bayesian` leaves the first hundred or so picks to a Gaussian process, which at first also
    estimates candidates from their lowered programs.
    """

    #: Trials before the model is asked. Until then, half of the candidates are random draws.
    _WARM_UP = 16
    _PARENTS = 12
    _OFFSPRING = 192
    #: The Gaussian process adds a quarter to the trials at a time, and at least an eighth of a batch: on Ray, that is
    #: one candidate for each machine.
    _GROWTH, _LEAST_BATCH = 1 / 4, 1 / 8
    #: The most trials that the model learns from.
    _MEMORY = 1024

    def __init__(self, model: CostModel | None, *, starts_bayesian: bool = False) -> None:
        self._model, self._starts_bayesian = model, starts_bayesian
        self._wished: set[Hashable] = set()
        self._draws = RandomSearch()
        self._screening = Screening()
        self._turn = 0
        self._runners_up: Iterator[dict[str, Decision]] | None = None

    def propose(self, search: Search) -> Iterator[Candidate]:
        trials = [trial for trial in search.trials if search.is_from_space(trial)]
        parents = fastest_first(trials, ("ok", "told", "slow"))[: self._PARENTS]
        is_warm = len(trials) >= self._WARM_UP
        children = _breed(parents, search.random)
        blind = self._unguided(search, children)
        guided = self._guided(search, trials, parents, children) if is_warm and parents else iter(())
        draws = self._draws.propose(search)
        yield from self._openings(search, is_warm)
        if parents and len(priced_blocks(parents[0])) > 1 and not search.is_over:
            yield from filter(None, [search.find_following(combine_best(parents[0], trials))])
        is_early = len(trials) <= gaussian_process.MAX_TRIALS
        if self._starts_bayesian and is_early and parents and not parents[0].predicted_cycles:
            # Early on, each timing changes its next picks, so it waits for them.
            count = int(max(len(trials) * self._GROWTH, search.batch_size * self._LEAST_BATCH, 1))
            screened = self._screening.propose(search, trials, count) if len(trials) <= SCREENED_TRIALS else ()
            for number, pick in enumerate(itertools.chain(screened, self._bayesian(search, trials, children)), 1):
                yield pick
                if number >= count:
                    return
        # A blind candidate leads, so that the builders have work while the model learns.
        candidate = next(blind, None)
        while candidate := candidate or next(guided, None) or next(blind, None) or next(draws, None):
            yield candidate
            self._turn += 1
            candidate = next(draws, None) if self._turn % (16 if is_warm else 2) == 0 else None

    def _openings(self, search: Search, is_warm: bool) -> Iterator[Candidate]:
        if self._runners_up is None and (first := search.attempt(likeliest).candidate) is not None:
            changes = runners_up(first.choices, first.estimates) if first.estimates else iter(())
            self._runners_up = itertools.islice(changes, 0 if is_warm else self._WARM_UP - 1)
        for change in self._runners_up or ():
            if search.is_over:
                return
            if candidate := search.find_following(change):
                yield candidate

    def _unguided(self, search: Search, children: Iterator[Choices]) -> Iterator[Candidate]:
        misses = 0
        while misses < _PATIENCE and not search.is_over and (child := next(children, None)) is not None:
            candidate = self._realize(search, child)
            misses = 0 if candidate else misses + 1
            if candidate:
                yield candidate

    def _bayesian(self, search: Search, trials: Sequence[Trial], children: Iterator[Choices]) -> Iterator[Candidate]:
        """It makes no random draws. Instead some offspring go further afield, where the process knows least."""
        count, random = self._OFFSPRING, search.random
        far = [mutate(mutate(child, random), random) for child in itertools.islice(children, count // 3)]
        if not (offspring := self._untried([*far, *itertools.islice(children, count - len(far))], trials)):
            return
        known, untried = [size_features(trial.choices) for trial in trials], list(map(size_features, offspring))
        for position in gaussian_process.most_promising(known, scores_of(trials), untried):
            if search.is_over:
                return
            if candidate := self._realize(search, offspring[position]):
                yield candidate

    def _guided(
        self, search: Search, trials: Sequence[Trial], parents: Sequence[Trial], children: Iterator[Choices]
    ) -> Iterator[Candidate]:
        if (model := self._model) is None:
            return
        known = list(dict.fromkeys([*parents, *reversed(trials)]))[: self._MEMORY]
        scores, leader, least = scores_of(known), parents[0].features, _least_cycles(known)
        # Each trial is learned twice: as an offspring is seen before it is scheduled, and as after.
        rows = [_unscheduled(trial.choices, leader) for trial in known]
        rows += [row | _scheduled(trial.features, least) for row, trial in zip(rows, known, strict=True)]
        others = [each for each in search.experience if least and _least_cycles(each) and fastest_first(each)]
        for each in others:
            rows += map(partial(_scheduled, least=_least_cycles(each)), [trial.features for trial in each])
        model.fit(rows, scores * 2 + [score for each in others for score in scores_of(each)])
        offspring = self._untried(itertools.islice(children, self._OFFSPRING), parents)
        predicted = model.predict([_unscheduled(child, leader) for child in offspring]) if offspring else []
        threshold, may_reject = min(statistics.median(scores), 0.75), True
        for child in _varied(sorted(zip(predicted, offspring, strict=True), key=lambda pair: -pair[0]), parents[0]):
            if search.is_over:
                return
            if candidate := self._realize(search, child):
                row = _unscheduled(candidate.choices, leader) | _scheduled(search.features(candidate), least)
                may_reject = not may_reject or model.predict([row])[0] >= threshold
                if may_reject:
                    yield candidate

    def _untried(self, children: Iterable[Choices], trials: Sequence[Trial]) -> list[Choices]:
        self._wished.update(identity(trial.choices) for trial in trials)
        return [child for key, child in {identity(each): each for each in children}.items() if key not in self._wished]

    def _realize(self, search: Search, child: Choices) -> Candidate | None:
        if (key := identity(child)) in self._wished:
            return None
        self._wished.add(key)
        return search.find_following(departures(child))


def _breed(parents: Sequence[Trial], random: Random) -> Iterator[Choices]:
    """Offspring without end, most of them of the first parents."""
    weights = rank_weights(len(parents))

    @functools.cache
    def mutator_of(parent: Trial) -> Callable[[Random], Choices]:
        return mutator(parent.choices, partial(stake, features=parent.features) if parent.predicted_cycles else None)

    while parents:
        parent = parents[random.weighted(weights)]
        child = parent.choices
        if random.randrange(4) == 0:
            child = cross(child, random.choice(parents).choices, random)
        yield mutator_of(parent)(random) if child == parent.choices else child


def _least_cycles(trials: Sequence[Trial]) -> float:
    return min(filter(None, (trial.predicted_cycles for trial in trials)), default=0)


def _unscheduled(choices: Choices, leader: Mapping[str, float]) -> Features:
    prior = {PRIOR: 1 / expected_slowdown(choices, leader)} if CYCLES in leader else {}
    return decision_features(choices) | prior


def _scheduled(features: Mapping[str, float], least: float) -> Features:
    """The features with the predicted cycles as a score, which compares between workloads."""
    row = {name: value for name, value in features.items() if not name.startswith((CYCLES, SHARE, PART))}
    return row | ({PRIOR: least / features[CYCLES]} if least and CYCLES in features else {})


def _varied(ranked: Sequence[tuple[float, Choices]], leader: Trial) -> Iterator[Choices]:
    """The offspring in order, but those that change the same sites of the leader as an earlier one come last."""
    decisions, seen, repeats = leader.decisions, set(), []
    for _, child in ranked:
        sites = frozenset(each.site.name for each in child if decisions.get(each.site.name) != each.decision)
        if sites in seen:
            repeats.append(child)
        else:
            seen.add(sites)
            yield child
    yield from repeats
