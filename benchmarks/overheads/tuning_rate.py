"""Candidates that `tune` builds, checks and times in a second, for kernels of about a millisecond."""

import argparse
import collections

import loopwright as lw

PROGRAMS = {
    "matmul 448": lw.ops.matmul(448, 448, 448),
    "matmul 640": lw.ops.matmul(640, 640, 640),
    "dense_relu 256x512x768": lw.ops.dense_relu(256, 512, 768),
    "softmax 2048x1024": lw.ops.softmax(2048, 1024),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="for each program")
    seconds = parser.parse_args().seconds
    print(f"{'program':24} {'kernel':>9} {'trials':>7} {'cut short':>10} {'failed':>7} {'a second':>9} {'overall':>8}")
    for name, func in PROGRAMS.items():
        result = lw.tune(func, seconds=seconds, seed=0)
        trials, counts = result.trials, collections.Counter(trial.status for trial in result.trials)
        # The first rate leaves out starting the workers and the playoff, which a longer search spreads thin.
        steady = (len(trials) - 1) / max(trials[-1].elapsed - trials[0].elapsed, 1e-9)
        failed = len(trials) - counts["ok"] - counts["slow"]
        print(
            f"{name:24} {1000 * result.seconds:6.2f} ms {len(trials):7} {counts['slow']:10} {failed:7}"
            f" {steady:9.1f} {len(trials) / result.elapsed:8.1f}"
        )


if __name__ == "__main__":
    main()
