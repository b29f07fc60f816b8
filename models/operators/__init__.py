"""The operators of models, written with `te`. Each takes `te` tensors and gives one, so programs may use them too.

x, w = te.placeholder((128, 384), name="x"), te.placeholder((1536, 384), name="w")
func = te.create_prim_func([x, w, ops.gelu(ops.linear(x, w))])
"""

from loopwright.models.operators.contractions import einsum
from loopwright.models.operators.copies import concat, pad, take, take_along
from loopwright.models.operators.elementwise import (
    absolute,
    acos,
    acosh,
    add,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    cast,
    ceil,
    clip,
    cos,
    cosh,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    fmod,
    gelu,
    gelu_tanh,
    greater,
    greater_equal,
    isinf,
    isnan,
    left_shift,
    less,
    less_equal,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    power,
    relu,
    remainder,
    right_shift,
    rint,
    rsqrt,
    sigmoid,
    sign,
    silu,
    sin,
    sinh,
    softplus,
    sqrt,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)  # fmt: skip
from loopwright.models.operators.indexing import flip, gather_points, triangle
from loopwright.models.operators.products import attention, linear, matmul, rotary
from loopwright.models.operators.quantized import dequantize, integer_matmul, quantize, quantize_dynamically
from loopwright.models.operators.reductions import (
    batch_norm,
    group_norm,
    layer_norm,
    log_softmax,
    mean,
    reduce,
    rms_norm,
    softmax,
)  # fmt: skip
from loopwright.models.operators.resizing import resize
from loopwright.models.operators.scans import cumprod, cumsum
from loopwright.models.operators.scattering import scatter_along, scatter_points, top_k
from loopwright.models.operators.transposed import conv_transpose
from loopwright.models.operators.views import (
    expand,
    move_axis,
    narrow,
    ramp,
    reshape,
    split,
    squeeze,
    tile,
    transpose,
    unsqueeze,
)  # fmt: skip
from loopwright.models.operators.windows import average_pool, conv, max_pool

__all__ = [
    "absolute", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "attention", "average_pool",
    "batch_norm", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "cast", "ceil", "clip", "concat", "conv",
    "conv_transpose", "cos", "cosh", "cumprod", "cumsum", "dequantize", "divide", "einsum", "equal", "erf", "exp",
    "expand", "expm1", "flip", "floor", "floor_divide", "fmod", "gather_points", "gelu", "gelu_tanh", "greater",
    "greater_equal", "group_norm", "integer_matmul", "isinf", "isnan", "layer_norm", "left_shift", "less", "less_equal",
    "linear", "log", "log1p", "log2", "log_softmax", "matmul", "max_pool", "maximum", "mean", "minimum", "move_axis",
    "multiply", "narrow", "negative", "not_equal", "pad", "power", "quantize", "quantize_dynamically", "ramp", "reduce",
    "relu", "remainder", "reshape", "resize", "right_shift", "rint", "rms_norm", "rotary", "rsqrt", "scatter_along",
    "scatter_points", "sigmoid", "sign", "silu", "sin", "sinh", "softmax", "softplus", "split", "sqrt", "squeeze",
    "subtract", "take", "take_along", "tan", "tanh", "tile", "top_k", "transpose", "triangle", "trunc", "unsqueeze",
    "where",
]  # fmt: skip
