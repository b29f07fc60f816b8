"""relu(conv(X, W) + bias), channels last: a matmul whose rows are pixels. Each thread pads the rows that it needs."""

import loopwright as lw


def schedule(sch: lw.Schedule, target: lw.Target) -> None:
    width = target.lanes("float32") * (4 if target.vector_registers == 32 else 2)
    b, i, j, o, rh, rw, rc = sch.get_loops("conv")
    strip, row = sch.split(i, [None, 2])
    tile, pixel = sch.split(j, [None, 6])
    panel, lane = sch.split(o, [None, width])
    sch.reorder(b, strip, panel, row, tile, rh, rw, rc, pixel, lane)
    sch.compute_at("pad", strip, preserve_unit_loops=True)
    sch.reverse_compute_at("relu", tile, preserve_unit_loops=True)

    sch.unroll(sch.split(rc, [None, 4])[1])
    sch.unroll(pixel)
    for block in ("pad", "conv", "relu"):
        sch.vectorize(sch.get_loops(block)[-1])
    sch.parallel(sch.fuse(b, strip))
