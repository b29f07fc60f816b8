"""Damaged program text gives a ParseError with a position, or a program that prints to a fixed point and runs."""

import contextlib
import os
import random
import re

import numpy as np

import loopwright as lw
from loopwright.ir.expr import Buffer, Const
from loopwright.ir.text.intrinsics import INTRINSICS
from loopwright.ir.visit import has_while

SEEDS = [
    lw.ops.conv2d(1, 3, "w", 2, 2).script(),
    lw.ops.softmax(2, 3).script(),
    """
K, name = 3, "int8"
@I.ir_module
class Module:
    @T.prim_func
    def main(a: T.handle, N: T.Buffer[(K,), name], x: T.float64, m: T.int64):
        n = T.int32()
        A = T.match_buffer(a, (n, 4), strides=(4, 1))
        S = T.alloc_buffer((), "uint16", scope="local")
        for i in T.thread_binding(1, n, thread="threadIdx.x", annotations={"a": [1, 2.5, {"b": "c"}]}):
            for k in T.unroll(m):
                with T.block("b"):
                    vi = T.axis.spatial((1, n), i)
                    vk = T.axis.reduce(m, k)
                    T.where(0 <= i + k < 4 and not k == 2)
                    T.reads([A[vi, 0:4], N[vk - 1:vk + 2]])
                    with T.init():
                        S[()] = T.max_value("uint16")
                    y: T.let[T.int32] = N[vk % K] << 2 | ~vi
                    if y > 3:
                        S[()] += y.astype("uint16")
                    else:
                        A[vi, -y // 9] = T.pow(x, 2) if y != 1 else -1.5
""",
    """
kind = "relu"
@T.inline
def twice(x, extra=1):
    return x * 2 + extra
@T.macro
def put(X, at, value):
    X[at] = twice(value)
@T.prim_func
def main(A: T.Buffer((4, 6), "float32"), N: T.Buffer((4,), "int32")):
    tx = T.launch_thread("threadIdx.x", 4)
    for j, k in T.grid((1, 2), *A.shape[:1]):
        with T.sblock(f"{kind}_{2:02d}" + "s"):
            m = T.int32()
            x = T.int32()
            T.reads(A[tx, 0:m])
            W = T.match_buffer(A[tx, 1:5], (m,), "float32", offset_factor=1)
            F = T.decl_buffer((3, 7), data=A.data, elem_offset=N[0], strides=(7, 1))
            T.sblock_attr({"a": [A, j + 1]})
            T.assume(W[k] == T.undef())
            T.evaluate(A.access_ptr("r"))
            r, c = T.meta_var((j, k))
            if kind in ("relu", "id") and kind is not None:
                put(W, k, T.call_pure_extern("float32", "cbrtf", F[r, c]) + math.sin(j) * np.clip(k, 0, 2) ** 3)
            with T.attr(0, "pragma_x", 1):
                N[tx] = T.q_multiply_shift(T.reinterpret("int32", W[0]), 7, 31, T.clz(N[k])) + T.Let(x, where={x: 1})
""",
    """
@T.prim_func
def main(A: T.Buffer((4, 6), "float32"), N: T.Buffer((4,), "int32"), n: T.int32):
    total: float = 0
    rows, columns = A.shape
    for i in reversed(range(0, rows, 2)):
        c = np.zeros(len(N), dtype=np.int32)
        x, (y, c[0]) = 0, (1, N[i])
        for j in range(columns - 1, n, -1):
            if not N[j % 4] or x > 2:
                continue
            x = y = x + int(A[i, j])
            while y and n < 5:
                n += 1
                if c[0]:
                    break
            else:
                total -= float(y)
        A[i, 0], N[i] = total, j
""",
]
TOKEN = re.compile(r'"[^"\n]*"|T\.[\w.]+|\d+\.\d+|\w+|[<>=!/*+]+|\s+|.')
WORDS = [
    *(f"T.{name}" for name in INTRINSICS),
    *[
        "0",
        "-1",
        "1e400",
        "2147483648",
        "18446744073709551615",
        "True",
        "None",
        "()",
        "[]",
        "{}",
        '""',
        '"n"',
        '"bool"',
        "1j",
        "...",
        'b""',
        "A.shape",
        "len",
        "int",
    ],
    *[
        "//",
        "%",
        "**",
        "<<",
        ">>",
        "&",
        "^",
        "@",
        "in",
        "lambda",
        "*A",
        "range",
        "T.grid",
        "T.serial",
        "T.handle",
        "T.int64(2)",
        "T.uint8(1)",
        "T.float16(1)",
    ],
]


def kind(token):
    return "value" if re.match(r'[\w"({\[].*[\w")}\]]|\w', token) else "space" if token.isspace() else "sign"


def damaged(rng):
    tokens = TOKEN.findall(rng.choice(SEEDS))
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.choice([position for position, token in enumerate(tokens) if kind(token) == "value"])
        if rng.random() < 0.2:
            at = rng.randrange(len(tokens))
        similar = [word for word in rng.choice([tokens, WORDS]) if kind(word) == kind(tokens[at])]
        tokens[at] = rng.choice(similar or [""])
    lines = "".join(tokens).split("\n")
    if rng.random() < 0.2:
        lines.insert(rng.randrange(len(lines)), lines.pop(rng.randrange(len(lines))))
    return "\n".join(lines)


def run_on_ones(func):
    if has_while(func.body):  # Damage may keep it from ending.
        return
    arguments = [
        np.ones([min(int(size), 9) if isinstance(size, Const) else 3 for size in param.shape], param.dtype)
        if isinstance(param, Buffer)
        else 1
        for param in func.params
    ]
    with contextlib.suppress(lw.ArgumentError, lw.KernelError):
        lw.interpret(func, *arguments)


def test_the_seeds_are_programs():
    for text in SEEDS:
        assert lw.parse(script := lw.parse(text).script()).script() == script


def test_damaged_text():
    count, accepted = int(os.environ.get("PARSER_FUZZ_CASES", "500")), 0
    for seed in range(count):
        text = damaged(random.Random(seed))
        try:
            program = lw.parse(text)
        except lw.ParseError as error:
            assert error.line >= 1 and error.column >= 1, seed
            continue
        accepted += 1
        assert lw.parse(program.script()).script() == program.script(), seed
        if not re.search(r"\d{6}", text):
            run_on_ones(program if isinstance(program, lw.PrimFunc) else program[next(iter(program))])
    assert count // 50 < accepted < count // 2
