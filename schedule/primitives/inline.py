"""Inlining a producer into its consumers, or a consumer into its producer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import attrs

from loopwright.ir.analysis.block_properties import profile_of
from loopwright.ir.analysis.boxes import find_exact_box
from loopwright.ir.analysis.cover import is_covered
from loopwright.ir.analysis.dependence import distinct
from loopwright.ir.analysis.reductions import find_stored_values
from loopwright.ir.arith.conditions import as_condition, tighten
from loopwright.ir.arith.index import Digit, Index, combine, of_atom, to_index
from loopwright.ir.arith.symbolic_bounds import varies
from loopwright.ir.expr import Buffer, Cast, Expr, Load, Var, find_constant
from loopwright.ir.limits import MAX_INLINED_NODES
from loopwright.ir.maps.inverse import BoundMap
from loopwright.ir.outline.contents import Role
from loopwright.ir.stmt import IterKind, Stmt, sequence
from loopwright.ir.transform.map_accesses import map_accesses
from loopwright.ir.transform.rename import defined_variables
from loopwright.ir.transform.rounding import may_be_product, uses_in, without_needless_rounding
from loopwright.ir.visit import (
    conjunction,
    free_variables,
    loads_in,
    own_expressions,
    substitute,
    substitute_stmt,
    tree_size,
    walk,
    walk_expr,
)
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import DataflowError, StructureError
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.legality.dataflow import Stretch, check_same_values, describe, is_by, scope_child
from loopwright.schedule.legality.instances import runs_each_once, stays_in_domain, uses_its_surroundings
from loopwright.schedule.rewrite.mapping import iterator_axes
from loopwright.schedule.rewrite.scoped_block import ScopedBlock, edit


def _check_elementwise(stage: ScopedBlock) -> None:
    if any(it.kind is IterKind.REDUCE for it in stage.block.iters):
        raise StructureError(f"{stage} is a reduction", "move it with compute_at or reverse_compute_at instead")
    if uses_its_surroundings(stage.placed) or stage.block.allocations:
        raise StructureError(f"{stage} depends on more than its iterators and its inputs", "leave it as it is")


def _find_definition(stage: ScopedBlock) -> tuple[Load, Expr]:
    """The element that a producer writes, and the value that it puts there."""
    _check_elementwise(stage)
    stored = find_stored_values(sequence(stage.block.children))
    if stored is None or len(stored) != 1:
        raise StructureError(f"the body of {stage} is not one store", "move it with compute_at instead")
    ((target, value),) = stored.items()
    buffer, is_own = target.buffer, is_by(stage.block)
    if any(load.buffer is buffer for load in loads_in(value)):
        raise DataflowError(f"{stage} reads {buffer.name}, which it also writes", "leave it as it is")
    if not stage.owns(buffer):
        raise DataflowError(
            f"{stage} writes {buffer.name}, a result of its scope, which must be stored",
            "inline in the other direction",
        )
    if other := next((use for use in stage.accesses.writes(buffer) if not is_own(use)), None):
        raise DataflowError(f"{describe(other)} also writes {buffer.name}", "leave it as it is")
    return target, value


def solve_subscripts(
    stage: ScopedBlock, pattern: Sequence[Expr], needed: set[Var]
) -> Callable[[Sequence[Expr]], dict[Var, Expr]]:
    """A function from an element to the block's iterators at which the subscripts `pattern` name that element."""
    axes = [Var("axis", "int64") for _ in pattern]
    solved: dict[Var, Index] = {}
    iterators = {it.var for it in stage.block.iters}
    equations = [(index, of_atom(axis)) for index, axis in zip(map(to_index, pattern), axes, strict=True)]
    for index, value in equations:
        solved = _solve_alone(index, value, iterators) | solved
    if iterators - solved.keys() and stays_in_domain(stage.placed):
        solved = {it.var: to_index(it.start) for it in stage.block.iters if find_constant(it.extent) == 1} | solved
        solved = _solve_tiles(stage, equations, solved) | solved
        if (needed & iterators) - solved.keys():
            solved = _solve_together(stage, equations) or solved
    if missing := (needed & iterators) - solved.keys():
        cause = (
            f"in {stage}, the subscripts [{', '.join(map(str, pattern))}] do not give the iterator {missing.pop().name}"
        )
        raise StructureError(cause, "move it with compute_at or reverse_compute_at instead")

    def iterators_at(element: Sequence[Expr]) -> dict[Var, Expr]:
        values = {axis: to_index(index) for axis, index in zip(axes, element, strict=True)}
        return {var: index.substitute(values).compact() for var, index in solved.items()}

    return iterators_at


