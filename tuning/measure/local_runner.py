"""Measuring on this machine, in persistent worker processes.

There is a builder for each core, and one timer. They take turns: all builders compile a batch, and then the timer has
the machine to itself. A worker that dies or hangs is replaced, which costs the one candidate that it was working on.
"""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import wait

import attrs
import numpy as np

from loopwright.backends.targets.host import available_cores
from loopwright.tuning.errors import TuningError
from loopwright.tuning.measure.checks import Placement
from loopwright.tuning.measure.runner import check_positive
from loopwright.tuning.measure.worker import Nursery, Reply, Worker
from loopwright.tuning.search.trials import Candidate, Measurement
from loopwright.tuning.task import Machine, Task, check_data, this_machine

#: One process proposes the candidates, and cannot feed more builders than this.
_MAX_BUILDERS = 8
_KEPT_BUILDS = 1024
#: Until one candidate is done, nothing tells slow from stuck, so only a very long wait counts as a hang.
_FIRST_TIMEOUT = 300.0
#: Later, a build or a timing may take this many times as long as the first that succeeded, and some seconds more.
_TIMEOUT_RATIO, _TIMEOUT_SLACK = 10.0, 3.0


class LocalRunner:
    """The default runner. `timeout` is the seconds that one build or one timing may take; by default it adapts."""

    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = None if timeout is None else check_positive("timeout", timeout)
        self._builder_count = min(available_cores(), _MAX_BUILDERS)
        self._first_batch_size = self.batch_size = max(12, 2 * self._builder_count)
        self._nursery: Nursery | None = None
        self._builders: list[Worker] = []
        self._timer: Worker | None = None
        self._is_preparing = False
        self._building: dict[Worker, str] = {}
        self._built: dict[str, tuple[bytes, float] | Measurement] = {}
        self._usual: dict[str, float] = {}

    def open(self, task: Task) -> Machine:
        self.close()
        check_data(task)
        machine = this_machine(task.target, task.timing.threads)
        self._task, self._built, self._usual, self.batch_size = task, {}, {}, self._first_batch_size
        self._start_timer()
        self._builders = [self._start_worker() for _ in range(self._builder_count)]
        return machine

    def measure(self, candidates: Iterable[Candidate], deadline: float) -> Iterator[tuple[Candidate, Measurement]]:
        taken: list[Candidate] = []
        # Building stops early enough for what was built to be timed.
        cutoff = deadline - min(self._usual.get("time", 0) * self.batch_size / 2, _left(deadline) / 3)

        def texts() -> Iterator[str]:
            """Making a candidate cannot be cut short, and a late one would leave the whole batch untimed."""
            start, longest = time.monotonic(), 0.0
            for candidate in candidates:
                taken.append(candidate)
                text = candidate.text
                longest = max(longest, time.monotonic() - start)
                yield text
                if (start := time.monotonic()) + longest + self._usual.get("build", 0) > cutoff:
                    return

        self.build(texts(), cutoff)
        # Cores idle at both ends of a batch, and the more a search knows, the less one batch's times change its course.
        self.batch_size = min(max(len(self._built) // 4, self._first_batch_size), 2 * self._first_batch_size)
        for candidate in taken:
            if (measurement := self.time(candidate.text, deadline)) is not None:
                yield candidate, measurement

    def compare(self, candidates: Sequence[Candidate], deadline: float) -> list[Measurement] | None:
        return self.compare_texts([candidate.text for candidate in candidates], deadline)

    def close(self) -> None:
        for process in filter(None, [*self._builders, self._timer, self._nursery]):
            process.stop()
        self._builders, self._timer, self._nursery, self._building = [], None, None, {}

    @property
    def process_ids(self) -> list[int]:
        """Those of the timer and then of the builders, as far as they have started."""
        workers = [*filter(None, [self._timer]), *self._builders]
        return [worker.process_id for worker in workers if worker.is_alive and worker.process_id]

    # The same on program texts, which is how a remote machine gets its candidates.

    def compare_texts(self, texts: Sequence[str], deadline: float) -> list[Measurement] | None:
        self.build(texts, deadline)
        measurements = [self.time(text, deadline, is_leader=True) for text in texts]
        return None if None in measurements else list(filter(None, measurements))

    def build(self, texts: Iterable[str], deadline: float) -> None:
        """Compile on all cores, while `texts` are still being made. No builder is at work when this returns."""
        for old in list(self._built)[:-_KEPT_BUILDS]:
            del self._built[old]
        source, waiting = iter(texts), collections.deque[str]()
        try:
            while time.monotonic() < deadline:
                if (text := next(source, None)) is None and not waiting and not self._building:
                    break
                if text is not None and text not in self._built:
                    waiting.append(text)
                self._dispatch(waiting)
                self._collect(deadline if text is None else 0)
                self._dispatch(waiting)
        finally:
            for worker in list(self._building):
                self._dismiss(worker)

    def time(self, text: str, deadline: float, is_leader: bool = False) -> Measurement | None:
        """Check and time what `build` made of a text. None if the deadline came first, here or there."""
        built = self._built.get(text)
        if not isinstance(built, tuple):
            return built
        code, build_seconds = built
        measurement = self._time(code, deadline, is_leader)
        return measurement and attrs.evolve(measurement, build_seconds=build_seconds)

    def _time(self, code: bytes, deadline: float, is_leader: bool) -> Measurement | None:
        if (timer := self._ready_timer(deadline)) is None or (start := time.monotonic()) >= deadline:
            return None
        limit = self._limit("time")
        timer.send("time", code, is_leader)
        if (reply := timer.receive(min(start + limit, deadline))) is None:
            if start + limit > deadline:
                return None
            timer.stop()
            return Measurement("timeout", message=f"it was still running after {limit:.1f} s")
        if reply.outcome in ("raised", "died"):
            timer.stop()  # Its memory, or its device, may be in any state.
        if reply.outcome != "done":
            return _failure(reply)
        measurement: Measurement = reply.value
        if measurement.status == "ok":
            self._usual["time"] = min(self._usual.get("time", math.inf), time.monotonic() - start)
        return measurement

    def _limit(self, job: str) -> float:
        usual = self._usual.get(job)
        asked = self._task.timing.estimate_seconds(0) if job == "time" else 0
        return self._timeout or (_FIRST_TIMEOUT + asked if usual is None else _TIMEOUT_RATIO * usual + _TIMEOUT_SLACK)

    def _dispatch(self, waiting: collections.deque[str]) -> None:
        while waiting and len(self._building) < self._builder_count:
            worker = next((each for each in self._builders if each not in self._building), None)
            if worker is None:
                self._builders.append(self._start_worker())
            elif not worker.is_alive:
                self._dismiss(worker)
            else:
                self._building[worker] = waiting.popleft()
                worker.send("time_build", self._building[worker], self._task.target)

    def _collect(self, deadline: float) -> None:
        """Take the builds that are done or overdue, after waiting for the first until the deadline."""
        limit = self._limit("build")
        if busy := list(self._building):
            wait([worker.connection for worker in busy], _left(min(deadline, *(each.due(limit) for each in busy))))
        for worker in busy:
            start = worker.started or 0
            if (reply := worker.receive(0)) is not None:
                self._built[self._building.pop(worker)] = reply.value if reply.outcome == "done" else _failure(reply)
                if reply.outcome == "done":
                    self._usual.setdefault("build", time.monotonic() - start)
            elif time.monotonic() >= worker.due(limit):
                message = f"it was still compiling after {limit:.1f} s"
                self._built[self._building[worker]] = Measurement("timeout", message=message)
                self._dismiss(worker)

    def _dismiss(self, builder: Worker) -> None:
        builder.stop()
        self._builders.remove(builder)
        self._building.pop(builder, None)

    def _start_worker(self) -> Worker:
        if self._nursery is not None and not self._nursery.is_alive:
            self._nursery.stop()
            self._nursery = None
        self._nursery = self._nursery or Nursery(self._task.timing.threads)
        return self._nursery.start_worker()

    def _start_timer(self) -> Worker:
        if self._timer is not None:
            self._timer.stop()
        task, self._timer, self._is_preparing = self._task, self._start_worker(), True
        # A subclass, such as a mapped file, would be copied by pickling, and might not exist in the worker.
        arguments = task.arguments and [np.asarray(x) if isinstance(x, np.ndarray) else x for x in task.arguments]
        placements = arguments and list(map(Placement.of, arguments))
        self._timer.send("prepare", task.func.script(), dict(task.sizes), arguments, task.timing, placements)
        return self._timer

    def _ready_timer(self, deadline: float) -> Worker | None:
        """The timer, once it has its reference and is done with any request that a deadline cut off."""
        timer, attempts = self._timer, 2
        while True:
            if timer is None or not timer.is_alive:
                timer, attempts = self._start_timer(), attempts - 1
            if timer.started is None:
                return timer
            overdue = math.inf if self._is_preparing else timer.due(self._limit("time"))
            if (reply := timer.receive(min(deadline, overdue))) is None:
                if overdue > deadline:
                    return None
                timer.stop()
            elif self._is_preparing and reply.outcome != "done" and (reply.outcome != "died" or attempts <= 0):
                timer.stop()
                raise TuningError(f"candidates cannot be checked, for lack of a reference: {reply.value}")
            else:
                self._is_preparing = False


def _failure(reply: Reply) -> Measurement:
    return Measurement("unbuilt" if reply.outcome == "refused" else "crashed", message=reply.value)


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)
