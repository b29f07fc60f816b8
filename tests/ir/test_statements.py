"""Scalars that change, steps, jumps and tuple assignments mean what they do in Python. What is lacking is explained."""

import ast
import itertools
import textwrap

import numpy as np
import pytest

import loopwright as lw
from loopwright.ir.stmt import For, Let
from loopwright.ir.text.unsupported import explain_unsupported
from loopwright.ir.visit import walk
from support.numba_nests import run_in_python

SIGNATURE = 'A: T.Buffer((12,), "int32"), B: T.Buffer((12,), "int32"), n: T.int32'


def text_of(body, signature=SIGNATURE):
    return f"@T.prim_func\ndef main({signature}):\n" + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")


def results(run, *scalars):
    arrays = [np.array([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8], "int32"), np.zeros(12, "int32")]
    return [array.tolist() for array in (run(*arrays, *scalars) or arrays)[:2]]


def check_against_python(text, *cases):
    func = lw.parse(text)
    again = lw.parse(func.script())
    assert again.script() == func.script()
    kernel = lw.build(func)
    for scalars in cases:
        expected = results(lambda *arguments: run_in_python(text, arguments), *scalars)
        assert results(lambda *arguments: lw.interpret(again, *arguments), *scalars) == expected, scalars
        assert results(kernel, *scalars) == expected, scalars


BODIES = {
    "suffix sums": "for i in range(10, -1, -1):\n    A[i] += A[i + 1]",
    "a step as a keyword": "for i in T.serial(1, 12, step=3):\n    B[i] = i",
    "an empty range with a step": "for i in range(5, 2, 2):\n    B[i] = 1",
    "bounds that the body changes": "for i in range(A[1], A[5], A[6]):\n    A[1] = A[5] = A[6] = 7\n    B[i] = i",
    "the same with a break": "for i in range(A[1], A[5]):\n    A[1] = A[5] = 0\n    B[i] = i\n    if i == n: break",
    "both branches": "for i in range(12):\n    if A[i] > n:\n        x = 1\n    else:\n        x = A[i]\n    B[i] = x",
    "a value from an earlier iteration": "for i in range(12):\n    if A[i] > 2:\n        last = i\n    B[i] = last",
    "a value after its loop": "for i in range(n + 1):\n    x = A[i]\nB[0] = x + i",
    "a loop variable after a break": "i = -1\nfor i in range(n):\n    if A[i] == 5: break\nB[0] = i",
    "a scalar that is then a loop variable": "j = 0\nwhile j < 3:\n    j += 1\nfor j in range(n):\n    pass\nB[0] = j",
    "a loop variable that is assigned": "for i in range(6):\n    if A[i] > 2:\n        i += 6\n    B[i] = i",
    "a parameter that is assigned": "for i in range(n):\n    B[i] = 1\nwhile n > 0:\n    n //= 2\n    B[11] += 1",
    "a swap": "for i in range(6):\n    A[i], A[11 - i] = A[11 - i], A[i]",
    "targets in order": "i = A[1]\ni, B[i], (B[0], x) = i + n, i, (7, A[2])\nB[11] = x",
    "fibonacci": "a, b = 0, 1\nfor i in range(12):\n    B[i] = a\n    a, b = b, a + b",
    "a chain": "B[0] = x = A[0] = A[0] + 1\nB[1] = x",
    "a copy of a scalar": "x = 0\nfor i in range(12):\n    old = x\n    x += A[i]\n    B[i] = x * old",
    "an else": "for i in range(n):\n    if A[i] == 9: break\nelse:\n    B[0] = 1",
    "a break from an else": """
        for i in range(12):
            for j in range(i):
                if A[j] == A[i]: break
            else:
                B[i] = 1
                if i > n: break
        """,
    "nested jumps": """
        for i in range(12):
            if A[i] > 2:
                if A[i] == 5: continue
                if i > 2 * n: break
                B[i] += 1
            B[i] += 2
        """,
    "a loop that ends only by a break": "while True:\n    x = A[n]\n    n += 1\n    if x > 5: break\nB[0] = x",
    "a while that never runs": "while n < 0:\n    B[n] = 1\nreturn",
    "builtins": "for i in range(len(A)):\n    B[i] = int(float(A[i]) / 2) + min(i, n, 3) + max(abs(i - n), A.shape[0])",
    "wide integers": "f = 1\nfor i in range(12):\n    f *= i + n + 1\n    f %= 10**15\n    B[i] = f // 10**9",
    "int widens": "for i in range(12):\n    B[i] = int(A[i]) * 2000000000 // 1000000007",
    "a choice of tuples": "for i in range(A.size):\n    A[i], B[i] = divmod(A[i], 4) if i > n else (B[i], A[i])",
    "chained subscripts": "c = np.zeros((2, 3), np.int32)\nc[1][n % 3] += 5\nB[0], B[1] = c[1][0], c[1, 1]",
    "zeros of one name": """
        c = np.zeros(3, np.int32)
        c[0] = B[0] = c[1] + 4
        for i in range(n):
            c = np.zeros(2, np.int32)
            c[i % 2] += A[i]
            B[i] += c[0]
        c = np.zeros(5, np.int32)
        B[11] = c[0] + 1
        """,
    "fresh zeros": "for i in range(12):\n    c = np.zeros(3, np.int32)\n    c[i % 3] += A[i]\n    B[i] = c[0] + c[1]",
}


