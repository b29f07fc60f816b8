"""Real worker processes. The only signals go to processes that these tests start."""

import math
import os
import select
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import loopwright as lw
from loopwright.tuning import Candidate, LocalRunner, Tuner
from loopwright.tuning.task import make_task
from support.searches import branching_space, small_matmul

needs_pidfd = pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="this Python cannot watch a process")

#: Doubles an array, after a loop that cannot be optimized away.
PROGRAM = """
@T.prim_func
def main(x: T.Buffer((64,), "float32"), y: T.Buffer((64,), "float32")):
    for i, j in T.grid({rounds}, {rounds}):
        y[j % 64] = y[j % 64] * T.float32(0.5) + x[i % 64]
    for i in range(64):
        y[i] = x[i] * T.float32({factor})
"""


def candidate(rounds=1, factor=2):
    return Candidate(lw.Schedule(lw.parse(PROGRAM.format(rounds=rounds, factor=factor))))


def statuses(runner, *candidates):
    return [measurement.status for _, measurement in runner.measure(candidates, math.inf)]


def wait_for_the_end(process_handle):
    assert select.select([process_handle], [], [], 30)[0]
    os.close(process_handle)


@pytest.fixture(scope="module")
def runner():
    runner = LocalRunner()
    runner.open(make_task(candidate().func))
    assert statuses(runner, candidate()) == ["ok"]
    yield runner
    runner.close()


def test_workers_persist(runner):
    runner.build([candidate(6).text, candidate(7).text], math.inf)
    before = runner.process_ids
    assert set(statuses(runner, candidate(2), candidate(3), candidate(4))) <= {"ok", "slow"}
    assert runner.process_ids[: len(before)] == before


def test_a_wrong_output_does_not_count(runner):
    ((_, measurement),) = runner.measure([candidate(factor=2.0001)], math.inf)
    assert measurement.status == "wrong" and measurement.seconds is None and "but should be" in measurement.message


def test_a_slow_candidate_is_cut_short(runner):
    assert statuses(runner, candidate(rounds=40000)) == ["slow"]


def test_a_refused_build_costs_one_trial(runner):
    outside = Candidate(lw.Schedule(lw.parse(PROGRAM.format(rounds=1, factor=2).replace("x[i]", "x[i + 64]"))))
    assert statuses(runner, outside, candidate()) == ["unbuilt", "ok"]


def test_a_hang_costs_one_trial(runner, monkeypatch):
    hanging = candidate(rounds=10**8)
    runner.build([hanging.text], math.inf)
    monkeypatch.setattr(runner, "_timeout", 0.2)
    assert statuses(runner, hanging) == ["timeout"]
    monkeypatch.undo()
    assert statuses(runner, candidate()) == ["ok"]


def test_a_crash_costs_one_trial(runner):
    hanging = candidate(rounds=10**8)
    runner.build([hanging.text], math.inf)
    threading.Timer(0.2, os.kill, (runner.process_ids[0], signal.SIGSEGV)).start()
    (_, crash), (_, after) = runner.measure([hanging, candidate()], math.inf)
    assert (crash.status, after.status) == ("crashed", "ok") and "Segmentation fault" in crash.message


@needs_pidfd
def test_a_dead_builder_is_replaced(runner):
    for process in runner.process_ids[1:]:
        handle = os.pidfd_open(process)
        os.kill(process, signal.SIGKILL)
        wait_for_the_end(handle)
    assert statuses(runner, candidate(5))[0] in ("ok", "slow")


def test_a_batch_ends_before_a_slow_proposal_would_leave_it_untimed(runner, monkeypatch):
    clock, skipped = time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock() + skipped[0])

    def slow_proposals():
        for _ in range(8):
            skipped[0] += 1000
            yield candidate()

    assert len(list(runner.measure(slow_proposals(), clock() + 2500))) == 2


def test_a_deadline_does_not_wait_for_a_candidate(runner):
    hanging, timer = candidate(rounds=10**8), runner.process_ids[0]
    runner.build([hanging.text], math.inf)
    assert list(runner.measure([hanging], time.monotonic() + 0.1)) == []
    assert runner.process_ids[0] == timer


def test_a_symbolic_program_is_tuned_at_given_sizes():
    result = lw.tune(lw.ops.matmul("n", 32, 32), sizes={"n": 50}, space=branching_space, trials=3, strategy="random")
    assert len(result.trials) == 3 and result.seconds <= result.baseline_seconds
    a = np.arange(7 * 32, dtype="float32").reshape(7, 32)
    np.testing.assert_array_equal(lw.build(result.schedule)(a, np.eye(32, dtype="float32")), a)


def test_arguments_on_which_nothing_can_be_checked():
    arguments = [np.full((32, 32), 1e30, "float32") for _ in range(3)]
    with (
        Tuner(small_matmul(), arguments=arguments, strategy="random") as tuner,
        pytest.raises(lw.TuningError, match="nothing can be checked"),
    ):
        tuner.measure(tuner.ask())


SCRIPT = """
import signal
import loopwright as lw

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
print("started")
runner = lw.tuning.LocalRunner()
show = lambda progress: progress.count == 2 and print(*runner.process_ids, flush=True)
result = lw.tune(lw.ops.matmul(96, 96, 96), seconds=300, runner=runner, strategy="random", progress=show)
print(result.interrupted, lw.verify(result.schedule).checked > 0)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill -9"])
@needs_pidfd
def test_a_script_with_no_main_guard_is_stopped_and_leaves_no_worker(tmp_path, number):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True, process_group=0) as process:
        assert process.stdout.readline() == "started\n"
        workers = [os.pidfd_open(int(word)) for word in process.stdout.readline().split()]
        os.killpg(process.pid, number)
        assert process.stdout.read() == ("True True\n" if number == signal.SIGINT else "")
    assert len(workers) > 1
    for worker in workers:
        wait_for_the_end(worker)
