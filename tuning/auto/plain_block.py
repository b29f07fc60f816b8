"""What a scheduler knows of a block whose own loops are still plain: its axes, its operands and its arithmetic."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence

import attrs

from loopwright.ir.analysis.costs import operation_cost
from loopwright.ir.analysis.reductions import Reduction, find_reduction
from loopwright.ir.arith.index import Index, of_atom, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.arith.symbolic_bounds import relax
from loopwright.ir.dtypes import computed_in, is_float, size_in_bytes
from loopwright.ir.expr import COMPARISONS, TRUE, Binary, Buffer, Expr, Load, Select, Var, is_index
from loopwright.ir.lazy import cached_property
from loopwright.ir.stmt import Block, For, ForKind, If, IterKind, Let, Stmt, Store, While
from loopwright.ir.visit import fold_expr, free_variables, own_expressions, walk, walk_expr
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.operands import (
    IRREGULAR,
    LIKELY_SIZE,
    Axis,
    Operand,
    Values,
    describe_access,
    estimate,
    points,
    ranges_of,
    unite,
    value_at,
    volume,
)

_Access = tuple[Buffer, tuple[Index, ...]]
#: Problems with fewer instances than this come by the thousand, if they are worth a kernel.
_SAMPLE_POINTS = 4096


@attrs.frozen(eq=False, slots=False)
class PlainBlock:
    """A block, with the perfect nest of serial loops that it has to itself.

    `inputs` are its loads of what its own loops do not write, and `feedback` those of what other iterations may
    store. `arithmetic` counts its instructions on data by the axes on which they depend. `valued` are the axes
    that it uses other than in subscripts, such as in a condition. `dtype` is the widest type that it computes in.
    """

    handle: BlockRV
    block: Block
    axes: list[Axis]
    inputs: list[Operand]
    outputs: list[Operand]
    feedback: list[Operand]
    arithmetic: Mapping[frozenset[Axis], int]
    valued: frozenset[Axis]
    is_guarded: bool
    dtype: str
    values: Values
    #: What it loads, from left to right.
    loaded: list[_Access]

    @cached_property
    def spatial(self) -> list[Axis]:
        return [axis for axis in self.axes if not axis.is_reduce]

    @cached_property
    def reduce(self) -> list[Axis]:
        return [axis for axis in self.axes if axis.is_reduce]

    @cached_property
    def batch(self) -> Axis | None:
        """The symbolic axis that counts whole images or matrices, if it is taken to be long. It may well be 1."""
        if sum(axis.extent > 1 for axis in self.spatial) < 3:
            return None
        if (axis := max(self.spatial, key=self.outputs[0].stride)).extent == 1:
            return None
        is_large = points(x for x in self.axes if x is not axis) >= _SAMPLE_POINTS
        return axis if axis.is_symbolic and is_large and all(x.stride(axis) != 1 for x in self.operands) else None

    @property
    def operands(self) -> list[Operand]:
        return [*self.inputs, *self.feedback, *self.outputs]

    @property
    def reduction(self) -> Reduction | None:
        """The update, if any order of its terms gives the same result on all data."""
        found = find_reduction(self.block) if self.reduce else None
        return None if found is None or found.is_ordered_by_nan else found

    @cached_property
    def is_ordered_selection(self) -> bool:
        """Whether it only compares its accumulators and chooses among them, and the order of the terms matters."""
        if not self.reduce or self.reduction is not None:
            return False
        buffers = {output.buffer for output in self.outputs}
        nodes = walk_expr(*(expr for stmt in walk(self.block.body) for expr in own_expressions(stmt)))
        users = [node for node in nodes if any(isinstance(x, Load) and x.buffer in buffers for x in node.operands)]
        ops = {node.op if isinstance(node, Binary) else "" for node in users if not isinstance(node, Select)}
        return not ops.isdisjoint(COMPARISONS) and ops <= {*COMPARISONS, "min", "max"}

    @property
    def is_scatter(self) -> bool:
        """Whether data decides where it stores, as in a histogram."""
        return any(IRREGULAR in output.strides.values() for output in self.outputs)

    @property
    def is_regular(self) -> bool:
        """Whether its spatial points look independent of each other."""
        return not self.is_scatter and not any(axis.is_carried for axis in self.axes)

    @cached_property
    def is_contraction(self) -> bool:
        """Whether it is a long reduction in which even the largest input's elements each serve several instances."""
        largest = max((self.touched[each.buffer] // each.element_bytes for each in self.inputs), default=0)
        return points(self.reduce) > 9 and len(self.inputs) > 1 and 0 < 4 * largest <= points(self.axes)

    @cached_property
    def cost(self) -> int:
        """The instructions of one instance, roughly."""
        return sum(self.arithmetic.values()) + len(self.operands)

    @cached_property
    def touched(self) -> dict[Buffer, int]:
        """The bytes of each buffer that one run of the nest touches."""
        spans = {axis.var: (0, axis.extent - 1) for axis in self.axes}
        ranges, sizes = ranges_of(spans, self.values), {}
        for buffer, uses in by_buffer(self.operands).items():
            box = volume(unite(each.region(ranges) for each in uses))
            sizes[buffer] = min(box, sum(points(each.strides) for each in uses)) * size_in_bytes(buffer.dtype)
        return sizes

    def bytes_of(self, operand: Operand) -> int:
        """The bytes that one operand touches, of a buffer that may have several."""
        return min(self.touched[operand.buffer], points(operand.strides) * operand.element_bytes)

    @property
    def footprint(self) -> int:
        return sum(self.touched.values())

    def with_axes(self, new: Mapping[Axis, Axis | None]) -> PlainBlock:
        """The same block with some axes replaced. One that maps to None is gone, fused into another."""

        def renamed(axes: Iterable[Axis]) -> list[Axis]:
            return [kept for axis in axes if (kept := new.get(axis, axis))]

        def moved(operands: list[Operand]) -> list[Operand]:
            return [
                attrs.evolve(
                    each,
                    strides={kept: step for axis, step in each.strides.items() if (kept := new.get(axis, axis))},
                    curved=frozenset(renamed(each.curved)),
                )
                for each in operands
            ]

        arithmetic: dict[frozenset[Axis], int] = collections.Counter()
        for axes, count in self.arithmetic.items():
            arithmetic[frozenset(renamed(axes))] += count
        changed = attrs.evolve(
            self,
            axes=renamed(self.axes),
            inputs=moved(self.inputs),
            outputs=moved(self.outputs),
            feedback=moved(self.feedback),
            arithmetic=arithmetic,
            valued=frozenset(renamed(self.valued)),
        )
        if None in new.values():  # Fusing leaves the subscripts in terms of the old loops, and touches the same bytes.
            vars(changed)["touched"] = self.touched
        return changed

    def with_extents(self, extents: Mapping[Axis, int]) -> PlainBlock:
        return self.with_axes({axis: attrs.evolve(axis, extent=extent) for axis, extent in extents.items()})


def by_buffer(operands: Iterable[Operand]) -> dict[Buffer, list[Operand]]:
    groups: dict[Buffer, list[Operand]] = {}
    for operand in operands:
        groups.setdefault(operand.buffer, []).append(operand)
    return groups


def own_loops(sch: Schedule, handle: BlockRV) -> list[For]:
    """The innermost loops around a block that are serial and hold nothing else, outermost first."""
    sref = sch.block_sref(handle)
    inner: Stmt = sch.state.stmt(sref)
    loops: list[For] = []
    for loop in reversed(sch.state.loops_around(sref)):
        if loop.body is not inner or loop.kind is not ForKind.SERIAL or loop.annotations:
            break
        loops.insert(0, inner := loop)
    return loops


def middle_values(sch: Schedule, handle: BlockRV, sizes: Values) -> dict[Var, int]:
    """The sizes, and every variable around a block at the middle of its range."""
    sref = sch.block_sref(handle)
    ranges: list[tuple[Var, Expr, Expr]] = []
    for stmt in reversed(list(sch.state.ancestors(sref))):
        ranges += [(it.var, it.start, it.extent) for it in (stmt.iters if isinstance(stmt, Block) else (stmt,))]
    values = dict(sizes)
    for var, start, extent in ranges:
        first = 0 if to_index(start).has_data else value_at(to_index(start), values)
        values[var] = first + max(estimate(extent, values) - 1, 0) // 2
    return values


def summarize(sch: Schedule, handle: BlockRV, sizes: Values) -> PlainBlock | None:
    """The block in its own loops. None if it holds loops or stores nothing."""
    block = sch.get(handle)
    inside = [stmt for child in block.children for stmt in walk(child)]
    stores = [Load(stmt.buffer, stmt.indices) for stmt in inside if isinstance(stmt, Store)]
    if not stores or any(isinstance(stmt, (For, While, Block)) for stmt in inside):
        return None
    return _Reader(block, own_loops(sch, handle)).read(handle, stores, middle_values(sch, handle, sizes))


class _Reader:
    """Restates a block's body in terms of its own loops."""

    def __init__(self, block: Block, loops: Sequence[For]) -> None:
        self.block, self.loops = block, loops
        self.bindings = {it.var: to_index(value) for it, value in zip(block.iters, block.bindings, strict=True)}
        self.statements = list(walk(block.body))
        self.exprs = [expr for stmt in self.statements for expr in own_expressions(stmt)]
        self.ranges = Ranges().with_loops((x.var, to_index(x.start), to_index(x.extent)) for x in loops)

    def read(self, handle: BlockRV, stores: list[Load], values: dict[Var, int]) -> PlainBlock:
        nodes = list(walk_expr(*self.exprs))
        written = dict.fromkeys(map(self._access, stores))
        loaded = list(dict.fromkeys(self._access(x) for x in nodes if isinstance(x, Load)))
        buffers = {buffer for buffer, _ in written}
        apart = [x for x in loaded if x[0] not in buffers or all(self._are_apart(x, each) for each in written)]
        # A block that stores neighbours, as a pass of a bubble sort does, loads what the last iteration stored.
        settled = {*apart, *(x for x in written if len(written) == 1 or self._neighbours(x).isdisjoint(written))}
        feedback = [access for access in loaded if access not in settled]
        for var in free_variables(*(index for _, indices in (*written, *loaded) for index in indices)):
            values.setdefault(var, LIKELY_SIZE)
        axes = [self._axis(number, list(written), feedback, values) for number in range(len(self.loops))]
        axes_of = {axis.var: frozenset([axis]) for axis in axes}
        arithmetic, valued = self._count_arithmetic(axes_of)
        inputs, outputs, returning = (
            [describe_access(buffer, indices, axes_of, values) for buffer, indices in accesses]
            for accesses in (apart, written, feedback)
        )
        is_guarded = self.block.predicate != TRUE or any(isinstance(x, Select) and x.lazy for x in nodes)
        types = [x.dtype for x in (*stores, *walk_expr(*self._values())) if not is_index(x) and x.dtype != "bool"]
        widest = max(map(computed_in, [t for t in types if is_float(t)] or types or ["uint8"]), key=size_in_bytes)
        return PlainBlock(
            handle, self.block, axes, inputs, outputs, returning, arithmetic, valued, is_guarded, widest, values, loaded
        )

    def _values(self) -> list[Expr]:
        return [stmt.value for stmt in self.statements if isinstance(stmt, (Store, Let))]

    def _access(self, load: Load) -> _Access:
        indices = [to_index(index).substitute(self.bindings) for index in load.indices]
        is_linear = all(isinstance(atom, Var) for index in indices for atom in index.terms)
        return load.buffer, tuple(indices if is_linear else map(self.ranges.simplify, indices))

    def _are_apart(self, first: _Access, second: _Access) -> bool:
        """Whether one subscript of the two accesses is always the lower, in whichever iterations of the own loops."""
        own = {loop.var for loop in self.loops}

        def is_below(low: Index, high: Index) -> bool:
            top, bottom = relax(low, own, self.ranges, upward=True), relax(high, own, self.ranges, upward=False)
            return top is not None and bottom is not None and self.ranges.is_nonnegative(bottom - top - 1)

        pairs = ((a, b) for a, b in zip(first[1], second[1], strict=True) if not (a == b or a.has_data or b.has_data))
        return first[0] is not second[0] or any(is_below(a, b) or is_below(b, a) for a, b in pairs)

    def _neighbours(self, access: _Access) -> set[_Access]:
        """The other elements that `access` is in the iterations just before and after, along each own loop."""
        steps = ({loop.var: of_atom(loop.var) + step} for loop in self.loops for step in (1, -1))
        return {(access[0], tuple(index.substitute(step) for index in access[1])) for step in steps} - {access}

    def _axis(
        self,
        number: int,
        written: list[_Access],
        feedback: list[_Access],
        values: Values,
    ) -> Axis:
        loop = self.loops[number]
        is_spatial = any(loop.var in x.variables and not x.has_data for _, indices in written for x in indices)
        is_carried = any(
            loop.var in stored.variables and stored != loaded
            for buffer, indices in written
            for source, others in feedback
            if source is buffer
            for stored, loaded in zip(indices, others, strict=True)
        )
        positions = [n for n, binding in enumerate(self.bindings.values()) if loop.var in binding.terms]
        if to_index(loop.extent) == 1:  # Its variable may have been simplified away.
            is_spatial = all(self.block.iters[n].kind is not IterKind.REDUCE for n in positions)
        is_symbolic = bool(to_index(loop.extent).terms)
        position = positions[0] if len(positions) == 1 else -1
        extent = estimate(loop.extent, values)
        return Axis(loop.var, extent, not is_spatial, is_symbolic, position, (number,), is_carried)

    def _count_arithmetic(
        self, axes_of: dict[Var, frozenset[Axis]]
    ) -> tuple[dict[frozenset[Axis], int], frozenset[Axis]]:
        """The instructions by the axes that they depend on, and the axes used as values. It extends `axes_of`."""
        counts: dict[frozenset[Axis], int] = collections.Counter()
        counted: set[Expr] = set()

        def moved_by(*exprs: Expr) -> frozenset[Axis]:
            return frozenset().union(*(axes_of.get(var, ()) for var in free_variables(*exprs)))

        def visit(node: Expr, operands: Sequence[frozenset[Axis]]) -> frozenset[Axis]:
            if isinstance(node, Load):
                return moved_by(node)
            if is_index(node):
                valued.update(axes := moved_by(node) if node not in named else frozenset())
                return axes or moved_by(node)
            axes = axes_of.get(node, frozenset()) if isinstance(node, Var) else frozenset().union(*operands)
            if node not in counted and not _is_fused_sum(node):
                counted.add(node)
                counts[axes] += operation_cost(node)
            return axes

        for var, binding in self.bindings.items():
            axes_of[var] = moved_by(binding)
        named = {stmt.var for stmt in self.statements if isinstance(stmt, Let)}
        valued = set(moved_by(self.block.predicate))
        for stmt in self.statements:
            if isinstance(stmt, (Store, Let, If)):
                axes = fold_expr(own_expressions(stmt)[0], visit, _data_operands)
                if isinstance(stmt, Let):
                    axes_of[stmt.var] = axes
        return counts, frozenset(valued)


def _data_operands(node: Expr) -> Sequence[Expr]:
    return () if isinstance(node, Load) or is_index(node) else node.operands


def _is_fused_sum(node: Expr) -> bool:
    """Whether it is the addition of a multiply-add, which is one instruction."""
    if not isinstance(node, Binary) or node.op not in ("+", "-") or not is_float(node.dtype):
        return False
    return any(isinstance(operand, Binary) and operand.op == "*" for operand in node.operands)


def find_stage(sch: Schedule, handle: BlockRV, sizes: Values | None = None) -> PlainBlock | None:
    """The block, if it is alone in serial loops that are its iterators. So nothing has shaped it yet."""
    if not sch.is_live(handle):
        return None
    loops = sch.state.loops_around(sch.block_sref(handle))
    bound = [to_index(binding).compact() for binding in sch.get(handle).bindings]
    if len(own_loops(sch, handle)) != len(loops) or len(bound) != len(loops) or set(bound) != {x.var for x in loops}:
        return None
    return summarize(sch, handle, sizes or {})


def find_stages(sch: Schedule, handles: Iterable[BlockRV]) -> list[PlainBlock]:
    return [stage for handle in handles if (stage := find_stage(sch, handle)) is not None]


def is_parameter(sch: Schedule, buffer: Buffer) -> bool:
    return any(buffer in func.params for func in sch.mod.functions.values())


def plain_loops(sch: Schedule, stage: PlainBlock) -> dict[Axis, LoopRV]:
    """A loop for each axis. The axes that stand for several loops are fused here."""
    count = sum(len(axis.loops) for axis in stage.axes)
    loops = sch.get_loops(stage.handle)[-count:] if count else []
    order = [number for axis in stage.axes for number in axis.loops]
    if order != sorted(order):
        sch.reorder(*(loops[number] for number in order))
    return {
        axis: sch.fuse(*(loops[number] for number in axis.loops)) if len(axis.loops) > 1 else loops[axis.loops[0]]
        for axis in stage.axes
    }


def extent_of(sch: Schedule, loop: LoopRV, values: Values | None = None) -> int:
    return estimate(sch.get(loop).extent, values)
