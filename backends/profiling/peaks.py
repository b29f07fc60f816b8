"""What this machine can do at best, measured with small hand-written loops. Each figure is measured once a process."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from loopwright.backends.llvm.toolchain import compile_object
from loopwright.backends.profiling.timing import measure
from loopwright.backends.runtime.services import load_code
from loopwright.backends.targets.cpu import host_target
from loopwright.backends.targets.host import system_of, thread_count

_SECONDS = 0.05
#: Independent chains, enough to cover the latency of two multiply-add units.
_CHAINS = 12
_STEPS = 100_000
_READS_A_STEP = 4
_MIN_BYTES_A_TASK = 1 << 23
_MAX_BYTES = 1 << 29

#: `run(data, tasks)` makes, in each task, data[2] passes of data[0] steps over that task's share of the array data[1].
_LOOP = """
declare i32 @lw_parallel_for(ptr, ptr, i64)
{declarations}
define internal i32 @task(ptr %data, i64 %begin, i64 %end) #0 {{
entry:
  %steps = load i64, ptr %data
  %second = getelementptr i64, ptr %data, i64 1
  %base = load ptr, ptr %second
  %third = getelementptr i64, ptr %data, i64 2
  %passes = load i64, ptr %third
  %seed = load {vector}, ptr %base, align 1
  %seen = alloca {vector}
  %first = mul i64 %begin, %steps
  %last = mul i64 %end, %steps
  br label %start
start:
  %pass = phi i64 [0, %entry], [%passed, %finish]
{setup}
  br label %loop
loop:
  %k = phi i64 [%first, %start], [%next, %loop]
{phis}
{step}
  %next = add i64 %k, 1
  %more = icmp slt i64 %next, %last
  br i1 %more, label %loop, label %finish
finish:
{results}
  %passed = add i64 %pass, 1
  %again = icmp slt i64 %passed, %passes
  br i1 %again, label %start, label %done
done:
  ret i32 0
}}
define i32 @run(ptr %data, i64 %tasks) #0 {{
  %status = call i32 @lw_parallel_for(ptr @task, ptr %data, i64 %tasks)
  ret i32 %status
}}
attributes #0 = {{ {attributes} }}
"""
_READ = f"""
  %place{{i}} = getelementptr [{_READS_A_STEP} x {{vector}}], ptr %base, i64 %k, i64 {{i}}
  %read{{i}} = load volatile {{vector}}, ptr %place{{i}}
  %new{{i}} = xor {{vector}} %old{{i}}, %read{{i}}"""


@functools.cache
def _load_loop(vector: str, chains: int, step: str, declarations: str = "") -> tuple[Any, Callable[[int, int], int]]:
    """`step` makes %new{i} from %old{i}, for each chain i. The library must outlive the function."""

    def each(line: str) -> str:
        return "\n".join(line.format(i=chain, vector=vector) for chain in range(chains))

    text = _LOOP.format(
        vector=vector,
        declarations=declarations,
        setup=each("  %start{i} = load volatile {vector}, ptr %base, align 1"),
        phis=each("  %old{i} = phi {vector} [%start{i}, %start], [%new{i}, %loop]"),
        step=each(step),
        results=each("  store volatile {vector} %new{i}, ptr %seen"),
        attributes=host_target().function_attributes,
    )
    library = load_code(compile_object([text], host_target()), ["run"])
    return library, ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64)(library.addresses["run"])


def _best_seconds(run: Callable[[int, int], int], steps: int, passes: int, memory: Any, tasks: int) -> float:
    data = np.array([steps, memory.ctypes.data, passes], np.uint64)
    return measure(functools.partial(run, data.ctypes.data, tasks), _SECONDS).best


@functools.cache
def peak_flops(dtype: str = "float32", threads: int | None = None) -> float:
    """Float operations a second, with a multiply-add as two, on `threads` of the pool (default: all).

    Threads that have only just started may share a core, so it is at least what one does times the number of cores.
    """
    tasks = threads or thread_count()
    return max(_measure_flops(dtype, tasks), _measure_flops(dtype, 1) * min(tasks, system_of().physical_cores()))


def _measure_flops(dtype: str, tasks: int) -> float:
    element, bits = ("double", 64) if dtype == "float64" else ("float", 32)
    lanes = host_target().vector_bytes * 8 // bits
    vector, fused = f"<{lanes} x {element}>", f"@llvm.fmuladd.v{lanes}f{bits}"
    step = f"  %new{{i}} = call {vector} {fused}({vector} %old{{i}}, {vector} %seed, {vector} %seed)"
    _, run = _load_loop(vector, _CHAINS, step, f"declare {vector} {fused}({vector}, {vector}, {vector})")
    seconds = _best_seconds(run, _STEPS, 1, np.full(lanes, 0.5, f"float{bits}"), tasks)
    return 2 * lanes * _CHAINS * _STEPS * tasks / seconds


@functools.lru_cache(maxsize=64)
def peak_bandwidth(size: int, threads: int | None = None) -> float:
    """Bytes a second when `threads` (default: all) read an array of `size` bytes again and again.

    A small array stays in the caches, as a small kernel's arguments do.
    """
    width, tasks = host_target().vector_bytes, threads or thread_count()
    steps = max(min(size, _MAX_BYTES) // (tasks * _READS_A_STEP * width), 1)
    # Each task passes over its own share, several times if that is too quick to time.
    passes = max(_MIN_BYTES_A_TASK // (steps * _READS_A_STEP * width), 1)
    memory = np.ones((steps * tasks * _READS_A_STEP + 1) * width, np.uint8)
    aligned = memory[-memory.ctypes.data % width :]
    _, run = _load_loop(f"<{width // 8} x i64>", _READS_A_STEP, _READ)
    return steps * passes * tasks * _READS_A_STEP * width / _best_seconds(run, steps, passes, aligned, tasks)
