"""The partial results of a vectorized reduction: one for each lane, combined when the loop ends."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable

from loopwright.backends.lowering.nodes import Accumulate, Search
from loopwright.backends.microops import arithmetic
from loopwright.backends.microops.expressions import ExpressionBuilder
from loopwright.backends.microops.memory.accesses import Activity
from loopwright.backends.microops.memory.places import Place
from loopwright.backends.microops.nodes import Node, Op
from loopwright.ir.arith.index import constant
from loopwright.ir.dtypes import integer_limits, is_float, wrap
from loopwright.ir.transform.rounding import may_be_product


def _identity(op: str, dtype: str) -> float:
    if is_float(dtype):
        return {"+": -0.0, "*": 1.0, "min": math.inf, "max": -math.inf}[op]
    low, high = integer_limits(dtype)
    return {"*": 1, "min": high, "max": low, "&": wrap(-1, dtype)}.get(op, 0)


def start_partial(expressions: ExpressionBuilder, stmt: Accumulate, lanes: int, kept: int) -> Partial:
    """A search folds each vector of `lanes` terms to `kept` lanes."""
    return _Best(expressions, stmt, lanes, kept) if isinstance(stmt, Search) else _Total(expressions, stmt, lanes)


class Partial(abc.ABC):
    """What `lanes` lanes have found for `stmt` so far. `storages` are the registers that hold it."""

    def __init__(self, expressions: ExpressionBuilder, stmt: Accumulate, lanes: int) -> None:
        self._expressions, self._stmt = expressions, stmt
        self._graph, self._memory = expressions.graph, expressions.memory
        self.storages: list[Node] = []
        self._identity = self._graph.constant(_identity(stmt.op, stmt.buffer.dtype), stmt.buffer.dtype, lanes)
        self._value = self._register(self._identity)

    @abc.abstractmethod
    def add(self, term: Node, active: Activity) -> None: ...

    @abc.abstractmethod
    def finish(self) -> None: ...

    def _register(self, initial: Node) -> Place:
        place = self._memory.register(initial.dtype, initial.lanes)
        self._set(place, initial)
        self.storages.append(place.pointer)
        return place

    def _get(self, register: Place) -> Node:
        return self._memory.load(register.pointer, register.pointer.argument[0], register)

    def _set(self, register: Place, value: Node) -> None:
        self._memory.store(register.pointer, register, value)

    def _release(self) -> None:
        for storage in self.storages:
            self._memory.release(storage)

    def _widen(self, value: Node, active: Activity, filler: float, lanes: int) -> Node:
        """`value` in the active lanes, and `filler` in all the other `lanes`."""
        graph = self._graph
        value = graph.splat(value, active.lanes)
        nothing = graph.like(filler, value)
        if active.mask is not None:
            value = graph.select(active.mask, value, nothing)
        if active.lanes == 1 < lanes:
            return graph.select(
                graph.constant(tuple(lane == 0 for lane in range(lanes)), "bool", lanes), value, nothing
            )
        if active.lanes < lanes:
            return graph.shuffle((value, nothing), [min(lane, active.lanes) for lane in range(lanes)])
        return value

    def _apply(self, op: str, a: Node, b: Node) -> Node:
        return arithmetic.apply_binary(self._graph, op, a, b)

    def _across_lanes(self, op: str, value: Node) -> Node:
        return self._fold(functools.partial(self._apply, op), value, 1)

    def _fold(self, combine: Callable[[Node, Node], Node], value: Node, lanes: int) -> Node:
        while value.lanes > lanes:
            half = value.lanes // 2
            value = combine(*(self._graph.shuffle((value,), range(at, at + half)) for at in (0, half)))
        return value


class _Total(Partial):
    def __init__(self, expressions: ExpressionBuilder, stmt: Accumulate, lanes: int) -> None:
        super().__init__(expressions, stmt, lanes)
        self._reached = self._register(self._graph.false) if stmt.is_conditional else None

    def add(self, term: Node, active: Activity) -> None:
        total, term = self._get(self._value), self._widen(term, active, self._identity.argument, self._identity.lanes)
        self._set(self._value, term if total is self._identity else self._combine(total, term))
        if self._reached is not None:
            self._set(self._reached, self._graph.true)

    def _combine(self, total: Node, term: Node) -> Node:
        """A term that is written as a product is fused, where all lanes take it."""
        is_negated = term.op is Op.NEGATE
        product = term.operands[0] if is_negated else term
        if self._stmt.op == "+" and product.op is Op.MULTIPLY and may_be_product(self._stmt.term):
            a, b = product.operands
            return arithmetic.multiply_add(self._graph, a, b, total, is_negated)
        return self._apply(self._stmt.op, total, term)

    def finish(self) -> None:
        self._memory.guard(self._graph.true if self._reached is None else self._get(self._reached), self._write_total)
        self._release()

    def _write_total(self) -> None:
        accesses, buffer, op = self._expressions.accesses, self._stmt.buffer, self._stmt.op
        total, where = self._across_lanes(op, self._get(self._value)), accesses.locate(buffer, self._stmt.indices)
        accesses.store(buffer, where, self._apply(op, accesses.load(buffer, where, Activity()), total), Activity())


class _Best(Partial):
    """Each lane keeps its best term, where it first and last met that, and whether it met a NaN.

    A kept lane that stands for several of `lanes` knows only the position of the first, so the span is longer.
    """

    def __init__(self, expressions: ExpressionBuilder, stmt: Search, lanes: int, kept: int) -> None:
        super().__init__(expressions, stmt, kept)
        self._search, self._lanes = stmt, lanes
        zero = self._graph.constant(0, stmt.position.dtype, kept)
        self._positions = {end: self._register(zero) for end in sorted(stmt.wanted)}
        self._nans = self._register(zero) if is_float(stmt.buffer.dtype) else None

    def add(self, term: Node, active: Activity) -> None:
        graph, best = self._graph, self._get(self._value)
        beats, kept = ">" if self._stmt.op == "max" else "<", best.lanes
        terms = self._widen(term, active, self._identity.argument, max(active.lanes, kept))
        term = self._fold(lambda a, b: graph.select(self._apply(beats, a, b), a, b), terms, kept)
        position = self._expressions.evaluate(self._search.position)
        position = self._fold(lambda a, _: a, self._widen(position, Activity(active.lanes), 0, terms.lanes), kept)
        for end, register in self._positions.items():
            takes = self._apply(beats if end == "first" else f"{beats}=", term, best)
            self._set(register, graph.select(takes, position, self._get(register)))
        self._set(self._value, graph.select(self._apply(beats, term, best), term, best))
        if self._nans is not None:
            nans = self._get(self._nans)
            parts = (graph.shuffle((terms,), range(at, at + kept)) for at in range(0, terms.lanes, kept))
            is_nan = functools.reduce(graph.either, (self._apply("!=", part, part) for part in parts))
            flags = graph.select(is_nan, graph.like(-1, nans), graph.like(0, nans))
            self._set(self._nans, self._apply("|", nans, flags))

    def finish(self) -> None:
        """The identity also fills the idle lanes, so it says nothing about where the terms were."""
        graph, lanes = self._graph, self._get(self._value)
        best = self._across_lanes(self._stmt.op, lanes)
        is_found = self._apply("!=", best, graph.like(self._identity.argument, best))
        if self._nans is not None:
            nans = self._get(self._nans)
            is_found = graph.both(is_found, graph.opposite(graph.any(self._apply("!=", nans, graph.like(0, nans)))))
        self._memory.guard(is_found, lambda: self._write_span(self._apply("==", lanes, best)))
        self._release()

    def _write_span(self, is_best: Node) -> None:
        graph, accesses, search = self._graph, self._expressions.accesses, self._search
        ends = []
        for end, register in self._positions.items():
            op, positions = "min" if end == "first" else "max", self._get(register)
            others = graph.like(_identity(op, positions.dtype), positions)
            ends.append(graph.convert(self._across_lanes(op, graph.select(is_best, positions, others)), "int64"))

        def write() -> None:
            places = [accesses.locate(search.span, (constant(at),)) for at in range(2)]
            end = self._apply("+", ends[-1], graph.constant(1 + self._lanes - is_best.lanes))
            end = self._apply("min", end, accesses.load(search.span, places[1], Activity()))
            for place, value in zip(places, (ends[0], end), strict=True):
                accesses.store(search.span, place, value, Activity())

        rival = accesses.load(search.buffer, accesses.locate(search.buffer, search.indices), Activity())
        self._memory.guard(self._apply("==", rival, rival), write)
