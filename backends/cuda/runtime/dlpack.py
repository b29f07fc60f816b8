"""Device arrays, taken through DLPack without a copy."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import attrs
import numpy as np

from loopwright.backends.runtime.dlpack import is_torch_tensor, view_of
from loopwright.ir.errors import ArgumentError

#: DLPack's device types for CUDA memory, plain and managed.
_ON_GPU = (2, 13)
#: DLPack's name for the legacy default stream, on which every launch runs.
_DEFAULT_STREAM = 1
_REFUSALS = (AttributeError, BufferError, RuntimeError, TypeError, ValueError)


class DeviceView(np.ndarray[Any, np.dtype[Any]]):
    """The address and the layout of a device array, for the checks that NumPy arrays get. The host must not read it."""

    def __repr__(self) -> str:
        return f"<device array of {self.dtype}, shape {self.shape}>"

    __str__ = __repr__


@attrs.frozen(eq=False)
class DeviceArray:
    """`stand_in` is in host memory. It has the type and the shape of `view`, and is writable if that is."""

    owner: Any
    view: DeviceView
    stand_in: np.ndarray[Any, np.dtype[Any]]


def find_gpu(value: Any) -> int | None:
    """The number of the GPU on which a DLPack array lies. None for anything else."""
    if isinstance(value, np.ndarray | type) or not hasattr(value, "__dlpack_device__"):
        return None
    try:
        kind, device = value.__dlpack_device__()
    except _REFUSALS as error:
        raise _unshared(value, error) from None
    return int(device) if kind in _ON_GPU else None


def share(value: Any, device: int) -> DeviceArray:
    """The device's context must be current. The producer finishes writing the array before any launch reads it."""
    # PyTorch may remember a current device of its own, and exports only from that one.
    current = sys.modules["torch"].cuda.device(device) if is_torch_tensor(value) else contextlib.nullcontext()
    try:
        with current:
            view = view_of(value, _ON_GPU, stream=_DEFAULT_STREAM)
    except _REFUSALS as error:
        raise _unshared(value, error) from None
    stand_in: Any = np.ndarray(view.shape, view.dtype, np.zeros(1, view.dtype), 0, (0,) * view.ndim)
    stand_in.flags.writeable = view.flags.writeable
    return DeviceArray(value, view.view(DeviceView), stand_in)


def _unshared(value: Any, error: Exception) -> ArgumentError:
    return ArgumentError(f"a {type(value).__name__} cannot be shared through DLPack: {error}")
