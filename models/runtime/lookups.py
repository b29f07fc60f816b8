"""The inputs that index a table, such as tokens: what to say when one is out of range, and what to try them with."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from loopwright.models.graph import Graph, Tensor
from loopwright.models.operators.copies import checked, taken
from loopwright.models.operators.elementwise import convert
from loopwright.models.operators.views import expanded, reshaped, transposed
from loopwright.models.passes.rewriting import made_by


@attrs.frozen
class Lookup:
    """Every element of the input `source` must be at least `low`, and below `rows`."""

    source: str
    table: str
    low: int
    rows: int


def find_lookups(graph: Graph) -> Iterator[Lookup]:
    for node in (node for node in graph.nodes if node.operator is taken):
        table, indices = node.operands[0], _beneath_views(node.operands[1])
        if indices in graph.inputs and isinstance(rows := table.shape[node.attributes["axis"]], int):
            yield Lookup(indices.name, _beneath_views(table).name or "a table", -rows * node.attributes["wraps"], rows)


def _beneath_views(tensor: Tensor) -> Tensor:
    node = made_by(tensor, reshaped, transposed, expanded, convert, checked)
    return _beneath_views(node.operands[0]) if node else tensor


def find_bad_index(lookups: Sequence[Lookup], inputs: Mapping[str, Any]) -> str | None:
    for each in lookups:
        indices = inputs[each.source]
        if len(places := np.argwhere((indices < each.low) | (indices >= each.rows))):
            place = tuple(places[0].tolist())
            return (
                f"{each.source}{list(place)} is {indices[place]}, which is out of range for {each.table}: "
                f"it has {each.rows} entries"
            )
    return None
