"""Removing what comes along when code is copied from a terminal or a page. Every line keeps its number."""

from __future__ import annotations

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*+[mK]")
_FENCE = re.compile(r"^[ \t]*+(?:`{3,}+|~{3,}+)([^`\n]*+)$", re.MULTILINE)


def without_markup(text: str) -> str:
    """`text` without colour codes, and with Markdown's fence lines blank."""
    return _FENCE.sub("", _COLOUR.sub("", text))


def fenced_code(text: str) -> str:
    """`without_markup`, and where fences come in pairs, only the code between them that may belong to a program."""
    pieces = _FENCE.split(_COLOUR.sub("", text))  # Prose, a language, code, nothing, prose, and so on.
    if len(pieces) % 4 != 1 or len(pieces) == 1:
        return without_markup(text)
    kept = (
        piece if at % 4 == 2 and _is_python(pieces[at - 1], piece) else "\n" * piece.count("\n")
        for at, piece in enumerate(pieces)
    )
    return "".join(kept)


def _is_python(language: str, code: str) -> bool:
    return not language.strip() or language.strip().lower().startswith("py") or "def " in code
