"""Write docs/primitives.md from the primitives' own signatures and docstrings, and from real runs. Run `make docs`.

To add a primitive, add its line to EXAMPLES. A test fails while one is missing, or while the page is out of date.
"""

import inspect
import re
import textwrap
from pathlib import Path

import loopwright as lw
from loopwright.trace.kinds import InstructionKind, registered_kinds

PROGRAMS = {
    "copy": """
        @T.prim_func
        def main(A: T.Buffer((8, 12), "float32"), B: T.Buffer((8, 12), "float32")):
            for i, j in T.grid(8, 12):
                with T.block("B"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    B[vi, vj] = A[vi, vj]
    """,
    "sum": """
        @T.prim_func
        def main(A: T.Buffer((8, 12), "float32"), B: T.Buffer((8,), "float32")):
            for i, j in T.grid(8, 12):
                with T.block("B"):
                    vi, vj = T.axis.remap("SR", [i, j])
                    with T.init():
                        B[vi] = T.float32(0)
                    B[vi] = B[vi] + A[vi, vj]
    """,
    "dot": """
        @T.prim_func
        def main(A: T.Buffer((4,), "uint8"), B: T.Buffer((4, 4), "int8"), C: T.Buffer((4,), "int32")):
            for i, k in T.grid(4, 4):
                with T.block("C"):
                    vi, vk = T.axis.remap("SR", [i, k])
                    C[vi] = C[vi] + T.Cast("int32", A[vk]) * T.Cast("int32", B[vi, vk])
    """,
    "plain": """
        @T.prim_func
        def main(A: T.Buffer((8, 8), "float32"), B: T.Buffer((8,), "float32")):
            for i in range(1, 8):
                B[i] = T.float32(0)
                for k in range(i):
                    B[i] = B[i] + A[i, k]
    """,
    "scalar": """
        @T.prim_func
        def main(A: T.Buffer((8,), "float32"), B: T.Buffer((8,), "float32")):
            t = T.alloc_buffer((1,))
            for i in range(8):
                with T.block("t"):
                    vi = T.axis.remap("S", [i])
                    t[0] = A[vi] * T.float32(2)
                with T.block("B"):
                    vi = T.axis.remap("S", [i])
                    B[vi] = t[0] * t[0]
    """,
    "total": """
        @T.prim_func
        def main(A: T.Buffer((8,), "float32"), B: T.Buffer((1,), "float32")):
            t = T.alloc_buffer((1,))
            for i in range(8):
                with T.block("t"):
                    vi = T.axis.remap("S", [i])
                    t[0] = A[vi] * T.float32(2)
                with T.block("B"):
                    B[0] = B[0] + t[0] * t[0]
    """,
    "gram": """
        @T.prim_func
        def main(A: T.Buffer((8, 12), "float32"), B: T.Buffer((8, 8), "float32")):
            for i, j, k in T.grid(8, 8, 12):
                with T.block("B"):
                    vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                    B[vi, vj] = B[vi, vj] + A[vi, vk] * A[vj, vk]
    """,
    "einsum": """
        @T.prim_func
        def main(A: T.Buffer((4, 6), "float32"), x: T.Buffer((6,), "float32"), y: T.Buffer((4,), "float32")):
            for i, j, k in T.grid(4, 6, 4):
                with T.block("y"):
                    vi, vj, vk = T.axis.remap("SRR", [i, j, k])
                    with T.init():
                        y[vi] = T.float32(0)
                    y[vi] = y[vi] + A[vi, vj] * A[vk, vj] * x[vk]
    """,
    "masked": """
        @T.prim_func
        def main(A: T.Buffer((8, 8), "float32"), C: T.Buffer((8, 8), "float32")):
            B = T.alloc_buffer((8, 8))
            for i, j in T.grid(8, 8):
                with T.block("B"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    B[vi, vj] = T.exp(A[vi, vj])
            for x, y in T.grid(8, 8):
                with T.block("C"):
                    vx, vy = T.axis.remap("SS", [x, y])
                    C[vx, vy] = T.if_then_else(vy <= vx, B[vx, vy], T.float32(0))
    """,
    "stuffed": """
        @T.prim_func
        def main(x: T.Buffer((6,), "int32"), w: T.Buffer((4,), "int32"), y: T.Buffer((8,), "int32")):
            for i, r in T.grid(8, 4):
                with T.block("y"):
                    vi, vr = T.axis.remap("SR", [i, r])
                    with T.init():
                        y[vi] = 0
                    y[vi] = y[vi] + T.if_then_else((vi + vr) % 2 == 0, x[(vi + vr) // 2], 0) * w[vr]
    """,
    "any size": """
        @T.prim_func
        def main(A: T.Buffer(("n",), "float32"), B: T.Buffer(("n",), "float32")):
            n = T.int32()
            for i in range(n):
                with T.block("B"):
                    vi = T.axis.remap("S", [i])
                    B[vi] = A[vi]
    """,
    "stencil": """
        @T.prim_func
        def main(A: T.Buffer((8,), "float32"), C: T.Buffer((8,), "float32")):
            B = T.alloc_buffer((10,))
            for i in range(10):
                with T.block("B"):
                    vi = T.axis.remap("S", [i])
                    B[vi] = T.if_then_else(1 <= vi and vi < 9, A[vi - 1], T.float32(0))
            for x in range(8):
                with T.block("C"):
                    vx = T.axis.remap("S", [x])
                    C[vx] = B[vx] + B[vx + 2]
    """,
    "chain": """
        @T.prim_func
        def main(A: T.Buffer((8, 12), "float32"), C: T.Buffer((8, 12), "float32")):
            B = T.alloc_buffer((8, 12))
            for i, j in T.grid(8, 12):
                with T.block("B"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    B[vi, vj] = A[vi, vj] * T.float32(2)
            for x, y in T.grid(8, 12):
                with T.block("C"):
                    vx, vy = T.axis.remap("SS", [x, y])
                    C[vx, vy] = B[vx, vy] + T.float32(1)
    """,
}

