"""What a template offers, and the steps on loops that templates share."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import ClassVar

import attrs

from loopwright.ir.arith.index import Digit, parts, to_index
from loopwright.ir.stmt import Store
from loopwright.ir.visit import free_variables, walk
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.choices import balance
from loopwright.tuning.auto.cpu.pricing import LAUNCH_CYCLES, Context, Cost
from loopwright.tuning.auto.operands import Axis, Values
from loopwright.tuning.auto.plain_block import PlainBlock, extent_of, own_loops

#: Tasks for each core, so that a slow core can leave some of its share to the others.
TASKS_A_CORE = 4
#: Axes are fused until a row is this long. Beyond that, a loop's start and end no longer count.
LONG_ROW = 512
#: An axis that is divided by more constants than this is not split. Most divisions would stay, in every unrolled copy.
_MOST_PERIODS = 8


@attrs.frozen
class Plan(abc.ABC):
    """One way to arrange a block's loops. Every field is an integer, and a decision that a tuner can take.

    A field that names an axis holds its number, or -1 for none.
    """

    #: The template's number in a decision. These are kept, because databases hold them.
    number: ClassVar[int]

    @abc.abstractmethod
    def apply(self, sch: Schedule, stage: PlainBlock, context: Context) -> Sequence[BlockRV]:
        """Make the steps, and give the blocks whose loops are still to be scheduled. A refusal ends the plan."""

    def variants(self, stage: PlainBlock, context: Context) -> Iterable[Offer]:
        """Finer plans, which are too many to price unless this one is taken."""
        return ()

    @property
    def structure(self) -> Hashable:
        """Plans that differ in this may compile to quite different code, so each is a finalist of its own."""
        return self.number, getattr(self, "along", None)

    @property
    def strategy(self) -> Hashable:
        """What, beside the structure, makes a plan good for some sizes and bad for others."""
        return None

    @property
    def is_vectorized(self) -> bool:
        return True


@attrs.frozen
class Offer:
    plan: Plan
    cost: Cost


Template = Callable[[PlainBlock, Context], Iterable[Offer]]


def with_and_without_threads(cost: Cost, speedup: float) -> Iterator[tuple[int, Cost]]:
    """The cost on one thread and on all, as far as either could be the cheaper."""
    saving = cost.cycles * (1 - 1 / speedup)
    if saving < 16 * LAUNCH_CYCLES:
        yield 0, cost
    if saving > LAUNCH_CYCLES / 4:
        yield 1, cost.shared(speedup)


def axis_at(stage: PlainBlock, number: int) -> Axis | None:
    return stage.axes[number] if number >= 0 else None


def number_of(stage: PlainBlock, axis: Axis | None) -> int:
    return -1 if axis is None else stage.axes.index(axis)


def coalesce(stage: PlainBlock, allows: Callable[[Axis], bool] = lambda inner: True) -> PlainBlock:
    """The block with short axes fused to the ones that follow them in the memory of every operand, if it `allows`."""
    while pair := next((pair for pair in _contiguous_pairs(stage) if allows(pair[1])), None):
        outer, inner = pair
        fused = attrs.evolve(
            inner, extent=outer.extent * inner.extent, is_symbolic=outer.is_symbolic, loops=outer.loops + inner.loops
        )
        stage = stage.with_axes({outer: None, inner: fused})
    return stage


def _contiguous_pairs(stage: PlainBlock) -> Iterator[tuple[Axis, Axis]]:
    operands = stage.operands
    curved = stage.valued.union(*(each.curved for each in operands))
    plain = [axis for axis in stage.axes if axis.extent > 1 and axis not in curved and not axis.is_carried]
    for inner in plain:
        for outer in plain if inner.extent < LONG_ROW and not inner.is_symbolic else ():
            # The lanes of a fused reduction must still come in the order of the terms.
            is_alike = outer.is_reduce == inner.is_reduce and (not inner.is_reduce or outer.loops < inner.loops)
            if is_alike and outer is not inner:
                steps = [(each.strides.get(outer, 0), each.strides.get(inner, 0)) for each in operands]
                if all(far == near * inner.extent for far, near in steps) and any(near for _, near in steps):
                    yield outer, inner


def find_period(stage: PlainBlock, axis: Axis) -> int | None:
    """The largest constant by which a subscript divides the axis. Within one period, the subscript is linear.

    A symbolic axis that is taken to be one period long is not known to be so, and is split too.
    """
    periods = []
    pending = [index for each in stage.operands if axis in each.curved for index in each.indices]
    while pending:
        for atom in pending.pop().terms:
            pending += parts(atom)
            if isinstance(atom, Digit) and atom.source.terms.get(axis.var) == 1:
                periods += [atom.divisor, atom.divisor * (atom.modulus or 1)]
    useful = {period for period in periods if 1 < period < axis.extent + axis.is_symbolic}
    return max(useful, default=None) if len(useful) <= _MOST_PERIODS else None


def box_triangles(sch: Schedule, block: BlockRV) -> None:
    """Give the spatial loops of a reduction bounds that do not follow each other, so that its tiles are rectangles.

    Swapping two loops widens them and adds a predicate, and swapping them back keeps that.
    """
    written = {var for stmt in walk(sch.get(block)) if isinstance(stmt, Store) for var in free_variables(*stmt.indices)}
    stmt, loops = sch.get(block), own_loops(sch, block)
    written |= free_variables(
        *(value for it, value in zip(stmt.iters, stmt.bindings, strict=True) if it.var in written)
    )
    if all(loop.var in written for loop in loops):
        return
    for outer, inner in itertools.combinations(range(len(loops)), 2):
        loops = own_loops(sch, block)
        if loops[inner].var in written and loops[outer].var in free_variables(loops[inner].start, loops[inner].extent):
            handles = sch.get_loops(block)[-len(loops) :]
            pair = handles[outer], handles[inner]
            sch.attempt(lambda: (sch.reorder(*pair[::-1]), sch.reorder(*pair)))  # noqa: B023


def reorder(sch: Schedule, stage: PlainBlock, loops: Sequence[LoopRV]) -> None:
    """`reorder`, unless the loops are in that order already."""
    wanted = [sch.get(loop).var for loop in loops]
    around = sch.state.loops_around(sch.block_sref(stage.handle))
    if [loop.var for loop in around if loop.var in wanted] != wanted:
        sch.reorder(*loops)


def tasks_among(extents: Iterable[int], threads: int) -> tuple[int, int]:
    """How many of some nested loops have to be fused to keep every core busy, and the tasks that they give."""
    count, tasks = 0, 1
    for extent in extents:
        if tasks >= TASKS_A_CORE * threads and balance(tasks, threads) >= 0.95:
            break
        count, tasks = count + 1, tasks * extent
    return count, tasks


def share_among_threads(sch: Schedule, loops: Sequence[LoopRV], threads: int, values: Values) -> None:
    """Run as few of the directly nested `loops` in parallel, fused, as keep every core busy."""
    moving = [loop for loop in loops if to_index(sch.get(loop).extent) != 1]
    # A symbolic extent may turn out to be small, so it counts for few tasks.
    extents = [max(extent_of(sch, loop, values) // (64 if _is_symbolic(sch, loop) else 1), 1) for loop in moving]
    if not (chosen := moving[: tasks_among(extents, threads)[0]]):
        return
    first, last = (next(n for n, loop in enumerate(loops) if loop is end) for end in (chosen[0], chosen[-1]))
    for end in range(last, first, -1):
        if sch.attempt(lambda: sch.parallel(sch.fuse(*loops[first : end + 1]))):  # noqa: B023
            return
    sch.parallel(loops[first])


def _is_symbolic(sch: Schedule, loop: LoopRV) -> bool:
    return bool(to_index(sch.get(loop).extent).terms)
