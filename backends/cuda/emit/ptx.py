"""From the launches of a function to PTX, through LLVM's NVPTX target."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from loopwright.backends.cuda.emit.launches import LaunchWriter, Listed
from loopwright.backends.cuda.passes.fetch_ahead import fetches_ahead
from loopwright.backends.cuda.pipeline import Lowered
from loopwright.backends.llvm.emit_values import name
from loopwright.backends.llvm.lock import LOCK
from loopwright.backends.llvm.types import type_text
from loopwright.backends.microops.nodes import POINTER, Node, Op
from loopwright.backends.targets.gpu import BLOCK_AXES, MOST_THREADS, VECTOR_BYTES
from loopwright.ir.errors import BuildError

_TRIPLE = "nvptx64-nvidia-cuda"
_REGISTERS = [f"{kind}.{axis}" for kind in ("ctaid", "tid") for axis in "xyz"]
_FLOAT_SUFFIXES = {"float32": "f", "float64": "d"}
#: Parameters may take 4096 bytes.
_MOST_ARGUMENTS = 512
#: Two such blocks leave each thread 128 registers, twice its tile. One then computes while the other fetches.
_PAIRED_THREADS, _PAIRED_LOCAL_BYTES = 256, 256


def passed_slots(listed: Listed, lowered: Lowered) -> list[int]:
    """The slots that the launch takes, in order, each as 64 bits."""
    storage = lowered.storage
    shared = {slot for slot in listed.launch.slots.values() if slot in storage and storage[slot].where == "shared"}
    slots = [lowered.status_slot, *(node.argument for node in listed.arguments if node.argument not in shared)]
    if len(slots) > _MOST_ARGUMENTS:
        raise BuildError(f"{listed.launch.title} uses {len(slots)} arguments, and the limit is {_MOST_ARGUMENTS}")
    return slots


def emit_nvptx(launches: Sequence[Listed], lowered: Lowered, architecture: str, is_aligned: bool = True) -> str:
    """LLVM IR with a kernel for each launch. If `is_aligned`, every array begins at a multiple of `VECTOR_BYTES`."""
    declarations: dict[str, str] = {}
    kernels = [_KernelWriter(listed, lowered, declarations, is_aligned).text(architecture) for listed in launches]
    return "\n".join([*declarations.values(), *kernels]) + "\n"


def compile_ptx(text: str, architecture: str) -> str:
    import llvmlite.binding as llvm

    with LOCK, llvm.create_context() as context:
        machine = _target_machine(architecture)
        header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{_TRIPLE}"\n'
        with (
            llvm.parse_assembly(header + text, context) as module,
            llvm.create_pipeline_tuning_options(speed_level=2) as options,
            llvm.create_pass_builder(machine, options) as builder,
        ):
            module.verify()
            passes = llvm.create_new_module_pass_manager()
            passes.add_always_inliner_pass()
            passes.add_sroa_pass()
            passes.run(module, builder)
            passes.close()
            return str(machine.emit_assembly(module))


@functools.cache
def _target_machine(architecture: str) -> Any:
    import llvmlite.binding as llvm

    from loopwright.backends.llvm.toolchain import initialize

    initialize(False)
    try:
        target = llvm.Target.from_triple(_TRIPLE)
    except RuntimeError:
        raise BuildError("this build of llvmlite has no NVPTX target; install the wheel from PyPI") from None
    return target.create_target_machine(architecture, "+ptx78", opt=2, codemodel="small")


def _bounds(listed: Listed) -> str:
    """The attributes that limit a thread's registers: so that its block fits, and beside another if its tile allows."""
    extents = listed.launch.extents[len(BLOCK_AXES) :]
    threads = MOST_THREADS if any(x.terms for x in extents) else math.prod(x.constant for x in extents)
    local = sum(node.argument for node in listed.listing.nodes[listed.listing.root] if node.op is Op.STACK)
    is_paired = threads == _PAIRED_THREADS and 0 < local <= _PAIRED_LOCAL_BYTES
    return f'"nvvm.maxntid"="{threads}"' + ' "nvvm.minctasm"="2"' * is_paired


