"""The errors and warnings of a search."""

from __future__ import annotations

from loopwright.ir.errors import LoopwrightError


class TuningError(LoopwrightError):
    """A search cannot start, or found no valid candidate."""


class DatabaseError(TuningError):
    """A tuning database cannot be used. The file is left as it was."""


class TuningWarning(UserWarning):
    """A search goes on, but not as it should."""
