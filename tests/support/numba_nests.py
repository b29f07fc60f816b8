"""Loop nests as a Numba user writes them. Python itself runs the same text, and so gives the expected values."""

import ast
import math
import types

import numpy as np

import loopwright as lw


def _uniform(*shape, low=-1.0, high=1.0, dtype="float64"):
    return np.random.default_rng(shape).uniform(low, high, shape).astype(dtype)


def _integers(*shape, low=0, high=100, dtype="int32"):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def _sparse(rows):
    starts = np.concatenate([[0], _integers(rows, high=7).cumsum()]).astype("int32")
    return [starts, _integers(7 * rows, high=rows), _uniform(7 * rows), _uniform(rows), np.zeros(rows)]


#: By name: the text, with N for the number of rows, and the arguments for that many.
NESTS = {
    "mandelbrot": (
        """
def main(X: T.Buffer((N,), "float64"), Y: T.Buffer((19,), "float64"), out: T.Buffer((N, 19), "int32")):
    for i in range(N):
        for j in range(19):
            x, y = 0.0, 0.0
            count = 0
            while x * x + y * y <= 4.0 and count < 30:
                x, y = x * x - y * y + X[i], 2.0 * x * y + Y[j]
                count += 1
            out[i, j] = count
""",
        lambda n: [_uniform(n, low=-2), _uniform(19), np.zeros((n, 19), "int32")],
    ),
    "escape_time": (
        """
def main(C: T.Buffer((N,), "float64"), out: T.Buffer((N,), "int32"), limit: T.int32):
    for i in range(len(C)):
        x = 0.0
        for step in range(limit):
            x = x * x + C[i]
            if abs(x) > 2:
                break
        out[i] = step
""",
        lambda n: [_uniform(n), np.zeros(n, "int32"), 25],
    ),
    "binary_search": (
        """
def main(E: T.Buffer((50,), "float32"), Q: T.Buffer((N,), "float32"), R: T.Buffer((N,), "int32")):
    for q in range(Q.shape[0]):
        lo, hi = 0, len(E)
        while lo < hi:
            mid = (lo + hi) // 2
            if E[mid] < Q[q]:
                lo = mid + 1
            else:
                hi = mid
        R[q] = lo
""",
        lambda n: [np.sort(_uniform(50, dtype="float32")), _uniform(n, dtype="float32"), np.zeros(n, "int32")],
    ),
    "nbody": (
        """
def main(P: T.Buffer((N, 3), "float64"), M: T.Buffer((N,), "float64"), F: T.Buffer((N, 3), "float64")):
    n, _ = P.shape
    for i in range(n):
        ax = ay = az = 0.0
        for j in range(n):
            if i == j:
                continue
            dx, dy, dz = P[j, 0] - P[i, 0], P[j, 1] - P[i, 1], P[j, 2] - P[i, 2]
            r2 = dx * dx + dy * dy + dz * dz + 0.01
            w = M[j] / (r2 * T.sqrt(r2))
            ax += w * dx
            ay += w * dy
            az += w * dz
        F[i, 0], F[i, 1], F[i, 2] = ax, ay, az
""",
        lambda n: [_uniform(n, 3), _uniform(n, low=0.5), np.zeros((n, 3))],
    ),
    "kahan": (
        """
def main(A: T.Buffer((N, 40), "float64"), S: T.Buffer((N,), "float64")):
    for i in range(N):
        total = 0.0
        lost = 0.0
        for j in range(40):
            y = A[i, j] - lost
            t = total + y
            lost = (t - total) - y
            total = t
        S[i] = total
""",
        lambda n: [_uniform(n, 40), np.zeros(n)],
    ),
    "thomas": (
        """
def main(A: T.Buffer((N, 3, 20), "float64"), D: T.Buffer((N, 20), "float64"), X: T.Buffer((N, 20), "float64")):
    n = D.shape[1]
    for s in range(N):
        c = np.empty(n)
        d = np.zeros(n, dtype=np.float64)
        c[0], d[0] = A[s, 2, 0] / (A[s, 1, 0] + 4), D[s, 0] / (A[s, 1, 0] + 4)
        for i in range(1, n):
            m = A[s, 1, i] + 4 - A[s, 0, i] * c[i - 1]
            c[i] = A[s, 2, i] / m
            d[i] = (D[s, i] - A[s, 0, i] * d[i - 1]) / m
        X[s, n - 1] = d[n - 1]
        for i in reversed(range(n - 1)):
            X[s, i] = d[i] - c[i] * X[s, i + 1]
""",
        lambda n: [_uniform(n, 3, 20), _uniform(n, 20), np.zeros((n, 20))],
    ),
    "insertion_sort": (
        """
def main(A: T.Buffer((N, 17), "int32")):
    for r in range(N):
        for i in range(1, 17):
            key = A[r, i]
            j = i - 1
            while j >= 0 and A[r, j] > key:
                A[r, j + 1] = A[r, j]
                j -= 1
            A[r, j + 1] = key
""",
        lambda n: [_integers(n, 17)],
    ),
    "collatz": (
        """
def main(A: T.Buffer((N,), "int64"), S: T.Buffer((N,), "int32")):
    for i in range(N):
        n, steps = A[i], 0
        while n != 1:
            if n % 2:
                n = 3 * n + 1
            else:
                n //= 2
            steps += 1
        S[i] = steps
""",
        lambda n: [_integers(n, low=1, dtype="int64"), np.zeros(n, "int32")],
    ),
    "gcd": (
        """
def main(A: T.Buffer((N,), "int32"), B: T.Buffer((N,), "int32"), G: T.Buffer((N,), "int32")):
    for i in range(N):
        a, b = A[i], B[i]
        while b:
            a, b = b, a % b
        G[i] = a
""",
        lambda n: [_integers(n), _integers(n, high=30)[::-1].copy(), np.zeros(n, "int32")],
    ),
    "welford": (
        """
def main(A: T.Buffer((N, 40), "float64"), V: T.Buffer((N, 2), "float64")):
    for i in range(N):
        count, mean, m2 = 0, 0, 0
        for j in range(40):
            count += 1
            delta = A[i, j] - mean
            mean += delta / count
            m2 += delta * (A[i, j] - mean)
        V[i, 0] = mean
        V[i, 1] = m2 / float(count - 1)
""",
        lambda n: [_uniform(n, 40), np.zeros((n, 2))],
    ),
    "sparse_rows": (
        """
def main(
    starts: T.Buffer((N + 1,), "int32"), columns: T.Buffer((7 * N,), "int32"), values: T.Buffer((7 * N,), "float64"),
    x: T.Buffer((N,), "float64"), y: T.Buffer((N,), "float64"),
):
    for i in range(N):
        total = 0.0
        for k in range(starts[i], starts[i + 1]):
            total += values[k] * x[columns[k]]
        for k in range(starts[i + 1] - 1, starts[i] - 1, -2):
            total -= values[k]
        y[i] = total
""",
        _sparse,
    ),
    "nearest": (
        """
def main(P: T.Buffer((N, 5), "float64"), C: T.Buffer((12, 5), "float64"), L: T.Buffer((N,), "int32")):
    for i in range(N):
        best, least = -1, 1e30
        for c in range(12):
            distance = 0.0
            for k in range(5):
                distance += (P[i, k] - C[c, k]) * (P[i, k] - C[c, k])
            if distance < least:
                best, least = c, distance
        L[i] = best
""",
        lambda n: [_uniform(n, 5), _uniform(12, 5), np.zeros(n, "int32")],
    ),
    "primes": (
        """
def main(A: T.Buffer((N,), "int32"), P: T.Buffer((N,), "bool")):
    for i in range(N):
        for d in range(3, int(T.sqrt(float(A[i]))) + 1, 2):
            if A[i] % d == 0:
                is_prime = False
                break
        else:
            is_prime = A[i] == 2 or (A[i] > 2 and A[i] % 2 == 1)
        P[i] = is_prime
""",
        lambda n: [_integers(n, high=400), np.zeros(n, "bool")],
    ),
    "relaxation": (
        """
def main(U: T.Buffer((N, 30), "float64"), sweeps: T.Buffer((1,), "int32")):
    V = np.zeros((N, 30))
    change = 1.0
    count = 0
    while change > 0.01 and count < 6:
        for i in range(1, N - 1):
            for j in range(1, 29):
                V[i, j] = 0.25 * (U[i - 1, j] + U[i + 1, j] + U[i, j - 1] + U[i, j + 1])
        change = 0.0
        for i in range(1, N - 1):
            for j in range(1, 29):
                change = max(change, abs(V[i, j] - U[i, j]))
                U[i, j] = V[i, j]
        count += 1
    sweeps[0] = count
""",
        lambda n: [_uniform(n, 30), np.zeros(1, "int32")],
    ),
}


def parse_nest(name, rows):
    return lw.parse(f"N = {rows}\n@T.prim_func{NESTS[name][0]}")


def run_in_python(text, arguments, **constants):
    """Copies of `arguments`, after Python has run the one function of `text` on them."""
    (function,) = (node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef))
    function.decorator_list = []
    for argument in function.args.args:
        argument.annotation = None
    dialect = types.SimpleNamespace(sqrt=math.sqrt, serial=lambda start, stop, step: range(start, stop, step))
    scope = {"np": np, "T": dialect, "prange": range, **constants}
    exec(compile(ast.Module([function], []), "nest", "exec"), scope)
    copies = [each.copy() if isinstance(each, np.ndarray) else each for each in arguments]
    scope[function.name](*copies)
    return copies
