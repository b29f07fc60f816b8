"""Putting the bare statements of plain loop nests into blocks, which is what the other primitives work on."""

from __future__ import annotations

import attrs

from loopwright.ir.analysis.accesses import Accesses
from loopwright.ir.analysis.iterations.untile import find_determined
from loopwright.ir.arith.conditions import negate
from loopwright.ir.arith.index import constant, of_atom
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.expr import TRUE, ZERO, Expr, Load, Var, is_index
from loopwright.ir.stmt import Block, BlockIter, For, If, IterKind, Let, Seq, Stmt, Store, While, sequence
from loopwright.ir.visit import (
    conjunction,
    free_variables,
    loads_in,
    map_children,
    own_expressions,
    substitute_stmt,
    walk,
)
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.legality.concurrency import check_reductions_stay
from loopwright.schedule.primitives.loops import check_nesting, height
from loopwright.schedule.rewrite.names import BlockNames
from loopwright.schedule.rewrite.rebinding import nest, ranges_inside
from loopwright.schedule.rewrite.wrapping import find_domain
from loopwright.schedule.state.sref import make_sref


@primitive("MakeBlocks", inputs=("block",))
def make_blocks(sch: ScheduleCore, block: BlockRV | str) -> list[BlockRV]:
    """Put each store under `block` that stands in loops and in no block of its own into one. Return the new blocks.

    Statements that a let or a condition on data ties together share a block. Conditions on indices become predicates.
    The body of a while loop that holds loops becomes one block, with the others inside it.
    Loops inside a block count too. A new block is named after the first buffer that it writes, and has an iterator for
    each loop of its scope that it uses: spatial if each iteration writes other elements, and otherwise reduce.

    Before:                        After sch.make_blocks("root"):
        for i in range(1, 6):          for i in range(1, 6):
            y[i] = x[i - 1]                with T.block("y"):
                                               vi = T.axis.spatial((1, 6), i)
                                               y[vi] = x[vi - 1]
    """
    state, sref = sch.state, sch.block_sref(block)
    old = state.stmt(sref)
    maker = _BlockMaker(state.ranges_in(sref), BlockNames(state, sref.function))
    new = maker.fill(old)
    if not maker.made:
        return []
    check_nesting(sum(1 for _ in state.ancestors(sref)) + height(new) - 1)
    before = state.mod[sref.function]
    state.replace(sref, new)
    check_reductions_stay(state, sref.function, before)
    made = (stmt for stmt in walk(new) if isinstance(stmt, Block) and stmt.identity in maker.made)
    return [sch.new_block(make_sref(sref.function, each)) for each in made]


