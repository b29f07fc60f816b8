"""What a statement is apart from its names: two that differ only in those have the same digest."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import attrs

from loopwright.backends.lowering.nodes import PREFETCH
from loopwright.ir.arith.atoms import to_do_first
from loopwright.ir.arith.index import Atom, Index, Opaque, Product
from loopwright.ir.dtypes import is_float
from loopwright.ir.expr import Binary, Buffer, Call, Cast, Const, Expr, Load, Select, Var
from loopwright.ir.stmt import Block, For, If, Let, Seq, Stmt, Store, While
from loopwright.ir.visit import fold_expr, walk


@attrs.frozen
class Digest:
    """The lists are in order of first appearance, so they correspond between statements of one digest."""

    value: bytes
    buffers: tuple[Buffer, ...]
    #: The variables that it uses and does not define, with those in the shapes and strides of its buffers.
    free: tuple[Var, ...]
    #: Every name in it, of a buffer, a variable or a block.
    names: tuple[str, ...]


def digest_of(stmt: Stmt) -> Digest:
    found: Digest | None = stmt.memo.get("nests.digest")
    if found is None:
        writer = DigestWriter()
        for inner in walk(stmt):
            writer.statement(inner)
        found = stmt.memo["nests.digest"] = writer.finish()
    return found


class DigestWriter:
    """Describes each node by its fields and the numbers of its parts. Equal descriptions get one number."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._entries: list[object] = []
        self._buffers: dict[Buffer, int] = {}
        self._variables: dict[Var, int] = {}
        self._atoms: dict[Atom, int] = {}
        self._defined: set[Var] = set()
        self._blocks: list[str] = []
        self._prefetched: list[dict[Any, Any]] = []

    def add(self, *fields: object) -> None:
        """Record `fields`, whose `repr` must say all about them."""
        self._entries.append(fields)

    def finish(self) -> Digest:
        # Which buffers share a name matters, since a prefetch and the message of a failure know a buffer by its name.
        names = [buffer.name for buffer in self._buffers]
        first = {name: number for number, name in reversed(list(enumerate(names)))}
        self.add([first[name] for name in names])
        self.add([[(first.get(name), count) for name, count in request.items()] for request in self._prefetched])
        digest = hashlib.sha256(repr((list(self._numbers), self._entries)).encode()).digest()
        names += [*(var.name for var in self._variables), *self._blocks, *map(repr, self._prefetched)]
        free = tuple(var for var in self._variables if var not in self._defined)
        return Digest(digest, tuple(self._buffers), free, tuple(names))

    def statement(self, stmt: Stmt) -> None:
        """Record `stmt` without its children. A block's claims of what it reads and writes shape no code."""
        match stmt:
            case Store():
                self.add("store", self.buffer(stmt.buffer), self.expressions((*stmt.indices, stmt.value)))
            case For():
                self._defined.add(stmt.var)
                annotations = dict(stmt.annotations)
                if isinstance(annotations.get(PREFETCH), dict):
                    self._prefetched.append(annotations[PREFETCH])
                    annotations[PREFETCH] = {}
                parts = self.expressions((stmt.var, stmt.start, stmt.extent))
                self.add("for", stmt.kind.value, stmt.thread, parts, annotations)
            case Block():
                self._defined.update(axis.var for axis in stmt.iters)
                self._blocks.append(stmt.name)
                axes = [(axis.kind.value, self.expressions((axis.var, axis.start, axis.extent))) for axis in stmt.iters]
                parts, owned = self.expressions((*stmt.bindings, stmt.predicate)), map(self.buffer, stmt.allocations)
                self.add("block", axes, parts, list(owned), len(stmt.children), dict(stmt.annotations))
            case Let():
                self._defined.add(stmt.var)
                self.add("let", self.expressions((stmt.var, stmt.value)))
            case If():
                self.add("if", self.expressions((stmt.condition,)), len(stmt.children))
            case While():
                self.add("while", self.expressions((stmt.condition,)))
            case Seq():
                self.add("seq", len(stmt.children))
            case _:
                raise AssertionError(f"no digest for a {type(stmt).__name__}")

    def buffer(self, buffer: Buffer) -> int:
        if buffer not in self._buffers:
            self._buffers[buffer] = len(self._buffers)
            strides = buffer.strides and self.expressions(buffer.strides)
            self.add(
                "buffer", self._buffers[buffer], buffer.dtype, buffer.scope, self.expressions(buffer.shape), strides
            )
        return self._buffers[buffer]

    def expressions(self, exprs: Iterable[Expr]) -> tuple[int, ...]:
        return tuple([self._atom(e) if type(e) is Var else fold_expr(e, self._node, _data_operands) for e in exprs])

    def _number(self, *description: Hashable) -> int:
        return self._numbers.setdefault(description, len(self._numbers))

    def _node(self, node: Expr, operands: Sequence[int]) -> int:
        match node:
            case Var():
                return self._number("var", self._variables.setdefault(node, len(self._variables)), node.dtype)
            case Const():
                return self._number(node.dtype, struct.pack("d", node.value) if is_float(node.dtype) else node.value)
            case Index():
                if operands:
                    self._atoms.update(zip([x for x in node.leaves if type(x) is Opaque], operands, strict=True))
                return self._index(node)
            case Load():
                return self._number("load", self.buffer(node.buffer), *operands)
            case Binary() | Call():
                return self._number(type(node).__name__, node.op, node.dtype, *operands)
            case Cast():
                return self._number("cast", node.dtype, *operands)
            case Select():
                return self._number("select", node.lazy, *operands)
            case _:
                raise AssertionError(f"no digest for a {type(node).__name__}")

    def _index(self, index: Index) -> int:
        return self._number("index", index.constant, *[(self._atom(a), scale) for a, scale in index.terms.items()])

    def _atom(self, atom: Atom) -> int:
        if atom not in self._atoms:
            for inner in to_do_first(atom, self._atoms):
                self._atom(inner)
            if isinstance(atom, Var):
                self._atoms[atom] = self._node(atom, ())
            elif isinstance(atom, Product):
                self._atoms[atom] = self._number("product", *map(self._atom, atom.factors))
            else:
                fields = (self._index(x) if isinstance(x, Index) else x for x in attrs.astuple(atom, recurse=False))
                self._atoms[atom] = self._number(type(atom).__name__, *fields)
        return self._atoms[atom]


def _data_operands(node: Expr) -> Sequence[Expr]:
    return node.data if type(node) is Index else node.operands
