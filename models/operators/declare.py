"""How an operator is declared, so that it works on `te` tensors and on the tensors of a model's graph alike.

An operator's positional arguments are its operands, and its keyword arguments are hashable attributes. Anything that
can be composed of others, such as a softmax, is a plain function that calls them.
"""

from __future__ import annotations

import enum
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopwright.ir.builders import te
from loopwright.ir.builders.values import Value, as_value
from loopwright.ir.dtypes import is_float
from loopwright.models.errors import ModelError
from loopwright.models.sizes import Extent, Size, shape_of

#: A `te` tensor, or one of a graph.
AnyTensor = Any
#: A constant of up to this many elements is compared by value, and is widened or dequantized when the model is read.
SMALL_CONSTANT = 4096


class Traced:
    """A tensor of a graph. Its `builder` makes a node of each operator that is called on it."""

    builder: Any
    dtype: str


class Kind(enum.Enum):
    """What fusion does with an operator."""

    #: Another way to index its operand. It takes no memory, and each reader has it in its own formula.
    VIEW = enum.auto()
    #: Each result comes from the operands' elements at the same place, after broadcasting.
    ELEMENTWISE = enum.auto()
    #: A matmul or a convolution, which starts a task.
    PRODUCT = enum.auto()
    #: Anything else. Like an elementwise one, it joins the task that computes its operands.
    OTHER = enum.auto()


class Operator:
    """`formula` makes the `te` tensors. Constants are folded with it, unless NumPy can do that in `on_arrays`.

    `on_arrays` also gets arrays of sizes, unless there is an `on_sizes` for single ones. Either may give None.
    """

    def __init__(
        self,
        formula: Callable[..., Any],
        kind: Kind,
        on_arrays: Callable[..., Any] | None = None,
        on_sizes: Callable[..., Any] | None = None,
    ) -> None:
        functools.update_wrapper(self, formula)
        self.name, self.formula, self.kind = formula.__name__, formula, kind
        self.on_arrays, self.on_sizes = on_arrays, on_sizes

    def __call__(self, *operands: AnyTensor, **attributes: Any) -> AnyTensor:
        attributes = {key: tuple(value) if isinstance(value, list) else value for key, value in attributes.items()}
        operands = _with_typed_numbers(operands)
        if traced := next((each for each in operands if isinstance(each, Traced)), None):
            return traced.builder.apply(self, operands, attributes)
        return self.formula(*map(_as_tensor, operands), **attributes)

    def __repr__(self) -> str:
        return f"<operator {self.name}>"


def operator(kind: Kind, on_arrays: Callable[..., Any] | None = None) -> Callable[[Callable[..., Any]], Operator]:
    return lambda formula: Operator(formula, kind, on_arrays)


def _with_typed_numbers(operands: Sequence[Any]) -> tuple[Any, ...]:
    """A Python number takes the type of the last tensor that is not a condition, as in NumPy."""
    types = [str(each.dtype) for each in operands if isinstance(each, Traced | te.Tensor)]
    dtype = next((each for each in reversed(types) if each != "bool"), None)

    def typed(number: Any) -> Any:
        own = "float32" if isinstance(number, float) else "bool" if isinstance(number, bool) else "int64"
        with np.errstate(over="ignore"):
            return np.asarray(number).astype(dtype if dtype and (own != "float32" or is_float(dtype)) else own)

    return tuple(typed(each) if type(each) in (bool, int, float) else each for each in operands)


def _as_tensor(operand: Any) -> te.Tensor:
    if isinstance(operand, te.Tensor):
        return operand
    if isinstance(operand, Size):
        return literal(np.array(operand, object), "int64")
    if isinstance(operand, np.ndarray | np.generic) and operand.size == 1:
        return literal(np.asarray(operand), operand.dtype.name)
    raise ModelError(f"an operand must be a tensor or a number, not {type(operand).__name__}")


class Formula(te.Tensor):
    """A stage that remembers its formula. If it `is_inlined`, readers use that in place of the stage."""

    def __init__(self, stage: te.Tensor, element: Callable[..., Any], is_inlined: bool) -> None:
        super().__init__(stage.buffer)
        self.element, self.is_inlined = element, is_inlined

    def __call__(self, *indices: Any) -> Value:
        return as_value(self.element(*indices)) if self.is_inlined else super().__call__(*indices)

    def inlined(self) -> Formula:
        return Formula(self, self.element, True)


def stage(shape: Sequence[int | Value], element: Callable[..., Any], name: str) -> Formula:
    """`te.compute`, for a formula that is no reduction."""
    return Formula(te.compute(shape, lambda *at: element(*at), name), element, False)


def view(shape: Sequence[int | Value], element: Callable[..., Any], name: str) -> Formula:
    """A tensor that is computed only if it is an output."""
    return stage(shape, element, name).inlined()


def literal(data: np.ndarray[Any, Any], dtype: str) -> Formula:
    """A tensor of a few numbers or sizes, which stand in its readers' formulas."""
    values = [x.astype(dtype) if isinstance(x, Value) else te.const(x, dtype) for x in data.ravel().tolist()]

    def element(*at: Any) -> Value:
        position = flat_position(at, data.shape)
        if isinstance(position, numbers.Integral):
            return values[position]
        chosen = values[-1] if values else te.const(0, dtype)
        for number in reversed(range(len(values) - 1)):
            chosen = te.select(position == number, values[number], chosen)
        return chosen

    return view(data.shape, element, "literal")


def scalar_beside(tensor: AnyTensor, number: Any, dtype: str) -> AnyTensor:
    """A number or a size, as a scalar that belongs where `tensor` does: in its graph, or in `te`."""
    if isinstance(tensor, Traced):
        return tensor.builder.constant(number, dtype)
    return literal(np.array(number, object), dtype)


def flat_position(indices: Sequence[Any], shape: Sequence[Extent]) -> Any:
    """The place of an element in C order."""
    position: Any = None
    for index, extent in zip(indices, shape, strict=True):
        if extent != 1:
            position = index if position is None else position * extent + index
    return 0 if position is None else position


def broadcast_element(tensor: te.Tensor, indices: Sequence[Any]) -> Value:
    """The element of `tensor` that NumPy's broadcasting pairs with `indices`."""
    own = indices[len(indices) - tensor.ndim :]
    return tensor(*(0 if extent == 1 else index for index, extent in zip(own, shape_of(tensor), strict=True)))


def checked_axis(axis: int, rank: int) -> int:
    """An axis that may count from the end, counted from the start."""
    if not -rank <= axis < rank:
        raise ModelError(f"a tensor of rank {rank} has no axis {axis}")
    return int(axis) % rank
