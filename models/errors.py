"""The errors of importing a model."""

from __future__ import annotations

from loopwright.ir.errors import LoopwrightError


class ModelError(LoopwrightError):
    """A model cannot be read, is not valid, or uses something that loopwright lacks."""
