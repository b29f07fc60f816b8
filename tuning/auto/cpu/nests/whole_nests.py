"""Nests that stay in one piece: threads take an outer loop, and vector lanes may take one too.

That suits many small problems, such as a recurrence for each row, and sums that share their terms. No template sees
across blocks, so these nests are priced on their micro-op graphs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

import attrs

from loopwright.backends.profiling.facts import NestFacts
from loopwright.ir.analysis.accesses import Access, collect_accesses, group_by_buffer
from loopwright.ir.analysis.declared_regions import touched_buffers
from loopwright.ir.analysis.liveness import find_home
from loopwright.ir.arith.index import to_index
from loopwright.ir.dtypes import size_in_bytes
from loopwright.ir.expr import Buffer
from loopwright.ir.stmt import For, PrimFunc
from loopwright.schedule.errors import Refusal
from loopwright.schedule.handles import BlockRV
from loopwright.tuning.auto.choices import ceildiv
from loopwright.tuning.auto.cpu.finalists import inspect_alone
from loopwright.tuning.auto.cpu.nests.nest import Nest, Rewrite
from loopwright.tuning.auto.cpu.pricing import Context, Cost
from loopwright.tuning.auto.operands import Values, estimate
from loopwright.tuning.auto.plain_block import middle_values

#: A nest that fills this share of the lanes by itself gains nothing from lanes on an outer loop.
_FULL = 0.75
#: With no more lanes at work than this, a nest is left to the templates, which warn of it if they do no better.
_SCALAR = 1.5
#: The vectors that advance together. The second hides the latency of the first.
_VECTORS = (1, 2)
#: Enough parts that the threads finish together even where the work grows along the loop, as in a triangle.
_PARTS_A_CORE = 16
#: For the temporaries of all the lanes of one thread.
_MOST_PRIVATE_BYTES = 2**24


@attrs.frozen
class Whole(Rewrite):
    """Threads take the loop at depth `shared`, and `width` iterations of the one at `along` run in vector lanes.

    Either may be -1. With no `along`, the compiler chooses the vector loops. Unless `parts` is 0, the outermost loop
    carries reductions, and is first cut into that many parts with results of their own.
    """

    number = 7

    shared: int
    along: int = -1
    width: int = 0
    parts: int = 0

    def apply(self, nest: Nest) -> None:
        sch = nest.sch
        loops = sch.get_loops(nest.blocks[0])
        if self.parts:
            reductions = _find_reductions(nest)
            loops[0], _ = sch.split(loops[0], [self.parts, None])
            nest.blocks = [sch.privatize(block, loops[0]) if block in reductions else block for block in nest.blocks]
        if self.along >= 0:
            loops[self.along], lanes = sch.split(loops[self.along], [None, self.width])
            sch.vectorize(lanes)
        if self.shared >= 0:
            sch.parallel(loops[self.shared])


def _find_reductions(nest: Nest) -> list[BlockRV]:
    """The blocks whose results outlive the outermost loop, and are stored in the same place by all its iterations."""
    func, first = nest.sch.mod[nest.sch.function_name()], nest.loops(nest.blocks[0])[0]
    writes = (use for use in collect_accesses(func).under(first) if use.is_write and not _is_private(func, use.buffer))
    storing = {use.block for use in writes if not any(first.var in x.variables for x in use.indices)}
    return [block for block in nest.blocks if nest.sch.get(block) in storing]


def _is_private(func: PrimFunc, buffer: Buffer) -> bool:
    """Whether each iteration of the loop around its uses may have its own."""
    return buffer not in func.params and find_home(func, buffer).depth > 0


def propose_whole(nest: Nest) -> dict[Whole, Cost]:
    """There are none, unless the iterations of a loop around all the blocks are independent, or only accumulate."""
    first = nest.loops(nest.blocks[0])[0]
    key = "whole", nest.sch.mod[nest.sch.function_name()], first, *nest.context.sizes.items()
    return nest.catalog.remember(key, lambda: dict(_Pricer(nest, first).offers()))


class _Pricer:
    def __init__(self, nest: Nest, first: For) -> None:
        self._nest, self._loops = nest, [first]
        while isinstance(inner := self._loops[-1].body, For):
            self._loops.append(inner)
        func = nest.sch.mod[nest.sch.function_name()]
        self._values = middle_values(nest.sch, nest.blocks[0], nest.context.sizes)
        self._uses = group_by_buffer(collect_accesses(func).under(first))
        self._private = tuple(buffer for buffer in self._uses if _is_private(func, buffer))

    def offers(self) -> Iterator[tuple[Whole, Cost]]:
        context = self._nest.context
        free = [depth for depth in range(len(self._loops)) if self._is_free(depth)]
        if (plain := self._share(free)) is None or (facts := self._inspect(plain)) is None:
            return
        written = (buffer for buffer, uses in self._uses.items() if any(use.is_write for use in uses))
        lanes = min(context.target.lanes(buffer.dtype) for buffer in written)
        found: dict[Whole, NestFacts | None] = {plain: facts}
        if free and facts.lanes_used < _FULL:
            for whole in (attrs.evolve(plain, along=free[-1], width=count * lanes) for count in _VECTORS):
                if whole.width < 2 * self._extent(whole.along) and self._has_room(whole.width):
                    found[whole] = self._inspect(whole)
        for whole, each in found.items():
            if each is not None and each.lanes_used * lanes > _SCALAR:
                yield whole, self._cost(whole, each)

    def _has_room(self, lanes: int) -> bool:
        """Whether each of so many lanes can have its own temporaries. A symbolic size could take any memory."""
        is_fixed = not any(to_index(size).terms for buffer in self._private for size in buffer.shape)
        return is_fixed and lanes * sum(_bytes(buffer, {}) for buffer in self._private) <= _MOST_PRIVATE_BYTES

    def _share(self, free: Sequence[int]) -> Whole | None:
        """Threads on the outermost `free` loop that keeps them busy, or else on parts of a reduction."""
        context = self._nest.context
        if free:
            even = (depth for depth in free if context.shares_evenly(self._extent(depth)))
            shared = next(even, free[0])
            return Whole(shared if context.threads > 1 else -1)
        parts = min(_PARTS_A_CORE * context.threads, self._extent(0))
        is_small = 0 < self._result_bytes() * parts <= context.target.l2_bytes
        return Whole(0, parts=parts) if context.threads > 1 and parts > 1 and is_small else None

    def _result_bytes(self) -> int:
        blocks = (self._nest.sch.get(block) for block in _find_reductions(self._nest))
        return sum(_bytes(buffer, self._values) for block in blocks for buffer in touched_buffers(block)[1])

    def _extent(self, depth: int) -> int:
        return estimate(self._loops[depth].extent, self._values)

    def _is_free(self, depth: int) -> bool:
        with self._nest.sch.trial():
            return self._extent(depth) > 1 and self._nest.sch.attempt(partial(Whole(depth).apply, self._nest))

    def _inspect(self, whole: Whole) -> NestFacts | None:
        nest = self._nest.copy()
        with nest.sch.trial():
            try:
                whole.apply(nest)
            except Refusal:
                return None
            func, loop = nest.sch.mod[nest.sch.function_name()], nest.loops(nest.blocks[0])[0]
        return inspect_alone(func, loop, self._private, nest.context)

    def _cost(self, whole: Whole, facts: NestFacts) -> Cost:
        context, tasks = self._nest.context, whole.parts or self._extent(whole.shared)
        if whole.shared == whole.along >= 0:
            tasks = ceildiv(tasks, whole.width)
        merging = context.merging_cycles(whole.parts * self._result_bytes())
        cost = Cost(facts.cycles, self._traffic(whole, context), merging)
        return attrs.evolve(cost, speedup=context.speedup(tasks), launches=facts.parallel_launches)

    def _traffic(self, whole: Whole, context: Context) -> float:
        """One pass over the arrays, and another for each iteration of a loop that does not move them."""
        sizes = {buffer: _bytes_touched(buffer, uses, self._values) for buffer, uses in self._uses.items()}
        own = sum(sizes[buffer] for buffer in self._private)
        footprint = sum(sizes.values()) - own
        cycles = context.fetch_cycles(footprint, footprint)
        for buffer, uses in self._uses.items():
            is_private = buffer in self._private
            size, resident = max(_streamed(use, sizes[buffer], self._values) for use in uses)
            if is_private:
                cycles += context.stream_cycles(size, own * max(whole.width, 1))
            else:
                cycles += context.stream_cycles(size / max(whole.width, 1) - sizes[buffer], resident)
        return cycles


def _bytes(buffer: Buffer, values: Values) -> int:
    return math.prod(estimate(size, values) for size in buffer.shape) * size_in_bytes(buffer.dtype)


def _bytes_touched(buffer: Buffer, uses: Sequence[Access], values: Values) -> int:
    reached = sum(math.prod(estimate(x.extent, values) for x in use.site.loops_in(use.indices)) for use in uses)
    return min(_bytes(buffer, values), reached * size_in_bytes(buffer.dtype))


def _streamed(use: Access, touched: int, values: Values) -> tuple[int, int]:
    """The bytes that an access goes through in all, and how many it touches before it comes back to one of them."""
    moving = use.site.loops_in(use.indices)
    total = window = inner = size_in_bytes(use.buffer.dtype)
    for loop in reversed(use.site.loops):
        extent = estimate(loop.extent, values)
        if loop in moving:
            total, inner = total * extent, inner * extent
        elif inner > size_in_bytes(use.buffer.dtype):
            total, window = total * extent, min(inner, touched)
    return total, window
