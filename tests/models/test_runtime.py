"""A compiled model: its calls, its memory, its cache, its schedules and its export."""

import concurrent.futures
import ctypes
import pickle
import shutil

import numpy as np
import pytest

import loopwright as lw
from loopwright.models import operators as ops
from loopwright.models.runtime import compiling, executable
from loopwright.models.runtime.arena import plan_arena
from support.models import assert_close, model_of, normal

TABLE, LAYERS = normal(50, 24), [normal(24, 24, seed=n) / 5 for n in range(6)]
TOKENS = np.array([3, 49, 0, 7, 7])


def stack(graph, tokens):
    x = ops.take(graph.constant(TABLE, name="words"), tokens, wraps=False)
    for weights in LAYERS:
        x = ops.tanh(ops.linear(x, graph.constant(weights)))
    return x


def expected(tokens):
    x = TABLE[tokens].astype("float64")
    for weights in LAYERS:
        x = np.tanh(x @ weights.T)
    return x


@pytest.fixture
def model():
    return model_of(stack, tokens=(("length",), "int64"))


def test_inputs_go_by_position_or_by_name_from_several_threads(model):
    kernel, calls = lw.build(model), [np.arange(n) for n in range(1, 50, 4)]
    assert_close(kernel(tokens=TOKENS), expected(TOKENS))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(kernel, calls)), list(map(expected, calls)))


@pytest.mark.parametrize(
    ("tokens", "error", "cause"),
    [
        (
            TOKENS.astype("int32"),
            lw.ArgumentError,
            "parameter tokens: expected an array of int64, but got one of int32",
        ),
        (TOKENS[None], lw.ArgumentError, "parameter tokens: expected 1 dimension"),
        (TOKENS + 1, lw.KernelError, r"tokens\[1\] is 50, which is out of range for words: it has 50 entries"),
        (TOKENS - 1, lw.KernelError, r"tokens\[2\] is -1"),
    ],
)
def test_a_bad_input_is_named(model, tokens, error, cause):
    with pytest.raises(error, match=cause):
        lw.build(model)(tokens)


@pytest.mark.parametrize(
    "table",
    [
        lambda x: ops.narrow(x, 0, 0, 4),
        lambda x: ops.relu(ops.narrow(ops.add(x, 1), 0, 1, 4)),
    ],
    ids=["slice", "computed"],
)
def test_an_index_is_checked_against_a_view_and_not_the_memory_under_it(table):
    kernel = lw.build(model_of(lambda graph, x, at: ops.take(table(x), at), x=(8,), at=((1,), "int64")))
    x = np.full(8, 2, "float32")
    assert kernel(x, np.array([-4])) >= 2
    for index in (4, -5):
        with pytest.raises(lw.KernelError, match=f"at.0. is {index}, which is out of range"):
            kernel(x, np.array([index]))


def test_outputs_that_are_inputs_constants_or_each_other_get_arrays_of_their_own():
    def network(graph, x):
        return x, graph.constant(normal(3)), ops.relu(x), ops.reshape(ops.relu(x), (2, 2))

    found = lw.build(model_of(network, x=(4,)))(x := normal(4))
    assert_close(found, [x, normal(3), np.maximum(x, 0), np.maximum(x, 0).reshape(2, 2)], 0)
    assert not np.shares_memory(found[0], x) and not np.shares_memory(*found[2:])


def test_a_chain_takes_two_regions_of_the_arena_in_turn(model):
    arena = plan_arena(model.uses, list(model.graph.outputs.values()), model.sizes)
    assert list(arena.regions.values()) == [0, 1] * 3


def test_changing_the_weights_after_a_build_changes_nothing():
    weights = normal(3, 4)
    kernel = lw.build(model_of(lambda graph, x: ops.add(x, graph.constant(weights)), x=(3, 4)))
    weights[...] = 0
    assert_close(kernel(weights), normal(3, 4), 0)


