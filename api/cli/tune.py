"""`loopwright tune`: search for a fast schedule of a file's program."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import attrs

from loopwright import ArgumentError, tune, tuning
from loopwright.backends.profiling.timing import format_seconds
from loopwright.cli import models
from loopwright.cli.arrays import add_input_option, given_arguments
from loopwright.cli.command import (
    Command,
    StrategyNames,
    add_check_options,
    add_json_option,
    add_timing_options,
    print_json,
    read_timing,
)
from loopwright.cli.files import check_output, is_model_file, read_program
from loopwright.ir.interpreter.arguments import entry_function

if TYPE_CHECKING:
    from loopwright.tuning import Progress, TuningResult

#: Without a terminal, a line is printed for each new best, and otherwise after this many seconds.
_LINE_SECONDS = 5.0


def _configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a program in TVMScript, a trace file with one, or an ONNX model")
    parser.add_argument("--seconds", type=float, help="the time limit; 60 if there is no limit on trials either")
    parser.add_argument("--trials", type=int, help="the most candidates to measure")
    parser.add_argument("-o", "--output", metavar="PATH", help="save the best: .lwt, .json, .py, or a model's folder")
    parser.add_argument("--database", "--db", metavar="DB", help="keep the trials here, and resume from earlier ones")
    parser.add_argument("--fresh", action="store_true", help="ignore what the database holds, to compare runs")
    parser.add_argument("--label", help="the run's name in reports; by default its strategy")
    parser.add_argument(
        "--strategy", default="evolutionary", choices=StrategyNames(), metavar="NAME", help="%(choices)s"
    )
    parser.add_argument("--ray", metavar="ADDRESS", help='measure on the Ray cluster at HOST:PORT, or on a "local" one')
    parser.add_argument("--import", dest="source", metavar="FOLDER", help="first import MetaSchedule's records")
    add_timing_options(parser)
    add_input_option(parser)
    add_check_options(parser, seed="the seed of the search")
    models.add_specialize_option(parser)
    add_json_option(parser)


def _run(options: argparse.Namespace) -> int:
    if is_model_file(options.file):
        return models.tune_model(options)
    if options.specialize:
        raise ArgumentError("--specialize is for an ONNX model")
    program = read_program(options.file)
    check_output(options.output, [options.file, options.database, *options.input])
    if options.input and options.size:
        raise ArgumentError("the input files give the sizes, so leave out --size")
    arguments = given_arguments(entry_function(program), options.input) if options.input else None
    timing = read_timing(options)
    if options.source is not None:
        if options.database is None:
            raise ArgumentError("--import needs a --database to import into")
        count = tuning.import_metaschedule(options.database, options.source, program)
        print(f"imported {count} records from {options.source}", file=sys.stderr)
    with _live_display(options) if sys.stderr.isatty() else contextlib.nullcontext(_Lines()) as progress:
        result = tune(
            program,
            seconds=options.seconds,
            trials=options.trials,
            database=options.database,
            seed=options.seed,
            target=options.target,
            sizes=dict(options.size),
            arguments=arguments,
            strategy=options.strategy,
            runner="local" if options.ray is None else tuning.RayRunner(options.ray),
            timing=timing,
            resume=not options.fresh,
            label=options.label,
            progress=progress,
        )
    if options.output is not None:
        timed = {"seconds": result.seconds} if result.is_timed else {}
        result.schedule.save(options.output, {**timed, "target": options.target})
    if options.json:
        print_json(_as_json(result))
    else:
        summary = f"{'interrupted; ' * result.interrupted}best: {repr(result).strip('<>')}"
        print(f"{summary}; saved to {options.output}" if options.output else f"{result.schedule.trace}\n# {summary}")
    return 130 if result.interrupted else 0


def _as_json(result: TuningResult) -> dict[str, Any]:
    names = ("baseline_seconds", "elapsed", "interrupted", "is_timed", "is_better", "verdict")
    return {
        "seconds": result.seconds if result.is_timed else None,
        **{name: getattr(result, name) for name in names},
        "gain": result.gain and attrs.asdict(result.gain),
        "trials": len(result.trials),
        "trace": result.schedule.trace.as_json(),
    }


def _describe(progress: Progress) -> str:
    text = f"{progress.count} trials, {progress.failures} failed, {progress.count / progress.elapsed:.1f}/s"
    if progress.best is None:
        return text
    gain = f" ({progress.baseline / progress.best:.2f}x the first, so far unconfirmed)" if progress.baseline else ""
    return f"{text}, best {format_seconds(progress.best)}{gain}"


class _Lines:
    def __init__(self) -> None:
        self._shown: Progress | None = None

    def __call__(self, progress: Progress) -> None:
        shown = self._shown
        if shown is None or progress.best != shown.best or progress.elapsed >= shown.elapsed + _LINE_SECONDS:
            print(f"{progress.elapsed:6.1f} s  {_describe(progress)}", file=sys.stderr, flush=True)
            self._shown = progress


@contextlib.contextmanager
def _live_display(options: argparse.Namespace) -> Iterator[Callable[[Progress], None]]:
    """It is redrawn only between trials, so it never runs beside a timing."""
    from rich import progress as rich
    from rich.console import Console

    from loopwright.tuning.settings import check_budget

    seconds, trials = check_budget(options.seconds, options.trials)
    columns = rich.BarColumn(16), rich.TaskProgressColumn(), rich.TextColumn("{task.description}", markup=False)
    with rich.Progress(*columns, console=Console(stderr=True), auto_refresh=False) as display:
        bar = display.add_task("starting the workers", total=1)

        def show(progress: Progress) -> None:
            done = max(progress.elapsed / seconds, progress.count / trials)
            display.update(bar, completed=done, description=_describe(progress), refresh=True)

        yield show


COMMAND = Command(
    "tune",
    "search for a fast schedule of a program",
    "loopwright tune matmul.tir --seconds 30 --database runs.db -o matmul.lwt",
    _configure,
    _run,
)
