"""LLVM text for the shuffles that spread a short vector of bytes over a whole AVX-512 register.

Tuned for Zen, LLVM 22 may never finish merging these with the shuffles that follow. An empty asm hides them from it.
"""

from __future__ import annotations

from collections.abc import Callable

from loopwright.backends.llvm.emit_values import ValueWriter, shuffle_text
from loopwright.backends.llvm.types import type_text
from loopwright.backends.microops.nodes import ANY_LANE, Node, Op
from loopwright.backends.targets.cpu import Target
from loopwright.ir.dtypes import BITS


class ShuffleWriter:
    """Writes through `values`, and leaves all other shuffles to it."""

    def __init__(self, values: ValueWriter, target: Target) -> None:
        self._values, self._lanes = values, target.vector_bytes
        ops = (Op.SHUFFLE,) if "avx512vbmi" in target.features else ()
        self.handlers: dict[Op, Callable[[Node], None]] = dict.fromkeys(ops, self._shuffle)

    def _shuffle(self, node: Node) -> None:
        taken = [position for position in node.argument if position != ANY_LANE]
        is_widened = BITS[node.dtype] == 8 and node.operands[0].lanes < node.lanes == self._lanes
        if not is_widened or len(set(taken)) == len(taken):
            self._values.handlers[node.op](node)
            return
        kind, spread = type_text(node.dtype, node.lanes), self._values.define(node, shuffle_text(node), ".spread")
        self._values.define(node, f'call {kind} asm "", "=v,0"({kind} {spread}) memory(none)')