@pytest.mark.parametrize("name", BODIES)
def test_statements_mean_what_they_do_in_python(name):
    check_against_python(text_of(BODIES[name]), [0], [1], [7])


@pytest.mark.parametrize(
    "form", ["range(a, b, c)", "reversed(range(a, b, c))", "range(a, b, -2)", "reversed(range(a))"]
)
def test_symbolic_ranges(form):
    text = text_of(f"for i in {form}:\n    B[0] = B[0] * 7 + i + 4", f"{SIGNATURE}, a: T.int32, b: T.int64, c: T.int32")
    check_against_python(text, *itertools.product([0], [-3, 0, 4], [-2, 0, 1, 5], [-3, -1, 1, 2]))


@pytest.mark.parametrize(
    "form",
    ["range(a, b, c)", "reversed(range(a, b, c))", "range(0, b, 2**62)", "range(a, b, -3)", "reversed(range(a, b))"],
)
@pytest.mark.parametrize("ending", ["pass", "if B[0] > 5: break"])
def test_steps_between_the_ends_of_int64(form, ending):
    compared = "i" if "c" in form or "**" in form else "B[1]"  # With a small step it is an index, and must be moderate.
    body = f"for i in {form}:\n    B[0] += 1\n    B[1] = i\n    B[2] += {compared} < 4\n    {ending}"
    func = lw.parse(text_of(body, 'B: T.Buffer((3,), "int64"), a: T.int64, b: T.int64, c: T.int64'))
    kernel, again = lw.build(func), lw.parse(func.script())
    ends = [-(2**63), -(2**62) - 5, -3, 5, 2**63 - 4, 2**63 - 1]
    for a, b, c in itertools.product(ends, ends, [2**62, -(2**62), 2**63 - 1, -(2**63), 3]):
        values = list(itertools.islice(eval(form), 6))
        if len(values) == 6 and ending == "pass":
            continue
        for run in (kernel, lambda *arguments: lw.interpret(again, *arguments)):
            run(found := np.zeros(3, "int64"), a, b, c)
            assert found.tolist() == [len(values), *(values[-1:] or [0]), sum(i < 4 for i in values)], (a, b, c)


@pytest.mark.parametrize("form", ["range(A[0], A[1])", "range(9, A[1])", "range(A[0], n - 9)"])
@pytest.mark.parametrize("ending", ["pass", "if B[0] > 3: break"])
def test_a_range_between_loaded_bounds_is_empty_however_far_they_cross(form, ending):
    body = f"A[0] = 2147483647\nA[1] = -2147483648\nfor i in {form}:\n    B[0] += 1\n    {ending}"
    check_against_python(text_of(body), [0])


