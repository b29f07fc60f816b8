"""Putting a new block around statements."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from loopwright.ir.analysis.accesses import Accesses
from loopwright.ir.arith.index import Index, of_atom, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.arith.symbolic_bounds import relax
from loopwright.ir.expr import Expr, Var, find_constant
from loopwright.ir.stmt import Block, BlockIter, For, IterKind, Stmt
from loopwright.ir.visit import free_variables, loads_in, own_expressions, substitute_stmt, walk
from loopwright.schedule.errors import StructureError
from loopwright.schedule.rewrite.rebinding import ranges_inside


def blocks_in(stmt: Stmt) -> list[Block]:
    """`stmt` if it is a block, or else the blocks under it that no other block encloses."""
    return [stmt] if isinstance(stmt, Block) else [block for child in stmt.children for block in blocks_in(child)]


def find_domain(index: Index, loops: Collection[Var], ranges: Ranges) -> tuple[Index, Index] | None:
    """A start and an extent that hold `index` in every iteration of `loops`."""
    low, high = (relax(index, loops, ranges, upward=upward) for upward in (False, True))
    return None if low is None or high is None else (low, high - low + 1)


def reducing_variables(block: Block) -> set[Var]:
    rows = zip(block.iters, block.bindings, strict=True)
    return free_variables(*(binding for it, binding in rows if it.kind is IterKind.REDUCE))


def spatial_variables(block: Block) -> set[Var]:
    rows = zip(block.iters, block.bindings, strict=True)
    return free_variables(*(binding for it, binding in rows if it.kind is not IterKind.REDUCE))


def check_inits_survive(accesses: Accesses, stmt: Stmt, loops: Sequence[For]) -> None:
    """Refuse to hide the blocks of `stmt` from `loops`, if one of those may have to run an empty reduction's init."""
    for block in blocks_in(stmt):
        placed = accesses.blocks[block]
        if block.init is None or all(accesses.entry.is_nonnegative(extent - 1) for extent in placed.reduce_extents):
            continue
        spatial = spatial_variables(block)
        if loop := next((loop for loop in loops if loop.var not in spatial and find_constant(loop.extent) != 1), None):
            cause = (
                f'the reduction of block "{block.name}" may be empty, and loop {loop.var.name} would then skip its init'
            )
            raise StructureError(cause, "call decompose_reduction first")


def enclose(name: str, body: Stmt, loops: Sequence[For], entry: Ranges, names: Sequence[str]) -> Block:
    """A block around `body`, with an iterator, called as in `names`, for each of the `loops` around it that it uses."""
    used = free_variables(*(expr for stmt in walk(body) for expr in own_expressions(stmt)))
    reducing = {var for block in blocks_in(body) for var in reducing_variables(block)}
    ranges, variables = ranges_inside(entry, loops), [loop.var for loop in loops]
    iters: dict[Var, BlockIter] = {}
    for loop, label in zip(loops, names, strict=True):
        is_plain = loop.var in used and not loads_in(loop.start, loop.extent)
        if is_plain and (domain := find_domain(of_atom(loop.var), variables, ranges)):
            kind = IterKind.REDUCE if loop.var in reducing else IterKind.SPATIAL
            iters[loop.var] = BlockIter(Var(label, loop.var.dtype), domain[1].compact(), kind, domain[0].compact())
    values: dict[Var, Expr] = {var: to_index(it.var) for var, it in iters.items()}
    return Block(name, tuple(iters.values()), tuple(iters), substitute_stmt(body, values))
