"""Choosing the winner. One lucky timing among hundreds proves little, so the leaders are measured again, in turns."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence

import attrs

from loopwright.tuning.measure.runner import Runner
from loopwright.tuning.search.trials import Candidate

#: How many challengers take part in each round.
_FIELD = (9, 9, 5, 5, 3, 3, 3, 3, 3)
CHALLENGERS = _FIELD[0]
#: The share of rounds in which a challenger must beat the incumbent, and the lead that its whole interval needs.
_SHARE_OF_ROUNDS, LEAD = 0.75, 1.005
#: Fewer rounds give no interval. With none, or a lower one, a challenger needs the `SAFE_LEAD` in the median, as it
#: does with no playoff at all.
LEAST_ROUNDS = 3
SAFE_LEAD = 1.05


@attrs.frozen
class Gain:
    """How many times as fast as the first schedule the winner was: the median `ratio` of the final `rounds`.

    `low` to `high` is the sign test's interval for that median, which assumes nothing about the noise. It spans all
    rounds but, from eight on, the two extreme ones. Its confidence is at least 93% with five rounds and 75% with three.
    """

    ratio: float
    low: float
    high: float
    rounds: int

    @classmethod
    def of(cls, ours: Sequence[float], theirs: Sequence[float]) -> Gain:
        """From the times of both in each round."""
        ratios = sorted(their / our for our, their in zip(ours, theirs, strict=True))
        extremes = int(len(ratios) >= 8)
        return cls(statistics.median(ratios), ratios[extremes], ratios[-1 - extremes], len(ratios))


@attrs.frozen
class Outcome:
    """The median seconds of the winner, and of the incumbent beside it."""

    winner: Candidate
    seconds: float
    incumbent_seconds: float | None
    gain: Gain | None = None


def play_off(
    runner: Runner, incumbent: Candidate | None, challengers: Sequence[Candidate], deadline: float
) -> Outcome | None:
    """The incumbent stays unless a challenger beats it round after round. None if nothing could be measured."""
    field = [*filter(None, [incumbent]), *challengers]
    times: dict[Candidate, list[float]] = {candidate: [] for candidate in field}
    pace = 0.0
    for number, size in enumerate(_FIELD):
        others = [candidate for candidate in field if candidate is not incumbent]
        if pace:  # Where time is short, fewer take part, so that there are still several rounds.
            affordable = (deadline - time.monotonic()) / pace / min(len(_FIELD) - number, 4)
            size = int(min(size, max(affordable - 1, 1)))
        field = [candidate for candidate in field if candidate is incumbent or candidate in others[:size]]
        order, start = field[::-1] if number % 2 else field, time.monotonic()
        if (measurements := runner.compare(order, deadline)) is None:
            break
        pace = max(time.monotonic() - start, 1e-9) / len(order)
        for candidate, measurement in zip(order, measurements, strict=True):
            if measurement.status == "ok" and measurement.seconds:
                times[candidate].append(measurement.seconds)
        field = [candidate for candidate in field if len(times[candidate]) > number]
        field.sort(key=lambda candidate: statistics.median_low(times[candidate]))
        if len(field) < 2:
            break
    if not field or not times[field[0]]:
        return None
    if incumbent is None or incumbent not in field:
        return Outcome(field[0], statistics.median(times[field[0]]), None)
    winner = next((each for each in field if _beats(times[each], times[incumbent])), incumbent)
    gain = Gain.of(times[winner], times[incumbent]) if len(times[winner]) >= LEAST_ROUNDS else None
    return Outcome(winner, statistics.median(times[winner]), statistics.median(times[incumbent]), gain)


def _beats(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    wins = sum(ratio > 1 for ratio in ratios)
    lead = LEAD if len(ratios) >= LEAST_ROUNDS and Gain.of(ours, theirs).low > LEAD else SAFE_LEAD
    is_ahead = statistics.median(ratios) > lead and statistics.median(ours) < statistics.median(theirs)
    return is_ahead and wins >= _SHARE_OF_ROUNDS * len(ratios)
