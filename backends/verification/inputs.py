"""Arguments for a program that came without any."""

from __future__ import annotations

import copy
import enum
import itertools
import math
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from loopwright.backends.targets.host import system_of
from loopwright.backends.verification.data_dependence import (
    check_random_timing,
    find_bounding_sources,
    find_steering_sources,
)
from loopwright.backends.verification.termination import GENERATED_STEPS, count_steps
from loopwright.ir.analysis.work import count_work
from loopwright.ir.dtypes import integer_limits, is_float, size_in_bytes
from loopwright.ir.errors import ArgumentError, KernelError, brief
from loopwright.ir.expr import Buffer, Var, is_index_type
from loopwright.ir.interpreter.expressions import evaluate_index
from loopwright.ir.stmt import PrimFunc
from loopwright.ir.visit import free_variables, has_while, size_variables

#: Odd and unequal, so that tiles are ragged and swapped sizes show, and above the usual tile widths.
_SIZES = (131, 75, 101, 67, 83, 71, 97, 79)
_MAX_GENERATED_WORK = 20_000_000
#: Data that decides loop bounds may always range this far, so that such loops hold a few vectors.
_LEAST_BOUND = 32
#: A reference holds several float64 arrays for each of the program's.
_MEMORY_FACTOR = 8


class Values(enum.Enum):
    """What generated arrays hold."""

    SPREAD = "floats between -1 and 1, and integers over their full range"
    WHOLE = "the whole numbers -2, -1, 1 and 2"
    POSITIVE = "floats between 0.5 and 1.5, and small positive integers"


def candidate_sizes(func: PrimFunc, given: Mapping[str, int], turn: int = 0) -> Iterator[dict[Var, int]]:
    """Values for the symbolic sizes: first uneven ones, and then equal, round ones, which more programs accept."""
    in_shapes = free_variables(*(extent for param in func.params for extent in param.shape))
    scalars = [param for param in func.params if isinstance(param, Var) and is_index_type(param.dtype)]
    variables = [var for var in (*size_variables(func), *scalars) if var in in_shapes or var.name in given]
    for name, value in given.items():
        if name not in (var.name for var in variables):
            known = ", ".join(var.name for var in variables) or "none"
            raise ArgumentError(f"the program has no size named {name}; its sizes are: {known}")
        if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**31:
            raise ArgumentError(f"the size {name} must be a count, not {brief(value)}")
    for choices in (_SIZES[turn:] + _SIZES[:turn], (64,)):
        for divisor in (1, 2, 4, 8, 16, 32):
            pairs = zip(variables, itertools.cycle(choices))
            sizes = {var: int(given.get(var.name, max(size // divisor, 2))) for var, size in pairs}
            elements = sum(math.prod(shape_of(param, sizes)) for param in func.params)
            if max(count_work(func, sizes).stores, elements) <= _MAX_GENERATED_WORK:
                break
        yield sizes
        if all(var.name in given for var in variables):
            return


def shape_of(param: Buffer | Var, sizes: Mapping[Var, int]) -> tuple[int, ...]:
    return tuple(max(evaluate_index(extent, sizes), 0) for extent in param.shape)


def candidate_arguments(func: PrimFunc, sizes: dict[Var, int], values: Values, seed: int) -> Iterator[list[Any]]:
    """Random arguments, outputs included. Data that is used as an index is drawn from ever smaller ranges."""
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise ArgumentError(f"the seed must be an integer that is not negative, not {brief(seed)}")
    shapes = [shape_of(param, sizes) for param in func.params]
    needed = sum(
        math.prod(shape) * size_in_bytes(param.dtype) for shape, param in zip(shapes, func.params, strict=True)
    )
    if needed * _MEMORY_FACTOR > system_of().memory_limit():
        raise ArgumentError(f"the arguments take {needed} bytes, too many to check in this machine's memory")
    steering = find_steering_sources(func).intersection(func.params).difference(sizes)
    extents = sorted({size for shape in shapes for size in shape if size} | {1, 2}, reverse=True)
    bounding = steering & find_bounding_sources(func)
    longest = _affordable_bound(func, sizes, extents[0]) if bounding else extents[0]
    leasts = (1, 0) if steering and has_while(func.body) else (0,)  # Many a while loop never ends from 0.
    for limit, least in itertools.product(extents if steering else extents[:1], leasts):
        limits = dict.fromkeys(steering, limit) | dict.fromkeys(bounding, min(limit, longest))
        rng = np.random.default_rng(seed)
        arguments: list[Any] = []
        for param, shape in zip(func.params, shapes, strict=True):
            array = _draw(rng, param.dtype, shape, values, limits.get(param), least)
            arguments.append(array if isinstance(param, Buffer) else sizes.get(param, array.item()))
        yield arguments


def _affordable_bound(func: PrimFunc, sizes: Mapping[Var, int], limit: int) -> int:
    """Random row pointers would make every row of a sparse matrix about as long as all its data, so they stay small."""
    while limit > _LEAST_BOUND and count_work(func, sizes, limit).stores > _MAX_GENERATED_WORK:
        limit = max(limit // 2, _LEAST_BOUND)
    return limit


def _draw(
    rng: np.random.Generator, dtype: str, shape: tuple[int, ...], values: Values, limit: int | None, least: int
) -> Any:
    low, high = (-2, 2) if is_float(dtype) else integer_limits(dtype)
    drawn: Any
    if dtype == "bool":
        drawn = rng.integers(0, 2, shape)
    elif limit is not None and (not is_float(dtype) or values is Values.WHOLE):
        drawn = rng.integers(min(least, limit - 1), limit if is_float(dtype) else min(limit, high), shape)
    elif values is Values.WHOLE:
        drawn = np.array([-2, -1, 1, 2] if low else [1, 2, 3, 4], dtype)[rng.integers(0, 4, shape, np.uint8)]
    elif is_float(dtype):
        drawn = rng.uniform(0.5, 1.5, shape) if values is Values.POSITIVE else rng.uniform(-1, 1, shape)
    elif values is Values.POSITIVE:
        drawn = rng.integers(1, 8, shape)
    else:
        drawn = rng.integers(low, high, shape, np.dtype(dtype), endpoint=True)
    return np.array(drawn, dtype)


def runnable_arguments(
    func: PrimFunc, call: Callable[..., object], given: Mapping[str, int], seed: int, real: Collection[str] = ()
) -> list[Any]:
    """The first random arguments on which `call`, a kernel of `func`, passes its run-time checks, to time it on.

    `call` has values of its own for the parameters named in `real`.
    """
    check_random_timing(func, next(candidate_sizes(func, given)), real)
    failure = None
    for sizes in candidate_sizes(func, given):
        for arguments in candidate_arguments(func, sizes, Values.SPREAD, seed):
            try:
                count_steps(func, arguments, GENERATED_STEPS)
                call(*map(copy.copy, arguments))
                return arguments
            except KernelError as error:
                failure = error
    raise ArgumentError(f"{func.name} fails on generated arguments, so give some that suit it: {failure}")
