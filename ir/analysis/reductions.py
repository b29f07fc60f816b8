"""Recognizing, from its body, a block that reduces terms into accumulators in a way that allows any order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence

import attrs
import numpy as np

from loopwright.ir.analysis.selection_cases import Cases, find_cases
from loopwright.ir.arith.index import to_index
from loopwright.ir.dtypes import integer_limits, is_float
from loopwright.ir.expr import LOGICAL, Binary, Call, Cast, Const, Expr, Load, Select, Var, is_index
from loopwright.ir.stmt import Block, Let, Seq, Stmt, Store
from loopwright.ir.transform.rounding import may_be_product, rounded, rounded_if_shared
from loopwright.ir.visit import fold_expr, loads_in, rebuild, rewrite_expr, walk_expr

_ASSOCIATIVE = frozenset({"+", "*", "min", "max", "&", "|", "^", "and", "or"})
#: The operators for which folding in a value twice is the same as once. "select" is compare-and-select.
IDEMPOTENT = frozenset({"min", "max", "&", "|", "and", "or", "select"})
#: Deciding a compare-and-select tuple evaluates up to 64 ** size cases.
MAX_SELECT_TUPLE = 3

#: Whether a selection counts as a reduction.
SelectionTest = Callable[[Cases], bool]


@attrs.frozen
class Component:
    """`accumulator` becomes `combiner`, in which `left` stands for it and `right` for `term`."""

    accumulator: Load
    term: Expr
    op: str
    combiner: Expr
    left: Var
    right: Var

    @property
    def operands(self) -> list[Load]:
        """What the term loads from the accumulator's buffer."""
        return [load for load in loads_in(self.term) if load.buffer is self.accumulator.buffer]

    def find_identity(self) -> Const | None:
        dtype = self.accumulator.dtype
        low, high = (-np.inf, np.inf) if is_float(dtype) else integer_limits(dtype)
        ones = -1 if low < 0 else high
        zero = -0.0 if is_float(dtype) else 0
        values = {"+": zero, "*": 1, "min": high, "max": low, "&": ones, "|": 0, "^": 0, "and": 1, "or": 0}
        kind = float if is_float(dtype) else bool if dtype == "bool" else int
        return Const(kind(values[self.op]), dtype) if self.op in values else None


@attrs.frozen
class Reduction:
    """An associative and commutative update of one or more accumulators. No term names an accumulator.

    A selection need be so only where no NaN occurs: see `is_ordered_by_nan`.
    """

    components: tuple[Component, ...]

    @property
    def selection(self) -> Cases | None:
        """What is proved about the components that are chosen by comparisons, if there are any."""
        chosen = [x for x in self.components if x.op == "select"]
        pairs = tuple((x.left, x.right) for x in chosen)
        return find_cases(tuple(x.combiner for x in chosen), pairs) if chosen else None

    @property
    def is_ordered_by_nan(self) -> bool:
        """Whether another order may give another result on data with NaN. Only a user's own step may choose one."""
        return (cases := self.selection) is not None and not cases.allows_any_order_with_nan

    def combine(self, lefts: Sequence[Expr], rights: Sequence[Expr]) -> list[Expr]:
        values: dict[Expr, Expr] = {}
        for component, left, right in zip(self.components, lefts, rights, strict=True):
            values[component.left], values[component.right] = left, right
        return [_replace(component.combiner, values) for component in self.components]


def _replace(expr: Expr, values: dict[Expr, Expr]) -> Expr:
    return fold_expr(
        expr,
        lambda node, operands: values[node] if node in values else rebuild(node, operands),
        lambda node: () if node in values else node.operands,
    )


def find_reduction(block: Block) -> Reduction | None:
    """The reduction that the body of `block` performs, whatever its iterators claim.

    No term loads from an accumulator's buffer.
    """
    if "reduction" not in block.body.memo:
        block.body.memo["reduction"] = recognize_reduction(block.body, lambda cases: cases.allows_any_order)
    reduction: Reduction | None = block.body.memo["reduction"]
    return reduction


def find_inplace_reduction(stmt: Stmt) -> Reduction | None:
    """A store such as `x[i] -= L[i, j] * x[j]`, whose term may load other elements of the accumulator's buffer.

    It is a reduction only within loops in which no other access meets an accumulator. The caller must prove that.
    """
    if not isinstance(stmt, Store):
        return None
    if "in place" not in stmt.memo:
        target, value = (rewrite_expr(expr, _canonical) for expr in (Load(stmt.buffer, stmt.indices), stmt.value))
        assert isinstance(target, Load)
        is_plain = all(load.buffer is not stmt.buffer for load in loads_in(*target.indices))
        component = _find_simple(target, value, _find_readers([value], [target])) if is_plain else None
        stmt.memo["in place"] = Reduction((component,)) if component else None
    reduction: Reduction | None = stmt.memo["in place"]
    return reduction


def _canonical(expr: Expr) -> Expr:
    return Load(expr.buffer, tuple(to_index(i).compact() for i in expr.indices)) if isinstance(expr, Load) else expr


