"""Tensors of int4 and uint4, which the language has no types for. Weights lie two to a byte."""

from __future__ import annotations

import attrs
import numpy as np

from loopwright.backends.runtime.signature import Array
from loopwright.models.graph import Builder, Tensor
from loopwright.models.operators.quantized import pack_nibbles, unpacked
from loopwright.models.operators.views import reshape

FOUR_BIT_LIMITS = {"int4": (-8, 7), "uint4": (0, 15)}
#: No other operator is given such a tensor, since it would saturate or wrap as the wider type does.
TAKING_FOUR_BITS = ("DequantizeLinear", "Identity", "QuantizeLinear")


@attrs.frozen
class FourBits:
    """Its `values` are of a wider integer type."""

    values: Tensor
    dtype: str


def pack_four_bits(builder: Builder, data: Array, name: str) -> FourBits:
    """`data` has an element in each byte, as the onnx package reads it. Each row starts with a new byte."""
    rows = np.atleast_1d(data).view(np.uint8)
    packed = builder.constant(pack_nibbles(rows), name=name)
    values = unpacked(packed, bits=4, length=rows.shape[-1], is_signed=data.dtype.name == "int4")
    return FourBits(reshape(values, data.shape), data.dtype.name)
