"""Parsing and printing: spellings, the fixed point, and errors that name their place."""

import textwrap

import numpy as np
import pytest

import loopwright as lw
from loopwright.ir.arith.index import to_index
from loopwright.ir.expr import Binary, Buffer, Cast, Const, Load, Var
from loopwright.ir.stmt import Block, For, Let, PrimFunc, Store, sequence

GOLDEN = """\
# from tvm.script import tirx as T

@T.prim_func(s_tir=True)
def main(A: T.Buffer(("n", 4), "float32"), B: T.Buffer(("n",), "float32"), scale: T.float32):
    T.func_attr({"tirx.noalias": True})
    n = T.int32()
    # with T.sblock("root"):
    S = T.sblock_alloc_buffer((n,), scope="local")
    for i, k in T.grid(n, 4):
        with T.sblock("S"):
            vi, vk = T.axis.remap("SR", [i, k])
            T.reads(A[vi, vk])
            T.writes(S[vi])
            T.sblock_attr({"tiles": [1, 2], "note": "a \\"b\\""})
            with T.init():
                S[vi] = T.float32(0.0)
            x: T.let[T.float32] = A[vi, vk] * scale
            S[vi] = S[vi] + x
    for i in T.parallel(1, n, annotations={"pragma_unroll_explicit": 1}):
        with T.sblock("B"):
            vi = T.axis.spatial(n, i - 1)
            T.where(i % 2 == 1)
            T.reads(S[vi:vi + 2])
            T.writes(B[vi])
            B[vi] = T.exp(S[vi]) - S[vi + 1]"""

OLD_SPELLING = """
@T.prim_func
def main(a: T.handle, b: T.handle, scale: T.float32) -> None:
    "A docstring."
    n = T.var("int32")
    T.func_attr({"tirx.noalias": T.bool(True)})
    A = T.match_buffer(a, [n, 4], dtype="float32", offset_factor=1)
    B = T.match_buffer(b, (n,))
    with T.block("root"):
        T.reads()
        S = T.alloc_buffer([n], scope="local")
        for i in T.serial(0, n):
            for k in range(4):
                with T.block("S"):
                    vi = T.axis.S(n, i)
                    vk = T.axis.R((0, 4), k)
                    T.block_attr({"tiles": (T.int64(1), 2), "note": 'a "b"'})
                    with T.init():
                        S[vi] = 0
                    x: T.float32 = A[vi, vk] * scale
                    S[vi] += x
        for i in T.parallel(1, n, annotations={"pragma_unroll_explicit": 1}):
            with T.block("B"):
                T.where(i % 2 == 1)
                vi = T.axis.spatial(n, i - 1)
                T.reads([S[vi : vi + 2]])
                B[vi] = T.exp(S[vi], dtype="float32") - S[vi + 1]
"""


def program(body, signature='A: T.Buffer((4,), "float32"), N: T.Buffer((4,), "int32"), n: T.int64'):
    return f"@T.prim_func\ndef main({signature}):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"


def reprinted(func):
    again = lw.parse(func.script())
    assert again.script() == func.script()
    return again


def test_printed_text_is_kept():
    assert lw.parse(GOLDEN).script() == GOLDEN


def test_old_spellings_give_the_same_program():
    assert lw.parse(OLD_SPELLING).script() == GOLDEN


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("    ", "\t"),
        lambda text: "# first\n" + textwrap.indent(text, "      "),
        lambda text: b"# caf\xe9\n" + text.encode(),
        lambda text: f"import os\nos.remove('x')\n{text}\n\nif __name__ == '__main__':\n    print(main)\n",
        lambda text: "K = 2 * 2\n" + text.replace("4", "K"),
        lambda text: "def make():\n" + textwrap.indent(text, "    ") + "\n    return main",
        lambda text: text.replace("T.", "lw.T."),
    ],
)
def test_text_as_people_save_it(saved):
    assert lw.parse(saved(GOLDEN)).script() == GOLDEN


def test_a_constant_that_other_code_changes_is_unknown():
    with pytest.raises(lw.ParseError, match="K is not defined"):
        lw.parse("K = 4\nif big:\n    K = 8\n" + program("A[0] = K"))


