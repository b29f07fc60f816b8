"""The SQLite file in which trials outlive their run.

Each trial is committed as soon as it is known, and no transaction stays open, so a killed tuner loses nothing that it
had measured and several can share a file. A file is only read until it has proved to be ours, whole and not too new.

The `_ADDED_COLUMNS` are optional, so the first release still reads and writes a file that has them. A file that lacks
them gets them, in one transaction, when a run is first written to it.
"""

from __future__ import annotations

import contextlib
import json
import math
import numbers
import os
import sqlite3
import threading
import time
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import attrs

from loopwright.ir.errors import ArgumentError, brief
from loopwright.ir.stmt import PrimFunc
from loopwright.ir.text.parser import parse
from loopwright.trace.formats.document import VERSION
from loopwright.trace.formats.files import check_path
from loopwright.trace.legacy import migrate_json
from loopwright.tuning.errors import DatabaseError
from loopwright.tuning.records.rows import make_rows
from loopwright.tuning.search.decisions import Choice, Site
from loopwright.tuning.search.trials import Status, Trial
from loopwright.tuning.task import Workload
from loopwright.tuning.timing_settings import SEPARATOR, TimingSettings

SCHEMA_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"LWDB")
_BUSY_SECONDS = 30
_TABLES = {
    "workloads": """id INTEGER PRIMARY KEY, program TEXT NOT NULL, sizes TEXT NOT NULL, target TEXT NOT NULL,
        machine TEXT NOT NULL, name TEXT NOT NULL, extents TEXT NOT NULL, family TEXT NOT NULL, winner TEXT,
        UNIQUE (program, sizes, target, machine)""",
    "runs": """id INTEGER PRIMARY KEY, workload INTEGER NOT NULL REFERENCES workloads, label TEXT NOT NULL,
        seed TEXT NOT NULL, started REAL NOT NULL""",
    "trials": """id INTEGER PRIMARY KEY, run INTEGER NOT NULL REFERENCES runs, fingerprint TEXT NOT NULL,
        trace TEXT NOT NULL, choices TEXT NOT NULL, features TEXT NOT NULL, status TEXT NOT NULL, seconds REAL,
        message TEXT NOT NULL, elapsed REAL NOT NULL""",
}
_ADDED_COLUMNS = {
    "timing": ("workloads", "TEXT"),
    "samples": ("trials", "TEXT"),
    "build_seconds": ("trials", "REAL"),
    "format": ("trials", "INTEGER"),
}
_WORKLOAD = "program, sizes, target, machine, name, extents, timing"
_TRIAL = "fingerprint, trace, choices, features, status, seconds, message, elapsed, samples, build_seconds, format"
_IS_WORKLOAD = "program = ? AND sizes = ? AND target = ? AND machine = ?"
_JOINED = "trials JOIN runs ON runs.id = run JOIN workloads ON workloads.id = workload"
_Item = TypeVar("_Item")


@typing.runtime_checkable
class Store(Protocol):
    """What a tuner needs of a database. It also uses `experience`, as `Database` has it, if the store has that."""

    def trials_since(self, workload: Workload, mark: int) -> tuple[list[Trial], int]:
        """The trials that were added after a mark, and the mark to give next time. The first mark is 0."""

    def best(self, workload: Workload) -> Trial | None: ...

    def similar(self, workload: Workload, count: int) -> list[Trial]:
        """Good trials of the same program on other machines, and of programs that differ only in their numbers."""

    def start_run(self, workload: Workload, label: str, seed: int) -> int: ...

    def add(self, run: int, *trials: Trial) -> None: ...

    def set_best(self, workload: Workload, trial: Trial) -> None: ...


@attrs.frozen
class Run:
    """One call of the tuner. `started` is a Unix time."""

    number: int
    workload: Workload
    label: str
    seed: str
    started: float
    trials: list[Trial] = attrs.field(repr=False)

    def save_trace(self, trial: int, path: str | os.PathLike[str]) -> None:
        """Write a trace file, with the program, of the trial with this number. The first is 1."""
        chosen, func = pick(self.trials, trial, "trial"), parse(self.workload.program)
        assert isinstance(func, PrimFunc)
        timed = {"seconds": chosen.seconds} if chosen.seconds else {}
        chosen.replay(func).save(path, {**timed, "status": chosen.status, "target": self.workload.target})


