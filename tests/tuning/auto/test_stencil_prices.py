"""What the cost model chooses for stencils: the stages that it inlines, and the rows that advance together."""

import attrs
import pytest

import loopwright as lw
from loopwright import te
from loopwright.ir.stmt import Block, For
from loopwright.ir.visit import walk
from loopwright.tuning.auto.cpu.pricing import Context
from loopwright.tuning.auto.cpu.templates.streaming import offer_streaming
from loopwright.tuning.auto.plain_block import summarize

AVX2 = attrs.evolve(lw.parse_target("llvm -mcpu=znver3"), cores=2)


def statements_of(func, kind):
    return [stmt for stmt in walk(lw.auto_schedule(func, AVX2).mod["main"].body.body) if isinstance(stmt, kind)]


def column_filters(sources):
    """Three filters down the columns of `sources`, and a stage that combines their neighbours along the rows."""

    def down(x, op, name):
        return te.compute((512, 1026), lambda i, j: op(op(x[i, j], x[i + 1, j]), x[i + 2, j]), name)

    ops = {"low": te.min, "high": te.max, "total": lambda a, b: a + b}
    parts = [down(x, op, name) for x, (name, op) in zip(sources, ops.items(), strict=True)]
    out = te.compute((512, 1024), lambda i, j: sum(part[i, j + tap] for part in parts for tap in range(3)), "out")
    return te.create_prim_func([*dict.fromkeys(sources), out])


@pytest.mark.parametrize(("names", "blocks"), [("xxx", 1), ("xyz", 4)])
def test_stages_are_inlined_together_if_they_share_their_loads(names, blocks):
    inputs = {name: te.placeholder((514, 1026), "uint8", name=name) for name in names}
    assert len(statements_of(column_filters([inputs[name] for name in names]), Block)) == blocks


def tall_filter(width):
    x = te.placeholder((2054, width), name="x")
    return te.create_prim_func([x, te.compute((2048, width), lambda i, j: sum(x[i + n, j] for n in range(7)), "y")])


def streams(func):
    sch = lw.Schedule(func)
    return list(offer_streaming(summarize(sch, sch.get_block("y"), {}), Context(AVX2, 2)))


def test_long_rows_advance_together_so_that_fewer_are_read_again():
    assert [int(x.extent) for x in statements_of(tall_filter(4000), For) if x.kind.value == "unroll"] == [4]
    along_rows = [x for x in streams(tall_filter(4000)) if x.plan.along == 1 and not x.plan.nontemporal]
    traffic = {x.plan.rows: x.cost.traffic for x in along_rows}
    assert traffic[1] > 1.3 * traffic[4]


def test_rows_that_share_a_page_are_streamed_one_after_the_other():
    x = te.placeholder((130, 130, 100), name="x")
    taps = [(1, 1, 1), (0, 1, 1), (2, 1, 1), (1, 0, 1), (1, 2, 1), (1, 1, 0), (1, 1, 2)]
    y = te.compute((128, 128, 98), lambda i, j, k: sum(x[i + a, j + b, k + c] for a, b, c in taps), "y")
    assert not [loop for loop in statements_of(te.create_prim_func([x, y]), For) if loop.kind.value == "unroll"]


def test_a_walk_down_the_columns_costs_several_times_one_along_the_rows():
    offers = streams(tall_filter(4000))
    down, along = (min(x.cost.cycles for x in offers if x.plan.along == axis) for axis in (0, 1))
    assert down > 3 * along