#: By section: the program, any steps that set the scene, and last the step to show. Each loop's handle has its name.
EXAMPLES = {
    "Look-ups": [
        ("chain", 'sch.get_sblock("C")'),
        ("chain", 'sch.get_loops("B")'),
        ("chain", 'sch.get_child_blocks("root")'),
        ("chain", 'sch.get_producers("C")'),
        ("chain", 'sch.get_consumers("B")'),
        ("chain", 'sch.get_output_blocks("root")'),
    ],
    "Sampling": [
        ("copy", "sch.sample_categorical([4, 8, 16], [0.5, 0.25, 0.25], decision=1)"),
        ("copy", "sch.sample_perfect_tile(j, n=2, decision=[3, 4])"),
        ("copy", "sch.sample_partitioned_tile(j, n=3, partition_pos=1, innerpart_factor=4, decision=[3, 2, 2])"),
        ("chain", 'sch.sample_compute_location("B", decision=0)'),
        ("copy", "sch.enter_postproc()"),
    ],
    "Loops": [
        ("copy", "sch.split(j, [None, 5])"),
        ("copy", "sch.fuse(i, j)"),
        ("copy", "sch.reorder(j, i)"),
        ("copy", "sch.skew(i, j, 1)"),
        ("copy", "sch.shift(j, 2)"),
        ("copy", "sch.parallel(i)"),
        ("copy", "sch.vectorize(j)"),
        ("copy", "sch.unroll(j)"),
        ("copy", 'sch.bind(i, "blockIdx.x")'),
    ],
    "Stages": [
        ("copy", 'sch.cache_read("B", 0, "local")'),
        ("sum", 'sch.cache_write("B", 0, "local")'),
        ("gram", 'sch.cache_load("B", 1, 1, "local")'),
        ("gram", 'sch.cache_inplace_at(j, "B", 0, "local")'),
        ("copy", 'sch.read_at(i, "B", 0, "local")'),
        ("sum", 'sch.write_at(i, "B", 0, "local")'),
        ("chain", 'sch.compute_at("B", x)'),
        ("chain", 'sch.reverse_compute_at("C", i)'),
        ("chain", 'sch.compute_inline("B")'),
        ("chain", 'sch.reverse_compute_inline("C")'),
        ("masked", "j_0, j_1 = sch.split(j, [2, 4])", 'sch.skip_unused("B", j_0)'),
    ],
    "Reductions": [
        ("sum", 'sch.decompose_reduction("B", j)'),
        ("sum", 'copy = sch.cache_write("B", 0, "local")', 'sch.fuse_reduction_epilogue("B", copy)'),
        ("sum", "j_0, j_1 = sch.split(j, [3, 4])", "sch.rfactor(j_1, factor_axis=1)"),
        ("total", 'sch.privatize("B", i)'),
        ("einsum", 'sch.factor_product("y", [1, 2])'),
        ("stuffed", 'sch.split_phases("y")'),
    ],
    "Sequences of loops": [
        ("copy", "sch.loop_partition(i, [3])"),
        ("copy", 'sch.split_at(j, "i")'),
        ("chain", "sch.merge(i, x)"),
        ("plain", 'i, k = sch.get_loops(sch.make_blocks("root")[1])', "sch.distribute(i)"),
        ("scalar", 'sch.expand_buffer("t", i)'),
        ("copy", 'sch.add_unit_loop("B")'),
        ("any size", 'sch.version(i, "n % 8 == 0")'),
    ],
    "Blocks and intrinsics": [
        ("plain", 'sch.make_blocks("root")'),
        ("sum", "sch.blockize(j)"),
        ("dot", 'sch.tensorize(i, "dot_4x4_u8i8i32")'),
        ("sum", 'sch.reorder_block_iter_var("B", [1, 0])'),
        ("copy", 'sch.unsafe_hide_buffer_access("B", "read", [0])'),
        ("copy", 'sch.annotate_buffer_access("B", 0, "read", lambda vi, vj: (vi, (0, 12)))'),
    ],
    "Layouts and padding": [
        ("chain", 'sch.transform_layout("B", ("write", 0), lambda i, j: (j // 8, i, j % 8), pad_value=0.0)'),
        ("copy", 'sch.transform_block_layout("B", lambda i, j: (j // 4, i, j % 4))'),
        ("sum", 'sch.reindex("B", ("read", 0))'),
        ("sum", 'sch.reindex_cache_read("B", 0, "local", lambda i, j: (j, i))'),
        ("copy", 'sch.reindex_cache_write("B", 0, "local", lambda i, j: (j, i))'),
        ("sum", 'sch.decompose_reduction("B", i)', 'sch.cache_inplace("B_update", 0, "local")'),
        ("stencil", 'sch.cache_index("C", "global")'),
        ("sum", 'sch.pad_einsum("B", [1, 8])'),
        ("stencil", 'sch.decompose_padding("B", i)'),
        ("stencil", 'sch.compute_at("B", x)', 'sch.rolling_buffer("B", 0)'),
        ("stencil", 'sch.slide(["B"], x)'),
    ],
    "Buffers and annotations": [
        ("chain", 'sch.unsafe_set_dtype("B", 0, "float16")'),
        ("chain", 'sch.set_axis_separator("B", ("write", 0), [1])'),
        ("chain", 'sch.storage_align("B", 0, axis=0, factor=16, offset=1)'),
        ("chain", 'sch.set_scope("B", 0, "local")'),
        ("copy", 'sch.annotate(i, "pragma_auto_unroll_max_step", 16)'),
        ("copy", 'sch.annotate("B", "note", "hot")', 'sch.unannotate("B", "note")'),
    ],
}

