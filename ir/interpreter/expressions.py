"""Turns expressions into closures over a frame, a list with one slot for each variable and each buffer.

The closures of a small expression call one another. Those of a large one are steps, each run at most once for one
value of the whole, that pass their results through a list.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from loopwright.ir.arith.atoms import inner_atoms
from loopwright.ir.arith.index import Atom, Digit, Extreme, Index, Opaque, Product, Quotient, Remainder
from loopwright.ir.dtypes import is_float
from loopwright.ir.errors import KernelError
from loopwright.ir.expr import LOGICAL, Binary, Buffer, Call, Cast, Const, Expr, Load, Select, Var, is_index
from loopwright.ir.graph import fold
from loopwright.ir.interpreter.arithmetic import (
    COMPARE,
    ON_FLOATS,
    ON_INTEGERS,
    Dyadic,
    conversion,
    function_of,
    narrowing,
)

#: A buffer's slot holds the flat list of its elements, and the next slot holds its shape.
Frame = list[Any]
Closure = Callable[[Frame], Any]
#: A method that compiles a node in one of its meanings.
_Meaning = Callable[[Any], Closure]

_MAX_NESTED_NODES, _MAX_NESTED_DEPTH = 400, 40


class _NotEvaluatedError(Exception):
    """A guarded operand, whose step is the argument, turns out to be needed."""


class _Steps:
    """The nodes of one large expression, numbered from the whole, which is 0."""

    def __init__(self) -> None:
        self._nodes: list[tuple[_Meaning, Any]] = []
        self._numbers: dict[tuple[_Meaning, Any], int] = {}
        self._needs: list[list[int]] = []  # For each step, the operands that it always evaluates.
        self._results: list[Any] = []

    def operand(self, meaning: _Meaning, node: Any, is_guarded: bool) -> Closure:
        """Reads the result of a step. Which step needs it is known from the order of compiling."""
        number, results = self._numbers.setdefault((meaning, node), len(self._nodes)), self._results
        if number == len(self._nodes):
            self._nodes.append((meaning, node))
        if not is_guarded:
            self._needs[-1].append(number)

        def read(frame: Frame) -> Any:
            if (result := results[number]) is None:
                raise _NotEvaluatedError(number)
            return result

        return read

    def compile(self, meaning: _Meaning, whole: Any) -> Closure:
        self._nodes.append((meaning, whole))
        steps = []
        for meaning, node in self._nodes:  # Compiling one appends its new operands.
            self._needs.append([])
            steps.append(meaning(node))
        needs, results, blank = self._needs, self._results, [None] * len(steps)
        always: list[int] = []
        fold(0, lambda number, _: always.append(number), needs.__getitem__)
        always.reverse()

        def run(frame: Frame) -> Any:
            results[:] = blank
            pending = always.copy()
            while pending:
                try:
                    if results[number := pending[-1]] is None:
                        results[number] = steps[number](frame)
                    pending.pop()
                except _NotEvaluatedError as missing:
                    pending += [*missing.args, *needs[missing.args[0]]]
            return results[0]

        return run


def _is_small(expr: Expr) -> bool:
    level: list[Any] = [expr]
    count = 0
    for _ in range(_MAX_NESTED_DEPTH):
        level = [inner for node in level for inner in _parts(node)]
        if not level or (count := count + len(level)) > _MAX_NESTED_NODES:
            break
    return not level


def _parts(node: Expr | Atom) -> Iterable[Expr | Atom]:
    if isinstance(node, Expr):
        return node.terms if isinstance(node, Index) else node.operands
    return (node.expr,) if isinstance(node, Opaque) else inner_atoms(node)


class ExpressionCompiler:
    """Compiles the expressions of one program, and lays out its frame."""

    def __init__(self) -> None:
        self.frame_size = 0
        self._slots: dict[Var | Buffer, int] = {}
        #: While an expression is compiled, one of these says how.
        self._is_nested = False
        self._steps: _Steps | None = None

    def slot(self, item: Var | Buffer) -> int:
        if item not in self._slots:
            self._slots[item] = self.frame_size
            self.frame_size += 2 if isinstance(item, Buffer) else 1
        return self._slots[item]

    def index(self, expr: Expr) -> Closure:
        """A subscript, an extent or a binding."""
        return self._compile(self._exact if expr.is_index else self._data, expr)

    def data(self, expr: Expr, is_guarded: bool = False) -> Closure:
        """A value or a condition. A guarded one is an operand that may not be evaluated."""
        return self._compile(self._data, expr, is_guarded)

    def _compile(self, meaning: _Meaning, node: Any, is_guarded: bool = False) -> Closure:
        if isinstance(node, (Var, Const)) or self._is_nested:
            return meaning(node)
        if self._steps is not None:
            return self._steps.operand(meaning, node, is_guarded)
        self._steps, self._is_nested = (None, True) if _is_small(node) else (_Steps(), False)
        closure = meaning(node) if self._steps is None else self._steps.compile(meaning, node)
        self._steps, self._is_nested = None, False
        return closure

    def _exact(self, expr: Expr) -> Closure:
        match expr:
            case Index():
                return self._sum(expr)
            case Binary():
                return _apply(ON_INTEGERS[expr.op], self.index(expr.a), self.index(expr.b))
            case Cast():
                return self.index(expr.value)
        return self._data(expr)

    def _sum(self, index: Index) -> Closure:
        constant = index.constant
        simple = [(self.slot(atom), scale) for atom, scale in index.terms.items() if isinstance(atom, Var)]
        compound = [(self._compile(self._atom, a), scale) for a, scale in index.terms.items() if not isinstance(a, Var)]

        def total(frame: Frame) -> int:
            value: int = constant
            for slot, scale in simple:
                value += frame[slot] * scale
            for term, scale in compound:
                value += term(frame) * scale
            return value

        return total

    def _atom(self, atom: Atom) -> Closure:
        match atom:
            case Digit(divisor=divisor, modulus=modulus):
                source = self._sum(atom.source)
                if modulus is None:
                    return lambda frame: source(frame) // divisor
                return lambda frame: source(frame) // divisor % modulus
            case Quotient() | Remainder():
                function = ON_INTEGERS["//" if isinstance(atom, Quotient) else "%"]
                return _apply(function, self._sum(atom.source), self._sum(atom.divisor))
            case Extreme():
                return _apply(ON_INTEGERS[atom.op], self._sum(atom.a), self._sum(atom.b))
            case Product():
                factors = [self._compile(self._atom, factor) for factor in atom.factors]
                return lambda frame: math.prod([factor(frame) for factor in factors])
            case Opaque():
                return self.data(atom.expr)
        return self._data(atom)

    def _data(self, expr: Expr) -> Closure:
        match expr:
            case Var():
                slot = self.slot(expr)
                return lambda frame: frame[slot]
            case Const(value=constant):
                return lambda frame: constant
            case Load():
                slot, offset = self.slot(expr.buffer), self.offset(expr.buffer, expr.indices, "reads")
                return lambda frame: frame[slot][offset(frame)]
            case Binary():
                return self._binary(expr)
            case Call():
                function, narrow = function_of(expr.op, expr.args[0].dtype, expr.dtype), narrowing(expr.dtype)
                args = [self.data(arg) for arg in expr.args]
                return lambda frame: narrow(function(*[arg(frame) for arg in args]))
            case Cast():
                convert, value = conversion(expr.value.dtype, expr.dtype), self.data(expr.value)
                return lambda frame: convert(value(frame))
            case Select():
                test = self.data(expr.condition)
                if_true, if_false = self.data(expr.if_true, expr.lazy), self.data(expr.if_false, expr.lazy)
                if expr.lazy:
                    return lambda frame: if_true(frame) if test(frame) else if_false(frame)
                return lambda frame: (if_false(frame), if_true(frame))[test(frame)]
            case Index():
                narrow, value = narrowing(expr.dtype), self._sum(expr)
                return lambda frame: narrow(value(frame))
        raise AssertionError(f"cannot interpret a {type(expr).__name__}")

    def _binary(self, expr: Binary) -> Closure:
        if expr.op in COMPARE and is_index(expr.a) and is_index(expr.b):
            return _apply(COMPARE[expr.op], self.index(expr.a), self.index(expr.b))
        a, b = self.data(expr.a), self.data(expr.b, expr.op in LOGICAL)
        if expr.op in COMPARE:
            return _apply(COMPARE[expr.op], a, b)
        if expr.op == "and":
            return lambda frame: a(frame) and b(frame)
        if expr.op == "or":
            return lambda frame: a(frame) or b(frame)
        function, narrow = (ON_FLOATS if is_float(expr.dtype) else ON_INTEGERS)[expr.op], narrowing(expr.dtype)
        return lambda frame: narrow(function(a(frame), b(frame)))

    def offset(self, buffer: Buffer, indices: tuple[Expr, ...], verb: str) -> Closure:
        """The position of an element in the buffer's flat list, after a check of every subscript."""
        subscripts, shape_slot = [self.index(index) for index in indices], self.slot(buffer) + 1

        def fail(frame: Frame) -> NoReturn:
            place = f"{buffer.name}[{', '.join(str(subscript(frame)) for subscript in subscripts)}]"
            raise KernelError(f"the program {verb} {place}, which is out of bounds for the shape {frame[shape_slot]}")

        def of_matrix(frame: Frame) -> Any:
            rows, columns = frame[shape_slot]
            row, column = subscripts[0](frame), subscripts[1](frame)
            return row * columns + column if 0 <= row < rows and 0 <= column < columns else fail(frame)

        def of_any_rank(frame: Frame) -> int:
            position = 0
            for subscript, size in zip(subscripts, frame[shape_slot]):  # noqa: B905 - the keyword is slow
                if not 0 <= (value := subscript(frame)) < size:
                    fail(frame)
                position = position * size + value
            return position

        return of_matrix if len(indices) == 2 else of_any_rank


def _apply(function: Dyadic, a: Closure, b: Closure) -> Closure:
    return lambda frame: function(a(frame), b(frame))


def evaluate_index(expr: Expr, values: Mapping[Var, Any]) -> int:
    """The value of an extent, given those of its variables."""
    if isinstance(expr, Const):
        return int(expr.value)
    compiler = ExpressionCompiler()
    for var in values:
        compiler.slot(var)
    return int(compiler.index(expr)(list(values.values())))
