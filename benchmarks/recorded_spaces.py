"""The trials that each strategy needs to come within 5% of the optimum of a recorded space, beside random search.

Each space is first measured whole into the database, which takes minutes and resumes if it is stopped. The searches are
then replayed from there. The goal for the default strategy is a third of the trials of random search.
"""

import argparse
import statistics

import loopwright as lw
from loopwright.tuning import RecordedSpace

STRATEGIES = ("evolutionary", "annealing", "beam")
WITHIN = 1.05


def perfect_tiles(sch: lw.Schedule) -> None:
    """A register tile and a block of the reduction, with no cost model and no likeliest decision."""
    i, j, k = sch.get_loops("C")
    i0, i1 = sch.split(i, sch.sample_perfect_tile(i, n=2, max_innermost_factor=12, name="rows"))
    j0, j1 = sch.split(j, sch.sample_perfect_tile(j, n=2, max_innermost_factor=64, name="columns"))
    k0, k1 = sch.split(k, sch.sample_perfect_tile(k, n=2, max_innermost_factor=-1, name="depth"))
    sch.reorder(k0, j0, i0, k1, i1, j1)
    sch.vectorize(j1)
    sch.unroll(i1)


def pick(sch: lw.Schedule, name: str, *candidates: int) -> int:
    """All are equally likely, so a search starts from the first."""
    return sch.get(sch.sample_categorical(candidates, [1 / len(candidates)] * len(candidates), name=name))


def convolution_tiles(sch: lw.Schedule) -> None:
    """A register tile of columns and filters, the place of the filters' outer loop, and two kinds of unrolling."""
    _, y, x, f, ky, kx, c = sch.get_loops("conv")
    x0, x1 = sch.split(x, sch.sample_perfect_tile(x, n=2, max_innermost_factor=12, name="columns"))
    f0, f1 = sch.split(f, [None, pick(sch, "filters", 4, 8, 16, 32, 64)])
    c0, c1 = sch.split(c, [None, pick(sch, "channels", 1, 2, 4)])
    outer = [(y, x0, f0), (y, f0, x0), (f0, y, x0)][pick(sch, "order", 0, 1, 2)]
    terms = [(c0, ky, kx), (ky, kx, c0)][pick(sch, "terms", 0, 1)]
    sch.reorder(*outer, *terms, c1, x1, f1)
    sch.vectorize(f1)
    sch.unroll(x1)
    sch.unroll(c1)


