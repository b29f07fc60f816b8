"""From an importer to a graph that is ready to be cut into tasks."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from loopwright.models.graph import Builder, Graph, Tensor
from loopwright.models.passes.epilogues import EPILOGUE_RULES
from loopwright.models.passes.layout import LAYOUT_RULES
from loopwright.models.passes.rewriting import Rewriter
from loopwright.models.passes.storing import store_before_merging, store_outputs
from loopwright.models.sizes import Assumptions, Learned, equating

#: Makes a model's inputs and operators with the builder, and gives its outputs by name. It may be run several times.
Importer = Callable[[Builder], Mapping[str, Tensor]]
PASSES = ((*LAYOUT_RULES, *EPILOGUE_RULES), (store_before_merging,))


def read_graph(importer: Importer, fixed: Mapping[str, int]) -> Graph:
    """The graph with these sizes `fixed`, after every pass."""
    sizes = Assumptions(fixed)
    with equating(sizes.equate):
        while True:
            try:
                builder = Builder(sizes)
                graph = builder.finish(importer(builder))
                for rules in PASSES:
                    graph = Rewriter(sizes, rules).rebuild(graph)
                return store_outputs(graph)
            except Learned:
                continue
