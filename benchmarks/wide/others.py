"""Plain loops from other fields than the wide suite's: auto_schedule beside Numba, on the same text.

The scheduler was developed on the group `seen`, and not on `unseen`. A program that leads to a faster schedule moves.
Numba gets pinned threads on each `prange`, and fast math. loopwright gets the text with plain `range`s.
"""

from __future__ import annotations

import argparse
import functools
import inspect
import math
import os
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1]))

from timing import aligned_copy, fastest_call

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


def common_subsequence(a: T.Buffer((1000, 80), "uint8"), b: T.Buffer((120,), "uint8"), n: T.Buffer((1000,), "int32")):
    for s in prange(1000):
        row = np.zeros(121, np.int32)
        for i in range(80):
            corner = np.int32(0)
            for j in range(120):
                above = row[j + 1]
                row[j + 1] = corner + 1 if a[s, i] == b[j] else max(above, row[j])
                corner = above
        n[s] = row[120]


def bezier(control: T.Buffer((3000, 8), "float64"), curve: T.Buffer((3000, 32), "float64")):
    for c in prange(3000):
        for t in range(32):
            b = np.empty(8, np.float64)
            for k in range(8):
                b[k] = control[c, k]
            for level in range(7):
                for k in range(7 - level):
                    b[k] += t / 31.0 * (b[k + 1] - b[k])
            curve[c, t] = b[0]


SEEN = (
    black_scholes, mismatches, shortest_paths, great_circles, polynomial, autocorrelation, life, density, remap,
    rolling_variance, tridiagonal, time_warping, common_subsequence, bezier,
)  # fmt: skip


def glicko(games: T.Buffer((3, 20000, 30), "float64"), rating: T.Buffer((20000,), "float64")):
    for p in prange(20000):
        gain, weight = 0.0, 0.0
        for k in range(30):
            g = 1 / math.sqrt(1 + 3 * games[1, p, k] ** 2)
            expected = 1 / (1 + math.exp(-g * (0.5 - games[0, p, k])))
            gain += g * (games[2, p, k] - expected)
            weight += g * g * expected * (1 - expected)
        rating[p] = gain / (1 + weight)


def inside_polygon(p: T.Buffer((2, 50000), "float32"), v: T.Buffer((2, 41), "float32"), n: T.Buffer((50000,), "int32")):
    for i in prange(50000):
        crossings = np.int32(0)
        for k in range(40):
            if (v[1, k] > p[1, i]) != (v[1, k + 1] > p[1, i]) and p[0, i] < max(v[0, k], v[0, k + 1]):
                crossings += 1
        n[i] = crossings


def kalman(z: T.Buffer((400, 1500), "float64"), level: T.Buffer((400, 1500), "float64")):
    for s in prange(400):
        x, p = 0.0, 1.0
        for t in range(1500):
            gain = (p + 0.01) / (p + 0.26)
            x += gain * (z[s, t] - x)
            p = (1 - gain) * (p + 0.01)
            level[s, t] = x


def mortgages(terms: T.Buffer((2, 10000), "float64"), interest: T.Buffer((10000,), "float64")):
    for loan in prange(10000):
        debt, paid = 100.0, 0.0
        for _ in range(360):
            due = debt * terms[0, loan] * 0.004
            paid += due
            debt = max(debt + due - 0.5 - terms[1, loan], 0.0)
        interest[loan] = paid


def overlaps(a: T.Buffer((800, 4), "float32"), b: T.Buffer((1000, 4), "float32"), best: T.Buffer((800,), "float32")):
    for i in prange(800):
        most = np.float32(0)
        for j in range(1000):
            wide = max(min(a[i, 0] + a[i, 2], b[j, 0] + b[j, 2]) - max(a[i, 0], b[j, 0]), np.float32(0))
            high = max(min(a[i, 1] + a[i, 3], b[j, 1] + b[j, 3]) - max(a[i, 1], b[j, 1]), np.float32(0))
            most = max(most, wide * high / (a[i, 2] * a[i, 3] + b[j, 2] * b[j, 3] - wide * high))
        best[i] = most


