"""Branches and sequences. Both must be decided when the model is read, so neither is left in the graph."""

from __future__ import annotations

from typing import Any

import attrs

from loopwright.models import operators as ops
from loopwright.models.errors import ModelError
from loopwright.models.graph import Tensor
from loopwright.models.onnx.nodes import OnnxNode, converts, known, single


@attrs.frozen
class TensorSequence:
    items: tuple[Tensor, ...] = attrs.field(converter=tuple)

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
    return node.run(first if single(condition) else second)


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
        return TensorSequence(ops.split(x, axis, known(lengths)))
    extent, length = x.shape[axis], single(lengths) if lengths else 1
    if not isinstance(extent, int) or not isinstance(length, int):
        raise ModelError(f"the number of parts must be constant, but {extent} is split into parts of {length}")
    parts = ops.split(x, axis, [min(length, extent - start) for start in range(0, extent, length)])
    return TensorSequence(part if keeps_axis else ops.squeeze(part, axis) for part in parts)


@converts("ConcatFromSequence")
def _join(node: OnnxNode, sequence: TensorSequence) -> Any:
    axis, is_new = node.get("axis"), node.get("new_axis", 0)
    return ops.concat([ops.unsqueeze(item, axis) if is_new else item for item in sequence.items], axis)
