"""A depthwise convolution, channels last. The window is unrolled, so neighbouring pixels share their loads."""

import loopwright as lw


def schedule(sch: lw.Schedule, target: lw.Target) -> None:
    window = sch.get_block("dw")
    result = sch.cache_write(window, 0, "local")
    b, i, j, q, rh, rw = sch.get_loops(window)
    strip, row = sch.split(i, [None, 8])
    tile, pixel = sch.split(j, [None, 4])
    group, lane = sch.split(q, [None, 2 * target.lanes("float32")])
    sch.reorder(b, strip, row, group, tile, rh, rw, pixel, lane)
    sch.compute_at("pad", strip, preserve_unit_loops=True)
    sch.reverse_compute_at(result, tile, preserve_unit_loops=True)

    for loop in (rh, rw, pixel):
        sch.unroll(loop)
    for block in ("pad", window, result):
        sch.vectorize(sch.get_loops(block)[-1])
    sch.parallel(sch.fuse(b, strip))
