"""A few lines on a built kernel: how fast it is beside this machine's limits, and what its code looks like."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs

from loopwright.backends.abi import PARALLEL_FOR, Temporary
from loopwright.backends.llvm.types import type_text
from loopwright.backends.profiling.facts import NestFacts, inspect_nests
from loopwright.backends.profiling.footprint import touched_bytes
from loopwright.backends.profiling.peaks import peak_bandwidth, peak_flops
from loopwright.backends.profiling.timing import Timing, format_seconds
from loopwright.backends.runtime.loaded import Loaded
from loopwright.backends.runtime.plan import DRIVER
from loopwright.backends.runtime.signature import Signature
from loopwright.backends.runtime.staging import allocate
from loopwright.backends.targets.cpu import Target
from loopwright.backends.targets.host import thread_count
from loopwright.backends.verification.inputs import runnable_arguments
from loopwright.ir.analysis.work import count_work
from loopwright.ir.dtypes import BITS, is_float
from loopwright.ir.expr import Buffer, Var
from loopwright.ir.stmt import PrimFunc

_ELEMENT_BITS = {type_text(dtype): bits for dtype, bits in BITS.items() if dtype != "bool"}
_VECTOR_TYPE = re.compile(rf"<(\d+) x ({'|'.join(_ELEMENT_BITS)})>")
_SPILL = re.compile(r"\d+-byte (?:Folded )?Spill")
_BASIC_BLOCK = re.compile(r"^(?:\.?LBB\w+:|\s*(?:#|//|;) %bb\.\d+:)", re.MULTILINE)


#: A report prints this many nests, the slowest ones.
_PRINTED_NESTS = 12


@attrs.frozen
class NestReport:
    """A top-level nest, by the names of its blocks. `share` is its part of the time that all nests took."""

    title: str
    seconds: float
    share: float
    threads: int
    facts: NestFacts

    def __str__(self) -> str:
        facts = self.facts
        parts = [
            f"{self.share:.0%} of the time",
            _count(self.threads, "thread"),
            f"{facts.lanes_used:.0%} of the lanes",
        ]
        if self.threads > 1 and facts.serial_cycles > 0.1 * facts.cycles:
            parts.append(f"{facts.serial_cycles / facts.cycles:.0%} of its work outside parallel loops")
        troubles = (
            (facts.parallel_launches * (facts.parallel_launches > 1), "start", " of a parallel loop"),
            (facts.gathers, "lane", " gathered or scattered"),
            (facts.masked, "vector", " loaded or stored under a mask"),
            (facts.accumulators_in_memory, "accumulator", " in memory"),
            (facts.spills, "register", " spilled"),
        )
        parts += [_count(number, noun) + detail for number, noun, detail in troubles if number]
        return f"{self.title}: {', '.join(parts)}"


@attrs.frozen(repr=False)
class Report:
    """`seconds` is the median of a call. `bytes` counts once each element of an argument that the call touches.

    The peaks are for all threads. `spills` counts the instructions that save a register to the stack, and
    `inner_spills` those in innermost loops.
    """

    seconds: float
    threads: int
    float_operations: int
    bytes: int
    peak_flops: float
    peak_bandwidth: float
    vector_bits: int
    spills: int
    inner_spills: int
    temporaries: tuple[Temporary, ...]
    notes: tuple[str, ...]
    nests: tuple[NestReport, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Report, attrs.astuple(self, recurse=False)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Open a pickle of the first release, which has no nests."""
        Report.__init__(self, **fields)

    @property
    def flops(self) -> float:
        return self.float_operations / self.seconds

    @property
    def bandwidth(self) -> float:
        return self.bytes / self.seconds

    def as_json(self) -> dict[str, Any]:
        """The report as plain data."""
        return {**attrs.asdict(self), "flops": self.flops, "bandwidth": self.bandwidth}

    def __repr__(self) -> str:
        def rate(value: float, peak: float, unit: str, limit: str) -> str:
            return f"{value / 1e9:.3g} {unit}, {value / peak:.0%} of this machine's {peak / 1e9:.3g} {unit} {limit}"

        rows = [("time", f"{format_seconds(self.seconds)} on {_count(self.threads, 'thread')}")]
        if self.float_operations:
            rows.append(("arithmetic", rate(self.flops, self.peak_flops, "GFLOP/s", "peak")))
        reading = f"reading {_format_bytes(self.bytes)}"
        rows.append(("memory", rate(self.bandwidth, self.peak_bandwidth, "GB/s", reading)))
        rows.append(("vectors", f"{self.vector_bits} bits" if self.vector_bits else "none"))
        rows.append(
            ("spills", f"{self.spills}, with {self.inner_spills} in innermost loops" if self.spills else "none")
        )
        held = [f"{item.name} ({_format_bytes(item.bytes)}, {item.where})" for item in self.temporaries]
        rows.append(("temporaries", ", ".join(held) or "none"))
        slowest = sorted(range(len(self.nests)), key=lambda at: -self.nests[at].seconds)
        rows += [("nest", str(self.nests[at])) for at in sorted(slowest[:_PRINTED_NESTS])]
        if others := [self.nests[at].share for at in slowest[_PRINTED_NESTS:]]:
            rows.append(("nest", f"{len(others)} more: {sum(others):.0%} of the time"))
        rows += [("not honoured", note) for note in self.notes]
        return "\n".join(f"{label:<12} {text}" for label, text in rows)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _format_bytes(count: int | None) -> str:
    if count is None:
        return "sized at run time"
    scale, unit = next(pair for pair in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (0, "B")) if count >= pair[0])
    return f"{count / max(scale, 1):.4g} {unit}"


