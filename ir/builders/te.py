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
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from loopwright.ir import functions, operators
from loopwright.ir.builders.decisions import decided_in_double, noting_decisions
from loopwright.ir.builders.reducers import argmax, argmin, comm_reducer, max, min, prod, sum
from loopwright.ir.builders.scans import scan
from loopwright.ir.builders.tensors import Reduced, Reduction, Stage, Tensor, TensorBuffer, assemble
from loopwright.ir.builders.values import (
    USE_A_PLACEHOLDER,
    ReduceAxis,
    Value,
    as_items,
    as_value,
    build,
    call_function,
    combine,
    type_name,
    unwrap,
)
from loopwright.ir.errors import ParseError
from loopwright.ir.expr import ZERO, Expr, Var, find_constant, is_index, is_index_type
from loopwright.ir.stmt import Annotations, PrimFunc
from loopwright.ir.text.declarations import check_shape
from loopwright.ir.text.spans import as_bound, extent_between

__all__ = [
    "Tensor", "abs", "add", "all", "any", "argmax", "argmin", "ceil", "comm_reducer", "compute", "const", "cos",
    "create_prim_func", "div", "erf", "exp", "exp2", "exp10", "floor", "floordiv", "floormod", "fmod", "if_then_else",
    "indexdiv", "indexmod", "infinity", "isnan", "log", "log1p", "log2", "log10", "max", "max_value", "min",
    "min_value", "multiply", "placeholder", "power", "prod", "reduce_axis", "round", "rsqrt", "scan", "select",
    "sigmoid", "sin", "size_var", "sqrt", "subtract", "sum", "tan", "tanh", "trunc", "truncdiv", "truncmod", "var",
]  # fmt: skip
__all__ += [
    "acos", "acosh", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "asin", "asinh", "atan",
    "atan2", "atanh", "cbrt", "clz", "copysign", "cosh", "ctz", "erfc", "expm1", "fma", "hypot", "isfinite", "isinf",
    "ldexp", "logaddexp", "nearbyint", "nextafter", "popcount", "pow", "q_multiply_shift", "reinterpret", "sign",
    "signbit", "sinh",
]  # fmt: skip


def var(name: str = "n", dtype: Any = "int32") -> Value:
    """A symbolic size, or a scalar parameter if it is listed in `create_prim_func`."""
    return Value(Var(_name(name), type_name(dtype)))


size_var = var


def const(value: float, dtype: Any = None) -> Value:
    """A literal of `dtype`. By default it is int32, a float that has no type yet, or of a NumPy scalar's own type."""
    number = unwrap(value)
    if isinstance(number, Expr):
        raise ParseError("te.const takes a number; convert an expression with .astype")
    return as_value(value) if dtype is None else Value(operators.const(number, type_name(dtype)))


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


def _shape(shape: Any, name: str) -> tuple[Expr, ...]:
    extents = tuple(as_bound(operators.subscript(unwrap(extent))) for extent in as_items(shape))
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
    if len(as_items(dom)) != 2:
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
    shape: Any,
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
    varargs_names: Sequence[str] | None = None,
    *,
    axis_names: Sequence[str] | None = None,
) -> Any:
    """The tensor whose element at each index is `fcompute(*index)`, or a tuple of them if that returns several.

    Its loops are named after the parameters of `fcompute`, unless `axis_names` are given. `varargs_names` names only
    those under a `*`. `attrs` annotate its block. TVM's `tag` changes nothing.
    """
    extents = _shape(shape, _name(name))
    names = _axis_names(fcompute, len(extents), name)
    if varargs_names is not None:
        axis_names = axis_names or [*names[: builtins.max(len(names) - len(varargs_names), 0)], *varargs_names]
    if axis_names is not None:
        if len(axis_names) != len(names):
            raise ParseError(f"{name} has rank {len(names)}, but {len(axis_names)} axis names")
        names = list(map(_name, axis_names))
    axes = tuple(Var(axis, extent.dtype) for axis, extent in zip(names, extents, strict=True))
    with noting_decisions() as decisions:
        results, options = _evaluate(fcompute, axes, name), _read_attributes(attrs, name)

    def define(body: tuple[Expr, ...] | Reduction, doubles: Sequence[TensorBuffer | None] = ()) -> list[TensorBuffer]:
        body = decided_in_double(body, decisions)
        values, hidden = (body.identities, body.hidden) if isinstance(body, Reduction) else (body, ())
        count = len(values) - len(hidden)
        labels = [name] if count == 1 else [f"{name}.v{position}" for position in range(count)]
        parts = zip([*labels, *(f"{name}.{x}" for x in hidden)], values, doubles or [None] * len(values), strict=True)
        outputs = [TensorBuffer(label, extents, value.dtype, double=double) for label, value, double in parts]
        stage = Stage(name, axes, extents, tuple(outputs), body, *options)
        for output in outputs:
            output.stages.append(stage)
        return outputs[:count]

    if isinstance(results, Reduction):
        outputs = define(results)
    else:
        doubles = tuple(result.double for result in results if result.double)
        outputs = define(tuple(x.expr for x in results), define(doubles) if len(doubles) == len(results) else ())
    return Tensor(outputs[0]) if len(outputs) == 1 else tuple(map(Tensor, outputs))


