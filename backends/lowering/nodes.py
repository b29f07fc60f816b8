"""The nodes that exist only while a program is lowered, and the program that the passes hand on."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Literal

import attrs

from loopwright.backends.lowering.placement import Placement
from loopwright.ir.dtypes import size_in_bytes
from loopwright.ir.expr import Buffer, Const, Expr, Var
from loopwright.ir.stmt import Block, For, ForKind, If, PrimFunc, Seq, Stmt, Store
from loopwright.ir.visit import free_variables, own_expressions, rewrite_stmt, walk, walk_expr

#: Loop annotations.
MAX_STEP = "pragma_auto_unroll_max_step"
UNROLL_EXPLICIT = "pragma_unroll_explicit"
PREFETCH = "prefetch"
#: Marks a loop that was asked to be vectorized, and carries nothing but reductions.
CARRIES_REDUCTION = "lowering.carries_reduction"
#: Mark the iterations beside a loop's interior: a few vectors at a constant position, or a few that run one by one.
FIXED_EDGE, SCALAR_EDGE = "lowering.fixed_edge", "lowering.scalar_edge"
#: Marks the copy of a loop that only the rows at an edge run.
RARE = "lowering.rare"
#: Marks a short loop that must be unrolled for an access to be cheap, or for an accumulator to have one address.
TAP = "lowering.tap"
#: The iterations of a serial loop that each trip runs.
UNROLL_FACTOR = "lowering.unroll_factor"

NOTHING = Seq(())


@attrs.frozen
class VectorUnit:
    """All that lowering asks of a target."""

    vector_bytes: int
    registers: int
    #: The narrowest element, in bytes, that one instruction loads or stores under a mask. None if there is none.
    masked_bytes: int | None
    #: Likewise, the narrowest that one instruction picks from anywhere in two registers of more than 16 bytes.
    shuffled_bytes: int | None = None

    def has_masks(self, dtype: str) -> bool:
        return self.masked_bytes is not None and size_in_bytes(dtype) >= self.masked_bytes


@attrs.frozen
class Program:
    """`func` on its way down. `notes` are the requests that a pass could not honour."""

    func: PrimFunc
    unit: VectorUnit
    params: tuple[Buffer | Var, ...]
    body: Stmt
    notes: tuple[str, ...] = ()
    #: Those that last for the whole call and have no `Allocate`, with their shapes.
    temporaries: Mapping[Buffer, tuple[Expr, ...]] = attrs.field(factory=dict)
    placements: Mapping[Buffer, Placement] = attrs.field(factory=dict)
    #: The names of the passes that have run.
    passes: tuple[str, ...] = ()

    def as_function(self) -> PrimFunc:
        """The program as it is now, for the analyses. It must still have its root block."""
        assert isinstance(self.body, Block)
        return self.func if self.body is self.func.body else attrs.evolve(self.func, body=self.body)

    def changed(self, body: Stmt, notes: list[str] | None = None) -> Program:
        if body is self.body and not notes:
            return self
        return attrs.evolve(self, body=body, notes=tuple(dict.fromkeys((*self.notes, *(notes or ())))))


@attrs.frozen(eq=False)
class FlatBuffer(Buffer):
    """A buffer whose last subscript counts elements. Any before it select rows, at symbolic `strides`.

    Rows never overlap. In a dense buffer, all that lies between two elements belongs to it too.
    """

    is_dense: bool = True
    is_streamed: bool = False


@attrs.frozen(cache_hash=True)
class Failure(Expr):
    """Evaluating this ends the call with a KernelError."""

    message: str
    dtype: str


@attrs.frozen(eq=False, repr=False)
class Abort(Stmt):
    """End the call with a KernelError."""

    message: str


@attrs.frozen(eq=False, repr=False)
class Allocate(Stmt):
    """Run `body` with storage for `buffer`, of the given `shape`. Its contents are unspecified."""

    buffer: Buffer
    body: Stmt
    shape: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Stmt, ...]:
        return (self.body,)

    def with_children(self, children: tuple[Stmt, ...]) -> Stmt:
        return Allocate(self.buffer, children[0], self.shape)


@attrs.frozen(eq=False, repr=False)
class Accumulate(Stmt):
    """Combine `term` into an element by `op`, in any order. It takes effect when the enclosing vector loop ends."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    op: str
    term: Expr
    #: Whether the vector loop may run without reaching this, so that the element may not exist.
    is_conditional: bool


