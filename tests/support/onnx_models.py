"""Small ONNX models in the text format, and their comparison with ONNX's reference evaluator."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import loopwright as lw
from support.models import assert_close


def parse(text, opset=18, /, **weights):
    """The model of a graph's text, which functions may follow. Its outputs need no types."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> {text}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return proto


def graph(inputs, body, opset=18, /, **weights):
    """A model whose outputs are those results of `body` whose names begin with y."""
    proto = parse(f"main ({inputs}) => () {{ {body} }}", opset, **weights)
    names = [name for node in proto.graph.node for name in node.output if name.startswith("y")]
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    return proto


def compare(proto, *calls):
    """One kernel must match the reference on each tuple of inputs. Gives the model."""
    model = lw.models.from_onnx(proto)
    kernel, reference = lw.build(model), ReferenceEvaluator(proto)
    for arrays in calls:
        found, expected = kernel(*arrays), reference.run(None, dict(zip(model.inputs, arrays, strict=True)))
        found = found if isinstance(found, tuple) else (found,)
        for name, ours, theirs in zip(model.outputs, found, map(np.asarray, expected), strict=True):
            try:
                assert ours.dtype == theirs.dtype
                assert_close(ours.astype("float64"), theirs.astype("float64"))
            except AssertionError as error:
                raise AssertionError(f"the output {name}: {error}") from error
    return model
