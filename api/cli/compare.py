"""`loopwright compare`: search strategies side by side, as a table and as an HTML report."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING, Any

from loopwright import ArgumentError, tuning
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
from loopwright.cli.files import check_output, read_program
from loopwright.ir.interpreter.arguments import entry_function
from loopwright.tuning.records.rows import printable

if TYPE_CHECKING:
    from loopwright.tuning import SearchRun


def _configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", help="a program in TVMScript, or a trace file with one")
    parser.add_argument(
        "--strategies",
        nargs="+",
        default=["evolutionary", "random"],
        choices=StrategyNames(),
        metavar="NAME",
        help="some of %(choices)s; by default evolutionary and random",
    )
    parser.add_argument("--seeds", type=int, default=3, help="the runs of each strategy on each program; by default 3")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--seconds", type=float, help="compare at equal time: the limit of one run")
    budget.add_argument("--trials", type=int, help="compare at equal trials: the candidates of one run")
    parser.add_argument("-o", "--output", metavar="HTML", help="write the report")
    parser.add_argument("--database", "--db", metavar="DB", help="keep finished runs here, and do not repeat them")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--recorded", action="store_true", help="replay spaces that the database holds whole")
    source.add_argument("--ray", metavar="ADDRESS", help='measure on the Ray cluster at HOST:PORT, or on a "local" one')
    add_input_option(parser)
    add_timing_options(parser)
    add_check_options(parser, seed="the first seed")
    add_json_option(parser)


def _read_programs(options: argparse.Namespace) -> dict[str, Any]:
    programs = {path: read_program(path) for path in options.files}
    if not options.input:
        return programs
    if len(programs) > 1 or options.size:
        raise ArgumentError("the input files are one program's, and give its sizes; name one FILE and leave out --size")
    ((path, program),) = programs.items()
    func = entry_function(program)
    return {path: tuning.Task(func, options.target, arguments=given_arguments(func, options.input))}


def _run(options: argparse.Namespace) -> int:
    programs = _read_programs(options)
    check_output(options.output, [*options.files, options.database, *options.input])
    if options.seeds < 1:
        raise ArgumentError(f"--seeds is a count from 1 on, but is {options.seeds}")
    try:
        comparison = tuning.compare(
            programs,
            list(dict.fromkeys(options.strategies)),
            seeds=range(options.seed, options.seed + options.seeds),
            seconds=options.seconds,
            trials=options.trials,
            database=options.database,
            runner="local" if options.ray is None else tuning.RayRunner(options.ray),
            recorded=options.recorded,
            target=options.target,
            sizes=dict(options.size),
            timing=read_timing(options),
            progress=None if options.recorded else _show,
        )
    except KeyboardInterrupt:
        hint = "the same command goes on from there" if options.database else "with --database, finished runs are kept"
        print(f"interrupted; {hint}", file=sys.stderr)
        return 130
    if options.json:
        print_json(comparison.rows())
    else:
        print(comparison)
    if options.output is not None:
        comparison.save(options.output)
    return 0


def _show(run: SearchRun) -> None:
    print(printable(f"{run.program}, {repr(run).strip('<>')}"), file=sys.stderr, flush=True)


COMMAND = Command(
    "compare",
    "compare search strategies on some programs",
    "loopwright compare matmul.tir conv.tir --strategies random beam --seconds 20 --database runs.db -o report.html",
    _configure,
    _run,
)
