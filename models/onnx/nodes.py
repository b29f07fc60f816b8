"""What a converter knows of an ONNX node, and the table of converters.

A converter takes the node and then its inputs, of which an absent one is None. It gives a tensor, or a list of them.
If it gives `NotImplemented`, the node is converted as the function by which the onnx package defines it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from loopwright.backends.runtime.signature import Array
from loopwright.models.errors import ModelError
from loopwright.models.graph import Builder, Tensor
from loopwright.models.onnx.bodies import Body, Step
from loopwright.models.onnx.files import type_name
from loopwright.models.onnx.four_bits import FOUR_BIT_LIMITS, FourBits, pack_four_bits
from loopwright.models.sizes import Extent, evaluate, variables_in

__all__ = [
    "CONVERTERS",
    "OnnxNode",
    "UnknownValueError",
    "constant_of",
    "converts",
    "is_usually_negative",
    "known",
    "single",
    "type_name",
]

Converter = Callable[..., Any]
_Converter = TypeVar("_Converter", bound=Converter)
#: By the operator's type, which has its domain and a dot in front unless that is the standard one.
CONVERTERS: dict[str, Converter] = {}
#: A size beyond the constants in a model's shape arithmetic.
_LARGE = 2**14


def converts(*types: str) -> Callable[[_Converter], _Converter]:
    def register(converter: _Converter) -> _Converter:
        CONVERTERS.update(dict.fromkeys(types, converter))
        return converter

    return register


class OnnxNode:
    """`opset` is the version of its domain, and `outputs` the number of its results. `run` converts a subgraph.

    The node is refused if an attribute that is still `unread` after its converter is not at its default.
    """

    def __init__(self, step: Step, builder: Builder, run: Callable[[Body], list[Any]]) -> None:
        self.type, self.opset, self.outputs = step.op_type, step.opset, len(step.outputs)
        self.builder, self.run, self.unread = builder, run, set(step.attributes)
        self._step = step

    def get(self, attribute: str, default: Any = None) -> Any:
        self.unread.discard(attribute)
        return self._step.attributes.get(attribute, default)

    def choice(self, attribute: str, default: Any, *others: Any) -> Any:
        """An attribute of which only these values are supported."""
        if (value := self.get(attribute, default)) not in (default, *others):
            raise ModelError(f"{attribute}={value!r} is not supported")
        return value

    def ignore(self, *attributes: str) -> None:
        """For those that cannot change the results."""
        self.unread.difference_update(attributes)

    def gives(self, output: int) -> bool:
        """Whether the file asks for this optional result."""
        return output < self.outputs and bool(self._step.outputs[output])

    def listed(self, attribute: str, tensor: Tensor | None) -> list[Any] | None:
        """Numbers that are an attribute in earlier opsets, and an input in later ones."""
        values: list[Any] | None = self.get(attribute) if tensor is None else known(tensor)
        return values

    def require(self, extent: Extent) -> None:
        """Accept no call in which `extent` is negative."""
        self.builder.sizes.require(extent, "an index or an extent is out of range")


class UnknownValueError(ModelError):
    """The values of `tensor` are needed to compile the model, but only a call has them."""

    def __init__(self, message: str, tensor: Tensor | None = None) -> None:
        super().__init__(message)
        self.tensor = tensor


def known(tensor: Tensor) -> list[Any]:
    """The numbers or sizes in a tensor that decides a shape."""
    if tensor.data is None:
        name = repr(tensor.name) if tensor.name else "one of its inputs"
        raise UnknownValueError(f"{name} decides a shape or a branch, so it must be known before a call", tensor)
    return list(tensor.data.ravel().tolist())


def single(tensor: Tensor) -> Any:
    """The one number or size in such a tensor."""
    if len(values := known(tensor)) != 1:
        raise ModelError(f"one number is needed where it has {len(values)}")
    return values[0]


def constant_of(builder: Builder, data: Array, name: str = "") -> Tensor | FourBits:
    """A tensor of the file. To the builder, an array of objects would be one of sizes."""
    if data.dtype.kind in "OSUT":
        raise ModelError("tensors of strings are not supported")
    if data.dtype.name in FOUR_BIT_LIMITS:
        return pack_four_bits(builder, data, name)
    return builder.constant(data, name=name)


def is_usually_negative(extent: Extent) -> bool:
    """Whether it is negative when all sizes are large."""
    return evaluate(extent, {var.name: _LARGE for var in variables_in(extent)}) < 0
