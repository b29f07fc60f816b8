"""ONNX's operators against its reference evaluator. Each model holds several, to save builds."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.models import ModelError
from support.models import assert_close, normal
from support.onnx_models import compare, graph, parse

LAST = np.iinfo("int64").max


def operators_of(model):
    return {node.operator.name for node in model.graph.nodes}


def test_arithmetic():
    body = """
        y0 = Pow(x, three)  y1 = Clip(x, , half)  y2 = LeakyRelu<alpha=0.3>(x)  y3 = HardSigmoid(x)  y4 = Elu(x)
        y5 = Mean(x, x, half)  y6 = Mod(i, three)  y7 = Mod<fmod=1>(i, three)  y8 = Div(i, three)
        y9 = CastLike(i, x)  y10 = Dropout(x, half)  y11 = HardSwish(x)
    """
    compare(graph("float[7] x, int64[7] i", body, three=3, half=np.float32(0.5)), (normal(7), np.arange(-3, 4) * 2))


def test_shape_arithmetic_leaves_nothing_to_run():
    body = """
        shape = Shape(x)  batch = Gather(shape, first)  length = Gather(shape, one)
        wanted = Concat<axis=0>(batch, rest)  flat = Reshape(x, wanted)
        free = Equal(wanted, rest)  ones = ConstantOfShape<value=int64[1] {1}>(two)  target = Where(free, ones, wanted)
        count = Unsqueeze(length, first)  rows = Slice(table, first, count, first)
        y0 = Add(x, rows)  y1 = Expand(flat, target)  y2 = Gather<axis=1>(x, minus)  y3 = Range(one, length, one)
    """
    proto = graph("float[n, t, 3] x", body, first=[0], one=1, two=[2], minus=-1, rest=[-1], table=normal(6, 3))
    model = compare(proto, (normal(2, 4, 3),), (normal(1, 6, 3),))
    assert operators_of(model) <= {"add", "copy", "sliced", "reshaped", "ramp"}
    with pytest.raises(lw.KernelError, match="t <= 6"):
        lw.build(model)(normal(1, 7, 3))


def test_sizes_that_are_divided_or_pass_through_floats():
    body = """
        length = Shape(x)  less = Sub(length, one)  third = Div(less, three)  y0 = Slice(x, third, length)
        real = Cast<to=1>(length)  part = Div(real, seven)  up = Ceil(part)  whole = Cast<to=7>(up)
        more = Mul(real, scale)  down = Cast<to=7>(more)  shape = Concat<axis=0>(whole, down)
        y1 = ConstantOfShape<value=float[1] {2}>(shape)
    """
    proto = graph("float[n] x", body, one=[1], three=[3], seven=np.float32(7), scale=np.float32(1.5))
    compare(proto, *((normal(n),) for n in (1, 7, 8, 21)))


def test_a_size_that_floats_round_is_no_shape():
    body = "n = Shape(x)  real = Cast<to=1>(n)  less = Mul(real, scale)  m = Cast<to=7>(less)  y = ConstantOfShape(m)"
    with pytest.raises(ModelError, match="decides a shape"):
        lw.models.from_onnx(graph("float[n] x", body, scale=np.float32(0.7)))


def test_slices_of_a_symbolic_axis():
    cases = [(1, LAST, 2), (-3, -1, 1), (-1, -LAST, -1), (5, 1, -2), (2, 100, 1), (-100, 3, 1)]
    weights = {f"{letter}{n}": [x] for n, case in enumerate(cases) for letter, x in zip("abc", case, strict=True)}
    body = " ".join(f"y{n} = Slice(x, a{n}, b{n}, axis, c{n})" for n in range(len(cases)))
    compare(graph("float[n] x", body, axis=[0], **weights), *((normal(n),) for n in (1, 2, 4, 9)))


def test_attributes_that_became_inputs():
    body = """
        y0 = ReduceSum<axes=[1], keepdims=0>(x)  u = Unsqueeze<axes=[0, -1]>(x)  y1 = Squeeze<axes=[0]>(u)
        y2, y3 = Split<axis=2, split=[1, 3]>(x)  y4 = Flatten<axis=2>(x)  y5 = Pad<mode="reflect">(x, pads)
    """
    compare(graph("float[2, 3, 4] x", body, 11, pads=[0, 1, 2, 0, 0, 1]), (normal(2, 3, 4),))


def test_softmax_before_opset_13_merges_axes():
    x = normal(2, 3, 4)
    found = lw.build(lw.models.from_onnx(graph("float[2, 3, 4] x", "y = Softmax(x)", 11)))(x)
    assert_close(found, np.exp(x) / np.exp(x).sum((1, 2), keepdims=True))


def test_log_softmax_keeps_values_near_zero():
    body = """
        y0 = LogSoftmax(x)  top = ReduceMax(x, last)  shifted = Sub(x, top)  powers = Exp(shifted)
        total = ReduceSum(powers, last)  y1 = Log(total)
        lower = Sub(x, other)  small = Exp(lower)  few = ReduceSum(small, last)  y2 = Log(few)
    """
    model = lw.models.from_onnx(graph("float[1, 2] x", body, last=[-1], other=np.float32([[30]])))
    found = [each[0, 0] for each in lw.build(model)(np.float32([[0, -20]]))]
    np.testing.assert_allclose(found, [-np.exp(-20), np.exp(-20), -30], rtol=1e-5)  # A few roundings in float32.


def test_reductions_and_scans():
    body = """
        y0 = ReduceL2(x, axes)  y1 = ReduceLogSumExp<keepdims=0>(x, axes)  y2 = ReduceMax<noop_with_empty_axes=1>(x)
        y3 = ArgMax<axis=1, select_last_index=1>(x)  y4 = CumSum<exclusive=1, reverse=1>(x, one)
        y5, y6 = TopK<axis=1>(x, axes)  y7, y8, y9 = LayerNormalization(x, w)  y10 = Einsum<equation="ij,kj->k">(x, x)
    """
    compare(graph("float[n, 5] x", body, axes=[1], one=1, w=normal(5)), (np.round(normal(3, 5)),))


def test_attention_with_a_cache_and_rotary_embeddings():
    body = """
        turned = RotaryEmbedding<num_heads=4, rotary_embedding_dim=2>(q, cos, sin, at)
        normal = RMSNormalization(k, w)
        y0, y1, y2 = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(turned, normal, k, , past, past)
        y3 = Attention<q_num_heads=4, kv_num_heads=2, softcap=2.0>(q, k, k)
    """
    inputs = "float[1, t, 16] q, float[1, t, 8] k, float[1, 2, p, 4] past, int64[1, t] at"
    calls = [
        (normal(1, t, 16), normal(1, t, 8), normal(1, 2, p, 4), np.arange(t)[None] + p) for t, p in ((3, 0), (1, 4))
    ]
    compare(graph(inputs, body, 23, cos=normal(9, 1), sin=normal(9, 1, seed=1), w=normal(8)), *calls)


def test_windows():
    body = """
        y0 = Conv<auto_pad="SAME_LOWER", strides=[2, 1]>(x, w)
        y1 = ConvTranspose<strides=[2, 3], pads=[1, 0, 0, 2], output_padding=[1, 0], dilations=[1, 2]>(x, w)
        y2 = MaxPool<kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1>(x)
        y3 = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x)
    """
    compare(graph("float[1, 2, h, 5] x", body, w=normal(2, 2, 3, 2)), (normal(1, 2, 4, 5),), (normal(1, 2, 7, 5),))


def test_resizing():
    body = """
        y0 = Resize<nearest_mode="floor", coordinate_transformation_mode="asymmetric">(x, , scales)
        y1 = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , , sizes)
        y2 = Resize<mode="cubic", exclude_outside=1>(x, , scales)
        y3 = Resize(x, , , sizes)
        y4 = Resize<mode="linear", antialias=1>(x, , scales)
    """
    proto = graph("float[1, 1, h, 6] x", body, scales=np.float32([1, 1, 1.5, 0.5]), sizes=[1, 1, 8, 4])
    compare(proto, (normal(1, 1, 4, 6),), (normal(1, 1, 5, 6),))


def test_look_ups_and_scatters():
    body = """
        y0 = GatherND(x, at)  y1 = ScatterND<reduction="add">(x, at, y0)  minus = Neg(y0)  y2 = ScatterND(x, at, minus)
        y3 = GatherElements<axis=1>(x, at)  y4 = ScatterElements<axis=1, reduction="mul">(x, at, y3)
        y5 = Trilu<upper=0>(x, one)  y6 = OneHot(at, four, values)
    """
    proto = graph("float[n, 4] x, int64[3, 2] at", body, one=1, four=4, values=np.float32([2, 5]))
    compare(proto, (normal(5, 4), np.array([[0, -1], [2, 1], [0, 3]])))


@pytest.mark.parametrize("length", [4, "n"])
def test_a_scatter_out_of_range_fails_the_call(length):
    proto = graph(f"float[{length}] x, int64[1] at", "y = ScatterElements(x, at, one)", one=np.float32([1]))
    with pytest.raises(lw.KernelError):
        lw.build(lw.models.from_onnx(proto))(normal(4), np.array([4]))


def test_an_assigned_slice_is_searched_axis_by_axis():
    body = """
        shape = Shape(part)  n = Gather(shape, zero)  rows = Range(zero, n, one)  column = Unsqueeze(rows, last)
        a = Expand(column, shape)  b = Expand(columns, shape)  c = Unsqueeze(a, last)  d = Unsqueeze(b, last)
        at = Concat<axis=-1>(c, d)  y = ScatterND(x, at, part)
    """
    proto = graph("float[m, 5] x, float[n, 2] part", body, zero=0, one=1, last=[-1], columns=[3, 1])
    model = compare(proto, (normal(4, 5), normal(3, 2)))
    assert [str(x.attributes["length"]) for x in model.graph.nodes if x.operator.name == "last_writer"] == ["m"]


def test_updating_a_cache_in_place():
    body = 'y0 = TensorScatter(cache, new, at)  y1 = TensorScatter<mode="circular">(cache, new, late)'
    proto = graph("float[2, 5, 3] cache, float[2, t, 3] new, int64[2] at", body, 24, late=[4, 1])
    model = compare(proto, (normal(2, 5, 3), normal(2, 2, 3), np.array([3, 0])))
    with pytest.raises(lw.KernelError):
        lw.build(model)(normal(2, 5, 3), normal(2, 2, 3), np.array([4, 0]))


def test_functions_branches_and_sequences():
    text = """
        main (float[2, 4] x) => (float[2, 2] y) {
            parts = SplitToSequence<axis=1>(x, two)  last = SequenceAt(parts, minus)
            count = SequenceLength(parts)  is_two = Equal(count, two)
            chosen = If(is_two) <
                then_branch = a () => (float[2, 2] r) { r = own.Twice<slope=0.5>(last) },
                else_branch = b () => (float[2, 4] s) { s = Neg(x) }>
            y = own.Twice(chosen)
        }
        <domain: "own", opset_import: ["": 18]>
        Twice <slope: float = 0.25> (a) => (c) { b = LeakyRelu<alpha: float = @slope>(a)  c = Add(b, b) }
    """
    x = normal(2, 4)
    found = lw.build(lw.models.from_onnx(parse(text, two=2, minus=-1)))(x)
    assert_close(found, 4 * np.where(x < 0, x / 8, x)[:, 2:])


def test_a_branch_on_a_size_is_taken_as_for_large_ones():
    body = """
        n = Shape(x)  is_one = Equal(n, one)
        y = If(is_one) <then_branch = a () => (float r) { r = Neg(x) }, else_branch = b () => (float s) { s = Abs(x) }>
    """
    model = compare(graph("float[n] x", body, one=[1]), (normal(2),))
    with pytest.raises(lw.KernelError, match="2 <= n"):
        lw.build(model)(normal(1))
    assert lw.build(model.specialize(n=1))(np.float32([3])).tolist() == [-3]
