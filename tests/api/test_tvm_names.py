"""Scripts that were written for TVM, with only their imports changed."""

import importlib
import pickle

import numpy as np
import pytest

import loopwright as lw
from loopwright import tvm
from loopwright.ir.expr import Const
from loopwright.tvm import te, tirx
from loopwright.tvm.script import ir as I
from loopwright.tvm.script import s_tir as Ts
from loopwright.tvm.script import tirx as T

ROWS, dtype = 4, "float32"


@I.ir_module
class Spelled:
    @T.prim_func(s_tir=True)
    def scale_sum(X: T.Buffer((4, 6), "float32"), Y: T.Buffer((4,), "float32")):
        T.func_attr({"tirx.noalias": True})
        with T.sblock("root"):
            T.reads()
            T.writes()
            S = T.sblock_alloc_buffer((4,))
            for r in range(4):
                for c in range(6):
                    with T.sblock("S"):
                        vr = T.axis.spatial(4, r)
                        vc = T.axis.reduce(6, c)
                        T.reads(X[vr, vc])
                        T.writes(S[vr])
                        with T.init():
                            S[vr] = T.float32(0)
                        S[vr] = S[vr] + X[vr, vc]
            for r in range(4):
                with T.sblock("Y"):
                    vr = T.axis.spatial(4, r)
                    Y[vr] = S[vr] * T.float32(2)


