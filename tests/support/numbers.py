"""Awkward data of every type, and the ways to run a program, for comparisons with NumPy itself."""

import warnings

import numpy as np

import loopwright as lw
from loopwright.backends.runtime.signature import Signature
from loopwright.ir.dtypes import TYPES
from support.gpu import GPU

DTYPES = [name for name in TYPES if name != "bfloat16"]  # NumPy itself has no rules for it.
FLOATS = [name for name in DTYPES if np.dtype(name).kind == "f"]


def draw_data(rng, shape, dtype, flavours=("ordinary", "ties", "special", "large mean", "constant")):
    """`rng` is a `random.Random`. No finite float is so large that a short sum overflows in one order only."""
    numbers, flavour, kind = np.random.default_rng(rng.getrandbits(32)), rng.choice(flavours), np.dtype(dtype).kind
    if kind == "b":
        return np.asarray(numbers.random(shape) < rng.choice([0, 0.1, 0.5, 1]))
    if kind == "f":
        values = np.asarray(numbers.standard_normal(shape))
        special, mean = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1], {2: 50, 4: 1e4, 8: 1e9}[np.dtype(dtype).itemsize]
    else:
        limits = np.iinfo(dtype)
        values = np.asarray(numbers.integers(limits.min, limits.max, shape, dtype, endpoint=True))
        special, mean = [0, 1, limits.min, limits.max, -1 if kind == "i" else 2], limits.max - 3
    if flavour == "ties":
        values = numbers.integers(0 if kind == "u" else -2, 3, shape)
    elif flavour == "large mean":
        values = values + mean if kind == "f" else numbers.integers(mean, mean + 3, shape, dtype, endpoint=True)
    elif flavour != "ordinary":
        chosen = numbers.choice(np.array(rng.sample(special, rng.randint(1, 4)), dtype), shape)
        values = np.where(numbers.random(shape) < (1 if flavour == "constant" else 0.15), chosen, values)
    return np.array(values, dtype)


def _interpret(func):
    def call(*inputs):
        results = [np.zeros([*map(int, param.shape)], param.dtype) for param in func.params[len(inputs) :]]
        assert len(results) == len(Signature.of(func).outputs)
        lw.interpret(func, *inputs, *results)
        return results[0] if len(results) == 1 else tuple(results)

    return call


ROUTES = {
    "interpreter": _interpret,
    "text": lambda func: lw.build(lw.parse(func.script())),
    "jit": lw.jit,
    "auto_schedule": lambda func: lw.build(lw.auto_schedule(func)),
    "gpu": lambda func: lw.build(lw.auto_schedule(func, GPU), GPU),
}


def run(route, func, *inputs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some of these programs are slow, and are said to be.
        return ROUTES[route](func)(*inputs)


def assert_same(found, expected, note="", *, signs=True):
    """The same type and values. With `signs`, zeros too."""
    np.testing.assert_array_equal(found, expected, note, strict=True)
    if signs and expected.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(found) & (found == 0), np.signbit(expected) & (expected == 0), note)


def assert_close(found, exact, error, note=""):
    """`found` is a rounding of a value within `error` of the float64 `exact`, and has its infinities and NaNs."""
    with np.errstate(all="ignore"):
        rounded, limits = exact.astype(found.dtype), np.finfo(found.dtype)
        allowed = error + float(limits.eps) * np.abs(exact) + float(limits.smallest_subnormal)
        is_right = (found == rounded) | (np.isnan(found) & np.isnan(exact))
        is_right |= np.isfinite(exact) & (np.abs(found - exact) <= allowed)
    assert found.shape == exact.shape and is_right.all(), f"{found[~is_right]} for {exact[~is_right]}\n{note}"
