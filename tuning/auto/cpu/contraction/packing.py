"""The copies around a contraction: operands packed into panels, and results written back from the tile."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from loopwright.ir.analysis.declared_regions import touched_buffers
from loopwright.ir.expr import Buffer
from loopwright.schedule.errors import Refusal
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.cpu.contraction.register_tiles import RegisterTile, find_panel_dimension
from loopwright.tuning.auto.cpu.pricing import Context
from loopwright.tuning.auto.operands import Operand, points
from loopwright.tuning.auto.plain_block import PlainBlock, own_loops, summarize


def copy_operand(sch: Schedule, stage: PlainBlock, operand: Operand) -> BlockRV:
    """A block that copies what this one load reads."""
    reads = touched_buffers(sch.get(stage.handle))[0]
    if operand.buffer not in reads:
        raise Refusal(f"{stage.block.name} does not list {operand.buffer.name} among its reads")
    loads = [indices for buffer, indices in stage.loaded if buffer is operand.buffer]
    if len(loads) > 1:
        return sch.cache_load(stage.handle, reads.index(operand.buffer), loads.index(operand.indices), "global")
    return sch.cache_read(stage.handle, reads.index(operand.buffer), "global", [stage.handle])


def pack_panels(sch: Schedule, tile: RegisterTile, operand: Operand, loop: LoopRV | None) -> BlockRV:
    """Copy what one iteration of `loop` reads of `operand`, or else all of it, with each tile's part contiguous."""
    along, width = (tile.along, tile.width) if operand.uses(tile.along) else (tile.across, tile.rows)
    assert along is not None
    cut = find_panel_dimension(operand, along)
    assert cut is not None
    copy = copy_operand(sch, tile.stage, operand)
    if loop is not None:
        sch.compute_at(copy, loop)
    rest = operand.indices[cut].without(along.var)
    is_aligned = all(scale % width == 0 for scale in (*rest.terms.values(), rest.constant))
    last_term = [
        max((number for number, axis in enumerate(tile.terms) if axis.var in index.variables), default=-1)
        for index in operand.indices
    ]
    order = sorted((number for number in range(len(last_term)) if number != cut), key=last_term.__getitem__)

    def panels(*at: Any) -> Sequence[Any]:
        head, index = ([], at[cut]) if is_aligned else ([at[cut] // along.extent], at[cut] % along.extent)
        outer, inner = ([at[number] for number in order if (last_term[number] >= 0) == side] for side in (False, True))
        return (*outer, *head, index // width, *inner, index % width)

    sch.transform_layout(copy, ("write", 0), panels)
    return copy


def pad_to_panels(
    sch: Schedule, tile: RegisterTile, epilogue: BlockRV | None, context: Context
) -> tuple[PlainBlock, BlockRV | None, list[BlockRV]]:
    """Round a symbolic vector axis up to whole panels, so that no tile needs a mask, if that is accepted.

    Gives the block as it is then, the one that takes its results, and those that pad its operands.
    """
    stage, multiples = tile.stage, [1] * len(tile.stage.block.iters)
    if tile.along.position < 0 or context.runs > 1 or len(stage.outputs) > 1:
        return stage, epilogue, []
    multiples[tile.along.position] = tile.width
    known = {sch.get(block).identity for block in sch.get_producers(stage.handle)}
    if not sch.attempt(lambda: sch.pad_einsum(stage.handle, multiples)):
        return stage, epilogue, []
    pads = [block for block in sch.get_producers(stage.handle) if sch.get(block).identity not in known]
    unpad, padded = sch.get_consumers(stage.handle)[0], summarize(sch, stage.handle, context.sizes)
    assert padded is not None
    is_absorbed = epilogue is not None and sch.attempt(lambda: sch.compute_inline(unpad))
    return padded, epilogue if is_absorbed else unpad, pads


def find_epilogue(sch: Schedule, stage: PlainBlock, context: Context) -> PlainBlock | None:
    """The one elementwise block, still in plain loops beside this one's, that takes each result as it is."""
    consumers = sch.get_consumers(stage.handle)
    epilogue = summarize(sch, consumers[0], context.sizes) if len(consumers) == 1 else None
    if epilogue is None or not takes_each_result(stage, epilogue):
        return None
    around = sch.state.loops_around(sch.block_sref(stage.handle))
    shared = sch.state.loops_around(sch.block_sref(epilogue.handle))[: -len(own_loops(sch, epilogue.handle)) or None]
    return epilogue if shared == around[: len(around) - len(own_loops(sch, stage.handle))] else None


def takes_each_result(stage: PlainBlock, consumer: PlainBlock) -> bool:
    reads = [each for each in consumer.inputs if any(each.buffer is output.buffer for output in stage.outputs)]
    if len(reads) != 1 or consumer.reduce or not consumer.is_regular or points(consumer.axes) != points(stage.spatial):
        return False
    return not reads[0].curved and all(reads[0].uses(axis) for axis in consumer.axes if axis.extent > 1)


def write_back(sch: Schedule, tile: RegisterTile, epilogue: BlockRV | None, loop: LoopRV) -> list[BlockRV]:
    """Finish each tile under `loop`, where it is made. Gives the block that does so, if one is needed."""
    stage, output = tile.stage, tile.stage.outputs[0]
    is_turned = output.stride(tile.along) != 1 and len(stage.outputs) == 1
    finishers: list[BlockRV] = []

    def cache_in_place(turns: bool) -> None:
        reads, (written, *_) = touched_buffers(sch.get(stage.handle))
        if written not in reads:
            raise Refusal(f"the block does not list {written.name} as read")
        copies = sch.cache_inplace_at(loop, stage.handle, reads.index(written), "global")
        if turns:
            _put_lanes_last(sch, tile, touched_buffers(sch.get(stage.handle))[1][0])
        finishers.extend(copies)

    if any(each.buffer is output.buffer for each in stage.inputs):
        # The compiler cannot tell the accumulators from the operands in their buffer, and would store them each time.
        sch.attempt(partial(cache_in_place, False))
        return finishers

    def attach(block: BlockRV) -> None:
        sch.reverse_compute_at(block, loop)
        if is_turned:
            _put_lanes_last(sch, tile, touched_buffers(sch.get(stage.handle))[1][0])
        finishers.append(block)

    # At an edge that only a call knows, accumulators in the output itself would go through masked stores.
    needs_cache = is_turned or (tile.along.is_symbolic and len(stage.outputs) == 1)
    if not (epilogue is not None and sch.attempt(lambda: attach(epilogue))) and needs_cache:
        is_cached = sch.attempt(lambda: attach(sch.cache_write(stage.handle, 0, "global")))
        # An update with no init. Rows a symbolic distance apart would be gathered and scattered for each term.
        if not is_cached and is_turned and any(axis.is_symbolic for axis in stage.spatial):
            sch.attempt(partial(cache_in_place, True))
    return finishers


def _put_lanes_last(sch: Schedule, tile: RegisterTile, written: Buffer) -> None:
    """The accumulators go to and from memory as whole vectors only if their lanes are side by side."""
    indices = tile.stage.outputs[0].indices
    last = next(number for number, index in enumerate(indices) if tile.along.var in index.variables)
    if written not in sch.mod[sch.function_name()].params:
        sch.transform_layout(tile.stage.handle, ("write", 0), lambda *at: (*at[:last], *at[last + 1 :], at[last]))
    else:
        raise Refusal(f"the caller owns the layout of {written.name}")
