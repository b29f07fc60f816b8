"""Stencils with any boundary rule, and reductions of several kinds, under the schedules that people write by hand."""

import contextlib
import functools
import operator
import random

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.backends.lowering.passes import check_sizes, hoist_checks, split_borders, unswitch
from loopwright.ir.visit import size_variables
from support.compiled import assert_matches_interpreter, program, small_numbers

#: Each gives the element at `v` of a row of `n`, where `at` reads inside the row.
RULES = {
    "clamp": lambda at, v, n: at(te.min(te.max(v, 0), n - 1)),
    "clamp by select": lambda at, v, n: at(te.select(v < 0, 0, te.select(v >= n, n - 1, v))),
    "mirror by abs": lambda at, v, n: at(n - 1 - te.abs(n - 1 - te.abs(v))),
    "mirror by select": lambda at, v, n: at(te.if_then_else(v < 0, -v - 1, te.if_then_else(v < n, v, 2 * n - 1 - v))),
    "mirror by modulo": lambda at, v, n: at(te.min(v % (2 * n), 2 * n - 1 - v % (2 * n))),
    "wrap": lambda at, v, n: at(v % n),
    "wrap by select": lambda at, v, n: at(te.select(v < 0, v + n, te.select(v >= n, v - n, v))),
    "zero": lambda at, v, n: te.if_then_else(te.all(v >= 0, v < n), at(v), 0),
    "zero by or": lambda at, v, n: te.if_then_else(te.any(v < 0, v >= n), 0, at(v)),
    "upsample": lambda at, v, n: at(te.min(te.max(v // 2 - 1 + 2 * (v % 2), 0), n - 1)),
}


def stencil(rule, height, width, radius=1, dtype="float32", *, rows=0, is_loop=False, step=1):
    """Y sums the taps of X within `radius` columns and `rows` rows, written out or as reduction axes."""
    X = te.placeholder((height, width), dtype, name="X")

    def tap(y, x):
        return RULES[rule](lambda row: RULES[rule](lambda column: X[row, column], x, width), y, height)

    def pixel(y, x):
        if is_loop:
            a, b = te.reduce_axis((0, 2 * rows + 1), name="a"), te.reduce_axis((0, 2 * radius + 1), name="b")
            term = tap(y + a - rows, x * step + b - radius)
            return te.sum(term, axis=[a, b], dtype=term.dtype)
        offsets = [(a, b) for a in range(-rows, rows + 1) for b in range(-radius, radius + 1)]
        return functools.reduce(operator.add, (tap(y + a, x * step + b) * (1 + b % 3) for a, b in offsets))

    return te.create_prim_func([X, te.compute((height, width // step), pixel, name="Y")])


def skipping_stencil(height, width, radius=1, dtype="float32", *, rows=0):
    """The taps outside X are skipped by an `if`."""
    size = width if isinstance(width, int) else "n"
    shape = f'T.Buffer(({height}, {size!r}), "{dtype}")'
    return program(
        f"X: {shape}, Y: {shape}",
        f"""
        n = T.int32()
        for y, x, a, b in T.grid({height}, {size}, {2 * rows + 1}, {2 * radius + 1}):
            with T.sblock("Y"):
                vy, vx, va, vb = T.axis.remap("SSRR", [y, x, a, b])
                with T.init():
                    Y[vy, vx] = T.{dtype}(0)
                if {rows} <= vy + va < {height + rows} and {radius} <= vx + vb < {size} + {radius}:
                    Y[vy, vx] = Y[vy, vx] + X[vy + va - {rows}, vx + vb - {radius}]
        """,
    )


def concatenation(height, widths, axis=1, dtype="float32"):
    """Y is the parameters side by side, or one below the other."""
    parts = [te.placeholder((height, w) if axis else (w, height), dtype, name=f"P{at}") for at, w in enumerate(widths)]
    ends = np.cumsum(widths).tolist()

    def joined(i, j):
        along, value = (i, j)[axis], None
        for part, width, end in reversed(list(zip(parts, widths, ends, strict=True))):
            element = part[(i, j - (end - width)) if axis else (i - (end - width), j)]
            value = element if value is None else te.if_then_else(along < end, element, value)
        return value

    return te.create_prim_func(
        [*parts, te.compute((height, ends[-1]) if axis else (ends[-1], height), joined, name="Y")]
    )


def banded(height, width, condition, dtype="float32"):
    X = te.placeholder((height, width), dtype, name="X")
    Y = te.compute((height, width), lambda i, j: te.if_then_else(condition(i, j), X[i, j] * 2, 7), name="Y")
    return te.create_prim_func([X, Y])


def _tile(sch, y, x, taps, size):
    x0, x1 = sch.split(x, [None, size])
    sch.reorder(y, x0, *taps, x1)
    sch.vectorize(x1)
    return x0


def _register_tile(sch, y, x, taps, size):
    (y0, y1), (x0, x1, x2) = sch.split(y, [None, 2]), sch.split(x, [None, 2, size])
    sch.reorder(y0, x0, *taps, y1, x1, x2)
    sch.unroll(y1)
    sch.unroll(x1)
    sch.vectorize(x2)


def _compute_at(sch, y, x, taps, size):
    copy = sch.cache_write("Y", 0, "global")
    x0, x1 = sch.split(sch.get_loops(copy)[1], [None, size])
    sch.compute_at("Y", x0)
    sch.vectorize(x1)
    sch.vectorize(sch.get_loops("Y")[2])


#: Each schedules the loops of Y, for tiles of `size`.
SCHEDULES = {
    "none": lambda sch, y, x, taps, size: None,
    "row": lambda sch, y, x, taps, size: (sch.parallel(y), sch.vectorize(x)),
    "taps outside": lambda sch, y, x, taps, size: (sch.reorder(*taps, x), sch.vectorize(x)),
    "split": lambda sch, y, x, taps, size: sch.split(x, [None, size]),
    "tile": _tile,
    "fused tiles": lambda sch, y, x, taps, size: sch.parallel(sch.fuse(y, _tile(sch, y, x, taps, size))),
    "register tile": _register_tile,
    "compute_at": _compute_at,
    "fused": lambda sch, y, x, taps, size: sch.vectorize(sch.fuse(y, x)),
    "fused and split": lambda sch, y, x, taps, size: sch.vectorize(sch.split(sch.fuse(y, x), [None, size])[1]),
    "parallel columns": lambda sch, y, x, taps, size: sch.parallel(x),
}


def scheduled(func, name, size=16):
    sch = lw.Schedule(func)
    y, x, *taps = sch.get_loops("Y")
    SCHEDULES[name](sch, y, x, taps, size)
    return sch


def _random_program(rng, height, width):
    dtype = rng.choice(["float32", "float32", "uint8", "int16", "float64"])
    if (kind := rng.random()) < 0.1:
        return skipping_stencil(height, width, rng.randint(1, 3), dtype, rows=rng.randrange(2))
    if kind < 0.7:
        rule, options = rng.choice(list(RULES)), {"rows": rng.choice([0, 0, 1]), "is_loop": rng.random() < 0.5}
        return stencil(rule, height, width, rng.randint(1, 3), dtype, step=rng.choice([1, 1, 1, 2]), **options)
    if kind < 0.85:
        widths = [rng.choice([1, 3, 8, 13, 40]) for _ in range(rng.randint(2, 6))]
        return concatenation(rng.choice([3, 20]), widths, rng.randrange(2), dtype)
    slope, shift = rng.choice([1, 9, 20]), rng.randint(-3, 12)
    conditions = [
        lambda i, j: j <= i * slope + shift,
        lambda i, j: te.all(j <= i * slope + shift, j > i * slope - 11),
        lambda i, j: te.any(j == shift, 2 * j > width - i),
        lambda i, j: te.all(i > 0, j != i * slope),
    ]
    return banded(height, width, rng.choice(conditions), dtype)


@contextlib.contextmanager
def all_warm():
    """Programs that the interpreter can follow are too small for the passes that only save masks."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (check_sizes, hoist_checks, split_borders, unswitch):
            patch.setattr(module, "WARM_WORK", 0)
        yield


def check_border_seed(seed):
    """Compare one scheduled program with the interpreter."""
    rng = random.Random(seed)
    widths = [rng.choice([4, 7, 14, 16, 31, 56, 75]) for _ in range(2)]
    is_symbolic = rng.random() < 0.35
    func = _random_program(rng, 3, te.var("n", rng.choice(["int32", "int64"])) if is_symbolic else widths[0])
    sch = lw.Schedule(func)
    with contextlib.suppress(lw.ScheduleError):
        sch = scheduled(func, rng.choice(list(SCHEDULES)), rng.choice([4, 8, 13, 16, 48]))
    with all_warm() if rng.random() < 0.6 else contextlib.nullcontext():
        kernel = lw.build(sch)
    for width in widths[: 1 + is_symbolic]:
        sizes = {var.name: width for var in size_variables(func)}
        fixed = func.specialize(sizes)
        arrays = [small_numbers([int(e) for e in p.shape], p.dtype, at) for at, p in enumerate(fixed.params)]
        assert_matches_interpreter(fixed, *arrays, kernel=kernel)


#: Updates of the key `V[i]` and the position `P[i]` by the term `t`. {0} compares strictly, and {1} is max or min.
SELECTIONS = {
    "keep ties": "p = T.Select(V[i] {0}= t, P[i], k)\nv = T.Select(V[i] {0}= t, V[i], t)\nP[i] = p\nV[i] = v",
    "take ties": "p = T.Select(V[i] {0} t, P[i], k)\nv = T.Select(V[i] {0} t, V[i], t)\nP[i] = p\nV[i] = v",
    "branch": "if t {0} V[i]:\n    V[i] = t\n    P[i] = k",
    "branch on ties": "if t {0}= V[i]:\n    P[i] = k * 2\n    V[i] = t",
    "extreme": "P[i] = T.Select(t {0} V[i], k, P[i])\nV[i] = T.{1}(V[i], t)",
    "ties by payload": "if t {0} V[i] or t == V[i] and k * 7 % 11 < P[i]:\n    V[i] = t\n    P[i] = k * 7 % 11",
    "first NaN": "if t {0} V[i] or t != t and V[i] == V[i]:\n    V[i] = t\n    P[i] = k",
    "guarded": "if k % 3 != 1:\n    if t {0} V[i]:\n        V[i] = t\n        P[i] = k",
}


def selection(name, length, op="max", dtype="float32", rows=6):
    """A row of X is searched, starting from what V and P hold."""
    body = SELECTIONS[name].format(">" if op == "max" else "<", op).replace("\n", "\n        ")
    return program(
        f'X: T.Buffer(({rows}, {length!r}), "{dtype}"), V: T.Buffer(({rows},), "{dtype}"), '
        f'P: T.Buffer(({rows},), "int32")',
        "n = T.int32()\n" * (length == "n")
        + f"for i in T.unroll({rows}):\n    for k in range({length}):\n        t = X[i, k]\n        {body}",
    )


def selection_arguments(rng, length, dtype, rows=6):
    """Many ties. Floats also get NaNs, infinities and zeros of both signs, in the terms and in the keys."""
    x, v = (rng.integers(0, rng.choice([2, 5, 100]), shape).astype(dtype) for shape in ((rows, length), rows))
    if np.issubdtype(dtype, np.floating) and length:
        x[0, rng.integers(length, size=2)] = v[1] = np.nan
        x[2], x[3] = rng.choice([-np.inf, np.inf]), rng.choice([-0.0, 0.0], length)
        v[2:4] = rng.choice([-np.inf, np.inf, 0.0], 2)
    return x, v, np.full(rows, 5, "int32")


def check_selection_seed(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    length, dtype = (
        rng.choice([rng.randint(1, 150), "n"]),
        rng.choice(["float16", "bfloat16", "float32", "float64", "int8", "int64"]),
    )
    func = selection(rng.choice(list(SELECTIONS)), length, rng.choice(["min", "max"]), dtype)
    size = rng.randint(0, 150) if length == "n" else length
    assert_matches_interpreter(func, *selection_arguments(numbers, size, dtype))


def run_border_seed(seed):
    """The counts of one case, and its failure or None, as tests/fuzz/run.py takes them."""
    name, check = ("selection", check_selection_seed) if seed % 5 == 4 else ("boundary rule", check_border_seed)
    try:
        check(seed)
    except AssertionError as error:
        return {}, f"a {name} is wrong\n{error}"
    return {(name, True): 1}, None
