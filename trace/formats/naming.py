"""The names that random variables have in files: giving them out for writing, and looking them up for reading."""

from __future__ import annotations

import ast
import operator
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from loopwright.ir.errors import TraceError, brief
from loopwright.trace.instruction import Instruction, check_name
from loopwright.trace.kinds import InstructionKind, kind_named
from loopwright.trace.limits import INTEGERS, MAX_INSTRUCTIONS
from loopwright.trace.values import MismatchError
from loopwright.trace.variables import OPERATORS, Arithmetic, BlockRV, ExprRV, RandomVariable

SYMBOLS: dict[type[ast.operator], str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%"}


def name_variables(insts: Iterable[Instruction]) -> dict[RandomVariable, str]:
    """TVM's names for all outputs: b, l or v, and one counter for the three."""
    outputs = (output for inst in insts for output in inst.outputs)
    return {output: f"{output.prefix}{number}" for number, output in enumerate(outputs)}


def parse_python(text: str) -> ast.Module:
    """The syntax tree of `text`, which is never run. Raises only SyntaxError."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (RecursionError, MemoryError):
        raise SyntaxError("it is nested too deeply") from None
    except ValueError as error:
        raise SyntaxError(str(error)) from None


def combine(symbol: str, a: object, b: object) -> ExprRV | int:
    """`a symbol b` as a file wrote it. Constants are folded."""
    if isinstance(a, int) and isinstance(b, int):
        if (b == 0 and symbol in ("//", "%")) or (value := OPERATORS[symbol](a, b)) not in INTEGERS:
            raise MismatchError(f"{brief(a)} {symbol} {brief(b)} is not a 64-bit integer")
        return value
    if not isinstance(a, ExprRV | int) or not isinstance(b, ExprRV | int):
        raise MismatchError(f"`{symbol}` takes integers, not {brief(a)} and {brief(b)}")
    return Arithmetic(symbol, a if isinstance(a, ExprRV) else int(a), b if isinstance(b, ExprRV) else int(b))


class Reading:
    """A trace that is being read: its instructions so far, and what each name stands for."""

    def __init__(self) -> None:
        self.insts: list[Instruction] = []
        self.decisions: dict[Instruction, Any] = {}
        self.names: dict[str, Any] = {}
        #: Each call's kind with the names of the arguments that the file gave, which tell its release.
        self.calls: list[tuple[InstructionKind, Iterable[str]]] = []
        self.function: str | None = None

    def look_up(self, name: str) -> Any:
        if name not in self.names:
            raise MismatchError(f"{brief(name)} is used before any step defines it")
        return self.names[name]

    def add(
        self, kind: InstructionKind, given: Mapping[str, Any], names: Sequence[str], name: object = None
    ) -> Instruction:
        """Append an instruction whose outputs get `names`, and whose decision gets `name`. "_" names nothing."""
        if len(self.insts) >= MAX_INSTRUCTIONS:
            raise TraceError(f"the trace is past the limit of {MAX_INSTRUCTIONS} instructions")
        arguments = kind.check(given)
        if arguments.get("func_name", "") is None:
            arguments["func_name"] = self.function
        for parameter in kind.inputs:
            if parameter.type.takes_block_names:
                arguments[parameter.name] = self._with_blocks(arguments[parameter.name])
        decision = arguments.pop("decision", None)
        outputs = tuple(map(operator.call, kind.result_classes(len(names)), names))
        self.names.update(zip(names, outputs, strict=True))
        self.names.pop("_", None)
        self.insts.append(inst := Instruction(kind, arguments, outputs, check_name(name)))
        if decision is not None:
            self.decisions[inst] = decision
        return inst

    def _with_blocks(self, value: Any) -> Any:
        """The value with each block name looked up by a step of its own, as a schedule records it."""
        if isinstance(value, tuple | list):
            return type(value)(self._with_blocks(item) for item in value)
        if not isinstance(value, str):
            return value
        block = BlockRV(f'"{value}"')
        self.insts.append(Instruction(kind_named("GetSBlock"), {"name": value, "func_name": self.function}, (block,)))
        return block
