"""`loopwright report`: the runs in tuning databases, as a table, as CSV or as a plot, or one trial's trace."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from loopwright import ArgumentError, tuning
from loopwright.backends.profiling.timing import format_seconds
from loopwright.cli import models
from loopwright.cli.arrays import add_input_option
from loopwright.cli.command import Command, add_json_option, print_json
from loopwright.cli.files import check_output, is_model_file
from loopwright.trace.formats.files import write_atomically
from loopwright.tuning.records.rows import aligned, as_csv, make_rows, printable

if TYPE_CHECKING:
    from loopwright.tuning.records.database import Run
    from loopwright.tuning.task import Workload


def _configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("databases", metavar="DB", nargs="+", help="a tuning database, or one ONNX model")
    parser.add_argument("--csv", metavar="FILE", nargs="?", const="-", help="write every trial; with no FILE, print")
    parser.add_argument("--plot", metavar="FILE", help="plot best time against seconds: .png, .svg or .pdf")
    parser.add_argument("--trace", metavar="RUN:TRIAL", type=_trial, help="save this trial, as numbered in the CSV")
    parser.add_argument("-o", "--output", metavar="TRACE", help="the file for --trace: .lwt, .json or .py")
    add_input_option(models.add_model_options(parser, with_sizes=True))
    add_json_option(parser)


def _trial(text: str) -> tuple[int, int]:
    run, _, trial = text.partition(":")
    if not (run.isdecimal() and trial.isdecimal()):
        raise argparse.ArgumentTypeError(f"expected the numbers of a run and a trial, as in 1:12, but got {text!r}")
    return int(run), int(trial)


def _run(options: argparse.Namespace) -> None:
    if any(map(is_model_file, options.databases)):
        return models.report(options)
    models.refuse_model_options(options, "size", "input")
    if (options.trace is None) != (options.output is None):
        raise ArgumentError("--trace and -o go together: one names the trial, and the other its file")
    runs: list[Run] = []
    for path in options.databases:
        with tuning.Database(path, create=False) as database:
            runs += database.runs()
    outputs = list(filter(None, (None if options.csv == "-" else options.csv, options.plot, options.output)))
    for number, output in enumerate(outputs):
        if os.path.realpath(output) in map(os.path.realpath, options.databases):
            raise ArgumentError(f"the report would replace the database {output}; choose another name")
        check_output(output, outputs[:number])
    if options.trace is not None:
        from loopwright.tuning.records.database import pick

        run, trial = options.trace
        pick(runs, run, "run").save_trace(trial, options.output)
    if options.plot is not None:
        from loopwright.tuning.records.plot import plot_runs

        plot_runs(runs, options.plot)
    if options.csv == "-":
        sys.stdout.write(as_csv(make_rows(runs)))
        return
    if options.csv is not None:
        write_atomically(options.csv, as_csv(make_rows(runs)).encode())
    if options.json:
        print_json([_summarize(number, run) for number, run in enumerate(runs, 1)])
    else:
        _print_tables(runs)


def _summarize(number: int, run: Run) -> dict[str, Any]:
    times, workload = [trial.seconds for trial in run.trials if trial.seconds], run.workload
    return {
        **{"run": number, "label": run.label, "seed": run.seed},
        **{"program": workload.name, "target": workload.target, "machine": workload.machine},
        "trials": len(run.trials),
        "failed": len(run.trials) - len(times),
        "elapsed": max((trial.elapsed for trial in run.trials), default=0.0),
        "first": times[0] if times else None,
        "best": min(times, default=None),
    }


def _print_tables(runs: Sequence[Run]) -> None:
    """One table for each workload, since times from different machines must not stand side by side."""
    tables: dict[Workload, list[list[str]]] = {}
    for number, run in enumerate(runs, 1):
        row = _summarize(number, run)
        cells = [printable(str(row[column])) for column in ("run", "label", "seed", "trials", "failed")]
        cells += [
            f"{row['elapsed']:.1f} s",
            *(format_seconds(row[key]) if row[key] else "-" for key in ("first", "best")),
        ]
        header = ["run", "label", "seed", "trials", "failed", "elapsed", "first", "best", "gain"]
        tables.setdefault(run.workload, [header]).append(
            [*cells, f"{row['first'] / row['best']:.2f}x" if row["best"] else "-"]
        )
    for workload, rows in tables.items():
        print(printable(f"{workload.name} for {workload.target} on {workload.machine}"))
        print(*aligned(rows), sep="\n")
    if not runs:
        print("no runs")


COMMAND = Command(
    "report",
    "compare the runs in tuning databases, or time the tasks of a model",
    "loopwright report runs.db --csv trials.csv --plot runs.png",
    _configure,
    _run,
)