def _solve_alone(index: Index, value: Index, iterators: set[Var]) -> dict[Var, Index]:
    """The one iterator in `index`, if that is linear in it, where `index` equals `value`."""
    for var in iterators.intersection(index.terms):
        if not varies(rest := index.without(var), iterators):
            return {var: (value - rest) // index.terms[var]}
    return {}


def _solve_tiles(stage: ScopedBlock, equations: list[tuple[Index, Index]], known: dict[Var, Index]) -> dict[Var, Index]:
    """The iterators that a subscript joins, as in [i * 4 + j], or that several divide, as in [i // 4, i % 4]."""
    iters = stage.block.iters
    domain = stage.accesses.entry.with_loops((it.var, to_index(it.start), to_index(it.extent)) for it in iters)
    unknown = {it.var for it in iters} - known.keys()
    solved: dict[Var, Index] = {}
    for index, value in equations:
        rest = Index({atom: scale for atom, scale in index.terms.items() if atom in unknown})
        if varies(index - rest, unknown):
            continue
        value -= (index - rest).substitute(known)
        for var, step in sorted(rest.terms.items(), key=lambda term: -term[1]):
            least, most = domain.bounds(rest := rest.without(var))
            if not 0 <= least <= most < step:
                break
            assert isinstance(var, Var)
            solved[var], value = value // step, value % step
    for var in unknown - solved.keys():
        digits = [(i.atom, value) for i, value in equations if isinstance(i.atom, Digit) and i.atom.source.atom is var]
        if domain.simplify(combine((of_atom(digit), digit.divisor) for digit, _ in digits)).atom is var:
            solved[var] = combine((value, digit.divisor) for digit, value in digits)
    return solved


def _solve_together(stage: ScopedBlock, equations: list[tuple[Index, Index]]) -> dict[Var, Index] | None:
    """All iterators at once, where the subscripts join some and divide the sum again, as a reshape does."""
    indices = [index for index, _ in equations]
    bound = BoundMap(iterator_axes(stage.block), indices, stage.accesses.entry)
    if any(x.has_data or not x.variables <= bound.ranges.limits.keys() for x in indices) or bound.inverse is None:
        return None
    solved = {}
    for (var, start, extent), x in zip(bound.axes, bound.invert([value for _, value in equations]), strict=True):
        wrapped = (x - start) % extent + start if extent.is_constant and extent.constant > 0 else x
        solved[var] = min(x, wrapped, key=lambda each: tree_size(each.tree()))
    return solved


def _needs_rounding(value: Expr, buffer: Buffer, readers: Sequence[Stmt]) -> bool:
    """Whether one reader could fuse the stored `value` with a sum while another rounds it."""
    if not may_be_product(value):
        return False
    return sum(count for use, count in uses_in(*readers).items() if isinstance(use, Load) and use.buffer is buffer) > 1


def _inline_into(stmt: Stmt, buffer: Buffer, value_of: Callable[[Load], Expr], rounds: bool) -> Stmt:
    casts: set[Expr] = set()

    @functools.cache  # Equal loads share one value, so a stage that is read twice does not double.
    def once(load: Load) -> Expr:
        value = value_of(load)
        if rounds:
            casts.add(value := Cast(value.dtype, value))
        return value

    new = map_accesses(
        stmt,
        lambda load: once(load) if load.buffer is buffer else load,
        lambda store: store,
        on_block=lambda block: attrs.evolve(block, reads=None),
    )
    nodes = walk_expr(*(expr for node in walk(new) for expr in own_expressions(node)))
    if sum(1 for _ in nodes) > MAX_INLINED_NODES:
        raise StructureError(
            f"the inlined expression would have more than {MAX_INLINED_NODES} nodes", "use compute_at instead"
        )
    return without_needless_rounding(new, casts) if casts else new


def _check_reads_are_produced(stage: ScopedBlock, buffer: Buffer, stretch: Stretch) -> None:
    for read in distinct(read for read in stage.accesses.reads(buffer) if not read.is_under(stage.block)):
        if not is_covered(stage.accesses, read):
            cause = f"{describe(read)} may read elements of {buffer.name} that {stage} has not written"
            raise DataflowError(cause, "move the block with compute_at instead")
        if conflict := stretch.find_later_write(read):
            raise DataflowError(f"{buffer.name} changes after it is read: {conflict} later", "leave it as it is")


def inline_producer(stage: ScopedBlock) -> None:
    target, value = _find_definition(stage)
    buffer, state = target.buffer, stage.state
    iterators_at = solve_subscripts(stage, target.indices, free_variables(value))
    reads = [read for read in stage.accesses.reads(buffer) if not read.is_under(stage.block)]
    consumers = [block for block in dict.fromkeys(map(scope_child, reads)) if block is not None]
    if stray := next((read for read in reads if scope_child(read) is None), None):
        raise StructureError(f"{describe(stray)} reads {buffer.name}", "put that statement in a block")
    before = Stretch.of_producer(stage.accesses, stage.site, [read.site for read in reads], reads)
    if state.enable_check:
        _check_reads_are_produced(stage, buffer, before)

    def inline(load: Load) -> Expr:
        return substitute(value, iterators_at(load.indices))

    rounds = _needs_rounding(value, buffer, consumers)
    changes = [(stage.accesses.site_of(each).path, _inline_into(each, buffer, inline, rounds)) for each in consumers]
    stage.commit(edit(stage.root.body, [*changes, (stage.site.path, None)]), release=[buffer])
    if state.enable_check:
        tests = [is_by(block) for block in (stage.block, *consumers)]
        inputs = dict.fromkeys(load.buffer for load in loads_in(value))
        after = before.after(state.accesses(stage.scope))
        check_same_values(
            before, after, inputs, lambda use: any(test(use) for test in tests), "leave the block as it is"
        )


@primitive("ComputeInline", inputs=("block",))
def compute_inline(sch: ScheduleCore, block: BlockRV | str) -> None:
    """Replace every load of what `block` writes by the value that it stores. The block and its buffer disappear.

    Before:                        After sch.compute_inline("t"):
        for i in range(6):             for j in range(6):
            t[i] = 2 * x[i]                y[j] = 2 * x[j] + 1
        for j in range(6):
            y[j] = t[j] + 1
    """
    inline_producer(ScopedBlock(sch.state, sch.block_sref(block)))


@primitive("ReverseComputeInline", inputs=("block",))
def reverse_compute_inline(sch: ScheduleCore, block: BlockRV | str) -> None:
    """Fold `block` into its only producer, which keeps its name and loops, and now writes what `block` wrote.

    Before:                        After sch.reverse_compute_inline("y"):
        for i in range(6):             for i in range(6):
            t[i] = 2 * x[i]                y[i] = 2 * x[i] + 1
        for j in range(6):
            y[j] = t[j] + 1
    """
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    _check_elementwise(stage)
    producer, pattern = _find_only_producer(stage)
    target, value = _find_definition(producer)
    before = Stretch.between(stage.accesses, (producer.site, stage.site))
    iterators = solve_subscripts(stage, pattern.indices, {it.var for it in stage.block.iters})(target.indices)
    predicate = _merged_predicate(stage, producer, iterators, pattern, target)
    body = substitute_stmt(sequence(stage.block.children), iterators)
    body = _inline_into(body, target.buffer, lambda _: value, _needs_rounding(value, target.buffer, [body]))
    merged = attrs.evolve(producer.block, init=None, body=body, predicate=predicate, reads=None, writes=None)
    stage.commit(
        edit(stage.root.body, [(producer.site.path, merged), (stage.site.path, None)]), release=[target.buffer]
    )
    if sch.state.enable_check:
        _check_reads_are_produced(producer, target.buffer, before)
        _check_merged(stage, producer, before)


def _find_only_producer(stage: ScopedBlock) -> tuple[ScopedBlock, Load]:
    """The last block whose output only this one reads, and the one element of it that an instance loads."""
    is_own = is_by(stage.block)
    loads = [load for stmt in walk(sequence(stage.block.children)) for load in loads_in(*own_expressions(stmt))]
    written = [(Role.WRITES, load.buffer) for load in loads]
    for block in reversed(stage.state.get_block_scope(stage.scope).blocks_marked(written)):
        outputs = profile_of(block, stage.accesses.entry).outputs if block is not stage.block else []
        if patterns := {load.buffer: load for load in loads if load.buffer in outputs}:
            buffer, pattern = patterns.popitem()
            if other := next(
                (use for use in stage.accesses.reads(buffer) if not is_own(use) and not use.is_under(block)), None
            ):
                raise DataflowError(
                    f"{describe(other)} also reads {buffer.name}", "use compute_inline on the producer instead"
                )
            if len({tuple(map(to_index, load.indices)) for load in loads if load.buffer is buffer}) > 1:
                raise StructureError(
                    f"{stage} reads several elements of {buffer.name}", "use compute_inline on the producer instead"
                )
            return ScopedBlock(stage.state, stage.sref_of(block)), pattern
    raise StructureError(f"{stage} has no producer", "choose a block that reads another's output")


def _merged_predicate(
    stage: ScopedBlock, producer: ScopedBlock, iterators: dict[Var, Expr], pattern: Load, target: Load
) -> Expr:
    """The producer's predicate, and that the element it makes is one that an instance of the consumer loads."""
    box = None if stage.site.guards else find_exact_box(stage.site, stage.placed.values, ())
    if box is None:
        raise StructureError(f"the instances of {stage} do not form a box", "inline it before reshaping its loops")
    if free_variables(*pattern.indices) & {var for stmt in walk(stage.block.body) for var in defined_variables(stmt)}:
        raise StructureError(f"{stage} reads several elements of {target.buffer.name}", "use compute_inline instead")
    point = {var: to_index(value) for var, value in iterators.items()}
    constraints = box.constraints_on([point[it.var] for it in stage.block.iters])
    for loaded, stored in zip(pattern.indices, target.indices, strict=True):
        gap = to_index(loaded).substitute(point) - to_index(stored)
        constraints += [gap, -gap]
    bindings = {it.var: to_index(b) for it, b in zip(producer.block.iters, producer.block.bindings, strict=True)}
    constraints = [tighten(constraint.substitute(bindings)) for constraint in constraints]
    if any(constraint.has_data for constraint in constraints):
        raise StructureError(f"the subscripts of {target.buffer.name} come from data", "leave the blocks as they are")
    if any(isinstance(atom := to_index(x).atom, Digit) and len(atom.source.terms) > 1 for x in pattern.indices):
        constraints = list(map(producer.site.ranges.simplify, constraints))  # A reshape and its inverse cancel.
    needed = [constraint for constraint in constraints if not producer.site.ranges.is_nonnegative(constraint)]
    return conjunction([producer.block.predicate, *map(as_condition, needed)])


def _check_merged(stage: ScopedBlock, producer: ScopedBlock, before: Stretch) -> None:
    entry, way_out = stage.accesses.entry, "leave the blocks as they are"
    consumer, merged = profile_of(stage.block, entry), ScopedBlock(stage.state, producer.sref)
    produced = profile_of(producer.block, entry)
    unguarded = attrs.evolve(stage.accesses.reads(produced.outputs[0])[0], site=stage.site)
    if not is_covered(stage.accesses, unguarded):
        raise DataflowError(f"{stage} has instances that read nothing from {producer}, and they would be lost", way_out)
    if not (
        consumer.is_independent
        and produced.is_independent
        and stays_in_domain(stage.placed)
        and stays_in_domain(producer.placed)
    ):
        raise DataflowError(f"the instances of {stage} or of {producer} depend on each other", way_out)
    if not consumer.is_repeatable and not (runs_each_once(stage.placed) and runs_each_once(producer.placed)):
        raise DataflowError(
            f"{stage} updates its output in place, and some instances would run a different number of times", way_out
        )
    is_consumer, is_producer = is_by(stage.block), is_by(producer.block)
    for buffer in consumer.outputs:
        if not all(map(is_consumer, before.uses(buffer, True))):
            raise DataflowError(f"{stage} would overtake another use of {buffer.name}", way_out)
    after = before.after(merged.accesses)
    inputs = [buffer for buffer in consumer.inputs if buffer not in produced.outputs]
    inputs += [buffer for buffer in consumer.outputs if buffer in produced.inputs]
    check_same_values(before, after, inputs, lambda use: is_consumer(use) or is_producer(use), way_out)
    check_same_values(
        before, after, consumer.outputs, lambda use: not is_consumer(use) and not is_producer(use), way_out
    )
    if not runs_each_once(producer.placed):
        check_same_values(before, after, produced.inputs, is_producer, way_out)
