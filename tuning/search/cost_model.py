"""A learned ranking of candidates."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from loopwright.ir.frames import own_frames
from loopwright.tuning.errors import TuningWarning
from loopwright.tuning.search.features import PRIOR


class CostModel(Protocol):
    """Predicts a candidate's score, the best time divided by its own: 1 for the best, and 0 for one that failed."""

    def fit(self, rows: Sequence[Mapping[str, float]], scores: Sequence[float]) -> None:
        """Learn from all trials so far."""

    def predict(self, rows: Sequence[Mapping[str, float]]) -> Sequence[float]: ...


class BoostedTrees:
    """Gradient-boosted trees, from xgboost. Good candidates weigh most, since only their order matters.

    Where a row has the score that the space's own model gives, the trees start from that and learn its error.
    """

    _ROUNDS = 32

    def __init__(self) -> None:
        import xgboost

        self._xgboost: Any = xgboost
        self._columns: dict[str, int] = {}
        self._booster: Any = None
        self._fits = 0

    def fit(self, rows: Sequence[Mapping[str, float]], scores: Sequence[float]) -> None:
        self._columns = {name: column for column, name in enumerate(sorted({name for row in rows for name in row}))}
        labels = np.array(scores)
        errors = labels - _priors(rows)
        data = self._xgboost.DMatrix(self._matrix(rows), label=errors, weight=0.25 + labels**2, nthread=1)
        # Each fit sees other samples of the data, so that the search is not held by one model's mistakes.
        self._fits += 1
        settings = {"max_depth": 4, "eta": 0.25, "subsample": 0.85, "colsample_bynode": 0.6, "min_child_weight": 0.4}
        settings |= {"lambda": 0.5, "max_bin": 32, "nthread": 1, "seed": self._fits, "verbosity": 0}
        self._booster = self._xgboost.train(settings, data, self._ROUNDS)

    def predict(self, rows: Sequence[Mapping[str, float]]) -> Sequence[float]:
        return [float(score) for score in self._booster.inplace_predict(self._matrix(rows)) + _priors(rows)]

    def _matrix(self, rows: Sequence[Mapping[str, float]]) -> Any:
        matrix = np.full((len(rows), max(len(self._columns), 1)), np.nan, np.float32)
        for line, row in zip(matrix, rows, strict=True):
            known = [name for name in row if name in self._columns]
            line[[self._columns[name] for name in known]] = [row[name] for name in known]
        return matrix


def _priors(rows: Sequence[Mapping[str, float]]) -> Any:
    return np.array([row.get(PRIOR, 0.0) for row in rows])


def find_default_model() -> CostModel | None:
    try:
        return BoostedTrees()
    except ImportError:
        message = 'xgboost is not installed, so most of a search is unguided; pip install "loopwright[tune]"'
    except Exception as error:  # It raises classes of its own when its library, or macOS's libomp, is missing.
        message = f"xgboost cannot be loaded, so most of a search is unguided: {' '.join(str(error).split())}"
    warnings.warn(message, TuningWarning, stacklevel=own_frames())
    return None
