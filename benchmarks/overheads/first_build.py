"""The time to schedule and build programs of any size, in new processes, with no nest kept and LLVM not loaded."""

import argparse
import statistics
import subprocess
import sys

PROGRAMS = {
    "matmul": 'matmul("m", "n", "k")',
    "conv2d": 'conv2d("n", "h", "w", "c", "f")',
    "two products": 'einsum("ij,jk,kl->il", ("m", "a"), ("a", "b"), ("b", "n"))',
    "three products": 'einsum("ij,jk,kl,lp->ip", ("m", "a"), ("a", "b"), ("b", "c"), ("c", "n"))',
}
SCRIPT = """
import time
import loopwright as lw
func, start = lw.ops.{}, time.perf_counter()
lw.build(lw.auto_schedule(func))
print(time.perf_counter() - start)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=11, help="of processes for each program")
    count = parser.parse_args().count
    for name, program in PROGRAMS.items():
        times = [float(subprocess.check_output([sys.executable, "-c", SCRIPT.format(program)])) for _ in range(count)]
        print(f"{name:15} median {statistics.median(times):.2f} s, from {min(times):.2f} to {max(times):.2f} s")


if __name__ == "__main__":
    main()
