"""The errors and warnings of importing a model."""

from __future__ import annotations

from loopwright.ir.errors import LoopwrightError


class ModelError(LoopwrightError):
    """A model cannot be read, is not valid, or uses something that loopwright lacks."""


class FallbackWarning(UserWarning):
    """Under `torch.compile`, some operators or a whole graph run in PyTorch."""
