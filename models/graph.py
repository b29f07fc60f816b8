"""A model as a graph of operators, and the builder that importers and passes make one with.

Calling an operator on a graph's tensors adds a node. Its results get their shapes from the operator's own `te`
formula. Equal nodes are made once, and a node whose operands are all known is folded at once.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from loopwright.backends.runtime.signature import Array
from loopwright.ir.arith.index import Index
from loopwright.ir.builders import te
from loopwright.ir.builders.values import as_items
from loopwright.ir.dtypes import TYPES, size_in_bytes
from loopwright.models.errors import ModelError
from loopwright.models.folding import fold
from loopwright.models.operators.declare import SMALL_CONSTANT, Kind, Operator, Traced
from loopwright.models.operators.elementwise import convert
from loopwright.models.sizes import Assumptions, Extent, Shape, Size, as_extent, count, shape_of

#: The bytes of a constant that is folded from smaller ones.
_LARGEST_FOLDED = 2**26


@attrs.define(eq=False, repr=False)
class Tensor(Traced):
    """An input, a constant with its `data`, or a result of `node`. Data that holds symbolic sizes has type object.

    One that `is_constant` but has no data is worked out from narrower weights by each task that reads it. One that
    has data but is not constant is a weight that tasks share as it lies, so nothing is folded or packed from it.
    """

    builder: Builder
    shape: Shape
    dtype: str
    name: str = ""
    data: Array | None = None
    node: Node | None = None
    is_constant: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> Extent:
        return count(self.shape) * size_in_bytes(self.dtype)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} {self.name or (self.node.operator.name if self.node else 'constant')}>"


@attrs.define(eq=False)
class Node:
    operator: Operator
    operands: tuple[Tensor, ...]
    attributes: Mapping[str, Any]
    results: tuple[Tensor, ...] = ()

    @property
    def sizes(self) -> list[Size]:
        """The symbolic extents in its attributes and in the shapes of its results."""
        return list(_sizes_among([*self.attributes.values(), *(result.shape for result in self.results)]))


def _sizes_among(values: Iterable[Any]) -> Iterator[Size]:
    for value in values:
        if isinstance(value, Size):
            yield value
        elif isinstance(value, tuple) or attrs.has(type(value)):
            yield from _sizes_among(value if isinstance(value, tuple) else attrs.astuple(value, recurse=False))


@attrs.frozen(eq=False)
class Graph:
    """`outputs` are by name. No call is accepted in which one of `facts` is negative."""

    inputs: tuple[Tensor, ...]
    outputs: Mapping[str, Tensor]
    facts: tuple[Index, ...]

    @property
    def nodes(self) -> list[Node]:
        """Those that an output needs, each after its operands' nodes."""
        return nodes_of(self.outputs.values())


def nodes_of(tensors: Iterable[Tensor]) -> list[Node]:
    seen: set[Node] = set()
    order: list[Node] = []
    pending = [(tensor.node, False) for tensor in reversed(list(tensors)) if tensor.node]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *((each.node, False) for each in reversed(node.operands) if each.node)]
    return order


class Builder:
    """Makes the tensors of one graph. `sizes` gives its symbolic sizes."""

    def __init__(self, sizes: Assumptions) -> None:
        self.sizes = sizes
        self.inputs: list[Tensor] = []
        self._constants: dict[Hashable, Tensor] = {}
        self._results: dict[Hashable, tuple[Tensor, ...]] = {}
        self._types: dict[Hashable, list[tuple[Shape, str]]] = {}

    def input(self, name: str, shape: Sequence[Extent], dtype: str) -> Tensor:
        self.inputs.append(Tensor(self, tuple(shape), _checked_type(dtype), name))
        return self.inputs[-1]

    def constant(self, value: Any, dtype: str | None = None, name: str = "") -> Tensor:
        """An array, which is not copied, or a number, a size, or nested lists of those. Sizes are int64 by default."""
        data = value if isinstance(value, np.ndarray) else np.array(value, object if _holds_size(value) else dtype)
        if data.dtype == object:
            dtype = dtype or "int64"
            if any(isinstance(each, Size) for each in data.flat):
                data = np.array([as_extent(each) for each in data.flat], object).reshape(data.shape)
            else:
                data = data.astype(dtype)
        elif dtype is not None:
            data = data.astype(dtype, copy=False)
        made = Tensor(self, data.shape, _checked_type(dtype or data.dtype.name), name, data, is_constant=True)
        if data.size > SMALL_CONSTANT or (name and data.size > 1):
            return made
        content = tuple(data.flat) if data.dtype == object else data.tobytes()
        return self._constants.setdefault((data.shape, made.dtype, content), made)

    def apply(self, operator: Operator, operands: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        """The result of an operator, or a tuple of them."""
        tensors = tuple(each if isinstance(each, Tensor) else self.constant(each) for each in operands)
        key = (operator, tensors, repr(attributes))
        if key not in self._results:
            self._results[key] = self._add(Node(operator, tensors, attributes))
        results = self._results[key]
        return results[0] if len(results) == 1 else results

    def finish(self, outputs: Mapping[str, Tensor]) -> Graph:
        return Graph(tuple(self.inputs), dict(outputs), tuple(self.sizes.facts))

    def _add(self, node: Node) -> tuple[Tensor, ...]:
        node.results = tuple(Tensor(self, shape, dtype, node=node) for shape, dtype in self._infer(node))
        operands, sizes = node.operands, [each.nbytes for each in node.results]
        if not all(each.is_constant for each in operands) or node.sizes:
            return node.results
        known = [each.data for each in operands if each.data is not None]
        if len(known) < len(operands) or _unpacks_weights(node):
            for result in node.results:
                result.is_constant = node.operator.kind in (Kind.VIEW, Kind.ELEMENTWISE)
            return node.results
        if sum(sizes) > max(_LARGEST_FOLDED, sum(data.nbytes for data in known)):
            return node.results
        folded = fold(node.operator, known, [each.dtype for each in operands], node.attributes, self.sizes)
        if folded is None:
            return node.results
        name = max(operands, key=lambda each: each.nbytes).name
        pairs = zip(folded, node.results, strict=True)
        return tuple(
            self.constant(data, result.dtype, name if data.size > SMALL_CONSTANT else "") for data, result in pairs
        )

    def _infer(self, node: Node) -> list[tuple[Shape, str]]:
        key = (node.operator, *((each.shape, each.dtype) for each in node.operands), repr(node.attributes))
        if key not in self._types:
            operands = [te.placeholder(each.shape, each.dtype) for each in node.operands]
            results = as_items(node.operator.formula(*operands, **node.attributes))
            self._types[key] = [(shape_of(each), each.dtype) for each in results]
        return self._types[key]


def _unpacks_weights(node: Node) -> bool:
    """Narrow weights stay narrow in memory, and are converted where they are read."""
    source, result = node.operands[0], node.results[0]
    is_conversion = node.operator is convert or (node.operator.kind is Kind.VIEW and node.operator.on_arrays is None)
    return is_conversion and bool(count(source.shape) > SMALL_CONSTANT and result.nbytes > source.nbytes)


def _holds_size(value: Any) -> bool:
    return isinstance(value, Size) or (isinstance(value, list | tuple) and any(map(_holds_size, value)))


def _checked_type(dtype: str) -> str:
    if dtype not in TYPES:
        raise ModelError(f"tensors of {dtype} are not supported; the types are {', '.join(TYPES)}")
    return dtype
