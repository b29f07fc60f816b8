"""Programs from NumPy's einsum notation."""

from __future__ import annotations

import functools
import operator
import re
import string
from collections.abc import Sequence
from typing import Any

from loopwright.ir.builders import te
from loopwright.ir.builders.accumulation import compute_as, sum_of_products, widened, widened_once
from loopwright.ir.builders.sizes import Size, resolve_sizes
from loopwright.ir.builders.values import Value, unwrap
from loopwright.ir.dtypes import computed_in
from loopwright.ir.errors import ArgumentError
from loopwright.ir.stmt import PrimFunc

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


def einsum(spec: str, *shapes: Sequence[Size], dtype: Any = "float32") -> PrimFunc:
    """The program of `np.einsum(spec, ...)` on operands of these shapes, as in `einsum("ik,kj->ij", (8, 4), (4, 6))`.

    The parameters are A, B, ... and the result. The block is "out". Its loops are the result's labels, and then
    the summed ones by first appearance. The axes under "..." are e0, e1, ...
    """
    if not isinstance(spec, str) or not all(isinstance(shape, tuple | list) for shape in shapes):
        raise ArgumentError('einsum takes a string and shapes, as in einsum("ik,kj->ij", (8, 4), (4, 6))')
    inputs, arrow, output = spec.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(shapes) or len(terms) > len(string.ascii_uppercase):
        raise ArgumentError(f"{spec!r} has {len(terms)} operands (the limit is 26), and {len(shapes)} shapes are given")
    flat = iter(resolve_sizes(*(size for shape in shapes for size in shape)))
    sizes = [[next(flat) for _ in shape] for shape in shapes]
    covered = [len(shape) - len(term) + 3 for term, shape in zip(terms, shapes, strict=True) if "..." in term]
    batch = [f"e{position}" for position in range(max(covered, default=0))]
    labels = [_labels(term, batch, len(shape)) for term, shape in zip(terms, shapes, strict=True)]
    extents = _extents(labels, sizes)
    kept = (
        _labels(output, batch)
        if arrow
        else batch + sorted(c for c in extents if inputs.count(c) == 1 and c not in batch)
    )
    if len(set(kept)) != len(kept) or not set(batch) <= set(kept) <= set(extents):
        raise ArgumentError(f"the result of {spec!r} must have distinct labels of its operands, and any '...'")
    operands = [te.placeholder(shape, dtype, name) for shape, name in zip(sizes, string.ascii_uppercase, strict=False)]
    summed = {label: te.reduce_axis((0, extent), label) for label, extent in extents.items() if label not in kept}
    is_reused = [bool(summed) and len(set(term)) < len(extents) for term in labels]
    sources = [widened_once(each) if reused else each for each, reused in zip(operands, is_reused, strict=True)]

    def element(*indices: Value) -> Any:
        at = {**dict(zip(kept, indices, strict=True)), **summed}
        factors = [
            tensor(*(at[label] if _same(size, extents[label]) else 0 for label, size in zip(term, shape, strict=True)))
            for tensor, term, shape in zip(sources, labels, sizes, strict=True)
        ]
        if summed:
            return sum_of_products(factors, list(summed.values()), computed_in(factors[0].dtype))
        return functools.reduce(operator.mul, map(widened, factors)).astype(dtype)

    result = compute_as(operands[0].dtype, [extents[label] for label in kept], element, "out", axis_names=kept)
    return te.create_prim_func([*operands, result])


def _labels(term: str, batch: list[str], rank: int | None = None) -> list[str]:
    if (match := _TERM.fullmatch(term)) is None:
        raise ArgumentError(f"{term!r} is not an einsum term, which has letters and at most one '...'")
    count = 0 if not match[2] else len(batch) if rank is None else max(rank - len(match[1] + match[3]), 0)
    labels = [*match[1], *batch[len(batch) - count :], *match[3]]
    if rank is not None and len(labels) != rank:
        raise ArgumentError(f"the term {term!r} does not fit an operand of rank {rank}")
    return labels


def _same(a: Any, b: Any) -> bool:
    return bool(unwrap(a) == unwrap(b))


def _extents(labels: list[list[str]], sizes: list[list[Any]]) -> dict[str, Any]:
    """Each label's extent, by first appearance. Between operands, an axis of size 1 is broadcast."""
    extents: dict[str, Any] = {}
    for term, shape in zip(labels, sizes, strict=True):
        for label, size in zip(term, shape, strict=True):
            known = extents.setdefault(label, size)
            if not _same(size, shape[term.index(label)]) or not (
                _same(known, size) or _same(known, 1) or _same(size, 1)
            ):
                raise ArgumentError(f"the label {label} has the size {known} in one place and {size} in another")
            if _same(known, 1):
                extents[label] = size
    return extents
