"""LLVM text for the graph's loads and stores on a CPU. An array is aligned to its elements and no more."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from loopwright.backends.llvm.emit_values import ValueWriter, name, positions_text, typed
from loopwright.backends.llvm.types import type_suffix, type_text
from loopwright.backends.microops.nodes import POINTER, Node, Op
from loopwright.backends.microops.values import find_truth
from loopwright.backends.targets.cpu import Target
from loopwright.ir.dtypes import BITS, is_integer, is_signed, size_in_bytes

_STREAMED_BYTES = 16
_SLOW_GATHERS = frozenset({"haswell", "core-avx2", "broadwell"})


class MemoryWriter:
    def __init__(self, values: ValueWriter, target: Target, start_block: Callable[[str], None]) -> None:
        self._values, self._lines, self._define = values, values.lines, values.define
        self._target = target
        self._start_block = start_block
        self.handlers: dict[Op, Callable[[Node], None]] = {
            Op.LOAD: self._load,
            Op.LOAD_STRIDED: self._load_strided,
            Op.GATHER: self._gather,
            Op.STORE: self._store,
            Op.STORE_STREAMING: self._store_streaming,
            Op.STORE_STRIDED: self._store_strided,
            Op.SCATTER: self._scatter,
            Op.PREFETCH: self._prefetch,
            Op.FENCE: self._fence,
        }

    def _at(self, node: Node, dtype: str, offset: int, suffix: str = ".at") -> str:
        pointer = name(node.operands[0])
        if not offset:
            return pointer
        offset = (offset * size_in_bytes(dtype) + 2**63) % 2**64 - 2**63
        return self._define(node, f"getelementptr i8, ptr {pointer}, i64 {offset}", suffix)

    def _zeros(self, count: int) -> str:
        symbol = f"lw.zeros.{count}"
        self._values.declarations[symbol] = f"@{symbol} = internal constant [{count} x i8] zeroinitializer, align 64"
        return f"@{symbol}"

    def _load(self, node: Node) -> None:
        kind, size = type_text(node.dtype, node.lanes), size_in_bytes(node.dtype)
        pointer = self._at(node, node.dtype, node.argument)
        if len(node.operands) == 2 and node.operands[1].lanes > 1:
            symbol = f"llvm.masked.load.{type_suffix(node.dtype, node.lanes)}.p0"
            arguments = ("ptr", pointer), ("i32", str(size)), _argument(node.operands[1]), (kind, "zeroinitializer")
            self._define(node, self._values.call(kind, symbol, *arguments))
            return
        if len(node.operands) == 2:  # Reading zeros instead is quicker than a branch, and keeps the block whole.
            zeros = self._zeros(size * node.lanes)
            pointer = self._define(node, f"select {typed(node.operands[1])}, ptr {pointer}, ptr {zeros}", ".safe")
        self._define(node, f"load {kind}, ptr {pointer}, align {size}")

    def _load_strided(self, node: Node) -> None:
        offsets = _active(node.argument)
        addresses = ((lane, self._at(node, node.dtype, offset, f".at{lane}")) for lane, offset in offsets)
        self._load_lanes(node, addresses, offsets[-1][0])

    def _load_lanes(self, node: Node, addresses: Iterator[tuple[int, str]], last: int) -> None:
        element, kind, vector = type_text(node.dtype), type_text(node.dtype, node.lanes), "zeroinitializer"
        for lane, pointer in addresses:
            value = self._define(node, f"load {element}, ptr {pointer}", f".lane{lane}")
            suffix = f".upto{lane}" if lane < last else ""
            vector = self._define(node, f"insertelement {kind} {vector}, {element} {value}, i32 {lane}", suffix)

    def _pointers(self, node: Node, dtype: str) -> tuple[str, str]:
        pointer, offsets = node.operands[:2]
        text = f"getelementptr {type_text(dtype)}, ptr {name(pointer)}, {typed(offsets)}"
        return type_text(POINTER, offsets.lanes), self._define(node, text, ".at")

    def _lane_addresses(self, node: Node) -> Iterator[tuple[int, str]]:
        """The offsets leave their vector 64 bits at a time, since shifts are cheaper than extractions."""
        pointer, offsets, _ = node.operands
        while offsets.op is Op.CONVERT and offsets.region is node.region and _only_widens(offsets):
            offsets = offsets.operands[0]
        bits = BITS[offsets.dtype]
        together = min(64 // bits, node.lanes)
        word, count = f"i{bits * together}", node.lanes // together
        words = self._define(node, f"bitcast {typed(offsets)} to <{count} x {word}>", ".words")
        for lane in range(node.lanes):
            number, at = divmod(lane, together)
            if not at:  # The empty asm keeps LLVM from extracting each lane after all. LLVM 22 miscompiles a freeze.
                taken = self._define(node, f"extractelement <{count} x {word}> {words}, i32 {number}", f".word{number}")
                taken = self._define(node, f'call {word} asm "", "=r,0"({word} {taken}) memory(none)', f".kept{number}")
            offset = self._define(node, f"lshr {word} {taken}, {at * bits}", f".shifted{lane}")
            if bits < 64:
                widen = "sext" if is_signed(offsets.dtype) and offsets.low < 0 else "zext"
                offset = self._define(node, f"trunc {word} {offset} to i{bits}", f".narrow{lane}")
                offset = self._define(node, f"{widen} i{bits} {offset} to i64", f".offset{lane}")
            address = f"getelementptr {type_text(node.dtype)}, ptr {name(pointer)}, i64 {offset}"
            yield lane, self._define(node, address, f".at{lane}")

    def _masked_addresses(self, node: Node) -> Iterator[tuple[int, str]]:
        """An inactive lane reads a zero, which needs no branch."""
        (kind, pointers), zero = self._pointers(node, node.dtype), self._zeros(size_in_bytes(node.dtype))
        choice = f"select {typed(node.operands[2])}, {kind} {pointers}, {kind} splat (ptr {zero})"
        safe = self._define(node, choice, ".safe")
        for lane in range(node.lanes):
            yield lane, self._define(node, f"extractelement {kind} {safe}, i32 {lane}", f".at{lane}")

    def _gather(self, node: Node) -> None:
        if not _has_quick_gather(self._target, node):
            addresses = self._lane_addresses if find_truth(node.operands[2]) else self._masked_addresses
            self._load_lanes(node, addresses(node), node.lanes - 1)
            return
        kind, pointers = type_text(node.dtype, node.lanes), self._pointers(node, node.dtype)
        symbol = f"llvm.masked.gather.{type_suffix(node.dtype, node.lanes)}.v{node.lanes}p0"
        alignment, mask = ("i32", str(size_in_bytes(node.dtype))), _argument(node.operands[2])
        self._define(node, self._values.call(kind, symbol, pointers, alignment, mask, (kind, "zeroinitializer")))

    def _store(self, node: Node) -> None:
        value = node.operands[1]
        size, pointer = size_in_bytes(value.dtype), self._at(node, value.dtype, node.argument)
        if len(node.operands) == 2:
            self._lines.append(f"  store {typed(value)}, ptr {pointer}, align {size}")
            return
        symbol = f"llvm.masked.store.{type_suffix(value.dtype, value.lanes)}.p0"
        is_narrow = type_text(value.dtype).startswith("i") and size < 8 and "avx512f" in self._target.features
        stored = self._hidden(node, value) if is_narrow else _argument(value)
        arguments = stored, ("ptr", pointer), ("i32", str(size)), _argument(node.operands[2])
        self._lines.append("  " + self._values.call("void", symbol, *arguments))

    def _hidden(self, store: Node, value: Node) -> tuple[str, str]:
        """The value, xored with a zero that LLVM cannot see.

        LLVM 22 merges a truncation into a masked store. If it then finds one active lane, it stores the wide element.
        """
        element, kind = type_text(value.dtype), type_text(value.dtype, value.lanes)
        zero = self._define(store, f'call {element} asm "", "=r,0"({element} 0) memory(none)', ".zero")
        zeros = self._values.splat(store, f"{element} {zero}", value, ".zeros")
        return kind, self._define(store, f"xor {typed(value)}, {zeros}", ".hidden")

    def _store_strided(self, node: Node) -> None:
        value = node.operands[1]
        for lane, offset in _active(node.argument):
            element = self._define(node, f"extractelement {typed(value)}, i32 {lane}", f".lane{lane}")
            pointer = self._at(node, value.dtype, offset, f".at{lane}")
            self._lines.append(f"  store {type_text(value.dtype)} {element}, ptr {pointer}")

    def _store_streaming(self, node: Node) -> None:
        """In 16-byte pieces, since that is all the alignment that NumPy gives a new array."""
        value, label = node.operands[1], f"stream{node.number}"
        size, pointer = size_in_bytes(value.dtype), self._at(node, value.dtype, node.argument)
        address = self._define(node, f"ptrtoint ptr {pointer} to i64", ".address")
        excess = self._define(node, f"and i64 {address}, {_STREAMED_BYTES - 1}", ".excess")
        is_aligned = self._define(node, f"icmp eq i64 {excess}, 0", ".aligned")
        self._lines.append(f"  br i1 {is_aligned}, label %{label}, label %{label}.plain")
        self._start_block(label)
        width, kind = _STREAMED_BYTES // size, type_text(value.dtype, value.lanes)
        for lane in range(0, value.lanes, width):
            positions = positions_text(tuple(range(lane, lane + width)))
            piece = self._define(node, f"shufflevector {typed(value)}, {kind} poison, {positions}", f".piece{lane}")
            target = self._at(node, value.dtype, node.argument + lane, f".at{lane}")
            piece_type = type_text(value.dtype, width)
            self._lines.append(f"  store {piece_type} {piece}, ptr {target}, align 16, !nontemporal !{{i32 1}}")
        self._lines.append(f"  br label %{label}.done")
        self._start_block(f"{label}.plain")
        self._lines += [f"  store {typed(value)}, ptr {pointer}, align {size}", f"  br label %{label}.done"]
        self._start_block(f"{label}.done")

    def _scatter(self, node: Node) -> None:
        _, _, value, mask = node.operands
        symbol = f"llvm.masked.scatter.{type_suffix(value.dtype, value.lanes)}.v{value.lanes}p0"
        pointers, alignment = self._pointers(node, value.dtype), ("i32", str(size_in_bytes(value.dtype)))
        self._lines.append(
            "  " + self._values.call("void", symbol, _argument(value), pointers, alignment, _argument(mask))
        )

    def _prefetch(self, node: Node) -> None:
        for_reading, into_nearest_cache, as_data = ("i32", "0"), ("i32", "3"), ("i32", "1")
        pointer = ("ptr", self._at(node, "uint8", node.argument))
        call = self._values.call("void", "llvm.prefetch.p0", pointer, for_reading, into_nearest_cache, as_data)
        self._lines.append("  " + call)

    def _fence(self, node: Node) -> None:
        is_x86 = self._target.architecture == "x86_64"
        self._lines.append("  " + (self._values.call("void", "llvm.x86.sse.sfence") if is_x86 else "fence release"))


def _has_quick_gather(target: Target, gather: Node) -> bool:
    """Only x86 has one, for 32 and 64-bit elements. On Zen it is microcode, which pays only where it saves a mask."""
    if size_in_bytes(gather.dtype) < 4 or "avx2" not in target.features:
        return False
    if target.cpu.startswith("znver"):
        return "avx512f" in target.features and not find_truth(gather.operands[2])
    return target.cpu not in _SLOW_GATHERS


def _only_widens(convert: Node) -> bool:
    source, result = convert.operands[0].dtype, convert.dtype
    return is_integer(source) and BITS[source] < BITS[result] and (is_signed(result) or not is_signed(source))


def _active(offsets: tuple[int | None, ...]) -> list[tuple[int, int]]:
    return [(lane, offset) for lane, offset in enumerate(offsets) if offset is not None]


def _argument(node: Node) -> tuple[str, str]:
    return type_text(node.dtype, node.lanes), name(node)
