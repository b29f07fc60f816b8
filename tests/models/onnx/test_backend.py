"""`OnnxBackend`, which compiles a model for the shapes and the deciding values of each run."""

import numpy as np
import onnx.backend.base
import pytest

import loopwright as lw
from support.models import normal
from support.onnx_models import graph


def test_it_follows_the_values_that_decide_shapes():
    assert issubclass(lw.models.OnnxBackend, onnx.backend.base.Backend)
    body = "shape = Abs(given)  y = Reshape(x, shape)"
    prepared, given = lw.models.OnnxBackend.prepare(graph("float[n] x, int64[2] given", body)), np.zeros(2, "int64")
    for seed, shape in enumerate([(2, 3), (3, 2), (2, 3), (2, 2)]):
        x, given[:] = normal(np.prod(shape), seed=seed), shape
        np.testing.assert_array_equal(prepared.run([x, given])["y"], x.reshape(shape), strict=True)


def test_a_single_node():
    node = onnx.helper.make_node("Split", ["x"], ["a", "b"], num_outputs=2)
    a, b = lw.models.OnnxBackend.run_node(node, [np.arange(5)])
    assert (a.tolist(), b.tolist()) == ([0, 1, 2], [3, 4])


def test_bad_inputs_and_devices():
    proto = graph("float[n, 2] x", "y = Relu(x)")
    for inputs, cause in [
        ([], "takes these inputs: x"),
        ({"z": normal(1, 2)}, "takes these inputs: x"),
        ([normal(1, 3)], r"x must be float32\[n, 2\], not float32\[1, 3\]"),
        ([np.ones((1, 2))], "not float64"),
    ]:
        with pytest.raises(lw.KernelError, match=cause):
            lw.models.OnnxBackend.run_model(proto, inputs)
    with pytest.raises(lw.ArgumentError, match="CUDA"):
        lw.models.OnnxBackend.prepare(proto, "CUDA:0")
