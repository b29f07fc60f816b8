"""Refuse an access that is proved out of bounds, and guard each one that is not proved inside with a failure."""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.backends.lowering.failures import OUT_OF_BOUNDS
from loopwright.backends.lowering.nodes import Abort, Allocate, Failure, Program
from loopwright.ir.arith.conditions import negate
from loopwright.ir.arith.index import Index, constant, of_atom, opaque, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.arith.symbolic_bounds import relax, varies
from loopwright.ir.errors import BuildError
from loopwright.ir.expr import LOGICAL, Binary, Buffer, Expr, Load, Select, Var, is_index
from loopwright.ir.stmt import For, If, Let, Stmt, Store, While
from loopwright.ir.trampoline import Recursion, each, trampoline
from loopwright.ir.visit import (
    conjunction,
    fold_expr,
    map_children,
    map_own_expressions,
    may_load,
    rebuild,
)

#: The loops around a place that runs at each point of their box, or None for any other place.
_Box = frozenset[Var] | None
#: A shared node is checked under this many different guards, and then once for all, as if it had none.
_MAX_GUARDS = 4
#: With more facts than this, a guard is used without the guards around it.
_MAX_FACTS = 16


def check_bounds(program: Program) -> Program:
    return program.changed(_Checker().statement(program.body, Ranges.of(program.func), frozenset()))


class _Checker:
    def __init__(self) -> None:
        self._shapes: dict[Buffer, tuple[Expr, ...]] = {}

    def statement(self, stmt: Stmt, ranges: Ranges, box: _Box) -> Stmt:
        stmt = map_own_expressions(stmt, lambda expr: self.expression(expr, ranges, box))
        match stmt:
            case Store():
                inside = self.find_condition(stmt.buffer, stmt.indices, ranges, box, "writes")
                return stmt if inside is None else If(inside, stmt, Abort(_message("writes", stmt.buffer)))
            case For():
                bounds = to_index(stmt.start), to_index(stmt.extent)
                is_box = box is not None and _grows(bounds[1]) and not any(varies(bound, box) for bound in bounds)
                inner = box | {stmt.var} if box is not None and is_box else None
                return stmt.with_body(self.statement(stmt.body, ranges.with_loop(stmt.var, *bounds), inner))
            case If():
                then = self.statement(stmt.then, ranges.assuming(stmt.condition), None)
                otherwise = stmt.otherwise and self.statement(
                    stmt.otherwise, ranges.assuming(negate(stmt.condition)), None
                )
                return If(stmt.condition, then, otherwise)
            case Let() if is_index(stmt.var):
                low, high = ranges.bounds(opaque(stmt.value))
                inside_let = ranges.with_loop(stmt.var, constant(low), constant(high - low + 1))
                return Let(stmt.var, stmt.value, self.statement(stmt.body, inside_let, None))
            case While():
                box = None
            case Allocate():
                self._shapes[stmt.buffer] = stmt.shape
        return map_children(stmt, lambda child: self.statement(child, ranges, box))

    def expression(self, expr: Expr, ranges: Ranges, box: _Box) -> Expr:
        return _LoadGuards(self, ranges).add_to(expr, box) if may_load(expr) else expr

    def is_plainly_inside(self, load: Load, ranges: Ranges) -> bool:
        for subscript, length in zip(load.indices, self._shapes.get(load.buffer, load.buffer.shape), strict=True):
            (low, high), size = ranges.bounds(to_index(subscript)), to_index(length)
            if size.terms or low < 0 or high >= size.constant:
                return False
        return True

    def find_condition(
        self, buffer: Buffer, indices: tuple[Expr, ...], ranges: Ranges, box: _Box, verb: str
    ) -> Expr | None:
        """What must be checked at run time for the access to lie inside."""
        checks = []
        for axis, (subscript, length) in enumerate(zip(indices, self._shapes.get(buffer, buffer.shape), strict=True)):
            index, size = to_index(subscript), to_index(length)
            low, high = ranges.bounds(index)
            if not size.terms and low >= 0 and high < size.constant:
                continue
            for margin in (index, size - 1 - index):
                if not ranges.is_nonnegative(margin):
                    if box is not None and _goes_negative(margin, box, ranges):
                        side = "below 0" if margin is index else f"past the extent {length}"
                        raise BuildError(f"{_message(verb, buffer)}: index {index} on axis {axis} goes {side}")
                    checks.append(
                        Binary("<=", constant(0), index, "bool")
                        if margin is index
                        else Binary("<", index, size, "bool")
                    )
        return conjunction(checks) if checks else None


