"""Random steps that change layouts or add padding, for `random_steps.STEPS`."""

import contextlib

from loopwright import ScheduleError
from loopwright.ir.analysis.declared_regions import block_reads, block_writes
from loopwright.ir.expr import Select
from loopwright.ir.visit import free_variables
from support.generators.random_steps import SCOPES, NotApplicable, step


def random_map(pick, axes):
    """A function of *indices that splits, shifts, joins and permutes those at `axes`. A few are not one-to-one."""
    edits = [
        (pick.one_of(["split"] * 5 + ["shift", "join", "join", "stride", "lose"]), pick.rng.randrange(60), factor)
        for factor in pick.rng.choices([2, 3, 4, 8, 16], k=pick.one_of([0, 1, 1, 1, 2]))
    ]
    keys = [pick.rng.random() for _ in range(len(axes) + 2)] if pick.flag() else range(len(axes) + 2)

    def function(*indices):
        parts = [indices[axis] for axis in axes]
        for kind, position, factor in edits if parts else ():
            part = parts[position := position % len(parts)]
            parts[position : position + 1] = {
                "split": [part // factor, part % factor],
                "shift": [part + factor],
                "join": [part * 64 + parts[position - 1]],
                "stride": [part * factor],
                "lose": [part % 16],
            }[kind]
            if kind == "join" and len(parts) > 1:
                del parts[position - 1]
        return [part for _, part in sorted(zip(keys, parts, strict=False), key=lambda pair: pair[0])]

    return function


def random_region(sch, pick, side):
    index = pick.read_index() if side == "read" else pick.write_index()
    return index, (block_reads if side == "read" else block_writes)(sch.get(pick.block))[index]


def map_of_access(sch, pick, region):
    used = free_variables(*(start for start, _ in region.spans))
    iters = sch.get(pick.block).iters
    return random_map(pick, [n for n, it in enumerate(iters) if it.var in used or pick.rng.random() < 0.05])


@step(5)
def transform_layout(sch, pick):
    side = pick.one_of(["read", "write", "write"])
    index, region = random_region(sch, pick, side)
    pad_value = pick.one_of([None, 0, 1, 1, lambda *indices: sum(indices) % 2])
    sch.transform_layout(pick.block, (side, index), random_map(pick, range(len(region.spans))), pad_value)


@step(2)
def transform_block_layout(sch, pick):
    sch.transform_block_layout(pick.block, random_map(pick, range(len(sch.get(pick.block).iters))))


@step(2)
def reindex(sch, pick):
    side = pick.one_of(["read", "write"])
    sch.reindex(pick.block, (side, random_region(sch, pick, side)[0]), legacy=pick.legacy())


@step(2)
def reindex_cache_read(sch, pick):
    index, region = random_region(sch, pick, "read")
    sch.reindex_cache_read(pick.block, index, pick.one_of(SCOPES), map_of_access(sch, pick, region))


@step(2)
def reindex_cache_write(sch, pick):
    index, region = random_region(sch, pick, "write")
    sch.reindex_cache_write(pick.block, index, pick.one_of(SCOPES), map_of_access(sch, pick, region))


@step(2)
def cache_inplace(sch, pick):
    def updated(block):
        written = [region.buffer for region in block_writes(sch.get(block))]
        return [n for n, region in enumerate(block_reads(sch.get(block))) if region.buffer in written]

    block = pick.prefer(updated)
    sch.cache_inplace(block, pick.one_of(updated(block)), pick.one_of(SCOPES))


@step(1)
def cache_index(sch, pick):
    sch.cache_index(pick.block, "global", pick.one_of([0, 0, 2]))


@step(3)
def pad_einsum(sch, pick):
    sch.pad_einsum(pick.block, [pick.one_of([1, 1, 2, 4, 8]) for _ in sch.get(pick.block).iters])


@step(3)
def decompose_padding(sch, pick):
    block = pick.prefer(lambda block: isinstance(getattr(sch.get(block).body, "value", None), Select))
    if pick.flag():
        with contextlib.suppress(ScheduleError, NotApplicable):
            sch.compute_at(block, pick.loop_of_one(sch.get_consumers(block)))
    sch.decompose_padding(block, pick.one_of(sch.get_loops(block)))


@step(3)
def rolling_buffer(sch, pick):
    block = pick.prefer(sch.get_consumers)
    with contextlib.suppress(ScheduleError):
        sch.compute_at(block, pick.loop_of_one(sch.get_consumers(block)))
    sch.rolling_buffer(block, pick.write_index())


@step(2)
def slide(sch, pick):
    producers = sch.get_producers(pick.prefer(sch.get_producers))
    earlier = [block for producer in producers[:1] if pick.flag() for block in sch.get_producers(producer)]
    sch.slide(list({sch.get(block): block for block in earlier + producers}.values()), pick.loop())
