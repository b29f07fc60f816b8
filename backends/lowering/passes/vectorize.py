"""Choose the loops that run in vector lanes, and how wide.

Those that the schedule asked for come first. In a nest that has none, the loop that an estimate favours is taken, if
its iterations are independent, only accumulate, or only read ahead of what they store. It need not be the innermost.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import attrs

from loopwright.backends.lowering.accumulations import Vectorizable, find_vectorizable
from loopwright.backends.lowering.costs import HOT_WORK, largest_extent, likely_extent, own_cost, repeats, work
from loopwright.backends.lowering.lanes import MOST_REGISTERS, SMALL_STRIDE, Form, LaneView, Use, is_asked
from loopwright.backends.lowering.nodes import (
    CARRIES_REDUCTION,
    FIXED_EDGE,
    SCALAR_EDGE,
    Program,
    VectorLoop,
    VectorPlan,
    VectorUnit,
    mark_taps,
)
from loopwright.backends.lowering.passes.unroll import TINY_EXTENT, TINY_SIZE
from loopwright.backends.lowering.read_ahead import find_read_ahead
from loopwright.ir.arith.index import to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.stmt import For, ForKind, Stmt

#: The instructions that a vector loop's body may grow to by using several registers, and by being unrolled as well.
_WIDE_SIZE, _UNROLLED_SIZE = 64, 96
#: The registers that shuffles may fill in one iteration. LLVM takes far longer over a shuffle than over arithmetic.
_MOST_SHUFFLED = 96
#: Limits on a loop that nobody asked to vectorize: the loops inside it, and the elements private to each lane.
_MOST_INNER_LOOPS, _MOST_PRIVATE_ELEMENTS = 8, 256


class _Choice(NamedTuple):
    """A statement and its estimated cost. If `is_final`, no loop around it is vectorized."""

    stmt: Stmt
    cost: float
    is_final: bool


def vectorize(program: Program) -> Program:
    chooser = _Chooser(program.unit, Ranges.of(program.func))
    return program.changed(chooser.visit(program.body, None).stmt, chooser.notes)


class _Chooser:
    def __init__(self, unit: VectorUnit, entry: Ranges) -> None:
        self.unit = unit
        self.notes: list[str] = []
        self._entry = entry
        self._outer_loops: list[For] = []

    def visit(self, stmt: Stmt, is_hot: bool | None) -> _Choice:
        if isinstance(stmt, For):
            return self._loop(stmt, work(stmt) >= HOT_WORK if is_hot is None else is_hot)
        choices = [self.visit(child, is_hot) for child in stmt.children]
        new = stmt.with_children(tuple(choice.stmt for choice in choices)) if choices else stmt
        cost = (own_cost(stmt) + sum(choice.cost for choice in choices)) * repeats(stmt)
        return _Choice(new, cost, any(choice.is_final for choice in choices))

    def _loop(self, loop: For, is_hot: bool) -> _Choice:
        if SCALAR_EDGE in loop.annotations:
            return _Choice(loop, work(loop), False)
        self._outer_loops.append(loop)
        inner = self.visit(loop.body, is_hot)
        self._outer_loops.pop()
        is_threaded = loop.kind in (ForKind.PARALLEL, ForKind.THREAD_BINDING)
        plain = _Choice(
            loop.with_body(inner.stmt), (inner.cost + 1) * likely_extent(loop), inner.is_final or is_threaded
        )
        if is_asked(loop):
            return self._as_asked(loop, plain, is_hot)
        if inner.is_final or loop.kind in (ForKind.UNROLLED, ForKind.THREAD_BINDING):
            return plain
        if not is_hot and inner.cost * 2 < work(loop.body):
            return plain
        view = LaneView.of(loop)
        if not view.has_uniform_loops or not _is_modest(view) or (cost := self._estimate(view)) >= 0.8 * plain.cost:
            return plain
        found = find_vectorizable(view, self._ranges) or find_read_ahead(view)
        if found is None or (found.partials and is_threaded):
            return plain
        cost += found.partials * (2 + 2 * math.log2(min(view.native(self.unit), likely_extent(loop))))
        return _Choice(self._plan(view, found, is_hot), cost, is_threaded) if cost < 0.8 * plain.cost else plain

    def _ranges(self) -> Ranges:
        loops = ((loop.var, to_index(loop.start), to_index(loop.extent)) for loop in self._outer_loops)
        return self._entry.with_loops(loops)

    def _as_asked(self, loop: For, plain: _Choice, is_hot: bool) -> _Choice:
        view = LaneView.of(loop)
        found = (
            find_vectorizable(view, self._ranges) if CARRIES_REDUCTION in loop.annotations else Vectorizable(loop.body)
        )
        if plain.is_final:
            reason = "it holds a parallel or vectorized loop"
        elif not view.has_uniform_loops:
            reason = "the bounds of a loop inside it differ between its iterations"
        elif found is None:
            reason = "only sums, products, minima, maxima, bitwise reductions and selections like argmax are vectorized"
        else:
            return _Choice(self._plan(view, found, is_hot), plain.cost, True)
        self.notes.append(f"loop {loop.var.name} is vectorized but runs serially: {reason}")
        assert isinstance(plain.stmt, For)
        return plain._replace(stmt=attrs.evolve(plain.stmt, kind=ForKind.SERIAL))

    def _estimate(self, view: LaneView) -> float:
        """The cost of the whole loop in vectors."""
        extent, native = likely_extent(view.loop), view.native(self.unit)
        lanes = min(native, extent)
        cost = view.cost + 1 + sum(self._access_cost(view, use, lanes) * use.trips for use in view.uses)
        whole, rest = divmod(extent, native)
        return view.fixed_cost + cost * (whole + min(rest.bit_count(), 2))

    def _access_cost(self, view: LaneView, use: Use, lanes: int) -> float:
        """What an access costs beyond one instruction. One that shuffles cannot serve goes lane by lane."""
        form = view.form(use)
        is_plain = not use.is_conditional or FIXED_EDGE in view.loop.annotations
        if form is Form.UNIFORM or (form is Form.CONTIGUOUS and (is_plain or self.unit.has_masks(use.buffer.dtype))):
            return 0
        if form is Form.GATHERED or not is_plain:
            return 5 * lanes
        stride = abs(view.stride(use) or 1)
        if form is Form.SHUFFLED and (use.store is None or _fills_gaps(view, use, stride)):
            return 2 * stride
        return 1.5 * lanes if use.store is None else 3 * lanes

    def _plan(self, view: LaneView, found: Vectorizable, is_hot: bool) -> Stmt:
        loop, native, extent = view.loop, view.native(self.unit), to_index(view.loop.extent)
        forms = [view.form(use) for use in view.uses]
        size = view.size + sum(SMALL_STRIDE if f is Form.SHUFFLED else native for f in forms if f > Form.CONTIGUOUS)
        registers = MOST_REGISTERS if is_hot or is_asked(loop) or view.is_short(self.unit) else 1
        if is_hot and view.cost <= TINY_SIZE and all((last or 0) < TINY_EXTENT for last in view.inner.values()):
            size += view.cost - view.size  # The loops inside will be unrolled, which gives independent work enough.
        if (
            not found.partials
            and view.cost <= TINY_SIZE
            and any(abs(view.stride(use) or 0) in (3, 4) for use in view.uses)
        ):
            registers = 1  # The shuffles of three or four channels, and their tables, take all the registers there are.
        if extent.terms and Form.GATHERED in forms:
            registers = 1  # Gathers set the pace at any width, and a sparse row mispredicts the end of each loop.
        shuffled = sum(_copies(use) for use, form in zip(view.uses, forms, strict=True) if form is Form.SHUFFLED)
        while registers > 1 and (
            registers * size > _WIDE_SIZE
            or registers * shuffled > _MOST_SHUFFLED
            or registers * native > largest_extent(loop)
            or registers * found.partials > self.unit.registers * 3 // 4
        ):
            registers //= 2
        is_masked = view.is_maskable(self.unit)
        is_small = is_asked(loop) and not extent.terms and -(-extent.constant // native) * size <= _UNROLLED_SIZE
        is_unrolled = is_small or FIXED_EDGE in loop.annotations
        strided = [use.indices[-1] for use in view.uses if view.stride(use) not in (None, -1, 0, 1)]
        columns = frozenset(var for index in strided for var in index.variables if index.terms.get(var) == 1)
        overlaps = not found.partials and self._overlaps(view, is_masked)
        is_masked |= not extent.terms and not overlaps and _takes_constant_masks(view)
        plan = VectorPlan(registers * native, native, is_masked, is_unrolled, size, columns, overlaps)
        channels = {var for var in columns if (view.inner.get(var) or SMALL_STRIDE) < SMALL_STRIDE}
        body = mark_taps(found.body, channels)  # Only accesses that stand side by side can share their vectors.
        return found.around(
            VectorLoop(loop.var, extent, body, loop.kind, loop.start, None, loop.annotations, plan=plan)
        )

    def _overlaps(self, view: LaneView, is_masked: bool) -> bool:
        """A short tile keeps its mask, since it may live in registers. Without a mask register, masks are slow."""
        extent, native = to_index(view.loop.extent), view.native(self.unit)
        if extent.terms:
            pays = not is_masked and all(view.stride(use) is not None for use in view.uses)
        else:
            is_long = extent.constant > MOST_REGISTERS * native
            pays = extent.constant % native != 0 and (not is_masked or (is_long and not self.unit.has_masks("uint8")))
        return pays and view.is_repeatable()


def _copies(use: Use) -> int:
    """The different accesses that `use` becomes in the loops that the schedule unrolls."""
    moving = {var for index in use.indices for var in index.variables}
    return math.prod(likely_extent(loop) for loop in use.loops if loop.kind is ForKind.UNROLLED and loop.var in moving)


def _takes_constant_masks(view: LaneView) -> bool:
    """Whether a ragged vector is one value with known lanes, and not a row of narrower ones."""
    is_straight = FIXED_EDGE in view.loop.annotations or not any(use.is_conditional for use in view.uses)
    is_fixed = view.loop.kind is not ForKind.PARALLEL  # A thread's share is known only at run time.
    return is_straight and is_fixed and all(view.form(use) <= Form.SHUFFLED for use in view.uses)


def _fills_gaps(view: LaneView, store: Use, stride: int) -> bool:
    """Whether each iteration stores as many elements of the buffer as the stride, as for the channels of a pixel."""
    return sum(use.trips for use in view.uses if use.store and use.buffer is store.buffer) >= stride


def _is_modest(view: LaneView) -> bool:
    shapes = [[to_index(extent) for extent in allocation.shape] for allocation in view.private.values()]
    if len(view.inner) > _MOST_INNER_LOOPS or any(extent.terms for shape in shapes for extent in shape):
        return False
    return sum(math.prod(extent.constant for extent in shape) for shape in shapes) <= _MOST_PRIVATE_ELEMENTS
