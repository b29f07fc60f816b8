"""Device arrays, taken through DLPack without a copy."""

from __future__ import annotations

import types
from typing import Any

import attrs
import numpy as np

from loopwright.backends.runtime.dlpack import tensor_in
from loopwright.ir.dtypes import TYPES, load_types, size_in_bytes
from loopwright.ir.errors import ArgumentError
from loopwright.ir.strides import compact_strides

#: DLPack's device types for CUDA memory, plain and managed.
_ON_GPU = (2, 13)
_TYPES_BY_CODE = {(row.dlpack_code, 8 * size_in_bytes(name)): name for name, row in TYPES.items()}
#: DLPack's name for the legacy default stream, on which every launch runs.
_DEFAULT_STREAM = 1


class DeviceView(np.ndarray[Any, np.dtype[Any]]):
    """The address and the layout of a device array, for the checks that NumPy arrays get. The host must not read it."""

    def __repr__(self) -> str:
        return f"<device array of {self.dtype}, shape {self.shape}>"

    __str__ = __repr__


@attrs.frozen(eq=False)
class DeviceArray:
    """`stand_in` has the type and the shape of `view`, in host memory."""

    view: DeviceView
    stand_in: np.ndarray[Any, np.dtype[Any]]
    device: int


def find_device_array(value: Any) -> DeviceArray | None:
    """None unless `value` is a DLPack array on a GPU. Its producer finishes writing it before any launch reads it."""
    if isinstance(value, np.ndarray | type) or not hasattr(value, "__dlpack_device__"):
        return None
    try:
        kind, device = value.__dlpack_device__()
        if kind not in _ON_GPU:
            return None
        if getattr(value, "is_neg", bool)():
            raise ValueError("it is lazily negated; pass its .resolve_neg()")
        capsule = value.__dlpack__(stream=_DEFAULT_STREAM)
        tensor = tensor_in(capsule)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"a {type(value).__name__} cannot be shared through DLPack: {error}") from None
    if (dtype := _TYPES_BY_CODE.get((tensor.code, tensor.bits))) is None or tensor.lanes != 1:
        raise ArgumentError(
            f"a device array has DLPack's type {tensor.code} of {tensor.bits} bits, which no program has"
        )
    load_types(dtype)
    shape, element = tuple(tensor.shape[axis] for axis in range(tensor.ndim)), np.zeros(1, dtype)
    steps = [tensor.strides[axis] for axis in range(tensor.ndim)] if tensor.strides else compact_strides(shape)
    interface = {
        "version": 3,
        "data": (element.ctypes.data if 0 in shape else tensor.data + tensor.byte_offset, False),
        "typestr": element.dtype.str,
        "shape": shape,
        "strides": tuple(step * element.itemsize for step in steps),
    }
    # The capsule stays unconsumed, so it holds the memory for as long as the view lives, and then lets go of it.
    holder = types.SimpleNamespace(__array_interface__=interface, capsule=capsule, element=element)
    stand_in: Any = np.ndarray(shape, dtype, element, 0, (0,) * len(shape))
    return DeviceArray(np.asarray(holder).view(dtype, DeviceView), stand_in, int(device))
