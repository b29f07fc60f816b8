"""The math functions through `jit` on one thread: their largest error on samples, and their speed beside NumPy's.

The error is in ULP, against a wider type. The speed is for arrays that fit the cache.
"""

import os
import sys
from pathlib import Path

from timing import Race

# isort: split
os.environ["LOOPWRIGHT_NUM_THREADS"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import numpy as np

import loopwright as lw
from loopwright import te
from loopwright.ir.expr import MATH_FUNCTIONS
from support.accuracy import EXACT, REFERENCES, errors_in_ulp, samples

LENGTH = 16384
#: For each of the eight kinds of sample.
SAMPLES = 2**16
PEERS = {
    "sigmoid": lambda x, out: np.reciprocal(1 + np.exp(-x), out=out),
    "rsqrt": lambda x, out: np.reciprocal(np.sqrt(x), out=out),
    "exp10": lambda x, out: np.power(10, x, out=out),
    "erf": None,
    "erfc": None,
}


def elementwise(name, dtype):
    n = te.var("n")
    inputs = [te.placeholder((n,), dtype, name=letter) for letter in "XY"[: MATH_FUNCTIONS[name]]]
    result = te.compute((n,), lambda i: getattr(te, name)(*(each[i] for each in inputs)), name="Z")
    return lw.jit(te.create_prim_func([*inputs, result]))


def cell(name, dtype):
    function, arrays = elementwise(name, dtype), samples(name, dtype, SAMPLES)
    error = max(errors_in_ulp(name, arrays, function(*arrays)).max(), 0.5)  # A correctly rounded result counts as 0.
    values = np.linspace(0.01, 0.99 if name in ("asin", "acos", "atanh") else 5, LENGTH, dtype=dtype) + (
        name == "acosh"
    )
    operands = [values, values[::-1].copy()][: len(arrays)]
    out, peer = function(*operands), PEERS.get(name, REFERENCES.get(name) or getattr(np, name, None))
    contenders = {"ours": lambda: function(*operands, out)}
    if peer:
        contenders["numpy"] = lambda: peer(*operands, out=out)
    race = Race(contenders, rounds=3, seconds=0.005, pause=0)
    ratio = f"{race.speedup('ours', over='numpy'):.1f}x" if peer else ""
    return f"{error:12.2f}{race.seconds('ours') / LENGTH * 1e9:7.2f}{ratio:>8}"


def main():
    print(f"{'':8}" + "".join(f"{dtype + ' ULP':>12}{'ns':>7}{'NumPy':>8}" for dtype in ("float32", "float64")))
    for name in sys.argv[1:] or [name for name in MATH_FUNCTIONS if name not in EXACT]:
        print(f"{name:8}{cell(name, 'float32')}{cell(name, 'float64')}")


if __name__ == "__main__":
    main()
