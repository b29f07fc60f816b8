"""What a kernel asks of its arguments, and the checks that need no knowledge of their memory."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from loopwright.backends.runtime.dlpack import announce_write, view_of
from loopwright.ir.arith.size_equations import find_line, find_value
from loopwright.ir.dtypes import integer_limits, is_float
from loopwright.ir.errors import ArgumentError
from loopwright.ir.expr import Buffer, Expr, Var
from loopwright.ir.lazy import cached_property
from loopwright.ir.stmt import FROZEN_KEY, PrimFunc, Store
from loopwright.ir.visit import free_variables, size_variables, walk

Array = np.ndarray[Any, np.dtype[Any]]
Param = Buffer | Var
#: A buffer, one of its axes, and the extent that its argument has there.
Extent = tuple[Buffer, int, int]


@attrs.frozen(eq=False, slots=False)
class Signature:
    """The parameters of `func`. `outputs` are the buffers that it writes; `extents` the variables in shapes.

    A scalar in `pinned` must have that value. With `is_specialized`, sizes are compiled in, so no type limits them.
    """

    func: PrimFunc
    params: tuple[Param, ...]
    sizes: tuple[Var, ...]
    outputs: frozenset[Buffer]
    extents: frozenset[Var]
    pinned: Mapping[Var, int] = attrs.field(factory=dict)
    is_specialized: bool = False

    @classmethod
    def of(cls, func: PrimFunc) -> Signature:
        stored = {stmt.buffer for stmt in walk(func.body) if isinstance(stmt, Store)}
        outputs = frozenset(buffer for buffer in stored if buffer in func.params)
        extents = free_variables(*(extent for param in func.params for extent in param.shape))
        return cls(func, func.params, size_variables(func), outputs, frozenset(extents))

    @property
    def frozen(self) -> int:
        """How many leading parameters a frozen kernel passes by itself. Callers never hear of them."""
        count = self.func.attributes.get(FROZEN_KEY)
        return count if isinstance(count, int) else 0

    @cached_property
    def overwritten(self) -> frozenset[Buffer]:
        """The outputs whose earlier contents make no difference."""
        from loopwright.ir.analysis.liveness import is_fully_written

        return frozenset(buffer for buffer in self.outputs if is_fully_written(self.func, buffer))

    def limits(self, var: Var) -> tuple[int, int]:
        if var in self.pinned:
            return self.pinned[var], self.pinned[var]
        low, high = integer_limits("int64" if self.is_specialized and var in self.sizes else var.dtype)
        return 0 if var in self.extents else low, high

    def assign(
        self,
        positional: Sequence[object],
        named: Mapping[str, object],
        convert_input: Callable[[Buffer, object], object] | None = None,
    ) -> dict[Param, Any]:
        """Each parameter's argument, as an array or a number of its type. Outputs that were left off are absent."""
        given = {self._find_param(name): value for name, value in named.items()}
        receivers = self._receivers([param for param in self.params if param not in given], len(positional))
        if len(receivers) != len(positional):
            absent = [param.name for param in receivers[len(positional) :] if param not in self.outputs]
            detail = f"; {', '.join(absent)} {'is' if len(absent) == 1 else 'are'} missing" if absent else ""
            count = len(positional) + len(named) - self.frozen
            raise ArgumentError(f"{self} expected {self._count_text()}, but got {count}{detail}")
        given.update(zip(receivers, positional, strict=True))
        arguments: dict[Param, Any] = {}
        for param in filter(given.__contains__, self.params):
            if isinstance(param, Var):
                arguments[param] = self._as_scalar(param, given[param])
            elif convert_input is None or param in self.outputs:
                arguments[param] = self._as_array(param, given[param])
            else:
                arguments[param] = self._as_array(param, convert_input(param, given[param]))
        return arguments

    def infer_sizes(self, arguments: Mapping[Param, Any]) -> dict[Var, int]:
        """The sizes that the scalars and the shapes give, checked against each other."""
        extents = []
        for param, array in arguments.items():
            if isinstance(param, Buffer):
                if array.ndim != len(param.shape):
                    raise wrong_rank(param, array)
                extents += [(param, axis, extent) for axis, extent in enumerate(array.shape)]
        return self.solve(arguments, extents)

    def solve(
        self, arguments: Mapping[Param, Any], extents: Sequence[Extent], hints: Sequence[Extent] = ()
    ) -> dict[Var, int]:
        """The sizes for which all `extents` hold. `hints` are used only for sizes that those leave open."""
        known = {p: int(value) for p, value in arguments.items() if isinstance(p, Var) and not is_float(p.dtype)}
        origins = {var: f"parameter {var.name}" for var in known}
        pending = list(extents)
        while True:
            unsolved = [entry for entry in pending if not self._solve(*entry, arguments, known, origins)]
            if len(unsolved) == len(pending):
                lines = ((hint, find_line(hint[0].shape[hint[1]], known)) for hint in hints)
                useful = [hint for hint, line in lines if line is not None and line.var is not None]
                if not useful and unsolved:
                    raise _undetermined(unsolved[0][0], known)
                if not useful:
                    return known
                unsolved.append(useful[0])
            pending = unsolved

    def shape_of(self, buffer: Buffer, known: Mapping[Var, int]) -> tuple[int, ...]:
        """The shape of an output that was left off."""
        shape = tuple(value for extent in buffer.shape if (value := find_value(extent, known)) is not None)
        if len(shape) < len(buffer.shape):
            raise _undetermined(buffer, known)
        if any(extent < 0 for extent in shape):
            raise ArgumentError(f"parameter {buffer.name}: its shape {shape_text(buffer.shape)} would be {shape}")
        return shape

    def __str__(self) -> str:
        return f"{self.func.name}({', '.join(param.name for param in self.params[self.frozen :])})"

    def _find_param(self, name: str) -> Param:
        for param in self.params[self.frozen :]:
            if param.name == name:
                return param
        raise ArgumentError(f"{self} has no parameter {name!r}")

    def _receivers(self, params: list[Param], count: int) -> list[Param]:
        """`params` without their last outputs, down to `count`. Before an input, only an overwritten one may go."""
        for position in reversed(range(len(params))):
            param = params[position]
            is_last = position == len(params) - 1
            if len(params) > count and param in self.outputs and (is_last or param in self.overwritten):
                del params[position]
        return params

    def _count_text(self) -> str:
        most, least = len(self.params) - self.frozen, len(self._receivers(list(self.params), 0)) - self.frozen
        return f"{most} argument{'s' * (most != 1)}" + (f", or {least} without its outputs" if least < most else "")

    def _as_array(self, buffer: Buffer, value: object) -> Array:
        array = as_array(buffer, value)
        if array.dtype != buffer.dtype and array.dtype.newbyteorder("=") != buffer.dtype:
            raise mismatch(buffer, f"an array of {buffer.dtype}", f"one of {array.dtype}")
        if buffer in self.outputs and (not array.flags.writeable or isinstance(value, np.generic)):
            raise mismatch(buffer, "a writable array, since it is an output", "a read-only one")
        if buffer in self.outputs:
            prepare_output(buffer, value)
        return array

    def _as_scalar(self, var: Var, value: object) -> int | float:
        number = value[()] if isinstance(value, np.ndarray) and value.ndim == 0 else value
        number = float(number) if isinstance(number, np.generic) and is_float(number.dtype.name) else number
        if is_float(var.dtype) and isinstance(number, numbers.Real):
            try:
                return float(number)
            except OverflowError:
                raise mismatch(var, f"a {var.dtype} number", "an integer beyond its range") from None
        if is_float(var.dtype) or not isinstance(number, numbers.Integral | np.bool_):
            kind = "a number" if is_float(var.dtype) else "a bool" if var.dtype == "bool" else "an integer"
            raise mismatch(var, f"{kind} ({var.dtype})", type(value).__name__)
        low, high = self.limits(var)
        whole = int(number)
        if not low <= whole <= high:
            raise mismatch(var, f"an integer from {low} to {high}", str(whole) if abs(whole) < 2**99 else "a huge one")
        return bool(whole) if var.dtype == "bool" else whole

    def _solve(
        self,
        buffer: Buffer,
        axis: int,
        extent: int,
        arguments: Mapping[Param, Any],
        known: dict[Var, int],
        origins: dict[Var, str],
    ) -> bool:
        """Check one extent, or learn a size from it. False if it has to wait for other sizes."""
        line = find_line(buffer.shape[axis], known)
        if line is None:
            return False
        if line.var is None and line.offset == extent:
            return True
        detail = ""
        if line.var is not None:
            size, highest = line.solve(extent), self.limits(line.var)[1]
            if size is not None and 0 <= size <= highest:
                known[line.var], origins[line.var] = size, f"axis {axis} of {buffer.name}"
                return True
            detail = f" for a whole {line.var.name} from 0 to {highest} (it is an {line.var.dtype})"
        used = free_variables(*buffer.shape)
        if facts := [f"{var.name} = {value} from {origins[var]}" for var, value in known.items() if var in used]:
            detail += f" with {' and '.join(facts)}"
        raise mismatch(buffer, f"shape {shape_text(buffer.shape)}{detail}", f"shape {arguments[buffer].shape}")


