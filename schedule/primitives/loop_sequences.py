"""Cutting a loop into consecutive ones, merging consecutive loops into one, and adding a loop of one iteration."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs

from loopwright.ir.analysis.accesses import Accesses, group_by_buffer
from loopwright.ir.analysis.dependence import Conflict, distinct, find_use_after
from loopwright.ir.analysis.iterations.sites import Site, shared_depth
from loopwright.ir.arith.index import Index, constant, extreme, of_atom, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.expr import Buffer, Expr, Var
from loopwright.ir.outline.contents import marks_of
from loopwright.ir.outline.sequences import statement_at
from loopwright.ir.stmt import Block, For, Seq, Stmt, sequence, statements
from loopwright.ir.transform.rename import fresh_copy, substitute_with_shapes
from loopwright.ir.visit import rewrite_stmt, substitute_index, walk
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import BadArgumentError, CarriedDependenceError, StructureError
from loopwright.schedule.handles import BlockRV, IntLike, LoopRV
from loopwright.schedule.legality.concurrency import check_changed_loops
from loopwright.schedule.primitives.loops import check_nesting, check_plain, height
from loopwright.schedule.rewrite.rebinding import Rebinding, nest, new_loop, ranges_inside
from loopwright.schedule.rewrite.scoped_block import child_position, edit, path_to
from loopwright.schedule.rewrite.wrapping import blocks_in, check_inits_survive
from loopwright.schedule.state.sref import SRef, make_sref
from loopwright.schedule.state.state import ScheduleState

#: Each piece of a partition is a copy of the loop's body.
MAX_PIECES = 64


def locate_loop(state: ScheduleState, sref: SRef[For]) -> tuple[SRef[Block], Accesses, Site]:
    """The scope of a loop, the accesses in that, and the site of the loop's body."""
    scope = state.scope_root(sref)
    assert scope is not None
    accesses = state.accesses(scope)
    if state.stmt(sref) not in accesses.loops:
        raise StructureError(
            f"loop {sref.name} is part of an init", f'call decompose_reduction on "{scope.name}" first'
        )
    return scope, accesses, accesses.loops[state.stmt(sref)]


@primitive("AddUnitLoop", inputs=("block_or_loop",))
def add_unit_loop(sch: ScheduleCore, block_or_loop: BlockRV | LoopRV | str) -> LoopRV:
    """Put a loop `u` of one iteration directly around a block or a loop, and return it.

    Before:                        After sch.add_unit_loop("y"):
        y[0] = x[0]                    for u in range(1):
                                           y[0] = x[0]
    """
    state, sref = sch.state, sch.any_sref(block_or_loop)
    if state.parent(sref) is None:
        raise StructureError("no loop can stand around the root block", "pass a block or a loop inside it")
    target = state.stmt(sref)
    check_nesting(sum(1 for _ in state.ancestors(sref)) + 1 + height(target))
    loop = new_loop("u", constant(1))
    state.wrap(sref, loop)
    return sch.new_loop(make_sref(sref.function, loop))


@primitive("LoopPartition", inputs=("loop", "*factors"), attrs=("preserve_unit_iters", "legacy"))
def loop_partition(
    sch: ScheduleCore,
    loop: LoopRV,
    factors: Sequence[IntLike | None],
    preserve_unit_iters: bool = True,
    *,
    legacy: bool = False,
) -> list[LoopRV]:
    """Cut `loop` into consecutive serial loops of the lengths `factors`, and one more for the rest.

    One factor may be None, and then takes the rest itself. For loop `i` around block `B`, the piece `i0` holds the
    block `B_i0` and stands in a block `B_i0_partition`. All pieces stand in a block `B_i_common`. Blocks inside `B`
    get the suffix too, unless `legacy` is set.

    Before:                        After sch.loop_partition(i, [4]):
        for i in range(10):            for i0 in range(4):
            y[i] = x[i]                    y[i0] = x[i0]
                                       for i1 in range(4, 10):
                                           y[i1] = x[i1]
    """
    state, sref = sch.state, sch.loop_sref(loop)
    old, outer, before = state.stmt(sref), state.loops_around(sref), state.function(sref)
    _, accesses, _ = locate_loop(state, sref)
    check_plain(old)
    check_nesting(sum(1 for _ in state.ancestors(sref)) + 2 + height(old))
    check_inits_survive(accesses, old, [*outer, old])
    cuts = _find_cuts(old, [sch.int_value(factor) for factor in factors], ranges_inside(accesses.entry, outer))
    name, owner = old.var.name[:200], next((block.name[:200] for block in blocks_in(old)), "loop")
    pieces, wrappers = [], []
    for number, (first, end) in enumerate(itertools.pairwise(cuts)):
        piece = new_loop(f"{name}{number}", end - first, old.var.dtype)
        piece = attrs.evolve(piece, start=(to_index(old.start) + first).compact())
        rebinding = Rebinding({old.var: piece.var}, accesses.entry, not preserve_unit_iters)
        body = rebinding.apply(fresh_copy(old.body), (*outer, piece))
        pieces.append(piece.with_body(_with_suffix(sch, body, piece.var.name, legacy)))
        wrappers.append(Block(f"{owner}_{piece.var.name}_partition", (), (), pieces[-1]))
    state.replace(sref, Block(f"{owner}_{name}_common", (), (), sequence(wrappers)))
    check_changed_loops(state, sref.function, before)
    return [sch.new_loop(make_sref(sref.function, piece)) for piece in pieces]


