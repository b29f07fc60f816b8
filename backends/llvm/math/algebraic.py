"""Roots, and the exact functions on a float's exponent and bits."""

from __future__ import annotations

import math

from loopwright.backends.llvm.math import coefficients
from loopwright.backends.llvm.math.elementary import FORMATS, reduce_logarithm
from loopwright.backends.llvm.math.lanes import Lanes


def _power_of_two(n: Lanes) -> Lanes:
    """For a whole float `n` that is the exponent of a normal number."""
    form = FORMATS[n.dtype]
    return ((n + (form.rounder + form.bias)).reinterpret() << form.fraction_bits).reinterpret()


def hypot(x: Lanes, y: Lanes) -> Lanes:
    """Very large and very small sides are scaled by a power of two, so that their squares keep all their bits."""
    a, b, bias = abs(x), abs(y), FORMATS[x.dtype].bias
    limit, factor = 2.0 ** (bias * 9 // 20), 2.0 ** (bias * 7 // 10)
    total = a + b
    is_large, is_small = total > limit, total < 1 / limit
    scale = a.like(1).replace(is_large, 1 / factor).replace(is_small, factor)
    back = a.like(1).replace(is_large, factor).replace(is_small, 1 / factor)
    first, second = a * scale, b * scale
    length = first.multiply_add(first, second * second).intrinsic("sqrt") * back
    return length.replace(a.equals(math.inf) | b.equals(math.inf), math.inf)


def cbrt(x: Lanes) -> Lanes:
    size, rounder = abs(x), FORMATS[x.dtype].rounder
    f, n = reduce_logarithm(size)
    third = n.multiply_add(1 / 3, rounder) - rounder
    rest = third.multiply_add(-3, n)
    cube = (f + 1) * _power_of_two(rest)
    factor = rest.like(1).replace(rest > 0, 2 ** (1 / 3)).replace(rest < 0, 2 ** (-1 / 3))
    root = f.polynomial(coefficients.CBRT[x.dtype]) * factor
    square = root * root
    root = root - root.multiply_add(square, -cube) / (square * 3)  # Newton's step doubles the correct bits.
    return x.replace((size > 0) & (size < math.inf), (root * _power_of_two(third)).intrinsic("copysign", x))


def ldexp(x: Lanes, n: Lanes) -> Lanes:
    """Three factors span all results. The largest step comes last, so that only that one can round."""
    bias, rest, steps = FORMATS[x.dtype].bias, n.intrinsic("trunc"), []
    for _ in range(3):
        steps.append(rest.at_least(1 - bias).at_most(bias))
        rest = rest - steps[-1]
    for step in reversed(steps):
        x = x * _power_of_two(step)
    return x.replace(n.differs(n), n)


def nextafter(x: Lanes, y: Lanes) -> Lanes:
    """For float16 too. The neighbours of a float have the neighbouring bits."""
    bits = x.reinterpret()
    goes_inward = (x > y) ^ (x < 0)
    result = (bits + bits.like(1).replace(goes_inward, -1)).reinterpret()
    result = result.replace(x.equals(0), bits.like(1).reinterpret().intrinsic("copysign", y))
    return result.replace(x.equals(y), y).replace(x.differs(x) | y.differs(y), math.nan)
