"""The content of a trace file, and its three encodings. docs/trace-format.md is the specification.

A file's kind is told from its content, never from its name. Nothing here knows what the instructions mean.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from loopwright.ir.errors import TraceError, brief
from loopwright.trace.formats.python_writer import write_function
from loopwright.trace.instruction import format_value
from loopwright.trace.limits import MAX_NESTING
from loopwright.trace.values import PLAIN_DATA, MismatchError
from loopwright.trace.variables import label

FORMAT = "loopwright-trace"
VERSION = 2
_CONTENT = ("program", "instructions", "decisions", "metadata")
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = r"//[^\n]*+|#[^\n]*+|/\*(?:[^*]|\*(?!/))*+(?:\*/)?"


@attrs.frozen
class Document:
    """What a trace file holds. `instructions` and `decisions` are in TVM's JSON form."""

    program: str | None
    instructions: Any
    decisions: Any
    metadata: dict[str, Any]
    version: int = VERSION

    def checksum(self) -> str:
        import hashlib

        import msgpack

        content = [self.version, self.program, self.instructions, self.decisions, self.metadata]
        try:
            return hashlib.sha256(msgpack.packb(content)).hexdigest()
        except (ValueError, OverflowError, TypeError) as error:
            raise TraceError(f"the trace is corrupted: it holds a value that no trace file can ({error})") from None

    def to_msgpack(self) -> bytes:
        import msgpack

        fields = {"format": FORMAT, "version": self.version, **{key: getattr(self, key) for key in _CONTENT}}
        return bytes(msgpack.packb({**fields, "checksum": self.checksum()}))

    def to_json(self) -> str:
        """One line for each line of the program, instruction and decision, so that a diff shows what changed."""

        def dumps(value: Any) -> str:
            return json.dumps(value, ensure_ascii=False)

        def rows(items: Sequence[Any]) -> str:
            return "[\n    " + ",\n    ".join(map(dumps, items)) + "\n  ]" if items else "[]"

        fields = {
            "format": dumps(FORMAT),
            "version": dumps(self.version),
            "program": "null" if self.program is None else rows(self.program.split("\n")),
            "instructions": rows(self.instructions),
            "decisions": rows(self.decisions),
            "metadata": dumps(self.metadata),
        }
        return "{\n" + ",\n".join(f'  "{key}": {value}' for key, value in fields.items()) + "\n}\n"


def to_python(calls: Sequence[str], program: str | None, metadata: dict[str, Any]) -> str:
    """A `.py` file. PROGRAM comes last, so that a file cut at the end of a line is known to be cut."""
    quoted = "None"
    if program is not None:
        escaped = re.sub(r'"(?="")', r'\\"', program.strip("\n").replace("\\", "\\\\")).replace("\r", "\\r")
        quoted = f'"""\n{escaped}\n"""'
    parts = [
        f'FORMAT = ["{FORMAT}", {VERSION}]\nMETADATA = {format_value(metadata, label)}',
        write_function(calls, "def apply_trace(sch) -> None:"),
        f"PROGRAM = {quoted}\n",
    ]
    return "\n\n\n".join(parts)


def find_python_version(text: str) -> int | None:
    """The version of Python text that is a file of ours. It is checked first, as a later one may not parse."""
    found = re.search(rf"""^FORMAT\s*=\s*[\[(]\s*["']{FORMAT}["']\s*,\s*(\d{{1,9}})""", text, re.MULTILINE)
    if found:
        _check_version(int(found[1]))
        if not re.search(r"""^PROGRAM\s*=\s*(None|["']{3}|["'][^"'])""", text, re.MULTILINE):
            raise TraceError("the file is cut short: it does not end with PROGRAM")
    return int(found[1]) if found else None


