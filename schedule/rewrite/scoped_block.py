"""A block within its scope, as primitives see it, and the edits that they make to a scope."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from loopwright.ir.analysis.accesses import Accesses
from loopwright.ir.analysis.declared_regions import block_reads, block_writes
from loopwright.ir.analysis.iterations.sites import BlockSite, Site
from loopwright.ir.expr import Buffer
from loopwright.ir.outline.allocations import changed_allocations
from loopwright.ir.outline.contents import Role
from loopwright.ir.outline.sequences import find_position, statements_marked, with_replaced
from loopwright.ir.stmt import Block, For, If, Let, Seq, Stmt, While
from loopwright.ir.visit import rewrite_stmt
from loopwright.schedule.errors import BadArgumentError, StructureError
from loopwright.schedule.legality.concurrency import check_changed_loops
from loopwright.schedule.state.sref import SRef, make_sref
from loopwright.schedule.state.state import ScheduleState


class ScopedBlock:
    """The block of `sref` as it is now. `root` is the block around it, whose body `accesses` describes."""

    def __init__(self, state: ScheduleState, sref: SRef[Block]) -> None:
        scope = state.scope_root(sref)
        if scope is None:
            raise StructureError("the root block cannot be scheduled", "pass one of the blocks inside it")
        self.state, self.sref, self.scope = state, sref, scope
        self.block: Block = state.stmt(sref)
        self.root: Block = state.stmt(scope)
        self.accesses: Accesses = state.accesses(scope)
        if self.block not in self.accesses.blocks:
            raise StructureError(f"{self} is part of an init", f'call decompose_reduction on "{self.root.name}" first')
        self.placed: BlockSite = self.accesses.blocks[self.block]
        self.site: Site = self.placed.site
        check_outside_while(self.site, str(self))

    def __str__(self) -> str:
        return f'block "{self.block.name}"'

    def sref_of(self, stmt: For | Block) -> SRef[Any]:
        return make_sref(self.sref.function, stmt)

    def buffer(self, index: int, is_write: bool) -> Buffer:
        """The buffer at `index` in the block's list of reads or of writes."""
        regions = block_writes(self.block) if is_write else block_reads(self.block)
        if not 0 <= index < len(regions):
            noun = "write" if is_write else "read"
            listed = ", ".join(f"{number} for {region.buffer.name}" for number, region in enumerate(regions))
            raise BadArgumentError(
                f"{self} has no {noun} buffer {index}", f"pass {listed}" if listed else "choose another block"
            )
        return regions[index].buffer

    def owns(self, buffer: Buffer) -> bool:
        """Whether `accesses` holds every use of `buffer`: the scope allocates it, and its init leaves it alone."""
        if self.root.init is not None and Accesses(self.root.init, self.accesses.entry).of(buffer):
            return False
        return buffer in self.root.allocations

    def loop_in_scope(self, sref: SRef[For]) -> For:
        """The loop of `sref`, which must lie in the same scope as the block."""
        loop = self.state.stmt(sref)
        if self.state.scope_root(sref) != self.scope or loop not in self.accesses.loops:
            raise StructureError(
                f"loop {loop.var.name} and {self} are not directly in the same block", "choose a loop beside it"
            )
        check_outside_while(self.accesses.loops[loop], f"loop {loop.var.name}")
        return loop

    def commit(self, body: Stmt, allocate: Iterable[Buffer] = (), release: Iterable[Buffer] = ()) -> None:
        """Give the scope a new body, and check every concurrent loop that this touches."""
        before, released = self.state.function(self.scope), set(release)
        allocations = changed_allocations(self.root, dict.fromkeys(released), tuple(allocate))
        if listing := statements_marked(body, [(Role.LISTS, buffer) for buffer in released]) if released else ():
            changes = {top: rewrite_stmt(top, lambda stmt: _without_claims_on(stmt, released)) for top in listing}
            body = with_replaced(body, changes)
        self.state.replace(self.scope, attrs.evolve(self.root, body=body, allocations=allocations))
        check_changed_loops(self.state, self.scope.function, before)


def check_outside_while(site: Site, subject: str) -> None:
    """No step moves code into or out of a while loop. Within a block that is its whole body, all steps apply."""
    if any(isinstance(stmt, While) for stmt in site.path):
        raise StructureError(
            f"{subject} stands directly in a while loop, which this step cannot move code into or out of",
            "call make_blocks, which makes the body of the while loop a block, and schedule what is inside that",
        )


def _without_claims_on(stmt: Stmt, buffers: set[Buffer]) -> Stmt:
    """A block may list a buffer that it never touches, and must not go on listing one that is gone."""
    if not isinstance(stmt, Block) or buffers.isdisjoint(stmt.declared_buffers):
        return stmt
    reads, writes = (
        listed and tuple(r for r in listed if r.buffer not in buffers)
        for listed in (stmt.declared_reads, stmt.declared_writes)
    )
    return attrs.evolve(stmt, reads=reads, writes=writes)


def edit(body: Stmt, changes: Iterable[tuple[Sequence[Stmt], Stmt | None]]) -> Stmt:
    """`body` with the last statement of each path replaced, or removed along with the loops that this empties.

    A path is as in `Site.path`. Only statements on the paths are visited.
    """
    new: dict[Stmt, Stmt | None] = {}
    on_paths: set[Stmt] = {body}
    tops: dict[Stmt, None] = {}
    for path, stmt in changes:
        new[path[-1]] = stmt
        on_paths.update(path)
        if below := path[path.index(body) + 1 :] if body in path else path:
            tops[below[0]] = None

    def visit(stmt: Stmt) -> Stmt | None:
        if stmt in new or stmt not in on_paths:
            return new.get(stmt, stmt)
        if stmt is body and isinstance(body, Seq):
            return with_replaced(body, {top: visit(top) for top in tops})
        children = [visit(child) for child in stmt.children]
        if isinstance(stmt, (For, Seq, If, Let)) and not any(children):
            return None
        return stmt.with_children(tuple(child or Seq(()) for child in children))

    return visit(body) or Seq(())


def child_position(parent: Stmt, site: Site) -> int:
    """The position of the statement that holds `site`, among those of `parent`: a loop's body or the scope's."""
    if not isinstance(parent, Seq):
        return 0
    position = find_position(parent, site.path[site.path.index(parent) + 1 if parent in site.path else 0])
    assert position is not None, "the site lies in the parent"
    return position


def rewrite_users(owner: Block, old: Buffer, new: Buffer, rewrite: Callable[[Stmt], Stmt]) -> Block:
    """`owner` with `new` in place of `old`. `rewrite` is applied only to the parts that use or list `old`."""
    if owner.declared_reads or owner.declared_writes or owner.init is not None:
        changed = rewrite(owner)
        assert isinstance(changed, Block)
    else:
        tops = statements_marked(owner.body, [(role, old) for role in (Role.READS, Role.WRITES, Role.LISTS)])
        changed = attrs.evolve(owner, body=with_replaced(owner.body, {top: rewrite(top) for top in tops}))
    return attrs.evolve(changed, allocations=changed_allocations(owner, {old: new}))


def path_to(site: Site, stmt: Stmt) -> tuple[Stmt, ...]:
    return site.path[: site.path.index(stmt) + 1]
