"""Flattening chains of lets, each of which encloses the rest of its suite, so that statements do not nest deeply.

A value that only one store needs is written into that store, whose expression may have any depth. The others stay
lets if they are few, and otherwise are kept in temporaries, which later values use again.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence

import attrs

from loopwright.ir.arith.index import Substitution
from loopwright.ir.errors import LimitError
from loopwright.ir.expr import Buffer, Cast, Expr, Load, Var, integer
from loopwright.ir.limits import MAX_STATEMENT_DEPTH
from loopwright.ir.stmt import Block, Let, Seq, Stmt, Store, sequence
from loopwright.ir.transform.rounding import rounded
from loopwright.ir.visit import free_variables, loads_in, map_children, map_own_expressions, own_expressions, walk

#: A statement, or the variable and the value of a let whose scope is all that follows.
Step = Stmt | tuple[Var, Expr]

_MAX_KEPT_LETS = 8
#: For each type. Values beyond them share an array, which is slower to analyse.
_MAX_SCALARS = 16
NESTING_LIMIT = f"loops, blocks and conditions may nest at most {MAX_STATEMENT_DEPTH} deep"


def join_steps(steps: Sequence[Step]) -> Stmt:
    """The steps as one statement."""
    rest: list[Stmt] = []
    for step in reversed(steps):
        if isinstance(step, Stmt):
            rest.append(step)
        else:
            rest = [Let(*step, sequence(reversed(rest)))]
    return sequence(reversed(rest))


def flatten_lets(root: Block) -> Block:
    """The root block of a function, with the same meaning and within the limit of depth. One within it is kept."""
    if _depth(root.body) <= MAX_STATEMENT_DEPTH:
        return root
    flat = _Flattener(root).statement(root)
    assert isinstance(flat, Block)
    if _depth(flat.body) > MAX_STATEMENT_DEPTH:
        raise LimitError(f"{NESTING_LIMIT}, with the named values that several statements use")
    return flat


def _depth(stmt: Stmt) -> int:
    deepest, pending = 0, [(stmt, 0)]
    while pending:
        stmt, depth = pending.pop()
        deepest = max(deepest, depth)
        pending += [(child, depth + (not isinstance(stmt, Seq))) for child in stmt.children]
    return deepest


def _steps(stmt: Stmt) -> list[Step]:
    steps: list[Step] = []
    pending = [stmt]
    while pending:
        stmt = pending.pop()
        if isinstance(stmt, Let | Seq):
            steps += [(stmt.var, stmt.value)] if isinstance(stmt, Let) else []
            pending += reversed(stmt.children)
        else:
            steps.append(stmt)
    return steps


class _Flattener:
    def __init__(self, root: Block) -> None:
        buffers = [buffer for stmt in walk(root) if isinstance(stmt, Block) for buffer in stmt.allocations]
        #: A shape cannot load, so these stay lets.
        self._sizes = free_variables(*(size for b in buffers for size in b.shape_and_strides))
        self._values: dict[Var, Expr] = {}
        self._substitution = Substitution(self._values)

    def statement(self, stmt: Stmt) -> Stmt:
        stmt = map_own_expressions(stmt, self._substitution.in_data, self._substitution.in_index)
        if not isinstance(stmt, Block):
            return map_children(stmt, self._suite)
        body, cells = self._flatten(stmt.body)
        init = stmt.init and self._suite(stmt.init)
        return attrs.evolve(stmt, init=init, body=body, allocations=(*stmt.allocations, *cells))

    def _suite(self, stmt: Stmt) -> Stmt:
        body, cells = self._flatten(stmt)
        return Block("named_values", (), (), body, allocations=tuple(cells)) if cells else body

    def _flatten(self, stmt: Stmt) -> tuple[Stmt, list[Buffer]]:
        """The suite, and the temporaries that it now needs."""
        steps = _steps(stmt)
        held = self._find_held(steps)
        cells = _assign_cells(
            {v: life for v, life in held.items() if v not in self._sizes and len(held) > _MAX_KEPT_LETS}
        )
        flat: list[Step] = []
        for step in steps:
            if isinstance(step, Stmt):
                flat.append(self.statement(step))
                continue
            var, value = step[0], self._substitution.in_data(step[1])
            if var not in held:  # A cast keeps an integer wrapping, and a product rounded, wherever it lands.
                self._values[var] = Cast(value.dtype, value) if value.is_index and value.operands else rounded(value)
            elif var in cells:
                flat.append(Store(cells[var].buffer, cells[var].indices, value))
                self._values[var] = cells[var]
            else:
                flat.append((var, value))
        return join_steps(flat), list(dict.fromkeys(cell.buffer for cell in cells.values()))

    def _find_held(self, steps: Sequence[Step]) -> dict[Var, range]:
        """The lets that must be evaluated where they stand, each with the positions from there to its last use."""
        held: dict[Var, range] = {}
        users: dict[Var, set[int]] = {}  # The steps that are left after flattening, by position.
        next_write: dict[Buffer, int] = {}
        for position, step in reversed(list(enumerate(steps))):
            if isinstance(step, Stmt):
                inside = list(walk(step))
                exprs = [expr for stmt in inside for expr in _all_expressions(stmt)]
                next_write.update((stmt.buffer, position) for stmt in inside if isinstance(stmt, Store))
                user = position
            else:
                var, value = step
                exprs, user = [value], max(users.get(var, ()), default=position)
                if (
                    len(users.get(var, ())) != 1
                    or var in self._sizes
                    or not isinstance(steps[user], Store | tuple)
                    or any(next_write.get(load.buffer, user) < user for load in loads_in(value))
                ):
                    held[var] = range(position, user + 1)
                    user = position
            for used in free_variables(*exprs):
                users.setdefault(used, set()).add(user)
        return held


def _assign_cells(lives: Mapping[Var, range]) -> dict[Var, Load]:
    """An element for each variable, shared only among those whose lives do not overlap."""
    cells: dict[Var, Load] = {}
    for dtype in dict.fromkeys(var.dtype for var in lives):
        numbers: dict[Var, int] = {}
        ends: list[tuple[int, int]] = []  # A heap of the position from which each cell is free, and its number.
        for var in sorted((var for var in lives if var.dtype == dtype), key=lambda var: lives[var].start):
            numbers[var] = heapq.heappop(ends)[1] if ends and ends[0][0] <= lives[var].start else len(ends)
            heapq.heappush(ends, (lives[var].stop, numbers[var]))
        scalars = [Load(Buffer(f"{dtype}_value_{n}", (), dtype), ()) for n in range(min(len(ends), _MAX_SCALARS))]
        array = Buffer(f"{dtype}_values", (integer(len(ends) - len(scalars)),), dtype)
        elements = [*scalars, *(Load(array, (integer(n),)) for n in range(len(ends) - len(scalars)))]
        cells.update((var, elements[number]) for var, number in numbers.items())
    return cells


def _all_expressions(stmt: Stmt) -> list[Expr]:
    """What `stmt` itself evaluates, and the domains that it declares."""
    domains = [end for it in stmt.iters for end in (it.start, it.extent)] if isinstance(stmt, Block) else []
    return [*own_expressions(stmt), *domains]
