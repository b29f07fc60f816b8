"""The extents of a model's tensors, which are ints or arithmetic on symbolic sizes, and what is assumed of them.

A file names its sizes loosely: a mask of "total" columns is added to scores of "past" + "new" columns. So where an
operator needs two extents to be equal, `Assumptions` learns what makes them so, and the model is read again with that.
What cannot be solved for a size becomes a condition that each call checks.
"""

from __future__ import annotations

import contextlib
import math
import numbers
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

from loopwright.ir.arith.index import (
    Index,
    constant,
    extreme,
    extremes_in,
    factors_of,
    of_atom,
    product,
    to_index,
)
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.builders.values import Value, combine
from loopwright.ir.expr import Var
from loopwright.models.errors import ModelError

Extent: TypeAlias = "int | Size"
Shape: TypeAlias = "tuple[Extent, ...]"
LARGEST_SIZE = 2**31 - 1


def _arithmetic(name: str, apply: Callable[[Index, Index], Index]) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if isinstance(other, Size | numbers.Integral):
            return as_extent(apply(self.index, index_of(other)))
        return getattr(Value, name)(self, other)

    return method


class Size(Value):
    """A symbolic extent. Arithmetic with ints and other sizes gives a size, and `==` says whether two are the same."""

    def __init__(self, index: Index) -> None:
        super().__init__(index.tree())
        self.index = index

    __add__ = _arithmetic("__add__", lambda a, b: a + b)
    __radd__ = _arithmetic("__radd__", lambda a, b: b + a)
    __sub__ = _arithmetic("__sub__", lambda a, b: a - b)
    __rsub__ = _arithmetic("__rsub__", lambda a, b: b - a)
    __mul__ = _arithmetic("__mul__", lambda a, b: a * b)
    __rmul__ = _arithmetic("__rmul__", lambda a, b: b * a)
    __floordiv__ = _arithmetic("__floordiv__", lambda a, b: _quotient(a, b))
    __rfloordiv__ = _arithmetic("__rfloordiv__", lambda a, b: b // a)
    __mod__ = _arithmetic("__mod__", lambda a, b: a % b)

    def __neg__(self) -> Size:
        return Size(-self.index)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Value) and not isinstance(other, Size):
            return combine("==", self, other)
        return isinstance(other, Size) and self.index == other.index

    def __ne__(self, other: object) -> Any:
        return ~equal if isinstance(equal := self == other, Value) else not equal

    def __hash__(self) -> int:
        return hash(self.index)


def index_of(extent: Any) -> Index:
    if isinstance(extent, Size):
        return extent.index
    return to_index(extent.expr) if isinstance(extent, Value) else constant(int(extent))


def as_extent(size: Any) -> Extent:
    """An `Index`, a `te` value of sizes or any integer, as an int or a `Size`."""
    index = size if isinstance(size, Index) else index_of(size)
    return index.constant if index.is_constant else Size(index)


def shape_of(tensor: Any) -> Shape:
    """The shape of a `te` tensor or a graph's value, in extents that can be compared."""
    return tuple(each if isinstance(each, int | Size) else as_extent(each) for each in tensor.shape)


def count(shape: Sequence[Extent]) -> Extent:
    total: Extent = math.prod(shape)
    return total


def evaluate(extent: Extent, sizes: Mapping[str, int]) -> int:
    """The extent for these values of the sizes, by name."""
    return index_of(extent).map_leaves(lambda var: constant(sizes[var.name])).constant


def variables_in(*extents: Extent) -> list[Var]:
    found = (leaf for extent in extents if isinstance(extent, Size) for leaf in extent.index.leaves)
    return [leaf for leaf in dict.fromkeys(found) if isinstance(leaf, Var)]


def is_nonnegative(extent: Extent, facts: Sequence[Index] = ()) -> bool:
    """Whether that is proved, given that no size is negative and neither is any of `facts`."""
    if isinstance(extent, int):
        return extent >= 0
    return ranges_for(extent, facts=facts).is_nonnegative(extent.index)


def ranges_for(*extents: Extent, facts: Sequence[Index] = ()) -> Ranges:
    sizes = variables_in(*extents, *map(as_extent, facts))
    return Ranges(dict.fromkeys(sizes, (constant(0), constant(LARGEST_SIZE))), tuple(facts))


def _quotient(total: Index, divisor: Index) -> Index:
    """Sizes that are factors of every term cancel, as they do where a reshape infers an extent."""
    if len(divisor.terms) != 1 or divisor.constant or total.constant:
        return total // divisor
    ((shared, scale),), result = divisor.terms.items(), constant(0)
    for atom, multiple in total.terms.items():
        left = list(factors_of(atom))
        for factor in factors_of(shared):
            if factor not in left:
                return total // divisor
            left.remove(factor)
        result += product(map(of_atom, left)) * multiple
    return result // scale


