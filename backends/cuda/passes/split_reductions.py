"""Reductions across threads: each thread folds its own terms, and a tree in shared memory folds the threads' results.

The result is still a serial program, in which the thread loops no longer carry the reduction. The later passes give it
its storage and its barriers, as they do for any other.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from loopwright.backends.cuda.nodes import is_bound
from loopwright.backends.lowering.nodes import guarded
from loopwright.backends.targets.gpu import MOST_THREADS
from loopwright.ir.analysis.accesses import Access, Accesses, collect_accesses
from loopwright.ir.analysis.dependence import are_commuting_updates, find_use_after, is_reduction_with_init_first
from loopwright.ir.analysis.iterations.sites import BlockSite, Loop, Site
from loopwright.ir.analysis.liveness import find_home
from loopwright.ir.analysis.reductions import Reduction, find_reduction
from loopwright.ir.arith.conditions import as_condition, compare
from loopwright.ir.arith.index import Index, constant, of_atom
from loopwright.ir.arith.symbolic_bounds import varies
from loopwright.ir.dtypes import is_float
from loopwright.ir.expr import FALSE, TRUE, Binary, Buffer, Expr, Load, Select, Var
from loopwright.ir.operators import const
from loopwright.ir.stmt import Block, For, ForKind, If, Let, PrimFunc, Stmt, Store, While, sequence
from loopwright.ir.visit import conjunction, replace_statements, walk

#: How many partial results one thread folds between two barriers.
RADIX = 16


@attrs.frozen
class _Plan:
    """The loops of `site` from `depth` inward keep one partial result for each iteration of those in `kept`."""

    block: Block
    reduction: Reduction
    targets: list[Load]
    site: Site
    depth: int
    carrying: list[Loop]
    kept: list[Loop]


def split_reductions(func: PrimFunc) -> tuple[PrimFunc, set[Var]]:
    """The new function, and those of its new loops whose iterations are independent by construction."""
    independent: set[Var] = set()
    for identity in [stmt.identity for stmt in walk(func.body.body) if isinstance(stmt, Block)]:
        accesses = collect_accesses(func)
        block = next(block for block in accesses.blocks if block.identity is identity)
        if (plan := _find_plan(func, accesses, block)) is not None:
            outermost = plan.site.loops[plan.depth].stmt
            body = replace_statements(func.body, {outermost: _Splitter(plan, independent).rewrite(outermost)})
            assert isinstance(body, Block)
            func = attrs.evolve(func, body=body)
    return func, independent


def _find_plan(func: PrimFunc, accesses: Accesses, block: Block) -> _Plan | None:
    site = accesses.blocks[block].site
    if not any(is_bound(loop.stmt, "threadIdx") for loop in site.loops) or not (reduction := find_reduction(block)):
        return None
    if any(isinstance(stmt, While) for stmt in site.path):
        return None
    stores = {use.buffer: use for use in accesses.under(block) if use.is_write and not use.in_init}
    buffers = [component.accumulator.buffer for component in reduction.components]
    indices = [index for buffer in buffers for index in stores[buffer].indices]
    spatial = site.loops_in(indices)
    home = max(0 if buffer in func.params else find_home(func, buffer).depth for buffer in buffers)
    folded = [loop for loop in site.loops[home:] if loop not in spatial and loop.extent != 1]
    carrying = [loop for loop in folded if is_bound(loop.stmt, "threadIdx")]

    def can_defer(depth: int) -> bool:
        """Whether the accumulators can wait for their terms until the loop at `depth` has ended."""
        uses, inner = accesses.under(site.loops[depth].stmt), site.variables[depth:]
        return not any(varies(end, inner) for loop in site.loops[depth:] for end in (loop.start, loop.extent)) and all(
            _are_updates_last(accesses, [use for use in uses if use.buffer is buffer], depth) for buffer in buffers
        )

    if not carrying or any(index.has_data for index in indices):
        return None
    if not can_defer(depth := site.loops.index(carrying[0])):
        return None
    while depth > home and _is_only_folded(site.loops[depth - 1], spatial) and can_defer(depth - 1):
        depth -= 1
    if block.init is not None and _may_init_alone(accesses.blocks[block], depth):
        return None
    kept = [x for x in site.loops[depth:] if x in spatial or (is_bound(x.stmt) and x.extent != 1)]
    targets = [Load(buffer, stores[buffer].indices) for buffer in buffers]
    return _Plan(block, reduction, targets, site, depth, carrying, kept)


def _are_updates_last(accesses: Accesses, uses: Sequence[Access], depth: int) -> bool:
    """Whether `uses` of an accumulator are one reduction's, and its init never follows an update of its element."""
    if is_reduction_with_init_first(uses, depth):
        return True
    updates, inits = ([use for use in uses if use.in_init == in_init] for in_init in (False, True))
    if not are_commuting_updates(updates) or any(use.block is not updates[0].block for use in inits):
        return False
    return not any(find_use_after(accesses, update, init, depth) for update in updates for init in inits)


