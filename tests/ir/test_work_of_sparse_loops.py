"""The work of a loop whose bounds come from data."""

import loopwright as lw
from loopwright.ir.analysis.work import count_work

ROWS = """
@T.prim_func
def main(P: T.Buffer((101,), "int32"), V: T.Buffer((5000,), "float32"), Y: T.Buffer((100,), "float32")):
    for i in range(100):
        for k in range(P[i], P[i + 1]):
            Y[i] = Y[i] + V[k]
"""


def test_a_block_in_a_row_does_not_count_every_entry_of_the_matrix():
    sch = lw.Schedule(lw.parse(ROWS))
    sch.make_blocks(sch.get_block("root"))
    assert count_work(sch.mod["main"], {}, data_extent=7).float_operations == 700
