"""Finds the programs in a text and reads their signatures. The text is read with `ast` and never executed."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from loopwright.ir.errors import ParseError
from loopwright.ir.expr import TRUE, Buffer, Var
from loopwright.ir.literals import untyped_floats
from loopwright.ir.stmt import Block, IRModule, PrimFunc
from loopwright.ir.text.declarations import as_annotations, find_size_type, read_buffer
from loopwright.ir.text.expression_parser import ExpressionParser, Surroundings, Value, is_nameable
from loopwright.ir.text.intrinsics import TYPE_NAMES
from loopwright.ir.text.pasted import fenced_code
from loopwright.ir.text.source import TOO_DEEP, Source, decode, dotted_name
from loopwright.ir.text.statements.macros import find_macro
from loopwright.ir.transform.flatten_lets import flatten_lets
from loopwright.ir.visit import free_variables


def parse(text: str | bytes) -> PrimFunc | IRModule:
    """Read TVMScript: one `@T.prim_func` gives a function, and an `@I.ir_module` or several functions give a module.

    Other code around the program is skipped, except that assignments of constants are honoured. Text that is not
    Python as it stands is read again without colour codes and Markdown. Raises `ParseError`.
    """
    source = _read_pasted(text)
    found = list(_find_programs(source, source.body, {}))
    if not found:
        raise ParseError("there is no program here: expected a function under @T.prim_func", 1, 1)
    if len(found) == 1:
        return found[0][1]
    functions: dict[str, PrimFunc] = {}
    for node, program in found:
        if isinstance(program, IRModule):
            raise source.error("a text with a module can hold no other program", node)
        if functions.setdefault(program.name, program) is not program:
            raise source.error(f"there are two functions named {program.name}", node)
    return IRModule(functions)


def _read_pasted(text: str | bytes) -> Source:
    text = decode(text)
    try:
        return Source(text)
    except ParseError:
        if (code := fenced_code(text)) == text:
            raise
    return Source(code)


def _find_dialect(node: ast.FunctionDef | ast.ClassDef, decorator: str) -> str | None:
    """What stands before `decorator` on a definition that has it."""
    for item in node.decorator_list:
        owner, _, name = (dotted_name(item.func if isinstance(item, ast.Call) else item) or "").rpartition(".")
        if name == decorator or (name == "function" and owner in ("T", "Ts") and decorator == "prim_func"):
            return owner or "T"
    return None


def _is_program(source: Source, node: ast.FunctionDef) -> bool:
    """A function counts without its decorator if it has a `T.Buffer` parameter."""
    parser = ExpressionParser(source, dict[str, Value]().__getitem__)
    has_buffer = any(parser.callee(argument.annotation) == "Buffer" for argument in node.args.args)
    return _find_dialect(node, "prim_func") is not None or (has_buffer and not node.decorator_list)


def _find_programs(
    source: Source, nodes: Sequence[ast.stmt], constants: dict[str, Value]
) -> Iterator[tuple[ast.stmt, PrimFunc | IRModule]]:
    for node in nodes:
        if isinstance(node, ast.FunctionDef) and _is_program(source, node):
            yield node, read_function(source, node, constants.__getitem__)
        elif macro := find_macro(source, node, constants.__getitem__):
            constants[macro.node.name] = macro
        elif isinstance(node, ast.ClassDef) and _find_dialect(node, "ir_module"):
            functions: dict[str, PrimFunc] = {}
            for inner, func in _find_programs(source, node.body, dict(constants)):
                if not isinstance(func, PrimFunc) or functions.setdefault(func.name, func) is not func:
                    raise source.error("a module holds only functions, each with its own name", inner)
            if not functions:
                raise source.error("the module has no function under @T.prim_func", node)
            yield node, IRModule(functions)
        elif not _read_constants(ExpressionParser(source, constants.__getitem__), node, constants):
            # What other code assigns is unknown from here on.
            assigned = _assigned_names(node)
            is_local = isinstance(node, ast.FunctionDef | ast.ClassDef)
            for name in () if is_local else assigned:
                constants.pop(name, None)
            if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.If | ast.With | ast.Try | ast.For):
                visible = {name: value for name, value in constants.items() if name not in assigned}
                yield from _find_programs(source, node.body, visible)


def _assigned_names(node: ast.stmt) -> set[str]:
    names = {part.arg for part in ast.walk(node) if isinstance(part, ast.arg)}
    return names | {
        part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)
    }


def _assignments(node: ast.stmt) -> list[tuple[str, ast.expr]]:
    """The names and values of `a = b = x` or of `a, b = x, y`. Empty for anything else."""
    pairs: list[tuple[ast.expr, ast.expr]] = []
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)) if len(targets) == len(values):
            pairs = list(zip(targets, values, strict=True))
        case ast.Assign():
            pairs = [(target, node.value) for target in node.targets]
        case ast.AnnAssign(annotation=ast.Name(), value=ast.expr() as value):
            pairs = [(node.target, value)]
    named = [(target.id, value) for target, value in pairs if isinstance(target, ast.Name)]
    return named if len(named) == len(pairs) else []


def _read_constants(parser: ExpressionParser, node: ast.stmt, into: dict[str, Value]) -> bool:
    """Record the constants and sizes that `node` assigns, if it does nothing else."""
    values = {}
    try:
        for name, value in _assignments(node):
            dtype = find_size_type(parser, value)
            values[name] = Var(name, dtype) if dtype else parser.evaluate(value)
            if not dtype and not is_nameable(values[name]):
                return False
    except ParseError:
        return False
    into.update(values)
    return bool(values)


def read_function(source: Source, node: ast.FunctionDef, surroundings: Surroundings) -> PrimFunc:
    """The function that `node` defines. `surroundings` gives the constants around it."""
    from loopwright.ir.text.statements.statement_parser import read_body

    parser = ExpressionParser(source, surroundings, _find_dialect(node, "prim_func") or "T")
    signature = _Signature(parser, source.buffer_names(node))
    try:
        body = signature.read(node)
        with untyped_floats(beside=[param.dtype for param in signature.params]):
            root = flatten_lets(read_body(parser, signature.names, node, body))
    except ParseError as error:
        raise source.locate(error, node) from None
    except RecursionError:  # Statements and an expression that are both near their limits can fill the stack.
        raise source.error(TOO_DEEP, node) from None
    inner = root.body
    if isinstance(inner, Block) and is_root_like(inner):
        root = attrs.evolve(inner, allocations=root.allocations + inner.allocations, reads=None, writes=None)
    return PrimFunc(signature.params, root, node.name, signature.attributes)


def is_root_like(block: Block) -> bool:
    """Whether `block`, standing alone in a function, is the root block written out."""
    return block.name == "root" and not block.iters and block.predicate == TRUE and block.init is None


class _Signature:
    """A function's parameters, with the declarations at the top of its body that complete them."""

    def __init__(self, parser: ExpressionParser, names: dict[str, str]) -> None:
        self.names = names
        self.params: tuple[Buffer | Var, ...] = ()
        self.attributes: dict[str, Any] = {}
        self._parser = parser
        self._params: dict[str, Buffer | Var | None] = {}

    def read(self, node: ast.FunctionDef) -> list[ast.stmt]:
        """Define the parameters and sizes, and return the statements that are left."""
        parser, arguments = self._parser, node.args
        if arguments.vararg or arguments.kwarg or arguments.kwonlyargs or arguments.defaults:
            raise ParseError("a program's parameters are positional and have no defaults")
        listed = [*arguments.posonlyargs, *arguments.args]
        for argument in listed:
            if argument.arg in self._params:
                raise parser.source.error(f"there are two parameters named {argument.arg}", argument)
            self._params[argument.arg] = None
            if dtype := TYPE_NAMES.get(parser.dialect_name(argument.annotation) or ""):
                parser.scope[argument.arg] = self._params[argument.arg] = Var(argument.arg, dtype)
        body = [statement for statement in node.body if not self._declare_sizes(statement)]
        for argument in listed:
            self._declare_buffer(argument)
        start = next((at for at, statement in enumerate(body) if not self._read_declaration(statement)), len(body))
        body = [statement for statement in body[start:] if not self._read_call(statement)]
        for argument in listed:
            if self._params[argument.arg] is None:
                raise parser.source.error(f"the handle {argument.arg} has no T.match_buffer", argument)
        self.params = tuple(param for param in self._params.values() if param is not None)
        buffers = [param for param in self.params if isinstance(param, Buffer)]
        sizes = [size for buffer in buffers for size in buffer.shape_and_strides]
        parser.defined = free_variables(*(param for param in self.params if isinstance(param, Var)), *sizes)
        return body

    def _declare_sizes(self, node: ast.stmt) -> bool:
        pairs = _assignments(node)
        sizes = {name: Var(name, dtype) for name, value in pairs if (dtype := find_size_type(self._parser, value))}
        if not sizes or len(sizes) != len(pairs):
            return False
        if taken := [name for name in sizes if name in self._parser.scope or name in self._params]:
            raise self._parser.source.error(f"{taken[0]} is already defined", node)
        self._parser.scope.update(sizes)
        return True

    def _declare_buffer(self, argument: ast.arg) -> None:
        parser, annotation, name = self._parser, argument.annotation, argument.arg
        if self._params[name] is not None or "handle" in (parser.dialect_name(annotation), parser.callee(annotation)):
            return
        if isinstance(annotation, ast.Subscript) and isinstance(annotation.slice, ast.Tuple):
            annotation = ast.copy_location(ast.Call(annotation.value, annotation.slice.elts, []), annotation)
        if not isinstance(annotation, ast.Call) or parser.callee(annotation) != "Buffer":
            cause = f'the parameter {name} needs a type, such as T.Buffer((8, 4), "float32") or T.int32'
            raise parser.source.error(cause, argument)
        parser.scope[name] = self._params[name] = read_buffer(parser, self.names.get(name, name), annotation)

    def _read_declaration(self, node: ast.stmt) -> bool:
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        return is_docstring or self._read_call(node) or _read_constants(self._parser, node, self._parser.scope)

    def _read_call(self, node: ast.stmt) -> bool:
        parser = self._parser
        match node:
            case ast.Expr(value=ast.Call() as call) if parser.callee(call) == "func_attr":
                self.attributes.update(parser.evaluate(parser.arguments(call, ("attrs",))["attrs"], as_annotations))
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(args=[ast.Name(id=handle), *_]) as call) if (
                parser.callee(call) == "match_buffer" and not isinstance(parser.scope.get(handle), Buffer)
            ):
                if handle not in self._params or self._params[handle] is not None:
                    raise parser.source.error(f"{handle} is not a T.handle parameter that is still unmatched", call)
                buffer = read_buffer(parser, self.names.get(name, name), call, leading=("param",))
                parser.scope[name] = self._params[handle] = buffer
            case _:
                return False
        return True