def test_a_second_build_compiles_nothing_and_a_damaged_entry_is_built_again(model, tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_CACHE_DIR", str(tmp_path))
    compiled, compile_function = [], compiling.compile_function
    monkeypatch.setattr(compiling, "compile_function", lambda *given: compiled.append(1) or compile_function(*given))
    lw.build(model)
    first = len(compiled)
    lw.build(model_of(stack, tokens=(("length",), "int64")))
    assert len(compiled) == first > 0
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert_close(lw.build(model)(TOKENS), expected(TOKENS))
    assert len(compiled) == 2 * first


def test_a_task_takes_a_hand_schedule_or_a_trace_file(model, tmp_path):
    sch = lw.Schedule(model.task("matmul_1").func)
    sch.annotate(sch.get_loops("matmul")[0], "prefetch", "soon")
    sch.save(tmp_path / "matmul.lwt")
    for given in (sch, sch.trace, tmp_path / "matmul.lwt"):
        kernel = lw.build(model, schedules={"matmul_1": given})
        assert "in the task matmul_1" in kernel.notes[0] and "prefetch" in kernel.notes[0]
        assert_close(kernel(TOKENS), expected(TOKENS))


def test_the_automatic_schedule_is_a_trace_that_gives_the_same_code(model, tmp_path):
    model.task("matmul_1").auto_schedule().save(tmp_path / "auto.lwt")
    assert lw.build(model, schedules={"matmul_1": tmp_path / "auto.lwt"}).source() == lw.build(model).source()


def test_schedules_that_do_not_fit_are_refused(model):
    sch = lw.Schedule(model.task("matmul_1").func)
    sch.transform_layout("matmul", ("read", 0), lambda i, k: (k, i))
    with pytest.raises(lw.ArgumentError, match="changes the layout of a parameter"):
        lw.build(model, schedules={"matmul_1": sch})
    with pytest.raises(lw.TraceError, match="the task take_1 does not fit"):
        lw.build(model, schedules={"take_1": sch})
    with pytest.raises(lw.ArgumentError, match="no task 'dense'; it has take_1, matmul_1"):
        lw.build(model, schedules={"dense": sch})
    with pytest.raises(lw.ArgumentError, match="are for models"):
        lw.build(sch, schedules={})
    with pytest.raises(lw.BuildError, match="for a CPU"):
        lw.build(model, "cuda")


def test_the_report_gives_the_time_of_each_task(model):
    report = lw.build(model).report(seconds=0.01)
    assert {task.name: task.count for task in report.tasks} == {"matmul_1": 6, "take_1": 1}
    assert all(task.seconds > 0 for task in report.tasks) and sum(task.share for task in report.tasks) <= 1
    assert "w0[24,24]" in str(report) and report.as_json()["tasks"][0]["name"] == report.tasks[0].name


def test_a_pickle_opens_in_this_release_and_in_another(model, monkeypatch):
    data = pickle.dumps(lw.build(model))
    assert_close(pickle.loads(data)(TOKENS), expected(TOKENS))
    monkeypatch.setattr(executable, "compiler_version", lambda: "later")
    assert_close(pickle.loads(data)(TOKENS), expected(TOKENS))


@pytest.mark.skipif(not shutil.which("cc"), reason="no linker")
def test_an_exported_library_holds_the_weights(model, tmp_path):
    header = lw.build(model).export(tmp_path / "libstack.so").read_text()
    assert "int stack(const int64_t *tokens, float *out0, int64_t length);" in header
    library, out = ctypes.CDLL(str(tmp_path / "libstack.so")), np.zeros((5, 24), "float32")
    library.stack_error.restype = ctypes.c_char_p

    def call(tokens):
        return library.stack(tokens.ctypes, out.ctypes, ctypes.c_int64(5))

    assert call(TOKENS) == 0
    assert_close(out, expected(TOKENS))
    assert library.stack_error(call(TOKENS + 1)) == b"an index into words is out of range"
