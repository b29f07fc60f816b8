"""Showing programs, traces and diffs: in colour on a terminal, as HTML in a notebook, and as plain text elsewhere."""

from __future__ import annotations

import difflib
import io
import sys


def diff_lines(before: str, after: str, context: int = 2) -> list[str]:
    """The changed lines of a text, marked + and -, with `context` lines around each change and "..." between.

    A new loop indents all that it holds, so a line that only moved sideways does not count as changed, unless no
    other line did.
    """
    old, new = before.splitlines(), after.splitlines()
    keys = [line.lstrip() for line in old], [line.lstrip() for line in new]
    matcher = difflib.SequenceMatcher(None, *((old, new) if keys[0] == keys[1] else keys))
    lines: list[str] = []
    for group in matcher.get_grouped_opcodes(context):
        lines += ["..."] if lines else []
        for tag, old_start, old_end, new_start, new_end in group:
            lines += [f"-{line}" for line in old[old_start:old_end] if tag != "equal"]
            lines += [f"{' ' if tag == 'equal' else '+'}{line}" for line in new[new_start:new_end]]
    return lines


def show_code(text: str, language: str = "python", *, numbered: bool = False) -> None:
    """Show Python text, or a diff, in the best way that the output allows."""
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        ipython.display.display(
            {"text/html": code_as_html(text, language, numbered=numbered), "text/plain": text}, raw=True
        )
    elif sys.stdout.isatty():
        from rich.console import Console

        Console().print(_highlighted(text, language, numbered), soft_wrap=True)
    else:
        print(_with_numbers(text) if numbered else text)


def code_as_html(text: str, language: str = "python", *, numbered: bool = False) -> str:
    """Highlighted HTML that needs no style sheet. Everything in `text` is escaped."""
    from rich.console import Console

    console = Console(file=io.StringIO(), record=True, force_jupyter=False)
    console.print(_highlighted(text, language, numbered), soft_wrap=True)
    frame = '<pre style="color: black; background: white; padding: 0.5em">{code}</pre>'  # Readable in a dark theme too.
    return console.export_html(code_format=frame, inline_styles=True)


def _highlighted(text: str, language: str, numbered: bool) -> object:
    from rich.syntax import Syntax

    highlighter = Syntax("", language, theme="ansi_light", background_color="default")
    result = highlighter.highlight(_with_numbers(text) if numbered else text)
    result.rstrip()
    return result


def _with_numbers(text: str) -> str:
    lines = text.split("\n") if text else []
    return "\n".join(f"{number:>{len(str(len(lines)))}}  {line}" for number, line in enumerate(lines, 1))