def test_steps_between_sizes_and_counters_stay_index_arithmetic():
    body = "for i in range(0, n, 4):\n    for j in range(i, n, 2):\n        for k in range(0, m, 8): A[j] += k"
    text = "n = T.int64()\n" + text_of(body, 'A: T.Buffer((n,), "int32"), m: T.int64')
    loops = [stmt for stmt in walk(lw.parse(text).body) if isinstance(stmt, For)]
    assert [(loop.var.dtype, loop.extent.is_index) for loop in loops] == [("int64", True)] * 3


@pytest.mark.parametrize("form", ["range(a, b, c)", "reversed(range(a, b, c))"])
@pytest.mark.parametrize("ending", ["pass", "if B[11] > 3: break"])
def test_steps_between_the_ends_of_int32(form, ending):
    body = f"for i in {form}:\n    B[B[11]] = i\n    B[11] += 1\n    {ending}"
    low, high = -(2**31), 2**31 - 1
    ranges = [(low, high, 2**30), (high, low, low), (low, high, high), (high, low, 5), (high - 3, high, 2)]
    check_against_python(text_of(body, f"{SIGNATURE}, a: T.int32, b: T.int32, c: T.int32"), *((0, *x) for x in ranges))


@pytest.mark.parametrize(
    ("body", "is_parallel"),
    [
        ("s = 0\n    for j in range(i):\n        s += A[j]\n    B[i] = s", True),
        ("total += A[i]\nB[0] = total", False),
        ("if A[i] > 2: last = i\n    B[i] = last", False),
        ("if A[i] == 9: break\n    B[i] = 1", False),
        ("B[i] = 1\nB[0] = i", False),
    ],
)
def test_prange_is_parallel_unless_a_scalar_or_a_break_orders_it(body, is_parallel):
    check_against_python(text := text_of(f"total = 0\nfor i in prange(12):\n    {body}"), [0])
    assert ("T.parallel" in lw.parse(text.replace("prange", "numba.prange")).script()) == is_parallel


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("for k in range(k):\n    B[k] += 1\nfor k in range(k):\n    B[k] += 1", [2, 2, 2, 0]),
        ("for i in range(2):\n    k = A[i] + 5\n    B[i] = k\nB[3] = k", [8, 6, 0, 3]),
        ("if n == 0:\n    k = 7\n    B[0] = k\nB[3] = k", [7, 0, 0, 3]),
        ("if n == 0:\n    k = 7\nelse:\n    k = 8\nB[3] = k", [0, 0, 0, 7]),
        ("for k in range(12):\n    if A[k] == 9: break\nB[3] = k", [0, 0, 0, 5]),
        ("while n < 2:\n    k = A[n]\n    n += 1\nB[3] = k", [0, 0, 0, 1]),
    ],
)
def test_a_constant_around_the_function_is_only_hidden(body, expected):
    assert results(lw.build(lw.parse(f"k = 3\n{text_of(body)}")), 0)[1][:4] == expected


def test_an_annotation_ends_with_its_loop():
    body = (
        "for i in range(2):\n    x: T.uint8 = A[i]\n    B[i] = x\nx = 0\nfor i in range(12):\n    x -= A[i]\nB[2] = x"
    )
    assert results(lw.build(lw.parse(text_of(body))), 0)[1][2] == -52


def test_a_step_of_zero_at_run_time_gives_no_iteration():
    assert results(lw.build(lw.parse(text_of("for i in range(0, 5, n):\n    B[0] = 1"))), 0)[1][0] == 0


def test_a_loop_without_a_break_only_hides_a_name():
    func = lw.parse(text_of("m = 5\nfor m in range(m):\n    B[m] = 1\nB[11] = m"))
    assert results(lw.build(func), 0)[1] == [1] * 5 + [0] * 6 + [5]


def test_axes_follow_a_step():
    body = 'for i in range(1, 12, 5):\n    with T.sblock("B"):\n        v = T.axis.remap("S", [i])\n        B[v] = v'
    assert np.flatnonzero(results(lw.build(lw.parse(text_of(body))), 0)[1]).tolist() == [1, 6, 11]


def test_names_that_one_assignment_reaches_take_no_memory():
    func = lw.parse(text_of("x = A[0]\nx += 1\nB[0] = x\nfor i in range(12):\n    x = A[i]\n    B[i] += x"))
    assert not func.body.allocations
    assert sum(isinstance(stmt, Let) for stmt in walk(func.body)) == 3


