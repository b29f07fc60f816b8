"""How often each region of a micro-op graph runs.

Loop bounds and guards are evaluated at a fixed set of sample points of the iteration space, each weighted by the
iterations that it stands for. Rectangular nests come out exact, and others within a few percent.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from loopwright.backends.microops.nodes import Node, Op, Region
from loopwright.ir.analysis.costs import WHILE_TRIPS
from loopwright.ir.dtypes import is_float

_SAMPLES = 256
#: The mean extent assumed for a loop whose bounds are read from data, such as a row of a sparse matrix.
DATA_EXTENT = 32
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53)

#: Has a row for each sample and a column for each lane, or broadcasts to that. None is a value that depends on data.
Samples = Any

_EXACT: dict[Op, Callable[..., Samples]] = {
    Op.ADD: np.add,
    Op.SUBTRACT: np.subtract,
    Op.MULTIPLY: np.multiply,
    Op.MULTIPLY_SATURATING: np.multiply,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.SHIFT_LEFT: np.left_shift,
    Op.LESS: np.less,
    Op.LESS_EQUAL: np.less_equal,
    Op.EQUAL: np.equal,
    Op.NOT_EQUAL: np.not_equal,
    Op.SELECT: np.where,
    Op.CONVERT: lambda a: np.asarray(a, np.int64),
    Op.SPLAT: lambda a: a,
    Op.ANY: lambda a: np.atleast_2d(a).any(axis=1, keepdims=True),
}
#: These cut an extent into vectors and a rest, so they take an operand that depends on data for a typical extent.
_CUTTING: dict[Op, Callable[..., Samples]] = {
    Op.DIVIDE: lambda a, b: a // np.where(b == 0, 1, b),
    Op.REMAINDER: lambda a, b: a % np.where(b == 0, 1, b),
    Op.SHIFT_RIGHT: np.right_shift,
    Op.AND: np.bitwise_and,
    Op.MINIMUM: np.minimum,
    Op.MAXIMUM: np.maximum,
}


@functools.cache
def _fractions(depth: int) -> Samples:
    """Evenly spread points of [0, 1). The sequences of different depths are independent of each other."""
    return ((np.arange(_SAMPLES) + 0.5) * _PRIMES[depth % len(_PRIMES)] ** 0.5 % 1)[:, None]


@functools.cache
def _typical_extents() -> Samples:
    return 1 + (_fractions(-1) * (2 * DATA_EXTENT - 1)).astype(np.int64)


class Runs:
    """`counts` are the times that each region runs in one call, and `extents` the mean extent of each parallel loop.

    `unpredictable` are the guards and loops that depend on data. `slots` gives the integer arguments that are known.
    """

    def __init__(self, root: Region, slots: Mapping[int, int]) -> None:
        self.counts: dict[Region, float] = {}
        self.extents: dict[Node, float] = {}
        self.unpredictable: set[Node] = set()
        self._slots = slots
        self._weights: dict[Region, Samples] = {}
        self._values: dict[Node, Samples] = {}
        #: For each open loop or task: the first value of its counter and their number.
        self._spans: dict[Region, tuple[Samples, Samples]] = {}
        with np.errstate(all="ignore"):
            self._visit(root, 1.0)

    def active_share(self, mask: Node, region: Region) -> float:
        """The share of the lanes of `mask` that are true when `region` runs. One that depends on data counts whole."""
        with np.errstate(all="ignore"):
            lanes = self._evaluate(mask)
        if lanes is None or not self.counts[region]:
            return 1.0
        return float(np.mean(lanes * self._weights[region]) / self.counts[region])

    def _visit(self, region: Region, weights: Samples) -> None:
        self._weights[region] = weights
        self.counts[region] = weights if isinstance(weights, float) else float(weights.mean())
        for node in region.effects:
            if node.op is Op.GUARD:
                chance = self._chance(node)
                for body, share in zip(node.bodies, (chance, 1.0 - chance), strict=False):
                    self._visit(body, weights * share)
            elif node.bodies:
                _, trips = self._spans[node.bodies[0]] = self._span(node)
                if node.op is Op.PARALLEL:
                    self.extents[node] = float(np.mean(weights * trips) / (np.mean(weights) or 1))
                self._visit(node.bodies[0], weights * trips if node.op is Op.LOOP else weights)

    def _chance(self, guard: Node) -> Samples:
        if (truth := self._evaluate(guard.operands[0])) is not None:
            return truth * 1.0
        if len(guard.bodies) == 1 and any(inner.op is Op.LOOP for inner in guard.bodies[0].effects):
            return 1.0  # It asks whether the loop has any iteration.
        self.unpredictable.add(guard)
        return 0.5

    def _span(self, node: Node) -> tuple[Samples, Samples]:
        if not node.operands:
            self.unpredictable.add(node)
            return 0, WHILE_TRIPS
        last = node.operands[-1]
        begin, end = self._evaluate(node.operands[0]) if node.op is Op.LOOP else 0, self._evaluate(last)
        if begin is None or end is None:
            self.unpredictable.add(node)
            return 0, np.minimum(_typical_extents(), max(last.high, 1))
        return begin, max(end - begin, 0) if isinstance(end - begin, int) else np.maximum(end - begin, 0)

    def _evaluate(self, goal: Node) -> Samples:
        values, pending = self._values, [goal]
        while pending:
            node = pending[-1]
            if node.op is Op.MULTIPLY_HIGH and node not in values and node.operands[1].op is Op.DIVIDE:
                values[node] = self._quotient(node.operands[0], node.operands[1].operands[1])
            is_computed = (node.op in _EXACT or node.op in _CUTTING) and not is_float(node.dtype)
            if is_computed and (missing := [operand for operand in node.operands if operand not in values]):
                pending += missing
            elif pending.pop() not in values:
                values[node] = self._compute(node) if is_computed else self._source(node)
        return values[goal]

    def _quotient(self, dividend: Node, divisor: Node) -> Samples:
        """What a multiplication by the reciprocal of `divisor` estimates."""
        a, b = self._evaluate(dividend), self._evaluate(divisor)
        return None if a is None or b is None else _CUTTING[Op.DIVIDE](a, b)

    def _compute(self, node: Node) -> Samples:
        operands = [self._values[operand] for operand in node.operands]
        if all(value is not None for value in operands):
            return (_EXACT.get(node.op) or _CUTTING[node.op])(*operands)
        if node.op in _EXACT or node.dtype == "bool" or node.lanes > 1:
            return None
        return _CUTTING[node.op](*(_typical_extents() if value is None else value for value in operands))

    def _source(self, node: Node) -> Samples:
        if is_float(node.dtype):
            return None
        if node.op is Op.CONSTANT:
            return _constant(node.argument)
        if node.op in (Op.PARAMETER, Op.SIZE):
            return self._slots.get(node.argument)
        if node.op not in (Op.COUNTER, Op.TASK_BOUND):
            return None
        begin, trips = self._spans[node.region]
        if node.op is Op.TASK_BOUND:
            return 0 if node.argument == "begin" else trips
        return begin + (_fractions(node.region.depth) * trips).astype(np.int64)


def _constant(value: Any) -> Samples:
    if isinstance(value, tuple):
        return np.array([value]) if max(value) < 2**63 else None
    return value if value < 2**63 else None
