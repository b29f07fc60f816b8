"""A symbolic batch is often 1, so lanes, tiles and threads come from the other axes."""

import functools
import itertools

import attrs
import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.profiling.facts import inspect_nests
from support.compiled import arguments_for
from support.scheduling import program, stage

TARGETS = [attrs.evolve(lw.parse_target(f"llvm -mcpu={cpu}"), cores=4) for cpu in ("znver3", "skylake-avx512")]


def channels_first(n, c, h, w, f):
    rows, columns = (size + 2 if isinstance(size, int) else f"{size}+2" for size in (h, w))
    return program(
        f"y[{n}, {f}, {h}, {w}]:float32 k[{f}, {c}, 3, 3]:float32 x[{n}, {c}, {rows}, {columns}]:float32",
        f"for b, o, i, j, q, r, s in T.grid({n}, {f}, {h}, {w}, {c}, 3, 3):\n"
        "    y[b, o, i, j] += x[b, q, i + r, j + s] * k[o, q, r, s]",
    )


def channels_last(n, c, h, w, f):
    return lw.ops.conv2d(n, h, w, c, f)


def linear(b, t, k, f):
    return lw.ops.einsum("btk,kf->btf", (b, t, k), (k, f))


def two_layers(b, t):
    return program(
        f"x[{b}, {t}, 256]:float32 u[1024, 256]:float32 v[256, 1024]:float32 y[{b}, {t}, 256]:float32",
        f'h = T.alloc_buffer(({b}, {t}, 1024), "float32")\n'
        + "".join(
            stage(out, f"b={b} t={t} j={n} k={k}", f"{out}[vb, vt, vj] += {a}[vb, vt, vk] * {w}[vj, vk]",
                  kinds="SSSR", init=f"{out}[vb, vt, vj] = 0.0")
            for out, a, w, n, k in (("h", "x", "u", 1024, 256), ("y", "h", "v", 256, 1024))
        ),
    )  # fmt: skip


@functools.cache
def scheduled(make, sizes, target):
    return lw.auto_schedule(make(*sizes), target).mod["main"]


def cycles(func, target, sizes):
    return sum(nest.cycles for nest in inspect_nests(func, target, sizes))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("make", [channels_first, channels_last])
@pytest.mark.parametrize("filters", [32, 64])
def test_one_image_costs_about_what_it_does_at_fixed_sizes(make, filters, target):
    sizes = {"n": 1, "c": 32, "h": 56, "w": 56, "f": filters}
    fixed = cycles(scheduled(make, tuple(sizes.values()), target), target, {})
    assert cycles(scheduled(make, tuple(sizes), target), target, sizes) < 3 * fixed


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("sizes", [{"b": 1, "t": 512}, {"b": 512, "t": 1}])
def test_threads_share_one_long_sequence_and_many_single_tokens(sizes, target):
    facts = inspect_nests(scheduled(linear, ("b", "t", 256, 64), target), target, sizes)
    fixed = cycles(scheduled(linear, (*sizes.values(), 256, 64), target), target, {})
    assert max(facts, key=lambda nest: nest.cycles).tasks >= target.cores
    assert sum(nest.cycles for nest in facts) < 1.5 * fixed


@pytest.mark.parametrize("target", TARGETS)
def test_layers_are_not_grouped_into_one_task_for_each_sample(target):
    facts = inspect_nests(scheduled(two_layers, ("b", "t"), target), target, {"b": 1, "t": 512})
    assert max(facts, key=lambda nest: nest.cycles).tasks >= target.cores


def test_every_version_of_a_linear_layer_is_right():
    kernel, rng = lw.build(lw.auto_schedule(linear(*"btkf"))), np.random.default_rng(0)
    for b, t, k, f in itertools.product((0, 1, 9), (1, 2, 31), (1, 17, 4000), (1, 20, 130)):
        x, w = (rng.integers(-2, 3, shape).astype("float32") for shape in ((b, t, k), (k, f)))
        np.testing.assert_array_equal(kernel(x, w), x @ w)


@pytest.mark.parametrize("make", [channels_first, channels_last])
def test_every_version_of_a_convolution_is_right(make):
    kernel = lw.build(lw.auto_schedule(make(*"nchwf")))
    plain = lw.build(make(*"nchwf"))
    for n, h, w, f in itertools.product((1, 3), (1, 5), (2, 75), (1, 5, 70)):
        got, expected = (arguments_for(make(n, 3, h, w, f)) for _ in range(2))
        kernel(*got)
        plain(*expected)
        for ours, theirs in zip(got, expected, strict=True):
            np.testing.assert_array_equal(ours, theirs)
