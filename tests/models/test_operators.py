"""The operators against NumPy, in models and in plain `te` programs."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.models import ModelError
from loopwright.models import operators as ops
from support.models import assert_close, convolve, model_of, normal, run, softmax, windows


def test_operators_make_an_ordinary_program():
    x, w = te.placeholder((te.var("n"), 6), name="x"), te.placeholder((4, 6), name="w")
    func = te.create_prim_func([x, w, ops.softmax(ops.linear(ops.layer_norm(x), w))])
    a, b = normal(5, 6), normal(4, 6)
    centred = a - a.mean(1, keepdims=True)
    assert_close(lw.build(func)(a, b), softmax(centred / np.sqrt(a.var(1, keepdims=True) + 1e-5) @ b.T))


def test_views_and_copies():
    x, at = normal(3, 4, 5), np.array([[0, -1], [2, 1]])

    def function(_, x, at):
        pads = [ops.pad(x, (0, 2, 6), (1, 0, 7), mode) for mode in ("constant", "edge", "reflect", "wrap")]
        turned = ops.reshape(ops.transpose(x, (2, 0, 1)), (-1, 6))
        parts = ops.concat([x, ops.narrow(x, 1, 3, 2, -2), x], 1)
        return *pads, turned, parts, ops.take(x, at, 1), ops.tile(x, (2, 1, 3)), ops.pad(x, (-1, 0, 1), (0, -2, 0))

    pads = [np.pad(x, [(0, 1), (2, 0), (6, 7)], mode) for mode in ("constant", "edge", "reflect", "wrap")]
    others = x.transpose(2, 0, 1).reshape(-1, 6), np.concatenate([x, x[:, 3::-2], x], 1), np.take(x, at, 1)
    cropped = np.pad(x[1:, :2], [(0, 0), (0, 0), (1, 0)])
    assert_close(run(function, x, at), [*pads, *others, np.tile(x, (2, 1, 3)), cropped], 0)


@pytest.mark.parametrize("shapes", [((5,), (5,)), ((2, 1, 3, 5), (4, 5, 2)), ((5,), (2, 5, 3)), ((3, 0), (0, 2))])
def test_matmul(shapes):
    a, b = (normal(*shape, seed=n) for n, shape in enumerate(shapes))
    assert_close(run(lambda _, a, b: ops.matmul(a, b), a, b), np.asarray(a @ b))


def test_16_bit_floats_are_summed_in_float32():
    ones = np.ones((1, 5000), "float16")
    found = run(lambda _, x: (ops.linear(x, x), ops.reduce(x, "sum"), ops.softmax(x)), ones)
    assert [each.ravel()[0] for each in found] == [5000, 5000, np.float16(1 / 5000)]


def test_layer_norm_of_rows_with_a_large_mean():
    x = normal(3, 64) + np.float32(1e3)
    exact = x.astype("float64")
    expected = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-5)
    assert_close(run(lambda _, x: ops.layer_norm(x), x), expected, 1e-3)  # The mean rounds to 6e-5 or so.


def test_grouped_causal_attention_with_a_cache_and_a_query_that_sees_nothing():
    q, k, v, mask = normal(1, 4, 3, 8), normal(1, 2, 5, 8), normal(1, 2, 5, 8, seed=1), np.ones((3, 5), bool)
    mask[0], mask[2, 1] = False, False
    found = run(lambda _, q, k, v, mask: ops.attention(q, k, v, mask, causal_offset=2), q, k, v, mask)
    scores = np.where(np.tril(mask, 2), q @ k.repeat(2, 1).mT / np.sqrt(8), -np.inf)[:, :, 1:]
    assert_close(found[:, :, 1:], softmax(scores) @ v.repeat(2, 1))
    assert not found[:, :, 0].any()


def test_rotary_embeddings():
    x, angles = normal(2, 3, 8), normal(3, 4)
    halves, pairs = run(
        lambda _, x, a: [ops.rotary(x, ops.cos(a), ops.sin(a), is_interleaved=each) for each in (False, True)],
        x,
        angles,
    )
    turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)
    assert_close(halves, np.concatenate([turned.real, turned.imag], -1))
    assert_close(pairs, (x.view("complex64") * np.exp(1j * angles)).view("float32"))


@pytest.mark.parametrize(
    ("image", "filters", "strides", "before", "after", "dilations", "groups"),
    [
        ((2, 6, 9, 8), (4, 3, 3, 2), (2, 1), (1, 0), (2, 1), (1, 2), 2),
        ((1, 5, 7, 7), (5, 1, 3, 3), (1, 1), (1, 1), (1, 1), (1, 1), 5),
        ((1, 3, 11), (6, 1, 1), (3,), (0,), (0,), (1,), 3),
        ((1, 2, 4, 5, 4), (3, 2, 2, 3, 1), (1, 2, 1), (0, 1, 0), (1, 1, 0), (1, 1, 1), 1),
    ],
    ids=["grouped", "depthwise", "no-terms", "volume"],
)
def test_convolution(image, filters, strides, before, after, dilations, groups):
    x, w = normal(*image), normal(*filters)
    options = {"strides": strides, "padding": before, "padding_after": after, "dilations": dilations, "groups": groups}
    found = run(lambda graph, x: ops.conv(x, graph.constant(w), **options), x)
    assert_close(found, convolve(x, w, strides, before, after, dilations, groups))


def test_pooling_that_rounds_up():
    x, options = normal(1, 3, 6, 7), {"strides": 2, "padding": 1, "rounds_up": True}

    def function(_, x):
        averages = [ops.average_pool(x, (3, 3), counts_padding=each, **options) for each in (False, True)]
        return ops.max_pool(x, (3, 3), **options), *averages

    def patches(image, before, after):
        return windows(image, (3, 3), (2, 2), before, after, (1, 1), np.nan)

    plain, padded = patches(x, (1, 1), (2, 1)), patches(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (0, 0), (1, 0))
    assert_close(run(function, x), [np.nanmax(plain, (4, 5)), np.nanmean(plain, (4, 5)), np.nanmean(padded, (4, 5))])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: ops.add(x, ops.transpose(x, (1, 0))), r"shapes \(2, 3\) and \(3, 2\) do not broadcast"),
        (lambda x: ops.add(x, ops.cast(x, "int32")), "one type, not float32 and int32"),
        (lambda x: ops.matmul(x, x), "cannot be multiplied"),
        (lambda x: ops.reshape(x, (4, -1)), "cannot be reshaped"),
        (lambda x: ops.narrow(x, 1, 2, 2), "not all on an axis of extent 3"),
        (lambda x: ops.reduce(x, "sum", 2), "has no axis 2"),
        (lambda x: ops.take(x, x), "indices must be integers"),
    ],
)
def test_operands_that_do_not_fit_are_refused(function, cause):
    with pytest.raises(ModelError, match=cause):
        model_of(lambda _, x: function(x), x=(2, 3))
