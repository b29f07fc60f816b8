"""Other libraries' tensors as NumPy views, through DLPack.

`np.from_dlpack` cannot serve: it knows no bfloat16 and no device memory, and makes the view read-only for a capsule of
the unversioned protocol, or before NumPy 2.2.5 for any.
"""

from __future__ import annotations

import ctypes
import sys
import types
from typing import Any

import numpy as np

from loopwright.ir.dtypes import TYPES, load_types, size_in_bytes
from loopwright.ir.strides import compact_strides

_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_UNVERSIONED, _VERSIONED = b"dltensor", b"dltensor_versioned"
#: The flags of a tensor that is read-only, or a copy of the producer's.
_READ_ONLY_OR_COPIED = 0b11
#: Their arrays never change, but their capsules need not say so.
_IMMUTABLE_LIBRARIES = ("jax", "jaxlib", "pyarrow", "tensorflow")
#: The device types whose memory the CPU can address: its own, CUDA's and ROCm's pinned memory, and managed memory.
_ON_HOST = (1, 3, 11, 13)
_TYPES_BY_CODE = {(row.dlpack_code, 8 * size_in_bytes(name)): name for name, row in TYPES.items()}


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


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


def open_capsule(capsule: object) -> tuple[Tensor, int]:
    """The tensor, which is valid while the capsule lives, and its flags."""
    if (name := _capsule_name(capsule)) == _UNVERSIONED:
        return Tensor.from_address(_open_capsule(capsule, name)), 0
    if name == _VERSIONED and (managed := _Versioned.from_address(_open_capsule(capsule, name))).major == 1:
        return managed.tensor, managed.flags
    raise ValueError("its capsule holds no tensor of DLPack 1 or earlier")


def view_of(producer: Any, devices: tuple[int, ...] = _ON_HOST, **options: Any) -> np.ndarray[Any, np.dtype[Any]]:
    """A view of the producer's memory, which must be on one of these types of device. `options` go to `__dlpack__`.

    It is writable only if writes would reach a tensor that may change.
    """
    if is_torch_tensor(producer):
        if producer.is_neg():  # PyTorch would export the memory without the sign.
            raise ValueError("it is lazily negated; pass its .resolve_neg()")
        if producer.grad_fn is not None and sys.modules["torch"].is_grad_enabled():
            raise ValueError("no gradient would flow back to it; pass its .detach(), or call under torch.no_grad()")
        producer = producer.detach()
    try:
        capsule = producer.__dlpack__(**options, max_version=(1, 0))
    except TypeError:  # The protocol's way to find a producer from before version 1.
        capsule = producer.__dlpack__(**options)
    tensor, flags = open_capsule(capsule)
    if tensor.device_type not in devices:
        raise ValueError(f"it lies on a device of DLPack's type {tensor.device_type}")
    if (dtype := _TYPES_BY_CODE.get((tensor.code, tensor.bits))) is None or tensor.lanes != 1:
        raise ValueError(f"it has DLPack's type {tensor.code} of {tensor.bits} bits, which no program has")
    load_types(dtype)
    shape, element = tuple(tensor.shape[: tensor.ndim]), np.zeros(1, dtype)
    steps = tensor.strides[: tensor.ndim] if tensor.strides else compact_strides(shape)
    is_fixed = bool(flags & _READ_ONLY_OR_COPIED) or type(producer).__module__.split(".")[0] in _IMMUTABLE_LIBRARIES
    interface = {
        "version": 3,
        "data": (element.ctypes.data if 0 in shape else tensor.data + tensor.byte_offset, is_fixed),
        "typestr": element.dtype.str,
        "shape": shape,
        "strides": tuple(step * element.itemsize for step in steps),
    }
    # The capsule stays unconsumed, so it holds the memory for as long as the view lives, and then lets go of it.
    holder = types.SimpleNamespace(__array_interface__=interface, capsule=capsule, element=element)
    return np.asarray(holder).view(dtype)


def is_torch_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def announce_write(value: Any) -> None:
    """Tell PyTorch's autograd that a tensor changes, so that a backward pass which needs its old values fails."""
    if is_torch_tensor(value) and not value.is_inference():
        torch = sys.modules["torch"]
        if value.requires_grad and torch.is_grad_enabled():
            raise ValueError("it needs gradients, which a kernel does not give; call under torch.no_grad()")
        torch.autograd.graph.increment_version(value)