@tvm.script.ir_module
class Short:
    @T.prim_func
    def scale_sum(A: T.Buffer((ROWS, 6), dtype), B: T.Buffer((ROWS,), dtype)):
        total = T.alloc_buffer((ROWS,), dtype)
        for i, k in T.grid(ROWS, 6):
            with T.block("total"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    total[vi] = T.cast(T.float32(0), dtype)
                total[vi] = total[vi] + A[vi, vk]
        for i in range(ROWS):
            with T.block("B"):
                vi = T.axis.spatial(ROWS, i)
                B[vi] = total[vi] * T.float32(2)


def from_formulas(rows=4):
    x, k = te.placeholder((rows, 6), "float32", name="X"), te.reduce_axis((0, 6), "k")
    s = te.compute((rows,), lambda i: te.sum(x[i, k], axis=k), name="S")
    return te.create_prim_func([x, te.compute((rows,), lambda i: s[i] * 2, name="Y")])


def test_three_ways_to_write_a_program_are_equal():
    module = tvm.IRModule({"scale_sum": from_formulas().with_attr({"global_symbol": "scale_sum"})})
    tvm.ir.assert_structural_equal(Spelled, Short)
    assert tvm.ir.structural_hash(Spelled) == tvm.ir.structural_hash(Short)
    tvm.ir.assert_structural_equal(Short, module)
    assert not lw.structural_equal(Short, tvm.IRModule.from_expr(from_formulas()))


def test_the_spelling_with_tensors():
    @Ts.function
    def scale_sum(A: T.Tensor((4, 6), "float32"), B: T.Tensor((4,), "float32")):
        total = Ts.sblock_alloc_tensor((4,))
        for i, k in T.grid(4, 6):
            with Ts.sblock("total"):
                vi, vk = Ts.axis.remap("SR", [i, k])
                with Ts.init():
                    total[vi] = T.float32(0)
                total[vi] = total[vi] + A[vi, vk]
        for i in range(4):
            with Ts.sblock("B"):
                vi = Ts.axis.spatial(4, i)
                B[vi] = total[vi] * T.float32(2)

    lw.assert_structural_equal(scale_sum, Short["scale_sum"])
    text = scale_sum.script().replace("T.prim_func(s_tir=True)", "Ts.function").replace("T.Buffer", "T.Tensor")
    lw.assert_structural_equal(lw.parse(text), scale_sum)


@pytest.mark.parametrize("target", ["llvm", None, {"kind": "llvm", "num-cores": 2}, "llvm -num-cores=2"], ids=str)
def test_building_running_and_timing(target, capsys):
    sch = tvm.s_tir.Schedule(mod=Spelled)
    sch.reverse_compute_at(sch.get_sblock("Y"), sch.get_loops("S")[0])
    for shown in (sch.mod, sch.mod["scale_sum"], sch.trace, sch):
        shown.show(black_format=False)
    assert capsys.readouterr().out.count("def scale_sum") == 3
    data = np.arange(24, dtype="float32").reshape(4, 6)
    x, y = tvm.runtime.tensor(data, tvm.cpu()), tvm.nd.empty((4,), "float32")
    library: tvm.runtime.Module = tvm.compile(sch.mod, target=target)
    library["scale_sum"](x, y)
    tvm.testing.assert_allclose(y.numpy(), data.sum(1) * 2)
    assert type(y.numpy()) is np.ndarray and not np.shares_memory(x, data)
    y.copyfrom(np.zeros(4))
    result = library.mod.time_evaluator(library.entry_name, tvm.cpu(0), number=2, repeat=3)(x, y)
    assert len(result.results) == 3 and 0 < result.min <= result.median <= result.max and "mean" in str(result)
    np.testing.assert_array_equal(y, data.sum(1) * 2)


def test_a_timer_makes_the_calls_that_were_asked_for():
    kernel = lw.build(lw.parse('@T.prim_func\ndef count(N: T.Buffer((1,), "int32")):\n    N[0] = N[0] + 1'))
    calls = np.zeros(1, "int32")
    kernel.time_evaluator("count", None, number=5, repeat=3)(calls)
    assert calls[0] == 1 + 5 * 3
    for name, options in (("other", {}), ("main", {"number": 0}), ("main", {"min_repeat_ms": -1})):
        with pytest.raises(lw.ArgumentError):
            kernel.time_evaluator(name, None, **options)


@pytest.mark.parametrize(
    ("path", "name"),
    [("te", "compute"), ("tir", "Schedule"), ("s_tir.schedule", "BlockRV"), ("ir.module", "IRModule"), ("nd", "array")],
)
def test_the_paths_of_tvm_can_be_imported(path, name):
    assert callable(getattr(importlib.import_module(f"loopwright.tvm.{path}"), name))


def test_attributes_of_a_function():
    plain = from_formulas()
    func = plain.with_attr("note", T.int64(3)).with_attrs({"global_symbol": "f", "layout_free_buffers": (0,)})
    assert (func.attrs["note"], func.attrs.global_symbol, "note" in plain.attrs) == (3, "f", False)
    assert func.constants == {func.params[0]} and "note" not in func.without_attr("note").attrs
    assert lw.parse(func.script()).attrs == func.attrs
    module = lw.IRModule.from_expr(func)
    assert [(name.name_hint, each) for name, each in module.functions_items()] == [("f", func)]
    assert module[module.get_global_var("f")].same_as(func) and list(lw.IRModule.from_expr(plain)) == ["main"]
    for action in (lambda: plain.with_attr("a", object()), lambda: module.update_func("f", plain)):
        with pytest.raises(lw.ArgumentError):
            action()


def test_attributes_of_nodes():
    sch = lw.Schedule(from_formulas())
    rows, columns = sch.get_loops("S")
    sch.bind(rows, "threadIdx.x")
    block, outer, inner = sch.get("S"), sch.get(rows), sch.get(columns)
    assert block.name_hint == "S" and isinstance(block, tirx.SBlock) and block.iter_values == block.bindings
    assert [(x.dom.min, x.dom.extent.value, x.iter_type) for x in block.iter_vars] == [
        (0, 4, tirx.IterVar.DataPar), (0, 6, tirx.IterVar.CommReduce)
    ]  # fmt: skip
    assert [region.buffer.name for region in (*block.reads, *block.writes)] == ["X", "S"]
    assert [(span.min, span.extent) for span in block.writes[0].region] == [(block.iter_vars[0].var, 1)]
    assert (outer.thread_binding.thread_tag, inner.thread_binding, inner.loop_var.name) == ("threadIdx.x", None, "k")
    assert (int(outer.kind), inner.kind, bool(inner.min)) == (4, tirx.ForKind.SERIAL, False)
    func = sch.mod["main"]
    assert [each.name for each in func.body.block.alloc_buffers] == ["S"] and len(func.body.block.body.seq) == 2
    assert func.buffer_map[func.params[0]].shape == (4, 6)


def test_constant_extents_are_numbers():
    sch = lw.Schedule(lw.ops.matmul(4, 12, 6))
    i, j, k = sch.get_loops("C")
    m, n = sch.get(i).extent, sch.get(j).extent
    assert [n + 1, 1 + n, n - m, 20 - n, n * m, n // 5, 25 // n, n % 5, -n, n / 8] == [
        13,
        13,
        8,
        8,
        48,
        2,
        2,
        2,
        -12,
        1.5,
    ]
    assert [n > 4, n <= m, m <= 4, n > T.int64(12), bool(n % 3), max(m, n) == 12] == [
        True,
        False,
        True,
        False,
        False,
        True,
    ]
    assert np.prod([m, n]) == 48 and (n // 3).value == 4 and int(T.int32(2) * 3) == 6
    assert isinstance(n, tirx.IntImm) and isinstance(n * 2, tirx.IntImm) and not isinstance(12, tirx.IntImm)
    assert pickle.loads(pickle.dumps(n * 2)) == 24
    v = sch.sample_categorical([2], [1.0])
    pieces = [*sch.split(j, [None, n // 3]), *sch.split(k, [T.int64(2), tirx.IntImm("int32", 3)])]
    pieces += sch.split(i, [None, m * v // 4])
    assert [sch.get(each).extent for each in pieces] == [3, 4, 2, 3, 2, 2]
    sch.annotate("C", "values", [T.int32(8), T.float32(0.5), n + 1])
    assert repr(sch.get("C").annotations["values"]) == "[8, 0.5, 13]"


def test_symbolic_extents_are_expressions():
    sch = lw.Schedule(from_formulas(te.var("n")))
    rows, columns = sch.get_loops("S")
    n, six = sch.get(rows).extent, sch.get(columns).extent
    tiles = sch.get(sch.split(rows, [None, 4])[0]).extent
    assert [str(n * six), str(six + n), str(tiles * six), str(tiles > 1)] == [
        "n * 6", "6 + n", "(n + 3) // 4 * 6", "(n + 3) // 4 > 1"
    ]  # fmt: skip
    assert int(tiles + n - tiles - n + six) == 6 and not isinstance(n, tirx.IntImm)
    with pytest.raises(lw.ParseError, match="no truth value"):
        bool(n > 4)
    with pytest.raises(TypeError, match="not an integer constant"):
        int(tiles)


def test_nodes_compare_and_hash_as_before():
    assert Const(4) == 4 and hash(Const(4)) == hash(4) and Const(4) != Const(4, "int64") and Const(0)


TEXT = """
@T.prim_func
def main(A: T.Buffer((8, 8), "int32"), B: T.Buffer((8, 8), "int32")):
    t = T.alloc_buffer((8, 8), "int32")
    for i, j in T.grid(8, 8):
        with T.block("t"):
            vi, vj = T.axis.remap("SS", [i, j])
            t[vi, vj] = A[vi, vj] + 1
    for k in range(8):
        if k < 5:
            B[k, 0] = t[k, 7 - k]
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("A[vi, vj]", "A[vj, vi]"),
        ("A[vi, vj]", "B[vi, vj]"),
        ("+ 1", "+ 2"),
        ("+ 1", "- 1"),
        ("[i, j]", "[j, i]"),
        ('"SS"', '"SR"'),
        ("range(8)", "range(7)"),
        ("range(8)", "range(1, 9)"),
        ("range(8)", "T.parallel(8)"),
        ("range(8)", 'T.serial(8, annotations={"a": 1})'),
        ("k < 5", "k <= 5"),
        ("alloc_buffer((8, 8)", "alloc_buffer((8, 9)"),
        ('(8, 8), "int32")\n', '(8, 8), "int32", scope="local")\n'),
        ('B: T.Buffer((8, 8), "int32")', 'B: T.Buffer((8, 8), "int64")'),
        ("            t[vi", "            T.reads(A[vi, 0:8])\n            t[vi"),
        ("    t =", '    T.func_attr({"a": 1})\n    t ='),
        ("7 - k]", "7 - k]\n        else:\n            B[k, 0] = 0"),
    ],
)
def test_programs_that_differ_are_told_apart(old, new):
    one, other = lw.parse(TEXT), lw.parse(TEXT.replace(old, new))
    assert lw.structural_equal(other, lw.parse(other.script())) and not lw.structural_equal(one, other)
    assert tvm.ir.structural_hash(lw.parse(other.script())) == tvm.structural_hash(other) != tvm.structural_hash(one)
    with pytest.raises(ValueError, match="the programs differ"):
        lw.assert_structural_equal(other, one)


def test_a_difference_is_shown():
    with pytest.raises(lw.LoopwrightError, match=r"left:  `8`, as the extent of `for k in range\(8\):`\n  right: `7`"):
        lw.assert_structural_equal(lw.parse(TEXT), lw.parse(TEXT.replace("range(8)", "range(7)")))
    with pytest.raises(lw.ArgumentError, match=r"pass sch\.mod"):
        lw.structural_equal(lw.Schedule(Short), Short)


@pytest.mark.parametrize("rows", [5, te.var("n"), te.var("n", "int64")], ids=["5", "int32", "int64"])
def test_a_scheduled_program_equals_its_text(rows):
    sch = lw.Schedule(from_formulas(rows))
    i, k = sch.get_loops("S")
    outer, inner = sch.split(i, [None, 4])
    sch.reverse_compute_at("Y", outer)
    sch.compute_at(sch.cache_read("S", 0, "local"), outer)
    sch.decompose_reduction("S", inner)
    sch.fuse(inner, k)
    lw.assert_structural_equal(sch.mod, lw.parse(sch.mod.script()))
    assert tvm.structural_hash(sch.mod) == tvm.structural_hash(lw.parse(sch.mod.script()))


def test_free_variables_are_mapped_only_on_request():
    one, other = (lw.parse(TEXT).body.body.stmts[1] for _ in range(2))
    assert lw.structural_equal(one, one) and not lw.structural_equal(one, other)
    assert lw.structural_equal(one, other, map_free_vars=True)


def test_an_extent_serves_as_an_integer_in_python():
    sch = lw.Schedule(lw.ops.matmul(2, 12, 4))
    extent = sch.get(sch.get_loops("C")[1]).extent
    assert (divmod(extent, 5), divmod(30, extent), extent & (extent - 1), 1 | extent) == ((2, 2), (2, 6), 8, 13)
    assert f"{extent:3d}|{extent:>4}|{extent}" == " 12|  12|12"
    assert sch.mod.script(show_meta=False) == sch.mod.script()
    assert sch.mod["main"].script(tir_prefix="T") == sch.mod["main"].script()


def test_the_functions_of_tir_build_formulas():
    X = te.placeholder((4,), "int32")
    Y = te.compute((4,), lambda i: tirx.Select(i < 3, tirx.sqrt(tirx.Cast("float32", tirx.max(X[i], 1))), 0.0))
    device = tvm.device("cpu", 0)
    x, y = tvm.nd.array(np.int32([-5, 4, 9, 16]), device), tvm.nd.empty((4,), "float32", device)
    tvm.build(te.create_prim_func([X, Y]))(x, y)
    device.sync()
    assert y.asnumpy().tolist() == [1, 2, 3, 0]


def test_a_tensor_knows_its_operation():
    X, W, k = te.placeholder((4, 6), name="X"), te.placeholder((6,), name="W"), te.reduce_axis((1, 6), name="k")
    Y = te.compute((4,), lambda i: te.sum(te.fma(X[i, k], W[k], X[i, 0]), axis=k), name="Y")
    assert (Y.op.name, X.op.name, X.op.input_tensors) == ("Y", "X", []) and Y.op == Y.op != X.op
    assert Y.op.input_tensors == [X, W] and set(Y.op.input_tensors) == {X, W}
    assert [(axis.var.name, *axis.dom) for axis in (*Y.op.axis, *Y.op.reduce_axis)] == [("i", 0, 4), ("k", 1, 5)]
    kernel = lw.build(te.create_prim_func([*Y.op.input_tensors, Y]))
    assert kernel(np.full((4, 6), 2, "float32"), np.full(6, 3, "float32")).tolist() == [40] * 4
