"""The Ray runner, on a private instance that these tests start."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from unittest import mock

import pytest

import loopwright as lw
from loopwright.backends.targets.cpu import host_target
from loopwright.backends.targets.host import available_cores
from loopwright.tuning import Machine, RayRunner
from loopwright.tuning.measure import ray_cluster, ray_runner
from loopwright.tuning.measure.ray_runner import choose_machine
from loopwright.tuning.task import make_task
from support.searches import branching_space, needs_ray, small_matmul

pytestmark = pytest.mark.usefixtures("private_ray")


@pytest.mark.filterwarnings("ignore::loopwright.TuningWarning")
@needs_ray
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


@needs_ray
def test_an_open_connection_with_a_cpu_in_use_still_times_on_all_cores(monkeypatch):
    """The private instance has one CPU, so Ray gives its workers one OpenMP thread."""
    monkeypatch.setattr(ray_cluster, "thread_count", lambda: "")  # As on a cluster that we did not start.
    runner = RayRunner()
    with ray_cluster.connect("local") as ray, contextlib.closing(runner):
        other = ray.remote(num_cpus=1)(type("Other", (), {"ready": lambda self: True})).remote()
        ray.get(other.ready.remote())
        while ray.available_resources().get("CPU"):
            time.sleep(0.05)
        monkeypatch.setenv("RAY_ADDRESS", "auto")
        with pytest.warns(lw.TuningWarning, match="other work holds 1 of the Ray cluster's 1 CPUs"):
            assert runner.open(make_task(small_matmul())).target.cores == available_cores()


@pytest.mark.parametrize(("target", "gpus"), [("cuda", 1), ("cuda -arch=sm_90", 1), ("cuda-sim", 0), ("llvm", 0)])
def test_an_actor_books_the_free_cpus_and_a_gpu_if_it_needs_one(monkeypatch, target, gpus):
    """Of two nodes, the second has a CPU in use."""
    node = {"Alive": True, "Resources": {"CPU": 8, "GPU": 2}}
    nodes = [node | dict.fromkeys(("NodeID", "NodeManagerHostname", "NodeManagerAddress"), name) for name in "ab"]
    ray = mock.MagicMock(nodes=lambda: nodes, wait=lambda answers, **_: (answers[:1], answers[1:]))
    ray.cluster_resources.return_value, ray.available_resources.return_value = {"CPU": 16}, {"CPU": 15}
    options = ray.remote.return_value.options
    options.side_effect = lambda **_: mock.MagicMock()
    ray.get.return_value = Machine("remote", host_target()), 1
    monkeypatch.setattr(ray_runner, "connect", lambda address: contextlib.nullcontext(ray))
    monkeypatch.setattr(ray_runner, "_RELEASE_SECONDS", 0)
    with pytest.warns(lw.TuningWarning, match="other work"):
        RayRunner().open(make_task(small_matmul(), target))
    booked = [(call.kwargs["num_cpus"], call.kwargs["num_gpus"]) for call in options.call_args_list]
    assert booked == [(8, gpus), (8, gpus), (7, gpus)]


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
