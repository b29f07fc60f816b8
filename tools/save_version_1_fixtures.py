"""Save schedules whose steps have changed since trace format version 1, in every form that users store.

Run it with a release that writes version 1: `python tools/save_version_1_fixtures.py tests/compatibility/version_1`.
"""

import pickle
import sys
import tempfile
from pathlib import Path

import loopwright as lw
from loopwright import te


def factored_twice(sch):
    r, c = sch.get_loops("Y")
    sch.split(r, [2, 5])
    first = sch.rfactor(sch.split(c, [2, 12])[1], 0)
    group, _ = sch.split(sch.get_loops("Y")[-1], sch.sample_perfect_tile(sch.get_loops("Y")[-1], 2, decision=[3, 4]))
    middle = sch.rfactor(group, 0)
    sch.reverse_compute_at(middle, sch.get_loops(first)[0], preserve_unit_loops=True)
    sch.unroll(sch.get_loops(middle)[-1])


def reindexed(sch):
    copy = sch.reindex("Y", ("read", 0))
    sch.transform_layout("Y", ("read", 0), lambda r, f, c: (c, f, r))
    sch.unroll(sch.get_loops(copy)[2])


def flattened(sch):
    sch.reverse_compute_at("Y", sch.get_loops("S")[1])
    sch.unroll(sch.get_loops("Y")[2])


def init_unrolled(sch):
    init, _ = sch.get_child_blocks(sch.blockize(sch.get_loops("Y")[0]))
    sch.annotate(init, "note", 1)


def tabulated(sch):
    (table,) = sch.cache_index("Y", "global")
    sch.unroll(sch.get_loops(table)[0])


def relaid(sch):
    sch.transform_block_layout("Y", lambda r, u, c: (u, r, c))
    sch.get_loops(sch.decompose_reduction("Y", sch.get_loops("Y")[0]))


def partitioned_twice(sch):
    r, c = sch.get_loops("S")
    sch.loop_partition(c, [8])
    sch.loop_partition(r, [4])


def examples():
    X = te.placeholder((10, 24), "int32", name="X")
    u, c = te.reduce_axis((0, 1), name="u"), te.reduce_axis((0, 24), name="c")
    S = te.compute((10, 24), lambda r, c: X[r, c] * 2, name="S")
    total = te.compute((10,), lambda r: te.sum(X[r, c], axis=c), name="Y")
    outputs = {
        factored_twice: total,
        init_unrolled: total,
        reindexed: te.compute((10, 6), lambda r, f: te.sum(X[r, f // 6 * 3 + c] * f, axis=c), name="Y"),
        partitioned_twice: S,
        flattened: te.compute((240,), lambda f: S[f // 24, f % 24], name="Y"),
        tabulated: te.compute((10, 24), lambda r, c: X[r // 2, c] * (c * 3 + 1), name="Y"),
        relaid: te.compute((10,), lambda r: te.sum(X[r + u, c], axis=[u, c]), name="Y"),
    }
    return {steps: lw.parse(te.create_prim_func([X, output]).script()) for steps, output in outputs.items()}


def save(folder):
    folder.mkdir(parents=True)
    schedules, trials = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        database = Path(scratch) / "trials.db"
        for steps, func in examples().items():
            name = steps.__name__
            steps(sch := lw.Schedule(func, seed=0))
            for suffix in ("lwt", "json", "py"):
                sch.save(folder / f"{name}.{suffix}")
            (folder / f"{name}.py").rename(folder / f"{name}.py.txt")  # The .txt keeps formatters away.
            (folder / f"{name}.loops.txt").write_text(sch.mod.script(), "utf-8")
            schedules[name] = sch
            lw.tune(func, space=steps, trials=1, database=database, seed=0, label=name)
        with lw.tuning.Database(database) as opened:
            trials = {run.label: run.trials for run in opened.runs()}
        (folder / "trials.db").write_bytes(database.read_bytes())
    traces = {name: sch.trace for name, sch in schedules.items()}
    (folder / "objects.pickle").write_bytes(pickle.dumps((schedules, traces, trials)))


if __name__ == "__main__":
    save(Path(sys.argv[1]))
