"""Reading the tuning records of a TVM MetaSchedule database. One damaged line costs only that line.

A workload is stored as an object graph whose schema changes with each release, so it is not rebuilt. A record is
matched to a program by its arguments' types and shapes, by the names of the workload's blocks where those can be read,
and finally by replaying it.
"""

from __future__ import annotations

import base64
import io
import json
import os
import re
import statistics
from collections.abc import Iterator
from typing import Any

import attrs

from loopwright.ir.errors import TraceError, brief
from loopwright.ir.expr import Buffer, find_constant
from loopwright.ir.stmt import LAYOUT_FREE_KEY, Block, IRModule, PrimFunc
from loopwright.ir.visit import walk
from loopwright.trace.formats.document import parse_json
from loopwright.trace.formats.files import decode_text
from loopwright.trace.limits import MAX_FILE_BYTES
from loopwright.trace.trace import Trace
from loopwright.trace.values import NUMBER, MismatchError

RECORDS_FILE = "database_tuning_record.json"
WORKLOADS_FILE = "database_workload.json"
#: What MetaSchedule writes as the time of a measurement that failed.
_FAILED = 1e10

Signature = tuple[tuple[str, tuple[Any, ...]], ...]


@attrs.frozen
class TuningRecord:
    """One measured candidate. `seconds` is its mean time, or None if it was never measured or failed.

    `arguments` has each tensor's type and shape, and `blocks` the workload's block names; either is None if unknown.
    `layout_free` has the positions of the parameters whose repacking was left out of the time.
    """

    line: int
    workload: int
    trace: Trace = attrs.field(repr=False)
    seconds: float | None
    target: dict[str, Any] | None
    arguments: Signature | None
    blocks: frozenset[str] | None
    layout_free: tuple[int, ...] = ()

    def with_constants(self, program: PrimFunc | IRModule) -> PrimFunc | IRModule:
        """`program`, with the workload's layout-free parameters marked as constants."""
        if not self.layout_free:
            return program
        if isinstance(program, PrimFunc):
            return self._mark(program)
        return IRModule({name: self._mark(func) for name, func in program.functions.items()})

    def _mark(self, func: PrimFunc) -> PrimFunc:
        free = attrs.evolve(func, attributes={LAYOUT_FREE_KEY: self.layout_free}).constants
        is_new = not free <= func.constants and self.arguments in (None, _signature(func))
        return func.with_constants(*free) if is_new else func

    def is_for(self, program: PrimFunc | IRModule) -> bool:
        """Whether nothing that the record says of its workload differs from `program`."""
        functions = list(program.functions.values()) if isinstance(program, IRModule) else [program]
        names = {stmt.name for func in functions for stmt in walk(func.body) if isinstance(stmt, Block)}
        return self.blocks in (None, names) and self.arguments in (None, *map(_signature, functions))


@attrs.frozen
class _Workload:
    blocks: frozenset[str] | None = None
    layout_free: tuple[int, ...] = ()


@attrs.frozen
class DamagedLine:
    """A line that was skipped, and why."""

    path: str
    line: int
    cause: str

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}: {self.cause}"


def is_database(path: str) -> bool:
    """Whether a path is a database's folder, or a file that holds tuning records."""
    if not os.path.isfile(path):
        return os.path.isdir(path)
    try:
        with open(path, "rb") as file:
            start = file.read(2**16)
    except OSError:
        return False
    text = start.decode(json.detect_encoding(start), errors="replace")
    return re.search(r'^\[\d+, ?\[\[\[\["', text, re.MULTILINE) is not None


def read_database(path: str) -> tuple[list[TuningRecord], list[DamagedLine]]:
    """The records of a folder or of a file of records, and the lines of either file that could not be read."""
    records_path = os.path.join(path, RECORDS_FILE) if os.path.isdir(path) else path
    workloads_path = os.path.join(os.path.dirname(records_path), WORKLOADS_FILE)
    records: list[TuningRecord] = []
    damaged: list[DamagedLine] = []
    workloads: list[_Workload] = []
    for number, line in _lines(workloads_path) if os.path.isfile(workloads_path) else ():
        try:
            workloads.append(_read_workload(line))
        except TraceError as error:
            workloads.append(_Workload())
            damaged.append(DamagedLine(workloads_path, number, str(error)))
    for number, line in _lines(records_path):
        try:
            records.append(_read_record(number, line, workloads))
        except (TraceError, MismatchError) as error:
            damaged.append(DamagedLine(records_path, number, str(error)))
    return records, damaged


def _lines(path: str) -> Iterator[tuple[int, str]]:
    """The lines that hold something, with their numbers. The file is never held whole, so it may be of any size."""
    try:
        with open(path, "rb") as raw:
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors="surrogateescape")
            for number, line in enumerate(iter(lambda: file.readline(MAX_FILE_BYTES), ""), 1):
                rest = line
                while len(rest) == MAX_FILE_BYTES and not rest.endswith("\n"):  # Too long: it counts as cut.
                    rest = file.readline(MAX_FILE_BYTES)
                if line.strip() and not line.lstrip().startswith(("#", "//")):
                    yield number, line
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise TraceError(f"{path}: the file is corrupted: {error}") from None


