"""The portable system, objects for macOS and for musl, and the message on Windows."""

import os
import re
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.backends.profiling.report import count_spills
from support.exporting import check_two_kernels, needs_cc, run, scale
from support.kernels import run_python
from support.suite import SMALL_PROGRAMS

#: Of C and POSIX, and so in macOS's libSystem and in musl. The last line has what LLVM calls on Apple's systems alone.
STANDARD = """
    atol dladdr dlopen free getenv memcpy memmove memset posix_memalign sched_yield sysconf timespec_get
    fmod fmodf sin sinf cos cosf tan tanf
    pthread_atfork pthread_attr_destroy pthread_attr_init pthread_attr_setstacksize pthread_cond_broadcast
    pthread_cond_init pthread_cond_wait pthread_create pthread_mutex_init pthread_mutex_lock pthread_mutex_unlock
    pthread_self
    bzero __sincos_stret __sincosf_stret __chkstk_darwin
"""
MATH = "exp log sin cos tan tanh erf sqrt floor ceil trunc round"


def all_math(dtype):
    x = te.placeholder((37,), dtype, name="x")
    total = te.compute((37,), lambda i: sum((getattr(te, f)(x[i]) for f in MATH.split()), te.fmod(x[i], 0.3)), "y")
    return te.create_prim_func([x, total])


def undefined_symbols(code):
    """Those of a 64-bit Mach-O object for arm64."""
    magic, processor, _, _, commands = struct.unpack_from("<5I", code)
    assert (magic, processor) == (0xFEEDFACF, 0x0100000C)
    place = 32
    for _ in range(commands):
        kind, size, table, count, names = struct.unpack_from("<5I", code, place)
        if kind == 2:
            entries = struct.iter_unpack("<IBBHQ", code[table : table + 16 * count])
            return {code[names + at :].partition(b"\0")[0].decode() for at, flags, *_ in entries if not flags & 0xE}
        place += size
    raise AssertionError("no table of symbols")


def test_objects_for_macos_name_only_what_it_has(tmp_path):
    target, named = "llvm -mtriple=arm64-apple-darwin", set()
    scheduled = [lw.auto_schedule(SMALL_PROGRAMS[name], target) for name in ("conv2d", "matmul_int8", "softmax")]
    for program in (scale(), *scheduled, *map(all_math, ("float16", "bfloat16", "float32", "float64"))):
        lw.build(program, target).export(tmp_path / "kernel.o")
        named |= undefined_symbols((tmp_path / "kernel.o").read_bytes())
    assert {"_pthread_create", "_sysconf", "_fmodf"} <= named <= {f"_{name}" for name in STANDARD.split()}


def test_spills_are_counted_in_apples_assembly_too():
    assembly = """
; %bb.0:
    stp d15, d14, [sp, #-64]!  ; 16-byte Folded Spill
LBB0_1:                        ; %loop
                               ; =>This Inner Loop Header: Depth=1
    str q0, [sp, #16]          ; 16-byte Spill
; %bb.2:                       ;   in Loop: Header=BB0_1 Depth=1
    str q1, [sp, #32]          ; 16-byte Spill
; %bb.3:
    str q2, [sp, #48]          ; 16-byte Spill
"""
    assert count_spills(assembly) == (4, 2)


def test_the_portable_system_runs_parallel_loops_without_linux():
    code = """
        import os, sys
        from loopwright.backends.runtime import services

        vars(os).pop("sched_getaffinity", None)
        opened = []
        sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
        a = np.ones((200, 200), "float32")
        kernel = lw.build(lw.auto_schedule(lw.ops.matmul(200, 200, 200)))
        assert (kernel(a, a) == 200).all() and kernel.report(seconds=0).nests
        assert not [path for path in opened if path.startswith(("/proc", "/sys"))]
        print(services._pool_and_heap_text(kernel.target, True))
    """
    text = run_python(code, env=os.environ | {"LOOPWRIGHT_SYSTEM": "portable"})
    declared = set(re.findall(r"^declare \w+ @(\w+)\(", text, re.MULTILINE))
    assert {"pthread_create"} <= declared <= set(STANDARD.split())


@needs_cc
@pytest.mark.parametrize("suffix", [".o", ".so"])
def test_the_portable_system_exports(tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("LOOPWRIGHT_SYSTEM", "portable")
    check_two_kernels(tmp_path, suffix, "llvm")
    assert b"sched_getaffinity" not in (tmp_path / f"scale{suffix}").read_bytes()


@needs_cc
@pytest.mark.parametrize("system", ["", "portable"])
def test_a_library_stays_mapped_while_its_workers_sleep_in_it(tmp_path, monkeypatch, system):
    monkeypatch.setenv("LOOPWRIGHT_SYSTEM", system)
    lw.build(scale()).export(path := tmp_path / "scale.so")
    code = f"""
        import _ctypes, ctypes, os
        library, x = ctypes.CDLL("{path}"), np.zeros((2, 9000), "float32")
        first, second = (ctypes.c_void_p(row.ctypes.data) for row in x)
        assert library.scale(first, ctypes.c_float(1), 0, second, ctypes.c_int64(9000)) == 0
        _ctypes.dlclose(library._handle)
        print(bool(ctypes.CDLL("{path}", os.RTLD_NOLOAD)))
    """
    assert run_python(code) == "True"


def test_plain_x86_64_rounds_without_roundeven(tmp_path):
    lw.build(all_math("float32"), "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64").export(tmp_path / "kernel.o")
    code = (tmp_path / "kernel.o").read_bytes()
    assert b"rintf" in code and b"roundeven" not in code


@pytest.mark.skipif(shutil.which("musl-gcc") is None, reason="needs musl-gcc")
def test_a_program_with_musl_runs_exported_kernels(tmp_path):
    check_two_kernels(tmp_path, ".o", "llvm -mcpu=generic", ("musl-gcc", "-static"))
    for dtype in ("float16", "float32", "float64"):
        lw.build(all_math(dtype), "llvm -mcpu=generic").export(tmp_path / f"{dtype}.o")
    (tmp_path / "math.c").write_text(
        '#include <stdio.h>\n#include "float32.h"\n'
        'int main(void) { float x[37] = {2.5}, y[37]; float32(x, y); printf("%f", y[0]); }'
    )
    run("musl-gcc", "-static", "math.c", "float16.o", "float32.o", "float64.o", cwd=tmp_path)
    expected = np.zeros(37, "float32")
    lw.interpret(all_math("float32"), np.full(37, 2.5, "float32"), expected)
    assert float(run("./a.out", cwd=tmp_path)) == pytest.approx(expected[0], rel=1e-5)  # 13 terms of 4 ULP each.


def test_windows_is_pointed_to_wsl():
    command = [sys.executable, "-c", "import sys; sys.platform = 'win32'; import loopwright"]
    assert "inside WSL" in subprocess.run(command, capture_output=True, text=True, check=False).stderr.splitlines()[-1]
