"""Exported AArch64 kernels, run under qemu by `make test-arm`. Debian has the tools in the packages qemu-user,
gcc-aarch64-linux-gnu and libc6-dev-arm64-cross."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.backends.verification.reference import Reference
from support.exporting import check_two_kernels, run
from support.suite import SMALL_PROGRAMS

COMPILER = "aarch64-linux-gnu-gcc"
#: For each of our targets, a CPU of qemu that has no more features than it must.
CPUS = {"cortex-a72": "cortex-a72", "neoverse-n1": "neoverse-n1", "neoverse-v1": "max"}


def formula(dtype, function):
    x = te.placeholder((101,), dtype, name="x")
    return te.create_prim_func([x, te.compute((101,), lambda i: function(x[i]), "y")])


def argmax():
    x, k = te.placeholder((7, 203), name="x"), te.reduce_axis((0, 203), "k")
    return te.create_prim_func([x, te.compute((7,), lambda i: te.argmax(x[i, k], axis=k), "y")])


PROGRAMS = SMALL_PROGRAMS | {
    "threads": lw.ops.matmul(130, 150, 170),
    "float16": lw.ops.matmul(9, 37, 21, dtype="float16"),
    "bfloat16": lw.ops.layernorm(5, 43, dtype="bfloat16"),
    "math": formula("float32", lambda x: te.tanh(x) + te.erf(x) * te.sin(9 * x) + te.log1p(x * x)),
    "rounding": formula("float64", lambda x: te.max(te.round(x * 2.5), te.floor(x))),
    "division": formula("int16", lambda x: x // 7 + x % 5),
    "argmax": argmax(),
}


def emulator(cpu):
    return "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", CPUS[cpu]


def caller(count):
    """A C program that maps the files 0, 1, ... and calls the kernel on them."""
    return f"""
    #include <fcntl.h>
    #include <sys/mman.h>
    #include <unistd.h>
    #include "kernel.h"
    static void *map(const char *name) {{
        int file = open(name, O_RDWR);
        return mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    }}
    int main(void) {{ return kernel({", ".join(f'map("{number}")' for number in range(count))}); }}
    """


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_automatic_schedule_gives_the_references_result(tmp_path, name, cpu):
    func, target, calls = PROGRAMS[name], f"llvm -mcpu={cpu}", []
    lw.build(lw.auto_schedule(func, target), target).export(tmp_path / "kernel.o")
    (tmp_path / "caller.c").write_text(caller(len(func.params)))
    run(COMPILER, "caller.c", "kernel.o", "-lm", "-pthread", cwd=tmp_path)

    def call(*arrays):
        for number, array in enumerate(arrays):
            (tmp_path / str(number)).write_bytes(array.tobytes())
        calls.append(run(*emulator(cpu), "./a.out", cwd=tmp_path))
        for number, array in enumerate(arrays):
            array[...] = np.fromfile(tmp_path / str(number), array.dtype).reshape(array.shape)

    assert Reference(func, None, sizes={}).find_mismatch(call) is None
    assert calls


@pytest.mark.parametrize("system", ["", "portable"])
@pytest.mark.parametrize("suffix", [".o", ".so"])
def test_the_runtime(tmp_path, monkeypatch, suffix, system):
    monkeypatch.setenv("LOOPWRIGHT_SYSTEM", system)
    check_two_kernels(tmp_path, suffix, "llvm -mcpu=neoverse-n1", [COMPILER], emulator("neoverse-n1"))
