"""Turning a reduction loop into a spatial one, through a buffer of partial results."""

from __future__ import annotations

import math

import attrs

from loopwright.ir.analysis.block_properties import profile_of
from loopwright.ir.analysis.declared_regions import block_reads
from loopwright.ir.analysis.iterations.init_site import find_init_site
from loopwright.ir.analysis.reductions import IDEMPOTENT, Component, Reduction, find_reduction, find_stored_values
from loopwright.ir.arith.conditions import split_condition
from loopwright.ir.arith.index import constant, extreme, of_atom, to_index
from loopwright.ir.expr import TRUE, Binary, Buffer, Const, Expr, Load, Select, Var, find_constant
from loopwright.ir.stmt import Block, BlockIter, For, IterKind, Region, Seq, Store, sequence
from loopwright.ir.transform.rename import fresh_copy
from loopwright.ir.visit import (
    conjunction,
    conjuncts,
    free_variables,
    loads_in,
    own_expressions,
    substitute,
    substitute_index,
    substitute_stmt,
    walk_expr,
)
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import DataflowError, StructureError
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.legality.instances import runs_each_once, stays_in_domain, uses_its_surroundings
from loopwright.schedule.rewrite.accumulators import (
    Privatizing,
    find_private_loops,
    needs_private_copies,
    partial_element,
    store_all,
)
from loopwright.schedule.rewrite.copies import find_block
from loopwright.schedule.rewrite.mapping import as_block, relist
from loopwright.schedule.rewrite.rebinding import nest
from loopwright.schedule.rewrite.scoped_block import ScopedBlock, edit, path_to
from loopwright.schedule.rewrite.selections import OrderedSelection, find_ordered_selection
from loopwright.schedule.state.scope import child_blocks
from loopwright.schedule.state.sref import make_sref

#: An iterator and its binding.
Row = tuple[BlockIter, Expr]


@primitive("RFactor", inputs=("loop",), attrs=("factor_axis", "legacy"))
def rfactor(sch: ScheduleCore, loop: LoopRV, factor_axis: int, *, legacy: bool = False) -> BlockRV:
    """Keep one partial result for each iteration of the reduction loop `loop`, and return the block that makes them.

    They go to `<buffer>.rf`, whose new axis is at `factor_axis`. In the new block, `<block>_rf`, the loop is spatial.
    The old block then combines the partial results. The update must allow its terms in any order. A selection
    that does not, such as an argmax in which the first of equal terms wins, may be factored over its outermost
    reduction loop.

    The new block's iterators are the loop's, then the old ones in their order. One that uses the loop gives way to
    one for each of its other loops. With `legacy`, the spatial ones come first, then one for each reduction loop.

    A histogram such as `H[P[i]] += w`, an update under an `if`, an in-place one such as `x[i] -= L[i, j] * x[j]`, and
    a reduction over a triangle keep their loops. The block `<block>_rf_init` clears the partial results before them,
    and any init becomes the block `<block>_init`. Factoring `<block>_rf` again gives each thread several sets of bins.

    Before:                        After sch.rfactor(k, 0):
        for j, k in T.grid(8, 4):      for j, k in T.grid(8, 4):
            y[0] += x[j, k]                y_rf[k, 0] += x[j, k]
                                       for k in range(4):
                                           y[0] += y_rf[k, 0]
    """
    sref = sch.loop_sref(loop)
    target = sch.state.stmt(sref)
    blocks = child_blocks(target)
    if len(blocks) != 1:
        raise StructureError(
            f"loop {target.var.name} holds {len(blocks)} blocks", "choose one with the reduction alone, or privatize"
        )
    stage = ScopedBlock(sch.state, make_sref(sref.function, blocks[0]))
    if needs_private_copies(stage, target):
        sch.record_argument("legacy", False)
        privatizing = Privatizing(stage, target, factor_axis, find_private_loops(stage, target))
        return sch.new_block(stage.sref_of(privatizing.apply()))
    factoring = _Factoring(stage, target, factor_axis)
    top = factoring.find_outermost_loop()
    loops = [x.stmt for x in stage.site.loops[stage.site.depth_of(top) :]]
    rows = sch.choose_legacy(legacy, factoring.rows_by_loop, factoring.rows_in_order())
    block = factoring.partial_block(rows)
    reads = sch.choose_legacy(legacy, lambda: None, factoring.find_listed_reads(block))
    partial = fresh_copy(nest(loops, attrs.evolve(block, reads=reads)))
    inner = loops[loops.index(factoring.reducing[0]) :]
    folding = nest([x for x in inner if x not in factoring.others], factoring.folding_block())
    rest = edit(top, [(path_to(stage.site, inner[0]), folding)])
    stage.commit(edit(stage.root.body, [(path_to(stage.site, top), sequence([partial, rest]))]), factoring.buffers)
    return sch.new_block(stage.sref_of(find_block(partial)))


