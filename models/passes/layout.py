"""Layouts between tasks. A transpose moves past each operator that can work in any order of axes, until it meets
another. So a convolutional network keeps its channels last from end to end.
"""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.models.graph import Node, Tensor
from loopwright.models.operators import copies, reductions, resizing, views
from loopwright.models.operators.declare import Kind
from loopwright.models.operators.elementwise import broadcast_shape, copy
from loopwright.models.passes.rewriting import Replacement, Rewriter, made_by

#: The operators that keep the rank, with their attributes that name an axis and those that have an entry for each.
_KEEPING_AXES = {
    copies.concatenated: (("axis",), ()),
    copies.padded: ((), ("before", "after")),
    resizing.nearest: (("axis",), ()),
    resizing.interpolated: (("axis",), ()),
}


def join_transposes(graph: Rewriter, node: Node) -> Replacement:
    if node.operator is not views.transposed:
        return None
    (x,), order = node.operands, _order_of(node)
    if inner := made_by(x, views.transposed):
        return views.transpose(inner.operands[0], [_order_of(inner)[axis] for axis in order])
    moved = [axis for axis in order if x.shape[axis] != 1]
    return views.reshape(x, [x.shape[axis] for axis in order]) if moved == sorted(moved) and x.data is None else None


def join_reshapes(graph: Rewriter, node: Node) -> Replacement:
    inner = made_by(node.operands[0], views.reshaped) if node.operator is views.reshaped else None
    return inner and views.reshape(inner.operands[0], node.attributes["shape"])


def pass_elementwise(graph: Rewriter, node: Node) -> Replacement:
    """Its largest operands decide. The smaller ones are transposed to suit them."""
    if node.operator.kind is not Kind.ELEMENTWISE or node.operator is copy:
        return None
    shape = broadcast_shape(*(each.shape for each in node.operands))
    order = _common_order([each for each in node.operands if each.shape == shape and not each.is_constant])
    if order is None:
        return None
    operands = [_undone(each, order) if each.ndim else each for each in node.operands]
    return views.transpose(node.operator(*operands, **node.attributes), order)


def pass_keeping_axes(graph: Rewriter, node: Node) -> Replacement:
    if node.operator not in _KEEPING_AXES:
        return None
    order = _common_order([each for each in node.operands if each.ndim and not each.is_constant])
    if order is None:
        return None
    (axes, lists), attributes = _KEEPING_AXES[node.operator], dict(node.attributes)
    attributes |= {key: order[attributes[key]] for key in axes}
    attributes |= {key: [attributes[key][order.index(axis)] for axis in range(len(order))] for key in lists}
    operands = [_undone(each, order) if each.ndim else each for each in node.operands]
    return views.transpose(node.operator(*operands, **attributes), order)


def pass_slice(graph: Rewriter, node: Node) -> Replacement:
    if node.operator is not views.sliced or not (inner := made_by(node.operands[0], views.transposed)):
        return None
    order = _order_of(inner)
    attributes = {**node.attributes, "axis": order[node.attributes["axis"]]}
    return views.transpose(views.sliced(inner.operands[0], **attributes), order)


def pass_reduction(graph: Rewriter, node: Node) -> Replacement:
    """Not for the position of an extreme among several axes, which counts in their order."""
    if node.operator is not reductions.reduced or not (inner := made_by(node.operands[0], views.transposed)):
        return None
    order, how = _order_of(inner), node.attributes["how"]
    axes = sorted(order[axis] for axis in node.attributes["axes"])
    if how.startswith("arg") and len(axes) > 1:
        return None
    kept = [axis for axis in order if axis not in axes]
    return views.transpose(reductions.reduced(inner.operands[0], how=how, axes=axes), _ranks(kept))


def pass_reshape(graph: Rewriter, node: Node) -> Replacement:
    """It passes if the axes that it merges are neighbours in memory, as an image's rows and columns are."""
    if node.operator is not views.reshaped or not (inner := made_by(node.operands[0], views.transposed)):
        return None
    source, order, shape = inner.operands[0], _order_of(inner), node.attributes["shape"]
    moving = [axis for axis, extent in enumerate(source.shape) if extent != 1]
    places: dict[int, int] = {}
    for olds, news in views.reshape_groups(node.operands[0].shape, shape):
        run = [moving.index(order[axis]) for axis in olds]
        if not run or run != list(range(run[0], run[0] + len(run))):
            return None
        places |= dict.fromkeys(news, run[0])
    in_memory = sorted(range(len(shape)), key=lambda axis: places.get(axis, -1))
    return views.transpose(views.reshape(source, [shape[axis] for axis in in_memory]), _inverse(in_memory))


def _order_of(transpose: Node) -> tuple[int, ...]:
    return tuple(transpose.attributes["order"])


def _common_order(tensors: Sequence[Tensor]) -> tuple[int, ...] | None:
    orders = {_order_of(node) if (node := made_by(each, views.transposed)) else None for each in tensors}
    return orders.pop() if len(orders) == 1 else None


def _undone(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """What gives `tensor`, as it broadcasts, when it is transposed by `order`."""
    whole = views.reshape(tensor, (*[1] * (len(order) - tensor.ndim), *tensor.shape))
    undone: Tensor = views.transpose(whole, _inverse(order))
    return undone


def _inverse(order: Sequence[int]) -> list[int]:
    return [list(order).index(axis) for axis in range(len(order))]


def _ranks(axes: Sequence[int]) -> list[int]:
    return [sorted(axes).index(axis) for axis in axes]


LAYOUT_RULES = (
    join_transposes, join_reshapes, pass_elementwise, pass_keeping_axes, pass_slice, pass_reduction, pass_reshape,
)  # fmt: skip
