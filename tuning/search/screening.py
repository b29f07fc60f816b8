"""The first picks in a space with no cost model: several candidates are estimated for each one that is measured.

One Gaussian process looks for candidates that are estimated to be fast. Another learns from the trials where the
estimates are wrong, and picks among those candidates.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from loopwright.tuning.search.decisions import following
from loopwright.tuning.search.features import size_features
from loopwright.tuning.search.gaussian_process import MAX_TRIALS, most_promising
from loopwright.tuning.search.mutation import Choices, departures, identity, mutate, rank_weights
from loopwright.tuning.search.state import Search
from loopwright.tuning.search.trials import Candidate, Trial, scores_of

#: After this many trials, the estimates have little left to tell.
SCREENED_TRIALS = 40
#: The candidates that are estimated before the first pick, for each pick, and between two fits of the process.
_AT_FIRST, _FOR_A_PICK, _FOR_A_FIT = 16, 4, 5
#: Estimates take at most this share of a search's seconds.
_TIME_SHARE = 1 / 5
#: From this many trials on, the estimates are used only while they have this correlation with the scores.
_TRIALS_TO_JUDGE, _LEAST_CORRELATION = 6, 0.7
_PARENTS, _OFFSPRING = 12, 128
#: How firmly speed is taken to be proportional to the estimated one, in the unit of its summed squared deviations.
_PRIOR_WEIGHT = 0.3


class Screening:
    def __init__(self) -> None:
        #: The estimated speed of each program by its fingerprint. None for a trial that the space no longer gives.
        self._speeds: dict[str, float | None] = {}
        self._pool: list[Candidate] = []
        self._wished: set[Hashable] = set()
        self._spent = 0.0

    def propose(self, search: Search, trials: Sequence[Trial], count: int) -> Iterator[Candidate]:
        """Candidates, best first, of which about `count` will be taken. There are none without useful estimates."""
        start = time.monotonic()
        end = start + (search.deadline - start + self._spent) * _TIME_SHARE - self._spent
        known = [trial for trial in trials if self._find_speed(search, trial, end)]
        is_useful = time.monotonic() < end and any(trial.seconds for trial in known) and self._is_trusted(known)
        if is_useful:
            self._wished.update(identity(trial.choices) for trial in trials)
            self._fill(search, known, count, end)
        self._spent += time.monotonic() - start
        if is_useful and (untried := list(filter(search.is_new, self._pool))):
            errors, expected = self._compare(known, untried)
            rows = [size_features(trial.choices) for trial in known]
            for position in most_promising(rows, errors, [size_features(each.choices) for each in untried], expected):
                yield untried[position]

    def _is_trusted(self, known: Sequence[Trial]) -> bool:
        """Whether the estimates explain the trials. Where caches or the caller's own function decide, they do not."""
        speeds, scores = self._speeds_of(known), np.array(scores_of(known))
        covariance = np.mean((speeds - speeds.mean()) * (scores - scores.mean()))
        return len(known) < _TRIALS_TO_JUDGE or covariance > _LEAST_CORRELATION * speeds.std() * scores.std()

    def _find_speed(self, search: Search, trial: Trial, end: float) -> float | None:
        if trial.fingerprint not in self._speeds and time.monotonic() < end:
            again = search.attempt(following(trial.decisions)).candidate
            is_same = again is not None and again.fingerprint == trial.fingerprint
            self._speeds[trial.fingerprint] = 1 / search.estimate_cycles(again) if again and is_same else None
        return self._speeds.get(trial.fingerprint)

    def _speeds_of(self, programs: Sequence[Trial] | Sequence[Candidate]) -> Any:
        return np.array([self._speeds[each.fingerprint] for each in programs], np.float64)

    def _fill(self, search: Search, known: Sequence[Trial], count: int, end: float) -> None:
        """Estimate enough candidates for the picks so far and `count` more. A caller may have taken fewer than that."""
        taken = sum(not search.is_new(candidate) for candidate in self._pool)
        wanted = _AT_FIRST + _FOR_A_PICK * (taken + count)
        while len(self._pool) < wanted and time.monotonic() < end:
            if not self._extend(search, known, min(wanted - len(self._pool), _FOR_A_FIT), end):
                break

    def _extend(self, search: Search, known: Sequence[Trial], count: int, end: float) -> bool:
        """Estimate up to `count` offspring of the best that are measured or estimated. False if none was new."""
        untried, before = list(filter(search.is_new, self._pool)), len(self._pool)
        scores = np.concatenate([scores_of(known), self._compare(known, untried)[1]])
        order = np.argsort(-scores, kind="stable")
        # The process needs bad examples too, so what it cannot take is left out evenly.
        order = order[np.linspace(0, len(order) - 1, min(len(order), MAX_TRIALS)).astype(int)]
        choices = [*(trial.choices for trial in known), *(candidate.choices for candidate in untried)]
        ranked = [choices[position] for position in order]
        if offspring := self._breed(search, ranked[:_PARENTS]):
            rows = list(map(size_features, ranked))
            for position in most_promising(rows, scores[order], list(map(size_features, offspring))):
                self._add(search, offspring[position])
                if len(self._pool) >= before + count or time.monotonic() >= end or search.is_over:
                    break
        return len(self._pool) > before

    def _breed(self, search: Search, parents: Sequence[Choices]) -> list[Choices]:
        """A third of them go further afield."""
        random, weights, found = search.random, rank_weights(len(parents)), {}
        for changes in itertools.islice(itertools.cycle((1, 1, 3)), _OFFSPRING):
            child = parents[random.weighted(weights)]
            for _ in range(changes):
                child = mutate(child, random)
            found[identity(child)] = child
        return [child for key, child in found.items() if key not in self._wished]

    def _add(self, search: Search, wish: Choices) -> None:
        self._wished.add(identity(wish))
        candidate = search.find_following(departures(wish))
        if candidate is not None and candidate.fingerprint not in self._speeds:
            self._speeds[candidate.fingerprint] = 1 / search.estimate_cycles(candidate)
            self._pool.append(candidate)

    def _compare(self, known: Sequence[Trial], untried: Sequence[Candidate]) -> tuple[Any, Any]:
        """Fit a line from estimated speeds to scores. Gives the trials' scores above it, and its own for the rest."""
        scores = np.array(scores_of(known))
        speeds = np.concatenate([self._speeds_of(known), self._speeds_of(untried)])
        speeds /= speeds[: len(known)].max()
        own = speeds[: len(known)]
        deviations, proportion = own - own.mean(), scores.mean() / own.mean()
        slope = (np.sum(deviations * scores) + _PRIOR_WEIGHT * proportion) / (np.sum(deviations**2) + _PRIOR_WEIGHT)
        line = scores.mean() + max(slope, 0) * (speeds - own.mean())
        return scores - line[: len(known)], line[len(known) :]
