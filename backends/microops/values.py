"""The graph's pure nodes. They are hash-consed, and each sits in the outermost region that has its operands."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from loopwright.backends.microops.nodes import ANY_LANE, Node, Op, Region, RegionKind
from loopwright.ir.dtypes import is_float, is_integer

_COMPARISONS = frozenset({Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.NOT_EQUAL})


class Graph:
    """Makes nodes. `region` is the one being filled."""

    def __init__(self) -> None:
        self.root = self.region = Region(RegionKind.FUNCTION, None)
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._numbers = itertools.count()
        #: For conditions that are not constant, the lanes in which they never hold.
        self.idle: dict[Node, frozenset[int]] = {}
        self.true = self.constant(True, "bool")
        self.false = self.constant(False, "bool")

    def unique(self, op: Op, dtype: str, lanes: int, operands: tuple[Node, ...], argument: Any, region: Region) -> Node:
        """A node that is shared with no other."""
        return Node(op, dtype, lanes, operands, argument, region, next(self._numbers))

    def pure(self, op: Op, dtype: str, lanes: int, operands: tuple[Node, ...], argument: Any = None) -> Node:
        key = (op, dtype, lanes, operands, argument)
        node = self._nodes.get(key)
        if node is None:
            region = self.root
            for operand in operands:
                if operand.region.depth > region.depth:
                    region = operand.region
            node = self._nodes[key] = Node(op, dtype, lanes, operands, argument, region, next(self._numbers))
        return node

    def constant(self, value: Any, dtype: str = "int64", lanes: int = 1) -> Node:
        if is_float(dtype):
            value = value if type(value) is tuple else float(value)
            key = (repr(value), dtype, lanes)  # repr tells 0.0 from -0.0.
        else:
            value = value[0] if type(value) is tuple and len(set(value)) == 1 else value
            key = (value, dtype, lanes)
        node = self._nodes.get(key)
        if node is None:
            node = self._nodes[key] = self.unique(Op.CONSTANT, dtype, lanes, (), value, self.root)
            if is_integer(dtype):
                node.within(*((min(value), max(value)) if type(value) is tuple else (value, value)))
        return node

    def offsets(self, values: Sequence[int]) -> Node:
        """A constant with a lane for each value, in int32 where that holds them."""
        return self.constant(tuple(values), "int32" if max(map(abs, values)) < 2**31 else "int64", len(values))

    def like(self, value: Any, model: Node) -> Node:
        """A constant of the same type as `model`."""
        return self.constant(value, model.dtype, model.lanes)

    def splat(self, node: Node, lanes: int) -> Node:
        if node.lanes == lanes:
            return node
        if node.op is Op.CONSTANT:
            return self.constant(node.argument, node.dtype, lanes)
        return self.pure(Op.SPLAT, node.dtype, lanes, (node,)).within(node.low, node.high)

    def binary(self, op: Op, a: Node, b: Node) -> Node:
        """`a op b`, where a scalar stands for all lanes."""
        if a.lanes != b.lanes:
            lanes = max(a.lanes, b.lanes)
            a, b = self.splat(a, lanes), self.splat(b, lanes)
        return self.pure(op, "bool" if op in _COMPARISONS else a.dtype, a.lanes, (a, b))

    def unary(self, op: Op, value: Node) -> Node:
        return self.pure(op, value.dtype, value.lanes, (value,))

    def convert(self, value: Node, dtype: str) -> Node:
        return value if value.dtype == dtype else self.pure(Op.CONVERT, dtype, value.lanes, (value,))

    def reinterpret(self, value: Node, dtype: str) -> Node:
        """The bits of each lane as another type of that size."""
        return self.pure(Op.REINTERPRET, dtype, value.lanes, (value,))

    def select(self, condition: Node, if_true: Node, if_false: Node) -> Node:
        if (truth := find_truth(condition)) is not None:
            return if_true if truth else if_false
        lanes = max(condition.lanes, if_true.lanes, if_false.lanes)
        operands = (condition, self.splat(if_true, lanes), self.splat(if_false, lanes))
        return self.pure(Op.SELECT, if_true.dtype, lanes, operands)

    def both(self, a: Node, b: Node) -> Node:
        for first, second in ((a, b), (b, a)):
            if (truth := find_truth(first)) is not None:
                return second if truth else self.false
        if a.op is b.op is Op.CONSTANT:
            return self.constant(tuple(map(min, a.argument, b.argument)), "bool", a.lanes)
        result = a if a is b else self.binary(Op.AND, a, b)
        if result.lanes > 1 and (idle := self.idle_lanes(a) | self.idle_lanes(b)):
            self.idle[result] = idle
        return result

    def idle_lanes(self, condition: Node) -> frozenset[int]:
        """Lanes in which a condition is sure to be false."""
        if condition.op is Op.CONSTANT and type(condition.argument) is tuple:
            return frozenset(lane for lane, holds in enumerate(condition.argument) if not holds)
        return self.idle.get(condition, frozenset())

    def either(self, a: Node, b: Node) -> Node:
        for first, second in ((a, b), (b, a)):
            if (truth := find_truth(first)) is not None:
                return self.true if truth else second
        return a if a is b else self.binary(Op.OR, a, b)

    def opposite(self, condition: Node) -> Node:
        if (truth := find_truth(condition)) is not None:
            return self.false if truth else self.true
        if condition.op is Op.CONSTANT:
            return self.like(tuple(not lane for lane in condition.argument), condition)
        return self.binary(Op.XOR, condition, self.true)

    def any(self, condition: Node) -> Node:
        if condition.op is Op.CONSTANT:
            return self.false if find_truth(condition) is False else self.true
        return condition if condition.lanes == 1 else self.pure(Op.ANY, "bool", 1, (condition,))

    def shuffle(self, vectors: tuple[Node, ...], positions: Sequence[int]) -> Node:
        """The lanes at `positions` of one or two equally wide values, laid end to end."""
        first = vectors[0]
        if len(vectors) == 2 and first.lanes == 1 and max(positions) > 0:  # A shuffle takes vectors.
            return self.shuffle(tuple(self.splat(each, 2) for each in vectors), [2 * at for at in positions])
        if len(vectors) == 2 and max(positions) < first.lanes:
            vectors = (first,)
        if all(each.op is Op.CONSTANT for each in vectors):  # LLVM aborts on a store that interleaves constants.
            values = [value for each in vectors for value in _lane_values(each)]
            picked = tuple(values[at] for at in positions)
            return self.constant(picked[0] if len(set(map(repr, picked))) == 1 else picked, first.dtype, len(picked))
        if len(vectors) == 1:
            if first.lanes == 1 or first.op is Op.SPLAT:
                return self.splat(first.operands[0] if first.lanes > 1 else first, len(positions))
            if list(positions) == list(range(first.lanes)):
                return first
            if first.op is Op.SHUFFLE and (part := _find_part(first, positions)) is not None:
                return part
            if len(positions) == 1:
                return self.pure(Op.EXTRACT, first.dtype, 1, vectors, positions[0])
        return self.pure(Op.SHUFFLE, first.dtype, len(positions), vectors, tuple(positions))

    def concatenate(self, vectors: Sequence[Node]) -> Node:
        """Equally wide vectors, a power of two of them, as one."""
        while len(vectors) > 1:
            positions = range(2 * vectors[0].lanes)
            vectors = [self.shuffle(pair, positions) for pair in zip(vectors[::2], vectors[1::2], strict=True)]
        return vectors[0]

    def substitute(self, root: Node, old: Node, new: Node) -> Node | None:
        """`root` with `new` for `old`. None if it needs any other node of `old`'s region that is not pure."""
        inside, pending = {old}, [root]
        while pending:
            node = pending.pop()
            if node not in inside and node.region is old.region:
                if self._nodes.get((node.op, node.dtype, node.lanes, node.operands, node.argument)) is not node:
                    return None
                inside.add(node)
                pending += node.operands
        copies = {old: new}
        for node in sorted(inside - {old}, key=lambda node: node.number):
            operands = tuple([copies.get(operand, operand) for operand in node.operands])
            copies[node] = self.pure(node.op, node.dtype, node.lanes, operands, node.argument)
        return copies.get(root, root)


def _lane_values(constant: Node) -> tuple[Any, ...]:
    return constant.argument if type(constant.argument) is tuple else (constant.argument,) * constant.lanes


def _find_part(shuffle: Node, positions: Sequence[int]) -> Node | None:
    """The operand of `shuffle` that the lanes at `positions` make up."""
    lanes = shuffle.operands[0].lanes
    if len(positions) == lanes and ANY_LANE not in positions:
        picked = [shuffle.argument[at] for at in positions]
        for number, operand in enumerate(shuffle.operands):
            if picked == list(range(number * lanes, (number + 1) * lanes)):
                return operand
    return None


def find_truth(condition: Node) -> bool | None:
    """The value of a condition that is the same constant in every lane."""
    if condition.op is Op.CONSTANT and type(condition.argument) is not tuple:
        return bool(condition.argument)
    return None
