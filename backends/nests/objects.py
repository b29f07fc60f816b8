"""Machine code for nests. That of recent ones is kept, so that a nest that has not changed is not compiled again."""

from __future__ import annotations

import threading
from collections.abc import Callable

from loopwright.backends.llvm.toolchain import prepare_object
from loopwright.backends.nests.lower import NestCode, generate_nest, merge_definitions
from loopwright.backends.nests.recent import Recent
from loopwright.backends.nests.split import KernelNest
from loopwright.backends.targets.cpu import Target

#: The object file that defines each recent nest. A file that several share counts for each.
COMPILED: Recent[bytes] = Recent(32 * 2**20)
#: Small nests share a module up to this much text, since a module costs LLVM as much as a small nest does.
_MODULE_BYTES = 64 * 1024


class NestCompiler:
    """Compiles the nests of one function. LLVM works on a full module in a thread while Python lowers the next nests.

    Call `join` in the end, even after an error, so that no thread outlives the build.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._objects: dict[bytes, list[str]] = {}
        self._seen: set[str] = set()
        self._waiting: list[NestCode] = []
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._made: list[tuple[bytes, list[str]]] = []

    def add(self, nest: KernelNest) -> NestCode:
        if sum(code.size for code in self._waiting) >= _MODULE_BYTES:
            self._start(self._prepare())
        code = generate_nest(nest, self._target)
        if code.symbol not in self._seen:
            self._seen.add(code.symbol)
            if known := COMPILED.get((code.symbol, self._target)):
                self._objects.setdefault(known, []).append(code.symbol)
            else:
                self._waiting.append(code)
        return code

    def finish(self) -> dict[bytes, list[str]]:
        """Object files, each with the symbols of the nests that are to be taken from it."""
        if self._waiting:
            self._prepare()()
        self.join()
        if self._failure:
            raise self._failure
        for compiled, symbols in self._made:
            self._objects.setdefault(compiled, []).extend(symbols)
            for symbol in symbols:
                COMPILED.put((symbol, self._target), compiled, len(compiled))
        return self._objects

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def _prepare(self) -> Callable[[], None]:
        """Make a module of the waiting nests, and give the call that compiles it."""
        self.join()
        symbols, text = [code.symbol for code in self._waiting], "\n".join(merge_definitions(self._waiting).values())
        emit, self._waiting = prepare_object([text], self._target, public=symbols), []

        def compile_module() -> None:
            try:
                self._made.append((emit(), symbols))
            except Exception as error:
                self._failure = error

        return compile_module

    def _start(self, compile_module: Callable[[], None]) -> None:
        try:
            (thread := threading.Thread(target=compile_module, name="loopwright-llvm")).start()
            self._thread = thread
        except RuntimeError:  # The system grants no more threads, or Python is shutting down.
            compile_module()