#: What Python and NumPy say when they are given a value that exists only when the program runs, and our words for it.
_MISUSES = {
    "only integers, slices|arrays used as indices": f"indexes a NumPy array with a te value; {USE_A_PLACEHOLDER}",
    "(list|tuple) indices must be .*Value": f"indexes a list with a te value; {USE_A_PLACEHOLDER}",
    "real number, not '?Value|is not an integer constant|__round__|ufunc does not support": (
        "passes a te value to a function of Python; use te's own, such as te.exp, or .astype"
    ),
    "Value' object cannot be interpreted as an integer": (
        "uses a te value where Python needs an int, as in range; loop with te.reduce_axis or te.scan"
    ),
}


def _evaluate(fcompute: Callable[..., Any], axes: tuple[Var, ...], name: str) -> tuple[Value, ...] | Reduction:
    try:
        results = as_items(fcompute(*map(Value, axes)))
    except KeyError as error:
        if error.args and isinstance(error.args[0], Value):
            raise ParseError(f"the function of {name} indexes a dict with a te value; {USE_A_PLACEHOLDER}") from error
        raise
    except (IndexError, TypeError) as error:
        if cause := next((words for pattern, words in _MISUSES.items() if re.search(pattern, str(error))), None):
            raise ParseError(f"the function of {name} {cause}") from error
        raise
    if not results:
        raise ParseError(f"the function of {name} returns no value")
    if not isinstance(first := results[0], Reduced):
        return tuple(map(as_value, results))
    reduction = first.reduction
    places = [(item.reduction, item.position) if isinstance(item, Reduced) else None for item in results]
    if places != [(reduction, position) for position in range(len(reduction.updates) - len(reduction.hidden))]:
        raise ParseError(f"the function of {name} must return all the results of one reduction, in order")
    return reduction


def _read_attributes(attributes: Any, name: str) -> tuple[Annotations, tuple[TensorBuffer, ...]]:
    """The block's annotations, and the placeholders that TVM's "layout_free_placeholders" declares constant."""
    if not isinstance(attributes, Mapping | None) or not builtins.all(isinstance(key, str) for key in attributes or ()):
        raise ParseError(f"the attrs of {name} must be a dict with strings as keys")
    annotations = dict(attributes or {})
    constants = as_items(annotations.pop("layout_free_placeholders", ()))
    if not builtins.all(isinstance(item, Tensor) for item in constants):
        raise ParseError(f"the layout_free_placeholders of {name} must be tensors")
    try:
        annotations = json.loads(json.dumps(annotations, default=np.generic.item))
    except (TypeError, ValueError, RecursionError):
        raise ParseError(f"the attrs of {name} may hold only numbers, strings, and lists and dicts of them") from None
    return annotations, tuple(item.buffer for item in constants if not item.buffer.stages)


def create_prim_func(
    ops: Sequence[Tensor | Value], name: str = "main", *, index_dtype_override: Any = None
) -> PrimFunc:
    """The function whose parameters are `ops`: placeholders, results, and `var`s as scalars.

    TVM's `index_dtype_override` changes nothing, since index arithmetic is exact in either type.
    """
    if index_dtype_override is not None and not is_index_type(type_name(index_dtype_override)):
        raise ParseError(f"index_dtype_override must be int32 or int64, not {type_name(index_dtype_override)}")
    arguments: list[TensorBuffer | Var] = []
    for item in as_items(ops):
        if isinstance(item, Tensor):
            arguments.append(item.buffer)
        elif type(item) is Value and isinstance(item.expr, Var):
            arguments.append(item.expr)
        else:
            raise ParseError(f"an argument must be a tensor or a te.var, not {type(item).__name__}")
    return assemble(arguments, _name(name))


def infinity(dtype: Any) -> Value:
    """Positive infinity in a float type."""
    return const(math.inf, dtype)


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
erfc, fma = map(_function, ("erfc", "fma"))
popcount, clz, ctz, q_multiply_shift = map(_function, ("popcount", "clz", "ctz", "q_multiply_shift"))
floordiv, floormod, truncdiv, truncmod = (functools.partial(combine, op) for op in ("//", "%", "truncdiv", "truncmod"))
add, subtract, multiply = (functools.partial(combine, op) for op in "+-*")
indexdiv, indexmod, div = floordiv, floormod, truncdiv

_WAYS_OUT = {
    "create_schedule": "make a program with te.create_prim_func, and schedule it with lw.Schedule",
    "thread_axis": 'bind a loop with sch.bind(loop, "threadIdx.x")',
    "extern": "write the loops as a function under @T.prim_func",
}

if not TYPE_CHECKING:  # A type checker would take any name for valid.

    def __getattr__(name: str) -> Any:
        raise AttributeError(f"te has no {name}" + (f"; {_WAYS_OUT[name]}" if name in _WAYS_OUT else ""))