def _may_init_alone(placed: BlockSite, depth: int) -> bool:
    """Whether a loop outside `depth` may be empty and so run the init, which the new block would hide from it."""
    site, spatial = placed.site, placed.site.loops_in(placed.spatial_values)
    return any(
        loop not in spatial and not site.outer_ranges(site.variables[:position]).is_nonnegative(loop.extent - 1)
        for position, loop in enumerate(site.loops[:depth])
    )


def _is_only_folded(loop: Loop, spatial: Sequence[Loop]) -> bool:
    return loop not in spatial and not is_bound(loop.stmt)


@attrs.frozen
class _Partial:
    """A value for each accumulator. Where `flag` is false, no term has been folded into them yet."""

    values: Sequence[Expr]
    flag: Expr


class _Splitter:
    def __init__(self, plan: _Plan, independent: set[Var]) -> None:
        self._plan, self._independent = plan, independent
        site = plan.site
        folded = [loop for loop in site.loops[plan.depth :] if loop in plan.carrying or loop not in plan.kept]
        outer = site.outer_ranges(site.variables[: plan.depth])
        # Where the conditions only bound the folded loops from above, there is a term if there is a first one.
        first = {loop.var: loop.start for loop in folded}
        self._has_terms = [c.substitute(first) for c in site.constraints]
        self._has_terms += [loop.extent - 1 for loop in folded if not outer.is_nonnegative(loop.extent - 1)]
        self._identities = [component.find_identity() for component in plan.reduction.components]
        self._needs_flag = (
            any(identity is None for identity in self._identities)
            or bool(site.guards)
            or not all(_only_falls(constraint, var) for constraint in site.constraints for var in first)
        )
        self._local, self._shared = self._buffers("partial", "local"), self._buffers("threads", "shared")

    def _buffers(self, role: str, scope: str) -> list[Buffer]:
        shape, targets = tuple(loop.extent for loop in self._plan.kept), self._plan.targets
        buffers = [Buffer(f"{target.buffer.name}_{role}", shape, target.dtype, scope) for target in targets]
        return buffers + [Buffer(f"{targets[0].buffer.name}_{role}_flag", shape, "bool", scope)] * self._needs_flag

    def _at(self, buffers: list[Buffer], point: dict[Var, Index]) -> _Partial:
        loads = [Load(buffer, tuple(point.get(x.var, constant(0)) for x in self._plan.kept)) for buffer in buffers]
        return _Partial(loads[:-1], loads[-1]) if self._needs_flag else _Partial(loads, TRUE)

    def rewrite(self, outermost: For) -> Stmt:
        plan = self._plan
        mine = self._at(self._local, {loop.var: of_atom(loop.var) - loop.start for loop in plan.kept})
        terms = [Var("term", component.term.dtype) for component in plan.reduction.components]
        update = self._fold(mine, _Partial(terms, TRUE))
        for var, component in reversed(list(zip(terms, plan.reduction.components, strict=True))):
            update = Let(var, component.term, update)
        stmts = [self._start(), replace_statements(outermost, {plan.block: attrs.evolve(plan.block, body=update)})]
        stmts.append(self._publish())
        for position in range(len(plan.carrying)):
            stmts += self._tree(position)
        stmts.append(self._finish())
        return Block(f"{plan.block.name}_threads", (), (), sequence(stmts), allocations=(*self._local, *self._shared))

    def _point(self, without: Sequence[Loop] = ()) -> dict[Var, Index]:
        """New counters, from 0, for the kept loops. The others stand at 0, where their first thread works alone."""
        return {loop.var: of_atom(attrs.evolve(loop.var)) for loop in self._plan.kept if loop not in without}

    def _over(self, point: dict[Var, Index], body: Stmt, is_independent: bool = True) -> Stmt:
        for loop in reversed(self._plan.kept):
            if loop.var in point:
                (var,) = point[loop.var].variables
                kind = loop.stmt.kind if is_bound(loop.stmt) else ForKind.SERIAL
                body = For(var, loop.extent, body, kind, thread=loop.stmt.thread)
                self._independent.update([var] if is_independent else [])
        return body

    def _start(self) -> Stmt:
        point = self._point()
        pairs = zip(self._identities, self._plan.targets, strict=True)
        values = [const(0, target.dtype) if identity is None else identity for identity, target in pairs]
        return self._over(point, _assign(self._at(self._local, point), _Partial(values, FALSE)))

    def _publish(self) -> Stmt:
        point = self._point()
        return self._over(point, _assign(self._at(self._shared, point), self._at(self._local, point)))

    def _tree(self, position: int) -> list[Stmt]:
        """Fold along one carrying loop, until its first thread holds the result."""
        carrying = self._plan.carrying
        loop, steps = carrying[position], []
        count = loop.extent
        most = min(self._plan.site.ranges.bounds(count)[1], MOST_THREADS)
        while most > 1:
            most = -(-most // RADIX)
            point, step = self._point(carrying[: position + (most == 1)]), Var("step")
            own = point.get(loop.var, constant(0))
            other = own + of_atom(step) * most
            fold = self._fold(self._at(self._shared, point), self._at(self._shared, {**point, loop.var: other}))
            fold = If(conjunction([compare("<", other, count), compare("<", other, loop.extent)]), fold)
            kind = ForKind.SERIAL if count.terms else ForKind.UNROLLED
            gather = For(step, count.ceildiv(most) - 1, fold, kind, constant(1))
            exists = (compare(">", earlier.extent, 0) for earlier in carrying[:position])
            steps.append(self._over(point, guarded(conjunction([compare("<", own, most), *exists]), gather)))
            count = constant(most)
        return steps

    def _finish(self) -> Stmt:
        plan = self._plan
        point = self._point(plan.carrying)
        values = {loop.var: point[loop.var] + loop.start for loop in plan.kept if loop.var in point}
        targets = [
            Load(target.buffer, tuple(index.substitute(values) for index in target.indices))  # type: ignore[attr-defined]
            for target in plan.targets
        ]
        needed = [loop.extent - 1 for loop in plan.carrying] if self._needs_flag else self._has_terms
        condition = conjunction(as_condition(constraint.substitute(values)) for constraint in needed)
        fold = self._fold(_Partial(targets, TRUE), self._at(self._shared, point))
        return self._over(point, guarded(condition, fold), is_independent=False)

    def _fold(self, into: _Partial, source: _Partial) -> Stmt:
        reduction = self._plan.reduction
        combined = reduction.combine(into.values, source.values)
        results = [Var("folded", value.dtype) for value in combined]
        stmt = _assign(into, _Partial(results, TRUE))
        has_choice = self._has_choice(into)
        for var, value, term, identity in zip(results, combined, source.values, self._identities, strict=True):
            is_filled = identity is not None or into.flag is TRUE
            stmt = Let(var, value if is_filled else Select(has_choice, value, term), stmt)
        return guarded(source.flag, stmt)

    def _has_choice(self, partial: _Partial) -> Expr:
        """Whether a partial selection holds a term. A first one with a NaN, where those are skipped, is none."""
        if (cases := self._plan.reduction.selection) is None or not cases.skips_nan:
            return partial.flag
        rows = zip(partial.values, self._identities, strict=True)
        chosen = [value for value, identity in rows if identity is None and is_float(value.dtype)]
        return conjunction([partial.flag, *(Binary("==", value, value, "bool") for value in chosen)])


def _only_falls(constraint: Index, var: Var) -> bool:
    """Whether `constraint` never grows with `var`."""
    return constraint.terms.get(var, 0) <= 0 and not varies(constraint.without(var), {var})


def _assign(places: _Partial, source: _Partial) -> Stmt:
    pairs = zip((*places.values, places.flag), (*source.values, source.flag), strict=True)
    return sequence(Store(place.buffer, place.indices, value) for place, value in pairs if isinstance(place, Load))
