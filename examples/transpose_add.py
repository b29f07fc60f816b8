"""C = 2 * A.T + B. Tiles are transposed in registers, and whole cache lines of C go straight to memory."""

import loopwright as lw


def schedule(sch: lw.Schedule, target: lw.Target) -> None:
    sch.compute_inline("T_scaled")
    i, j = sch.get_loops("C")
    strip, row = sch.split(i, [None, 8])
    step, lane = sch.split(j, [None, target.cache_line_bytes // 4])
    sch.reorder(strip, step, row, lane)
    sch.annotate("C", "nontemporal", 1)
    sch.annotate(step, "prefetch", 2)  # The hardware cannot foresee a walk down A's columns.
    sch.parallel(strip)
    sch.unroll(row)
    sch.vectorize(lane)
