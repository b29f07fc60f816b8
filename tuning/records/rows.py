"""Trials as the rows of a table: as dicts, as CSV and as text."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from loopwright.tuning.records.database import Run

COLUMNS = (
    *("run", "label", "program", "target", "machine", "trial", "elapsed", "status", "seconds", "message"),
    *("seed", "samples", "build_seconds", "predicted_cycles"),
)
_PREFIX = "decision:"
#: A site that was given no name is known by a function, a hash of the calls that lead to it, and a count.
_UNNAMED = re.compile(r"[^.]+\.[0-9a-f]{8}\.\d+")


def make_rows(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """A row for each trial. All have the same keys: `COLUMNS`, and then the named decisions. Numbers start at 1."""
    names = dict.fromkeys(choice.site.name for run in runs for trial in run.trials for choice in trial.choices)
    columns = {name: _column(name) for name in names if not _UNNAMED.fullmatch(name)}
    rows = []
    for number, run in enumerate(runs, 1):
        source = number, run.label, run.workload.name, run.workload.target, run.workload.machine
        for count, trial in enumerate(run.trials, 1):
            outcome = count, trial.elapsed, trial.status, trial.seconds, trial.message
            details = run.seed, trial.samples, trial.build_seconds, trial.predicted_cycles
            row, decisions = dict(zip(COLUMNS, (*source, *outcome, *details), strict=True)), trial.decisions
            rows.append(row | {column: decisions.get(name) for name, column in columns.items()})
    return rows


def as_csv(rows: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, rows[0] if rows else COLUMNS))
    writer.writerows(map(_cell, (row | {"elapsed": round(row["elapsed"], 3)}).values()) for row in rows)
    return text.getvalue()


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    """The lines of an indented table."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  " + "  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _column(decision: str) -> str:
    return _PREFIX + decision if decision in COLUMNS or decision.startswith(_PREFIX) else decision


def _cell(value: object) -> object:
    if isinstance(value, str):  # A spreadsheet runs a cell that starts like a formula, unless an apostrophe is first.
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
    return json.dumps(value) if isinstance(value, tuple) else value
