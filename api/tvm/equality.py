"""Comparing programs up to the names of their variables, buffers and blocks.

Each program is read as a sequence of facts, in which a variable or a buffer is known by when it first appears.
Index arithmetic is compared in its normal form, so a scheduled program equals one that is written out.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs

from loopwright.ir.analysis.declared_regions import block_reads, block_writes
from loopwright.ir.arith.index import is_index_comparison, to_index
from loopwright.ir.builders.values import Value
from loopwright.ir.errors import ArgumentError, LoopwrightError, brief
from loopwright.ir.expr import Binary, Buffer, Cast, Const, Expr, Load, Var
from loopwright.ir.operators import plain
from loopwright.ir.stmt import CONSTANTS_KEY, LAYOUT_FREE_KEY, Block, BlockIter, IRModule, PrimFunc, Region, Stmt
from loopwright.ir.visit import rewrite_expr

#: The fields that hold index arithmetic, and those that hold only names.
_INDEX_FIELDS = frozenset({"indices", "start", "extent", "bindings", "spans", "shape", "strides"})
_NAME_FIELDS = frozenset({"name", "identity", "memo"})
#: The fields that define what stands in them.
_DEFINING_FIELDS = frozenset({"params", "var", "allocations"})
#: Attributes that hold a name, or that are true of every function here. Constants are compared by position.
_IGNORED = frozenset({"global_symbol", "s_tir", "tir.noalias", "tirx.noalias", CONSTANTS_KEY, LAYOUT_FREE_KEY})
_COMPARABLE = (IRModule, PrimFunc, Stmt, Expr, Value, Buffer, BlockIter, Region, list, tuple, int, float, str)
#: Variables and buffers hash by identity, so all hashes must use the same ones.
_HASHED_STAND_INS: dict[object, Any] = {}


class DifferenceError(LoopwrightError, ValueError):
    """Two programs were asserted to be equal, and are not."""


class _Fact(NamedTuple):
    """`key` is what is compared. `part` is the `field` of `owner` that it came from."""

    key: object
    part: object
    field: str
    owner: object


def structural_equal(lhs: object, rhs: object, map_free_vars: bool = False) -> bool:
    """Whether two modules, functions, statements or expressions are the same up to names.

    In statements and expressions, variables and buffers from outside must be the same ones, unless `map_free_vars`.
    """
    return _find_difference(lhs, rhs, map_free_vars) is None


def assert_structural_equal(lhs: object, rhs: object, map_free_vars: bool = False) -> None:
    """Raise a ValueError that shows the first difference, unless `structural_equal` holds."""
    if (pair := _find_difference(lhs, rhs, map_free_vars)) is not None:
        raise DifferenceError(f"the programs differ:\n  left:  {_describe(pair[0])}\n  right: {_describe(pair[1])}")


def structural_hash(node: object, map_free_vars: bool = False) -> int:
    """A number that is the same for all that `structural_equal` finds equal. Like `hash`, it holds in one process."""
    _check_comparable(node)
    return hash(tuple(fact.key for fact in _Reader(_HASHED_STAND_INS, map_free_vars).facts(node)))


def _check_comparable(part: object) -> None:
    if not isinstance(part, _COMPARABLE):
        hint = "; pass sch.mod" if hasattr(part, "trace") else ""
        raise ArgumentError(f"only programs and their parts can be compared, not {brief(part)}{hint}")


def _describe(fact: _Fact) -> str:
    part = _first_line(fact.part) + (f" of {fact.part.dtype}" if isinstance(fact.part, Var | Buffer) else "")
    return part if fact.owner is None else f"{part}, as the {fact.field} of {_first_line(fact.owner)}"


def _first_line(part: object) -> str:
    match part:
        case PrimFunc() | Buffer() | Block():
            return f"{type(part).__name__} {part.name}"
        case BlockIter():
            return f"axis {part.var.name}"
        case Region():
            return f"a region of {part.buffer.name}"
        case IRModule():
            return f"a module of {', '.join(part)}"
        case tuple() | list():
            return f"{len(part)} item(s)"
    return "`" + str(part).partition("\n")[0][:200] + "`"


def _find_difference(lhs: object, rhs: object, map_free_vars: bool) -> tuple[_Fact, _Fact] | None:
    _check_comparable(lhs)
    _check_comparable(rhs)
    stand_ins: dict[object, Any] = {}
    facts = (_Reader(stand_ins, map_free_vars).facts(side) for side in (lhs, rhs))
    return next(((a, b) for a, b in zip(*facts, strict=True) if a.key != b.key), None)


class _Reader:
    """Reads one side. Both sides share `stand_ins`, so that equal positions get the same variable or buffer."""

    def __init__(self, stand_ins: dict[object, Any], map_free_vars: bool) -> None:
        self._stand_ins, self._maps_free = stand_ins, map_free_vars
        self._known: dict[Var | Buffer, Any] = {}
        self._numbers = itertools.count()
        self._declared: list[Buffer] = []

    def facts(self, root: object) -> Iterator[_Fact]:
        pending: list[tuple[Any, str, object]] = [(root, "", None)]
        while pending:
            part, field, owner = pending.pop()
            key, children = self._open(part.expr if isinstance(part, Value) else part, field, owner)
            yield _Fact(key, part, field, owner)
            # A buffer's declaration is read where the buffer first appears.
            children += [child for buffer in self._declared for child in _fields(buffer)]
            self._declared.clear()
            pending += reversed(children)

    def _open(self, part: Any, field: str, owner: object) -> tuple[object, list[tuple[Any, str, object]]]:
        match part:
            case Var() | Buffer() if field not in _INDEX_FIELDS:
                return self._stand_in(part, field in _DEFINING_FIELDS), []
            case Expr():
                expr = rewrite_expr(plain(part), self._canonical)
                return to_index(expr) if field in _INDEX_FIELDS else expr, []
            case tuple() | list():
                return (tuple, len(part)), [(item, field, owner) for item in part]
            case Mapping():
                return tuple(sorted(part)), [(part[key], f"{field} {key!r}", owner) for key in sorted(part)]
            case IRModule():
                return (IRModule, *sorted(part)), [(part[name], "", None) for name in sorted(part)]
            case PrimFunc():
                self._known, self._maps_free = {}, True
                return PrimFunc, _fields(part)
            case Stmt() | BlockIter() | Region():
                return type(part), _fields(part)
        return part, []

    def _stand_in(self, item: Var | Buffer, is_defined_here: bool = False) -> Any:
        if item not in self._known:
            if not is_defined_here and not self._maps_free:
                return item
            key = (next(self._numbers), type(item), item.dtype)
            self._known[item] = self._stand_ins.setdefault(key, attrs.evolve(item))
            self._declared += [item] if isinstance(item, Buffer) else []
        return self._known[item]

    def _canonical(self, node: Expr) -> Expr:
        match node:
            case Var():
                found: Var = self._stand_in(node)
                return found
            case Load():
                return Load(self._stand_in(node.buffer), tuple(map(to_index, node.indices)))
            case Binary() if is_index_comparison(node):
                return Binary(node.op, to_index(node.a), to_index(node.b), node.dtype)
            case Cast(value=Const() as value) if value.dtype == node.dtype:
                return value
        return node


def _fields(node: Any) -> list[tuple[Any, str, object]]:
    """What a node holds. What it defines comes before the uses."""
    values = {field.alias or field.name: getattr(node, field.name) for field in attrs.fields(type(node))}
    if isinstance(node, Block):
        is_root = node.name == "root" and not node.iters
        values |= {"reads": () if is_root else block_reads(node), "writes": () if is_root else block_writes(node)}
    elif isinstance(node, PrimFunc):
        constants = node.constants
        values["attributes"] = {key: value for key, value in node.attributes.items() if key not in _IGNORED}
        values["constants"] = [param in constants for param in node.params]
    last = ("init", "body", "reads", "writes")
    names = sorted((name for name in values if name not in _NAME_FIELDS), key=lambda name: name in last)
    return [(values[name], name, node) for name in names]
