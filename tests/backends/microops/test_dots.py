"""The shipped dot products: exact on each CPU that this machine can run, and the right instruction on the others."""

import itertools
import re
import runpy
from pathlib import Path

import attrs
import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.llvm import emit
from loopwright.backends.llvm.emit_dots import DotWriter
from loopwright.backends.nests import lower
from loopwright.backends.targets.cpu import find_obstacle
from loopwright.backends.targets.parser import parse_target
from loopwright.schedule.intrinsics.dot_products import SHIPPED
from support.compiled import fenced
from support.scheduling import program

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "matmul_int8.py"))["schedule"]
HOST = parse_target("llvm")
NAMED = [
    parse_target(f"llvm -mcpu={cpu}") for cpu in ("x86-64", "haswell", "alderlake", "skx", "cascadelake", "generic")
]
#: With no features, the emitter writes its portable arithmetic.
RUNNABLE = [HOST, attrs.evolve(HOST, features=frozenset(), is_host=False), *(t for t in NAMED if not find_obstacle(t))]


def operands(shape, dtype, random):
    limits = np.iinfo(dtype)
    yield from (np.full(shape, end, dtype) for end in (limits.min, limits.max))
    yield random.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def assert_exact(name, target):
    intrinsic, random = lw.TensorIntrin.get(name), np.random.default_rng(0)
    kernel = lw.build(intrinsic.impl, target)
    choices = [list(operands([int(n) for n in param.shape], param.dtype, random)) for param in intrinsic.desc.params]
    for a, b, c in itertools.product(*choices):
        kernel(fenced(a, at_end=True), fenced(b, at_end=True), result := c.copy())
        np.testing.assert_array_equal(result, (c + b.astype(np.int64) @ a.astype(np.int64)).astype(np.int32))


@pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: f"{target.cpu}-{len(target.features)}")
@pytest.mark.parametrize("name", ["dot_4x4_u8i8i32", "dot_16x4_u8i8i32", "dot_8x2_i16i16i32"])
def test_exact_over_the_full_range(name, target):
    assert_exact(name, target)


def test_every_shipped_name_passes_the_check_at_registration():
    lanes = [int(lw.TensorIntrin.get(name).desc.params[2].shape[0]) for name in SHIPPED]
    assert lanes == [4, 8, 16] * 2 + [16] * 2 + [4] * 4 + [32] * 3 + [1] * 5


@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        ("x86-64", r"pmaddwd.*xmm"),
        ("haswell", r"vpmaddwd.*ymm"),
        ("skx", r"vpmaddwd.*zmm"),
        ("alderlake", r"vpdpbusd.*ymm"),
        ("cascadelake", r"vpdpbusd.*zmm"),
        ("cortex-a72", r"smull"),
        ("neoverse-n1", r"\bsdot"),
        ("neoverse-v1", r"usdot"),
    ],
)
def test_each_cpu_gets_its_instruction(cpu, instruction):
    target = parse_target(f"llvm -mcpu={cpu}")
    EXAMPLE(sch := lw.Schedule(lw.ops.matmul_int8(6, 64, 32)), target)
    assembly = lw.build(sch, target).source("asm")
    assert re.search(instruction, assembly)
    assert "pmaddubsw" not in assembly


@pytest.mark.parametrize(
    ("sizes", "cpu"),
    [((1, 1, 1), "native"), ((13, 70, 19), "cascadelake"), ((7, 33, 8), "neoverse-n1"), (("m", "n", "k"), "haswell")],
    ids=str,
)
def test_the_example_multiplies_any_size_for_any_vector_width(sizes, cpu):
    EXAMPLE(sch := lw.Schedule(lw.ops.matmul_int8(*sizes)), parse_target(f"llvm -mcpu={cpu}"))
    kernel, random = lw.build(sch), np.random.default_rng(0)
    for m, n, k in [(7, 65, 9), (3, 2, 0)] if "m" in sizes else [sizes]:
        a, b = random.integers(0, 256, (m, k), np.uint8), random.integers(-128, 128, (k, n), np.int8)
        np.testing.assert_array_equal(kernel(a, b), a.astype(np.int32) @ b.astype(np.int32))


