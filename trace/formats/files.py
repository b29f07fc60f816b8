"""Reading and writing whole files, with every failure as a TraceError."""

from __future__ import annotations

import itertools
import json
import os

from loopwright.ir.atomic_write import replacing
from loopwright.ir.errors import TraceError, brief
from loopwright.ir.text.pasted import without_markup
from loopwright.trace.limits import MAX_FILE_BYTES

PathLike = str | os.PathLike[str]


def check_path(path: object) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise TraceError(f"a path is needed, not {brief(path)}")
    return os.fsdecode(path)


def read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            # In pieces, since one large read allocates its whole limit, and a pipe does not tell its size.
            data = b"".join(itertools.islice(iter(lambda: file.read(2**16), b""), MAX_FILE_BYTES // 2**16 + 1))
    except OSError as error:
        raise TraceError(f"cannot read {path[:500]}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise TraceError(f"{path}: the file is too large: it is past the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return data


def decode_text(data: bytes) -> str:
    """Text in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and with any line endings.

    The colour codes and Markdown fences that come with text copied from a terminal or a page are dropped.
    """
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        if error.end == len(data) and ("end of data" in error.reason or "truncated" in error.reason):
            raise TraceError("the file is cut short: it ends inside a character") from None
        raise TraceError(f"the file is corrupted, or is not in UTF-8 or UTF-16: see byte {error.start}") from None
    return without_markup(text.replace("\r\n", "\n").replace("\r", "\n"))


def write_atomically(path: str, data: bytes) -> None:
    """Replace a file's content, or leave it whole. A link is followed, and the file keeps its permissions."""
    if len(data) > MAX_FILE_BYTES:
        raise TraceError(f"cannot write {path}: the trace is past the limit of {MAX_FILE_BYTES // 2**20} MiB")
    try:
        with replacing(path) as file:
            file.write(data)
    except OSError as error:
        raise TraceError(f"cannot write {path}: {error.strerror or error}") from None
