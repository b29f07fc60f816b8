"""S[b] = Q[b] @ K[b].T. Each thread takes whole panels of one K, which it transposes in registers as it packs them."""

import loopwright as lw


def schedule(sch: lw.Schedule, target: lw.Target) -> None:
    width = target.lanes("float32") * (4 if target.vector_registers == 32 else 2)
    product = sch.get_block("S")
    tile = sch.cache_write(product, 0, "local")
    packed = sch.cache_read(product, 1, "global")

    b, i, j, k = sch.get_loops(product)
    strip, row = sch.split(i, [None, 6])
    panel, column = sch.split(j, [None, width])
    sch.reorder(b, panel, strip, k, row, column)
    sch.compute_at(packed, panel, preserve_unit_loops=True)
    sch.reverse_compute_at(tile, strip, preserve_unit_loops=True)
    sch.transform_layout(packed, ("write", 0), lambda b, j, k: (b, k, j))

    across, along = sch.get_loops(packed)[-2:]
    steps, step = sch.split(along, [None, 8])
    sch.reorder(steps, step, across)
    for loop in (row, step, sch.split(k, [None, 4])[1]):
        sch.unroll(loop)
    for loop in (column, across, sch.get_loops(tile)[-1]):
        sch.vectorize(loop)
    sch.parallel(sch.fuse(b, panel))
