"""Expressions that compute a value in float64 together with a bound on how far a correct kernel may be from it.

The bound allows what the language allows: rounding in the program's own types, fused multiply-adds, sums in any
order, and math functions within 4 ULP. Arithmetic on small whole numbers is exact in any order, and gets no allowance.
A value that is not a float has the bound 0, or infinity where it follows from a comparison too close to call.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable

import attrs

from loopwright.ir.dtypes import TYPES, is_float
from loopwright.ir.expr import (
    COMPARISONS,
    FALSE,
    LOGICAL,
    Binary,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    NormalForm,
    Select,
    Var,
    is_index,
)
from loopwright.ir.operators import Operand, binary, call, cast, const, select
from loopwright.ir.trampoline import Recursion, each, trampoline
from loopwright.ir.visit import conjunction

WIDE = "float64"
NO_ERROR = const(0, WIDE)
_UNKNOWN = const(math.inf, WIDE)
_MATH_ROUNDINGS = 8  # 4 ULP, in half ULPs
_EXACT_FUNCTIONS = frozenset({"floor", "ceil", "trunc", "round", "copysign"})
#: A shared node is estimated under this many guards. After that it is estimated once more, under `_IN_BOUNDS`.
_MAX_GUARDS = 4
#: The guard under which each load is made only if its element exists, which is safe on every path.
_IN_BOUNDS = Var("in_bounds", "bool")


@attrs.frozen
class Estimate:
    """`error` is None where it is known to be 0.

    A sum has not been charged for its own additions yet. It has their number, and the sum of its terms' magnitudes.
    """

    value: Expr
    error: Expr | None = None
    magnitude: Expr | None = None
    additions: Expr = NO_ERROR


def total(*errors: Expr | None) -> Expr | None:
    present = [error for error in errors if error is not None and error != NO_ERROR]
    return functools.reduce(functools.partial(binary, "+"), present) if present else None


def _absolute(value: Expr) -> Expr:
    return call("abs", value)


def _times(a: Operand, b: Operand) -> Expr:
    return binary("*", a, b)


def _is_whole(value: Expr) -> Expr:
    return binary("==", call("floor", value), value)


class Estimator:
    """Estimates the expressions of one statement.

    The values are shared graphs whose choices evaluate both sides, so a guard is carried down to each load.
    `read` gives the estimate of a variable, or of a load whose subscripts are ready.
    """

    def __init__(self, read: Callable[[Var | Load], Estimate]) -> None:
        self._read = read
        self._done: dict[Expr, dict[Expr | None, Estimate]] = {}

    def settled(self, expr: Expr, guard: Expr | None = None) -> Estimate:
        """The estimate of `expr`, with all of its error in `error`."""
        return self.settle(self.estimate(expr, guard), expr.dtype)

    def settle(self, estimate: Estimate, dtype: str) -> Estimate:
        if estimate.magnitude is None:
            return estimate
        rounding = self._rounding(estimate.magnitude, estimate.error, dtype, estimate.additions)
        return Estimate(estimate.value, rounding)

    def estimate(self, expr: Expr, guard: Expr | None = None) -> Estimate:
        return trampoline(self._estimate(expr, guard))

    def _settled(self, expr: Expr, guard: Expr | None) -> Recursion[Estimate]:
        return self.settle((yield self._estimate(expr, guard)), expr.dtype)

    def _estimate(self, expr: Expr, guard: Expr | None) -> Recursion[Estimate]:
        done = self._done.setdefault(expr, {})
        if None in done:
            return done[None]
        if guard is not None and guard not in done and len(done) >= _MAX_GUARDS:
            guard = _IN_BOUNDS
        if guard not in done:
            done[guard] = yield from self._node(expr, guard)
        return done[guard]

    def _node(self, expr: Expr, guard: Expr | None) -> Recursion[Estimate]:
        match expr:
            case Const():
                return Estimate(const(expr.value, WIDE) if is_float(expr.dtype) else expr)
            case Var():
                return self._read(expr)
            case Load():
                indices = yield from each(self._settled(index, guard) for index in expr.indices)
                return self._load(expr.buffer, indices, guard)
            case NormalForm():
                return (yield from self._estimate(expr.tree("int64"), guard))
            case Select():
                return (yield from self._select(expr, guard))
            case Binary(op="+" | "-") if is_float(expr.dtype):
                return self._sum(expr.op, (yield self._estimate(expr.a, guard)), (yield self._estimate(expr.b, guard)))
            case Binary() if expr.op in LOGICAL:
                a = yield self._settled(expr.a, guard)
                b = yield self._settled(expr.b, _both(guard, a.value if expr.op == "and" else call("not", a.value)))
                return Estimate(binary(expr.op, a.value, b.value), total(a.error, b.error))
        operands = yield from each(self._settled(operand, guard) for operand in expr.operands)
        if isinstance(expr, Call) and expr.op == "reinterpret":  # Only an exact value has known bits.
            value = widened(expr.with_operands((cast(expr.args[0].dtype, operands[0].value),)))
            return Estimate(value, operands[0].error and self._doubt(operands[0].error, FALSE))
        if is_float(expr.operands[0].dtype):
            return self._on_floats(expr, operands)
        error = total(*(operand.error for operand in operands))
        if is_float(expr.dtype):
            return self._rounded(Cast(WIDE, operands[0].value), error, expr.dtype)
        value = expr.with_operands(tuple(operand.value for operand in operands))
        # Data must not pass for index arithmetic, which does not wrap.
        return Estimate(Cast(value.dtype, value) if is_index(value) and not is_index(expr) else value, error)

    def _load(self, buffer: Buffer, indices: list[Estimate], guard: Expr | None) -> Estimate:
        stored = self._read(Load(buffer, tuple(index.value for index in indices)))
        if guard is _IN_BOUNDS:
            axes = zip((index.value for index in indices), buffer.shape, strict=True)
            guard = conjunction(test for at, size in axes for test in (binary(">=", at, 0), binary("<", at, size)))

        def fetch(part: Expr) -> Expr:
            return part if guard is None else select(guard, part, const(0, part.dtype), lazy=True)

        value = fetch(stored.value)
        error = total(stored.error and fetch(stored.error), *(index.error for index in indices))
        if stored.magnitude is None:
            return Estimate(value, error)
        magnitude = binary("max", fetch(stored.magnitude), _absolute(value))
        return Estimate(value, error, magnitude, fetch(stored.additions))

    def _select(self, expr: Select, guard: Expr | None) -> Recursion[Estimate]:
        test = yield self._settled(expr.condition, guard)
        a = yield self._estimate(expr.if_true, _both(guard, test.value) if expr.lazy else guard)
        b = yield self._estimate(expr.if_false, _both(guard, call("not", test.value)) if expr.lazy else guard)

        def choose(first: Expr | None, second: Expr | None) -> Expr:
            return select(test.value, first or NO_ERROR, second or NO_ERROR)

        error = total(test.error, (a.error or b.error) and choose(a.error, b.error))
        if a.magnitude is None and b.magnitude is None:
            return Estimate(choose(a.value, b.value), error)
        magnitude = choose(a.magnitude or _absolute(a.value), b.magnitude or _absolute(b.value))
        return Estimate(choose(a.value, b.value), error, magnitude, choose(a.additions, b.additions))

    def _sum(self, op: str, a: Estimate, b: Estimate) -> Estimate:
        # An error of exactly 0 says that every term so far is a whole number.
        are_whole = binary("&", _is_whole(a.value), _is_whole(b.value))
        error = total(a.error, b.error, select(are_whole, NO_ERROR, sys.float_info.min))
        magnitude = binary("+", a.magnitude or _absolute(a.value), b.magnitude or _absolute(b.value))
        counts = [side.additions for side in (a, b)]
        known = sum(count.value for count in counts if isinstance(count, Const))
        additions = total(const(known + 1, WIDE), *(count for count in counts if not isinstance(count, Const)))
        value = binary(op, a.value, b.value)
        return Estimate(value, error, magnitude, additions or NO_ERROR)

    def _rounding(
        self, magnitude: Expr, error: Expr | None, dtype: str, count: Operand, is_exact: Expr | bool = True
    ) -> Expr:
        """`error`, plus `count` roundings to `dtype` of values up to `magnitude`."""
        row = TYPES[dtype]
        epsilon, smallest_normal = row.epsilon, 2.0 ** (1 - row.exponent_bias)
        # With float64 data the reference's own roundings count as much as the kernel's.
        unit = epsilon / (1 if dtype == WIDE else 2) * 1.01
        one = binary("+", _times(magnitude, unit), smallest_normal * (1 if dtype == WIDE else epsilon))
        charged = select(binary("<=", magnitude, row.largest_float), _times(count, one), _UNKNOWN)
        if isinstance(count, Expr):
            charged = select(binary("==", count, 0), NO_ERROR, charged)
        if is_exact is not False:
            exact = binary("<=", magnitude, 2.0 ** (row.fraction_bits + 1))
            exact = exact if is_exact is True else binary("&", exact, is_exact)
            charged = select(exact if error is None else binary("&", exact, binary("==", error, 0)), NO_ERROR, charged)
        return total(error, charged) or NO_ERROR

    def _rounded(self, value: Expr, error: Expr | None, dtype: str, count: int = 1) -> Estimate:
        is_exact = _is_whole(value) if count == 1 else False
        return Estimate(value, self._rounding(_absolute(value), error, dtype, count, is_exact))

    def _on_floats(self, expr: Expr, operands: list[Estimate]) -> Estimate:
        a, b = operands[0], operands[-1]
        inherited = total(*(operand.error for operand in operands))
        match expr:
            case Cast() if is_float(expr.dtype):
                new, old = TYPES[expr.dtype], TYPES[expr.value.dtype]
                is_wider = new.fraction_bits >= old.fraction_bits and new.exponent_bias >= old.exponent_bias
                return a if is_wider else self._rounded(a.value, a.error, expr.dtype)
            case Cast() | Call(op="isnan"):
                value = expr.with_operands((a.value,))
                if a.error is None:
                    return Estimate(value)
                low, high = (expr.with_operands((binary(op, a.value, a.error),)) for op in "-+")
                is_sure = binary("&", binary("==", low, value), binary("==", high, value))
                is_sure = binary(
                    "&", is_sure, binary("<", a.error, _absolute(a.value) if expr.dtype == "bool" else _UNKNOWN)
                )
                return Estimate(value, self._doubt(a.error, is_sure))
            case Binary() if expr.op in COMPARISONS:
                value = binary(expr.op, a.value, b.value)
                gap = _absolute(binary("-", a.value, b.value))
                return Estimate(value, inherited and self._doubt(inherited, binary(">", gap, inherited)))
            case Binary(op="min" | "max"):
                error = binary("max", a.error, b.error) if a.error and b.error else inherited
                return Estimate(binary(expr.op, a.value, b.value), error)
            case Call(op="neg" | "abs"):
                return Estimate(call(expr.op, a.value), a.error)
            case Binary(op="*"):
                bound = b.error and _times(total(_absolute(a.value), a.error) or NO_ERROR, b.error)
                error = total(bound, a.error and _times(_absolute(b.value), a.error))
                return self._rounded(_times(a.value, b.value), error, expr.dtype)
            case Binary(op="/"):
                value = binary("/", a.value, b.value)
                spread = total(a.error, b.error and _times(_absolute(value), b.error))
                least = binary("max", binary("-", _absolute(b.value), b.error or NO_ERROR), 0)
                return self._rounded(value, spread and binary("/", spread, least), expr.dtype)
        assert isinstance(expr, Binary | Call)
        return self._function(expr, operands)

    def _doubt(self, error: Expr, is_sure: Expr) -> Expr:
        return select(binary("|", binary("==", error, 0), is_sure), NO_ERROR, _UNKNOWN)

    def _function(self, expr: Binary | Call, operands: list[Estimate]) -> Estimate:
        """Any other function of floats. Its error is taken from its values at the ends of its arguments' ranges."""

        def at(values: list[Expr]) -> Expr:
            return binary(expr.op, *values) if isinstance(expr, Binary) else call(expr.op, *values)

        values = [operand.value for operand in operands]
        value = at(values)
        errors = []
        for position, operand in enumerate(operands):
            if operand.error is None or expr.op in ("sin", "cos"):
                errors.append(operand.error)
                continue
            ends = [
                [*values[:position], binary(op, operand.value, operand.error), *values[position + 1 :]] for op in "-+"
            ]
            low, high = (_absolute(binary("-", at(end), value)) for end in ends)
            errors.append(select(binary("==", operand.error, 0), NO_ERROR, binary("max", low, high)))
        if expr.op in _EXACT_FUNCTIONS:
            return Estimate(value, total(*errors))
        return self._rounded(value, total(*errors), expr.dtype, _MATH_ROUNDINGS)


def widened(value: Expr) -> Expr:
    """A float as float64, and anything else as it is."""
    return cast(WIDE, value) if is_float(value.dtype) else value


def _both(guard: Expr | None, condition: Expr) -> Expr:
    if guard is None or guard is _IN_BOUNDS:
        return guard or condition
    return binary("and", guard, condition)