def pick(items: Sequence[_Item], number: int, noun: str) -> _Item:
    """The run or the trial that has this number in the rows."""
    if isinstance(number, bool) or not isinstance(number, numbers.Integral) or not 1 <= number <= len(items):
        known = f"they are numbered from 1 to {len(items)}" if items else "there are none"
        raise ArgumentError(f"there is no {noun} {brief(number)}; {known}")
    return items[number - 1]


class Database:
    """A tuning database. A missing file is made, unless `create` is false. With no path, it lives in memory.

    Any thread may use it. They take turns, for a whole statement or transaction.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, create: bool = True) -> None:
        if not isinstance(path, str | os.PathLike | None) or (path is not None and "\0" in os.fsdecode(path)):
            raise DatabaseError(f"a database is given by its path, not by {brief(path)}")
        self.path = None if path is None else Path(os.fsdecode(path)).absolute()
        if self.path is not None:
            _check_place(self.path, create)
        self._lock = threading.RLock()
        with self._using_connection():
            address = ":memory:" if self.path is None else f"{self.path.as_uri()}?mode={'rwc' if create else 'rw'}"
            self._connection = sqlite3.connect(
                address, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
            )
        self._missing = list(_ADDED_COLUMNS)
        try:
            self._check_or_create(create)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Database {self.path or 'in memory'}>"

    def trials_since(self, workload: Workload, mark: int) -> tuple[list[Trial], int]:
        query = f"FROM {_JOINED} WHERE trials.id > ? AND {_IS_WORKLOAD} ORDER BY trials.id"
        rows = self._select(f"trials.id, {_TRIAL}", query, mark, *_key(workload))
        return self._read_trials([row[1:] for row in rows]), rows[-1][0] if rows else mark

    def best(self, workload: Workload) -> Trial | None:
        """The winner of the latest comparison of leaders or, if no run came that far, the fastest checked trial."""
        return next(iter(self._leaders(workload, 1)), None)

    def similar(self, workload: Workload, count: int) -> list[Trial]:
        """The nearest workload gives up to three, and each other one its best."""
        query = f"FROM workloads WHERE family = ? AND NOT ({_IS_WORKLOAD})"
        rows = self._select(_WORKLOAD, query, workload.family, *_key(workload))
        relatives = [self._read_workload(row) for row in rows]
        relatives = [each for each in relatives if each.target.partition(" ")[0] == workload.target.partition(" ")[0]]
        relatives.sort(key=lambda each: (_distance(each, workload), each.machine != workload.machine))
        found = [self._leaders(each, 1 if rank else 3) for rank, each in enumerate(relatives[:count])]
        return [trial for leaders in found for trial in leaders][:count]

    def best_under_other_timing(self, workload: Workload) -> Trial | None:
        """The best of the latest workload that differs from this one, which has default settings, only in those."""
        prefix = workload.machine + SEPARATOR
        query = "SELECT machine FROM workloads WHERE program = ? AND sizes = ? AND target = ? ORDER BY id DESC"
        machines = [name for (name,) in self._execute(query, *_key(workload)[:3]) if str(name).startswith(prefix)]
        return next(filter(None, (self.best(attrs.evolve(workload, machine=name)) for name in machines)), None)

    def experience(self, workload: Workload, count: int) -> list[list[Trial]]:
        """The latest `count` measured trials of other workloads with this target, machine and timing settings.

        There is a list for each workload, the most recent one first, with its trials in the order of their measuring.
        """
        wanted = f"target = ? AND machine = ? AND NOT ({_IS_WORKLOAD}) AND status != 'told'"
        query = f"FROM {_JOINED} WHERE {wanted} ORDER BY trials.id DESC LIMIT ?"
        values = workload.target, workload.machine, *_key(workload), max(count, 0)
        by_workload: dict[int, list[Any]] = {}
        for number, *trial in self._select(f"workload, {_TRIAL}", query, *values):
            by_workload.setdefault(number, []).append(trial)
        return [self._read_trials(rows[::-1]) for rows in by_workload.values()]

    def start_run(self, workload: Workload, label: str, seed: int) -> int:
        self._add_missing_columns()
        timing = json.dumps(attrs.asdict(workload.timing))
        row = (*_key(workload), workload.name, json.dumps(workload.extents), timing, workload.family)
        self._execute(f"INSERT OR IGNORE INTO workloads ({_WORKLOAD}, family) VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *row)
        query = (
            f"INSERT INTO runs (workload, label, seed, started) SELECT id, ?, ?, ? FROM workloads WHERE {_IS_WORKLOAD}"
        )
        with self._using_connection():
            return self._connection.execute(query, (label, str(seed), time.time(), *_key(workload))).lastrowid or 0

    def add(self, run: int, *trials: Trial) -> None:
        query = f"INSERT INTO trials (run, {_TRIAL}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        self._add_missing_columns()
        with self._transaction():
            self._connection.executemany(query, [(run, *_write_trial(trial)) for trial in trials])

    def set_best(self, workload: Workload, trial: Trial) -> None:
        self._execute(f"UPDATE workloads SET winner = ? WHERE {_IS_WORKLOAD}", trial.fingerprint, *_key(workload))

    def runs(self) -> list[Run]:
        """Every run with its trials, oldest first."""
        query = "FROM runs JOIN workloads ON workloads.id = workload ORDER BY runs.id"
        runs = []
        for number, label, seed, started, *workload in self._select(
            f"runs.id, label, seed, started, {_WORKLOAD}", query
        ):
            trials = self._read_trials(self._select(_TRIAL, "FROM trials WHERE run = ? ORDER BY id", number))
            with self._naming_damage():
                runs.append(Run(number, self._read_workload(workload), str(label), str(seed), float(started), trials))
        return runs

    def rows(self) -> list[dict[str, Any]]:
        """A dict for each trial, with a key for each named decision, as `pandas.DataFrame` takes them."""
        return make_rows(self.runs())

    def save_trace(self, run: int, trial: int, path: str | os.PathLike[str]) -> None:
        """Write a trace file of the trial that has these numbers in `rows`."""
        if self.path is not None and os.path.realpath(check_path(path)) == os.path.realpath(self.path):
            raise ArgumentError(f"the trace would replace the database {self.path}; choose another name")
        pick(self.runs(), run, "run").save_trace(trial, path)

    def _leaders(self, workload: Workload, count: int) -> list[Trial]:
        is_checked = "(status = 'ok' OR (status = 'told' AND fingerprint IS winner))"
        order = "ORDER BY fingerprint IS winner DESC, seconds LIMIT ?"
        query = f"FROM {_JOINED} WHERE {_IS_WORKLOAD} AND {is_checked} {order}"
        return self._read_trials(self._select(_TRIAL, query, *_key(workload), count))

    def _check_or_create(self, create: bool) -> None:
        if create and self._is_blank():
            with self._transaction():
                if self._is_blank():  # Another tuner may have been quicker.
                    for table, columns in _TABLES.items():
                        self._execute(f"CREATE TABLE {table} ({columns})")
                    self._execute("CREATE INDEX trials_by_run ON trials (run)")
                    self._execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                    self._execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
        if self._execute("PRAGMA application_id") != [(_APPLICATION_ID,)]:
            raise self._error("is not a tuning database of loopwright")
        if (version := self._execute("PRAGMA user_version")[0][0]) != SCHEMA_VERSION:
            raise self._error(
                f"has schema version {version}, and this release reads version {SCHEMA_VERSION}; upgrade loopwright"
            )
        if (verdict := self._execute("PRAGMA quick_check(1)")[0][0]) != "ok":
            raise self._error(f"is damaged: {' '.join(verdict.split())}")
        self._select(f"{_WORKLOAD}, {_TRIAL}, family, winner, label, seed, started", f"FROM {_JOINED} LIMIT 0")
        self._execute("PRAGMA synchronous = NORMAL")

    def _find_missing_columns(self) -> list[str]:
        """The file is asked again as long as any is missing, since another tuner may add them."""
        query = "SELECT name FROM pragma_table_info('workloads') UNION SELECT name FROM pragma_table_info('trials')"
        with self._lock:
            if self._missing:
                present = {name for (name,) in self._execute(query)}
                self._missing = [name for name in _ADDED_COLUMNS if name not in present]
            return self._missing

    def _add_missing_columns(self) -> None:
        if self._find_missing_columns():
            with self._transaction():
                for name in self._find_missing_columns():
                    table, kind = _ADDED_COLUMNS[name]
                    self._execute(f"ALTER TABLE {table} ADD COLUMN {name} {kind}")

    def _select(self, columns: str, rest: str, *values: object) -> list[Any]:
        """A column that the file does not have yet reads as NULL."""
        missing = self._find_missing_columns()
        present = ("NULL" if name in missing else name for name in columns.split(", "))
        return self._execute(f"SELECT {', '.join(present)} {rest}", *values)

    def _is_blank(self) -> bool:
        return self._execute("SELECT count(*) FROM sqlite_master") == self._execute("PRAGMA application_id") == [(0,)]

    def _execute(self, query: str, *values: object) -> list[Any]:
        with self._using_connection():
            return self._connection.execute(query, values).fetchall()

    def _read_workload(self, row: Sequence[Any]) -> Workload:
        program, sizes, target, machine, name, extents, timing = row
        with self._naming_damage():
            pairs = tuple((str(key), int(size)) for key, size in json.loads(sizes))
            shape, settings = tuple(map(int, json.loads(extents))), TimingSettings(**json.loads(timing or "{}"))
            return Workload(str(program), pairs, str(target), str(machine), str(name), shape, settings)

    def _read_trials(self, rows: Sequence[Sequence[Any]]) -> list[Trial]:
        with self._naming_damage():
            return [_read_trial(*row) for row in rows]

    def _error(self, cause: str) -> DatabaseError:
        return DatabaseError(f"{self.path or 'the database'} {cause}")

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._using_connection(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    @contextlib.contextmanager
    def _using_connection(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (sqlite3.Error, UnicodeError) as error:
            code = getattr(error, "sqlite_errorname", "")
            is_damaged = code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR"))
            cause = "is damaged, or is not a tuning database" if is_damaged else "cannot be used"
            raise self._error(f"{cause}: {error}") from None

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (ArgumentError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise self._error(f"is damaged: a record cannot be read: {error}") from None


def _check_place(path: Path, create: bool) -> None:
    if os.path.isdir(path):
        raise DatabaseError(f"{path} is a folder, not a tuning database; MetaSchedule's records must be imported")
    if not os.path.isdir(path.parent):
        raise DatabaseError(f"{path} cannot be opened: its folder does not exist")
    if not create and not os.path.exists(path):
        raise DatabaseError(f"{path} does not exist")
    if os.path.exists(path) and (not os.path.isfile(path) or os.path.getsize(path) == 1):  # SQLite overwrites one byte.
        raise DatabaseError(f"{path} is damaged, or is not a tuning database")


def _key(workload: Workload) -> tuple[str, str, str, str]:
    return workload.program, json.dumps(workload.sizes), workload.target, workload.machine


def _distance(a: Workload, b: Workload) -> float:
    return sum(abs(math.log(max(x, 1) / max(y, 1))) for x, y in zip(a.extents, b.extents, strict=False))


def _write_trial(trial: Trial) -> tuple[object, ...]:
    choices = json.dumps([[*attrs.astuple(choice.site), choice.decision] for choice in trial.choices])
    outcome = (
        trial.status,
        trial.seconds,
        trial.message,
        trial.elapsed,
        json.dumps(trial.samples),
        trial.build_seconds,
    )
    return trial.fingerprint, trial.trace, choices, json.dumps(trial.features), *outcome, VERSION


def _read_trial(
    fingerprint: str,
    trace: str,
    choices: str,
    features: str,
    status: Status,
    seconds: Any,
    message: str,
    elapsed: Any,
    samples: str | None,
    build_seconds: Any,
    version: int | None,
) -> Trial:
    """A row that gives no `version` for its trace was written in version 1."""
    trace = str(trace) if version else migrate_json(str(trace))
    if status not in typing.get_args(Status):
        raise ValueError(f"unknown status {status!r}")
    if (seconds is not None) != (status in ("ok", "slow", "told")) or not (seconds is None or 0 < seconds < math.inf):
        raise ValueError(f"a trial that is {status} has the time {seconds!r}")
    values = {name: float(value) for name, value in json.loads(features).items()}
    taken = tuple(_read_choice(*entry) for entry in json.loads(choices))
    details = tuple(map(float, json.loads(samples or "[]"))), None if build_seconds is None else float(build_seconds)
    return Trial(str(fingerprint), trace, taken, values, status, seconds, str(message), float(elapsed), *details)


def _read_choice(
    name: str, kind: str, candidates: Any, probs: Any, extent: int | None, n: int, limit: int | None, decision: Any
) -> Choice:
    site = Site(str(name), str(kind), tuple(map(int, candidates)), tuple(map(float, probs)), extent, int(n), limit)
    return Choice(site, tuple(map(int, decision)) if isinstance(decision, list) else int(decision))
