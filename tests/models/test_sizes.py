"""Symbolic sizes: what is folded, what is learned of them, and what each call checks."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.models import operators as ops
from support.models import assert_close, model_of, normal


def test_arithmetic_on_shapes_is_folded_away():
    def network(graph, x):
        shape = graph.constant(list(x.shape))
        rows = ops.reduce(ops.narrow(shape, 0, 0, 2), "prod", keepdims=True)
        wanted = ops.concat([ops.multiply(rows, 2), ops.divide(ops.take(shape, graph.constant([2])), 2)], 0)
        return ops.relu(ops.reshape(x, ops.where(ops.equal(wanted, -1), 1, wanted).data.tolist()))

    model = model_of(network, x=("a", "b", 6))
    assert [node.operator.name for node in model.graph.nodes] == ["reshaped", "maximum"]
    assert_close(lw.build(model)(x := normal(2, 5, 6)), np.maximum(x.reshape(20, 3), 0), 0)


def test_a_size_that_must_be_the_sum_of_two_others_is_solved_for():
    model = model_of(lambda _, a, b, c: ops.add(ops.concat([a, b], 0), c), a=("past",), b=("new",), c=("all",))
    assert model.inputs["c"] == "float32[past + new]"
    kernel = lw.build(model)
    for past in (0, 5):
        a, b, c = normal(past), normal(2), normal(past + 2)
        assert_close(kernel(a, b, c), np.concatenate([a, b]) + c, 0)
    with pytest.raises(lw.ArgumentError, match=r"parameter c: expected shape \(past \+ new,\)"):
        kernel(a, b, normal(3))


def test_a_table_that_is_cut_to_a_length_limits_that_length():
    def network(graph, x):
        return ops.add(x, ops.narrow(graph.constant(normal(8)), 0, 0, graph.sizes.minimum(x.shape[0], 8)))

    kernel = lw.build(model_of(network, x=("length",)))
    assert_close(kernel(normal(8)), 2 * normal(8), 0)
    with pytest.raises(lw.KernelError, match="the model needs length <= 8"):
        kernel(normal(9))


def test_a_clamp_that_nothing_contradicts_stays():
    kernel = lw.build(model_of(lambda graph, x: ops.narrow(x, 0, 0, graph.sizes.minimum(x.shape[0], 4)), x=("n",)))
    assert [len(kernel(normal(n))) for n in (0, 3, 9)] == [0, 3, 4]


def test_an_equation_that_cannot_be_solved_is_checked_in_each_call():
    kernel = lw.build(model_of(lambda _, x: ops.reduce(ops.reshape(x, (-1, 2)), "sum", 1), x=("n",)))
    assert_close(kernel(x := normal(6)), x.reshape(3, 2).sum(1))
    with pytest.raises(lw.KernelError, match="the model needs"):
        kernel(normal(7))


def test_sizes_as_values():
    kernel = lw.build(model_of(lambda graph, x: (ops.mean(x), graph.constant([x.shape[0] + 1, 7])), x=("n", 2)))
    mean, shape = kernel(x := normal(5, 2))
    assert_close(mean, np.asarray(x.mean()))
    assert shape.tolist() == [6, 7]


def test_sizes_are_fixed_or_expected_by_name():
    model = model_of(lambda _, x: ops.relu(x), x=("batch size", "w0"))
    assert model.sizes == {"batch_size": 1, "size_w0": 128}
    assert model.specialize(batch_size=3).inputs == {"x": "float32[3, size_w0]"}
    assert model.expecting(size_w0=12).tasks[0].sizes == {"batch_size": 1, "size_w0": 12}
    with pytest.raises(lw.ArgumentError, match="no size 'n'; it has batch_size, size_w0"):
        model.specialize(n=1)
    with pytest.raises(lw.ArgumentError, match="must be a count"):
        model.expecting(batch_size=-1)
