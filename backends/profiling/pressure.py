"""How many vector registers the body of a loop needs, and what it costs if the target has fewer."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from loopwright.backends.microops.nodes import Node, Op, Region
from loopwright.backends.profiling.ports import Core


class Overflow(NamedTuple):
    """Registers' worth of values that go to the stack in each iteration, and of invariants that are loaded again."""

    spills: int
    reloads: int


def find_overflow(nodes: Sequence[Node], loop: Region, core: Core) -> Overflow:
    """`nodes` are the body of an innermost loop, in order."""
    uses = _find_uses(nodes)
    first_loads: dict[Node, int] = {}
    last_stores: dict[Node, int] = {}
    spans: list[tuple[int, int, int]] = []
    for at, node in enumerate(nodes):
        is_carried = bool(node.operands) and node.operands[0].op is Op.REGISTER
        if is_carried and node.op is Op.LOAD:
            first_loads.setdefault(node.operands[0], at)
        elif is_carried:
            last_stores[node.operands[0]] = at
        # A vector that is loaded for one use is an operand in memory.
        if node in uses and (is_carried or node.op is not Op.LOAD or len(uses[node]) > 1):
            spans.append((_size(node, core), at, uses[node][-1]))
    for register in first_loads.keys() | last_stores.keys():  # A carried value is live around the back edge.
        size = core.registers_for(*register.argument)
        spans += [(size, 0, first_loads.get(register, 0)), (size, last_stores.get(register, len(nodes)), len(nodes))]
    changes = [0] * (len(nodes) + 1)
    for size, begin, end in spans:
        changes[begin] += size
        changes[end] -= size
    excess = max(itertools.accumulate(changes)) - core.registers
    fixed = sum(_size(node, core) for node in uses if node.region.depth < loop.depth)
    return Overflow(max(excess, 0), min(max(excess + fixed, 0), fixed))


def _find_uses(nodes: Sequence[Node]) -> dict[Node, list[int]]:
    """Where each value is used. The first broadcast of a scalar serves for those of other widths."""
    uses: dict[Node, list[int]] = {}
    broadcasts: dict[Node, Node] = {}
    for at, node in enumerate(nodes):
        is_repeated = node.op is Op.SPLAT and broadcasts.setdefault(node.operands[0], node) is not node
        for used in () if is_repeated else node.operands:
            shared = broadcasts.setdefault(used.operands[0], used) if used.op is Op.SPLAT else used
            uses.setdefault(shared, []).append(at)
    return uses


def _size(node: Node, core: Core) -> int:
    is_uniform = node.op is Op.SPLAT or (node.op is Op.CONSTANT and not isinstance(node.argument, tuple))
    size = core.registers_for(node.dtype, node.lanes)
    return min(size, 1) if is_uniform else size
