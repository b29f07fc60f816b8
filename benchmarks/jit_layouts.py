"""`jit` beside NumPy on many layouts of a 4-D addition and of sums, with outputs allocated beforehand."""

import argparse
import statistics

from timing import Race

# isort: split
import numpy as np

import loopwright as lw
from loopwright import te


def addition():
    shape = tuple(te.var(name) for name in "nchw")
    a, b = te.placeholder(shape, name="A"), te.placeholder(shape, name="B")
    return te.create_prim_func([a, b, te.compute(shape, lambda n, c, h, w: a[n, c, h, w] + b[n, c, h, w], name="C")])


def summation(axes):
    shape = tuple(te.var(name) for name in "nchw")
    x = te.placeholder(shape, name="X")
    summed = {axis: te.reduce_axis((0, shape[axis]), name=f"r{axis}") for axis in axes}

    def total(*kept):
        rest = iter(kept)
        return te.sum(x[tuple(summed[a] if a in summed else next(rest) for a in range(4))], axis=list(summed.values()))

    return te.create_prim_func([x, te.compute(tuple(n for a, n in enumerate(shape) if a not in axes), total, name="Y")])


def layouts(shape):
    """By name, a function that makes a new array of `shape`."""
    rng = np.random.default_rng(0)

    def fresh(extents=shape):
        return rng.random(extents, "float32")

    def permuted(*order):
        return lambda: fresh([shape[axis] for axis in order]).transpose(np.argsort(order))

    n, c, h, w = shape
    return {
        "contiguous": fresh,
        "permuted 3210": permuted(3, 2, 1, 0),
        "permuted 0231": permuted(0, 2, 3, 1),
        "permuted 0132": permuted(0, 1, 3, 2),
        "permuted 1023": permuted(1, 0, 2, 3),
        "sliced, step 2": lambda: fresh((n, c, h, 2 * w))[..., ::2],
        "sliced, window": lambda: fresh((n, c, h + 2, w + 2))[:, :, 1:-1, 1:-1],
        "reversed, last": lambda: fresh()[..., ::-1],
        "reversed, all": lambda: np.flip(fresh()),
        "broadcast, row": lambda: np.broadcast_to(fresh((w,)), shape),
        "broadcast, channel": lambda: np.broadcast_to(fresh((c, 1, 1)), shape),
    }


def speedup(ours, theirs, out, options):
    """NumPy's time over ours, after checking that the two agree."""
    theirs()
    expected = out.copy()
    out[...] = 0
    ours()
    # NumPy adds some of these float32 terms one by one, which is where the tolerance goes.
    np.testing.assert_allclose(out, expected, rtol=1e-2)
    return Race({"jit": ours, "numpy": theirs}, options.rounds, options.seconds, pause=0.002).speedup(
        "jit", over="numpy"
    )


def row(make, functions, options):
    a, b, plain = make(), make(), np.ones(options.shape, "float32")
    add = functions["add"]
    ratios = {}
    for column, other, out in [("a + b", b, np.empty_like(a)), ("a + plain", plain, np.empty_like(plain))]:
        ratios[column] = speedup(lambda: add(a, other, out), lambda: np.add(a, other, out=out), out, options)  # noqa: B023
    for axes, function in functions["sums"].items():
        out = np.asarray(a.sum(axes))
        column = "sum " + "".join(map(str, axes))
        ratios[column] = speedup(lambda: function(a, out), lambda: np.add.reduce(a, axes, out=out), out, options)  # noqa: B023
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=4, default=(16, 32, 64, 64))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.02)
    options = parser.parse_args()
    sums = {axes: lw.jit(summation(axes)) for axes in [(0, 1, 2, 3), (3,), (0,), (0, 2, 3)]}
    functions = {"add": lw.jit(addition()), "sums": sums}
    rows = {name: row(make, functions, options) for name, make in layouts(tuple(options.shape)).items()}
    columns = {column: [ratios[column] for ratios in rows.values()] for column in rows["contiguous"]}
    rows["geometric mean"] = {column: statistics.geometric_mean(ratios) for column, ratios in columns.items()}
    rows["worst"] = {column: min(ratios) for column, ratios in columns.items()}
    print(f"Speed relative to NumPy, float32 {tuple(options.shape)}")
    print(f"{'layout of a':20}" + "".join(f"{column:>11}" for column in columns))
    for name, ratios in rows.items():
        print(f"{name:20}" + "".join(f"{ratio:11.2f}" for ratio in ratios.values()))


if __name__ == "__main__":
    main()