def stencil_tiles(sch: lw.Schedule) -> None:
    """The tiles of a two-stage blur, its vectors, and where its first stage is computed."""
    (second,) = sch.get_output_blocks("root")
    (first,) = sch.get_producers(second)
    y, x = sch.get_loops(second)
    width = pick(sch, "width", 1, 4, 8, 16, 32)
    y0, y1 = sch.split(y, [None, pick(sch, "rows", 1, 2, 4, 8, 16, 64)])
    x0, x1, x2 = sch.split(x, [None, pick(sch, "columns", 32, 64, 128, 512) // width, width])
    sch.reorder(*[(x0, y0), (y0, x0)][pick(sch, "order", 0, 1)], y1, x1, x2)
    sch.vectorize(x2)
    if place := pick(sch, "place", 1, 2, 0):
        sch.compute_at(first, sch.get_loops(second)[place])
        sch.vectorize(sch.split(sch.get_loops(first)[-1], [None, width])[1])
    else:
        sch.compute_inline(first)


def nested_tiles(sch: lw.Schedule) -> None:
    """Two levels of tiles, and the order of the outer ones."""
    i, j, k = sch.get_loops("C")
    i0, i1, i2 = sch.split(i, sch.sample_perfect_tile(i, n=3, max_innermost_factor=8, name="rows"))
    k0, k1 = sch.split(k, [None, pick(sch, "depth", 4, 16, 64)])
    j0, j1 = sch.split(j, [None, pick(sch, "columns", 4, 8, 16, 24, 48)])
    sch.reorder(*[(i0, j0, k0), (k0, i0, j0), (j0, k0, i0)][pick(sch, "order", 0, 1, 2)], i1, k1, i2, j1)
    sch.vectorize(j1)
    sch.unroll(i2)


def depthwise_tiles(sch: lw.Schedule) -> None:
    """A register tile of rows, columns and channels, the order of the loops around it, and an unrolled window."""
    _, y, x, c, ky, kx = sch.get_loops("dw")
    c0, c1 = sch.split(c, [None, pick(sch, "channels", 4, 8, 16, 32, 64)])
    y0, y1 = sch.split(y, sch.sample_perfect_tile(y, n=2, max_innermost_factor=4, name="rows"))
    x0, x1 = sch.split(x, sch.sample_perfect_tile(x, n=2, max_innermost_factor=8, name="columns"))
    sch.reorder(*[(c0, y0, x0), (y0, c0, x0), (y0, x0, c0)][pick(sch, "order", 0, 1, 2)], ky, kx, y1, x1, c1)
    sch.vectorize(c1)
    for loop in (y1, x1, *[kx] * pick(sch, "window", 0, 1)):
        sch.unroll(loop)


def transpose_tiles(sch: lw.Schedule) -> None:
    """Tiles of a transposition, their order, the axis that goes in vectors, and their width."""
    sch.compute_inline("T_scaled")
    i, j = sch.get_loops("C")
    i0, i1 = sch.split(i, sch.sample_perfect_tile(i, n=2, max_innermost_factor=128, name="rows"))
    j0, j1 = sch.split(j, sch.sample_perfect_tile(j, n=2, max_innermost_factor=128, name="columns"))
    inner = [(j1, i1), (i1, j1)][pick(sch, "along", 0, 1)]
    sch.reorder(*[(i0, j0), (j0, i0)][pick(sch, "order", 0, 1)], *inner)
    sch.vectorize(sch.split(inner[1], [None, pick(sch, "width", 1, 4, 8)])[1])


def dense_tiles(sch: lw.Schedule) -> None:
    """A register tile over packed weights, a block of rows, unrolled terms, and the place of the bias and the ReLU."""
    (relu,) = sch.get_output_blocks("root")
    i, j, k = sch.get_loops("dense")
    i0, i1, i2 = sch.split(i, [None, pick(sch, "tiles", 1, 4, 16), pick(sch, "rows", 1, 2, 3, 4, 6, 8, 12)])
    width = pick(sch, "columns", 4, 8, 16, 32, 48, 64)
    j0, j1 = sch.split(j, [None, width])
    k0, k1 = sch.split(k, [None, pick(sch, "terms", 1, 2, 8)])
    sch.reorder(i0, j0, i1, k0, k1, i2, j1)
    sch.transform_layout(sch.cache_read("dense", 1, "global"), ("write", 0), lambda n, t: (n // width, t, n % width))
    if place := pick(sch, "place", 0, 1, 2):
        sch.reverse_compute_at(relu, (j0, i1)[place - 1])
    sch.vectorize(j1)
    sch.unroll(i2)
    sch.unroll(k1)


def softmax_strips(sch: lw.Schedule) -> None:
    """The rows of a strip that all stages share, and the width of each stage's vectors."""
    *earlier, last = sch.get_child_blocks("root")
    strips, _ = sch.split(sch.get_loops(last)[0], [None, pick(sch, "rows", 1, 4, 32)])
    for block in reversed(earlier):
        sch.compute_at(block, strips)
    for number, block in enumerate([*earlier, last]):
        width = pick(sch, f"width{number}", 4, 8, 16, 64)
        sch.vectorize(sch.split(sch.get_loops(block)[-1], [None, width])[1])


def gram_tiles(sch: lw.Schedule) -> None:
    """A register tile, a group of its columns, and a block of a long reduction."""
    i, j, k = sch.get_loops("out")
    i0, i1 = sch.split(i, sch.sample_perfect_tile(i, n=2, max_innermost_factor=10, name="rows"))
    j0, j1, j2 = sch.split(j, sch.sample_perfect_tile(j, n=3, max_innermost_factor=40, name="columns"))
    k0, k1 = sch.split(k, [None, pick(sch, "depth", 5, 25, 125)])
    sch.reorder(j0, k0, i0, j1, k1, i1, j2)
    sch.vectorize(j2)
    sch.unroll(i1)


CASES = {
    "tiles": (lw.ops.matmul(96, 192, 128), perfect_tiles),
    "convolution": (lw.ops.conv2d(1, 14, 26, 16, 64, padding=0), convolution_tiles),
    "stencil": (lw.ops.blur(256, 1024), stencil_tiles),
    "nested": (lw.ops.matmul(32, 96, 256, "float64"), nested_tiles),
    "depthwise": (lw.ops.depthwise(1, 26, 26, 64, padding=0), depthwise_tiles),
    "transpose": (lw.ops.transpose_add(256, 256), transpose_tiles),
    "dense": (lw.ops.dense_relu(96, 192, 64), dense_tiles),
    "softmax": (lw.ops.softmax(128, 512), softmax_strips),
    "gram": (lw.ops.einsum("ki,kj->ij", (500, 60), (500, 80)), gram_tiles),
    "default": (lw.ops.dense_relu(200, 520, 120), None),
}


def report(case: str, recorded: RecordedSpace, strategies: list[str], seeds: range) -> dict[str, float]:
    """Print each strategy's trials, and return their means."""
    near = sum(trial.seconds <= WITHIN * recorded.optimum.seconds for trial in recorded.trials if trial.seconds)
    print(f"{case}: {recorded}; {near} within 5% of the optimum")
    print(f"  {'strategy':14}{'median':>8}{'mean':>8}{'most':>8}  mean over random's")
    means = {}
    for strategy in dict.fromkeys(["random", *strategies]):
        counts = [len(recorded.replay(strategy, seed=seed, until=1 / WITHIN).trials) for seed in seeds]
        means[strategy] = statistics.mean(counts)
        figures = f"{statistics.median(counts):8.1f}{means[strategy]:8.1f}{max(counts):8}"
        print(f"  {strategy:14}{figures}  {means[strategy] / means['random']:.2f}", flush=True)
    return means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", default="recorded_spaces.db")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=list(STRATEGIES))
    steps = parser.add_mutually_exclusive_group()
    steps.add_argument("--record", type=float, metavar="SECONDS", help="only record, for this long on each space")
    steps.add_argument("--replay", action="store_true", help="only replay, which times nothing")
    options, results = parser.parse_args(), []
    for case in options.cases:
        func, space = CASES[case]
        if not options.replay:
            budget = {"seconds": options.record, "trials": 10**6}
            result = lw.tune(func, space=space, strategy="exhaustive", database=options.database, **budget)
            print(f"{case}: recorded {len(result.trials)} more candidates in {result.elapsed:.1f} s", flush=True)
        if options.record is None:
            recorded = RecordedSpace(func, options.database, space=space)
            results.append(report(case, recorded, options.strategies, range(options.seeds)))
    for strategy in options.strategies if results else ():
        ratio = statistics.geometric_mean(means[strategy] / means["random"] for means in results)
        total = sum(means[strategy] for means in results) / sum(means["random"] for means in results)
        print(f"{strategy} over random search: {total:.2f} of all trials, {ratio:.2f} as a geometric mean of spaces")


if __name__ == "__main__":
    main()
