"""From an importer to a graph that is ready to be cut into tasks."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import attrs

from loopwright.models.graph import Builder, Graph, Tensor
from loopwright.models.passes.convolutions import use_winograd
from loopwright.models.passes.epilogues import EPILOGUE_RULES
from loopwright.models.passes.indices import check_indices
from loopwright.models.passes.layout import LAYOUT_RULES
from loopwright.models.passes.narrowing import narrow_weights
from loopwright.models.passes.quantized import QUANTIZED_RULES
from loopwright.models.passes.rewriting import Rewriter
from loopwright.models.passes.storing import store_before_merging, store_outputs
from loopwright.models.passes.tying import tie_weights
from loopwright.models.sizes import Assumptions, Learned, equating

#: Makes a model's inputs and operators with the builder, and gives its outputs by name. It may be run several times.
Importer = Callable[[Builder], Mapping[str, Tensor]]
PASSES = ((*QUANTIZED_RULES, *LAYOUT_RULES, *EPILOGUE_RULES),)


@attrs.frozen
class Options:
    """What the user has asked of a model: the sizes that are `fixed`, and the rewrites that change its rounding."""

    fixed: Mapping[str, int] = attrs.field(factory=dict)
    allows_winograd: bool = True
    narrows_weights: bool = False


def read_graph(importer: Importer, options: Options) -> Graph:
    """The graph after every pass."""
    sizes, last = Assumptions(options.fixed), [store_before_merging, check_indices]
    last += [narrow_weights] if options.narrows_weights else [use_winograd] if options.allows_winograd else []
    with equating(sizes.equate):
        while True:
            try:
                builder = Builder(sizes)
                graph = builder.finish(importer(builder))
                for rules in (*PASSES, last):
                    graph = Rewriter(sizes, rules).rebuild(graph)
                return store_outputs(tie_weights(graph, sizes))
            except Learned:
                continue
