"""The one normal form of index arithmetic: a constant plus a sum of scale * atom, over the exact integers.

Everything here holds for all values of the variables. Rules that need their ranges are in `ranges`.
An index may hold data and data may hold indices, so the substitution of variables in both is here.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from loopwright.ir.arith.atoms import (
    Atom,
    Digit,
    Extreme,
    Opaque,
    Product,
    Quotient,
    Remainder,
    intern,
    interned,
    is_intricate,
    to_do_first,
)
from loopwright.ir.arith.digits import divide, join_digits, modulo, split_multiples
from loopwright.ir.arith.tree import build_tree
from loopwright.ir.dtypes import is_integer, wrap
from loopwright.ir.errors import LimitError
from loopwright.ir.expr import COMPARISONS, Binary, Cast, Const, Expr, Load, NormalForm, Var, integer, is_index
from loopwright.ir.graph import Recipe, fold
from loopwright.ir.limits import MAX_INDEX_FACTORS

__all__ = [
    "Atom", "Digit", "Extreme", "Index", "Opaque", "Product", "Quotient", "Remainder", "Substitution", "as_data",
    "combine", "constant", "extreme", "extremes_in", "factors_of", "find_normal_form", "is_exact_comparison",
    "is_index_comparison", "of_atom", "opaque", "parts", "product", "split_multiples", "to_index", "with_parts",
]  # fmt: skip

Spelling = tuple[Any, ...]
_ONLY_VARIABLES = frozenset([Var])


class Index(NormalForm):
    """`constant + sum(scale * atom for atom, scale in terms.items())`. No scale is 0. Never change one in place."""

    __slots__ = ("_hash", "_leaves", "_variables", "constant", "terms")
    dtype = "int64"

    def __init__(self, terms: dict[Atom, int], constant: int = 0) -> None:
        self.terms = terms
        self.constant = constant
        self._hash: int | None = None
        self._leaves: dict[Var | Opaque, None] | None = None
        self._variables: frozenset[Var] | None = None

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Index):
            return self.constant == other.constant and self.terms == other.terms
        return isinstance(other, int) and not self.terms and self.constant == other

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.constant, frozenset(self.terms.items())) if self.terms else self.constant)
        return self._hash

    def __repr__(self) -> str:
        return f"Index({self})"

    def __add__(self, other: Expr | int) -> Index:
        if isinstance(other, int):
            if not self.terms:
                return constant(self.constant + other)
            return Index(self.terms, self.constant + other) if other else self
        if not (other := to_index(other)).terms:
            return self + other.constant
        if not self.terms and len(other.terms) == 1:
            return other + self.constant
        return combine(((self, 1), (other, 1)))

    __radd__ = __add__

    def __sub__(self, other: Expr | int) -> Index:
        if isinstance(other, int):
            return self + -other
        return combine(((self, 1), (rest, -1))) if (rest := to_index(other)).terms else self + -rest.constant

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __neg__(self) -> Index:
        return self * -1

    def __mul__(self, other: Expr | int) -> Index:
        if isinstance(other, Expr):
            if (other := to_index(other)).terms:
                return _multiply(self, other) if self.terms else other * self.constant
            other = other.constant
        if other == 1:
            return self
        terms = {atom: scale * other for atom, scale in self.terms.items()} if other else {}
        return Index(terms, self.constant * other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Expr | int) -> Index:
        if isinstance(other, Expr):
            if (other := to_index(other)).terms:
                return of_atom(intern(Quotient, self, other)) if self != 0 else self
            other = other.constant
        if other <= 0:
            return divide(-self, -other) if other else Index({})
        return divide(self, other)

    def __mod__(self, other: Expr | int) -> Index:
        if isinstance(other, Expr):
            if (other := to_index(other)).terms:
                return of_atom(intern(Remainder, self, other)) if self != 0 else self
            other = other.constant
        if other <= 0:
            return -modulo(-self, -other) if other else Index({})
        return modulo(self, other)

    def ceildiv(self, other: Index | int) -> Index:
        return (self + other - 1) // other

    @property
    def is_constant(self) -> bool:
        return not self.terms

    @property
    def spelling(self) -> Spelling:
        """A key that tells the order of the terms too. That order can decide whether a proof is found."""
        return self.constant, *self.terms, *self.terms.values()

    @property
    def is_linear(self) -> bool:
        """Whether every atom is a variable."""
        return _ONLY_VARIABLES.issuperset(map(type, self.terms))

    @property
    def atom(self) -> Atom | None:
        """The atom, if this is exactly one atom."""
        if len(self.terms) == 1 and not self.constant:
            for atom, scale in self.terms.items():
                if scale == 1:
                    return atom
        return None

    @property
    def leaves(self) -> dict[Var | Opaque, None]:
        """The variables and data expressions that this is built from, as an ordered set."""
        if self._leaves is None and _ONLY_VARIABLES.issuperset(map(type, self.terms)):
            self._leaves = dict.fromkeys(self.terms)  # type: ignore[arg-type]
        elif self._leaves is None:
            leaves: dict[Var | Opaque, None] = {}
            for atom in self.terms:
                if isinstance(atom, (Var, Opaque)):
                    leaves[atom] = None
                else:
                    for part in parts(atom):
                        leaves.update(part.leaves)
            self._leaves = leaves
        return self._leaves

    @property
    def has_data(self) -> bool:
        return Opaque in map(type, self._leaves or self.leaves)

    @property
    def data(self) -> list[Expr]:
        """The data expressions among its leaves."""
        return [leaf.expr for leaf in self.leaves if type(leaf) is Opaque] if self.has_data else []

    @property
    def variables(self) -> frozenset[Var]:
        """Every variable in it, those inside data expressions too."""
        if self._variables is None:
            self._variables = _variables_in(self) if self.has_data else frozenset(self.leaves)  # type: ignore[arg-type]
        return self._variables

    @property
    def operands(self) -> tuple[Expr, ...]:
        return tuple([leaf if isinstance(leaf, Var) else leaf.expr for leaf in self.leaves])

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        new = {
            leaf: to_index(operand) if isinstance(leaf, Var) else opaque(operand)
            for leaf, operand in zip(self.leaves, operands, strict=True)
        }
        return self.map_leaves(new.get).compact()

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        """This with variables replaced, all at once."""
        if not self.has_data:
            return self.map_leaves(values.get)
        in_data = _recent_substitution(tuple(values.items())).in_data
        return self.map_leaves(lambda leaf: values.get(leaf) if type(leaf) is Var else opaque(in_data(leaf.expr)))

    def map_leaves(self, replace: Callable[[Any], Index | None]) -> Index:
        """This with each leaf replaced by what `replace` gives for it, or kept where that is None."""
        if _ONLY_VARIABLES.issuperset(map(type, self.terms)):
            return self.map_atoms(replace)
        done: dict[Atom, Index | None] = {}

        def map_atom(atom: Atom) -> Index | None:
            if isinstance(atom, (Var, Opaque)):
                return replace(atom)
            if atom not in done:
                for inner in to_do_first(atom, done):
                    map_atom(inner)
                old = parts(atom)
                new = tuple([part.map_atoms(map_atom) for part in old])
                done[atom] = None if new == old else with_parts(atom, new)
            return done[atom]

        return self.map_atoms(map_atom)

    def map_atoms(self, replace: Callable[[Atom], Index | None]) -> Index:
        """The same for the outermost atoms."""
        kept: dict[Atom, int] = {}
        changed = []
        for atom, scale in self.terms.items():
            if (new := replace(atom)) is None:
                kept[atom] = scale
            else:
                changed.append((new, scale))
        if not changed:
            return self
        if not kept and len(changed) == 1:
            return changed[0][0] * changed[0][1] + self.constant
        return combine([(Index(kept, self.constant), 1), *changed])

    def without(self, atom: Atom) -> Index:
        return Index({other: scale for other, scale in self.terms.items() if other is not atom}, self.constant)

    def compact(self) -> Expr:
        """This as a node of a program: a constant or a variable where it is one."""
        if not self.terms:
            return integer(self.constant)
        atom = self.atom
        return atom if isinstance(atom, Var) else atom.expr if isinstance(atom, Opaque) else self

    def tree(self, dtype: str | None = None) -> Expr:
        return build_tree(self, dtype)

    def recipe(self) -> Recipe:
        return from_terms, (self.constant, tuple(self.terms.values())), tuple(self.terms)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """Open a pickle of the first release, which held each atom by its fields."""
        Index.__init__(self, {interned(atom): scale for atom, scale in state[1]["terms"].items()}, state[1]["constant"])


def from_terms(offset: int, scales: Sequence[int], *atoms: Atom) -> Index:
    return Index(dict(zip(atoms, scales, strict=True)), offset)


# The commonest indices are shared, and with them their hashes and leaves.
@functools.lru_cache(maxsize=1024, typed=True)
def constant(value: int) -> Index:
    return Index({}, value)


@functools.lru_cache(maxsize=1024)
def of_atom(atom: Atom) -> Index:
    return Index({atom: 1})


def opaque(expr: Expr) -> Index:
    """The value of a data expression."""
    if isinstance(expr, (Const, Var)) and is_index(expr):
        return to_index(expr)
    return Index({intern(Opaque, expr): 1})


def parts(atom: Atom) -> tuple[Index, ...]:
    """The indices directly inside an atom."""
    match atom:
        case Digit():
            return (atom.source,)
        case Quotient() | Remainder():
            return (atom.source, atom.divisor)
        case Extreme():
            return (atom.a, atom.b)
        case Product():
            return tuple(map(of_atom, atom.factors))
        case _:
            return ()


def extremes_in(index: Index) -> Iterator[Extreme]:
    """Its minima and maxima at any depth, inner ones first."""
    for atom in index.terms:
        for part in parts(atom):
            yield from extremes_in(part)
        if isinstance(atom, Extreme):
            yield atom


def with_parts(atom: Atom, new: tuple[Index, ...]) -> Index:
    match atom:
        case Digit():
            quotient = new[0] // atom.divisor
            return quotient if atom.modulus is None else quotient % atom.modulus
        case Quotient():
            return new[0] // new[1]
        case Remainder():
            return new[0] % new[1]
        case Extreme():
            return extreme(atom.op, new[0], new[1])
        case Product():
            return product(new)
        case _:
            return of_atom(atom)


def combine(scaled: Iterable[tuple[Index, int]]) -> Index:
    """The sum of scale * index."""
    terms: dict[Atom, int] = {}
    total = 0
    for index, factor in scaled:
        total += index.constant * factor
        if factor == 1 and not terms:
            terms = index.terms.copy()
            continue
        for atom, scale in index.terms.items():
            if summed := terms.get(atom, 0) + scale * factor:
                terms[atom] = summed
            else:
                terms.pop(atom, None)
    result = Index(terms, total)
    if Digit not in map(type, terms):
        return result
    digits = [atom for atom in terms if type(atom) is Digit]
    return (join_digits(result, digits) or result) if len(digits) > 1 else result


def product(factors: Iterable[Index]) -> Index:
    return math.prod(factors, start=constant(1))


def extreme(op: str, a: Index, b: Index) -> Index:
    """The "min" or the "max" of two indices."""
    if a.terms == b.terms:
        return a if (a.constant < b.constant) == (op == "min") else b
    return Index({intern(Extreme, op, a, b): 1})


def factors_of(atom: Atom) -> tuple[Atom, ...]:
    return atom.factors if isinstance(atom, Product) else (atom,)


def _multiply(a: Index, b: Index) -> Index:
    sizes = [sum(len(factors_of(atom)) for atom in side.terms) for side in (a, b)]
    if sizes[0] * len(b.terms) + sizes[1] * len(a.terms) > MAX_INDEX_FACTORS:
        raise LimitError(f"an index may have at most {MAX_INDEX_FACTORS} factors when its products are multiplied out")
    scaled = [(Index(a.terms), b.constant), (b, a.constant)]
    for first, first_scale in a.terms.items():
        for second, second_scale in b.terms.items():
            both = intern(Product, *factors_of(first), *factors_of(second))
            scaled.append((of_atom(both), first_scale * second_scale))
    return combine(scaled)


def to_index(expr: Expr) -> Index:
    """The normal form of an integer expression that stands as an index."""
    if type(expr) is Index:
        return expr
    if type(expr) is Const:
        return constant(int(expr.value))
    if type(expr) is Var and expr.is_index:
        return of_atom(expr)
    return _normalize(expr)


_OPERATORS: dict[str, Callable[[Index, Index], Index]] = {
    "+": Index.__add__,
    "-": Index.__sub__,
    "*": Index.__mul__,
    "//": Index.__floordiv__,
    "%": Index.__mod__,
    "min": functools.partial(extreme, "min"),
    "max": functools.partial(extreme, "max"),
}


@functools.lru_cache(maxsize=2048)
def _normalize(expr: Expr) -> Index:
    assert is_integer(expr.dtype) or expr.dtype == "bool", f"a {expr.dtype} is no index"
    if not expr.is_index:
        return opaque(expr)
    return fold(expr, _normalize_node, lambda node: () if type(node) is Index else node.operands)


def _normalize_node(expr: Expr, operands: Sequence[Index]) -> Index:
    if type(expr) is not Binary:
        return operands[0] if operands else to_index(expr)
    if (index := find_normal_form(expr.op, *operands)) is not None:
        return index
    return opaque(Cast("int64", Binary(expr.op, operands[0].tree("int64"), operands[1].tree("int64"), "int64")))


def find_normal_form(op: str, a: Index, b: Index) -> Index | None:
    """`a op b`, for one of `INDEX_OPERATORS`, unless that is too intricate to hold as an index."""
    try:
        index = _OPERATORS[op](a, b)
    except LimitError:
        return None
    return None if any(map(is_intricate, index.terms)) else index


def _variables_in(expr: Expr) -> frozenset[Var]:
    found: set[Var] = set()
    pending, seen = [expr], set()
    while pending:
        if type(expr := pending.pop()) is Var:
            found.add(expr)
        elif type(expr) is Index and expr._variables is not None:
            found |= expr._variables
        elif id(expr) not in seen:
            seen.add(id(expr))
            pending += expr.operands
    return frozenset(found)


def is_index_comparison(expr: Expr) -> bool:
    return isinstance(expr, Binary) and expr.op in COMPARISONS and expr.a.is_index and expr.b.is_index


def is_exact_comparison(expr: Expr) -> bool:
    """An index comparison, or one of an index with data of another type, as under a split of a computed extent."""
    is_mixed = isinstance(expr, Binary) and expr.op in COMPARISONS and expr.a.dtype != expr.b.dtype
    return is_mixed or is_index_comparison(expr)


class Substitution:
    """The replacement of variables in any number of expressions, which keep the nodes that they share."""

    def __init__(self, values: Mapping[Var, Expr]) -> None:
        self._values = values
        self._done: dict[int, tuple[Expr, Expr]] = {}

    def in_data(self, expr: Expr) -> Expr:
        if type(expr) is Var:
            return as_data(self._values[expr], expr.dtype) if expr in self._values else expr
        known = self._done.get(id(expr))
        return known[1] if known else fold(expr, self._visit, self._data_in)

    def in_index(self, expr: Expr) -> Expr:
        if type(expr) is Const:
            return expr
        if not expr.is_index:
            return self.in_data(expr)
        values, index = self._values, to_index(expr)
        new: dict[Var | Opaque, Index] = {}
        for leaf in index.leaves:
            if isinstance(leaf, Var):
                if leaf in values:
                    new[leaf] = to_index(values[leaf])
            elif (data := self.in_data(leaf.expr)) is not leaf.expr:
                new[leaf] = opaque(data)
        if new:
            return index.map_leaves(new.get).compact()
        has_cancelled = isinstance(expr, Binary) and not _variables_in(expr).isdisjoint(values)  # As i does in i - i.
        return index.compact() if has_cancelled else expr

    def _data_in(self, expr: Expr) -> Sequence[Expr]:
        """The data that must be done before `expr`, so that `_visit` need not descend."""
        if id(expr) in self._done:
            return ()
        if type(expr) is Index:
            return expr.data
        if type(expr) is Load or is_index_comparison(expr):
            return [data for e in expr.operands for data in (to_index(e).data if e.is_index else (e,))]
        return expr.operands

    def _visit(self, expr: Expr, operands: Sequence[Expr]) -> Expr:
        if type(expr) is Const:
            return expr
        if type(expr) is Var or id(expr) in self._done:
            return self.in_data(expr)
        if type(expr) is Index:
            new = self.in_index(expr)
        elif type(expr) is Cast and type(expr.value) is Index:
            new = expr if operands[0] is expr.value else as_data(operands[0], expr.dtype)
        else:
            if type(expr) is Load or is_index_comparison(expr):
                operands = [self.in_index(operand) for operand in expr.operands]
            new = expr if all(map(operator.is_, operands, expr.operands)) else expr.with_operands(tuple(operands))
        self._done[id(expr)] = expr, new
        return new


@functools.lru_cache(maxsize=4)
def _recent_substitution(values: tuple[tuple[Var, Index], ...]) -> Substitution:
    """The subscripts of nested gathers hold one another, and are substituted one after the other."""
    return Substitution(dict(values))


def as_data(expr: Expr, dtype: str) -> Expr:
    """The value of `expr`, exact if it is index arithmetic, as data of type `dtype`."""
    if not expr.is_index:
        return expr if expr.dtype == dtype else Cast(dtype, expr)
    expr = to_index(expr).compact()
    if isinstance(expr, Const) and is_integer(dtype):
        return Const(wrap(expr.value, dtype), dtype)
    return expr if expr.dtype == dtype and not isinstance(expr, Index) else Cast(dtype, expr)
