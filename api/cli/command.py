"""What a subcommand is, and the options that several share."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import attrs

from loopwright import tuning

if TYPE_CHECKING:
    from loopwright.tuning import TimingSettings


@attrs.frozen
class Command:
    """`configure` adds the arguments. `run` prints the result, and returns the exit status or None for 0."""

    name: str
    summary: str
    example: str
    configure: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int | None]


class StrategyNames:
    """The choices of `--strategy`. They are read on use, so that other commands do not load the tuner."""

    def __iter__(self) -> Iterator[str]:
        from loopwright.tuning.settings import STRATEGIES

        return iter(STRATEGIES)


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments that `files.open_schedule` reads."""
    parser.add_argument("file", metavar="FILE", help="a trace file of any kind, or a program in TVMScript")
    parser.add_argument("--program", metavar="FILE", help="the program, for a trace without one or to replace it")


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_check_options(parser: argparse.ArgumentParser, seed: str = "the seed of generated inputs") -> None:
    """The options that say how to build a kernel and which inputs to make for it."""
    parser.add_argument("--target", default="llvm", help='what to build for: "llvm -mcpu=haswell", "cuda-sim", ...')
    add_size_option(parser)
    parser.add_argument("--seed", type=int, default=0, help=seed)


def add_size_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--size", action="append", default=[], type=_size, metavar="NAME=N", help="a symbolic size")


def add_timing_options(parser: argparse.ArgumentParser) -> None:
    """The options that `read_timing` reads."""
    parser.add_argument("--repeats", type=int, metavar="N", help="the least number of timing samples of a candidate")
    parser.add_argument("--least-seconds", type=float, metavar="S", help="the least time for which each is timed")
    parser.add_argument("--threads", type=int, metavar="N", help="the threads to tune for; by default all")
    parser.add_argument("--cache", default="warm", choices=["warm", "cold"], help="cold empties it before each call")


def read_timing(options: argparse.Namespace) -> TimingSettings:
    return tuning.TimingSettings(options.repeats, options.least_seconds, options.threads, options.cache)


def _size(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if not value.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"expected a name and a count, as in n=100, but got {text!r}")
    return name.strip(), int(value)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))
