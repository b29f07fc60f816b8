"""`loopwright demo`: schedule a matmul, replay its trace file, race it against NumPy, and compare two searches."""

from __future__ import annotations

import argparse
import functools
import os
import tempfile
import textwrap
import time
from collections.abc import Callable

import numpy as np

from loopwright import ArgumentError, Kernel, KernelError, Schedule, ScheduleError, build, ops, replay
from loopwright.backends.freezing.arrays import aligned_zeros
from loopwright.backends.profiling.timing import format_seconds, measure
from loopwright.backends.targets.cpu import host_target
from loopwright.cli import demo_experiment
from loopwright.cli.command import Command, add_json_option, print_json
from loopwright.ir.expr import Buffer

_TILE_ROWS = 6
#: On a shared machine, each side may need many turns to meet a quiet moment.
_ROUNDS = 70
#: A product of so few terms times only the calls, and gets one round.
_TINY = 2**16
#: Long enough for one side's threads to stop spinning before the other side is timed.
_PAUSE_SECONDS = 0.15


def schedule_matmul(m: int, n: int, k: int) -> Schedule:
    """A plain schedule: register tiles of 6 rows, with B packed into panels, one panel to a thread at a time."""
    target = host_target()
    tile_columns = target.lanes("float32") * (4 if target.vector_registers >= 32 else 2)
    sch = Schedule(ops.matmul(m, n, k), seed=0)
    block = sch.get_block("C")
    write_back = sch.cache_write(block, 0, "global")
    panel = sch.cache_read(block, 1, "global")
    rows, columns, depth = sch.get_loops(block)
    i0, i1 = sch.split(rows, [None, _TILE_ROWS])
    j0, j1 = sch.split(columns, [None, tile_columns])
    sch.reorder(j0, i0, depth, i1, j1)
    sch.compute_at(panel, j0, preserve_unit_loops=True)
    sch.reverse_compute_at(write_back, i0, preserve_unit_loops=True)
    sch.parallel(j0)
    sch.unroll(i1)
    sch.vectorize(j1)
    for copy in (panel, write_back):
        sch.vectorize(sch.get_loops(copy)[-1])
    sch.decompose_reduction(block, depth)
    return sch


def _configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", type=int, nargs=3, default=[960, 1024, 1000], metavar=("M", "N", "K"))
    parser.add_argument("--save", metavar="FILE", help="keep the trace in this file")
    parser.add_argument("--experiment", action="store_true", help="also compare two search strategies")
    add_json_option(parser)


def _run(options: argparse.Namespace) -> None:
    m, n, k = options.shape
    if min(m, n, k) < 1:
        raise ArgumentError("the sizes of --shape must be at least 1")

    def say(*lines: str) -> None:
        if not options.json:
            print(*lines, sep="\n", flush=True)

    sch = schedule_matmul(m, n, k)
    say(f"1. Scheduling. A {m}x{n}x{k} float32 matmul, in {len(sch.trace.insts)} steps:\n")
    say(textwrap.indent("\n".join(sch.trace.as_python()), "  "), "\nA step that could change the result is refused:\n")
    say(textwrap.indent(_refusal(), "  "))
    with tempfile.TemporaryDirectory() as folder:
        path = options.save or os.path.join(folder, "matmul.lwt")
        sch.save(path)
        size, start = os.path.getsize(path), time.perf_counter()
        kernel = build(replay(path))
        build_seconds = time.perf_counter() - start
        say(f"\n2. Replaying. The trace file has {size} bytes, and became a kernel in {format_seconds(build_seconds)}.")
        facts = {"shape": [m, n, k], "build_seconds": build_seconds, **_race(kernel, m, n, k, say)}
        if options.experiment:
            say("\n3. Tuning experiments. Measuring every register tile of a small matmul...")
            count, comparison = demo_experiment.run_experiment(folder)
            say(f"Two strategies then search those {count} candidates:\n", textwrap.indent(str(comparison), "  "))
            facts["experiment"] = comparison.rows()
        else:
            say("\nWith --experiment, it goes on to compare two search strategies.")
    if options.json:
        print_json(facts)


def _refusal() -> str:
    sch = Schedule(ops.matmul(8, 8, 8))
    try:
        sch.parallel(sch.get_loops("C")[2])
    except ScheduleError as error:
        return str(error)
    raise AssertionError("a reduction loop was made parallel")


def _race(kernel: Kernel, m: int, n: int, k: int, say: Callable[..., None]) -> dict[str, object]:
    """Other work on the machine only ever slows a call, so each side's best of many turns is steady."""
    rng, params = np.random.default_rng(0), kernel.func.params
    a, b, ours, theirs = (aligned_zeros(each) for each in (*params, params[-1]) if isinstance(each, Buffer))
    a[...], b[...] = rng.random((m, k), np.float32), rng.random((k, n), np.float32)
    calls = {"loopwright": functools.partial(kernel, a, b, ours), "numpy": functools.partial(np.matmul, a, b, theirs)}
    for call in calls.values():
        call()
    # Each side rounds once for each of k positive terms.
    if not (difference := float(np.max(np.abs(ours - theirs) / theirs))) <= (k + 1) * np.finfo(np.float32).eps:
        raise KernelError(f"the kernel differs from NumPy by a relative {difference:.2g}")
    say(f"Its result matches NumPy's, with a relative difference of at most {difference:.1g}.\n")
    seconds = dict.fromkeys(calls, np.inf)
    for name in list(calls) * (_ROUNDS if m * n * k > _TINY else 1):
        time.sleep(_PAUSE_SECONDS)
        seconds[name] = min(seconds[name], measure(calls[name], 0.05).best)
    for name, best in seconds.items():
        say(f"  {name:<10}  {format_seconds(best):>9}  {2e-9 * m * n * k / best:7.1f} GFLOP/s")
    say(f"\nloopwright runs at {seconds['numpy'] / seconds['loopwright']:.2f}x the speed of NumPy.")
    if core := os.environ.get("OPENBLAS_CORETYPE"):
        say(f"OPENBLAS_CORETYPE={core} is set, which may hold NumPy to a slow kernel. Unset it for a fair race.")
    return {"difference": difference, "seconds": seconds}


COMMAND = Command(
    "demo",
    "schedule a matmul, save and replay its trace, and race it against NumPy",
    "loopwright demo --shape 509 1021 769 --save matmul.lwt",
    _configure,
    _run,
)
