"""One call of a GPU kernel: its checked arguments, and the sizes of its launches and temporaries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from loopwright.backends.cuda.pipeline import Lowered
from loopwright.backends.cuda.runtime.dlpack import DeviceView
from loopwright.backends.runtime.signature import Array, Param, Signature, mismatch
from loopwright.backends.runtime.staging import Staged
from loopwright.backends.targets.gpu import find_excess
from loopwright.ir.arith.size_equations import find_value
from loopwright.ir.errors import KernelError
from loopwright.ir.expr import Buffer


class Call(Staged):
    """`arrays` are in the declared layout, by slot. `extents` has the six extents of each launch."""

    def __init__(self, lowered: Lowered, signature: Signature, arguments: Mapping[Param, Any], device: int) -> None:
        super().__init__(signature, arguments)
        self.arguments, self.device = arguments, device
        sizes = dict.fromkeys(signature.sizes, 0) | self._sizes
        buffers = {slot: param for slot, param in enumerate(signature.params) if isinstance(param, Buffer)}
        self.arrays: dict[int, Array] = {slot: self._ready[buffer] for slot, buffer in buffers.items()}
        self.outputs = {slot for slot, buffer in buffers.items() if buffer in signature.outputs}
        self.temporary_bytes = {slot: storage.find_bytes(sizes) or 0 for slot, storage in lowered.storage.items()}
        self.extents: list[Sequence[int]] = []
        for launch in lowered.launches:
            self.extents.append([find_value(extent, sizes) or 0 for extent in launch.extents])
            if excess := find_excess(self.extents[-1]):
                raise KernelError(f"{launch.title} cannot be launched for these sizes: {excess}")

    def _copy(self, buffer: Buffer, array: Array) -> Array:
        if isinstance(array, DeviceView):
            expected = "a device array in the declared layout (compact by default) that overlaps no output"
            raise mismatch(buffer, expected, f"one with strides {array.strides} in bytes; pass a contiguous copy")
        return super()._copy(buffer, array)
