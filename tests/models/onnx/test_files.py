"""What `from_onnx` makes of files, and what it says of bad ones."""

import importlib.util

import numpy as np
import onnx
import pytest

import loopwright as lw
from loopwright.models import ModelError
from support.models import assert_close, normal
from support.onnx_models import compare, graph, parse

WEIGHTS = normal(8, 4)


@pytest.fixture
def saved(tmp_path):
    """A model with its weights in the file w.data beside it."""
    (folder := tmp_path / "model").mkdir()
    proto = graph("float[n, 8] x", "y = MatMul(x, w)", w=WEIGHTS)
    onnx.save(proto, folder / "dense.onnx", save_as_external_data=True, location="w.data", size_threshold=0)
    return folder / "dense.onnx"


def test_external_data(saved):
    model, x = lw.models.from_onnx(saved), normal(3, 8)
    assert model.name == "dense"
    assert_close(lw.build(model)(x), x @ WEIGHTS)


def test_a_model_and_its_data_may_be_links_into_one_folder(saved, tmp_path):
    for name in ("dense.onnx", "w.data"):
        (links := tmp_path / "links").mkdir(exist_ok=True)
        (links / name).symlink_to(saved.parent / name)
    assert lw.models.from_onnx(links / "dense.onnx").outputs == {"y": "float32[n, 4]"}


def test_missing_or_cut_external_data(saved):
    with pytest.raises(ModelError, match="give the model by its path"):
        lw.models.from_onnx(onnx.load(saved, load_external_data=False))
    (saved.parent / "w.data").write_bytes(bytes(100))
    with pytest.raises(ModelError, match=r"w\.data is cut short"):
        lw.models.from_onnx(saved)
    (saved.parent / "w.data").unlink()
    with pytest.raises(ModelError, match=r"w\.data is missing"):
        lw.models.from_onnx(saved)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder(saved, tmp_path, way):
    outside = (saved.parent / "w.data").rename(tmp_path / "w.data")
    (saved.parent / "link.data").symlink_to(outside)
    proto = onnx.load(saved, load_external_data=False)
    location = {"parent": "../w.data", "absolute": str(outside), "link": "link.data"}[way]
    next(x for x in proto.graph.initializer[0].external_data if x.key == "location").value = location
    saved.write_bytes(proto.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        lw.models.from_onnx(saved)


def test_a_file_that_is_cut_anywhere_or_foreign(tmp_path):
    proto = graph("float[2] x", "y = Add(x, w)", w=normal(2))
    del proto.opset_import[1:]
    path, whole = tmp_path / "bad.onnx", proto.SerializeToString()
    for content in (*(whole[:length] for length in range(len(whole))), b"PK\x03\x04" + bytes(40), b'{"a": 1}\n'):
        path.write_bytes(content)
        with pytest.raises(ModelError, match=r"bad\.onnx is not an ONNX model, or it is cut short"):
            lw.models.from_onnx(path)


def test_a_damaged_name(tmp_path):
    whole = graph("float[2] x", "a = Det(x)  y = Relu(a)").SerializeToString()
    (path := tmp_path / "bad.onnx").write_bytes(whole.replace(b"Relu", b"Rel\xff"))
    with pytest.raises(ModelError, match="the model is damaged"):
        lw.models.from_onnx(path)


def test_what_is_no_file(tmp_path):
    for path in (tmp_path / "absent.onnx", tmp_path):
        with pytest.raises(ModelError, match="cannot read"):
            lw.models.from_onnx(path)
    with pytest.raises(lw.ArgumentError, match="path or as a ModelProto"):
        lw.models.from_onnx(3)


def test_a_missing_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for use in (lambda: lw.models.from_onnx("model.onnx"), lambda: lw.models.OnnxBackend):
        with pytest.raises(ModelError, match=r'pip install "loopwright\[onnx\]"'):
            use()


def test_unsupported_operators_are_listed_together():
    text = """
        main (float[2, 2] x, bool c) => (float y) {
            [first] a = NonZero(x)  [second] b = NonZero(x)  [alien] d = own.Unknown(x)  e = own.Known(x)
            y = If(c) <then_branch = t () => (float r) { [deep] r = Det(x) }, else_branch = f () => (float x) {}>
        }
        <domain: "own", opset_import: ["": 18]> Known (a) => (b) { b = Unique(a) }
    """
    with pytest.raises(ModelError) as caught:
        lw.models.from_onnx(parse(text))
    assert str(caught.value).splitlines() == [
        "the model has operators that are not supported:",
        "  Det: node 'deep'",
        "  NonZero: node 'first' and 1 more",
        "  Unique: the node that makes 'b'",
        "  own.Unknown: node 'alien'",
    ]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("[it] y = Relu<slope=1.0>(x)", "node 'it' .Relu.: its attribute slope is not supported"),
        ("[it] y = Elu<slope=1.0>(x)", "node 'it' .Elu.: its attribute slope is not supported"),
        ("[it] y = MatMul(x, x)", "node 'it' .MatMul.: .* cannot be multiplied"),
        ("[it] y = Reshape(x, i)", "node 'it' .Reshape.: 'i' decides a shape"),
        ("[it] y = Add(x)", "node 'it' .Add.: it cannot have 1 inputs"),
        ("[it] y = Add(x, z)", "node 'it' .Add.: 'z' is read, but no earlier node makes it"),
        ("[it] y = Concat(x, x)", "node 'it' is not a valid Concat"),
        ("[it] y = Cast<to=8>(x)", "node 'it' .Cast.: tensors of string"),
        ("[it] y = Gather(x, five)", "node 'it' .Gather.: .* extent 1"),
        ("[it] y0, y1 = MaxPool<kernel_shape=[2]>(x)", "output 1 of node 'it' .MaxPool. is not supported"),
        ("y = SequenceConstruct(x)", "the output 'y': only tensors"),
    ],
)
def test_a_refusal_names_the_node(body, cause):
    with pytest.raises(ModelError, match=cause):
        lw.models.from_onnx(graph("float[1, 2, 3] x, int64[2] i", body, five=5))


@pytest.mark.parametrize("opset", [6, 1000])
def test_an_opset_out_of_range(opset):
    with pytest.raises(ModelError, match=f"the model has opset {opset}"):
        lw.models.from_onnx(graph("float[2] x", "y = Relu(x)", opset))


def test_unnamed_dimensions_and_weights_that_are_listed_as_inputs():
    proto = graph("float[?, 2] x, float[?, 2] z, float[2] w", "a = Add(x, z)  y = Mul(a, w)", w=normal(2))
    model = compare(proto, (normal(3, 2), np.ones((3, 2), "float32")))
    assert model.inputs == {"x": "float32[x_0, 2]", "z": "float32[x_0, 2]"}


def test_outputs_that_are_inputs_or_constants_and_names_that_are_no_identifiers():
    proto = graph("float[2] x", "y0 = Shape(x)  y1 = Neg(x)")
    proto.graph.input[0].name = proto.graph.node[0].input[0] = proto.graph.node[1].input[0] = "onnx::Neg.1"
    proto.graph.output.append(proto.graph.input[0])
    compare(proto, (normal(2),))
