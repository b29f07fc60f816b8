"""The spellings of TVMScript that are resolved while a program is read."""

import math
import textwrap

import numpy as np
import pytest

import loopwright as lw
from loopwright import T, te

HEAD = 'def main(A: T.Buffer((4, 6), "float32"), N: T.Buffer((4,), "int32"), B: T.Buffer((4, 6), "float32")):\n'
A = np.linspace(-3, 2.75, 24, dtype="float32").reshape(4, 6)
N = np.array([3, 0, 2, 1], "int32")
ROW, COLUMN = np.indices(A.shape)


def text_of(body, before=""):
    return f"{textwrap.dedent(before)}\n@T.prim_func\n{HEAD}{textwrap.indent(textwrap.dedent(body), '  ')}"


def in_block(body):
    head = 'for i, j in T.grid(4, 6):\n  with T.sblock("b"):\n    vi, vj = T.axis.remap("SS", [i, j])\n'
    return head + textwrap.indent(textwrap.dedent(body), "    ")


def result_of(func):
    """From the interpreter. The printed program must read back as itself."""
    assert lw.parse(func.script()).script() == func.script()
    lw.interpret(func, A, N.copy(), result := np.zeros_like(A))
    return result


IN_A_BLOCK = {
    "window": ("W = T.match_buffer(A[vi, 2:5], (3,), offset_factor=1)\nB[vi, vj] = W[vj % 3]", A[:, [2, 3, 4] * 2]),
    "written point": ("W = T.match_buffer(B[vi, vj], [], align=64)\nW[()] = A[vi, vj]\nW[()] += 1", A + 1),
    "window of a window": (
        "W = T.match_buffer(A[1:4, 1:6])\nV = T.match_buffer(W[vi % 3, 2:], 3)\nB[vi, vj] = V[1] + len(V)",
        A[1 + ROW % 3, 4] + 3,
    ),
    "sizes from the region": (
        """
        m = T.int32()
        e = T.int32()
        T.reads(A[vi, m - 1])
        W = T.match_buffer(A[vi, 0:5], (m,), strides=("s",), elem_offset=e)
        B[vi, vj] = W[m - 1]""",
        A[ROW, 4],
    ),
    "start that changes later": (
        "W = T.match_buffer(A[N[vi], :], (6,))\nold = N[vi]\nN[vi] = 0\nB[vi, vj] = W[vj]\nN[vi] = old",
        A[N],
    ),
    "alias": (
        "F = T.decl_buffer((20,), data=A.data, elem_offset=4)\nB[vi, vj] = F[vi * 4 + vj]",
        A.ravel()[4 + ROW * 4 + COLUMN],
    ),
    "strided alias": ("F = T.Buffer((6, 4), data=B.data, strides=(1, 6))\nF[vj, vi] = A[vi, vj]", A),
    "raw allocation": (
        """
        with T.allocate([6], "float32", "local") as data:
            X = T.decl_buffer((2, 3), data=data)
            Y = T.alloc_local((1,))
            Y[0] = A[vi, vj]
            X[1, 2] = Y[0]
            B[vi, vj] = data[5]""",
        A,
    ),
    "unused values": (
        """
        T.evaluate(A.access_ptr("r", extent=8))
        T.tvm_access_ptr(T.type_annotation("float32"), A.data, A.elem_offset, 8, 1)
        T.evaluate(B.data)
        T.address_of(A[vi, 0])
        T.evaluate(A[vi, vj] * 2)
        B[vi, vj] = A[vi, vj]""",
        A,
    ),
    "false claims": ("T.assume(vi < 0)\nT.evaluate(T.assume(N[vi] == T.undef()))\nB[vi, vj] = vi >= 0", A * 0 + 1),
    "lets": (
        """
        x = T.int32()
        y = T.bind(vi + 1)
        with T.LetStmt(vj, T.float32) as z:
            B[vi, vj] = T.Let(x * x, where={x: y}) + z""",
        (ROW + 1) ** 2 + COLUMN,
    ),
    "builders": (
        's = T.local_scalar("float32")\ns += T.BufferLoad(A, [vi, vj])\nT.buffer_store(B, s, [vi, vj])',
        A,
    ),
    "window that hides its buffer": ("A = T.match_buffer(A[vi, :], (6,))\nB[vi, vj] = A[vj]", A),
    "named indices": ("r, c = T.meta_var((3 - vi, vj))\nT.reads(A[r, c])\nB[vi, vj] = A[r, c]", A[::-1]),
    "hints": ('T.attr({"pragma_a": 1})\nwith T.attr(0, "compute_scope", "x"):\n  B[vi, vj] = T.f32(2)', A * 0 + 2),
    "operators": (
        'B[vi, vj] = T.fma(A[vi, vj], 2, T.LShift(vi, 1)) + T.call_intrin("float32", "tirx.floor", A[vi, vj])',
        A * 2 + ROW * 2 + np.floor(A),
    ),
    "C's rounding": ('B[vi, vj] = T.call_pure_extern("float32", "roundf", A[vi, vj])', np.trunc(A + np.sign(A) / 2)),
    "C's maximum": ('B[vi, vj] = T.call_extern("fmax", T.sqrt(A[vi, vj]) * 0, -1, dtype="float32")', -1.0 * (A < 0)),
    "math and NumPy": (
        "B[vi, vj] = math.floor(A[vi, vj]) // 2 + np.clip(np.float32(vj), 1, math.sqrt(9)) + round(A[vi, vj])",
        np.floor(A) // 2 + COLUMN.clip(1, 3) + A.round(),
    ),
}


