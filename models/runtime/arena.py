"""The memory of the tensors between tasks: one arena, cut into regions that tensors take in turn.

A region is as large as its largest tenant, so the plan holds for all values of the symbolic sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

import attrs

from loopwright.backends.abi import ALIGNMENT
from loopwright.ir.arith.index import Index, constant, extreme
from loopwright.models.graph import Tensor
from loopwright.models.passes.storing import find_storage
from loopwright.models.sizes import Extent, evaluate, index_of, is_nonnegative
from loopwright.models.tasks import Use


@attrs.frozen
class Arena:
    """`regions` gives each tensor's number, and `bounds` where each region starts, and then where the last ends."""

    regions: Mapping[Tensor, int]
    bounds: Sequence[Index]


def plan_arena(uses: Sequence[Use], placed: Collection[Tensor], sizes: Mapping[str, int]) -> Arena:
    """The tensors that are `placed` have memory already. Regions are matched to tensors for the likely `sizes`."""
    touched = [
        [x for x in map(find_storage, use.arguments.values()) if x and x.node and x not in placed] for use in uses
    ]
    last = {tensor: step for step, tensors in enumerate(touched) for tensor in tensors}
    regions: dict[Tensor, int] = {}
    tenants: list[set[Extent]] = []
    room: list[int] = []
    free: list[int] = []
    for step, tensors in enumerate(touched):
        for tensor in (tensor for tensor in tensors if tensor not in regions):
            size = evaluate(tensor.nbytes, sizes)
            if free:  # The closest fit, and of those the one freed last, which is likeliest to be in a cache.
                region = min(reversed(free), key=lambda each: (room[each] < size, abs(room[each] - size)))
                free.remove(region)
            else:
                region, tenants, room = len(room), [*tenants, set()], [*room, 0]
            regions[tensor], room[region] = region, max(room[region], size)
            tenants[region].add(tensor.nbytes)
        free += [regions[tensor] for tensor in dict.fromkeys(tensors) if last[tensor] == step]
    bounds = [constant(0)]
    for needs in tenants:
        bounds.append(bounds[-1] + _largest(needs).ceildiv(ALIGNMENT) * ALIGNMENT)
    return Arena(regions, bounds)


def _largest(needs: Collection[Extent]) -> Index:
    kept = [need for need in needs if not any(other != need and is_nonnegative(other - need) for other in needs)]
    return functools.reduce(functools.partial(extreme, "max"), map(index_of, sorted(kept or needs, key=str)))
