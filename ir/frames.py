"""Placing a warning at the user's call, however deep in loopwright it arises."""

from __future__ import annotations

import itertools
import sys
import traceback


def own_frames() -> int:
    """The frames of loopwright on top of the stack, this one included. It is the caller's level in a warning."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return len(list(itertools.takewhile(lambda name: name.startswith("loopwright."), modules)))
