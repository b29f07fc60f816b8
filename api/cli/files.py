"""Opening the programs and traces that commands are given."""

from __future__ import annotations

import argparse
import json
import os
import re
from collections.abc import Iterable

from loopwright import ArgumentError, IRModule, ParseError, PrimFunc, Schedule, Trace, TraceError, parse, replay
from loopwright.ir.text.pasted import fenced_code
from loopwright.trace.formats.document import is_msgpack, looks_like_json
from loopwright.trace.formats.files import read_bytes
from loopwright.trace.formats.python_reader import NoStepsError, read_python

_COMMENT_OR_STRING = re.compile(r"""#.*+|(\"\"\"|''')(?s:.*?)(?:\1|\Z)|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?""")


def _text_of(data: bytes) -> str | None:
    """The text of a file that is Python source, without any Markdown around it."""
    if not data or is_msgpack(data):
        return None
    text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), errors="replace"))
    text = text if _is_python(text) else fenced_code(text)
    return None if looks_like_json(text) else text


def _is_python(text: str) -> bool:
    """Whether any fences in it stand inside strings."""
    return "\x1b" not in text and not re.search("```|~~~", _code_of(text))


def _code_of(text: str) -> str:
    return _COMMENT_OR_STRING.sub("", text)


def _is_bare_program(data: bytes) -> bool:
    code = _code_of(text := _text_of(data) or "")
    if not re.search(r"prim_func|T\.Buffer|T\.Tensor", code):
        return False
    try:
        if re.search(r"\b(?:apply_trace|sch|Schedule|get_s?block|get_loops)\b", code):
            read_python(text)
            return False
    except TraceError as error:
        return isinstance(error, NoStepsError)
    return True


def is_model_file(path: str) -> bool:
    return path.lower().endswith(".onnx")


def _refuse_model(path: str) -> None:
    if is_model_file(path):
        raise ArgumentError(f"{path} is a model, where a program is needed; save a task with: show --task NAME -o FILE")


def read_program(path: str) -> PrimFunc | IRModule:
    """The program in a TVMScript file, or the one that a trace file carries."""
    _refuse_model(path)
    data = read_bytes(path)
    if (text := _text_of(data)) is None or "def apply_trace" in _code_of(text):
        if (program := Trace.load(path).program) is None:
            raise TraceError(f"{path} holds a trace, but no program")
        return program
    try:
        return parse(data)
    except ParseError as error:
        raise ParseError(f"{path}: {error}") from None


def open_schedule(options: argparse.Namespace) -> Schedule:
    """The replay of `options.file` on `options.program`. A program alone is a schedule with no steps."""
    _refuse_model(options.file)
    program = None if options.program is None else read_program(options.program)
    if program is None and os.path.isfile(options.file) and _is_bare_program(read_bytes(options.file)):
        return Schedule(read_program(options.file), seed=0)
    return replay(options.file, program)


def check_output(path: str | None, inputs: Iterable[str | None]) -> None:
    """A path that cannot be written must not cost a whole search."""
    if path is None:
        return
    if os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK):
        raise ArgumentError(f"cannot write {path}: it is a folder, or its folder is missing or read-only")
    if os.path.realpath(path) in map(os.path.realpath, filter(None, inputs)):
        raise ArgumentError(f"the output would replace {path}; choose another name")
