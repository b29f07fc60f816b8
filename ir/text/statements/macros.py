"""Functions under `@T.macro` or `@T.inline`. A call stands for the body, which is read as program text is."""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import attrs

from loopwright.ir.errors import ParseError
from loopwright.ir.text.source import Source, dotted_name

_Node = TypeVar("_Node", bound=ast.AST)


@attrs.frozen(eq=False)
class Macro:
    """`surroundings` gives its free names. Without them, those mean what they do at the call."""

    source: Source
    node: ast.FunctionDef
    surroundings: Callable[[str], Any] | None

    def __repr__(self) -> str:
        return f"the macro {self.node.name}"

    @property
    def size(self) -> int:
        return sum(1 for _ in ast.walk(self.node))

    @property
    def result(self) -> ast.expr | None:
        """What it returns, if it does nothing else."""
        match self.node.body[ast.get_docstring(self.node) is not None :]:
            case [ast.Return(value=value)]:
                return value
        return None

    @property
    def parameters(self) -> list[str]:
        arguments = self.node.args
        if arguments.vararg or arguments.kwarg or arguments.kwonlyargs:
            raise ParseError(f"{self!r} must list its parameters one by one, without *")
        return [argument.arg for argument in (*arguments.posonlyargs, *arguments.args)]

    @property
    def defaults(self) -> dict[str, ast.expr]:
        return dict(zip(self.parameters[::-1], self.node.args.defaults[::-1], strict=False))

    def expand(
        self, call: ast.Call, given: dict[str, ast.expr], scope: dict[str, Any], taken: set[str]
    ) -> list[ast.stmt]:
        """The statements for `call`, at its position. Their names are new to `taken`. Constants go in `scope`."""
        missing = {name: _copied(value) for name, value in self.defaults.items() if name not in given}
        body = list(map(_copied, self.node.body))
        nodes = [node for root in (*body, *missing.values()) for node in ast.walk(root)]
        names = [node for node in nodes if isinstance(node, ast.Name)]
        own = [*self.parameters, *(node.id for node in names if isinstance(node.ctx, ast.Store))]
        constants = dict(self._constants([node.id for node in names if node.id not in own]))
        taken.update(node.id for node in names if node.id not in own and node.id not in constants)
        new = {name: _new_name(name, taken) for name in dict.fromkeys((*own, *constants))}
        scope.update({new[name]: value for name, value in constants.items()})
        for name in names:
            name.id = new.get(name.id, name.id)
        for node in nodes:
            ast.copy_location(node, call)
        arguments = {**missing, **given}.items()
        return [
            *(assignment(new[name], dialect_call("meta_var", call, value), call) for name, value in arguments),
            *body,
        ]

    def _constants(self, names: list[str]) -> Iterator[tuple[str, Any]]:
        if self.surroundings is None:
            return
        for name in dict.fromkeys(names):
            try:
                yield name, self.surroundings(name)
            except (KeyError, ParseError):
                continue  # A module or a builtin, which keeps its name.


def find_macro(source: Source, node: ast.stmt, surroundings: Callable[[str], Any] | None) -> Macro | None:
    """The macro that `node` defines."""
    if not isinstance(node, ast.FunctionDef) or len(node.decorator_list) != 1:
        return None
    decorator = node.decorator_list[0]
    options = decorator.keywords if isinstance(decorator, ast.Call) else []
    name = dotted_name(decorator.func if isinstance(decorator, ast.Call) else decorator) or ""
    if not name.endswith((".macro", ".inline")):
        return None
    is_open = any(option.arg == "hygienic" and getattr(option.value, "value", True) is False for option in options)
    return Macro(source, node, None if is_open else surroundings)


def dialect_call(name: str, place: ast.AST, *args: ast.expr) -> ast.Call:
    """`T.name(*args)`, at the position of `place`."""
    dialect = ast.copy_location(ast.Name("T", ast.Load()), place)
    return ast.copy_location(
        ast.Call(ast.copy_location(ast.Attribute(dialect, name, ast.Load()), place), [*args], []), place
    )


def assignment(name: str, value: ast.expr, place: ast.AST) -> ast.Assign:
    return ast.copy_location(ast.Assign([ast.copy_location(ast.Name(name, ast.Store()), place)], value), place)


def _copied(tree: _Node) -> _Node:
    """A deep copy, without recursion."""
    copies = {node: copy.copy(node) for node in ast.walk(tree)}
    for node in copies.values():
        for field, value in ast.iter_fields(node):
            setattr(
                node, field, [copies.get(x, x) for x in value] if isinstance(value, list) else copies.get(value, value)
            )
    return cast(_Node, copies[tree])


def _new_name(name: str, taken: set[str]) -> str:
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(len(taken))))
    taken.add(new := next(candidate for candidate in candidates if candidate not in taken))
    return new
