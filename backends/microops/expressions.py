"""Expressions as graph nodes. A lazy choice has no branch: the loads on its sides are masked instead.

A node that an expression shares is evaluated once, and nothing here recurses on an expression's depth.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from loopwright.backends.lowering.nodes import Failure, FlatBuffer
from loopwright.backends.microops import arithmetic
from loopwright.backends.microops.dots import Dots, build_dots, find_dots, is_sum, locate_factors
from loopwright.backends.microops.indices import IndexBuilder, Linear
from loopwright.backends.microops.memory.accesses import Accesses, Activity
from loopwright.backends.microops.memory.prefetches import Prefetcher
from loopwright.backends.microops.memory.state import Memory
from loopwright.backends.microops.nodes import HIGHEST, Node, Op
from loopwright.backends.microops.values import find_truth
from loopwright.ir.arith.index import Index, is_exact_comparison, to_index
from loopwright.ir.dtypes import integer_limits, is_float, is_integer
from loopwright.ir.expr import LOGICAL, Binary, Call, Cast, Const, Expr, Load, Select, Var, is_index
from loopwright.ir.trampoline import Recursion, each, trampoline
from loopwright.ir.transform.rounding import find_product, is_float_sum
from loopwright.ir.visit import walk_expr

#: A node is evaluated for this many sides of lazy choices. After that it is evaluated once more, for all of them.
_MOST_EVALUATIONS = 8
#: Values by the id of their expression, which is held so that its id is not used again.
_Values = dict[int, tuple[Expr, Node]]


class ExpressionBuilder:
    """Evaluates expressions for the lanes in `active`. `data` holds the variables that are no loop's or size's."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.graph = memory.graph
        self.indices = IndexBuilder(self.graph, self.evaluate)
        self.accesses = Accesses(memory, self.indices)
        self.prefetcher = Prefetcher(self.accesses)
        self.data: dict[Var, Node] = {}
        self.active = Activity()
        self.errors: dict[str, int] = {}
        self._dots: dict[int, tuple[Expr, Dots | None]] = {}
        # The rest lasts for one call of `evaluate`.
        self._is_evaluating = False
        #: What holds in the active lanes, and what holds in all lanes.
        self._known: _Values = {}
        self._speculated: _Values = {}
        #: How often each node was evaluated for a side of a lazy choice.
        self._evaluations: Counter[int] = Counter()
        #: For a speculated node, by message: the lanes in which evaluating it as written would fail.
        self._failures: dict[int, Mapping[str, Node]] = {}

    def bind(self, var: Var, value: Node) -> None:
        self.data[var] = value
        if is_index(var):
            self.indices.variables[var] = self.indices.from_data(value)

    def error_code(self, message: str) -> int:
        return self.errors.setdefault(message, len(self.errors) + 1)

    def fail(self, message: str) -> None:
        """End the call if any lane gets here."""
        self.memory.effect(Op.FAIL, (self.accesses.any_lane(self.active) or self.graph.true,), self.error_code(message))

    def evaluate(self, expr: Expr) -> Node:
        if self._is_evaluating:  # An index asks for its data.
            return self._find(expr) or trampoline(self._compound(expr))
        self._is_evaluating = True
        try:
            return self.evaluate(expr)
        finally:
            self._is_evaluating = False
            self._known.clear()
            self._speculated.clear()
            self._evaluations.clear()
            self._failures.clear()

    def _find(self, expr: Expr) -> Node | None:
        """The value, if it needs no other expression's."""
        if type(expr) is Const:
            return self.graph.constant(expr.value, expr.dtype)
        if known := self._known.get(id(expr)):
            return known[1]
        if type(expr) is Var:
            return self.data.get(expr) or self.indices.materialize(self.indices.variables[expr], expr.dtype)
        if type(expr) is Load and not any(to_index(index).has_data for index in expr.indices):
            value = self._load(expr)
            self._known[id(expr)] = expr, value
            return value
        return None

    def _value(self, expr: Expr) -> Recursion[Node]:
        return self._find(expr) or (yield self._compound(expr))

    def _data_of(self, *indices: Expr) -> Recursion[object]:
        return each(self._value(data) for index in indices for data in to_index(index).data)

    def _compound(self, expr: Expr, is_term: bool = False) -> Recursion[Node]:
        """`is_term`: it is part of a sum that has been searched for dot products."""
        graph, indices = self.graph, self.indices
        value: Node
        if self._evaluations and self._evaluations[id(expr)] >= _MOST_EVALUATIONS and self._may_speculate(expr):
            value = yield self._speculate(expr)
        elif type(expr) is Binary:
            value = yield from self._binary(expr, is_term)
        elif type(expr) is Cast and type(expr.value) is Index:
            yield self._data_of(expr.value)
            exact = indices.evaluate(expr.value)
            value = indices.materialize(exact, expr.dtype) if is_integer(expr.dtype) else indices.narrowest(exact)
            value = arithmetic.cast(graph, value, expr.dtype)
        elif type(expr) is Cast:
            value = arithmetic.cast(graph, self._find(expr.value) or (yield self._compound(expr.value)), expr.dtype)
        elif type(expr) is Call:
            value = arithmetic.apply_call(graph, expr.op, (yield each(map(self._value, expr.args))), expr.dtype)
        elif type(expr) is Select:
            value = yield self._select(expr)
        elif type(expr) is Load:
            yield self._data_of(*expr.indices)
            value = self._load(expr)
        elif type(expr) is Index:
            yield self._data_of(expr)
            value = indices.materialize(indices.evaluate(expr))
        else:
            assert isinstance(expr, Failure), f"no micro-op for a {type(expr).__name__}"
            if self._known is not self._speculated:
                self.fail(expr.message)
            value = graph.constant(0.0 if is_float(expr.dtype) else 0, expr.dtype)
        self._known[id(expr)] = expr, value
        return value

    def _load(self, load: Load) -> Node:
        where, active = self.accesses.locate(load.buffer, load.indices), self.active
        self.prefetcher.visit(load, where)
        if self._known is self._speculated:
            inside = self._restricted(self.accesses.is_inside(load.buffer, where))
            if inside is None:
                return self.graph.constant(0.0 if is_float(load.dtype) else 0, load.dtype)
            active = inside
        return self.accesses.load(load.buffer, where, active)

    def _binary(self, expr: Binary, is_term: bool) -> Recursion[Node]:
        a, b, adds = expr.a, expr.b, self.active.lanes > 1 and is_sum(expr)
        if is_exact_comparison(expr):
            yield self._data_of(a, b)
            return self.indices.compare(expr.op, self.indices.evaluate(to_index(a)), self.indices.evaluate(to_index(b)))
        if expr.op in ("//", "%") and (digit := self._find_digit(expr)) is not None:
            return digit
        if is_float_sum(expr) and (find_product(a) or find_product(b)):
            return (yield from self._multiply_add(expr))
        if adds and not is_term and self._known is not self._speculated:
            if id(expr) not in self._dots:
                self._dots[id(expr)] = expr, find_dots(expr)
            dots = self._dots[id(expr)][1]
            if dots and (factors := locate_factors(dots, self.accesses, self.active)):
                others = yield each(map(self._value, dots.others))
                return build_dots(factors, others, self.accesses, self.active.lanes)
        first: Node = self._find(a) or (yield self._compound(a, adds))
        if expr.op in LOGICAL:
            second = yield self._value_where(first if expr.op == "and" else self.graph.opposite(first), b)
        else:
            second = self._find(b) or (yield self._compound(b, adds))
        return first if second is None else arithmetic.apply_binary(self.graph, expr.op, first, second)

    def _multiply_add(self, expr: Binary) -> Recursion[Node]:
        """Of two products, the left one is fused."""
        subtracts = expr.op == "-"
        if left := find_product(expr.a):
            a, b, c = yield each(map(self._value, (*left[0].operands, expr.b)))
            return arithmetic.multiply_add(self.graph, a, b, c, left[1], subtracts)
        right = find_product(expr.b)
        assert right is not None
        c, a, b = yield each(map(self._value, (expr.a, *right[0].operands)))
        return arithmetic.multiply_add(self.graph, a, b, c, right[1] != subtracts)

    def _find_digit(self, expr: Binary) -> Node | None:
        """An index that is divided as data, as in `k % 2 * 4`. Its lanes are then often constants."""
        source = expr.a.value if type(expr.a) is Cast else expr.a
        if not (type(expr.b) is Const and is_integer(expr.dtype) and expr.b.value > 0):
            return None
        if not (type(source) in (Var, Index) and is_index(source)) or to_index(source).has_data:
            return None
        value, (least, most) = self.indices.evaluate(to_index(source)), integer_limits(expr.dtype)
        low, high = value.bounds()
        is_fixed = expr.op == "%" and all(scale % expr.b.value == 0 for scale in value.terms.values())
        if not (value.offsets or is_fixed) or low < least or high > most or expr.b.value > HIGHEST:
            return None
        digits = self.indices.divide(value, Linear({}, expr.b.value))
        return self.indices.materialize(digits[expr.op == "%"], expr.dtype)

    def _select(self, expr: Select) -> Recursion[Node]:
        condition = yield self._value(expr.condition)
        if not expr.lazy:
            return self.graph.select(condition, (yield self._value(expr.if_true)), (yield self._value(expr.if_false)))
        if_true: Node | None = yield self._value_where(condition, expr.if_true)
        if_false: Node | None = yield self._value_where(self.graph.opposite(condition), expr.if_false)
        if if_true is None or if_false is None:  # A side is skipped only where no active lane takes it.
            taken = if_true or if_false
            assert taken is not None
            return taken
        if type(expr.if_false) is Failure and self._known is not self._speculated:
            return if_true  # The call ends before anything sees the other side.
        return self.graph.select(condition, if_true, if_false)

    def _restricted(self, condition: Node) -> Activity | None:
        """The active lanes where `condition` holds, or None if there are none."""
        outer, graph = self.active, self.graph
        if (truth := find_truth(condition)) is not None:
            return outer if truth else None
        if condition.lanes == 1:
            return outer._replace(predicate=graph.both(outer.predicate or graph.true, condition))
        mask = graph.both(outer.mask or graph.true, condition)
        return None if find_truth(mask) is False else outer._replace(mask=mask, is_live=mask.op is Op.CONSTANT)

    def _value_where(self, condition: Node, expr: Expr) -> Recursion[Node | None]:
        """The value in the active lanes where `condition` holds, or None if there are none."""
        outer, known = self.active, self._known
        inner = outer if known is self._speculated else self._restricted(condition)
        if inner is None:
            return None
        self.active, count = inner, len(known)
        value: Node = yield from self._value(expr)
        self.active = outer
        while inner is not outer and len(known) > count:
            self._evaluations[known.popitem()[0]] += 1
        return value

    def _may_speculate(self, expr: Expr) -> bool:
        if self._known is self._speculated:
            return False
        return id(expr) in self._speculated or not any(map(_needs_its_condition, walk_expr(expr)))

    def _speculate(self, expr: Expr) -> Recursion[Node]:
        """The value for every side of every choice: each load is masked by its buffer's bounds and by nothing else.

        Without this, a chain of choices that use one value on both sides would double at each link.
        """
        outer = self.active, self._known
        self.active, self._known = Activity(self.active.lanes), self._speculated
        value: Node = yield from self._value(expr)
        failures = yield self._failures_of(expr)
        self.active, self._known = outer
        for message, condition in failures.items():
            if (failing := self._restricted(condition)) is not None:
                self.active = failing
                self.fail(message)
                self.active = outer[0]
        return value

    def _failures_of(self, expr: Expr) -> Recursion[Mapping[str, Node]]:
        if isinstance(expr, Failure):
            return {expr.message: self.graph.true}
        if id(expr) not in self._failures:
            found: dict[str, Node] = {}
            for position, operand in enumerate(expr.data if type(expr) is Index else expr.operands):
                for message, fails in (yield self._failures_of(operand)).items():
                    if position and (holds := _when_evaluated(expr, position)) is not None:
                        test = yield self._value(expr.operands[0])
                        fails = self.graph.both(test if holds else self.graph.opposite(test), fails)
                    found[message] = self.graph.either(found[message], fails) if message in found else fails
            self._failures[id(expr)] = found
        return self._failures[id(expr)]


def _needs_its_condition(expr: Expr) -> bool:
    return isinstance(expr, Load) and not (isinstance(expr.buffer, FlatBuffer) and expr.buffer.is_dense)


def _when_evaluated(expr: Expr, position: int) -> bool | None:
    """The value of the first operand for which a later one is evaluated, or None if that is evaluated always."""
    if isinstance(expr, Select) and expr.lazy:
        return position == 1
    return expr.op == "and" if isinstance(expr, Binary) and expr.op in LOGICAL else None
