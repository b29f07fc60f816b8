"""Search spaces, strategies, the cost model, measuring, and the database.

The public names load on first use, which keeps `import loopwright` light.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from loopwright.tuning.cost_model import CostModel
    from loopwright.tuning.database import Database, Store
    from loopwright.tuning.decisions import Site, drawn, following, likeliest
    from loopwright.tuning.importing import import_metaschedule
    from loopwright.tuning.local_runner import LocalRunner
    from loopwright.tuning.mutation import options
    from loopwright.tuning.ray_runner import RayRunner
    from loopwright.tuning.runner import Runner
    from loopwright.tuning.search import Search
    from loopwright.tuning.strategies import Evolutionary, Strategy
    from loopwright.tuning.task import Machine, Task
    from loopwright.tuning.trials import Candidate, Measurement, Trial
    from loopwright.tuning.tuner import Progress, Tuner, TuningResult

__all__ = [
    "Candidate",
    "CostModel",
    "Database",
    "Evolutionary",
    "LocalRunner",
    "Machine",
    "Measurement",
    "Progress",
    "RayRunner",
    "Runner",
    "Search",
    "Site",
    "Store",
    "Strategy",
    "Task",
    "Trial",
    "Tuner",
    "TuningResult",
    "drawn",
    "following",
    "import_metaschedule",
    "likeliest",
    "options",
]

_NAMES_BY_MODULE = {
    "cost_model": ("CostModel",),
    "database": ("Database", "Store"),
    "decisions": ("Site", "drawn", "following", "likeliest"),
    "importing": ("import_metaschedule",),
    "local_runner": ("LocalRunner",),
    "mutation": ("options",),
    "ray_runner": ("RayRunner",),
    "runner": ("Runner",),
    "search": ("Search",),
    "strategies": ("Evolutionary", "Strategy"),
    "task": ("Machine", "Task"),
    "trials": ("Candidate", "Measurement", "Trial"),
    "tuner": ("Progress", "Tuner", "TuningResult"),
}


def __getattr__(name: str) -> object:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
