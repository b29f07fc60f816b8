"""DLPack's description of a tensor, and views of host tensors whose type NumPy does not take from it."""

from __future__ import annotations

import ctypes
from typing import Any

import attrs
import numpy as np

from loopwright.ir.dtypes import TYPES, load_types

_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
#: Where the tensor lies in each kind of capsule.
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def tensor_in(capsule: object) -> Tensor:
    """It is valid while the capsule lives."""
    if (name := _capsule_name(capsule)) not in _OFFSETS:
        raise ValueError("its capsule holds no tensor")
    return Tensor.from_address(_open_capsule(capsule, name) + _OFFSETS[name])


@attrs.define
class _AsIntegers:
    """A producer whose bfloat16 tensor is described as one of uint16."""

    producer: Any
    is_relabelled: bool = False

    def __dlpack__(self, **options: Any) -> object:
        tensor = tensor_in(capsule := self.producer.__dlpack__(**options))
        if (tensor.code, tensor.bits) == (TYPES["bfloat16"].dlpack_code, 16):
            load_types("bfloat16")
            tensor.code, self.is_relabelled = TYPES["uint16"].dlpack_code, True
        return capsule

    def __dlpack_device__(self) -> object:
        return self.producer.__dlpack_device__()


def host_view(producer: Any) -> np.ndarray[Any, np.dtype[Any]]:
    """`np.from_dlpack`, for bfloat16 too."""
    array = np.from_dlpack(integers := _AsIntegers(producer))  # type: ignore[arg-type, unused-ignore]
    return array.view("bfloat16") if integers.is_relabelled else array
