"""Index-set splitting: cutting a loop in two at a place that moves with the loops around it."""

from __future__ import annotations

import attrs

from loopwright.ir.arith.index import extreme, to_index
from loopwright.ir.expr import is_index
from loopwright.ir.stmt import Block, For, ForKind, sequence
from loopwright.ir.visit import walk
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import BadArgumentError, StructureError
from loopwright.schedule.handles import LoopRV
from loopwright.schedule.legality.concurrency import check_changed_loops
from loopwright.schedule.primitives.loop_sequences import locate_loop
from loopwright.schedule.primitives.loops import check_plain
from loopwright.schedule.rewrite.bounding import with_range
from loopwright.schedule.rewrite.formulas import parse_formula, variables_around
from loopwright.schedule.rewrite.names import BlockNames
from loopwright.schedule.rewrite.rebinding import ranges_inside
from loopwright.schedule.rewrite.scoped_block import edit
from loopwright.schedule.state.sref import make_sref


@primitive("SplitAt", inputs=("loop",), attrs=("position",))
def split_at(sch: ScheduleCore, loop: LoopRV, position: str) -> tuple[LoopRV, LoopRV]:
    """Cut `loop` into two serial loops, of its values below `position` and of the rest, and return them.

    `position` is an index in terms of sizes and the variables of outer loops, such as "i_0 * 32". Either loop may be
    empty. The first is `loop` itself, and the blocks of the second get a number added to their names. Unlike
    `loop_partition` it adds no block, so `distribute` and `reorder` can then take the two apart.

    Before:                        After sch.split_at(j, "i"):
        for i, j in T.grid(4, 6):      for i in range(4):
            y[i, j] = x[i, j]              for j in range(i):
                                               y[i, j] = x[i, j]
                                           for j in range(i, 6):
                                               y[i, j] = x[i, j]
    """
    state, sref = sch.state, sch.loop_sref(loop)
    old, before = state.stmt(sref), state.function(sref)
    scope, _, site = locate_loop(state, sref)
    check_plain(old)
    if block := next((stmt for stmt in walk(old) if isinstance(stmt, Block) and stmt.init is not None), None):
        raise StructureError(f'block "{block.name}" has an init', "call decompose_reduction first")
    variables = variables_around(sch, sref)
    way_out = f"give an index of sizes, integer parameters or outer loop variables ({', '.join(variables) or 'none'})"
    way_out += "; rename a loop that shares its name with a size or a buffer"
    formula = parse_formula(position, "position", variables, way_out)
    if not is_index(formula) or (cut := to_index(formula)).has_data:
        raise BadArgumentError(f"the position {position!r} is not an index", way_out)

    ranges = ranges_inside(state.ranges_in(sref), state.loops_around(sref))
    start, end = to_index(old.start), to_index(old.start) + to_index(old.extent)
    stop, resume = ranges.simplify(extreme("min", cut, end)), ranges.simplify(extreme("max", cut, start))
    serial, names = attrs.evolve(old, kind=ForKind.SERIAL), BlockNames(state, sref.function)
    first = with_range(serial, start, stop - start, ranges)
    second = names.copy_of(with_range(serial, resume, end - resume, ranges))
    assert isinstance(second, For)
    root = state.stmt(scope)
    state.replace(scope, attrs.evolve(root, body=edit(root.body, [(site.path, sequence([first, second]))])))
    check_changed_loops(state, sref.function, before)
    return sch.new_loop(sref), sch.new_loop(make_sref(sref.function, second))
