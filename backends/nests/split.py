"""Cut a function at its top level into nests, each a function of only what it uses.

A temporary that several nests use is a parameter of each, and the caller of the nests provides its memory.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from loopwright.backends.lowering.placement import PLAIN, Placement, find_placement, read_placements
from loopwright.backends.nests.digest import Digest, digest_of
from loopwright.ir.analysis.iterations.versions import is_version
from loopwright.ir.arith.conditions import negate
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.expr import Buffer, Var
from loopwright.ir.stmt import Block, For, PrimFunc, Stmt, Store, While, sequence, statements
from loopwright.ir.visit import free_variables, loads_in, size_variables, walk, walk_expr


@attrs.frozen(eq=False)
class KernelNest:
    """`func` holds a top-level loop nest, and neighbouring statements that have no loops.

    Its variables and buffers are those of the whole function, but for one: a parameter that it never touches may
    state which variables are lengths, and so not negative.
    """

    func: PrimFunc
    placements: Mapping[Buffer, Placement]

    @property
    def slots(self) -> tuple[Buffer | Var, ...]:
        return (*self.func.params, *size_variables(self.func))

    @property
    def title(self) -> str:
        """The names of its blocks, or else of the buffers that it writes."""
        stmts = list(walk(self.func.body.body))
        blocks = [stmt.name for stmt in stmts if isinstance(stmt, Block)]
        return ", ".join(dict.fromkeys(blocks or [stmt.buffer.name for stmt in stmts if isinstance(stmt, Store)]))


@attrs.frozen
class SplitFunction:
    """The `nests` of `func` in order, and the temporaries that they share. `notes` are on ignored annotations."""

    func: PrimFunc
    nests: tuple[KernelNest, ...]
    shared: Mapping[Buffer, Placement]
    notes: tuple[str, ...]

    def last_uses(self) -> dict[Buffer | Var, KernelNest]:
        return {param: nest for nest in self.nests for param in nest.func.params if param in self.shared}


def split_function(func: PrimFunc, by_version: bool = False) -> SplitFunction:
    """A function of one nest keeps all its parameters. `by_version` cuts versions inside a version apart too."""
    asked, notes = read_placements(func)
    whole = SplitFunction(func, (KernelNest(func, asked),), {}, tuple(notes))
    bodies = _group(statements(func.body.body))
    if len(bodies) < 2:
        return whole
    users: dict[Buffer, list[Stmt]] = {}
    for body in bodies:
        for buffer in digest_of(body).buffers:
            users.setdefault(buffer, []).append(body)
    between = [buffer for buffer in func.body.allocations if len(users.get(buffer, ())) > 1]
    lengths = set(Ranges.of(func).limits)
    if not all(_can_be_parameter(buffer, lengths) for buffer in between):
        return whole
    shared = {buffer: _place(func, buffer, asked.get(buffer, PLAIN), users[buffer]) for buffer in between}
    private = {buffer for buffer in func.body.allocations if len(users.get(buffer, ())) == 1}
    cutter = _Cutter(func, lengths, {*func.params, *shared}, private, asked | shared)
    parts = [part for body in bodies for part in _alternatives(body)] if by_version else bodies
    return SplitFunction(func, tuple(map(cutter.cut, parts)), shared, whole.notes)


def _alternatives(stmt: Stmt) -> list[Stmt]:
    """Statements that together do what `stmt` does. At most one of them runs, so no value passes between them."""
    if not isinstance(stmt, Block) or not is_version(stmt) or stmt.allocations:
        return [stmt]
    match statements(stmt.body):
        case [Block() as first, Block() as second] if is_version(first) and is_version(second):
            if negate(first.predicate) != second.predicate or loads_in(stmt.predicate, first.predicate):
                return [stmt]
        case _:
            return [stmt]
    if (key := "nests.alternatives") not in stmt.memo:
        stmt.memo[key] = [attrs.evolve(stmt, body=part) for part in (*_alternatives(first), *_alternatives(second))]
    parts: list[Stmt] = stmt.memo[key]
    return parts


def _group(tops: Sequence[Stmt]) -> list[Stmt]:
    """A statement without loops is not worth a call of its own."""
    groups: list[list[Stmt]] = []
    waiting: list[Stmt] = []
    for top in tops:
        waiting.append(top)
        if any(isinstance(stmt, For | While) for stmt in walk(top)):
            groups.append(waiting)
            waiting = []
    if groups:
        groups[-1] += waiting
    return list(map(sequence, groups))


def _place(func: PrimFunc, buffer: Buffer, asked: Placement, users: list[Stmt]) -> Placement:
    """The answer depends only on the nests that use the buffer, so the first of them keeps it for the next build."""
    key, question = ("nests.placement", buffer), (func.params, asked, users[1:])
    known: tuple[object, Placement] | None = users[0].memo.get(key)
    if known is None or known[0] != question:
        known = users[0].memo[key] = question, find_placement(func, buffer, asked)
    return known[1]


def _can_be_parameter(buffer: Buffer, lengths: set[Var]) -> bool:
    """A parameter's shape says that its variables are not negative, which must be known already."""
    return buffer.strides is None and free_variables(*buffer.shape) <= lengths and not loads_in(*buffer.shape)


@attrs.frozen
class _Cutter:
    func: PrimFunc
    lengths: set[Var]
    passed: set[Buffer | Var]
    private: set[Buffer]
    placements: Mapping[Buffer, Placement]

    def cut(self, body: Stmt) -> KernelNest:
        digest = digest_of(body)
        placements = {buffer: self.placements[buffer] for buffer in digest.buffers if buffer in self.placements}
        root = Block("root", (), (), body, allocations=tuple(b for b in digest.buffers if b in self.private))
        nest = PrimFunc(self._parameters(digest, placements), root, self.func.name)
        # The nest only addresses a shared temporary. Whoever provides the memory zeroes it.
        return KernelNest(nest, {b: attrs.evolve(p, needs_zeroing=False) for b, p in placements.items()})

    def _parameters(self, digest: Digest, placements: Mapping[Buffer, Placement]) -> tuple[Buffer | Var, ...]:
        buffers = [buffer for buffer in digest.buffers if buffer in self.passed]
        ends = [end for placement in placements.values() for span in placement.box or () for end in span]
        used = dict.fromkeys([*digest.free, *(part for part in walk_expr(*ends) if isinstance(part, Var))])
        return parameters_for(buffers, list(used), self.lengths)


def parameters_for(buffers: Sequence[Buffer], used: Sequence[Var], lengths: set[Var]) -> tuple[Buffer | Var, ...]:
    """Parameters that give a nest `buffers` and the variables `used`, and tell it which of those are `lengths`."""
    in_shapes = free_variables(*(extent for buffer in buffers for extent in buffer.shape))
    unstated = tuple(var for var in used if var in lengths and var not in in_shapes)
    statement = [Buffer("lengths", unstated)] if unstated else []
    return (*buffers, *statement, *(var for var in used if var not in lengths))
