"""Cutting a traced graph into parts that run in loopwright and parts that run in PyTorch, in turns.

A view that PyTorch or the caller reads is made by PyTorch. So all that leaves loopwright is a new dense tensor, and
results share memory exactly where they would in PyTorch.
"""

from __future__ import annotations

import operator
from collections.abc import Collection

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.split_module import split_module

from loopwright.models.torch.translating import is_scalar_arithmetic


def partition(module: GraphModule, refused: Collection[Node]) -> tuple[GraphModule, list[Node]]:
    """A module that calls one submodule for each part, and the calls of those without `refused` nodes."""
    graph = module.graph
    foreign = {node for node in graph.nodes if node.op == "output" or _whole(node) in refused}
    foreign |= _copy_views(graph, foreign)
    for node in reversed(list(graph.nodes)):
        if node.op == "call_function" and not node.users and node not in foreign and not node.is_impure():
            graph.erase_node(node)
    turns = _count_turns(graph, foreign)
    last, output = max(turns.values(), default=0), graph.output_node()

    def place(node: Node) -> int:
        return last - turns[_whole(node)]

    for node in sorted((node for node in graph.nodes if node.op == "call_function"), key=place):
        output.prepend(node)  # The parts are called in the order of their first nodes.
    parts = split_module(module, module, place, keep_original_order=True)
    ours = {f"submod_{last - turn}" for turn in turns.values() if turn % 2}
    return parts, [node for node in parts.graph.nodes if node.op == "call_module" and node.target in ours]


def _whole(node: Node) -> Node:
    """The node with several results that this is one of, or else itself."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def _computes_nothing(node: Node) -> bool:
    target = _whole(node).target
    is_view = isinstance(target, torch._ops.OpOverload) and target.is_view
    return node.op == "call_function" and (is_view or is_scalar_arithmetic(node))


def _copy_views(graph: Graph, foreign: Collection[Node]) -> set[Node]:
    """Give the `foreign` nodes views and sizes of their own, so that our nodes can go on using the others."""
    copies: dict[Node, Node] = {}

    def own(node: Node) -> Node:
        if node in foreign or not _computes_nothing(node):
            return node
        if node not in copies:
            operands = {each: own(each) for each in node.all_input_nodes}
            with graph.inserting_before(node):
                copies[node] = graph.node_copy(node, operands.__getitem__)
        return copies[node]

    for node in [node for node in graph.nodes if node in foreign]:
        for operand in node.all_input_nodes:
            node.replace_input_with(operand, own(operand))
    return set(copies.values())


def _count_turns(graph: Graph, foreign: Collection[Node]) -> dict[Node, int]:
    """For each node, how many parts come after its own. PyTorch has the even turns.

    A node runs as late as it can, so what is worked out from weights alone stays with its reader, and is folded there.
    """
    turns: dict[Node, int] = {}
    impure = 0  # Such nodes as draw random numbers keep their order.
    for node in reversed(list(graph.nodes)):
        if node.op == "placeholder":
            continue
        turn = max((turns[user] for user in node.users), default=0)
        if is_ordered := node in foreign and node.is_impure():
            turn = max(turn, impure)
        turns[node] = turn + (turn % 2 == (node in foreign))
        impure = turns[node] if is_ordered else impure
    return turns
