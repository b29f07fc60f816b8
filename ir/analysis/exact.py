"""The exact tier: questions about iterations and elements, put to isl.

What is not quasi-affine is left out of a set that may be too large, and makes a set that must be exact unusable.
Every query has an operation limit, and says so when it cannot decide.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from loopwright.ir.analysis.accesses import Access
from loopwright.ir.analysis.sites import Site, shared_depth
from loopwright.ir.expr import LOGICAL, Binary, Const, Expr, Var
from loopwright.ir.index import Atom, Digit, Extreme, Index, Opaque, of_atom, to_index
from loopwright.ir.visit import is_index_comparison

#: The most operations that isl may spend on one question.
OPERATION_LIMIT = 400_000
_THREAD = threading.local()

#: Given the names of two iterations' variables, a formula that relates them.
Order = Callable[[Sequence[str], Sequence[str]], str]


class UndecidedError(Exception):
    """The exact tier cannot answer. This never leaves the analyses."""


@attrs.frozen
class Witness:
    """Two iterations that touch one element. Unless `is_certain`, data or a non-affine index may keep them apart."""

    first: tuple[int, ...]
    second: tuple[int, ...]
    element: tuple[int, ...]
    is_certain: bool


class _Formula:
    """Writes isl text, and notes whether anything had to be left out."""

    def __init__(self) -> None:
        self.parameters: dict[Atom, str] = {}
        self.assumptions: list[str] = []
        self.omissions = 0
        self.is_linear = True

    def names(self, site: Site, prefix: str) -> dict[Var, str]:
        return {var: f"{prefix}{number}" for number, var in enumerate(site.variables)}

    def index(self, index: Index, site: Site, names: dict[Var, str]) -> str:
        terms = [f"{scale}*({self._atom(atom, site, names)})" for atom, scale in index.terms.items()]
        return " + ".join([*terms, str(index.constant)])

    def _atom(self, atom: Atom, site: Site, names: dict[Var, str]) -> str:
        if atom in names:
            return names[atom]
        if isinstance(atom, Digit):
            quotient = f"floor(({self.index(atom.source, site, names)})/{atom.divisor})"
            return quotient if atom.modulus is None else f"({quotient}) mod {atom.modulus}"
        if isinstance(atom, Extreme):
            return f"{atom.op}({self.index(atom.a, site, names)}, {self.index(atom.b, site, names)})"
        if any(isinstance(leaf, Opaque) or leaf in names for leaf in of_atom(atom).leaves):
            raise UndecidedError
        if atom not in self.parameters:  # A product of sizes counts as one more size.
            self.parameters[atom] = name = f"p{len(self.parameters)}"
            self.is_linear &= isinstance(atom, Var)
            if (low := site.entry.bounds(of_atom(atom))[0]) >= 0:
                self.assumptions.append(f"{name} >= {low}")
        return self.parameters[atom]

    def _condition(self, condition: Expr | None, site: Site, names: dict[Var, str]) -> str:
        if isinstance(condition, Const):
            return "0 = 0" if condition.value else "0 = 1"
        if isinstance(condition, Binary) and condition.op in LOGICAL:
            a, b = (self._condition(side, site, names) for side in condition.operands)
            return f"({a} {condition.op} {b})"
        if isinstance(condition, Binary) and is_index_comparison(condition):
            gap = self.index(to_index(condition.a) - to_index(condition.b), site, names)
            return (
                f"({gap} < 0 or {gap} > 0)" if condition.op == "!=" else f"({gap} {condition.op.replace('==', '=')} 0)"
            )
        raise UndecidedError

    def points(self, site: Site, indices: Sequence[Index], names: dict[Var, str]) -> str:
        """The iterations of `site`, with e0, e1, ... as the values of `indices`."""
        constraints = list(site.constraints)
        for loop in site.loops:
            constraints += [of_atom(loop.var) - loop.start, loop.start + loop.extent - 1 - of_atom(loop.var)]
        clauses = ["0 = 0"]
        for constraint in constraints:
            with self._or_omit():
                clauses.append(f"{self.index(constraint, site, names)} >= 0")
        for guard in site.guards:
            with self._or_omit():
                clauses.append(self._condition(guard.condition, site, names))
        for axis, index in enumerate(indices):
            low, high = site.ranges.bounds(index) if index.has_data else (None, None)
            clauses += [] if low is None else [f"{low} <= e{axis} <= {high}"]
            with self._or_omit():
                clauses.append(f"e{axis} = {self.index(index, site, names)}")
        return " and ".join(clauses)

    @contextlib.contextmanager
    def _or_omit(self) -> Iterator[None]:
        try:
            yield
        except UndecidedError:
            self.omissions += 1

    def set(self, dimensions: Sequence[str], formula: str) -> Any:
        text = " and ".join([*self.assumptions, f"({formula})"])
        parameters = ", ".join(self.parameters.values())
        return _isl().Set(f"[{parameters}] -> {{ [{', '.join(dimensions)}] : {text} }}", _THREAD.context)


@functools.cache
def _isl() -> Any:
    import islpy

    return islpy


@contextlib.contextmanager
def _limited() -> Iterator[None]:
    if not hasattr(_THREAD, "context"):
        _THREAD.context = _isl().Context()
        _THREAD.context.set_max_operations(OPERATION_LIMIT)
    _THREAD.context.reset_operations()
    try:
        yield
    except _isl().Error as error:
        raise UndecidedError from error


def _elements(rank: int) -> list[str]:
    return [f"e{axis}" for axis in range(rank)]


def lexicographic(depths: Sequence[int], or_equal: bool = False) -> Order:
    """The first iteration comes before the second, when the loops at `depths` nest in that order."""

    def order(x: Sequence[str], y: Sequence[str]) -> str:
        formula = "0 = 0" if or_equal else "0 = 1"
        for depth in reversed(depths):
            formula = f"({x[depth]} < {y[depth]} or ({x[depth]} = {y[depth]} and {formula}))"
        return formula

    return order


def within(depth: int, *orders: Order) -> Order:
    """The iterations agree on the outermost `depth` loops, and satisfy each of `orders`."""
    return lambda x, y: " and ".join(["0 = 0", *(f"{x[d]} = {y[d]}" for d in range(depth)), *(o(x, y) for o in orders)])


def reversed_order(order: Order) -> Order:
    return lambda x, y: order(y, x)


def find_meeting(
    first: tuple[Site, Sequence[Index]], second: tuple[Site, Sequence[Index]], order: Order
) -> Witness | None:
    """An iteration of each site, related by `order`, in which the two lists of indices may be equal."""
    formula = _Formula()
    x, y = formula.names(first[0], "x"), formula.names(second[0], "y")
    xs, ys = list(x.values()), list(y.values())
    text = f"{formula.points(*first, x)} and {formula.points(*second, y)} and {order(xs, ys)}"
    dimensions = xs + ys + _elements(len(first[1]))
    with _limited():
        found = formula.set(dimensions, text)
        if found.is_empty():
            return None
        point = found.sample_point()
        values = [point.get_coordinate_val(_isl().dim_type.set, n).to_python() for n in range(len(dimensions))]
    middle, end = len(xs), len(xs) + len(ys)
    is_certain = not formula.omissions and formula.is_linear
    return Witness(tuple(values[:middle]), tuple(values[middle:end]), tuple(values[end:]), is_certain)


def are_written_before(read: Access, writes: Sequence[tuple[Access, bool]], depth: int) -> bool:
    """Whether each element that `read` loads was stored earlier in the same iteration of the outermost `depth` loops.

    Each write comes with whether it stands before the read in the text.
    """
    sources = []
    for write, stands_before in writes:
        if (shared := shared_depth(write.site, read.site)) >= depth:
            earlier = within(depth, lexicographic(range(depth, shared), or_equal=stands_before))
            sources.append((write.site, write.indices, earlier))
    return is_subset((read.site, read.indices), sources)


def is_subset(inner: tuple[Site, Sequence[Index]], outers: Sequence[tuple[Site, Sequence[Index], Order]]) -> bool:
    """Whether each value of `inner` is a value of one of `outers`, at an iteration that their order allows."""
    formula = _Formula()
    y = formula.names(inner[0], "y")
    dimensions = [*y.values(), *_elements(len(inner[1]))]
    wanted = formula.points(*inner, y)
    is_sure = not formula.omissions
    covers = []
    for site, indices, order in outers:
        x, before = formula.names(site, "x"), formula.omissions
        text = f"{formula.points(site, indices, x)} and {order(list(x.values()), list(y.values()))}"
        if formula.omissions == before:
            covers.append(f"exists ({', '.join(x.values())} : {text})" if x else text)
        is_sure &= formula.omissions == before
    with _limited():
        rest = formula.set(dimensions, wanted)
        for cover in covers:
            rest = rest.subtract(formula.set(dimensions, cover))
        if rest.is_empty():
            return True
    if not is_sure or not formula.is_linear:
        raise UndecidedError
    return False
