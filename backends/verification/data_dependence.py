"""Which inputs decide how much work a program does, or where it reads, so that random values cannot stand for them."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence

from loopwright.backends.lowering.nodes import written_buffers
from loopwright.ir.analysis.work import count_work
from loopwright.ir.arith.size_equations import find_value
from loopwright.ir.dtypes import is_float, size_in_bytes
from loopwright.ir.errors import ArgumentError
from loopwright.ir.expr import Buffer, Expr, Load, Var
from loopwright.ir.stmt import Block, For, Let, PrimFunc, Stmt, Store, While
from loopwright.ir.visit import loads_in, own_expressions, walk, walk_expr

#: A table of this size stays in the cache, so the order in which it is read matters little.
_SMALL_TABLE_BYTES = 2**16
#: The most that the counted stores, times the longest that a random bound can make a loop, may come to.
_MAX_RANDOM_WORK = 10**9


def find_steering_sources(func: PrimFunc) -> set[Buffer | Var]:
    """The buffers and scalars whose values reach a subscript or an extent, and the integers that a while loop tests."""
    stmts = list(walk(func.body))
    subscripts = [index for access in _accesses(stmts) for index in access.indices]
    controls = [expr for stmt in stmts if isinstance(stmt, For | Block) for expr in own_expressions(stmt)]
    tested = {source for source in _trace_back(_while_conditions(stmts), stmts) if not is_float(source.dtype)}
    return _trace_back([*subscripts, *controls], stmts) | tested


def find_bounding_sources(func: PrimFunc) -> set[Buffer | Var]:
    """The buffers and scalars whose values reach an extent."""
    stmts = list(walk(func.body))
    return _trace_back((bound for stmt in stmts for bound in _bounds(stmt)), stmts)


def check_random_timing(
    func: PrimFunc, sizes: Mapping[Var, int], real: Collection[str] = (), category: type[Warning] = UserWarning
) -> None:
    """Ask for the caller's arrays if a time on random ones would mislead. Those named in `real` are not random.

    It is an error where random loop bounds could keep a call running for minutes, and otherwise a warning.
    """
    stmts, written = list(walk(func.body)), written_buffers(func.body)
    inputs = [param for param in func.params if isinstance(param, Buffer) and param not in written]

    def shape(buffer: Buffer) -> list[int]:
        return [find_value(extent, sizes) or 1 for extent in buffer.shape]

    def inputs_behind(exprs: Iterable[Expr]) -> str:
        sources = _trace_back(exprs, stmts)
        return ", ".join(param.name for param in inputs if param in sources and param.name not in real)

    def is_large(buffer: Buffer) -> bool:
        return math.prod(shape(buffer)) * size_in_bytes(buffer.dtype) > _SMALL_TABLE_BYTES

    way_out = "give your own arrays: as arguments= to tune, as the arguments of report, or with --input"
    if names := inputs_behind(bound for stmt in stmts for bound in _bounds(stmt)):
        cause = f"the loop bounds of {func.name} depend on the values in {names}"
        longest = max((size for param in func.params if isinstance(param, Buffer) for size in shape(param)), default=1)
        if count_work(func, sizes).stores * longest > _MAX_RANDOM_WORK:
            raise ArgumentError(f"{cause}, so it cannot be timed on random data; {way_out}")
    elif names := inputs_behind(_while_conditions(stmts)):
        cause = f"the while loops of {func.name} depend on the values in {names}"
    elif names := inputs_behind(index for each in _accesses(stmts) if is_large(each.buffer) for index in each.indices):
        cause = f"the addresses that {func.name} accesses depend on the values in {names}"
    else:
        return
    warnings.warn(f"{cause}, so its time on random data may mislead; {way_out}", category, stacklevel=2)


def _accesses(stmts: Sequence[Stmt]) -> list[Load | Store]:
    loads = [load for stmt in stmts for load in loads_in(*own_expressions(stmt))]
    return [*loads, *(stmt for stmt in stmts if isinstance(stmt, Store))]


def _while_conditions(stmts: Sequence[Stmt]) -> list[Expr]:
    return [stmt.condition for stmt in stmts if isinstance(stmt, While)]


def _bounds(stmt: Stmt) -> list[Expr]:
    if isinstance(stmt, Block):
        return [axis.extent for axis in stmt.iters]
    return [stmt.extent] if isinstance(stmt, For) else []


def _sources(*exprs: Expr) -> set[Buffer | Var]:
    parts = walk_expr(*exprs)
    return {part.buffer if isinstance(part, Load) else part for part in parts if isinstance(part, Load | Var)}


def _trace_back(exprs: Iterable[Expr], stmts: Sequence[Stmt]) -> set[Buffer | Var]:
    """The buffers and scalars whose values reach `exprs`, directly or through what `stmts` store and name."""
    flows: dict[Buffer | Var, set[Buffer | Var]] = {}
    for stmt in stmts:
        if isinstance(stmt, Store | Let):
            flows.setdefault(stmt.buffer if isinstance(stmt, Store) else stmt.var, set()).update(_sources(stmt.value))
        elif isinstance(stmt, For):
            flows.setdefault(stmt.var, set()).update(_sources(stmt.start))
        elif isinstance(stmt, Block):
            for axis, binding in zip(stmt.iters, stmt.bindings, strict=True):
                flows.setdefault(axis.var, set()).update(_sources(binding))
    found = _sources(*exprs)
    pending = list(found)
    while pending:
        new = flows.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found
