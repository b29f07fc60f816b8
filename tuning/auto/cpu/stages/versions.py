"""Versions of a nest for small values of its symbolic sizes, where those want another kind of plan."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping

import attrs

from loopwright.ir.arith.index import to_index
from loopwright.ir.expr import Var
from loopwright.schedule.handles import LoopRV
from loopwright.schedule.rewrite.formulas import variables_around
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.cpu.catalog import Catalog
from loopwright.tuning.auto.cpu.contraction.packing import takes_each_result
from loopwright.tuning.auto.cpu.contraction.register_tiles import FEW_TERMS
from loopwright.tuning.auto.cpu.plans import Offer
from loopwright.tuning.auto.cpu.pricing import LAUNCH_CYCLES, Context, lanes_of
from loopwright.tuning.auto.cpu.stages.stage_graph import StageGraph
from loopwright.tuning.auto.operands import Axis, Values
from loopwright.tuning.auto.plain_block import PlainBlock, own_loops, summarize

#: A class of small sizes: the largest size in it, and the one for which it is scheduled. These rows do not pay for
#: packing all of the other operand.
_FEW_ROWS = (48, 4)
#: With rows of a symbolic length, that plan packs short panels on the thread that uses them, and so serves more rows.
_FEW_LONG_ROWS = (128, 8)
#: The other sizes of a product with few rows. Its plan matters most where the other operand has left the caches.
_LARGE_SIZE = 2500
#: A few rows get their version only if they are long. Shorter ones are mostly edge, and give the threads no work.
_WIDE_ROW = 64
#: Tiles of several vectors of this many bytes are wasted on a short row, so that narrower ones are worth their code.
_WIDE_VECTOR_BYTES = 64
#: Up to this many vectors in a row, tiles of one vector lose less than wide tiles spend on padding.
_SHORT_ROW_VECTORS = 3
#: A class gets a version if the plan of the class above would be this many times slower than its own.
_LOSS = 1.3
#: Each version costs a compilation, so a function gets only so many.
_MOST_VERSIONS = 5


@attrs.frozen
class _Version:
    """For calls in which `size` is at most `limit`. `row` is the length of the result's rows, if that is another size.

    The limit of a reduction's length holds for its product with `row`.
    """

    size: Var
    row: Var | None
    is_reduce: bool
    limit: int
    assumed: Values
    loss: float

    def condition(self, names: Mapping[Var, str]) -> str:
        size, row = names[self.size], self.row and names[self.row]
        if self.is_reduce:
            return f"{row or size} * {size} <= {self.limit}"
        if self.limit == 1:
            return f"{size} == 1"
        return f"{size} <= {self.limit}" + (f" and {row} >= 2 * {size} + {_WIDE_ROW}" if row else "")


def version_stages(sch: Schedule, graph: StageGraph, catalog: Catalog, context: Context) -> dict[object, Values]:
    """Gives the sizes that each new scope is to be scheduled for, by its identity."""
    wanted = [
        (number, version)
        for number in range(len(graph.blocks))
        if (stage := graph.plain(number)) is not None and _may_have_versions(stage, context)
        for version in _propose(sch, stage, catalog, context)
    ]
    chosen = sorted(wanted, key=lambda each: -each[1].loss)[:_MOST_VERSIONS]
    assumed: dict[object, Values] = {}
    for number in dict.fromkeys(number for number, _ in chosen):
        versions = sorted((version for each, version in chosen if each == number), key=lambda version: version.limit)
        sch.attempt(lambda: assumed.update(_make_versions(sch, graph, number, versions)))  # noqa: B023
    return assumed


def _may_have_versions(stage: PlainBlock, context: Context) -> bool:
    """Constants are packed before the call, once for all sizes, so their plan cannot depend on one."""
    is_symbolic = any(axis.is_symbolic for axis in stage.spatial)
    return is_symbolic and bool(stage.reduce) and context.constants.isdisjoint(x.buffer for x in stage.inputs)


def _propose(sch: Schedule, stage: PlainBlock, catalog: Catalog, context: Context) -> Iterator[_Version]:
    loops = own_loops(sch, stage.handle)
    extents = {to_index(loops[axis.loops[0]].extent).atom: axis for axis in (*stage.reduce, *stage.spatial)}
    named = _names_at(sch, sch.get_loops(stage.handle)[0])
    sizes = {size: axis for size, axis in extents.items() if isinstance(size, Var) and size in named}
    row = next((size for size, axis in sizes.items() if stage.outputs[0].stride(axis) == 1), None)
    for size, axis in sizes.items():
        above, other_row = catalog.offers(stage, context)[0], None if row is size else row
        counts_rows = stage.is_contraction and not axis.is_reduce and stage.outputs[0].stride(axis) != 1
        for limit, typical in _classes(stage, axis, row is not None, context):
            assumed = dict.fromkeys(sizes if counts_rows else (), _LARGE_SIZE) | {size: typical}
            small = summarize(sch, stage.handle, assumed)
            assert small is not None
            offers = catalog.offers(small, context)
            alike = (x for x in offers if _kind(x) == _kind(above) and not _batch_becomes_rows(stage, small))
            cycles = next(alike, offers[-1]).cost.cycles
            if cycles > _LOSS * offers[0].cost.cycles + LAUNCH_CYCLES:
                yield _Version(size, other_row, axis.is_reduce, limit, assumed, cycles / offers[0].cost.cycles)
                above = offers[0]


def _classes(stage: PlainBlock, axis: Axis, has_symbolic_row: bool, context: Context) -> list[tuple[int, int]]:
    """Largest first."""
    if axis.is_reduce:
        # Where all panels stay in the second cache, the results can be written row by row. That pays for few terms.
        room = context.target.l2_bytes // 2 // stage.outputs[0].element_bytes
        return [(room, FEW_TERMS)] if has_symbolic_row and stage.is_contraction and len(stage.reduce) == 1 else []
    if not stage.is_contraction:
        return [_FEW_ROWS]
    if stage.outputs[0].stride(axis) != 1:
        return [_FEW_LONG_ROWS if has_symbolic_row else _FEW_ROWS, (1, 1)]
    if context.target.vector_bytes < _WIDE_VECTOR_BYTES:
        return [(1, 1)]
    lanes = lanes_of(stage, context)
    return [(_SHORT_ROW_VECTORS * lanes, lanes * 3 // 4), (1, 1)]


def _batch_becomes_rows(stage: PlainBlock, small: PlainBlock) -> bool:
    """With one token in each sample, say, only the samples can share the weights and the threads."""
    return stage.batch is not None and small.batch is None and any(not x.uses(stage.batch) for x in stage.inputs)


def _kind(offer: Offer) -> Hashable:
    return offer.plan.structure, offer.plan.strategy


def _make_versions(sch: Schedule, graph: StageGraph, number: int, versions: list[_Version]) -> dict[object, Values]:
    """Each takes what the ones before it leave. An epilogue that follows the stage is versioned with it."""
    stage, following = graph.plain(number), graph.find_next(number)
    assert stage is not None
    blocks = [
        stage.handle,
        *([following.handle] if following and following.axes and takes_each_result(stage, following) else []),
    ]
    assumed: dict[object, Values] = {}
    for version in versions:
        first, *last = (sch.get_loops(block)[0] for block in blocks)
        copy, _ = sch.version(first, version.condition(_names_at(sch, first)), *last)
        assumed[_scope_of(sch, copy)] = version.assumed
    return assumed


def _names_at(sch: Schedule, loop: LoopRV) -> dict[Var, str]:
    return {var: name for name, var in variables_around(sch, sch.loop_sref(loop)).items()}


def _scope_of(sch: Schedule, loop: LoopRV) -> object:
    scope = sch.state.scope_root(sch.loop_sref(loop))
    assert scope is not None
    return sch.state.stmt(scope).identity
