"""Checks a call's arguments against a function's parameters, and finds the sizes that they imply."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from loopwright.ir.arith.size_equations import find_line
from loopwright.ir.dtypes import integer_limits, is_float
from loopwright.ir.errors import ArgumentError, ParseError
from loopwright.ir.expr import Buffer, Expr, Var
from loopwright.ir.interpreter.expressions import evaluate_index
from loopwright.ir.operators import const
from loopwright.ir.stmt import IRModule, PrimFunc
from loopwright.ir.visit import free_variables


def entry_function(program: object) -> PrimFunc:
    """The function to run: `program` itself, or a module's or a schedule's "main" or only function."""
    program = getattr(program, "mod", program)
    if isinstance(program, IRModule):
        return program[next(iter(program)) if len(program) == 1 else "main"]
    if not isinstance(program, PrimFunc):
        raise ArgumentError(f"expected a function, a module or a schedule, not {type(program).__name__}")
    return program


def bind_arguments(func: PrimFunc, arguments: Sequence[Any], written: set[Buffer]) -> dict[Var, Any]:
    """The values of the scalar parameters and of the sizes. Raises `ArgumentError` unless all arguments fit."""
    if len(arguments) != len(func.params):
        names = ", ".join(param.name for param in func.params)
        raise ArgumentError(f"{func.name} takes {len(func.params)} arguments ({names}), not {len(arguments)}")
    values: dict[Var, Any] = {}
    arrays: dict[Buffer, Any] = {}
    for param, argument in zip(func.params, arguments, strict=True):
        if isinstance(param, Var):
            values[param] = _scalar(param, argument)
        else:
            _check_array(param, argument, param in written)
            arrays[param] = argument
    for (first, a), (second, b) in itertools.combinations(arrays.items(), 2):
        if (first in written or second in written) and np.shares_memory(a, b):
            raise ArgumentError(f"{first.name} and {second.name} overlap in memory, and one of them is written")
    _solve_sizes(arrays, values)
    return values


def bind_shapes(func: PrimFunc, arguments: Sequence[Any]) -> dict[Var, Any]:
    """`bind_arguments` for a caller that copies the arrays, so that they may have any strides and be read-only."""
    params = (attrs.evolve(param, strides=None) if isinstance(param, Buffer) else param for param in func.params)
    return bind_arguments(attrs.evolve(func, params=tuple(params)), arguments, set())


def _scalar(param: Var, argument: Any) -> Any:
    value = argument.item() if isinstance(argument, np.generic) else argument
    if not isinstance(value, int | float if is_float(param.dtype) else int):
        raise ArgumentError(f"{param.name} must be a number of type {param.dtype}, not {type(argument).__name__}")
    try:
        return const(value, param.dtype).value
    except ParseError as error:
        raise ArgumentError(f"{param.name}: {error}") from None


def _check_array(param: Buffer, array: Any, is_written: bool) -> None:
    if not isinstance(array, np.ndarray):
        raise ArgumentError(f"{param.name} must be a NumPy array, not {type(array).__name__}")
    if array.dtype != param.dtype:
        raise ArgumentError(f"{param.name} must have dtype {param.dtype}, not {array.dtype}")
    if array.ndim != len(param.shape):
        raise _wrong_shape(param, array)
    if is_written and not array.flags.writeable:
        raise ArgumentError(f"{param.name} is written, but the array is read-only")


def _wrong_shape(param: Buffer, array: Any, detail: str = "") -> ArgumentError:
    shape = ", ".join(map(str, param.shape)) + "," * (len(param.shape) == 1)
    return ArgumentError(f"{param.name} must have shape ({shape}), not {array.shape}{detail}")


def _solve_sizes(arrays: dict[Buffer, Any], values: dict[Var, Any]) -> None:
    equations: list[tuple[Buffer, Expr, int, bool]] = []
    for param, array in arrays.items():
        equations += [(param, extent, size, False) for extent, size in zip(param.shape, array.shape, strict=True)]
        for stride, step, size in zip(param.strides or (), array.strides, array.shape, strict=False):
            if isinstance(stride, Var) or (size > 1 and array.size):
                equations.append((param, stride, step // array.itemsize, True))
    # A size that stands alone is read off. Others, as in n * 2 + 1, are solved for, one at a time.
    equations.sort(key=lambda equation: not isinstance(equation[1], Var))
    while equations:
        solvable = [equation for equation in equations if len(free_variables(equation[1]) - values.keys()) <= 1]
        linear = (equation for equation in solvable if find_line(equation[1], values) is not None)
        if (equation := next(itertools.chain(linear, solvable), None)) is None:
            raise ArgumentError(f"the arguments do not determine the sizes in {equations[0][1]}")
        equations.remove(equation)
        param, expr, actual, is_stride = equation
        for unknown in free_variables(expr) - values.keys():
            base, next_value = (evaluate_index(expr, {**values, unknown: guess}) for guess in (0, 1))
            solution = (actual - base) // (next_value - base or 1)
            values[unknown] = min(max(solution, 0), integer_limits(unknown.dtype)[1])
        if (expected := evaluate_index(expr, values)) != actual:
            if is_stride:
                raise ArgumentError(f"{param.name} must have a stride of {expected} elements, not {actual}")
            known = ", ".join(f"{var.name} is {values[var]}" for var in values if var in free_variables(expr))
            raise _wrong_shape(param, arrays[param], f" ({known})" if known else "")
