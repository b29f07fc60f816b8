"""Run many generated schedules over several processes. A crash or a hang costs only its own case.

python tests/fuzz/run.py --count 20000
python tests/fuzz/run.py --start 1234 --count 1
python tests/fuzz/run.py --borders --count 2000
python tests/fuzz/run.py --lengths --count 2000
python tests/fuzz/run.py --statements --count 2000
python tests/fuzz/run.py --auto --count 2000
python tests/fuzz/run.py --auto --large --count 500
python tests/fuzz/run.py --gpu --count 2000
"""

import argparse
import collections
import concurrent.futures
import functools
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from loopwright.backends.lowering.pipeline import OBSERVERS
from support.generators.auto.cases import run_auto_seed
from support.generators.random_accesses import run_access_seed
from support.generators.random_bindings import run_gpu_seed
from support.generators.random_borders import run_border_seed
from support.generators.random_lengths import run_lengths_seed
from support.generators.random_schedules import run_seed
from support.generators.random_statements import run_statement_seed
from support.verify_lowered import verify_lowered

OBSERVERS.append(verify_lowered)

SECONDS_A_CASE = 120


def run_with_alarm(run, seed):
    signal.alarm(SECONDS_A_CASE)
    try:
        return run(seed)
    finally:
        signal.alarm(0)


class Campaign:
    def __init__(self, run, seeds, deadline):
        self._run = run
        self.counts, self.failures, self.done = collections.Counter(), collections.defaultdict(list), 0
        self._seeds, self._deadline, self._lock = iter(seeds), deadline, threading.Lock()

    def work(self):
        """Feed one process, and start another whenever it dies."""
        context, has_died = multiprocessing.get_context("spawn"), True
        while has_died:
            with concurrent.futures.ProcessPoolExecutor(1, context) as process:
                has_died = self._feed(process)

    def _feed(self, process):
        while time.monotonic() < self._deadline and (seed := next(self._seeds, None)) is not None:
            try:
                self._record(seed, *process.submit(run_with_alarm, self._run, seed).result())
            except concurrent.futures.BrokenExecutor:
                self._record(seed, {}, "the process crashed or hung")
                return True
            except Exception as error:
                self._record(seed, {}, f"the original program failed\n{error!r}")
        return False

    def _record(self, seed, counts, failure):
        with self._lock:
            self.done += 1
            self.counts.update(counts)
            if failure is not None:
                self.failures[failure.split("\n")[0]].append((seed, failure))
                print(f"seed {seed} failed", file=sys.stderr, flush=True)


def print_summary(campaign, examples):
    for kind, cases in campaign.failures.items():
        print(f"\n===== {kind}: seeds {' '.join(str(seed) for seed, _ in cases[:30])}")
        for seed, failure in sorted(cases, key=lambda case: len(case[1]))[:examples]:
            print(f"\n--- seed {seed}: {failure}")
    counts = campaign.counts
    print(f"\n{'step':<24}{'tried':>8}{'accepted':>10}")
    for name in sorted({name for name, _ in counts}):
        tried = counts[name, True] + counts[name, False]
        print(f"{name:<24}{tried:>8}{counts[name, True] / tried:>10.0%}")
    accepted = sum(count for (_, was_accepted), count in counts.items() if was_accepted)
    failed = sum(map(len, campaign.failures.values()))
    share = accepted / max(counts.total(), 1)
    print(f"\n{campaign.done} cases, {counts.total()} steps, {share:.1%} accepted, {failed} failures")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=20_000, help="how many schedules")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many processes")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop early after this long")
    parser.add_argument("--examples", type=int, default=2, help="failures to print in full, of each kind")
    parser.add_argument("--gpu", action="store_true", help="bind loops, and run them on the GPU simulator")
    parser.add_argument("--accesses", action="store_true", help="strided, masked and recurrent accesses instead")
    parser.add_argument("--borders", action="store_true", help="boundary rules and selections instead")
    parser.add_argument("--lengths", action="store_true", help="inputs that may be too short for a filter instead")
    parser.add_argument("--statements", action="store_true", help="while loops, scalars, steps and jumps instead")
    parser.add_argument("--auto", action="store_true", help="auto_schedule, and draws from its space, instead")
    parser.add_argument("--large", action="store_true", help="with --auto: programs of millions of iterations")
    options = parser.parse_args()
    seeds = range(options.start, options.start + options.count)
    run = run_gpu_seed if options.gpu else run_access_seed if options.accesses else run_seed
    run = run_border_seed if options.borders else run
    run = run_lengths_seed if options.lengths else run
    run = run_statement_seed if options.statements else run
    run = functools.partial(run_auto_seed, is_large=options.large) if options.auto else run
    campaign = Campaign(run, seeds, time.monotonic() + options.seconds)
    threads = [threading.Thread(target=campaign.work, daemon=True) for _ in range(options.jobs)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    print_summary(campaign, options.examples)
    return 1 if campaign.failures else 0


if __name__ == "__main__":
    sys.exit(main())
