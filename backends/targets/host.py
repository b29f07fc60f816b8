"""This machine's operating system, and the threads that kernels get on it."""

from __future__ import annotations

import os
import re
import sys

from loopwright.backends.systems.linux import Linux
from loopwright.backends.systems.portable import System
from loopwright.ir.errors import ArgumentError

MAX_THREADS = 256


def system_of(name: str = sys.platform) -> System:
    """That of a triple, or by default of this machine. `LOOPWRIGHT_SYSTEM=portable` treats Linux as any other."""
    return Linux() if "linux" in name and os.environ.get("LOOPWRIGHT_SYSTEM") != "portable" else System()


def thread_count() -> int:
    """The threads that parallel loops share. `@pool.wanted_threads` in runtime/pool.ll decides likewise."""
    if text := os.environ.get("LOOPWRIGHT_NUM_THREADS", "").strip():
        if not (text.isascii() and text.isdigit() and len(text) < 9 and 1 <= int(text) <= MAX_THREADS):
            expected = f"a whole number from 1 to {MAX_THREADS}"
            raise ArgumentError(f"LOOPWRIGHT_NUM_THREADS must be {expected}, but is {text!r}")
        return int(text)
    # It may list a count for each level of nesting. It is not ours, so a value that we cannot use is no error.
    outermost = re.match(r"\s*\+?0*(\d{1,3})(?!\d)", os.environ.get("OMP_NUM_THREADS", ""), re.ASCII)
    return int(outermost[1]) if outermost and 1 <= int(outermost[1]) <= MAX_THREADS else available_cores()


def available_cores() -> int:
    system = system_of()
    return min(system.allowed_cores(), system.core_quota() or MAX_THREADS, MAX_THREADS)
