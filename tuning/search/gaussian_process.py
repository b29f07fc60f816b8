"""A Gaussian process, which learns more from a few trials than trees do, and knows where it has seen none.

Its cost grows with the cube of the trials. Products are taken with `einsum`, which unlike BLAS wakes no threads to
disturb a timing.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

#: The most trials to give it. From 100 on, OpenBLAS would invert their matrix on several threads.
MAX_TRIALS = 96
#: The share of the scores' variance that is noise.
_NOISE = 0.05
#: The standard deviation of the scores before any is known. A few that are alike do not show that all are.
_PRIOR_SPREAD = 0.25
#: A candidate is taken to be this many standard deviations better than predicted.
_OPTIMISM = 3.0
#: The process knows least at the ends of the ranges of sizes, but the best seldom lies there. So a candidate starts
#: lower, by this many standard deviations times its eccentricity, until trials near it say otherwise.
_EDGE_HANDICAP = 1.0
#: Before any learning, rows at opposite ends of every feature have the correlation exp(-_DECAY).
_DECAY = 2.0
#: Steps of gradient ascent on the logarithms of the features' weights, their size, and the variance of their prior.
_STEPS, _STEP_SIZE, _PRIOR_VARIANCE = 6, 0.6, 1.5

_Rows = Sequence[Mapping[str, float]]


def most_promising(known: _Rows, scores: Sequence[float], untried: _Rows, offsets: Any = 0) -> Iterator[int]:
    """The positions of the `untried` rows, by the upper confidence bound of their scores plus their `offsets`.

    Each one counts as measured for those that follow, so that a batch does not ask one question many times.
    """
    points = _encode([*known, *untried])
    seen, unseen = points[: len(known)], points[len(known) :]
    spread = np.sqrt((len(scores) * np.var(scores) + _PRIOR_SPREAD**2) / (len(scores) + 1))
    targets = (np.array(scores) - np.mean(scores)) / spread
    distances = _distances(seen, seen)
    weights = _learn_weights(distances, targets)
    similarity = _correlate(_distances(unseen, seen), weights)
    influence = np.einsum("ui,ij->uj", similarity, _invert(_correlate(distances, weights)))
    means = np.einsum("ui,i->u", influence, targets) + offsets / spread
    variances = 1 - np.einsum("ui,ui->u", influence, similarity)
    means -= _EDGE_HANDICAP * _eccentricity(points)[len(known) :] * variances
    explained: list[Any] = []
    for _ in untried:
        best = int(np.argmax(means + _OPTIMISM * np.sqrt(np.maximum(variances, 0))))
        yield best
        means[best] = -np.inf
        covariance = _correlate(_distances(unseen, unseen[best, None]), weights)[:, 0]
        covariance -= np.einsum("ui,i->u", influence, similarity[best]) + sum(each * each[best] for each in explained)
        explained.append(covariance / np.sqrt(max(covariance[best], 0) + _NOISE))
        variances -= explained[-1] ** 2


def _encode(rows: _Rows) -> Any:
    """The features that vary, each on a logarithmic scale from 0 to 1. A missing value lies below the others."""
    names = sorted({name for row in rows for name in row})
    values = np.array([[row.get(name, np.nan) for name in names] for row in rows], float)
    values = np.sign(values) * np.log1p(np.abs(values))
    values = np.nan_to_num(values - np.nanmin(values, axis=0), nan=-1)
    spans = np.ptp(values, axis=0)
    return values[:, spans > 0] / spans[spans > 0]


def _eccentricity(points: Any) -> Any:
    """The mean squared distance from the middle, in half ranges. A feature with up to three values is no range."""
    ranges = points[:, [len(set(column)) > 3 for column in points.T]]
    return ((2 * ranges - 1) ** 2).sum(axis=1) / max(ranges.shape[1], 1)


def _distances(first: Any, second: Any) -> Any:
    """With the root, even neighbouring sizes are far apart, as they are where only one of them divides a loop."""
    return np.sqrt(np.abs(first[:, None] - second[None]))


def _correlate(distances: Any, weights: Any) -> Any:
    return np.exp(-np.einsum("ijf,f->ij", distances, weights))


def _invert(correlations: Any) -> Any:
    return np.linalg.inv(correlations + _NOISE * np.eye(len(correlations)))


def _learn_weights(distances: Any, targets: Any) -> Any:
    """How much each feature matters: the weights under which the scores are likeliest."""
    usual = _DECAY / max(distances.shape[-1], 1)
    weights = np.full(distances.shape[-1], usual)
    for _ in range(_STEPS):
        correlations = _correlate(distances, weights)
        inverse = _invert(correlations)
        fitted = np.einsum("ij,j->i", inverse, targets)
        slopes = np.einsum("ij,ijf->f", (inverse - np.outer(fitted, fitted)) * correlations, distances) / 2
        gradient = slopes * weights - np.log(weights / usual) / _PRIOR_VARIANCE
        weights *= np.exp(np.clip(_STEP_SIZE * gradient, -0.7, 0.7))
    return weights
