"""The errors that bad input can cause. Anything else that escapes is a bug of ours."""

from __future__ import annotations

import reprlib

_ABRIDGED = reprlib.Repr()
_ABRIDGED.maxstring = _ABRIDGED.maxother = 80


def brief(value: object) -> str:
    """A value as it is shown in a message, however large or deeply nested it is."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an integer of {value.bit_length()} bits"
    try:
        return " ".join(_ABRIDGED.repr(value).split())
    except ValueError:  # Python declines to print a very long integer.
        return f"a {type(value).__name__}"


class LoopwrightError(Exception):
    """The base of every error that loopwright raises on purpose."""


class ParseError(LoopwrightError):
    """Program text, or a program under construction, is not valid. `line` and `column` count from 1."""

    def __init__(self, cause: str, line: int | None = None, column: int | None = None, source_line: str = "") -> None:
        super().__init__(cause, line, column, source_line)
        self.cause, self.line, self.column, self.source_line = cause, line, column, source_line

    def __str__(self) -> str:
        if self.line is None:
            return self.cause
        text = f"line {self.line}, column {self.column or 1}: {self.cause}"
        if self.source_line and len(self.source_line) <= 240:
            text += f"\n  {self.source_line}\n  {' ' * ((self.column or 1) - 1)}^"
        return text


class LimitError(ParseError):
    """A program is past one of the limits in `loopwright.ir.limits`."""


class ScheduleError(LoopwrightError):
    """A schedule step was refused, and changed nothing."""


class TraceError(LoopwrightError):
    """A trace or a trace file is malformed, or does not fit the program."""


class BuildError(LoopwrightError):
    """A program cannot be compiled for the target."""


class ArgumentError(LoopwrightError):
    """An argument does not fit its parameter. Nothing was written."""


class KernelError(LoopwrightError):
    """A run-time check failed."""


class PerformanceWarning(UserWarning):
    """Results are right, but slow: a nest was left scalar or serial, or a call copies a large array."""
