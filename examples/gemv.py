"""y = A @ x. Memory is the limit, so eight rows stream in at once, each into a vector of partial sums."""

import loopwright as lw


def schedule(sch: lw.Schedule, target: lw.Target) -> None:
    i, k = sch.get_loops("y")
    _, row = sch.split(i, [None, 8])
    step, lane = sch.split(k, [None, target.lanes("float32")])
    sch.reorder(step, row)
    strip, _, row, lane = sch.get_loops(sch.rfactor(lane, factor_axis=1))
    sch.reverse_compute_at("y", strip)
    sch.parallel(strip)
    sch.unroll(row)
    sch.vectorize(lane)
