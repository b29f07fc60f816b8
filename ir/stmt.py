"""Statement nodes, functions and modules. All are immutable and compare by identity.

Every variable is defined once in a function, and every statement node stands in it once.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from loopwright.ir.errors import ArgumentError, brief
from loopwright.ir.expr import TRUE, ZERO, Buffer, Expr, Var
from loopwright.ir.hooks import specialized, to_text

#: Numbers, strings, booleans, and lists and dicts of those. Never changed in place.
Annotations = Mapping[str, Any]
#: The function attribute that names the constant parameters. Names outlive a change of shape or of layout.
CONSTANTS_KEY = "loopwright.constants"
#: TVM's attribute for the same, by position. It counts only where ours is absent.
LAYOUT_FREE_KEY = "layout_free_buffers"
#: The function attribute that counts the leading parameters which a frozen kernel passes by itself.
FROZEN_KEY = "loopwright.frozen"


@attrs.frozen(eq=False, repr=False)
class Stmt:
    """Something that runs."""

    #: Facts that analyses derived from this node alone. A changed copy starts with none.
    memo: dict[Any, Any] = attrs.field(init=False, factory=dict)

    @property
    def children(self) -> tuple[Stmt, ...]:
        return ()

    def with_children(self, children: tuple[Stmt, ...]) -> Stmt:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no memo."""
        return type(self), tuple(getattr(self, field.name) for field in attrs.fields(type(self)) if field.init)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Open a pickle of the first release, which held each node by its fields. Its memo is dropped."""
        type(self).__init__(self, **{name: value for name, value in fields.items() if name != "memo"})

    def __repr__(self) -> str:
        return to_text(self)


@attrs.frozen(eq=False, repr=False, getstate_setstate=False)
class Store(Stmt):
    """Write `value`, which has the buffer's type, to one element."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr


@attrs.frozen(eq=False, repr=False, getstate_setstate=False)
class Seq(Stmt):
    """Run `stmts` in order. Build it with `sequence`, so that it never nests or holds just one."""

    stmts: tuple[Stmt, ...]

    @property
    def children(self) -> tuple[Stmt, ...]:
        return self.stmts

    def with_children(self, children: tuple[Stmt, ...]) -> Stmt:
        return sequence(children)


@attrs.frozen(eq=False, repr=False, getstate_setstate=False)
class Let(Stmt):
    """Evaluate `value` once, as data, and run `body` with `var` holding it. It counts as a level of nesting."""

    var: Var
    value: Expr
    body: Stmt

    @property
    def children(self) -> tuple[Stmt, ...]:
        return (self.body,)

    def with_children(self, children: tuple[Stmt, ...]) -> Stmt:
        return Let(self.var, self.value, children[0])


@attrs.frozen(eq=False, repr=False, getstate_setstate=False)
class If(Stmt):
    """Run `then` if `condition` holds, and `otherwise` if not."""

    condition: Expr
    then: Stmt
    otherwise: Stmt | None = None

    @property
    def children(self) -> tuple[Stmt, ...]:
        return (self.then,) if self.otherwise is None else (self.then, self.otherwise)

    def with_children(self, children: tuple[Stmt, ...]) -> Stmt:
        return If(self.condition, *children)


@attrs.frozen(eq=False, repr=False, getstate_setstate=False)
class While(Stmt):
    """Run `body` for as long as `condition` holds. The condition is evaluated before each iteration."""

    condition: Expr
    body: Stmt

    @property
    def children(self) -> tuple[Stmt, ...]:
        return (self.body,)

    def with_children(self, children: tuple[Stmt, ...]) -> Stmt:
        return While(self.condition, children[0])


class ForKind(enum.Enum):
    """How a loop's iterations run. Each value is the TVMScript spelling."""

    SERIAL = "serial"
    PARALLEL = "parallel"
    VECTORIZED = "vectorized"
    UNROLLED = "unroll"
    THREAD_BINDING = "thread_binding"

    @property
    def is_concurrent(self) -> bool:
        return self not in (ForKind.SERIAL, ForKind.UNROLLED)


@attrs.frozen(eq=False, repr=False, getstate_setstate=False)
class For(Stmt):
    """Run `body` once for each value of `var` in range(start, start + extent). `thread` is a bound loop's axis."""

    var: Var
    extent: Expr
    body: Stmt
    kind: ForKind = ForKind.SERIAL
    start: Expr = ZERO
    thread: str | None = None
    annotations: Annotations = attrs.field(factory=dict)

    @property
    def children(self) -> tuple[Stmt, ...]:
        return (self.body,)

    def with_children(self, children: tuple[Stmt, ...]) -> Stmt:
        return self.with_body(children[0])

    def with_body(self, body: Stmt) -> For:
        return For(self.var, self.extent, body, self.kind, self.start, self.thread, self.annotations)


class IterKind(enum.Enum):
    """What a block claims about an iterator. Each value is the TVMScript spelling."""

    SPATIAL = "spatial"
    REDUCE = "reduce"
    SCAN = "scan"
    OPAQUE = "opaque"


@attrs.frozen(eq=False)
class BlockIter:
    """An iterator of a block, declared over range(start, start + extent)."""

    var: Var
    extent: Expr
    kind: IterKind = IterKind.SPATIAL
    start: Expr = ZERO


@attrs.frozen
class Region:
    """A box of `buffer`: along each axis, a start and an extent."""

    buffer: Buffer
    spans: tuple[tuple[Expr, Expr], ...]


