"""Scalar and array expansion: a temporary that a loop reuses gets one copy for each iteration."""

from __future__ import annotations

import attrs

from loopwright.ir.analysis.declared_regions import touched_buffers
from loopwright.ir.analysis.iterations.sites import Site
from loopwright.ir.analysis.liveness import find_home
from loopwright.ir.arith.index import of_atom, to_index
from loopwright.ir.expr import Buffer, Load, Var, integer
from loopwright.ir.limits import MAX_RANK
from loopwright.ir.stmt import Block, BlockIter, IterKind, Let, Stmt
from loopwright.ir.transform.map_accesses import map_accesses, map_own_accesses
from loopwright.ir.visit import loads_in, map_children, walk
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import DataflowError, StructureError
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.legality.concurrency import check_changed_loops
from loopwright.schedule.primitives.loop_sequences import locate_loop
from loopwright.schedule.rewrite.mapping import relist
from loopwright.schedule.rewrite.rebinding import ranges_inside
from loopwright.schedule.rewrite.scoped_block import ScopedBlock, edit
from loopwright.schedule.rewrite.wrapping import check_inits_survive, find_domain


@primitive("ExpandBuffer", inputs=("block", "loop"), attrs=("write_buffer_index",))
def expand_buffer(sch: ScheduleCore, block: BlockRV | str, loop: LoopRV, write_buffer_index: int = 0) -> None:
    """Give a temporary that `block` writes a new first axis, along which each iteration of `loop` has its own copy.

    `distribute` can then separate the statements that shared it. Refused if a value lives from one iteration to the
    next, or beyond the loop. A build still allocates only what is live at one time.

    Before:                        After sch.expand_buffer("t", i):
        for i in range(6):             for i in range(6):
            t[0] = 2 * x[i]                t[i, 0] = 2 * x[i]
            y[i] = t[0] + 1                y[i] = t[i, 0] + 1
    """
    state, sref = sch.state, sch.loop_sref(loop)
    old = ScopedBlock(state, sch.block_sref(block)).buffer(write_buffer_index, is_write=True)
    scope, accesses, site = locate_loop(state, sref)
    root, stmt, before = state.stmt(scope), state.stmt(sref), state.function(sref)
    if old not in root.allocations or old.strides is not None:
        cause = f"{old.name} is not a compact temporary of the block that holds loop {sref.name}"
        raise StructureError(cause, "choose a buffer that this block allocates; cache_write makes one")
    home = find_home(before, old)
    is_inside = home.loop is not None and any(inner is home.loop for inner in walk(stmt))
    if not is_inside or home.needs_zeroing:
        cause = f"a value of {old.name} may live beyond one iteration of loop {sref.name}"
        raise DataflowError(cause, "choose a loop in whose every iteration the buffer is written before it is read")
    if len(old.shape) >= MAX_RANK:
        raise StructureError(f"{old.name} has {MAX_RANK} axes, which is the limit", "fuse some with transform_layout")
    check_inits_survive(accesses, stmt, [stmt])
    iterator = _iterator_of(site)
    new = attrs.evolve(old, shape=(iterator.extent, *old.shape))
    body = edit(root.body, [(site.path, stmt.with_body(_Expansion(old, new, stmt.var, iterator).apply(stmt.body)))])
    allocations = tuple(new if buffer is old else buffer for buffer in root.allocations)
    state.replace(scope, attrs.evolve(root, body=relist(body, {old: [new]}), allocations=allocations))
    check_changed_loops(state, sref.function, before)


def _iterator_of(site: Site) -> BlockIter:
    """A spatial iterator over all the values that the innermost loop at `site` takes, in terms known to its scope."""
    loops, entry = [loop.stmt for loop in site.loops], site.entry
    lets = {stmt.var for stmt in site.path if isinstance(stmt, Let)}
    var, is_plain = loops[-1].var, not any(loads_in(loop.start, loop.extent) for loop in loops)
    domain = find_domain(of_atom(var), [loop.var for loop in loops], ranges_inside(entry, loops)) if is_plain else None
    if domain is None or any(lets & end.variables for end in domain):
        raise StructureError(f"the values of loop {var.name} have no known limit", "choose a loop with plain bounds")
    start, extent = domain
    length = extent.compact() if extent.terms else integer(max(extent.constant, 0))  # An empty loop's may be below 0.
    return BlockIter(Var(f"v{var.name}", var.dtype), length, IterKind.SPATIAL, start.compact())


@attrs.frozen
class _Expansion:
    old: Buffer
    new: Buffer
    var: Var
    iterator: BlockIter

    def apply(self, stmt: Stmt) -> Stmt:
        stmt = map_own_accesses(stmt, lambda load: self._moved(load, self.var))
        if not isinstance(stmt, Block):
            return map_children(stmt, self.apply)
        if not any(self.old in buffers for buffers in touched_buffers(stmt)):
            return stmt
        block, var = self._bound(stmt)
        return map_accesses(block, lambda load: self._moved(load, var))

    def _moved(self, load: Load, var: Var) -> Load:
        if load.buffer is not self.old:
            return load
        return Load(self.new, ((of_atom(var) - to_index(self.iterator.start)).compact(), *load.indices))

    def _bound(self, block: Block) -> tuple[Block, Var]:
        """`block` with a spatial iterator that is bound to the loop."""
        for number, (it, binding) in enumerate(zip(block.iters, block.bindings, strict=True)):
            if to_index(binding).compact() is self.var:
                if it.kind is IterKind.REDUCE and block.init is None:
                    spatial = attrs.evolve(it, kind=IterKind.SPATIAL)
                    block = attrs.evolve(block, iters=(*block.iters[:number], spatial, *block.iters[number + 1 :]))
                return block, it.var
        it = attrs.evolve(self.iterator, var=Var(self.iterator.var.name, self.var.dtype))
        return attrs.evolve(block, iters=(it, *block.iters), bindings=(self.var, *block.bindings)), it.var
