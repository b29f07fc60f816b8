"""From an importer to a graph that is ready to be cut into tasks."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from loopwright.models.graph import Builder, Graph, Tensor
from loopwright.models.passes.convolutions import use_winograd
from loopwright.models.passes.epilogues import EPILOGUE_RULES
from loopwright.models.passes.layout import LAYOUT_RULES
from loopwright.models.passes.rewriting import Rewriter
from loopwright.models.passes.storing import store_before_merging, store_outputs
from loopwright.models.sizes import Assumptions, Learned, equating

#: Makes a model's inputs and operators with the builder, and gives its outputs by name. It may be run several times.
Importer = Callable[[Builder], Mapping[str, Tensor]]
PASSES = ((*LAYOUT_RULES, *EPILOGUE_RULES),)


def read_graph(importer: Importer, fixed: Mapping[str, int], allows_winograd: bool) -> Graph:
    """The graph with these sizes `fixed`, after every pass."""
    sizes, last = Assumptions(fixed), (store_before_merging, *[use_winograd] * allows_winograd)
    with equating(sizes.equate):
        while True:
            try:
                builder = Builder(sizes)
                graph = builder.finish(importer(builder))
                for rules in (*PASSES, last):
                    graph = Rewriter(sizes, rules).rebuild(graph)
                return store_outputs(graph)
            except Learned:
                continue
