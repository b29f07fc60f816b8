"""Reading a trace's Python form from its syntax tree. Nothing in the text is ever run.

Besides what TVM prints, this reads what people write by hand: positional arguments, block names, nested calls and
named constants. Other code is skipped, unless it may schedule.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from loopwright.ir.dtypes import BITS
from loopwright.ir.errors import LoopwrightError, TraceError
from loopwright.ir.text.pasted import without_markup
from loopwright.trace.formats.naming import SYMBOLS, Reading, combine, parse_python
from loopwright.trace.formats.other_code import ONLOOKERS, OtherCode, find_new_schedule, is_program, last_name
from loopwright.trace.kinds import InstructionKind, registered_kinds
from loopwright.trace.limits import MAX_FILE_BYTES, MAX_INSTRUCTIONS, MAX_NESTING, MAX_OPERATORS, MAX_PYTHON_ITEMS
from loopwright.trace.map_types import read_map_text
from loopwright.trace.tvm.releases import current_keywords, kind_in_text
from loopwright.trace.values import TEXT, MismatchError
from loopwright.trace.variables import BlockRV, LoopRV

_NOT_RUN = "the text is not run; run it in Python and save the schedule instead"
#: What follows a sampling call to name its decision, in text that TVM must be able to run.
_NAME_COMMENT = re.compile(r'\s*+#\s*+name=("(?:[^"\\]|\\.)*+")\s*+')


class NoStepsError(TraceError):
    """The text is Python, but nothing in it schedules."""


@attrs.frozen
class PythonTrace:
    """What a Python file holds: the steps, the constants at its top level, and whether it defines a program."""

    reading: Reading
    constants: dict[str, Any]
    defines_program: bool


def read_python(text: str) -> PythonTrace:
    if len(text) > MAX_FILE_BYTES:
        raise TraceError(f"the text is past the limit of {MAX_FILE_BYTES} characters")
    # Parsing costs far more than counting, so what is plainly past a limit is refused first.
    if len(re.findall(r"\bsch\.\w++\(", text)) > MAX_INSTRUCTIONS:
        raise TraceError(f"the trace is past the limit of {MAX_INSTRUCTIONS} instructions")
    if sum(map(text.count, ",;([\n+-*")) > MAX_PYTHON_ITEMS:
        raise TraceError(f"the text is past the limit of {MAX_PYTHON_ITEMS} lines, items and operators")
    module, lines = _parse(without_markup(text.removeprefix("\ufeff")))
    reader = _Reader(module, lines)
    function = reader.find_function(module)
    if function is None:
        reader.receiver = _find_receiver(module)
        reader.read(module.body)
        constants = reader.reading.names
    else:
        for statement in module.body:
            if statement is not function:
                reader.read_other(statement)
        constants = dict(reader.reading.names)
        reader.receiver = function.args.args[0].arg
        for parameter in (*function.args.args, *function.args.kwonlyargs):
            reader.reading.names.pop(parameter.arg, None)
        reader.read(function.body)
    defines_program = any(is_program(statement) for statement in module.body)
    if function is None and not reader.reading.insts and not (module.body and _is_blank(module.body)):
        raise NoStepsError(
            "the text holds " + ("a program, but no trace" if defines_program else "no steps; is it cut short?")
        )
    if function is not None or not reader.looks_printed:
        reader.reading.calls.clear()  # TVM 0.8 printed no `def`, and a person's omissions tell no release.
    return PythonTrace(reader.reading, constants, defines_program)


def _parse(text: str) -> tuple[ast.Module, list[str]]:
    """The syntax tree, and the lines that its positions refer to."""
    lines = re.split(r"\r\n?|\n", text)
    try:
        try:
            return parse_python(text), lines
        except IndentationError as error:
            # The body of `apply_trace`, pasted without its `def` line or with its indentation lost or mixed.
            lines = [line.lstrip() for line in lines]
            flat = ["" if re.match(r"def apply_trace\(.*:\s*$", line) else line for line in lines]
            try:
                return parse_python("\n".join(flat)), flat
            except IndentationError:
                raise error from None
    except SyntaxError as error:
        place = f"line {error.lineno}, column {error.offset or 1}: " if error.lineno else ""
        is_cut = "never closed" in error.msg or "unterminated" in error.msg or error.lineno == text.count("\n") + 1
        raise TraceError(f"{place}not valid Python: {error.msg}{'; is it cut short?' if is_cut else ''}") from None


def _unparse(node: ast.expr) -> str:
    try:
        return ast.unparse(node)
    except (RecursionError, ValueError):
        raise MismatchError("a lambda is past the limit on size or nesting") from None


def _is_blank(body: Sequence[ast.stmt]) -> bool:
    return all(isinstance(statement, ast.Pass) for statement in body)


def _find_receiver(module: ast.Module) -> str:
    """The name of the schedule in a file whose steps stand at the top level."""
    return next(filter(None, map(find_new_schedule, module.body)), "sch")


def _parts(value: Any) -> Iterator[Any]:
    """A constant, and everything in it."""
    pending, seen = [value], set()
    while pending:
        if id(part := pending.pop()) not in seen:
            seen.add(id(part))
            yield part
            pending += part if isinstance(part, list) else part.values() if isinstance(part, dict) else ()


def _mapping_function(call: ast.Call) -> ast.expr:
    """The map of `IndexMap.from_func(...)`. Its inverse is a claim that nothing needs, as ours are derived."""
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    function = call.args[0] if call.args else keywords.pop("mapping_function", None)
    if function is None or keywords.keys() - {"ndim", "inverse_index_map", "index_dtype"}:
        raise MismatchError("IndexMap.from_func takes a lambda, and then ndim, inverse_index_map and index_dtype")
    return function


def _may_leave(statement: ast.stmt) -> bool:
    """Whether a compound statement may end the function that it stands in."""
    return not isinstance(statement, ast.FunctionDef | ast.ClassDef) and any(
        isinstance(node, ast.Return) for node in ast.walk(statement)
    )


class _Reader:
    def __init__(self, module: ast.Module, lines: Sequence[str]) -> None:
        self._lines = lines
        self.reading = Reading()
        self.receiver = ""
        self.looks_printed = True
        self._methods = {kind.method for kind in registered_kinds()} | {"get_block", "get_sblock"}
        self._expansion = 0
        self._sizes: dict[str, int] = {}
        self._other = OtherCode(module, self._methods)
        #: The constants that were written as tuples, which nothing can change.
        self._tuples: set[str] = set()

    def find_function(self, module: ast.Module) -> ast.FunctionDef | None:
        """`apply_trace`, or else the one function that makes steps on its first parameter."""
        functions = [each for each in module.body if isinstance(each, ast.FunctionDef) and each.args.args]
        found = [each for each in functions if each.name == "apply_trace"] or [
            each for each in functions if any(self._find_step(each, each.args.args[0].arg, must_be_known=True))
        ]
        if len(found) > 1:
            raise TraceError(f"lines {found[0].lineno} and {found[1].lineno} each start a trace; keep only one")
        if not found:
            return None
        function, receiver = found[0], _find_receiver(module)
        self._other.allow(function.name)
        for statement in (each for each in module.body if each is not function):
            if steps := self._find_step(statement, receiver, must_be_known=True):
                raise TraceError(f"line {steps[0].lineno}: a step stands outside of `{function.name}`")
            if doubt := self._other.find_doubt(statement, receiver, self._is_handle):
                where = f"line {statement.lineno}, outside of `{function.name}`"
                raise TraceError(f"{where}: this may schedule, since {doubt}, but {_NOT_RUN}")
        return function

    def read(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            try:
                self._read_statement(statement)
            except (MismatchError, LoopwrightError) as error:
                raise TraceError(f"line {statement.lineno}, step {len(self.reading.insts) + 1}: {error}") from None
            if isinstance(statement, ast.Return):
                return

    def read_other(self, statement: ast.stmt) -> None:
        """Take note of a constant. Any other name that the statement binds is no longer known."""
        if isinstance(statement, ast.Assign) and [type(each) for each in statement.targets] == [ast.Name]:
            start = self._expansion
            try:
                self.reading.names[name := last_name(statement.targets[0])] = self._value(statement.value, 0)
            except (MismatchError, LoopwrightError):
                pass
            else:
                self._sizes[name] = self._expansion - start
                (self._tuples.add if isinstance(statement.value, ast.Tuple) else self._tuples.discard)(name)
                return
        self._forget_changed(statement)
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                    self.reading.names.pop(node.id, None)

    def _forget_changed(self, statement: ast.stmt) -> None:
        """Forget the lists and dicts that `statement` may change, under every name that holds them."""
        names = self.reading.names
        values = [names.get(name) for name in self._other.changed_names(statement) - self._tuples]
        if changed := {id(part) for value in values for part in _parts(value) if isinstance(part, list | dict)}:
            for name, value in list(names.items()):
                self._expansion += self._sizes.get(name, 1)
                if self._expansion > MAX_PYTHON_ITEMS or not changed.isdisjoint(map(id, _parts(value))):
                    del names[name]

    def _is_handle(self, name: str) -> bool:
        value = self.reading.names.get(name)
        return isinstance(value[0] if value and isinstance(value, list) else value, BlockRV | LoopRV)

    def _read_statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Expr(value=ast.Call() as call) if self._method(call, self.receiver):
                self._step(call, None, 0)
            case ast.Assign(targets=[target], value=ast.Call() as call) if self._method(call, self.receiver):
                self._step(call, target, 0)
            case _ if self._find_step(statement, self.receiver):
                raise MismatchError(f"a step must be a statement of its own, `names = sch.method(...)`, as {_NOT_RUN}")
            case _ if doubt := self._other.find_doubt(statement, self.receiver, self._is_handle):
                raise MismatchError(f"this may schedule, since {doubt}, but {_NOT_RUN}")
            case _ if self.reading.insts and find_new_schedule(statement) == self.receiver:
                raise MismatchError("this starts a second schedule; keep only one")
            case _ if not isinstance(statement, ast.Return) and _may_leave(statement):
                raise MismatchError(f"this may return before the other steps, but {_NOT_RUN}")
            case _:
                self.read_other(statement)

    def _method(self, call: ast.Call, receiver: str) -> str | None:
        """The method that `sch.method(...)` or `method(sch, ...)` calls, if it may be a step."""
        match call:
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=method)) if name == receiver:
                return None if method in ONLOOKERS else method
            case ast.Call(args=[ast.Name(id=name), *_]) if name == receiver and last_name(call) in self._methods:
                return last_name(call)
        return None

    def _find_step(self, tree: ast.AST, receiver: str, must_be_known: bool = False) -> list[ast.Call]:
        calls = ((node, self._method(node, receiver)) for node in ast.walk(tree) if isinstance(node, ast.Call))
        return [call for call, method in calls if method and (method in self._methods or not must_be_known)]

    def _step(self, call: ast.Call, target: ast.expr | None, depth: int, *, is_nested: bool = False) -> Any:
        """Add the instruction that `call` makes, and return what the call gives."""
        method = self._method(call, self.receiver) or ""
        is_method = isinstance(call.func, ast.Attribute) and last_name(call.func.value) == self.receiver
        kind = None if method == "work_on" else kind_in_text(method)
        args = self._values(call.args if is_method else call.args[1:], depth + 1)
        keywords = {keyword.arg or "**": self._value(keyword.value, depth + 1) for keyword in call.keywords}
        if kind is None:
            self.reading.function = TEXT.check([*args, *keywords.values(), None][0])
            return None
        name = keywords.pop("name", self._name_in_comment(call)) if kind.takes_name else None
        given = kind.bind(args, current_keywords(kind, keywords))
        self.reading.calls.append((kind, keywords.keys()))
        names = self._output_names(kind, given, target, is_nested)
        self.looks_printed &= (not args or kind.name in ("Fuse", "Reorder", "GetChildBlocks")) and all(
            re.fullmatch(r"[blv]\d+|_", each) for each in names
        )
        self.looks_printed &= kind.name != "GetSBlock" or "func_name" in keywords
        outputs = self.reading.add(kind, given, names, name).outputs
        result = list(outputs) if kind.returns_list else outputs[0] if outputs else None
        if isinstance(target, ast.Name):
            self.reading.names[target.id], self._sizes[target.id] = result, len(outputs)
        return result

    def _name_in_comment(self, call: ast.Call) -> object:
        assert call.end_lineno is not None
        line = self._lines[call.end_lineno - 1]
        if "name=" not in line:
            return None
        found = _NAME_COMMENT.fullmatch(line.encode()[call.end_col_offset :].decode())  # Columns count bytes.
        try:
            return found and json.loads(found[1], strict=False)
        except ValueError:
            raise MismatchError("the name in the comment is not a JSON string") from None

    def _output_names(
        self, kind: InstructionKind, given: dict[str, Any], target: ast.expr | None, is_nested: bool
    ) -> list[str]:
        if isinstance(target, ast.Tuple | ast.List) and all(isinstance(each, ast.Name) for each in target.elts):
            if not kind.returns_list:
                raise MismatchError(f"{kind.method} returns no list to unpack")
            return [last_name(each) for each in target.elts]
        if target is not None and not isinstance(target, ast.Name):
            raise MismatchError("each result of a step must get a plain name")
        if target is not None and not kind.returns_list and kind.results:
            return [target.id]
        if not kind.repeats_result:
            return ["_"] * len(kind.results)
        arguments = kind.check(given)
        if kind.name == "Split":
            return ["_"] * len(arguments["factors"])
        if kind.name in ("SamplePerfectTile", "SamplePartitionedTile") and arguments["n"] <= MAX_OPERATORS:
            return ["_"] * arguments["n"]
        if target is not None or is_nested:
            raise MismatchError(f"name each result of {kind.method}, as in `i, j = sch.{kind.method}(...)`")
        return []

    def _values(self, nodes: Sequence[ast.expr], depth: int) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                values.append(self._value(node, depth))
            elif isinstance(items := self._value(node.value, depth), list):
                values.extend(items)
            else:
                raise MismatchError("`*` takes a list")
        return values

    def _value(self, node: ast.expr, depth: int) -> Any:
        self._expansion += self._sizes.get(node.id, 1) if isinstance(node, ast.Name) else 1
        if depth > MAX_NESTING + MAX_OPERATORS or self._expansion > MAX_PYTHON_ITEMS:
            raise MismatchError("an argument is past the limit on size or nesting")
        match node:
            case ast.Constant(value=value):
                self._expansion += len(value) // 64 if isinstance(value, str) else 0
                return value
            case ast.Name(id=name):
                return self.reading.look_up(name)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return self._values(items, depth + 1)
            case ast.Dict(keys=keys, values=values) if None not in keys:
                pairs = ((key, value) for key, value in zip(keys, values, strict=True) if key is not None)
                return {TEXT.check(self._entry(key, depth)): self._entry(value, depth) for key, value in pairs}
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                number = self._value(operand, depth + 1)
                return -number if isinstance(number, float) else combine("-", 0, number)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in SYMBOLS:
                return combine(SYMBOLS[type(op)], self._value(left, depth + 1), self._value(right, depth + 1))
            case ast.Subscript(value=whole, slice=position):
                found, index = self._value(whole, depth + 1), self._value(position, depth + 1)
                if isinstance(found, list) and type(index) is int and -len(found) <= index < len(found):
                    return found[index]
                raise MismatchError(f"the subscript at column {node.col_offset + 1} picks no item of a list")
            case ast.Call() if self._method(node, self.receiver):
                return self._step(node, None, depth, is_nested=True)
            case ast.Lambda():
                return read_map_text(_unparse(node), self.reading.names)
            case ast.Call(func=ast.Attribute(value=owner, attr="from_func")) if last_name(owner) == "IndexMap":
                return self._value(_mapping_function(node), depth + 1)
            case ast.Call(func=ast.Attribute(value=ast.Name(id="T"), attr=dtype), args=[number]) if dtype in BITS:
                return self._value(number, depth + 1)
            case _:
                raise MismatchError(f"the argument at column {node.col_offset + 1} is code, and the text is not run")

    def _entry(self, node: ast.expr, depth: int) -> Any:
        """A key or a value of a dict, where TVM prints strings without their quotes."""
        if isinstance(node, ast.Name) and node.id not in self.reading.names:
            return node.id
        return self._value(node, depth + 1)
