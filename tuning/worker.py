"""A process that serves a `Bench`, and the handle by which its parent talks to it.

The process is a fresh interpreter that runs this module, so it never imports the user's script. It ends as soon as its
parent does, even in the middle of a kernel that hangs.
"""

from __future__ import annotations

import contextlib
import os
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
from typing import Any, Literal

import attrs

from loopwright.ir.errors import LoopwrightError


@attrs.frozen
class Reply:
    """The `value` of a request, or the text of a LoopwrightError ("refused"), of another exception, or of a death."""

    outcome: Literal["done", "refused", "raised", "died"]
    value: Any


class Worker:
    """One request at a time. `started` is when the open request was sent, or None if there is none."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            # In a session of its own, it does not get the terminal's Ctrl-C.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        self.connection = Connection(ours.detach())
        self.started: float | None = None

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None

    def send(self, method: str, *arguments: Any) -> None:
        self.started = time.monotonic()
        with contextlib.suppress(OSError):  # `receive` reports the death.
            self.connection.send((method, arguments))

    def receive(self, deadline: float) -> Reply | None:
        """The reply to the open request, or None if the deadline comes first."""
        try:
            while not self.connection.poll(min(max(deadline - time.monotonic(), 0), 60)):
                if time.monotonic() >= deadline:
                    return None
            reply = Reply(*self.connection.recv())
        except (EOFError, OSError):
            reply = Reply("died", self._obituary())
        self.started = None
        return reply

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()
        self._errors.close()

    def _obituary(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.process.kill()
        status = self.process.wait()
        self._errors.seek(0)
        last_words = self._errors.read().decode(errors="replace").strip().splitlines()[-1:]
        ending = f"got the signal {signal.strsignal(-status)!r}" if status < 0 else f"ended with status {status}"
        return ": ".join([f"the worker {ending}", *last_words])


def serve(descriptor: int) -> None:
    """The main function of a worker."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    connection = Connection(descriptor)
    requests: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(connection.recv())
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    from loopwright.tuning.bench import Bench

    bench = Bench()
    while True:
        method, arguments = requests.get()
        try:
            reply = ("done", getattr(bench, method)(*arguments))
        except LoopwrightError as error:
            reply = ("refused", str(error))
        except Exception:
            reply = ("raised", traceback.format_exc())
        connection.send(reply)
