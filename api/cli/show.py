"""`loopwright show`: a file's steps and its scheduled program."""

from __future__ import annotations

import argparse

from loopwright.cli import models
from loopwright.cli.command import Command, add_file_arguments, add_json_option, print_json
from loopwright.cli.files import open_schedule
from loopwright.trace.display import show_code


def _configure(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser)
    parser.add_argument("--original", action="store_true", help="show the program as it was before the steps")
    group = models.add_model_options(parser, with_sizes=True)
    group.add_argument("--task", metavar="NAME", help="show this task, in place of the list of all")
    group.add_argument("-o", "--output", metavar="TRACE", help="save the task's schedule: .lwt, .json or .py")
    add_json_option(parser)


def _run(options: argparse.Namespace) -> None:
    if not models.is_for_model(options, options.file, "size", "task", "output"):
        sch = open_schedule(options)
    elif options.task is None:
        return models.list_tasks(options)
    else:
        sch = models.open_task(options)
        if options.output is not None:
            return models.save_task(options, sch)
    steps = sch.trace.as_python()
    program = (sch.until(0) if options.original else sch).mod.script()
    if options.json:
        print_json({"steps": steps, "program": program})
        return
    # As comments, the steps leave the output a program that can be parsed.
    header = [f"# {number:>3}  {step}" for number, step in enumerate(steps, 1)]
    show_code("\n".join([*header, *([""] if header else []), program]))


COMMAND = Command(
    "show", "print a file's steps and its scheduled program", "loopwright show matmul.lwt", _configure, _run
)