def test_modules():
    two = program("A[0] = 1") + program("A[0] = 2").replace("main", "other")
    module = reprinted(lw.parse("@tvm.script.ir_module\nclass Module:\n" + textwrap.indent(two, "    ")))
    assert list(module) == ["main", "other"]
    assert lw.parse(two).script() == module.script()


def test_a_type_variable_is_an_int64_size():
    func = lw.parse('m = TypeVar("m")\n' + program("for i in range(m):\n    A[i] = i + 1", "A: T.Buffer((m,))"))
    assert reprinted(func).params[0].shape[0].dtype == "int64"


@pytest.mark.parametrize(
    ("written", "printed"),
    [
        ("A[0] - (A[1] - A[2])", None),
        ("(A[0] + T.float32(16777216.0)) * A[1] / (A[2] * A[3])", None),
        ("A[0] * 1 + 0", "A[0] * T.float32(1.0) + T.float32(0.0)"),
        ("-0.0", "T.float32(-0.0)"),
        ("-T.float32(0.0)", None),
        ('T.float32("-inf") + float("nan")', 'T.float32("-inf") + T.float32("nan")'),
        ("1 / 3", "T.float32(0.33333334)"),
        ('T.min_value("float32")', "T.float32(-3.4028234663852886e+38)"),
        ("N[0]", 'T.Cast("float32", N[0])'),
        ('T.cast(N[0], "int32").astype("float32")', 'T.Cast("float32", T.Cast("int32", N[0]))'),
        ("A[0] if 0 <= n < 4 else 1", "T.if_then_else(T.int64(0) <= n and n < T.int64(4), A[0], T.float32(1.0))"),
        ("A[T.int32(1) + 2]", None),
        ("A[T.Div(N[0], 2) << 1 & ~N[1]]", "A[T.truncdiv(N[0], 2) << 1 & ~N[1]]"),
        ("A[T.ceildiv(N[0], 4)]", "A[(N[0] + 3) // 4]"),
        ("T.Select(not (N[0] < 1 or N[1] > 2) and (N[0] == 1) == (N[1] == 1), A[0], A[1])", None),
        ("max(T.fabs(A[0]), T.nearbyint(A[1]))", "T.max(T.abs(A[0]), T.round(A[1]))"),
    ],
)
def test_expressions(written, printed):
    func = reprinted(lw.parse(program(f"A[0] = {written}")))
    assert str(func.body.body.value) == (printed or written)


@pytest.mark.parametrize(
    ("body", "line", "column", "cause"),
    [
        ("A[0] = Bee[0]", 3, 12, "Bee is not defined"),
        ("A[0] = T.epx(A[0])", 3, 12, "did you mean exp"),
        ("A[0, 1] = 0", 3, 5, "rank 1"),
        ("A[A[0]] = 0", 3, 7, "must be an integer"),
        ("N[0] = N[0] / 2", 3, 12, "use //"),
        ("A[0] = A", 3, 12, "whole buffer A"),
        ("A[0] = T.int8(300)", 3, 12, "cannot hold"),
        ("A[0] = 9 ** 9 ** 9", 3, 12, "out of range"),
        ("A[0] = __import__('os').getpid()", 3, 12, "cannot be called"),
        ("A[0] = (1 +", 3, 12, "never closed"),
        ("A[0] = N[0] and n", 3, 12, "must be bool"),
        ("for i in range(0, 4, 0):\n    pass", 3, 5, "step"),
        ("A[i] = 0\nfor i in range(4):\n    pass", 3, 7, "i is not defined"),
        ("for i in range(4):\n    s = s + A[i]", 4, 13, "s is not defined"),
        ("m = T.int32()\nA[m] = 0", 4, 7, "no argument gives its value"),
        ("for i in range(4):\n    B = T.alloc_buffer((i,))", 4, 9, "cannot use i"),
        ("T.where(n < 1)", 3, 5, "directly in"),
        ('with T.block("b"):\n    v = T.axis.S(4, 0)\n    T.where(v < 1)', 5, 9, "outside the block"),
        ('with T.block("b"):\n    x = A[0]\n    with T.init():\n        A[0] = x', 6, 20, "x is not defined"),
    ],
)
def test_errors_name_place_and_cause(body, line, column, cause):
    with pytest.raises(lw.ParseError, match=cause) as caught:
        lw.parse(program(body))
    assert (caught.value.line, caught.value.column) == (line, column)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (program("A[0] = " + " + ".join(["A[0]"] * 1500)), "at most 1000 operators"),
        (program("A[0] = " + " + ".join(["A[0]"] * 20000)), "at most 1000 operators"),
        (program("A[0] = " + "(" * 5000 + "1" + ")" * 5000), "150 deep"),
        (program("A[0] = " + "T.abs(" * 160 + "n" + ")" * 160), "150 deep"),
        (program("".join(f"{' ' * i}if n < 1:\n" for i in range(120)) + " " * 120 + "pass"), "100 deep"),
        (program(f"for {'_, ' * 120} in T.grid({'1, ' * 120}):\n    pass"), "100 deep"),
        (program(f"B = T.alloc_buffer(({'T.ceildiv(1, ' * 60}n{')' * 60},))"), "at most 512 operators"),
        (program("A[0] = 0\0"), "NUL"),
        (" " * (17 << 20), "the limit is 16777216"),
        ("", "no program"),
        (None, "must be str or bytes"),
    ],
    ids=["sum", "long sum", "brackets", "calls", "ifs", "grid", "extent", "nul", "size", "empty", "type"],
)
def test_limits(text, limit):
    with pytest.raises(lw.ParseError, match=limit):
        lw.parse(text)