@attrs.frozen(eq=False, repr=False)
class Search(Accumulate):
    """Find where `term` is at its "min" or its "max", and leave the element, which it will be compared to, as it is.

    When the enclosing vector loop ends, `span` narrows to a short range of `position` that holds the first such term
    and the last, as far as those are `wanted`. After a NaN, `span` keeps what it held.
    """

    span: Buffer
    position: Expr
    wanted: frozenset[Literal["first", "last"]]


@attrs.frozen(eq=False, repr=False)
class EdgeMask(If):
    """The whole body of a vector loop. Its condition holds in the first iteration."""

    def with_children(self, children: tuple[Stmt, ...]) -> Stmt:
        return EdgeMask(self.condition, children[0])


@attrs.frozen
class VectorPlan:
    """Run `lanes` iterations at once, a multiple of the `native` width of a register."""

    lanes: int
    native: int
    is_masked: bool
    is_unrolled: bool
    #: The instructions that the body takes for each register.
    size: int
    #: The loops that step from one strided vector to the one beside it.
    columns: frozenset[Var]
    #: Whether the last vector goes back over iterations that have run, in place of a mask or of scalars.
    overlaps: bool = False


@attrs.frozen(eq=False, repr=False)
class VectorLoop(For):
    """A loop whose iterations run in the lanes of vectors. The loops inside it have the same bounds in every lane."""

    plan: VectorPlan = attrs.field(kw_only=True)

    def with_body(self, body: Stmt) -> For:
        return attrs.evolve(self, body=body)


def written_buffers(stmt: Stmt) -> dict[Buffer, None]:
    """The buffers that `stmt` may write, as an ordered set."""
    found: dict[Buffer, None] | None = stmt.memo.get("lowering.written")
    if found is None:
        found = stmt.memo["lowering.written"] = {stmt.buffer: None} if isinstance(stmt, (Store, Accumulate)) else {}
        for child in stmt.children:
            found.update(written_buffers(child))
    return found


def expressions_under(stmt: Stmt) -> Iterator[Expr]:
    """Each different expression that `stmt` or a statement under it evaluates."""
    return walk_expr(*(expr for each in walk(stmt) for expr in own_expressions(each)))


def has_varying_allocation(stmt: Stmt) -> bool:
    """Whether a buffer under `stmt` has a size that is not constant. A substitution does not reach such a size."""
    return any(free_variables(*each.shape) for each in walk(stmt) if isinstance(each, Allocate))


def scalar_edge(loop: For) -> For:
    return marked(attrs.evolve(loop, kind=ForKind.SERIAL), SCALAR_EDGE)


def rarely_run(loop: For) -> For:
    return marked(attrs.evolve(loop, kind=ForKind.SERIAL), RARE)


def marked(loop: For, key: str) -> For:
    return attrs.evolve(loop, annotations={**loop.annotations, key: True})


def mark_taps(stmt: Stmt, variables: Collection[Var]) -> Stmt:
    if not variables:
        return stmt
    return rewrite_stmt(stmt, lambda s: marked(s, TAP) if isinstance(s, For) and s.var in variables else s)


def is_nothing(stmt: Stmt | None) -> bool:
    return stmt is None or (isinstance(stmt, Seq) and not stmt.stmts)


def guarded(condition: Expr, then: Stmt, otherwise: Stmt | None = None) -> Stmt:
    """An `If`, where one is needed."""
    if isinstance(condition, Const):
        return then if condition.value else otherwise or NOTHING
    return If(condition, then, None if is_nothing(otherwise) else otherwise)
