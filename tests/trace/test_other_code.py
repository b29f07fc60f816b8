"""Code between the steps of a Python trace: skipped if it only looks, and refused if it may schedule."""

import pytest

import loopwright as lw

START = 'def apply_trace(sch):\n  b0 = sch.get_block("C")\n  l1, l2, l3 = sch.get_loops(b0)\n'
LOOKS = "def look(s):\n  print(s.mod.script())\n"


def read(lines, before="", after=""):
    body = "".join(f"  {line}\n" for line in [*lines.split("\n"), "sch.unroll(l3)"])
    return lw.Trace.from_python(before + START + body + after)


@pytest.mark.parametrize(
    "lines",
    [
        "tile_rows(sch, l1)",
        "tile_rows(schedule=sch)",
        "s = sch\ns.unroll(l1)",
        "unroll = sch.unroll\nunroll(l1)",
        "both = [sch]",
        "getattr(sch, 'unroll')(l1)",
        "other.apply_to_schedule(sch)",
        "sch.trace.apply_to_schedule(sch)",
        "sch.trace.pop()",
        "sch.state.replace(a, b)",
        "sch = lw.auto_schedule(f)",
        "sch = lw.Schedule(f)",
        "for loop in (l1, l2):\n  tile(sch, loop)",
        "with steering(sch):\n  pass",
        "print(tile(sch))",
        "tile_rows(l1)",
        "self.s.reorder(*[l2, l1])",
        "self.s.compute_inline('B')",
        "exec('sch.unroll(l1)')",
        "tile(locals())",
        "if small:\n  return",
        "return finish(sch)",
    ],
)
def test_a_line_that_may_schedule_is_refused(lines):
    with pytest.raises(lw.TraceError, match=r"line 4, step 3: this (may|starts)"):
        read(lines)


@pytest.mark.parametrize(
    "lines",
    [
        "print(sch, sch.mod.script(), f'{sch}', l1)",
        "sch.mod.show()\nsch.trace.show()",
        "evaluate(sch.mod)",
        "kernel = lw.build(sch)",
        "assert sch.get(l1).extent > 1",
        "look(sch)",
        "'a,b'.split(',')",
    ],
)
def test_a_line_that_only_looks_is_skipped(lines):
    assert [inst.kind.name for inst in read(lines, LOOKS).insts] == ["GetSBlock", "GetLoops", "Unroll"]


def test_a_function_of_the_file_is_judged_by_its_body_and_not_its_name():
    with pytest.raises(lw.TraceError, match="may schedule"):
        read("build(sch)", "def build(s):\n  tile(s)\n")
    with pytest.raises(lw.TraceError, match="line 7, outside of `apply_trace`"):
        read("pass", after="apply_trace(sch)\ntile(sch)\n")


@pytest.mark.parametrize("change", ["f[1] = 8", "f.reverse()", "shuffle(f)", "g = f\ng[1] = 8", "g = f\ng += [2]"])
def test_a_list_that_other_code_changes_is_no_longer_known(change):
    with pytest.raises(lw.TraceError, match="'f' is used before"):
        read(f"f = [None, 4]\n{change}\nsch.split(l1, f)")


def test_constants_that_other_code_only_reads_are_kept():
    trace = read("f = [None, 4]\nt = (2, 3)\nprint(f, f[1])\nzeros(t)\nsch.split(l1, f)\nsch.split(l2, [None, t[1]])")
    assert [inst.arguments["factors"] for inst in trace.insts[2:4]] == [(None, 4), (None, 3)]


def test_a_list_at_the_top_level_is_known_inside_the_function():
    assert read("sch.split(l1, TILES)", "TILES = [None, 4]\n").insts[2].arguments["factors"] == (None, 4)


def test_a_parameter_hides_a_constant():
    with pytest.raises(lw.TraceError, match="'n' is used before"):
        lw.Trace.from_python("n = 8\n" + START.replace("(sch)", "(sch, n=4)") + "  sch.split(l1, [None, n])")


@pytest.mark.parametrize(
    "call",
    [
        "tvm.tirx.IndexMap.from_func({}, inverse_index_map=lambda a, b, c: (b, a * T.int64(3) + c,))",
        "tvm.tir.IndexMap.from_func({}, 2, index_dtype='int32')",
        "IndexMap.from_func(mapping_function={})",
    ],
)
def test_an_index_map_may_be_spelled_with_from_func(call):
    text, step = "lambda r, c: (c // 3, r, c % 3,)", "sch.transform_layout(b0, ('read', 1), {})"
    assert str(read(step.format(call.format(text)))) == str(read(step.format(text)))
    assert str(lw.IndexMap.from_func(lambda r, c: (c // 3, r, c % 3), inverse_index_map=lambda a, b, c: 0)) == text


def test_a_typed_constant_is_its_number():
    assert read("sch.split(l1, [None, T.int64(4)])").insts[2].arguments["factors"] == (None, 4)