@attrs.frozen(eq=False, repr=False, getstate_setstate=False)
class Block(Stmt):
    """Where `predicate` holds, give each of `iters` its binding and run `body`.

    `init` runs before the body at the instance where every reduce iterator is at its start. If the reduce domain is
    empty, it runs once for each spatial point instead. `allocations` hold zeros each time that the block is entered.
    The declared reads and writes are claims, or None where the program makes none. They number the block's buffers for
    primitives, and no analysis trusts them. `identity` is shared by every changed copy of one block.
    """

    name: str
    iters: tuple[BlockIter, ...]
    bindings: tuple[Expr, ...]
    body: Stmt
    predicate: Expr = TRUE
    init: Stmt | None = None
    allocations: tuple[Buffer, ...] = ()
    declared_reads: tuple[Region, ...] | None = attrs.field(default=None, alias="reads")
    declared_writes: tuple[Region, ...] | None = attrs.field(default=None, alias="writes")
    annotations: Annotations = attrs.field(factory=dict)
    identity: object = attrs.field(factory=object)

    @property
    def declared_buffers(self) -> list[Buffer]:
        """The buffer of each declared read and write."""
        return [region.buffer for region in (*(self.declared_reads or ()), *(self.declared_writes or ()))]

    @property
    def children(self) -> tuple[Stmt, ...]:
        return (self.body,) if self.init is None else (self.init, self.body)

    def with_children(self, children: tuple[Stmt, ...]) -> Stmt:
        init = children[0] if len(children) == 2 else None
        return Block(
            self.name, self.iters, self.bindings, children[-1], self.predicate, init, self.allocations,
            self.declared_reads, self.declared_writes, self.annotations, self.identity,
        )  # fmt: skip


def sequence(stmts: Iterable[Stmt]) -> Stmt:
    """The statements in order, as one."""
    flat: list[Stmt] = []
    for stmt in stmts:
        if isinstance(stmt, Seq):
            flat.extend(stmt.stmts)
        else:
            flat.append(stmt)
    return flat[0] if len(flat) == 1 else Seq(tuple(flat))


def statements(stmt: Stmt) -> tuple[Stmt, ...]:
    """The inverse of `sequence`."""
    return stmt.stmts if isinstance(stmt, Seq) else (stmt,)


@attrs.frozen(eq=False, repr=False)
class PrimFunc:
    """A program. Its body is a block named "root" with no iterators.

    A variable in a parameter's shape or strides is a size: the arguments give its value.
    """

    params: tuple[Buffer | Var, ...]
    body: Block
    name: str = "main"
    attributes: Annotations = attrs.field(factory=dict)

    def script(self) -> str:
        """The program as TVMScript text, which `parse` reads back."""
        return to_text(self)

    def specialize(self, values: Mapping[Any, Any] | None = None, /, **named: Any) -> PrimFunc:
        """The program with some sizes, strides or scalar parameters fixed. Keys are names, variables or buffers.

        A variable takes a number; a scalar parameter that is fixed leaves the signature. A buffer takes a shape, a
        pair of a shape and strides in elements, or an array, which gives both.
        """
        func: PrimFunc = specialized(self, {} if values is None else values, named)
        return func

    def with_constants(self, *params: str | Buffer) -> PrimFunc:
        """The same program, with these array parameters marked as unchanging. The mark is part of its text.

        A schedule may then pack them in stages of their own, which `kernel.freeze` runs only once.
        """
        marked = self.constants | {self._find_array(getattr(param, "name", param)) for param in params}
        if written := next((buffer for buffer in self._written() if buffer in marked), None):
            raise ArgumentError(f"parameter {written.name} cannot be a constant, because {self.name} writes it")
        names = [param.name for param in self.params if param in marked]
        return attrs.evolve(self, attributes={**self.attributes, CONSTANTS_KEY: names}) if names else self

    @property
    def constants(self) -> frozenset[Buffer]:
        """The parameters that `with_constants` marked, or else the inputs among TVM's `layout_free_buffers`."""
        if CONSTANTS_KEY not in self.attributes and isinstance(free := self.attributes.get(LAYOUT_FREE_KEY), Sequence):
            listed = (param for at, param in enumerate(self.params) if at in [*free] and isinstance(param, Buffer))
            return frozenset(listed).difference(self._written())
        names = self.attributes.get(CONSTANTS_KEY, ())
        return frozenset(map(self._find_array, names if isinstance(names, list | tuple) else [names]))

    def _written(self) -> Iterator[Buffer]:
        pending: list[Stmt] = [self.body]
        while pending:
            if isinstance(stmt := pending.pop(), Store):
                yield stmt.buffer
            pending.extend(stmt.children)

    def _find_array(self, name: object) -> Buffer:
        matches = [param for param in self.params if isinstance(name, str) and param.name == name]
        if len(matches) != 1:
            amount, choices = "more than one" if matches else "no", ", ".join(param.name for param in self.params)
            raise ArgumentError(f"{self.name} has {amount} parameter {brief(name)} to make constant; it has {choices}")
        if not isinstance(matches[0], Buffer):
            raise ArgumentError(f"parameter {name} is a scalar; fix it with func.specialize({name}=...) instead")
        return matches[0]

    def __repr__(self) -> str:
        return self.script()


@attrs.frozen(eq=False, repr=False)
class IRModule:
    """Functions by name."""

    functions: Mapping[str, PrimFunc]

    def __getitem__(self, name: str) -> PrimFunc:
        if name not in self.functions:
            raise ArgumentError(
                f"the module has no function {brief(name)}; it has {', '.join(map(repr, self.functions))}"
            )
        return self.functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.functions)

    def __len__(self) -> int:
        return len(self.functions)

    def script(self) -> str:
        """The module as TVMScript text, which `parse` reads back."""
        return to_text(self)

    def __repr__(self) -> str:
        return self.script()