def goertzel(x: T.Buffer((4000,), "float64"), power: T.Buffer((256,), "float64")):
    for f in prange(256):
        c, last, before = 2 * math.cos(0.01 * f + 0.1), 0.0, 0.0
        for t in range(4000):
            last, before = x[t] + c * last - before, last
        power[f] = last * last + before * before - c * last * before


def ranks(x: T.Buffer((500, 100), "float32"), rank: T.Buffer((500, 100), "int32")):
    for s in prange(500):
        for i in range(100):
            below = np.int32(0)
            for j in range(100):
                below += np.int32(x[s, j] < x[s, i])
            rank[s, i] = below


def census(image: T.Buffer((484, 644), "float32"), code: T.Buffer((480, 640), "int32")):
    for y in prange(480):
        for x in range(640):
            bits = np.int32(0)
            for dy in range(5):
                for dx in range(5):
                    bits = np.int32(2 * bits + np.int32(image[y + dy, x + dx] < image[y + 2, x + 2]))
            code[y, x] = bits


def chi_squared(
    a: T.Buffer((200, 256), "float32"), b: T.Buffer((300, 256), "float32"), d: T.Buffer((200, 300), "float32")
):
    for i in prange(200):
        for j in range(300):
            total = np.float32(0)
            for k in range(256):
                total += (a[i, k] - b[j, k]) ** 2 / (a[i, k] + b[j, k] + np.float32(0.01))
            d[i, j] = total


def likelihood(x: T.Buffer((20000, 16), "float64"), means: T.Buffer((8, 16), "float64"), y: T.Buffer((1,), "float64")):
    total = 0.0
    for i in prange(20000):
        mixture = 0.0
        for c in range(8):
            distance = 0.0
            for k in range(16):
                distance += (x[i, k] - means[c, k]) ** 2
            mixture += math.exp(-distance)
        total += math.log(mixture)
    y[0] = total


UNSEEN = (
    glicko, inside_polygon, kalman, mortgages, overlaps, goertzel, ranks, census,
    chi_squared, likelihood,
)  # fmt: skip


def random_array(param) -> np.ndarray:
    rng, shape = np.random.default_rng(len(param.name)), tuple(map(int, param.shape))
    values = rng.random(shape) if param.dtype.startswith("float") else rng.integers(4, size=shape)
    return aligned_copy(values.astype(param.dtype))


class PinnedNumba:
    """Unpinned, Numba's threads sometimes spin on one core for a whole run, and each call takes milliseconds.

    OpenMP also pins the calling thread, which loopwright shares. So that thread is pinned only while Numba is timed.
    """

    def __init__(self, loops, arrays) -> None:
        os.environ["OMP_PROC_BIND"] = "true"
        self.cores, self.arrays = os.sched_getaffinity(0), arrays
        self.compiled = njit(parallel=True, fastmath=True, error_model="numpy")(loops)
        self.fastest_call(0)

    def __call__(self) -> np.ndarray:
        self.compiled(*self.arrays)
        return self.arrays[-1]

    def fastest_call(self, seconds: float) -> float:
        self()  # The first call loads OpenMP, which must see every core.
        os.sched_setaffinity(0, {min(self.cores)})
        try:
            return fastest_call(self, seconds)
        finally:
            os.sched_setaffinity(0, self.cores)


def measure(loops) -> float:
    func = lw.parse("@T.prim_func\n" + inspect.getsource(loops).replace("prange", "range"))
    *inputs, ours = map(random_array, func.params)
    peer = PinnedNumba(loops, [*inputs, aligned_copy(ours)])
    call = functools.partial(lw.build(lw.auto_schedule(func)), *inputs, ours)
    return race(call, ours, {"numba": peer})[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_limits(parser)
    options, groups = parser.parse_args(), {"seen": {}, "unseen": {}}
    for ratios, programs in zip(groups.values(), (SEEN, UNSEEN), strict=True):
        for loops in programs:
            ratios[loops.__name__] = measure(loops)
            print(f"{loops.__name__:20} {ratios[loops.__name__]:5.2f}x numba", flush=True)
    return summarize(groups, options)


if __name__ == "__main__":
    sys.exit(main())
