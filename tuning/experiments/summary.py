"""The figures of a comparison: one row for each program and strategy, over the seeds."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence

import attrs

from loopwright.backends.profiling.timing import format_seconds
from loopwright.tuning.experiments.runs import SearchRun
from loopwright.tuning.records.rows import printable
from loopwright.tuning.search.trials import Trial

#: A run has arrived when it reaches this share of the best speed.
GOAL = 0.95


@attrs.frozen
class Summary:
    """Medians over the seeds, unless named otherwise. `fraction` is a run's speed over the best of the program.

    That best is the optimum if the times are `recorded`, and otherwise the best of any run. `reached` counts the seeds
    that came to 95% of it. The trials and seconds to get there are None unless over half did; a replay has no seconds.
    """

    program: str
    strategy: str
    recorded: bool
    seeds: int
    trials: float
    seconds: float | None
    fraction: float
    least_fraction: float
    greatest_fraction: float
    reached: int
    trials_to_95: float | None
    seconds_to_95: float | None


def pool_timings(runs: Sequence[SearchRun]) -> list[SearchRun]:
    """Each candidate at the median of its times in all runs, so that noise cannot part runs that found the same one."""
    if runs[0].is_recorded:
        return list(runs)
    times: dict[str, list[float]] = {}
    for trial in (trial for run in runs for trial in run.trials):
        if trial.status == "ok" and trial.seconds:
            times.setdefault(trial.fingerprint, []).append(trial.seconds)
    medians = {fingerprint: statistics.median(own) for fingerprint, own in times.items()}

    def pooled(trial: Trial) -> Trial:
        return attrs.evolve(trial, seconds=medians[trial.fingerprint]) if trial.status == "ok" else trial

    return [attrs.evolve(run, trials=tuple(map(pooled, run.trials))) for run in runs]


def best_seconds(runs: Iterable[SearchRun]) -> float:
    return min(run.optimum or run.seconds for run in runs)


def arrival(run: SearchRun, best: float, in_seconds: bool) -> float:
    """The trials, or the seconds of searching, after which a run reached the goal. Infinite if it never did."""
    if (count := run.find_trials_to(best / GOAL)) is None:
        return math.inf
    return run.trials[count - 1].elapsed if in_seconds else count


def by_strategy(runs: Iterable[SearchRun]) -> dict[str, list[SearchRun]]:
    groups: dict[str, list[SearchRun]] = {}
    for run in runs:
        groups.setdefault(run.strategy, []).append(run)
    return groups


def summarize(runs: Sequence[SearchRun]) -> list[Summary]:
    """A row for each strategy among the runs of one program."""
    best, rows = best_seconds(runs), []
    for strategy, own in by_strategy(runs).items():
        fractions, is_recorded = [best / run.seconds for run in own], own[0].is_recorded
        arrivals = [arrival(run, best, in_seconds=False) for run in own]
        row = Summary(
            program=own[0].program,
            strategy=strategy,
            recorded=is_recorded,
            seeds=len(own),
            trials=statistics.median(len(run.trials) for run in own),
            seconds=_find_median(run.seconds for run in own),
            fraction=statistics.median(fractions),
            least_fraction=min(fractions),
            greatest_fraction=max(fractions),
            reached=sum(map(math.isfinite, arrivals)),
            trials_to_95=_find_median(arrivals),
            seconds_to_95=None if is_recorded else _find_median(arrival(run, best, in_seconds=True) for run in own),
        )
        rows.append(row)
    return rows


def as_cells(rows: Sequence[Summary]) -> list[list[str]]:
    """A heading and the rows of one program, as text."""
    is_recorded = rows[0].recorded
    share = "of the optimum" if is_recorded else "of the best"
    table = [["strategy", "trials", "best time", share, "range", "reached 95%", "trials to 95%", "time to 95%"]]
    table += (
        [
            printable(row.strategy),
            f"{row.trials:g}",
            "-" if row.seconds is None else format_seconds(row.seconds),
            f"{row.fraction:.1%}",
            f"{row.least_fraction:.1%} to {row.greatest_fraction:.1%}",
            f"{row.reached} of {row.seeds}",
            "-" if row.trials_to_95 is None else f"{row.trials_to_95:g}",
            "-" if row.seconds_to_95 is None else f"{row.seconds_to_95:.1f} s",
        ]
        for row in rows
    )
    return [cells[:-1] for cells in table] if is_recorded else table


def _find_median(values: Iterable[float]) -> float | None:
    median = statistics.median(values)
    return median if math.isfinite(median) else None
