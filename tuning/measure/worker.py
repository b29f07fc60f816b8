"""Processes that serve a `Bench`, and the handles by which the tuner talks to them.

A *nursery* is a fresh interpreter that imports the compiler once, and then only forks. So a worker never sees the
user's script, threads or devices, and a dead one is replaced in milliseconds. Each process ends as soon as the tuner's
does, even in the middle of a kernel that hangs.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib
import os
import pickle
import queue
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, BinaryIO, Literal

import attrs
import numpy as np

from loopwright.ir.errors import LoopwrightError

#: How long a worker may take to start, on a machine that is very busy.
_START_SECONDS = 120.0
_PRELOADED = ("tuning.measure.bench", "backends.codegen", "backends.nests.objects", "backends.runtime.services")


@attrs.frozen
class Reply:
    """The `value` of a request, or the text of a LoopwrightError ("refused"), of another exception, or of a death."""

    outcome: Literal["done", "refused", "raised", "died"]
    value: Any


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    """Sockets that block, even if the user's program has set a default timeout."""
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)
    return pair


class Nursery:
    """It and its workers write their errors to one nameless file. Their kernels run on `threads`, or else on all."""

    def __init__(self, threads: int | None = None) -> None:
        self._socket, theirs = _socket_pair()
        self._errors = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - it lives as long as the process
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        if threads is not None:
            environment["LOOPWRIGHT_NUM_THREADS"] = str(threads)
        with theirs:
            # In a process group of its own, it does not get the terminal's Ctrl-C.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import breed; breed({theirs.fileno()})"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=[theirs.fileno()],
                env=environment,
                process_group=0,
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def start_worker(self) -> Worker:
        ours, theirs = _socket_pair()
        with theirs, contextlib.suppress(OSError):  # The worker's first reply reports the death.
            socket.send_fds(self._socket, [b"."], [theirs.fileno()])
        return Worker(Connection(ours.detach()), open(os.dup(self._errors.fileno()), "rb", buffering=0))

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close()
        self._errors.close()


class Worker:
    """One request at a time. `started` is when work on the open request began, or None if there is none."""

    def __init__(self, connection: Connection, errors: BinaryIO) -> None:
        self.connection = connection
        self.process_id: int | None = None
        self.started: float | None = None
        self._errors, self._errors_before = errors, 0
        self._upload: _Upload | None = None

    @property
    def is_alive(self) -> bool:
        """A death in the middle of a request shows only once `receive` has reported it."""
        if self.started is None and not self.connection.closed:
            self.receive(0)
        return not self.connection.closed

    def due(self, seconds: float) -> float:
        """When the open request will have taken `seconds`. The time that the worker needs to start does not count."""
        return (self.started or 0) + (_START_SECONDS if self.process_id is None else seconds)

    def send(self, method: str, *arguments: Any) -> None:
        self.started, self._errors_before = time.monotonic(), os.fstat(self._errors.fileno()).st_size
        arrays: list[pickle.PickleBuffer] = []
        request = pickle.dumps((method, arguments), protocol=5, buffer_callback=arrays.append)
        if arrays:
            self._upload = _Upload(self.connection, request, [array.raw() for array in arrays])
        else:
            with contextlib.suppress(OSError):  # `receive` reports the death.
                self.connection.send((request, []))

    def receive(self, deadline: float) -> Reply | None:
        """The reply to the open request, or None if the deadline comes first."""
        try:
            while True:
                if not self.connection.poll(min(max(deadline - time.monotonic(), 0), 60)):
                    if time.monotonic() >= deadline:
                        return None
                elif isinstance(message := self.connection.recv(), int):
                    self.process_id, self.started = message, self.started and time.monotonic()
                else:
                    self.started = None
                    return Reply(*message)
        except (EOFError, OSError):
            reply, self.process_id = Reply("died", self._obituary()), None
            self.stop()
            return reply

    def stop(self) -> None:
        """A worker that has yet to start ends by itself, when it finds its connection closed."""
        if self.process_id is not None and not self.connection.closed and not self.connection.poll():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process_id, signal.SIGKILL)
            self.connection.poll(1)
        if self._upload is not None:
            self._upload.cancel()
        self.connection.close()
        self._errors.close()
        self.started = None

    def _obituary(self) -> str:
        text = os.pread(self._errors.fileno(), 2**16, self._errors_before).decode(errors="replace")
        causes = [line for line in text.splitlines() if "error" in line.lower() and not line.startswith(" ")]
        return ": ".join(["the worker died", *causes[:1]])


class _Upload:
    """Sends a request and its arrays from a thread. Large ones take seconds, during which a deadline may come."""

    def __init__(self, connection: Connection, request: bytes, arrays: list[memoryview]) -> None:
        self._socket = socket.socket(fileno=os.dup(connection.fileno()))
        self._socket.setblocking(True)  # Or a default timeout for sockets would apply to the connection too.
        self._thread = threading.Thread(target=self._send, args=(connection, request, arrays), daemon=True)
        self._thread.start()

    def cancel(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._socket.close()

    def _send(self, connection: Connection, request: bytes, arrays: list[memoryview]) -> None:
        with contextlib.suppress(OSError):  # `Worker.receive` reports the death.
            connection.send((request, [array.nbytes for array in arrays]))
            for array in arrays:
                self._socket.sendall(array)


def _receive_request(connection: Connection) -> Any:
    request, sizes = connection.recv()
    arrays = [np.empty(size, np.uint8).data for size in sizes]
    for rest in arrays:
        while rest:
            if not (count := os.readv(connection.fileno(), [rest])):
                raise EOFError
            rest = rest[count:]
    return pickle.loads(request, buffers=arrays)


def breed(descriptor: int) -> None:
    """The main function of a nursery: fork a worker for each connection that it is sent."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for name in _PRELOADED:
        importlib.import_module(f"loopwright.{name}")
    # A build makes many objects that live until it ends, and looking for cycles among them is wasted time.
    gc.freeze()
    gc.set_threshold(100_000)
    orders = socket.socket(fileno=descriptor)
    while descriptors := socket.recv_fds(orders, 1, 1)[1]:
        if os.fork() == 0:
            orders.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _serve(Connection(descriptors[0]))
        os.close(descriptors[0])


def _serve(connection: Connection) -> None:
    from loopwright.tuning.measure.bench import Bench

    requests: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(_receive_request(connection))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    bench = Bench()
    connection.send(os.getpid())
    while True:
        method, arguments = requests.get()
        try:
            reply = ("done", getattr(bench, method)(*arguments))
        except LoopwrightError as error:
            reply = ("refused", str(error))
        except Exception:
            reply = ("raised", traceback.format_exc())
        connection.send(reply)
