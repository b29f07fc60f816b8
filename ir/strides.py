"""Layout arithmetic on plain integers: broadcasting, axis fusion, loop order, vector widths and addressing.

Strides count elements, and may be negative or zero. An operand is a sequence of strides over a shape that all
operands share. `fuse_axes` and `compress_axes` take the fastest axis first, as `order_axes` lists them; the other
functions follow NumPy, with the last axis fastest where it matters.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from loopwright.ir.errors import ArgumentError

__all__ = [
    "Divider",
    "address_type",
    "axis_costs",
    "broadcast_shape",
    "broadcast_strides",
    "compact_strides",
    "compress_axes",
    "coordinates",
    "fuse_axes",
    "is_one_to_one",
    "offset_range",
    "order_axes",
    "split_axis",
    "widest_vector",
]

Integers = tuple[int, ...]
Operands = Sequence[Sequence[int]]


def compact_strides(shape: Sequence[int]) -> Integers:
    """The strides of a C-contiguous array.

    >>> compact_strides((2, 3, 4))
    (12, 4, 1)
    """
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast_shape(*shapes: Sequence[int]) -> Integers:
    """The shape to which all of `shapes` stretch, by NumPy's rule.

    >>> broadcast_shape((5, 1, 3), (4, 1))
    (5, 4, 3)
    """
    result = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        extents = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(extents) > 1:
            raise ArgumentError(f"the shapes {', '.join(str(tuple(shape)) for shape in shapes)} do not broadcast")
        result.append(extents.pop() if extents else 1)
    return tuple(result)


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], to: Sequence[int]) -> Integers:
    """The strides of an array that is stretched to the shape `to`. A stretched axis has stride 0.

    >>> broadcast_strides((4, 1), (1, 1), to=(5, 4, 3))
    (0, 1, 0)
    """
    _check_ranks(shape, [strides])
    if broadcast_shape(shape, to) != tuple(to):
        raise ArgumentError(f"the shape {tuple(shape)} does not broadcast to {tuple(to)}")
    added = len(to) - len(shape)
    return (0,) * added + tuple(s if old == new else 0 for old, new, s in zip(shape, to[added:], strides, strict=True))


def split_axis(
    shape: Sequence[int], strides: Sequence[int], axis: int, factors: Sequence[int]
) -> tuple[Integers, Integers]:
    """The shape and strides with `axis` replaced by axes of the extents `factors`, the last of them fastest.

    >>> split_axis((12, 5), (5, 1), 0, (3, 4))
    ((3, 4, 5), (20, 5, 1))
    """
    _check_ranks(shape, [strides], axis)
    if math.prod(factors) != shape[axis] or any(factor < 0 for factor in factors):
        raise ArgumentError(f"the factors {tuple(factors)} do not multiply to {shape[axis]}, the extent of axis {axis}")
    parts = (step * strides[axis] for step in compact_strides(factors))
    return (*shape[:axis], *factors, *shape[axis + 1 :]), (*strides[:axis], *parts, *strides[axis + 1 :])


def fuse_axes(shape: Sequence[int], operands: Operands) -> Integers:
    """The extents after each axis has absorbed the slower neighbours that continue it in every operand.

    An absorbed axis stays, with extent 1, so the strides still apply. The fastest axis comes first.

    >>> fuse_axes((3, 4), [(1, 3)]), fuse_axes((2, 3, 4), [(1, 2, 100)])
    ((12, 1), (6, 1, 4))
    """
    _check_ranks(shape, operands)
    fused = list(shape)
    head = None
    for axis, extent in enumerate(shape):
        if extent == 1:
            continue
        if head is not None and all(strides[axis] == strides[head] * fused[head] for strides in operands):
            fused[head], fused[axis] = fused[head] * extent, 1
        else:
            head = axis
    return tuple(fused)


def compress_axes(shape: Sequence[int], operands: Operands) -> tuple[Integers, list[Integers]]:
    """Fuse, then drop the axes of extent 1, keeping one if all are. The fastest axis comes first.

    >>> compress_axes((2, 3, 4), [(1, 2, 100), (0, 0, 1)])
    ((6, 4), [(1, 100), (0, 1)])
    """
    fused = fuse_axes(shape, operands)
    kept = [axis for axis, extent in enumerate(fused) if extent != 1]
    if not kept:
        return (1,), [(strides[0] if strides else 0,) for strides in operands]
    return tuple(fused[axis] for axis in kept), [tuple(strides[axis] for axis in kept) for strides in operands]


def order_axes(shape: Sequence[int], output: Sequence[int], inputs: Operands = ()) -> Integers:
    """The axes by importance: the one for the innermost loop comes first.

    Each operand ranks its axes by stride, and the output outweighs all the inputs. An axis of extent 1, or along which
    an operand is broadcast, counts for nothing. Among equals, the later axis comes first.

    >>> order_axes((8, 8, 8), output=(1, 64, 8), inputs=[(64, 8, 1), (64, 8, 1)])
    (0, 2, 1)
    """
    _check_ranks(shape, [output, *inputs])

    def weight(strides: Sequence[int], axis: int) -> int:
        steps = [abs(stride) if extent != 1 else 0 for extent, stride in zip(shape, strides, strict=True)]
        return 1 << len(shape) - sum(0 < step < steps[axis] for step in steps) if steps[axis] else 0

    def importance(axis: int) -> tuple[int, int, int]:
        return weight(output, axis), sum(weight(strides, axis) for strides in inputs), axis

    return tuple(sorted(range(len(shape)), key=importance, reverse=True))


def axis_costs(operands: Operands) -> Integers:
    """What a step along each axis costs in cache: twice its smallest absolute stride, or 1 where that is 0.

    >>> axis_costs([(1, 64, 0), (-32, 3, 9)])
    (2, 6, 1)
    """
    _check_ranks(operands[0] if operands else (), operands)
    return tuple(2 * min(map(abs, strides)) or 1 for strides in zip(*operands, strict=True))


def widest_vector(shape: Sequence[int], operands: Operands, axis: int, limit: int) -> int:
    """The most lanes, a power of two up to `limit`, with which whole vectors cover `axis` in every operand.

    The lanes must divide the extent, and each operand must be contiguous along the axis, either way, or broadcast.

    >>> widest_vector((5, 12), [(12, 1), (1, 0)], axis=1, limit=16)
    4
    """
    _check_ranks(shape, operands, axis)
    if limit < 1 or any(abs(strides[axis]) > 1 for strides in operands):
        return 1
    return math.gcd(shape[axis], 1 << limit.bit_length() - 1)


def offset_range(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The lowest and the highest offset of an element from element [0, ..., 0]. An empty array gives (0, 0).

    >>> offset_range((3, 4), (-4, 1))
    (-8, 3)
    """
    _check_ranks(shape, [strides])
    reaches = [] if 0 in shape else [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)


