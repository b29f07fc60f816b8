"""What each step of a schedule did, and how two schedules differ. The `explain` and `diff` commands print these."""

from __future__ import annotations

import difflib
import re

import attrs

from loopwright.schedule.schedule import Schedule
from loopwright.trace.display import diff_lines
from loopwright.trace.trace import Trace
from loopwright.trace.variables import label


@attrs.frozen
class StepReport:
    """One step: its call in the program's own names, what it returned, and the lines that it changed (+ and -)."""

    step: int
    kind: str
    call: str
    decision: object
    results: list[str]
    changes: list[str]


def program_text(sch: Schedule) -> str:
    return sch._text_after(len(sch.trace.insts))


def explain_steps(sch: Schedule, context: int = 0) -> list[StepReport]:
    reports, trace = [], sch.trace
    decisions, before = trace.decisions, sch._text_after(0)
    for number, inst in enumerate(trace.insts, 1):
        after = before if inst.kind.pure else sch._text_after(number)
        changes = [] if after == before else diff_lines(before, after, context)
        results = [label(output) for output in inst.outputs]
        reports.append(StepReport(number, inst.kind.name, repr(inst), decisions.get(inst), results, changes))
        before = after
    return reports


def diff_steps(old: Trace, new: Trace) -> list[str]:
    """The steps that only one of two traces has, each marked - or + and numbered.

    A step added early renumbers every later variable, so steps are compared by where their variables came from.
    """
    calls = [old.as_python(), new.as_python()]
    shapes = [[re.sub(r"\b([blv])\d+\b", r"\1", call) for call in side] for side in calls]
    renamed: dict[str, str] = {}
    lines = []
    for tag, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(
        None, shapes[0], shapes[1]
    ).get_opcodes():
        olds, news = range(old_start, old_end), range(new_start, new_end)
        if len(olds) != len(news):
            lines += [f"-{index + 1:>4}  {calls[0][index]}" for index in olds]
            lines += [f"+{index + 1:>4}  {calls[1][index]}" for index in news]
            continue
        for left, right in zip(olds, news, strict=True):
            renamed.update(zip(_results(calls[0][left]), _results(calls[1][right]), strict=False))
            if tag != "equal" or _rename(calls[0][left], renamed) != calls[1][right]:
                lines += [f"-{left + 1:>4}  {calls[0][left]}", f"+{right + 1:>4}  {calls[1][right]}"]
    return lines


def _results(call: str) -> list[str]:
    return re.findall(r"[blv]\d+", call[: call.index("sch.")])


def _rename(call: str, names: dict[str, str]) -> str:
    return re.sub(r'"(?:[^"\\]|\\.)*"|\b[blv]\d+\b', lambda found: names.get(found[0], found[0]), call)
