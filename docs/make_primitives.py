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
        ("copy", "sch.parallel(i)"),
        ("copy", "sch.vectorize(j)"),
        ("copy", "sch.unroll(j)"),
        ("copy", 'sch.bind(i, "blockIdx.x")'),
    ],
    "Stages": [
        ("copy", 'sch.cache_read("B", 0, "local")'),
        ("sum", 'sch.cache_write("B", 0, "local")'),
        ("chain", 'sch.compute_at("B", x)'),
        ("chain", 'sch.reverse_compute_at("C", i)'),
        ("chain", 'sch.compute_inline("B")'),
        ("chain", 'sch.reverse_compute_inline("C")'),
    ],
    "Reductions": [
        ("sum", 'sch.decompose_reduction("B", j)'),
        ("sum", "j_0, j_1 = sch.split(j, [3, 4])", "sch.rfactor(j_1, factor_axis=1)"),
    ],
    "Buffers and annotations": [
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
