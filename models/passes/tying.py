"""A table that is also a product's matrix, as a decoder's embedding is, is kept once. The product reads it unpacked."""

from __future__ import annotations

import itertools

import numpy as np

from loopwright.backends.runtime.signature import Array
from loopwright.models.graph import Graph, Node, Tensor
from loopwright.models.operators.copies import taken
from loopwright.models.operators.products import matrix_product
from loopwright.models.operators.views import transpose
from loopwright.models.passes.rewriting import Replacement, Rewriter
from loopwright.models.sizes import Assumptions, count

#: A smaller table is worth a packed copy.
_LEAST_BYTES = 2**22


def tie_weights(graph: Graph, sizes: Assumptions) -> Graph:
    """Equal values count, since some exporters write such a table twice.

    A product with a symbolic number of rows keeps its packed copy: without, no one plan serves few rows and many.
    """
    nodes, rewriter = graph.nodes, Rewriter(sizes, [lambda _, node: read_shared(node)])
    tables = [node.operands[0] for node in nodes if node.operator is taken]
    products = [node.operands for node in nodes if node.operator is matrix_product]
    matrices = [matrix for rows, matrix in products if isinstance(count(rows.shape), int)]
    shared: dict[tuple[object, int], Tensor] = {}
    for table, matrix in itertools.product(tables, matrices):
        if table.data is not None and matrix.data is not None and _is_turned(table.data, matrix.data):
            kept = Tensor(rewriter, table.shape, table.dtype, table.name, table.data)
            shared[matrix_product, id(matrix.data)] = shared.setdefault((taken, id(table.data)), kept)

    def read_shared(node: Node) -> Replacement:
        operands, place = list(node.operands), int(node.operator is matrix_product)
        kept = shared.get((node.operator, id(operands[place].data))) if operands[place].is_constant else None
        if kept is None:
            return None
        operands[place] = transpose(kept, (1, 0)) if place else kept
        return node.operator(*operands, **node.attributes)

    return rewriter.rebuild(graph) if shared else graph


def _is_turned(table: Array, matrix: Array) -> bool:
    if table.ndim != 2 or table.nbytes < _LEAST_BYTES or (table.shape, table.dtype) != (matrix.T.shape, matrix.dtype):
        return False
    if table.__array_interface__ == matrix.T.__array_interface__:
        return True
    bits = f"uint{8 * table.itemsize}"
    return all(np.array_equal(table[:rows].view(bits), matrix.T[:rows].view(bits)) for rows in (1, None))
