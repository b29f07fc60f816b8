"""Expression nodes. Variables and buffers compare by identity, constants by type and bits, the rest by structure.

An integer expression means one of two things, by where it stands:

- *Index arithmetic* is exact. It is whatever `is_index` accepts, standing as a subscript, an extent or a binding,
  or on both sides of a comparison.
- Anything else is *data*, and wraps in its own type. A `Cast` always ends index arithmetic, unless it only widens
  a variable.

Expressions are graphs: they may share nodes and be thousands deep. A node learns its hash, and whether it is index
arithmetic, from its operands when it is made. None is ever changed.

The constructors check nothing. `loopwright.ir.operators` builds well-typed nodes from mixed operands.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Final, SupportsIndex

import attrs

from loopwright.ir.dtypes import BITS, is_float, is_integer, is_signed, load_types
from loopwright.ir.graph import GraphNode, Recipe
from loopwright.ir.hooks import to_text

ARITHMETIC = frozenset({"+", "-", "*", "/", "//", "%", "truncdiv", "truncmod", "min", "max"})
BITWISE = frozenset({"&", "|", "^", "<<", ">>"})
COMPARISONS = frozenset({"<", "<=", ">", ">=", "==", "!="})
LOGICAL = frozenset({"and", "or"})
INDEX_OPERATORS = frozenset({"+", "-", "*", "//", "%", "min", "max"})
_INDEX_TYPES = frozenset({"int32", "int64"})
#: Operations no higher than this are compared by recursion, which is quicker.
_SHALLOW = 5

#: Functions from floats to a float of the same type, with their number of arguments. `round` ties to even.
MATH_FUNCTIONS = {
    **dict.fromkeys(("exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "sqrt", "rsqrt"), 1),
    **dict.fromkeys(("tanh", "sigmoid", "erf", "sin", "cos", "tan", "floor", "ceil", "trunc", "round"), 1),
    **dict.fromkeys(("asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "expm1", "cbrt"), 1),
    "erfc": 1,
    **dict.fromkeys(("pow", "fmod", "atan2", "hypot", "copysign", "nextafter", "ldexp"), 2),
}
#: Functions of an integer's bits: the ones, the leading zeros and the trailing zeros. All bits of 0 count as both.
BIT_COUNTS = ("popcount", "clz", "ctz")


class Expr:
    """A value of type `dtype`."""

    __slots__ = ()
    dtype: str
    if TYPE_CHECKING:

        @property
        def operands(self) -> tuple[Expr, ...]: ...

        @property
        def is_index(self) -> bool: ...

        @property
        def _height(self) -> int: ...

    else:  # A class attribute or a slot is read several times faster than a property.
        operands = ()
        is_index = False
        _height = 0

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return self

    def __str__(self) -> str:
        return to_text(self)


class _Declared:
    """NumPy knows the type of each one that exists, whether it was made or unpickled."""

    __slots__ = ()
    dtype: str

    def __attrs_post_init__(self) -> None:
        load_types(self.dtype)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _unpickle, (type(self), self.dtype), self.__getstate__()


def _unpickle(kind: type[_Declared], dtype: str) -> _Declared:
    load_types(dtype)
    return object.__new__(kind)


@attrs.frozen(eq=False)
class Var(_Declared, Expr):
    """A loop variable, a block iterator, a size, a scalar parameter or a let-bound value."""

    name: str
    dtype: str = "int32"

    @property
    def shape(self) -> tuple[Expr, ...]:
        """Empty, so that a scalar parameter reads like a buffer parameter."""
        return ()

    @property
    def is_index(self) -> bool:
        return self.dtype in _INDEX_TYPES


@attrs.frozen(eq=False, repr=False)
class Const(Expr):
    """A literal, already rounded or wrapped to `dtype`. An integer one also equals the Python int of its value."""

    value: Any
    dtype: str = "int32"

    @property
    def is_index(self) -> bool:
        return self.dtype in _INDEX_TYPES

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Const):
            return isinstance(other, int) and not is_float(self.dtype) and self.value == other
        if self.dtype != other.dtype:
            return False
        if is_float(self.dtype):
            return struct.pack("d", self.value) == struct.pack("d", other.value)
        return bool(self.value == other.value)

    def __hash__(self) -> int:
        return hash(self.value) if self.value == self.value else 0

    def __index__(self) -> int:
        if is_float(self.dtype):
            raise TypeError(f"the {self.dtype} constant {self.value} is not an integer")
        return int(self.value)

    def __repr__(self) -> str:
        return repr(self.value) if self.dtype in ("int32", "bool") else f"{self.dtype}({self.value!r})"


TRUE = Const(True, "bool")
FALSE = Const(False, "bool")
ZERO = Const(0)
ONE = Const(1)


@attrs.frozen(eq=False)
class Buffer(_Declared):
    """An array. `strides` count elements; None means compact, with the last axis fastest."""

    name: str
    shape: tuple[Expr, ...]
    dtype: str = "float32"
    scope: str = "global"
    strides: tuple[Expr, ...] | None = None

    @property
    def shape_and_strides(self) -> tuple[Expr, ...]:
        """Every expression in its declaration."""
        return (*self.shape, *(self.strides or ()))


class Operation(Expr, GraphNode):
    """A node that is equal to any other of its class with the same `_label` and equal operands.

    These are made too often to be frozen at run time. Their fields are `Final` instead.
    """

    __slots__ = ("_hash", "_height", "_label", "_twins", "dtype", "operands")
    __match_args__: ClassVar[tuple[str, ...]] = ()
    operands: tuple[Expr, ...]
    _hash: int
    #: The most operations inside one another in it, outside normal forms.
    _height: int
    _label: object
    #: A mark that nodes share once they are found equal, so that no two graphs are compared twice.
    _twins: object

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if type(other) is not type(self) or self._hash != other._hash:
            return False
        if self._height > _SHALLOW:
            return _are_equal(self, other)
        return self._label == other._label and self.operands == other.operands

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self})"

    def recipe(self) -> Recipe:
        blank = self.with_operands((ZERO,) * len(self.operands))
        return from_fields, (type(self), tuple(getattr(blank, name) for name in self.__match_args__)), self.operands

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Open a pickle of the first release, which held each node by its fields."""
        type(self).__init__(self, *(fields[name] for name in self.__match_args__))


