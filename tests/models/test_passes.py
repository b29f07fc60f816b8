"""What the passes and fusion make of a graph, and that they keep its results."""

import random

import numpy as np
import pytest

import loopwright as lw
from loopwright.models import operators as ops
from support.models import assert_close, convolve, model_of, normal, softmax
from support.seeds import fuzz_seeds


def operators_in(model):
    return [node.operator.name for node in model.graph.nodes]


def encoder(graph, x):
    """Two layers, spelled as exporters do: rows flattened around each matmul, and queries and keys scaled apart."""
    batch, tokens, _ = x.shape

    def dense(x, seed):
        flat = ops.matmul(ops.reshape(x, (-1, 16)), graph.constant(normal(16, 16, seed=seed)))
        return ops.reshape(ops.add(flat, graph.constant(normal(16, seed=seed))), (batch, tokens, 16))

    for layer in (0, 4):
        q, k, v = (ops.transpose(ops.reshape(dense(x, layer + n), (batch, -1, 2, 8)), (0, 2, 1, 3)) for n in range(3))
        scores = ops.matmul(ops.multiply(q, 0.25), ops.multiply(ops.move_axis(k, 2, 3), 0.5))
        mixed = ops.reshape(ops.transpose(ops.matmul(ops.softmax(scores), v), (0, 2, 1, 3)), x.shape)
        x = ops.add(dense(mixed, layer + 3), x)
    return x


def test_equal_layers_share_their_tasks_at_any_size():
    model = model_of(encoder, x=("batch", "tokens", 16))
    assert {task.name: task.count for task in model.tasks} == {"matmul_1": 6, "attention_1": 2, "matmul_2": 2}
    assert model.sizes == {"batch": 1, "tokens": 128}
    kernel = lw.build(model)
    for shape in ((1, 1, 16), (3, 13, 16), (2, 0, 16)):
        x = expected = normal(*shape).astype("float64") / 8

        def dense(x, seed):
            return x @ normal(16, 16, seed=seed) + normal(16, seed=seed)

        for layer in (0, 4) if x.size else ():
            q, k, v = (dense(expected, layer + n).reshape(*shape[:2], 2, 8).swapaxes(1, 2) for n in range(3))
            expected = expected + dense((softmax(q @ k.mT / 8) @ v).swapaxes(1, 2).reshape(shape), layer + 3)
        assert_close(kernel(x.astype("float32")), expected, 1e-4)  # A softmax magnifies the errors of large scores.


def test_a_convolutional_network_keeps_its_channels_last_and_folds_its_norms():
    weights, statistics = normal(8, 8, 3, 3), [normal(8, seed=n) ** 2 + 1 for n in range(4)]

    def network(graph, x):
        for _ in range(2):
            y = ops.batch_norm(ops.conv(x, graph.constant(weights), padding=1), *map(graph.constant, statistics))
            x = ops.relu(y) if x.node is None else ops.relu(ops.add(y, x))
        return ops.reshape(ops.mean(ops.concat([x, ops.narrow(x, 1, 2, 4)], 1), (2, 3), keepdims=True), (1, -1))

    model = model_of(network, x=(1, 8, 5, 6))
    assert operators_in(model).count("transposed") == 1 and "multiply" not in operators_in(model)
    mean, variance, scale, shift = (each[:, None, None] for each in statistics)

    def layer(x):
        return (convolve(x, weights) - mean) / np.sqrt(variance + 1e-5) * scale + shift

    first = np.maximum(layer(x := normal(1, 8, 5, 6)), 0)
    second = np.maximum(layer(first) + first, 0)
    assert_close(lw.build(model)(x), np.concatenate([second, second[:, 2:6]], 1).mean((2, 3)))


def test_a_convolution_that_two_nodes_read_is_not_repeated_to_fold_a_scale():
    def network(graph, x):
        y = ops.conv(x, graph.constant(normal(4, 4, 1, 1)))
        return ops.multiply(y, graph.constant(normal(4, 1, 1))), ops.relu(y)

    assert operators_in(model_of(network, x=(1, 4, 3, 3))).count("convolution") == 1