def as_array(buffer: Buffer, value: object) -> Array:
    """A plain NumPy view of `value`. It never copies, so that results reach the caller's memory."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ndarray | np.generic):
        if isinstance(value, np.ma.MaskedArray):
            raise mismatch(buffer, "a plain array", "a masked one, whose mask would be ignored; pass its .filled(...)")
        return np.asarray(value)
    if not hasattr(value, "__dlpack__") or isinstance(value, type):
        raise mismatch(buffer, f"a NumPy array or a DLPack tensor of {buffer.dtype}", type(value).__name__)
    try:
        return view_of(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise mismatch(buffer, f"a CPU tensor of {buffer.dtype}", f"one that cannot be shared: {error}") from None


def prepare_output(buffer: Buffer, value: object) -> None:
    try:
        announce_write(value)
    except ValueError as error:
        raise mismatch(buffer, "a tensor that may be written", f"one that may not: {error}") from None


def mismatch(param: Param, expected: str, got: str) -> ArgumentError:
    return ArgumentError(f"parameter {param.name}: expected {expected}, but got {got}")


def wrong_rank(buffer: Buffer, array: Array) -> ArgumentError:
    expected = f"{len(buffer.shape)} dimension{'s' * (len(buffer.shape) != 1)}, with shape {shape_text(buffer.shape)}"
    return mismatch(buffer, expected, f"{array.ndim}, with shape {array.shape}")


def shape_text(shape: Sequence[Expr]) -> str:
    parts = [str(extent) if (value := find_value(extent, {})) is None else str(value) for extent in shape]
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})"


def _undetermined(buffer: Buffer, known: Mapping[Var, int]) -> ArgumentError:
    names = ", ".join(sorted(var.name for var in free_variables(*buffer.shape) if var not in known))
    return ArgumentError(
        f"parameter {buffer.name}: the arguments do not determine {names} in its shape {shape_text(buffer.shape)}; "
        "pass every output, make the size a parameter, or fix it with func.specialize"
    )
