"""The Frobenius norm. There is one result, so rfactor makes partial sums for the threads to share."""

import loopwright as lw


def schedule(sch: lw.Schedule, target: lw.Target) -> None:
    _, i, _ = sch.get_loops("sq")
    part, _ = sch.split(i, [16 * target.cores, None])
    _, part, _, column = sch.get_loops(sch.rfactor(part, factor_axis=1))
    sch.parallel(part)
    sch.vectorize(column)
