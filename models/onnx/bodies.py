"""ONNX's graphs and functions as plain Python, so that the proto, with its copy of the weights, can be freed."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import onnx

from loopwright.backends.runtime.signature import Array
from loopwright.models.errors import ModelError
from loopwright.models.onnx.files import TensorReader


@attrs.frozen
class Reference:
    """In a function, an attribute that has the value of the caller's attribute `name`."""

    name: str


@attrs.frozen(eq=False)
class Step:
    """A node. `opset` is the version of its domain. An absent input or output has an empty name."""

    domain: str
    op_type: str
    overload: str
    opset: int
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    @property
    def operator(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    @property
    def label(self) -> str:
        return f"node {self.name!r}" if self.name else f"the node that makes {next(iter(self.outputs), '')!r}"

    @property
    def schema(self) -> Any:
        return _find_schema(self.op_type, self.opset, self.domain)


@attrs.frozen(eq=False)
class Body:
    """A graph with its `weights`, or a function with the `defaults` of its attributes."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    steps: tuple[Step, ...]
    weights: Mapping[str, Array] = attrs.field(factory=dict)
    defaults: Mapping[str, Any] = attrs.field(factory=dict)


@functools.cache
def _find_schema(op_type: str, opset: int, domain: str) -> Any:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def plain_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


class BodyReader:
    def __init__(self, tensors: TensorReader, opsets: Mapping[str, int]) -> None:
        self._tensors, self.opsets = tensors, opsets

    def importing(self, imports: Iterable[onnx.OperatorSetIdProto]) -> BodyReader:
        return BodyReader(self._tensors, {**self.opsets, **{plain_domain(x.domain): x.version for x in imports}})

    def graph(self, graph: onnx.GraphProto) -> Body:
        """An input that has an initializer is a weight."""
        if graph.sparse_initializer:
            raise ModelError(f"the sparse tensor {graph.sparse_initializer[0].values.name!r} is not supported")
        _check_text(*(each.name for each in (*graph.input, *graph.output, *graph.initializer)))
        weights = {each.name: self._tensors.read(each) for each in graph.initializer}
        inputs = tuple(each.name for each in graph.input if each.name not in weights)
        return Body(inputs, tuple(each.name for each in graph.output), tuple(map(self._step, graph.node)), weights)

    def function(self, function: onnx.FunctionProto) -> Body:
        steps = tuple(map(self.importing(function.opset_import)._step, function.node))
        defaults = {each.name: self.attribute(each) for each in function.attribute_proto}
        return Body(tuple(function.input), tuple(function.output), steps, defaults=defaults)

    def attribute(self, attribute: onnx.AttributeProto) -> Any:
        """Kinds that no converter reads, such as sparse tensors, are None."""
        if attribute.ref_attr_name:
            return Reference(attribute.ref_attr_name)
        match attribute.type:
            case attribute.TENSOR:
                return self._tensors.read(attribute.t)
            case attribute.GRAPH:
                return self.graph(attribute.g)
            case attribute.STRING:
                return attribute.s.decode(errors="replace")
            case attribute.INT | attribute.INTS | attribute.FLOAT | attribute.FLOATS | attribute.STRINGS:
                return onnx.helper.get_attribute_value(attribute)
        return None

    def _step(self, node: onnx.NodeProto) -> Step:
        domain, attributes = plain_domain(node.domain), {each.name: self.attribute(each) for each in node.attribute}
        _check_text(domain, node.op_type)
        operator = domain, node.op_type, node.overload, self.opsets.get(domain, 0)
        return Step(*operator, node.name, tuple(node.input), tuple(node.output), attributes)


def _check_text(*names: str | bytes) -> None:
    """Protobuf gives bytes for a string that is not UTF-8."""
    for name in names:
        if isinstance(name, bytes):
            raise ModelError(f"the model is damaged: the name {name!r} is not text")


def schema_defaults(step: Step) -> dict[str, Any]:
    declared, reader = step.schema.attributes if step.schema else {}, BodyReader(TensorReader(None), {})
    return {name: reader.attribute(each.default_value) for name, each in declared.items() if each.default_value.type}


def find_definition(step: Step, types: Sequence[onnx.TypeProto]) -> Body | None:
    """The function by which the onnx package defines the operator, for these types of its inputs."""
    if (schema := step.schema) is None or any(isinstance(value, Body) for value in step.attributes.values()):
        return None
    if not (versions := schema.context_dependent_function_opset_versions or schema.function_opset_versions):
        return None
    version = max((each for each in versions if each <= step.opset), default=min(versions))
    try:
        if schema.has_context_dependent_function:
            serialized = _as_proto(step).SerializeToString(), [each.SerializeToString() for each in types]
            text = schema.get_context_dependent_function_with_opset_version(version, *serialized)
        else:
            text = schema.get_function_with_opset_version(version)
    except (RuntimeError, ValueError, TypeError, IndexError, onnx.shape_inference.InferenceError):
        return None
    standard = onnx.defs.onnx_opset_version() if step.domain else version
    body = BodyReader(TensorReader(None), {"": standard}).function(onnx.FunctionProto.FromString(text))
    return attrs.evolve(body, defaults=schema_defaults(step)) if body.steps else None


def _as_proto(step: Step) -> onnx.NodeProto:
    node = onnx.helper.make_node(step.op_type, step.inputs, step.outputs, domain=step.domain)
    for name, value in step.attributes.items():
        given = onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        kind = onnx.AttributeProto.INTS if isinstance(value, list) and not value else None
        node.attribute.append(onnx.helper.make_attribute(name, given, attr_type=kind))
    return node
