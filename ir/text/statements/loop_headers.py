"""Reads what a `for` runs over. A range with a step becomes a loop over its count."""

from __future__ import annotations

import ast
from collections.abc import Callable, Set

import attrs

from loopwright.ir.arith.index import Index, to_index
from loopwright.ir.errors import ParseError
from loopwright.ir.expr import ONE, ZERO, Const, Expr, Var, find_constant, is_index_type
from loopwright.ir.operators import binary, check_dtype, unify
from loopwright.ir.stmt import Annotations, ForKind
from loopwright.ir.text.declarations import as_annotations
from loopwright.ir.text.expression_parser import ExpressionParser, Value, as_index, as_text
from loopwright.ir.text.source import dotted_name
from loopwright.ir.text.spans import as_bound, extent_between, stop_after
from loopwright.ir.text.statements.wide_ranges import as_data, count_and_last, has_small_step, may_overflow

_LOOP_KINDS = {kind.value: kind for kind in ForKind}
_OTHER_ITERABLE = (
    f"a loop runs over range, reversed(range), T.grid, {', '.join(f'T.{name}' for name in _LOOP_KINDS)}; "
    "to visit the elements of a buffer, write `for i in range(len(A))` and use A[i]"
)


@attrs.frozen
class LoopHeader:
    """A counter of type `dtype` runs over range(start, start + extent).

    With a `step`, the user's variable is `first + step * counter`. `held` are bounds that are evaluated beforehand.
    """

    dtype: str
    extent: Expr
    start: Expr = ZERO
    kind: ForKind = ForKind.SERIAL
    thread: str | None = None
    annotations: Annotations = attrs.Factory(dict)
    first: Expr = ZERO
    step: Expr | None = None
    held: tuple[tuple[Var, Expr], ...] = ()
    #: Whether `step * counter` may leave int64, so that the user's variable must be data.
    wraps: bool = False

    def value_at(self, counter: Expr) -> Expr:
        """The user's variable."""
        if self.step is None:
            return counter
        if self.wraps:
            return binary("+", as_data(self.first), binary("*", as_data(self.step), counter))
        return (to_index(self.first) + to_index(self.step) * to_index(counter)).tree(self.dtype)

    def find_domain(self) -> tuple[Expr, Expr] | None:
        """A start and an extent that hold the user's variable, if it counts upward."""
        if self.step is None:
            return self.start, self.extent
        if (step := find_constant(self.step)) is None or step < 0 or self.wraps:
            return None
        return self.first, ((to_index(self.extent) - 1) * step + 1).tree(self.dtype)

    def with_fixed_bounds(self) -> LoopHeader:
        """The same loop, with a start and an extent that may be evaluated again and again."""
        if self.step is not None:  # The count is compared as data, in which the distance of two bounds may wrap.
            return attrs.evolve(self, dtype="int64", extent=to_index(self.extent).tree("int64"))
        held: list[tuple[Var, Expr]] = []
        start, extent = _hold("start", self.start, held), _hold("count", self.extent, held)
        return attrs.evolve(self, start=start, extent=extent, held=tuple(held))


@attrs.frozen
class LoopContext:
    """What a header depends on besides its own text. `moderate` is as for `may_overflow`."""

    has_break: bool
    carries_scalar: Callable[[], bool]
    moderate: Set[Var]


def read_loop_headers(parser: ExpressionParser, call: ast.expr, context: LoopContext) -> list[LoopHeader]:
    """One header for each of the loops that `call` stands for, outermost first.

    Numba's `prange` allows a break and a sum into a scalar, so it is parallel only without those.
    """
    is_reversed = False
    while isinstance(call, ast.Call) and dotted_name(call.func) == "reversed":
        call, is_reversed = parser.arguments(call, ("sequence",))["sequence"], not is_reversed
    name = dotted_name(call.func) or "" if isinstance(call, ast.Call) else ""
    kind = "serial" if name == "range" else parser.callee(call) or ""
    if name.rpartition(".")[2] == "prange":
        kind = "serial" if context.has_break or context.carries_scalar() else "parallel"
    if not isinstance(call, ast.Call) or (kind != "grid" and kind not in _LOOP_KINDS):
        raise parser.source.error(_OTHER_ITERABLE, call)
    if kind != "grid":
        return [_read_range(parser, call, _LOOP_KINDS[kind], is_reversed, context)]
    if any(keyword.arg != "dtype" for keyword in call.keywords) or is_reversed:
        raise ParseError("T.grid takes only extents, and counts upward; write one loop for each range")
    dtype = parser.evaluate(call.keywords[0].value) if call.keywords else None
    return list(parser.elements(call.args, lambda extent: _grid_header(extent, dtype)))


