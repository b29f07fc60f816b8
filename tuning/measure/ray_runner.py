"""Measuring on the machines of a Ray cluster.

Each machine has one actor, which runs a `LocalRunner`, so there too compiling and timing take turns. Only machines of
one kind are used. An actor that dies is replaced, which costs the one candidate that it was timing.
"""

from __future__ import annotations

import collections
import contextlib
import math
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from loopwright.backends.targets.gpu import GpuTarget
from loopwright.backends.targets.parser import parse_target
from loopwright.ir.errors import ArgumentError, LoopwrightError
from loopwright.ir.stmt import PrimFunc
from loopwright.ir.text.parser import parse
from loopwright.tuning.errors import TuningError, TuningWarning
from loopwright.tuning.measure.local_runner import LocalRunner
from loopwright.tuning.measure.ray_cluster import connect
from loopwright.tuning.measure.runner import check_positive
from loopwright.tuning.search.trials import Candidate, Measurement
from loopwright.tuning.task import Machine, Task, check_data, this_machine
from loopwright.tuning.timing_settings import TimingSettings

_START_SECONDS, _BOOKING_SECONDS, _RELEASE_SECONDS = 60.0, 10.0, 1.5
_BATCH_PER_MACHINE = 8
#: A machine whose actor dies this often in a row is given up.
_MAX_DEATHS = 3


