"""Whether code that stands between the steps of a Python trace can be skipped without changing the trace.

It can if it only looks at the schedule and its handles. Whatever else gets hold of them may schedule.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterator, Mapping

#: Methods of a schedule that add nothing to its trace and take nothing from it.
ONLOOKERS = frozenset({"show", "save", "get", "get_sref", "diff", "is_live", "can_decompose_padding"})
_VIEWS = ONLOOKERS | {"mod", "trace", "initial_module", "func_working_on", "adaptations"}
#: Functions of Python, loopwright and TVM that leave their arguments as they are.
_READERS = ONLOOKERS | {
    *("print", "pprint", "display", "repr", "str", "format", "len", "type", "isinstance", "info", "debug"),
    *("build", "compile", "verify", "interpret", "to_layout", "from_layout"),
}
_TRACE_EDITS = frozenset({"pop", "append"})
#: These reach variables without naming them.
_INTROSPECTION = frozenset({"exec", "eval", "locals", "globals", "vars"})


def last_name(node: ast.expr) -> str:
    """`c` for `a.b.c`, `c` or `a.b.c(...)`."""
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def is_program(statement: ast.AST) -> bool:
    return isinstance(statement, ast.FunctionDef | ast.ClassDef) and any(
        last_name(decorator) in ("prim_func", "ir_module") for decorator in statement.decorator_list
    )


def find_new_schedule(statement: ast.AST) -> str | None:
    """The name in `name = Schedule(...)`."""
    match statement:
        case (
            ast.Assign(targets=[ast.Name(id=name)], value=ast.Call() as call)
            | ast.AnnAssign(target=ast.Name(id=name), value=ast.Call() as call)
        ) if last_name(call) == "Schedule":
            return name
    return None


class OtherCode:
    """The code of one file that is not a step. `steps` are the names of the scheduling methods."""

    def __init__(self, module: ast.Module, steps: Collection[str]) -> None:
        self._steps = steps
        functions = [each for each in module.body if isinstance(each, ast.FunctionDef) and not is_program(each)]
        self._readers = set(_READERS) - {function.name for function in functions}
        for function in functions:
            parameters = {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
            if not any(name.id in parameters for name in self._lent(function, is_schedule=True)):
                self._readers.add(function.name)

    def allow(self, function: str) -> None:
        """Let the schedule be passed to `function`, whose steps are the trace."""
        self._readers.add(function)

    def find_doubt(self, statement: ast.stmt, schedule: str, is_handle: Callable[[str], bool]) -> str | None:
        """Why `statement` may schedule, if it may."""
        if any(name.id == schedule for name in self._lent(statement, is_schedule=True)):
            return f"it passes on or replaces `{schedule}`"
        for call in (node for node, _ in _with_parents(statement) if isinstance(node, ast.Call)):
            called = last_name(call)
            if isinstance(call.func, ast.Name) and called in _INTROSPECTION:
                return f"it calls `{called}`"
            if (
                called in _TRACE_EDITS
                and isinstance(call.func, ast.Attribute)
                and last_name(call.func.value) == "trace"
            ):
                return f"it changes a trace with `{called}`"
            if "_" in called and called in self._steps:  # Plain words, such as `split`, have other meanings too.
                return f"it calls `{called}`, but not on `{schedule}`"
            if called not in self._readers and (given := list(filter(is_handle, _argument_names(call)))):
                return f"it passes `{min(given)}` to `{called or 'a function'}`"
        return None

    def changed_names(self, statement: ast.stmt) -> set[str]:
        """The names whose lists or dicts `statement` may change in place."""
        return {name.id for name in self._lent(statement, is_schedule=False)}

    def _lent(self, tree: ast.AST, is_schedule: bool) -> Iterator[ast.Name]:
        """The names in `tree` that are not merely looked at."""
        parents: dict[ast.AST, ast.AST] = {}
        for node, parent in _with_parents(tree):
            parents[node] = parent
            if isinstance(node, ast.Name) and not self._is_looked_at(node, parents, is_schedule):
                yield node

    def _is_looked_at(self, node: ast.Name, parents: Mapping[ast.AST, ast.AST], is_schedule: bool) -> bool:
        match parents[node]:
            case ast.Attribute(attr=attribute, ctx=ast.Load()):
                return is_schedule and attribute in _VIEWS
            case ast.Call() as call if node is not call.func:
                return last_name(call) in self._readers
            case ast.keyword() as keyword if isinstance(caller := parents[keyword], ast.Call):
                return last_name(caller) in self._readers
            case ast.Subscript(ctx=ast.Load()) | ast.BinOp() | ast.Starred() | ast.For() | ast.comprehension():
                return not is_schedule
            case ast.Expr() | ast.Return() | ast.FormattedValue() | ast.Compare() | ast.Assert():
                return True
            case parent:
                return find_new_schedule(parent) == node.id


def _with_parents(tree: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each node under `tree`, after its parent. Programs are not entered, since they do not run."""
    pending = [tree]
    while pending:
        if not is_program(parent := pending.pop()):
            children = list(ast.iter_child_nodes(parent))
            yield from ((child, parent) for child in children)
            pending += children


def _argument_names(call: ast.Call) -> set[str]:
    """The names that a call is given, alone or in lists."""
    names, pending = set(), [*call.args, *(keyword.value for keyword in call.keywords)]
    while pending:
        match pending.pop():
            case ast.Name(id=name):
                names.add(name)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                pending += items
            case ast.Starred(value=inner) | ast.Subscript(value=inner):
                pending.append(inner)
    return names
