"""Object files loaded into this process. A library's memory is freed when the last reference to it goes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from loopwright.backends.llvm.toolchain import LOCK, target_machine
from loopwright.backends.target import host_target
from loopwright.ir.errors import BuildError

_serial_numbers = itertools.count()


class Library:
    """Loaded code. Its undefined symbols come from `imports`, and then from the process."""

    def __init__(self, code: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        with LOCK:
            try:
                self._resources = builder.link(_linker(), f"library{next(_serial_numbers)}")
            except RuntimeError as error:
                raise BuildError(f"the compiled code cannot be loaded into this process: {error}") from None
        self.addresses: dict[str, int] = {name: self._resources[name] for name in exports}


@functools.cache
def _linker() -> Any:
    # JITLink keeps a library's sections together, as the small code model needs, and reports a missing symbol where
    # MCJIT would abort.
    return llvm.create_lljit_compiler(target_machine(host_target()), use_jit_link=True, suppress_errors=True)
