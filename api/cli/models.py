"""What `run`, `report`, `tune`, `export` and `show` do with an ONNX file. Nothing of models is loaded before that."""

from __future__ import annotations

import argparse
import os
import sys
import time
from typing import TYPE_CHECKING, Any

from loopwright import ArgumentError, Schedule, models, tune
from loopwright.backends.profiling.timing import format_seconds
from loopwright.cli.arrays import check_output_path, given_arguments, write_results
from loopwright.cli.command import add_size_option, print_json, read_timing
from loopwright.cli.files import check_output, is_model_file

if TYPE_CHECKING:
    from loopwright.models import Model, ModelKernel, ModelProgress

#: The flags whose names are not those of their options.
_FLAGS = {"source": "--import"}


def add_model_options(parser: argparse.ArgumentParser, with_sizes: bool = False) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("for an .onnx file")
    group.add_argument("--database", "--db", metavar="DB", help="take the tasks' schedules from this tuning database")
    group.add_argument(
        "--schedule", action="append", default=[], type=_pair, metavar="TASK=FILE", help="give one task a trace file"
    )
    if with_sizes:
        add_size_option(group)
    add_specialize_option(group)
    return group


def add_specialize_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--specialize", action="store_true", help="build a model only for the sizes that are given")


def _pair(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not name or not path:
        raise argparse.ArgumentTypeError(f"expected a task and a file, as in matmul_1=fast.lwt, but got {text!r}")
    return name, path


def is_for_model(options: argparse.Namespace, path: str, *own: str) -> bool:
    """Options that do not go with the file's kind are refused. `own` are the command's further ones for models."""
    if is_model_file(path):
        _refuse(options, "is not for an ONNX model", "program", "function", "freeze")
    else:
        refuse_model_options(options, *own)
    return is_model_file(path)


def refuse_model_options(options: argparse.Namespace, *own: str) -> None:
    _refuse(options, "is only for an ONNX model here", "database", "schedule", "specialize", *own)


def _refuse(options: argparse.Namespace, reason: str, *names: str) -> None:
    for name in names:
        if getattr(options, name, None):
            raise ArgumentError(f"{_FLAGS.get(name, f'--{name}')} {reason}")


def open_model(options: argparse.Namespace) -> tuple[Model, list[Any] | None]:
    """The model for the sizes of `--size` or of the input files, and the arrays in those."""
    from loopwright.models.building import declare_inputs, sizes_of_inputs

    paths = getattr(options, "input", [])
    if paths and options.size:
        raise ArgumentError("the input files give the sizes, so leave out --size")
    model = models.from_onnx(options.file)
    inputs = given_arguments(declare_inputs(model), paths) if paths else None
    sizes = dict(options.size) if inputs is None else sizes_of_inputs(model, inputs)
    if options.specialize and model.sizes and not sizes:
        raise ArgumentError(f"--specialize needs --size or --input; the sizes are {', '.join(model.sizes)}")
    return model.specialize(**sizes) if options.specialize else model.expecting(**sizes), inputs


def open_kernel(options: argparse.Namespace) -> tuple[Model, ModelKernel, list[Any] | None]:
    from loopwright.models.building import build_with_schedules

    model, inputs = open_model(options)
    target = getattr(options, "target", "llvm")
    return model, build_with_schedules(model, target, options.database, dict(options.schedule)), inputs


def run(options: argparse.Namespace) -> None:
    if options.seed < 0:
        raise ArgumentError(f"the seed must be an integer that is not negative, not {options.seed}")
    start = time.perf_counter()
    model, kernel, inputs = open_kernel(options)
    build_seconds = time.perf_counter() - start
    inputs = kernel.example_inputs(options.seed) if inputs is None else inputs
    if options.output:
        check_output_path(options.output, list(model.outputs))
        results = kernel(*inputs)
        arrays = results if isinstance(results, tuple) else [results]
        write_results(options.output, dict(zip(model.outputs, arrays, strict=True)))
    times = kernel.report(*inputs)
    if options.json:
        print_json({"build_seconds": build_seconds, "sizes": dict(model.sizes), **times.as_json()})
        return
    print(f"built {_count_tasks(model)} in {format_seconds(build_seconds)}{_at_sizes(model)}\n{times}")
    if options.output:
        print(f"wrote {options.output}")


def report(options: argparse.Namespace) -> None:
    options.file, *others = options.databases
    if others:
        raise ArgumentError("report takes one model, or else databases; give a model its database with --database")
    _refuse(options, "is for a database, not for an ONNX model", "csv", "plot", "trace", "output")
    _, kernel, inputs = open_kernel(options)
    times = kernel.report(*inputs or ())
    if options.json:
        print_json(times.as_json())
    else:
        print(times)


def list_tasks(options: argparse.Namespace) -> None:
    _refuse(options, "needs --task NAME", "output", "original", "database", "schedule")
    model, _ = open_model(options)
    if options.json:
        tasks = [{"name": task.name, "count": task.count, "description": task.summary} for task in model.tasks]
        print_json({"inputs": model.inputs, "outputs": model.outputs, "sizes": dict(model.sizes), "tasks": tasks})
        return
    for title, arrays in (("input", model.inputs), ("output", model.outputs)):
        print(*(f"{title:8}{name}: {kind}" for name, kind in arrays.items()), sep="\n")
    width = max((len(task.name) for task in model.tasks), default=0) + 2
    print(f"{_count_tasks(model)}{_at_sizes(model)}\n{'task':{width}}uses  arrays")
    print(*(f"{task.name:{width}}{task.count:4}  {task.summary}" for task in model.tasks), sep="\n")


def _count_tasks(model: Model) -> str:
    return f"{len(model.tasks)} task{'s' * (len(model.tasks) != 1)}"


def _at_sizes(model: Model) -> str:
    return f", for {', '.join(f'{name}={size}' for name, size in model.sizes.items())}" * bool(model.sizes)


def open_task(options: argparse.Namespace) -> Schedule:
    """The schedule that a build with these options would give `options.task`."""
    from loopwright.models.building import choose_traces, cpu_target

    check_output(options.output, [options.file, options.database])
    model, _ = open_model(options)
    task = model.task(options.task)
    trace = choose_traces(model, cpu_target("llvm"), options.database, dict(options.schedule)).get(task.name)
    if trace is None and not options.original:
        return task.auto_schedule()
    sch = Schedule(task.func, seed=0)
    if trace is not None and not options.original:
        trace.apply_to_schedule(sch)
    return sch


def save_task(options: argparse.Namespace, sch: Schedule) -> None:
    sch.save(options.output)
    if options.json:
        print_json({"task": options.task, "trace": options.output})
    else:
        print(f"Wrote {options.output}. Use it with --schedule {options.task}={options.output}")


def tune_model(options: argparse.Namespace) -> int:
    _refuse(options, "is not for an ONNX model", "ray", "source", "threads")
    if options.output is None and options.database is None:
        raise ArgumentError("say where the model's schedules go: --database DB, or -o FOLDER for a trace file each")
    model, inputs = open_model(options)
    if options.output is not None:
        os.makedirs(options.output, exist_ok=True)
        check_output(os.path.join(options.output, "task.lwt"), [])
    timing = read_timing(options)
    result = tune(
        model,
        **{name: getattr(options, name) for name in ("seconds", "trials", "database", "seed", "target", "strategy")},
        arguments=inputs,
        timing=None if timing == type(timing)() else timing,
        resume=not options.fresh,
        label=options.label,
        progress=None if sys.stderr.isatty() else _Lines(),
    )
    if options.output is not None:
        for name, sch in result.schedules.items():
            sch.save(os.path.join(options.output, f"{name}.lwt"), {"target": options.target})
    if options.json:
        print_json(result.as_json())
    else:
        print(result)
    return 130 if result.interrupted else 0


class _Lines:
    """Without a terminal, a line is printed whenever another task has its turn."""

    def __init__(self) -> None:
        self._task = ""

    def __call__(self, progress: ModelProgress) -> None:
        if progress.task != self._task:
            print(f"{progress.elapsed:6.1f} s  {progress}", file=sys.stderr, flush=True)
            self._task = progress.task
