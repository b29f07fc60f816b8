"""The intrinsics that ship with loopwright: C[i] += A[k] * B[i, k], for narrow integers that fill 32 bits along k.

An implementation is plain arithmetic, written in the form that the back end turns into dot-product instructions.
"""

from __future__ import annotations

from typing import Any

from loopwright.ir.dtypes import BITS
from loopwright.ir.stmt import PrimFunc
from loopwright.ir.text.parser import parse

#: By name: the number of sums, the element types of A and B, and that of C where it is not int32.
#: Registering one of these names takes `override`.
RESERVED: dict[str, tuple[Any, ...]] = {
    **{f"dot_{lanes}x4_u8i8i32": (lanes, "uint8", "int8") for lanes in (4, 8, 16)},
    **{f"dot_{lanes}x2_i16i16i32": (lanes, "int16", "int16") for lanes in (4, 8, 16)},
    **dict.fromkeys(("dot_16x4_vnni", "dot_16x4_avx512"), (16, "uint8", "int8")),
}
#: With more of the names that TVM's traces use. An intrinsic that is registered under one of those takes its place.
SHIPPED = RESERVED | {
    **dict.fromkeys(("dot_4x4_i8i8s32_neon", "dot_4x4_i8i8s32_sdot"), (4, "int8", "int8")),
    "dot_4x4_u8u8u32_udot": (4, "uint8", "uint8", "uint32"),
    "dot_4x4_u8u8i32_hdot": (4, "uint8", "uint8"),
    "dot_32x4_u8u8i32_vrmpy": (32, "uint8", "uint8"),
    "dot_32x4_u8i8i32_vrmpy": (32, "uint8", "int8"),
    "dot_product_32x2_i16i16i32_vdmpy": (32, "int16", "int16"),
    **dict.fromkeys(("dp4a_s8s8s32", "sdot4"), (1, "int8", "int8")),
    "dp4a_u8s8s32": (1, "uint8", "int8"),
    "dp4a_s8u8s32": (1, "int8", "uint8"),
    "dp4a_u8u8u32": (1, "uint8", "uint8", "uint32"),
}

_HEADER = """
@T.prim_func
def dot(
    A: T.Buffer(({depth},), "{left}"), B: T.Buffer(({lanes}, {depth}), "{right}"), C: T.Buffer(({lanes},), "{total}")
):
"""
_DESCRIPTION = """
    for i, k in T.grid({lanes}, {depth}):
        with T.block("update"):
            vi, vk = T.axis.remap("SR", [i, k])
            C[vi] = C[vi] + T.Cast("{total}", A[vk]) * T.Cast("{total}", B[vi, vk])
"""
_IMPLEMENTATION = """
    for lane in T.vectorized({lanes}):
        C[lane] = C[lane] + {products}
"""


def make_pair(lanes: int, left: str, right: str, total: str = "int32") -> tuple[PrimFunc, PrimFunc]:
    """The description and the implementation."""
    depth = 32 // BITS[left]
    products = " + ".join(f'T.Cast("{total}", A[{k}]) * T.Cast("{total}", B[lane, {k}])' for k in range(depth))
    fields = {"lanes": lanes, "depth": depth, "left": left, "right": right, "total": total, "products": products}
    description, implementation = (parse((_HEADER + body).format(**fields)) for body in (_DESCRIPTION, _IMPLEMENTATION))
    assert isinstance(description, PrimFunc) and isinstance(implementation, PrimFunc)
    return description, implementation