def _refuse(first: Extent, second: Extent) -> None:
    raise ModelError(f"the extents {first} and {second} must be equal")


_EQUATE: ContextVar[Callable[[Extent, Extent], None]] = ContextVar("equate", default=_refuse)


def same(first: Extent, second: Extent) -> Extent:
    """The extent that two axes must share."""
    if first != second:
        (_refuse if isinstance(first - second, int) else _EQUATE.get())(first, second)
    return second if isinstance(second, int) else first


@contextlib.contextmanager
def equating(equate: Callable[[Extent, Extent], None]) -> Iterator[None]:
    """Inside, `equate` hears of symbolic extents that differ but must be equal. They pass if it returns."""
    token = _EQUATE.set(equate)
    try:
        yield
    finally:
        _EQUATE.reset(token)


class Learned(Exception):
    """`Assumptions` have changed in a way that makes the extents so far out of date."""


class Assumptions:
    """The symbolic sizes of one model. `facts` are not negative in any call that the model accepts."""

    def __init__(self, fixed: Mapping[str, int]) -> None:
        self.facts: list[Index] = []
        self._fixed = fixed
        self._variables: dict[str, Var] = {}
        self._solved: dict[Var, Index] = {}

    def size(self, label: str) -> Extent:
        """The size that the model's file calls `label`. Its own name is an identifier made from that."""
        if label not in self._variables:
            name, taken = re.sub(r"\W+", "_", label, flags=re.ASCII).strip("_"), self.names
            name = name if name[:1].isalpha() and not re.match(r"[wxy]\d", name) else f"size_{name}"
            while name in taken:
                name += "_"
            self._variables[label] = Var(name, "int32")
        var = self._variables[label]
        if (value := self._fixed.get(var.name, self._fixed.get(label))) is not None:
            return value
        return as_extent(self._solved.get(var, of_atom(var)))

    @property
    def names(self) -> list[str]:
        return [var.name for var in self._variables.values()]

    def is_nonnegative(self, extent: Extent) -> bool:
        return is_nonnegative(extent, self.facts)

    def require(self, room: Extent, complaint: str) -> None:
        """Accept no call in which `room` is negative. If it always is, raise the `complaint`."""
        if not self.is_nonnegative(room):
            if isinstance(room, int):
                raise ModelError(complaint)
            self.facts += [room.index] * (room.index not in self.facts)

    def minimum(self, first: Extent, second: Extent) -> Extent:
        if self.is_nonnegative(second - first):
            return first
        if self.is_nonnegative(first - second):
            return second
        return as_extent(extreme("min", index_of(first), index_of(second)))

    def maximum(self, first: Extent, second: Extent) -> Extent:
        if (least := self.minimum(first, second)) in (first, second):
            return second if least == first else first
        return as_extent(extreme("max", index_of(first), index_of(second)))

    def equate(self, first: Extent, second: Extent) -> None:
        """Make the two equal: by a clamp that does not bite, by solving for a size, or else by a check in each call."""
        gap = index_of(first - second)
        if gap in self.facts and -gap in self.facts:
            return
        if (fact := _find_idle_clamp(gap)) is not None and fact not in self.facts:
            self.facts.append(fact)
            raise Learned
        for var in reversed(self._variables.values()):
            scale, rest = gap.terms.get(var, 0), gap.without(var)
            if abs(scale) == 1 and var not in rest.variables and is_nonnegative(as_extent(rest * -scale)):
                value = {var: rest * -scale}
                self._solved = {each: old.substitute(value) for each, old in self._solved.items()} | value
                facts = [fact.substitute(value) for fact in self.facts]
                if any(fact.is_constant and fact.constant < 0 for fact in facts):
                    _refuse(first, second)
                self.facts = [fact for fact in facts if not fact.is_constant]
                raise Learned
        self.facts += [gap, -gap]


def _find_idle_clamp(gap: Index) -> Index | None:
    """The fact that decides a minimum or maximum so that `gap` vanishes, as when a table is sliced to a length."""
    for clamp in extremes_in(gap):
        for taken, other in ((clamp.a, clamp.b), (clamp.b, clamp.a)):
            fact = other - taken if clamp.op == "min" else taken - other
            if ranges_for(as_extent(gap), facts=[fact]).simplify(gap) == 0:
                return fact
    return None
