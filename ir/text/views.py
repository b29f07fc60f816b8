"""Other names for a buffer's elements. None is left after parsing: each access goes to the buffer itself."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs

from loopwright.ir import operators
from loopwright.ir.errors import ParseError
from loopwright.ir.expr import ONE, ZERO, Buffer, Expr, Load, find_constant
from loopwright.ir.operators import binary
from loopwright.ir.stmt import Region
from loopwright.ir.text.spans import as_bound

Span = tuple[Expr, Expr]


@attrs.frozen(eq=False)
class Window:
    """The box of `source` from `starts` on. Where its rank is lower, it lacks the first axes."""

    name: str
    shape: tuple[Expr, ...]
    dtype: str
    source: Array
    starts: tuple[Expr, ...]


@attrs.frozen(eq=False)
class Alias:
    """The elements of a compact `source` in another shape, from its element number `offset` on."""

    name: str
    shape: tuple[Expr, ...]
    dtype: str
    source: Buffer
    offset: Expr
    strides: tuple[Expr, ...]


Array = Buffer | Window | Alias


@attrs.frozen
class Pointer:
    """An address. Only that of a whole `buffer` has a use, which is to declare an alias."""

    buffer: Buffer | None = None


def owner_of(array: Array) -> Buffer:
    while not isinstance(array, Buffer):
        array = array.source
    return array


def compact_strides(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    strides: list[Expr] = [ONE]
    for extent in reversed(shape[1:]):
        strides.append(_product(strides[-1], extent))
    return tuple(reversed(strides))[: len(shape)]


def check_rank(array: Array, count: int) -> None:
    if count != len(array.shape):
        raise ParseError(f"{array.name} has rank {len(array.shape)}, but is given {count} indices")


def element(array: Array, indices: Sequence[Expr]) -> Load:
    check_rank(array, len(indices))
    while isinstance(array, Window):
        padded = (*(ZERO,) * (len(array.starts) - len(indices)), *indices)
        indices = tuple(map(_sum, array.starts, padded))
        array = array.source
    if isinstance(array, Alias):
        position = functools.reduce(_sum, map(_product, indices, array.strides), array.offset)
        array = array.source
        strides = compact_strides(array.shape)
        indices = [position if find_constant(stride) == 1 else binary("//", position, stride) for stride in strides]
        # The first index does not wrap, so that an access past the end is still seen.
        indices[1:] = [binary("%", index, size) for index, size in zip(indices[1:], array.shape[1:], strict=True)]
    return operators.load(array, tuple(indices))


def region(array: Array, spans: Sequence[Span]) -> Region:
    """A box of the buffer behind `array` that holds these `spans` of it."""
    while isinstance(array, Window):
        padded = (*((ZERO, ONE),) * (len(array.starts) - len(spans)), *spans)
        spans = [(_sum(first, start), extent) for first, (start, extent) in zip(array.starts, padded, strict=True)]
        array = array.source
    if isinstance(array, Alias):
        return Region(array.source, tuple((ZERO, extent) for extent in array.source.shape))
    return Region(array, tuple(spans))


def _sum(a: Expr, b: Expr) -> Expr:
    first, second = find_constant(a), find_constant(b)
    if first is not None and second is not None:
        return operators.as_expr(first + second)
    return b if first == 0 else a if second == 0 else binary("+", as_bound(a), as_bound(b))


def _product(a: Expr, b: Expr) -> Expr:
    first, second = find_constant(a), find_constant(b)
    if first is not None and second is not None:
        return operators.as_expr(first * second)
    return b if first == 1 else a if second == 1 else binary("*", as_bound(a), as_bound(b))
