"""Compare a kernel with the interpreter, on arrays that lie against unreadable pages."""

import ctypes
import mmap
import textwrap

import numpy as np

import loopwright as lw
from loopwright.backends.codegen import generate
from loopwright.backends.targets.parser import parse_target


def program(signature, body):
    """A function from its parameter list and its body."""
    return lw.parse(f"@T.prim_func\ndef main({signature}):\n{textwrap.indent(textwrap.dedent(body), '    ')}")


def generated(x, target="llvm -mcpu=haswell"):
    """The generated code, for one fixed CPU so that its shape is the same on every machine."""
    return generate(x.mod["main"] if isinstance(x, lw.Schedule) else x, parse_target(target))[0]


def fenced(array, at_end):
    """A copy whose last byte, or whose first, is next to a page that faults."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    raw = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(raw.ctypes.data + offset), ctypes.c_size_t(page), 0) == 0
    start = page + size - array.nbytes if at_end else page
    copy = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def freezing(kernel):
    """A call on all the arguments, which freezes the constant ones first."""

    def call(*arrays):
        others = {param.name: array for param, array in zip(kernel.func.params, arrays, strict=True)}
        kernel.freeze(**{param.name: others.pop(param.name) for param in kernel.func.constants})(*others.values())

    return call


def small_numbers(shape, dtype="float32", seed=0):
    """Whole numbers so small that float sums of their products are exact, in any order."""
    return np.random.default_rng(seed).integers(0 if dtype.startswith(("uint", "bool")) else -3, 4, shape).astype(dtype)


def arguments_for(func, **sizes):
    """Small numbers for each array. A symbolic extent must be one of `sizes`."""
    shapes = [[sizes[e.name] if hasattr(e, "name") else int(e) for e in param.shape] for param in func.params]
    return [
        small_numbers(shape, p.dtype, seed) for seed, (p, shape) in enumerate(zip(func.params, shapes, strict=True))
    ]


def comparable(value):
    """The tests of NumPy 2.0 take a NaN of bfloat16 to differ from itself."""
    return value.astype("float32") if np.asarray(value).dtype.name == "bfloat16" else value


def assert_matches_interpreter(func, *arguments, kernel=None):
    """Run both on copies of `arguments`, or of small numbers, and compare every array exactly."""
    arguments = arguments or arguments_for(func)
    kernel = kernel or lw.build(func)
    expected = [each.copy() if isinstance(each, np.ndarray) else each for each in arguments]
    lw.interpret(func, *expected)
    for at_end in (True, False):
        actual = [fenced(each, at_end) if isinstance(each, np.ndarray) else each for each in arguments]
        kernel(*actual)
        for param, got, wanted in zip(func.params, actual, expected, strict=True):
            np.testing.assert_array_equal(comparable(got), comparable(wanted), err_msg=param.name)
