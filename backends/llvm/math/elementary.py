"""The elementary functions on float32 and float64 lanes, without branches or tables.

Each reduces its argument to a small interval, evaluates a polynomial from `coefficients`, and undoes the reduction.
All stay within 4 ULP whether or not the target fuses multiplies and adds.
"""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

from loopwright.backends.llvm.math import coefficients
from loopwright.backends.llvm.math.lanes import Lanes, exact_product, exact_sum
from loopwright.ir.dtypes import TYPES

#: `sin`, `cos` and `tan` hold up to this magnitude, where the quadrant still has only 20 bits.
TRIGONOMETRIC_LIMIT = 2.0**20


class _Format(NamedTuple):
    width: int
    fraction_bits: int
    bias: int
    tanh_saturates: float
    erf_saturates: float

    @staticmethod
    def of(dtype: str, tanh_saturates: float, erf_saturates: float) -> _Format:
        row = TYPES[dtype]
        return _Format(row.bits, row.fraction_bits, row.exponent_bias, tanh_saturates, erf_saturates)

    @property
    def rounder(self) -> float:
        """Adding this rounds a number to an integer, which then stands in the sum's low bits."""
        return 1.5 * 2.0**self.fraction_bits

    def bits_of(self, value: float) -> int:
        return int.from_bytes(struct.pack(">f" if self.width == 32 else ">d", value))


FORMATS = {"float32": _Format.of("float32", 10.0, 4.0), "float64": _Format.of("float64", 20.0, 6.0)}


def _log_of_two(base: float, dtype: str) -> tuple[float, ...]:
    return {math.e: coefficients.LN_2[dtype], 10: coefficients.LOG10_2[dtype], 2: (1.0,)}[base]


def _clamp_exponent(x: Lanes, base: float) -> Lanes:
    """Beyond these bounds, the power is 0 or infinite.

    At the lower one, both factors of `_scale` are 0, so the masked scores of a softmax cause no underflow. Intel's
    CPUs may handle one in microcode, which takes over a hundred cycles.
    """
    form, unit = FORMATS[x.dtype], math.log(2, base)
    return x.at_least(-2 * form.bias * unit).at_most((form.bias + 2) * unit)


def _round_exponent(x: Lanes, base: float, offset: int) -> tuple[Lanes, Lanes]:
    """The integer n nearest to log2(base^x): as a float, and plus `offset` in the low bits of an integer."""
    rounder = FORMATS[x.dtype].rounder + offset
    shifted = x.multiply_add(math.log2(base), rounder)
    return shifted - rounder, shifted.reinterpret()


def _reduce_exponent(x: Lanes, base: float, offset: int) -> tuple[Lanes, Lanes]:
    """r and the bits of n + offset, such that base^x = exp(r) 2^n."""
    n, bits = _round_exponent(x, base, offset)
    for part in _log_of_two(base, x.dtype):
        x = n.multiply_add(-part, x)
    return x if base == math.e else x * math.log(base), bits


def _scale(value: Lanes, twice_biased: Lanes) -> Lanes:
    """`value` times 2^n, in two steps, so that it overflows and goes subnormal as it should."""
    shift = FORMATS[value.dtype].fraction_bits
    first = twice_biased >> 1 << shift
    return value * first.reinterpret() * ((twice_biased << shift) - first).reinterpret()


def exp(x: Lanes, base: float = math.e) -> Lanes:
    r, bits = _reduce_exponent(_clamp_exponent(x, base), base, 2 * FORMATS[x.dtype].bias)
    return _scale(r.polynomial((1, 1, *coefficients.EXP[x.dtype])), bits)


def _exp_parts(x: Lanes, shift: int = 0) -> tuple[Lanes, Lanes]:
    """q and 2^(n + shift), such that exp(x) = (1 + q) 2^n, for an `x` whose result is a normal number."""
    form = FORMATS[x.dtype]
    r, bits = _reduce_exponent(x, math.e, form.bias + shift)
    return (r * r).multiply_add(r.polynomial(coefficients.EXP[x.dtype]), r), (bits << form.fraction_bits).reinterpret()