def test_sizes_get_names_without_a_statement():
    func = lw.parse(text_of("(m,), k = A.shape, len(B)\nfor i in range(m):\n    B[i] = k"))
    assert not any(isinstance(stmt, Let) for stmt in walk(func.body))


@pytest.mark.parametrize(
    ("element", "output", "first", "update", "dtype"),
    [
        ("float64", "float64", "s = 0.0", "s += A[i]", "float64"),
        ("float32", "float32", "s = 0.0", "s += A[i]", "float32"),
        ("float16", "float16", "s = 0.0", "s += A[i]", "float32"),
        ("float32", "float64", "s = 0.0", "s += A[i]", "float64"),
        ("float64", "float64", "s = 0", "s += A[i]", "float64"),
        ("float64", "float64", "s = 0.1", "s *= 3", "float64"),
        ("float32", "float32", "s = 1", "B[0] = s / 2; s += A[i]", "float32"),
        ("float32", "float32", "s = 1; t = 1", "t = s; s = s + A[i]; B[0] = t", "float32"),
        ("uint8", "int32", "s = 0", "s += A[i]", "int64"),
        ("uint32", "int32", "s = -1", "s = max(s, A[i])", "int64"),
        ("uint8", "int32", "s = int(A[0])", "s += A[i]", "int64"),
        ("float16", "float16", "s = float(A[0])", "s += A[i]", "float64"),
        ("int32", "bool", "s = False", "s = s or A[i] > 0", "bool"),
        ("float64", "float64", "s: T.float32 = 0", "s += A[i]", "float32"),
        ("float32", "float32", "s: float = 0", "s += A[i]", "float64"),
        ("int32", "int32", "s: T.uint8; s = 0", "s += A[i]", "uint8"),
    ],
)
def test_the_type_of_a_scalar(element, output, first, update, dtype):
    signature = f'A: T.Buffer((4,), "{element}"), B: T.Buffer((1,), "{output}")'
    func = lw.parse(text_of(f"{first}\nfor i in range(4):\n    {update}\nB[0] = s", signature))
    assert [buffer.dtype for buffer in func.body.allocations if buffer.name == "s"] == [dtype]


def refusal(body):
    with pytest.raises(lw.ParseError) as caught:
        lw.parse(text_of(body))
    return caught.value


@pytest.mark.parametrize(
    ("body", "line", "cause"),
    [
        ("break", 3, "must stand in a loop"),
        ('for i in range(4):\n    with T.sblock("b"):\n        continue', 5, "cannot leave a block"),
        ("for i in T.parallel(4):\n    break", 3, "only a plain loop"),
        ("for i, j in T.grid(4, 4):\n    break", 3, "only a plain loop"),
        ("while True:\n    B[0] = 1", 3, "would never end"),
        ("for x in A:\n    pass", 3, r"range\(len\(A\)\)"),
        ("for i, x in enumerate(A):\n    pass", 3, r"range\(len\(A\)\)"),
        ("a, b = 1, 2, 3", 3, "2 names are assigned 3 values"),
        ("a, b = A[0]", 3, "one value for each"),
        ("p = A[0], A[1]", 3, "cannot hold a tuple"),
        ("c = [0, 0]\nc[0] += 1", 4, "np.zeros"),
        ("a, *b = 1, 2", 3, "a name of its own"),
        ("for t in range(4):\n    A, B = B, A", 4, "assign each element"),
        ("B = A[0]", 3, "assign each element of B"),
        ("B += A", 3, "whole buffer B"),
        ("B[1:3] = 0", 3, "index one at a time"),
        ("A.x = 0", 3, "only a name or an element"),
        ("A.x += 1", 3, "only a name or an element"),
        ("A[0]: T.int32 = 0", 3, "remove the annotation"),
        ("x = T.meta_var(n)\nfor i in range(4):\n    x += 1", 5, "cannot be assigned again"),
        ("c = np.zeros(4)\nif n > 0:\n    c = np.zeros(4)\n    c[0] = 5\nB[0] = c[0]", 6, "make a buffer once"),
        ("c = np.zeros(4)\nfor i in range(3):\n    c[i] = 1\n    c = np.zeros(4)", 5, "make a buffer once"),
        ("print(A[0])", 3, "cannot call print"),
        ("s = 0\nfor i in range(4):\n    s += Bee[i]\nB[0] = Cee", 5, "Bee is not defined"),
    ],
)
def test_refusals_give_the_line_and_a_way_out(body, line, cause):
    with pytest.raises(lw.ParseError, match=cause) as caught:
        lw.parse(text_of(body))
    assert caught.value.line == line


