"""Tensor expressions, with the names of TVM's `te`.

    A = te.placeholder((64, 32), name="A")
    k = te.reduce_axis((0, 32), name="k")
    B = te.compute((64,), lambda i: te.sum(A[i, k], axis=k), name="B")
    func = te.create_prim_func([A, B])

Each `compute` becomes a block of its name, under one loop for each parameter of its function and each reduce axis.
"""

from __future__ import annotations

import builtins
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from loopwright.ir import functions, operators
from loopwright.ir.builders.tensors import Reduced, Reduction, Stage, Tensor, TensorBuffer, assemble
from loopwright.ir.builders.values import ReduceAxis, Value, build, call_function, combine, type_name, unwrap
from loopwright.ir.errors import ParseError
from loopwright.ir.expr import ZERO, Expr, Var, find_constant, is_index
from loopwright.ir.stmt import PrimFunc
from loopwright.ir.text.declarations import check_shape
from loopwright.ir.text.spans import as_bound, extent_between
from loopwright.ir.visit import rewrite_expr

__all__ = [
    "Tensor", "abs", "all", "any", "ceil", "comm_reducer", "compute", "const", "cos", "create_prim_func", "erf", "exp",
    "exp2", "exp10", "floor", "floordiv", "floormod", "fmod", "if_then_else", "isnan", "log", "log1p", "log2", "log10",
    "max", "max_value", "min", "min_value", "placeholder", "power", "reduce_axis", "round", "rsqrt", "select",
    "sigmoid", "sin", "size_var", "sqrt", "sum", "tan", "tanh", "trunc", "truncdiv", "truncmod", "var",
]  # fmt: skip
__all__ += [
    "acos", "acosh", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "asin", "asinh", "atan",
    "atan2", "atanh", "cbrt", "clz", "copysign", "cosh", "ctz", "expm1", "hypot", "isfinite", "isinf", "ldexp",
    "logaddexp", "nearbyint", "nextafter", "popcount", "pow", "q_multiply_shift", "reinterpret", "sign", "signbit",
    "sinh",
]  # fmt: skip


def var(name: str = "n", dtype: Any = "int32") -> Value:
    """A symbolic size, or a scalar parameter if it is listed in `create_prim_func`."""
    return Value(Var(_name(name), type_name(dtype)))


size_var = var


def const(value: float, dtype: Any = None) -> Value:
    """A literal: int32 or float32, unless `dtype` is given."""
    number = unwrap(value)
    if isinstance(number, Expr):
        raise ParseError("te.const takes a number; convert an expression with .astype")
    return Value(operators.as_expr(number) if dtype is None else operators.const(number, type_name(dtype)))


def min_value(dtype: Any) -> Value:
    """The lowest finite value of a type."""
    return Value(operators.lowest(type_name(dtype)))


def max_value(dtype: Any) -> Value:
    """The highest finite value of a type."""
    return Value(operators.highest(type_name(dtype)))


def _name(name: object) -> str:
    if not isinstance(name, str):
        raise ParseError(f"a name must be a string, not {type(name).__name__}")
    return name


