"""relu(X @ W.T + bias), for few rows of X.

Both operands have k last, so one must be transposed, and X is the smaller. Vectors then run along i, W is read once
as it lies, and each finished tile is transposed back on its way out.
"""

import loopwright as lw


def schedule(sch: lw.Schedule, target: lw.Target) -> None:
    width = target.lanes("float32") * (4 if target.vector_registers == 32 else 2)
    sch.compute_inline("add")
    dense = sch.get_block("dense")
    i, j, k = sch.get_loops(dense)
    panel, lane = sch.split(i, [None, width])
    strip, column = sch.split(j, [None, 6])
    sch.reorder(panel, strip, k, column, lane)

    packed = sch.cache_read(dense, 0, "global")
    sch.compute_at(packed, panel, preserve_unit_loops=True)
    sch.reverse_compute_at("relu", strip, preserve_unit_loops=True)
    sch.transform_layout(packed, ("write", 0), lambda i, k: (k, i))
    sch.transform_layout(dense, ("write", 0), lambda i, j: (j, i))

    # Unrolling along one axis and vectorizing along the other transposes in registers.
    across, along = sch.get_loops(packed)[-2:]
    steps, step = sch.split(along, [None, 8])
    sch.reorder(steps, step, across)
    out_lane, out_column = sch.get_loops("relu")[-2:]
    sch.reorder(out_column, out_lane)
    for unrolled, vectorized in ((column, lane), (step, across), (out_column, out_lane)):
        sch.unroll(unrolled)
        sch.vectorize(vectorized)
    sch.parallel(panel)
