"""Einstein summation, as a chain of matrix products from left to right."""

from __future__ import annotations

import re
from collections.abc import Sequence

from loopwright.models.errors import ModelError
from loopwright.models.operators import elementwise as each
from loopwright.models.operators.declare import AnyTensor
from loopwright.models.operators.indexing import diagonal
from loopwright.models.operators.products import matmul
from loopwright.models.operators.reductions import reduce
from loopwright.models.operators.views import expand, reshape, transpose
from loopwright.models.sizes import count, shape_of

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
#: A tensor, and a label for each of its axes. Those under "..." are numbered from the last.
_Labelled = tuple[AnyTensor, list[str]]


def einsum(equation: str, *operands: AnyTensor) -> AnyTensor:
    """As `np.einsum`."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if len(terms := inputs.split(",")) != len(operands):
        raise ModelError(f"the equation {equation!r} does not have {len(operands)} operands")
    pending = [(each.widen(x), _labels(term, x.ndim)) for term, x in zip(terms, operands, strict=True)]
    present = [label for _, labels in pending for label in labels]
    batch = {label for label in present if label.isdigit()}
    if not arrow:
        output = "..." + "".join(sorted(x for x in present if x not in batch and present.count(x) == 1))
    kept = _labels(output, len(output.replace("...", "")) + len(batch) * ("..." in output))
    if len(set(kept)) != len(kept) or not set(kept) <= set(present):
        raise ModelError(f"the result of {equation!r} must have distinct labels of its operands")
    result = pending.pop(0)
    while pending:
        other = pending.pop(0)
        result = _contract(result, other, [*kept, *(label for _, labels in pending for label in labels)])
    return each.cast(_arranged(_keeping(result, kept), kept), operands[0].dtype)


def _labels(term: str, rank: int) -> list[str]:
    match = _TERM.fullmatch(term)
    if match is None or (spare := rank - len(match[1] + match[3])) < 0 or (spare and not match[2]):
        raise ModelError(f"the term {term!r} does not fit a tensor of rank {rank}")
    return [*match[1], *map(str, reversed(range(spare))), *match[3]]


def _keeping(operand: _Labelled, needed: Sequence[str]) -> _Labelled:
    """Each label occurs once, and those that are not `needed` are summed over."""
    x, labels = operand[0], list(operand[1])
    for axis in reversed(range(len(labels))):
        if (first := labels.index(labels[axis])) != axis:
            x = diagonal(x, kept=first, dropped=axis)
            del labels[axis]
    summed = [axis for axis, label in enumerate(labels) if label not in needed]
    return reduce(x, "sum", summed), [label for label in labels if label in needed]


def _arranged(operand: _Labelled, order: Sequence[str]) -> AnyTensor:
    return transpose(operand[0], [operand[1].index(label) for label in order])


def _contract(first: _Labelled, second: _Labelled, needed: Sequence[str]) -> _Labelled:
    first, second = _keeping(first, [*needed, *second[1]]), _keeping(second, [*needed, *first[1]])
    shared = [label for label in first[1] if label in second[1]]
    batch, summed = [x for x in shared if x in needed], [x for x in shared if x not in needed]
    rows, columns = ([label for label in labels if label not in shared] for _, labels in (first, second))
    a, b = _arranged(first, [*batch, *rows, *summed]), _arranged(second, [*batch, *summed, *columns])
    start, left, right = len(batch), shape_of(a), shape_of(b)
    heights, widths = left[start : start + len(rows)], right[start + len(summed) :]
    depths = each.broadcast_shape(left[start + len(rows) :], right[start : start + len(summed)])
    a = reshape(expand(a, depths), (*left[:start], count(heights), count(depths)))
    b = reshape(expand(b, (*depths, *widths)), (*right[:start], count(depths), count(widths)))
    product = matmul(a, b) if summed else each.multiply(a, b)
    return reshape(product, (*shape_of(product)[:start], *heights, *widths)), [*batch, *rows, *columns]
