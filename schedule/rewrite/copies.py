"""The block that copies a region between a buffer and its cache, and where in a scope it goes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

import attrs

from loopwright.ir.analysis.accesses import Access
from loopwright.ir.analysis.boxes import ExactBox, Span
from loopwright.ir.analysis.iterations.sites import Site, shared_depth
from loopwright.ir.arith.index import constant, to_index
from loopwright.ir.expr import Buffer, Load, Var
from loopwright.ir.outline.sequences import count_statements, with_inserted
from loopwright.ir.stmt import Block, BlockIter, For, Stmt, Store
from loopwright.ir.transform.map_accesses import map_accesses
from loopwright.ir.visit import replace_statements
from loopwright.schedule.errors import BadArgumentError, StructureError
from loopwright.schedule.rewrite.placement import place
from loopwright.schedule.rewrite.rebinding import nest
from loopwright.schedule.rewrite.scoped_block import ScopedBlock, child_position, edit, path_to


def in_scope(buffer: Buffer, scope: str) -> Buffer:
    """A new compact buffer like `buffer`, named `<buffer>_<scope>`."""
    if not re.fullmatch(r"[A-Za-z]\w{0,40}(\.\w{1,40}){0,2}", scope, re.ASCII):
        raise BadArgumentError(
            f"{scope[:80]!r} is not a storage scope", 'use one such as "global", "local" or "shared"'
        )
    return Buffer(f"{buffer.name[:200]}_{scope}", buffer.shape, buffer.dtype, scope)


@attrs.frozen
class Level:
    """The body of one loop of a stage's scope, or with no loop, of the scope itself."""

    stage: ScopedBlock
    loop: For | None

    @staticmethod
    def of(stage: ScopedBlock, site: Site, depth: int) -> Level:
        """The body of the `depth` outermost loops of `site`, but never inside another block."""
        end = next((n for n, stmt in enumerate(site.path) if isinstance(stmt, Block)), len(site.path))
        loops = [loop.stmt for loop in site.loops[:depth] if loop.stmt in site.path[:end]]
        return Level(stage, loops[-1] if loops else None)

    @staticmethod
    def around(stage: ScopedBlock, sites: Sequence[Site]) -> Level:
        """The innermost level that holds all of `sites`."""
        return Level.of(stage, sites[0], min(shared_depth(sites[0], site) for site in sites))

    @property
    def body(self) -> Stmt:
        return (self.loop or self.stage.root).body

    @property
    def site(self) -> Site:
        accesses = self.stage.accesses
        return accesses.loops[self.loop] if self.loop else Site(accesses.entry)

    @property
    def end(self) -> int:
        return count_statements(self.body)

    def positions(self, uses: Iterable[Access]) -> list[int]:
        """The position of each of `uses` that lies in this level."""
        inside = (use for use in uses if self.loop is None or self.loop.var in use.site.variables)
        return [child_position(self.body, use.site) for use in inside]

    def copy(
        self, source: Buffer, target: Buffer, name: str, region: Sequence[Span | None], box: ExactBox | None = None
    ) -> Stmt:
        """Loops and a block that copy `region`, as far as it lies inside the buffer and inside `box`."""
        whole = [Span(constant(0), to_index(size) - 1) for size in source.shape]
        placement = place(self.site, region, whole, keeps_units=True)
        axes = [Var(f"v{number}", loop.var.dtype) for number, loop in enumerate(placement.loops)]
        iters = tuple(BlockIter(var, size) for var, size in zip(axes, source.shape, strict=True))
        body = Store(target, tuple(axes), Load(source, tuple(axes)))
        predicate = placement.predicate(box.constraints_on(placement.point) if box else ())
        return nest(placement.loops, Block(name, iters, placement.bindings, body, predicate))

    def commit(self, position: int, added: Stmt, changed: dict[Stmt, Stmt], allocate: Sequence[Buffer]) -> None:
        """Insert `added`, replace the `changed` blocks of the scope, and allocate new buffers in it."""
        stage = self.stage
        paths = {block: stage.accesses.site_of(block).path for block in changed if isinstance(block, Block)}
        if self.loop is None:
            stage.commit(
                with_inserted(edit(self.body, [(paths[b], changed[b]) for b in paths]), position, added), allocate
            )
            return
        loop = self.loop.with_body(with_inserted(replace_statements(self.body, changed), position, added))
        outside = [(path, changed[block]) for block, path in paths.items() if self.loop not in path]
        stage.commit(edit(stage.root.body, [(path_to(self.site, self.loop), loop), *outside]), allocate)


def redirect(uses: Iterable[Access], old: Buffer, new: Buffer) -> dict[Stmt, Stmt]:
    """Each block of the scope that holds one of `uses`, and its copy that uses `new` in place of `old`."""
    changed: dict[Stmt, Stmt] = {}
    for use in uses:
        block = next((stmt for stmt in use.site.path if isinstance(stmt, Block)), None)
        if block is None:
            raise StructureError(f"a statement outside any block uses {old.name}", "name the blocks in consumer_blocks")
        if block not in changed:
            changed[block] = map_accesses(block, buffers={old: new})
    return changed


def redirect_element(block: Block, chosen: Load, cache: Buffer, stores: bool) -> Stmt:
    """`block` with the loads that equal `chosen` using `cache`, and with `stores` the stores to it too."""
    element = tuple(map(to_index, chosen.indices))

    def swap(load: Load) -> Load:
        is_chosen = load.buffer is chosen.buffer and tuple(map(to_index, load.indices)) == element
        return Load(cache, load.indices) if is_chosen else load

    def forget_regions(each: Block) -> Block:
        return attrs.evolve(each, reads=None, writes=None if stores else each.declared_writes)

    return map_accesses(block, swap, None if stores else lambda store: store, on_block=forget_regions)


def find_block(stmt: Stmt) -> Block:
    """The block at the bottom of a plain nest."""
    while isinstance(stmt, For):
        stmt = stmt.body
    assert isinstance(stmt, Block)
    return stmt
