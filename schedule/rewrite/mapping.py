"""What the primitives that take an index map share: fitting the map to the program, and rewriting accesses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from loopwright.ir.analysis.declared_regions import block_reads, block_writes
from loopwright.ir.analysis.iterations.sites import Site
from loopwright.ir.arith.index import Index, product, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.expr import ZERO, Buffer, Expr, Load, Var, integer, is_index
from loopwright.ir.maps.index_map import IndexMap
from loopwright.ir.maps.inverse import Axis, BoundMap
from loopwright.ir.stmt import Block, For, Region, Stmt
from loopwright.ir.transform.map_accesses import map_accesses
from loopwright.ir.visit import rewrite_stmt, size_variables
from loopwright.schedule.core import ScheduleCore
from loopwright.schedule.errors import BadArgumentError, StructureError, UnknownNameError, refusing
from loopwright.schedule.rewrite.scoped_block import ScopedBlock
from loopwright.trace.map_types import BufferChoice, MapLike

MAX_ELEMENTS = 2**48


def choose_buffer(sch: ScheduleCore, stage: ScopedBlock, choice: object) -> tuple[Buffer, bool]:
    """The buffer that the argument `buffer` names, and whether it is a write. The step records its position."""
    if not isinstance(choice, BufferChoice):
        lists = ((False, block_reads(stage.block)), (True, block_writes(stage.block)))
        listed = [(BufferChoice(side, n), r.buffer) for side, regions in lists for n, r in enumerate(regions)]
        named = {buffer: position for position, buffer in listed if buffer.name == choice}
        if len(named) != 1:
            options = ", ".join(f"{position} for {buffer.name}" for position, buffer in listed)
            cause = f"{stage} lists {len(named) or 'no'} buffers named {str(choice)[:200]}"
            raise UnknownNameError(cause, f"pass {options}" if options else "choose another block")
        choice = next(iter(named.values()))
        sch.record_argument("buffer", choice)
    return stage.buffer(choice.index, choice.is_write), choice.is_write


def buffer_position(sch: ScheduleCore, stage: ScopedBlock, parameter: str, given: object, is_write: bool) -> int:
    """The position, in the block's writes or reads, of a buffer that may be given by name. The step records that."""
    if isinstance(given, int):
        return given
    listed = [region.buffer for region in (block_writes if is_write else block_reads)(stage.block)]
    if len(named := {buffer for buffer in listed if buffer.name == given}) != 1:
        options = ", ".join(f"{position} for {buffer.name}" for position, buffer in enumerate(listed))
        cause = f"{stage} {'writes' if is_write else 'reads'} {len(named) or 'no'} buffers named {str(given)[:200]}"
        raise UnknownNameError(cause, f"pass {options}" if options else "choose another block")
    sch.record_argument(parameter, position := listed.index(named.pop()))
    return position


def with_arity(given: MapLike, count: int, subject: str, kind: type[IndexMap] = IndexMap) -> IndexMap:
    """The map of an argument, which must take `count` indices: one for each of `subject`."""
    way_out = f"pass a function of {count} indices, one for each {subject}"
    with refusing(BadArgumentError, way_out):
        index_map = given if isinstance(given, IndexMap) else kind.from_func(given, count)
    if len(index_map.initial_indices) != count:
        raise BadArgumentError(f"the map takes {len(index_map.initial_indices)} indices, not {count}", way_out)
    return index_map


def in_program(sch: ScheduleCore, stage: ScopedBlock, index_map: IndexMap) -> IndexMap:
    """The map with its sampled integers put in, and with the function's own variables as its sizes."""
    values: dict[Var, Expr] = {}
    for var, handle in index_map.symbols.items():
        if (value := sch.int_value(handle)) is None:
            raise BadArgumentError("the map uses the outer factor of a symbolic extent", "use one of the other factors")
        values[var] = integer(value)
    func = sch.state.function(stage.sref)
    known = [*size_variables(func), *(param for param in func.params if isinstance(param, Var))]
    for size in index_map.sizes:
        if len(matches := [var for var in known if var.name == size.name]) != 1:
            cause = f"the map uses {size.name[:200]}, which is not one size or scalar parameter of the function"
            raise UnknownNameError(cause, "use only the map's own indices, constants, sampled integers and sizes")
        values[size] = matches[0]
    with refusing(BadArgumentError, "choose a map that fits these values"):
        return index_map.replace(values) if values else index_map