def _items(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _shape(shape: Any, name: str) -> tuple[Expr, ...]:
    extents = tuple(as_bound(operators.subscript(unwrap(extent))) for extent in _items(shape))
    check_shape(extents)
    for extent in extents:
        if not is_index(extent) or (find_constant(extent) or 0) < 0:
            raise ParseError(f"{name} has the extent {extent}, but an extent is a count or arithmetic on te.var sizes")
    return extents


def placeholder(shape: Any, dtype: Any = "float32", name: str = "placeholder") -> Tensor:
    """An input."""
    return Tensor(TensorBuffer(_name(name), _shape(shape, name), type_name("float32" if dtype is None else dtype)))


def reduce_axis(dom: Sequence[Any], name: str = "rv") -> Value:
    """An axis to reduce over, from `dom[0]` up to but without `dom[1]`."""
    if len(_items(dom)) != 2:
        raise ParseError("the domain of a reduce axis is a pair (start, stop)")
    start, stop = operators.unify(*(as_bound(operators.subscript(unwrap(limit))) for limit in dom))
    return ReduceAxis(
        Var(_name(name), stop.dtype), ZERO if find_constant(start) == 0 else start, extent_between(start, stop)
    )


def _axis_names(fcompute: Callable[..., Any], rank: int, name: str) -> list[str]:
    try:
        parameters = list(inspect.signature(fcompute).parameters.values())
    except (TypeError, ValueError, RecursionError):  # `inspect` prints what is no function.
        raise ParseError(f"{name} needs a function of its indices, not {type(fcompute).__name__}") from None
    positional = [item for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]
    names = [item.name for item in positional]
    if builtins.any(item.kind is item.VAR_POSITIONAL for item in parameters):
        names += [f"i{position}" for position in range(rank - len(names))]
    if len(names) < rank or builtins.any(item.default is item.empty for item in positional[rank:]):
        raise ParseError(f"{name} has rank {rank}, but its function takes {len(names)} indices")
    return names[:rank]


def compute(
    shape: Any, fcompute: Callable[..., Any], name: str = "compute", *, axis_names: Sequence[str] | None = None
) -> Any:
    """The tensor whose element at each index is `fcompute(*index)`, or a tuple of them if that returns several.

    Its loops are named after the parameters of `fcompute`, unless `axis_names` are given.
    """
    extents = _shape(shape, _name(name))
    names = _axis_names(fcompute, len(extents), name)
    if axis_names is not None:
        if len(axis_names) != len(names):
            raise ParseError(f"{name} has rank {len(names)}, but {len(axis_names)} axis names")
        names = list(map(_name, axis_names))
    axes = tuple(Var(axis, extent.dtype) for axis, extent in zip(names, extents, strict=True))
    results = _items(fcompute(*map(Value, axes)))
    if not results:
        raise ParseError(f"the function of {name} returns no value")
    if isinstance(first := results[0], Reduced):
        reduction = first.reduction
        places = [(item.reduction, item.position) for item in results if isinstance(item, Reduced)]
        if places != [(reduction, position) for position in range(len(reduction.updates))] or len(places) < len(
            results
        ):
            raise ParseError(f"the function of {name} must return all the results of one reduction, in order")
        values = reduction.identities
    else:
        reduction, values = None, tuple(operators.as_expr(unwrap(item)) for item in results)
    labels = [name] if len(values) == 1 else [f"{name}.v{position}" for position in range(len(values))]
    outputs = tuple(TensorBuffer(label, extents, value.dtype) for label, value in zip(labels, values, strict=True))
    stage = Stage(name, axes, outputs, reduction or values)
    for output in outputs:
        output.stages.append(stage)
    return Tensor(outputs[0]) if len(outputs) == 1 else tuple(map(Tensor, outputs))


def comm_reducer(fcombine: Callable[[Any, Any], Any], fidentity: Callable[..., Any], name: str = "reduce") -> Any:
    """A reduction like `sum`, from `fcombine(accumulated, new)` and `fidentity(*dtypes)`. Both may work on tuples."""

    def reducer(expr: Any, *more: Any, axis: Any = None, where: Any = None, init: Any = None) -> Any:
        if axis is None and more and builtins.all(isinstance(item, ReduceAxis) for item in _items(more[0])):
            axis, more = more[0], more[1:]
        if axis is None and more:
            return functools.reduce(fcombine, more, expr)
        axes = () if axis is None else _items(axis)
        if more or not axes or not builtins.all(isinstance(item, ReduceAxis) for item in axes):
            raise ParseError(f"{name} needs axis=, one te.reduce_axis or a list of them")
        if len({item.var for item in axes}) != len(axes):
            raise ParseError(f"{name} is given one axis twice")
        reduction = _reduction(fcombine, fidentity, expr, axes, where, init)
        results = tuple(Reduced(reduction, position) for position in range(len(reduction.updates)))
        return results if isinstance(expr, tuple | list) else results[0]

    reducer.__name__ = reducer.__qualname__ = name
    reducer.__doc__ = f"The {name} of `expr` over `axis`, of the terms `where` holds. With no axis, of its arguments."
    return reducer


def _reduction(
    fcombine: Callable[[Any, Any], Any],
    fidentity: Callable[..., Any],
    expr: Any,
    axes: tuple[ReduceAxis, ...],
    where: Any,
    init: Any,
) -> Reduction:
    terms = [operators.as_expr(unwrap(item)) for item in _items(expr)]
    dtypes = [term.dtype for term in terms]

    def typed(values: Any) -> tuple[Expr, ...]:
        if len(_items(values)) != len(dtypes):
            raise ParseError(f"the reduction has {len(dtypes)} terms, but {len(_items(values))} results")
        return tuple(operators.cast(dtype, unwrap(value)) for dtype, value in zip(dtypes, _items(values), strict=True))

    identities = typed(fidentity(*dtypes))
    if where is not None:
        pairs = zip(terms, identities, strict=True)
        terms = [operators.select(unwrap(where), term, identity, lazy=True) for term, identity in pairs]
    accumulators, operands = (tuple(Var(name, dtype) for dtype in dtypes) for name in "xy")
    sides = [tuple(map(Value, side)) for side in (accumulators, operands)]
    combined = typed(fcombine(*sides) if isinstance(expr, tuple | list) else fcombine(sides[0][0], sides[1][0]))
    sources: dict[Expr, Expr] = dict(zip(operands, terms, strict=True))
    updates = tuple(rewrite_expr(update, lambda node: sources.get(node, node)) for update in combined)
    return Reduction(axes, accumulators, identities if init is None else typed(init), updates)


sum = comm_reducer(functools.partial(combine, "+"), functools.partial(const, 0), "sum")
max = comm_reducer(functools.partial(combine, "max"), min_value, "max")
min = comm_reducer(functools.partial(combine, "min"), max_value, "min")


def create_prim_func(ops: Sequence[Tensor | Value], name: str = "main") -> PrimFunc:
    """The function whose parameters are `ops`: placeholders, results, and `var`s as scalars."""
    arguments: list[TensorBuffer | Var] = []
    for item in _items(ops):
        if isinstance(item, Tensor):
            arguments.append(item.buffer)
        elif type(item) is Value and isinstance(item.expr, Var):
            arguments.append(item.expr)
        else:
            raise ParseError(f"an argument must be a tensor or a te.var, not {type(item).__name__}")
    return assemble(arguments, _name(name))


def if_then_else(cond: Any, t: Any, f: Any) -> Value:
    """`t` where `cond` holds and `f` elsewhere. Only the chosen side is evaluated, so it guards loads."""
    return build(functools.partial(operators.select, lazy=True), cond, t, f)


def select(cond: Any, t: Any, f: Any) -> Value:
    """The same, but both sides are evaluated."""
    return build(operators.select, cond, t, f)


def _joined(op: str, conditions: tuple[Any, ...]) -> Value:
    first = build(operators.condition, conditions[0] if conditions else op == "and")
    return functools.reduce(functools.partial(combine, op), conditions[1:], first)


def all(*conditions: Any) -> Value:
    """Whether every condition holds."""
    return _joined("and", conditions)


def any(*conditions: Any) -> Value:
    """Whether some condition holds."""
    return _joined("or", conditions)


def reinterpret(dtype: Any, value: Any) -> Value:
    """The bits of `value`, read as a `dtype` of the same width."""
    return build(functools.partial(functions.reinterpret, type_name(dtype)), value)


def _function(op: str) -> Callable[..., Value]:
    def function(*args: Any) -> Value:
        return call_function(op, *args)

    function.__name__ = function.__qualname__ = op
    function.__doc__ = f"The function {op}, as `T.{op}` in program text."
    return function


exp, exp2, exp10, log, log2, log10, log1p = map(_function, ("exp", "exp2", "exp10", "log", "log2", "log10", "log1p"))
sqrt, rsqrt, tanh, sigmoid, erf, isnan = map(_function, ("sqrt", "rsqrt", "tanh", "sigmoid", "erf", "isnan"))
sin, cos, tan, power, fmod = map(_function, ("sin", "cos", "tan", "pow", "fmod"))
floor, ceil, trunc, round, abs = map(_function, ("floor", "ceil", "trunc", "round", "abs"))
asin, acos, atan, atan2, sinh, cosh = map(_function, ("asin", "acos", "atan", "atan2", "sinh", "cosh"))
asinh, acosh, atanh, expm1, hypot, cbrt = map(_function, ("asinh", "acosh", "atanh", "expm1", "hypot", "cbrt"))
arcsin, arccos, arctan, arctan2, arcsinh, arccosh, arctanh = asin, acos, atan, atan2, asinh, acosh, atanh
sign, signbit, copysign, nextafter, ldexp = map(_function, ("sign", "signbit", "copysign", "nextafter", "ldexp"))
isinf, isfinite, logaddexp, nearbyint, pow = map(_function, ("isinf", "isfinite", "logaddexp", "nearbyint", "pow"))
popcount, clz, ctz, q_multiply_shift = map(_function, ("popcount", "clz", "ctz", "q_multiply_shift"))
floordiv, floormod, truncdiv, truncmod = (functools.partial(combine, op) for op in ("//", "%", "truncdiv", "truncmod"))