@pytest.mark.parametrize("name", IN_A_BLOCK)
def test_a_spelling_has_its_meaning(name):
    body, expected = IN_A_BLOCK[name]
    func = lw.parse(text_of(in_block(body)))
    np.testing.assert_array_equal(result_of(func), expected)
    lw.build(func)(A, N.copy(), result := np.zeros_like(A))
    np.testing.assert_array_equal(result, expected)


def test_a_window_is_its_buffer_to_a_schedule():
    body = """
        for i in range(4):
          with T.sblock("row"):
            vi = T.axis.spatial(T.Range(0, 4), i)
            X = T.match_buffer(A[vi, 0:6], (6,), "float32")
            Y = T.match_buffer(B[vi : vi + 1, 0:6], (1, 6), "float32")
            for j in T.serial(6, unroll=True):
              with T.sblock("cell", no_realize=False):
                vj = T.axis.S(6, j)
                T.reads(X[vj])
                T.writes(Y[0, vj])
                Y[0, vj] = X[vj] * 2"""
    sch = lw.Schedule(lw.parse(text_of(body)))
    assert "T.reads(A[vi, vj])" in sch.mod.script()
    sch.parallel(sch.get_loops("row")[0])
    sch.cache_read(sch.get_block("cell"), 0, "local")
    np.testing.assert_array_equal(result_of(sch.mod["main"]), A * 2)


def test_launched_threads_are_bound_loops():
    body = """
        bx = T.env_thread("blockIdx.x")
        T.launch_thread(bx, 4)
        with T.launch_thread("threadIdx.x", 3) as tx:
            for j, k in T.grid((4, 1), 2, dtype="int32"):
                B[bx, tx * 2 + k] = A[bx, tx * 2 + k] + j"""
    func = lw.parse(text_of(body))
    assert func.script().count("T.thread_binding") == 2
    np.testing.assert_array_equal(lw.build(func, "cuda-sim")(A, N), A + 4)


def test_parameters_and_annotations_take_what_tvm_prints():
    func = lw.parse("""
        @T.prim_func
        def main(a: T.handle("float32"), x: T.f32) -> None:
            T.func_attr({"target": T.target("llvm", host="llvm")})
            e = T.int32()
            A = T.match_buffer(a, (4,), elem_offset=e, offset_factor=1, axis_separators=[1], buffer_type="default")
            for i in range(4):
                with T.sblock("b"):
                    T.sblock_attr({"layout_free_placeholders": [A], "next": i + 1})
                    A[i] = x""")
    sch = lw.Schedule(func)
    assert sch.get(sch.get_block("b")).annotations == {"layout_free_placeholders": ["A"], "next": "i + 1"}


