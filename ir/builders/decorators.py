"""`T` and `I`: the decorators that read a Python function's source as a program. Its body never runs."""

from __future__ import annotations

import ast
import collections
import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

import numpy as np

from loopwright.ir.builders import te
from loopwright.ir.builders.helpers import Elements, as_helper, call_from_python
from loopwright.ir.builders.values import Value, converted, type_name
from loopwright.ir.dtypes import BITS, is_float
from loopwright.ir.errors import ParseError
from loopwright.ir.expr import Expr, Var
from loopwright.ir.literals import adopted
from loopwright.ir.operators import const
from loopwright.ir.stmt import IRModule, PrimFunc
from loopwright.ir.text.constants import USE_A_PARAMETER
from loopwright.ir.text.intrinsics import INTRINSICS
from loopwright.ir.text.parser import read_function
from loopwright.ir.text.source import Source
from loopwright.ir.text.statements.macros import Macro

_UNNAMED = "size"


class _Annotation:
    """Stands for `T.name` where Python evaluates it, which is in a signature or in a helper."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *args: Any, **options: Any) -> Any:
        if self.name in BITS and not (args and isinstance(args[0], str)):
            return converted(args[0], self.name) if args else te.var(_UNNAMED, self.name)
        if self.name in ("Buffer", "Tensor", "handle"):
            return self
        if self.name not in INTRINSICS and not self.name.startswith("call_"):
            raise ParseError(f"T.{self.name} has a meaning only inside a function under @T.prim_func")
        return call_from_python(self.name, args, options)

    def __getitem__(self, item: Any) -> _Annotation:
        return self

    def __repr__(self) -> str:
        return f"T.{self.name}"


class FunctionDialect:
    """TVMScript's `T`. In a program it is syntax that is read from the source. In a helper it makes values."""

    @overload
    def prim_func(self, function: Callable[..., Any], /) -> PrimFunc: ...

    @overload
    def prim_func(self, /, **options: Any) -> Callable[[Callable[..., Any]], PrimFunc]: ...

    def prim_func(self, function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
        """Read a function's source as a program. Numbers, strings and tuples around it are constants in it.

        TVM's options, such as `s_tir=True`, are accepted and change nothing.
        """
        return _read_python_function if function is None else _read_python_function(function)

    function = prim_func

    def macro(self, function: Callable[..., Any] | None = None, /, *, hygienic: bool = True) -> Any:
        """Read a function's source as statements, or as one `return`, that a program may use as a call."""
        if function is None:
            return functools.partial(self.macro, hygienic=hygienic)
        source, node, surroundings = _read_source(function, "macro")
        return Macro(source, node, surroundings if hygienic else None)

    inline = macro

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Annotation(name)


class ModuleDialect:
    """TVMScript's `I`."""

    def ir_module(self, cls: type | None = None, /, **options: Any) -> Any:
        """Make a module of the `@T.prim_func` functions in a class."""
        if cls is None:
            return self.ir_module
        members = vars(cls) if isinstance(cls, type) else {}
        if not (functions := {name: func for name, func in members.items() if isinstance(func, PrimFunc)}):
            raise ParseError("@I.ir_module needs a class with a function under @T.prim_func")
        return IRModule(functions)


T = FunctionDialect()
I = ModuleDialect()  # noqa: E741 - TVMScript's name


def _read_python_function(function: Callable[..., Any]) -> PrimFunc:
    return read_function(*_read_source(function, "prim_func"))


def _read_source(function: Callable[..., Any], decorator: str) -> tuple[Source, ast.FunctionDef, _Surroundings]:
    if not isinstance(function, types.FunctionType):
        raise ParseError(f"@T.{decorator} needs a function, not {type(function).__name__}")
    try:
        lines, first_line = inspect.getsourcelines(function)
    except OSError:
        raise ParseError(
            f"the source of {function.__name__} is not available, as at a bare prompt; "
            'pass the program as a string to lw.parse("""...""") instead'
        ) from None
    source = Source("".join(lines), first_line)
    if not source.body or not isinstance(node := source.body[0], ast.FunctionDef):
        raise ParseError(f"@T.{decorator} needs a function that is written with def")
    return source, node, _Surroundings(_visible_names(function))


def _visible_names(function: types.FunctionType) -> Mapping[str, Any]:
    """A name that only annotations use is in no closure, so the frames that enclose the definition are read too."""
    scopes: list[dict[str, Any]] = [{}]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            scopes[0][name] = cell.cell_contents
        except ValueError:
            continue  # Not assigned yet.
    code, frame = function.__code__, inspect.currentframe()
    while frame is not None:
        if any(constant is code for constant in frame.f_code.co_consts):
            scopes.append(dict(frame.f_locals))
            code = frame.f_code
        frame = frame.f_back
    return collections.ChainMap(*scopes, function.__globals__)


class _Surroundings:
    """Python's values around a function, as constants of the program."""

    def __init__(self, names: Mapping[str, Any]) -> None:
        self._names = names
        self._sizes: dict[object, Var] = {}

    def __call__(self, name: str) -> Any:
        first, *attributes = name.split(".")
        value = self._names[first]
        for attribute in attributes:
            if not hasattr(value, attribute):
                raise KeyError(name)
            value = getattr(value, attribute)
        return self._convert(value, name)

    def _convert(self, value: Any, name: str) -> Any:
        match value:
            case np.generic() if is_float(value.dtype.name):
                return const(float(value), value.dtype.name)
            case np.generic():
                return self._convert(value.item(), name)
            case None | int() | float() | str():
                return value
            case tuple() | list():
                return tuple(self._convert(item, name) for item in value)
            case dict() if all(isinstance(key, str) for key in value):
                return {key: self._convert(item, name) for key, item in value.items()}
            case Value(expr=Var() as var) if var.name == _UNNAMED:
                return self._sizes.setdefault(var, Var(name, var.dtype))
            case Value():
                return adopted(value.expr, value.double)
            case Expr() | Macro():
                return value
            case Elements():
                return value.array
            case _Annotation() if value.name in BITS:
                return value.name
        if isinstance(value, TypeVar):
            return self._sizes.setdefault(value, Var(value.__name__, "int64"))
        if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
            return type_name(value)
        if callable(value):
            return as_helper(name, value, lambda result: self._convert(result, f"the result of {name}"))
        if isinstance(value, np.ndarray):
            raise ParseError(f"{name} is a NumPy array, which a program cannot hold; {USE_A_PARAMETER}")
        raise ParseError(
            f"{name} is a {type(value).__name__}; a program can use only numbers, strings and lists of them"
        )
