"""Ready programs. A size is a count, the name of a symbolic size such as "n", or a `te.var`.

The last parameter of each is its output. The names of their blocks and loops are stable, since traces refer to them.
Those that sum 16-bit floats do so in float32, and round once.
"""

from __future__ import annotations

from typing import Any

from loopwright.ir.builders import te
from loopwright.ir.builders.accumulation import compute_as, narrowed, sum_of_products, widened, widened_once
from loopwright.ir.builders.einsum import einsum
from loopwright.ir.builders.sizes import Size, resolve_sizes, simplified
from loopwright.ir.builders.tensors import Tensor
from loopwright.ir.builders.values import Value, type_name, unwrap
from loopwright.ir.dtypes import computed_in, is_float
from loopwright.ir.errors import ArgumentError
from loopwright.ir.stmt import PrimFunc

__all__ = [
    "batch_matmul", "blur", "conv2d", "dense_relu", "depthwise", "einsum", "gemv", "layernorm", "matmul",
    "matmul_int8", "norm", "softmax", "transpose_add",
]  # fmt: skip


def _matmul(m: Any, n: Any, k: Any, left: Any, right: Any, result: Any) -> PrimFunc:
    m, n, k = resolve_sizes(m, n, k)
    a, b, r = te.placeholder((m, k), left, "A"), te.placeholder((k, n), right, "B"), te.reduce_axis((0, k), "k")
    x, y, wide = widened_once(a), widened_once(b), computed_in(dtype := type_name(result))
    c = compute_as(dtype, (m, n), lambda i, j: sum_of_products([x[i, r].astype(wide), y[r, j].astype(wide)], r), "C")
    return te.create_prim_func([a, b, c])


def matmul(m: Size, n: Size, k: Size, dtype: Any = "float32") -> PrimFunc:
    """C[m, n] = A[m, k] @ B[k, n]. Block "C", with loops i, j, k."""
    return _matmul(m, n, k, dtype, dtype, dtype)


def matmul_int8(m: Size, n: Size, k: Size) -> PrimFunc:
    """`matmul` of a uint8 A and an int8 B, into int32."""
    return _matmul(m, n, k, "uint8", "int8", "int32")


def batch_matmul(batch: Size, m: Size, n: Size, k: Size, dtype: Any = "float32") -> PrimFunc:
    """S[batch, m, n] = Q[batch, m, k] @ K[batch, n, k] transposed. Block "S"."""
    batch, m, n, k = resolve_sizes(batch, m, n, k)
    queries, keys = te.placeholder((batch, m, k), dtype, "Q"), te.placeholder((batch, n, k), dtype, "K")
    x, y, r = widened_once(queries), widened_once(keys), te.reduce_axis((0, k), "k")
    scores = compute_as(keys.dtype, (batch, m, n), lambda b, i, j: sum_of_products([x[b, i, r], y[b, j, r]], r), "S")
    return te.create_prim_func([queries, keys, scores])


def gemv(rows: Size, cols: Size, dtype: Any = "float32") -> PrimFunc:
    """y[rows] = A[rows, cols] @ x[cols]. Block "y"."""
    rows, cols = resolve_sizes(rows, cols)
    a, x, k = (
        te.placeholder((rows, cols), dtype, "A"),
        te.placeholder((cols,), dtype, "x"),
        te.reduce_axis((0, cols), "k"),
    )
    y = compute_as(a.dtype, (rows,), lambda i: sum_of_products([a[i, k], x[k]], k), "y")
    return te.create_prim_func([a, x, y])


def dense_relu(m: Size, n: Size, k: Size, dtype: Any = "float32") -> PrimFunc:
    """max(X[m, k] @ W[n, k] transposed + bias[n], 0). Blocks "dense", "add" and "relu"."""
    m, n, k = resolve_sizes(m, n, k)
    x, w = te.placeholder((m, k), dtype, "X"), te.placeholder((n, k), dtype, "W")
    bias, r = te.placeholder((n,), dtype, "bias"), te.reduce_axis((0, k), "k")
    rows, weights = widened_once(x), widened_once(w)
    dense = te.compute((m, n), lambda i, j: sum_of_products([rows[i, r], weights[j, r]], r), "dense")
    add = te.compute((m, n), lambda i, j: dense[i, j] + bias[j], "add")
    relu = te.compute((m, n), lambda i, j: narrowed(te.max(add[i, j], 0), x.dtype), "relu")
    return te.create_prim_func([x, w, bias, relu])


