"""From an ONNX graph to a `Model`."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from loopwright.models.errors import ModelError
from loopwright.models.graph import Builder, Tensor
from loopwright.models.model import Model
from loopwright.models.onnx.nodes import CONVERTERS, OnnxNode, type_name


def import_model(source: Any) -> Model:
    proto = source if isinstance(source, onnx.ModelProto) else onnx.load(source)
    if missing := {node.op_type for node in proto.graph.node} - CONVERTERS.keys():
        raise ModelError(f"unsupported: {missing}")
    weights = {each.name: numpy_helper.to_array(each) for each in proto.graph.initializer}
    return Model(functools.partial(_read, proto, weights), "model" if source is proto else Path(source).stem)


def _read(proto: onnx.ModelProto, weights: dict[str, Any], builder: Builder) -> dict[str, Tensor]:
    opset = next(each.version for each in proto.opset_import if each.domain in ("", "ai.onnx"))
    tensors = {name: builder.constant(data, name=name) for name, data in weights.items()}
    for each in (each for each in proto.graph.input if each.name not in weights):
        kind = each.type.tensor_type
        shape = [builder.sizes.size(dim.dim_param) if dim.dim_param else dim.dim_value for dim in kind.shape.dim]
        tensors[each.name] = builder.input(each.name, shape, type_name(kind.elem_type))
    for node in proto.graph.node:
        operands = [tensors[name] if name else None for name in node.input]
        results = CONVERTERS[node.op_type](OnnxNode(node, opset, builder), *operands)
        tensors.update(zip(node.output, results if isinstance(results, list | tuple) else [results], strict=False))
    return {each.name: tensors[each.name] for each in proto.graph.output}
