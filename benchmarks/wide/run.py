"""The wide suite: programs from three fields, each beside its fastest peer. Ratios above 1 favour loopwright.

    python benchmarks/wide/run.py                        auto_schedule on every folder
    python benchmarks/wide/run.py science --only syrk    the programs of one folder whose names start so
    python benchmarks/wide/run.py imaging --tune 30

Each program runs in a process of its own, and its result is checked against every peer. Weights are constants for the
libraries, so they are frozen here too.
"""

import argparse
import functools
import importlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1]))

from timing import Race, aligned_copy

# isort: split
from scores import FAILED, add_limits, race, summarize

import loopwright as lw

PROGRAMS = Path(__file__).with_name("programs")
FOLDERS = ("ml", "imaging", "science")
#: Seconds for a program's process, besides its tuning.
TIME_LIMIT = 120


class Program:
    """A program with its arguments, and with its weights marked as constants."""

    def __init__(self, path: Path) -> None:
        self.peers, func = importlib.import_module(f"peers.{path.parent.name}"), lw.parse(path.read_text())
        self.arrays = list(map(aligned_copy, self.peers.inputs(path.stem, func)))
        self._others = {param.name: array for param, array in zip(func.params, self.arrays, strict=True)}
        self._constants = {name: self._others.pop(name) for name in self.peers.constants(path.stem, func)}
        self.func = func.with_constants(*self._constants)

    def bind(self, kernel: lw.Kernel) -> Callable[[], object]:
        frozen = kernel.freeze(**self._constants) if self._constants else kernel
        return functools.partial(frozen, *self._others.values())


def tune(path: Path, seconds: float, trace: Path) -> dict[str, object]:
    program, start = Program(path), time.perf_counter()
    result = lw.tune(program.func, seconds=seconds, seed=0, arguments=program.arrays)
    ready = time.perf_counter() - start
    result.schedule.save(trace)
    return {"ready": ready, "note": f"{len(result.trials)} trials, {result.verdict}"}


def measure(path: Path, trace: Path | None) -> dict[str, object]:
    """With a trace, that is what races the peers, and then the automatic schedule."""
    program, start = Program(path), time.perf_counter()
    kernel = lw.build(lw.auto_schedule(program.func))
    row: dict[str, object] = {"ready": time.perf_counter() - start}
    ours = automatic = program.bind(kernel)
    if trace is not None and (tuned := lw.build(lw.replay(trace))).source() != kernel.source():
        ours = program.bind(tuned)
        row["gain"] = Race({"tuned": ours, "auto": automatic}, rounds=7, seconds=0.04, pause=0).speedup("tuned", "auto")
    row["peer"], row["ratio"] = race(ours, program.arrays[-1], program.peers.candidates(path.stem, program.arrays))
    return row


def run_child(path: Path, seconds: float, *options: str) -> dict[str, object]:
    command = [sys.executable, __file__, "--one", str(path), "--tune", str(seconds), *options]
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=TIME_LIMIT + 2 * seconds)
    except subprocess.TimeoutExpired:
        raise ChildProcessError("no answer in time") from None
    if child.returncode:
        raise ChildProcessError((child.stderr.strip() or f"exit status {child.returncode}").splitlines()[-1])
    return json.loads(child.stdout.splitlines()[-1])


def measure_apart(path: Path, tuning_seconds: float) -> float:
    """Print the program's row, and give its ratio. A tuned schedule is timed in a process other than its search's."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            trace = ("--trace", f"{folder}/tuned.lwt") if tuning_seconds else ()
            search = run_child(path, tuning_seconds, *trace) if trace else {}
            row = run_child(path, 0, *trace) | search
    except ChildProcessError as error:
        print(f"{path.stem:28} FAILED: {error}", flush=True)
        return FAILED
    gain = f"; {row.get('gain', 1):.2f}x auto after {row['note']}" if search else ""
    print(f"{path.stem:28} {row['ratio']:5.2f}x {row['peer']:22} ready in {row['ready']:.2f} s{gain}", flush=True)
    return row["ratio"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", help=f"of {', '.join(FOLDERS)} (default: all)")
    parser.add_argument("--only", nargs="+", default=[""], metavar="PREFIX", help="only the programs that start so")
    parser.add_argument("--tune", type=float, default=0, metavar="SECONDS", help="tune, in place of auto_schedule")
    parser.add_argument("--one", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--trace", type=Path, help=argparse.SUPPRESS)
    add_limits(parser)
    options = parser.parse_args()
    if options.one:
        row = tune(options.one, options.tune, options.trace) if options.tune else measure(options.one, options.trace)
        print(json.dumps(row))
        return 0
    if unknown := set(options.folders) - set(FOLDERS):
        parser.error(f"unknown folder {unknown.pop()}; the folders are {', '.join(FOLDERS)}")
    groups = {}
    for folder in options.folders or FOLDERS:
        paths = [
            path for path in sorted((PROGRAMS / folder).glob("*.tir")) if path.stem.startswith(tuple(options.only))
        ]
        if paths:
            groups[folder] = {path.stem: measure_apart(path, options.tune) for path in paths}
    if not groups:
        parser.error(f"no program's name starts with {' or '.join(options.only)}")
    return summarize(groups, options)


if __name__ == "__main__":
    sys.exit(main())
