"""The time to schedule and build a matmul of any size, in new processes, with no nest kept and LLVM not loaded."""

import argparse
import statistics
import subprocess
import sys

SCRIPT = """
import time
import loopwright as lw
func, start = lw.ops.matmul("m", "n", "k"), time.perf_counter()
lw.build(lw.auto_schedule(func))
print(time.perf_counter() - start)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=11, help="of processes")
    times = [float(subprocess.check_output([sys.executable, "-c", SCRIPT])) for _ in range(parser.parse_args().count)]
    print(f"median {statistics.median(times):.2f} s, from {min(times):.2f} to {max(times):.2f} s")


if __name__ == "__main__":
    main()
