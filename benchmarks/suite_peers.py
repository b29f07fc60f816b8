"""The suite's peers, each in a process of its own.

In one process, their thread pools disturb each other: TVM pins threads, and OpenMP's can end up sharing one core.
"""

import functools
import multiprocessing
import os
from pathlib import Path

from suite_programs import PROGRAMS, arguments
from timing import fastest_call

# isort: split
import numpy as np

import loopwright as lw

# A library that allocates its result must not pay for fresh pages on every call.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**31)}
#: For each peer, the library and its environment. PyTorch runs both ways, and the faster one counts.
SETTINGS = {
    "NumPy": ("NumPy", _KEEP_MEMORY),
    "PyTorch": ("PyTorch", _KEEP_MEMORY),
    "PyTorch pinned": ("PyTorch", {**_KEEP_MEMORY, "OMP_PROC_BIND": "true"}),
    "TVM": ("TVM", _KEEP_MEMORY),
}


class Peer:
    def __init__(self, name: str, tvm_folder: Path | None) -> None:
        self.library, environment = SETTINGS[name]
        context, before = multiprocessing.get_context("spawn"), dict(os.environ)
        self._pipe, other_end = context.Pipe()
        os.environ.update(environment)
        context.Process(target=_serve, args=(other_end, self.library, tvm_folder), daemon=True).start()
        other_end.close()
        os.environ.clear()
        os.environ.update(before)

    def load(self, program: str) -> np.ndarray | None:
        """Prepare a program, and give its result, or None if the library has no call for it."""
        self._pipe.send(program)
        return self._pipe.recv()

    def fastest_call(self, seconds: float) -> float:
        self._pipe.send(seconds)
        return self._pipe.recv()


def _serve(pipe, library: str, tvm_folder: Path | None) -> None:
    call = None
    while True:
        try:
            request = pipe.recv()
        except EOFError:
            return
        if not isinstance(request, str):
            pipe.send(fastest_call(call, request))
            continue
        arrays = arguments(PROGRAMS[request].func)
        if library == "TVM":
            call, result = _build_in_tvm(tvm_folder, request, arrays)
            call()
            pipe.send(result.numpy())
        else:
            call = PROGRAMS[request].peers(*arrays).get(library)
            pipe.send(call and np.asarray(call()))


def _build_in_tvm(folder: Path, name: str, arrays: list[np.ndarray]):
    import tvm_peer

    trace = lw.Trace.from_python((folder / "tvm-best" / f"{name}.py").read_text())
    sch = tvm_peer.replay_json(tvm_peer.parse((folder / f"{name}.tir").read_text()), trace.as_json())
    tensors = tvm_peer.tensors(arrays)
    return functools.partial(tvm_peer.build(sch), *tensors), tensors[-1]
