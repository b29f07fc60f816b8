"""The reductions of `te`: sums, products, extremes and their positions, and those that users define."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import attrs

from loopwright.ir import operators
from loopwright.ir.builders.tensors import Reduced, Reduction
from loopwright.ir.builders.values import (
    ReduceAxis,
    Value,
    as_items,
    as_value,
    build,
    combine,
    converted,
    type_name,
    unwrap,
)
from loopwright.ir.dtypes import BITS, integer_limits, is_float, is_integer
from loopwright.ir.errors import ParseError
from loopwright.ir.expr import ZERO, Expr, Var, find_constant
from loopwright.ir.visit import rewrite_expr

Combiner = Callable[[Any, Any], Any]


def comm_reducer(fcombine: Combiner, fidentity: Callable[..., Any], name: str = "reduce") -> Any:
    """A reduction like `sum`, from `fcombine(accumulated, new)` and `fidentity(*dtypes)`. Both may work on tuples."""
    return _reducer(fcombine, fidentity, name, lambda dtype: dtype)


def _reducer(fcombine: Combiner, fidentity: Callable[..., Any], name: str, default_type: Callable[[str], str]) -> Any:
    """`default_type` gives the type of the accumulator from that of the terms."""

    def reducer(expr: Any, *more: Any, axis: Any = None, where: Any = None, init: Any = None, dtype: Any = None) -> Any:
        if axis is None and more and all(isinstance(item, ReduceAxis) for item in as_items(more[0])):
            axis, more = more[0], more[1:]
        if axis is None and more:
            items = [item if dtype is None else converted(item, type_name(dtype)) for item in (expr, *more)]
            return functools.reduce(fcombine, items)
        axes = _check_axes(None if more else axis, name)
        terms = [
            converted(item, default_type(as_value(item).dtype) if dtype is None else type_name(dtype))
            for item in as_items(expr)
        ]
        is_tuple = isinstance(expr, tuple | list)
        on_tuples = fcombine if is_tuple else lambda old, new: fcombine(old[0], new[0])
        reduction = _reduction(on_tuples, fidentity(*(term.dtype for term in terms)), terms, axes, where, init)
        results = tuple(Reduced(reduction, position) for position in range(len(terms)))
        return results if is_tuple else results[0]

    reducer.__name__ = reducer.__qualname__ = name
    reducer.__doc__ = (
        f"The {name} of `expr` over `axis`, of the terms `where` holds, in `dtype`. With no axis, of its arguments."
    )
    return reducer


def _check_axes(axis: Any, name: str) -> tuple[ReduceAxis, ...]:
    axes = () if axis is None else as_items(axis)
    if not axes or not all(isinstance(item, ReduceAxis) for item in axes):
        raise ParseError(f"{name} needs axis=, one te.reduce_axis or a list of them")
    if len({item.var for item in axes}) != len(axes):
        raise ParseError(f"{name} is given one axis twice")
    return axes


def _reduction(
    fcombine: Combiner, identity: Any, values: list[Value], axes: tuple[ReduceAxis, ...], where: Any, init: Any
) -> Reduction:
    terms, dtypes = [value.expr for value in values], [value.dtype for value in values]

    def typed(results: Any) -> tuple[Expr, ...]:
        if len(items := as_items(results)) != len(dtypes):
            raise ParseError(f"the reduction has {len(dtypes)} terms, but {len(items)} results")
        plain = [item if isinstance(item, Value) else unwrap(item) for item in items]
        return tuple(converted(item, dtype).expr for dtype, item in zip(dtypes, plain, strict=True))

    identities = typed(identity)
    if where is not None:
        pairs = zip(terms, identities, strict=True)
        terms = [operators.select(unwrap(where), term, neutral, lazy=True) for term, neutral in pairs]
    accumulators, operands = (tuple(Var(name, dtype) for dtype in dtypes) for name in "xy")
    combined = typed(fcombine(*(tuple(map(Value, side)) for side in (accumulators, operands))))
    sources: dict[Expr, Expr] = dict(zip(operands, terms, strict=True))
    updates = tuple(rewrite_expr(update, lambda node: sources.get(node, node)) for update in combined)
    return Reduction(axes, accumulators, identities if init is None else typed(init), updates)


def _counting_type(dtype: str) -> str:
    """Booleans are counted, as in NumPy. Integers keep their type, as in TVM, since callers pass outputs of it."""
    if dtype in ("int8", "uint8"):
        message = f'a sum or product of {dtype} wraps at 8 bits; give it dtype="int32", or dtype="{dtype}" to keep that'
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return "int64" if dtype == "bool" else dtype


def _worst(op: str, dtype: str) -> Expr:
    """The value that loses to every other in a "min" or a "max"."""
    low, high = (-math.inf, math.inf) if is_float(dtype) else integer_limits(dtype)
    return operators.const(low if op == "max" else high, dtype)


def _position(axes: tuple[ReduceAxis, ...]) -> Value:
    """The value of one axis, or the place in row-major order among several."""
    if len(axes) == 1:
        return axes[0]
    offsets = [converted(axis if axis.start == ZERO else axis - Value(axis.start), "int64") for axis in axes]
    position = offsets[0]
    for axis, offset in zip(axes[1:], offsets[1:], strict=True):
        position = position * Value(axis.extent) + offset
    return position


def _position_of(op: str) -> Callable[..., Reduced]:
    name = f"arg{op}"

    def keep_better(old: tuple[Value, Value], new: tuple[Value, Value]) -> tuple[Value, ...]:
        """A NaN beats every number and the lower position breaks a tie, so the terms may come in any order."""
        (place, best), (position, term) = old, new
        beats = combine(">" if op == "max" else "<", term, best)
        ties = term == best
        if is_float(term.dtype):
            beats, ties = beats | ((term != term) & (best == best)), ties | ((term != term) & (best != best))
        takes = beats | (ties & (position < place))
        return tuple(build(operators.select, takes, *sides) for sides in zip(new, old, strict=True))

    def reducer(expr: Any, axis: Any = None, *, where: Any = None, dtype: Any = "int64") -> Reduced:
        axes, term, dtype = _check_axes(axis, name), as_value(expr), type_name(dtype)
        sizes = [find_constant(each.extent) for each in axes]
        if any(size is not None and size <= 0 for size in sizes):
            raise ParseError(f"{name} needs at least one term, but its axis is empty")
        start = find_constant(axes[0].start) or 0 if len(axes) == 1 else 0
        last = start + math.prod(size or 2**31 for size in sizes) - 1
        if not is_integer(dtype) or (BITS[dtype] < 64 and last > integer_limits(dtype)[1]):
            raise ParseError(f"{dtype} cannot hold every position of this {name}; leave dtype as int64")
        terms = [converted(_position(axes), dtype), converted(term, "uint8") if term.dtype == "bool" else term]
        identity = operators.highest(dtype), _worst(op, terms[1].dtype)
        return Reduced(attrs.evolve(_reduction(keep_better, identity, terms, axes, where, None), hidden=(op,)), 0)

    reducer.__name__ = reducer.__qualname__ = name
    reducer.__doc__ = f"The first position of the {op} of `expr` over `axis`, or of the first NaN, as in NumPy."
    return reducer


sum = _reducer(functools.partial(combine, "+"), lambda dtype: 0, "sum", _counting_type)
prod = _reducer(functools.partial(combine, "*"), lambda dtype: 1, "prod", _counting_type)
max, min = (comm_reducer(functools.partial(combine, op), functools.partial(_worst, op), op) for op in ("max", "min"))
argmax, argmin = _position_of("max"), _position_of("min")