def _is_tiny(x: Lanes) -> Lanes:
    """Where x^2 is lost beside x."""
    return abs(x) < 2.0 ** -(FORMATS[x.dtype].fraction_bits + 2)


def expm1(x: Lanes) -> Lanes:
    """Half of the result is computed, since 2^n may overflow where the result does not."""
    form, unit = FORMATS[x.dtype], math.log(2)
    clamped = x.at_least(-(form.fraction_bits + 3) * unit).at_most((form.bias + 1.25) * unit)
    q, half_power = _exp_parts(clamped, -1)
    return (q.multiply_add(half_power, half_power - 0.5) * 2).replace(_is_tiny(x), x)


def _hyperbolic(x: Lanes, is_sine: bool) -> Lanes:
    """By the addition formulas, on |x| = n ln(2) + r. It computes a quarter of the result, as 2^n may overflow."""
    form = FORMATS[x.dtype]
    r, bits = _reduce_exponent(abs(x).at_most((form.bias + 2.25) * math.log(2)), math.e, form.bias - 3)
    square, series = r * r, coefficients.EXP[x.dtype]
    cosh_excess, sinh_r = (
        square * square.polynomial(series[::2]),
        (r * square).multiply_add(square.polynomial(series[1::2]), r),
    )
    rising = (bits << form.fraction_bits).reinterpret()
    falling = (2 * form.bits_of(2.0**-3) - rising.at_most(2.0**60).reinterpret()).reinterpret()
    sinh_n, cosh_n = rising - falling, rising + falling
    lead, other = (sinh_n, cosh_n) if is_sine else (cosh_n, sinh_n)
    return (other.multiply_add(sinh_r, lead * cosh_excess) + lead) * 4


def sinh(x: Lanes) -> Lanes:
    return _hyperbolic(x, True).intrinsic("copysign", x).replace(_is_tiny(x), x)


def cosh(x: Lanes) -> Lanes:
    return _hyperbolic(x, False)


def sigmoid(x: Lanes) -> Lanes:
    small = exp(-abs(x))
    return small.replace(x > 0, 1) / (small + 1)


def tanh(x: Lanes) -> Lanes:
    q, power = _exp_parts(abs(x).at_most(FORMATS[x.dtype].tanh_saturates) * 2)
    exp_minus_one = q.multiply_add(power, power - 1)
    return (exp_minus_one / (exp_minus_one + 2)).intrinsic("copysign", x)


def erf(x: Lanes) -> Lanes:
    size = abs(x).at_most(FORMATS[x.dtype].erf_saturates)
    if x.dtype == "float32":  # erf / erfc = (1 + v / 4)^4 - 1, written out so that a small v is rounded once.
        v = size.multiply_add(size.polynomial(coefficients.ERFC_ROOT), size)
        odds = (v * v).multiply_add(v.polynomial((3 / 8, 1 / 16, 1 / 256)), v)
        return (odds / (odds + 1)).intrinsic("copysign", x)
    near = size.multiply_add((size * size).polynomial(coefficients.ERF_NEAR), size)
    q, power = _exp_parts((size - 1).polynomial(coefficients.ERF_FAR))
    return near.replace(size > 1, 1 - q.multiply_add(power, power)).intrinsic("copysign", x)


