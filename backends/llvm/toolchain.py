"""LLVM IR text to machine code. Each compilation has its own context, so nothing of it outlives the result."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm

from loopwright.backends.llvm.lock import LOCK
from loopwright.backends.targets.cpu import Target, host_target
from loopwright.backends.targets.processors import BASELINES


def compile_object(texts: Sequence[str], target: Target, public: Sequence[str] = ()) -> bytes:
    """A position-independent object file of the linked `texts`. The functions named in `public` become visible."""
    return prepare_object(texts, target, public)()


def prepare_object(texts: Sequence[str], target: Target, public: Sequence[str] = ()) -> Callable[[], bytes]:
    """The short steps of `compile_object`. The call that it gives does the long one, without Python's global lock."""
    stack = contextlib.ExitStack()
    with LOCK:
        module = stack.enter_context(_optimized(texts, target, public))

    def emit() -> bytes:
        with LOCK, stack:
            return bytes(target_machine(target).emit_object(module))

    return emit


def compile_assembly(texts: Sequence[str], target: Target, public: Sequence[str] = ()) -> str:
    with LOCK, _optimized(texts, target, public) as module:
        return str(target_machine(target).emit_assembly(module))


@functools.cache
def target_machine(target: Target) -> Any:
    initialize(target.architecture == host_target().architecture)
    # Only the host is named to LLVM, with every feature that it lacks switched off: a virtual machine may hide some.
    if target.is_host and target.architecture == "x86_64":
        cpu, features = target.cpu, llvm.get_host_cpu_features().flatten()
    else:
        cpu, features = BASELINES[target.architecture], ",".join(f"+{name}" for name in sorted(target.features))
    architecture = llvm.Target.from_triple(target.triple)
    machine = architecture.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")
    machine.set_asm_verbosity(True)  # The comments mark loops and spills.
    return machine


@functools.cache
def initialize(is_native: bool = True) -> None:
    if is_native:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


@contextlib.contextmanager
def _optimized(texts: Sequence[str], target: Target, public: Sequence[str]) -> Iterator[Any]:
    with llvm.create_context() as context:
        machine = target_machine(target)
        header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{target.triple}"\n'
        with llvm.parse_assembly(header + texts[0], context) as module:
            for name in public:
                module.get_function(name).linkage = "external"
            for text in texts[1:]:
                module.link_in(llvm.parse_assembly(header + text, context))
            module.verify()
            _run_passes(module, machine)
            yield module


def _run_passes(module: Any, machine: Any) -> None:
    """The code arrives optimized from the micro-op graph, so these few passes are all that pays."""
    with (
        llvm.create_pipeline_tuning_options(speed_level=2) as options,
        llvm.create_pass_builder(machine, options) as builder,
    ):
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)
        passes.close()
