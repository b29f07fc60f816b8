"""The state of a search as a strategy sees it: the trials so far, and a way to turn decisions into candidates."""

from __future__ import annotations

import collections
import math
import re
import time
import traceback
import warnings
from collections.abc import Callable, Mapping

import attrs

from loopwright.backends.targets.cpu import Target
from loopwright.backends.targets.gpu import GpuTarget
from loopwright.backends.targets.parser import parse_target
from loopwright.ir.errors import ScheduleError
from loopwright.schedule.errors import Refusal, is_refusal
from loopwright.schedule.postprocess import carry_out_requests
from loopwright.schedule.sampling.randomness import Random
from loopwright.tuning.errors import TuningWarning
from loopwright.tuning.search.decisions import Choice, Decision, Policy, Sampler, Site, Space, following
from loopwright.tuning.search.features import Features, program_features
from loopwright.tuning.search.graph_cycles import estimate_cycles
from loopwright.tuning.search.paths import Paths
from loopwright.tuning.search.trials import Candidate, Trial
from loopwright.tuning.task import Task

#: After this many refusals in a row, a space counts as having nothing more to give.
MAX_REFUSALS = 1000
#: The size of a batch where nothing is built or timed.
BATCH_SIZE = 8


@attrs.frozen
class Attempt:
    """One run of the space. If it was refused there is no candidate, and `choices` end where it stopped."""

    choices: tuple[Choice, ...]
    candidate: Candidate | None


class Search:
    """`trials` are in the order of their measuring, and include those of earlier runs. `random` is seeded."""

    def __init__(
        self,
        task: Task,
        space: Space,
        seed: int,
        *,
        survives_bugs: bool = False,
        target: Target | GpuTarget | None = None,
    ) -> None:
        """With `survives_bugs`, any exception from the space is a warning and costs one candidate.

        `target` is the task's, as the machine that times the candidates reads it.
        """
        self._target = target or parse_target(task.target)
        self.task = task
        self.random = Random(seed)
        self.trials: list[Trial] = []
        #: Trials of other workloads on this machine, a list for each.
        self.experience: list[list[Trial]] = []
        self.deadline = math.inf
        #: The most candidates that are measured before the strategy is called again.
        self.batch_size = BATCH_SIZE
        self._sampler = Sampler(task.func, space)
        self._describe_latest: Callable[[], Features] = getattr(space, "describe_latest", dict)
        self._survives_bugs = survives_bugs
        self._claimed: set[str] = set()
        self._paths: Paths[str] = Paths()
        self._sites: set[str] = set()
        self._refusals: collections.deque[Exception] = collections.deque(maxlen=200)
        self._refusals_in_a_row = 0

    @property
    def is_over(self) -> bool:
        """Whether a strategy should stop trying: the time is up, or the space refuses everything."""
        return time.monotonic() >= self.deadline or self._refusals_in_a_row >= MAX_REFUSALS

    def attempt(self, policy: Policy) -> Attempt:
        """Run the space once."""
        choices: list[Choice] = []
        candidate = None
        try:
            sch = self._sampler.run(policy, self.random.bits(), choices)
            carry_out_requests(sch)
            candidate, self._refusals_in_a_row = Candidate(sch, tuple(choices), self._describe_latest()), 0
        except Exception as error:
            if not is_refusal(error) and type(error) is not ScheduleError:  # By which a space may turn a run down.
                if not self._survives_bugs:
                    raise
                message = f"a candidate met a bug in loopwright; please report it:\n{traceback.format_exc()}"
                warnings.warn(message, TuningWarning, stacklevel=1)
            self._refusals.append(error.with_traceback(None))
            self._refusals_in_a_row += 1
        self._sites.update(choice.site.name for choice in choices)
        if candidate is not None:
            self._paths.add([(each.site, None, each.decision) for each in choices], candidate.fingerprint)
        return Attempt(tuple(choices), candidate)

    def find_new(self, policy: Policy) -> Candidate | None:
        """The candidate for a policy, unless it is refused or its program was proposed before."""
        candidate = self.attempt(policy).candidate
        return candidate if candidate is not None and self.is_new(candidate) else None

    def find_following(self, decisions: Mapping[str, Decision]) -> Candidate | None:
        """`find_new(following(decisions))`, with no run of the space if an earlier one shows that nothing is new."""
        if self._paths.find(lambda site, _: decisions.get(site.name, site.likeliest)) in self._claimed:
            return None
        return self.find_new(following(decisions))

    def find_drawn(self) -> Candidate | None:
        """`find_new(drawn)`, likewise with no run of the space if the draws repeat an earlier run."""
        draws: dict[str, Decision | None] = {}

        def draw(site: Site, _: object) -> Decision | None:
            return draws.setdefault(site.name, site.candidates[site.draw_index(self.random)] if site.probs else None)

        return None if self._paths.find(draw) in self._claimed else self.find_new(lambda site: draws.get(site.name))

    def is_new(self, candidate: Candidate) -> bool:
        return candidate.fingerprint not in self._claimed

    def claim(self, fingerprint: str) -> None:
        self._claimed.add(fingerprint)

    def is_from_space(self, trial: Trial) -> bool:
        """Whether some of a trial's decisions mean something to this space, which must have run at least once."""
        return any(choice.site.name in self._sites for choice in trial.choices)

    def features(self, candidate: Candidate) -> Features:
        return program_features(candidate.func, self.task.known_sizes) | dict(candidate.estimates)

    def estimate_cycles(self, candidate: Candidate) -> float:
        """Those of a call on a CPU, from the lowered program. Infinite if it does not build, or is for a GPU."""
        if isinstance(self._target, GpuTarget):
            return math.inf
        return estimate_cycles(candidate.func, self._target, self.task.sizes)

    def commonest_failures(self, count: int = 3) -> list[str]:
        """Why candidates were refused or failed. Causes that differ only in their numbers count as one."""
        texts = [_explain(error) for error in self._refusals]
        texts += [f"{trial.status}: {trial.message}" for trial in self.trials if trial.seconds is None]
        examples = {_without_numbers(text): text for text in reversed(texts)}
        tally = collections.Counter(map(_without_numbers, texts))
        return [f"{times} of {len(texts)}: {examples[key]}" for key, times in tally.most_common(count)]


def _explain(error: Exception) -> str:
    if isinstance(error, Refusal) and error.step is not None:
        return f"{str(error).splitlines()[0]} Cause: {error.cause}"
    return " ".join(str(error).split())


def _without_numbers(text: str) -> str:
    return re.sub(r"\d+", "", text)
