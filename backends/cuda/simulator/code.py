"""The launches as host code for the simulator: a thread is a coroutine, which suspends at each barrier."""

from __future__ import annotations

import functools
import string
from collections.abc import Sequence
from pathlib import Path

import llvmlite.binding as llvm

from loopwright.backends.cuda.emit.launches import LaunchWriter, Listed
from loopwright.backends.cuda.nodes import has_barrier
from loopwright.backends.cuda.pipeline import Lowered
from loopwright.backends.llvm.emit_values import name
from loopwright.backends.llvm.lock import LOCK
from loopwright.backends.llvm.toolchain import target_machine
from loopwright.backends.microops.nodes import Node, Op
from loopwright.backends.targets.cpu import host_target
from loopwright.ir.dtypes import size_in_bytes

SCHEDULER = "sim.launch"
_NAMES = "fault slot element other spare epoch block_epoch launch_epoch thread threads barrier frames block_position"
#: The words of the simulator's state. Six positions and their six extents stand before the table of slots.
WORDS = {word: number for number, word in enumerate(_NAMES.split())}
WORDS |= {"thread_position": WORDS["block_position"] + 3, "extents": WORDS["block_position"] + 6}
WORDS["table"] = WORDS["extents"] + 6
FAULTS = {"out_of_bounds": 1, "race_of_threads": 2, "race_of_blocks": 3, "divergence": 4, "no_memory": 5}

_BEGIN_COROUTINE = """\
  %coroutine = call token @llvm.coro.id(i32 16, ptr null, ptr null, ptr null)
  %frame.size = call i64 @llvm.coro.size.i64()
  %frame = call ptr @sim.frame(ptr %state, i64 %frame.size)
  %has.frame = icmp ne ptr %frame, null
  br i1 %has.frame, label %begin, label %refuse
refuse:
  ret ptr null
begin:
  %handle = call ptr @llvm.coro.begin(token %coroutine, ptr %frame)"""
_END_COROUTINE = """\
  br label %pause
pause:
  call void @llvm.coro.end(ptr %handle, i1 false, token none)
  ret ptr %handle"""


def compile_simulation(launches: Sequence[Listed], lowered: Lowered) -> bytes:
    """An object file with `SCHEDULER`, and `ptr symbol(ptr slots, ptr state)` for each launch."""
    declarations: dict[str, str] = {}
    kernels = [_ThreadWriter(listed, lowered, declarations, True).text() for listed in launches]
    machine = target_machine(host_target())
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"'
    with (
        LOCK,
        llvm.create_context() as context,
        llvm.parse_assembly("\n".join([header, _scheduler(), *declarations.values(), *kernels]), context) as module,
        llvm.create_pipeline_tuning_options(speed_level=0) as options,
        llvm.create_pass_builder(machine, options) as builder,
    ):
        module.verify()
        passes = builder.getModulePassManager()  # At this level it only inlines, and splits the coroutines.
        passes.run(module, builder)
        passes.close()
        return bytes(machine.emit_object(module))


@functools.cache
def _scheduler() -> str:
    return string.Template(Path(__file__).with_name("simulator.ll").read_text()).substitute(WORDS | FAULTS)


class _ThreadWriter(LaunchWriter):
    def text(self) -> str:
        self._barriers = 0
        self.region(self._listing.root)
        waits = has_barrier(self._listed.launch.program.body)
        status = [
            f"  %status.at = getelementptr i64, ptr %slots, i64 {self._lowered.status_slot}",
            "  %status = load ptr, ptr %status.at",
            "  br label %start",
            "start:",
        ]
        body = [*status, *self._lines]
        body = [_BEGIN_COROUTINE, *body, _END_COROUTINE] if waits else [*body, "  ret ptr null"]
        head = f"define ptr @{self._listed.symbol}(ptr %slots, ptr %state) nounwind {'presplitcoroutine' * waits} {{"
        return "\n".join([head, "entry:", *self._entry, *body, "}"])

    def _position(self, node: Node, axis: int) -> None:
        self._define(node, f"call i64 @sim.get(ptr %state, i64 {WORDS['block_position'] + axis})")

    def _barrier(self, node: Node) -> None:
        self._barriers += 1
        self._lines.append(f"  call void @sim.set(ptr %state, i64 {WORDS['barrier']}, i64 {self._barriers})")
        outcome = self._define(node, "call i8 @llvm.coro.suspend(token none, i1 false)")
        self._lines.append(f"  switch i8 {outcome}, label %pause [i8 0, label %resumed{node.number}]")
        self._start_block(f"resumed{node.number}")

    def _alignment(self, node: Node, dtype: str) -> int:
        """The host's arrays may begin anywhere. `_address` checks what the GPU's code assumes, from their start."""
        return size_in_bytes(dtype)

    def _address(self, node: Node, dtype: str) -> str:
        at, base, size = super()._address(node, dtype), node.operands[0], size_in_bytes(dtype)
        while base.op is Op.ADDRESS:
            base = base.operands[0]
        if base.op is Op.PARAMETER:
            mask, shift, is_write = self._alignments.of(node, dtype) - 1, size.bit_length() - 1, node.op is Op.STORE
            details = f"ptr {name(base)}, i64 {mask}, i64 {base.argument}, i64 {shift}, i1 {int(is_write)}"
            return self._define(node, f"call ptr @sim.access(ptr %state, ptr {at}, {details})", ".checked")
        if base.op is Op.REGISTER or (base is node.operands[0] and 0 <= node.argument * size < base.argument):
            return at
        text = f"call ptr @sim.local(ptr %state, ptr {at}, ptr {name(base)}, i64 {base.argument})"
        return self._define(node, text, ".checked")
