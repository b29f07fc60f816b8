"""Reading a function of indices: from a Python callable by calling it on variables, or from text without running it."""

from __future__ import annotations

import ast
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import attrs

from loopwright.ir.builders.values import OTHER_OPERANDS, Value, unwrap
from loopwright.ir.errors import ArgumentError, LoopwrightError, ParseError, brief
from loopwright.ir.expr import Expr, Var
from loopwright.ir.text.expression_parser import ExpressionParser
from loopwright.ir.text.source import Source


@runtime_checkable
class Symbolic(Protocol):
    """An integer whose value comes later: a sampled one."""

    def _as_operand(self, variable_for: Callable[[Any], Var]) -> Expr: ...


@attrs.frozen(eq=False)
class Lambda:
    """A function's parameters, and its result in terms of them: an expression, a number, or nested tuples of those."""

    parameters: tuple[Var, ...]
    result: Any
    symbols: Mapping[Var, Any]


class Symbols:
    """Gives each sampled integer of one function a variable."""

    def __init__(self) -> None:
        self._variables: dict[Any, Var] = {}

    def find_operand(self, value: object) -> Expr | None:
        if not isinstance(value, Symbolic):
            return None
        return value._as_operand(lambda leaf: self._variables.setdefault(leaf, Var("sampled")))

    @property
    def by_variable(self) -> dict[Var, Any]:
        return {var: value for value, var in self._variables.items()}


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError, RecursionError):  # `inspect` prints what is no function.
        raise ArgumentError(f"an index map must be a Python function, not {type(function).__name__}") from None


def is_variadic(function: Callable[..., Any]) -> bool:
    return any(each.kind is each.VAR_POSITIONAL for each in _parameters(function))


def call_function(function: Callable[..., Any], ndim: int | None = None) -> Lambda:
    """Call `function` on one variable for each parameter without a default, and on as many more as make `ndim`."""
    parameters = _parameters(function)
    names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD and x.default is x.empty]
    keywords = [x.name for x in parameters if x.kind is x.KEYWORD_ONLY and x.default is x.empty]
    if rest := next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), None):
        if not isinstance(ndim, numbers.Integral) or not 0 <= ndim <= 1024:
            raise ArgumentError(f"a function of *{rest} needs its number of indices: use IndexMap.from_func(f, ndim)")
        names += [f"{rest}_{number}" for number in range(ndim - len(names) - len(keywords))]
    count, names = len(names), names + keywords
    if ndim is not None and ndim != len(names):
        raise ArgumentError(f"the function takes {len(names)} indices, but there are {brief(ndim)}")
    variables, symbols = tuple(map(Var, names)), Symbols()
    token = OTHER_OPERANDS.set(symbols.find_operand)
    try:
        values = list(map(Value, variables))
        result = _unwrap_all(function(*values[:count], **dict(zip(keywords, values[count:], strict=True))), depth=0)
    except LoopwrightError as error:
        raise ArgumentError(str(error)) from None
    except Exception as error:
        raise ArgumentError(f"the function raised {type(error).__name__} on index variables: {error}") from error
    finally:
        OTHER_OPERANDS.reset(token)
    return Lambda(variables, result, symbols.by_variable)


def _unwrap_all(value: object, depth: int) -> Any:
    if isinstance(value, list | tuple) and depth < 2:
        return tuple(_unwrap_all(item, depth + 1) for item in value)
    return unwrap(value)


def read_lambda(text: str, names: Mapping[str, Any] | None = None) -> Lambda:
    """Read the text of a lambda. A name that is neither a parameter nor in `names` stands for a program's size."""
    source = Source(text)
    match source.body:
        case [ast.Expr(value=ast.Lambda(args=arguments, body=body))]:
            pass
        case _:
            raise ParseError("an index map's text must be one lambda")
    if arguments.vararg or arguments.kwarg or arguments.kwonlyargs or arguments.defaults:
        raise ParseError("a lambda in a file must name each of its indices, with no `*` and no defaults")
    symbols = Symbols()
    sizes: dict[str, Var] = {}

    def look_up(name: str) -> Any:
        if "." in name:
            raise KeyError(name)
        return convert((names or {})[name]) if name in (names or {}) else sizes.setdefault(name, Var(name))

    def convert(value: Any) -> Any:
        if isinstance(value, list | tuple) and not any(isinstance(item, list | tuple) for item in value):
            return tuple(map(convert, value))
        if (operand := value if isinstance(value, int | float) else symbols.find_operand(value)) is None:
            raise ParseError(f"an index map cannot use a {type(value).__name__}")
        return operand

    parser = ExpressionParser(source, look_up)
    variables = tuple(Var(each.arg) for each in (*arguments.posonlyargs, *arguments.args))
    parser.scope.update((var.name, var) for var in variables)
    return Lambda(variables, parser.evaluate(body), symbols.by_variable)
