"""Operators that choose elements by their places: flips, triangles, diagonals and look-ups along several axes."""

from __future__ import annotations

from typing import Any

from loopwright.ir.builders import te
from loopwright.models.errors import ModelError
from loopwright.models.operators import elementwise as each
from loopwright.models.operators.copies import position_in
from loopwright.models.operators.declare import (
    AnyTensor,
    Kind,
    broadcast_element,
    checked_axis,
    operator,
    scalar_beside,
    stage,
    view,
)
from loopwright.models.operators.views import narrow, ramp, unsqueeze
from loopwright.models.sizes import Extent, Size, same, shape_of


def flip(x: AnyTensor, *axes: int) -> AnyTensor:
    """`x` in reverse order along these axes."""
    for axis in axes:
        length = shape_of(x)[checked_axis(axis, x.ndim)]
        x = x if length in (0, 1) else narrow(x, axis, length - 1, length, -1)
    return x


def positions_beside(x: AnyTensor, length: Extent, trailing: int = 0) -> AnyTensor:
    """0, 1, ... as int64, with `trailing` axes of extent 1 after theirs."""
    counting = ramp(scalar_beside(x, 0, "int64"), scalar_beside(x, 1, "int64"), length=length)
    return unsqueeze(counting, *range(1, trailing + 1))


def triangle(x: AnyTensor, diagonal: AnyTensor = 0, upper: bool = True) -> AnyTensor:
    """As `np.triu`, or else `np.tril`. `diagonal` is a number, a size or a scalar tensor."""
    if x.ndim < 2:
        raise ModelError(f"a tensor of rank {x.ndim} has no triangle")
    *_, rows, columns = shape_of(x)
    offset = scalar_beside(x, diagonal, "int64") if isinstance(diagonal, int | Size) else each.cast(diagonal, "int64")
    above = each.subtract(positions_beside(x, columns), positions_beside(x, rows, 1))
    return each.where(
        (each.greater_equal if upper else each.less_equal)(above, offset), x, scalar_beside(x, 0, x.dtype)
    )


@operator(Kind.VIEW)
def diagonal(x: te.Tensor, *, kept: int, dropped: int) -> te.Tensor:
    """The elements with the same index along two axes, of which `kept` is the earlier."""
    shape = list(shape_of(x))
    shape[kept] = same(shape[kept], shape.pop(dropped))
    return view(shape, lambda *at: x(*at[:dropped], at[kept], *at[dropped:]), "diagonal")


def _gather_array(x: Any, *indices: Any) -> Any:
    pairs = zip(indices, x.shape, strict=False)
    is_inside = all(index.dtype.kind in "iu" and ((-n <= index) & (index < n)).all() for index, n in pairs)
    return x[indices] if is_inside else None


@operator(Kind.OTHER, _gather_array)
def gather_points(x: te.Tensor, *indices: te.Tensor) -> te.Tensor:
    """`x[indices]` in NumPy: the indices broadcast, and are for the first axes. One out of range fails the call."""
    if not 0 < len(indices) <= x.ndim:
        raise ModelError(f"a tensor of rank {x.ndim} cannot be indexed along {len(indices)} axes")
    points, shape = each.broadcast_shape(*map(shape_of, indices)), shape_of(x)

    def element(*at: Any) -> Any:
        loaded = (broadcast_element(index, at[: len(points)]) for index in indices)
        return x(*(position_in(index, n, True) for index, n in zip(loaded, shape, strict=False)), *at[len(points) :])

    return stage((*points, *shape[len(indices) :]), element, "gather")
