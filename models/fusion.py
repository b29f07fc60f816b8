"""Cutting a graph into groups, each of which becomes one program.

A product starts a group, and any other node joins the latest group that it reads from. So a group is a product with
all that follows it up to the next. The second product of attention stays with the first. Which stages of a group share
loops is then for the scheduler to price.
"""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from loopwright.models.graph import Graph, Node, Tensor
from loopwright.models.operators.declare import Kind
from loopwright.models.operators.products import matrix_product
from loopwright.models.operators.reductions import reduced
from loopwright.models.operators.views import reshaped
from loopwright.models.passes.storing import find_storage, is_view, merges_axes

#: Scheduling a program takes time, and smaller ones are more often equal.
_MOST_NODES = 48


@attrs.define(eq=False)
class Group:
    """`nodes` are in order, without views. `results` are what later groups or the caller read."""

    number: int
    nodes: list[Node] = attrs.field(factory=list)
    results: list[Tensor] = attrs.field(factory=list)


def fuse(graph: Graph) -> list[Group]:
    """The groups in an order in which they can run."""
    groups: list[Group] = []
    homes: dict[Tensor, Group] = {}
    needed = {find_storage(tensor) for tensor in graph.outputs.values()}
    for node in _by_depth(graph):
        reads = [(source, merges) for each in node.operands for source, merges in _sources(each) if source in homes]
        group = max((homes[source] for source, _ in reads), key=lambda group: group.number, default=None)
        if group is None or any(homes[x] is group and merges for x, merges in reads) or not _joins(node, group, homes):
            groups.append(group := Group(len(groups)))
        group.nodes.append(node)
        homes |= dict.fromkeys(node.results, group)
        needed.update(source for source, _ in reads if homes[source] is not group)
    for tensor, group in homes.items():
        if tensor in needed:
            group.results.append(tensor)
    return groups


def _by_depth(graph: Graph) -> list[Node]:
    """The nodes that are no views, in order of the products before them. A mask then comes before its attention."""
    depths: dict[Node | None, int] = {None: 0}
    for node in (nodes := graph.nodes):
        depths[node] = max(depths[each.node] for each in node.operands) + (node.operator.kind is Kind.PRODUCT)
    return sorted((node for node in nodes if not is_view(node.results[0])), key=depths.__getitem__)


def _sources(tensor: Tensor, merges: bool = False) -> Iterator[tuple[Tensor, bool]]:
    """The tensors with memory that lie under its views, each with whether a reshape on the way merges axes."""
    if tensor.is_constant:
        return
    if (node := tensor.node) is None or not is_view(tensor):
        yield tensor, merges
        return
    for operand in node.operands:
        yield from _sources(operand, merges or (node.operator is reshaped and merges_axes(node)))


def _joins(node: Node, group: Group, homes: dict[Tensor, Group]) -> bool:
    if len(group.nodes) >= _MOST_NODES:
        return False
    if node.operator.kind is not Kind.PRODUCT:
        return True
    products = [each for each in group.nodes if each.operator.kind is Kind.PRODUCT]
    if len(products) != 1 or not all(map(_multiplies_activations, (*products, node))):
        return False
    weights, values = ({homes.get(source) for source, _ in _sources(each)} for each in node.operands)
    return weights == {group} and group not in values and any(each.operator is reduced for each in group.nodes)


def _multiplies_activations(node: Node) -> bool:
    return node.operator is matrix_product and not any(each.is_constant for each in node.operands)
