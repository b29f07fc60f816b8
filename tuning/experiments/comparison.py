"""The result of `compare`, as rows, as a table and as a page."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import attrs

from loopwright.trace.formats.files import check_path, write_atomically
from loopwright.tuning.experiments import page
from loopwright.tuning.experiments.runs import SearchRun
from loopwright.tuning.experiments.summary import as_cells, pool_timings, summarize
from loopwright.tuning.records.rows import aligned, printable


@attrs.frozen(repr=False)
class Comparison:
    """All `runs`, the `machines` that timed each program, and a run's budget in `seconds` or in `trials`.

    It prints as a table.
    """

    runs: tuple[SearchRun, ...]
    machines: Mapping[str, str]
    seconds: float | None
    trials: int | None

    @property
    def is_recorded(self) -> bool:
        return self.runs[0].is_recorded

    def rows(self) -> list[dict[str, Any]]:
        """The table as records, one for each program and strategy. `pandas.DataFrame` takes them."""
        return [attrs.asdict(row) for program in self.machines for row in summarize(self._runs_of(program))]

    def html(self) -> str:
        """One page that needs no other file, no script and no network."""
        sections = [
            page.section(self._runs_of(program), machine, self.seconds) for program, machine in self.machines.items()
        ]
        return page.document(self._caption(), sections)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page."""
        write_atomically(check_path(path), self.html().encode())

    def __repr__(self) -> str:
        lines = [self._caption()]
        for program, machine in self.machines.items():
            table = as_cells(summarize(self._runs_of(program)))
            lines += ["", printable(f"{program} on {machine}"), *aligned(table)]
        return "\n".join(lines)

    def _runs_of(self, program: str) -> list[SearchRun]:
        return pool_timings([run for run in self.runs if run.program == program])

    def _caption(self) -> str:
        budget = f"{self.seconds:g} s" if self.seconds else f"{self.trials or 'all'} trials"
        seeds = len({run.seed for run in self.runs})
        note = " The times are recorded ones: nothing was measured." * self.is_recorded
        return f"Medians over {seeds} seed{'s' * (seeds > 1)}, with {budget} a run.{note}"
