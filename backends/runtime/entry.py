"""The fast way into a kernel: a table of its signature, bound to the compiled entry in entry.ll."""

from __future__ import annotations

import array
import ctypes
import functools
from collections.abc import Callable

import numpy as np

from loopwright.backends.llvm.lock import LOCK
from loopwright.backends.runtime.services import load_service, read_source
from loopwright.backends.runtime.signature import Signature
from loopwright.ir.arith.size_equations import Line, find_line, find_value
from loopwright.ir.dtypes import BITS, computed_in, is_float, size_in_bytes
from loopwright.ir.expr import Buffer, Expr, Var
from loopwright.ir.strides import is_one_to_one

#: Takes the arguments, and returns the body's result or `DECLINED`.
Entry = Callable[..., int]
DECLINED = -1

_ARRAY, _INTEGER, _FLOAT = range(3)
_IGNORE, _CONSTANT, _COMPARE, _SET = range(4)
_C_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400
_METH_FASTCALL = 0x80
_IGNORED_TERM = [_IGNORE, 0, 0, 0, 0, 0]


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class _Inexpressible(Exception):
    """The table has no way to state this signature, so every call takes the Python path."""


def decline(*arguments: object) -> int:
    return DECLINED


def make_entry(signature: Signature, body: int, plan: int) -> Entry:
    """The entry for the code at address `body` and its table at `plan`, both of which the caller keeps."""
    try:
        words = _Table(signature).words(body, plan)
    except _Inexpressible:
        return decline
    with LOCK:
        return _binder()(array.array("q", words).tobytes())


@functools.cache
def _binder() -> Callable[[bytes], Entry]:
    text = read_source("entry", head=object.__basicsize__, bytes_data=bytes.__basicsize__ - 1)
    definition = _MethodDefinition(b"enter", load_service(text, ["lw_enter"]).addresses["lw_enter"], _METH_FASTCALL)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # Every entry points at it, until the process ends.
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new_function = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return lambda table: new_function(ctypes.addressof(definition), table, None)


class _Table:
    """Lays out the records that entry.ll reads. The first mention of a size sets its slot; later ones compare."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._slots = {var: slot for slot, var in enumerate((*signature.params, *signature.sizes))}
        self._set: set[Var] = set()

    def words(self, body: int, plan: int) -> list[int]:
        words = [body, len(self._signature.params), len(self._slots), plan]
        for param in self._signature.params:
            words += self._array(param) if isinstance(param, Buffer) else self._scalar(param)
        if not self._set.issuperset(self._signature.sizes) or any(not -(2**63) <= word < 2**63 for word in words):
            raise _Inexpressible
        return words

    def _array(self, buffer: Buffer) -> list[int]:
        is_output, size = buffer in self._signature.outputs, size_in_bytes(buffer.dtype)
        flags = _ALIGNED | (_WRITEABLE if is_output else 0)
        if buffer.strides is None or (is_output and not _has_distinct_elements(buffer)):
            flags |= _C_CONTIGUOUS
        words = [_ARRAY, id(np.ndarray), 2 * len(buffer.shape), np.dtype(buffer.dtype).num, flags, size]
        for axis, extent in enumerate(buffer.shape):
            words += self._term(_line(extent))
            stride = None if buffer.strides is None else _line(buffer.strides[axis])
            if stride is None or (stride.var is None and find_value(extent, {}) in (0, 1)):
                words += _IGNORED_TERM
            elif stride.var in self._signature.params:
                raise _Inexpressible
            else:
                words += self._term(Line(stride.var, stride.scale * size, stride.offset * size))
        return words

    def _scalar(self, var: Var) -> list[int]:
        if computed_in(var.dtype) != var.dtype:
            raise _Inexpressible
        if is_float(var.dtype):
            return [_FLOAT, id(float), 0, 0, 0, size_in_bytes(var.dtype)]
        mask = -1 if BITS[var.dtype] == 64 else (1 << BITS[var.dtype]) - 1
        return [_INTEGER, id(bool if var.dtype == "bool" else int), 1, 0, 0, mask, *self._term(Line(var, 1, 0))]

    def _term(self, line: Line) -> list[int]:
        if line.var is None:
            return [_CONSTANT, 0, 0, line.offset, 0, 0]
        action = _COMPARE if line.var in self._set else _SET
        self._set.add(line.var)
        low, high = self._signature.limits(line.var)
        return [action, self._slots[line.var], line.scale, line.offset, low, min(high, 2**63 - 1)]


def _line(expr: Expr) -> Line:
    line = find_line(expr, {})
    if line is None:
        raise _Inexpressible
    return line


def _has_distinct_elements(buffer: Buffer) -> bool:
    values = [value for expr in buffer.shape_and_strides if (value := find_value(expr, {})) is not None]
    rank = len(buffer.shape)
    return len(values) == 2 * rank and is_one_to_one(values[:rank], values[rank:])
