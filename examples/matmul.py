"""C = A @ B. A panel of B is packed once and stays in the cache, and a tile of C stays in registers while k runs."""

import loopwright as lw


def schedule(sch: lw.Schedule, target: lw.Target) -> None:
    # The accumulators, one row of the panel and one element of A must all fit in the registers.
    rows, vectors = 6, 4 if target.vector_registers == 32 else 2
    product = sch.get_block("C")
    tile = sch.cache_write(product, 0, "local")
    packed = sch.cache_read(product, 1, "global")

    i, j, k = sch.get_loops(product)
    strip, row = sch.split(i, [None, rows])
    panel, column = sch.split(j, [None, vectors * target.lanes("float32")])
    sch.reorder(panel, strip, k, row, column)
    sch.compute_at(packed, panel)
    sch.reverse_compute_at(tile, strip)

    sch.parallel(panel)
    sch.unroll(row)
    for loop in (column, sch.get_loops(packed)[-1], sch.get_loops(tile)[-1]):
        sch.vectorize(loop)
    sch.decompose_reduction(product, k)
