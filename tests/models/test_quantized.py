"""Quantized operators against ONNX's reference evaluator, and the memory that narrow weights take."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import loopwright as lw
from loopwright.models import ModelError
from loopwright.models.operators import quantized

INT4, UINT4 = map(helper.tensor_dtype_to_np_dtype, (TensorProto.INT4, TensorProto.UINT4))
LIMITS = {INT4: (-8, 7), UINT4: (0, 15)}


class Graph:
    """Each operator's results are outputs unless a later one reads them. An array is an initializer."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.nodes, self.weights, self.feeds, self.inputs, self.outputs = [], [], {}, [], []

    def integers(self, dtype, *shape):
        low, high = LIMITS.get(np.dtype(dtype)) or (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.asarray(self.random.integers(low, high, shape, endpoint=True)).astype(dtype)

    def scales(self, *shape, dtype="float32"):
        return np.asarray(self.random.uniform(0.01, 0.05, shape), dtype)

    def floats(self, *shape, dtype="float32"):
        return self.random.standard_normal(shape).astype(dtype)

    def input(self, array, rows=None):
        """`rows` names the first axis."""
        self.feeds[name := f"input{len(self.feeds)}"] = array
        shape = [rows, *array.shape[1:]] if rows else array.shape
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape))
        return name

    def __call__(self, kind, *operands, results=1, **attributes):
        names = []
        for operand in operands:
            if not isinstance(operand, str):
                self.weights.append(numpy_helper.from_array(np.asarray(operand), f"weight{len(self.weights)}"))
            names.append(operand if isinstance(operand, str) else self.weights[-1].name)
        made = [f"{kind}{len(self.nodes)}_{number}" for number in range(results)]
        self.nodes.append(helper.make_node(kind, names, made, **attributes))
        self.outputs = [name for name in self.outputs if name not in names] + made
        return made[0] if results == 1 else made

    @property
    def proto(self):
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.outputs]
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(
            helper.make_graph(self.nodes, "test", self.inputs, outputs, self.weights), opset_imports=opsets
        )

    def check(self, tolerance=0.0, expected=None):
        """A `tolerance` is a share of the largest value, for sums of floats in another order."""
        self.model = lw.models.from_onnx(self.proto)
        kernel = lw.build(self.model)
        results = kernel(**self.feeds)
        results = results if isinstance(results, tuple) else [results]
        expected = expected or ReferenceEvaluator(self.proto).run(None, self.feeds)
        for name, got, wanted in zip(self.outputs, results, expected, strict=True):
            assert (np.shape(got), got.dtype) == (wanted.shape, wanted.dtype), name
            np.testing.assert_allclose(got, wanted, 0, tolerance * float(np.abs(wanted).max()), err_msg=name)
        return kernel

    def multiplies_bytes(self):
        products = [node for node in self.model.graph.nodes if node.operator.name in ("matrix_product", "convolution")]
        return [[operand.dtype for operand in node.operands] == ["uint8", "int8"] for node in products]


@pytest.fixture
def g():
    return Graph()


def test_quantize_rounds_ties_to_even_and_saturates(g):
    x = g.input(np.arange(-300, 300, dtype=np.float32).reshape(6, 100) * np.float32(0.75))
    g("QuantizeLinear", x, np.float32(0.5))
    g("QuantizeLinear", x, np.float32(1.5), np.int8(3))
    g("QuantizeLinear", x, g.scales(6), g.integers("int16", 6), axis=0)
    g("QuantizeLinear", x, g.input(g.scales(6, 4) * 50), g.input(g.integers("uint8", 6, 4)), axis=-1, block_size=32)
    g("QuantizeLinear", x, np.float32(0.001), output_dtype=TensorProto.UINT16)
    g("QuantizeLinear", g.input(g.floats(5, 40, dtype="float16")), g.scales(40, dtype="float16"))
    g("QuantizeLinear", g.input(np.arange(-40, 40, dtype=np.int32)), np.float32(2), np.uint8(9))
    for zero in (np.array(-3).astype(INT4), np.array(5).astype(UINT4)):
        g("DequantizeLinear", g("QuantizeLinear", x, np.float32(7.5), zero), np.float32(2), zero)
    g.check()


def test_dequantize_by_tensor_by_axis_and_in_blocks(g):
    x = g.input(g.integers("int8", 6, 50))
    g("DequantizeLinear", x, g.scales())
    g("DequantizeLinear", x, g.scales(50, dtype="float16"), g.integers("int8", 50))
    g("DequantizeLinear", x, g.scales(2, 50), g.integers("int8", 2, 50), axis=0, block_size=4)
    g("DequantizeLinear", g.input(g.integers("int32", 7)), g.scales(7), np.zeros(7, np.int32), axis=0)
    g("DequantizeLinear", g.integers("uint16", 3, 4), g.scales(), np.uint16(999), output_dtype=TensorProto.FLOAT16)
    g("DequantizeLinear", g.integers(INT4, 3, 5), g.scales(5), g.integers(INT4, 5))
    g("DequantizeLinear", g.integers(INT4, 91, 99), g.scales(91, 7), g.integers(INT4, 91, 7), block_size=16)
    table = g("DequantizeLinear", g.integers(UINT4, 300, 33), g.scales(300), axis=0)
    g("Transpose", g("DequantizeLinear", g.integers(INT4, 95, 97), g.scales(95, 4), block_size=32))
    g("Gather", table, g.input(np.array([299, 0, 17])))
    g.check()


