"""From files to schedules: trace files of every kind, and MetaSchedule databases."""

from __future__ import annotations

import os
import warnings

from loopwright.ir.errors import TraceError, brief
from loopwright.ir.stmt import IRModule, PrimFunc
from loopwright.schedule.postprocess import carry_out_requests
from loopwright.schedule.schedule import Schedule
from loopwright.trace.formats.files import PathLike, check_path
from loopwright.trace.trace import Trace
from loopwright.trace.tvm.metaschedule import DamagedLine, TuningRecord, is_database, read_database


class MetaScheduleDatabase:
    """The tuning records that TVM's MetaSchedule left in a folder, or in its database_tuning_record.json.

    `records` are in the file's order. A line that cannot be read is skipped, listed in `damaged`, and warned of.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = check_path(path)
        self.records: list[TuningRecord]
        self.damaged: list[DamagedLine]
        self.records, self.damaged = read_database(self.path)
        if self.damaged:
            shown = "".join(f"\n  {line}" for line in self.damaged[:10])
            warnings.warn(f"skipped {len(self.damaged)} damaged line(s) of the database:{shown}", stacklevel=2)

    def ranked(self, program: PrimFunc | IRModule) -> list[TuningRecord]:
        """The measured records for `program`, fastest first."""
        _check_program(program)
        verdicts: dict[object, bool] = {}
        for record in self.records:
            if (key := (record.workload, repr(record.arguments))) not in verdicts:
                verdicts[key] = record.is_for(program)
        found = [record for record in self.records if verdicts[record.workload, repr(record.arguments)]]
        return sorted((each for each in found if each.seconds and each.trace.insts), key=lambda each: each.seconds or 0)

    def best_trace(self, program: PrimFunc | IRModule) -> Trace:
        """The fastest trace for `program` that replays on it. It carries the program, so it can be saved as it is.

        Parameters that the record's workload lists in `layout_free_buffers` are marked there as constants.
        """
        ranked = self.ranked(program)
        refusals = []
        for record in ranked:
            sch = Schedule(record.with_constants(program))
            try:
                record.trace.apply_to_schedule(sch)
            except TraceError as error:
                refusals.append(f"line {record.line}: {error}")
                continue
            if refusals:
                warnings.warn(f"passed over {len(refusals)} faster record(s), such as {refusals[0]}", stacklevel=2)
            carry_out_requests(sch)
            trace, metadata = sch.trace, {"seconds": record.seconds, "target": record.target}
            return Trace(trace.insts, trace.decisions, program=trace.program, metadata=metadata)
        if refusals:
            raise TraceError(f"{self.path}: none of the {len(ranked)} records for this program replays; {refusals[0]}")
        raise TraceError(
            f"{self.path}: none of its {len(self.records)} records is a measurement of a program with these"
            " arguments and block names"
        )

    def __repr__(self) -> str:
        return f"<MetaScheduleDatabase {self.path}: {len(self.records)} records, {len(self.damaged)} damaged lines>"


def replay(path: PathLike, program: PrimFunc | IRModule | None = None, *, adapt: bool = False) -> Schedule:
    """Replay a trace file of any kind, or the best record for `program` in a MetaSchedule database.

    `program` is needed if the file has none, and otherwise replaces the stored one. A decision that does not fit the
    program is a TraceError. With `adapt` the nearest one that fits is taken, warned of, and kept in the schedule's
    `adaptations`. If one of TVM's files ends with `meta_schedule.*` requests still open, they are carried out.
    """
    if isinstance(path, Trace) or (isinstance(path, str) and "\n" in path):
        raise TraceError(
            "replay takes the path of a file. For a trace in memory, use trace.apply_to_schedule(Schedule(program));"
            " Trace.from_python and Trace.from_json read one from text"
        )
    return replay_loaded(load_trace(path, program), path, program, adapt)


def replay_loaded(
    trace: Trace, path: PathLike, program: PrimFunc | IRModule | None, adapt: bool, until: int | None = None
) -> Schedule:
    """Replay the trace that came from `path`, to its end or to the step `until`."""
    sch = _start_schedule(trace, path, program)
    (trace if until is None else trace.until(until)).apply_to_schedule(sch, adapt=adapt)
    if until is None and not trace.has_program:
        carry_out_requests(sch)
    return sch


def load_trace(path: PathLike, program: PrimFunc | IRModule | None) -> Trace:
    """The trace that a path stands for."""
    if not is_database(name := check_path(path)):
        return Trace.load(name)
    if program is None:
        raise TraceError(f"{name} is taken as a MetaSchedule database, so a program is needed to pick its best record")
    return MetaScheduleDatabase(name).best_trace(program)


def _start_schedule(trace: Trace, path: PathLike, program: PrimFunc | IRModule | None) -> Schedule:
    """An empty schedule for a loaded trace. Its seed is fixed, so steps with no decision replay alike each time."""
    if program is not None and not is_database(check_path(path)):
        _check_program(program)
        return Schedule(program, seed=0)
    try:
        stored = trace.program
    except TraceError as error:
        raise TraceError(f"{os.fspath(path)}: {error}") from None
    if stored is None:
        raise TraceError(f"{os.fspath(path)} holds no program; give one with `program` or --program")
    return Schedule(stored, seed=0)


def _check_program(program: object) -> None:
    if not isinstance(program, PrimFunc | IRModule):
        way_out = "loopwright.parse(Path(name).read_bytes()) reads one from a file"
        raise TraceError(f"the program must be a PrimFunc or an IRModule, not {brief(program)}; {way_out}")
