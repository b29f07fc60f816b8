"""Fixing the sizes, strides and scalar parameters of a function."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from loopwright.ir.arith.size_equations import find_line
from loopwright.ir.dtypes import integer_limits, is_float
from loopwright.ir.errors import ArgumentError, brief
from loopwright.ir.expr import Buffer, Const, Expr, Var, find_constant, integer
from loopwright.ir.hooks import specialized
from loopwright.ir.operators import const
from loopwright.ir.stmt import LAYOUT_FREE_KEY, Block, PrimFunc
from loopwright.ir.strides import compact_strides
from loopwright.ir.transform.map_accesses import map_accesses
from loopwright.ir.visit import (
    free_variables,
    own_expressions,
    size_variables,
    substitute_index,
    substitute_stmt,
    walk,
)


@specialized.register(PrimFunc)
def specialize(func: PrimFunc, values: Mapping[Any, Any], named: Mapping[str, Any]) -> PrimFunc:
    """See `PrimFunc.specialize`."""
    if not isinstance(values, Mapping):
        raise ArgumentError(f"specialize takes a dict or keywords, such as n=16, but got {type(values).__name__}")
    constants: dict[Var, Const] = {}
    layouts: dict[Buffer, tuple[tuple[int, ...], tuple[int, ...] | None]] = {}
    for key, value in (*values.items(), *named.items()):
        found = _find(func, key)
        if isinstance(found, Buffer):
            layouts[found] = _read_layout(found, value)
        elif constants.setdefault(found, constant := _constant(found, value)) != constant:
            raise ArgumentError(f"{found.name} is given two values, {constants[found].value} and {constant.value}")
    _solve({buffer: shape for buffer, (shape, _) in layouts.items()}, constants)
    strides = {
        buffer: None if steps == compact_strides(shape) else steps
        for buffer, (shape, steps) in layouts.items()
        if steps is not None
    }
    result = fix(func, constants, strides)
    _check_sizes(func, result, constants)
    return result


def _check_sizes(func: PrimFunc, result: PrimFunc, constants: Mapping[Var, Const]) -> None:
    for var in free_variables(*(extent for param in func.params for extent in param.shape)):
        if var in constants and constants[var].value < 0:
            raise ArgumentError(f"{var.name} is a size, so it cannot be {constants[var].value}")
    used = free_variables(*(expr for stmt in walk(result.body) for expr in own_expressions(stmt)))
    for var in used.intersection(size_variables(func)).difference(size_variables(result)):
        raise ArgumentError(f"the program uses {var.name}, which new strides would leave without a value; give it too")
    for param in result.params:
        if any((find_constant(extent) or 0) < 0 for extent in param.shape):
            raise ArgumentError(f"parameter {param.name} would have the shape ({', '.join(map(str, param.shape))})")


def fix(func: PrimFunc, constants: Mapping[Var, Const], strides: Mapping[Buffer, Sequence[int] | None]) -> PrimFunc:
    """`func` with `constants` put in, and with new `strides` (None is compact) for some buffers. Nothing is checked."""
    if LAYOUT_FREE_KEY in func.attributes and any(param in constants for param in func.params):
        # Positions move as scalars leave the signature, so names take their place.
        named = {key: value for key, value in func.with_constants().attributes.items() if key != LAYOUT_FREE_KEY}
        func = attrs.evolve(func, attributes=named)

    def fixed(buffer: Buffer) -> Buffer:
        shape = tuple(substitute_index(extent, constants) for extent in buffer.shape)
        steps = buffer.strides and tuple(substitute_index(stride, constants) for stride in buffer.strides)
        if buffer in strides:
            steps = None if (given := strides[buffer]) is None else tuple(map(integer, given))
        return (
            buffer
            if (shape, steps) == (buffer.shape, buffer.strides)
            else attrs.evolve(buffer, shape=shape, strides=steps)
        )

    allocated = [buffer for stmt in walk(func.body) if isinstance(stmt, Block) for buffer in stmt.allocations]
    buffers = {buffer: fixed(buffer) for buffer in (*func.params, *allocated) if isinstance(buffer, Buffer)}
    body = map_accesses(substitute_stmt(func.body, constants), buffers=buffers)
    assert isinstance(body, Block)
    params = tuple(buffers[p] if isinstance(p, Buffer) else p for p in func.params if p not in constants)
    return attrs.evolve(func, params=params, body=body)


def _find(func: PrimFunc, key: object) -> Buffer | Var:
    choices = (*func.params, *size_variables(func))
    name = key if isinstance(key, str) else getattr(key, "name", None)
    matches = [choice for choice in choices if choice is key] or [choice for choice in choices if choice.name == name]
    if len(matches) != 1:
        names = ", ".join(choice.name for choice in choices)
        amount = "more than one" if matches else "no"
        raise ArgumentError(f"{func.name} has {amount} parameter or size {brief(name or key)}; it has {names}")
    return matches[0]


def _constant(var: Var, value: Any) -> Const:
    number = value.value if isinstance(value, Const) else value
    if (
        is_float(var.dtype)
        and isinstance(number, numbers.Real)
        and not (isinstance(number, int) and abs(number) >> 1023)
    ):
        return const(float(number), var.dtype)
    if not is_float(var.dtype) and isinstance(number, numbers.Integral | np.bool_):
        low, high = integer_limits(var.dtype)
        if low <= int(number) <= high:
            return Const(bool(number) if var.dtype == "bool" else int(number), var.dtype)
    raise ArgumentError(f"{var.name} has the type {var.dtype}, which cannot hold {brief(value)}")


def _read_layout(buffer: Buffer, value: Any) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """The shape, and the strides if `value` gives any."""
    shape = value
    strides: Sequence[object] | None = None
    if isinstance(value, np.ndarray):
        if value.dtype != buffer.dtype or any(stride % value.itemsize for stride in value.strides):
            raise ArgumentError(f"parameter {buffer.name}: expected an aligned {buffer.dtype} array, got {value.dtype}")
        steps = [stride // value.itemsize for stride in value.strides]
        shape, strides = value.shape, compact_strides(value.shape) if value.flags.c_contiguous else steps
    elif isinstance(value, Buffer):
        shape, strides = value.shape, value.strides
    elif isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], tuple | list):
        shape, strides = value
    return _integers(buffer, "shape", shape), None if strides is None else _integers(buffer, "strides", strides)


def _integers(buffer: Buffer, what: str, values: Any) -> tuple[int, ...]:
    if isinstance(values, tuple | list) and len(values) == len(buffer.shape):
        plain = [value.value if isinstance(value, Const) else value for value in values]
        if all(isinstance(value, numbers.Integral) and abs(int(value)) < 2**63 for value in plain):
            return tuple(map(int, plain))
    raise ArgumentError(
        f"parameter {buffer.name}: its {what} must be {len(buffer.shape)} integers, but got {brief(values)}"
    )


def _solve(shapes: Mapping[Buffer, Sequence[int]], constants: dict[Var, Const]) -> None:
    """Add to `constants` the sizes that the shapes imply."""
    pending = [(buffer, *pair) for buffer, shape in shapes.items() for pair in zip(buffer.shape, shape, strict=True)]
    while pending:
        waiting = [equation for equation in pending if not _learn(*equation, constants)]
        if len(waiting) == len(pending):
            names = ", ".join(sorted(var.name for var in free_variables(waiting[0][1]) if var not in constants))
            raise ArgumentError(f"parameter {waiting[0][0].name}: its shape does not determine {names}; give them too")
        pending = waiting


def _learn(buffer: Buffer, expr: Expr, extent: int, constants: dict[Var, Const]) -> bool:
    line = find_line(expr, {var: int(fixed.value) for var, fixed in constants.items() if not is_float(var.dtype)})
    if line is None:
        return False
    size = None if line.var is None else line.solve(extent)
    if line.var is not None and size is not None and size >= 0:
        constants[line.var] = _constant(line.var, size)
    elif line.var is not None or line.offset != extent:
        known = "" if line.var is not None or isinstance(expr, Const) else f" = {line.offset}"
        raise ArgumentError(f"parameter {buffer.name}: the extent {expr}{known} cannot be {extent}")
    return True