class _BlockMaker:
    """`made` has the identity of each new block."""

    def __init__(self, entry: Ranges, names: BlockNames) -> None:
        self._entry, self._names = entry, names
        self.made: set[object] = set()

    def fill(self, scope: Block) -> Block:
        body = self._visit(scope.body, (), TRUE)
        return scope if body is scope.body else attrs.evolve(scope, body=body)

    def _visit(self, stmt: Stmt, loops: tuple[For, ...], guard: Expr) -> Stmt:
        """`stmt` in blocks, running only where `guard` holds. A guard comes only with statements that hold no block."""
        if isinstance(stmt, Block):
            return self.fill(stmt)
        if isinstance(stmt, For):
            if guard != TRUE and loads_in(stmt.start, stmt.extent):  # The guard may keep these loads in their buffers.
                return self._wrap(stmt, loops, guard)
            return map_children(stmt, lambda body: self._visit(body, (*loops, stmt), guard))
        if isinstance(stmt, While) and (not loops or _holds(stmt, Block)):
            return self._open_while(stmt)
        if isinstance(stmt, Seq) or not loops or _holds(stmt, Block):
            return map_children(stmt, lambda child: self._visit(child, loops, guard))
        if isinstance(stmt, If) and not loads_in(stmt.condition):
            sides = zip(stmt.children, (stmt.condition, negate(stmt.condition)), strict=False)
            return sequence(self._visit(branch, loops, conjunction([guard, side])) for branch, side in sides)
        if isinstance(stmt, Let) and _is_hoisted_load(stmt):
            return self._visit(substitute_stmt(stmt.body, {stmt.var: stmt.value}), loops, guard)
        return self._wrap(stmt, loops, guard)

    def _open_while(self, loop: While) -> While:
        """The loop with its body as one block, if there is anything in that to schedule."""
        body = loop.body
        if not _holds(body, For) and not _holds(body, Block):
            return loop
        if not isinstance(body, Block):
            body = Block(self._names.take("while_body"), (), (), body)
            self.made.add(body.identity)
        return While(loop.condition, self.fill(body))

    def _wrap(self, stmt: Stmt, loops: tuple[For, ...], guard: Expr) -> Block:
        used = free_variables(*(expr for node in walk(stmt) for expr in own_expressions(node)))
        domains = {
            x.var: _domain(stmt, loops[:depth], self._entry) for depth, x in enumerate(loops, 1) if x.var in used
        }
        spatial = _find_spatial_loops(stmt, domains, self._entry)
        iters: dict[Var, BlockIter] = {}
        for var, (start, extent) in domains.items():
            kind = IterKind.SPATIAL if var in spatial else IterKind.REDUCE
            iters[var] = BlockIter(Var(f"v{var.name}", var.dtype), extent, kind, start)
        name = self._names.take(next((node.buffer.name for node in walk(stmt) if isinstance(node, Store)), "block"))
        body = substitute_stmt(stmt, {var: it.var for var, it in iters.items()})
        block = Block(name, tuple(iters.values()), tuple(iters), body, guard)
        self.made.add(block.identity)
        return self.fill(block)


def _holds(stmt: Stmt, kind: type[Stmt]) -> bool:
    return any(isinstance(node, kind) for node in walk(stmt))


def _is_hoisted_load(let: Let) -> bool:
    """Whether `let` only keeps an unchanging element out of inner loops, which it would part from the outer ones."""
    if not isinstance(let.value, Load) or is_index(let.var) or not _holds(let, For):
        return False
    loaded = {load.buffer for load in loads_in(let.value)}
    return not any(isinstance(node, Store) and node.buffer in loaded for node in walk(let))


def _find_spatial_loops(stmt: Stmt, domains: dict[Var, tuple[Expr, Expr]], entry: Ranges) -> set[Var]:
    """The loops whose iterations write different elements of some buffer, each loop running over its whole domain."""
    loops = [For(var, extent, Seq(()), start=start) for var, (start, extent) in domains.items()]
    spatial: set[Var] = set()
    for write in (use for use in Accesses(nest(loops, stmt), entry) if use.is_write):
        known = [index for index in write.indices if not index.has_data]
        spatial |= find_determined(write.statement_site, known, (), set(domains))
        spatial.update(var for index in known if len(index.terms) == 1 for var in domains if var in index.terms)
    # A loop of one iteration is determined by any subscript, so the text decides for it.
    return spatial & free_variables(*(i for node in walk(stmt) if isinstance(node, Store) for i in node.indices))


def _domain(stmt: Stmt, loops: tuple[For, ...], entry: Ranges) -> tuple[Expr, Expr]:
    """A start and an extent, free of loop variables and of data, for the last of `loops` around `stmt`."""
    var, ranges = loops[-1].var, ranges_inside(entry, loops)
    if loads_in(loops[-1].start, loops[-1].extent):  # The axis that the variable indexes says more than its type.
        stored = [Load(node.buffer, node.indices) for node in walk(stmt) if isinstance(node, Store)]
        for element in loads_in(*(expr for node in walk(stmt) for expr in own_expressions(node)), *stored):
            if var in element.indices:
                return ZERO, element.buffer.shape[element.indices.index(var)]
    if domain := find_domain(of_atom(var), [loop.var for loop in loops], ranges):
        return domain[0].compact(), domain[1].compact()
    low, high = ranges.bounds(of_atom(var))
    return constant(low).compact(), constant(high - low + 1).compact()
