"""Search spaces, strategies, the cost model, measuring, and the database.

The public names load on first use, which keeps `import loopwright` light.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from loopwright.ir.lazy import load_later

if TYPE_CHECKING:
    from loopwright.tuning.experiments.comparing import compare
    from loopwright.tuning.experiments.comparison import Comparison
    from loopwright.tuning.experiments.recorded import RecordedSpace
    from loopwright.tuning.experiments.runs import SearchRun
    from loopwright.tuning.measure.local_runner import LocalRunner
    from loopwright.tuning.measure.ray_runner import RayRunner
    from loopwright.tuning.measure.runner import Runner
    from loopwright.tuning.records.database import Database, Store
    from loopwright.tuning.records.importing import import_metaschedule
    from loopwright.tuning.result import Progress, TuningResult
    from loopwright.tuning.search.annealing import Annealing
    from loopwright.tuning.search.beam import BeamSearch
    from loopwright.tuning.search.cost_model import CostModel
    from loopwright.tuning.search.decisions import Site, drawn, following, likeliest
    from loopwright.tuning.search.mutation import options
    from loopwright.tuning.search.playoff import Gain
    from loopwright.tuning.search.state import Search
    from loopwright.tuning.search.strategies import Evolutionary, Strategy
    from loopwright.tuning.search.trials import Candidate, Measurement, Trial
    from loopwright.tuning.task import Machine, Task
    from loopwright.tuning.timing_settings import TimingSettings
    from loopwright.tuning.tuner import Tuner

__all__ = [
    "Annealing",
    "BeamSearch",
    "Candidate",
    "Comparison",
    "CostModel",
    "Database",
    "Evolutionary",
    "Gain",
    "LocalRunner",
    "Machine",
    "Measurement",
    "Progress",
    "RayRunner",
    "RecordedSpace",
    "Runner",
    "Search",
    "SearchRun",
    "Site",
    "Store",
    "Strategy",
    "Task",
    "TimingSettings",
    "Trial",
    "Tuner",
    "TuningResult",
    "compare",
    "drawn",
    "following",
    "import_metaschedule",
    "likeliest",
    "options",
]

_NAMES_BY_MODULE = {
    "experiments.runs": ("SearchRun",),
    "experiments.recorded": ("RecordedSpace",),
    "experiments.comparison": ("Comparison",),
    "experiments.comparing": ("compare",),
    "search.beam": ("BeamSearch",),
    "search.annealing": ("Annealing",),
    "search.cost_model": ("CostModel",),
    "records.database": ("Database", "Store"),
    "search.decisions": ("Site", "drawn", "following", "likeliest"),
    "records.importing": ("import_metaschedule",),
    "measure.local_runner": ("LocalRunner",),
    "search.mutation": ("options",),
    "measure.ray_runner": ("RayRunner",),
    "measure.runner": ("Runner",),
    "search.state": ("Search",),
    "search.strategies": ("Evolutionary", "Strategy"),
    "task": ("Machine", "Task"),
    "search.trials": ("Candidate", "Measurement", "Trial"),
    "timing_settings": ("TimingSettings",),
    "tuner": ("Tuner",),
    "result": ("Progress", "TuningResult"),
    "search.playoff": ("Gain",),
}
__getattr__, __dir__ = load_later(globals(), _NAMES_BY_MODULE)
