"""From a lowered program to its graph. Loops are unrolled and vectorized here, by what their variables are bound to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import attrs

from loopwright.backends.abi import Temporary
from loopwright.backends.lowering.nodes import (
    UNROLL_FACTOR,
    Abort,
    Accumulate,
    Allocate,
    EdgeMask,
    Program,
    VectorLoop,
    VectorPlan,
    written_buffers,
)
from loopwright.backends.microops.dots import FEWEST_LANES, add_neighbouring_products, dot_lanes, find_narrow_factors
from loopwright.backends.microops.expressions import ExpressionBuilder
from loopwright.backends.microops.indices import ZERO, Linear
from loopwright.backends.microops.memory.accesses import Activity, Allocation
from loopwright.backends.microops.memory.selection import select_instructions
from loopwright.backends.microops.memory.state import Memory, Storage
from loopwright.backends.microops.nodes import POINTER, Node, Op, Region
from loopwright.backends.microops.reductions import Partial, start_partial
from loopwright.backends.microops.temporaries import Temporaries
from loopwright.backends.microops.values import Graph, find_truth
from loopwright.ir.arith.index import to_index
from loopwright.ir.dtypes import integer_limits
from loopwright.ir.expr import Buffer, Expr, Var
from loopwright.ir.stmt import For, ForKind, If, Let, Seq, Stmt, Store, While
from loopwright.ir.visit import free_variables, size_variables, walk

#: The fewest lanes that are worth a loop of their own before the scalars of a tail.
_NARROW_LANES = 8

#: A search of this many steps saves more by comparing one register a step than it loses on a longer span.
_LONG_SEARCH = 16


@attrs.frozen
class FunctionGraph:
    """The graph of a function. A failed check gives the code k for `errors[k - 1]`."""

    root: Region
    errors: tuple[str, ...]
    temporaries: tuple[Temporary, ...]


def build_graph(program: Program) -> FunctionGraph:
    builder = GraphBuilder(program)
    for buffer in program.temporaries:
        builder.accesses.allocations[buffer] = builder.temporaries.allocate(buffer, 1)
    builder.statement(program.body)
    for buffer in program.temporaries:
        builder.memory.release(buffer)
    builder.fence()
    select_instructions(builder.memory, program.unit)
    return FunctionGraph(builder.graph.root, tuple(builder.expressions.errors), tuple(builder.temporaries.report))


def cut_into_pieces(count: int, plan: VectorPlan, done: int = 0) -> list[tuple[int, int, int]]:
    """(first iteration, lanes, active lanes) of the vectors that cover `count` iterations, after `done` others."""
    pieces: list[tuple[int, int, int]] = []
    at = 0
    while rest := count - at:
        lanes = min(plan.lanes, 1 << rest.bit_length() - 1)
        if lanes < plan.native and lanes != rest:
            if plan.overlaps and done + count >= 2 * lanes:
                return [*pieces, (count - 2 * lanes, 2 * lanes, 2 * lanes)]
            if plan.is_masked:
                return [*pieces, (at, 2 * lanes, rest)]
        pieces.append((at, lanes, lanes))
        at += lanes
    return pieces


class GraphBuilder:
    def __init__(self, program: Program, slots: Mapping[Buffer | Var, int] | None = None) -> None:
        """The parameters and then the sizes take the slots in order, unless `slots` numbers them."""
        self.graph = Graph()
        self.memory = Memory(self.graph, program.unit.vector_bytes * program.unit.registers * 3 // 2)
        self.expressions = ExpressionBuilder(self.memory)
        self.indices, self.accesses = self.expressions.indices, self.expressions.accesses
        self.temporaries = Temporaries(self.expressions)
        self.partials: dict[Accumulate, Partial] = {}
        #: Of the sums in `partials` that are dot products.
        self._narrow_factors: dict[Accumulate, tuple[Expr, Expr] | None] = {}
        #: A condition that is known to hold in the first lane of the vector being built.
        self._live_edge: Stmt | None = None
        self._bind_arguments(program, slots)

    def _bind_arguments(self, program: Program, slots: Mapping[Buffer | Var, int] | None) -> None:
        graph = self.graph
        lengths = free_variables(*(extent for param in program.func.params for extent in param.shape))
        for position, param in enumerate((*program.params, *size_variables(program.func))):
            slot = position if slots is None else slots[param]
            op = Op.PARAMETER if position < len(program.params) else Op.SIZE
            node = graph.unique(op, POINTER if isinstance(param, Buffer) else param.dtype, 1, (), slot, graph.root)
            if isinstance(param, Buffer):
                self.accesses.allocations[param] = Allocation(node)
            else:
                self.expressions.bind(
                    param, node.within(0, integer_limits(param.dtype)[1]) if param in lengths else node
                )

    def fence(self) -> None:
        if self.accesses.has_streamed:
            self.memory.effect(Op.FENCE, (), None)

    def statement(self, stmt: Stmt) -> None:
        expressions = self.expressions
        match stmt:
            case Store():
                value = expressions.evaluate(stmt.value)
                self.accesses.store(
                    stmt.buffer, self.accesses.locate(stmt.buffer, stmt.indices), value, expressions.active
                )
            case For():
                self._loop(stmt)
            case Seq() | Let():
                self._sequence(stmt)
            case If():
                self._branch(stmt)
            case While():
                self._while(stmt)
            case Allocate():
                self.accesses.allocations[stmt.buffer] = self.temporaries.allocate(
                    stmt.buffer, expressions.active.lanes
                )
                self.statement(stmt.body)
                self.memory.release(stmt.buffer)
            case Accumulate():
                self._accumulate(stmt)
            case Abort():
                expressions.fail(stmt.message)
            case _:
                raise AssertionError(f"no micro-op for a {type(stmt).__name__}")

    def _sequence(self, stmt: Stmt) -> None:
        """A chain of `Let`s may be too long to recurse on."""
        pending = [stmt]
        while pending:
            stmt = pending.pop()
            if isinstance(stmt, Let):
                self.expressions.bind(stmt.var, self.expressions.evaluate(stmt.value))
            if isinstance(stmt, (Seq, Let)):
                pending += reversed(stmt.children)
            else:
                self.statement(stmt)

    def _accumulate(self, stmt: Accumulate) -> None:
        expressions = self.expressions
        if (factors := self._narrow_factors[stmt]) is None:
            self.partials[stmt].add(expressions.evaluate(stmt.term), expressions.active)
        else:
            term = add_neighbouring_products(self.graph, list(map(expressions.evaluate, factors)), expressions.active)
            self.partials[stmt].add(term, Activity(term.lanes))

    def _branch(self, stmt: If) -> None:
        condition = self.expressions.evaluate(stmt.condition)
        if condition.lanes == 1 or find_truth(condition) is not None:
            self.memory.guard(condition, *(functools.partial(self.statement, child) for child in stmt.children))
            return
        graph, outer = self.graph, self.expressions.active
        for child, lanes in zip(stmt.children, (condition, graph.opposite(condition)), strict=False):
            mask = graph.both(outer.mask or graph.true, lanes)
            self.expressions.active = Activity(outer.lanes, mask=mask)
            self.memory.guard(
                graph.true if stmt is self._live_edge else graph.any(mask), functools.partial(self.statement, child)
            )
        self.expressions.active = outer

    def _while(self, loop: While) -> None:
        if self.expressions.active.lanes > 1:
            self._while_any_lane(loop)
            return

        def iteration() -> Node:
            self.statement(loop.body)
            return self.expressions.evaluate(loop.condition)

        first = self.expressions.evaluate(loop.condition)
        self.memory.guard(first, lambda: self.memory.repeat(self._written(loop), iteration))

    def _while_any_lane(self, loop: While) -> None:
        """A register holds the mask of the lanes whose loops have not ended."""
        graph, memory, expressions = self.graph, self.memory, self.expressions
        outer = expressions.active
        running = memory.register("bool", outer.lanes)

        def go_on() -> Node:
            condition = graph.splat(expressions.evaluate(loop.condition), outer.lanes)
            memory.store(running.pointer, running, mask := graph.both(expressions.active.mask or graph.true, condition))
            return graph.any(mask)

        def iteration() -> Node:
            expressions.active = Activity(outer.lanes, mask=memory.load(running.pointer, "bool", running))
            self.statement(loop.body)
            return go_on()

        memory.guard(go_on(), lambda: memory.repeat([*self._written(loop), running.pointer], iteration))
        expressions.active = outer

    def _loop(self, loop: For) -> None:
        start, count = self.indices.evaluate(to_index(loop.start)), self.indices.evaluate(to_index(loop.extent))
        run = self._parallel if loop.kind is ForKind.PARALLEL else self._iterate
        with self.expressions.prefetcher.within(loop):
            self._if_positive(count, lambda: run(loop, start, count))

    def _if_positive(self, count: Linear, build: Callable[[], None]) -> None:
        self.memory.guard(self.indices.compare(">", count, ZERO), build)

    def _parallel(self, loop: For, start: Linear, count: Linear) -> None:
        """Threads share a vector loop by whole registers, so that each knows where its lanes start."""
        indices, step = self.indices, loop.plan.native if isinstance(loop, VectorLoop) else 1
        shares = indices.divide(count.shifted(step - 1), Linear({}, step))[0]
        with self.memory.task(indices.materialize(shares)) as (begin, end):
            if isinstance(loop, VectorLoop):
                first, stop = (ZERO.plus(Linear.of(bound), step) for bound in (begin, end))
                self._iterate(loop, start.plus(first), indices.extreme("min", stop, count).plus(first, -1))
            else:
                with self.memory.loop(begin, end, self._written(loop)) as counter:
                    self._iteration(loop, start.plus(Linear.of(counter.within(0, end.high - 1))))
            self.fence()

    def _written(self, loop: For | While) -> list[Storage]:
        return [
            *written_buffers(loop),
            *(storage for partial in self.partials.values() for storage in partial.storages),
        ]

    def _iteration(self, loop: For, value: Linear) -> None:
        self.indices.variables[loop.var] = value
        self.statement(loop.body)

    def _iterate(self, loop: For, start: Linear, count: Linear) -> None:
        """Run `count` iterations, which is at least one."""
        if isinstance(loop, VectorLoop):
            self._vectorize(loop, start, count)
        elif count.is_constant and loop.kind is ForKind.UNROLLED:
            self._unrolled(loop, start, count.constant)
        elif (factor := loop.annotations.get(UNROLL_FACTOR)) is not None:
            trips, rest = self.indices.divide(count, Linear({}, factor))
            self._repeat(loop, trips, factor, lambda at: self._unrolled(loop, start.plus(at), factor))
            self._singly(loop, start.plus(trips, factor), rest)
        else:
            self._singly(loop, start, count)

    def _singly(self, loop: For, start: Linear, count: Linear) -> None:
        self._repeat(loop, count, 1, lambda at: self._iteration(loop, start.plus(at)))

    def _unrolled(self, loop: For, start: Linear, count: int) -> None:
        for step in range(count):
            self._iteration(loop, start.shifted(step))

    def _repeat(self, loop: For, count: Linear, step: int, build: Callable[[Linear], None]) -> None:
        """Run `build` for 0, step, 2 * step and so on, `count` times."""

        def as_loop() -> None:
            end = self.indices.materialize(count)
            with self.memory.loop(self.graph.constant(0), end, self._written(loop)) as counter:
                build(Linear({counter.within(0, end.high - 1): step}))

        self._if_positive(count, as_loop if count.bounds()[1] > 1 else lambda: build(ZERO))

    def _vectorize(self, loop: VectorLoop, start: Linear, count: Linear) -> None:
        plan = loop.plan
        accumulations = [stmt for stmt in walk(loop.body) if isinstance(stmt, Accumulate)]
        widest = cut_into_pieces(min(count.constant, plan.lanes), plan)[0][1] if count.is_constant else plan.lanes
        is_long = not count.is_constant or count.constant >= _LONG_SEARCH * widest
        kept = min(plan.native, widest) if is_long else widest
        self.partials = {stmt: self._start_partial(stmt, widest, kept) for stmt in accumulations}
        whole, rest = self.indices.divide(count, Linear({}, plan.lanes))
        if count.is_constant and (plan.is_unrolled or whole.constant < 2):
            self._pieces(loop, start, count.constant, 0, loop.body if isinstance(loop.body, EdgeMask) else None)
        else:
            self._repeat(loop, whole, plan.lanes, lambda at: self._piece(loop, start.plus(at), plan.lanes, None))
            self._if_positive(rest, lambda: self._tail(loop, start.plus(whole, plan.lanes), rest, count))
        partials, self.partials = self.partials, {}
        for partial in partials.values():
            partial.finish()

    def _start_partial(self, stmt: Accumulate, lanes: int, kept: int) -> Partial:
        factors = find_narrow_factors(stmt.term) if stmt.op == "+" and lanes > FEWEST_LANES else None
        self._narrow_factors[stmt] = factors
        return start_partial(self.expressions, stmt, dot_lanes(lanes, factors[0].dtype) if factors else lanes, kept)

    def _tail(self, loop: VectorLoop, start: Linear, count: Linear, total: Linear) -> None:
        """The last of `total` iterations, which are fewer than the loop's lanes."""
        indices, native = self.indices, loop.plan.native

        def masked(at: Linear) -> None:
            mask = indices.compare("<", Linear(at.terms, at.constant, tuple(range(native))), count)
            self._piece(loop, start.plus(at), native, mask)

        def overlapping(at: Linear) -> None:
            self._piece(loop, start.plus(indices.extreme("min", at, count.shifted(-native))), native, None)

        def cover(build: Callable[[Linear], None]) -> None:
            self._repeat(loop, indices.divide(count.shifted(native - 1), Linear({}, native))[0], native, build)

        if count.is_constant:
            self._pieces(loop, start, count.constant, total.bounds()[0] - count.constant)
        elif loop.plan.is_masked:
            cover(masked)
        elif loop.plan.overlaps:
            fills_a_vector = indices.compare(">=", total, Linear({}, native))
            self.memory.guard(fills_a_vector, lambda: cover(overlapping), lambda: self._narrow(loop, start, count, 1))
        else:
            self._narrow(loop, start, count, min(native, max(loop.plan.lanes // 8, _NARROW_LANES)))

    def _narrow(self, loop: VectorLoop, start: Linear, count: Linear, lanes: int) -> None:
        """Vectors of `lanes` while there are enough iterations, and then scalars."""
        if 1 < lanes < loop.plan.lanes:
            whole, rest = self.indices.divide(count, Linear({}, lanes))
            self._repeat(loop, whole, lanes, lambda at: self._piece(loop, start.plus(at), lanes, None))
            self._narrow(loop, start.plus(whole, lanes), rest, 1)
        else:
            self._repeat(loop, count, 1, lambda at: self._piece(loop, start.plus(at), 1, None))

    def _pieces(self, loop: VectorLoop, start: Linear, count: int, done: int, live_edge: Stmt | None = None) -> None:
        self._live_edge = live_edge
        for at, lanes, active in cut_into_pieces(count, loop.plan, done):
            mask = self.graph.constant(tuple(lane < active for lane in range(lanes)), "bool", lanes)
            self._piece(loop, start.shifted(at), lanes, mask)
            self._live_edge = None

    def _piece(self, loop: VectorLoop, start: Linear, lanes: int, mask: Node | None) -> None:
        """The iterations from `start` on, one a lane. The first lane is active."""
        self.expressions.active = Activity(lanes, mask=None if mask is None or find_truth(mask) else mask)
        self._iteration(loop, Linear(start.terms, start.constant, tuple(range(lanes)) if lanes > 1 else None))
        self.expressions.active = Activity()