def from_fields(kind: Callable[..., Operation], fields: tuple[Any, ...], *operands: Expr) -> Expr:
    return kind(*fields).with_operands(operands)


def _height_over(operands: tuple[Expr, ...]) -> int:
    height = 0
    for operand in operands:
        if operand._height > height:
            height = operand._height
    return height + 1


def _are_equal(first: Operation, second: Operation) -> bool:
    pending = [(first, second)]
    matched: dict[tuple[int, int], tuple[Operation, Operation]] = {}
    while pending:
        a, b = pair = pending.pop()
        if (a._twins is not None and a._twins is b._twins) or (key := (id(a), id(b))) in matched:
            continue
        if type(a) is not type(b) or a._hash != b._hash or a._label != b._label or len(a.operands) != len(b.operands):
            return False
        matched[key] = pair
        for x, y in zip(a.operands, b.operands):  # noqa: B905 - the keyword is slow
            if x is y:
                continue
            if isinstance(x, Operation) and isinstance(y, Operation):
                pending.append((x, y))
            elif x != y:
                return False
    for a, b in matched.values():
        a._twins = b._twins = a._twins or b._twins or object()
    return True


class Binary(Operation):
    """`a op b`, for operands of one type. `dtype` is bool for a comparison, and otherwise the operands' type.

    `//` and `%` floor, and an integer division by zero gives 0. `min` and `max` propagate NaN. A shift by a negative
    count or by the width or more shifts everything out. `and` and `or` evaluate `b` only when it decides the result.
    """

    __slots__ = ("a", "b", "is_index", "op")
    __match_args__ = ("op", "a", "b", "dtype")
    is_index: bool

    def __init__(self, op: str, a: Expr, b: Expr, dtype: str) -> None:
        self.op: Final = op
        self.a: Final = a
        self.b: Final = b
        self.is_index = op in INDEX_OPERATORS and a.is_index and b.is_index
        self.dtype, self.operands, self._label, self._twins = dtype, (a, b), (op, dtype), None
        self._hash, self._height = hash((op, a, b)), (a._height if a._height > b._height else b._height) + 1

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return Binary(self.op, operands[0], operands[1], self.dtype)


