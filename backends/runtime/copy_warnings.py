"""Telling the caller of a large argument that a call had to copy."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from loopwright.backends.runtime.signature import Array, Signature, shape_text
from loopwright.ir.errors import PerformanceWarning
from loopwright.ir.expr import Buffer
from loopwright.ir.frames import own_frames

#: Copying this many bytes takes some tens of microseconds, which is more than all the rest of a call from Python.
_LARGE = 2**20


class CopyWarnings:
    """Those of one kernel. Each parameter gets at most one."""

    def __init__(self, signature: Signature) -> None:
        self._outputs = signature.outputs
        self._warned: set[Buffer] = set()

    def note(self, copied: Iterable[tuple[Buffer, Array, bool]]) -> None:
        """Each entry has a parameter, its argument, and whether that overlaps an output."""
        for buffer, array, overlaps in copied:
            if array.nbytes >= _LARGE and buffer not in self._warned:
                self._warned.add(buffer)
                what = f"the argument for {buffer.name} ({array.nbytes / 2**20:.0f} MiB) is copied in each such call"
                why = _explain(buffer, array, overlaps, buffer in self._outputs)
                warnings.warn(f"{what}, because {why}", PerformanceWarning, stacklevel=own_frames())


def _explain(buffer: Buffer, array: Array, overlaps: bool, is_output: bool) -> str:
    def advice(conversion: str) -> str:
        return "pass a newly allocated array" if is_output else f"convert it once with {conversion}"

    if overlaps:
        return "it shares memory with an output; give the output an array of its own"
    if not array.dtype.isnative:
        return "its bytes are swapped; " + advice(f'.astype("{buffer.dtype}")')
    if not array.flags.aligned:
        return f"its elements are not aligned; {advice('.copy()')}"
    if buffer.strides is not None:
        return f"it lacks the declared strides {shape_text(buffer.strides)}; lay it out so, or use lw.jit"
    return f"it is not C-contiguous; {advice('np.ascontiguousarray')}, declare symbolic strides, or use lw.jit"