def trial_arguments(
    signature: Signature,
    call: Callable[..., object],
    arguments: Sequence[Any],
    fixed: Mapping[str, int],
    real: Collection[str] = (),
) -> list[Any]:
    """A value for each parameter: `arguments`, with outputs of its own, or else random ones on which `call` runs.

    Random ones have the `fixed` sizes. `call` has values of its own for the parameters named in `real`.
    """
    given = signature.assign(arguments or runnable_arguments(signature.func, call, fixed, seed=0, real=real), {})
    sizes = signature.infer_sizes(given)
    for param in signature.params:
        if param in given:
            given[param] = copy.copy(given[param]) if param in signature.outputs else given[param]
        elif isinstance(param, Buffer):
            given[param] = allocate(param, signature.shape_of(param, sizes), None, is_zeroed=True)
    return [given[param] for param in signature.params]


@attrs.frozen
class Measured:
    """The code of `func`, which took `timing` for a call on `slots`. `sizes` has that call's integer scalars too."""

    func: PrimFunc
    target: Target
    loaded: Loaded
    slots: Sequence[int]
    sizes: Mapping[Var, int]
    timing: Timing


def make_report(call: Measured, seconds: float) -> Report:
    """See `Kernel.report`. The nests are timed for about `seconds`."""
    binary, median, nests = call.loaded.binary, call.timing.median, _report_nests(call, seconds)
    work, size = count_work(call.func, call.sizes), touched_bytes(call.func, call.sizes)
    commonest = max(filter(is_float, work.operations), key=work.operations.__getitem__, default="float32")
    widths = [int(lanes) * _ELEMENT_BITS[element] for lanes, element in _VECTOR_TYPE.findall(binary.generated.text)]
    return Report(
        median,
        max(nest.threads for nest in nests),
        work.float_operations,
        size,
        # A kernel can beat the peaks' own loops, by writing as it reads or by adding beside its multiply-adds.
        max(peak_flops(commonest), work.float_operations / call.timing.best),
        max(peak_bandwidth(size), size / call.timing.best),
        min(max(widths, default=0), call.target.vector_bytes * 8),
        *count_spills(binary.source("asm", call.target)),
        binary.generated.temporaries,
        binary.generated.notes,
        nests,
    )


def _report_nests(call: Measured, seconds: float) -> tuple[NestReport, ...]:
    first, *others = call.loaded.binary.generated.nests
    timed = call.loaded.time_nests(call.slots, seconds) if others else [(first, call.timing.median)]
    total = sum(own for _, own in timed) or 1
    return tuple(
        NestReport(nest.title, own, own / total, min(facts.tasks, thread_count()), facts)
        for (nest, own), facts in zip(timed, inspect_nests(call.func, call.target, call.sizes), strict=True)
    )


def _only_calls(function: str) -> bool:
    """Whether it is the driver, or does nothing but start a parallel loop."""
    return function.startswith(DRIVER) or (PARALLEL_FOR in function and "Loop Header" not in function)


def count_spills(assembly: str) -> tuple[int, int]:
    """The spills in all of the code and in its innermost loops, from the comments that LLVM writes."""
    innermost = re.findall(r"^\.?L(BB\w+):.*(?:\n\s*(?:#|//|;).*)*?This Inner Loop Header", assembly, re.MULTILINE)
    total = inner = 0
    functions = [text for text in assembly.split("-- Begin function ") if not _only_calls(text)]
    for block in _BASIC_BLOCK.split("".join(functions)):
        count = len(_SPILL.findall(block))
        header = re.search(r"in Loop: Header=(BB\w+)", block)
        total += count
        inner += count * ("This Inner Loop Header" in block or (header is not None and header[1] in innermost))
    return total, inner
