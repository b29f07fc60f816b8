"""Replacing a loop nest by the implementation of a tensor intrinsic that describes it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import attrs

from loopwright.ir.analysis.accesses import collect_accesses
from loopwright.ir.analysis.boxes import bound_indices
from loopwright.ir.expr import Buffer, Load
from loopwright.ir.stmt import Block
from loopwright.ir.transform.map_accesses import map_accesses
from loopwright.ir.transform.rename import fresh_copy
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import DataflowError, StructureError
from loopwright.schedule.handles import BlockRV, LoopRV
from loopwright.schedule.intrinsics.matching import NoMatchError, View, match_description
from loopwright.schedule.intrinsics.registry import TensorIntrin
from loopwright.schedule.legality.concurrency import check_changed_loops
from loopwright.schedule.primitives.blockize import blockize_loop
from loopwright.schedule.primitives.loops import check_nesting, height
from loopwright.schedule.rewrite.scoped_block import ScopedBlock


@primitive("Tensorize", inputs=("block_or_loop",), attrs=("tensor_intrin", "preserve_unit_iters"))
def tensorize(
    sch: ScheduleCore, block_or_loop: BlockRV | LoopRV | str, tensor_intrin: str, preserve_unit_iters: bool = True
) -> None:
    """Replace the body of a block by the implementation of the intrinsic that is registered as `tensor_intrin`.

    A loop is blockized first. The body must have the loops, the operations and the types of the intrinsic's
    description, on windows of the program's buffers. An init stays as it is.

    Before:                        After sch.tensorize(j, "dot_4x4_u8i8i32"):
        for j, k in T.grid(4, 4):      for lane in T.vectorized(4):
            c[j] += a[k] * b[j, k]         c[lane] += a[0] * b[lane, 0] + ... + a[3] * b[lane, 3]
    """
    state, sref, intrinsic = sch.state, sch.any_sref(block_or_loop), TensorIntrin.get(tensor_intrin)
    stage = ScopedBlock(state, blockize_loop(state, sref, preserve_unit_iters) if sref.is_loop else sref)
    try:
        views = _match(intrinsic, stage)
    except NoMatchError as error:
        way_out = "split and reorder the loops to be the description's; pad_einsum removes the guard of a ragged tile"
        raise StructureError(f"{stage} is not what {tensor_intrin} describes: {error}", way_out) from None
    _check_operands_are_apart(intrinsic, views)
    twins = zip(intrinsic.impl.params, intrinsic.operands, strict=True)
    windows = {twin: views[param] for twin, param in twins}

    def in_window(load: Load) -> Load:
        return Load(view.buffer, view.element(load.indices)) if (view := windows.get(load.buffer)) else load

    body = fresh_copy(intrinsic.impl.body)
    root = map_accesses(body, in_window, on_block=lambda block: attrs.evolve(block, reads=None, writes=None))
    assert isinstance(root, Block)
    check_nesting(sum(1 for _ in state.ancestors(stage.sref)) + height(root))
    before, block = state.function(stage.sref), stage.block
    allocations, annotations = block.allocations + root.allocations, {**root.annotations, **block.annotations}
    state.replace(stage.sref, attrs.evolve(block, body=root.body, allocations=allocations, annotations=annotations))
    check_changed_loops(state, sref.function, before)


def _match(intrinsic: TensorIntrin, stage: ScopedBlock) -> dict[Buffer, View]:
    """The windows of the operands. The values that the block's iterators take may show that an offset cancels."""
    ranges = stage.accesses.entry
    with contextlib.suppress(NoMatchError):
        return match_description(intrinsic.desc, stage.block.body, ranges)
    for it, span in zip(stage.block.iters, bound_indices(stage.site, stage.placed.values, ()), strict=True):
        if span is not None and not span.extent.has_data:
            ranges = ranges.with_loop(it.var, span.low, span.extent)
    return match_description(intrinsic.desc, stage.block.body, ranges)


def _check_operands_are_apart(intrinsic: TensorIntrin, views: Mapping[Buffer, View]) -> None:
    """The two programs were compared on separate arrays, so they may differ where an output is also another operand."""
    described = collect_accesses(intrinsic.desc)
    for output in filter(described.writes, views):
        if other := next((p for p in views if p is not output and views[p].buffer is views[output].buffer), None):
            cause = (
                f"{views[output].buffer.name} would be both the intrinsic's output {output.name} and its {other.name}"
            )
            raise DataflowError(cause, "make the block read a copy, in another buffer")