def _is_alike(a: BlockIter, b: BlockIter | None) -> bool:
    return b is not None and len({(it.var.name, it.var.dtype, it.start, it.extent) for it in (a, b)}) == 1


class _Factoring:
    """The two blocks that replace a reduction. `reducing` are its reduction loops, `others` all but `loop`."""

    def __init__(self, stage: ScopedBlock, loop: For, axis: int) -> None:
        self.stage, self.loop, self.block = stage, loop, stage.block
        rows = list(zip(self.block.iters, self.block.bindings, strict=True))
        self.spatial = [(it, binding) for it, binding in rows if it.kind is not IterKind.REDUCE]
        self.reduce = [(it, binding) for it, binding in rows if it.kind is IterKind.REDUCE]
        used = free_variables(*(binding for _, binding in self.reduce))
        if self.reduce and find_constant(loop.extent) == 1 and loop.var not in free_variables(*self.block.bindings):
            used = {*used, loop.var}
        self.reducing = [x.stmt for x in stage.site.loops if x.var in used]
        self.others = [x for x in self.reducing if x is not loop]
        self._check_loops()
        self.ordered = None if find_reduction(self.block) else find_ordered_selection(self.block)
        self.reduction = self._check_reduction()
        self.lane = BlockIter(Var(f"v{loop.var.name}", loop.var.dtype), loop.extent, IterKind.SPATIAL, loop.start)
        self.inner = {
            x.var: BlockIter(Var(f"v{x.var.name}", x.var.dtype), x.extent, IterKind.REDUCE, x.start)
            for x in self.others
        }
        self.partials = [self._partial_element(component.accumulator, axis) for component in self.reduction.components]
        self.buffers = [partial.buffer for partial in self.partials]
        self.neutrals = [self._neutral(component) for component in self.reduction.components]
        self.partial_predicate, self.folding_predicate, self.term_guard = self._divide_predicate()
        #: Where a NaN restarts a selection, whether each chunk holds one.
        self.saw_nan = None if self.ordered is None else self._prepare_chunks(self.ordered)

    def _check_loops(self) -> None:
        stage, name = self.stage, self.loop.var.name
        if self.loop not in self.reducing:
            raise StructureError(f"loop {name} is not a reduction loop of {stage}", "choose one that is")
        spatial = free_variables(*(binding for _, binding in self.spatial))
        if mixed := [x for x in self.reducing if x.var in spatial]:
            raise StructureError(
                f"loop {mixed[0].var.name} is both a spatial and a reduction loop", "rfactor before fusing it"
            )
        between = stage.site.path[stage.site.path.index(self.reducing[0]) : -1]
        if not all(isinstance(stmt, For) for stmt in between):
            raise StructureError(
                f"the reduction loops of {stage} hold other statements", "rfactor before placing blocks there"
            )
        bounds = [end for x in stage.site.loops for end in own_expressions(x.stmt)]
        own = [end for x in self.reducing for end in own_expressions(x)]
        is_triangle = not free_variables(*own).isdisjoint(stage.site.variables)
        if is_triangle or loads_in(*bounds) or free_variables(*bounds) & {x.var for x in self.reducing}:
            raise StructureError(
                f"the reduction loops of {stage} do not form a rectangle", "leave the reduction as it is"
            )

    def _check_reduction(self) -> Reduction:
        stage, way_out = self.stage, "leave the reduction as it is"
        if (reduction := self.ordered.reduction if self.ordered else find_reduction(self.block)) is None:
            cause = f"the update of {stage} is not one whose terms may be folded in any order"
            raise DataflowError(
                cause, "write it as a sum, product, min, max, bitwise fold, or a selection that breaks ties by index"
            )
        if uses_its_surroundings(stage.placed) or self.block.allocations:
            raise StructureError(f"{stage} depends on more than its iterators and its inputs", way_out)
        if free_variables(*(x.accumulator for x in reduction.components)) & {it.var for it, _ in self.reduce}:
            raise StructureError(f"the accumulators of {stage} move with its reduction loops", way_out)
        if not stage.state.enable_check:
            return reduction
        if not (profile_of(self.block, stage.accesses.entry).is_independent and stays_in_domain(stage.placed)):
            raise DataflowError(
                f"instances of {stage} at different spatial points may update the same element", way_out
            )
        if self.block.init is not None and stage.placed.reduce_loops and not find_init_site(stage.placed).pinned:
            raise DataflowError(
                f"the init of {stage} does not run just in the first iteration of its reduction loops", way_out
            )
        return reduction

    def _prepare_chunks(self, selection: OrderedSelection) -> Load | None:
        outer = self.reducing[: self.reducing.index(self.loop)]
        if long := next((x for x in outer if find_constant(x.extent) != 1), None):
            cause = f"the result of {self.stage} depends on the order of its terms, which this would change"
            raise DataflowError(cause, f"rfactor loop {long.var.name}, or break ties by index")
        if not all(isinstance(x, Const) and not math.isnan(x.value) for x in self.neutrals):
            raise DataflowError(f"the selection in {self.stage} does not start from numbers", "give it a constant init")
        if (key := selection.restarting) is None:
            return None
        if not self._has_first_terms():
            cause = f"a NaN restarts the selection in {self.stage}, and a partial result may have no term to start from"
            raise DataflowError(cause, "let it take a term only if that is strictly better")
        self.neutrals[key] = Const(math.nan, self.partials[key].dtype)
        like = self.partials[key].buffer
        self.buffers.append(Buffer(f"{like.name}_nan", like.shape, "bool", like.scope))
        return Load(self.buffers[-1], self.partials[key].indices)

    def find_outermost_loop(self) -> For:
        """The outermost loop before which all partial results can be computed."""
        stage = self.stage
        profile = profile_of(self.block, stage.accesses.entry)
        for depth in range(stage.site.depth_of(self.reducing[0]) + 1):
            loop = stage.site.loops[depth].stmt
            between = stage.site.path[stage.site.path.index(loop) : -1]
            is_fed = any(use.is_write and use.buffer in profile.inputs for use in stage.accesses.under(loop))
            if (
                not is_fed
                and all(isinstance(stmt, (For, Seq)) for stmt in between)
                and runs_each_once(stage.placed, depth)
            ):
                return loop
        raise DataflowError(f"{stage} folds some terms more than once", "leave the reduction as it is")

    def _partial_element(self, accumulator: Load, axis: int) -> Load:
        extent = self.stage.accesses.entry.simplify(extreme("max", to_index(self.loop.extent), constant(0))).compact()
        lane = (of_atom(self.lane.var) - to_index(self.loop.start)).compact()
        return partial_element(accumulator, axis, lane, extent)

    def _neutral(self, component: Component) -> Expr:
        """A value that changes no result when it is folded in: the init's own where that will do, else the identity."""
        stored = self.block.init and find_stored_values(self.block.init)
        given = stored.get(component.accumulator) if stored else None
        identity = component.find_identity()
        is_constant = isinstance(given, Const) and identity is not None
        if given is not None and is_constant and given.value == identity.value:  # type: ignore[attr-defined, union-attr]
            return given
        is_sure = given is not None and not free_variables(given) and self._init_always_runs()
        if given is not None and is_sure and component.op in IDEMPOTENT and not loads_in(given):
            return given
        if identity is None:
            cause = f"the selection in {self.stage} has no constant init to start each partial result from"
            raise DataflowError(cause, "rfactor before decompose_reduction")
        return identity

    def _init_always_runs(self) -> bool:
        """Whether a spatial point that gets any term also gets the init."""
        site, first = self.stage.site, {x.var: to_index(x.start) for x in self.reducing}
        return not site.guards and all(site.ranges.is_nonnegative(c.substitute(first)) for c in site.constraints)

    def _ragged_conditions(self) -> tuple[list[Expr], list[Expr]]:
        """The conditions on the reduction loops, and the same for the first term of a partial result."""
        ragged = [c for c in conjuncts(self.block.predicate) if free_variables(c) & {x.var for x in self.reducing}]
        return ragged, [substitute(c, {x.var: x.start for x in self.others}) for c in ragged]

    def _has_first_terms(self) -> bool:
        """Whether a partial result exists just if its first term does: no later term can exist without that."""
        site, (ragged, firsts) = self.stage.site, self._ragged_conditions()
        is_monotone = all(site.ranges.decide(first) for first in firsts) and not split_condition(conjunction(ragged))[1]
        return is_monotone and all(site.entry.is_nonnegative(to_index(x.extent) - 1) for x in self.others)

    def _divide_predicate(self) -> tuple[Expr, Expr, Expr]:
        """The predicates of the two blocks, and a guard on the terms for what no predicate can express."""
        site, reducing = self.stage.site, {x.var for x in self.reducing}
        ragged, firsts = self._ragged_conditions()
        plain = [c for c in conjuncts(self.block.predicate) if c not in ragged]
        if self._has_first_terms():
            lanes = site.outer_ranges([var for var in site.variables if var not in {x.var for x in self.others}])
            return self.block.predicate, conjunction([*plain, *map(lanes.simplify_condition, firsts)]), TRUE
        guard = conjunction(ragged)
        at_first = substitute(guard, {x.var: x.start for x in self.reducing})
        if free_variables(guard) & (set(site.variables) - reducing) or not site.loop_ranges.decide(at_first):
            cause = f"the predicate of {self.stage} may leave a partial result without its init"
            raise DataflowError(cause, "rfactor before the step that added the predicate")
        return conjunction(plain), conjunction(plain), guard

    def rows_by_loop(self) -> list[Row]:
        return [*self.spatial, *((it, var) for var, it in self.inner.items())]

    def rows_in_order(self) -> list[Row]:
        """The iterators that follow the factored one in the new block, as TVM orders them."""
        divided = {self.loop.var, *free_variables(self.term_guard)}
        for it, binding in self.reduce * (len(self.reduce) + 1):
            if (used := free_variables(binding)) & divided or not self._starts_with_its_loops(it, binding):
                divided |= used & self.inner.keys()
        rows: dict[BlockIter, Expr] = {}
        for it, binding in zip(self.block.iters, self.block.bindings, strict=True):
            if it.kind is IterKind.REDUCE and not self._stays(it, binding, divided):
                loops = (node for node in walk_expr(to_index(binding).tree()) if isinstance(node, Var))
                rows |= {self.inner[var]: var for var in loops if var in self.inner}
            elif isinstance(binding, Var) and _is_alike(it, self.inner.get(binding)):
                rows[self.inner[binding]] = binding
            else:
                rows[it] = binding
        bound = free_variables(*rows.values())
        return [*rows.items(), *((it, var) for var, it in self.inner.items() if var not in bound)]

    def _stays(self, it: BlockIter, binding: Expr, divided: set[Var]) -> bool:
        return divided.isdisjoint(free_variables(binding)) and self._starts_with_its_loops(it, binding)

    def _starts_with_its_loops(self, it: BlockIter, binding: Expr) -> bool:
        """Whether the new block's init runs for the old iterator just where it would for one on each of its loops."""
        entry, index = self.stage.accesses.entry, to_index(binding)
        loops = [x for x in self.others if x.var in index.variables]
        if entry.simplify(index.substitute({x.var: to_index(x.start) for x in loops})) != to_index(it.start):
            return False
        extents = [to_index(it.extent), *(to_index(x.extent) for x in loops)]
        return extents[1:] == extents[:1] or all(entry.is_nonnegative(extent - 1) for extent in extents)

    def find_listed_reads(self, partial: Block) -> tuple[Region, ...] | None:
        """The new block's reads, where the old one's list numbers them otherwise than their order of use does."""
        if self.block.declared_reads is None or self.block.init is None:
            return None
        successors = {region.buffer: [region.buffer] for region in self.block.declared_reads}
        successors |= {
            x.accumulator.buffer: [p.buffer] for x, p in zip(self.reduction.components, self.partials, strict=True)
        }
        listed = block_reads(as_block(relist(attrs.evolve(partial, reads=self.block.declared_reads), successors)))
        return None if [r.buffer for r in listed] == [r.buffer for r in block_reads(partial)] else tuple(listed)

    def partial_block(self, rows: list[Row]) -> Block:
        loops = {self.loop.var: self.lane.var, **{var: it.var for var, it in self.inner.items()}}
        kept = {it for it, _ in rows}
        values = {it.var: substitute_index(binding, loops) for it, binding in self.reduce if it not in kept}
        terms = [substitute(component.term, values) for component in self.reduction.components]
        if self.term_guard != TRUE:
            guard = substitute(self.term_guard, loops)
            terms = [
                Select(guard, term, neutral, lazy=True) for term, neutral in zip(terms, self.neutrals, strict=True)
            ]
        targets, results, starts = self.partials[:], self.reduction.combine(self.partials, terms), self.neutrals[:]
        if self.saw_nan and self.ordered and (key := self.ordered.restarting) is not None:
            targets.append(self.saw_nan)
            results.append(Binary("or", self.saw_nan, Binary("!=", terms[key], terms[key], "bool"), "bool"))
            starts.append(Const(False, "bool"))
        return Block(
            f"{self.block.name}_rf",
            (self.lane, *(it for it, _ in rows)),
            (self.loop.var, *(binding for _, binding in rows)),
            store_all(targets, results),
            self.partial_predicate,
            sequence(Store(p.buffer, p.indices, neutral) for p, neutral in zip(targets, starts, strict=True)),
            annotations=self.block.annotations,
        )

    def folding_block(self) -> Block:
        targets = [component.accumulator for component in self.reduction.components]
        at_start = {it.var: it.start for it, _ in self.reduce}
        results = self.reduction.combine(targets, self.partials)
        if self.saw_nan:
            results = [Select(self.saw_nan, p, result) for p, result in zip(self.partials, results, strict=True)]
        block = attrs.evolve(
            self.block,
            iters=(attrs.evolve(self.lane, kind=IterKind.REDUCE), *(it for it, _ in self.spatial)),
            bindings=(self.loop.var, *(binding for _, binding in self.spatial)),
            body=store_all(targets, results),
            predicate=self.folding_predicate,
            init=self.block.init and substitute_stmt(self.block.init, at_start),
            reads=None,
            writes=None,
        )
        # Traces number a tuple's partial results in the order of its stores, whichever the selection looks at first.
        position = {buffer: number for number, buffer in enumerate(self.buffers)}
        return attrs.evolve(block, reads=tuple(sorted(block_reads(block), key=lambda r: position.get(r.buffer, -1))))
