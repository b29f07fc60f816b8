"""Removing what comes along when code is copied from a terminal or a page. Every line keeps its number."""

from __future__ import annotations

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*+[mK]")
_FENCE = re.compile(r"^[ \t]*+(?:`{3,}+|~{3,}+)([^`\n]*+)$", re.MULTILINE)
_GLUED_FENCE = re.compile(r"(?<=[^`\s])```[ \t]*+$", re.MULTILINE)
_INDENT = re.compile("^[ \xa0]++", re.MULTILINE)
_CODE = re.compile(r"^[ \t]*+(?:def |import |from |\w[\w, ]*+=|\w++\.\w)", re.MULTILINE)


def without_markup(text: str) -> str:
    """`text` without colour codes and a page's indents of no-break spaces, and with Markdown's fences blank."""
    return _GLUED_FENCE.sub("", _FENCE.sub("", _without_styles(text)))


def _without_styles(text: str) -> str:
    text = _COLOUR.sub("", text)
    return _INDENT.sub(lambda indent: " " * len(indent[0]), text) if "\xa0" in text else text


def fenced_code(text: str) -> str:
    """`without_markup`, and where fences come in pairs, only the code between them that may belong to a program."""
    pieces = _FENCE.split(_without_styles(text))  # Prose, a language, code, nothing, prose, and so on.
    if len(pieces) % 4 != 1 or len(pieces) == 1:
        return without_markup(text)
    kept = (
        piece if at % 4 == 2 and _is_python(pieces[at - 1], piece) else "\n" * piece.count("\n")
        for at, piece in enumerate(pieces)
    )
    return "".join(kept)


def _is_python(language: str, code: str) -> bool:
    """A fence that names no language may hold a program's output."""
    language = language.strip().lower()
    return language.startswith("py") or "def " in code or (not language and bool(_CODE.search(code)))
