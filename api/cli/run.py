"""`loopwright run`: replay a file, build it, verify the kernel and time it."""

from __future__ import annotations

import argparse
import time

import attrs

from loopwright import ArgumentError, build, verify
from loopwright.backends.profiling.timing import format_seconds
from loopwright.backends.runtime.signature import Signature
from loopwright.cli import models
from loopwright.cli.arrays import add_input_option, check_output_path, given_arguments, write_results
from loopwright.cli.command import Command, add_check_options, add_file_arguments, add_json_option, print_json
from loopwright.cli.files import open_schedule
from loopwright.ir.interpreter.arguments import entry_function


def _configure(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser)
    add_input_option(parser)
    parser.add_argument("--output", metavar="FILE", help="where to write the results: a .npy file, or .npz by name")
    parser.add_argument("--no-verify", action="store_true", help="skip the comparison with the original program")
    add_check_options(parser)
    models.add_model_options(parser)
    add_json_option(parser)


def _run(options: argparse.Namespace) -> None:
    from loopwright.backends.verification.inputs import runnable_arguments

    if options.input and options.size:
        raise ArgumentError("the input files give the sizes, so leave out --size")
    if models.is_for_model(options, options.file):
        return models.run(options)
    start = time.perf_counter()
    sch = open_schedule(options)
    func = entry_function(sch)
    kernel = build(func, options.target)
    build_seconds = time.perf_counter() - start
    written = Signature.of(func).outputs
    if options.output:
        check_output_path(options.output, [param.name for param in func.params if param in written])
    if options.input:
        arguments = given_arguments(func, options.input)
    else:
        arguments = runnable_arguments(func, kernel, dict(options.size), options.seed)
    check = None
    if not options.no_verify:
        given = arguments if options.input else None
        check = verify(sch, given, sizes=dict(options.size), target=options.target, seed=options.seed)
    constants = {param.name: x for param, x in zip(func.params, arguments, strict=True) if param in func.constants}
    others = [x for param, x in zip(func.params, arguments, strict=True) if param.name not in constants]
    kernel = kernel.freeze(**constants) if constants else kernel
    report = kernel.report(*others)
    kernel(*others)
    if options.output:
        results = {param.name: array for param, array in zip(func.params, arguments, strict=True) if param in written}
        write_results(options.output, results)
    steps = len(sch.trace.insts)
    if options.json:
        verified = check and attrs.asdict(check)
        print_json({"steps": steps, "build_seconds": build_seconds, "verified": verified, **report.as_json()})
        return
    print(f"built        {steps} steps replayed and compiled in {format_seconds(build_seconds)}")
    print(f"verified     {check or 'no'}\n{report}")
    if options.output:
        print(f"wrote        {options.output}")


COMMAND = Command(
    "run",
    "replay a file, build it, verify the kernel and time it",
    "loopwright run matmul.lwt --input a.npy b.npy --output c.npy",
    _configure,
    _run,
)