class _KernelWriter(LaunchWriter):
    def text(self, architecture: str) -> str:
        listed, lowered = self._listed, self._lowered
        self._handlers[Op.MULTIPLY_HIGH] = self._multiply_high
        # From sm_80 on, float32 has a min and a max that keep NaN.
        extreme = functools.partial(self._extreme, ("float64", "float32") if architecture == "sm_75" else ("float64",))
        self._handlers |= dict.fromkeys((Op.MINIMUM, Op.MAXIMUM), extreme)
        nodes = {node.argument: node for node in listed.arguments}
        parameters = ["ptr %status"]
        # ptxas sinks a load that is known to be read-only towards its use, which would undo a prefetch.
        may_sink = not fetches_ahead(listed.launch.program)
        self._entry.append(f"  %slots = alloca [{lowered.status_slot} x i64]")
        for slot in passed_slots(listed, lowered)[1:]:
            if nodes[slot].dtype == POINTER:
                # LLVM may move an access to a noalias pointer across a barrier, so only what is never written is one.
                promises = "noalias readonly " * (may_sink and slot not in listed.written)
                parameters.append(f"ptr {promises}{name(nodes[slot])}")
            else:
                parameters.append(f"i64 %scalar{slot}")
                self._entry.append(f"  %slot{slot} = getelementptr i64, ptr %slots, i64 {slot}")
                self._entry.append(f"  store i64 %scalar{slot}, ptr %slot{slot}")
        self.region(listed.listing.root)
        head = f"define ptx_kernel void @{listed.symbol}({', '.join(parameters)}) nounwind {_bounds(listed)} {{"
        return "\n".join([head, "start:", *self._entry, *self._lines, "  ret void", "}"])

    def _argument(self, node: Node) -> None:
        storage = self._lowered.storage.get(node.argument)
        if node.dtype != POINTER:
            super()._argument(node)
        elif storage is not None and storage.where == "shared":
            symbol, kind = f"shared{node.argument}", f"[{storage.find_bytes({}) or 1} x i8]"
            self._values.declarations[symbol] = (
                f"@{symbol} = internal addrspace(3) global {kind} undef, align {VECTOR_BYTES}"
            )
            self._define(node, f"addrspacecast ptr addrspace(3) @{symbol} to ptr")

    def _position(self, node: Node, axis: int) -> None:
        text = f"call range(i32 0, {node.high + 1}) i32 @llvm.nvvm.read.ptx.sreg.{_REGISTERS[axis]}()"
        self._define(node, f"zext i32 {self._define(node, text, '.narrow')} to i64")

    def _multiply_high(self, node: Node) -> None:
        """LLVM may turn a 128-bit product of a quotient into a library call, and aborts where there is no library."""
        self._define(node, self._values.call("i64", "llvm.nvvm.mulhi.ull", *(("i64", name(x)) for x in node.operands)))

    def _extreme(self, dtypes: Sequence[str], node: Node) -> None:
        """PTX's min and max order the two zeros, so only NaN needs a test. For `dtypes`, LLVM tests both."""
        if node.dtype not in dtypes:
            self._values.handlers[node.op](node)
            return
        kind, (a, b) = type_text(node.dtype), map(name, node.operands)
        symbol = f"llvm.nvvm.{'fmin' if node.op is Op.MINIMUM else 'fmax'}.{_FLOAT_SUFFIXES[node.dtype]}"
        number = self._define(node, self._values.call(kind, symbol, (kind, a), (kind, b)), ".number")
        has_nan = self._define(node, f"fcmp uno {kind} {a}, {b}", ".has_nan")
        self._define(node, f"select i1 {has_nan}, {kind} 0x7FF8000000000000, {kind} {number}")

    def _barrier(self, node: Node) -> None:
        self._lines.append("  " + self._values.call("void", "llvm.nvvm.barrier0"))
