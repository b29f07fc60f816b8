"""The inverse trigonometric and hyperbolic functions, on float32 and float64 lanes and within 4 ULP."""

from __future__ import annotations

import math

from loopwright.backends.llvm.math import coefficients
from loopwright.backends.llvm.math.elementary import FORMATS, log1p
from loopwright.backends.llvm.math.lanes import Lanes


def _small_arctangent(ratio: Lanes) -> Lanes:
    """For a `ratio` from 0 to 1."""
    square = ratio * ratio
    return (ratio * square).multiply_add(square.horner(coefficients.ATAN[ratio.dtype]), ratio)


def atan(x: Lanes) -> Lanes:
    size = abs(x)
    angle = _small_arctangent(size.replace(is_steep := size > 1, 1 / size))
    return angle.replace(is_steep, math.pi / 2 - angle).intrinsic("copysign", x)


def atan2(y: Lanes, x: Lanes) -> Lanes:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    ratio = rise.replace(is_steep, run) / run.replace(is_steep, rise)
    # Two zeros lie along the x axis, and two infinities on a diagonal.
    angle = _small_arctangent(ratio.replace(rise.equals(run), rise.replace(rise > 0, 1)))
    angle = angle.replace(is_steep, math.pi / 2 - angle)
    return angle.replace(x.like(1).intrinsic("copysign", x) < 0, math.pi - angle).intrinsic("copysign", y)


def _reduced_arcsine(x: Lanes) -> tuple[Lanes, Lanes]:
    """Where |x| > 1/2, half of acos(|x|), and elsewhere asin(|x|). Then the lanes of the first kind."""
    size = abs(x)
    is_large = size > 0.5
    square = (size * size).replace(is_large, size.multiply_add(-0.5, 0.5))
    sine = size.replace(is_large, square.intrinsic("sqrt"))
    return (sine * square).multiply_add(square.polynomial(coefficients.ASIN[x.dtype]), sine), is_large


def asin(x: Lanes) -> Lanes:
    angle, is_large = _reduced_arcsine(x)
    return angle.replace(is_large, angle.multiply_add(-2, math.pi / 2)).intrinsic("copysign", x)


def acos(x: Lanes) -> Lanes:
    angle, is_large = _reduced_arcsine(x)
    twice = angle * 2
    return (math.pi / 2 - angle.intrinsic("copysign", x)).replace(is_large, twice.replace(x < 0, math.pi - twice))


def _area(size: Lanes, excess: Lanes) -> Lanes:
    """log(1 + size + excess). For a huge `size`, whose square may have overflowed, `excess` is `size` again."""
    is_huge = size > 2.0 ** (FORMATS[size.dtype].fraction_bits + 1)
    return log1p((size + excess).replace(is_huge, size)) + size.like(0).replace(is_huge, math.log(2))


def asinh(x: Lanes) -> Lanes:
    square = x * x
    return _area(abs(x), square / ((square + 1).intrinsic("sqrt") + 1)).intrinsic("copysign", x)


def acosh(x: Lanes) -> Lanes:
    above = x - 1
    return _area(above, above.multiply_add(above, above * 2).intrinsic("sqrt")).replace(x < 1, math.nan)


def atanh(x: Lanes) -> Lanes:
    size = abs(x)
    twice = size * 2
    # Below 1/2, the roundings touch only the smaller of two terms.
    ratio = twice / (1 - size)
    return (log1p(ratio.replace(size < 0.5, ratio.multiply_add(size, twice))) * 0.5).intrinsic("copysign", x)
