"""Reading an ONNX file, and the numbers of its tensors. External data is mapped into memory, not read."""

from __future__ import annotations

import math
import os
from pathlib import Path, PurePath

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from loopwright.backends.runtime.signature import Array
from loopwright.ir.dtypes import TYPES
from loopwright.models.errors import ModelError


def read_proto(path: Path) -> onnx.ModelProto:
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    except DecodeError:
        raise ModelError(f"{path} is not an ONNX model, or it is cut short") from None
    if not (proto.ir_version and proto.HasField("graph") and (proto.opset_import or proto.ir_version < 3)):
        raise ModelError(f"{path} is not an ONNX model, or it is cut short")
    return proto


def type_name(code: int) -> str:
    """NumPy's name for one of ONNX's element types."""
    if code == onnx.TensorProto.STRING:
        return "string"
    try:
        return str(onnx.helper.tensor_dtype_to_np_dtype(code).name)
    except KeyError:
        raise ModelError(f"{code} is not one of ONNX's element types") from None


class TensorReader:
    """For the model in the file `path`, or for one in memory, which can have no external data."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._mapped: dict[str, Array] = {}

    def read(self, tensor: onnx.TensorProto) -> Array:
        """The array keeps no part of the proto alive."""
        dtype, shape = type_name(tensor.data_type), tuple(tensor.dims)
        try:
            if min(shape, default=0) < 0:
                raise ValueError
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                if dtype in TYPES:
                    data = self._external(tensor, math.prod(shape) * np.dtype(dtype).itemsize)
                    return np.require(data.view(dtype), requirements="A").reshape(shape)
                packed = self._external(tensor, None).tobytes()
                tensor = onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=packed)
            return onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError):
            raise ModelError(f"the data of the tensor {tensor.name!r} is not that of a {dtype}{list(shape)}") from None

    def _external(self, tensor: onnx.TensorProto, needed: int | None) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, start = entries.get("location", ""), int(entries.get("offset") or 0)
        if location not in self._mapped:
            self._mapped[location] = self._map(location, tensor.name)
        whole = self._mapped[location]
        length = int(entries.get("length") or (len(whole) - start if needed is None else needed))
        if min(start, length) < 0 or start + length > len(whole):
            raise ModelError(
                f"the external data file {location} is cut short: it has {len(whole)} bytes, and the tensor "
                f"{tensor.name!r} is at {start} to {start + length}"
            )
        return whole[start : start + length]

    def _map(self, location: str, name: str) -> Array:
        if self._path is None:
            raise ModelError(f"the tensor {name!r} is in the external file {location}, so give the model by its path")
        path = Path(os.path.realpath(self._path.parent / location))
        # In a model hub's cache, the model and its data are both links into one other folder.
        folders = Path(os.path.realpath(self._path.parent)), Path(os.path.realpath(self._path)).parent
        is_relative = not PurePath(location).is_absolute() and os.pardir not in Path(os.path.normpath(location)).parts
        if not is_relative or not (path.is_relative_to(folders[0]) or path.parent == folders[1]):
            raise ModelError(f"the external data of the tensor {name!r} is at {location}, outside the model's folder")
        try:
            if not path.is_file():
                raise ModelError(f"the external data file {self._path.parent / location} is missing")
            return np.asarray(np.memmap(path, np.uint8, "r")) if path.stat().st_size else np.zeros(0, np.uint8)
        except OSError as error:
            raise ModelError(f"cannot read the external data file {location}: {error.strerror}") from None
