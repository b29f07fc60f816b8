"""Small search spaces, and a deterministic stand-in for timing."""

import importlib.util
import math

import pytest

import loopwright as lw

WIDTHS = (1, 2, 4, 8, 16, 32)


def small_matmul(size=32):
    return lw.ops.matmul(size, size, size)


def sample(sch, candidates, likeliest):
    return sch.sample_categorical(candidates, [3.0 if each == likeliest else 1.0 for each in candidates])


def branching_space(sch):
    """Nine programs: three widths, each with no split of the rows or with one of two. The terms come last."""
    i, j, k = sch.get_loops("C")
    width = sample(sch, [4, 8, 16], likeliest=8)
    if sch.get(sample(sch, [0, 1], likeliest=0)):
        sch.split(i, [None, sample(sch, [2, 4], likeliest=2)])
    outer, inner = sch.split(j, [None, width])
    sch.reorder(outer, k, inner)
    sch.vectorize(inner)


def wide_space(sch):
    """Six splits, each with six sizes."""
    for loop in sch.get_loops("C"):
        sch.split(loop, [None, sample(sch, WIDTHS, likeliest=1), sample(sch, WIDTHS, likeliest=1)])


def tile_space(sch):
    i, j, k = sch.get_loops("C")
    sch.split(i, sch.sample_perfect_tile(i, n=2, max_innermost_factor=8))
    outer, inner = sch.split(j, sch.sample_perfect_tile(j, n=2))
    sch.reorder(outer, k, inner)
    sch.vectorize(inner)


def bowl(candidate):
    """A millisecond where the values are 4, 8, 16, 4, 8, 16, and more with the distance from there."""
    values = [each if isinstance(each, int) else each[-1] for each in candidate.decisions.values()]
    return 1e-3 * (1 + sum(math.log2(max(value, 0.5) / 2 ** (2 + n % 3)) ** 2 for n, value in enumerate(values)))


class Biased:
    """A cost model that likes large decisions, or with a `sign` of -1 small ones."""

    def __init__(self, sign):
        self.sign = sign

    def fit(self, rows, scores):
        assert len(rows) == len(scores) and max(scores) == 1

    def predict(self, rows):
        return [1000 + self.sign * sum(row[name] for name in row if ":" not in name) for row in rows]


#: Ray is not imported here, since the runner must set its environment first.
needs_ray = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs Ray")
