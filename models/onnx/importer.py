"""From an ONNX model to a `Model`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import onnx

from loopwright.ir.errors import ArgumentError, brief
from loopwright.models.errors import ModelError
from loopwright.models.graph import Builder, Tensor
from loopwright.models.model import Model
from loopwright.models.onnx import families  # noqa: F401
from loopwright.models.onnx.bodies import Body, BodyReader, plain_domain
from loopwright.models.onnx.converting import Functions, Scope, check_operators
from loopwright.models.onnx.files import TensorReader, read_proto, type_name
from loopwright.models.onnx.four_bits import FourBits

#: Before this, operators broadcast by other rules.
_OLDEST_OPSET = 7


@attrs.frozen
class Input:
    """`shape` has a label for each symbolic size. It is None if the file does not give the rank."""

    dtype: str
    shape: tuple[int | str, ...] | None


@attrs.frozen(eq=False)
class OnnxModel:
    """All that is kept of a file. It is the `Importer` of its `Model`."""

    name: str
    inputs: Mapping[str, Input]
    body: Body
    functions: Functions

    def __call__(self, builder: Builder) -> dict[str, Tensor]:
        values = {name: _declare(builder, name, each) for name, each in self.inputs.items()}
        outputs = dict(zip(self.body.outputs, Scope(builder, self.functions, values).run(self.body), strict=True))
        for name, value in outputs.items():
            if isinstance(value, FourBits):
                raise ModelError(f"the output {name!r}: tensors of {value.dtype} are supported only within a model")
            if not isinstance(value, Tensor):
                cause = "no node makes it" if value is None else "only tensors are supported, and it is a sequence"
                raise ModelError(f"the output {name!r}: {cause}")
        return outputs


def import_model(source: Any) -> Model:
    model = read_model(source)
    return Model(model, model.name)


def read_model(source: Any) -> OnnxModel:
    """From a path or a `ModelProto`, whose operators must all be supported."""
    if not isinstance(source, onnx.ModelProto | str | os.PathLike):
        raise ArgumentError(f"an ONNX model is given by its path or as a ModelProto, not as {brief(source)}")
    path, proto = (None, source) if isinstance(source, onnx.ModelProto) else (Path(source), read_proto(Path(source)))
    if not proto.graph.output:
        raise ModelError("the model has no outputs")
    reader, newest = BodyReader(TensorReader(path), {}).importing(proto.opset_import), onnx.defs.onnx_opset_version()
    if not _OLDEST_OPSET <= (opset := reader.opsets.get("", newest)) <= newest:
        way_out = "convert it with onnx.version_converter" if opset < newest else "upgrade the onnx package"
        raise ModelError(f"the model has opset {opset}, and {_OLDEST_OPSET} to {newest} can be read; {way_out}")
    body = reader.graph(proto.graph)
    functions = {(plain_domain(x.domain), x.name, x.overload): reader.function(x) for x in proto.functions}
    check_operators(body, functions)
    inputs = {each.name: _read_input(each) for each in proto.graph.input if each.name not in body.weights}
    return OnnxModel("model" if path is None else path.stem, inputs, body, functions)


def _read_input(value: onnx.ValueInfoProto) -> Input:
    if not value.type.HasField("tensor_type"):
        raise ModelError(f"the input {value.name!r}: only tensors are supported, not {value.type.WhichOneof('value')}")
    kind, shape = value.type.tensor_type, list[int | str]()
    for axis, dim in enumerate(kind.shape.dim):
        label = dim.dim_param if dim.dim_param not in ("", "?", "-1", "None") else f"{value.name}_{axis}"
        shape.append(dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else label)
    return Input(type_name(kind.elem_type), tuple(shape) if kind.HasField("shape") else None)


def _declare(builder: Builder, name: str, given: Input) -> Tensor:
    if given.shape is None:
        raise ModelError(f"the input {name!r} has no shape in the file; its rank at least must be known")
    shape = [builder.sizes.size(extent) if isinstance(extent, str) else extent for extent in given.shape]
    try:
        return builder.input(name, shape, given.dtype)
    except ModelError as error:
        raise ModelError(f"the input {name!r}: {error}") from None
