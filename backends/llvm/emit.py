"""Print a linearized graph as LLVM IR for a CPU: the body, and one task function for each parallel loop.

No name from the program reaches the text, so no program can change its meaning.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable

from loopwright.backends import abi
from loopwright.backends.llvm.emit_dots import DotWriter
from loopwright.backends.llvm.emit_extremes import ExtremeWriter
from loopwright.backends.llvm.emit_memory import MemoryWriter
from loopwright.backends.llvm.emit_shuffles import ShuffleWriter
from loopwright.backends.llvm.emit_values import MathLibrary, ValueWriter, address_text, name, typed
from loopwright.backends.llvm.math.definitions import define_math
from loopwright.backends.llvm.types import type_text
from loopwright.backends.microops.linearize import Listing
from loopwright.backends.microops.nodes import POINTER, Node, Op, Region
from loopwright.backends.targets.cpu import Target
from loopwright.ir.dtypes import BITS, is_float

_STORES_BETWEEN_FENCES = 64
#: A pointer that moves with a loop and has this many accesses is kept as one register.
_SHARING_ACCESSES = 3
#: What the code around a region prints.
_OF_REGIONS = frozenset({Op.COUNTER, Op.TASK_BOUND, Op.REPEAT})
_ACCESSES = (Op.LOAD, Op.STORE, Op.STORE_STREAMING, Op.LOAD_STRIDED, Op.STORE_STRIDED, Op.PREFETCH)


def emit_definitions(listing: Listing, target: Target) -> dict[str, str]:
    """The body and all that it needs, by symbol."""
    declarations: dict[str, str] = {}
    body = _Function(listing, target, declarations)
    body.region(listing.root)
    declarations[abi.BODY] = body.text(f"@{abi.BODY}(ptr %slots){' noinline optnone' * _only_launches(listing)}")
    return declarations


def _only_launches(listing: Listing) -> bool:
    """Whether the body only hands its arguments to one parallel loop. To optimize that takes a tenth of LLVM's time."""
    others = [node.op for node in listing.nodes[listing.root] if node.op not in (Op.PARAMETER, Op.SIZE)]
    return others == [Op.PARALLEL]


