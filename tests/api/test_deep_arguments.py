"""A deeply nested or a huge value, in place of any argument, gives a short error and never a RecursionError."""

import functools
import inspect

import numpy as np
import pytest

import loopwright as lw
from loopwright import ops, te
from loopwright.ir.errors import brief
from loopwright.schedule.core import ScheduleCore

DEPTH = 3000
BAD = {
    "list": functools.reduce(lambda inner, _: [inner], range(DEPTH), 0),
    "tuple": functools.reduce(lambda inner, _: (inner,), range(DEPTH), 0),
    "dict": functools.reduce(lambda inner, _: {"a": inner}, range(DEPTH), 0),
    "long": [None] * 100_000,
}


def calls(folder):
    """Functions, each with arguments that it accepts."""
    func, array = ops.transpose_add(4, 4), np.zeros((4, 4), "float32")
    sch = lw.Schedule(func)
    sch.split(sch.get_loops(sch.get_child_blocks(sch.get_block("root"))[0])[0], [None, 2])
    kernel, trace, first, x = lw.build(sch), sch.trace, func.params[0].name, te.placeholder((4,))
    yield from [(lw.Schedule, func), (lw.build, func), (lw.auto_schedule, func), (lw.verify, sch), (lw.jit, func)]
    yield from [(lw.parse, ""), (lw.parse_target, "llvm"), (lw.replay, trace), (lw.MetaScheduleDatabase, folder)]
    yield from [(lw.to_layout, func, first, array), (lw.from_layout, func, first, array), (lw.Trace,)]
    yield from [(lw.IndexMap.from_func, lambda i: (i,)), (lw.TensorIntrin.register, "deep", func, func)]
    yield from [(function, array, array, array) for function in (kernel, kernel.benchmark, lw.jit(func))]
    yield from [
        (kernel.source,),
        (kernel.export, folder / "k.o"),
        (kernel.__getitem__, "main"),
        (sch.mod.__getitem__, "main"),
    ]
    yield from [(lw.interpret, func, array, array, array), (func.with_constants, first), (func.specialize, {})]
    yield from [(trace.save, folder / "t.lwt"), (trace.until, 1), (trace.with_decision, 1, 1), (trace.without_step, 1)]
    yield from [(read, "") for read in (lw.Trace.load, lw.Trace.from_json, lw.Trace.from_python)]
    yield from [(te.placeholder, (4,)), (te.compute, (4,), lambda i: x[i]), (te.reduce_axis, (0, 4)), (te.var,)]
    yield from [(te.const, 1), (te.exp, x[0]), (te.sum, x[0]), (te.create_prim_func, [x]), (x.__getitem__, 0)]
    yield from [(ops.matmul, 2, 2, 2), (ops.conv2d, 1, 4, 4, 1, 1), (ops.layernorm, 2, 2), (ops.einsum, "i->i", (2,))]
    yield from [(lw.tuning.Database,), (lw.tuning.LocalRunner,), (lw.tuning.Task, func), (lw.tuning.Tuner, func)]


def variants(function, good, bad):
    """The call with `bad` for each of its positional arguments in turn, and then for each optional one."""
    for position in range(len(good)):
        yield functools.partial(function, *good[:position], bad, *good[position + 1 :])
    for parameter in list(inspect.signature(function).parameters.values())[len(good) :]:
        if parameter.default is not parameter.empty:
            yield functools.partial(function, *good, **{parameter.name: bad})


def complaint(call):
    """What is wrong with the way in which `call` fails, if anything. Python's own TypeError is a fair answer."""
    try:
        call()
    except (lw.LoopwrightError, TypeError, ValueError) as error:
        return "a long message" if len(str(error)) > 2000 else None
    except RecursionError:
        return "a RecursionError"
    return None


@pytest.mark.parametrize("kind", BAD)
def test_entry_points(kind, tmp_path):
    tried = [call for function, *good in calls(tmp_path) for call in variants(function, good, BAD[kind])]
    assert len(tried) > 100
    assert not [(call.func, *call.keywords, wrong) for call in tried if (wrong := complaint(call))]


@pytest.mark.parametrize("kind", BAD)
def test_methods_of_a_schedule(kind):
    sch = lw.Schedule(ops.matmul(4, 4, 4))
    (block,) = sch.get_child_blocks(sch.get_block("root"))
    handles = {"block": block, "loop": sch.get_loops(block)[0]}
    tried = []
    for name, method in inspect.getmembers(sch, inspect.ismethod):
        required = [p.name for p in inspect.signature(method).parameters.values() if p.default is p.empty]
        if not name.startswith("_") and name not in vars(ScheduleCore):  # Those serve the authors of primitives.
            tried += variants(method, [handles.get(parameter, 0) for parameter in required], BAD[kind])
    assert len(tried) > 100
    assert not [(call.func, *call.keywords, wrong) for call in tried if (wrong := complaint(call))]


def test_a_value_is_abridged_only_if_it_is_large():
    assert [brief(value) for value in ("llvm -mcpu=haswell", (1, None))] == ["'llvm -mcpu=haswell'", "(1, None)"]
    assert brief(10**5000) == "an integer of 16610 bits"
    assert len(brief([10**5000])) < 100
    assert all(len(brief(value)) < 100 for value in (*BAD.values(), "x" * 10_000))
