"""Branches and sequences. Both must be decided when the model is read, so neither is left in the graph."""

from __future__ import annotations

from typing import Any

import attrs

from loopwright.ir.dtypes import is_integer
from loopwright.models import operators as ops
from loopwright.models.errors import ModelError
from loopwright.models.graph import Tensor
from loopwright.models.onnx.nodes import OnnxNode, converts, is_usually_negative, known, single
from loopwright.models.operators.views import reshaped
from loopwright.models.passes.rewriting import made_by

#: What each gives where the first operand is below the second, at it, and above it.
_COMPARISONS = {
    ops.equal: (False, True, False),
    ops.less: (True, False, False),
    ops.less_equal: (True, True, False),
    ops.greater: (False, False, True),
    ops.greater_equal: (False, True, True),
}


@attrs.frozen
class TensorSequence:
    items: tuple[Tensor, ...]

    def position(self, index: Tensor | None, spare: int = 0) -> int:
        """By default the last. `spare` positions lie past the end."""
        length, place = len(self.items), len(self.items) - 1 + spare if index is None else single(index)
        if not isinstance(place, int) or not -length <= place < length + spare:
            raise ModelError(f"a sequence of {length} tensors has no position {place}")
        return place + length if place < 0 else place


@converts("Identity")
def _identity(node: OnnxNode, value: Any) -> Any:
    return value


@converts("If")
def _branch(node: OnnxNode, condition: Tensor) -> Any:
    first, second = node.get("then_branch"), node.get("else_branch")
    return node.run(first if _holds(node, condition) else second)


def _holds(node: OnnxNode, condition: Tensor) -> bool:
    """A comparison of sizes is decided as for large ones. Calls must then agree, unless the model is specialized."""
    if inner := made_by(condition, reshaped, ops.bitwise_not):
        return _holds(node, inner.operands[0]) != (inner.operator is ops.bitwise_not)
    comparison = made_by(condition, *_COMPARISONS)
    if comparison is None or not all(x.data is not None and is_integer(x.dtype) for x in comparison.operands):
        return bool(single(condition))
    gap = single(comparison.operands[0]) - single(comparison.operands[1])
    below, at, above = _COMPARISONS[comparison.operator]
    if is_usually_negative(gap):
        node.require(-gap - (below != at))
        return below
    node.require(gap - (above != at))
    return above


@converts("SequenceConstruct", "SequenceEmpty")
def _construct(node: OnnxNode, *items: Tensor) -> Any:
    node.ignore("dtype")
    return TensorSequence(items)


@converts("SequenceAt")
def _item(node: OnnxNode, sequence: TensorSequence, index: Tensor) -> Any:
    return sequence.items[sequence.position(index)]


@converts("SequenceLength")
def _length(node: OnnxNode, sequence: TensorSequence) -> Any:
    return node.builder.constant(len(sequence.items), "int64")


@converts("SequenceInsert")
def _insert(node: OnnxNode, sequence: TensorSequence, item: Tensor, index: Tensor | None = None) -> Any:
    place = sequence.position(index, spare=1)
    return TensorSequence((*sequence.items[:place], item, *sequence.items[place:]))


@converts("SequenceErase")
def _erase(node: OnnxNode, sequence: TensorSequence, index: Tensor | None = None) -> Any:
    place = sequence.position(index)
    return TensorSequence(sequence.items[:place] + sequence.items[place + 1 :])


@converts("SplitToSequence")
def _split(node: OnnxNode, x: Tensor, lengths: Tensor | None = None) -> Any:
    axis, keeps_axis = node.get("axis", 0), node.get("keepdims", 1) or lengths
    if lengths and lengths.ndim:
        return TensorSequence(tuple(ops.split(x, axis, known(lengths))))
    extent, length = x.shape[axis], single(lengths) if lengths else 1
    if not isinstance(extent, int) or not isinstance(length, int):
        raise ModelError(f"the number of parts must be constant, but {extent} is split into parts of {length}")
    parts = ops.split(x, axis, [min(length, extent - start) for start in range(0, extent, length)])
    return TensorSequence(tuple(part if keeps_axis else ops.squeeze(part, axis) for part in parts))


@converts("ConcatFromSequence")
def _join(node: OnnxNode, sequence: TensorSequence) -> Any:
    axis, is_new = node.get("axis"), node.get("new_axis", 0)
    return ops.concat([ops.unsqueeze(item, axis) if is_new else item for item in sequence.items], axis)
