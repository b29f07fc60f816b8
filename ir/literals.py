"""Floats that have no type yet, such as `i * 0.1`, `T.sqrt(2.0)` and `0.3 if c else 0.1`.

Such a value is built twice while a program is read: in float32, which is what every caller gets, and in float64, which
takes its place if it is converted to float64. No program holds anything but typed nodes.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from loopwright.ir.dtypes import is_float
from loopwright.ir.expr import Cast, Const, Expr

_Value = TypeVar("_Value")
_Constructor = TypeVar("_Constructor", bound=Callable[..., Expr])

#: The two forms of each untyped value, by the id of the float32 one. None outside `untyped_floats`.
_FORMS: ContextVar[dict[int, tuple[Expr, Expr]] | None] = ContextVar("untyped floats", default=None)
#: The float types of the parameters of the function that is being read.
_BESIDE: ContextVar[frozenset[str]] = ContextVar("parameter types", default=frozenset())


@contextlib.contextmanager
def untyped_floats(known: Iterable[tuple[Expr, Expr]] = (), beside: Iterable[str] = ()) -> Iterator[None]:
    """Keep track of untyped floats. `known` are the two forms of earlier ones, and `beside` the parameters' types."""
    forms = _FORMS.set({id(pair[0]): pair for pair in known})
    types = _BESIDE.set(frozenset(filter(is_float, beside)))
    try:
        yield
    finally:
        _FORMS.reset(forms)
        _BESIDE.reset(types)


def default_float() -> str:
    """The type of a float that meets no other: float64 in a program whose float parameters all are."""
    return "float64" if _BESIDE.get() == {"float64"} else "float32"


def find_double(value: object) -> Expr | None:
    """The float64 form of `value`, if it has no type yet."""
    forms = _FORMS.get()
    return pair[1] if forms and (pair := forms.get(id(value))) else None


def adopted(single: Expr, double: Expr | None) -> Expr:
    """A value from `te`, which has no type here either if it comes with a `double`."""
    if double is None or (forms := _FORMS.get()) is None:
        return single
    forms[id(single)] = single, double
    return double if default_float() == "float64" else single


def settled(value: Expr, dtype: str) -> Expr:
    """The form of `value` that a conversion to `dtype` starts from. It has a type."""
    if (double := find_double(value)) is None:
        return value
    if dtype == "float64":
        return double
    return Const(value.value, value.dtype) if isinstance(value, Const) else value.with_operands(value.operands)


def for_a_name(value: _Value) -> _Value | Expr:
    """What a name holds if it is assigned `value`. It cannot wait for a type, so it gets the widest parameter's."""
    double = find_double(value)
    return value if double is None else double if "float64" in _BESIDE.get() else settled(cast(Expr, value), "float32")


def keeps_untyped(constructor: _Constructor) -> _Constructor:
    """Make a constructor's float result untyped where no operand is a typed float."""

    @functools.wraps(constructor)
    def construct(*args: Any, **options: Any) -> Expr:
        result = constructor(*args, **options)
        if result.dtype == "float32" and (forms := _FORMS.get()) is not None and (doubles := _in_double(args)):
            forms[id(result)] = result, constructor(*doubles, **options)
        return result

    return cast(_Constructor, construct)


def _in_double(args: tuple[Any, ...]) -> list[Any] | None:
    """The arguments that give a float64 result, unless one is a typed float."""
    doubles = [Const(float(arg), "float64") if isinstance(arg, float) else find_double(arg) or arg for arg in args]
    floats = {arg.dtype for arg in doubles if isinstance(arg, Expr) and is_float(arg.dtype)}
    if floats:
        return doubles if floats == {"float64"} else None
    return [
        Cast("float64", arg) if isinstance(arg, Expr) else Const(float(arg), "float64") if isinstance(arg, int) else arg
        for arg in args
    ]
