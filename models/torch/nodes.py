"""What a converter knows of a call of an ATen operator, and the table of converters.

A converter takes the call and then the operator's arguments, with their defaults filled in. It gives a tensor, or a
list of them. It is not told of arguments such as `dtype` and `device`: the traced result says all that they do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from torch.fx import Node

from loopwright.ir.dtypes import TYPES, is_float
from loopwright.models import operators as ops
from loopwright.models.errors import ModelError
from loopwright.models.graph import Builder, Tensor
from loopwright.models.sizes import Extent, Shape, Size, as_extent
from loopwright.models.torch.symbols import Symbols

Converter = Callable[..., Any]
_Converter = TypeVar("_Converter", bound=Converter)
#: By the operator's overload, such as `torch.ops.aten.add.Tensor`.
CONVERTERS: dict[Any, Converter] = {}
#: The overloads that a name without one stands for.
_USUAL = ("default", "Tensor", "Scalar", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")


def overloads(names: str) -> Iterable[Any]:
    """Those that this release of PyTorch has, of names such as "add mean.dim prims::iota"."""
    for whole, _, overload in (each.partition(".") for each in names.split()):
        library, _, name = whole.rpartition("::")
        if (packet := getattr(getattr(torch.ops, library or "aten"), name, None)) is not None:
            wanted = (overload,) if overload else _USUAL
            found = (getattr(packet, each) for each in packet.overloads() if each in wanted)
            yield from (each for each in found if "Tensor" in str(each._schema.returns[0].type))


def converts(names: str) -> Callable[[_Converter], _Converter]:
    def register(converter: _Converter) -> _Converter:
        CONVERTERS.update(dict.fromkeys(overloads(names), converter))
        return converter

    return register


def type_name(dtype: torch.dtype) -> str:
    if (name := str(dtype).removeprefix("torch.")) not in TYPES:
        raise ModelError(f"tensors of {name} are not supported")
    return name


def check_tensor(example: torch.Tensor) -> None:
    type_name(example.dtype)
    if example.device.type != "cpu":
        raise ModelError(f"tensors on the device {example.device.type} are not supported")
    if example.layout != torch.strided or example.is_nested:
        raise ModelError("sparse and nested tensors are not supported")


class Call:
    """`example` is the traced result, or the first of several."""

    def __init__(self, node: Node, builder: Builder, symbols: Symbols) -> None:
        self.node, self.builder, self.symbols = node, builder, symbols
        traced = node.meta["val"]
        self.examples = list(traced) if isinstance(traced, list | tuple) else [traced]
        self.example = self.examples[0]

    @property
    def dtype(self) -> str:
        return type_name(self.example.dtype)

    @property
    def shape(self) -> Shape:
        return self.symbols.shape(self.example)

    def example_argument(self, place: int) -> Any:
        argument = self.node.args[place]
        return argument.meta["val"] if isinstance(argument, Node) else argument

    def tensor(self, value: Any, dtype: str | None = None) -> Tensor:
        """A tensor, a size or a number, converted as PyTorch does to `dtype`, which by default is the result's."""
        dtype = dtype or self.dtype
        if isinstance(value, complex):
            raise ModelError("complex numbers are not supported")
        if not isinstance(value, Tensor | Size):
            with np.errstate(all="ignore"):
                return self.builder.constant(np.asarray(value).astype(dtype))
        x = self.builder.constant(value, "int64") if isinstance(value, Size) else value
        if is_float(x.dtype) and dtype in ("int8", "uint8", "int16", "uint16"):
            x = ops.cast(x, "int64")  # These wrap around, where ours would saturate.
        converted: Tensor = ops.not_equal(x, 0) if dtype == "bool" != x.dtype else ops.cast(x, dtype)
        return converted

    def position(self, index: Extent, extent: Extent) -> Extent:
        """An index that may count from the end, counted from the start."""
        if isinstance(index, int):
            return index + extent if index < 0 else index
        if self.symbols.sizes.is_nonnegative(-index) and not self.symbols.sizes.is_nonnegative(index):
            self.symbols.require(-index - 1)
            return as_extent(index + extent)
        self.symbols.require(index)
        return index


def constant_only(what: str, *values: Any) -> None:
    if not all(isinstance(value, int | float) for value in values):
        raise ModelError(f"{what} must be constant")


def reduced_axes(x: Tensor, dim: Any) -> list[int]:
    """No axes stand for all of them, and a scalar has an axis 0 that does nothing."""
    listed = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return [axis % x.ndim for axis in listed] if x.ndim else []
