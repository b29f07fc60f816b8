"""The arguments of one `jit` call: broadcast, copied only if no kernel could use them, and given a `CallForm`."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from loopwright.backends.runtime import staging
from loopwright.backends.runtime.signature import Array, Extent, Param, Signature, mismatch, wrong_rank
from loopwright.ir import strides
from loopwright.ir.arith.size_equations import find_line
from loopwright.ir.dtypes import is_float
from loopwright.ir.expr import Buffer, Var
from loopwright.ir.visit import free_variables

if TYPE_CHECKING:
    from loopwright.tuning.auto.order_free import OrderFreeNest

Integers = tuple[int, ...]


@attrs.frozen(cache_hash=True)
class CallForm:
    """All that a specialized kernel depends on. Parameters are known by position, and a scalar has no axes.

    `shapes` are those of the arguments themselves, and `strides` those after broadcasting. `sizes` follow
    `fixed_variables`. `aliases` pairs an input with the output that is the very same memory.
    """

    shapes: tuple[Integers, ...]
    strides: tuple[Integers, ...]
    sizes: Integers
    aliases: tuple[tuple[int, int], ...]


def fixed_variables(signature: Signature) -> list[Var]:
    """The variables that are compiled in: the sizes, and the scalar parameters that stand in shapes or strides."""
    buffers = [param for param in signature.params if isinstance(param, Buffer)]
    used = free_variables(*(expr for buffer in buffers for expr in buffer.shape_and_strides))
    return [var for var in (*signature.params, *signature.sizes) if isinstance(var, Var) and var in used]


class Call:
    """`ready` holds a usable value for each parameter, and `allocated` the outputs that were left off."""

    def __init__(self, signature: Signature, nest: OrderFreeNest | None, given: Mapping[Param, Any]) -> None:
        self._signature, self._given = signature, given
        known = infer_sizes(signature, given)
        shapes = {param: signature.shape_of(param, known) for param in signature.params if isinstance(param, Buffer)}
        arrays = {param: value for param, value in given.items() if isinstance(param, Buffer)}
        self._shapes = shapes
        staging.check_outputs(signature, arrays)
        aliases = _find_aliases(nest, arrays)
        clashing = staging.find_clashing(signature, {b: array for b, array in arrays.items() if b not in aliases})
        copies = {b: _copy(b, a) for b, a in arrays.items() if b in clashing or not staging.is_addressable(a)}
        self.ready: dict[Param, Any] = dict(given)
        self.ready |= copies.items()
        self.ready |= {source: self.ready[output] for source, output in aliases.items()}
        absent = [buffer for buffer in shapes if buffer not in given]
        self.copied = [(buffer, arrays[buffer], buffer in clashing) for buffer in copies]
        steps = {buffer: _strides(self.ready[buffer], shapes[buffer]) for buffer in arrays}
        for buffer in absent:
            order = _output_strides(nest, buffer, shapes[buffer], steps)
            is_zeroed = buffer not in signature.overwritten
            self.ready[buffer] = staging.allocate(buffer, shapes[buffer], order, is_zeroed=is_zeroed)
        self.allocated: dict[Buffer, Array] = {buffer: self.ready[buffer] for buffer in absent}
        steps |= {buffer: _strides(array, shapes[buffer]) for buffer, array in self.allocated.items()}
        _learn_strides(steps, shapes, known)
        params = signature.params
        self.layout = CallForm(
            tuple(np.shape(self.ready[param]) for param in params),
            tuple(steps[param] if isinstance(param, Buffer) else () for param in params),
            tuple(known.get(var, 0) for var in fixed_variables(signature)),
            tuple((params.index(source), params.index(output)) for source, output in aliases.items()),
        )

    def broadcast(self) -> list[Any]:
        """A value for each parameter, with the inputs stretched to their full shapes."""
        inputs = {b: shape for b, shape in self._shapes.items() if b not in self._signature.outputs}
        values = [(param, self.ready[param]) for param in self._signature.params]
        return [
            np.broadcast_to(value, inputs[p]) if isinstance(p, Buffer) and p in inputs else value for p, value in values
        ]

    def finish(self) -> Any:
        """Copy back the outputs that were copied, in order, and return those that were allocated."""
        for param, value in self._given.items():
            if param in self._signature.outputs and self.ready[param] is not value:
                value[...] = self.ready[param]
        return staging.pack_results(list(self.allocated.values()))


def number_as_array(buffer: Buffer, value: object) -> object:
    """A Python number, given for an input, as an array that broadcasts. Anything else is left for the usual checks."""
    if isinstance(value, np.generic) or not isinstance(value, numbers.Real if is_float(buffer.dtype) else int):
        return value
    try:
        with np.errstate(over="ignore"):
            array = np.array(value, buffer.dtype)
        if is_float(buffer.dtype) or array == value:
            return array
    except OverflowError:
        pass
    raise mismatch(buffer, f"a value of {buffer.dtype}", "a number beyond its range")


def infer_sizes(signature: Signature, given: Mapping[Param, Any]) -> dict[Var, int]:
    """Inputs are aligned at their last axes, and an extent of 1 counts only if nothing else gives its size."""
    firm: list[Extent] = []
    stretchable: list[Extent] = []
    for param, value in given.items():
        if not isinstance(param, Buffer):
            continue
        is_output, missing = param in signature.outputs, len(param.shape) - value.ndim
        if missing < 0 or (missing and is_output):
            raise wrong_rank(param, value)
        for axis, extent in enumerate((1,) * missing + value.shape):
            (firm if is_output or extent != 1 else stretchable).append((param, axis, extent))
    return signature.solve(given, firm, stretchable)


def _strides(array: Array, shape: Integers) -> Integers:
    return strides.broadcast_strides(array.shape, [step // array.itemsize for step in array.strides], shape)


def _learn_strides(steps: Mapping[Buffer, Integers], shapes: Mapping[Buffer, Integers], known: dict[Var, int]) -> None:
    """Give the stride variables values, for a program that uses them as numbers too."""
    for buffer in shapes:
        for declared, stride in zip(buffer.strides or (), steps[buffer], strict=False):
            if (line := find_line(declared, known)) and line.var is not None:
                known[line.var] = line.solve(stride) or 0


def _find_aliases(nest: OrderFreeNest | None, arrays: Mapping[Buffer, Array]) -> dict[Buffer, Buffer]:
    def identity(array: Array) -> tuple[object, ...]:
        return array.shape, array.strides, array.dtype, array.ctypes.data

    if nest is None or (output := nest.outputs[0]) not in arrays:
        return {}
    sources = [
        b for b in arrays if nest.can_update_in_place(b, output) and np.may_share_memory(arrays[b], arrays[output])
    ]
    return {source: output for source in sources if identity(arrays[source]) == identity(arrays[output])}


def _copy(buffer: Buffer, array: Array) -> Array:
    """An aligned, native copy with the same order of axes. What was broadcast stays so."""
    distinct = array[(*(slice(None) if step else slice(1) for step in array.strides), ...)]
    order = strides.order_axes(distinct.shape, distinct.strides)
    copy = staging.allocate(buffer, distinct.shape, _dense_strides(distinct.shape, order), is_zeroed=False)
    copy[...] = distinct
    return copy if copy.shape == array.shape else np.broadcast_to(copy, array.shape)


def _output_strides(
    nest: OrderFreeNest | None, output: Buffer, shape: Integers, steps: Mapping[Buffer, Integers]
) -> Integers:
    """As in NumPy, a new output takes the order of axes on which the inputs agree, and otherwise C order."""
    orders = set()
    for buffer, subscripts in nest.subscripts.items() if nest and output in nest.outputs else ():
        assert nest is not None
        along = dict(zip(subscripts, steps.get(buffer, ()), strict=False))
        mapped = [along.get(var, 0) if var else 0 for var in nest.subscripts[output]]
        is_full = all(stride or extent == 1 for stride, extent in zip(mapped, shape, strict=True))
        # A program that permutes its input is asking for another order, so only the argument's own order counts.
        is_in_order = [var for var in subscripts if var in nest.subscripts[output]] == list(nest.subscripts[output])
        if buffer in steps and is_full and is_in_order:
            orders.add(strides.order_axes(shape, mapped))
    return _dense_strides(shape, orders.pop()) if len(orders) == 1 else strides.compact_strides(shape)


def _dense_strides(shape: Integers, order: Sequence[int]) -> Integers:
    """The strides of an array without gaps whose axes, fastest first, are `order`."""
    dense = strides.compact_strides([shape[axis] for axis in reversed(order)])
    return tuple(stride for _, stride in sorted(zip(reversed(order), dense, strict=True)))
