"""Program text as a Python syntax tree, with the positions that errors need. Nothing is ever executed."""

from __future__ import annotations

import ast
import json
import re
import warnings

from loopwright.ir.errors import ParseError
from loopwright.ir.limits import MAX_STATEMENT_DEPTH, MAX_TEXT_SIZE, MAX_WRITTEN_CHAIN, MAX_WRITTEN_DEPTH

#: The comment in which a printed function lists the buffers whose names are not usable as identifiers.
NAMES_COMMENT = "# buffer names: "
#: Python's own parser has limits of depth, all beyond ours.
TOO_DEEP = (
    f"the text is nested too deeply: statements may nest {MAX_STATEMENT_DEPTH} deep and an expression "
    f"{MAX_WRITTEN_DEPTH} deep, with at most {MAX_WRITTEN_CHAIN} operators in a row"
)

_FIRST_CODE_LINE = re.compile(r"^([ \t]*)[^\s#]", re.MULTILINE)


class Source:
    """Parsed text. `first_line` is the number of its first line in the file that it came from."""

    def __init__(self, text: str | bytes, first_line: int = 1) -> None:
        text = decode(text)
        first_code = _FIRST_CODE_LINE.search(text)
        is_indented = first_code is not None and first_code[1] != ""
        if is_indented:
            text = "if 1:\n" + text
        self._lines = text.split("\n")
        self._shift = first_line - 1 - is_indented
        self.body = self._read(text)
        if is_indented and isinstance(wrapper := self.body[0], ast.If):
            self.body = wrapper.body + self.body[1:]

    def _read(self, text: str) -> list[ast.stmt]:
        if "\0" in text:
            raise ParseError("this is not text: it holds a NUL", text.count("\n", 0, text.index("\0")) + 1, 1)
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(text).body
        except SyntaxError as error:
            cause = TOO_DEEP if error.msg.startswith(("too many levels", "too many nested")) else error.msg
            raise self._error_at(cause, error.lineno or 1, max(error.offset or 1, 1)) from None
        except (RecursionError, MemoryError):
            raise ParseError(TOO_DEEP, 1, 1) from None
        except ValueError as error:
            raise ParseError(f"this is not valid text: {error}", 1, 1) from None

    def _error_at(self, cause: str, line: int, column: int) -> ParseError:
        text = self._lines[line - 1] if 0 < line <= len(self._lines) else ""
        return ParseError(cause, max(line + self._shift, 1), column, text.replace("\t", " "))

    def error(self, cause: str, node: ast.expr | ast.stmt | ast.arg) -> ParseError:
        """An error that points at `node`."""
        before = self._lines[node.lineno - 1].encode()[: node.col_offset]
        return self._error_at(cause, node.lineno, len(before.decode(errors="ignore")) + 1)

    def locate(self, error: ParseError, node: ast.expr | ast.stmt | ast.arg) -> ParseError:
        """`error`, pointing at `node` unless it already has a position."""
        return error if error.line is not None else self.error(error.cause, node)

    def buffer_names(self, function: ast.FunctionDef) -> dict[str, str]:
        """The real names of a function's renamed buffers, by identifier."""
        for number in range(function.lineno, min(function.body[0].lineno, len(self._lines)) + 1):
            line = self._lines[number - 1].strip()
            if line.startswith(NAMES_COMMENT):
                try:
                    names = json.loads(line.removeprefix(NAMES_COMMENT))
                except (ValueError, RecursionError):
                    return {}  # Somebody's own comment.
                if isinstance(names, dict) and all(isinstance(name, str) for name in names.values()):
                    return names
        return {}


def decode(text: str | bytes) -> str:
    if not isinstance(text, str | bytes):
        raise ParseError(f"program text must be str or bytes, not {type(text).__name__}")
    if len(text) > MAX_TEXT_SIZE:
        raise ParseError(f"the text has {len(text)} characters, and the limit is {MAX_TEXT_SIZE}", 1, 1)
    if isinstance(text, bytes):
        # Stray bytes pass in comments. In code they are a syntax error.
        text = text.decode(json.detect_encoding(text), errors="replace")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def dotted_name(node: ast.expr) -> str | None:
    """The text of a name or of a chain of attributes on one."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else None