class FunctionWriter:
    """What every target prints alike: values, arguments, local memory, loops and guards."""

    def __init__(self, listing: Listing, declarations: dict[str, str], math: MathLibrary) -> None:
        self._listing = listing
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._block = "start"
        self._values = ValueWriter(self._lines, declarations, math)
        self._define = self._values.define
        self._handlers: dict[Op, Callable[[Node], object]] = {
            **self._values.handlers,
            **DotWriter(self._values, frozenset()).handlers,
            **dict.fromkeys((Op.PARAMETER, Op.SIZE), self._argument),
            **dict.fromkeys((Op.STACK, Op.REGISTER), self._local),
            Op.LOOP: lambda node: self._loop(node) if node.operands else self._repeated(node),
            Op.GUARD: self._guard,
        }

    def region(self, region: Region) -> None:
        handlers = self._handlers
        for node in self._listing.nodes[region]:
            if node.op not in _OF_REGIONS:
                handlers[node.op](node)

    def _start_block(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    def _argument(self, node: Node) -> None:
        slot = self._define(node, f"getelementptr i64, ptr %slots, i64 {node.argument}", ".slot")
        if node.dtype == POINTER or BITS[node.dtype] == 64:
            self._define(node, f"load {type_text(node.dtype)}, ptr {slot}")
            return
        whole, bits = self._define(node, f"load i64, ptr {slot}", ".whole"), BITS[node.dtype]
        narrow = self._define(node, f"trunc i64 {whole} to i{bits}", ".bits" if is_float(node.dtype) else "")
        if is_float(node.dtype):
            self._define(node, f"bitcast i{bits} {narrow} to {type_text(node.dtype)}")

    def _local(self, node: Node) -> None:
        kind = f"[{node.argument} x i8], align {abi.ALIGNMENT}" if node.op is Op.STACK else type_text(*node.argument)
        self._entry.append(f"  {name(node)} = alloca {kind}")

    def _loop(self, node: Node) -> None:
        (begin, end), body, label = node.operands, node.bodies[0], f"loop{node.number}"
        counter = next((name(inner) for inner in self._listing.nodes[body] if inner.op is Op.COUNTER), name(node))
        self._lines.append(f"  br label %{label}")
        phi = f"  {counter} = phi i64 [{name(begin)}, %{self._block}], [{name(node)}.next, %"
        self._start_block(label)
        at = len(self._lines)
        self._lines.append(phi)
        self.region(body)
        self._lines[at] += f"{self._block}]"
        following = self._define(node, f"add nuw nsw i64 {counter}, 1", ".next")
        again = self._define(node, f"icmp ne i64 {following}, {name(end)}", ".again")
        self._lines.append(f"  br i1 {again}, label %{label}, label %{label}.done")
        self._start_block(f"{label}.done")

    def _repeated(self, node: Node) -> None:
        body, label = node.bodies[0], f"loop{node.number}"
        self._lines.append(f"  br label %{label}")
        self._start_block(label)
        self.region(body)
        self._lines.append(f"  br {typed(body.effects[-1].operands[0])}, label %{label}, label %{label}.done")
        self._start_block(f"{label}.done")

    def _guard(self, node: Node) -> None:
        done = f"if{node.number}.done"
        labels = [f"if{node.number}.{side}" for side in ("then", "else")[: len(node.bodies)]]
        self._lines.append(f"  br {typed(node.operands[0])}, label %{labels[0]}, label %{[*labels, done][1]}")
        for label, body in zip(labels, node.bodies, strict=True):
            self._start_block(label)
            self.region(body)
            self._lines.append(f"  br label %{done}")
        self._start_block(done)


class _Function(FunctionWriter):
    """One function under construction. Every way out passes the block "exit", which frees its heap memory."""

    def __init__(self, listing: Listing, target: Target, declarations: dict[str, str]) -> None:
        super().__init__(listing, declarations, functools.partial(define_math, target=target))
        self._target = target
        self._failures: list[str] = []
        self._heap_slots: list[str] = []
        self._stores: Counter[str] = Counter()
        self._accesses: Counter[Node] = Counter()
        self._handlers |= {
            **DotWriter(self._values, target.features).handlers,
            **ExtremeWriter(self._values, target).handlers,
            **ShuffleWriter(self._values, target).handlers,
            **MemoryWriter(self._values, target, self._start_block).handlers,
            Op.ADDRESS: self._address,
            Op.HEAP: self._heap,
            Op.FAIL: lambda node: self._leave_if(node, name(node.operands[0]), str(node.argument)),
            Op.PARALLEL: self._parallel,
        }
        self._handlers[Op.STORE] = functools.partial(self._store, self._handlers[Op.STORE])

    def _loop(self, node: Node) -> None:
        self._accesses.update(x.operands[0] for x in self._listing.nodes[node.bodies[0]] if x.op in _ACCESSES)
        super()._loop(node)

    def _address(self, node: Node) -> None:
        """LLVM's strength reduction may give each constant offset a register of its own. It stops at a `freeze`."""
        text = address_text(node)
        if self._accesses[node] >= _SHARING_ACCESSES:
            text = f"freeze ptr {self._define(node, text, '.moving')}"
        self._define(node, text)

    def _store(self, write: Callable[[Node], object], node: Node) -> None:
        """LLVM compares each store of a block with all the others, up to a fence. This one emits no instruction."""
        write(node)
        self._stores[self._block] += node.operands[0].op is not Op.REGISTER
        if self._stores[self._block] == _STORES_BETWEEN_FENCES:
            self._stores[self._block] = 0
            self._lines.append('  fence syncscope("singlethread") seq_cst')

    def text(self, signature: str) -> str:
        ending = [f"  %status = phi i32 {', '.join([f'[0, %{self._block}]', *self._failures])}"]
        for slot in self._heap_slots:
            ending += self._free(slot, ".last")
        header = f"define internal i32 {signature} {self._target.function_attributes} {{"
        lines = [header, "start:", *self._entry, *self._lines, "  br label %exit", "exit:", *ending]
        return "\n".join([*lines, "  ret i32 %status", "}"])

    def _leave_if(self, node: Node, condition: str, status: str) -> None:
        self._lines.append(f"  br i1 {condition}, label %exit, label %passed{node.number}")
        self._failures.append(f"[{status}, %{self._block}]")
        self._start_block(f"passed{node.number}")

    def _free(self, slot: str, suffix: str) -> list[str]:
        call = self._values.call("void", abi.FREE, ("ptr", slot + suffix))
        return [f"  {slot}{suffix} = load ptr, ptr {slot}", f"  {call}"]

    def _heap(self, node: Node) -> None:
        slot = f"{name(node)}.slot"
        self._entry += [f"  {slot} = alloca ptr", f"  store ptr null, ptr {slot}"]
        self._heap_slots.append(slot)
        if node.region is not node.region.frame:  # Its size changes from one iteration to the next.
            self._lines += self._free(slot, ".previous")
        self._define(node, self._values.call("ptr", abi.ALLOCATE, ("i64", name(node.operands[0]))))
        self._lines.append(f"  store {typed(node)}, ptr {slot}")
        self._leave_if(node, self._define(node, f"icmp eq {typed(node)}, null", ".failed"), str(node.argument))

    def _parallel(self, node: Node) -> None:
        """The task gets the values from outside it in a closure, and gives them the names that they have here."""
        body, symbol, closure = node.bodies[0], f"{abi.TASK}.{node.number}", f"{name(node)}.closure"
        task = _Function(self._listing, self._target, self._values.declarations)
        inputs = self._listing.inputs[body]
        layout = f"{{{', '.join(type_text(value.dtype, value.lanes) for value in inputs)}}}"
        self._entry.append(f"  {closure} = alloca {layout}")
        for at, value in enumerate(inputs):
            field = f"  %field{node.number}.{at} = getelementptr {layout}, ptr {closure}, i32 0, i32 {at}"
            self._lines += [field, f"  store {typed(value)}, ptr %field{node.number}.{at}"]
            kind = type_text(value.dtype, value.lanes)
            task._lines += [field, f"  {name(value)} = load {kind}, ptr %field{node.number}.{at}"]
        task.region(body)
        bounds = {inner.argument: name(inner) for inner in self._listing.nodes[body] if inner.op is Op.TASK_BOUND}
        parameters = f"ptr {closure}, i64 {bounds.get('begin', '%begin')}, i64 {bounds.get('end', '%end')}"
        self._values.declarations[symbol] = task.text(f"@{symbol}({parameters})")
        arguments = ("ptr", f"@{symbol}"), ("ptr", closure), ("i64", name(node.operands[0]))
        status = self._define(node, self._values.call("i32", abi.PARALLEL_FOR, *arguments))
        self._leave_if(node, self._define(node, f"icmp ne i32 {status}, 0", ".failed"), status)
