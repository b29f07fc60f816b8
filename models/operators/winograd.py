"""A 3 x 3 convolution in fewer multiplications, by Winograd's minimal filtering.

Each tile of the image and each filter is evaluated at a few points, the values are multiplied, and the tile of results
is interpolated from the products. All three steps are sums of products, so the scheduler needs no rule for them.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from loopwright.backends.runtime.signature import Array
from loopwright.ir.builders import te
from loopwright.models.operators.copies import pad
from loopwright.models.operators.declare import Kind, operator, view
from loopwright.models.operators.windows import Window
from loopwright.models.sizes import shape_of

TAPS = 3
#: The finite points for each side of a tile of results. Mixed signs and reciprocals keep the rounding errors low.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}
SIDES = tuple(_POINTS)


@functools.cache
def transforms(side: int) -> tuple[Array, Array, Array]:
    """The matrices for the image, the filter and the results, such that results = R @ ((F @ filter) * (I @ image))."""

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS[side], terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(side + TAPS - 1)).T
    scales = np.abs(interpolation).max(axis=1, keepdims=True)
    return interpolation / scales, evaluation(TAPS) * scales, evaluation(side).T


def transform_filters(weights: Array, side: int) -> Array:
    """[3, 3, channels, filters] becomes [points, points, channels, filters]."""
    matrix = transforms(side)[1]
    both = np.kron(matrix, matrix).astype(weights.dtype)
    result: Array = both @ weights.reshape(TAPS * TAPS, -1)
    return result.reshape(len(matrix), len(matrix), *weights.shape[2:])


@operator(Kind.PRODUCT)
def winograd(x: te.Tensor, filters: te.Tensor, inward: te.Tensor, outward: te.Tensor, *, window: Window) -> te.Tensor:
    """`x` is [batch, rows, columns, channels]. `inward` and `outward` transform the image and the results."""
    (batch, *lengths, channels), (side, points), count = shape_of(x), shape_of(outward), shape_of(filters)[-1]
    height, width = window.positions(lengths)
    down, across = (height + side - 1) // side, (width + side - 1) // side
    after = (window.after[0] + down * side - height, window.after[1] + across * side - width)
    image = pad(x, (0, *window.before, 0), (0, *after, 0))

    def total(shape: Any, terms: Any, term: Any, name: str) -> Any:
        k = te.reduce_axis((0, terms), "k")
        return te.compute(shape, lambda *at: te.sum(term(k, *at), axis=k), name)

    rows = total(
        (batch, down, points, image.shape[2], channels),
        points,
        lambda k, b, i, p, j, c: inward(p, k) * image(b, i * side + k, j, c),
        "rows_in",
    )
    tiles = total(
        (points, points, batch, down, across, channels),
        points,
        lambda k, p, q, b, i, j, c: inward(q, k) * rows(b, i, p, j * side + k, c),
        "columns_in",
    )
    products = total(
        (points, points, batch, down, across, count),
        channels,
        lambda k, p, q, b, i, j, f: tiles(p, q, b, i, j, k) * filters(p, q, k, f),
        "conv",
    )
    columns = total(
        (batch, down, points, across, side, count),
        points,
        lambda k, b, i, p, j, v, f: outward(v, k) * products(p, k, b, i, j, f),
        "columns_out",
    )
    results = total(
        (batch, down, side, across, side, count),
        points,
        lambda k, b, i, u, j, v, f: outward(u, k) * columns(b, i, k, j, v, f),
        "rows_out",
    )
    shape = (batch, height, width, count)
    return view(shape, lambda b, y, z, f: results(b, y // side, y % side, z // side, z % side, f), "untile")
