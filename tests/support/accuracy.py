"""Samples for the math functions, and their errors against higher precision."""

import ctypes
import math

import numpy as np

from loopwright.ir.expr import MATH_FUNCTIONS

#: The C library's own erfc of a double errs by several ULP. This one's result is rounded to a double.
_LONG_ERFC = ctypes.CFUNCTYPE(ctypes.c_longdouble, ctypes.c_longdouble)(("erfcl", ctypes.CDLL(None)))
WIDER = {"float16": np.float64, "float32": np.float64, "float64": np.longdouble}
REFERENCES = {
    "exp10": lambda x: np.power(10, x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: np.array([math.erf(value) for value in x.astype(float).tolist()]),  # The C library's: 1 ULP.
    "erfc": lambda x: np.array([_LONG_ERFC(value) for value in x.astype(float).tolist()]),
    "round": np.rint,
    "pow": np.power,
    "nextafter": lambda x, y: np.where(x == y, y, np.nextafter(x, y)),  # For two float16 zeros, NumPy departs from C.
    "ldexp": lambda x, n: np.where(np.isnan(n), n, np.ldexp(x, np.nan_to_num(n).clip(-5000, 5000).astype("int32"))),
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
EXACT = ("floor", "ceil", "trunc", "round", "fmod", "copysign", "nextafter", "ldexp")
SPECIAL = [0, math.inf, math.nan, 0.5, 1, 1.5, 2, 2.5, 3, 10, 2.0**23 + 1, 2.0**52 + 1, 1e-20, 1e20, 1e160]


@np.errstate(all="ignore")
def samples(op, dtype, count=4096, seed=0):
    """Random bits, moderate values, values near 1 and near multiples of pi / 2, and the type's limits."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    special = np.array(
        [*SPECIAL, info.max, info.tiny, info.smallest_subnormal, *np.log(info.max) + np.array([0, 0.69])]
    ).astype(dtype)
    special = np.concatenate([special, -special])
    groups = [
        np.frombuffer(rng.bytes(count * info.bits // 8), dtype),
        *(rng.uniform(-reach, reach, count) for reach in (1, 2, 28 if op == "erfc" else 7, 1.2 * info.maxexp, 2.2e6)),
        1 + rng.normal(size=count) * 2.0 ** -rng.integers(1, info.nmant, count),
        (rng.integers(0, 2 ** rng.integers(1, 20, count)) * np.arccos(np.longdouble(0))),
    ]
    x = np.concatenate([group.astype(dtype) for group in groups])
    x = np.where(np.isnan(x), np.array(np.nan, dtype), x)  # pow treats a signalling NaN differently.
    if MATH_FUNCTIONS[op] == 1:
        return [np.concatenate([x, special])]
    in_range = rng.uniform(-1.1, 1.1, x.size) * info.maxexp / np.log2(np.abs(x).astype(float))
    alike = x * rng.uniform(-3, 3, x.size)
    y = np.choose(rng.integers(0, 4, x.size), [rng.permutation(x), in_range, np.rint(in_range), alike]).astype(dtype)
    return [np.concatenate([x, np.repeat(special, special.size)]), np.concatenate([y, np.tile(special, special.size)])]


@np.errstate(all="ignore")
def errors_in_ulp(op, arrays, result):
    """Infinite where a NaN, an infinity or the sign of a zero is wrong."""
    wider, info = WIDER[result.dtype.name], np.finfo(result.dtype)
    wider = result.dtype.type if op == "nextafter" else wider
    exact = (REFERENCES.get(op) or getattr(np, op))(*(array.astype(wider) for array in arrays))
    rounded = exact.astype(result.dtype)
    exponents = np.maximum(np.frexp(np.where(exact == 0, info.tiny, exact))[1] - 1, info.minexp)
    errors = np.abs(result.astype(wider) - exact) / np.ldexp(wider(1), exponents - info.nmant)
    errors[(result == rounded) | (np.isnan(result) & np.isnan(exact))] = 0
    errors[np.isnan(errors) | ((exact == 0) & (np.signbit(exact) != np.signbit(result)))] = np.inf
    return errors
