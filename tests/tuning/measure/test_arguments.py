"""The arrays on which candidates are timed: how they reach the timer, how they lie, and what calls leave in them."""

import os
import pickle
import signal
import socket
import time

import numpy as np
import pytest

import loopwright as lw
from loopwright.tuning.measure import sampling
from loopwright.tuning.measure.bench import Bench
from loopwright.tuning.measure.checks import Placement
from loopwright.tuning.measure.worker import Nursery

SCALE = """
@T.prim_func
def main(a: T.handle, B: T.Buffer((6, 8), "int32")):
    s, t = T.int64(), T.int64()
    A = T.match_buffer(a, (6, 8), "int32", strides={strides})
    for i, j in T.grid(6, 8):
        B[i, j] = A[i, j] * 3
"""
APPEND = """
@T.prim_func
def main(end: T.Buffer((1,), "int32"), log: T.Buffer((2, 8), "int32")):
    for i in range(8):
        log[end[0], i] = i
    end[0] = end[0] + 1
"""
DRAIN = """
@T.prim_func
def main(count: T.Buffer((1,), "int32"), log: T.Buffer((8,), "int32")):
    for i in range(count[0]):
        log[i] = i
    count[0] = 0
"""
GRID = np.arange(96, dtype="int32").reshape(6, 16)


def time_once(text, arguments):
    bench = Bench()
    bench.prepare(text, {}, pickle.loads(pickle.dumps(arguments)), None, list(map(Placement.of, arguments)))
    return bench.time(bench.build(text, "llvm"), True)


@pytest.mark.parametrize(
    ("declared", "array", "timed"),
    [
        ("(s, t)", GRID[::-1, ::2], (-64, 8)),
        ("(s, t)", np.broadcast_to(GRID[0, :8], (6, 8)), (0, 4)),
        ("(20, 1)", GRID[:, :8].copy(), (80, 4)),
        ("(8, 1)", np.asfortranarray(GRID[:, :8]), (32, 4)),
    ],
    ids=["reversed", "broadcast", "padded", "fortran"],
)
def test_arrays_are_timed_with_the_strides_that_the_kernel_runs_on(declared, array, timed, monkeypatch):
    seen = []
    monkeypatch.setattr(sampling, "_warm_samples", lambda _, arrays, *rest: seen.extend(arrays) or [1.0])
    assert time_once(SCALE.format(strides=declared), [array, np.zeros((6, 8), "int32", order="F")]).status == "ok"
    assert [each.strides for each in seen] == [timed, (32, 4)]
    np.testing.assert_array_equal(seen[0], array)


def test_a_search_takes_any_view_and_any_subclass_whatever_the_default_timeout_of_sockets(request):
    class Local(np.ndarray):
        pass

    socket.setdefaulttimeout(5)
    request.addfinalizer(lambda: socket.setdefaulttimeout(None))
    output = np.zeros((6, 8), "int32").view(Local)
    output.flags.writeable = False
    result = lw.tune(lw.parse(SCALE.format(strides="(s, t)")), trials=1, arguments=[GRID[::-1, ::2], output])
    assert [trial.status for trial in result.trials] == ["ok"]


@pytest.mark.parametrize(("text", "start", "shape"), [(APPEND, 0, (2, 8)), (DRAIN, 8, (8,))], ids=["fails", "idles"])
def test_a_program_that_uses_up_its_input_gets_it_back_for_every_call(text, start, shape, monkeypatch):
    seen, time_call = set(), sampling.time_call
    monkeypatch.setattr(sampling, "time_call", lambda run, arrays: seen.add(arrays[0][0]) or time_call(run, arrays))
    assert time_once(text, [np.array([start], "int32"), np.zeros(shape, "int32")]).status == "ok"
    assert seen == {start}


def test_sending_arrays_does_not_wait_for_the_worker():
    nursery = Nursery()
    worker = nursery.start_worker()
    try:
        while worker.process_id is None:
            assert worker.receive(time.monotonic() + 0.02) is None
        os.kill(worker.process_id, signal.SIGSTOP)
        worker.send("prepare", np.zeros(2**24, "uint8"))  # It is far more than a socket holds.
        assert worker.receive(0) is None
    finally:
        worker.stop()
        nursery.stop()
    assert not worker.is_alive
