"""Small models that are written straight with the operators."""

import numpy as np

import loopwright as lw
from loopwright.models import Model


def model_of(function, **inputs):
    """The model of `function`, which takes the builder and then the inputs. Each is a shape, or a shape and a type."""

    def importer(builder):
        tensors = []
        for name, given in inputs.items():
            shape, dtype = given if given and isinstance(given[0], tuple) else (given, "float32")
            extents = [builder.sizes.size(each) if isinstance(each, str) else each for each in shape]
            tensors.append(builder.input(name, extents, dtype))
        results = function(builder, *tensors)
        return {f"out{n}": each for n, each in enumerate(results if isinstance(results, tuple | list) else [results])}

    return Model(importer)


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_close(found, expected, tolerance=2e-5):
    """Relative to the largest element, since float32 sums run in another order than the reference's."""
    found, expected = (each if isinstance(each, tuple | list) else [each] for each in (found, expected))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max(initial=0))


def run(function, *arrays):
    """The results of `function` on the arrays, as a model of their shapes."""
    inputs = {f"in{n}": (array.shape, array.dtype.name) for n, array in enumerate(arrays)}
    return lw.build(model_of(function, **inputs))(*arrays)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def windows(x, extents, strides, before, after, dilations, fill=0):
    """[batch, channels, positions..., offsets...] of an image."""
    padded = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=fill)
    spans = [(extent - 1) * gap + 1 for extent, gap in zip(extents, dilations, strict=True)]
    views = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, x.ndim)))
    return views[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]


def convolve(x, weights, strides=(1, 1), before=(1, 1), after=(1, 1), dilations=(1, 1), groups=1):
    patches = windows(x.astype("float64"), weights.shape[2:], strides, before, after, dilations)
    rank, pairs = x.ndim - 2, zip(np.split(patches, groups, 1), np.split(weights, groups), strict=True)
    parts = [np.tensordot(a, w, ([1, *range(-rank, 0)], [1, *range(-rank, 0)])) for a, w in pairs]
    return np.moveaxis(np.concatenate(parts, -1), -1, 1)