def erfc(x: Lanes) -> Lanes:
    """It is computed in float64, where the square of a float32 is exact."""
    size = abs(x if x.dtype == "float64" else x.convert("fpext", "float64")).at_most(28)
    # This is (x - 4) / (x + 4), in the form that errs least near 0, where the polynomial is steep.
    excess = (size / (size + 4)).multiply_add(2, -1).horner(coefficients.ERFC[x.dtype])
    if x.dtype == "float32":
        tail = (exp(-(size * size)) * (excess + 1) / size.multiply_add(2, 1)).convert("fptrunc", "float32")
        return tail.replace(x < 0, 2 - tail)
    (square, square_low), (divisor, divisor_low) = exact_product(size, size), exact_sum(size * 2, size.like(1))
    r, bits = _reduce_exponent(-square, math.e, 2 * FORMATS["float64"].bias)
    r = r - (square_low + divisor_low / divisor)  # What both roundings lost is a factor near 1.
    q = (r * r).multiply_add(r.polynomial(coefficients.EXP["float64"]), r)
    tail = _scale((q.multiply_add(excess, q) + excess + 1) / divisor, bits)
    return tail.replace(x < 0, 2 - tail)


def reduce_logarithm(x: Lanes) -> tuple[Lanes, Lanes]:
    """f and n, such that a positive `x` is (1 + f) 2^n, with 1 + f between sqrt(1/2) and sqrt(2)."""
    form = FORMATS[x.dtype]
    whole, root = 2.0**form.fraction_bits, form.bits_of(math.sqrt(0.5))
    is_subnormal = x < 2.0 ** (1 - form.bias)
    bits = x.replace(is_subnormal, x * whole).reinterpret() + (form.bits_of(1.0) - root)
    mantissa = ((bits & (1 << form.fraction_bits) - 1) + root).reinterpret()
    bias = x.like(whole + form.bias).replace(is_subnormal, whole + form.bias + form.fraction_bits)
    return mantissa - 1, (bits >> form.fraction_bits | form.bits_of(whole)).reinterpret() - bias


def _with_logarithm_limits(result: Lanes, x: Lanes) -> Lanes:
    limit = x.replace(x < 0, math.nan).replace(x.equals(0), -math.inf)
    return limit.replace((x > 0) & (x < math.inf), result)


def log(x: Lanes, base: float = math.e, correction: Lanes | None = None) -> Lanes:
    """The logarithm, with `correction` added to the natural one before it is rounded."""
    f, n = reduce_logarithm(x)
    s = f / (f + 2)
    square = s * s
    # log(1 + f) = 2 atanh(s), and 2 s = f - s f, which keeps the division's error out of the leading term.
    excess = square.multiply_add(square.polynomial(coefficients.LOG[x.dtype]), -f)
    total = s.multiply_add(excess, f) if correction is None else s.multiply_add(excess, correction) + f
    if base != math.e:
        total = total * (1 / math.log(base))
    for part in reversed(_log_of_two(base, x.dtype)):
        total = n.multiply_add(part, total)
    return _with_logarithm_limits(total, x)


def log1p(x: Lanes) -> Lanes:
    rounded = x + 1
    return log(rounded, correction=(x - (rounded - 1)) / rounded).replace(rounded.equals(1), x)


def _long_logarithm(x: Lanes) -> tuple[Lanes, Lanes]:
    """The natural logarithm of a float64, as a sum of two that is good to about 64 bits."""
    f, n = reduce_logarithm(x)
    divisor, divisor_low = exact_sum(f, f.like(2))
    s = f / divisor
    back, back_low = exact_product(s, divisor)
    s_low = (f - back - back_low - s * divisor_low) / divisor
    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    cube_low = square_low.multiply_add(s, cube_low)
    third, third_low = exact_product(cube, s.like(coefficients.TWO_THIRDS[0]))
    rest = cube * square.multiply_add(square.polynomial(coefficients.LOG_TAIL), coefficients.TWO_THIRDS[1])
    # The derivative of 2 atanh(s) is 2 / (1 - s^2).
    small = (s_low * 2).multiply_add(square.polynomial((1, 1, 1)), cube_low.multiply_add(2 / 3, third_low))
    ln_2, ln_2_low = coefficients.LN_2["float64"]
    total, low = n * ln_2, n.multiply_add(ln_2_low, small)
    for term in (s * 2, third, rest):
        total, lost = exact_sum(total, term)
        low = low + lost
    total, low = exact_sum(total, low)
    return _with_logarithm_limits(total, x), low