class _Station:
    """The actor. Clocks differ between machines, so it is told seconds, not deadlines."""

    def __init__(
        self,
        text: str,
        target: str,
        sizes: Mapping[str, int],
        arguments: Any,
        timing: TimingSettings,
        timeout: float | None,
    ) -> None:
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it to the CPUs that it books, which need not be all.
        func = parse(text)
        assert isinstance(func, PrimFunc)
        self._runner, self._deadline = LocalRunner(timeout), math.inf
        self._machine = self._runner.open(Task(func, target, sizes, arguments, timing))

    def identify(self) -> tuple[Machine, int]:
        return self._machine, os.getpid()

    def build(self, texts: Sequence[str], seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._runner.build(texts, self._deadline)

    def time(self, text: str) -> Measurement | None:
        return self._runner.time(text, self._deadline)

    def compare(self, texts: Sequence[str], seconds: float) -> list[Measurement] | None:
        return self._runner.compare_texts(texts, time.monotonic() + seconds)


@attrs.define(eq=False)
class _Host:
    """A machine, its actor, and the timings that the actor owes, in order."""

    node: str
    actor: Any
    process_id: int = 0
    deaths: int = 0
    owed: collections.deque[tuple[Any, Candidate]] = attrs.field(factory=collections.deque)


class RayRunner:
    """A runner on the cluster at `address`: HOST:PORT, ray://HOST:PORT, "auto", or "local" for a private instance.

    With no address it uses the connection that is open, or `RAY_ADDRESS`, or else a private instance. Every machine
    needs the same release of loopwright. `timeout` is as for `LocalRunner`.
    """

    def __init__(self, address: str | None = None, timeout: float | None = None) -> None:
        if not isinstance(address, str | None):
            raise ArgumentError(f"the address of a Ray cluster must be text, but is {type(address).__name__}")
        self.address = address
        self._timeout = None if timeout is None else check_positive("timeout", timeout)
        self._resources = contextlib.ExitStack()
        self._hosts: list[_Host] = []
        self.batch_size = _BATCH_PER_MACHINE

    @property
    def process_ids(self) -> list[int]:
        """Those of the actors, each on its own machine."""
        return [host.process_id for host in self._hosts]

    def open(self, task: Task) -> Machine:
        self.close()
        check_data(task)
        self._ray = self._resources.enter_context(connect(self.address))
        self._task = (task.func.script(), task.target, dict(task.sizes), task.arguments, task.timing)
        target = parse_target(task.target)
        self._needs_gpu = isinstance(target, GpuTarget) and not target.is_simulated
        busy, self._spared = self._count_busy_cpus(), dict[str, float]()
        # Two nodes on one machine would disturb each other's timings.
        usable = [node for node in self._ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        nodes = {(node["NodeManagerHostname"], node["NodeManagerAddress"]): node["NodeID"] for node in usable}
        self._hosts = [_Host(node, self._start_actor(node)) for node in nodes.values()]
        if busy:
            self._make_room(busy)
        machines, cause, deadline = {}, "it has no node with a CPU", time.monotonic() + _START_SECONDS
        for host in self._hosts:
            try:
                machines[host] = self._identify(host, deadline)
            except self._ray.exceptions.RayError as error:
                cause = str(error).strip().splitlines()[-1]
        if not machines:
            raise TuningError(f"no machine of the Ray cluster can measure: {cause}")
        own = None
        with contextlib.suppress(LoopwrightError):
            own = this_machine(task.target, task.timing.threads)
        self._machine = choose_machine(list(machines.values()), own)
        for host in [host for host in self._hosts if host not in machines or machines[host].name != self._machine.name]:
            reason = f"its CPU is another: {machines[host].name}" if host in machines else cause
            self._give_up(host, reason)
        self.batch_size = _BATCH_PER_MACHINE * len(self._hosts)
        return self._machine

    def measure(self, candidates: Iterable[Candidate], deadline: float) -> Iterator[tuple[Candidate, Measurement]]:
        for host in self._hosts:
            host.owed.clear()
        self._hand_out(list(candidates), deadline)
        while busy := {host.owed[0][0]: host for host in self._hosts if host.owed}:
            done, _ = self._ray.wait(list(busy), timeout=_timeout(deadline))
            if not done:
                return
            host = busy[done[0]]
            reference, candidate = host.owed.popleft()
            try:
                measurement, host.deaths = self._fetch(reference, math.inf), 0
            except self._ray.exceptions.RayError:
                measurement = Measurement("crashed", message="the Ray worker died")
                rest = [each for _, each in host.owed]
                self._replace(host, deadline)
                self._hand_out(rest, deadline)
            if measurement is not None:
                yield candidate, measurement

    def compare(self, candidates: Sequence[Candidate], deadline: float) -> list[Measurement] | None:
        texts = [candidate.text for candidate in candidates]
        while self._hosts and (seconds := deadline - time.monotonic()) > 0:
            try:
                measurements: list[Measurement] | None = self._fetch(
                    self._hosts[0].actor.compare.remote(texts, seconds), deadline
                )
                return measurements
            except self._ray.exceptions.GetTimeoutError:
                break
            except self._ray.exceptions.RayError:
                self._replace(self._hosts[0], deadline)
        return None

    def close(self) -> None:
        with self._resources:
            while self._hosts:
                self._ray.kill(self._hosts.pop().actor)

    def _count_busy_cpus(self) -> float:
        """Ray's public calls do not say on which nodes they are. Those of an earlier search take a moment to return."""
        deadline, total = time.monotonic() + _RELEASE_SECONDS, self._ray.cluster_resources().get("CPU", 0)
        while (busy := total - self._ray.available_resources().get("CPU", 0)) > 0 and time.monotonic() < deadline:
            time.sleep(0.1)
        if busy > 0:
            message = f"other work holds {busy:g} of the Ray cluster's {total:g} CPUs, and may disturb the timings"
            warnings.warn(message, TuningWarning, stacklevel=1)
        return max(float(busy), 0)

    def _make_room(self, busy: float) -> None:
        """An actor that does not start is waiting for a CPU that is in use. Another then asks for fewer."""
        answers = {host.actor.identify.remote(): host for host in self._hosts}
        patience = _BOOKING_SECONDS if len(answers) > 1 else 0
        for waiting in self._ray.wait(list(answers), num_returns=len(answers), timeout=patience)[1]:
            host = answers[waiting]
            self._ray.kill(host.actor)
            self._spared[host.node] = busy
            host.actor = self._start_actor(host.node)

    def _start_actor(self, node: str) -> Any:
        place = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        resources: dict[str, float] = next(
            (each["Resources"] for each in self._ray.nodes() if each["NodeID"] == node), {}
        )
        # It takes all the CPUs that it can, so that Ray starts nothing else there.
        cpus = max(math.floor(resources.get("CPU", 0) - self._spared.get(node, 0)), 0)
        gpus = min(resources.get("GPU", 0), 1) if self._needs_gpu else 0
        options = {"num_cpus": cpus, "num_gpus": gpus, "scheduling_strategy": place}
        return self._ray.remote(_Station).options(**options).remote(*self._task, self._timeout)

    def _identify(self, host: _Host, deadline: float) -> Machine:
        answer: tuple[Machine, int] = self._ray.get(host.actor.identify.remote(), timeout=_timeout(deadline))
        machine, host.process_id = answer
        return machine

    def _fetch(self, reference: Any, deadline: float) -> Any:
        """An actor's answer. An exception in the actor is raised as itself, so a RayError is the cluster's."""
        try:
            return self._ray.get(reference, timeout=_timeout(deadline))
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from None

    def _hand_out(self, candidates: Sequence[Candidate], deadline: float) -> None:
        for position, host in enumerate(self._hosts):
            if share := candidates[position :: len(self._hosts)]:
                host.actor.build.remote([candidate.text for candidate in share], deadline - time.monotonic())
                host.owed.extend((host.actor.time.remote(candidate.text), candidate) for candidate in share)

    def _replace(self, host: _Host, deadline: float) -> None:
        self._ray.kill(host.actor)
        host.owed.clear()
        host.deaths += 1
        if host.deaths >= _MAX_DEATHS:
            return self._give_up(host, f"its worker died {host.deaths} times in a row")
        host.actor = self._start_actor(host.node)
        try:
            if self._identify(host, min(deadline, time.monotonic() + _START_SECONDS)).name != self._machine.name:
                self._give_up(host, "its CPU has changed")
        except self._ray.exceptions.RayError:
            self._give_up(host, "its worker died, and no other started in time")

    def _give_up(self, host: _Host, reason: str) -> None:
        self._ray.kill(host.actor)
        self._hosts.remove(host)
        warnings.warn(f"the Ray node {host.node[:12]} is left out, as {reason}", TuningWarning, stacklevel=1)


def choose_machine(machines: Sequence[Machine], own: Machine | None) -> Machine:
    """The kind on which to measure: the caller's own, where the kernel will probably run, or else the commonest."""
    counts = collections.Counter(machine.name for machine in machines)
    return max(machines, key=lambda each: (own is not None and each.name == own.name, counts[each.name], each.name))


def _timeout(deadline: float) -> float | None:
    return None if deadline == math.inf else max(deadline - time.monotonic(), 0)
