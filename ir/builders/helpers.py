"""Calls from a function under `@T.prim_func` to Python, and from Python to `T.name(...)`. Text can make neither."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from loopwright.ir import operators
from loopwright.ir.builders.values import Value, build, type_name, wrap_size
from loopwright.ir.errors import ParseError
from loopwright.ir.expr import Expr
from loopwright.ir.literals import find_double
from loopwright.ir.text import views
from loopwright.ir.text.intrinsics import Helper, call_intrinsic, operand
from loopwright.ir.text.libraries import PYTHON_FUNCTIONS, call_python
from loopwright.ir.visit import loads_in


class Elements:
    """A program's buffer, as a Python helper sees it."""

    def __init__(self, array: views.Array) -> None:
        self.array, self.name, self.dtype = array, array.name, array.dtype
        self.shape = tuple(map(wrap_size, array.shape))

    def __getitem__(self, indices: Any) -> Value:
        return build(
            lambda *items: views.element(self.array, [operators.subscript(item) for item in items]),
            *(indices if isinstance(indices, tuple | list) else (indices,)),
        )

    def __setitem__(self, indices: Any, value: Any) -> None:
        raise ParseError(f"a Python function cannot write {self.name}; return the value, or put it under @T.macro")

    def __iter__(self) -> Iterator[Value]:
        raise ParseError(f"a Python function cannot loop over {self.name}; index it, as in {self.name}[i]")


def _to_python(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_to_python, value))
    if isinstance(value, Helper):
        return value.function
    if isinstance(value, Expr):
        wrapped = Value(value)
        wrapped.double = find_double(value)
        return wrapped
    return Elements(value) if isinstance(value, views.Array) else value


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, tuple) else [value]


def _buffers_in(value: Any) -> set[Any]:
    loads = loads_in(*(leaf for leaf in _leaves(value) if isinstance(leaf, Expr)))
    return {
        *(load.buffer for load in loads),
        *(views.owner_of(x) for x in _leaves(value) if isinstance(x, views.Array)),
    }


def as_helper(name: str, function: Callable[..., Any], convert: Callable[[Any], Any]) -> Helper:
    """`convert` turns a Python value into one of the program."""
    module = "np" if isinstance(function, np.ufunc) else getattr(function, "__module__", None)
    known = f"{module}.{getattr(function, '__name__', '')}"

    def call(args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if known in PYTHON_FUNCTIONS and not options and any(isinstance(each, Expr) for each in args):
            return call_python(known, [operand(each) for each in args])
        try:
            result = function(*_to_python(args), **{key: _to_python(value) for key, value in options.items()})
        except Exception as error:
            cause = error.cause if isinstance(error, ParseError) else f"{type(error).__name__}: {error}"
            raise ParseError(f"the call of {name} failed: {cause}") from None
        result = convert(result)
        if foreign := _buffers_in(result) - _buffers_in((args, tuple(options.values()))):
            raise ParseError(
                f"{name} reads {foreign.pop().name}, which it was not given; pass it a buffer of the program"
            )
        return result

    return Helper(name, function, call)


def call_from_python(name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`T.name(*args, **options)` on the values of `te`."""
    given = [*args, *options.values()]
    places = [at for at, each in enumerate(given) if isinstance(each, Value | Expr | int | float | np.generic)]

    def constructor(*operands: operators.Operand) -> Any:
        values = [each if isinstance(each, str) or at in places else type_name(each) for at, each in enumerate(given)]
        for at, each in zip(places, operands, strict=True):
            values[at] = each
        result = call_intrinsic(name, tuple(values[: len(args)]), dict(zip(options, values[len(args) :], strict=True)))
        return operators.as_expr(operand(result))

    return build(constructor, *(given[at] for at in places))
