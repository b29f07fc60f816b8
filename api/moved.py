"""The module paths that a release had, and that stored pickles or users' programs name. Each imports its successor."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NamedTuple

#: Old path to new path, both under `loopwright`. An entry is never removed.
MOVED = {
    "ir.index": "ir.arith.index",
    "ir.ranges": "ir.arith.ranges",
    "ir.analysis.profile": "ir.analysis.block_properties",
    "ir.analysis.sites": "ir.analysis.iterations.sites",
    "ir.index_map": "ir.maps.index_map",
    "ir.layouts": "ir.maps.parameter_layouts",
    "ir.text.statement_parser": "ir.text.statements.statement_parser",
    "trace.metaschedule": "trace.tvm.metaschedule",
    "schedule.primitive": "schedule.declare",
    "schedule.refusals": "schedule.errors",
    "schedule.scope": "schedule.state.scope",
    "schedule.sref": "schedule.state.sref",
    "schedule.tensor_intrin": "schedule.intrinsics.registry",
    "backends.target": "backends.targets.cpu",
    "backends.cuda.kernel": "backends.cuda.gpu_kernel",
    "backends.cuda.target": "backends.targets.gpu",
    "backends.processors": "backends.targets.processors",
    "backends.measure": "backends.profiling.timing",
    "backends.peaks": "backends.profiling.peaks",
    "backends.report": "backends.profiling.report",
    "tuning.cost_model": "tuning.search.cost_model",
    "tuning.decisions": "tuning.search.decisions",
    "tuning.mutation": "tuning.search.mutation",
    "tuning.strategies": "tuning.search.strategies",
    "tuning.trials": "tuning.search.trials",
    "tuning.local_runner": "tuning.measure.local_runner",
    "tuning.ray_runner": "tuning.measure.ray_runner",
    "tuning.runner": "tuning.measure.runner",
    "tuning.database": "tuning.records.database",
    "tuning.importing": "tuning.records.importing",
    "tuning.plot": "tuning.records.plot",
    "jitted": "jitting.function",
}

#: The names that have left a module, under that module's new path, and where each is now.
MOVED_NAMES = {
    "ir.analysis.accesses": {"_Collector": "moved._Dropped"},
    "schedule.state": {"ScheduleState": "schedule.state.state.ScheduleState", "Snapshot": "moved._Snapshot"},
    "backends.kernel": {"_restore": "backends.cpu_kernel._restore"},
    "backends.cuda.gpu_kernel": {"GpuModuleKernel": "backends.kernel.ModuleKernel"},
    "backends.targets.cpu": {"parse_target": "backends.targets.parser.parse_target"},
    "backends.targets.gpu": {"parse_any_target": "backends.targets.parser.parse_target"},
    "tuning.search": {"Search": "tuning.search.state.Search"},
}


class _Dropped:
    """Stands for an analysis that a pickled statement held in its memo. The statement drops its memo when it opens."""


class _Snapshot(NamedTuple):
    """How a pickled `ScheduleState` of the first release holds its module."""

    mod: object
    tables: object


class _Forwarder:
    """A finder and a loader in one. The old name becomes another name of the same module."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package != "loopwright" or rest not in MOVED:
            return None
        return ModuleSpec(name, self, loader_state=f"{package}.{MOVED[rest]}")  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)
        _forward_names()


def _forward_names() -> None:
    """A successor is imported only when its old name is asked for."""
    for path in MOVED_NAMES:
        if module := sys.modules.get(f"loopwright.{path}"):
            vars(module)["__getattr__"] = functools.partial(_find_moved_name, path)


def _find_moved_name(path: str, name: str) -> object:
    if name not in MOVED_NAMES[path]:
        raise AttributeError(f"module 'loopwright.{path}' has no attribute {name!r}")
    home, _, successor = MOVED_NAMES[path][name].rpartition(".")
    return getattr(importlib.import_module(f"loopwright.{home}"), successor)


def forward_moved_modules() -> None:
    sys.meta_path.append(_Forwarder())
    importlib.import_module("loopwright.tuning.search")  # It was a module, and is now a package with no code.
    _forward_names()
