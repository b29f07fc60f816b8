"""Programs from fields that the scheduler was not developed on: auto_schedule beside Numba, on the same loops.

Numba gets threads on each `prange`, and fast math. loopwright gets the text with plain `range`s.
"""

from __future__ import annotations

import argparse
import functools
import inspect
import math
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1]))

from timing import aligned_copy

# isort: split
import numpy as np
from numba import njit, prange
from scores import add_limits, race, summarize

import loopwright as lw
from loopwright import T


def black_scholes(x: T.Buffer((3, 400000), "float64"), price: T.Buffer((400000,), "float64")):
    for i in prange(400000):
        spot, strike, years = x[0, i] + 1, x[1, i] + 1, x[2, i] + 0.1
        spread = 0.3 * math.sqrt(years)
        d = (math.log(spot / strike) + 0.065 * years) / spread
        paid = strike * math.exp(-0.02 * years) * (1 + math.erf((d - spread) / math.sqrt(2.0)))
        price[i] = 0.5 * (spot * (1 + math.erf(d / math.sqrt(2.0))) - paid)


def mismatches(
    reads: T.Buffer((600, 150), "uint8"), known: T.Buffer((900, 150), "uint8"), count: T.Buffer((600, 900), "int32")
):
    for i in prange(600):
        for j in range(900):
            total = np.int32(0)
            for k in range(150):
                total += np.int32(reads[i, k] != known[j, k])
            count[i, j] = total


def shortest_paths(d: T.Buffer((400, 400), "float32"), longer: T.Buffer((400, 400), "float32")):
    for i in prange(400):
        for j in range(400):
            longer[i, j] = d[i, j]
        for k in range(400):
            for j in range(400):
                longer[i, j] = min(longer[i, j], d[i, k] + d[k, j])


def great_circles(p: T.Buffer((2, 700), "float64"), angle: T.Buffer((700, 700), "float64")):
    for i in prange(700):
        for j in range(700):
            north, east = math.sin((p[0, i] - p[0, j]) / 2), math.sin((p[1, i] - p[1, j]) / 2)
            angle[i, j] = 2 * math.asin(math.sqrt(north * north + math.cos(p[0, i]) * math.cos(p[0, j]) * east * east))


def polynomial(c: T.Buffer((24,), "float64"), x: T.Buffer((500000,), "float64"), y: T.Buffer((500000,), "float64")):
    for i in prange(500000):
        value = 0.0
        for k in range(24):
            value = value * x[i] + c[k]
        y[i] = value


def autocorrelation(x: T.Buffer((100000,), "float32"), r: T.Buffer((300,), "float32")):
    for lag in prange(300):
        total = np.float32(0)
        for t in range(99700):
            total += x[t] * x[t + lag]
        r[lag] = total


def life(cells: T.Buffer((2002, 2002), "uint8"), after: T.Buffer((2000, 2000), "uint8")):
    for y in prange(2000):
        for x in range(2000):
            near = np.uint8(0)
            for dy in range(3):
                for dx in range(3):
                    near += cells[y + dy, x + dx] & 1
            after[y, x] = 200 if near == 3 or (near == 4 and cells[y + 1, x + 1] & 1 == 1) else 0


def density(samples: T.Buffer((3000,), "float64"), f: T.Buffer((500,), "float64")):
    for i in prange(500):
        total = 0.0
        for k in range(3000):
            total += math.exp(-50.0 * (samples[k] - i / 500.0) ** 2)
        f[i] = total / 3000


def remap(
    image: T.Buffer((64, 64), "float64"), at: T.Buffer((2, 400000), "float64"), out: T.Buffer((400000,), "float64")
):
    for i in prange(400000):
        y, x = at[0, i] * 62, at[1, i] * 62
        row, column = int(y), int(x)
        above = image[row, column] + (x - column) * (image[row, column + 1] - image[row, column])
        below = image[row + 1, column] + (x - column) * (image[row + 1, column + 1] - image[row + 1, column])
        out[i] = above + (y - row) * (below - above)


def rolling_variance(x: T.Buffer((200, 3019), "float64"), v: T.Buffer((200, 3000), "float64")):
    for s in prange(200):
        for t in range(3000):
            total, squares = 0.0, 0.0
            for k in range(20):
                total += x[s, t + k]
                squares += x[s, t + k] * x[s, t + k]
            v[s, t] = squares / 20 - (total / 20) ** 2


def tridiagonal(m: T.Buffer((3, 2000, 128), "float64"), x: T.Buffer((2000, 128), "float64")):
    for s in prange(2000):
        upper = np.empty(128, np.float64)
        upper[0], x[s, 0] = m[1, s, 0] / 3, m[2, s, 0] / 3
        for i in range(1, 128):
            pivot = 3 - m[0, s, i] * upper[i - 1]
            upper[i], x[s, i] = m[1, s, i] / pivot, (m[2, s, i] - m[0, s, i] * x[s, i - 1]) / pivot
        for i in range(126, -1, -1):
            x[s, i] -= upper[i] * x[s, i + 1]


def time_warping(a: T.Buffer((256, 96), "float32"), b: T.Buffer((96,), "float32"), cost: T.Buffer((256,), "float32")):
    for s in prange(256):
        table = np.zeros((97, 97), np.float32)
        for i in range(96):
            for j in range(96):
                table[i + 1, j + 1] = abs(a[s, i] - b[j]) + min(table[i, j], min(table[i, j + 1], table[i + 1, j]))
        cost[s] = table[96, 96]


PROGRAMS = (
    black_scholes, mismatches, shortest_paths, great_circles, polynomial, autocorrelation, life, density, remap,
    rolling_variance, tridiagonal, time_warping,
)  # fmt: skip


def random_array(param) -> np.ndarray:
    rng, shape = np.random.default_rng(len(param.name)), tuple(map(int, param.shape))
    values = rng.random(shape) if param.dtype.startswith("float") else rng.integers(4, size=shape)
    return aligned_copy(values.astype(param.dtype))


def measure(loops) -> float:
    func = lw.parse("@T.prim_func\n" + inspect.getsource(loops).replace("prange", "range"))
    *inputs, ours = map(random_array, func.params)
    theirs, peer = aligned_copy(ours), njit(parallel=True, fastmath=True, error_model="numpy")(loops)
    call = functools.partial(lw.build(lw.auto_schedule(func)), *inputs, ours)
    return race(call, ours, {"numba": lambda: peer(*inputs, theirs) or theirs})[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_limits(parser)
    options, ratios = parser.parse_args(), {}
    for loops in PROGRAMS:
        ratios[loops.__name__] = measure(loops)
        print(f"{loops.__name__:20} {ratios[loops.__name__]:5.2f}x numba", flush=True)
    return summarize({"others": ratios}, options)


if __name__ == "__main__":
    sys.exit(main())
