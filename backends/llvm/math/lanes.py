"""Vector arithmetic in Python syntax that writes itself down as LLVM IR.

No instruction carries fast-math flags, so every rounding happens as written, except in `multiply_add`.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from loopwright.backends.llvm.types import literal, type_suffix, type_text
from loopwright.ir.dtypes import is_float

_SAME_WIDTH = {f"{a}{bits}": f"{b}{bits}" for a, b in (("float", "int"), ("int", "float")) for bits in (16, 32, 64)}


class Writer:
    """The instructions of one function on vectors of `count` lanes. One lane is a scalar."""

    def __init__(self, count: int, has_fma: bool) -> None:
        self.count, self.has_fma = count, has_fma
        self.lines: list[str] = []

    def type_of(self, dtype: str) -> str:
        return type_text(dtype, self.count)

    def suffix_of(self, dtype: str) -> str:
        return type_suffix(dtype, self.count)

    def emit(self, dtype: str, instruction: str) -> Lanes:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {instruction}")
        return Lanes(self, dtype, name)

    def constant(self, dtype: str, value: float) -> Lanes:
        text = literal(value, dtype)
        return Lanes(self, dtype, text if self.count == 1 else f"splat ({type_text(dtype)} {text})")


@attrs.frozen(eq=False)
class Lanes:
    """A vector value. Comparisons are for floats, and false on NaN; `>>` shifts in zeros."""

    writer: Writer
    dtype: str
    name: str

    def __str__(self) -> str:
        return f"{self.writer.type_of(self.dtype)} {self.name}"

    def like(self, value: Lanes | float) -> Lanes:
        return value if isinstance(value, Lanes) else self.writer.constant(self.dtype, value)

    def _apply(self, opcode: str, other: Lanes | float, dtype: str | None = None) -> Lanes:
        prefix = "f" if is_float(self.dtype) else ""
        return self.writer.emit(dtype or self.dtype, f"{prefix}{opcode} {self}, {self.like(other).name}")

    def __add__(self, other: Lanes | float) -> Lanes:
        return self._apply("add", other)

    def __sub__(self, other: Lanes | float) -> Lanes:
        return self._apply("sub", other)

    def __rsub__(self, other: float) -> Lanes:
        return self.like(other) - self

    def __mul__(self, other: Lanes | float) -> Lanes:
        return self._apply("mul", other)

    def __truediv__(self, other: Lanes | float) -> Lanes:
        return self._apply("div", other)

    def __rtruediv__(self, other: float) -> Lanes:
        return self.like(other) / self

    def __mod__(self, other: Lanes) -> Lanes:
        return self._apply("rem", other)

    def __and__(self, other: Lanes | int) -> Lanes:
        return self._apply("and", other)

    def __or__(self, other: Lanes | int) -> Lanes:
        return self._apply("or", other)

    def __xor__(self, other: Lanes | int) -> Lanes:
        return self._apply("xor", other)

    def __lshift__(self, count: int) -> Lanes:
        return self._apply("shl", count)

    def __rshift__(self, count: int) -> Lanes:
        return self._apply("lshr", count)

    def __lt__(self, other: Lanes | float) -> Lanes:
        return self._apply("cmp olt", other, "bool")

    def __gt__(self, other: Lanes | float) -> Lanes:
        return self._apply("cmp ogt", other, "bool")

    def equals(self, other: Lanes | float) -> Lanes:
        return self._apply("cmp oeq", other, "bool")

    def differs(self, other: Lanes | float) -> Lanes:
        """True on NaN."""
        return self._apply("cmp une", other, "bool")

    def is_odd(self) -> Lanes:
        return self.convert("trunc", "bool")

    def __neg__(self) -> Lanes:
        return self.writer.emit(self.dtype, f"fneg {self}")

    def __abs__(self) -> Lanes:
        return self.intrinsic("fabs")

    def intrinsic(self, name: str, *others: Lanes | float) -> Lanes:
        return self.call(f"llvm.{name}.{self.writer.suffix_of(self.dtype)}", *others)

    def call(self, symbol: str, *others: Lanes | float) -> Lanes:
        arguments = ", ".join(str(self.like(value)) for value in (self, *others))
        return self.writer.emit(self.dtype, f"call {self.writer.type_of(self.dtype)} @{symbol}({arguments})")

    def convert(self, opcode: str, dtype: str) -> Lanes:
        return self.writer.emit(dtype, f"{opcode} {self} to {self.writer.type_of(dtype)}")

    def reinterpret(self) -> Lanes:
        """A float's bits as an integer, or the reverse."""
        return self.convert("bitcast", _SAME_WIDTH[self.dtype])

    def multiply_add(self, factor: Lanes | float, addend: Lanes | float) -> Lanes:
        """`self * factor + addend`, fused if the target can."""
        return self.intrinsic("fmuladd", factor, addend)

    def replace(self, condition: Lanes, value: Lanes | float) -> Lanes:
        """`value` in the lanes where `condition` holds."""
        return self.writer.emit(self.dtype, f"select {condition}, {self.like(value)}, {self}")

    def at_least(self, low: float) -> Lanes:
        """NaN passes through, here and in `at_most`."""
        return self.replace(self < low, low)

    def at_most(self, high: float) -> Lanes:
        return self.replace(self > high, high)

    def polynomial(self, coefficients: Sequence[float]) -> Lanes:
        """For coefficients with the lowest power first. Pairing them halves the chain that Horner's rule waits on."""
        terms, variable = [self.like(coefficient) for coefficient in coefficients], self
        while len(terms) > 4:
            pairs = [terms[start : start + 2] for start in range(0, len(terms), 2)]
            terms = [variable.multiply_add(pair[1], pair[0]) if pair[1:] else pair[0] for pair in pairs]
            variable = variable * variable
        total = terms.pop()
        for term in reversed(terms):
            total = total.multiply_add(variable, term)
        return total

    def horner(self, coefficients: Sequence[float]) -> Lanes:
        """`polynomial`, for terms that cancel. The largest are added last, and one at a time."""
        total = self.polynomial(coefficients[3:])
        for coefficient in reversed(coefficients[:3]):
            total = total.multiply_add(self, coefficient)
        return total


def exact_sum(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    """The rounded sum, and what the rounding lost."""
    total = a + b
    part_of_b = total - a
    return total, (a - (total - part_of_b)) + (b - part_of_b)


def exact_product(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    """The rounded product of float64 values, and what the rounding lost."""
    product = a * b
    if a.writer.has_fma:
        return product, a.intrinsic("fma", b, -product)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(value: Lanes) -> tuple[Lanes, Lanes]:
    stretched = value * (2.0**27 + 1)
    high = stretched - (stretched - value)
    return high, value - high
