"""Rewrites a function's syntax tree before it is read, so that the statement parser sees only the core language.

It expands macros, decides each `if` on constants, turns `T.launch_thread` into a loop, and opens the `with` statements
that only name something or give a hint.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence

from loopwright.ir.errors import LimitError, ParseError
from loopwright.ir.limits import MAX_MACRO_DEPTH
from loopwright.ir.text.expression_parser import ExpressionParser, as_text
from loopwright.ir.text.source import dotted_name
from loopwright.ir.text.statements.macros import Macro, assignment, dialect_call, find_macro

_NAMING = ("LetStmt", "bind", "allocate", "decl_buffer", "alloc_buffer")
#: The keys of `T.attr` that cannot change a result.
_HINTS = ("pragma_", "compute_scope", "double_buffer_scope", "realize_scope", "storage_alignment", "volatile_scope")


def expand_shorthands(parser: ExpressionParser, nodes: Sequence[ast.stmt]) -> list[ast.stmt]:
    """`nodes` are a function's body after its signature. They are changed in place."""
    return _Expander(parser, nodes).suite(nodes)


def _names_in(*nodes: ast.AST) -> list[ast.Name]:
    return [part for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)]


class _Expander:
    def __init__(self, parser: ExpressionParser, nodes: Sequence[ast.stmt]) -> None:
        self._parser, self._nodes = parser, nodes
        self._threads: dict[str, ast.expr] = {}
        self._depth = 0

    @functools.cached_property
    def _taken(self) -> set[str]:
        return {*self._parser.scope, *(name.id for name in _names_in(*self._nodes))}

    @functools.cached_property
    def _assigned(self) -> set[str]:
        """The names whose values are not known yet."""
        return {name.id for name in _names_in(*self._nodes) if isinstance(name.ctx, ast.Store)}

    def suite(self, nodes: Sequence[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for position, node in enumerate(nodes):
            try:
                match node:
                    case ast.Expr(value=call) | ast.Assign(value=call) if self._parser.callee(call) == "launch_thread":
                        target = node.targets[0] if isinstance(node, ast.Assign) else None
                        return [*result, self._launch(call, target, nodes[position + 1 :])]
                result += self._statement(node)
            except ParseError as error:
                raise self._parser.source.locate(error, node) from None
        return result

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        parser = self._parser
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call() as call) if (
                parser.callee(call) == "env_thread"
            ):
                self._threads[name] = parser.arguments(call, ("thread_tag",), ("dtype",))["thread_tag"]
                return []
            case ast.Expr(value=ast.Call() as call) if parser.callee(call) == "attr":
                self._check_hint(call)
                return []
            case ast.Expr(value=ast.Call() as call) if parser.callee(call) == "buffer_store":
                bound = parser.arguments(call, ("buffer", "value", "indices"))
                place = ast.copy_location(ast.Subscript(bound["buffer"], bound["indices"], ast.Store()), call)
                return [ast.copy_location(ast.Assign([place], bound["value"]), node)]
            case ast.Assign(targets=[ast.Name() as target], value=ast.Call() as call) if (
                parser.callee(call) == "local_scalar"
            ):
                dtype, zero = parser.arguments(call, ("dtype",))["dtype"], ast.copy_location(ast.Constant(0), call)
                return [ast.copy_location(ast.AnnAssign(target, dtype, zero, 1), node)]
            case ast.Expr(value=ast.Call() as call) if macro := self._find_called(call):
                return self._expand(macro, call)
            case ast.FunctionDef() if macro := find_macro(parser.source, node, None):
                parser.scope[node.name] = macro
                return []
            case ast.With():
                return self._with(node)
            case ast.If() if (truth := self._find_truth(node.test)) is not None:
                return self.suite(node.body if truth else node.orelse)
            case ast.If() | ast.For() | ast.While():
                node.body, node.orelse = self.suite(node.body), self.suite(node.orelse)
        return [node]

    def _find_truth(self, test: ast.expr) -> bool | None:
        if any(name.id in self._assigned for name in _names_in(test)):
            return None
        try:
            value = self._parser.evaluate(test)
        except ParseError:
            return None  # The statement parser reports it, in its turn.
        return bool(value) if value is None or isinstance(value, int | float | str | tuple) else None

    def _with(self, node: ast.With) -> list[ast.stmt]:
        call, target = node.items[0].context_expr, node.items[0].optional_vars
        name = self._parser.callee(call)
        body = [ast.copy_location(ast.With(node.items[1:], node.body), node)] if node.items[1:] else node.body
        if name == "launch_thread":
            return [self._launch(call, target, body)]
        if name == "attr" and isinstance(call, ast.Call):
            self._check_hint(call)
            return self.suite(body)
        if name in _NAMING and isinstance(target, ast.Name):
            return [assignment(target.id, call, node), *self.suite(body)]
        node.body = self._windows_first(self.suite(node.body))
        return [node]

    def _windows_first(self, nodes: list[ast.stmt]) -> list[ast.stmt]:
        """TVM prints a block's regions in front of the windows that give their sizes."""
        callees = [
            self._parser.callee(node.value) if isinstance(node, ast.Expr | ast.Assign) else None for node in nodes
        ]
        if "match_buffer" not in callees:
            return nodes
        end = len(callees) - callees[::-1].index("match_buffer")
        regions = [node for node, callee in zip(nodes[:end], callees, strict=False) if callee in ("reads", "writes")]
        others = [node for node in nodes[:end] if node not in regions]
        later = [node for node in others if regions and nodes.index(node) > nodes.index(regions[0])]
        hidden = {name.id for name in _names_in(*later) if isinstance(name.ctx, ast.Store)}
        return nodes if any(name.id in hidden for name in _names_in(*regions)) else [*others, *regions, *nodes[end:]]

    def _check_hint(self, call: ast.Call) -> None:
        if len(call.args) == 1 and isinstance(call.args[0], ast.Dict):
            keys = [key for key in call.args[0].keys if key is not None]
        else:
            keys = [self._parser.arguments(call, ("node", "attr_key"), ("value",))["attr_key"]]
        for key in keys:
            if not (text := self._parser.evaluate(key, as_text)).startswith(_HINTS):
                raise ParseError(
                    f"the attribute {text!r} belongs to TVM's lowered programs; use the one before lowering"
                )

    def _launch(self, call: ast.expr, target: ast.expr | None, body: Sequence[ast.stmt]) -> ast.stmt:
        assert isinstance(call, ast.Call)
        bound = self._parser.arguments(call, ("thread", "extent"))
        thread, name = bound["thread"], "_"
        if isinstance(thread, ast.Name) and thread.id in self._threads:
            name = thread.id
            thread = self._threads[name]
        loop = dialect_call("thread_binding", call, bound["extent"], thread)
        target = target or ast.copy_location(ast.Name(name, ast.Store()), call)
        return ast.copy_location(ast.For(target, loop, self.suite(body), []), call)

    def _find_called(self, call: ast.Call) -> Macro | None:
        if self._parser.callee(call) or (name := dotted_name(call.func)) is None:
            return None
        try:
            value = self._parser.look_up(name)
        except ParseError:
            return None
        return value if isinstance(value, Macro) else None

    def _expand(self, macro: Macro, call: ast.Call) -> list[ast.stmt]:
        if self._depth >= MAX_MACRO_DEPTH:
            raise LimitError(f"macros may call one another at most {MAX_MACRO_DEPTH} deep")
        assigned = self._assigned
        nodes = macro.expand(call, self._parser.macro_arguments(macro, call), self._parser.scope, self._taken)
        assigned.update(name.id for name in _names_in(*nodes) if isinstance(name.ctx, ast.Store))
        self._depth += 1
        nodes = self.suite(nodes)
        self._depth -= 1
        return nodes
