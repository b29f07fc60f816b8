"""Computing a block's subscripts and weights ahead of it, into tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

import attrs

from loopwright.ir.analysis.block_properties import profile_of
from loopwright.ir.analysis.declared_regions import block_reads
from loopwright.ir.arith.index import Atom, Index, Opaque, of_atom, opaque, parts, to_index, with_parts
from loopwright.ir.expr import Buffer, Cast, Expr, Load, Var, is_index
from loopwright.ir.maps.inverse import Axis
from loopwright.ir.stmt import Block, BlockIter, IterKind, Let, Stmt, Store, sequence
from loopwright.ir.transform.map_accesses import map_accesses
from loopwright.ir.visit import (
    as_data,
    count_uses,
    fold_expr,
    free_variables,
    is_index_comparison,
    loads_in,
    own_expressions,
    rebuild,
    rewrite_stmt,
    substitute,
    tree_size,
    walk,
    walk_expr,
)
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import BadArgumentError, StructureError
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.legality.instances import stays_in_domain, uses_its_surroundings
from loopwright.schedule.rewrite.copies import Level, find_block, in_scope
from loopwright.schedule.rewrite.mapping import as_block, iterator_axes, new_buffer
from loopwright.schedule.rewrite.rebinding import nest, new_loop
from loopwright.schedule.rewrite.scoped_block import ScopedBlock


@primitive("CacheIndex", inputs=("block",), attrs=("storage_scope", "cse_thresh", "legacy"))
def cache_index(
    sch: ScheduleCore, block: BlockRV | str, storage_scope: str, cse_thresh: int = 0, *, legacy: bool = False
) -> list[BlockRV]:
    """Look up in tables what `block` computes from its iterators alone, and return the blocks that fill those.

    The blocks are `index_0, index_1, ...`, the largest expression first. Only an expression that occurs at least
    `cse_thresh` times gets a table; a rarer one is searched for parts that do. With `legacy`, only the index
    arithmetic in the subscripts of inputs is looked up.

    Before:                        After sch.cache_index("y", "global"):
        for i in range(6):             for ax0 in range(6):
            y[i] = x[i // 2]               index_var_0[ax0] = ax0 // 2
                                       for i in range(6):
                                           y[i] = x[index_var_0[i]]
    """
    stage = ScopedBlock(sch.state, sch.block_sref(block))
    in_scope(Buffer("index", ()), storage_scope)
    if cse_thresh < 0:
        raise BadArgumentError(f"cse_thresh is {cse_thresh}", "pass 0 or more")
    if uses_its_surroundings(stage.placed) or (sch.state.enable_check and not stays_in_domain(stage.placed)):
        raise StructureError(f"the iterators of {stage} do not describe its instances", "declare their real ranges")
    chosen = sch.choose_legacy(legacy, lambda: _choose_in_subscripts(stage, cse_thresh), _choose(stage, cse_thresh))
    axes = {axis[0]: axis for axis in iterator_axes(stage.block)}
    cells, fills = {}, []
    for number, piece in enumerate(chosen):
        used = [axes[var] for var in walk_expr(_tree(piece)) if isinstance(var, Var) and var in axes]
        cells[piece], fill = _make_table(stage, number, piece, used, storage_scope)
        fills.append(fill)
    changed = _look_up(stage.block, profile_of(stage.block, stage.accesses.entry).inputs, cells)
    if sch.choose_legacy(legacy, lambda: stage.block.declared_reads is not None, True):
        changed = _with_tables_listed(stage.block, changed, [cell.buffer for cell in cells.values()])
    position = stage.accesses.top_of(stage.site)
    Level(stage, None).commit(position, sequence(fills), {stage.block: changed}, [x.buffer for x in cells.values()])
    return [sch.new_block(stage.sref_of(find_block(fill))) for fill in fills]


def _tree(piece: Expr) -> Expr:
    return piece.tree() if isinstance(piece, Index) else piece


def _size(piece: Expr) -> int:
    return tree_size(_tree(piece))


def _is_computed(stage: ScopedBlock, piece: Expr) -> bool:
    """Whether `piece` is more than a variable, and a function of the block's iterators alone."""
    own, used = {it.var for it in stage.block.iters}, free_variables(piece)
    is_variable = isinstance(piece.atom if isinstance(piece, Index) else piece, Var)
    return (
        not is_variable
        and bool(used & own)
        and used - own <= stage.accesses.entry.limits.keys()
        and not loads_in(piece)
    )


def _as_piece(index: Index) -> Expr:
    return index.atom.expr if isinstance(index.atom, Opaque) else index


def _pieces_in(piece: Expr) -> list[Expr]:
    """What lies directly inside a subscript, which is an `Index`, or inside a value."""
    if isinstance(piece, Index):
        return list(map(_as_piece, parts(piece.atom) if piece.atom is not None else map(of_atom, piece.terms)))
    if isinstance(piece, Load):
        return [_as_piece(to_index(index)) for index in piece.indices]
    return [] if _is_exact(piece) else list(piece.operands)


def _is_exact(expr: Expr) -> bool:
    """Whether the operands of a value are indices, which a table's numbers could not stand for."""
    return is_index_comparison(expr) or (isinstance(expr, Cast) and is_index(expr.value))


def _choose(stage: ScopedBlock, least: int) -> list[Expr]:
    """The largest expressions in the stored values that occur `least` times. A rarer one counts for its parts."""
    block, inputs = stage.block, profile_of(stage.block, stage.accesses.entry).inputs
    values = [stmt.value for child in block.children for stmt in walk(child) if isinstance(stmt, Store | Let)]
    in_init = (expr for stmt in (walk(block.init) if block.init else ()) for expr in own_expressions(stmt))
    # An init runs even if the reduce domain is empty, and then a table over that has no cell.
    unsafe = free_variables(*in_init) & {it.var for it in block.iters if it.kind is IterKind.REDUCE}

    def inside(piece: Expr) -> list[Expr]:
        return [] if isinstance(piece, Load) and piece.buffer not in inputs else _pieces_in(piece)

    order: dict[Expr, int] = {}
    for value in values:
        fold_expr(value, lambda piece, _: order.setdefault(piece, len(order)), inside)
    counts, chosen = Counter(values), []
    for piece in reversed(order):
        if counts[piece] >= max(least, 1) and _is_computed(stage, piece) and not unsafe & free_variables(piece):
            chosen.append(piece)
            continue
        for part in inside(piece):
            counts[part] += counts[piece]
    return sorted(chosen, key=lambda piece: (-_size(piece), order[piece]))


def _choose_in_subscripts(stage: ScopedBlock, least: int) -> list[Expr]:
    """What format version 1 chose: index arithmetic in the subscripts of inputs, counted wherever it stands."""
    inputs = profile_of(stage.block, stage.accesses.entry).inputs
    exprs = [expr for child in stage.block.children for stmt in walk(child) for expr in own_expressions(stmt)]
    uses = count_uses(*exprs)
    subscripts: Counter[Index] = Counter()
    for load in loads_in(*exprs):
        for subscript in load.indices if load.buffer in inputs else ():
            subscripts[to_index(subscript)] += uses[load]
    counts: Counter[Index] = Counter()
    for index, times in subscripts.items():
        for part in _parts_of(index):
            counts[part] += times

    def is_wanted(index: Index) -> bool:
        return not index.has_data and _is_computed(stage, index) and counts[index] >= least

    chosen = dict.fromkeys(part for index in subscripts for part in _parts_of(index, is_wanted) if is_wanted(part))
    return sorted(chosen, key=lambda piece: -_size(piece))


def _parts_of(index: Index, stops_at: Callable[[Index], bool] | None = None) -> Iterator[Index]:
    """`index`, and the compound indices in it that are not inside one that `stops_at` accepts."""
    yield index
    if stops_at is None or not stops_at(index):
        for inner in parts(index.atom) if index.atom is not None else map(of_atom, index.terms):
            yield from _parts_of(inner, stops_at)


def _make_table(stage: ScopedBlock, number: int, piece: Expr, axes: list[Axis], scope: str) -> tuple[Load, Stmt]:
    """The cell that holds `piece`, and the nest that fills its table."""
    dtype = piece.dtype
    if isinstance(piece, Index):
        low, high = stage.accesses.entry.with_loops(axes).bounds(piece)
        dtype = "int32" if low >= -(2**31) and high < 2**31 else "int64"
    table = new_buffer(stage, f"index_var_{number}", [extent for _, _, extent in axes], dtype, scope)
    loops = [new_loop(f"ax{position}", extent) for position, (_, _, extent) in enumerate(axes)]
    iters = tuple(BlockIter(Var(f"v{position}", x.var.dtype), x.extent) for position, x in enumerate(loops))
    point = {var: start + to_index(it.var) for (var, start, _), it in zip(axes, iters, strict=True)}
    if isinstance(piece, Index):
        value = as_data(piece.substitute(point), dtype)
    else:
        value = substitute(piece, {var: index.compact() for var, index in point.items()})
    body = Store(table, tuple(it.var for it in iters), value)
    fill = nest(loops, Block(f"index_{number}", iters, tuple(loop.var for loop in loops), body))
    return Load(table, tuple((to_index(var) - start).compact() for var, start, _ in axes)), fill


def _look_up(block: Block, inputs: list[Buffer], cells: dict[Expr, Load]) -> Block:
    data = {piece: cell for piece, cell in cells.items() if not isinstance(piece, Index)}

    def in_index(index: Index) -> Index:
        return opaque(cells[index]) if index in cells else index.map_atoms(in_atom)

    def in_atom(atom: Atom) -> Index:
        if (whole := of_atom(atom)) in cells:
            return opaque(cells[whole])
        if isinstance(atom, Opaque):
            return opaque(in_value(atom.expr))
        return with_parts(atom, tuple(map(in_index, parts(atom))))

    def in_value(value: Expr) -> Expr:
        return fold_expr(
            value,
            lambda node, operands: data.get(node) or (rebuild(node, operands) if operands else node),
            lambda node: () if node in data or isinstance(node, Load) or _is_exact(node) else node.operands,
        )

    def in_statement(stmt: Stmt) -> Stmt:
        return attrs.evolve(stmt, value=in_value(stmt.value)) if data and isinstance(stmt, Store | Let) else stmt

    def move(load: Load) -> Load:
        if load.buffer not in inputs:
            return load
        return Load(load.buffer, tuple(in_index(to_index(index)).compact() for index in load.indices))

    return as_block(rewrite_stmt(map_accesses(block, move, lambda store: store), in_statement))


def _with_tables_listed(block: Block, changed: Block, tables: list[Buffer]) -> Block:
    """Saved text declares every region, so inferred ones are kept too: a schedule and its file then agree."""
    added = (region for region in block_reads(attrs.evolve(changed, reads=None)) if region.buffer in tables)
    return attrs.evolve(changed, reads=(*block_reads(block), *added))
