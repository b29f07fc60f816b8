"""Kernels to export, and a C program that calls them."""

import shutil
import subprocess

import numpy as np
import pytest

import loopwright as lw
from support.kernels import gather, program

needs_cc = pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")

CALLER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
#include "scale.h"
#include "take.h"

int main(void) {
    static float x[9000], y[9000];
    int32_t keys[2] = {3, 9000};
    for (int i = 0; i < 9000; i++) x[i] = i;
    int status = scale(x, 0.5f, -3, y, 9000);
    printf("%d %.3f %.3f\n", status, y[0], y[8999]);
    fflush(stdout);
#ifdef __aarch64__
    setenv("LOOPWRIGHT_NUM_THREADS", "1", 1);  /* qemu aborts if the child of a threaded process starts a thread. */
#endif
    if (fork() == 0) _exit(scale(x, 0.5f, -3, y, 9000) + 7);
    wait(&status);
    printf("%d\n", WEXITSTATUS(status));
    printf("%s\n", scale_error(scale(x, 1, 0, y, -1)));
    printf("%s\n", take_error(take(x, keys, y, 9000, 2)));
    return 0;
}
"""


def scale():
    body = """
        Z = T.alloc_buffer((n,), "float32")
        for i in T.parallel(n):
            Z[i] = T.sin(X[i]) * s + T.float32(k)
        for i in T.parallel(n):
            Y[i] = Z[n - 1 - i]
    """
    return program(["X: (n,), 'float32'", "s: T.float32", "k: T.int8", "Y: (n,), 'float32'"], body, sizes="n")


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True).stdout


def check_two_kernels(folder, suffix, target, compiler=("cc",), emulator=()):
    """Threads, the heap, a fork, math and both kinds of error, from C."""
    assert lw.build(scale(), target).export(folder / f"scale{suffix}") == folder / "scale.h"
    lw.build(gather("T.parallel"), target).export(str(folder / f"take{suffix}"))
    (folder / "caller.c").write_text(CALLER)
    files = ["caller.c", f"./scale{suffix}", f"./take{suffix}"]
    run(*compiler, "-Wall", "-Werror", "-Wl,--fatal-warnings", *files, "-lm", "-pthread", cwd=folder)
    values, child, bad_size, bad_key = run(*emulator, "./a.out", cwd=folder).splitlines()
    assert values == f"0 {np.sin(8999) / 2 - 3:.3f} -3.000"
    assert (child, bad_size) == ("7", "a size is negative or too large for its type")
    assert "X" in bad_key and "bounds" in bad_key
