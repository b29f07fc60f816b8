"""Declare a primitive outside the package. It is recorded, saved and replayed as one step, like the built-in ones."""

import tempfile
from pathlib import Path

import numpy as np

import loopwright as lw


@lw.primitive("Tile", inputs=("rows", "columns", "height", "width"))
def tile(
    sch: lw.Schedule, rows: lw.LoopRV, columns: lw.LoopRV, height: int | lw.ExprRV, width: int | lw.ExprRV
) -> list[lw.LoopRV]:
    """Cut two nested loops into tiles. Returns the two loops over the tiles, then the two within a tile."""
    if sch.get(rows).body is not sch.get(columns):
        raise lw.Refusal("`columns` is not the loop directly inside `rows`", "reorder the loops first")
    rows_outer, rows_inner = sch.split(rows, [None, height])
    columns_outer, columns_inner = sch.split(columns, [None, width])
    sch.reorder(rows_outer, columns_outer, rows_inner, columns_inner)
    return [rows_outer, columns_outer, rows_inner, columns_inner]


class TilingSchedule(lw.Schedule):
    """Optional: with this, `tile(sch, ...)` can also be written `sch.tile(...)`."""

    tile = tile


def main() -> None:
    sch = TilingSchedule(lw.ops.matmul(96, 128, 64), seed=1)
    i, j, _ = sch.get_loops("C")
    width = sch.sample_categorical([8, 16], probs=[0.5, 0.5])
    tiles, _, _, lanes = sch.tile(i, j, height=4, width=width * 2)
    sch.parallel(tiles)
    sch.vectorize(lanes)
    print(sch.trace)

    with tempfile.TemporaryDirectory() as folder:
        sch.save(Path(folder, "tiled.lwt"))
        replayed = lw.replay(Path(folder, "tiled.lwt"))  # Works in any process that has imported this module.

    func = replayed.mod["main"]
    a, b = (np.random.default_rng(0).random([int(n) for n in p.shape], np.float32) for p in func.params[:2])
    np.testing.assert_allclose(lw.build(replayed)(a, b), a @ b, rtol=1e-5)
    print("The replayed kernel agrees with NumPy.")


if __name__ == "__main__":
    main()
