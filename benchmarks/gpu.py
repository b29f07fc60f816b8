"""Check the GPU back end on a real GPU, and time it beside PyTorch. It needs the `cuda` extra, and PyTorch with CUDA.

python benchmarks/gpu.py --corpus ../shared/corpus
python benchmarks/gpu.py --only softmax --tune 60

Both sides run on the same device arrays, without TF32, and are timed with events around a CUDA graph of many calls.
With `--target cuda-sim`, it only checks results, against PyTorch on the CPU, and gives no times.
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

from suite_programs import PROGRAMS, arguments

# isort: split
import torch
from torch.nn import functional

import loopwright as lw

ROUNDS = 5
#: The ratios to PyTorch that the back end aims for.
AIMS = {"matmul_4096": 0.8, "softmax": 1.0, "layernorm": 1.0}


def _plain(function):
    return lambda *inputs: lambda: function(*inputs)


def _convolution(x, weights, bias=None, groups=1):
    """Channels last, with the weights converted beforehand."""
    x, weights = x.permute(0, 3, 1, 2), weights.contiguous(memory_format=torch.channels_last)
    finish = torch.relu_ if bias is not None else lambda result: result
    return lambda: finish(functional.conv2d(x, weights, bias, padding=1, groups=groups)).permute(0, 2, 3, 1)


def _blur(x):
    rows = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]) / 3
    return (rows[:-2] + rows[1:-1] + rows[2:]) / 3


#: Each takes the inputs, and gives a call that returns the result. PyTorch multiplies no uint8 matrices on a GPU.
PEERS = {
    **dict.fromkeys(("matmul_4096", "matmul", "matmul_prime", "gemv"), _plain(torch.matmul)),
    "matmul_int8": _plain(lambda a, b: (a.double() @ b.double()).int()),
    "dense_relu": _plain(lambda x, w, bias: functional.linear(x, w, bias).relu_()),
    "batch_matmul": _plain(lambda q, k: torch.bmm(q, k.mT)),
    "conv2d": lambda x, w, bias: _convolution(x, w.permute(3, 2, 0, 1), bias),
    "depthwise": lambda x, w: _convolution(x, w.permute(2, 0, 1)[:, None], groups=w.shape[-1]),
    "softmax": _plain(lambda x: torch.softmax(x, -1)),
    "layernorm": _plain(lambda x, gamma, beta: functional.layer_norm(x, gamma.shape, gamma, beta)),
    "norm": _plain(lambda x: torch.linalg.vector_norm(x, dim=(1, 2))),
    "blur": _plain(_blur),
    "transpose_add": _plain(lambda a, b: torch.add(b, a.T, alpha=2)),
}
UNFAIR = {"matmul_int8"}


def time_peer(call, calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(calls):
            call()
    samples = []
    for _ in range(10):
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1000 / calls)
    return min(samples)


def run_program(name: str, target: str, tune_seconds: float) -> bool:
    func = PROGRAMS[name].func if name in PROGRAMS else lw.ops.matmul(4096, 4096, 4096)
    tuned = lw.tune(func, target=target, seconds=tune_seconds).schedule if tune_seconds else None
    kernel = lw.build(tuned or lw.auto_schedule(func, target=target), target)
    tensors = [torch.from_numpy(array).to("cuda" if target == "cuda" else "cpu") for array in arguments(func)]
    peer = PEERS[name](*tensors[:-1])
    kernel(*tensors)
    expected = peer().double()
    error = float((tensors[-1].double() - expected).abs().max() / expected.abs().max())
    is_right = error <= (1e-4 if tensors[-1].is_floating_point() else 0)  # The two sides sum in different orders.
    line = f"{name:<14}{'right' if is_right else 'WRONG':<6} error {error:.0e}"
    if is_right and target == "cuda":
        rounds = [(t := kernel.benchmark(*tensors, seconds=0.03), time_peer(peer, t.calls)) for _ in range(ROUNDS)]
        line += f"{statistics.median(ours.best for ours, _ in rounds) * 1e6:10.1f} us"
        if name not in UNFAIR:
            ratio = statistics.median(theirs / ours.best for ours, theirs in rounds)
            line += f"{ratio:7.2f}x PyTorch" + (f" (aim {AIMS[name]})" if name in AIMS else "")
    print(line, flush=True)
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", type=Path, help="the folder of a conformance corpus, whose GPU cases run first")
    parser.add_argument("--only", nargs="+", choices=PEERS, default=list(PEERS), metavar="PROGRAM")
    parser.add_argument("--tune", type=float, default=0, metavar="SECONDS", help="tune each program for this long")
    parser.add_argument("--target", choices=("cuda", "cuda-sim"), default="cuda")
    options = parser.parse_args()
    if options.target == "cuda":
        if not torch.cuda.is_available():
            parser.error("PyTorch finds no CUDA GPU here; --target cuda-sim checks the results without one")
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    passed = []
    if options.corpus:
        command = [sys.executable, options.corpus / "check.py", "gpu", "--gpu-target", options.target]
        passed.append(subprocess.run(command, check=False).returncode == 0)
    passed += [run_program(name, options.target, options.tune) for name in options.only]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
