"""What a converter knows of an ONNX node, and the table of converters.

A converter takes the node and then its inputs, of which an absent one is None. It gives a tensor, or a list of them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import onnx

from loopwright.models.errors import ModelError
from loopwright.models.graph import Builder, Tensor

Converter = Callable[..., Any]
_Converter = TypeVar("_Converter", bound=Converter)
#: By the operator's type, which has its domain and a dot in front unless that is the standard one.
CONVERTERS: dict[str, Converter] = {}


def converts(*types: str) -> Callable[[_Converter], _Converter]:
    def register(converter: _Converter) -> _Converter:
        CONVERTERS.update(dict.fromkeys(types, converter))
        return converter

    return register


class OnnxNode:
    """`opset` is the version of its domain, and `outputs` the number of its results."""

    def __init__(self, node: onnx.NodeProto, opset: int, builder: Builder) -> None:
        self.opset, self.builder, self.outputs = opset, builder, len(node.output)
        self._attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}

    def get(self, attribute: str, default: Any = None) -> Any:
        value = self._attributes.get(attribute, default)
        return value.decode() if isinstance(value, bytes) else value


def known(tensor: Tensor) -> list[Any]:
    """The numbers or sizes in a tensor that decides a shape."""
    if tensor.data is None:
        raise ModelError(f"{tensor.name or 'an input'} decides a shape, so it must not depend on the inputs' values")
    return list(tensor.data.ravel().tolist())


def type_name(code: int) -> str:
    return str(onnx.helper.tensor_dtype_to_np_dtype(code).name)