def _positive_power(x: Lanes, y: Lanes) -> Lanes:
    if x.dtype == "float32":
        return exp(y.convert("fpext", "float64") * log(x.convert("fpext", "float64"))).convert("fptrunc", "float32")
    logarithm, logarithm_low = _long_logarithm(x)
    product, product_low = exact_product(y, logarithm)
    exponent = _clamp_exponent(product, math.e)
    low = y.multiply_add(logarithm_low, product_low).replace(exponent.differs(product), 0)
    n, bits = _round_exponent(exponent, math.e, 2 * FORMATS["float64"].bias)
    ln_2, ln_2_low = coefficients.LN_2["float64"]
    r, r_low = exact_sum(n.multiply_add(-ln_2, exponent), n.multiply_add(-ln_2_low, low))
    # Only the last sum rounds by much, so a power that can be represented comes out exactly.
    lead, lost = exact_sum(r.like(1), r)
    rest = (r * r).multiply_add(r.polynomial(coefficients.EXP["float64"]), r_low.multiply_add(lead, lost))
    return _scale(lead + rest, bits)


def power(x: Lanes, y: Lanes) -> Lanes:
    """C's pow, with all its special cases."""
    size, half = abs(x), y * 0.5
    result = _positive_power(size, y).replace(size.equals(1), 1)
    whole = y.intrinsic("trunc")
    is_odd = whole.equals(y) & half.intrinsic("trunc").differs(half)
    result = result.replace(is_odd, result.intrinsic("copysign", x))
    result = result.replace((x < 0) & (x > -math.inf) & whole.differs(y), math.nan)
    return result.replace(y.equals(0), 1)


def _reduce_angle(size: Lanes) -> tuple[Lanes, Lanes]:
    """r and the low bits of n, such that `size` = r + n pi / 2 and |r| <= pi / 4."""
    parts, rounder = coefficients.HALF_PI[size.dtype], FORMATS["float64"].rounder
    wide = size if size.dtype == "float64" else size.convert("fpext", "float64")
    shifted = wide.multiply_add(2 / math.pi, rounder)
    n = shifted - rounder
    r = n.multiply_add(-parts[0], wide)
    if size.dtype == "float32":
        return n.multiply_add(-parts[1], r).convert("fptrunc", "float32"), shifted.reinterpret().convert(
            "trunc", "int32"
        )
    r, first_lost = exact_sum(r, n * -parts[1])
    r, second_lost = exact_sum(r, n * -parts[2])
    return r + n.multiply_add(-parts[3], first_lost + second_lost), shifted.reinterpret()


def _negate_by(value: Lanes, signs: Lanes) -> Lanes:
    """`value`, negated where the integer `signs` has its top bit set."""
    return (value.reinterpret() ^ (signs & -(1 << FORMATS[value.dtype].width - 1))).reinterpret()


def _sine_in_quadrant(r: Lanes, quadrant: Lanes) -> Lanes:
    square = r * r
    sine = (r * square).multiply_add(square.polynomial(coefficients.SIN[r.dtype]), r)
    cosine = square.polynomial((1, *coefficients.COS[r.dtype]))
    return _negate_by(sine.replace(quadrant.is_odd(), cosine), quadrant << FORMATS[r.dtype].width - 2)


def sin(x: Lanes) -> Lanes:
    return _negate_by(_sine_in_quadrant(*_reduce_angle(abs(x))), x.reinterpret())


def cos(x: Lanes) -> Lanes:
    r, quadrant = _reduce_angle(abs(x))
    return _sine_in_quadrant(r, quadrant + 1)


def tan(x: Lanes) -> Lanes:
    r, quadrant = _reduce_angle(abs(x))
    square = r * r
    tangent = (r * square).multiply_add(square.polynomial(coefficients.TAN[x.dtype]), r)
    return _negate_by(tangent.replace(quadrant.is_odd(), -1 / tangent), x.reinterpret())