@pytest.mark.parametrize("shape", [(1, 48, 27, 30), (2, 48, "height", "width")], ids=["fixed", "symbolic"])
def test_winograd_serves_large_convolutions_unless_it_is_declined(shape):
    weights = normal(40, 48, 3, 3)
    model = model_of(lambda graph, x: ops.conv(x, graph.constant(weights), padding=(1, 0)), x=shape)
    assert "winograd" in operators_in(model) and "winograd" not in operators_in(model.without_winograd())
    x = normal(*shape[:2], 27, 30)
    assert_close(lw.build(model)(x), convolve(x, weights, before=(1, 0), after=(1, 0)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_weights_stay_narrow(dtype):
    weights = normal(96, 128, dtype=dtype)
    model = model_of(lambda graph, x: ops.linear(x, ops.cast(graph.constant(weights), "float32")), x=(1, 128))
    kernel, x = lw.build(model), normal(1, 128)
    assert kernel.frozen_bytes < 1.5 * weights.nbytes
    assert_close(kernel(x), x @ weights.T.astype("float64"))


def test_weights_are_narrowed_on_request():
    def network(graph, tokens, scale=1):
        table = graph.constant(normal(96, 128) * scale, name="table")
        return ops.linear(ops.take(table, tokens), table)

    model, rounded = model_of(network, tokens=((2,), "int64")), normal(96, 128).astype("float16").astype("float64")
    kernel = lw.build(model.with_float16_weights())
    assert kernel.frozen_bytes < 0.7 * lw.build(model).frozen_bytes
    assert_close(kernel(np.array([5, 9])), rounded[[5, 9]] @ rounded.T)
    with pytest.raises(lw.models.ModelError, match="weights table have values beyond the range of float16"):
        model_of(lambda graph, tokens: network(graph, tokens, 1e5), tokens=((2,), "int64")).with_float16_weights()


@pytest.mark.parametrize(
    ("rows", "form", "copies"), [(3, "view", 1), (3, "copy", 1), (3, "other", 2), ("n", "view", 2), (1, "narrow", 0.5)]
)
def test_a_tied_table_is_kept_once(rows, form, copies):
    table = normal(8200, 256)
    table = table.astype("float16").astype("float32") if form == "narrow" else table
    matrix = table.T.copy() if form in ("copy", "other") else table.T
    matrix[-1, -1] += form == "other"

    def network(graph, tokens):
        return ops.matmul(ops.take(graph.constant(table, name="table"), tokens), graph.constant(matrix))

    model, tokens = model_of(network, tokens=((rows,), "int64")), np.array([8199, 0, 77][: 1 if rows == 1 else 3])
    kernel = lw.build(model.with_float16_weights() if form == "narrow" else model)
    assert kernel.frozen_bytes == pytest.approx(copies * table.nbytes, rel=0.02)
    assert_close(kernel(tokens), table[tokens].astype("float64") @ matrix)
    with pytest.raises(lw.KernelError, match="8200"):
        kernel(np.full_like(tokens, 8200))


def test_tasks_that_differ_in_one_number_take_it_as_a_weight():
    def network(graph, x):
        for factor in (2.0, 3.0):
            x = ops.add(ops.multiply(ops.matmul(x, graph.constant(np.eye(4, dtype="float32"))), factor), 0.5)
        return x

    model = model_of(network, x=(2, 4))
    (task,) = model.tasks
    assert "0.5" in task.func.script() and [param.name for param in task.func.params] == ["x0", "w0", "w1", "y0"]
    assert lw.build(model)(np.ones((2, 4), "float32"))[0, 0] == 8


def _random_step(rng, tensor, array, others):
    """An operator that moves or mixes axes, on a graph's tensor and on its value."""
    axis, order = rng.randrange(array.ndim), rng.sample(range(array.ndim), array.ndim)
    match rng.choice(
        ["transpose"] * 3 + ["reshape", "reshape", "add", "add", "bias", "slice", "join", "pad", "sum", "dot"]
    ):
        case "transpose":
            return ops.transpose(tensor, order), array.transpose(order)
        case "reshape":
            shape = [*array.shape[:axis], int(np.prod(array.shape[axis : axis + 2])), *array.shape[axis + 2 :]]
            at = rng.randrange(len(shape))
            part = rng.choice([n for n in range(1, shape[at] + 1) if shape[at] % n == 0])
            shape[at : at + 1] = rng.choice([[part, shape[at] // part], [shape[at]]])
            return ops.reshape(tensor, shape), array.reshape(shape)
        case "add":
            other, value = rng.choice([pair for pair in others if pair[1].shape == array.shape])
            return ops.add(tensor, other), array + value
        case "bias":
            scale = normal(*(rng.choice([1, extent]) for extent in array.shape[axis:]))
            return ops.multiply(tensor, tensor.builder.constant(scale)), array * scale
        case "slice":
            start = rng.randrange(array.shape[axis])
            return ops.narrow(tensor, axis, start, start + 1, -1), np.take(array, range(start, -1, -1), axis)
        case "join":
            return ops.concat([tensor, ops.relu(tensor)], axis), np.concatenate([array, np.maximum(array, 0)], axis)
        case "pad":
            before = [int(each == axis) for each in range(array.ndim)]
            return ops.pad(tensor, before, before[::-1]), np.pad(array, list(zip(before, before[::-1], strict=True)))
        case "sum":
            keepdims = array.ndim == 1 or rng.random() < 0.5
            return ops.reduce(tensor, "sum", axis, keepdims), array.sum(axis, keepdims=keepdims)
    weights = normal(array.shape[-1], 3)
    return ops.matmul(tensor, tensor.builder.constant(weights)), array @ weights


@pytest.mark.parametrize("seed", fuzz_seeds(12))
def test_random_graphs_keep_their_results(seed):
    x, expected = normal(2, 3, 4, 2, seed=seed), []

    def network(_, tensor):
        rng, pairs = random.Random(seed), [(tensor, x.astype("float64"))]
        for _ in range(rng.randint(4, 12)):
            pairs.append(_random_step(rng, *rng.choice(pairs[-2:]), pairs))
        outputs = [*pairs[-2:], rng.choice(pairs)]
        expected[:] = [array for _, array in outputs]
        return [tensor for tensor, _ in outputs]

    assert_close(lw.build(model_of(network, x=x.shape))(x), expected)
