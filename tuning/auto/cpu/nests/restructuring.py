"""Choosing among the rewrites of each nest. One is taken at a time, for as long as the price falls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from loopwright.ir.stmt import For
from loopwright.schedule.errors import Refusal
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.choices import sample_option
from loopwright.tuning.auto.cpu.catalog import Catalog
from loopwright.tuning.auto.cpu.nests.nest import Keep, Nest, Rewrite
from loopwright.tuning.auto.cpu.nests.separating import Separate, propose_separations
from loopwright.tuning.auto.cpu.nests.time_tiles import propose_time_tiles
from loopwright.tuning.auto.cpu.nests.wavefronts import propose_wavefronts
from loopwright.tuning.auto.cpu.nests.whole_nests import Whole, propose_whole
from loopwright.tuning.auto.cpu.pricing import LAUNCH_CYCLES, Context, Cost
from loopwright.tuning.auto.cpu.stages.stage_graph import holds_blocks
from loopwright.tuning.auto.plain_block import summarize

#: A rewrite has to save this share of the cycles of the blocks that it is for.
_MARGIN = 0.15
#: A block that takes fewer cycles than this is not worth the search.
_NEGLIGIBLE = 30 * LAUNCH_CYCLES
#: The most times that one nest is searched, and the most blocks that it may have for that.
_ROUNDS, _MOST_BLOCKS = 4, 16
#: A nest with more stores to one buffer than this is left as it is, since each trial would test all their pairs.
_MOST_WRITERS = 48


class WholeNest(NamedTuple):
    """A nest that needs no more steps."""

    blocks: list[BlockRV]
    rewrite: Whole
    cost: Cost


def restructure_nests(
    sch: Schedule, blocks: Sequence[BlockRV], catalog: Catalog, context: Context, is_root: bool
) -> list[WholeNest]:
    """Only the nests of the root scope may stay whole, since the scheduler itself makes most of the others."""
    finished: list[WholeNest] = []
    nests: dict[For, list[BlockRV]] = {}
    for block in blocks:
        for outermost in sch.state.loops_around(sch.block_sref(block))[:1]:
            nests.setdefault(outermost, []).append(block)
    for members in nests.values():
        stages = [summarize(sch, block, context.sizes) for block in members]
        writers = Counter(output.buffer for stage in stages if stage for output in stage.outputs)
        is_regular = len(stages) == 1 and stages[0] is not None and stages[0].is_regular
        if is_regular or max(writers.values(), default=0) > _MOST_WRITERS:
            continue
        nest, is_flat = Nest(sch, members, catalog, context), None not in stages
        may_stay = is_root and 1 < len(_innermost_blocks(sch, members, context)) <= _MOST_BLOCKS
        if (is_flat or may_stay) and (whole := _restructure(nest, is_flat, may_stay)):
            finished.append(whole)
    return finished


def _innermost_blocks(sch: Schedule, blocks: Sequence[BlockRV], context: Context) -> list[BlockRV]:
    """Those that hold no blocks, or none at all if one of them cannot be priced."""
    found, pending = [], list(blocks)
    while pending:
        if holds_blocks(sch.get(block := pending.pop())):
            pending += sch.get_child_blocks(block)
        elif summarize(sch, block, context.sizes) is None:
            return []
        else:
            found.append(block)
    return found


def _restructure(nest: Nest, is_flat: bool, may_stay: bool) -> WholeNest | None:
    """Each round is for the block that takes longest, of those for which nothing has been tried in vain."""
    settled: set[int] = set()
    prices = nest.prices()
    for turn in range(_ROUNDS):
        number, total = max(set(range(len(prices))) - settled, key=prices.__getitem__, default=None), sum(prices)
        if number is None or (turn and prices[number] < 2 * _MARGIN * total):
            break
        rewrites: list[Rewrite] = [Separate()] * (is_flat and not turn and len(prices) > 1)
        options: list[tuple[float, Rewrite, list[float]]] = [(total - _MARGIN * prices[number], Keep(), prices)]
        if is_flat and prices[number] > _NEGLIGIBLE and len(prices) <= _MOST_BLOCKS:
            rewrites += propose_separations(nest, number)
            tilings = () if turn else (*propose_time_tiles(nest), *propose_wavefronts(nest))
            options += [(total * share, tiling, []) for share, tiling in tilings]
        wholes = propose_whole(nest) if may_stay and not turn and total > 2 * LAUNCH_CYCLES else {}
        options += [(cost.cycles, whole, []) for whole, cost in wholes.items()]
        options = sorted([*options, *_price_each(nest, rewrites)], key=lambda option: option[0])
        name = f"{nest.sch.get(nest.blocks[0]).name}.nest{turn}"
        taken, changed = sample_option(nest.sch, name, [option[:2] for option in options]), nest.copy()
        if isinstance(taken, Keep) or not nest.sch.attempt(partial(taken.apply, changed)):
            settled.add(number)
        elif isinstance(taken, Whole):
            return WholeNest(changed.blocks, taken, wholes[taken])
        else:  # A tiling has no prices for its blocks, so it is the last rewrite.
            nest, prices = changed, next(each for _, rewrite, each in options if rewrite is taken)
    return None


def _price_each(nest: Nest, rewrites: Sequence[Rewrite]) -> Iterator[tuple[float, Rewrite, list[float]]]:
    for rewrite in rewrites:
        with nest.sch.trial():
            try:
                rewrite.apply(changed := nest.copy())
            except Refusal:
                continue
            prices = changed.prices()
        yield sum(prices), rewrite, prices
