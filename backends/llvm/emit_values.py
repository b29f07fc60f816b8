"""LLVM text for the graph's constants and pure nodes. Nothing here is about memory or control flow."""

from __future__ import annotations

import functools
from collections.abc import Callable

from loopwright.backends.llvm.types import literal, type_suffix, type_text
from loopwright.backends.microops.nodes import ANY_LANE, Node, Op
from loopwright.ir.dtypes import BITS, is_float, is_signed

#: Gives the symbol of a math function for (name, dtype, lanes), and the definitions that it needs by symbol.
MathLibrary = Callable[[str, str, int], tuple[str, dict[str, str]]]

#: For a float, a signed integer and an unsigned one.
_INSTRUCTIONS = {
    Op.ADD: ("fadd", "add", "add"),
    Op.SUBTRACT: ("fsub", "sub", "sub"),
    Op.MULTIPLY: ("fmul", "mul", "mul"),
    Op.DIVIDE: ("fdiv", "sdiv", "udiv"),
    Op.REMAINDER: ("", "srem", "urem"),
    Op.AND: ("", "and", "and"),
    Op.OR: ("", "or", "or"),
    Op.XOR: ("", "xor", "xor"),
    Op.SHIFT_LEFT: ("", "shl", "shl"),
    Op.SHIFT_RIGHT: ("", "ashr", "lshr"),
    Op.LESS: ("fcmp olt", "icmp slt", "icmp ult"),
    Op.LESS_EQUAL: ("fcmp ole", "icmp sle", "icmp ule"),
    Op.EQUAL: ("fcmp oeq", "icmp eq", "icmp eq"),
    Op.NOT_EQUAL: ("fcmp une", "icmp ne", "icmp ne"),
}
_COLUMNS = {dtype: 0 if is_float(dtype) else 1 if is_signed(dtype) else 2 for dtype in BITS}


def name(node: Node) -> str:
    if node.op is not Op.CONSTANT:
        return f"%v{node.number}"
    if node.lanes == 1:
        return literal(node.argument, node.dtype)
    element = type_text(node.dtype)
    if type(node.argument) is not tuple:
        return f"splat ({element} {literal(node.argument, node.dtype)})"
    return f"<{', '.join([f'{element} {literal(value, node.dtype)}' for value in node.argument])}>"


def typed(node: Node) -> str:
    return f"{type_text(node.dtype, node.lanes)} {name(node)}"


def address_text(node: Node) -> str:
    pointer, count = node.operands
    return f"getelementptr {type_text(node.argument)}, ptr {name(pointer)}, {typed(count)}"


@functools.lru_cache(maxsize=256)
def positions_text(positions: tuple[int, ...]) -> str:
    return (
        f"<{len(positions)} x i32> <{', '.join(['i32 poison' if at == ANY_LANE else f'i32 {at}' for at in positions])}>"
    )


def shuffle_text(node: Node) -> str:
    first = node.operands[0]
    second = typed(node.operands[1]) if len(node.operands) > 1 else f"{type_text(first.dtype, first.lanes)} poison"
    return f"shufflevector {typed(first)}, {second}, {positions_text(node.argument)}"


