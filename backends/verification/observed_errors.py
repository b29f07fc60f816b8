"""Tolerances for a program so deep that its worst-case bounds grow without limit, as a transformer layer's do."""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright.ir.dtypes import TYPES, is_float

#: Another order of the same sums errs about as much as the written one. This leaves room for luck on either side.
_MARGIN = 32
#: The error that is assumed at the least, in units in the last place of the largest result.
_LEAST_ULPS = 4
#: A tolerance above this share of the results' mean magnitude would let a wrong kernel pass.
_USELESS = 0.1
#: Fewer results than this may all be accurate by luck.
_LEAST_RESULTS = 8


def is_telling(exact: Any, tolerance: Any) -> bool:
    """Whether the tolerance of some result is small enough to show a fault."""
    values = np.abs(exact[np.isfinite(exact)].astype(np.float64))
    return bool((tolerance <= _USELESS * (values.mean() if values.size else 0)).any())


def observed_tolerance(exact: Any, computed: Any) -> Any:
    """From the float64 results of a program, and those that it gives unscheduled in its own types."""
    is_finite = np.isfinite(exact) & np.isfinite(computed)
    if not is_float(computed.dtype.name) or is_finite.sum() < _LEAST_RESULTS:
        return np.full(exact.shape, np.inf)
    values = exact[is_finite]
    least = _LEAST_ULPS * TYPES[computed.dtype.name].epsilon * np.abs(values).max()
    tolerance = _MARGIN * max(np.abs(computed[is_finite] - values).max(), least)
    return np.where(is_finite & (tolerance < _USELESS * np.abs(values).mean()), tolerance, np.inf)