INTRODUCTION = """\
# Primitives

<!-- Written by make_primitives.py. Edit that file or the docstrings, and run `make docs`. -->

Each primitive is a method of `lw.Schedule`. It either keeps the program's results, or raises a `ScheduleError` and
changes nothing. A block may be given by its handle or its name. `get_block` is another name for `get_sblock`.

In the examples, a loop's handle has the loop's name, lines marked `-` are the program before the step, and lines marked
`+` the program after it. "In a trace" gives the instruction's kind, inputs and attrs, as in
[trace-format.md](trace-format.md); `*` marks a list that is laid out flat.
"""


def method_of(call: str) -> str:
    return call.removeprefix("sch.").partition("(")[0]


def run_example(program: str, *calls: str) -> str:
    """The last call with what it returns, and the whole program with what that call changed."""
    sch = lw.Schedule(lw.parse(textwrap.dedent(PROGRAMS[program])), debug_mask="all")
    loops = (loop for block in sch.get_child_blocks("root") for loop in sch.get_loops(block))
    names = {"sch": sch, **{sch.get(loop).var.name: loop for loop in loops}}
    exec("\n".join(calls[:-1]), names)
    before = sch.mod.script()
    result = eval(calls[-1], names)
    text = f"```text\n>>> {calls[-1]}\n" + ("" if result is None else f"{result!r}\n") + "```\n"
    if sch.mod.script() == before:
        return text
    lines = sch.diff(context=100).splitlines()[1:]
    shown = (line for line in lines if not re.match(r". *(#|@|def |T\.reads|T\.writes|$)", line))
    return text + "\n```diff\n" + "\n".join(line[0] + line[4:] for line in shown) + "\n```\n"


def describe(kind: InstructionKind) -> str:
    """A primitive's signature, its docstring without the sketch that the example replaces, and its instruction."""
    prose = re.split(r"\n\s*Before\b.*After", inspect.getdoc(kind.function))[0].strip()
    inputs = ", ".join(("*" if each.is_flat else "") + each.name for each in kind.inputs)
    attributes = ", ".join(each.name for each in kind.attributes)
    return f"`{kind.signature()}`\n\n{prose}\n\nIn a trace: `{kind.name} [{inputs}] [{attributes}]`\n"


def make_page() -> str:
    kinds = {kind.method: kind for kind in registered_kinds() if hasattr(lw.Schedule, kind.method)}
    sections = {title: {method_of(each[-1]): each for each in examples} for title, examples in EXAMPLES.items()}
    if missing := kinds.keys() - {method for examples in sections.values() for method in examples}:
        raise SystemExit(f"add an example to docs/make_primitives.py for: {', '.join(sorted(missing))}")
    rows = [f"| {title} | {', '.join(f'[{name}](#{name})' for name in each)} |" for title, each in sections.items()]
    parts = [INTRODUCTION, "\n".join(["| Family | Primitives |", "|---|---|", *rows, ""])]
    for title, examples in sections.items():
        parts.append(f"## {title}\n")
        for method, example in examples.items():
            parts += [f"### {method}\n", describe(kinds[method]), run_example(*example)]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("primitives.md").write_text(make_page(), "utf-8")
