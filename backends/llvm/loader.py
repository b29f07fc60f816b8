"""Object files loaded into this process. A library's memory is freed when the last reference to it goes."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from loopwright.backends.llvm.lock import LOCK
from loopwright.backends.llvm.toolchain import target_machine
from loopwright.backends.targets.cpu import host_target
from loopwright.ir.errors import BuildError

#: A linker keeps a few kilobytes for each library that it ever held, so linkers are replaced, and go with their last.
_LIBRARIES_PER_LINKER = 64
_serial_numbers = itertools.count()
_unreleased: list[tuple[Any, Any]] = []


class Library:
    """Loaded code. Its undefined symbols come from `imports`, and then from the process."""

    def __init__(self, code: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        with LOCK:
            _release_waiting()
            number = next(_serial_numbers)
            linker = _linker(number // _LIBRARIES_PER_LINKER)
            try:
                resources = builder.link(linker, f"library{number}")
            except RuntimeError as error:
                raise BuildError(f"the compiled code cannot be loaded into this process: {error}") from None
        self.addresses: dict[str, int] = {name: resources[name] for name in exports}
        # The finalizer holds both, so the garbage collector cannot take the linker first. A thread may be running the
        # code when the interpreter exits, so nothing is released then.
        weakref.finalize(self, _release, resources, linker).atexit = False


def _release(resources: Any, linker: Any) -> None:
    """A collection can run inside another library's call of llvmlite, where waiting for `LOCK` could deadlock."""
    _unreleased.append((resources, linker))
    if LOCK.acquire(blocking=False):
        try:
            _release_waiting()
        finally:
            LOCK.release()


def _release_waiting() -> None:
    while _unreleased:
        resources, _linker_kept_until_then = _unreleased.pop()
        resources.close()


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    # JITLink keeps a library's sections together, as the small code model needs, and reports a missing symbol where
    # MCJIT would abort.
    return llvm.create_lljit_compiler(target_machine(host_target()), use_jit_link=True, suppress_errors=True)