def fit_map(
    sch: ScheduleCore, stage: ScopedBlock, given: MapLike, count: int, subject: str, is_constant: bool = False
) -> IndexMap:
    """The argument `index_map` in the program's terms. The step records the map that a function of *args became."""
    index_map = with_arity(given, count, subject)
    if is_constant and index_map.symbols:
        raise BadArgumentError(
            "this map is a constant of the trace, so it cannot use a sampled integer", "use a number"
        )
    sch.record_argument("index_map", index_map)
    index_map = in_program(sch, stage, index_map)
    if not all(map(is_index, index_map.final_indices)):
        raise BadArgumentError(f"{index_map} is not index arithmetic", "use integers with +, -, *, //, %, min and max")
    return index_map


def results_at(index_map: IndexMap, variables: Sequence[Var]) -> list[Index]:
    values = dict(zip(index_map.initial_indices, map(to_index, variables), strict=True))
    return [to_index(result).substitute(values) for result in index_map.final_indices]


def bind_map(
    stage: ScopedBlock, axes: Sequence[Axis], results: Sequence[Index], scope: Block | None = None
) -> tuple[BoundMap, list[Index]]:
    """A map over `axes`, with its shape. Refused unless it is one-to-one and gives no negative index.

    It must hold throughout `scope`, a block around the stage, which is the nearest one unless given.
    """
    bound = BoundMap(axes, results, stage.state.ranges_in(stage.sref_of(scope or stage.root)))
    if bound.shape is None:
        raise BadArgumentError("the map may give a negative or unbounded index", "shift it so that it starts at 0")
    if (count := product(bound.shape)).is_constant and count.constant > MAX_ELEMENTS:
        raise BadArgumentError("the map needs too many places: the limit is 2**48", "use smaller factors")
    if stage.state.enable_check and (collision := bound.find_collision()):
        raise BadArgumentError(
            f"the map must give each point a place of its own, but {collision}",
            "keep every part of each index, as in (i // 4, i % 4)",
        )
    return bound, bound.shape


def check_has_inverse(bound: BoundMap, way_out: str) -> None:
    if bound.inverse is None:
        raise BadArgumentError("no formula was found for the inverse of the map", way_out)


def iterator_axes(block: Block) -> list[Axis]:
    return [(it.var, to_index(it.start), to_index(it.extent)) for it in block.iters]


def new_buffer(stage: ScopedBlock, name: str, shape: Sequence[Index], dtype: str, scope: str) -> Buffer:
    """A compact buffer. Refused if its shape is not known when the function starts."""
    func = stage.state.function(stage.sref)
    known = {*size_variables(func), *func.params}
    if any(extent.has_data or not extent.variables <= known for extent in shape):
        raise StructureError(f"the shape of {name} would depend on more than the function's sizes", "use cache_read")
    return Buffer(name, tuple(extent.compact() for extent in shape), dtype, scope)


def own_loops(site: Site) -> list[For]:
    """The loops around a block that hold nothing else, outermost first."""
    loops: list[For] = []
    for stmt in reversed(site.path[:-1]):
        if not isinstance(stmt, For):
            break
        loops.insert(0, stmt)
    return loops


def relist(stmt: Stmt, successors: Mapping[Buffer, Sequence[Buffer]]) -> Stmt:
    """`stmt` with each listed region of a buffer replaced, in place, by what the body touches of its successors."""

    def on_stmt(node: Stmt) -> Stmt:
        if not isinstance(node, Block) or successors.keys().isdisjoint(node.declared_buffers):
            return node
        bare = attrs.evolve(node, reads=None, writes=None)
        reads, writes = ({r.buffer: r for r in regions} for regions in (block_reads(bare), block_writes(bare)))
        return attrs.evolve(
            node,
            reads=_relisted(node.declared_reads, successors, {**writes, **reads}),
            writes=_relisted(node.declared_writes, successors, writes),
        )

    return rewrite_stmt(stmt, on_stmt)


def _relisted(
    regions: tuple[Region, ...] | None, successors: Mapping[Buffer, Sequence[Buffer]], found: Mapping[Buffer, Region]
) -> tuple[Region, ...] | None:
    if regions is None:
        return None
    listed = []
    for region in regions:
        if region.buffer not in successors:
            listed.append(region)
        for buffer in successors.get(region.buffer, ()):
            listed.append(found.get(buffer) or Region(buffer, tuple((ZERO, size) for size in buffer.shape)))
    return tuple(listed)


def simplify_subscripts(stmt: Stmt, ranges: Ranges) -> Stmt:
    """`stmt` with the digits that `ranges` decide taken out of its subscripts."""
    return map_accesses(stmt, lambda load: Load(load.buffer, tuple(_simplified(i, ranges) for i in load.indices)))


def _simplified(index: Expr, ranges: Ranges) -> Expr:
    return ranges.simplify(index).compact() if isinstance(index, Index) and not index.has_data else index


def as_block(stmt: Stmt) -> Block:
    assert isinstance(stmt, Block)
    return stmt