class _Window:
    """A square window that slides over a zero-padded NHWC image."""

    def __init__(self, image: Tensor, kernel: int, stride: int, padding: int | None) -> None:
        padding = kernel // 2 if padding is None and isinstance(kernel, int) else padding
        if not (isinstance(kernel, int) and isinstance(stride, int) and isinstance(padding, int)):
            raise ArgumentError("kernel, stride and padding must be ints")
        if min(kernel, stride) < 1 or padding < 0:
            raise ArgumentError("kernel and stride must be at least 1, and padding at least 0")
        batch, height, width, channels = image.shape
        padded = [simplified(size + 2 * padding) for size in (height, width)]
        if any(isinstance(size, int) and size < kernel for size in padded):
            raise ArgumentError(f"the kernel of {kernel} is larger than the padded image of {padded[0]} by {padded[1]}")
        bottom, right, margin = simplified(height + padding), simplified(width + padding), padding

        def pad(b: Value, i: Value, j: Value, q: Value) -> Value:
            is_inside = te.all(te.const(margin) <= i, i < bottom, te.const(margin) <= j, j < right)
            return te.if_then_else(is_inside, image[b, i - margin, j - margin, q], 0)

        self.image = te.compute((batch, *padded, channels), pad, "pad") if padding else image
        self.shape = (batch, *(simplified((size - kernel) // stride + 1) for size in padded))
        self.rows, self.columns = te.reduce_axis((0, kernel), "rh"), te.reduce_axis((0, kernel), "rw")
        self._stride = stride

    def at(self, b: Value, i: Value, j: Value, channel: Value) -> Value:
        i, j = (i, j) if self._stride == 1 else (i * self._stride, j * self._stride)
        return self.image(b, i + self.rows, j + self.columns, channel)


def conv2d(
    batch: Size,
    height: Size,
    width: Size,
    channels: Size,
    filters: Size,
    kernel: int = 3,
    stride: int = 1,
    padding: int | None = None,
    dtype: Any = "float32",
) -> PrimFunc:
    """Convolve X (NHWC) with W[kernel, kernel, channels, filters], add a bias and rectify.

    Blocks "pad", "conv" and "relu". The padding is kernel // 2 by default; with 0 there is no block "pad".
    """
    batch, height, width, channels, filters = resolve_sizes(batch, height, width, channels, filters)
    x = te.placeholder((batch, height, width, channels), dtype, "X")
    window = _Window(widened_once(x), kernel, stride, padding)
    w, bias = te.placeholder((kernel, kernel, channels, filters), dtype, "W"), te.placeholder((filters,), dtype, "bias")
    rh, rw, rc = window.rows, window.columns, te.reduce_axis((0, channels), "rc")
    shape, taps = (*window.shape, filters), widened_once(w)
    conv = te.compute(
        shape, lambda b, i, j, o: sum_of_products([window.at(b, i, j, rc), taps[rh, rw, rc, o]], [rh, rw, rc]), "conv"
    )
    relu = te.compute(shape, lambda b, i, j, o: narrowed(te.max(conv[b, i, j, o] + bias[o], 0), x.dtype), "relu")
    return te.create_prim_func([x, w, bias, relu])


def depthwise(
    batch: Size,
    height: Size,
    width: Size,
    channels: Size,
    kernel: int = 3,
    stride: int = 1,
    padding: int | None = None,
    dtype: Any = "float32",
) -> PrimFunc:
    """Convolve each channel of X (NHWC) with its own W[kernel, kernel, channels]. Blocks "pad" and "dw"."""
    batch, height, width, channels = resolve_sizes(batch, height, width, channels)
    x = te.placeholder((batch, height, width, channels), dtype, "X")
    window = _Window(x, kernel, stride, padding)
    w, rh, rw = te.placeholder((kernel, kernel, channels), dtype, "W"), window.rows, window.columns
    shape = (*window.shape, channels)
    result = compute_as(
        x.dtype, shape, lambda b, i, j, q: sum_of_products([window.at(b, i, j, q), w[rh, rw, q]], [rh, rw]), "dw"
    )
    return te.create_prim_func([x, w, result])


def _float_input(shape: tuple[Any, ...], dtype: Any, name: str = "X") -> Tensor:
    if not is_float(type_name(dtype)):
        raise ArgumentError(f"this program needs a float type, not {type_name(dtype)}")
    return te.placeholder(shape, dtype, name)


def softmax(rows: Size, cols: Size, dtype: Any = "float32") -> PrimFunc:
    """The softmax of each row of X. Blocks "top", "e", "total" and "soft"."""
    rows, cols = resolve_sizes(rows, cols)
    x, k = _float_input((rows, cols), dtype), te.reduce_axis((0, cols), "k")
    # A row of -inf gives NaN from either start. This one keeps the text by which tuning databases know the program.
    lowest = te.min_value(computed_in(x.dtype))
    top = te.compute((rows,), lambda i: te.max(widened(x[i, k]), axis=k, init=lowest), "top")
    e = te.compute((rows, cols), lambda i, j: te.exp(x[i, j] - top[i]), "e")
    total = te.compute((rows,), lambda i: te.sum(e[i, k], axis=k), "total")
    return te.create_prim_func([x, te.compute(x.shape, lambda i, j: (e[i, j] / total[i]).astype(x.dtype), "soft")])


def layernorm(rows: Size, cols: Size, epsilon: float = 1e-5, dtype: Any = "float32") -> PrimFunc:
    """Normalize each row of X, scale it by gamma and shift it by beta. Blocks "total", "sq" and "Y"."""
    height, width = resolve_sizes(rows, cols)
    x, k = _float_input((height, width), dtype), te.reduce_axis((0, width), "k")
    gamma, beta = te.placeholder((width,), dtype, "gamma"), te.placeholder((width,), dtype, "beta")
    share = 1 / (width.astype(computed_in(x.dtype)) if isinstance(width, Value) else max(width, 1))
    total = te.compute((height,), lambda i: te.sum(widened(x[i, k]), axis=k), "total")

    def centred(i: Value, j: Value) -> Any:
        return x[i, j] - total[i] * share

    sq = te.compute((height,), lambda i: te.sum(centred(i, k) * centred(i, k), axis=k), "sq")

    def normalized(i: Value, j: Value) -> Any:
        return (centred(i, j) * te.rsqrt(sq[i] * share + unwrap(epsilon)) * gamma[j] + beta[j]).astype(x.dtype)

    return te.create_prim_func([x, gamma, beta, te.compute(x.shape, normalized, "Y")])


def norm(batch: Size, rows: Size, cols: Size, dtype: Any = "float32") -> PrimFunc:
    """The Frobenius norm of each matrix in X[batch, rows, cols]. Blocks "sq" and "Y"."""
    batch, rows, cols = resolve_sizes(batch, rows, cols)
    x, i, j = _float_input((batch, rows, cols), dtype), te.reduce_axis((0, rows), "i"), te.reduce_axis((0, cols), "j")
    sq = te.compute((batch,), lambda b: sum_of_products([x[b, i, j]] * 2, [i, j]), "sq")
    return te.create_prim_func([x, te.compute((batch,), lambda b: te.sqrt(sq[b]).astype(x.dtype), "Y")])


def blur(rows: Size, cols: Size, dtype: Any = "float32") -> PrimFunc:
    """A 3 by 3 box blur of X[rows + 2, cols + 2], in two passes. Blocks "blur_x" and "blur_y"."""
    height, width = resolve_sizes(rows, cols)
    x = _float_input((height + 2, width + 2), dtype)
    across = te.compute(
        (height + 2, width), lambda i, j: (widened(x[i, j]) + x[i, j + 1] + x[i, j + 2]) * (1 / 3), "blur_x"
    )

    def down(i: Value, j: Value) -> Any:
        return ((across[i, j] + across[i + 1, j] + across[i + 2, j]) * (1 / 3)).astype(x.dtype)

    return te.create_prim_func([x, te.compute((height, width), down, "blur_y")])


def transpose_add(rows: Size, cols: Size, dtype: Any = "float32") -> PrimFunc:
    """C[rows, cols] = 2 * A[cols, rows] transposed + B[rows, cols]. Blocks "T_scaled" and "C"."""
    rows, cols = resolve_sizes(rows, cols)
    a, b = te.placeholder((cols, rows), dtype, "A"), te.placeholder((rows, cols), dtype, "B")
    scaled = te.compute((rows, cols), lambda i, j: a[j, i] * 2, "T_scaled")
    return te.create_prim_func([a, b, te.compute((rows, cols), lambda i, j: scaled[i, j] + b[i, j], "C")])
