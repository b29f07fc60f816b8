"""Changing a candidate's choices. The result is only a wish: the space runs again, and may take another course."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

from loopwright.schedule.sampling.factoring import divisors, draw_factors
from loopwright.schedule.sampling.randomness import Random
from loopwright.tuning.search.decisions import Choice, Decision, Site

Choices = tuple[Choice, ...]

#: The odds of changing one, two and three decisions.
_CHANGES = (11, 7, 2)


def departures(choices: Sequence[Choice]) -> dict[str, Decision]:
    """The decisions that are not the likeliest. The others should follow the space's own model when these change."""
    return {choice.site.name: choice.decision for choice in choices if choice.decision != choice.site.likeliest}


def identity(choices: Choices) -> Hashable:
    return tuple((choice.site.name, choice.decision) for choice in choices)


def options(site: Site) -> Iterator[Decision]:
    """Every decision that may fit a site, likeliest first."""
    if site.probs:
        ranked = sorted(zip(site.candidates, site.probs, strict=True), key=lambda pair: -pair[1])
        yield from dict.fromkeys(candidate for candidate, prob in ranked if prob > 0)
    elif site.extent is not None:
        yield from _factorings(site.extent, site.n, site.limit if site.n > 1 else None)
    else:
        yield from site.candidates


def mutator(choices: Choices, stake: Callable[[Site], float] | None = None) -> Callable[[Random], Choices]:
    """Changes one to three decisions, mostly to a neighbouring value. Each is picked in proportion to its `stake`."""
    stakes = [(1 + int(4096 * stake(each.site)) if stake else 1) * _has_options(each.site) for each in choices]
    free = len(stakes) - stakes.count(0)

    def mutate(random: Random) -> Choices:
        changed, weights = list(choices), list(stakes)
        for _ in range(min(1 + random.weighted(_CHANGES), free)):
            position = random.weighted(weights)
            site, old, weights[position] = choices[position].site, choices[position].decision, 0
            new = _other_value(site, old, random) if isinstance(old, int) else _retile(site, old, random)
            changed[position] = Choice(site, new)
        return tuple(changed)

    return mutate


def mutate(choices: Choices, random: Random, stake: Callable[[Site], float] | None = None) -> Choices:
    return mutator(choices, stake)(random)


def rank_weights(count: int) -> list[int]:
    """The odds of each of so many parents, best first."""
    return [2**16 // (rank + 1) for rank in range(count)]


def cross(first: Choices, second: Choices, random: Random) -> Choices:
    """`first`, with about half of the decisions that `second` takes at the same sites."""
    theirs = {choice.site.name: choice for choice in second}
    return tuple(theirs.get(choice.site.name, choice) if random.randrange(2) else choice for choice in first)


@functools.lru_cache(maxsize=4096)
def _has_options(site: Site) -> bool:
    remaining = options(site)
    return next(remaining, None) is not None and next(remaining, None) is not None


def _other_value(site: Site, value: int, random: Random) -> int:
    return site.candidates[random.weighted(_weights_around(site, value))]


@functools.lru_cache(maxsize=4096)
def _weights_around(site: Site, value: int) -> tuple[int, ...]:
    """Near candidates are likelier than far ones, and so are those that the space finds likely."""
    probs = site.probs or (1.0,) * len(site.candidates)
    here, most = site.candidates.index(value) if value in site.candidates else 0, max(probs)
    return tuple(
        0 if candidate == value or prob == 0 else 1 + int(4096 * (prob / most) ** 0.5 / abs(index - here or 1))
        for index, (candidate, prob) in enumerate(zip(site.candidates, probs, strict=True))
    )


def _retile(site: Site, factors: tuple[int, ...], random: Random) -> tuple[int, ...]:
    """Move a divisor, usually a small one, from one factor to another."""
    assert site.extent is not None
    moves = [
        (source, sink, part)
        for source, factor in enumerate(factors)
        for part in divisors(factor)[1:4]
        for sink in range(len(factors))
        if sink != source and (sink < len(factors) - 1 or site.limit is None or factors[sink] * part <= site.limit)
    ]
    if not moves or random.randrange(6) == 0:
        return tuple(draw_factors(random, site.extent, site.n, site.limit))
    source, sink, part = random.choice(moves)
    moved = list(factors)
    moved[source] //= part
    moved[sink] *= part
    return tuple(moved)


def _factorings(number: int, count: int, last_at_most: int | None) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield (number,)
        return
    for last in reversed(divisors(number, last_at_most)):
        for rest in _factorings(number // last, count - 1, None):
            yield (*rest, last)
