"""The time from a new process to a model's first result, and its memory, beside ONNX Runtime's.

    python benchmarks/models/startup.py

"running" is the most memory that is resident during twenty calls, once the `Model` has been dropped. "peak" includes
loading and building. The time includes starting Python and importing the library.
"""

import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from networks import CASES, inputs, onnx_file, ort_call


def most_resident() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def run_one(contender: str, case: str, path: str, start: str) -> None:
    arrays = inputs(case)
    if contender == "ort":
        call = ort_call(Path(path), arrays, len(os.sched_getaffinity(0)))
    else:
        import loopwright as lw

        kernel = lw.build(lw.models.from_onnx(path))
        call = lambda: kernel(*arrays)  # noqa: E731
    call()
    seconds, peak = time.time() - float(start), most_resident()
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
    for _ in range(20):
        call()
    print(json.dumps([seconds, most_resident(), max(peak, most_resident())]))


def main() -> None:
    print(f"{'':26}{'seconds':>8}{'running MiB':>13}{'peak MiB':>10}")
    for case in (case for case in CASES if case != "minilm_12"):
        path = onnx_file(case)
        with tempfile.TemporaryDirectory() as folder:
            for contender in ("ort", "cold", "cached"):
                command = [sys.executable, __file__, contender, case, str(path), str(time.time())]
                output = subprocess.check_output(command, env=os.environ | {"LOOPWRIGHT_CACHE_DIR": folder}, text=True)
                seconds, running, peak = json.loads(output)
                print(f"{case:16}{contender:10}{seconds:8.2f}{running:13.0f}{peak:10.0f}", flush=True)


if __name__ == "__main__":
    run_one(*sys.argv[1:]) if sys.argv[1:] else main()
