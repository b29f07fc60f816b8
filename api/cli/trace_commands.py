"""The commands that work on traces: `replay`, `convert`, `diff` and `explain`."""

from __future__ import annotations

import argparse

import attrs

from loopwright import IRModule, PrimFunc, Schedule, Trace, build
from loopwright.cli.command import Command, add_json_option, print_json
from loopwright.cli.files import read_program
from loopwright.explaining import diff_steps, explain_steps, program_text
from loopwright.replaying import load_trace, replay_loaded
from loopwright.trace.display import diff_lines, show_code
from loopwright.trace.replay import ReplayError


def _add_program_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--program", metavar="FILE", help="the program, for a trace without one or to replace it")
    parser.add_argument("--adapt", action="store_true", help="move decisions that do not fit to the nearest that do")


def _add_trace_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a trace file of any kind, or a MetaSchedule database")
    _add_program_options(parser)
    parser.add_argument("--until", type=int, metavar="STEP", help="stop after this step, counted from 1")


def _program(options: argparse.Namespace) -> PrimFunc | IRModule | None:
    return None if options.program is None else read_program(options.program)


def _replayed(options: argparse.Namespace, trace: Trace, program: PrimFunc | IRModule | None) -> Schedule:
    return replay_loaded(trace, options.file, program, options.adapt, options.until)


def _open(options: argparse.Namespace) -> Schedule:
    program = _program(options)
    return _replayed(options, load_trace(options.file, program), program)


def _configure_replay(parser: argparse.ArgumentParser) -> None:
    _add_trace_arguments(parser)
    parser.add_argument(
        "--emit",
        choices=["script", "ll", "asm"],
        default="script",
        help="print the program, its LLVM IR or its assembly",
    )
    parser.add_argument("--target", default="llvm", help='what to build for: "llvm -mcpu=haswell", "cuda", ...')
    add_json_option(parser)


def _replay(options: argparse.Namespace) -> None:
    sch = _open(options)
    text = program_text(sch) if options.emit == "script" else build(sch, options.target).source(options.emit)
    if options.json:
        adaptations = [attrs.asdict(each) for each in sch.adaptations]
        print_json({"steps": len(sch.trace.insts), "adaptations": adaptations, "emit": options.emit, "text": text})
    else:
        show_code(text, {"script": "python", "ll": "llvm", "asm": "gas"}[options.emit])


def _configure_convert(parser: argparse.ArgumentParser) -> None:
    _add_trace_arguments(parser)
    parser.add_argument("output", metavar="OUTPUT", help="the file to write; .lwt, .json or .py picks its form")
    parser.add_argument("--tvm", action="store_true", help="write TVM's bare .json or .py form, without the program")
    add_json_option(parser)


def _convert(options: argparse.Namespace) -> None:
    program = _program(options)
    trace = load_trace(options.file, program)
    metadata = trace.metadata
    if program is not None or options.adapt:
        trace = _replayed(options, trace, program).trace
    elif options.until is not None:
        trace = trace.until(options.until)
    if options.tvm:
        trace.save_for_tvm(options.output)
    else:
        trace.save(options.output, metadata)
    has_program = trace.has_program and not options.tvm
    if options.json:
        print_json({"output": options.output, "steps": len(trace.insts), "has_program": has_program})
    else:
        print(f"wrote {options.output}: {len(trace.insts)} steps, {'with their' if has_program else 'with no'} program")


def _configure_diff(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="a trace file of any kind")
    parser.add_argument("new", metavar="NEW", help="another; one without a program takes the other's")
    _add_program_options(parser)
    parser.add_argument("--exit-code", action="store_true", help="exit with the status 3 if they differ")
    add_json_option(parser)


def _diff(options: argparse.Namespace) -> int:
    given, paths = _program(options), (options.old, options.new)
    traces = [load_trace(path, given) for path in paths]
    lines: list[str] = []
    if given is not None or any(trace.has_program for trace in traces):
        programs = [
            given if given is not None or own.has_program else other.program for own, other in (traces, traces[::-1])
        ]
        old, new = (replay_loaded(*each, options.adapt) for each in zip(traces, paths, programs, strict=True))
        traces, lines = [old.trace, new.trace], diff_lines(program_text(old), program_text(new))
    steps = diff_steps(*traces)
    if options.json:
        print_json({"same": not steps and not lines, "steps": steps, "program": lines})
    elif steps or lines:
        header = [f"--- {options.old}", f"+++ {options.new}"]
        show_code("\n".join([*header, *["Steps:"] * bool(steps), *steps, *["Program:"] * bool(lines), *lines]), "diff")
    else:
        print("no differences")
    return 3 if options.exit_code and (steps or lines) else 0


def _configure_explain(parser: argparse.ArgumentParser) -> None:
    _add_trace_arguments(parser)
    add_json_option(parser)


def _explain(options: argparse.Namespace) -> None:
    program = _program(options)
    trace = load_trace(options.file, program)
    try:
        _print_steps(_replayed(options, trace, program), options.json)
    except ReplayError as error:
        if not options.json:  # The steps that led up to a refusal are what explains it.
            _print_steps(replay_loaded(trace, options.file, program, options.adapt, error.step - 1), False)
        raise


def _print_steps(sch: Schedule, as_json: bool) -> None:
    reports = explain_steps(sch)
    if as_json:
        print_json({"steps": [attrs.asdict(report) for report in reports]})
        return
    lines = []
    for report in reports:
        results = f" -> {', '.join(report.results)}" if report.results else ""
        lines += [f"step {report.step}: {report.call}{results}", *report.changes]
    show_code("\n".join(lines) or "no steps", "diff")


REPLAY = Command(
    "replay",
    "replay a trace, and print the scheduled program or its code",
    "loopwright replay matmul.lwt --program wider.tir --adapt --emit asm",
    _configure_replay,
    _replay,
)
CONVERT = Command(
    "convert",
    "write a trace in another form; with --program, replay it first and store that program",
    "loopwright convert from_tvm.py matmul.lwt --program matmul.tir",
    _configure_convert,
    _convert,
)
DIFF = Command(
    "diff",
    "show how two traces, and the programs that they give, differ",
    "loopwright diff monday.lwt tuesday.json",
    _configure_diff,
    _diff,
)
EXPLAIN = Command(
    "explain",
    "print each step of a trace with the lines that it changed",
    "loopwright explain matmul.lwt --until 8",
    _configure_explain,
    _explain,
)
