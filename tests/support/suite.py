"""The benchmark programs at small, odd sizes."""

from loopwright import ops

SMALL_PROGRAMS = {
    "matmul": ops.matmul(48, 96, 32),
    "matmul_prime": ops.matmul(29, 71, 23),
    "matmul_int8": ops.matmul_int8(19, 70, 35),
    "dense_relu": ops.dense_relu(37, 50, 21),
    "batch_matmul": ops.batch_matmul(3, 20, 37, 18),
    "gemv": ops.gemv(43, 101),
    "conv2d": ops.conv2d(2, 9, 11, 6, 19),
    "depthwise": ops.depthwise(2, 11, 9, 19),
    "softmax": ops.softmax(13, 75),
    "layernorm": ops.layernorm(13, 75),
    "norm": ops.norm(2, 70, 41),
    "blur": ops.blur(21, 43),
    "transpose_add": ops.transpose_add(27, 41),
}