def address_type(shape: Sequence[int], operands: Operands) -> str:
    """The narrowest type, "int32" or "int64", that holds the number of elements and every operand's offsets.

    >>> address_type((2**15, 2**15), [(2**15, 1)]), address_type((2**15, 2**15), [(2**17, 1)])
    ('int32', 'int64')
    """
    values = [math.prod(shape), *(offset for strides in operands for offset in offset_range(shape, strides))]
    return "int32" if all(-(2**31) <= value < 2**31 for value in values) else "int64"


def is_one_to_one(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether each stride steps over all the smaller ones' reach, which proves that no two elements share a place.

    >>> is_one_to_one((3, 4), (1, 3)), is_one_to_one((3, 4), (1, 2))
    (True, False)
    """
    _check_ranks(shape, [strides])
    reach = 0
    for step, extent in sorted((abs(stride), extent) for extent, stride in zip(shape, strides, strict=True)):
        if extent > 1 and step <= reach:
            return 0 in shape
        reach += step * (extent - 1)
    return True


@attrs.frozen
class Divider:
    """Division by `divisor` as a multiply and a shift. It is exact for 0 <= n < 2**(bits - 1).

    The multiplier fits `bits` unsigned bits, so the product needs only a widening multiply.

    >>> seven = Divider.prepare(7, bits=32)
    >>> seven.multiplier, seven.shift, seven.divide(100)
    (2454267027, 34, 14)
    """

    divisor: int
    multiplier: int
    shift: int

    @classmethod
    def prepare(cls, divisor: int, bits: int = 64) -> Divider:
        if not 0 < divisor < 1 << max(bits - 1, 0):
            raise ArgumentError(f"a divisor must be positive and fit {bits} signed bits, but is {divisor}")
        shift = bits - 1 + (divisor - 1).bit_length()
        return cls(divisor, -(-(1 << shift) // divisor), shift)

    def divide(self, number: int) -> int:
        return number * self.multiplier >> self.shift


def coordinates(index: int, dividers: Sequence[Divider]) -> Integers:
    """The coordinates of a linear index, given a divider for each extent but the first.

    >>> coordinates(23, [Divider.prepare(3), Divider.prepare(4)])
    (1, 2, 3)
    """
    digits = []
    for divider in reversed(dividers):
        quotient = divider.divide(index)
        digits.append(index - quotient * divider.divisor)
        index = quotient
    return (index, *reversed(digits))


def _check_ranks(shape: Sequence[int], operands: Operands, axis: int | None = None) -> None:
    for strides in operands:
        if len(strides) != len(shape):
            raise ArgumentError(f"the strides {tuple(strides)} do not have {len(shape)} axes")
    if axis is not None and not 0 <= axis < len(shape):
        raise ArgumentError(f"the shape {tuple(shape)} has no axis {axis}")
