"""ONNX's `Backend` interface. A model is compiled when it is run, for the shapes that its inputs then have."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from loopwright.backends.runtime.signature import Array
from loopwright.backends.targets.cpu import host_target
from loopwright.ir.builders.values import as_items
from loopwright.ir.errors import ArgumentError, KernelError
from loopwright.models.graph import nodes_of
from loopwright.models.model import Model
from loopwright.models.onnx.importer import Input, OnnxModel, read_model
from loopwright.models.onnx.nodes import UnknownValueError
from loopwright.models.runtime.executable import ModelKernel, build_model

#: How many kernels a prepared model keeps, for the latest shapes and values.
_KEPT = 16


class PreparedModel(BackendRep):
    """An input whose values decide a shape is compiled in, so other values of it need another kernel."""

    def __init__(self, model: OnnxModel) -> None:
        self._model, self._deciding = model, set[str]()
        self._kernels: dict[Hashable, ModelKernel] = {}

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are in order, or a dict. The outputs are a tuple that their names index too."""
        arrays, names = self._by_name(inputs), self._model.body.outputs
        kernel = self._kernels.pop(self._key(arrays), None) or self._build(arrays)
        self._kernels = dict(list(self._kernels.items())[1 - _KEPT :]) | {self._key(arrays): kernel}
        results = kernel(*(array for name, array in arrays.items() if name not in self._deciding))
        by_name = dict(zip(dict.fromkeys(names), as_items(results), strict=True))
        return namedtupledict("Outputs", names)(*(np.asarray(by_name[name]) for name in names))

    def _by_name(self, inputs: Any) -> dict[str, Array]:
        declared = self._model.inputs
        if not isinstance(inputs, Mapping):
            inputs = as_items(inputs)
            inputs = dict(zip(declared, inputs, strict=True)) if len(inputs) == len(declared) else {None: None}
        if inputs.keys() != declared.keys():
            raise KernelError(f"the model takes these inputs: {', '.join(declared) or 'none'}")
        arrays = {name: np.asarray(inputs[name], order="C") for name in declared}
        for name, array in arrays.items():
            dtype, shape = declared[name].dtype, declared[name].shape
            pairs = zip(shape or (), array.shape, strict=False)
            fits = shape is None or (len(shape) == array.ndim and all(isinstance(a, str) or a == b for a, b in pairs))
            if not fits or array.dtype.name != dtype:
                wanted = dtype if shape is None else f"{dtype}[{', '.join(map(str, shape))}]"
                raise KernelError(f"the input {name} must be {wanted}, not {array.dtype.name}{list(array.shape)}")
        return arrays

    def _key(self, arrays: Mapping[str, Array]) -> Hashable:
        return tuple((x.shape, x.tobytes() if name in self._deciding else None) for name, x in arrays.items())

    def _build(self, arrays: Mapping[str, Array]) -> ModelKernel:
        while True:
            inputs = {name: Input(x.dtype.name, x.shape) for name, x in arrays.items() if name not in self._deciding}
            weights = {**self._model.body.weights, **{name: arrays[name].copy() for name in self._deciding}}
            fixed = attrs.evolve(self._model, inputs=inputs, body=attrs.evolve(self._model.body, weights=weights))
            try:
                return build_model(Model(fixed, fixed.name), host_target(), {})
            except UnknownValueError as error:
                if not (sources := _inputs_beneath(error)):
                    raise
                self._deciding |= sources


def _inputs_beneath(error: UnknownValueError) -> set[str]:
    tensors = [error.tensor] if error.tensor else []
    tensors += [operand for node in nodes_of(tensors) for operand in node.operands]
    return {tensor.name for tensor in tensors if tensor in tensor.builder.inputs}


class OnnxBackend(Backend):
    """loopwright as an `onnx.backend.base.Backend`, for the device "CPU"."""

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise ArgumentError(f"a model runs on the device CPU, not on {device}")
        return PreparedModel(read_model(model))

    @classmethod
    def run_model(cls, model: Any, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device).run(inputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """In the opset `opset_version`, which by default is the newest."""
        helper, names = onnx.helper, [name for name in node.input if name]
        if len(names) != len(inputs):
            raise KernelError(f"the node takes these inputs: {', '.join(names) or 'none'}")
        arrays = dict(zip(names, map(np.asarray, inputs), strict=True))
        types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in arrays.items()}
        declared = [helper.make_tensor_value_info(name, code, None) for name, code in types.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.run_model(model, arrays, device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"
