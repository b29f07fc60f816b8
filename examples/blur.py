"""A 3 by 3 box blur in one pass. Four rows are unrolled together, so they share six horizontal sums, not twelve."""

import loopwright as lw


def schedule(sch: lw.Schedule, target: lw.Target) -> None:
    sch.compute_inline("blur_x")
    i, j = sch.get_loops("blur_y")
    strip, row = sch.split(i, [None, 4])
    step, lane = sch.split(j, [None, target.lanes("float32")])
    sch.reorder(strip, step, row, lane)
    sch.parallel(strip)
    sch.unroll(row)
    sch.vectorize(lane)
