"""A small program and a schedule of it that uses every sort of argument, for the tests of traces and their files."""

import loopwright as lw

DENSE = """
@T.prim_func
def main(A: T.Buffer(({m}, 16), "int32"), B: T.Buffer((16, 32), "int32"), D: T.Buffer(({m}, 32), "int32")):
    C = T.alloc_buffer(({m}, 32), "int32")
    for i, j, k in T.grid({m}, 32, 16):
        with T.block("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = 0
            C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]
    for i, j in T.grid({m}, 32):
        with T.block("relu"):
            vi, vj = T.axis.remap("SS", [i, j])
            D[vi, vj] = T.max(C[vi, vj], 0)
"""


def dense(m=24):
    return lw.parse(DENSE.format(m=m))


def start(m=24, **options):
    """A schedule of two steps, with the loops of its block "C"."""
    sch = lw.Schedule(dense(m), **{"seed": 1, "debug_mask": "all", **options})
    return sch, *sch.get_loops(sch.get_block("C"))


def scheduled():
    sch, i, j, k = start()
    i0, i1 = sch.split(i, sch.sample_perfect_tile(i, n=2, decision=[6, 4]))
    width = sch.sample_categorical([2, 4, 8], [0.25, 0.25, 0.5], decision=1)
    j0, j1 = sch.split(j, [None, width * 2])
    sch.reorder(i0, j0, k, i1, j1)
    sch.cache_read("C", 1, "local")
    sch.annotate("C", "note", ['é "quoted" \\ // # \n', width, 1.5, True, {"a": "b"}])
    sch.enter_postproc()
    sch.parallel(i0)
    sch.vectorize(j1)
    sch.decompose_reduction("C", k)
    return sch


def replayed(trace, program=None, **options):
    sch = lw.Schedule(program or dense(), seed=1, debug_mask="all")
    trace.apply_to_schedule(sch, **options)
    return sch


def everything(sch):
    """All that a refused or undone step must leave as it was."""
    return sch.mod.script(), sch.trace.as_json(), sch.random.state