def test_constants_decide_an_if_and_fill_an_f_string():
    body = """
        for i, j in T.grid(*(A.shape[:1] + (6,))):
            with T.sblock(f"{KIND}_{A.shape[1]:02d}" + "!"):
                if KIND in ("relu", "clip") and BIAS is not None:
                    T.sblock_attr({"note": f"{BIAS!r} in {A.dtype}"})
                    B[i, j] = T.max(A[i, j] + BIAS, 0)
                else:
                    B[i, j] = undefined"""
    func = lw.parse(text_of(body, 'KIND = "relu"\nBIAS = 0.5'))
    assert 'T.sblock("relu_06!")' in func.script() and "0.5 in float32" in func.script()
    np.testing.assert_array_equal(result_of(func), np.maximum(A + 0.5, 0))


def test_a_macro_in_text_keeps_its_own_names():
    macros = """
        scale = 2

        @T.inline
        def twice(x, extra=scale - 2):
            return x * scale + extra

        @T.macro
        def copy_row(target, source, row):
            for i in range(6):
                target[row, i] = twice(source[row, i]) + scale"""
    body = "for i in range(4):\n  scale = A[0, 0]\n  copy_row(B, A, row=i)"
    np.testing.assert_array_equal(result_of(lw.parse(text_of(body, macros))), A * 2 + 2)


def test_python_helpers_and_macros_work_under_the_decorator():
    dtype, root = np.float32, math.sqrt

    def clamp(value, low=-1, high=2):
        return T.min(T.max(value, low), T.Cast(dtype, high))

    def mirrored(buffer, i, j):
        return sum(buffer[i, buffer.shape[1] - 1 - j] * weight for weight in (1, 2))

    def flipped(i, j):
        return 3 - i, j

    @T.macro
    def put(buffer, at, value):
        buffer[at] = value + root(4)

    @T.prim_func
    def main(A: T.Buffer((4, 6), "float32"), N: T.Buffer((4,), "int32"), B: T.Buffer((4, 6), "float32")):
        for i, j in T.grid(4, int(np.prod([2, 3]))):
            put(B, flipped(i, j), clamp(mirrored(A, i, j), high=dtype(1)) + te.abs(A[i, j]) + root(j * j))

    expected = (A[:, ::-1] * 3).clip(-1, 1) + abs(A) + COLUMN + 2
    np.testing.assert_array_equal(result_of(main), expected[::-1])


