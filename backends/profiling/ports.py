"""What each micro-op asks of a core's execution ports, and how long its result takes.

The figures are round ones for recent out-of-order cores. They rank schedules; they do not predict a time exactly.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import attrs

from loopwright.backends.microops.memory.shuffles import only_renames
from loopwright.backends.microops.nodes import POINTER, Node, Op
from loopwright.backends.targets.cpu import Target
from loopwright.ir.analysis.costs import DIVISION_COST, math_cost
from loopwright.ir.dtypes import is_float, size_in_bytes


class Usage(NamedTuple):
    """Micro-operations in all, and for each group of ports. `divides` counts the cycles of the divider."""

    issue: float = 0
    loads: float = 0
    stores: float = 0
    multiplies: float = 0
    arithmetic: float = 0
    shuffles: float = 0
    divides: float = 0

    def plus(self, other: Usage, times: float = 1) -> Usage:
        return Usage(*[a + b * times for a, b in zip(self, other, strict=True)])


class Instruction(NamedTuple):
    """All that a node's cost depends on. `kind` is a key of `_COSTS`, or the name of a math function."""

    kind: str
    dtype: str
    lanes: int


@attrs.frozen(cache_hash=True)
class Core:
    """`rates` are what it does in a cycle. A register wider than `datapath_bytes` takes a port more than once."""

    rates: Usage
    vector_bytes: int
    datapath_bytes: int
    registers: int
    has_fma: bool
    has_mask_registers: bool
    has_slow_masked_stores: bool

    def cycles(self, usage: Usage) -> float:
        """The bound that the busiest port sets."""
        return max([used / rate for used, rate in zip(usage, self.rates, strict=True)])

    def registers_for(self, dtype: str, lanes: int) -> int:
        """The vector registers that hold a value. A mask is as wide as the 32-bit values that it usually comes from."""
        if lanes == 1:
            return int(dtype != POINTER and is_float(dtype))
        if dtype == "bool":
            return 0 if self.has_mask_registers else -(-4 * lanes // self.vector_bytes)
        return -(-size_in_bytes(dtype) * lanes // self.vector_bytes)


@functools.cache
def describe_core(target: Target) -> Core:
    is_zen, has_masks = target.cpu.startswith("znver"), "avx512bw" in target.features
    rates = Usage(issue=4, loads=2, stores=1, multiplies=2, arithmetic=2.5, shuffles=1, divides=1)
    if is_zen or target.architecture == "aarch64":
        rates = rates._replace(issue=5, arithmetic=3.5, shuffles=1.5)
    datapath = {"znver1": 16, "znver4": 32}.get(target.cpu, target.vector_bytes)
    slow_stores = is_zen and not has_masks
    return Core(rates, target.vector_bytes, datapath, target.vector_registers, target.has_fma, has_masks, slow_stores)


#: For each kind: the usage for one register, or for one lane if it is in `BY_LANE`, and the latency in cycles.
_COSTS = {
    "free": (Usage(), 0),
    "address": (Usage(0.5), 0),
    "scalar": (Usage(1), 1),
    "scalar multiply": (Usage(1, divides=1), 3),
    "scalar divide": (Usage(4, divides=7), 14),
    "simple": (Usage(1, arithmetic=1), 1),
    "add": (Usage(1, arithmetic=1), 3),
    "multiply": (Usage(1, multiplies=1, arithmetic=1), 4),
    "multiply, then add": (Usage(2, multiplies=1, arithmetic=2), 4),
    "extreme": (Usage(4, arithmetic=4), 5),
    "divide": (Usage(1, arithmetic=1, divides=DIVISION_COST), 12),
    "integer divide": (Usage(7, shuffles=2, divides=6), 20),
    "shuffle": (Usage(1, arithmetic=1, shuffles=1), 3),
    "broadcast": (Usage(1, arithmetic=1, shuffles=1), 3),
    "load": (Usage(0.75, loads=1), 0),
    "predicated load": (Usage(4, loads=1), 0),
    "masked load": (Usage(2, loads=1, arithmetic=0.5), 0),
    "strided load": (Usage(1.5, loads=1, arithmetic=1, shuffles=1), 0),
    "gather": (Usage(4, loads=1, arithmetic=2, shuffles=1.5), 0),
    "store": (Usage(1, stores=1), 0),
    "masked store": (Usage(3, stores=1.5), 0),
    "slow masked store": (Usage(40, stores=8), 0),
    "strided store": (Usage(2, stores=1, shuffles=0.5), 0),
    "scatter": (Usage(6, stores=1, shuffles=2), 0),
    "prefetch": (Usage(1, loads=1), 0),
    "call": (Usage(100), 0),
}
BY_LANE = frozenset({"strided load", "gather", "strided store", "scatter", "integer divide"})
MASKED = frozenset({"masked load", "masked store", "slow masked store", "predicated load"})
_PLAIN_KINDS = {
    **dict.fromkeys((Op.CONSTANT, Op.PARAMETER, Op.SIZE, Op.STACK, Op.REGISTER, Op.COUNTER), "free"),
    **dict.fromkeys((Op.TASK_BOUND, Op.REINTERPRET, Op.NOTHING, Op.REPEAT), "free"),
    **dict.fromkeys((Op.LOOP, Op.GUARD, Op.FAIL), "scalar"),
    **dict.fromkeys((Op.HEAP, Op.PARALLEL, Op.FENCE), "call"),
    **dict.fromkeys((Op.SHUFFLE, Op.EXTRACT, Op.ANY), "shuffle"),
    Op.ADDRESS: "address",
    Op.DOT: "multiply",
    Op.LOAD_STRIDED: "strided load",
    Op.GATHER: "gather",
    Op.STORE_STRIDED: "strided store",
    Op.SCATTER: "scatter",
    Op.PREFETCH: "prefetch",
}
LOADS = frozenset({Op.LOAD, Op.LOAD_STRIDED, Op.GATHER})
STORES = frozenset({Op.STORE, Op.STORE_STREAMING, Op.STORE_STRIDED, Op.SCATTER})


def moved_value(node: Node) -> Node:
    """The value that a store writes, or else the node itself."""
    return node.operands[2 if node.op is Op.SCATTER else 1] if node.op in STORES else node


def classify(node: Node, core: Core) -> Instruction:
    value = moved_value(node)
    if node.op is Op.MULTIPLY_ADD:
        kind = "multiply" if core.has_fma else "multiply, then add"
    elif only_renames(node, core.vector_bytes):
        kind = "free"
    elif node.op in _PLAIN_KINDS:
        kind = _PLAIN_KINDS[node.op]
    elif node.op in LOADS or node.op in STORES:
        kind = _access_kind(node, core)
    elif node.op is Op.SPLAT:  # A load can broadcast by itself.
        source = node.operands[0]
        kind = "free" if source.op is Op.LOAD and source.region is node.region else "broadcast"
    else:
        value = max((node, *node.operands), key=lambda each: (_bytes(each), each.dtype != "bool"))
        kind = _arithmetic_kind(node, value)
    if node.op in (Op.LOAD_STRIDED, Op.STORE_STRIDED):
        return Instruction(kind, value.dtype, value.lanes - node.argument.count(None))
    return Instruction(kind, value.dtype, value.lanes)


def _bytes(node: Node) -> int:
    return 0 if node.dtype == POINTER else size_in_bytes(node.dtype) * node.lanes


def _access_kind(node: Node, core: Core) -> str:
    if node.operands[0].op is Op.REGISTER:
        return "free"
    if len(node.operands) == 1 + (node.op in STORES):
        return "store" if node.op in STORES else "load"
    if node.op in STORES:
        return "slow masked store" if core.has_slow_masked_stores else "masked store"
    return "masked load" if node.operands[1].lanes > 1 else "predicated load"


def _arithmetic_kind(node: Node, widest: Node) -> str:
    """An op that is not named here counts as one simple instruction."""
    op, in_floats = node.op, widest.dtype != POINTER and is_float(widest.dtype)
    if op is Op.MATH:
        return str(node.argument)
    if op is Op.CONVERT and node.lanes > 1 and _bytes(node) != _bytes(node.operands[0]):
        return "shuffle"
    if in_floats:
        kinds = {Op.MULTIPLY: "multiply", Op.DIVIDE: "divide", Op.MINIMUM: "extreme", Op.MAXIMUM: "extreme"}
        return kinds.get(op, "add" if op in (Op.ADD, Op.SUBTRACT, Op.CONVERT) else "simple")
    is_by_constant = bool(node.operands) and node.operands[-1].op is Op.CONSTANT
    if op in (Op.DIVIDE, Op.REMAINDER):
        return "extreme" if is_by_constant else "scalar divide" if widest.lanes == 1 else "integer divide"
    if widest.lanes > 1:
        return "multiply" if op is Op.MULTIPLY else "simple"
    if op is Op.CONVERT or (op is Op.MULTIPLY and is_by_constant and node.operands[0].op is Op.COUNTER):
        return "free"  # The code generator steps the product along with the counter.
    return "scalar multiply" if op in (Op.MULTIPLY, Op.MULTIPLY_HIGH) else "scalar"


@functools.lru_cache(maxsize=4096)
def price(instruction: Instruction, core: Core) -> tuple[Usage, float]:
    """The usage of one execution, and the cycles until its result is there."""
    kind, dtype, lanes = instruction
    usage, latency = _COSTS.get(kind) or _math_cost(kind)
    if kind in BY_LANE:
        return Usage().plus(usage, lanes), latency
    if lanes == 1 or kind == "broadcast":
        return usage, latency
    registers = max(core.registers_for(dtype, lanes), 1)
    passes = max(-(-size_in_bytes(dtype) * lanes // core.datapath_bytes), registers)
    return Usage().plus(usage, passes)._replace(issue=usage.issue * registers), latency


def _math_cost(name: str) -> tuple[Usage, float]:
    cost = math_cost(name)
    if cost <= DIVISION_COST:
        return _COSTS["divide" if cost == DIVISION_COST else "add"]
    return Usage(1.75 * cost, loads=cost / 4, multiplies=0.8 * cost, arithmetic=1.75 * cost), 3 * cost