def function(params, body, allocations=()):
    return PrimFunc(tuple(params), Block("root", (), (), body, allocations=tuple(allocations)))


def outputs(func, *arrays):
    arrays = [array.copy() if isinstance(array, np.ndarray) else array for array in arrays]
    lw.interpret(func, *arrays)
    return arrays[0].tolist()


def test_names_that_clash_or_are_not_identifiers():
    out = Buffer("T", (Const(2), Const(3)), "int32")
    first, second = (Buffer('B.rf\n"', (), "int32") for _ in range(2))
    i, j, held = Var("for"), Var("for"), Var("for")
    body = sequence(
        [
            Let(held, i, Store(first, (), held)),
            Store(second, (), j),
            Store(out, (i, j), Binary("-", Load(first, ()), Load(second, ()), "int32")),
        ]
    )
    func = function([out], For(i, Const(2), For(j, Const(3), body)), [first, second])
    again = reprinted(func)
    assert [buffer.name for buffer in (*again.params, *again.body.allocations)] == ["T", 'B.rf\n"', 'B.rf\n"']
    assert outputs(again, np.zeros((2, 3), "int32")) == [[0, -1, -2], [1, 0, -1]]


def test_index_arithmetic_among_data_stays_exact():
    out, i = Buffer("out", (Const(4),), "int32"), Var("i")
    func = function([out], For(i, Const(4), Store(out, (i,), Cast("int32", to_index(i) * (2**30 + 1) // 7))))
    assert outputs(reprinted(func), np.zeros(4, "int32")) == [i * (2**30 + 1) // 7 for i in range(4)]


def test_an_index_that_holds_data_that_holds_an_index():
    out, i = Buffer("out", (Const(4),), "int32"), Var("i")
    place = to_index(Load(out, (to_index(i) + 1,))) + 2
    func = function([out], For(i, Const(1), Store(out, (place,), Const(7))))
    assert outputs(reprinted(func), np.array([0, 1, 0, 0], "int32")) == [0, 1, 0, 7]


@pytest.mark.parametrize(("loop_type", "size_type"), [("int32", "int64"), ("int64", "int32")])
def test_a_loop_variable_keeps_its_type(loop_type, size_type):
    n, i = Var("n", size_type), Var("i", loop_type)
    out = Buffer("out", (n,), loop_type)
    func = function([out], For(i, to_index(n) - 1, Store(out, (to_index(n) - to_index(i),), i), start=Const(1)))
    again = reprinted(func)
    assert again.body.body.var.dtype == loop_type
    assert outputs(again, np.zeros(4, loop_type)) == [0, 3, 2, 1]
