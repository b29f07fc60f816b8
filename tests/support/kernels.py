"""Small programs and odd arrays for the tests of calling kernels."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw


def program(parameters, body, sizes="n m", size_type="int32"):
    """A function whose buffers are given as `name: (shape), dtype[, strides=...]`, and scalars as `name: T.type`."""
    heads, lines = [], []
    for parameter in parameters:
        name, _, rest = parameter.partition(": ")
        heads.append(parameter if rest.startswith("T.") else f"{name}_handle: T.handle")
        if not rest.startswith("T."):
            lines.append(f"{name} = T.match_buffer({name}_handle, {rest})")
    lines = [*(f"{size} = T.{size_type}()" for size in sizes.split()), *lines, textwrap.dedent(body).strip("\n")]
    return lw.parse(f"@T.prim_func\ndef main({', '.join(heads)}):\n" + textwrap.indent("\n".join(lines), "    "))


def subtract(dtype="float32", loop="range"):
    """C = A - B, on matrices of any size."""
    return program(
        [f"{name}: (n, m), '{dtype}'" for name in "ABC"],
        f"for i in {loop}(n):\n    for j in range(m):\n        C[i, j] = A[i, j] - B[i, j]",
    )


def gather(loop="range"):
    """Y = X[K], whose subscripts need a check at run time."""
    parameters = ["X: (n,), 'float32'", "K: (m,), 'int32'", "Y: (m,), 'float32'"]
    return program(parameters, f"for i in {loop}(m):\n    Y[i] = X[K[i]]")


def numbers(shape, dtype="float32", seed=0):
    """Small whole numbers, so that sums are exact in any order."""
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(dtype)


def _placed(array, memory):
    memory[...] = array
    return memory


def _misaligned(array):
    return _placed(array, np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, np.uint8), offset=1))


def _sliced(array):
    return _placed(array, np.zeros([2 * n + 1 for n in array.shape], array.dtype)[(slice(1, None, 2),) * array.ndim])


def _rotated(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, -1, 0)), 0, -1)


#: Each gives a writable array with the same values, laid out in its own way.
LAYOUTS = {
    "contiguous": np.array,
    "fortran": lambda array: np.array(array, order="F"),
    "rotated": lambda array: _rotated(np.array(array)),
    "sliced": _sliced,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "misaligned": _misaligned,
    "swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "field": lambda array: _placed(array, np.zeros(array.shape, [("tag", "u1"), ("value", array.dtype)])["value"]),
}


def run_python(code, **options):
    """What a fresh interpreter prints for `code`, with this module's names at hand."""
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})\nfrom support.kernels import *\n"
    command = [sys.executable, "-P", "-c", prelude + textwrap.dedent(code)]
    outcome = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)
    assert outcome.returncode == 0, outcome.stderr
    return outcome.stdout.strip()


needs_linux = pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs Linux")
needs_dlpack_1 = pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy has no DLPack 1")
