"""Writing a trace as the Python text that TVM 0.27 prints and runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from loopwright.trace.formats.naming import name_variables
from loopwright.trace.instruction import Instruction, format_value
from loopwright.trace.legacy import is_unwritten
from loopwright.trace.tvm.releases import method_in_text, prints_positionally
from loopwright.trace.variables import RandomVariable

HEADER = "# from tvm import s_tir\ndef apply_trace(sch: s_tir.Schedule) -> None:"


def write_calls(insts: Sequence[Instruction], decisions: Mapping[Instruction, Any]) -> list[str]:
    """One statement for each instruction."""
    names = name_variables(insts)
    return [_write_call(inst, decisions.get(inst), names) for inst in insts]


def write_function(calls: Sequence[str], header: str = HEADER) -> str:
    return "\n  ".join([header, *(calls or ["pass"])])


def _write_call(inst: Instruction, decision: Any, names: Mapping[RandomVariable, str]) -> str:
    kind, name = inst.kind, names.__getitem__
    variadic_at = max((index for index, each in enumerate(kind.parameters) if each.is_variadic), default=-1)
    parts: list[str] = []
    for index, parameter in enumerate(kind.parameters):
        value = decision if parameter is kind.decision else inst.arguments[parameter.name]
        if is_unwritten(kind, parameter.name, value):
            continue
        if parameter.is_variadic:
            parts.extend(format_value(item, name) for item in value)
        elif index < variadic_at or (prints_positionally(kind) and index == 0):
            parts.append(format_value(value, name))
        elif not (parameter.default is None and value in (None, ())):
            parts.append(f"{parameter.name}={format_value(value, name)}")
    call = f"sch.{method_in_text(kind)}({', '.join(parts)})"
    if inst.name is not None:
        call += f"  # name={format_value(inst.name, name)}"
    if not inst.outputs:
        return call
    comma = "," if kind.returns_list and len(inst.outputs) == 1 else ""
    return f"{', '.join(map(name, inst.outputs))}{comma} = {call}"
