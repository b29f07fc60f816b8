"""Transposed convolutions, resizing, scans, einsum and look-ups, against NumPy."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.models import ModelError
from loopwright.models import operators as ops
from support.models import assert_close, model_of, normal, run


def test_a_grouped_transposed_convolution():
    x, w, full = normal(1, 4, 5), normal(4, 3, 3), np.zeros((1, 6, 14))
    for channel, pixel, tap in np.ndindex(4, 5, 3):
        full[0, channel // 2 * 3 :][:3, 2 * pixel + 2 * tap] += x[0, channel, pixel] * w[channel, :, tap]
    options = {"strides": 2, "dilations": 2, "padding": 5, "padding_after": 0, "output_padding": 1, "groups": 2}
    assert_close(run(lambda _, x, w: ops.conv_transpose(x, w, **options), x, w), full[..., 5:])


def test_resizing_keeps_the_channels_last():
    def function(builder, x):
        w = builder.constant(normal(4, 4, 1, 1))
        return ops.conv(ops.resize(ops.conv(x, w), (1, 4, 6, 10), mode="linear"), w)

    nodes = model_of(function, x=(1, 4, 3, 5)).graph.nodes
    assert [node.results[0].shape for node in nodes if "grid" in node.attributes] == [(1, 3, 10, 4), (1, 6, 10, 4)]


def test_einsum():
    a, b, c = normal(2, 3, 3), normal(1, 3, 4), normal(4)
    cases = [("bii->b", a), ("...ij,...jk", a, b), ("bij,ajk,k->jb", a, b, c), ("k,l", c, c), ("kji", a)]
    place = {id(a): 0, id(b): 1, id(c): 2}
    found = run(lambda _, *x: [ops.einsum(text, *(x[place[id(k)]] for k in own)) for text, *own in cases], a, b, c)
    assert_close(found, [np.einsum(*case) for case in cases])


def test_scans_flips_and_look_ups_in_an_ordinary_program():
    x, at = te.placeholder((te.var("n"), 4), name="x"), te.placeholder((3,), "int64", "at")
    results = [ops.cumsum(x, 0), ops.cumprod(x, 1), ops.triangle(ops.flip(x, 0), 1), ops.gather_points(x, at, at)]
    a, i = normal(5, 4), np.array([0, -1, 2])
    found = lw.build(te.create_prim_func([x, at, *results]))(a, i)
    assert_close(found, [a.cumsum(0), a.cumprod(1), np.triu(a[::-1], 1), a[i, i]])


def test_top_k_with_ties_and_nan():
    x = np.float32([1, np.nan, 3, 1, 3, -np.inf])
    high, low = run(lambda _, x: (ops.top_k(x, 4)[1], ops.top_k(x, 6, largest=False)[1]), x)
    assert (high.tolist(), low.tolist()) == ([1, 2, 4, 0], [5, 0, 3, 2, 4, 1])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: ops.resize(x, (4, 4), mode="area"), "not 'area'"),
        (lambda x: ops.resize(ops.cast(x, "int32"), (4, 4), mode="linear"), "needs floats"),
        (lambda x: ops.einsum("ijk", x), "does not fit"),
        (lambda x: ops.einsum("ii", x), "must be equal"),
        (lambda x: ops.gather_points(x, x), "must be integers"),
    ],
)
def test_refusals(function, cause):
    with pytest.raises(ModelError, match=cause):
        model_of(lambda _, x: function(x), x=(2, 3))
