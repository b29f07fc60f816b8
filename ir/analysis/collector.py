"""Walking a statement for its accesses and for the sites of its loops and blocks, no further than a question needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from loopwright.ir.analysis.iterations.init_site import find_init_site
from loopwright.ir.analysis.iterations.sites import BlockSite, Guard, Loop, Site, as_counted
from loopwright.ir.analysis.iterations.versions import is_version
from loopwright.ir.arith.conditions import negate
from loopwright.ir.arith.index import Index, Substitution, constant, opaque, to_index
from loopwright.ir.expr import LOGICAL, Binary, Buffer, Const, Expr, Load, Select, Var, is_index
from loopwright.ir.lazy import cached_property
from loopwright.ir.outline.contents import Mark, Role, marks_of, table_of, token_of
from loopwright.ir.stmt import Block, For, If, Let, Seq, Stmt, Store, While
from loopwright.ir.visit import may_load, substitute

_Values = dict[Var, Expr]

#: A conditional expression that is shared among more branches than this counts as evaluated outside them all.
MAX_BRANCHES = 16


@attrs.frozen(eq=False)
class Access:
    """One load or store in the text of a program.

    `site` counts the conditions that guard a load inside its expression, and `statement_site` does not.
    `order` sorts the accesses of the top-level statement `site.path[0]` as they stand in it.
    """

    buffer: Buffer
    indices: tuple[Index, ...]
    is_write: bool
    site: Site
    statement_site: Site
    order: tuple[int, ...]
    block: Block | None
    in_init: bool

    def is_under(self, stmt: Stmt) -> bool:
        return stmt in self.site.path


@attrs.frozen(eq=False)
class _Branch:
    """The part of an expression that is evaluated, within the branch `outer`, only if `condition` is `holds`."""

    outer: _Branch | None
    condition: Expr
    holds: bool


def _loads_by_branch(exprs: Sequence[Expr]) -> list[tuple[Load, _Branch | None]]:
    """The loads in the order of their evaluation. A shared node is listed once for each branch that has it."""
    found: list[tuple[Load, _Branch | None]] = []
    seen: dict[int, set[_Branch | None]] = {}
    pending: list[tuple[Expr, _Branch | None, bool]] = [(expr, None, False) for expr in reversed(exprs)]
    while pending:
        expr, branch, is_done = pending.pop()
        if is_done:
            assert isinstance(expr, Load)
            found.append((expr, branch))
            continue
        if not may_load(expr):
            continue
        branches = seen.setdefault(id(expr), set())
        is_lazy = (isinstance(expr, Select) and expr.lazy) or (isinstance(expr, Binary) and expr.op in LOGICAL)
        if is_lazy and branch not in branches and len(branches) >= MAX_BRANCHES:
            branch = None
        if branch in branches:
            continue
        branches.add(branch)
        if is_lazy and isinstance(expr, Select):
            pending.append((expr.if_false, _Branch(branch, expr.condition, False), False))
            pending += [(expr.if_true, _Branch(branch, expr.condition, True), False), (expr.condition, branch, False)]
        elif is_lazy and isinstance(expr, Binary):
            terms = _chained_terms(expr, branch, seen)
            inside = [branch]
            for term in terms[:-1]:
                inside.append(_Branch(inside[-1], term, expr.op == "and"))
            pending += [(term, each, False) for term, each in zip(terms[::-1], inside[::-1], strict=True)]
        else:
            if isinstance(expr, Load):
                pending.append((expr, branch, True))
            pending += [(operand, branch, False) for operand in reversed(expr.operands)]
    return found


def _chained_terms(chain: Binary, branch: _Branch | None, seen: dict[int, set[_Branch | None]]) -> list[Expr]:
    """The terms of `a or b or c`, so that each adds one condition to those before it. A shared part stays whole."""
    terms, left = [chain.b], chain.a
    while isinstance(left, Binary) and left.op == chain.op and id(left) not in seen:
        seen[id(left)] = {branch}
        terms.append(left.b)
        left = left.a
    return [left, *reversed(terms)]


class _Around(NamedTuple):
    """The nearest block around a place, whether the place is in an init, and the site of the nearest version."""

    block: Block | None = None
    in_init: bool = False
    version: Site | None = None


class Subtree:
    """A statement in its surroundings. It is walked when first asked, down to the nests that stand in a sequence."""

    def __init__(
        self, stmt: Stmt, site: Site, values: _Values, order: tuple[int, ...] = (), around: _Around | None = None
    ) -> None:
        self.stmt = stmt
        self._start = (site, values, order, around or _Around())
        self._found: dict[frozenset[Mark] | None, list[Access]] = {}

    @cached_property
    def walked(self) -> _Walk:
        return _Walk(self.stmt, *self._start)

    def accesses(self, marks: frozenset[Mark] | None = None) -> list[Access]:
        """In order, all accesses, or those that one of `marks` describes."""
        if (found := self._found.get(marks)) is None:
            found = []
            for item in self.walked.items:
                if isinstance(item, Access):
                    if marks is None or (Role.WRITES if item.is_write else Role.READS, item.buffer) in marks:
                        found.append(item)
                elif marks is None or not marks_of(item.stmt).isdisjoint(marks):
                    found += item.accesses(marks)
            self._found[marks] = found
        return found

    def find_nest(self, stmt: For | Block) -> Subtree | None:
        """The nest whose own walk meets `stmt`."""
        walked = self.walked
        if stmt in walked.sites:
            return self
        token = token_of(stmt)
        inner = (nest.find_nest(stmt) for nest in walked.nests if token in table_of(nest.stmt).entries)
        return next(filter(None, inner), None)

    def sites(self) -> Iterator[tuple[For | Block, Any]]:
        """In order, each loop with the site of its body, and each block with its own."""
        for stmt, site in self.walked.sites.items():
            if isinstance(stmt, Subtree):
                yield from stmt.sites()
            else:
                yield stmt, site


class _Walk:
    """`items` and `sites` are in program order, with each nest that is yet to be walked in its place."""

    __slots__ = ("_around", "_order", "items", "nests", "sites")

    def __init__(self, stmt: Stmt, site: Site, values: _Values, order: tuple[int, ...], around: _Around) -> None:
        self.items: list[Access | Subtree] = []
        self.nests: list[Subtree] = []
        self.sites: dict[For | Block | Subtree, Any] = {}
        self._order, self._around = order, around
        self._visit(stmt, site, values)

    def _visit(self, stmt: Stmt | None, site: Site, values: _Values) -> None:
        """Only branches recurse: a body, or the last statement of a sequence, is the next turn of the loop."""
        saved = self._around
        while stmt is not None:
            if isinstance(stmt, For):
                site, values = self._enter_loop(stmt, site, values)
                stmt = stmt.body
                continue
            site = site.entering(stmt)
            if isinstance(stmt, Block):
                stmt, site, values = stmt.body, *self._enter_block(stmt, site, values)
            elif isinstance(stmt, Store):
                self._read(stmt, (stmt.value, *stmt.indices), site, values)
                self._add(stmt, site, site, values)
                stmt = None
            elif isinstance(stmt, If):
                self._read(stmt, (stmt.condition,), site, values)
                condition = substitute(stmt.condition, values)
                self._visit(stmt.then, site.assuming(condition), values)
                if (stmt := stmt.otherwise) is not None:
                    site = site.assuming(negate(condition))
            elif isinstance(stmt, While):
                site = self._enter_while(stmt, site, values)
                stmt = stmt.body
            elif isinstance(stmt, Let):
                self._read(stmt, (stmt.value,), site, values)
                values = {**values, stmt.var: _let_value(stmt, site, values)}
                stmt = stmt.body
            else:
                stmt = self._enter_children(stmt, site, values)
        self._around = saved

    def _enter_children(self, parent: Stmt, site: Site, values: _Values) -> Stmt | None:
        """Visit the children, but for a last one that is no nest, which is returned."""
        children = parent.children
        for position, child in enumerate(children, 1):
            if isinstance(child, (For, Block)) and isinstance(parent, Seq):
                nest = Subtree(child, site, values, (*self._order, len(self.items)), self._around)
                self.items.append(nest)
                self.nests.append(nest)
                self.sites[nest] = None
            elif position < len(children):
                self._visit(child, site, values)
            else:
                return child
        return None

    def _enter_loop(self, loop: For, site: Site, values: _Values) -> tuple[Site, _Values]:
        guards, path = site.guards, (*site.path, loop)
        if type(loop.start) is Const and type(loop.extent) is Const:
            start, extent = constant(int(loop.start.value)), constant(int(loop.extent.value))
        else:
            site = site.entering(loop)
            self._read(loop, (loop.start, loop.extent), site, values)
            start, extent = _resolve(loop.start, site, values), _resolve(loop.extent, site, values)
            if start.has_data or extent.has_data:
                low, high = site.ranges.bounds(start)[0], site.ranges.bounds(start + extent)[1]
                start, extent, guards = constant(low), constant(high - low), (*guards, Guard(None))
        if extent.constant == 1 and not extent.terms and guards is site.guards:
            values = {**values, loop.var: start}
        loops = (*site.loops, Loop(loop, loop.var, start, extent))
        self.sites[loop] = inside = Site(site.entry, loops, site.constraints, guards, path, site.pinned)
        return inside, values

    def _enter_while(self, loop: While, site: Site, values: _Values) -> Site:
        """The condition counts as the start of each iteration."""
        counted, guards = as_counted(loop), (*site.guards, Guard(None, is_while=True))
        loops = (*site.loops, Loop(counted, counted.var, constant(0), to_index(counted.extent)))
        inside = attrs.evolve(site, loops=loops, guards=guards, path=(*site.path, counted))
        self._read(loop, (loop.condition,), inside, values)
        return inside

    def _enter_block(self, block: Block, site: Site, values: _Values) -> tuple[Site, _Values]:
        _, in_init, version = self._around
        self._around = _Around(block, in_init, version)
        if type(block.predicate) is not Const or not block.predicate.value:
            self._read(block, (block.predicate,), site, values)
            site = site.assuming(substitute(block.predicate, values))
        if any(map(may_load, block.bindings)):
            self._add_loads(_loads_by_branch(block.bindings), site, values)
        bound = tuple([_resolve(binding, site, values) for binding in block.bindings])
        starts = tuple([_resolve(it.start, site, values) for it in block.iters])
        extents = tuple([_resolve(it.extent, site, values) for it in block.iters])
        self.sites[block] = placed = BlockSite(block, site, bound, starts, extents, version)
        version = site if is_version(block) else version
        values = {**values, **{it.var: value for it, value in zip(block.iters, bound, strict=True)}}
        if block.init is not None:
            self._around = _Around(block, True, version)
            self._visit(block.init, find_init_site(placed), values)
        self._around = _Around(block, in_init, version)
        return site, values

    def _read(self, stmt: Stmt, exprs: Sequence[Expr], site: Site, values: _Values) -> None:
        if "loads" not in stmt.memo:
            stmt.memo["loads"] = _loads_by_branch(exprs)
        self._add_loads(stmt.memo["loads"], site, values)

    def _add_loads(self, loads: list[tuple[Load, _Branch | None]], site: Site, values: _Values) -> None:
        sites: dict[_Branch | None, Site] = {None: site}
        substitution = Substitution(values)  # Conditions and subscripts may hold one another.
        negated: dict[Expr, Expr] = {}
        for load, innermost in loads:
            unknown, branch = [], innermost
            while branch is not None and branch not in sites:
                unknown.append(branch)
                branch = branch.outer
            for branch in reversed(unknown):
                condition = substitution.in_data(branch.condition)
                sites[branch] = sites[branch.outer].assuming(condition if branch.holds else negate(condition, negated))
            self._add(load, sites[innermost], site, values, substitution)

    def _add(
        self, node: Load | Store, site: Site, statement_site: Site, values: _Values, shared: Substitution | None = None
    ) -> None:
        indices = tuple([_resolve(index, statement_site, values, shared) for index in node.indices])
        is_write, order = isinstance(node, Store), (*self._order, len(self.items))
        block, in_init, _ = self._around
        self.items.append(Access(node.buffer, indices, is_write, site, statement_site, order, block, in_init))


def _resolve(expr: Expr, site: Site, values: _Values, shared: Substitution | None = None) -> Index:
    if isinstance(expr, Var) and type(known := values.get(expr)) is Index:
        return known
    if type(expr) is Const:
        return constant(int(expr.value))
    index = to_index(expr)
    if index.has_data:
        index = to_index((shared or Substitution(values)).in_index(expr))
    elif not values.keys().isdisjoint(index.leaves):
        index = index.map_leaves(lambda var: to_index(values[var]) if var in values else None)
    return index if index.is_linear else site.loop_ranges.simplify(index)


def _let_value(let: Let, site: Site, values: _Values) -> Expr:
    """The index that a let holds, or else a load from a cell of its own, about which nothing is known."""
    if is_index(let.var):
        index = site.ranges.simplify(opaque(substitute(let.value, values)))
        if not index.has_data:
            return index
    return Load(Buffer(let.var.name, (), let.var.dtype), ())
