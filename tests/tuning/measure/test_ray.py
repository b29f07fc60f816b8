"""The Ray runner, on a private instance that these tests start."""

import os
import signal
import socket
import sys
import threading

import pytest

import loopwright as lw
from loopwright.backends.targets.cpu import host_target
from loopwright.tuning import Machine, RayRunner
from loopwright.tuning.measure.ray_runner import choose_machine
from support.searches import branching_space, small_matmul

pytestmark = pytest.mark.usefixtures("private_ray")


@pytest.mark.filterwarnings("ignore::loopwright.TuningWarning")
def test_a_worker_that_is_killed_costs_at_most_one_trial(tmp_path):
    runner, actors = RayRunner("local"), []

    def kill_the_worker(progress):
        actors.extend(runner.process_ids)
        if progress.count == 3:
            os.kill(actors[-1], signal.SIGKILL)

    options = {"space": branching_space, "strategy": "exhaustive", "database": tmp_path / "runs.db"}
    result = lw.tune(small_matmul(), trials=9, runner=runner, progress=kill_the_worker, **options)
    assert len(result.trials) == 9 and sum(trial.seconds is None for trial in result.trials) <= 1
    assert actors[0] != actors[-1] and os.getpid() not in actors
    assert not sys.modules["ray"].is_initialized()
    lw.verify(result.schedule)
    with lw.tuning.Database(tmp_path / "runs.db") as database:
        assert host_target().cpu in database.runs()[0].workload.machine


def test_only_one_kind_of_machine_is_chosen():
    old, new, own = (Machine(name, host_target()) for name in ("old", "new", "own"))
    assert choose_machine([new, old, old], own) == old
    assert choose_machine([old, own, old], own) == own


def test_a_closed_port_is_reported():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(lw.TuningError, match=f"{address} is unreachable"):
            lw.tune(small_matmul(), trials=1, runner=RayRunner(address))


def test_a_server_that_is_not_ray_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as server:

        def answer():
            with server.accept()[0] as connection:
                connection.recv(100)
                connection.sendall(b"HTTP/1.0 400 Bad Request\r\n\r\n")

        threading.Thread(target=answer, daemon=True).start()
        with pytest.raises(lw.TuningError, match="is not Ray"):
            lw.tune(small_matmul(), trials=1, runner=RayRunner(f"127.0.0.1:{server.getsockname()[1]}"))


@pytest.mark.parametrize("address", ["no port", "127.0.0.1:port", ":1"])
def test_a_malformed_address(address):
    with pytest.raises(lw.TuningError, match="HOST:PORT"):
        lw.tune(small_matmul(), trials=1, runner=RayRunner(address))


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(lw.TuningError, match=r"loopwright\[ray\]"):
        lw.tune(small_matmul(), trials=1, runner="ray")