#: A use of each kind of node that Python has. The others are in the programs above and in test_text.py.
SAMPLES = {
    **{"FunctionDef": "def f(): pass", "AsyncFunctionDef": "async def f(): pass", "ClassDef": "class C: pass"},
    **{"Return": "return B", "Delete": "del A", "TypeAlias": "type X = int", "AsyncFor": "async for i in A: pass"},
    **{"AsyncWith": "async with A: pass", "Match": "match n:\n    case 1: pass", "Raise": "raise A", "Expr": "n + 1"},
    **{"Try": "try: pass\nexcept: pass", "TryStar": "try: pass\nexcept* A: pass", "Assert": "assert n > 0"},
    **{"Import": "import os", "ImportFrom": "from os import path", "Global": "global x", "Nonlocal": "nonlocal x"},
    **{"With": "with A: pass", "NamedExpr": "B[0] = (x := 1)", "Lambda": "f = lambda: 1", "Set": "x = {1}"},
    **{"ListComp": "x = [i for i in A]", "SetComp": "x = {i for i in A}", "DictComp": "x = {i: i for i in A}"},
    **{"GeneratorExp": "x = (i for i in A)", "Await": "x = await A", "Yield": "yield 1", "YieldFrom": "yield from A"},
    **{"Starred": "B[0] = min(*A)", "Slice": "x = A[1:]", "TemplateStr": 'x = t"a"', "Interpolation": 'x = t"{n}"'},
    **{"JoinedStr": 'B[0] = f"{n}"', "FormattedValue": 'B[0] = f"{n!r:>4}"', "Dict": "B[0] = {**A}"},
    **{"Constant": "B[0] = 1j", "Compare": "B[0] = n in A", "BinOp": "B[0] = A @ A", "Call": "B[0] = sorted(A)"},
    **{"Attribute": "B[0] = A.T", "List": "B[0] = [1]", "Tuple": "B[0] = 1, 2"},
}
SUPPORTED = {"Assign", "AugAssign", "AnnAssign", "For", "While", "If", "Pass", "Break", "Continue"}
SUPPORTED |= {"BoolOp", "UnaryOp", "IfExp", "Subscript", "Name"}
KINDS = sorted(kind.__name__ for kind in (*ast.stmt.__subclasses__(), *ast.expr.__subclasses__()))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in SUPPORTED])
def test_no_refusal_names_a_class_of_pythons_syntax_tree(kind):
    error = refusal(f"B[1] = 0\n{SAMPLES[kind]}\nB[2] = 0")
    assert error.line == 4
    assert not set(error.cause.replace("(", " ").replace(")", " ").split()) & set(KINDS), error.cause
    assert "this syntax" not in error.cause


def test_syntax_of_a_later_python_gets_a_general_answer():
    assert "this syntax is not supported" in explain_unsupported(type("Novel", (ast.stmt,), {})())


def test_a_loop_between_any_int64_bounds_can_be_scheduled():
    text = text_of("lo, hi = int(A[1]), int(A[5])\nfor i in reversed(range(lo, hi)):\n    B[i] += B[i + 1] + i")
    sch = lw.Schedule(lw.parse(text))
    sch.make_blocks("root")
    sch.shift(loop := sch.get_loops("B")[0], 2)
    sch.version(loop, "n > 1")
    sch.cache_inplace("B", 0, "local")
    assert results(lw.build(lw.parse(sch.mod.script())), 0) == results(lambda *x: run_in_python(text, x), 0)