def find_stored_values(stmt: Stmt) -> dict[Load, Expr] | None:
    """What straight-line code leaves in each element, in terms of what memory held before it.

    None unless it touches each buffer that it writes at one element only.
    """
    values: dict[Expr, Expr] = {}
    stored: dict[Load, Expr] = {}
    loads: list[Load] = []

    def evaluate(expr: Expr) -> Expr:
        expr = rewrite_expr(expr, _canonical)
        loads.extend(loads_in(expr))
        return _replace(expr, values)

    def run(stmt: Stmt) -> bool:
        if isinstance(stmt, Store):
            value, target = evaluate(stmt.value), _canonical(Load(stmt.buffer, stmt.indices))
            assert isinstance(target, Load)
            loads.extend(loads_in(target))
            stored[target] = values[target] = keep_as_data(value)
            if may_be_product(value) and target not in loads_in(value):  # Later statements read it as it was stored.
                values[target] = rounded(value)
            return not any(part in values for index in target.indices for part in walk_expr(index))
        if isinstance(stmt, Let):
            values[stmt.var] = keep_as_data(rounded_if_shared(stmt.var, evaluate(stmt.value), stmt.body))
        return isinstance(stmt, (Let, Seq)) and all(map(run, stmt.children))

    if not run(stmt):
        return None
    buffers = {target.buffer for target in stored}
    return stored if len(buffers) == len(stored) and all(x in stored for x in loads if x.buffer in buffers) else None


def keep_as_data(value: Expr) -> Expr:
    """`value` in a form that still wraps in its type if it lands in a subscript or a comparison."""
    return Cast(value.dtype, value) if value.operands and is_index(value) else value


def recognize_reduction(body: Stmt, accepts: SelectionTest) -> Reduction | None:
    if not (stored := find_stored_values(body)):
        return None
    if any(inner in stored for target in stored for inner in loads_in(*target.indices)):
        return None
    readers = _find_readers(stored.values(), stored)
    components = {target: _find_simple(target, value, readers) for target, value in stored.items()}
    if rest := {target: stored[target] for target, found in components.items() if found is None}:
        consulted = loads_in(*rest.values())  # A plain maximum belongs to the selection that looks at it.
        group = {target: value for target, value in stored.items() if target in rest or target in consulted}
        if (selection := _find_selection(group, readers, accepts)) is None:
            return None
        components.update(selection)
    return Reduction(tuple(component for component in components.values() if component is not None))


def _find_readers(values: Collection[Expr], targets: Collection[Load]) -> set[Expr]:
    """The parts of `values` that load one of `targets`."""
    readers: set[Expr] = set()

    def visit(node: Expr, operands: Sequence[bool]) -> bool:
        if reads := any(operands) or node in targets:
            readers.add(node)
        return reads

    for value in values:
        fold_expr(value, visit)
    return readers


def _find_simple(target: Load, value: Expr, readers: set[Expr]) -> Component | None:
    """accumulator op term, with the accumulator anywhere in a chain of one operator."""
    if isinstance(value, Cast) and value.value.dtype == value.dtype:
        value = value.value
    op = "+" if isinstance(value, Binary) and value.op == "-" else value.op if isinstance(value, Binary) else ""
    terms: list[Expr] = []
    while op in _ASSOCIATIVE and value != target and isinstance(value, Binary):
        term: Expr
        if value.a in readers and value.b in readers:
            return None
        if value.op == "-" and op == "+":
            term, value = Call("neg", (value.b,), value.dtype), value.a
        elif value.op == op:
            value, term = (value.a, value.b) if value.a in readers else (value.b, value.a)
        else:
            return None
        terms.insert(0, term)
    if value != target or not terms:
        return None
    if op in LOGICAL and any(not is_index(index) for load in loads_in(*terms) for index in load.indices):
        return None  # The accumulator may be guarding this load.
    left, right, dtype = Var("left", target.dtype), Var("right", target.dtype), target.dtype
    whole = functools.reduce(lambda a, b: Binary(op, a, b, dtype), terms)
    return Component(target, whole, op, Binary(op, left, right, dtype), left, right)


@functools.cache
def _placeholders(position: int, dtype: str) -> tuple[Var, Var]:
    return Var(f"left{position}", dtype), Var(f"right{position}", dtype)


def _find_selection(
    group: dict[Load, Expr], readers: set[Expr], accepts: SelectionTest
) -> dict[Load, Component] | None:
    """A tuple such as argmax, in which each accumulator either stays or takes its term."""
    if len(group) > MAX_SELECT_TUPLE or len({target.indices for target in group}) > 1:
        return None
    pairs = [_placeholders(position, target.dtype) for position, target in enumerate(group)]
    names: dict[Expr, Expr] = {}
    terms = []
    for (target, value), (left, right) in zip(group.items(), pairs, strict=True):
        choices = _find_choices(value, readers) - {target}
        if len(choices) != 1 or (term := choices.pop()) in readers or term in names:
            return None
        names[target], names[term] = left, right
        terms.append(term)
    combiners = tuple(_replace(value, names) for value in group.values())
    if (cases := find_cases(combiners, tuple(pairs))) is None or not accepts(cases):
        return None
    rows = zip(group, terms, combiners, pairs, strict=True)
    return {target: Component(target, term, "select", combiner, *pair) for target, term, combiner, pair in rows}


def _find_choices(value: Expr, readers: set[Expr]) -> set[Expr]:
    """What the selections, minima and maxima in `value` choose among."""

    def options(node: Expr) -> Sequence[Expr]:
        is_choice = isinstance(node, Select) or (isinstance(node, Binary) and node.op in ("min", "max"))
        return node.operands[-2:] if is_choice and node in readers else ()

    return fold_expr(value, lambda node, found: set[Expr]().union(*found) if found else {node}, options)
