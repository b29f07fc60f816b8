"""`tvm.target`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from loopwright.backends.targets import cpu
from loopwright.backends.targets.gpu import GpuTarget
from loopwright.backends.targets.parser import parse_target

__all__ = ["Target"]

#: These describe the machine to TVM's search, and do not change the code.
_HINTS = ("num-cores", "keys", "tag", "max_threads_per_block", "max_shared_memory_per_block", "thread_warp_size")


def Target(target: Any = "llvm", host: object = None) -> cpu.Target | GpuTarget:
    """The target that text such as "llvm -mcpu=NAME", or a dict such as {"kind": "llvm"}, names."""
    if isinstance(target, Mapping):
        options = [f"-{key}={value}" for key, value in target.items() if key not in ("kind", *_HINTS)]
        target = " ".join([str(target.get("kind")), *options])
    if isinstance(target, str):
        target = " ".join(word for word in target.split() if word.lstrip("-").partition("=")[0] not in _HINTS)
    return parse_target(target)
