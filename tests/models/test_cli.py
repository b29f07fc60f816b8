"""The commands that take an ONNX file."""

import ctypes
import json
import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import loopwright as lw
from loopwright.cli import main

WEIGHTS = np.random.default_rng(0).integers(-4, 4, (16, 24)).astype(np.float32)  # Whole numbers sum exactly.
X = np.random.default_rng(1).integers(-4, 4, (5, 16)).astype(np.float32)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["sum"]), helper.make_node("Relu", ["sum"], ["y"])]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", n]) for name, n in (("x", 16), ("y", 24)))
    graph = helper.make_graph(nodes, "dense", [x], [y], [numpy_helper.from_array(WEIGHTS, "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), "dense.onnx")
    np.savez("inputs.npz", x=X)
    np.savez("wrong.npz", x=X.astype(np.float64))


@pytest.fixture
def command(capsys):
    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()[bool(status)]

    return run


def test_run_takes_inputs_by_name_and_writes_outputs_by_name(command):
    printed = command("run dense.onnx --input inputs.npz --output results.npz")
    assert "rows=5" in printed and "matmul_1" in printed
    np.testing.assert_array_equal(np.load("results.npz")["y"], np.maximum(X @ WEIGHTS, 0))
    assert json.loads(command("run dense.onnx --size rows=5 --output y.npy --json"))["sizes"] == {"rows": 5}
    assert np.load("y.npy").shape == (5, 24)


def test_a_task_is_listed_shown_saved_and_given_back(command):
    assert "x: float32[rows, 16]" in command("show dense.onnx")
    (task,) = json.loads(command("show dense.onnx --size rows=5 --specialize --json"))["tasks"]
    assert task["name"] == "matmul_1" and "x0[5,16]" in task["description"]
    program = lw.parse(command("show dense.onnx --task matmul_1 --original"))
    command("show dense.onnx --size rows=5 --task matmul_1 -o auto.lwt")
    assert lw.Trace.load("auto.lwt").insts
    sch = lw.Schedule(program)
    sch.split(sch.get_loops("matmul")[-1], [None, 7])
    sch.save("hand.lwt")
    assert "7]" in command("show dense.onnx --task matmul_1 --schedule matmul_1=hand.lwt").splitlines()[2]
    report = json.loads(command("report dense.onnx --input inputs.npz --schedule matmul_1=auto.lwt --json"))
    assert [each["name"] for each in report["tasks"]] == ["matmul_1"]


def test_tune_fills_a_database_that_export_reads(command):
    result = json.loads(command("tune dense.onnx --size rows=5 --trials 2 --db runs.db -o traces --json"))
    assert result["tasks"][0]["trials"] == 2
    assert os.listdir("traces") == [f"{name}.lwt" for name in result["traces"]]
    assert "matmul_1(" in command("report runs.db")
    command("export dense.onnx --database runs.db -o libdense.so --name dense")
    assert ctypes.CDLL(os.path.abspath("libdense.so")).dense


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run dense.onnx --input wrong.npz", "float64"),
        ("run dense.onnx --input inputs.npz --size rows=3", "leave out --size"),
        ("run dense.onnx --size columns=3", "no size 'columns'"),
        ("run dense.onnx --specialize", "the sizes are rows"),
        ("run dense.onnx --database none.db", "none.db does not exist"),
        ("run dense.onnx --schedule conv_1=a.lwt", "no task 'conv_1'"),
        ("run dense.onnx --program a.tir", "--program is not for an ONNX model"),
        ("run missing.onnx", "missing.onnx"),
        ("run a.tir --database runs.db", "--database is only for an ONNX model"),
        ("show dense.onnx -o a.lwt", "needs --task"),
        ("report dense.onnx --csv", "--csv is for a database"),
        ("tune dense.onnx", "say where"),
        ("tune dense.onnx --db runs.db --ray local", "--ray is not for"),
        ("verify dense.onnx", "is a model, where a program is needed"),
    ],
)
def test_bad_requests_are_named(command, line, message):
    assert message in command(line, status=1)
