"""An index that is out of range must fail the call.

Compiled code checks a subscript against the array that it loads from. That serves for a table that is a parameter.
Any other may be inlined into its reader, which would then check the index against something larger. An index along an
axis that is only a broadcast is never read, and so not checked.
"""

from __future__ import annotations

import numpy as np

from loopwright.models.graph import Node, Tensor
from loopwright.models.operators.copies import checked, taken, taken_along
from loopwright.models.operators.elementwise import convert
from loopwright.models.operators.indexing import gather_points
from loopwright.models.operators.views import transposed
from loopwright.models.passes.rewriting import Replacement, Rewriter, made_by
from loopwright.models.passes.storing import find_storage
from loopwright.models.sizes import Extent


def check_indices(graph: Rewriter, node: Node) -> Replacement:
    if node.operator not in (taken, taken_along, gather_points):
        return None
    table, *indices = node.operands
    axes, wraps = list(enumerate(indices, node.attributes.get("axis", 0))), node.attributes.get("wraps", True)
    open_axes = [axis for axis, each in axes if not _is_inside(each, table.shape[axis], wraps)]
    if not open_axes or _is_parameter(table):
        return None
    zeros = graph.constant(np.zeros(2, "int64"), name=table.name or "a tensor")
    safe = [checked(x, zeros, extent=table.shape[axis], wraps=wraps) if axis in open_axes else x for axis, x in axes]
    return node.operator(table, *safe, **node.attributes)


def _is_inside(indices: Tensor, extent: Extent, wraps: bool) -> bool:
    if (data := indices.data) is None or data.dtype == object or not isinstance(extent, int):
        return made_by(indices, checked) is not None
    return bool(((data >= -extent * wraps) & (data < extent)).all())


def _is_parameter(table: Tensor) -> bool:
    if node := made_by(table, transposed, convert):
        return _is_parameter(node.operands[0])
    storage = find_storage(table)
    return storage is not None and storage.node is None and (storage.data is None or storage.data.dtype != object)