class _LoadGuards:
    """Guards the loads of one expression. The guards that it has already may prove them inside."""

    def __init__(self, checker: _Checker, ranges: Ranges) -> None:
        self._checker, self._ranges = checker, ranges
        self._doubtful: set[Expr] = set()  # The nodes over a load that constant bounds do not settle.
        self._done: dict[Expr, dict[Ranges, Expr]] = {}
        self._negated: dict[Expr, Expr] = {}

    def add_to(self, expr: Expr, box: _Box) -> Expr:
        if not fold_expr(expr, self._mark, lambda node: node.data if type(node) is Index else node.operands):
            return expr
        return trampoline(self._visit(expr, self._ranges, box))

    def _mark(self, node: Expr, below: Sequence[bool]) -> bool:
        if found := any(below) or (type(node) is Load and not self._checker.is_plainly_inside(node, self._ranges)):
            self._doubtful.add(node)
        return found

    def _visit(self, node: Expr, ranges: Ranges, box: _Box) -> Recursion[Expr]:
        if node not in self._doubtful:
            return node
        versions = self._done.setdefault(node, {})
        if ranges not in versions and len(versions) >= _MAX_GUARDS:
            ranges, box = self._ranges, None
        if ranges not in versions:
            versions[ranges] = yield self._rewrite(node, ranges, box)
        return versions[ranges]

    def _visit_where(self, guard: Expr, holds: bool, node: Expr, ranges: Ranges) -> Recursion[Expr]:
        if node not in self._doubtful:
            return node
        outer = ranges if len(ranges.facts) <= _MAX_FACTS else self._ranges
        return (yield from self._visit(node, outer.assuming(guard if holds else negate(guard, self._negated)), None))

    def _rewrite(self, node: Expr, ranges: Ranges, box: _Box) -> Recursion[Expr]:
        if isinstance(node, Index):
            data = yield from each(self._visit(inner, ranges, box) for inner in node.data)
            new = dict(zip(node.data, data, strict=True))
            return node.map_leaves(lambda leaf: None if isinstance(leaf, Var) else opaque(new[leaf.expr]))
        calls = [self._visit(operand, ranges, box) for operand in node.operands]
        if isinstance(node, Select) and node.lazy:
            calls[1] = self._visit_where(node.condition, True, node.if_true, ranges)
            calls[2] = self._visit_where(node.condition, False, node.if_false, ranges)
        elif isinstance(node, Binary) and node.op in LOGICAL:
            calls[1] = self._visit_where(node.a, node.op == "and", node.b, ranges)
        node = rebuild(node, (yield from each(calls)))
        if not isinstance(node, Load):
            return node
        inside = self._checker.find_condition(node.buffer, node.indices, ranges, box, "reads")
        return Select(inside, node, Failure(_message("reads", node.buffer), node.dtype), lazy=True) if inside else node


def _message(verb: str, buffer: Buffer) -> str:
    return OUT_OF_BOUNDS[verb].format(buffer.name)


def _grows(extent: Index) -> bool:
    """Whether a loop of this extent runs once the sizes are large. Any other may be one that no valid call enters."""
    return all(type(atom) is Var and scale > 0 for atom, scale in extent.terms.items())


def _goes_negative(margin: Index, box: frozenset[Var], ranges: Ranges) -> bool:
    """Whether it is proved that `margin` is negative at some point of the box."""
    if margin.has_data:
        return False
    if all(type(atom) is Var or not varies(of_atom(atom), box) for atom in margin.terms):
        margin = relax(margin, box, ranges, upward=False) or margin  # A linear index reaches its bound at a corner.
    return ranges.is_nonnegative(-margin - 1)
