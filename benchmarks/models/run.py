"""Whole models beside the faster of ONNX Runtime and PyTorch, in float32 at batch 1. Above 1 favours loopwright.

    python benchmarks/models/run.py
    python benchmarks/models/run.py resnet18 --compile --inductor
    python benchmarks/models/run.py minilm_128 --tune 120

Each case runs in a process of its own, and every contender's result is checked first.
"""

import argparse
import copy
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1]))

from timing import Race

# isort: split
import numpy as np
from networks import CASES, inputs, module, onnx_file, ort_call

import loopwright as lw

#: Of the largest result. The contenders sum in different orders, through up to fifty layers.
TOLERANCE = 1e-4


def measure(case: str, options: argparse.Namespace) -> dict[str, object]:
    import torch

    arrays, path, network = inputs(case), onnx_file(case), module(CASES[case][0])
    torch.set_grad_enabled(False)
    tensors, model = list(map(torch.from_numpy, arrays)), lw.models.from_onnx(path)
    peers = {"ort": ort_call(path, arrays, torch.get_num_threads()), "torch": functools.partial(network, *tensors)}
    if tensors[0].ndim == 4:
        turned = copy.deepcopy(network).to(memory_format=torch.channels_last)
        peers["torch_channels_last"] = functools.partial(turned, tensors[0].to(memory_format=torch.channels_last))
    ours, ready = {"onnx": functools.partial(lw.build(model), *arrays)}, {}
    if options.tune:
        sizes = {name: CASES[case][1] for name in model.sizes if name == "sequence_length"}
        result = lw.tune(expected := model.expecting(**sizes), seconds=options.tune, seed=0)
        ours["tuned"] = functools.partial(lw.build(expected, schedules=result.schedules), *arrays)
    for label, backend in (("compile", "loopwright"), ("inductor", "inductor")):
        if getattr(options, label):
            ours[label], start = functools.partial(torch.compile(network, backend=backend), *tensors), time.time()
            ours[label]()
            ready[label] = time.time() - start
    expected = peers["ort"]()
    for name, call in (peers | ours).items():
        if not np.abs(np.asarray(call()) - expected).max() <= TOLERANCE * np.abs(expected).max():
            raise SystemExit(f"the result of {name} differs from ONNX Runtime's")
    race = Race(peers | ours, rounds=7, seconds=0.15, pause=0.1)
    peer = min(peers, key=race.seconds)
    ratios = {name: race.speedup(name, peer) for name in ours}
    return {"peer": peer, "seconds": race.seconds(peer), "ratios": ratios, "ready": ready}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--compile", action="store_true", help='also torch.compile(backend="loopwright")')
    parser.add_argument("--inductor", action="store_true", help="also Inductor, with frozen weights")
    parser.add_argument("--tune", type=float, default=0, metavar="SECONDS", help="also after tuning for this long")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(options.one, options)))
        return 0
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()}; the cases are {', '.join(CASES)}")
    rows = []
    for case in options.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:  # So that the times to compile are cold ones.
            settings = {"TORCHINDUCTOR_FREEZING": "1", "TORCHINDUCTOR_CACHE_DIR": folder, "LOOPWRIGHT_CACHE_DIR": ""}
            command = [sys.executable, *sys.argv, "--one", case]
            child = subprocess.run(command, capture_output=True, text=True, env=os.environ | settings, check=False)
        if child.returncode:
            raise SystemExit(f"{case} failed:\n{child.stderr[-2000:]}")
        rows.append(row := json.loads(child.stdout.splitlines()[-1]))
        ready = {name: f" (ready in {seconds:.1f} s)" for name, seconds in row["ready"].items()}
        ratios = "   ".join(f"{name} {ratio:.2f}x{ready.get(name, '')}" for name, ratio in row["ratios"].items())
        print(f"{case:14} {row['peer']:6}{row['seconds'] * 1e3:7.2f} ms   {ratios}", flush=True)
    for name in rows[0]["ratios"]:
        ratios = [row["ratios"][name] for row in rows]
        print(f"{name}: geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")
    return 0


if __name__ == "__main__":
    sys.exit(main())
