"""Micro-ops, and the tree of regions that they sit in. Nothing here knows a target.

A value has a `dtype` (an element type, or "pointer") and `lanes` (1 for a scalar, otherwise a power of two).
Every pure op is total, so it may run anywhere that its operands are known.
"""

from __future__ import annotations

import enum
from typing import Any

POINTER = "pointer"
LOWEST, HIGHEST = -(2**63), 2**63 - 1
#: A shuffle's position for a lane that nothing will use.
ANY_LANE = -1


class Op(enum.IntEnum):
    """What a node does. The comments give the operands, then after a semicolon the argument."""

    CONSTANT = enum.auto()  # ; a number for every lane, or a tuple with one for each
    PARAMETER = enum.auto()  # ; the argument slot
    SIZE = enum.auto()  # ; the argument slot
    STACK = enum.auto()  # ; bytes
    REGISTER = enum.auto()  # ; (dtype, lanes). A pointer to one value, only ever loaded and stored whole.
    HEAP = enum.auto()  # bytes; the error code for a failure
    COUNTER = enum.auto()  # The value that the enclosing loop is at.
    TASK_BOUND = enum.auto()  # ; "begin" or "end" of the iterations that the enclosing task runs

    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    MULTIPLY_ADD = enum.auto()  # a, b, c, all floats; for each, whether it is negated. No other ops are fused.
    MULTIPLY_HIGH = enum.auto()  # The upper half of the product of two uint64.
    MULTIPLY_SATURATING = enum.auto()  # Of two int64 that are not negative.
    DIVIDE = enum.auto()  # Integers truncate, and the divisor is never 0, nor -1.
    REMAINDER = enum.auto()  # Integers only, as for DIVIDE.
    MINIMUM = enum.auto()
    MAXIMUM = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    SHIFT_LEFT = enum.auto()  # The result is unspecified unless the count is below the width.
    SHIFT_RIGHT = enum.auto()
    LESS = enum.auto()
    LESS_EQUAL = enum.auto()
    EQUAL = enum.auto()
    NOT_EQUAL = enum.auto()
    NEGATE = enum.auto()  # Floats only.
    ABSOLUTE = enum.auto()  # Floats only.
    MATH = enum.auto()  # arguments; the function's name
    SELECT = enum.auto()  # condition (a scalar, or one for each lane), if true, if false
    CONVERT = enum.auto()  # From a float to an integer, the result is unspecified where it does not fit.
    REINTERPRET = enum.auto()  # The same bits as another type, perhaps with another number of lanes.
    DOT = enum.auto()  # sum, a, b; a's element type. Adds the products of the narrow integers within each int32.

    SPLAT = enum.auto()
    EXTRACT = enum.auto()  # vector; lane
    SHUFFLE = enum.auto()  # one or two vectors; for each lane, its position among theirs
    ANY = enum.auto()

    ADDRESS = enum.auto()  # pointer, count; the dtype of the elements counted
    LOAD = enum.auto()  # pointer, [mask: a scalar, or one for each lane]; offset in elements
    LOAD_STRIDED = enum.auto()  # pointer, [mask, until instructions are selected]; each lane's offset or None
    GATHER = enum.auto()  # pointer, offsets, mask
    STORE = enum.auto()  # pointer, value, [mask]; offset
    STORE_STREAMING = enum.auto()  # pointer, value; offset. It bypasses the caches where the address allows.
    STORE_STRIDED = enum.auto()  # pointer, value, [mask, likewise]; each lane's offset or None
    SCATTER = enum.auto()  # pointer, offsets, value, mask
    PREFETCH = enum.auto()  # pointer; offset in bytes
    FENCE = enum.auto()  # Makes streamed stores visible to other threads.
    FAIL = enum.auto()  # condition; error code
    NOTHING = enum.auto()  # A removed effect, which still keeps its neighbours in order.

    LOOP = enum.auto()  # begin, end. It counts in steps of 1, and runs at least once. With no operands, see REPEAT.
    REPEAT = enum.auto()  # condition. The last effect of a loop that has no bounds: whether it runs again.
    GUARD = enum.auto()  # condition. Its bodies are for true and, if there is one, for false.
    PARALLEL = enum.auto()  # extent. Its body is a task.


class RegionKind(enum.Enum):
    FUNCTION = enum.auto()
    TASK = enum.auto()
    LOOP = enum.auto()
    GUARD = enum.auto()


class Region:
    """Code that runs as a unit. `effects` are its stores, checks and nested regions, in the order that they run."""

    __slots__ = ("barrier", "depth", "effects", "frame", "is_open", "kind", "parent")

    def __init__(self, kind: RegionKind, parent: Region | None) -> None:
        self.kind = kind
        self.parent = parent
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.effects: list[Node] = []
        self.is_open = True
        #: The outermost region that never runs without running this one, so the farthest that a load may move.
        self.barrier: Region = parent.barrier if parent is not None and kind is RegionKind.LOOP else self
        #: The enclosing function or task, which owns local memory.
        self.frame: Region = self if parent is None or kind is RegionKind.TASK else parent.frame


class Node:
    """One micro-op. An integer's value lies from `low` to `high`.

    `after` orders it behind other accesses to its memory, and `position` is where the program would compute it.
    """

    __slots__ = (
        "after",
        "argument",
        "bodies",
        "dtype",
        "high",
        "lanes",
        "low",
        "number",
        "op",
        "operands",
        "position",
        "region",
    )

    def __init__(
        self, op: Op, dtype: str, lanes: int, operands: tuple[Node, ...], argument: Any, region: Region, number: int
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.lanes = lanes
        self.operands = operands
        self.argument = argument
        self.region = region
        self.number = number
        self.position = number
        self.after: tuple[Node, ...] = ()
        self.bodies: tuple[Region, ...] = ()
        self.low = LOWEST
        self.high = HIGHEST

    def __repr__(self) -> str:
        operands = ", ".join(f"%{operand.number}" for operand in self.operands)
        return f"%{self.number} = {self.op.name} {self.dtype}x{self.lanes} ({operands}; {self.argument})"

    def within(self, low: int, high: int) -> Node:
        """Record bounds that hold wherever this node has a value."""
        if low >= LOWEST and high <= HIGHEST:
            self.low, self.high = max(self.low, low), min(self.high, high)
        elif low >= 0:  # Only sizes that no memory could hold make such a value wrap.
            self.low = max(self.low, min(low, HIGHEST))
        return self