@pytest.mark.parametrize(
    ("element", "is_dot"),
    [("B[4 * i + {}]", True), ("B[i + {}]", False), ("B[4 * i + {} // 2]", False), ("B[4 * (12 - i) + {}]", False)],
    ids=["packed", "overlapping", "repeated", "backwards"],
)
def test_a_written_out_sum_is_a_dot_product_only_where_it_is_packed(element, is_dot):
    terms = " + ".join(f'T.Cast("int32", {element.format(k)}) * T.Cast("int32", A[4 * i + {k}])' for k in (2, 0, 3, 1))
    func = program("A[52]:uint8 B[52]:int8 C[13]", f"for i in T.vectorized(13):\n    C[i] = {terms} + i")
    random = np.random.default_rng(0)
    a, b = random.integers(0, 256, 52, np.uint8), random.integers(-128, 128, 52, np.int8)
    lw.interpret(func, a, b, expected := np.zeros(13, np.int32))
    np.testing.assert_array_equal(lw.build(func)(fenced(a, at_end=True), fenced(b, at_end=True)), expected)
    assert ("usdot" in lw.build(func, "llvm -mcpu=neoverse-v1").source("ll")) == is_dot


@pytest.mark.parametrize(
    ("first", "second", "zero_point", "instruction"),
    [
        ("uint8", "int8", "", "vpdpbusd"),
        ("int8", "uint8", "", "vpdpbusd"),
        ("int8", "int8", "", "vpdpwssd"),
        ("int16", "int16", "", "vpdpwssd"),
        ("uint8", "uint8", " - 128", "vpdpwssd"),
        ("uint16", "int8", "", None),
        ("int16", "int8", " - 128", None),
    ],
)
@pytest.mark.parametrize("guard", ["True", "A[k] != 5"])
def test_a_sum_that_is_vectorized_along_its_axis_is_a_dot_product(first, second, zero_point, instruction, guard):
    term = f'(T.Cast("int32", A[k]){zero_point}) * T.Cast("int32", B[k])'
    body = f"for k in range(n):\n  if {guard}:\n    C[0] = C[0] + {term}"
    func = program(f"A[n]:{first} B[n]:{second} C[1]", body)
    text = lw.build(func, "llvm -mcpu=znver4").source("ll")
    assert set(re.findall(r"vpdp[a-z]+", text)) == {instruction} - {None}
    kernel, random = lw.build(func), np.random.default_rng(0)
    for n in (1, 15, 31, 203):
        for a, b in itertools.product(operands(n, first, random), operands(n, second, random)):
            kernel(fenced(a, at_end=True), fenced(b, at_end=True), result := np.ones(1, np.int32))
            products = (a.astype(np.int64) + int(zero_point.replace(" ", "") or 0)) * b
            assert result[0] == (1 + products[(a != 5) | (guard == "True")].sum()).astype(np.int32)


#: What a byte dot-product instruction does, by how it widens its first factor.
EMULATION = """
define internal <4 x i32> @emulated(<4 x i32> %sum, <16 x i8> %a, <16 x i8> %b) {{
  %x = {widen} <16 x i8> %a to <16 x i32>
  %y = sext <16 x i8> %b to <16 x i32>
  %p = mul <16 x i32> %x, %y
  %p0 = shufflevector <16 x i32> %p, <16 x i32> poison, <4 x i32> <i32 0, i32 4, i32 8, i32 12>
  %p1 = shufflevector <16 x i32> %p, <16 x i32> poison, <4 x i32> <i32 1, i32 5, i32 9, i32 13>
  %p2 = shufflevector <16 x i32> %p, <16 x i32> poison, <4 x i32> <i32 2, i32 6, i32 10, i32 14>
  %p3 = shufflevector <16 x i32> %p, <16 x i32> poison, <4 x i32> <i32 3, i32 7, i32 11, i32 15>
  %s0 = add <4 x i32> %sum, %p0
  %s1 = add <4 x i32> %s0, %p1
  %s2 = add <4 x i32> %s1, %p2
  %s3 = add <4 x i32> %s2, %p3
  ret <4 x i32> %s3
}}
"""


@pytest.mark.parametrize(
    ("feature", "instruction", "widen"),
    [("dotprod", "neon.sdot", "sext"), ("i8mm", "neon.usdot", "zext"), ("avxvnni", "vpdpbusd", "zext")],
)
def test_the_code_around_another_cpus_instruction_is_exact(feature, instruction, widen, monkeypatch):
    emulated = []

    def emit_with_emulation(listing, target):
        definitions = emit.emit_definitions(listing, target)
        for symbol, text in definitions.items():
            text = re.sub(rf"declare .*{instruction}.*", EMULATION.format(widen=widen), text)
            emulated.extend([True] * ("@emulated" in text))
            definitions[symbol] = re.sub(rf"@llvm[\w.]*{instruction}[\w.]*", "@emulated", text)
        return definitions

    monkeypatch.setattr(emit, "DotWriter", lambda values, _: DotWriter(values, frozenset({feature})))
    monkeypatch.setattr(lower, "emit_definitions", emit_with_emulation)
    assert_exact("dot_8x4_u8i8i32", attrs.evolve(HOST, l3_bytes=len(feature)))  # A target of its own is not cached.
    assert emulated == [True]