@pytest.mark.parametrize(
    ("helper", "cause"),
    [
        (lambda x: 1 // 0, "helper failed: ZeroDivisionError"),
        (lambda x: x if x > 0 else 0, "no truth value"),
        (lambda x: x * te.var("n"), "uses n, which is not defined"),
        (lambda x: te.placeholder((1,), name="P")[0], "reads P, which it was not given"),
        (lambda x: object(), "the result of helper is a object"),
    ],
)
def test_a_helper_that_gives_no_value_of_the_program_is_refused(helper, cause):
    with pytest.raises(lw.ParseError, match=cause):

        @T.prim_func
        def main(A: T.Buffer((1,), "float32")):
            A[0] = helper(A[0])


@pytest.mark.parametrize(
    ("body", "before", "cause"),
    [
        ('B[0, 0] = T.call_pure_extern("float32", "getpid")', "", "'getpid' is not an external function.*cbrt"),
        ('T.evaluate(T.call_extern("int32", "puts", A.data))', "", "'puts' is not an external function"),
        ('B[0, 0] = T.call_pure_extern("float32", "powf", A[0, 0])', "", "takes 2 arguments"),
        ('B[0, 0] = T.call_intrin("float32", "tirx.call_packed")', "", "name of a math function"),
        ("T.tvm_fill_fragment(B.data, 16, 16, 16, 0, 1)", "", "write its work as loops"),
        ("B[0, 0] = T.Broadcast(1.0, 4)", "", "vectorize"),
        ("B[0, 0] = helper(1)", "def helper(x):\n  return x", "only from under the decorator"),
        ("B[0, 0] = math.factorial(3)", "", "cannot be called"),
        ("B[0, 0] = A.data", "", "a pointer"),
        ("T.assume(N[0])", "", "must be bool"),
        ("T.evaluate(Bee[0])", "", "Bee is not defined"),
        ("W = T.match_buffer(A[0, 0:4], (5,))", "", "needs an extent of 5 where its region has 4"),
        ("W = T.match_buffer(A[0:2, 0:4], (4,))", "", "needs an extent of 1 where its region has 2"),
        ('W = T.match_buffer(A[0, 0:4], (4,), "int32")', "", "W is int32, but A is float32"),
        ('W = T.decl_buffer((4,), "int32", data=A.data)', "", "W is int32, but A is float32"),
        ('T.attr(0, "thread_extent", 4)', "", "lowered"),
        ('for i in range(2):\n  with T.sblock(f"b{i}"):\n    pass', "", "before the program runs"),
        ('with T.sblock(f"{1:99999}"):\n  pass', "", "at most 999 wide"),
        ('a = f"{1:999}"\nb = a + a + a\nc = f"{b}{b}"', "", "at most 4096 long"),
        ("again(B)", "@T.macro\ndef again(X):\n  again(X)", "at most 32 deep"),
    ],
    ids=lambda value: value[:24],
)
def test_what_has_no_meaning_here_is_refused(body, before, cause):
    with pytest.raises(lw.ParseError, match=cause) as caught:
        lw.parse(text_of(body, before))
    assert caught.value.line is not None


def test_an_alias_cannot_read_past_its_buffer():
    func = lw.parse(text_of("F = T.decl_buffer((30,), data=A.data)\nB[0, 0] = F[N[0] * 8]"))
    with pytest.raises(lw.KernelError, match="out of bounds"):
        result_of(func)


def test_a_literal_in_a_helper_takes_the_type_that_it_meets():
    def tenth(value):
        return value * 0.1

    @T.prim_func
    def main(X: T.Buffer((5,), "float32"), Y: T.Buffer((5,), "float64")):
        for i in range(5):
            Y[i] = tenth(tenth(i))

    np.testing.assert_array_equal(lw.build(main)(np.zeros(5, "float32")), np.arange(5) * 0.1 * 0.1)


def test_macros_cannot_multiply_without_bound(monkeypatch):
    monkeypatch.setattr("loopwright.ir.text.expression_parser.MAX_MACRO_NODES", 5000)
    chain = " + ".join("1" * 400)
    macros = "".join(f"@T.macro\ndef m{n + 1}(X):\n  m{n}(X)\n  m{n}(X)\n" for n in range(30))
    with pytest.raises(lw.ParseError, match="may expand to at most 5000"):
        lw.parse(text_of("m30(B)", f"@T.macro\ndef m0(X):\n  X[0, 0] = {chain}\n{macros}"))


def test_subscripts_one_at_a_time_and_the_builtins_divmod_and_str():
    body = """
    for p in range(24):
      with T.sblock("part_" + str(3)):
        vp = T.axis.spatial(24, p)
        row, column = divmod(vp, (6, 7)[0])
        B[row][column] += (A, B)[0][N[row]][column]
    """
    func = lw.parse(text_of(body))
    assert '"part_3"' in func.script()
    np.testing.assert_array_equal(result_of(func), A[N])
    with pytest.raises(lw.ParseError, match="A has rank 2, but is given 3 indices"):
        lw.parse(text_of("B[0, 0] = A[0][1][2]"))


def test_a_table_is_refused_with_a_way_out():
    with pytest.raises(lw.ParseError, match="make it a buffer parameter"):
        lw.parse(text_of("B[0, 0] = (1, 2, 3)[N[0]]"))
    with pytest.raises(lw.ParseError, match=r"N is a NumPy array.*make it a buffer parameter"):

        @T.prim_func
        def main(X: T.Buffer((4,), "int32")):
            X[0] = N[X[1]]
