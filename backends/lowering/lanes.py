"""What a loop's body would do in vector lanes: its accesses, their strides, and whether the lanes are independent.

This works on flat buffers, and says no wherever a quick test cannot say yes.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from loopwright.backends.lowering.costs import largest_extent, likely_extent, repeats
from loopwright.backends.lowering.nodes import (
    CARRIES_REDUCTION,
    FIXED_EDGE,
    SCALAR_EDGE,
    Allocate,
    VectorUnit,
    written_buffers,
)
from loopwright.ir.analysis.costs import operation_cost
from loopwright.ir.arith.index import Digit, Index, of_atom, to_index
from loopwright.ir.dtypes import size_in_bytes
from loopwright.ir.expr import Binary, Buffer, Const, Expr, Load, Select, Var
from loopwright.ir.stmt import For, ForKind, If, Let, Stmt, Store, While
from loopwright.ir.visit import fold_expr, own_expressions, walk, walk_expr

#: A vector spans at most this many registers, which is enough accumulators to hide an addition's latency.
MOST_REGISTERS = 4
#: The largest stride, or period of repeated elements, that shuffles of whole vectors serve.
SMALL_STRIDE = 4
_LANES, _EVERYTHING = 1, -1


class Use(NamedTuple):
    """An access that runs `trips` times in each iteration, inside `loops`. `store` is None for a load."""

    buffer: Buffer
    indices: tuple[Index, ...]
    store: Store | None
    trips: int
    is_conditional: bool
    loops: tuple[For, ...]


class Form(enum.IntEnum):
    """How the lanes of an access lie in memory, from the cheapest."""

    UNIFORM = enum.auto()
    CONTIGUOUS = enum.auto()
    #: Close together, at distances that are known when the code is built.
    SHUFFLED = enum.auto()
    STRIDED = enum.auto()
    GATHERED = enum.auto()


def is_asked(loop: For) -> bool:
    """Whether the schedule vectorized the loop."""
    return loop.kind is ForKind.VECTORIZED or CARRIES_REDUCTION in loop.annotations


def is_likely_vector(loop: For) -> bool:
    """Whether the loop is asked to be vectorized, or is long and either walks along a row of output or is innermost."""
    if is_asked(loop):
        return True
    if loop.kind is ForKind.UNROLLED or SCALAR_EDGE in loop.annotations or likely_extent(loop) <= SMALL_STRIDE:
        return False
    stmts = list(walk(loop.body))
    inner = [stmt for stmt in stmts if isinstance(stmt, For)]
    if not inner or any(map(is_asked, inner)):
        return not inner
    steps = (to_index(stmt.indices[-1]).terms.get(loop.var, 0) for stmt in stmts if isinstance(stmt, Store))
    return any(0 < abs(step) <= SMALL_STRIDE for step in steps)


@attrs.define
class LaneView:
    """The body of `loop`."""

    loop: For
    uses: list[Use] = attrs.field(factory=list)
    #: The inner loops' variables, each with a bound on its value if it counts from 0.
    inner: dict[Var, int | None] = attrs.field(factory=dict)
    private: dict[Buffer, Allocate] = attrs.field(factory=dict)
    widest_bytes: int = 1
    #: The instructions in the text of the body, and those that one iteration runs.
    size: int = 0
    cost: int = 0
    #: The instructions that run once, in front of the loop.
    fixed_cost: int = 0
    has_uniform_loops: bool = True
    #: What each value changes with, as a set of bits: `_LANES`, and one for each variable of an inner loop.
    _changes: dict[Expr, int] = attrs.field(factory=dict)

    @staticmethod
    def of(loop: For) -> LaneView:
        view: LaneView | None = loop.memo.get("lowering.lanes")
        if view is None:
            view = loop.memo["lowering.lanes"] = LaneView(loop)
            view._changes[loop.var] = _LANES
            view._scan(loop.body, 1, False, ())
        return view

    def _scan(self, stmt: Stmt, trips: int, is_conditional: bool, loops: tuple[For, ...]) -> None:
        if isinstance(stmt, While):
            trips, is_conditional = trips * repeats(stmt), True
        if exprs := own_expressions(stmt):
            self._scan_values(exprs, trips, is_conditional, loops)
        match stmt:
            case Store():
                self.size, self.cost = self.size + 1, self.cost + trips
                indices = tuple(map(to_index, stmt.indices))
                self.uses.append(Use(stmt.buffer, indices, stmt, trips, is_conditional, loops))
                self.widest_bytes = max(self.widest_bytes, size_in_bytes(stmt.buffer.dtype))
            case For():
                earlier = self.inner.get(stmt.var, 0)  # Partitioning leaves several loops with one variable.
                is_plain = earlier is not None and to_index(stmt.start) == 0
                self.inner[stmt.var] = max(earlier or 0, largest_extent(stmt) - 1) if is_plain else None
                self._changes.setdefault(stmt.var, _LANES << len(self.inner))
                self.has_uniform_loops &= not any(map(self.differs, exprs))
                trips, is_conditional = trips * likely_extent(stmt), is_conditional or bool(to_index(stmt.extent).terms)
                loops = (*loops, stmt)
            case Allocate():
                self.private[stmt.buffer] = stmt
                self.has_uniform_loops &= not any(map(self.differs, stmt.shape))
            case Let():
                self._changes[stmt.var] = _EVERYTHING
        for child in stmt.children:
            self._scan(child, trips, is_conditional or isinstance(stmt, If), loops)

    def _scan_values(self, exprs: Sequence[Expr], trips: int, is_conditional: bool, loops: tuple[For, ...]) -> None:
        """Record the loads in `exprs`, and count their instructions."""
        seen = set()
        surely, perhaps = list(exprs), list[Expr]()
        for pending, is_guarded in ((surely, is_conditional), (perhaps, True)):
            while pending:
                if isinstance(expr := pending.pop(), (Var, Const)) or expr in seen:
                    continue
                seen.add(expr)
                if isinstance(expr, Index):
                    pending += expr.data
                    continue
                if self.differs(expr):
                    self.widest_bytes = max(self.widest_bytes, size_in_bytes(expr.dtype))
                runs = self._count(expr, trips, loops)
                if isinstance(expr, Load):
                    self.uses.append(
                        Use(expr.buffer, tuple(map(to_index, expr.indices)), None, runs, is_guarded, loops)
                    )
                (perhaps if isinstance(expr, Select) and expr.lazy else pending).extend(expr.operands)

    def _count(self, expr: Expr, trips: int, loops: tuple[For, ...]) -> int:
        """Gives how often an iteration computes `expr`, which is hoisted out of the loops that do not change it."""
        if not (change := self._change(expr)):
            self.fixed_cost += operation_cost(expr)
            return 1
        for loop in reversed(loops):
            if change & self._changes[loop.var]:
                break
            trips //= likely_extent(loop)
        self.size += operation_cost(expr)
        self.cost += operation_cost(expr) * trips
        return trips

    def _change(self, expr: Expr) -> int:
        changes = self._changes

        def visit(node: Expr, operands: Sequence[int]) -> int:
            if (change := changes.get(node)) is None:
                is_written = isinstance(node, Load) and node.buffer in written_buffers(self.loop)
                change = changes[node] = _EVERYTHING if is_written else functools.reduce(operator.or_, operands, 0)
            return change

        known = changes.get(expr)
        return fold_expr(expr, visit, lambda node: () if node in changes else node.operands) if known is None else known

    def differs(self, expr: Expr) -> bool:
        """Whether `expr` may differ between lanes."""
        return bool(self._change(expr) & _LANES)

    def moves(self, expr: Expr) -> bool:
        """Whether `expr` may change at all while the loop runs."""
        return bool(self._change(expr))

    def native(self, unit: VectorUnit) -> int:
        """The lanes that fill a register with the widest value."""
        return unit.vector_bytes // self.widest_bytes

    def stride(self, use: Use) -> int | None:
        """The elements from one lane to the next, if that is a constant."""
        *rows, offset = use.indices
        if any(map(self.differs, rows)) or self.differs(offset.without(self.loop.var)):
            return None
        step = offset.terms.get(self.loop.var, 0)
        return step if use.buffer not in self.private else None if step else 1

    def form(self, use: Use) -> Form:
        stride = self.stride(use)
        if stride is None:
            return Form.SHUFFLED if self._is_pattern(use) else Form.GATHERED
        if stride in (0, 1):
            return Form.CONTIGUOUS if stride else Form.UNIFORM
        return Form.SHUFFLED if abs(stride) <= SMALL_STRIDE else Form.STRIDED

    def _is_pattern(self, use: Use) -> bool:
        """Whether the lanes of an access of no one stride are still known: at a fixed edge, or as in `x // 2`."""
        var, (*rows, offset) = self.loop.var, use.indices
        if use.buffer in self.private or any(map(self.differs, rows)):
            return False
        for atom in offset.without(var).terms:
            if self.differs(whole := of_atom(atom)):
                if FIXED_EDGE in self.loop.annotations and not whole.has_data and var in whole.leaves:
                    continue
                if not isinstance(atom, Digit) or self.differs(atom.source.without(var)):
                    return False
                period, first = (
                    atom.divisor * (atom.modulus or 1),
                    atom.source.substitute({var: to_index(self.loop.start)}),
                )
                if period & period - 1 or period > SMALL_STRIDE or (first % period).terms:
                    return False
        return True

    def is_maskable(self, unit: VectorUnit) -> bool:
        """Whether every access stays a plain instruction under a mask."""
        forms = ((use, self.form(use)) for use in self.uses)
        return all(
            form is Form.UNIFORM or (form is Form.CONTIGUOUS and unit.has_masks(use.buffer.dtype))
            for use, form in forms
        )

    def carried_buffers(self) -> list[Buffer]:
        """The buffers through which one lane may depend on another."""
        carried = []
        for buffer in dict.fromkeys(use.buffer for use in self.uses if use.store and use.buffer not in self.private):
            indices = [use.indices for use in self.uses if use.buffer is buffer]
            axes = zip(*indices, strict=True) if len(set(map(len, indices))) == 1 else ()
            if not any(self._separates(list(axis)) for axis in axes):
                carried.append(buffer)
        return carried

    def is_repeatable(self) -> bool:
        """Whether an iteration may run twice: it reads nothing that it wrote the first time, or takes a maximum."""
        written = written_buffers(self.loop).keys() - self.private.keys()
        overwritten, stale = set(), []
        for use in self.uses:
            if use.store is None:
                if use.buffer in written and (use.buffer, use.indices) not in overwritten:
                    stale.append(use)
            elif not use.is_conditional and not use.loops:
                overwritten.add((use.buffer, use.indices))
        stores = [use.store for use in self.uses if use.store]
        if len(stale) != 1 or len(stores) != 1:
            return not stale
        value, element = stores[0].value, Load(stores[0].buffer, stores[0].indices)
        if not isinstance(value, Binary) or value.op not in ("min", "max"):
            return False
        return value.a == element and element not in walk_expr(value.b)

    def is_short(self, unit: VectorUnit) -> bool:
        return largest_extent(self.loop) <= MOST_REGISTERS * self.native(unit)

    def is_accumulating_tile(self, unit: VectorUnit) -> bool:
        """Whether the loops around this one may keep what it updates in registers, which a branch here would spoil."""
        stored = {(use.buffer, use.indices) for use in self.uses if use.store}
        is_update = any(use.store is None and (use.buffer, use.indices) in stored for use in self.uses)
        return is_update and not self.inner and self.is_short(unit)

    def _separates(self, indices: list[Index]) -> bool:
        """Whether no two lanes give the same value to any two of `indices`.

        Each must be step * lane + near + far + a common rest. The near parts, together, span less than one step. The
        far parts are multiples of something that all the lanes do not span.
        """
        var, base = self.loop.var, indices[0].constant
        step = abs(indices[0].terms.get(var, 0))
        rests, ends, far = [], [], 0
        for index in indices:
            near = index.constant - base if abs(index.constant - base) < step else 0
            low, high, far, rest = near, near, math.gcd(far, index.constant - base - near), {}
            for atom, scale in index.terms.items():
                if not isinstance(atom, Var) or atom not in self.inner:
                    if atom is not var and self.moves(of_atom(atom)):
                        return False
                    rest[atom] = scale
                elif abs(scale) >= step or (last := self.inner[atom]) is None:
                    far = math.gcd(far, scale)
                else:
                    low, high = low + min(scale * last, 0), high + max(scale * last, 0)
            rests.append(rest)
            ends += [low, high]
        is_alike = all(rest == rests[0] for rest in rests)
        return is_alike and max(ends) - min(ends) < step and (far == 0 or far >= step * largest_extent(self.loop))