def test_dynamic_quantization_spans_the_values_and_zero(g):
    g("DynamicQuantizeLinear", name := g.input(g.floats(9, 50), "rows"), results=3)
    kernel, reference = g.check(), ReferenceEvaluator(g.proto)
    for x in (np.abs(g.floats(3, 50)) + 1, -np.abs(g.floats(1, 50)) - 1, np.zeros((2, 50), np.float32)):
        for got, wanted in zip(kernel(x), reference.run(None, {name: x}), strict=True):
            np.testing.assert_array_equal(got, wanted)


def test_integer_products_do_not_saturate(g):
    a = g.integers("uint8", 5, 70)
    b = g.integers("int8", 70, 67)
    a[0], b[:, 0], b[:, 1] = 255, 127, -128
    x = g.input(a, "rows")
    g("MatMulInteger", x, b)
    g("MatMulInteger", x, g.integers("uint8", 70, 67), g.input(np.array(201, np.uint8)), g.integers("uint8", 67))
    signed = g.input(g.integers("int8", 2, 3, 9))
    g("MatMulInteger", signed, g.input(g.integers("uint8", 2, 9, 4)), g.integers("int8", 2, 3, 1), np.uint8(7))
    g("MatMulInteger", g.input(a[1]), b[:, 2].copy(), np.uint8(3), np.int8(-5))
    half = np.float32(0.5)  # With these scales, many results are ties.
    small = g.input(g.integers("uint8", 8, 4) // 32)
    g("QLinearMatMul", small, half, np.uint8(3), b[:4] // 16, half, np.int8(1), half, np.uint8(11))
    g("QLinearMatMul", x, g.scales(), np.uint8(99), b, g.scales(67), b[0], np.float32(0.5), np.int8(-7))
    g.check()
    assert all(g.multiplies_bytes())


def test_a_vector_of_zero_points_for_the_left_operand_is_by_row(g):
    a, b, zero = g.integers("uint8", 4, 4), g.integers("int8", 4, 3), g.integers("uint8", 4)
    g("MatMulInteger", g.input(a), b, zero)
    g.check(expected=[(a.astype(np.int32) - zero[:, None]) @ b])


def test_integer_convolutions_pad_with_the_zero_point(g):
    x, zero, w = g.input(g.integers("uint8", 1, 4, 7, 6)), np.uint8(131), g.integers("int8", 6, 4, 3, 2)
    g("ConvInteger", x, w, zero, g.integers("int8", 6), pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2])
    g("ConvInteger", x, g.integers("uint8", 4, 1, 3, 3), zero, np.uint8(100), group=4, auto_pad="SAME_UPPER")
    g("ConvInteger", g.input(g.integers("int8", 2, 4, 5)), g.integers("int8", 3, 4, 1))
    bias, scales = g.integers("int16", 6).astype(np.int32), (g.scales(), g.scales(6), np.float32(0.25))
    g("QLinearConv", x, scales[0], zero, w, scales[1], np.zeros(6, np.int8), scales[2], zero, bias, pads=[1] * 4)
    g.check()


def test_quantized_operands_of_a_float_product_are_multiplied_as_integers(g):
    def both_ways(array, zero):
        return g("DequantizeLinear", g("QuantizeLinear", g.input(array), scale := g.scales(), zero), scale, zero)

    weights = g("DequantizeLinear", g.integers("int8", 80, 64), g.scales(80), axis=0)
    g("Gemm", both_ways(g.floats(3, 64), np.int8(-9)), weights, g.floats(80), transB=1)
    filters = g("DequantizeLinear", g.integers("uint8", 32, 16, 3, 3), g.scales(32), g.integers("uint8", 32), axis=0)
    g("Conv", both_ways(g.floats(1, 16, 5, 5), np.uint8(120)), filters, g.floats(32), pads=[1] * 4)
    g.check(1e-5)
    assert g.multiplies_bytes() == [True, True]


K, N = 256, 128


@pytest.mark.parametrize("form", ["float16", "cast", "int8", "uint8", "by row", "int4", "uint4"])
def test_narrow_weights_stay_narrow(g, form):
    weights, bytes_each = {
        "float16": lambda: (g.floats(K, N, dtype="float16"), 2),
        "cast": lambda: (g("Cast", g.floats(K, N, dtype="float16"), to=TensorProto.FLOAT), 2),
        "int8": lambda: (g("DequantizeLinear", g.integers("int8", K, N), g.scales(N)), 1),
        "uint8": lambda: (g("DequantizeLinear", g.integers("uint8", K, N), g.scales(N), g.integers("uint8", N)), 1),
        "by row": lambda: (g("DequantizeLinear", g.integers("int8", K, N), g.scales(K), axis=0), 1),
        "int4": lambda: (g("DequantizeLinear", g.integers(INT4, K, N), g.scales(8, N), axis=0, block_size=32), 0.625),
        "uint4": lambda: (g("DequantizeLinear", g.integers(UINT4, K, N), g.scales(N), g.integers(UINT4, N)), 0.5),
    }[form]()
    g("MatMul", g.input(g.floats(5, K, dtype="float16" if form == "float16" else "float32"), "rows"), weights)
    kernel = g.check(2e-3 if form == "float16" else 1e-5)  # A float16 result may round the other way.
    assert kernel.frozen_bytes <= (bytes_each + 0.15) * K * N


def test_the_weights_of_an_integer_product_stay_bytes(g):
    values, scale, zero = g("DynamicQuantizeLinear", g.input(g.floats(5, K), "rows"), results=3)
    total = g("MatMulInteger", values, g.integers("int8", K, N), zero, np.zeros(N, np.int8))
    g("Mul", g("Cast", total, to=TensorProto.FLOAT), g("Mul", scale, g.scales(N)))
    assert g.check().frozen_bytes <= 1.15 * K * N


def packed(values, bits):
    """Rows of integers as bytes, the first in the lowest bits."""
    share = 8 // bits
    whole = np.pad(values, [(0, 0), (0, -values.shape[1] % share)]).reshape(len(values), -1, share)
    return (whole << np.arange(share) * bits).sum(-1).astype(np.uint8)


@pytest.mark.parametrize(
    ("bits", "depth", "zeros", "dtype"),
    [
        (4, 256, None, "float32"),
        (4, 147, "packed", "float16"),
        (8, 80, "packed", "float32"),
        (8, 64, None, "float32"),
        (2, 160, "float", "float32"),
        (2, 160, None, "float32"),
    ],
)
def test_matmul_n_bits(g, bits, depth, zeros, dtype):
    blocks = -(-depth // 32)
    values, points = (g.random.integers(0, 2**bits, (N, length)) for length in (blocks * 32, blocks))
    points = points if zeros else np.full_like(points, 2 ** (bits - 1))
    x, scales, bias = g.floats(3, depth, dtype=dtype), g.scales(N, blocks, dtype=dtype), g.floats(N, dtype=dtype)
    given = {None: "", "packed": packed(points, bits).ravel(), "float": points.astype(dtype)}[zeros]
    operands = g.input(x, "rows"), packed(values, bits).reshape(N, blocks, -1), scales.ravel(), given, "", bias
    g("MatMulNBits", *operands, domain="com.microsoft", K=depth, N=N, bits=bits, block_size=32)
    weights = (values - points.repeat(32, 1)) * scales.repeat(32, 1).astype(np.float64)
    kernel = g.check(1e-3 if dtype == "float16" else 1e-5, [(x @ weights[:, :depth].T + bias).astype(dtype)])
    assert kernel.frozen_bytes <= (bits / 8 + 0.4) * values.size


def test_the_operators_work_in_programs_too(g):
    a, b = lw.te.placeholder((3, 8), "int8", "a"), lw.te.placeholder((8, 5), "uint8", "b")
    zero = lw.te.placeholder((5,), "uint8", "zero")
    func = lw.te.create_prim_func([a, b, zero, quantized.integer_matmul(a, b, None, zero)])
    x, y, z = g.integers("int8", 3, 8), g.integers("uint8", 8, 5), g.integers("uint8", 5)
    np.testing.assert_array_equal(lw.build(func)(x, y, z), x @ (y.astype(np.int32) - z))


REFUSED = {
    "do not fit": lambda g, x: g("DequantizeLinear", x, g.scales(5)),
    "in blocks of": lambda g, x: g("DequantizeLinear", x, g.scales(4, 3), block_size=16),
    "zero points of uint8": lambda g, x: g("DequantizeLinear", x, g.scales(), np.uint8(1)),
    "constant 0": lambda g, x: g("DequantizeLinear", np.ones(3, np.int32), g.scales(), np.int32(1)),
    "differ within the sums": lambda g, x: g("MatMulInteger", x, g.integers("int8", 32, 2), g.integers("int8", 4, 32)),
    "do not fit a result": lambda g, x: g(
        "QLinearMatMul", x, g.scales(4), zero := np.int8(0), g.integers("int8", 32), g.scales(), zero, g.scales(), zero
    ),
    "uint4": lambda g, x: g("QuantizeLinear", g.input(g.floats(3)), g.scales(), output_dtype=TensorProto.UINT4),
    "int4": lambda g, x: g("Transpose", g.integers(INT4, 2, 2)),
    "g_idx": lambda g, x: g("MatMulNBits", x, x, x, "", x, domain="com.microsoft", K=32, N=4, block_size=32),
    "bits=3": lambda g, x: g("MatMulNBits", x, x, x, domain="com.microsoft", K=32, N=4, bits=3, block_size=32),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_their_cause(g, message):
    REFUSED[message](g, g.input(g.integers("int8", 4, 32)))
    with pytest.raises(ModelError, match=message):
        lw.models.from_onnx(g.proto)
