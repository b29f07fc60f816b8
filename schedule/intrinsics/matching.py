"""Matching a loop nest against the description of a tensor intrinsic, and finding where the operands lie."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import attrs

from loopwright.ir.arith.conditions import compare
from loopwright.ir.arith.index import Index, constant, opaque, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.dtypes import is_integer
from loopwright.ir.expr import TRUE, Binary, Buffer, Cast, Expr, Load, Var, find_constant, is_index
from loopwright.ir.stmt import Block, For, If, IterKind, Let, PrimFunc, Seq, Stmt, Store, While, sequence
from loopwright.ir.visit import (
    conjunction,
    is_index_comparison,
    loads_in,
    map_children,
    own_expressions,
    substitute_stmt,
)

_COMMUTATIVE = frozenset({"+", "*", "&", "|", "^", "==", "!="})
#: The most arrangements of commuting operands that are tried.
_MOST_ARRANGEMENTS = 256

#: An access in the description, the one in the program that it matches, and the ranges of the loops around that.
_Pair = tuple[Load, Load, Ranges]
#: Two expressions that must match, and the ranges of the loops around them.
_Goal = tuple[Expr, Expr, Ranges]


class NoMatchError(Exception):
    """Says where a nest and a description differ. `tensorize` turns it into a refusal."""


@attrs.frozen
class View:
    """A window of `buffer` that starts at `origin`. `axes` maps each of its axes longer than 1 to the buffer's."""

    buffer: Buffer
    origin: tuple[Index, ...]
    axes: Mapping[int, int]

    def element(self, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        moves = {axis: to_index(indices[own]) for own, axis in self.axes.items()}
        return tuple((start + moves.get(axis, 0)).compact() for axis, start in enumerate(self.origin))


def match_description(description: PrimFunc, body: Stmt, entry: Ranges) -> dict[Buffer, View]:
    """For each parameter of `description`, the window in which `body` does just what the description does."""
    inner: set[Var] = set()
    params = [param for param in description.params if isinstance(param, Buffer)]
    goals = list(_match_statements(_without_blocks(description.body), _without_blocks(body), entry, inner))
    first_error = NoMatchError("its values are computed in another way")
    arrangements = itertools.islice(_match_all(goals), _MOST_ARRANGEMENTS)
    for number, pairs in enumerate(arrangements):
        try:
            return {param: _find_view(param, pairs, inner) for param in params}
        except NoMatchError as error:
            first_error = first_error if number else error
    if unmatched := next((goal for goal in goals if next(_match(*goal), None) is None), None):
        raise NoMatchError(
            f"it has {unmatched[1]} of type {unmatched[1].dtype} where the description has {unmatched[0]}"
        )
    raise first_error


def _without_blocks(stmt: Stmt) -> Stmt:
    """The same computation in plain loops and conditions, with no loop of one iteration."""
    if isinstance(stmt, For) and find_constant(stmt.extent) == 1 and is_index(stmt.start):
        return _without_blocks(substitute_stmt(stmt.body, {stmt.var: stmt.start}))
    if not isinstance(stmt, Block):
        return map_children(stmt, _without_blocks)
    if stmt.allocations or not all(map(is_index, stmt.bindings)):
        raise NoMatchError(f'block "{stmt.name}" has buffers of its own, or iterators that are read from data')
    body = stmt.body
    if stmt.init is not None:
        reduced = (it for it in stmt.iters if it.kind is IterKind.REDUCE)
        is_first = conjunction(compare("==", to_index(it.var), to_index(it.start)) for it in reduced)
        body = sequence([If(is_first, stmt.init), body])
    body = substitute_stmt(body, {it.var: binding for it, binding in zip(stmt.iters, stmt.bindings, strict=True)})
    return _without_blocks(body if stmt.predicate == TRUE else If(stmt.predicate, body))


def _describe(stmt: Stmt) -> str:
    match stmt:
        case For():
            return f"loop {stmt.var.name} of extent {stmt.extent}"
        case If():
            return f"the condition {stmt.condition}"
        case While():
            return "a while loop"
        case Store():
            return f"a store to {stmt.buffer.name}"
        case Seq():
            return f"{len(stmt.stmts)} statements"
        case _:
            return "a named value"


def _match_statements(wanted: Stmt, found: Stmt, ranges: Ranges, inner: set[Var]) -> Iterator[_Goal]:
    """The expressions that must match, in the variables of `found`. Those that it defines are added to `inner`."""
    is_alike = type(wanted) is type(found) and len(wanted.children) == len(found.children)
    if isinstance(wanted, For) and isinstance(found, For):
        is_alike = to_index(wanted.extent) == to_index(found.extent) and is_index(found.start)
    if not is_alike:
        raise NoMatchError(f"it has {_describe(found)} where the description has {_describe(wanted)}")
    values: dict[Var, Expr] = {}
    if isinstance(wanted, For) and isinstance(found, For):
        values[wanted.var] = to_index(found.var) - to_index(found.start) + to_index(wanted.start)
        ranges = ranges.with_loop(found.var, found.start, found.extent)
        inner.add(found.var)
    elif isinstance(wanted, Store) and isinstance(found, Store):
        yield Load(wanted.buffer, wanted.indices), Load(found.buffer, found.indices), ranges
        yield wanted.value, found.value, ranges
    else:
        yield from ((a, b, ranges) for a, b in zip(own_expressions(wanted), own_expressions(found), strict=True))
        if isinstance(wanted, Let) and isinstance(found, Let):
            values[wanted.var] = found.var
            inner.add(found.var)
    for a, b in zip(wanted.children, found.children, strict=True):
        yield from _match_statements(substitute_stmt(a, values), b, ranges, inner)


def _match_all(goals: Sequence[_Goal]) -> Iterator[list[_Pair]]:
    choices = [list(itertools.islice(_match(*goal), _MOST_ARRANGEMENTS)) for goal in goals]
    return ([pair for pairs in chosen for pair in pairs] for chosen in itertools.product(*choices))


def _match(wanted: Expr, found: Expr, ranges: Ranges) -> Iterator[list[_Pair]]:
    """Each way in which the two are the same but for the buffers and subscripts of their loads."""
    if wanted.dtype != found.dtype:
        return
    if isinstance(wanted, Load) and isinstance(found, Load):
        yield [(wanted, found, ranges)]
    elif is_index_comparison(wanted) and is_index_comparison(found):
        if ranges.simplify_condition(wanted) == ranges.simplify_condition(found):
            yield []
    elif (index := _as_index(wanted)) is not None and (other := _as_index(found)) is not None:
        if index == other:
            yield []
    elif _are_equal_integers(wanted, found, ranges):
        yield []
    elif not wanted.operands:
        if wanted == found:
            yield []
    elif len(wanted.operands) == len(found.operands) and _is_same_operation(wanted, found):
        may_swap = isinstance(found, Binary) and found.op in _COMMUTATIVE
        for operands in (found.operands, found.operands[::-1])[: 1 + may_swap]:
            yield from _match_all([(a, b, ranges) for a, b in zip(wanted.operands, operands, strict=True)])


def _are_equal_integers(wanted: Expr, found: Expr, ranges: Ranges) -> bool:
    """Whether integer arithmetic on the loops has one value in both, as (4 * t + u) % 4 and u % 4 do."""
    if not is_integer(wanted.dtype) or not wanted.operands or loads_in(wanted, found):
        return False
    a, b = (ranges.simplify(opaque(each)) for each in (wanted, found))
    return not a.has_data and ranges.simplify(a - b) == 0


def _is_same_operation(wanted: Expr, found: Expr) -> bool:
    return type(wanted) is type(found) and wanted.with_operands(found.operands) == found


def _as_index(expr: Expr) -> Index | None:
    """The index that a value is converted from."""
    expr = expr.value if isinstance(expr, Cast) else expr
    return to_index(expr) if isinstance(expr, (Var, Index)) and is_index(expr) else None


def _find_view(param: Buffer, pairs: Sequence[_Pair], inner: set[Var]) -> View:
    own = [pair for pair in pairs if pair[0].buffer is param]
    if not own:
        raise NoMatchError(f"the description uses {param.name} only in subscripts or bounds")
    buffer = own[0][1].buffer
    if other := next((found.buffer for _, found, _ in own if found.buffer is not buffer), None):
        raise NoMatchError(f"the description's {param.name} would stand for both {buffer.name} and {other.name}")

    def find_origin(axis: int, moved_by: int | None) -> Index | None:
        origins = {
            ranges.simplify(
                to_index(found.indices[axis])
                - (constant(0) if moved_by is None else to_index(wanted.indices[moved_by]))
            )
            for wanted, found, ranges in own
        }
        origin = origins.pop()
        return None if origins or origin.has_data or origin.variables & inner else origin

    moving = [axis for axis, size in enumerate(param.shape) if find_constant(size) != 1]
    axes = range(len(buffer.shape))
    candidates = [[axis for axis in reversed(axes) if find_origin(axis, each) is not None] for each in moving]
    for chosen in itertools.islice(itertools.product(*candidates), _MOST_ARRANGEMENTS):
        owners = dict(zip(chosen, moving, strict=True))
        origin = [start for axis in axes if (start := find_origin(axis, owners.get(axis))) is not None]
        if len(owners) == len(moving) and len(origin) == len(axes):
            return View(buffer, tuple(origin), dict(zip(moving, chosen, strict=True)))
    raise NoMatchError(f"{own[0][1]} does not move through {buffer.name} as the description's {param.name} does")
