"""The order of the CPU scheduler's work in each scope: normalize, inline, group, version, and arrange the loops."""

from __future__ import annotations

from functools import partial

import attrs

from loopwright.backends.targets.cpu import Target
from loopwright.ir.analysis.constants import find_constant_part, find_uses
from loopwright.ir.arith.index import to_index
from loopwright.ir.expr import Var
from loopwright.ir.stmt import Block, For, ForKind, statements
from loopwright.ir.visit import has_while, walk
from loopwright.schedule.handles import BlockRV
from loopwright.schedule.schedule import Schedule
from loopwright.tuning.auto.choices import choose_flag
from loopwright.tuning.auto.cpu.arranging import Arranger, Outcome
from loopwright.tuning.auto.cpu.catalog import Catalog
from loopwright.tuning.auto.cpu.likely_sizes import guess_sizes
from loopwright.tuning.auto.cpu.nests.outer_loops import share_outer_loop
from loopwright.tuning.auto.cpu.nests.restructuring import restructure_nests
from loopwright.tuning.auto.cpu.pricing import Context
from loopwright.tuning.auto.cpu.stages.grouping import group_stages
from loopwright.tuning.auto.cpu.stages.inlining import inline_stages
from loopwright.tuning.auto.cpu.stages.normalizing import order_contractions
from loopwright.tuning.auto.cpu.stages.phases import split_stuffed_sums
from loopwright.tuning.auto.cpu.stages.planes import separate_planes
from loopwright.tuning.auto.cpu.stages.stage_graph import StageGraph, holds_blocks, is_root_scope
from loopwright.tuning.auto.cpu.stages.versions import version_stages
from loopwright.tuning.auto.operands import Values

#: The decision whether to schedule for the sizes that a search times.
FOR_SIZES = "root.for_sizes"


class CpuScheduler:
    """It keeps its prices from one run to the next, so a search pays for each only once."""

    def __init__(self, target: Target, is_generic: bool, sizes: Values) -> None:
        self._target, self._catalog, self._sizes = target, Catalog(is_generic), sizes

    def run(self, sch: Schedule, root: BlockRV, original: Block) -> Outcome:
        """Schedule the function of `root`, whose root block was `original` before the user's rules ran."""
        shaped = _shaped_blocks(sch.get(root), original)
        if _has_bare_stores(sch.get(root)):
            sch.attempt(lambda: sch.make_blocks(root))
        constants = find_constant_part(sch.mod[sch.function_name()]).buffers
        arranger = Arranger(sch, self._catalog, shaped)
        uses = find_uses(sch.get(root))
        sizes = self._sizes if self._sizes and choose_flag(sch, False, FOR_SIZES) else {}
        likely = sizes or guess_sizes(sch.mod[sch.function_name()])
        context = Context(self._target, self._target.cores, likely, constants, uses.writes - uses.reads)
        self._schedule_scope(sch, root, arranger, context, makes_versions=not sizes)
        return attrs.evolve(
            arranger.outcome, notes=arranger.slow_nests.notes(sch.mod[sch.function_name()], shaped, self._target)
        )

    def _schedule_scope(
        self, sch: Schedule, scope: BlockRV, arranger: Arranger, context: Context, makes_versions: bool = False
    ) -> None:
        def open_blocks() -> list[BlockRV]:
            return [block for block in sch.get_child_blocks(scope) if arranger.is_open(block)]

        read_graph = partial(StageGraph, sch, scope, context.sizes, arranger.is_open, self._catalog)
        for whole in restructure_nests(sch, open_blocks(), self._catalog, context, is_root_scope(sch, scope)):
            arranger.close(whole)
        graph = read_graph()
        if split_stuffed_sums(sch, graph):
            graph = read_graph()
            context = attrs.evolve(context, constants=find_constant_part(sch.mod[sch.function_name()]).buffers)
        if order_contractions(sch, graph):
            graph = read_graph()
        inline_stages(sch, graph, context)
        if separate_planes(sch, graph, self._catalog, context):
            graph = read_graph()
        group_stages(sch, graph, self._catalog, context)
        if makes_versions:
            arranger.assumed |= version_stages(sch, graph, self._catalog, context)
        for block in open_blocks():
            if not arranger.is_open(block):
                continue
            share_outer_loop(sch, block, arranger.tried_loops, context)
            if holds_blocks(sch.get(block)):
                sizes = {**context.sizes, **arranger.assumed.get(sch.get(block).identity, {})}
                self._schedule_scope(sch, block, arranger, attrs.evolve(context, sizes=sizes).at(sch, block, 0))
            else:
                arranger.arrange(block, context)


def _has_bare_stores(root: Block) -> bool:
    """Whether some loop holds more than loops and blocks, or is a while loop."""
    bodies = (statements(stmt.body) for stmt in walk(root) if isinstance(stmt, For))
    return has_while(root) or any(not isinstance(part, (For, Block)) for body in bodies for part in body)


def _shaped_blocks(root: Block, original: Block) -> set[object]:
    """The blocks of the nests that a user has scheduled already, by hand or with a rule."""
    untouched = set(statements(original.body))
    written = {stmt.var: place for place, stmt in enumerate(walk(original)) if isinstance(stmt, For)}
    shaped: set[object] = set()
    for nest in statements(root.body):
        inside = list(walk(nest))
        blocks = [stmt for stmt in inside if isinstance(stmt, Block)]
        is_marked = any(isinstance(x, For) and (x.kind is not ForKind.SERIAL or x.annotations) for x in inside)
        bindings = (to_index(binding).compact() for block in blocks for binding in block.bindings)
        is_reshaped = nest not in untouched and (len(blocks) > 1 or not all(isinstance(x, Var) for x in bindings))
        places = [written[x.var] for x in inside if isinstance(x, For) and x.var in written]
        if is_marked or is_reshaped or places != sorted(places):
            shaped.update(block.identity for block in blocks)
    return shaped
