"""Two versions of a nest, each with a schedule of its own, and a condition that chooses between them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from loopwright.ir.analysis.accesses import Accesses
from loopwright.ir.analysis.cover import is_covered
from loopwright.ir.analysis.dependence import distinct
from loopwright.ir.analysis.iterations.sites import Site
from loopwright.ir.arith.conditions import negate
from loopwright.ir.expr import LOGICAL, Binary, Buffer, Const, Expr, Var
from loopwright.ir.outline.allocations import changed_allocations
from loopwright.ir.outline.contents import Role, marks_of
from loopwright.ir.outline.sequences import find_position, statement_at, statements_marked
from loopwright.ir.stmt import Block, For, Stmt, Store, sequence
from loopwright.ir.text.expression_parser import as_condition
from loopwright.ir.visit import is_index_comparison, walk
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.declare import primitive
from loopwright.schedule.errors import BadArgumentError, StructureError
from loopwright.schedule.handles import LoopRV
from loopwright.schedule.legality.concurrency import check_changed_loops
from loopwright.schedule.primitives.loop_sequences import locate_loop
from loopwright.schedule.primitives.loops import check_nesting, height
from loopwright.schedule.rewrite.formulas import parse_formula, variables_around
from loopwright.schedule.rewrite.names import BlockNames
from loopwright.schedule.rewrite.scoped_block import edit
from loopwright.schedule.rewrite.versioning import make_version
from loopwright.schedule.rewrite.wrapping import blocks_in, check_inits_survive
from loopwright.schedule.state.sref import make_sref


@primitive("Version", inputs=("loop", "through"), attrs=("condition",))
def version(sch: ScheduleCore, loop: LoopRV, condition: str, through: LoopRV | None = None) -> tuple[LoopRV, LoopRV]:
    """Run a copy of the nest at `loop` where `condition` holds, and the nest itself where not. Return their loops.

    `condition` compares sizes, integer parameters and the variables of outer loops, as in "k > 0 and n % 8 == 0". With
    `through`, a later loop beside `loop`, the versions hold all statements from the one to the other.

    Each version is a block, `<first block>_then` or `<first block>_else`, and so a scope of its own: its steps know the
    condition as a fact, and its caches exist only in it. It also takes over the temporaries that nothing else uses. The
    blocks of the copy get a number added to their names. Refused if the condition is known to hold, or known not to.

    Before:                        After sch.version(i, "n <= 4"):
        for i in range(n):             if n <= 4:
            y[i] = x[i]                    for i in range(n):
                                               y[i] = x[i]
                                       if n > 4:
                                           for i in range(n):
                                               y[i] = x[i]
    """
    state, sref = sch.state, sch.loop_sref(loop)
    scope, accesses, site = locate_loop(state, sref)
    root, before = state.stmt(scope), state.function(sref)
    run = _find_run(root, site, state.stmt(sch.loop_sref(through or loop)))
    body, outer = sequence(run), site.outer_ranges(site.variables[:-1])
    test = _parse_condition(condition, variables_around(sch, sref))
    if (value := outer.decide(test)) is not None:
        raise BadArgumentError(f"{condition!r} is always {value} at loop {sref.name}", "schedule the nest as it is")
    check_nesting(sum(1 for _ in state.ancestors(sref)) + 1 + height(body))
    check_inits_survive(accesses, body, state.loops_around(sref))

    names, private = BlockNames(state, sref.function), _find_private_buffers(root, accesses, run, len(site.loops) - 1)
    stem = next((block.name[:190] for block in blocks_in(body)), sref.name)
    copy = names.copy_of(make_version(f"{stem}_then", test, body, outer, private))
    original = make_version(names.take(f"{stem}_else"), negate(test), body, outer, private)
    changes: list[tuple[Sequence[Stmt], Stmt | None]] = [((*site.path[:-1], stmt), None) for stmt in run[1:]]
    changed = edit(root.body, [(site.path, sequence([copy, original])), *changes])
    kept = changed_allocations(root, dict.fromkeys(private))
    state.replace(scope, attrs.evolve(root, body=changed, allocations=kept))
    check_changed_loops(state, sref.function, before)
    first = next(stmt for stmt in walk(copy) if isinstance(stmt, For))
    return sch.new_loop(make_sref(sref.function, first)), sch.new_loop(sref)


def _find_run(root: Block, site: Site, last: For) -> tuple[Stmt, ...]:
    """The statements from the loop of `site` to `last`."""
    holder, first = (root.body, *site.path)[-2:]
    assert isinstance(first, For)
    if last is first:
        return (first,)
    start, end = (find_position(holder, loop) for loop in (first, last))
    if start is None or end is None or end < start:
        cause = f"loop {last.var.name} does not follow loop {first.var.name} in the same body"
        raise StructureError(cause, "pass as `through` the outermost loop of a later nest beside it")
    return tuple(statement_at(holder, position) for position in range(start, end + 1))


def _parse_condition(text: str, variables: dict[str, Var]) -> Expr:
    known = ", ".join(variables) or "none here"
    way_out = f'compare sizes, integer parameters or outer loop variables ({known}), as in "n <= 4"'
    condition = negate(negate(parse_formula(text, "condition", variables, way_out, as_condition)))
    if not all(isinstance(part, Const) or is_index_comparison(part) for part in _comparisons(condition)):
        raise BadArgumentError(f"the condition {text!r} is not made of comparisons of indices", way_out)
    return condition


def _comparisons(condition: Expr) -> Iterator[Expr]:
    """What `condition` joins with `and` and `or`."""
    pending = [condition]
    while pending:
        if isinstance(part := pending.pop(), Binary) and part.op in LOGICAL:
            pending += part.operands
        else:
            yield part


def _find_private_buffers(root: Block, accesses: Accesses, run: Sequence[Stmt], depth: int) -> list[Buffer]:
    """The scope's temporaries that only `run` uses, and that carry nothing between iterations of its `depth` loops."""
    inside = {node for stmt in run for node in walk(stmt)}
    stored = dict.fromkeys(node.buffer for stmt in run for node in walk(stmt) if isinstance(node, Store))

    def is_private(buffer: Buffer) -> bool:
        if any(use.site.path[-1] not in inside for use in accesses.of(buffer)):
            return False
        listing = (node for top in statements_marked(root.body, [(Role.LISTS, buffer)]) for node in walk(top))
        if any(_lists(node, buffer) for node in listing if node not in inside):
            return False
        if root.init is not None and any(subject is buffer for _, subject in marks_of(root.init)):
            return False
        return not depth or all(is_covered(accesses, read, depth) for read in distinct(accesses.reads(buffer)))

    return [buffer for buffer in stored if buffer in root.allocations and is_private(buffer)]


def _lists(stmt: Stmt, buffer: Buffer) -> bool:
    return isinstance(stmt, Block) and buffer in stmt.declared_buffers
