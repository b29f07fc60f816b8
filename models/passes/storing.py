"""Which tensors have memory. A view has none, so a copy goes in where a reader or the caller needs one in memory."""

from __future__ import annotations

import attrs

from loopwright.models.graph import Graph, Node, Tensor
from loopwright.models.operators.declare import Kind
from loopwright.models.operators.elementwise import copy
from loopwright.models.operators.views import reshape_groups, reshaped
from loopwright.models.passes.rewriting import Rewriter, made_by


def is_view(tensor: Tensor) -> bool:
    """Whether each task that reads it works it out from its operands."""
    return tensor.node is not None and (tensor.node.operator.kind is Kind.VIEW or tensor.is_constant)


def find_storage(tensor: Tensor) -> Tensor | None:
    """The tensor whose memory holds the elements of this one in C order. A reshape shares that of its operand."""
    if (node := made_by(tensor, reshaped)) is not None:
        return find_storage(node.operands[0])
    return None if is_view(tensor) else tensor


def merges_axes(reshape: Node) -> bool:
    """Whether its formula divides its indices."""
    return any(len(olds) > 1 for olds, _ in reshape_groups(reshape.operands[0].shape, reshape.attributes["shape"]))


def store_before_merging(graph: Rewriter, node: Node) -> Tensor | None:
    """The task that computes the elements then writes them in their new order, and readers need no division."""
    if node.operator is not reshaped or (x := node.operands[0]).is_constant or find_storage(x) or not merges_axes(node):
        return None
    stored: Tensor = reshaped(copy(x), **node.attributes)
    return stored


def store_outputs(graph: Graph) -> Graph:
    """Each output gets memory of its own, which a task writes."""
    outputs, taken = {}, set()
    for name, tensor in graph.outputs.items():
        storage = find_storage(tensor)
        if storage is None or storage.node is None or storage in taken:
            node = Node(copy, (tensor,), {})
            tensor = storage = Tensor(tensor.builder, tensor.shape, tensor.dtype, name, node=node)
            node.results = (tensor,)
        outputs[name] = tensor
        taken.add(storage)
    return attrs.evolve(graph, outputs=outputs)