def _with_suffix(sch: ScheduleCore, body: Stmt, suffix: str, legacy: bool) -> Stmt:
    nested = {stmt.identity for stmt in walk(body) if isinstance(stmt, Block)}
    chosen = sch.choose_legacy(legacy, lambda: {block.identity for block in blocks_in(body)}, nested)

    def rename(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Block) and stmt.identity in chosen:
            return attrs.evolve(stmt, name=f"{stmt.name}_{suffix}")
        return stmt

    return rewrite_stmt(body, rename)


def _find_cuts(loop: For, factors: list[int | None], ranges: Ranges) -> list[Index]:
    """How far into the loop each piece begins, and where the last ends. A piece of a symbolic loop may be cut short."""
    known, extent = [factor for factor in factors if factor is not None], to_index(loop.extent)
    if not known or len(known) < len(factors) - 1 or len(known) >= MAX_PIECES or min(known) < 1:
        way_out = f"give 1 to {MAX_PIECES - 1} positive lengths, and at most one None"
        raise BadArgumentError(f"the factors are {factors[:MAX_PIECES]}", way_out)
    if ranges.is_nonnegative(sum(known) - extent) or sum(known) >= 2**31:
        cause = (
            f"the factors add up to {sum(known)}, which leaves nothing of loop {loop.var.name} of extent {loop.extent}"
        )
        raise BadArgumentError(cause, "leave the last length out")
    gap = factors.index(None) if None in factors else len(factors)
    heads = [constant(sum(known[:number])) for number in range(gap + 1)]
    tails = [extent - sum(known[number:]) for number in range(gap, len(known) + 1)]
    cuts = heads[:1] + [ranges.simplify(extreme("min", head, extent)) for head in heads[1:]]
    cuts += [ranges.simplify(extreme("max", tail, cuts[-1])) for tail in tails[:-1]]
    return [*cuts, extent]


@primitive("Merge", inputs=("*loops",))
def merge(sch: ScheduleCore, *loops: LoopRV) -> LoopRV:
    """Make one serial loop, `<first>_m`, of `loops` that have the same extent, and return it.

    It runs their bodies in the order given, and stands where the last given stood. The loops around them are merged
    too, up to the one that they share. Refused if that swaps two accesses to one element, of which one is a store.

    Before:                        After sch.merge(i, j):
        for i in range(6):             for i_m in range(6):
            t[i] = 2 * x[i]                t[i_m] = 2 * x[i_m]
        for j in range(6):                 y[i_m] = t[i_m] + 1
            y[j] = t[j] + 1
    """
    state, srefs = sch.state, [sch.loop_sref(loop) for loop in loops]
    if len(set(srefs)) < max(len(srefs), 2):
        raise BadArgumentError("there are fewer than two loops, or one is named twice", "pass different loops")
    scopes, all_accesses, sites = zip(*(locate_loop(state, sref) for sref in srefs), strict=True)
    if len(set(scopes)) > 1:
        raise StructureError("the loops are not directly in the same block", "pass loops of one scope")
    root, accesses, before = state.stmt(scopes[0]), all_accesses[0], state.function(scopes[0])
    depth = min(shared_depth(sites[0], site) for site in sites)
    chains, siblings = _find_chains(sites, depth, root)
    merged, bodies = _merge_chains(
        chains, ranges_inside(accesses.entry, [loop.stmt for loop in sites[0].loops[:depth]])
    )
    changes: list[tuple[Sequence[Stmt], Stmt | None]] = [
        (path_to(site, chain[0]), None) for site, chain in zip(sites, chains, strict=True)
    ]
    changes[-1] = (changes[-1][0], nest(merged, sequence(bodies)))
    state.replace(scopes[0], attrs.evolve(root, body=edit(root.body, changes)))
    ranks = {sibling: rank for rank, sibling in enumerate(siblings)}
    ranks |= {stmt: ranks[chain[0]] for chain, body in zip(chains, bodies, strict=True) for stmt in statements(body)}
    if state.enable_check and (conflict := _find_swap(state.accesses(scopes[0]), ranks, bodies, depth)):
        way_out = "give the loops in program order, merge loops further out, or use compute_at"
        raise CarriedDependenceError(lambda: f"merging would swap two accesses: {conflict} only later", way_out)
    check_changed_loops(state, scopes[0].function, before)
    return sch.new_loop(make_sref(scopes[0].function, merged[-1]))


