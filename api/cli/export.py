"""`loopwright export`: a scheduled program as an object file or a shared library, with a C header."""

from __future__ import annotations

import argparse

from loopwright import Target, build
from loopwright.backends.freezing.arrays import signature_of
from loopwright.cli import models
from loopwright.cli.arrays import read_arguments
from loopwright.cli.command import Command, add_file_arguments, add_json_option, print_json
from loopwright.cli.files import open_schedule


def _configure(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser)
    parser.add_argument("-o", "--output", required=True, metavar="PATH", help="the .o or .so file to write")
    parser.add_argument("--target", default="llvm", help='the CPU to build for, such as "llvm -mcpu=neoverse-n1"')
    parser.add_argument("--name", help="the name of the C function; by default it comes from PATH")
    parser.add_argument("--function", metavar="NAME", help='the function to export from a module, if not "main"')
    parser.add_argument(
        "--freeze",
        action="extend",
        nargs="+",
        default=[],
        metavar="FILE",
        help="build the constant parameters into the code: .npy files in their order, or .npz files by name",
    )
    models.add_model_options(parser, with_sizes=True)
    add_json_option(parser)


def _run(options: argparse.Namespace) -> None:
    is_model = models.is_for_model(options, options.file, "size")
    kernel = models.open_kernel(options)[1] if is_model else build(open_schedule(options), target=options.target)
    if options.function is not None:
        kernel = kernel[options.function]
    if options.freeze:
        arrays = read_arguments(signature_of(kernel.func, kernel.func.constants).func, options.freeze)
        kernel = kernel.freeze(**{param.name: array for param, array in arrays.items()})
    header = kernel.export(options.output, name=options.name)
    assert isinstance(kernel.target, Target)  # No other kernel exports.
    if options.json:
        print_json({"code": options.output, "header": str(header), "cpu": kernel.target.cpu})
    else:
        print(f"Wrote {options.output} and {header} for {kernel.target.cpu} ({kernel.target.triple}).")


COMMAND = Command(
    "export",
    "write an object file or a shared library, and its C header",
    'loopwright export matmul.lwt -o libmatmul.so --target "llvm -mcpu=x86-64-v3"',
    _configure,
    _run,
)