def _parse_line(line: str) -> Any:
    """TVM writes each non-ASCII byte as \\xNN, which JSON does not allow."""

    def unescape(found: re.Match[str]) -> str:
        return found[0] if found[0] == "\\\\" else bytes.fromhex(found[0].replace("\\x", "")).decode(errors="replace")

    return parse_json(re.sub(r"\\\\|(?:\\x[89a-fA-F][0-9a-fA-F])++", unescape, line) if "\\x" in line else line)


def _read_record(number: int, line: str, workloads: list[_Workload]) -> TuningRecord:
    match _parse_line(line):
        case [int(workload), [list(trace), list() | None as times, dict() | None as target, list() | None as tensors]]:
            measured = [NUMBER.check(time) for time in times or ()]
            is_timed = bool(measured) and all(0 < time < _FAILED for time in measured)
            seconds = statistics.fmean(measured) if is_timed else None
            known = workloads[workload] if workload in range(len(workloads)) else _Workload()
            arguments = None if tensors is None else tuple(map(_read_tensor, tensors))
            steps = Trace.from_json(trace)
            return TuningRecord(number, workload, steps, seconds, target, arguments, known.blocks, known.layout_free)
        case other:
            raise TraceError(f"a record must be [workload, [trace, times, target, arguments]], not {brief(other)}")


def _read_tensor(entry: object) -> tuple[str, tuple[Any, ...]]:
    match entry:
        case ["TENSOR", str(dtype), list(shape)]:
            return dtype, tuple(shape)
        case _:
            raise TraceError(f'an argument must be ["TENSOR", type, shape], not {brief(entry)}')


def _read_workload(line: str) -> _Workload:
    match _parse_line(line):
        case [str() | int(), str(encoded)]:
            try:
                graph = parse_json(decode_text(base64.b64decode(encoded, validate=True)[8:]))
            except ValueError:
                raise TraceError("the workload is corrupted: it is not base64") from None
        case other:
            raise TraceError(f"a workload must be [hash, base64], not {brief(other)}")
    nodes = graph.get("nodes") if isinstance(graph, dict) else None
    return _Workload(_find_block_names(nodes), _find_layout_free(nodes)) if isinstance(nodes, list) else _Workload()


def _find_block_names(nodes: list[Any]) -> frozenset[str] | None:
    """The names of a workload's blocks, or None if its graph has a schema that does not show them."""
    names = set()
    for node in nodes:
        match node:
            case {"type": str(kind), "data": {"name_hint": name}} | {
                "type_key": str(kind),
                "attrs": {"name_hint": name},
            }:
                if kind.endswith(("tir.Block", ".SBlock")):
                    names.add(_find_string(nodes, name))
    return frozenset(filter(None, names)) if names and None not in names else None


def _find_layout_free(nodes: list[Any]) -> tuple[int, ...]:
    """The attribute `layout_free_buffers`. Older releases list a map's keys apart from its values."""
    for node in nodes:
        match node:
            case {"type": "ffi.Map", "data": list(items)}:
                keys, values = [_find_string(nodes, key) for key in items[::2]], items[1::2]
            case {"keys": list(keys), "data": list(values)}:
                pass
            case _:
                continue
        for key, value in zip(keys, values, strict=False):
            if key == LAYOUT_FREE_KEY and isinstance(listed := _find_node(nodes, value).get("data"), list):
                return tuple(number for item in listed if (number := _find_position(nodes, item)) is not None)
    return ()


def _find_position(nodes: list[Any], field: object) -> int | None:
    match _find_node(nodes, field):
        case {"type": "ir.IntImm", "data": {"value": inner}}:
            number = _find_node(nodes, inner).get("data") if _find_node(nodes, inner).get("type") == "int" else inner
        case {"attrs": {"value": number}} | {"data": number}:
            pass
        case _:
            return None
    return int(str(number)) if _is_number(number) else None


def _is_number(field: object) -> bool:
    return isinstance(field, int | str) and re.fullmatch(r"[0-9]{1,9}", str(field)) is not None


def _find_node(nodes: list[Any], field: object) -> dict[str, Any]:
    """The node with this number, or an empty one."""
    node = nodes[int(str(field))] if _is_number(field) and int(str(field)) < len(nodes) else None
    return node if isinstance(node, dict) else {}


def _find_string(nodes: list[Any], field: object) -> str | None:
    """A string field, which a release stores either in place or as the number of a node."""
    if isinstance(field, str) and not field.isdecimal():
        return field
    match _find_node(nodes, field):
        case {"data": str(text)} | {"repr_str": str(text)}:
            return text
        case _:
            return None


def _signature(func: PrimFunc) -> Signature:
    buffers = (param for param in func.params if isinstance(param, Buffer))
    return tuple((buffer.dtype, tuple(map(find_constant, buffer.shape))) for buffer in buffers)