def _grid_header(extent: Value, dtype: Value) -> LoopHeader:
    """In a grid, a pair is a start and an extent."""
    start, extent = extent if isinstance(extent, tuple) and len(extent) == 2 else (0, extent)
    start, extent = as_bound(as_index(start)), as_bound(as_index(extent))
    start, extent, dtype = as_domain((start, stop_after(start, extent)), dtype)
    return LoopHeader(dtype, extent, start)


def _read_range(
    parser: ExpressionParser, call: ast.Call, kind: ForKind, is_reversed: bool, context: LoopContext
) -> LoopHeader:
    is_bound = kind is ForKind.THREAD_BINDING
    options = ("stop", *(("thread",) if is_bound else ()), "step", "annotations", "dtype", "unroll")
    values = {key: parser.evaluate(node) for key, node in parser.arguments(call, ("start",), options).items()}
    if is_bound and "thread" not in values:
        if not isinstance(values.get("stop"), str):
            raise ParseError('T.thread_binding needs a thread axis, as in thread="threadIdx.x"')
        values["thread"] = values.pop("stop")
    limits = values["start"] if values.get("stop") is None else (values["start"], values["stop"])
    start, extent, dtype = as_domain(limits, values.get("dtype"))
    thread = as_text(values["thread"]) if is_bound else None
    header = LoopHeader(dtype, extent, start, kind, thread, as_annotations(values.get("annotations")))
    step = ONE if values.get("step") is None else as_bound(as_index(values["step"]))
    if find_constant(step) == 1 and not is_reversed:
        return header
    header = attrs.evolve(header, dtype="int64" if step.dtype == "int64" else dtype)
    return _with_step(header, *_as_limits(limits), step, is_reversed, context)


def _with_step(
    header: LoopHeader, start: Expr, stop: Expr, step: Expr, is_reversed: bool, context: LoopContext
) -> LoopHeader:
    held: list[tuple[Var, Expr]] = []
    first, end, stride = (
        to_index(_hold(name, value, held)) for name, value in (("start", start), ("stop", stop), ("step", step))
    )
    if stride == 0:
        raise ParseError("a loop's step cannot be 0")
    distance = first - end if stride.constant < 0 else end - first
    if may_overflow(distance, stride, context.moderate, context.has_break):
        return _counted_as_data(header, (first, end, stride), is_reversed, held)
    # With a symbolic step, this rounds up for both signs, and a step of 0 gives no iteration.
    count = -((first - end) // stride) if stride.terms else distance.ceildiv(abs(stride.constant))
    if is_reversed:
        if count.terms and stride not in (1, -1):  # The variable then holds a quotient of the bounds' distance.
            header = attrs.evolve(header, dtype="int64")
        first, stride = first + (count - 1) * stride, -stride
    extent, start, step = (index.tree(header.dtype) for index in (count, first, stride))
    if (find_constant(extent) or 0) < 0:
        extent = Const(0, header.dtype)
    return attrs.evolve(header, start=ZERO, extent=extent, first=start, step=step, held=tuple(held))


def _counted_as_data(
    header: LoopHeader, limits: tuple[Index, Index, Index], is_reversed: bool, held: list[tuple[Var, Expr]]
) -> LoopHeader:
    start, stop, step = (index.tree("int64") for index in limits)
    extent, last = count_and_last(start, stop, step)
    extent = _hold("count", extent, held)  # As data, it would give the loop's blocks all of int64 for a domain.
    wraps = not has_small_step(limits[2])
    if is_reversed:
        start = _hold("last", last, held)
        step = binary("-", 0, as_data(step)) if wraps else (-limits[2]).tree("int64")
    return attrs.evolve(
        header, dtype="int64", start=ZERO, extent=extent, first=start, step=step, held=tuple(held), wraps=wraps
    )


def _hold(name: str, value: Expr, held: list[tuple[Var, Expr]]) -> Expr:
    if value.is_index:
        return value
    held.append((Var(name, value.dtype), value))
    return held[-1][0]


def _as_limits(limits: Value) -> tuple[Expr, Expr]:
    if isinstance(limits, tuple) and len(limits) != 2:
        raise ParseError("a domain is an extent or a pair (start, stop)")
    return unify(*(as_bound(as_index(limit)) for limit in (limits if isinstance(limits, tuple) else (0, limits))))


def as_domain(limits: Value, dtype: Value) -> tuple[Expr, Expr, str]:
    """The start, the extent and the variable's type, from a stop or a (start, stop) and an optional type."""
    start, stop = _as_limits(limits)
    if dtype is not None and not is_index_type(check_dtype(dtype)):
        raise ParseError(f"a loop variable or an axis must be int32 or int64, not {dtype}")
    if dtype == "int32" and any(isinstance(limit, Const) and abs(limit.value) > 2**31 for limit in (start, stop)):
        raise ParseError("this range does not fit int32")
    return ZERO if find_constant(start) == 0 else start, extent_between(start, stop), dtype or stop.dtype
