"""`loopwright verify`: check a file's kernel against its original program."""

from __future__ import annotations

import argparse

import attrs

from loopwright import VerificationError, verify
from loopwright.cli.command import Command, add_check_options, add_file_arguments, add_json_option, print_json
from loopwright.cli.files import open_schedule


def _configure(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser)
    add_check_options(parser)
    add_json_option(parser)


def _run(options: argparse.Namespace) -> None:
    try:
        result = verify(open_schedule(options), sizes=dict(options.size), target=options.target, seed=options.seed)
    except VerificationError as error:
        if options.json:
            print_json({"ok": False, "step": error.step, "message": str(error)})
        raise
    if options.json:
        print_json({"ok": True, **attrs.asdict(result)})
    else:
        print(f"ok: {result}")


COMMAND = Command(
    "verify",
    "check a file's kernel against its original program, and name the first bad step",
    "loopwright verify matmul.lwt --size n=100",
    _configure,
    _run,
)