class ValueWriter:
    """Appends to `lines`, and collects in `declarations` what those need, by symbol."""

    def __init__(self, lines: list[str], declarations: dict[str, str], math: MathLibrary) -> None:
        self.lines = lines
        self.declarations = declarations
        self._math = math
        self.handlers: dict[Op, Callable[[Node], object]] = {
            **dict.fromkeys(_INSTRUCTIONS, self._binary),
            **dict.fromkeys((Op.MINIMUM, Op.MAXIMUM), self._extreme),
            Op.MULTIPLY_ADD: self._multiply_add,
            Op.MULTIPLY_HIGH: self._multiply_high,
            Op.MULTIPLY_SATURATING: self._multiply_saturating,
            Op.NEGATE: lambda node: self.define(node, f"fneg {typed(node.operands[0])}"),
            Op.ABSOLUTE: lambda node: self._intrinsic(node, "fabs"),
            Op.MATH: self._call_math,
            Op.SELECT: lambda node: self.define(node, f"select {', '.join(map(typed, node.operands))}"),
            Op.CONVERT: self._convert,
            Op.SPLAT: lambda node: self.splat(node, typed(node.operands[0]), node),
            Op.EXTRACT: lambda node: self.define(
                node, f"extractelement {typed(node.operands[0])}, i32 {node.argument}"
            ),
            Op.SHUFFLE: lambda node: self.define(node, shuffle_text(node)),
            Op.ANY: self._any,
            Op.ADDRESS: lambda node: self.define(node, address_text(node)),
        }

    def define(self, node: Node, instruction: str, suffix: str = "") -> str:
        """Name the result after `node`, with `suffix` if it is only a step towards it."""
        result = f"%v{node.number}{suffix}"
        self.lines.append(f"  {result} = {instruction}")
        return result

    def call(self, result: str, symbol: str, *arguments: tuple[str, str]) -> str:
        """The text of a call to a function that is declared here. An argument is its type and its value."""
        if symbol not in self.declarations:
            self.declarations[symbol] = f"declare {result} @{symbol}({', '.join(kind for kind, _ in arguments)})"
        return f"call {result} @{symbol}({', '.join([f'{kind} {value}' for kind, value in arguments])})"

    def _binary(self, node: Node) -> None:
        a, b = node.operands
        instruction = _INSTRUCTIONS[node.op][_COLUMNS[a.dtype]]
        self.lines.append(f"  %v{node.number} = {instruction} {typed(a)}, {name(b)}")

    def _intrinsic(self, node: Node, function: str) -> None:
        kind, symbol = type_text(node.dtype, node.lanes), f"llvm.{function}.{type_suffix(node.dtype, node.lanes)}"
        self.define(node, self.call(kind, symbol, *((kind, name(operand)) for operand in node.operands)))

    def _multiply_add(self, node: Node) -> None:
        """One rounding on every target that has the instruction, and two on the others."""
        kind, symbol = type_text(node.dtype, node.lanes), f"llvm.fmuladd.{type_suffix(node.dtype, node.lanes)}"
        values = [
            self.define(node, f"fneg {typed(operand)}", f".negated{at}") if node.argument[at] else name(operand)
            for at, operand in enumerate(node.operands)
        ]
        self.define(node, self.call(kind, symbol, *((kind, value) for value in values)))

    def _extreme(self, node: Node) -> None:
        word = "min" if node.op is Op.MINIMUM else "max"
        sign = "s" if is_signed(node.dtype) else "u"
        self._intrinsic(node, f"{word}imum" if is_float(node.dtype) else sign + word)

    def _wide_product(self, node: Node) -> str:
        wide = []
        for at, side in enumerate(node.operands):
            # Without the freeze, LLVM widens a division that gave this side, into a call to a library that we lack.
            frozen = self.define(node, f"freeze {typed(side)}", f".frozen{at}")
            wide.append(self.define(node, f"zext i64 {frozen} to i128", f".wide{at}"))
        return self.define(node, f"mul i128 {', '.join(wide)}", ".wide")

    def _multiply_high(self, node: Node) -> None:
        self.define(
            node, f"trunc i128 {self.define(node, f'lshr i128 {self._wide_product(node)}, 64', '.high')} to i64"
        )

    def _multiply_saturating(self, node: Node) -> None:
        capped = self.call("i128", "llvm.umin.i128", ("i128", self._wide_product(node)), ("i128", str(2**63 - 1)))
        self.define(node, f"trunc i128 {self.define(node, capped, '.capped')} to i64")

    def _call_math(self, node: Node) -> None:
        symbol, definitions = self._math(node.argument, node.dtype, node.lanes)
        self.declarations.update(definitions)
        self.define(node, f"call {type_text(node.dtype, node.lanes)} @{symbol}({', '.join(map(typed, node.operands))})")

    def _convert(self, node: Node) -> None:
        value = node.operands[0]
        source, target = value.dtype, node.dtype
        if is_float(source) != is_float(target):
            sign = "s" if is_signed(source) or is_signed(target) else "u"
            instruction = f"fpto{sign}i" if is_float(source) else f"{sign}itofp"
        elif BITS[source] == BITS[target]:
            instruction = "bitcast"
        elif BITS[source] > BITS[target]:
            instruction = "fptrunc" if is_float(source) else "trunc"
        else:
            instruction = "fpext" if is_float(source) else "sext" if is_signed(source) else "zext"
        self.define(node, f"{instruction} {typed(value)} to {type_text(target, node.lanes)}")

    def splat(self, node: Node, element: str, model: Node, suffix: str = "") -> str:
        """A vector like `model`, with the typed `element` in each lane."""
        kind = type_text(model.dtype, model.lanes)
        first = self.define(node, f"insertelement {kind} poison, {element}, i32 0", ".first")
        spread = f"shufflevector {kind} {first}, {kind} poison, <{model.lanes} x i32> zeroinitializer"
        return self.define(node, spread, suffix)

    def _any(self, node: Node) -> None:
        mask = node.operands[0]
        bits = self.define(node, f"bitcast {typed(mask)} to i{mask.lanes}", ".bits")
        self.define(node, f"icmp ne i{mask.lanes} {bits}, 0")