def _find_chains(sites: Sequence[Site], depth: int, root: Block) -> tuple[list[list[For]], tuple[Stmt, ...]]:
    """For each site its loops inside the `depth` shared ones, and the statements from the first nest to the last."""
    chains = [[loop.stmt for loop in site.loops[depth:]] for site in sites]
    if not all(chains) or len(set(map(len, chains))) > 1:
        raise StructureError("the loops do not lie equally deep in separate nests", "pass one loop of each nest")
    for chain in chains:
        for above, below in itertools.pairwise(chain):
            if above.body is not below:
                raise StructureError(
                    f"loop {above.var.name} holds more than loop {below.var.name}", "merge further out"
                )
        for loop in chain:
            check_plain(loop)
    holders = {(root.body, *path_to(site, chain[0]))[-2] for site, chain in zip(sites, chains, strict=True)}
    if len(holders) > 1 or not isinstance(holder := holders.pop(), Seq):
        raise StructureError("the loops stand under different conditions", "pass loops that stand side by side")
    positions = [child_position(holder, site) for site in sites]
    return chains, tuple(statement_at(holder, position) for position in range(min(positions), max(positions) + 1))


def _merge_chains(chains: list[list[For]], ranges: Ranges) -> tuple[list[For], list[Stmt]]:
    """The new loops, with no body yet, and the body of each chain in terms of them."""
    values: dict[Var, Expr] = {}
    merged: list[For] = []
    for level in zip(*chains, strict=True):
        extents = [to_index(substitute_index(loop.extent, values)) for loop in level]
        for loop, extent in zip(level, extents, strict=True):
            if not ranges.is_equal(extent, extents[0]):
                cause = (
                    f"loop {level[0].var.name} has extent {level[0].extent}, and loop {loop.var.name} has {loop.extent}"
                )
                raise StructureError(cause, "split them, so that their outer loops are equally long")
        dtype = "int64" if any(loop.var.dtype == "int64" for loop in level) else "int32"
        merged.append(new_loop(f"{level[0].var.name[:200]}_m", extents[0], dtype))
        ranges = ranges_inside(ranges, merged[-1:])
        for loop in level:
            values[loop.var] = of_atom(merged[-1].var) + to_index(substitute_index(loop.start, values))
    return merged, [substitute_with_shapes(chain[-1].body, values) for chain in chains]


def _find_swap(accesses: Accesses, ranks: dict[Stmt, int], moved: Sequence[Stmt], depth: int) -> Conflict | None:
    """Two accesses that touch an element against the order of the `ranks` of the statements that hold them."""
    buffers = {subject for stmt in moved for _, subject in marks_of(stmt) if isinstance(subject, Buffer)}
    written = sorted(filter(accesses.writes, buffers), key=lambda buffer: buffer.name)
    uses = [use for buffer in written for use in accesses.of(buffer)]
    rank_of = {use: ranks[stmt] for use in uses for stmt in use.site.path if stmt in ranks}
    for group in group_by_buffer(rank_of).values():
        for late, early in itertools.product(distinct(group), repeat=2):
            is_pair = rank_of[early] < rank_of[late] and (early.is_write or late.is_write)
            if is_pair and (conflict := find_use_after(accesses, late, early, depth)):
                return conflict
    return None
