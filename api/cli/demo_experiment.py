"""The last part of `loopwright demo`: measure a small search space once, and compare two strategies on the record."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from loopwright import Schedule, ops, tune, tuning
from loopwright.backends.targets.cpu import host_target

if TYPE_CHECKING:
    from loopwright.tuning import Comparison

SHAPE, SEEDS, TRIALS = (48, 192, 96), 40, 24


def register_tiles(sch: Schedule) -> None:
    """The tile's rows and vectors, the unrolling of the reduction, and the place of its outer loop."""

    def choose(name: str, *values: int) -> int:
        return sch.get(sch.sample_categorical(values, [1] * len(values), name=name)) or 0

    rows, columns, depth = sch.get_loops("C")
    i0, i1 = sch.split(rows, [None, choose("rows", 1, 2, 3, 4, 6, 8)])
    j0, j1 = sch.split(columns, [None, host_target().lanes("float32") * choose("vectors", 1, 2, 3, 4, 6)])
    k0, k1 = sch.split(depth, [None, choose("unroll", 1, 2)])
    outer = [i0, j0]
    outer.insert(choose("reduction_at", 0, 1, 2), k0)
    sch.reorder(*outer, k1, i1, j1)
    sch.unroll(k1)
    sch.unroll(i1)
    sch.vectorize(j1)


def run_experiment(folder: str) -> tuple[int, Comparison]:
    """The number of candidates, and the comparison. One thread and many seeds keep it steady."""
    func, database = ops.matmul(*SHAPE), os.path.join(folder, "space.db")
    timing = tuning.TimingSettings(repeats=20, threads=1)
    result = tune(
        func, space=register_tiles, strategy="exhaustive", trials=sys.maxsize, database=database, timing=timing
    )
    guided = tuning.Evolutionary(None, starts_bayesian=True)  # It needs no extra.
    return len(result.trials), tuning.compare(
        {"matmul": func},
        {"evolutionary": guided, "random": "random"},
        seeds=SEEDS,
        trials=TRIALS,
        space=register_tiles,
        database=database,
        timing=timing,
        recorded=True,
    )
