"""Resizing by interpolation, one axis at a time.

A coordinate in the source is an exact ratio of integers, so a tie between two neighbours never depends on rounding.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from operator import add
from typing import Any

import attrs

from loopwright.ir.builders import te
from loopwright.ir.dtypes import is_float
from loopwright.models.errors import ModelError
from loopwright.models.operators import elementwise as each
from loopwright.models.operators.declare import AnyTensor, Kind, operator, stage
from loopwright.models.sizes import Extent, as_extent, is_nonnegative, shape_of

COORDINATES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
#: How far from a coordinate each mode reads.
_RADII = {"nearest": 0, "linear": 1, "cubic": 2}
#: A scale becomes a fraction with at most this denominator, which is exact for the usual scales in float32.
_FINEST = 2**26


@attrs.frozen
class Grid:
    """Element i of the `length` results lies at `(step * i + offset) / divisor` in the source."""

    length: Extent
    step: Extent
    offset: Extent
    divisor: Extent

    @classmethod
    def of(cls, old: Extent, new: Extent, scale: float | None, coordinates: str) -> Grid:
        up, down = _ratio(old, new, scale)
        if new == 1 and coordinates in ("align_corners", "pytorch_half_pixel"):
            return cls(new, 0, 0, 1)
        if coordinates == "pytorch_half_pixel" and not isinstance(new, int) and not (down == 1 and up != 1):
            # 1 where there are several results, and 0 where there is one.
            several = as_extent(te.min(new - 1, 1))
            return cls(new, 2 * down, (down - up) * several, 2 * up)
        if coordinates == "align_corners":
            return cls(new, old - 1, 0, new - 1 if is_nonnegative(new - 2) else as_extent(te.max(new - 1, 1)))
        if coordinates == "asymmetric":
            return cls(new, down, 0, up)
        centring = old * up - new * down if coordinates == "half_pixel_symmetric" else 0
        return cls(new, 2 * down, down - up + centring, 2 * up)

    def numerator(self, index: Any) -> Any:
        return index.astype("int64") * self.step + self.offset


def _ratio(old: Extent, new: Extent, scale: float | None) -> tuple[Extent, Extent]:
    if scale is not None:
        return Fraction(scale).limit_denominator(_FINEST).as_integer_ratio()
    if isinstance(old, int) and isinstance(new, int):
        return Fraction(new or 1, old or 1).as_integer_ratio()
    return (times, 1) if isinstance(times := new // old, int) and times * old == new else (new, old)


def _along(x: te.Tensor, at: Sequence[Any], axis: int, index: Any) -> Any:
    """Beyond its ends, an axis repeats them."""
    return x(*at[:axis], te.min(te.max(index, 0), shape_of(x)[axis] - 1), *at[axis + 1 :])


@operator(Kind.OTHER)
def nearest(x: te.Tensor, *, axis: int, grid: Grid, rounding: str) -> te.Tensor:
    divisor = grid.divisor
    lift = {"floor": 0, "ceil": 2 * divisor - 1, "round_prefer_floor": divisor - 1, "round_prefer_ceil": divisor}

    def element(*at: Any) -> Any:
        return _along(x, at, axis, (2 * grid.numerator(at[axis]) + lift[rounding]) // (2 * divisor))

    return stage((*x.shape[:axis], grid.length, *x.shape[axis + 1 :]), element, "resize")


def _weight(distance: Any, cubic_a: float | None) -> Any:
    if cubic_a is None:
        return te.max(1.0 - distance, 0.0)
    near = ((cubic_a + 2) * distance - (cubic_a + 3)) * distance * distance + 1.0
    far = (((distance - 5.0) * distance + 8.0) * distance - 4.0) * cubic_a
    return te.select(distance <= 1.0, near, te.select(distance < 2.0, far, 0.0))


@operator(Kind.OTHER)
def interpolated(
    x: te.Tensor, *, axis: int, grid: Grid, cubic_a: float | None, shrink: float, excludes_outside: bool
) -> te.Tensor:
    """Linear unless there is a `cubic_a`. A `shrink` below 1 widens the filter."""
    reach, old = math.ceil(_RADII["linear" if cubic_a is None else "cubic"] / shrink), shape_of(x)[axis]

    def source(index: Any, tap: Any) -> Any:
        return grid.numerator(index) // grid.divisor + (tap + 1 - reach)

    def weight(index: Any, tap: Any) -> Any:
        place = source(index, tap)
        gap, unit = place * grid.divisor - grid.numerator(index), te.const(0, "int64") + grid.divisor
        value = _weight(te.abs(gap.astype(x.dtype)) / unit.astype(x.dtype) * shrink, cubic_a)
        return te.select(te.all(place >= 0, place < old), value, 0.0) if excludes_outside else value

    weights = raw = stage((grid.length, 2 * reach), weight, "weights")
    if excludes_outside or shrink != 1:
        k = te.reduce_axis((0, 2 * reach), "k")
        total = te.compute((grid.length,), lambda i: te.sum(raw(i, k), axis=k), "total")
        weights = stage(shape_of(raw), lambda i, tap: raw(i, tap) / total(i), "shares")

    def term(at: Sequence[Any], tap: Any) -> Any:
        return weights(at[axis], tap) * _along(x, at, axis, source(at[axis], tap))

    shape = (*x.shape[:axis], grid.length, *x.shape[axis + 1 :])
    if shrink == 1:
        return stage(shape, lambda *at: functools.reduce(add, (term(at, tap) for tap in range(2 * reach))), "resize")
    taps = te.reduce_axis((0, 2 * reach), "tap")
    result: te.Tensor = te.compute(shape, lambda *at: te.sum(term(at, taps), axis=taps), "resize")
    return result


def resize(
    x: AnyTensor,
    shape: Sequence[Extent],
    *,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    scales: Sequence[float | None] | None = None,
    rounding: str = "floor",
    cubic_a: float = -0.75,
    antialias: bool = False,
    excludes_outside: bool = False,
) -> AnyTensor:
    """`x` resized to `shape`, which has all its axes. `scales` place the results, where the extents' ratio should not.

    `antialias` widens the filter along axes that shrink. With `excludes_outside`, it ends where the source does.
    """
    for name, value, choices in (("mode", mode, _RADII), ("coordinates", coordinates, COORDINATES)):
        if value not in choices:
            raise ModelError(f"the {name} of a resize must be one of {', '.join(choices)}, not {value!r}")
    if rounding not in ROUNDINGS:
        raise ModelError(f"the rounding of a resize must be one of {', '.join(ROUNDINGS)}, not {rounding!r}")
    scales = [None] * x.ndim if scales is None else scales
    if len(shape) != x.ndim or len(scales) != x.ndim or not all(scale is None or scale > 0 for scale in scales):
        raise ModelError(f"a tensor of rank {x.ndim} is resized with that many extents and positive scales")
    if mode != "nearest" and not is_float(x.dtype):
        raise ModelError(f"{mode} interpolation needs floats, not {x.dtype}")
    result = x if mode == "nearest" else each.widen(x)
    for axis in reversed(range(x.ndim)):
        old, new, scale = shape_of(x)[axis], as_extent(shape[axis]), scales[axis]
        if old == new and scale in (None, 1):
            continue
        grid, filter_a = Grid.of(old, new, scale, coordinates), cubic_a if mode == "cubic" else None
        if mode == "nearest":
            result = nearest(result, axis=axis, grid=grid, rounding=rounding)
            continue
        options = {"shrink": _shrink(grid) if antialias else 1, "excludes_outside": excludes_outside}
        result = interpolated(result, axis=axis, grid=grid, cubic_a=filter_a, **options)
    return each.cast(result, x.dtype)


def _shrink(grid: Grid) -> float:
    if not isinstance(grid.step, int) or not isinstance(grid.divisor, int) or grid.step == 0:
        raise ModelError("antialias needs a constant scale, and several results along each axis that it shrinks")
    return min(grid.divisor / grid.step, 1)
