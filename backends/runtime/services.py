"""The compiled services that kernels call: the driver, the thread pool, the heap and the float16 conversions.

Each is compiled when a kernel first needs it, kept in the disk cache, and never unloaded, since workers run in it.
"""

from __future__ import annotations

import ctypes
import functools
import os
import string
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import llvmlite

from loopwright.backends import abi, cache
from loopwright.backends.llvm.loader import Library
from loopwright.backends.llvm.lock import LOCK
from loopwright.backends.llvm.toolchain import compile_object
from loopwright.backends.runtime.plan import DRIVER, driver_text
from loopwright.backends.targets.cpu import Target, host_target
from loopwright.backends.targets.host import MAX_THREADS, system_of

_POOL_AND_HEAP = (abi.PARALLEL_FOR, abi.ALLOCATE, abi.FREE)
_HALF_CONVERSIONS = ("__extendhfsf2", "__truncsfhf2", "__truncdfhf2")
#: The number of `_SC_NPROCESSORS_ONLN` in Linux, and in macOS and FreeBSD.
_LINUX_PROCESSORS, _BSD_PROCESSORS = 84, 58
_RELAX = {
    "x86_64": ("call void @llvm.x86.sse2.pause()", "declare void @llvm.x86.sse2.pause()"),
    "aarch64": ("call void @llvm.aarch64.isb(i32 15)", "declare void @llvm.aarch64.isb(i32)"),
}


def load_code(code: bytes, exports: Sequence[str]) -> Library:
    """Load an object file, linked to the services that it names."""
    imports: dict[str, int] = {}
    with LOCK:
        if _names_any(code, _POOL_AND_HEAP):
            imports |= _pool_and_heap().addresses
        if _names_any(code, _HALF_CONVERSIONS):
            imports |= _half_conversions().addresses
    return Library(code, exports, imports)


def heap_addresses() -> Mapping[str, int]:
    with LOCK:
        return _pool_and_heap().addresses


def driver_address() -> int:
    with LOCK:
        return _driver().addresses[DRIVER]


def standalone_texts(text: str, objects: Iterable[bytes], target: Target) -> list[str]:
    """The LLVM IR of the services that a kernel needs, for a process without Python."""
    texts = [_pool_and_heap_text(target, False)] if any(f"@{name}" in text for name in _POOL_AND_HEAP) else []
    # Only LLVM knows whether it converts float16 with instructions or with calls.
    return texts + ([read_source("half")] if any(_names_any(code, _HALF_CONVERSIONS) for code in objects) else [])


def read_source(name: str, **values: object) -> str:
    return string.Template(Path(__file__).with_name(f"{name}.ll").read_text()).substitute(values)


def load_service(text: str, exports: Sequence[str]) -> Library:
    target = host_target()
    key = (text, llvmlite.__version__, target.triple, target.cpu, *sorted(target.features))
    library = Library(cache.fetch(key, lambda: compile_object([text], target, exports)), exports, {})
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # It must outlive even the interpreter's shutdown.
    return library


def _names_any(code: bytes, symbols: Sequence[str]) -> bool:
    return any(symbol.encode() + b"\0" in code for symbol in symbols)


def _pool_and_heap_text(target: Target, is_hosted: bool) -> str:
    (relax, declaration), (system, standalone) = _RELAX[target.architecture], system_of(target.triple).sources
    names = (system, "pool", "heap", *(("hosted",) if is_hosted else ("standalone", standalone)))
    online = _LINUX_PROCESSORS if "linux" in target.triple else _BSD_PROCESSORS
    return "\n".join([*(read_source(name, relax=relax, online_processors=online) for name in names), declaration])


@functools.cache
def _pool_and_heap() -> Library:
    text = _pool_and_heap_text(host_target(), True)
    library = load_service(text, (*_POOL_AND_HEAP, "lw_set_limits", "lw_after_fork"))
    set_limits = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(library.addresses["lw_set_limits"])
    set_limits(system_of().core_quota() or MAX_THREADS, system_of().memory_limit())
    os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(library.addresses["lw_after_fork"]))
    return library


@functools.cache
def _driver() -> Library:
    return load_service(driver_text(), [DRIVER])


@functools.cache
def _half_conversions() -> Library:
    return load_service(read_source("half"), _HALF_CONVERSIONS)
