"""`privatize`: partial results for a reduction that shares its loop."""

import pytest

from loopwright.schedule.errors import CarriedDependenceError, DataflowError, StructureError
from support.scheduling import assert_keeps_result, assert_refused, assert_saved_files_replay, checked, program


def totals(*ends, rows="n"):
    """The schedule, in blocks, of a loop that ends with these statements."""
    lines = ["s[0] = 0", "for k in range(5):", "    s[0] += a[i, k]", *ends]
    text = f's = T.alloc_buffer((1,), "int32")\nfor i in range({rows}):\n' + "".join(f"    {x}\n" for x in lines)
    sch = checked(func := program(f"a[{rows}, 5] y[5] z[{rows}]", text))
    sch.make_blocks("root")
    return func, sch


@pytest.mark.parametrize("rows", [11, "n"])
@pytest.mark.parametrize(
    "ends",
    [
        ["y[0] += s[0] * s[0]"],
        ["y[1] = T.max(y[1], s[0])", "z[i] = s[0] + y[0]"],
        ["for k in range(5):", "    y[k] += s[0] * a[i, k]"],
        ["if s[0] > 0:", "    y[s[0] % 5] += 1"],
    ],
    ids=["sum", "beside_a_load", "vector", "histogram"],
)
def test_the_loop_can_then_be_parallel(ends, rows, tmp_path):
    func, sch = totals(*ends, rows=rows)
    parts, _ = sch.split(sch.get_loops("y")[0], [3, None])
    assert_refused(sch, lambda: sch.parallel(parts), CarriedDependenceError, "would not be independent")
    assert sch.get(sch.privatize("y", parts)).name == "y_rf"
    sch.parallel(parts)
    assert_keeps_result(func, sch)
    assert_saved_files_replay(sch, tmp_path)


@pytest.mark.parametrize(
    ("ends", "block", "cause"),
    [
        (["y[0] += s[0]", "z[i] = y[0]"], "y", "still accumulating"),
        (["y[0] += s[0]", "y[a[i, 0] % 5] = 1"], "y", "still accumulating"),
        (["z[i] = s[0]"], "s_1", "still accumulating"),
        (["y[0] = y[0] * 3 + s[0]"], "y", "in any order"),
    ],
    ids=["running_total", "overwritten", "cleared_in_the_loop", "horner"],
)
def test_an_accumulator_that_is_seen_or_ordered_is_refused(ends, block, cause):
    _, sch = totals(*ends)
    outer = sch.get_loops(block)[0]
    assert_refused(sch, lambda: sch.privatize(block, outer), DataflowError, cause)


@pytest.mark.parametrize("init", ["z[vi] = y[0]", "y[0] = 1"])
def test_the_init_of_another_block_may_not_touch_the_accumulator(init):
    head = ["for k in range(5):", '    with T.block("z"):', '        vi, vk = T.axis.remap("SR", [i, k])']
    body = ["with T.init():", f"    {init}", "z[vi] += a[vi, vk]"]
    _, sch = totals("y[0] += s[0]", *head, *(" " * 8 + line for line in body))
    (outer,) = sch.get_loops("y")
    assert_refused(sch, lambda: sch.privatize("y", outer), DataflowError, "still accumulating")


def test_the_loop_must_hold_the_block():
    _, sch = totals("y[0] += s[0]")
    inner = sch.get_loops("s_1")[1]
    assert_refused(sch, lambda: sch.privatize("y", inner), StructureError, "loop k does not hold")