def from_constants(constants: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """The program and the metadata of a `.py` file of ours."""
    if "PROGRAM" not in constants:
        raise TraceError("the file is corrupted: PROGRAM is not a plain string")
    return _check_program(constants["PROGRAM"]), check_metadata(constants.get("METADATA", {}))


def is_msgpack(data: bytes) -> bool:
    """Whether the bytes are, or once were, a `.lwt` file. No text starts with the byte that opens a small map."""
    return data[0] in range(0x80, 0x90) or b"\xb0" + FORMAT.encode() in data[:64]


def from_msgpack(data: bytes) -> Document:
    import msgpack

    # A container cannot have more items than the file has bytes, so nothing larger is ever allocated.
    limit = max(len(data), 4096)
    unpacker = msgpack.Unpacker(max_buffer_size=limit, max_str_len=2**31, max_ext_len=0)
    unpacker.feed(data)
    try:
        fields = unpacker.unpack()
    except msgpack.OutOfData:
        raise TraceError(
            f"the file is cut short, or a length in it is corrupted: it ends at byte {len(data)}"
        ) from None
    except (ValueError, TypeError, msgpack.UnpackException):
        raise TraceError(f"the file is corrupted near byte {unpacker.tell()}") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise TraceError("the file is corrupted, or is not a trace: it does not name the format")
    _check_version(fields.get("version"))
    if fields.keys() != {"format", "version", "checksum", *_CONTENT} or unpacker.tell() < len(data):
        raise TraceError("the file is corrupted: it does not have the fields of a trace file, and only those")
    document = Document(**{key: fields[key] for key in (*_CONTENT, "version")})
    return _checked(document, fields["checksum"], "")


def looks_like_json(text: str) -> bool:
    return re.match(rf"(?:\s++|{_COMMENT})*+[\[{{]", text) is not None


def parse_json(text: str) -> Any:
    """JSON as people leave it, with comments and trailing commas. Positions in errors are those of `text`."""

    def blank(found: re.Match[str]) -> str:
        return found[0] if found[0][0] == '"' else re.sub(r"[^\n]", " ", found[0])

    try:
        try:
            return json.loads(text, strict=False)
        except json.JSONDecodeError:
            text = re.sub(rf"{_STRING}|,(?=\s*+[\]}}])", blank, re.sub(f"{_STRING}|{_COMMENT}", blank, text))
            return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        rest = text[error.pos :].strip()
        is_cut = error.msg != "Extra data" and re.fullmatch(r'"(?:[^"\\\n]|\\.)*+\\?|[\w.+\\-]*', rest) is not None
        state = "cut short" if is_cut else "corrupted"
        raise TraceError(f"the JSON is {state}: line {error.lineno}, column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise TraceError(f"the JSON is nested past the limit of {MAX_NESTING} levels") from None
    except ValueError:
        raise TraceError("the JSON holds a number past the limit of 64 bits") from None


def from_fields(fields: Mapping[Any, Any]) -> Document:
    """The content of a `.json` file of ours."""
    if fields.get("format") != FORMAT:
        raise TraceError(f'this JSON object is not a trace: it lacks "format": "{FORMAT}"')
    _check_version(fields.get("version"))
    for key in ("instructions", "decisions"):
        if key not in fields:
            raise TraceError(f'the file is corrupted: it lacks "{key}"')
    program = fields.get("program")
    if isinstance(program, list) and all(isinstance(line, str) for line in program):
        program = "\n".join(program)
    document = Document(
        program, fields["instructions"], fields["decisions"], fields.get("metadata", {}), fields["version"]
    )
    checksum = fields.get("checksum")
    return _checked(document, False if checksum is None else checksum, '; after an edit, delete "checksum"')


def check_metadata(metadata: object) -> dict[str, Any]:
    if not isinstance(metadata, Mapping):
        raise TraceError(f"the metadata must be a dict, not {brief(metadata)}")
    try:
        return dict(PLAIN_DATA.check(metadata))
    except MismatchError as error:
        raise TraceError(f"the metadata {error}") from None


def _checked(document: Document, checksum: object, hint: str) -> Document:
    """The document, if it matches `checksum` or if that is False."""
    if checksum is not False and checksum != document.checksum():
        raise TraceError(f"the file is corrupted: its checksum does not match its content{hint}")
    return attrs.evolve(document, program=_check_program(document.program), metadata=check_metadata(document.metadata))


def _check_program(program: object) -> str | None:
    if program is not None and not isinstance(program, str):
        raise TraceError(f"the file is corrupted: its program must be text, not {brief(program)}")
    return program


def _check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise TraceError(f"the file is corrupted: its version is {brief(version)}")
    if version > VERSION:
        cause = f"the file is too new: it has format version {brief(version)}, and this release reads up to {VERSION}"
        raise TraceError(f"{cause}; upgrade to a newer loopwright")
