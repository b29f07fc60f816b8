"""Give full tiles a copy of their code that has no predicates.

A predicate such as `i0 * 6 + i1 < n`, with `i1` unrolled or vectorized, holds for a whole tile or is at an edge. That
is tested once, at the top of loop `i0`. The next pass removes what each side knows. A test that only a light statement
needs, such as a tile's write-back, copies that statement alone.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from loopwright.backends.lowering.costs import HOT_WORK, work
from loopwright.backends.lowering.nodes import Allocate, Program
from loopwright.ir.arith.conditions import as_condition, compare, split_condition, tighten
from loopwright.ir.arith.index import Index, constant, of_atom, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.arith.symbolic_bounds import relax, varies
from loopwright.ir.expr import Var
from loopwright.ir.stmt import For, ForKind, If, Let, Stmt, Store, sequence, statements
from loopwright.ir.visit import free_variables, map_children, walk

#: The largest extents that count as a tile's: of an unrolled or vector loop, and of a serial loop in a hot nest.
LARGEST_TILE = 256
_LARGEST_SERIAL_TILE = 16
#: Each test on the way to a tile costs from this allowance, and much more on an edge's side.
_ALLOWANCE, _EDGE_COST = 5, 3
#: A statement is light if the loop's body does this many times its work.
_LIGHT = 16


def partition(program: Program) -> Program:
    if not any(isinstance(s, If) or (isinstance(s, For) and to_index(s.extent).terms) for s in walk(program.body)):
        return program
    ranges = Ranges.of(program.func)
    return program.changed(_visit(_pad_tiles(program.body, ranges), ranges, _ALLOWANCE, None))


def is_tile(loop: For) -> bool:
    extent = to_index(loop.extent)
    return loop.kind in (ForKind.UNROLLED, ForKind.VECTORIZED) and not extent.terms and extent.constant <= LARGEST_TILE


def _pad_tiles(stmt: Stmt, ranges: Ranges) -> Stmt:
    """An unrolled or vector loop with a small bound on its extent runs to that bound, under a predicate."""
    if not isinstance(stmt, For):
        return map_children(stmt, lambda child: _pad_tiles(child, ranges))
    start, extent = to_index(stmt.start), to_index(stmt.extent)
    body = _pad_tiles(stmt.body, ranges.with_loop(stmt.var, start, extent))
    if extent.terms and not extent.has_data and not start.has_data:
        padded = attrs.evolve(stmt, extent=constant(ranges.bounds(extent)[1]))
        if is_tile(padded):
            return padded.with_body(If(compare("<", of_atom(stmt.var), start + extent), body))
    return stmt.with_body(body)


def _visit(stmt: Stmt, ranges: Ranges, allowance: int, is_hot: bool | None) -> Stmt:
    if not isinstance(stmt, For):
        return map_children(stmt, lambda child: _visit(child, ranges, allowance, is_hot))
    is_hot = work(stmt) >= HOT_WORK if is_hot is None else is_hot
    inside = ranges.with_loop(stmt.var, stmt.start, stmt.extent)
    if is_tile(stmt):
        return stmt.with_body(_visit(stmt.body, inside, allowance, is_hot))
    return stmt.with_body(_version_body(stmt.body, stmt.var, inside, allowance, is_hot))


def _version_body(body: Stmt, anchor: Var, ranges: Ranges, allowance: int, is_hot: bool) -> Stmt:
    if isinstance(body, Allocate):
        return body.with_children((_version_body(body.body, anchor, ranges, allowance, is_hot),))
    shared: list[Index] = []
    own: list[list[Index]] = []
    for part in statements(body):
        tests = list(dict.fromkeys(_full_tile_tests(part, anchor, ranges, (), frozenset(), is_hot)))
        is_light = _LIGHT * work(part) < work(body)
        shared += [] if is_light else tests
        own.append(_strongest(tests, ranges) if is_light else [])
    return _version(body, _strongest(list(dict.fromkeys(shared)), ranges), own, ranges, allowance, is_hot)


def _strongest(tests: list[Index], ranges: Ranges) -> list[Index]:
    """Without the tests on a symbolic count of tiles that follow from one on elements. They only split its edge."""
    for test in [test for test in tests if not test.is_linear]:
        others = [other for other in tests if other is not test]
        if any(not ranges.is_nonnegative(-x - 1) and ranges.given([x]).is_nonnegative(test) for x in others):
            tests = others
    return tests


def _version(
    body: Stmt, tests: list[Index], own: Sequence[list[Index]], ranges: Ranges, allowance: int, is_hot: bool
) -> Stmt:
    """Copies of `body` for `tests`, and within those, copies of each of its statements for its `own` tests."""
    tests = [test for test in tests if not ranges.is_nonnegative(test) and not ranges.is_nonnegative(-test - 1)]
    if not tests or allowance <= 0:
        if not any(own):
            return _visit(body, ranges, allowance, is_hot)
        parts = zip(statements(body), own, strict=True)
        return sequence(_version(part, each, (), ranges, allowance, is_hot) for part, each in parts)
    test, others = tests[0], tests[1:]
    full = _version(body, others, own, ranges.given([test]), allowance - 1, is_hot)
    edge = _version(body, others, own, ranges.given([-test - 1]), allowance - _EDGE_COST if is_hot else 0, is_hot)
    return If(as_condition(test), full, edge)


def _full_tile_tests(
    stmt: Stmt, anchor: Var, ranges: Ranges, loops: tuple[For, ...], lets: frozenset[Var], is_hot: bool
) -> Iterator[Index]:
    """For each predicate that uses `anchor`, and otherwise only tile loops inside it: when it holds throughout."""
    if isinstance(stmt, If) and stmt.otherwise is None:
        for constraint in split_condition(stmt.condition)[0]:
            used = [loop for loop in loops if loop.var in constraint.leaves]
            if (
                used
                and anchor in constraint.leaves
                and not varies(constraint, lets)
                and _are_tile(used, constraint, is_hot)
            ):
                inside = ranges
                for loop in loops:
                    inside = inside.with_loop(loop.var, loop.start, loop.extent)
                least = relax(constraint, {loop.var for loop in loops}, inside, upward=False)
                if least is not None and not varies(least, lets):
                    yield tighten(least)
    loops = (*loops, stmt) if isinstance(stmt, For) else loops
    lets = lets | {stmt.var} if isinstance(stmt, Let) else lets
    for child in stmt.children:
        yield from _full_tile_tests(child, anchor, ranges, loops, lets, is_hot)


def _are_tile(loops: list[For], constraint: Index, is_hot: bool) -> bool:
    """A short serial loop counts if its edge is at a constant position, or if it takes tile loops along some rows.

    Around other loops, and over the terms of a sum, a varying extent costs nothing.
    """
    if all(map(is_tile, loops)):
        return True
    extent = to_index(loops[0].extent)
    if not is_hot or len(loops) > 1 or extent.terms or extent.constant > _LARGEST_SERIAL_TILE:
        return False
    inside = list(walk(loops[0].body))
    is_moving = any(loops[0].var in free_variables(*stmt.indices) for stmt in inside if isinstance(stmt, Store))
    return len(constraint.leaves) == 2 or (is_moving and all(is_tile(x) for x in inside if isinstance(x, For)))