class Call(Operation):
    """One of `MATH_FUNCTIONS` or `BIT_COUNTS`, or "neg", "abs", "not", "~", "isnan" or "reinterpret", of `args`.

    "pow" also takes integers. "reinterpret" reads the bits of a float as an integer `dtype`, or the reverse.
    """

    __slots__ = ("args", "op")
    __match_args__ = ("op", "args", "dtype")

    def __init__(self, op: str, args: tuple[Expr, ...], dtype: str) -> None:
        self.op: Final = op
        self.args: Final = args
        self.dtype, self.operands, self._label, self._twins = dtype, args, (op, dtype), None
        self._hash, self._height = hash((op, args)), _height_over(args)

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return Call(self.op, operands, self.dtype)


class Cast(Operation):
    """`value` as `dtype`. Integers wrap. A float truncates to an integer and saturates, with NaN giving 0."""

    __slots__ = ("is_index", "value")
    __match_args__ = ("dtype", "value")
    is_index: bool

    def __init__(self, dtype: str, value: Expr) -> None:
        self.value: Final = value
        self.is_index = type(value) is Var and value.is_index and is_signed(dtype) and BITS[dtype] > BITS[value.dtype]
        self.dtype, self.operands, self._label, self._twins = dtype, (value,), dtype, None
        self._hash, self._height = hash((dtype, value)), value._height + 1

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return Cast(self.dtype, operands[0])


class Select(Operation):
    """A choice of two values. A `lazy` one (`T.if_then_else`) evaluates only the chosen side, so it guards loads."""

    __slots__ = ("condition", "if_false", "if_true", "lazy")
    __match_args__ = ("condition", "if_true", "if_false", "lazy")

    def __init__(self, condition: Expr, if_true: Expr, if_false: Expr, lazy: bool = False) -> None:
        self.condition: Final = condition
        self.if_true: Final = if_true
        self.if_false: Final = if_false
        self.lazy: Final = lazy
        self.dtype, self.operands, self._label, self._twins = if_true.dtype, (condition, if_true, if_false), lazy, None
        self._hash, self._height = hash(self.operands), _height_over(self.operands)

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return Select(operands[0], operands[1], operands[2], self.lazy)


class Load(Operation):
    """The element of `buffer` at `indices`."""

    __slots__ = ("buffer", "indices")
    __match_args__ = ("buffer", "indices")

    def __init__(self, buffer: Buffer, indices: tuple[Expr, ...]) -> None:
        self.buffer: Final = buffer
        self.indices: Final = indices
        self.dtype, self.operands, self._label, self._twins = buffer.dtype, indices, buffer, None
        self._hash, self._height = hash((buffer, indices)), _height_over(indices)

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return Load(self.buffer, operands)


class NormalForm(Expr, GraphNode):
    """Index arithmetic that is held in normal form. `loopwright.ir.arith.index.Index` is the only kind."""

    __slots__ = ()
    is_index = True

    def tree(self, dtype: str | None = None) -> Expr:
        """The same value as a well-typed tree of the other nodes, for printing and interpreting."""
        raise AssertionError("only Index is a normal form")


def is_index_type(dtype: str) -> bool:
    """Whether a variable of this type can take part in index arithmetic."""
    return dtype in _INDEX_TYPES


def is_index(expr: Expr) -> bool:
    """Whether `expr` is made only of int32 or int64 variables and constants, joined by `INDEX_OPERATORS`."""
    return expr.is_index


def integer(value: int) -> Const:
    """An index constant, int32 where that holds it."""
    return Const(value, "int32" if -(2**31) <= value < 2**31 else "int64")


def find_constant(expr: Expr) -> int | None:
    """The value of an integer literal."""
    return int(expr.value) if isinstance(expr, Const) and is_integer(expr.dtype) else None
