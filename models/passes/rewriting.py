"""Building a graph again, with rules that may replace each node by something better."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from loopwright.ir.builders.values import as_items
from loopwright.models.graph import Builder, Graph, Node, Tensor
from loopwright.models.operators.declare import AnyTensor, Kind, Operator
from loopwright.models.sizes import Assumptions

#: The tensor that stands for a node's result, or None.
Replacement = AnyTensor
#: It sees a node whose results do not exist yet. The nodes that it makes meet the rules too.
Rule = Callable[["Rewriter", Node], Replacement]


class Rewriter(Builder):
    def __init__(self, sizes: Assumptions, rules: Sequence[Rule]) -> None:
        super().__init__(sizes)
        self._rules = rules
        self._shared: set[Tensor] = set()

    def apply(self, operator: Operator, operands: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        node = Node(operator, tuple(x if isinstance(x, Tensor) else self.constant(x) for x in operands), attributes)
        for rule in self._rules:
            if (result := rule(self, node)) is not None:
                return result
        return super().apply(operator, node.operands, attributes)

    def is_shared(self, tensor: Tensor) -> bool:
        """Whether several nodes read it, so that to compute it in another way for one of them would repeat work."""
        return tensor in self._shared

    def rebuild(self, graph: Graph) -> Graph:
        nodes, readers = graph.nodes, dict.fromkeys(graph.outputs.values(), 1)
        for operand in (operand for node in nodes for operand in node.operands):
            readers[operand] = readers.get(operand, 0) + 1
        new = {each: self.input(each.name, each.shape, each.dtype) for each in graph.inputs}

        def find(old: Tensor) -> Tensor:
            if old not in new:
                new[old] = self.constant(old.data, old.dtype, old.name)
            return new[old]

        for node in nodes:
            results = as_items(self.apply(node.operator, list(map(find, node.operands)), node.attributes))
            for old, result in zip(node.results, results, strict=True):
                new[old], result.name = result, result.name or old.name
                if readers.get(old, 0) > 1:
                    self._share(result)
        return self.finish({name: find(old) for name, old in graph.outputs.items()})

    def _share(self, tensor: Tensor) -> None:
        self._shared.add(tensor)
        if tensor.node is not None and tensor.node.operator.kind is Kind.VIEW:
            self._share(tensor.node.operands[0])


def made_by(tensor: Tensor, *operators: Operator) -> Node | None:
    return tensor.node if tensor.node is not None and tensor.node.operator in operators else None
